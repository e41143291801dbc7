"""Ragged rows from a generator's process to a learner's, and the delay of a finished group.

A value is one batch's way: an actor is told to write it, and the learner reads it once it is there.
So no peer's read ever blocks, which in TransferQueue would sleep for seconds.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import ray
import torch
from tensordict import TensorDict

import headrace as hr
from perf.benchmark import Measure, Plan, Row, Target, check, require
from perf.buffers import start_headrace, start_torchrl
from perf.timing import per_await, per_call, wait

KEYS = [f"tokens_{number}" for number in range(8)]
GROUP = 8


def _ragged(rows: int, tokens: int) -> TensorDict:
    """Each key has from half to one and a half times `tokens` int64 values a row."""
    lengths = torch.linspace(tokens // 2, tokens * 3 // 2, rows).long()
    lengths = lengths[torch.randperm(rows, generator=torch.Generator().manual_seed(0))]
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    jagged = partial(torch.nested.nested_tensor_from_jagged, offsets=offsets)
    values = torch.arange(int(offsets[-1]))
    return TensorDict({key: jagged(values + n) for n, key in enumerate(KEYS)}, [rows])


def _check(read: Callable[[str], list[torch.Tensor]], rows: int, tokens: int) -> None:
    """A row's first value tells which it is, so the order is free."""
    for key, written in _ragged(rows, tokens).items():
        found = sorted(read(key), key=lambda row: row[0].item())
        same = len(found) == rows and all(map(torch.equal, found, written.unbind()))
        check(same, "the rows differ from those written")


@ray.remote(num_cpus=0)
class TokenWriter:
    """`prepare` gets a batch, and returns the call that writes it."""

    def __init__(self, prepare: Callable[[TensorDict], Callable[[], Any]], *size: int) -> None:
        torch.set_num_threads(1)
        self._write = prepare(_ragged(*size))

    def write(self) -> None:
        self._write()


def _writer(stack: ExitStack, *arguments: Any) -> Callable[[], Any]:
    actor = TokenWriter.remote(*arguments)
    stack.callback(ray.kill, actor)
    return actor.write.remote


def _headrace(rows: int, tokens: int, stack: ExitStack) -> Measure:
    queue = start_headrace(stack, 2 * rows, sampler=hr.Fifo(), ragged=KEYS)
    write = _writer(stack, lambda data: lambda: wait(queue.extend(data)), rows, tokens)

    async def through() -> TensorDict:
        await write()
        return await queue.sample(rows, jagged=True)

    batch = wait(through())
    _check(lambda key: batch[key].unbind(), rows, tokens)
    return per_await(through)


def _transfer_queue(rows: int, tokens: int, stack: ExitStack) -> Measure:
    require("transfer_queue")
    import transfer_queue as tq

    def prepare(data: TensorDict) -> Callable[[], Any]:
        tq.init()
        return partial(tq.get_client().put, data, partition_id="train")

    tq.init()
    stack.callback(tq.close)
    client, write = tq.get_client(), _writer(stack, prepare, rows, tokens)

    def through() -> TensorDict:
        ray.get(write())
        found = client.get_meta(KEYS, rows, "train", task_name="learn")
        batch = client.get_data(found)
        client.clear_samples(found)
        return batch

    batch = through()
    _check(lambda key: batch[key].unbind(), rows, tokens)
    return per_call(through)


def _torchrl(rows: int, tokens: int, stack: ExitStack) -> Measure:
    """Its tensor storage has no ragged keys, so it gets rows that were padded beforehand."""
    require("torchrl")
    from torchrl.data import SamplerWithoutReplacement

    def prepare(data: TensorDict) -> Callable[[], Any]:
        size = rows, tokens * 3 // 2  # Without it, PyTorch pads to the sum of the lengths.
        padded = {key: data[key].to_padded_tensor(-1, size) for key in KEYS}
        return partial(buffer.extend, TensorDict(padded, [rows]))

    service = start_torchrl(stack, "ray", rows, batch_size=rows, sampler=SamplerWithoutReplacement)
    buffer = service.client()
    write = _writer(stack, prepare, rows, tokens)

    def through() -> TensorDict:
        ray.get(write())
        return buffer.sample()

    batch = through()
    _check(lambda key: [row[row >= 0] for row in batch[key]], rows, tokens)
    return per_call(through)


@ray.remote(num_cpus=0)
class GroupWriter:
    def __init__(self, queue: "hr.ReplayBuffer") -> None:
        torch.set_num_threads(1)
        self._queue, self._groups = queue, 0

    def write(self) -> float:
        """Write a group's completions one by one. Returns the time at which the last began."""
        self._groups += 1
        for member in range(GROUP):
            row = {
                "tokens": [torch.full((2048 - member,), self._groups)],
                "collector": {"traj_ids": torch.tensor([self._groups])},
                "is_init": torch.tensor([[member == 0]]),
                "next": {"done": torch.tensor([[member == GROUP - 1]])},
            }
            time.sleep(0.002)  # The learner is asleep again by then.
            began = time.monotonic()
            wait(self._queue.extend(row))
        return began


def _group_delay(stack: ExitStack) -> Measure:
    queue = start_headrace(stack, 1024, sampler=hr.Fifo(), ragged=["tokens"])
    actor = GroupWriter.remote(queue)
    stack.callback(ray.kill, actor)

    async def delay() -> float:
        writing = actor.write.remote()
        group = await queue.sample(1, sequence_length=GROUP, boundary="episode")
        arrived = time.monotonic()
        lengths = group["length", "tokens"][0].tolist()
        check(lengths == list(range(2048, 2048 - GROUP, -1)), "a group is not whole")
        return arrived - await writing

    wait(delay())
    return lambda seconds: statistics.median(wait(delay()) for _ in range(1 + int(50 * seconds)))


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    @cache
    def cluster() -> None:
        """TransferQueue's actors reserve 3 CPUs, and listen on the node's address: loopback."""
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 4, "include_dashboard": False, "object_store_memory": 2 << 30}
        nodes = Cluster(initialize_head=True, head_node_args=node)
        held.callback(nodes.shutdown)
        ray.init(address=nodes.address, log_to_driver=False, logging_level="ERROR")
        held.callback(ray.shutdown)

    count = plan.size(256, 8)
    for name, tokens, title in (("short", 2048, "2,048 tokens"), ("long", 16_384, "1 MB a row")):
        yield Row(
            f"tokens-{name}",
            f"256 ragged rows from another process, 8 keys, {title}",
            {
                "headrace": partial(_headrace, count, tokens),
                "transfer-queue": partial(_transfer_queue, count, tokens),
                "torchrl-ray": partial(_torchrl, count, tokens),
            },
            [Target("speed", "transfer-queue", 3, 10), Target("speed", "torchrl")],
            mode="full",
            cluster="loopback",
            stretch=10,
            needs=cluster,
        )
    yield Row(
        "tokens-group",
        f"From the start of the last write of a group of {GROUP} to its waiting learner",
        {"headrace": _group_delay},
        [Target("value", must=5e-3, goal=1e-3)],
        stretch=4,
    )
