"""The rows that buffers hold. A row's reward is its number, so any batch can be checked."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from perf.benchmark import Plan, check

EPISODE = 200
REWARD = ("next", "reward")


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    batch: int

    @property
    def data(self) -> TensorDict:
        return transitions(self.name, self.rows)


def vector(plan: Plan) -> Workload:
    return Workload("vector", plan.size(1_000_000, 20_000), 256)


def pixel(plan: Plan) -> Workload:
    return Workload("pixel", plan.size(20_000, 400), 32)


@cache
def transitions(kind: str, rows: int) -> TensorDict:
    rng = np.random.default_rng(0)

    def observations() -> np.ndarray:
        if kind == "vector":
            return rng.random((rows, 17), np.float32)
        words = rng.integers(2**64, size=(rows, 4 * 84 * 84 // 8), dtype=np.uint64)
        return words.view(np.uint8).reshape(rows, 4, 84, 84)

    number = np.arange(rows)
    done = (number % EPISODE == EPISODE - 1)[:, None]
    columns = {
        "observation": observations(),
        "action": rng.random((rows, 6), np.float32),
        ("next", "observation"): observations(),
        REWARD: number.astype(np.float32)[:, None],
        ("next", "terminated"): done,
        ("next", "truncated"): np.zeros_like(done),
        ("next", "done"): done.copy(),
        ("collector", "traj_ids"): number // EPISODE,
    }
    return TensorDict({key: torch.from_numpy(column) for key, column in columns.items()}, [rows])


def columns_of(data: TensorDictBase) -> dict[object, np.ndarray]:
    return {key: leaf.numpy() for key, leaf in data.items(True, True)}


def check_batch(
    batch: TensorDictBase, data: TensorDictBase, *shape: int, number: object = REWARD
) -> torch.Tensor:
    """Checks that `batch` holds whole rows of `data`, and returns their numbers."""
    check(batch.batch_size == shape, f"a batch has shape {batch.batch_size}, not {shape}")
    batch = batch.cpu()
    numbers = batch[number].reshape(*shape, -1)[..., 0].long()
    for key, leaf in data.items(True, True):
        got, wanted = batch[key], leaf[numbers]
        check(got.dtype == wanted.dtype, f"{key} came back as {got.dtype}")
        check(
            torch.equal(got.reshape(wanted.shape), wanted), f"{key} differs from what was written"
        )
    return numbers


def check_draws(
    draw: Callable[[], TensorDictBase], data: TensorDictBase, *shape: int, number: object = REWARD
) -> None:
    """Checks that `draw()` gives whole rows, new ones each time, from all over `data`."""
    draws = [check_batch(draw(), data, *shape, number=number) for _ in range(20)]
    check(not torch.equal(draws[0], draws[1]), "two batches are the same")
    quarters = (torch.stack(draws) * 4 // len(data)).unique()
    check(len(quarters) == 4, "batches come from only part of the rows")
