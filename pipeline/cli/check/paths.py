"""The paths that rows can take, and the one exercise that each gets."""

import asyncio
from time import perf_counter
from typing import Any

import torch

import headrace as hr
from headrace.cli.check.workload import CheckError, Pixels, Policy, verify
from headrace.storage.columns import cuda

_CAPACITY, _BATCH = 512, 32
_SECONDS = 0.5  # For each speed.


def find_gpus() -> list[str]:
    """The model of each card. Raises DeviceError, with the reason, if there is none."""
    cuda.require("It", "")
    return [torch.cuda.get_device_properties(n).name for n in range(torch.cuda.device_count())]


def _ray() -> hr.Ray:
    """A private cluster, which starts few idle workers."""
    return hr.Ray("local", init_options={"num_cpus": 2, "object_store_memory": 100 << 20})


async def run(path: str, device: str) -> str:
    """Take rows through a path, and return its speeds. Raises if any goes wrong."""
    if device != "cpu":
        cuda.use(device)
    match path:
        case "shared memory":
            return await _exercise(hr.Inline())
        case "Ray":
            return await _exercise(_ray())
        case "pinned memory":
            return await _exercise(hr.Inline(), delivered=device, pin_memory=True)
        case "GPU storage":
            return await _exercise(_ray(), delivered=device, device=device)
        case "GPU inference":
            return await _exercise(_ray(), acting=device)
    raise ValueError(path)


async def _exercise(
    runtime: hr.Ray | hr.Inline, *, delivered: str = "cpu", acting: str = "cpu", **storage: Any
) -> str:
    buffer = hr.ReplayBuffer(_CAPACITY, shards=2, min_size=_CAPACITY, **storage)
    async with hr.Pipeline(
        Pixels,
        policy=Policy(torch.device(acting).type),
        buffer=buffer,
        num_collectors=1,
        rollout_length=8,
        inference="local" if acting == "cpu" else "central",
        acting=hr.Acting(device=acting),
        max_restarts=0,
        runtime=runtime,
    ) as pipe:
        for _ in range(10):  # While the rows are being overwritten.
            verify(await pipe.sample(_BATCH, device=delivered), delivered)
        steps = await _steps_per_second(buffer)
        await pipe.pause()
        rows = await _rows_per_second(buffer, delivered)
        await _rewrite(buffer, delivered)
    return f"{steps:,.0f} steps/s collected, {rows:,.0f} rows/s sampled"


async def _steps_per_second(buffer: hr.ReplayBuffer) -> float:
    before, began = (await buffer.stats()).inserted, perf_counter()
    await asyncio.sleep(_SECONDS)
    return ((await buffer.stats()).inserted - before) / (perf_counter() - began)


async def _rows_per_second(buffer: hr.ReplayBuffer, device: str) -> float:
    batches = buffer.batches(_BATCH, device=device)
    batch, count, began = await anext(batches), 0, perf_counter()
    while (elapsed := perf_counter() - began) < _SECONDS or not count:
        batch, count = await anext(batches), count + _BATCH
    await batches.aclose()
    verify(batch, device)
    return count / elapsed


async def _rewrite(buffer: hr.ReplayBuffer, device: str) -> None:
    """Read every row, write them back from the device with wrong actions, and mend those."""
    rows = await _all_rows(buffer, device)
    verify(rows, device)
    await buffer.clear()
    await buffer.extend(rows.exclude("index").set("action", -1 - rows["action"]))
    written = await _all_rows(buffer, device)
    await buffer.update(written["index"], {"action": -1 - written["action"]})
    verify(await buffer.get(written["index"], device=device), device)


async def _all_rows(buffer: hr.ReplayBuffer, device: str) -> Any:
    batches: list[Any] = [batch async for batch in buffer.rows(device=device)]
    if (found := sum(map(len, batches))) != (held := (await buffer.stats()).size) or not held:
        raise CheckError(f"The buffer holds {held} rows, and {found} were read.")
    return torch.cat(batches)
