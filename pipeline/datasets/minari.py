"""Minari's datasets: a group of arrays for each episode, with one more observation than steps."""

import contextlib
import io
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from headrace.datasets import columns, files
from headrace.datasets.columns import Column
from headrace.datasets.dataset import Dataset, Reading, check_length, is_observation
from headrace.datasets.extra import require
from headrace.datasets.files import Saved
from headrace.storage.errors import DatasetError
from headrace.storage.schema import (
    ACTION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Arrays,
    Field,
)

MAIN_FILE, METADATA = "main_data.hdf5", "metadata.json"

Episode = Callable[[str], Saved]
"""Gives one episode's array of that name."""


class Minari(Dataset):
    """`folder` has the metadata. `file` is the open HDF5 file, if that is the format."""

    def __init__(self, folder: Path, file: Any, reading: Reading) -> None:
        if (folder / METADATA).exists() or file is None:
            metadata = json.loads((folder / METADATA).read_bytes())
        else:  # Before Minari 0.5.
            metadata = dict(file.attrs)
        if "total_episodes" not in metadata:
            raise DatasetError(f"its {METADATA} must lie beside it. Copy the whole folder.")
        self._folder, self._file, self._metadata = folder, file, metadata
        self._declared = _declared(metadata)
        self._episodes = int(metadata["total_episodes"])
        self.steps = int(metadata["total_steps"])
        if file is None and metadata["data_format"] == "hdf5":
            raise DatasetError(f"its {MAIN_FILE} is missing.")
        if not self._episodes:
            raise DatasetError("it has no episodes.")
        first = files.hdf5_arrays(file["episode_0"]) if file else self._arrow_episode(0)
        first = {name: self._decoded(name, saved) for name, saved in first.items()}
        names = columns.choose(first, columns.USUAL_NAMES, reading.renamed)
        columns.require_keys(names, first, OBSERVATION, ACTION, REWARD, TERMINATED, TRUNCATED)
        known = {key: self._declared[n] for key, n in names.items() if n in self._declared}
        known |= reading.stored
        self.columns = {key: Column.of(key, n, first[n], known) for key, n in names.items()}

    @classmethod
    def open(cls, folder: Path, stack: contextlib.ExitStack, reading: Reading) -> "Minari":
        main = folder / MAIN_FILE
        return cls(folder, files.open_hdf5(str(main), stack) if main.exists() else None, reading)

    def chunks(self, rows: int) -> Iterator[Arrays]:
        pieces, count, total = list[Arrays](), 0, 0
        for number in range(self._episodes):
            for piece in self._pieces(number, rows):
                if count + len(piece[REWARD]) > rows:
                    yield _joined(pieces)
                    pieces, count = [], 0
                pieces.append(piece)
                count, total = count + len(piece[REWARD]), total + len(piece[REWARD])
        if total < self.steps:
            raise DatasetError(f"its metadata counts {self.steps:,} steps, but it has {total:,}.")
        if pieces:
            yield _joined(pieces)

    def _pieces(self, number: int, rows: int) -> Iterator[Arrays]:
        """One episode, at most `rows` at a time."""
        group = f"episode_{number}/"
        if self._file:
            episode: Episode = files.QuickGroup(self._file, group).array
        else:
            episode = self._arrow_episode(number).__getitem__
        arrays = {key: self._decoded(c.name, episode(c.name)) for key, c in self.columns.items()}
        steps, more = arrays[REWARD].shape[0], {}
        for key, column in self.columns.items():
            # Infos have a row for the reset too, in most datasets.
            is_info = column.name.startswith("infos/") and arrays[key].shape[0] != steps
            more[key] = is_observation(key) or is_info
            why = "one more than the rewards" if more[key] else "as many as the rewards"
            check_length(group + column.name, arrays[key], steps + more[key], why)
        for start in range(0, steps, rows):
            piece, stop = {}, min(start + rows, steps)
            for key, column in self.columns.items():
                array = column.convert(arrays[key][start : stop + more[key]], start, group)
                piece[key] = array[more[key] :] if key[0] == "next" else array[: stop - start]
                if is_observation(key):
                    piece["next", *key] = array[1:]
            if stop == steps and not piece[TERMINATED][-1, 0]:
                piece[TRUNCATED] = np.append(piece[TRUNCATED][:-1], [[True]], 0)
            yield piece

    def _decoded(self, name: str, saved: Saved) -> Saved:
        """Minari saves images as JPEG files, unless it is told not to."""
        field = self._declared.get(name)
        if field and field.dtype == "uint8" and len(field.shape) >= 2 >= len(saved.shape):
            return _Jpegs(saved, field)
        return saved

    def _arrow_episode(self, number: int) -> dict[str, Saved]:
        """Minari reads its Arrow and Parquet formats itself, an episode at a time."""
        require("pyarrow", "minari[arrow]")
        if not {"observation_space", "action_space"} <= self._metadata.keys():
            # Minari would run the code that its env_spec names.
            raise DatasetError(f"its {METADATA} lacks the spaces.")
        storage = require("minari.dataset.minari_storage").MinariStorage.read(self._folder)
        (episode,) = storage.get_episodes([number])
        return {name: np.asarray(values) for name, values in leaves(episode)}


class _Jpegs:
    def __init__(self, files: Saved, field: Field) -> None:
        self.shape, self.dtype = (files.shape[0], *field.shape), field.numpy
        self._files, self._open = files, require("PIL.Image").open

    def __getitem__(self, rows: slice) -> Array:
        opened = (self._open(io.BytesIO(file), formats=["JPEG"]) for file in self._files[rows])
        return np.stack([np.asarray(image) for image in opened])


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """What is nested in dicts and tuples, under its name in an episode's group."""
    if isinstance(value, tuple):
        value = {f"_index_{place}": inner for place, inner in enumerate(value)}
    if isinstance(value, Mapping):
        for level, inner in value.items():
            yield from leaves(inner, f"{name}/{level}" if name else level)
    else:
        yield name, value


def _declared(metadata: Mapping[str, Any]) -> dict[str, Field]:
    """The fields that collectors would give the dataset's spaces, by the names of their arrays."""

    def fields(space: dict[str, Any]) -> Any:
        if space["type"] == "Dict":
            return {name: fields(inner) for name, inner in space["subspaces"].items()}
        if space["type"] == "Tuple":
            return tuple(map(fields, space["subspaces"]))
        if space["type"] == "Box":
            return Field(tuple(space["shape"]), columns.rounded(space["dtype"]))
        if space["type"] == "MultiDiscrete":
            return Field(np.shape(space["nvec"]), space["dtype"])
        if space["type"] == "MultiBinary":
            return Field(tuple(np.ravel(space["n"]).tolist()), "int8")
        return Field((), "int64") if space["type"] == "Discrete" else None

    stated = [name for name in ("observation", "action") if f"{name}_space" in metadata]
    spaces = {f"{name}s": fields(json.loads(metadata[f"{name}_space"])) for name in stated}
    return {name: field for name, field in leaves(spaces) if field}


def _joined(pieces: list[Arrays]) -> Arrays:
    if len(pieces) == 1:
        return pieces[0]
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
