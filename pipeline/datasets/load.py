"""Streaming a dataset into a buffer.

Invariant: no row is written until all of the dataset has been read and checked. A small one is
kept from that reading, and a large one is read again.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from headrace.actors.replay import state
from headrace.actors.replay.client import Client
from headrace.actors.replay.writer import Writer
from headrace.actors.runtime.deadline import Deadline
from headrace.datasets import columns
from headrace.datasets.dataset import Dataset, Reading, chunk_rows, is_observation
from headrace.datasets.formats import open_dataset
from headrace.datasets.progress import progress
from headrace.datasets.worker import Worker
from headrace.storage import bookkeeping, checks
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
    IS_INIT,
    POLICY_VERSION,
    TERMINATED,
    TERMINATES,
    TRAJ_IDS,
    TRUNCATED,
    Array,
    Arrays,
    Schema,
    check_fits,
    schema_of,
)

_KEPT_BYTES = 64 << 20
_EPISODE_BITS = 36

_log = logging.getLogger("headrace")


async def load(
    client: Client, path: str, keys: Mapping[str, Any] | None, max_episode_steps: int | None
) -> int:
    """Returns the number of rows written."""
    renamed = {} if keys is None else columns.renames(keys)
    if max_episode_steps is not None:
        max_episode_steps = checks.whole("max_episode_steps", max_episode_steps)
    if not os.path.lexists(path):
        raise DatasetNotFoundError(f"There is no dataset at {path!r}.")
    await client.refresh()
    client.check()
    reading = Reading(renamed, max_episode_steps, client.directory.schema or {})
    async with Worker() as worker:
        with _blamed_on(path):
            dataset = await worker.run(open_dataset, Path(path), reading, worker.stack)
        read = partial(_chunks, dataset, _chunk_size(dataset, client), path, client)
        found, name = _Found(), repr(Path(path).name)
        with progress(f"Checking {name}", dataset.steps) as advance:
            async for chunk in worker.each(read(check=True)):
                client.check()
                found.add(chunk)
                advance(len(chunk[DONE]))
        if not found.rows:
            raise DatasetError(f"Can't load {path!r}: it has no step with a next observation.")
        if queue := client.config.spec.queue:
            await _check_queue(client, found)
        if dataset.advice:
            _log.warning("%s", dataset.advice)
        with progress(f"Loading {name}", found.rows) as advance:
            chunks = iter(found.kept) if found.kept else read(check=False)
            await _write(client, worker, chunks, advance)
    await client.sync()
    if (held := client.size()) < found.rows and not queue:
        _log.warning(
            "%s",
            f"The buffer holds only {held:,} of the dataset's {found.rows:,} rows. To keep all, "
            "make its capacity that, plus the longest episode for each shard but one.",
        )
    return found.rows


class _Found:
    """What the first reading found. `kept` has its chunks, unless they are too large."""

    def __init__(self) -> None:
        self.kept: list[Arrays] = []
        self.rows = self.longest_episode = self._nbytes = 0
        self._last_end = -1

    def add(self, chunk: Arrays) -> None:
        ends = np.append(self._last_end, self.rows + np.flatnonzero(chunk[DONE]))
        self.longest_episode = int(np.diff(ends).max(initial=self.longest_episode))
        self.rows, self._last_end = self.rows + len(chunk[DONE]), ends[-1]
        self._nbytes += sum(array.nbytes for array in chunk.values())
        self.kept = [*self.kept, chunk] if self._nbytes <= _KEPT_BYTES else []


async def _check_queue(client: Client, found: _Found) -> None:
    await client.sync()
    spec = client.config.spec
    needed = found.rows + (spec.shards - 1) * found.longest_episode  # Shards get whole episodes.
    if needed > (room := spec.capacity - client.size()):
        raise OptionError(
            f"hr.Fifo() evicts no unread row, so this dataset needs room for {needed:,} rows, and "
            f"the queue has room for {room:,}. Raise capacity."
        )


def _chunk_size(dataset: Dataset, client: Client) -> int:
    sizes = [c.field.nbytes * (1 + is_observation(key)) for key, c in dataset.columns.items()]
    spec = client.config.spec
    most = spec.shard_capacity(0) // 16 if spec.queue else spec.capacity  # A batch must fit too.
    return min(chunk_rows(sum(sizes)), max(most, 1))


async def _write(
    client: Client, worker: Worker, chunks: Iterator[Arrays], advance: Callable[[int], None]
) -> None:
    # Its episodes' ids are negative, and numbered as a collector's are, so they meet no others.
    writer, first_id = Writer(client), -(await client.add(state.WRITERS, 1) << _EPISODE_BITS)
    async for chunk in worker.each(chunks):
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


def _chunks(
    dataset: Dataset, size: int, path: str, client: Client, *, check: bool
) -> Iterator[Arrays]:
    """The dataset's, with all keys of collected rows. Episodes are numbered from 0."""
    episode, begins = -1, np.ones((1, 1), bool)
    with _blamed_on(path):
        for chunk in dataset.chunks(size):
            if not len(done := chunk[TERMINATED] | chunk[TRUNCATED]):
                continue
            is_init = np.concatenate([begins, done[:-1]])
            lengths = np.diff(np.flatnonzero(is_init), prepend=0, append=len(done))
            episodes = np.repeat(episode + np.arange(len(lengths)), lengths)
            episode, begins = episodes[-1], done[-1:]
            chunk |= {DONE: done, IS_INIT: is_init, TRAJ_IDS: episodes}
            chunk.setdefault(POLICY_VERSION, np.broadcast_to(np.int64(-1), len(done)))
            if check:
                _check_storable(chunk, client)
            yield chunk


def _check_storable(chunk: Arrays, client: Client) -> None:
    config, stored = client.config, client.directory.schema
    options = config.spec.alpha, config.store_keys, stored
    data = bookkeeping.prepare(_rows(chunk), *options, flags=_flags(chunk))
    if stored:
        _check_keys(data.rows.schema, stored)
        check_fits(data.rows.schema, stored)


def _check_keys(given: Schema, stored: Schema) -> None:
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


@contextlib.contextmanager
def _blamed_on(path: str) -> Iterator[None]:
    """zipfile, zlib, HDF5, Arrow and JSON each have errors of their own for a damaged file."""
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"Can't load {path!r}: {error}") from None
    except (HeadraceError, MemoryError):
        raise
    except Exception as error:
        cause = "can't be read" if isinstance(error, PermissionError) else "is cut off or damaged"
        raise DatasetError(
            f"Can't load {path!r}: it {cause}. {type(error).__name__}: {error}"
        ) from error
