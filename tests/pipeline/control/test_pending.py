"""While actors wait for a node, the others get on, and `scale` can make room."""

import asyncio
import threading

import headrace as hr
from headrace.storage.threads import background
from tests.collecting import small
from tests.envs import Counter
from tests.faults import EPISODE, Constant, counter, until
from tests.pipeline.control.test_scaling import ROLLOUT, assert_exact, learn, limited


class Seats(hr.Inline):
    """A cluster at its largest: collectors and inference actors queue for `count` seats."""

    def __init__(self, count):
        self._free, self._seated = asyncio.Semaphore(count), set()

    def may_wait(self, role, device="cpu"):
        return role in ("collector", "inference")

    async def _place(self, role, index, node, name, device, on_pending):
        if not self.may_wait(role):
            return await super()._place(role, index, node, name, device, on_pending)
        if self._free.locked():
            on_pending({"seat": 1})
        try:
            await self._free.acquire()
        finally:
            on_pending(None)
        actor = await super()._place(role, index, node, name, device, on_pending)
        self._seated.add(actor)
        end = actor.kill

        def kill():
            end()
            if actor in self._seated:
                self._seated.remove(actor)
                self._free.release()

        actor.kill = kill
        return actor

    async def lose(self, worker, *, with_its_seat=False):
        async def lose():
            if with_its_seat:
                self._seated.remove(worker.actor)
            worker.actor.kill()

        await background().run(lose())


async def running_and_pending(pipe, count, *pending):
    async def so():
        stats = await pipe.stats()
        running = sum(each.role == "collector" for each in stats.actors)
        return (running, *(each.role for each in stats.pending)) == (count, *pending)

    await until(so)


async def test_scaling_down_makes_room_for_an_inference_actor_whose_seat_was_taken(tmp_path):
    options = {"policy": Constant(), "inference": "central", "num_collectors": 3}
    seats = Seats(3)
    async with small(counter, buffer=limited(), total_steps=512, runtime=seats, **options) as pipe:
        workers = pipe._service.workers
        await running_and_pending(pipe, 2, "collector")
        await seats.lose(workers.servers[0])
        await running_and_pending(pipe, 3, "inference")
        await until(lambda: workers.collectors[2].grant.limit)  # Its step waits for an action.
        await pipe.scale(2)
        await running_and_pending(pipe, 2)
        await assert_exact(pipe, 512, tmp_path)


async def test_a_collector_that_has_finished_takes_the_steps_of_one_that_is_pending(tmp_path):
    go_on, seats = threading.Event(), Seats(2)

    class Held(Counter):
        def step(self, action):
            go_on.wait()
            return super().step(action)

    def env(context):
        return (Held if context.index else Counter)(EPISODE)

    options = {"buffer": hr.ReplayBuffer(4096), "total_steps": 20 * ROLLOUT, "runtime": seats}
    async with small(env, **options) as pipe:
        first, second = pipe._service.workers.collectors
        try:
            await until(lambda: first.grant.position == 10 * ROLLOUT)
            await seats.lose(second, with_its_seat=True)
        finally:
            go_on.set()
        await assert_exact(pipe, 20 * ROLLOUT, tmp_path)


async def test_a_retired_collector_leaves_its_seat_to_one_that_is_pending(tmp_path):
    async with small(counter, buffer=limited(), total_steps=2048, runtime=Seats(2)) as pipe:
        await learn(pipe, 64)
        second = pipe._service.workers.collectors[1]
        client = pipe._service.client
        await until(lambda: client.why_writers_wait() and second.status.in_flight == 2)
        await pipe.scale(1)
        await pipe.scale(2)
        await running_and_pending(pipe, 2)
        await assert_exact(pipe, 2048, tmp_path)
