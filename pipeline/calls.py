"""What a learner calls, alike on a buffer, on its pipeline, and on a connection to either."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Never, TypedDict, Unpack

import torch

from headrace.actors.replay.sampling import Guard
from headrace.actors.replay.updating import rewrite
from headrace.control.buffer_service import BufferService
from headrace.control.lifecycle import inherited
from headrace.datasets.export import export
from headrace.datasets.load import load
from headrace.prefetch import Iteration
from headrace.replay import reading
from headrace.replay.orders import Boundary, row_ids
from headrace.replay.supply import Supply, supply
from headrace.replay.updates import update_of
from headrace.storage import checks
from headrace.storage.errors import FinishedError, SchemaError
from headrace.storage.sample.future import Future

if TYPE_CHECKING:
    from tensordict import TensorDict

Keys = Sequence[str | tuple[str, ...]]
Device = str | torch.device | None


class ReadOptions(TypedDict, total=False):
    """The keyword arguments that `get` shares with `sample`."""

    sequence_length: int | None
    boundary: Boundary
    n_step: int
    gamma: float | None
    future: Future | None
    keys: Keys | None
    device: Device
    timeout: float | None


class SampleOptions(ReadOptions, total=False):
    """The keyword arguments of `sample`."""

    beta: float | None


@inherited
class ReplayCalls(ABC):
    @abstractmethod
    def _replay(self, call: str) -> tuple[BufferService, Guard]:
        """The buffer that serves this call, and what tells whether its pipeline has ended."""

    async def sample(
        self,
        /,
        batch_size: int,
        *,
        sequence_length: int | None = None,
        boundary: Boundary = "strict",
        n_step: int = 1,
        gamma: float | None = None,
        future: Future | None = None,
        beta: float | None = None,
        keys: Keys | None = None,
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
            beta: Overrides `Prioritized.beta`.
            keys: Gather only these, and those nested in them.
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
        buffer, guard = self._replay("sample")
        access = buffer.at_hand() or await buffer.ready()
        order = access.order(
            batch_size, device, keys, sequence_length, boundary, n_step, gamma, future
        )
        return (await access.sample(order, access.beta(beta), checks.timeout(timeout), guard))[0]

    def batches(
        self, /, batch_size: int, *, prefetch: int | None = None, **options: Unpack[SampleOptions]
    ) -> "Iteration[TensorDict]":
        """`sample(batch_size, **options)` again and again, until no further batch can come.

        By default it draws ahead in whichever way is fastest, for about 50 ms of your loop at a
        time. With `prefetch`, that many batches are sampled ahead on another thread. A batch that
        is drawn ahead doesn't reflect the rows and priorities that came after it.
        """
        checks.keywords(f"{type(self).__name__}.batches()", options, SampleOptions.__annotations__)
        self._replay("batches")
        if prefetch is not None:
            prefetch = checks.whole("prefetch", prefetch, 0, limit=checks.MAX_PREFETCH)
        form: dict[str, Any] = dict(options)
        timeout, beta = checks.timeout(form.pop("timeout", None)), form.pop("beta", None)
        made: list[Supply] = []

        async def step(check_open: Callable[[], None]) -> "TensorDict":
            buffer, pipeline_guard = self._replay("batches")
            access = buffer.at_hand() or await buffer.ready()
            if made and (batch := made[0].take()) is not None:
                return batch
            access.client.check()
            check_open()
            if not made:

                def guard() -> bool:
                    check_open()
                    return pipeline_guard()

                order = access.order(batch_size, **form)
                made.append(supply(access, order, access.beta(beta), guard, prefetch))
            try:
                return await made[0].next(timeout)
            except FinishedError:
                raise StopAsyncIteration from None

        def at_hand() -> "TensorDict | None":
            if not (made and (buffer := self._replay("batches")[0]).running):
                return None
            buffer.client.check()
            return made[0].take()

        return Iteration(step, lambda: made[0].close() if made else None, at_hand=at_hand)

    async def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of sampled rows. Both are `[B]` or `[B, 1]`.

        It is in effect for this caller's next `sample`. Rows that were evicted are passed over.
        Where an index is repeated, the last priority wins.

        Raises:
            SchemaError: A priority is NaN, infinite or negative. None was changed.
        """
        buffer, _ = self._replay("update_priority")
        await (buffer.at_hand() or await buffer.ready()).update_priority(index, priority)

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
            index: Some of a batch's `"index"`.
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
        if (ids := row_ids(index)).ndim > 1:
            raise SchemaError(f"index must be [B], or a sequence batch's, not {list(ids.shape)}.")
        buffer, _ = self._replay("get")
        access = buffer.at_hand() or await buffer.ready()
        order = access.order(ids.size or 1, **form)
        return await reading.get(
            access, ids if ids.ndim else ids[None], order, missing == "skip", timeout
        )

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
        cursor = reading.RowCursor(lambda access: access.order(count, device, keys))

        async def step(check_open: Callable[[], None]) -> "TensorDict":
            return await cursor.next(await self._replay("rows")[0].ready(), check_open)

        return Iteration(step)

    async def update(
        self, /, index: Any, data: Any, *, boundary: Boundary = "strict", mask: Any = None
    ) -> None:
        """Rewrite stored keys of sampled rows. A reader sees each row all old or all new.

        Rows that were evicted are passed over. Where a row is repeated, its last value wins.

        Args:
            index: A batch's `"index"`. With that of sequences, `[B, L, ...]` data goes along each
                window from its first row.
            data: A TensorDict or a dict, with new values for some of the stored keys.
            boundary: The one that the sequences were sampled with.
            mask: Which rows to write. Padded sequences need their `("collector", "mask")`.

        Raises:
            SchemaError: A key isn't stored, doesn't fit, defines the episodes, or is a compact
                observation. Nothing was changed.
        """
        buffer, _ = self._replay("update")
        client = (buffer.at_hand() or await buffer.ready()).client
        if not client.current:
            await client.refresh()
            client.check()
        if (reader := client.reader) is None:
            raise SchemaError("update() rewrites stored keys, and the buffer has never held a row.")
        if update := await update_of(reader.layout, index, data, boundary, mask):
            await rewrite(client, reader, update)

    async def load(
        self,
        path: str | os.PathLike[str],
        *,
        keys: Mapping[str, str | tuple[str, ...]] | None = None,
        max_episode_steps: int | None = None,
    ) -> int:
        """Add a dataset's episodes, as rows like collected ones. Returns how many rows it had.

        The rate limit doesn't count them. Nothing is unpickled.

        Args:
            path: A Minari dataset, HDF5 or npz with D4RL's names, or the imitation library's npz.
            keys: The key for each array that has another name, or isn't loaded by default.
            max_episode_steps: The env's time limit, for a file that doesn't mark its timeouts.

        Raises:
            DatasetError: The file is missing, damaged or ambiguous. Nothing was written.
            SchemaError: The buffer stores other keys. Nothing was written.
        """
        file = checks.path("path", path)
        client = (await self._replay("load")[0].ready()).client
        return await load(client, file, keys, max_episode_steps)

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
        client = (await self._replay("export")[0].ready()).client
        return await export(client, folder, env)
