"""Each library's replay buffer in its best set-up, and the bare gather that bounds them all."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from tensordict import TensorDict, TensorDictBase

import headrace as hr
from perf import machine
from perf.benchmark import Measure, check, require
from perf.data import Workload, check_draws, columns_of
from perf.timing import per_await, per_call, wait


def gatherer(data: TensorDictBase, batch: int) -> Callable[[], dict[object, np.ndarray]]:
    """Draws row numbers and takes those rows from each column."""
    columns, rows, draw = columns_of(data).items(), len(data), np.random.default_rng(0).integers

    def gather() -> dict[object, np.ndarray]:
        index = draw(rows, size=batch)
        return {key: column.take(index, 0) for key, column in columns}

    return gather


def bare_gather(work: Workload, stack: ExitStack) -> Measure:
    gather = gatherer(work.data, work.batch)
    check_draws(lambda: TensorDict(gather(), [work.batch]), work.data, work.batch)
    return per_call(gather)


def start_headrace(stack: ExitStack, capacity: int, **options: Any) -> "hr.ReplayBuffer":
    buffer = hr.ReplayBuffer(capacity, seed=0, **options)
    wait(buffer.start())
    stack.callback(lambda: wait(buffer.close()))
    return buffer


def fill_headrace(
    stack: ExitStack, data: TensorDictBase, repeats: int = 1, **options: Any
) -> "hr.ReplayBuffer":
    capacity = len(data) * repeats
    buffer = start_headrace(stack, capacity, **options)
    for _ in range(repeats):
        wait(buffer.extend(data))
    size = wait(buffer.stats()).size
    # Whole episodes are dealt to the shards, which may leave one of them a little short.
    check(size >= 0.97 * capacity, f"the buffer holds {size} rows of {capacity}")
    return buffer


def headrace_sample(work: Workload, stack: ExitStack, **options: Any) -> Measure:
    sample = partial(fill_headrace(stack, work.data, **options).sample, work.batch)
    check_draws(lambda: wait(sample()), work.data, work.batch)
    return per_await(sample)


def headrace_batches(work: Workload, stack: ExitStack) -> Measure:
    batches = fill_headrace(stack, work.data).batches(work.batch)
    stack.callback(batches.close)
    check_draws(lambda: wait(batches.__anext__()), work.data, work.batch)
    return per_await(batches.__anext__)


def start_torchrl(
    stack: ExitStack, where: str, capacity: int, *, nbytes: int = 0, ndim: int = 1, **options: Any
) -> Any:
    """TorchRL's plain `ReplayBuffer`, which samples faster than its tensordict subclass.

    Args:
        where: "local", "shared" between processes, "ray", or "ray-gloo" for the Ray service with
            its torch.distributed transport.
        nbytes: What a shared buffer will take of /dev/shm.
    """
    require("torchrl")
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    storage = partial(LazyTensorStorage, capacity, ndim=ndim, device=options.pop("device", "cpu"))
    if where == "local":
        return ReplayBuffer(storage=storage(), **options)
    if where == "shared":
        machine.require_dev_shm(nbytes)
        return ReplayBuffer(storage=storage(), shared=True, **options)
    if where == "ray-gloo":
        machine.require_no_network()
        options |= {"transport": "distributed", "transport_options": {"backend": "gloo"}}
    placement = {"remote_config": {"num_cpus": 0, **options.pop("placement", {})}}
    buffer = ReplayBuffer(
        storage=storage, service_backend="ray", service_backend_options=placement, **options
    )
    stack.callback(buffer.shutdown)
    return buffer


def torchrl_sample(work: Workload, where: str, stack: ExitStack, **options: Any) -> Measure:
    data = work.data
    buffer = start_torchrl(
        stack, where, len(data), nbytes=data.bytes(), batch_size=work.batch, **options
    )
    # A slice is pickled with all of its tensor, so the Ray service is sent copies.
    for part in data.chunk(20):
        buffer.extend(part.clone() if where.startswith("ray") else part)
    check(len(buffer) == len(data), f"the buffer holds {len(buffer)} rows of {len(data)}")
    check_draws(buffer.sample, data, work.batch)
    return per_call(buffer.sample)


def fill_cpprb(
    data: TensorDictBase, kind: str = "ReplayBuffer", **options: Any
) -> tuple[Any, Callable[[dict[str, np.ndarray]], TensorDict]]:
    """Returns the buffer, and a function that lays out its batches like `data` for checking."""
    require("cpprb")
    import cpprb

    columns = columns_of(data)
    names = {key: "_".join(key) if isinstance(key, tuple) else key for key in columns}
    layout = {names[k]: {"shape": c.shape[1:] or 1, "dtype": c.dtype} for k, c in columns.items()}
    buffer = getattr(cpprb, kind)(len(data), layout, **options)
    buffer.add(**{names[key]: column for key, column in columns.items()})

    def as_tensordict(batch: dict[str, np.ndarray]) -> TensorDict:
        leaves = {key: batch[name] for key, name in names.items()}
        return TensorDict(leaves, [len(next(iter(leaves.values())))])

    return buffer, as_tensordict


def cpprb_sample(work: Workload, stack: ExitStack) -> Measure:
    buffer, as_tensordict = fill_cpprb(work.data)
    sample = partial(buffer.sample, work.batch)
    check_draws(lambda: as_tensordict(sample()), work.data, work.batch)
    return per_call(sample)


def flashbax_sample(work: Workload, stack: ExitStack) -> Measure:
    """One jitted call, which also makes the next key. Its results stay JAX's arrays."""
    require("jax", "flashbax")
    import flashbax
    import jax

    columns = columns_of(work.data)
    buffer = flashbax.make_item_buffer(work.rows, 1, work.batch, add_batches=True)
    state = buffer.init([column[0] for column in columns.values()])
    state = jax.jit(buffer.add, donate_argnums=0)(state, list(columns.values()))
    key = jax.random.key(0)

    @jax.jit
    def draw(state: Any, key: Any) -> tuple[Any, Any]:
        key, own = jax.random.split(key)
        return key, buffer.sample(state, own).experience

    def sample() -> list[Any]:
        nonlocal key
        key, leaves = draw(state, key)
        key.block_until_ready()
        return leaves

    def as_tensordict(leaves: list[Any]) -> TensorDict:
        return TensorDict(dict(zip(columns, map(np.array, leaves), strict=True)), [work.batch])

    check_draws(lambda: as_tensordict(sample()), work.data, work.batch)
    return per_call(sample)
