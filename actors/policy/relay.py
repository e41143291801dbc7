"""The actor that stands for a pipeline where its driver can't.

On another machine it holds that machine's store, so that weights cross the network once a node.
On the driver's machine it carries the pipeline's name, for programs that connect to it.
"""

from typing import Any

from headrace.actors.policy import weight_store
from headrace.actors.policy.weight_store import Address, Fields, WeightStore
from headrace.storage.schema import Array
from headrace.storage.threads import in_thread


class Relay:
    def __init__(self) -> None:
        self._notice: Any = None

    async def open(self, fields: Fields, home: Address | None = None) -> Address:
        self._store = WeightStore.open(home) if home else WeightStore(fields)
        return self._store.address

    async def mirror(self, version: int, weights: dict[str, Array]) -> None:
        await in_thread(lambda: self._store.publish(weights, version, wait=True))

    async def switch(self, paused: int, rounds: int) -> None:
        self._store.set(weight_store.PAUSED, paused)
        self._store.set(weight_store.ROUNDS, rounds)

    async def publish(self, weights: dict[str, Array]) -> int:
        return await in_thread(lambda: self._store.publish(weights, wait=True))

    async def weights(self) -> dict[str, Array]:
        return (await in_thread(self._store.copy))[1]

    async def post(self, notice: Any) -> None:
        """Keep what connecting programs are told. It is None until the pipeline has started."""
        self._notice = notice

    async def describe(self) -> tuple[str, Any]:
        return "pipeline", self._notice
