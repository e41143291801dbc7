"""The exercise that `headrace check` gives each path. Every row follows from its first 8 bytes.

As a program it takes `RESULT_FILE SECONDS PATH DEVICE`. Without the last two, it looks for GPUs.
"""

import asyncio
import json
import math
import signal
import sys
import traceback
from pathlib import Path
from time import perf_counter
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import headrace as hr
from headrace.actors.runtime.failure import Failure
from headrace.storage.columns import cuda
from headrace.storage.errors import key_name
from headrace.storage.schema import Array

_CAPACITY, _BATCH = 512, 32
_SECONDS = 0.5  # For each speed.
_SHAPE, _ACTIONS = (4, 84, 84), 7
_IMAGES = np.random.default_rng(0).integers(256, size=(61, 4 * 84 * 84), dtype=np.uint8)
_WEIGHTS = np.arange(1, 9)  # Small and whole, so that every device's sums are exact.


class CheckError(Exception):
    """A path ran, and gave a wrong result."""


def _images(states: Array) -> Array:
    images: Array = _IMAGES[states % len(_IMAGES)]
    images[:, :8] = states.view(np.uint8).reshape(-1, 8)
    return images.reshape(-1, *_SHAPE)


def _step(states: Array, actions: Array) -> tuple[Array, Array, Array]:
    """The next states, which wrap around, with their rewards and ends."""
    following = states * 6364136223846793005 + actions + 1
    return following, (states % 1000 / 7).astype(np.float32), (following >> 40) % 50 == 0


class CheckEnv(gym.Env[Array, int]):
    """Shows an image of Atari's size that begins with its state."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, _SHAPE, np.uint8)
        self.action_space = gym.spaces.Discrete(_ACTIONS)  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        super().reset(seed=seed)
        self._state: Array = self.np_random.integers(1 << 62, size=1)
        return _images(self._state)[0], {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, Any]:
        self._state, reward, ended = _step(self._state, np.array([action]))
        return _images(self._state)[0], float(reward[0]), bool(ended[0]), False, {}


class CheckPolicy(torch.nn.Module):
    """Acts on a weighted sum of the state's bytes, and insists on its type of device."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type
        self.weights = torch.nn.Parameter(torch.from_numpy(_WEIGHTS).float())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if images.device.type != self.device_type:
            raise CheckError(f"The policy ran on {images.device}.")
        return (images.flatten(1)[:, :8].float() @ self.weights).long() % _ACTIONS


def verify(batch: Any, device: str) -> None:
    """Raise unless the batch is on that device, and its rows are right in every bit."""
    if (places := {str(leaf.device) for leaf in batch.values(True, True)}) != {device}:
        raise CheckError(f"A batch for {device} is on {' and '.join(sorted(places))}.")
    first_bytes = batch["observation"].flatten(1)[:, :8].cpu().numpy().copy()
    states, actions = first_bytes.view(np.int64)[:, 0], first_bytes @ _WEIGHTS % _ACTIONS
    following, rewards, ended = _step(states, actions)
    expected: dict[tuple[str, ...], Array] = {
        ("observation",): _images(states),
        ("action",): actions,
        ("next", "observation"): _images(following),
        ("next", "reward"): rewards,
        ("next", "terminated"): ended,
    }
    for key, values in expected.items():
        if batch[key].cpu().numpy().tobytes() != values.tobytes():
            raise CheckError(f"{key_name(key)} differs from what was written.")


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
        CheckEnv,
        policy=CheckPolicy(torch.device(acting).type),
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


def main(result_file: str, seconds: str, *path: str) -> None:
    signal.alarm(math.ceil(float(seconds)) + 1)  # In case its parent is killed.
    result: tuple[str, object]
    try:
        result = "passed", asyncio.run(run(*path)) if path else find_gpus()
    except Exception as error:
        traceback.print_exc()
        absent = isinstance(error, hr.DeviceError) and not path
        known = isinstance(error, hr.HeadraceError)
        cause = Failure.of(error).message if known else f"{type(error).__name__}: {error}"
        result = "skipped" if absent else "failed", " ".join(cause.split())
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    # Under its own name, so that actors import the env and the policy rather than unpickle them.
    from headrace.cli import check_paths

    check_paths.main(*sys.argv[1:])
