"""Minari's datasets: a group of arrays for each episode, with one more observation than steps."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from headrace.datasets.dataset import (
    USUAL_NAMES,
    Dataset,
    LoadOptions,
    Span,
    choose_arrays,
    is_within,
)
from headrace.datasets.files import Hdf5Arrays, Images, LazyArrays, SavedArray, open_hdf5
from headrace.storage.errors import DatasetError, key_name
from headrace.storage.extras import require
from headrace.storage.schema import Field

MAIN_FILE, METADATA = "main_data.hdf5", "metadata.json"
# Minari has no word for part of an episode, so an export lists those in its metadata.
WITHOUT_START, WITHOUT_END = "episodes_without_start", "episodes_without_end"


def describe(main_file: Path, options: LoadOptions, stack: ExitStack) -> Dataset:
    """The metadata lies beside `main_file`, which Arrow and Parquet datasets don't have."""
    folder = main_file.parent
    file = open_hdf5(main_file, stack) if main_file.exists() else None
    if file is None or (folder / METADATA).exists():
        metadata = json.loads((folder / METADATA).read_bytes())
    else:  # Before Minari 0.5.
        metadata = dict(file.attrs)
    if "total_episodes" not in metadata:
        raise DatasetError(f"Minari's {METADATA} must lie beside it. Copy the whole folder.")
    if file is None and metadata["data_format"] == "hdf5":
        raise DatasetError(f"its {MAIN_FILE} is missing.")
    if not (count := int(metadata["total_episodes"])):
        raise DatasetError("it has no episodes.")
    declared = declared_fields(_spaces(metadata))
    images = {n for n, f in declared.items() if f.dtype == "uint8" and len(f.shape) >= 2}
    storage = _arrow_storage(folder, metadata) if file is None else None

    def episode(number: int) -> Mapping[str, SavedArray]:
        if storage is not None:
            (read,) = storage.get_episodes([number])
            return {name: np.asarray(values) for name, values in leaves(read) if name != "id"}
        arrays = Hdf5Arrays(file, f"episode_{number}")

        def open_array(name: str) -> SavedArray:
            """Minari saves an image as the bytes of a JPEG file, unless it is told not to."""
            saved = arrays[name]
            return Images(saved) if name in images and len(saved.shape) <= 2 else saved

        return LazyArrays(arrays, open_array)

    def spans() -> Iterator[Span]:
        headless, unfinished = (
            set(metadata.get(name, ())) for name in (WITHOUT_START, WITHOUT_END)
        )
        for n in range(count):
            yield Span(episode(n), f"episode_{n}/", n not in headless, n not in unfinished)

    first = episode(0)
    names = choose_arrays(first, USUAL_NAMES, options.keys)
    one_more = {name for name in first if is_within(name, "observations")}
    for key, name in names.items():
        if not is_within(name, "infos"):
            continue
        if first[name].shape[:1] != first["rewards"].shape[:1]:
            one_more.add(name)
        elif key[0] != "next":
            raise DatasetError(
                f"{name!r} has no row for the reset, so its rows describe what follows each step. "
                f"Give it a key under 'next', such as {key_name(('next', *key))}."
            )
    steps = int(metadata["total_steps"])
    return Dataset("Minari", steps, first, names, spans, one_more=one_more, declared=declared)


def _arrow_storage(folder: Path, metadata: Mapping[str, Any]) -> Any:
    """Minari reads its Arrow and Parquet formats itself, an episode at a time."""
    if not {"observation_space", "action_space"} <= metadata.keys():
        # Minari would run the code that its env_spec names.
        raise DatasetError(f"its {METADATA} lacks the spaces.")
    require("pyarrow", "datasets", "A Minari dataset in Arrow or Parquet")
    return import_minari("minari.dataset.minari_storage").MinariStorage.read(folder)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """What is nested in dicts and tuples, under its name in an episode's group."""
    if isinstance(value, tuple):
        value = {f"_index_{place}": inner for place, inner in enumerate(value)}
    if isinstance(value, Mapping):
        for level, inner in value.items():
            yield from leaves(inner, f"{name}/{level}" if name else level)
    else:
        yield name, value


def declared_fields(spaces: Mapping[str, Any]) -> dict[str, Field]:
    """The shape and type of each array of some Gymnasium spaces, which are named as groups."""

    def nested(space: Any) -> Any:
        inner = getattr(space, "spaces", None)
        if isinstance(inner, dict):
            return {name: nested(each) for name, each in inner.items()}
        return space if inner is None else tuple(map(nested, inner))

    found = leaves({group: nested(space) for group, space in spaces.items()})
    return {name: Field(s.shape, s.dtype.name) for name, s in found if s.shape is not None}


def import_minari(module: str = "minari") -> Any:
    return require(module, "datasets", "A Minari dataset")


def _spaces(metadata: Mapping[str, Any]) -> dict[str, Any]:
    texts = {f"{name}s": metadata.get(f"{name}_space") for name in ("observation", "action")}
    parse = import_minari("minari.serialization").deserialize_space
    return {group: parse(text) for group, text in texts.items() if text}
