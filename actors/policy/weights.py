"""A pipeline's weights and switches on one machine.

Invariant: an actor loads a whole version or none. Publishing fills the bank that is not in use and
then moves the version, so a publisher that dies leaves the old one whole. Publishers hold the lock
while they copy. Actors don't, so they load side by side: only the second publisher after one began
can reach its bank, and then it loads again, with the lock. Each key has the version that last set
it, so a partial update leaves alone what an actor has for the others.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from headrace.storage.schema import Array, Block, Field, Schema, aligned
from headrace.storage.shm.memory import Handle, Segment
from headrace.storage.shm.mutex import Mutex
from headrace.storage.shm.notifier import Notifier

VERSION, PAUSED, ROUNDS, ROUNDS_LIMIT, CLOSED, _BANK, _BEGUN = range(7)
UNLIMITED = 1 << 62
_MUTEX, _NOTIFIER, _BANKS = 64, 128, 192
_STAMPS = ("", "stamps")


class WeightFields(dict[str, Field]):
    """The tensors of a state dict. `attributes` describes what else the module had at first."""

    attributes: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True)
class Address:
    """What a process on the weight store's machine needs to open it."""

    fields: WeightFields
    handle: Handle


class WeightStore:
    """`words` holds, by the names above:

    VERSION: The newest version.
    PAUSED: 0, or the number of the pause for which collectors must stop before their next step.
    ROUNDS: How many rollouts each collector may begin. Each update adds one, up to ROUNDS_LIMIT.
    CLOSED: Whether the pipeline has closed.
    """

    def __init__(self, fields: WeightFields, handle: Handle | None = None) -> None:
        schema: Schema = {(name,): field for name, field in fields.items()}
        block = Block({**schema, _STAMPS: Field((len(fields),), "int64")}, 1)
        nbytes = aligned(block.nbytes)
        segment = Segment.open(handle) if handle else Segment.create(_BANKS + 2 * nbytes)
        self.fields, self.address = fields, Address(fields, segment.handle)
        self.words = segment.array(0, (8,), np.int64).data
        self.notifier = Notifier(segment, _NOTIFIER)
        self._mutex = Mutex(segment, _MUTEX, "the weights' lock", create=handle is None)
        self._banks = [block.views(segment.bytes[_BANKS + n * nbytes :], ()) for n in range(2)]
        if handle is None:
            self._banks[0][_STAMPS][:] = -1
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
            self.words[_BEGUN] += 1
            bank = self.words[_BANK] & 1
            new_round = version is None
            version = (self.words[_BANK] >> 1) + 1 if version is None else version
            old, new = self._banks[bank], self._banks[1 - bank]
            for place, name in enumerate(self.fields):
                if name in weights:
                    new[name,][...], new[_STAMPS][place] = weights[name], version
                else:
                    new[name,][...], new[_STAMPS][place] = old[name,], old[_STAMPS][place]
            self.words[_BANK] = version << 1 | 1 - bank  # One store switches both.
            self.words[VERSION] = version
            if new_round:
                self.words[ROUNDS] = min(self.words[ROUNDS] + 1, self.words[ROUNDS_LIMIT])
        self.notifier.notify()
        return version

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
        stamps = zip(self.fields, bank[_STAMPS].tolist(), strict=True)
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
