"""Streaming a dataset into a buffer.

Invariant: no row is written until all of the dataset has been read and checked. A small one is
kept from that reading, and a large one is read again.
"""

import contextlib
import os
import sys
import zipfile
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np

from headrace.actors.replay import state
from headrace.actors.replay.client import Client
from headrace.actors.replay.writer import Writer
from headrace.actors.runtime.deadline import Deadline
from headrace.datasets import d4rl, files, imitation, lerobot, minari, robomimic
from headrace.datasets.dataset import NEXT_OBSERVATION, USUAL_NAMES, Dataset, LoadOptions
from headrace.datasets.steps import read_steps
from headrace.datasets.thread import FileThread, progress
from headrace.storage import bookkeeping, checks
from headrace.storage.checkpoint import archive
from headrace.storage.errors import (
    DatasetError,
    DatasetNotFoundError,
    HeadraceError,
    OptionError,
    SchemaError,
    key_name,
)
from headrace.storage.ring.rows import Rows
from headrace.storage.schema import (
    DONE,
    ENDS,
    TERMINATED,
    TERMINATES,
    TRAJ_IDS,
    Array,
    Arrays,
    Key,
    as_key,
    check_fits,
    schema_of,
    under,
)

_KEPT_BYTES = 64 << 20
_EPISODE_BITS = 36
_FORMATS = (
    "load() reads the folders of Minari, LeRobot and imitation, robomimic's HDF5, imitation's npz, "
    "and an HDF5 or npz file with D4RL's names."
)


async def load(
    client: Client,
    path: str,
    *,
    keys: Mapping[str, Any] | None,
    max_episode_steps: int | None,
    split: str | None,
    next_observations: bool | None,
    evict: bool,
    allow_nan: bool,
) -> int:
    """Returns the number of rows written."""
    renamed = {} if keys is None else _checked_keys(keys)
    if max_episode_steps is not None:
        max_episode_steps = checks.whole("max_episode_steps", max_episode_steps)
    checks.instance("split", split, (str, NoneType), "the name of a split")
    checks.instance("next_observations", next_observations, (bool, NoneType), "True or False")
    checks.instance("evict", evict, bool, "True or False")
    checks.instance("allow_nan", allow_nan, bool, "True or False")
    spec = client.config.spec
    if evict and spec.queue:
        raise OptionError("hr.Fifo() evicts no unread row, so load() can't have evict=True.")
    if not os.path.lexists(path):
        raise DatasetNotFoundError(f"There is no dataset at {path!r}.")
    await client.refresh()
    client.check()
    stored = client.directory.schema or {}
    kept_keys = [*stored, *(client.config.store_keys or ())]
    needs_next = spec.compact or any(under(key, NEXT_OBSERVATION) for key in kept_keys)
    options = LoadOptions(
        renamed, max_episode_steps, stored, allow_nan, split, next_observations, needs_next
    )
    most_rows = max(1, spec.shard_capacity(0) // 16) if spec.queue else spec.capacity
    name = repr(Path(path).name)
    async with FileThread() as thread:
        with _blamed_on(path):
            dataset = await thread.run(describe, Path(path), options, thread.stack)
            summary = await thread.run(dataset.summary, options)
            if not (evict or dataset.derives_next(options)):  # Each step is a row, so it is known.
                await _check_room(client, dataset.steps, 0)
            survey = _Survey(client, dataset.steps)
            with progress(f"Checking {name}", dataset.steps) as advance:
                chunks = read_steps(dataset, options, most_rows)
                async for count in thread.each(map(survey.add, chunks)):
                    client.check()
                    advance(count)
            if not survey.rows:
                raise DatasetError("it has no step with a next observation.")
        if not evict:
            await _check_room(client, survey.rows, survey.longest_episode)
        counts = f"{survey.rows:,} rows in {survey.episodes:,} episodes"
        print(f"Loading {counts} from {name}: {summary}.", file=sys.stderr)
        with progress(f"Loading {name}", survey.rows) as advance:
            chunks = iter(survey.kept) if survey.kept else read_steps(dataset, options, most_rows)
            await _write(client, thread.each(chunks), advance)
    await client.sync()
    return survey.rows


def describe(path: Path, options: LoadOptions, stack: contextlib.ExitStack) -> Dataset:
    """Open a dataset by what it holds, whatever it is called. Closing `stack` closes its files."""
    if (path / lerobot.INFO).is_file():
        return lerobot.describe(path, options, stack)
    if path.is_dir():
        _refuse_split(options)
        if (path / imitation.STATE).is_file():
            return imitation.describe_folder(path, options, stack)
        for folder in (path / "data", path):
            if (folder / minari.METADATA).is_file() or (folder / minari.MAIN_FILE).is_file():
                return minari.describe(folder / minari.MAIN_FILE, options, stack)
        raise DatasetError(f"it is a folder with no dataset's metadata. {_FORMATS}")
    if not path.is_file():
        raise DatasetError(f"it is a pipe, a device or a broken link. {_FORMATS}")
    with path.open("rb") as stream:
        magic = stream.read(len(archive.MAGIC))
    if magic == archive.MAGIC:
        raise DatasetError("it is a Headrace checkpoint. Use restore().")
    if magic.startswith(b"PK"):
        _refuse_split(options)
        arrays = files.npz_arrays(path, stack)
        if arrays.keys() >= imitation.MARKS:
            return imitation.describe_npz(arrays, options)
        return d4rl.describe(arrays, options)
    if not magic or magic.startswith(b"\x80"):
        raise DatasetError(
            f"it is {'a pickle, which is never read' if magic else 'empty'}. {_FORMATS}"
        )
    if not files.import_h5py().is_hdf5(path):
        raise DatasetError(f"it is neither HDF5 nor npz. {_FORMATS}")
    file = files.open_hdf5(path, stack)
    if robomimic.demonstrations(file):
        return robomimic.describe(file, options)
    _refuse_split(options)
    if "episode_0" in file:
        return minari.describe(path, options, stack)
    return d4rl.describe(dict(files.Hdf5Arrays(file)), options)


def _refuse_split(options: LoadOptions) -> None:
    if options.split is not None:
        raise DatasetError("only LeRobot's and robomimic's datasets have splits. Leave split= out.")


def _checked_keys(keys: object) -> dict[str, Key | None]:
    """A usual name, such as `"next_observations"`, may stand for its key."""
    if not isinstance(keys, Mapping) or not all(isinstance(name, str) for name in keys):
        raise OptionError(
            "keys must map names in the file to keys of a row, as in keys={'obs': 'observation', "
            f"'r': ('next', 'reward')}}, not {keys!r}."
        )
    given = {name: None if key is None else as_key("keys", key) for name, key in keys.items()}
    return {n.strip("/"): key and USUAL_NAMES.get("/".join(key), key) for n, key in given.items()}


class _Survey:
    """The first reading. `kept` has its chunks, unless they are too large."""

    def __init__(self, client: Client, steps: int) -> None:
        self.kept: list[Arrays] = []
        self.rows = self.episodes = self.longest_episode = 0
        self._client, self._steps = client, steps
        self._episode, self._episode_start = -1, 0

    def add(self, chunk: Arrays) -> int:
        """Refuse rows that the buffer would. Returns how many there are."""
        _check_storable(chunk, self._client)
        episodes = chunk[TRAJ_IDS]
        starts = self.rows + np.flatnonzero(np.diff(episodes, prepend=self._episode))
        self.rows, self.episodes = self.rows + len(episodes), self.episodes + len(starts)
        lengths = np.diff(starts, prepend=self._episode_start, append=self.rows)
        self.longest_episode = int(lengths.max(initial=self.longest_episode))
        self._episode, self._episode_start = episodes[-1], self.rows - lengths[-1]
        if self._steps * sum(array[:1].nbytes for array in chunk.values()) <= _KEPT_BYTES:
            self.kept.append(chunk)
        return len(episodes)


def _check_storable(chunk: Arrays, client: Client) -> None:
    config, stored = client.config, client.directory.schema
    options = config.spec.alpha, config.store_keys, stored
    given = bookkeeping.prepare(_rows(chunk), *options, flags=_flags(chunk)).rows.schema
    if not stored:
        return
    for keys, who, other in (
        (stored.keys() - given.keys(), "buffer", "dataset"),
        (given.keys() - stored.keys(), "dataset", "buffer"),
    ):
        if keys:
            raise SchemaError(
                f"The {who} has {', '.join(sorted(map(key_name, keys)))}, which the {other} lacks. "
                "Make the buffer with store_keys= for the keys that both have, or load into a "
                "buffer of its own, and sample both with hr.mix."
            )
    check_fits(given, stored)


async def _check_room(client: Client, rows: int, longest_episode: int) -> None:
    await client.sync()
    spec = client.config.spec
    needed = rows + (spec.shards - 1) * longest_episode  # Shards get whole episodes.
    if needed > (room := spec.capacity - client.size()):
        why = ", and its longest episode again for each shard but one" if spec.shards > 1 else ""
        other = "" if spec.queue else ", or pass evict=True to let the oldest rows go"
        raise OptionError(
            f"The dataset needs room for {rows:,} rows{why}, but the buffer has room for "
            f"{room:,}. Raise capacity by {'at least ' if why else ''}{needed - room:,}{other}."
        )


async def _write(
    client: Client, chunks: AsyncIterator[Arrays], advance: Callable[[int], None]
) -> None:
    # Its episodes' ids are negative, and numbered as a collector's are, so they meet no others.
    writer, first_id = Writer(client), -(await client.add(state.WRITERS, 1) << _EPISODE_BITS)
    async for chunk in chunks:
        rows, deadline = _rows(chunk | {TRAJ_IDS: first_id - chunk[TRAJ_IDS]}), Deadline("load()")
        data = await writer.prepare(rows, deadline, flags=_flags(chunk))
        await writer.write(data, deadline, counted=False)
        advance(len(rows))


def _rows(chunk: Arrays) -> Rows:
    """As one env's steps, so that a window which may cross episodes finds the next."""
    return Rows.of(chunk, schema_of(chunk), timed=True)


def _flags(chunk: Arrays) -> Array:
    done, terminated = (chunk[key][:, 0].view(np.uint8) for key in (DONE, TERMINATED))
    return done * ENDS | terminated * TERMINATES


@contextlib.contextmanager
def _blamed_on(path: str) -> Iterator[None]:
    """Name the dataset in an error. Each library has errors of its own for a damaged file."""
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"Can't load {path!r}: {error}") from error.__cause__
    except (HeadraceError, MemoryError):
        raise
    except Exception as error:
        damaged = isinstance(
            error, EOFError | OSError | ValueError | zipfile.BadZipFile | zlib.error
        )
        if getattr(error, "errno", None):  # The system refused, as it does a locked file.
            damaged = False
        cause = "is cut off or damaged" if damaged else "can't be read"
        raise DatasetError(
            f"Can't load {path!r}: it {cause}. {type(error).__name__}: {error}"
        ) from error
