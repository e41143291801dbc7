"""Loading and exporting a dataset, against reading and writing its arrays with numpy or h5py.

Files are read from the page cache. An export syncs its files, so the plain write does too.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import headrace as hr
from perf.benchmark import Measure, Plan, Row, Target, check, require
from perf.buffers import start_headrace
from perf.timing import per_await, per_call, wait

EPISODE = 500
Arrays = dict[str, np.ndarray]


def _episodes(kind: str, rows: int) -> Iterator[Arrays]:
    """Minari's arrays, with HalfCheetah's shapes or with a stack of Atari frames."""
    random = np.random.default_rng(0)
    for _ in range(rows // EPISODE):
        if kind == "pixel":
            seen = random.integers(256, size=(EPISODE + 1, 4, 84, 84), dtype=np.uint8)
        else:
            seen = random.random((EPISODE + 1, 17), np.float32)
        yield {
            "observations": seen,
            "actions": random.random((EPISODE, 6), np.float32),
            "rewards": random.random(EPISODE, np.float32),
            "terminations": np.zeros(EPISODE, bool),
            "truncations": np.arange(EPISODE) == EPISODE - 1,
        }


def _flat(kind: str, rows: int) -> Arrays:
    """The same under D4RL's names."""
    episodes = list(_episodes(kind, rows))

    def joined(name: str, steps: slice = slice(None)) -> np.ndarray:
        return np.concatenate([episode[name][steps] for episode in episodes])

    return {
        "observations": joined("observations", slice(-1)),
        "next_observations": joined("observations", slice(1, None)),
        "actions": joined("actions"),
        "rewards": joined("rewards"),
        "terminals": joined("terminations"),
        "timeouts": joined("truncations"),
    }


def _scratch(plan: Plan, stack: ExitStack) -> Path:
    """On the output folder's disk: the system's temporary folder may be memory."""
    return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=plan.output)))


def _h5py() -> Any:
    import h5py

    return h5py


def _write_groups(path: Path, groups: dict[str, Arrays], **options: Any) -> None:
    with _h5py().File(path, "w") as file:
        for name, arrays in groups.items():
            group = file.require_group(name)
            for key, array in arrays.items():
                group.create_dataset(key, data=array, **options)


def _by_episode(kind: str, rows: int) -> dict[str, Arrays]:
    return {f"episode_{number}": arrays for number, arrays in enumerate(_episodes(kind, rows))}


def _saved(plan: Plan, form: str, kind: str, rows: int, stack: ExitStack) -> Path:
    path = _scratch(plan, stack) / f"data.{form}"
    if form == "npz":
        np.savez(path, **_flat(kind, rows))  # type: ignore[arg-type]
    elif form == "minari":
        _write_groups(path, _by_episode(kind, rows))
        with _h5py().File(path, "a") as file:
            file.attrs.update(total_episodes=rows // EPISODE, total_steps=rows)
    else:
        _write_groups(
            path, {"/": _flat(kind, rows)}, compression="gzip" if form == "gzip" else None
        )
    os.sync()
    return path


def _read(path: Path) -> list[np.ndarray]:
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return list(arrays.values())
    with _h5py().File(path) as file:
        groups = file.values() if "episode_0" in file else [file]
        return [array[()] for group in groups for array in group.values()]


def _plain_read(save: Callable[[ExitStack], Path], stack: ExitStack) -> Measure:
    return per_call(partial(_read, save(stack)))


def _filled(path: Path, rows: int, stack: ExitStack) -> "hr.ReplayBuffer":
    buffer = start_headrace(stack, rows)
    check(wait(buffer.load(path)) == wait(buffer.stats()).size == rows, "rows were lost")
    return buffer


def _load(save: Callable[[ExitStack], Path], rows: int, stack: ExitStack) -> Measure:
    buffer = _filled(path := save(stack), rows, stack)
    return per_await(lambda _: buffer.load(path), buffer.clear)


def _empty(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()
    os.sync()


def _plain_write(plan: Plan, kind: str, rows: int, stack: ExitStack) -> Measure:
    path, groups = _scratch(plan, stack) / "data", _by_episode(kind, rows)

    def write(_: object) -> None:
        _write_groups(path, groups)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    return per_call(write, partial(_empty, path.parent))


def _export(plan: Plan, kind: str, rows: int, stack: ExitStack) -> Measure:
    buffer = _filled(_saved(plan, "minari", kind, rows, stack), rows, stack)
    folder = _scratch(plan, stack)
    wait(buffer.export(folder))
    check(wait(buffer.load(folder, evict=True)) == rows, "the export is short")

    async def empty() -> None:
        _empty(folder)

    return per_await(lambda _: buffer.export(folder), empty)


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    row = partial(Row, mode="full", stretch=0, rounds=5, needs=partial(require, "h5py", "minari"))
    for kind, real, forms in (
        ("vector", 1_000_000, ("hdf5", "gzip", "npz", "minari")),
        ("pixel", 10_000, ("hdf5", "minari")),
    ):
        size = plan.size(real, EPISODE)
        for form in forms:
            save = partial(_saved, plan, form, kind, size)
            yield row(
                f"load-{kind}-{form}",
                f"Load {real:,} {kind} rows, {form}",
                {"plain-read": partial(_plain_read, save), "headrace": partial(_load, save, size)},
                [Target("cost", "plain-read", 3, 1.5)],
            )
        yield row(
            f"export-{kind}-minari",
            f"Export {real:,} {kind} rows",
            {
                "plain-write": partial(_plain_write, plan, kind, size),
                "headrace": partial(_export, plan, kind, size),
            },
            [Target("cost", "plain-write", 3, 1.5)],
        )
