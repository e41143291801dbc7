"""The `imitation` library's episodes, each with one more observation than steps.

It saves a Hugging Face folder with a row for each episode. Before version 0.4 it saved an npz with
the episodes end to end. Its `terminal` is set at time limits too, so it is read as `done`.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from headrace.datasets.dataset import (
    Dataset,
    LoadOptions,
    Span,
    check_outcomes_are_known,
    choose_arrays,
    is_within,
)
from headrace.datasets.files import LazyArrays, SavedArray, from_arrow
from headrace.storage.errors import DatasetError
from headrace.storage.extras import require
from headrace.storage.schema import ACTION, DONE, OBSERVATION, REWARD, Array

STATE = "state.json"
MARKS = {"obs", "acts", "indices", "terminal"}
_NAMES = {"obs": OBSERVATION, "acts": ACTION, "rews": REWARD, "terminal": DONE}


def describe_folder(folder: Path, options: LoadOptions, stack: ExitStack) -> Dataset:
    arrow = require("pyarrow", "datasets", "A folder that imitation has written")
    files = [file["filename"] for file in json.loads((folder / STATE).read_bytes())["_data_files"]]
    mapped = [stack.enter_context(arrow.memory_map(str(folder / name))) for name in files]
    table = arrow.concat_tables(arrow.ipc.open_stream(file).read_all() for file in mapped)
    if not len(table) or {"obs", "acts", "terminal"} - set(table.column_names):
        raise DatasetError(
            "it is a Hugging Face folder, but has no episodes with imitation's columns 'obs', "
            "'acts' and 'terminal'."
        )
    names, terminal = choose_arrays(table.column_names, _NAMES, options.keys), table["terminal"]
    if any(terminal.to_pylist()):
        check_outcomes_are_known(names, options)
    lengths = [len(actions) for actions in table["acts"]]

    def open_array(number: int, name: str) -> SavedArray:
        if name == "terminal":
            return np.full(lengths[number], terminal[number].as_py())
        return from_arrow(table[name][number].values, name)

    def spans() -> Iterator[Span]:
        for number in range(len(table)):
            arrays = LazyArrays(table.column_names, partial(open_array, number))
            yield Span(arrays, f"episode {number}: ")

    first = next(spans()).arrays
    return Dataset(
        "imitation", sum(lengths), first, names, spans, one_more=["obs"], lasting=["terminal"]
    )


def describe_npz(arrays: Mapping[str, SavedArray], options: LoadOptions) -> Dataset:
    steps, terminal = arrays["acts"].shape[0], arrays["terminal"][:]
    bounds = [0, *arrays["indices"][:].astype(np.int64).tolist(), steps]
    if min(np.diff(bounds)) < 1 or len(terminal) != len(bounds) - 1:
        raise DatasetError(
            f"'indices' must rise from above 0 to below {steps:,} steps, with an entry for each "
            "of 'terminal' but the first."
        )
    of_steps = {name: saved for name, saved in arrays.items() if name != "indices"}
    names = choose_arrays(of_steps, _NAMES, options.keys)
    if terminal.any():
        check_outcomes_are_known(names, options)
    one_more = [name for name in names.values() if is_within(name, "obs")]
    sliced = [name for name in names.values() if name != "terminal"]
    for name in sliced:
        needed = steps + len(terminal) if name in one_more else steps
        if arrays[name].shape[:1] != (needed,):
            raise DatasetError(
                f"{name!r} has the shape {list(arrays[name].shape)}, but needs {needed:,} rows for "
                f"{steps:,} actions in {len(terminal):,} episodes."
            )

    def spans() -> Iterator[Span]:
        for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
            episode: dict[str, SavedArray] = {"terminal": np.full(stop - start, terminal[number])}
            for name in sliced:
                rows = (start + number, stop + number + 1) if name in one_more else (start, stop)
                episode[name] = _Slice(arrays[name], *rows)
            yield Span(episode, f"episode {number}: ")

    return Dataset(
        "imitation", steps, of_steps, names, spans, one_more=one_more, lasting=["terminal"]
    )


class _Slice:
    def __init__(self, saved: SavedArray, start: int, stop: int) -> None:
        self.shape, self.dtype = (stop - start, *saved.shape[1:]), saved.dtype
        self._saved, self._start = saved, start

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        return self._saved[self._start + start : self._start + stop]
