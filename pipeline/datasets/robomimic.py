"""robomimic's HDF5: a group under `data` for each demonstration, and lists of them under `mask`."""

import re
from collections.abc import Iterator
from typing import Any

from headrace.datasets.dataset import (
    NEXT_OBSERVATION,
    Dataset,
    LoadOptions,
    Span,
    choose_arrays,
    choose_split,
)
from headrace.datasets.files import Hdf5Arrays
from headrace.storage.errors import DatasetError
from headrace.storage.schema import ACTION, DONE, OBSERVATION, REWARD, TERMINATED

_NAMES = {"obs": OBSERVATION, "next_obs": NEXT_OBSERVATION, "actions": ACTION, "rewards": REWARD}


def demonstrations(file: Any) -> list[str]:
    """Their names, in order. A file of another format has none."""
    names = file["data"].keys() if hasattr(file.get("data"), "keys") else ()
    found = [name for name in names if re.fullmatch(r"demo_\d+", name)]
    return sorted(found, key=lambda name: int(name.removeprefix("demo_")))


def describe(file: Any, options: LoadOptions) -> Dataset:
    demos = demonstrations(file)
    if options.split is not None:
        listed = choose_split(file.get("mask", {}), options.split).asstr()[:]
        if absent := set(listed) - set(demos):
            raise DatasetError(f"'mask/{options.split}' lists {min(absent)!r}, which it lacks.")
        demos = sorted(set(listed), key={name: n for n, name in enumerate(demos)}.__getitem__)
    if not demos:
        raise DatasetError(f"'mask/{options.split}' is empty.")

    def spans() -> Iterator[Span]:
        return (Span(Hdf5Arrays(file, f"data/{name}"), f"data/{name}/") for name in demos)

    # robomimic's learners take `dones` for terminations. A time limit says which of them aren't.
    usual = _NAMES | {"dones": DONE if options.max_episode_steps else TERMINATED}
    first = next(spans()).arrays
    names = choose_arrays(first, usual, options.keys)
    counted = next(name for key, name in names.items() if key[:1] == ACTION)
    steps = sum(span.array(counted).shape[0] for span in spans())
    return Dataset("robomimic", steps, first, names, spans, lasting=["dones"], for_imitation=True)
