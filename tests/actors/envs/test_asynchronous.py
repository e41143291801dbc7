"""No env waits for another: `async def` envs, and pools with a `batch_size`."""

import asyncio
import functools
import itertools

import envpool
import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AutoresetMode
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import both_inferences, collect, listing_buffer, small, stored
from tests.envs import assert_consecutive, assert_transitions
from tests.kinds import Awaited

PATIENCE = 1234  # A step_timeout that only `failing` reaches.


async def test_hundreds_step_at_once_and_one_that_stands_still_holds_up_none():
    inside, most, names = set(), [0], itertools.count()

    class Remote(Awaited):
        def __init__(self):
            super().__init__()
            self.stuck, self.loop = next(names) == 7, asyncio.get_running_loop()

        async def step(self, action):
            inside.add(self)
            most[0] = max(most[0], len(inside))
            await asyncio.sleep(3600 if self.stuck else 0.001)
            inside.remove(self)
            return await super().step(action)

    options = {"envs_per_collector": 300, "num_collectors": 1, "total_steps": 4800}
    async with small(Remote, buffer=hr.ReplayBuffer(9999), **options) as pipe:
        await pipe.join()
        rows = torch.cat([batch async for batch in pipe.rows()])
    assert_transitions(rows, 3)
    assert (len(rows), len(rows["observation"][:, 0].unique()), most) == (4800, 299, [300])


def failing(how, at=5):
    """A class of envs, of which the first fails in its step number `at`, and what befalls them."""
    events, numbers = [], itertools.count()

    class Failing(Awaited):
        def __init__(self):
            super().__init__()
            self.number, self.steps = next(numbers), 0
            if self.number == 0:
                loop = asyncio.get_running_loop()
                loop.call_later = functools.partial(self.call_later, loop.call_later)

        def call_later(self, original, delay, *call, **options):
            """The timeout of that one step comes at once, so that no sound call has to be quick."""
            is_its_timeout = delay == PATIENCE and call[1] == 0 and self.steps == at - 1
            return original(0.01 if is_its_timeout else delay, *call, **options)

        async def step(self, action):
            self.steps += 1
            if (self.number, self.steps) == (0, at):
                await how()
            if self.steps == 1:
                events.append((self.number, self.level))
            await asyncio.sleep(0.002)
            return await super().step(action)

        async def close(self):
            await asyncio.sleep(0)
            events.append((self.number, "closed"))

    return Failing, events


async def raises():
    raise ConnectionError("The robot is gone.")


async def hangs():
    await asyncio.sleep(3600)


async def hangs_and_swallows_a_cancellation():
    with pytest.raises(asyncio.CancelledError):
        await hangs()
    await hangs()


async def awaits_something_cancelled():
    (future := asyncio.Future()).cancel()
    await future


@pytest.mark.parametrize(
    "how", [raises, hangs, hangs_and_swallows_a_cancellation, awaits_something_cancelled]
)
async def test_an_env_that_fails_is_rebuilt_alone_and_no_window_spans_that(how, caplog):
    env, events = failing(how)
    options = {"num_collectors": 1, "step_timeout": PATIENCE, "buffer": hr.ReplayBuffer(99_999)}
    async with small(env, **options) as pipe:
        while len((await pipe.sample(500))["observation"][:, 0].unique()) < 3:
            await asyncio.sleep(0.05)
        await pipe.pause()
        rows = torch.cat([batch async for batch in pipe.rows()])
        windows = await pipe.get(rows["index"], sequence_length=2, boundary="cross", missing="skip")
        stats = await pipe.stats()
    assert (stats.restarts, stats.dropped_steps) == (0, 1)
    assert [event for event in events if event[1] == "closed"][0] == (0, "closed")  # noqa: RUF015
    assert len(events) == 6
    assert caplog.text.count("is rebuilt alone") == 1
    assert (f"hung for step_timeout={PATIENCE}" in caplog.text) == ("hangs" in how.__name__)
    assert_transitions(rows, 3)
    assert torch.equal(*windows["observation"][..., 0].T)


async def test_a_dense_rollout_ends_the_episode_of_an_env_that_failed():
    env, _ = failing(raises)
    rollout = await collect(env, num_collectors=1)
    assert rollout["next", "observation"][0, :, 2].tolist() == [1, 2, 3, 1, 1, 2, 3, 1]
    assert rollout["next", "truncated"][0, :, 0].tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
    assert torch.equal(rollout["is_init"][:, 1:], rollout["next", "done"][:, :-1])


async def test_a_rebuilt_env_has_the_attributes_that_were_set():
    env, events = failing(raises, at=40)
    async with small(env, num_collectors=1) as pipe:
        await pipe.set_attr("level", 4)  # The queue holds the collector to 16 steps of each env.
        async for _ in pipe.rollouts():
            if (2, 4) in events or (2, 0) in events:
                break
    assert (2, 4) in events


async def test_an_env_that_keeps_failing_fails_its_collector():
    class Broken(Awaited):
        async def step(self, action):
            await raises()

    with pytest.raises(hr.WorkerError, match="The robot is gone"):
        await collect(Broken, max_restarts=1)


async def test_a_call_comes_between_two_steps_and_is_awaited():
    class Busy(Awaited):
        stepping = False

        async def step(self, action):
            self.stepping = True
            await asyncio.sleep(0.005)
            self.stepping = False
            return await super().step(action)

        async def look(self):
            before = self.stepping
            await asyncio.sleep(0.01)
            return before or self.stepping

    async def make():
        await asyncio.sleep(0)
        return Busy()

    async with small(make, buffer=hr.ReplayBuffer(999)) as pipe:
        await pipe.sample(1)
        assert await pipe.call("look") == [False] * 4


async def test_a_wrapper_that_does_not_await_is_refused():
    with pytest.raises(hr.OptionError, match="its wrappers need one too"):
        await small(lambda: gym.wrappers.TimeLimit(Awaited(), 9)).start()


@pytest.mark.parametrize("env", [Awaited, lambda: cartpoles()])
async def test_a_run_that_has_to_repeat_refuses_them(env):
    with pytest.raises(hr.OptionError, match="needs envs that step together"):
        await small(env, repeatable=True, max_policy_lag=0).start()


async def test_evaluation_takes_each_env_s_first_episode_however_slow_it_is():
    class Long(Awaited):
        async def reset(self, *, seed=None, options=None):
            self.length = self.length if seed is None else 1 + seed * 4
            return await super().reset(seed=seed)

    result = await hr.evaluate(Long, None, 5, seed=0, num_envs=3)
    assert list(result.lengths) == [1, 5, 9, 13, 17]


async def test_they_run_on_ray(ray_runtime):
    options = {"runtime": ray_runtime, "num_collectors": 1, "total_steps": 96}
    async with small(Awaited, buffer=hr.ReplayBuffer(99), **options) as pipe:
        await pipe.join()
        assert_consecutive(await pipe.sample(50, sequence_length=3))


def cartpoles():
    return envpool.make_gymnasium("CartPole-v1", num_envs=5, batch_size=2, num_threads=2)


def games(mode):
    from ale_py.vector_env import AtariVectorEnv

    options = {"img_height": 8, "img_width": 8, "max_num_frames_per_episode": 60, "noop_max": 0}
    return lambda: AtariVectorEnv("pong", 5, batch_size=2, autoreset_mode=mode, **options)


POOLS = {
    "envpool": lambda: cartpoles(),
    "ale next step": lambda: games(AutoresetMode.NEXT_STEP)(),
    "ale same step": lambda: games(AutoresetMode.SAME_STEP)(),
}
every_pool = pytest.mark.parametrize("make", POOLS.values(), ids=POOLS)
COUNTING = {
    "policy": TensorDictModule(
        lambda count, env, named: (count % 2, count + 1, env == named),
        ["count", "env_index", ("info", "env_id")],
        ["action", ("next", "count"), "is_own"],
    ),
    "acting": hr.Acting(initial_state={"count": torch.tensor(0)}),
    "num_collectors": 1,
}


def assert_real(rows):
    seen, following = rows["observation"], rows["next", "observation"]
    if seen.dtype == torch.uint8:
        assert torch.equal(following[..., :-1, :, :], seen[..., 1:, :, :])
    else:
        torch.testing.assert_close(following[..., 0], seen[..., 0] + 0.02 * seen[..., 1])
        assert torch.equal(following[..., 1] > seen[..., 1], rows["action"] == 1)
    assert rows["is_own"].all()
    assert torch.equal(rows["is_init"][..., 0], rows["count"] == 0)


@both_inferences
@every_pool
async def test_a_pool_s_steps_reach_a_buffer_each_with_its_own_env_s_state(make, inference):
    options = {"buffer": listing_buffer(), "total_steps": 600, "inference": inference}
    async with small(make, **COUNTING | options) as pipe:
        rows = await stored(pipe)
        episodes = [episode async for episode in pipe.episodes()]
        assert (await pipe.stats()).dropped_steps == 0
    assert_real(rows)
    assert len(rows) == 600
    ends = rows[rows["next", "done"][:, 0]]
    assert sorted(e.length for e in episodes) == sorted(ends["next", "count"].tolist()) != []
    for episode in rows["collector", "traj_ids"].unique():
        counts = rows["count"][rows["collector", "traj_ids"] == episode]
        assert sorted(counts.tolist()) == list(range(len(counts)))


@every_pool
async def test_a_pool_s_dense_rollouts_are_consecutive_and_on_policy(make):
    rollout = await collect(make, rounds=4, **COUNTING)
    assert_real(rollout)
    assert rollout["policy_version"].tolist() == [[n // 8 for n in range(32)]] * 5
    each = rollout.reshape(20, 8)
    goes_on = ~each["next", "done"][:, :-1, 0]
    assert torch.equal(
        each["observation"][:, 1:][goes_on], each["next", "observation"][:, :-1][goes_on]
    )


@every_pool
async def test_a_pool_restarts_whole_and_is_evaluated(make):
    calls = itertools.count()

    def policy(seen):
        if next(calls) == 30:
            raise ConnectionError("Once.")
        return torch.zeros(len(seen), dtype=torch.int64)

    options = {"buffer": hr.ReplayBuffer(999), "total_steps": 200, "num_collectors": 1}
    async with small(make, policy=policy, **options) as pipe:
        await pipe.join()
        assert_consecutive(await pipe.sample(200, sequence_length=4))
        assert (await pipe.stats()).restarts == 1
        result = await pipe.evaluate(8)
    assert len(result.lengths) == 8
    assert all(7 <= length <= 16 for length in result.lengths)


async def test_a_wrapper_around_such_a_pool_is_refused():
    with pytest.raises(hr.OptionError, match="Leave out the wrapper or batch_size"):
        await small(lambda: gym.vector.VectorWrapper(cartpoles())).start()
