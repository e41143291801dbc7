"""Telling a dataset's format by what it holds, whatever it is called."""

import contextlib
from pathlib import Path

from headrace.datasets import files, imitation, minari
from headrace.datasets.d4rl import D4RL
from headrace.datasets.dataset import Dataset, Reading
from headrace.storage.errors import DatasetError

_FORMATS = (
    "load() reads a Minari dataset's folder, an HDF5 or npz file with D4RL's names, and the "
    "imitation library's npz."
)


def open_dataset(path: Path, reading: Reading, stack: contextlib.ExitStack) -> Dataset:
    """Its files stay open until `stack` is closed."""
    if path.is_dir():
        for folder in (path / "data", path):
            if (folder / minari.METADATA).is_file() or (folder / minari.MAIN_FILE).is_file():
                return minari.Minari.open(folder, stack, reading)
        raise DatasetError(f"it is a folder with no data/{minari.METADATA}. {_FORMATS}")
    if not path.is_file():
        raise DatasetError(f"it is a pipe or a device, which can't be read twice. {_FORMATS}")
    with path.open("rb") as stream:
        magic = stream.read(8)
    if magic.startswith(b"PK"):
        arrays = files.npz_arrays(str(path), stack)
    elif magic == b"\x89HDF\r\n\x1a\n":
        file = files.open_hdf5(str(path), stack)
        if "episode_0" in file:
            return minari.Minari(path.parent, file, reading)
        arrays = files.hdf5_arrays(file)
    else:
        what = "a pickle, which is never read" if magic[:1] == b"\x80" else "neither HDF5 nor npz"
        raise DatasetError(f"it is {what if magic else 'empty'}. {_FORMATS}")
    return (imitation.Imitation if arrays.keys() >= imitation.MARKS else D4RL)(arrays, reading)
