"""Streaming a buffer's episodes into a Minari dataset.

Invariant: within an exported episode, each observation is the one that the step before it led to.
Where a step is missing, the episode ends truncated, and another begins.
"""

import itertools
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from headrace.actors.replay.client import Client
from headrace.actors.runtime.deadline import Deadline
from headrace.datasets.columns import NEXT_OBSERVATION
from headrace.datasets.dataset import chunk_rows, is_observation, jumps
from headrace.datasets.minari import leaves
from headrace.datasets.minari_writer import MinariWriter
from headrace.datasets.progress import progress
from headrace.datasets.worker import Worker
from headrace.storage.errors import DatasetError, SchemaError, key_name, missing_key
from headrace.storage.ring.episodes import LAST, InOrder, in_order
from headrace.storage.sample.batch import Batch
from headrace.storage.sample.request import Request
from headrace.storage.sample.windows import Window
from headrace.storage.schema import (
    ACTION,
    CARRIERS,
    ENDS,
    OBSERVATION,
    REWARD,
    TERMINATES,
    TRUNCATED,
    Array,
    Arrays,
    Key,
    Schema,
    under,
)
from headrace.storage.threads import shielded


async def export(client: Client, path: str, env: Any) -> int:
    """Returns the number of rows written."""
    await client.sync()
    if (layout := client.layout) is None or not client.size():
        raise DatasetError(f"Can't export to {path!r}: the buffer has no rows.")
    request = Request(Window(), _exported(layout.schema))
    request.fit(layout)
    size, total = chunk_rows(request.item_bytes), 0
    async with Worker() as worker:
        episodes = await worker.run(_Episodes, Path(path), env, layout.schema, worker.stack)
        writing = worker.start(lambda: None)
        held = await client.on_rings(in_order, dict.fromkeys(range(layout.spec.shards)))
        rows = sum(len(order.ids) for order in held.values())
        with progress(f"Exporting {Path(path).name!r}", rows) as advance:
            for _, order in sorted(held.items()):
                for start, stop in _cuts(order.flags, size):
                    wanted = InOrder(order.ids[start:stop], order.flags[start:stop])
                    items = await client.get(request, wanted.ids, None, Deadline("export()"))
                    await shielded(writing)  # The last rows were written while these were read.
                    writing = worker.start(episodes.write, wanted, items)
                    total += len(items)
                    advance(stop - start)
            await shielded(writing)
            if not total:
                raise DatasetError(
                    f"Can't export to {path!r}: every row was evicted before it could be read. "
                    "Pause the writers first."
                )
            await worker.run(episodes.writer.commit)
    return total


def _exported(schema: Schema) -> list[Key]:
    """The keys to read. Refuses a schema that a Minari dataset can't hold."""
    for root in (OBSERVATION, ACTION):
        if not any(under(key, root) for key in schema):
            raise missing_key(root, "export()", schema)
    keys = [key for key in schema if is_observation(key) or under(key, ACTION)] + [REWARD]
    for key in [*keys, *(("next", *key) for key in keys if is_observation(key))]:
        if (field := schema.get(key)) is None:
            raise missing_key(key, "export()", schema)
        if field.dtype in CARRIERS or field.numpy.kind == "c" or "/" in "".join(key):
            raise SchemaError(
                f"A Minari dataset can't hold {key_name(key)}, which is {field}: it takes numpy's "
                "real types, and names without '/'. Use save()."
            )
        if under(key, NEXT_OBSERVATION) and field != schema[key[1:]]:
            raise SchemaError(
                f"{key_name(key)} is {field} and {key_name(key[1:])} is {schema[key[1:]]}, but a "
                "Minari dataset has one array for both. Use save()."
            )
    return [*keys, NEXT_OBSERVATION] + [TRUNCATED] * (TRUNCATED in schema)


def _cuts(flags: Array, size: int) -> list[tuple[int, int]]:
    """Runs of at most `size` rows, which end with an episode where one ends in them."""
    stops, cuts = np.flatnonzero(flags & LAST) + 1, [0]
    while cuts[-1] < len(flags):
        within = stops.searchsorted(cuts[-1] + size, "right")
        whole = within and stops[within - 1] > cuts[-1]
        cuts.append(int(stops[within - 1]) if whole else cuts[-1] + size)
    return list(itertools.pairwise(cuts))


class _Episodes:
    """Cuts rows into episodes for a writer. An episode may go on in the next call."""

    def __init__(self, path: Path, env: Any, schema: Schema, stack: ExitStack) -> None:
        from headrace.datasets.spaces import Spaces  # Late, as a buffer needs no Gymnasium.

        spaces = Spaces.of(env, schema)
        self.writer = MinariWriter(path, spaces, stack)
        built = {name: s.build(lambda k, space: [k, space]) for name, s in spaces.shapes().items()}
        self._names = {name: (key, space.dtype) for name, (key, space) in leaves(built)}
        self._seen = [key for key, _ in self._names.values() if is_observation(key)]
        self._awaited: Arrays | None = None  # The observation with which the last one goes on.

    def write(self, wanted: InOrder, items: Batch) -> None:
        awaited, self._awaited = self._awaited, None
        if not items:
            return
        rows, places = items.on_host().leaves, np.arange(len(items))
        if len(items) < len(wanted.ids):
            places = np.flatnonzero(np.isin(wanted.ids, items.ids))
        flags = wanted.flags[places]
        last = (flags & LAST != 0) | (np.diff(places, append=len(wanted.ids)) > 1)
        goes_on = awaited is not None and places[0] == 0
        for key in self._seen:
            last[jumps(rows["next", *key][:-1], rows[key][1:])] = True
            goes_on = (
                goes_on and awaited is not None and not len(jumps(awaited[key], rows[key][:1]))
            )
        if not last[-1]:
            self._awaited = {key: rows["next", *key][-1:].copy() for key in self._seen}
        last[-1] = True
        terminated = flags & TERMINATES != 0
        truncated = last & ~terminated
        if TRUNCATED in rows:  # A step can be both.
            truncated |= (flags & ENDS != 0) & rows[TRUNCATED].reshape(len(last), -1).any(1)
        rewards = rows[REWARD][:, 0] if rows[REWARD].shape[1:] == (1,) else rows[REWARD]
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(last) + 1).tolist()]):
            steps = slice(start, stop)
            arrays = {
                "rewards": rewards[steps],
                "terminations": terminated[steps],
                "truncations": truncated[steps],
            }
            for name, (key, dtype) in self._names.items():
                array = rows[key][steps]
                if is_observation(key):
                    array = np.concatenate([array, rows["next", *key][stop - 1 : stop]])
                arrays[name] = array.astype(dtype, copy=False)
            if start == 0 and goes_on:
                self.writer.extend(arrays)
            else:
                self.writer.add(arrays, goes_on=stop == len(last) and self._awaited is not None)
