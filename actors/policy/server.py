"""The inference actor: it runs the policy on batches of several collectors' requests.

It keeps nothing between batches: recurrent state travels with each request. So when it dies,
its successor takes the unanswered requests and no step is lost.
"""

import asyncio
import importlib
from time import monotonic

import numpy as np

from headrace.actors.envs.spaces import Interface
from headrace.actors.options import Central, Context, PolicyRecipe
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.weights import Address, WeightStore
from headrace.actors.runtime.failure import Failure
from headrace.actors.transport.queue import LocalReceiver, Polling, QueueAddress, Receiver, Slot

_TURN = 0.01  # Seconds of answering after which the actor's other calls get their turn.


class InferenceServer:
    """The supervisor calls `probe`, `start`, `serve` for each collector, and then `check`."""

    def __init__(self, recipe: PolicyRecipe, central: Central, context: Context) -> None:
        self._recipe, self._context = recipe, context
        self._max_batch = central.max_batch or 1 << 62
        usual_wait = 0.0 if recipe.acting.device == "cpu" else 0.001
        self._max_wait = usual_wait if central.max_wait is None else central.max_wait
        self._polling = Polling(enabled=not recipe.shares_process)
        self._local: list[LocalReceiver] = []
        self._receivers: dict[int, Receiver] = {}
        self._answered: dict[Receiver, float] = {}
        self._timer: asyncio.Handle | None = None
        self._due = False
        self._failure: Failure | None = None

    async def setup(self) -> None:
        """Import PyTorch, while the collectors build their envs."""
        importlib.import_module("headrace.actors.policy.torch_policy")

    async def probe(self, interface: Interface) -> Signature:
        """Build the policy, and try it on a collector's envs."""
        from headrace.actors.policy.torch_policy import make_policy

        self._policy = make_policy(self._recipe, self._context, interface)
        return self._policy.signature

    async def start(self, store: Address) -> None:
        self._policy.store = WeightStore.open(store)

    async def serve(self, collector: int, source: QueueAddress, node: str) -> None:
        """Answer a collector's requests from now on, in place of its predecessor's."""
        if old := self._receivers.pop(collector, None):
            old.close()
            del self._answered[old]
        receiver = self._receivers[collector] = source.connect(node)
        self._answered[receiver] = 0.0
        self._local = [each for each in self._answered if isinstance(each, LocalReceiver)]
        receiver.arrived = self._arrived

    def _arrived(self) -> None:
        """Run a batch at the end of this turn of the loop if one is complete, else set a timer."""
        if self._due:
            return
        if self._complete():
            self._due = True
            asyncio.get_running_loop().call_soon(self._run)
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._max_wait, self._run)

    def _complete(self) -> bool:
        """Whether the requests that have come need wait for no other."""
        waiting = sum([item.shape[0] for receiver in self._answered for item in receiver.items])
        if not waiting or not self._max_wait or waiting >= self._max_batch:
            return waiting > 0
        # A collector that has had its answer for longer than the deadline is slow, not busy.
        since = monotonic() - self._max_wait
        return all(receiver.items or at <= since for receiver, at in self._answered.items())

    def _look(self) -> bool:
        for receiver in self._local:
            receiver.poll()
        return self._complete()

    def _run(self) -> None:
        if self._timer:
            self._timer.cancel()
        # Only the loop brings requests from other machines.
        ends = monotonic() + _TURN * (len(self._local) == len(self._receivers))
        self._timer, self._due = None, True
        try:
            while self._failure is None:
                while batch := self._take():
                    self._answer(batch)
                if monotonic() >= ends or not self._polling.until(self._look):
                    break
        except (Exception, SystemExit) as error:
            self._failure = Failure.of(error)
        self._due = False
        if self._failure is None and any(receiver.items for receiver in self._answered):
            self._arrived()

    def _take(self) -> list[tuple[Receiver, Slot]]:
        batch, room = list[tuple[Receiver, Slot]](), self._max_batch
        for receiver in self._answered:
            while receiver.items and (not batch or receiver.items[0].shape[0] <= room):
                batch.append((receiver, receiver.items.popleft()))
                room -= batch[-1][1].shape[0]
        return batch

    def _answer(self, batch: list[tuple[Receiver, Slot]]) -> None:
        policy = self._policy
        policy.refresh()
        if any(item.note for _, item in batch):
            policy.begin_rollout(1)
        # Always a copy, so that a policy which changes its input can't spoil a request.
        keys = policy.signature.inputs
        outputs = policy.act(
            {k: np.concatenate([item.arrays[k] for _, item in batch]) for k in keys}
        )
        first, now = 0, monotonic()
        for receiver, item in batch:
            rows = slice(first, first := first + item.shape[0])
            receiver.release(item, policy.version, {key: out[rows] for key, out in outputs.items()})
            self._answered[receiver] = now

    async def check(self) -> None:
        """Raise if the policy has. No answer means that it is stuck."""
        if self._failure:
            raise self._failure.error()

    async def stop(self) -> None:
        for receiver in self._receivers.values():
            receiver.close()
        self._receivers, self._answered, self._local = {}, {}, []

    async def close(self) -> bool:
        """It has no envs to close."""
        return False
