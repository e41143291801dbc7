"""The evaluator as a process of its own."""

import asyncio
import os
import signal

import pytest

import headrace as hr
from headrace.control.evaluation import EvaluationRequest, Evaluations, Trained
from tests.collecting import small
from tests.envs import Counter


@pytest.mark.slow
async def test_on_ray_the_actor_is_kept_and_a_killed_one_is_replaced(ray_runtime, tmp_path):
    class Telling(Counter):
        def step(self, action):
            seen, _, terminated, truncated, _ = super().step(action)
            return (
                seen,
                self.np_random.random() + action,
                terminated,
                truncated,
                {"pid": os.getpid()},
            )

    def die_once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return Telling()

    async with small(Telling, num_collectors=1, runtime=ray_runtime, name="killed") as pipe:
        first, second = [await pipe.evaluate(3, seed=5) for _ in range(2)]
        async with await hr.connect("killed") as attached:
            third = await attached.evaluate(3, seed=5, env=die_once)
        stats = await pipe.stats()
    assert first == second
    inline = await hr.evaluate(Telling, episodes=3, seed=5, num_envs=2)
    assert third.returns == first.returns == inline.returns
    pids = {found.infos[0]["pid"] for found in (first, third)}
    assert len(pids - {os.getpid(), stats.actors[0].pid}) == 2
    assert stats.restarts == 0


async def test_a_caller_that_is_cancelled_as_the_pipeline_closes_stays_cancelled():
    plan = hr.Pipeline("CartPole-v1", runtime=hr.Inline())._service.config
    evaluations = Evaluations(plan, plan.collector_configs())
    order = EvaluationRequest(1, 0, "deterministic", 10, None)
    playing = asyncio.ensure_future(evaluations.run(order, Trained({})))
    await asyncio.sleep(0)
    playing.cancel()
    await evaluations.close()
    with pytest.raises(asyncio.CancelledError):
        await playing
