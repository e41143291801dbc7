"""The published weights on one machine, and a pipeline's switches.

Invariant: an actor loads a whole version or none. Publishing fills the bank that is not in use and
then moves the version, so a publisher that dies leaves the old one whole. Publishers hold the lock
while they copy. Actors don't, so they load side by side: only the second publisher after one began
can reach its bank, and then it loads again, with the lock. Each key has the version that last set
it, so a partial update leaves alone what an actor has for the others.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, replace

import numpy as np

from headrace.actors.runtime.runtime import repeatable
from headrace.storage.schema import Array, Block, Field, Schema, aligned
from headrace.storage.shm.memory import Segment, SegmentHandle
from headrace.storage.shm.mutex import Mutex
from headrace.storage.shm.notifier import Notifier
from headrace.storage.threads import QUICK_BYTES, in_thread, may_block, run_blocking

VERSION, PAUSED, ROUNDS, ROUNDS_LIMIT, CLOSED, REPLACED, _BANK, _BEGUN = range(8)
UNLIMITED = 1 << 62
ATTRIBUTES, ATTRIBUTES_FIELD = ".attributes", Field((1 << 14,), "uint8")
_MUTEX, _NOTIFIER, _BANKS = 64, 128, 192
_STAMPS = ("", "stamps")
_TORN = -2  # The stamp of a key that is being written.


@dataclass(frozen=True)
class PlainAttributes:
    """What the first policy has outside its state dict, as `attributes.py` describes it.

    Attributes:
        texts: A text for each attribute's value.
        read: Those that a call of the policy reads.
        travel: Whether new numbers and text can take effect.
    """

    texts: Mapping[str, str]
    read: Set[str] = frozenset()
    travel: bool = True


class WeightFields(dict[str, Field]):
    """The tensors of a state dict. A version may also have the key `ATTRIBUTES`."""

    attributes = PlainAttributes({})


@dataclass(frozen=True)
class Address:
    """What a process on the weight store's machine needs to open it."""

    fields: WeightFields
    handle: SegmentHandle


class WeightStore:
    """`words` holds, by the names above:

    VERSION: The newest version, or -1 before the first.
    PAUSED: 0, or the number of the pause for which collectors must stop before their next step.
    ROUNDS: How many rollouts each collector may begin. Each update adds one, up to ROUNDS_LIMIT.
    CLOSED: Whether the pipeline has closed.
    REPLACED: Whether a buffer that had this store now has another.
    """

    def __init__(
        self, fields: WeightFields, handle: SegmentHandle | None = None, *, after: int = -1
    ) -> None:
        """Open the store at `handle`, or make one whose first version will follow `after`."""
        schema: Schema = {(name,): field for name, field in fields.items()}
        schema[ATTRIBUTES,], self._names = ATTRIBUTES_FIELD, [*fields, ATTRIBUTES]
        block = Block({**schema, _STAMPS: Field((len(schema),), "int64")}, 1)
        nbytes = aligned(block.nbytes)
        segment = Segment.open(handle) if handle else Segment.create(_BANKS + 2 * nbytes)
        # Through this process's own descriptor, so that others can open it while it holds it.
        held = replace(segment.handle, pid=os.getpid(), descriptor=segment.descriptor)
        self.fields, self.address = fields, Address(fields, held)
        self.words = segment.array(0, (8,), np.int64).data
        self.notifier = Notifier(segment, _NOTIFIER)
        self._mutex = Mutex(segment, _MUTEX, "the weights' lock", create=handle is None)
        self._banks = [block.views(segment.bytes[_BANKS + n * nbytes :], ()) for n in range(2)]
        if handle is None:
            self._banks[0][_STAMPS][:] = self._banks[1][_STAMPS][:] = -1
            self.words[VERSION], self.words[_BANK] = -1, after << 1
            self.words[ROUNDS] = self.words[ROUNDS_LIMIT] = UNLIMITED

    @classmethod
    def open(cls, address: Address) -> "WeightStore":
        return cls(address.fields, address.handle)

    def set(self, word: int, value: int) -> None:
        self.words[word] = value
        self.notifier.notify()

    def publish(self, weights: Mapping[str, Array], version: int | None = None) -> int:
        """Make the next version, or the given one. It may block while it waits for the lock."""
        with self._locked():
            if (
                sum(f.nbytes for name, f in self.fields.items() if name not in weights)
                > QUICK_BYTES
            ):
                may_block()  # The other weights may have to be carried over.
            self.words[_BEGUN] += 1
            bank = self.words[_BANK] & 1
            new_round = version is None
            version = (self.words[_BANK] >> 1) + 1 if version is None else version
            old, new = self._banks[bank], self._banks[1 - bank]
            for place, name in enumerate(self._names):
                stamp = version if name in weights else old[_STAMPS][place]
                if name in weights or new[_STAMPS][place] != stamp:
                    new[_STAMPS][place] = _TORN
                    new[name,][...] = weights[name] if name in weights else old[name,]
                    new[_STAMPS][place] = stamp
            self.words[_BANK] = version << 1 | 1 - bank  # One store switches both.
            self.words[VERSION] = version
            if new_round:
                self.words[ROUNDS] = min(self.words[ROUNDS] + 1, self.words[ROUNDS_LIMIT])
        self.notifier.notify()
        return version

    async def wait_for_version(self, newer_than: int, seconds: float) -> int:
        """The newest version. Unless it is newer than that, this first waits for a change."""
        mark = self.notifier.mark()
        if self.words[VERSION] <= newer_than and seconds:
            await self.notifier.wait(mark, seconds)
        return self.words[VERSION]

    async def until_unlocked(self) -> None:
        """Wait, off the event loop, for a publisher that is copying."""

        def pass_through() -> None:
            with self._locked():
                pass

        await run_blocking(pass_through)

    def load(self, after: int, use: Callable[[dict[str, Array]], None]) -> int:
        """Have `use` copy the keys set since version `after`, and return the newest. Blocks.

        If `use` is called a second time, what it got first may have been torn.
        """
        with self._locked():
            begun, (version, weights) = self.words[_BEGUN], self._newest(after)
        use(weights)
        with self._locked():
            if self.words[_BEGUN] > begun + 1:
                version, weights = self._newest(after)
                use(weights)
        return version

    def _newest(self, after: int) -> tuple[int, dict[str, Array]]:
        version, bank = self.words[_BANK] >> 1, self._banks[self.words[_BANK] & 1]
        self.words[VERSION] = version  # Its publisher may have died before saying so.
        stamps = zip(self._names, bank[_STAMPS].tolist(), strict=True)
        return version, {name: bank[name,] for name, stamp in stamps if stamp > after}

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._mutex.acquire(None)
        try:
            yield
        finally:
            self._mutex.release()

    def copy(self, after: int = -1) -> tuple[int, dict[str, Array]]:
        copies: dict[str, Array] = {}
        version = self.load(after, lambda new: copies.update({n: a.copy() for n, a in new.items()}))
        return version, copies


class WeightServer:
    """The methods of an actor on a store's machine, for processes that can't open the store."""

    _store: WeightStore | None = None
    _newest: "tuple[int, asyncio.Future[tuple[int, dict[str, Array]]]] | None" = None

    async def weights_address(self, first: WeightFields | None) -> Address | None:
        """Where the store is. With `first`, the caller has such weights to publish."""
        return self._store.address if self._store else None

    async def publish_weights(self, weights: dict[str, Array]) -> int:
        assert self._store is not None
        return await in_thread(self._store.publish, weights)

    @repeatable
    async def copy_weights(self) -> tuple[int, dict[str, Array]]:
        """The newest version. All who ask for it while it is being copied share that copy."""
        assert self._store is not None
        if self._newest is None or self._newest[0] != self._store.words[VERSION]:
            copying = asyncio.ensure_future(in_thread(self._store.copy))
            self._newest = self._store.words[VERSION], copying
            copying.add_done_callback(lambda _: setattr(self, "_newest", None))
        return await asyncio.shield(self._newest[1])

    async def wait_for_version(self, newer_than: int, seconds: float) -> int:
        """The newest version, once it is newer than that or the time has passed."""
        if self._store is None:
            await asyncio.sleep(min(seconds, 0.02))
        return await self._store.wait_for_version(newer_than, seconds) if self._store else -1
