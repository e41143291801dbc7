"""What a learner calls, alike on a buffer, on its pipeline, and on a connection to either."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, Never, TypedDict, Unpack

import numpy as np
import torch

from headrace import arguments
from headrace.actors.replay.client import Client, Guard
from headrace.actors.runtime.deadline import Deadline
from headrace.collate import Collator, destination
from headrace.control.buffer_service import BufferService
from headrace.control.lifecycle import inherited
from headrace.datasets.export import export
from headrace.datasets.load import load
from headrace.prefetch import Iteration, Prefetcher, PrefetchThread, Sampled
from headrace.storage import checks
from headrace.storage.columns.cuda import read_in_thread
from headrace.storage.errors import (
    EvictedError,
    FinishedError,
    HeadraceError,
    OptionError,
    SchemaError,
)
from headrace.storage.ids import NO_IDS, as_array
from headrace.storage.sample.future import Future
from headrace.storage.sample.hindsight import Hindsight
from headrace.storage.sample.offsets import Offsets, as_offsets
from headrace.storage.sample.windows import BOUNDARIES, Boundary
from headrace.storage.schema import Array, as_wanted
from headrace.storage.table import Update
from headrace.storage.threads import QUICK_BYTES
from headrace.storage.values import expected_by

if TYPE_CHECKING:
    from tensordict import TensorDict

Keys = Sequence[str | tuple[str, ...]]
Device = str | torch.device | None
OffsetsOption = Mapping[Any, Sequence[int]]

_QUICK_INDEX_BYTES = 4 << 20  # Of an index that is checked on the caller's loop.


class ReadOptions(TypedDict, total=False):
    """The keyword arguments that `get` shares with `sample`."""

    sequence_length: int | None
    boundary: Boundary
    n_step: int
    gamma: float | None
    future: Future | Hindsight | None
    offsets: OffsetsOption | None
    keys: Keys | None
    jagged: bool
    device: Device
    timeout: float | None


class SampleOptions(ReadOptions, total=False):
    """The keyword arguments of `sample`."""

    beta: float | None


@inherited
class ReplayCalls(ABC):
    _sampling: tuple[BufferService, Guard]  # What `_replay` gave at the last check.
    _check_at = 0.0

    @abstractmethod
    def _replay(self, call: str) -> tuple[BufferService, Guard]:
        """The buffer that serves this call, and what tells whether its pipeline has ended."""

    async def _check(self, call: str) -> None:
        """Give other tasks a turn, and raise if all has ended. Sampling does so every few ms."""
        buffer, _ = self._sampling = self._replay(call)
        await buffer.ready()
        self._check_at = buffer.yield_at

    @cached_property
    def _collators(self) -> Callable[..., Collator]:
        return lru_cache(64, typed=True)(Collator)

    def _collator(
        self,
        buffer: BufferService,
        device: Device = None,
        keys: Keys | None = None,
        sequence_length: int | None = None,
        boundary: str = "strict",
        n_step: int = 1,
        gamma: float | None = None,
        future: Future | Hindsight | None = None,
        offsets: OffsetsOption | None = None,
        jagged: bool = False,
    ) -> Collator:
        """Check the options of a call that reads rows, unless an earlier call had the same."""
        place = None if device is None else destination(buffer.client.config.spec, device)
        wanted = None if keys is None else as_wanted("keys", keys)
        steps = () if offsets is None else as_offsets(offsets)
        options = (
            buffer,
            place,
            wanted,
            sequence_length,
            boundary,
            n_step,
            gamma,
            future,
            steps,
            jagged,
        )
        try:
            return self._collators(*options)
        except TypeError:  # Something is unhashable. If it is wrong too, the checks name it.
            return Collator(*options)

    async def sample(
        self,
        /,
        batch_size: int,
        *,
        sequence_length: int | None = None,
        boundary: Boundary = "strict",
        n_step: int = 1,
        gamma: float | None = None,
        future: Future | Hindsight | None = None,
        offsets: OffsetsOption | None = None,
        beta: float | None = None,
        keys: Keys | None = None,
        jagged: bool = False,
        device: Device = None,
        timeout: float | None = None,
        **unknown: Never,
    ) -> "TensorDict":
        """A TensorDict of `[batch_size]` or `[batch_size, sequence_length]`. Waits until it can.

        Args:
            batch_size: Rows, or sequences.
            sequence_length: Consecutive steps of one env in each sequence.
            boundary: `"strict"` stays inside one episode. `"pad"` may end early, with zeros and
                `("collector", "mask")`. `"cross"` runs on into the env's next episode. `"episode"`
                gives finished episodes from their first step, padded or cut.
            n_step: Sum up to this many rewards, and take the other `"next"` keys from the last
                step. The window shortens at an episode's end and at its newest row.
            gamma: The discount for that sum. It adds `steps_to_next_obs` and `discount`.
            future: A `Future` adds keys from a later row, and a `Hindsight` relabels goals.
            offsets: Gives keys a time axis of steps around each row, as in `{"observation":
                [-1, 0], "action": range(16)}`. Steps outside the episode repeat its first or last,
                and `("is_pad", *key)` marks them.
            beta: Overrides `Prioritized.beta`.
            keys: Gather only these, and those nested in them.
            jagged: Give ragged keys as PyTorch's jagged tensors, rather than padded with zeros.
            device: Where to deliver the batch. By default, where the rows are.
            timeout: Seconds to wait, before raising StallError.

        Raises:
            FinishedError: Collection has finished, and no such batch can come.
            WorkerError: The pipeline has failed.
        """
        if unknown:
            checks.keywords(
                f"{type(self).__name__}.sample()", unknown, SampleOptions.__annotations__
            )
        if monotonic() >= self._check_at:
            await self._check("sample")
        buffer, guard = self._sampling
        collator = self._collator(
            buffer, device, keys, sequence_length, boundary, n_step, gamma, future, offsets, jagged
        )
        client, count, beta = buffer.client, collator.count(batch_size), collator.beta(beta)
        if timeout is not None:
            timeout = checks.timeout(timeout)
        if (batch := client.try_sample(collator.request, count, collator.device)) is None:
            deadline = Deadline("A learner", timeout)
            batch = await client.sample(collator.request, count, collator.device, deadline, guard)
        return collator.deliver(batch, beta)

    def batches(
        self, /, batch_size: int, *, prefetch: int | None = None, **options: Unpack[SampleOptions]
    ) -> "Iteration[TensorDict]":
        """`sample(batch_size, **options)` again and again, until no further batch can come.

        By default each batch is one that `sample` could return at that moment.

        Args:
            prefetch: Keep so many batches sampled and transformed on another thread. Those miss
                the rows, updates and priorities that come after them.
        """
        checks.keywords(f"{type(self).__name__}.batches()", options, SampleOptions.__annotations__)
        self._replay("batches")
        if prefetch is not None:
            prefetch = checks.whole("prefetch", prefetch, 0, limit=checks.MAX_PREFETCH)
        form: dict[str, Any] = dict(options)
        timeout, given_beta = checks.timeout(form.pop("timeout", None)), form.pop("beta", None)
        prefetcher: Prefetcher | PrefetchThread | None = None

        def begin(buffer: BufferService, guard: Guard) -> Prefetcher | PrefetchThread:
            client, collator = buffer.client, self._collator(buffer, **form)
            count, beta = collator.count(batch_size), collator.beta(given_beta)
            if not prefetch or client.config.spec.queue:  # Another learner may want those rows.
                return Prefetcher(collator, count, beta, guard, ahead=prefetch is None)

            async def sample(deadline: Deadline) -> Sampled:
                request, device = collator.request, collator.device
                batch = await client.sample(request, count, device, deadline, guard)
                return Sampled(collator.deliver(batch, beta), [(collator, batch)])

            return PrefetchThread(sample, [client], prefetch)

        async def step(check_open: Callable[[], None]) -> "TensorDict":
            nonlocal prefetcher
            if monotonic() >= self._check_at:
                await self._check("batches")
                check_open()
            buffer, pipeline_guard = self._sampling
            if not buffer.client.current:
                buffer.client.check()
            if prefetcher is None:
                prefetcher = begin(buffer, partial(_guard_both, check_open, pipeline_guard))
            try:
                batch = prefetcher.take()
                return await prefetcher.next(timeout) if batch is None else batch
            except FinishedError:
                raise StopAsyncIteration from None

        def at_hand() -> "TensorDict | None":
            buffer, _ = self._replay("batches")
            if not (isinstance(prefetcher, Prefetcher) and buffer.running):
                return None
            buffer.client.check()
            return prefetcher.take()

        def close() -> None:
            if prefetcher:
                prefetcher.close()

        return Iteration(step, close, at_hand=at_hand)

    async def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of sampled rows. `priority` is `[B]` or `[B, 1]`.

        It is in effect for this caller's next `sample`. Rows that were evicted are passed over.
        Where an index is repeated, the last priority wins. A sequence's goes to its first row.

        Raises:
            SchemaError: A priority is NaN, infinite or negative. None was changed.
        """
        client = await self._replay("update_priority")[0].ready()
        if client.config.spec.alpha is None:
            raise OptionError("update_priority needs a buffer with sampler=hr.Prioritized().")
        if getattr(index, "nbytes", 0) > _QUICK_INDEX_BYTES:
            checked = await read_in_thread(partial(arguments.priority_update, index, priority))
        else:
            checked = arguments.priority_update(index, priority)
        await client.update_priority(*checked)

    async def get(
        self,
        /,
        index: Any,
        *,
        missing: Literal["error", "skip"] = "error",
        **options: Unpack[ReadOptions],
    ) -> "TensorDict":
        """The rows with these indices, in that order, or the windows that start at them.

        The options are those of `sample`. The rate limit doesn't count these rows.

        Args:
            index: Some of a batch's `"index"`. Of sequences' `[B, L]`, the first steps count.
            missing: `"skip"` leaves out what is evicted, or can't start such a window.

        Raises:
            EvictedError: The buffer no longer holds one of the rows.
        """
        form: Any = options
        timeout = None
        if options or missing != "error":
            checks.keywords(f"{type(self).__name__}.get()", options, ReadOptions.__annotations__)
            checks.one_of("missing", missing, ("error", "skip"))
            timeout = checks.timeout(form.pop("timeout", None))
        ids, (buffer, _) = arguments.anchors_of(index), self._replay("get")
        client, collator = await buffer.ready(), self._collator(buffer, **form)
        collator.count(len(ids) or 1)
        batch = await client.get(collator.request, ids, collator.device, Deadline("get()", timeout))
        if len(batch.ids) < len(ids) and missing == "error":
            raise await _absence(client, ids[~np.isin(ids, batch.ids)], collator)
        return collator.transformed(collator.collate(batch))

    def rows(
        self, /, batch_size: int = 4096, *, keys: Keys | None = None, device: Device = None
    ) -> "Iteration[TensorDict]":
        """Once over the rows that the buffer holds at the first step, as they are stored.

        Each episode's rows come in order, though episodes interleave. An episode that outgrew its
        shard, or that a restore had to cut, comes as interleaved pieces, each in order. Rows that
        are evicted before their turn are left out. No transform is applied, and the rate limit
        doesn't count them.
        """
        self._replay("rows")
        count = checks.whole("batch_size", batch_size, limit=checks.MAX_BATCH_ROWS)
        cursor = _RowCursor(count)

        async def step(check_open: Callable[[], None]) -> "TensorDict":
            buffer, _ = self._replay("rows")
            await buffer.ready()
            return await cursor.next(self._collator(buffer, device, keys), check_open)

        return Iteration(step)

    async def update(
        self, /, index: Any, data: Any, *, boundary: Boundary = "strict", mask: Any = None
    ) -> None:
        """Rewrite stored keys of sampled rows. A reader sees each row all old or all new.

        Rows that were evicted are passed over. Where a row is repeated, its last value wins.

        Args:
            index: A batch's `"index"`, sliced or reshaped as the data is. Padding, which is -1, is
                passed over. With `[B, L]`, data of `[B, ...]` goes to the first steps.
            data: A TensorDict or a dict, with new values for some of the stored keys.
            boundary: Has no effect, as each step of a sequence has its own index.
            mask: Which rows to write, if not all.

        Raises:
            SchemaError: A key isn't stored, doesn't fit, defines the episodes, or is text,
                ragged, compressed or compact. Nothing was changed.
        """
        checks.one_of("boundary", boundary, BOUNDARIES)
        client = await self._replay("update")[0].ready()
        if len((update := await checked_update(client, index, data, mask)).ids):
            await client.update(update)

    async def load(
        self,
        path: str | os.PathLike[str],
        *,
        keys: Mapping[str, str | tuple[str, ...] | None] | None = None,
        max_episode_steps: int | None = None,
        split: str | None = None,
        next_observations: bool | None = None,
        evict: bool = False,
        allow_nan: bool = False,
    ) -> int:
        """Add a dataset's episodes, as rows like collected ones. Returns how many rows it had.

        The rate limit doesn't count them. Nothing is unpickled.

        Args:
            path: A dataset of Minari, LeRobot v3, robomimic or imitation, or an HDF5 or npz file
                with D4RL's names.
            keys: The key for each array that has another name, or isn't loaded by default.
                None leaves an array out.
            max_episode_steps: The env's time limit. It tells timeouts from terminations where the
                file doesn't, and a longer episode is refused.
            split: Loads only this one of LeRobot's splits, or of robomimic's masks.
            next_observations: Whether rows have them. By default they do, except those of LeRobot
                and robomimic, where the file has none and the buffer needs none. True also says
                that an episode which ends on the next one's first observation really does.
            evict: Lets the oldest rows go if there is no room. Otherwise that is refused.
            allow_nan: Stores NaN and infinite values, which are otherwise refused.

        Raises:
            DatasetError: The file is missing, damaged or ambiguous. Nothing was written.
            SchemaError: The buffer stores other keys. Nothing was written.
        """
        file = checks.path("path", path)
        client = await self._replay("load")[0].ready()
        return await load(
            client,
            file,
            keys=keys,
            max_episode_steps=max_episode_steps,
            split=split,
            next_observations=next_observations,
            evict=evict,
            allow_nan=allow_nan,
        )

    async def export(self, path: str | os.PathLike[str], *, env: Any = None) -> int:
        """Write the episodes as a Minari dataset, while writers go on. Returns how many rows.

        Unfinished episodes end truncated. The folder `path` appears only once it is whole.

        Args:
            path: A folder that doesn't exist yet, or is empty.
            env: An id, env or factory, for its spaces. By default they are unbounded boxes.

        Raises:
            DatasetError: The buffer is empty, or `path` is taken.
        """
        folder = checks.path("path", path)
        client = await self._replay("export")[0].ready()
        return await export(client, folder, env)


async def checked_update(client: Client, index: Any, data: Any, mask: Any) -> Update:
    """Check the arguments of `update` against a buffer, and change nothing yet."""
    from headrace.storage.tensordicts import leaves_of  # See `import_tensordict`.

    if not client.current:
        await client.refresh()
        client.check()
    if (layout := client.layout) is None:
        raise SchemaError("update() rewrites stored keys, and the buffer has never held a row.")
    leaves = leaves_of(data, expected_by(layout.spec, layout))
    checked = partial(arguments.row_update, layout, index, leaves, mask)
    large = sum(leaf.nbytes for leaf in leaves.values()) > QUICK_BYTES
    return await read_in_thread(checked) if large else checked()


def _guard_both(check_open: Callable[[], None], guard: Guard) -> bool:
    """A guard that also ends a wait when its iterator is closed."""
    check_open()
    return guard()


async def _absence(client: Client, ids: Array, collator: Collator) -> HeadraceError:
    """Why `get` found no item for these ids."""
    held = await client.held(ids) if collator.request.window.selective else np.zeros(len(ids), bool)
    what = f"{len(ids):,} of the rows, such as index {ids[held.argmin()]},"
    if held.all() and isinstance(collator.request.window, Offsets):
        return EvictedError(
            f"{what} need steps for offsets that are evicted or still to come. Pass "
            "missing='skip' to leave them out."
        )
    if held.all():
        return OptionError(
            f"{what} can't start such a sequence. Pass boundary='pad', or missing='skip'."
        )
    return EvictedError(
        f"{what} are evicted, or were never in this buffer. Pass missing='skip' to leave them out."
    )


class _RowCursor:
    """Goes once over the rows that a buffer holds at its first step, `count` at a time.

    It moves through all shards at the same pace, oldest rows first, as those are evicted next.
    """

    def __init__(self, count: int) -> None:
        self._count, self._done = count, 0
        self._held: dict[int, range | Array] | None = None

    async def next(self, collator: Collator, check_open: Callable[[], None]) -> "TensorDict":
        client = collator.client
        if self._held is None:
            self._held = await client.held_rows()
        sizes = [len(serials) for serials in self._held.values()]
        while (first := self._done) < sum(sizes):
            check_open()
            end, ids = min(sum(sizes), first + self._count), [NO_IDS]
            spans = zip(self._held.items(), _shares(first, sizes), _shares(end, sizes), strict=True)
            for (shard, serials), start, stop in spans:
                ids.append(client.config.spec.ids.of(as_array(serials[start:stop]), shard))
            deadline = Deadline("rows()")
            batch = await client.get(
                collator.request, np.concatenate(ids), collator.device, deadline
            )
            if first == self._done:  # Or another task has taken these meanwhile.
                data = collator.collate(batch)
                self._done = end
                if len(data):
                    return data
            await asyncio.sleep(0)
        raise StopAsyncIteration


def _shares(count: int, sizes: list[int]) -> list[int]:
    """How many of the first `count` rows each shard gives. It never falls as `count` grows."""
    shares, rest = [], sum(sizes)
    for size in sizes:
        shares.append(share := count * size // rest if rest else 0)
        count, rest = count - share, rest - size
    return shares
