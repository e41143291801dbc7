"""`evaluate` plays whole episodes on one frozen version, and leaves the pipeline as it was."""

import asyncio
import functools
import itertools
import random
import sys
import threading

import envpool
import gymnasium as gym
import imageio_ffmpeg
import mo_gymnasium
import numpy as np
import pytest
import torch
import torchrl.envs
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule, interaction_type

import headrace as hr
from headrace.actors.collect import evaluator
from tests.collecting import small
from tests.envs import Counter
from tests.kinds import KINDS, Simulator, Torch, Turns


class Paid(Counter):
    """Pays the action. An episode has `seed % 5 + 1` steps, unless `length` is given."""

    action_space = gym.spaces.Box(-np.inf, np.inf, ())

    def __init__(self, length=None, hook=None):
        super().__init__(length)
        self.fixed, self.hook, self.closed = length, hook, None

    def reset(self, *, seed=None, options=None):
        self.length = self.fixed or (seed or 0) % 5 + 1
        return super().reset(seed=seed)

    def step(self, action):
        if self.hook:
            self.hook()
        seen, _, terminated, truncated, _ = super().step(action)
        return seen, float(action), terminated, truncated, {"seed": self.name}

    def close(self):
        if self.closed:
            self.closed.set()


class Sum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("a", "b", "noise"):
            self.register_buffer(name, torch.tensor(0.0))

    def forward(self, seen):
        return self.a + self.b + self.noise * torch.randn(len(seen))


def paying(**options):
    return small(Paid, **{"policy": Sum(), "num_collectors": 1} | options)


CALLS, STEPS = [], []


def count_step():
    STEPS.append(1)


def remember(seen, count, *info):
    time = seen[..., 2].reshape(len(count), -1)[:, 0]
    read = info[0].reshape(len(count), -1)[:, 0] if info else time
    CALLS.append(torch.stack([count - time, 10 + read - time])[:, time < 3])
    return seen[..., 2] % 2, count + 1


@pytest.mark.parametrize("name", KINDS)
async def test_every_kind_of_env_is_played_with_its_state_and_info(name):
    kind = KINDS[name]
    reads = [(*kind.group, "observation"), "count", (*kind.group, "info", "time")]
    writes = [(*kind.group, "action"), ("next", "count")]
    async with small(
        kind.make,
        policy=TensorDictModule(remember, reads if kind.has_info else reads[:2], writes),
        acting=hr.Acting(initial_state={"count": torch.tensor(10)}),
        inference="central",
        buffer=hr.ReplayBuffer(99),
        total_steps=1,
    ) as pipe:
        await pipe.join()
        CALLS.clear()
        found = await pipe.evaluate(5)
        assert torch.cat(CALLS[1:], 1).unique().tolist() == [10]  # The first only tries the policy.
        cut = await pipe.evaluate(3, max_steps=2)
    assert (found.returns, found.lengths) == ((7 if kind.group else 6,) * 5, (3,) * 5)
    assert (cut.returns, cut.lengths, cut.infos) == (
        (4 if kind.group else 3,) * 3,
        (2,) * 3,
        ({},) * 3,
    )
    if kind.has_info and not kind.group:
        assert found.infos == ({"time": 3},) * 5


async def test_envpool_and_vector_rewards_are_played():
    def pool(context):
        return envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=context.seed)

    found = await hr.evaluate(pool, episodes=5, seed=1)
    assert found.returns == found.lengths
    assert found == await hr.evaluate(pool, episodes=5, seed=1)
    down = await hr.evaluate(
        lambda: mo_gymnasium.make("deep-sea-treasure-v0"), lambda seen: torch.ones(len(seen)).long()
    )
    assert down.returns == pytest.approx([0.7 - 1] * 10)


async def test_each_player_of_a_turn_based_game_has_an_episode():
    found = await hr.evaluate(lambda: Turns((1, 3, 2)), episodes=6, num_envs=1)
    assert (found.players, found.returns) == ((0, 1, 2) * 2, (1, 6, 3) * 2)


async def test_a_simulator_needs_no_final_observation():
    found = await hr.evaluate(lambda: Simulator(final=None, lengths=(1, 4)), episodes=4)
    assert found.lengths == (1, 4, 1, 4)


@pytest.mark.parametrize("envs", [1, 3, 16])
async def test_short_episodes_get_no_extra_weight_however_many_envs_play(envs):
    found = await hr.evaluate(Paid, episodes=10, seed=20, num_envs=envs)
    assert found.lengths == (1, 2, 3, 4, 5) * 2
    assert [info["seed"] for info in found.infos] == list(range(20, 30))


@pytest.mark.parametrize(("max_steps", "taken"), [(None, 70), (67, 67), (1, 1)])
async def test_no_step_follows_the_last_one_that_is_scored(max_steps, taken):
    STEPS.clear()
    found = await hr.evaluate(lambda: Paid(70, count_step), episodes=1, max_steps=max_steps)
    assert found.lengths == (len(STEPS),) == (taken,)


async def test_a_return_is_added_up_step_by_step_however_many_are_played_at_a_time():
    rewards = np.float32(10 ** np.random.default_rng(0).uniform(-7, 2, 300)).tolist()

    def make():
        return gym.wrappers.TransformReward(Counter(300), lambda time: rewards[time - 1])

    *_, expected = itertools.accumulate(rewards)
    assert (await hr.evaluate(make, episodes=1)).returns == (expected,)


async def test_a_list_shares_the_episodes_and_only_the_pipelines_env_gets_its_attributes():
    async with small([lambda: Counter(2), lambda: Counter(4)]) as pipe:
        assert (await pipe.evaluate(5)).lengths == (2, 2, 2, 4, 4)
        await pipe.set_attr("length", 6)
        assert (await pipe.evaluate(1)).lengths == (6,)
        assert (await pipe.evaluate(2, env=Counter(7))).lengths == (7, 7)


async def test_one_version_is_played_while_newer_ones_are_published():
    began, published = threading.Event(), threading.Event()
    async with paying() as pipe:
        await pipe.update_policy({"a": 1.0})
        waiting = functools.partial(Paid, 3, lambda: (began.set(), published.wait(60)))
        playing = asyncio.ensure_future(pipe.evaluate(4, env=waiting))
        await asyncio.to_thread(began.wait, 60)
        await pipe.update_policy({"a": 2.0})
        published.set()
        found = await playing
    assert (found.returns, found.policy_version) == ((3,) * 4, 1)


@pytest.mark.parametrize("source", [{}, {"policy": None, "policy_factory": Sum}])
async def test_partial_weights_count_for_one_evaluation_and_nothing_is_stored(source):
    async with paying(buffer=hr.ReplayBuffer(99), total_steps=16, **source) as pipe:
        await pipe.join()
        await pipe.update_policy({"a": 1.0})
        before = await pipe.stats()
        both = (pipe.evaluate(1, seed=0, weights=given) for given in ({"b": 2.0}, None))
        assert [found.mean_return for found in await asyncio.gather(*both)] == [3, 1]
        after = await pipe.stats()
    assert (after.steps, after.episodes, after.buffer) == (16, before.episodes, before.buffer)
    assert after.policy_version == 1


async def test_a_seed_gives_one_result_and_leaves_the_callers_generators_alone():
    async with paying() as pipe:
        await pipe.update_policy({"noise": 1.0})
        before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
        first, *others = [await pipe.evaluate(5, seed=seed) for seed in (1, None, None, 1)]
    await hr.evaluate(Torch, episodes=1, seed=torch.initial_seed())
    assert [found == first for found in others] == [False, False, True]
    assert others[0] != others[1]
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before[1:]


async def test_exploration_and_train_mode_are_off_unless_asked_for():
    class Telling(torch.nn.Module):
        def forward(self, seen):
            return torch.full([len(seen)], 2.0 * (interaction_type() == "random") + self.training)

    async with paying(policy=Telling(), acting=hr.Acting(training=True)) as pipe:
        assert (await pipe.evaluate(1, seed=0)).returns == (0,)
        assert (await pipe.evaluate(1, seed=0, exploration="random")).returns == (3,)


async def test_only_max_steps_cuts_an_episode_and_an_endless_one_is_refused(monkeypatch):
    monkeypatch.setattr(evaluator, "ENDLESS", 20)
    limited = gym.wrappers.TimeLimit(Paid(10**9), 70)
    async with paying() as pipe:
        assert (await pipe.evaluate(1, env=limited)).lengths == (70,)
        assert (await pipe.evaluate(1, env=Paid(10**9), max_steps=50)).lengths == (50,)
        with pytest.raises(hr.OptionError, match="pass max_steps="):
            await pipe.evaluate(1, env=Paid(10**9))


async def test_every_collectors_env_and_policy_is_played_also_after_scaling():
    def policy(context):
        return lambda seen: torch.full([len(seen)], float(context.index))

    async with small(lambda context: Paid(context.index + 1), policy_factory=policy) as pipe:
        await pipe.scale(3)
        found = await pipe.evaluate(6)
    assert (found.lengths, found.returns) == ((1, 1, 2, 2, 3, 3), (0, 0, 2, 2, 6, 6))


def normalized():
    return gym.wrappers.NormalizeObservation(Paid(4))


def in_workers():
    return gym.vector.AsyncVectorEnv([normalized], context="fork")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "env",
    [
        normalized,
        lambda: gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(normalized())),
        lambda: gym.vector.SyncVectorEnv([normalized]),
        in_workers,
    ],
    ids=["alone", "below another", "in a vector env", "in workers"],
)
async def test_observations_are_normalized_as_in_the_envs_that_were_trained_on(env):
    options = {"num_collectors": 1, "envs_per_collector": 1, "max_policy_lag": 0}
    async with small(env, policy=lambda seen: seen[:, 2], **options) as pipe:
        await anext(pipe.rollouts())
        [trained] = await pipe.call("obs_rms")
        found = await pipe.evaluate(2)
    expected = ((np.arange(4) - trained.mean[2]) / np.sqrt(trained.var[2])).sum()
    assert found.returns == pytest.approx([expected] * 2, abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "batch"),
    [("VecNorm", None), ("VecNormV2", None), ("VecNormV2", "serial"), ("VecNormV2", "parallel")],
)
async def test_torchrl_s_normalizers_have_the_statistics_that_were_trained_on(name, batch):
    def single():
        keys = {"in_keys": ["time", "reward"], "out_keys": ["normal", "reward"], "decay": 1.0}
        time = torchrl.envs.UnaryTransform(
            ["observation"], ["time"], fn=lambda seen: seen[2:] * 1.0
        )
        return Torch().append_transform(time).append_transform(getattr(torchrl.envs, name)(**keys))

    batches = {
        None: single,
        "serial": lambda: torchrl.envs.SerialEnv(1, single),
        "parallel": lambda: torchrl.envs.ParallelEnv(1, single, mp_start_method="fork"),
    }
    options = {"num_collectors": 1, "envs_per_collector": 1, "rollout_length": 90}
    async with small(batches[batch], max_policy_lag=0, **options) as pipe:
        last = (await anext(pipe.rollouts()))["next", "normal"][0, -1].item()
        found = await pipe.evaluate(2)
    assert [info["normal"] for info in found.infos] == pytest.approx([last] * 2, rel=0.02)
    assert found.returns == pytest.approx([0, 0], abs=0.05)  # Those of 1, 2 and 3, less their mean.


@pytest.mark.parametrize("where", ["single", "members", "vector"])
async def test_an_episode_that_is_cut_is_scored_by_the_same_statistics_as_a_whole_one(where):
    def single():
        return gym.wrappers.TransformReward(
            gym.wrappers.RecordEpisodeStatistics(Counter(4)), np.sign
        )

    def around():
        counting = gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([Counter]))
        return gym.wrappers.vector.TransformReward(counting, np.sign)

    def members():
        return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([single]))

    env = {"single": single, "members": members, "vector": around}[where]
    found = await hr.evaluate(env, episodes=1, max_steps=2)
    assert (found.returns, found.lengths) == ((3,), (2,))


class Ledger(gym.Env):
    """Pays at random, loses lives that end no game, and tells its own sums in its last info."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.total, self.steps = seed, 0.0, 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        reward, ending = float(self.np_random.integers(-5, 9) * action), self.np_random.random()
        self.total, self.steps = self.total + reward, self.steps + 1
        info = {"total": self.total, "steps": self.steps, "seed": self.name or 0}
        return np.full(1, self.steps % 99, "f"), reward, ending < 0.1, ending > 0.95, info


class Lives(gym.Wrapper):
    """Ends an episode at every third step, and resets the game only once it is over."""

    over = True

    def reset(self, **options):
        return self.env.reset(**options) if self.over else (self.seen, {})

    def step(self, action):
        self.seen, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return self.seen, np.sign(reward), terminated or info["steps"] % 3 == 0, truncated, info


def lives():
    return Lives(gym.wrappers.RecordEpisodeStatistics(Ledger()))


def vector(mode):
    return lambda: gym.vector.VectorWrapper(
        gym.vector.SyncVectorEnv([Ledger] * 3, autoreset_mode=mode)
    )


@settings(max_examples=25)
@given(
    st.sampled_from([Ledger, lives, *map(vector, gym.vector.AutoresetMode)]),
    st.integers(1, 9),
    st.integers(1, 5),
    st.integers(1, 99),
)
def test_scores_are_the_envs_own_sums_of_one_episode_for_each_seed(env, episodes, num_envs, seed):
    def policy(seen):
        return seen[:, 0].long() % 3

    found = hr.sync.evaluate(env, policy, episodes, num_envs=num_envs, seed=seed)
    expected = []
    for own_seed in range(seed, seed + episodes):
        game, over = Ledger(), False
        game.reset(seed=own_seed)
        while not over:
            over = any(game.step(game.steps % 99 % 3)[2:4])
        expected.append((game.total, game.steps, own_seed))
    seeds = [info["seed"] for info in found.infos]
    assert list(zip(found.returns, found.lengths, seeds, strict=True)) == expected


async def test_an_env_that_raises_or_hangs_is_named_and_all_goes_on():
    release = threading.Event()
    async with paying(step_timeout=4) as pipe:
        await pipe.pause()
        with pytest.raises(hr.WorkerError, match=r"(?s)evaluator failed: ZeroDivision.*in step"):
            await pipe.evaluate(env=lambda: Paid(hook=lambda: 1 / 0))
        with pytest.raises(hr.WorkerError, match=r"evaluator.*hung.*step_timeout"):
            await pipe.evaluate(env=lambda: Paid(hook=lambda: release.wait(60)))
        release.set()
        assert (await pipe.evaluate(2, seed=0)).lengths == (1, 2)
        assert (await pipe.stats()).state == "paused"


@pytest.mark.parametrize("ending", ["cancel", "close"])
async def test_cancelling_or_closing_ends_it_and_closes_its_env(ending):
    began = threading.Event()
    env = Paid(10**9, began.set)
    env.closed = threading.Event()
    async with paying() as pipe:
        playing = asyncio.ensure_future(pipe.evaluate(1, env=lambda: env, max_steps=10**9))
        await asyncio.to_thread(began.wait, 60)
        if ending == "cancel":
            playing.cancel()
            assert (await pipe.evaluate(2, seed=0)).lengths == (1, 2)
    with pytest.raises(hr.ClosedError if ending == "close" else asyncio.CancelledError):
        await playing
    assert env.closed.is_set()


async def test_wrong_arguments_are_refused_by_name(tmp_path, monkeypatch):
    wrong = {"episodes": 0, "seed": -1, "exploration": "greedy", "max_steps": 0, "env": 3}
    wrong |= {"video": "film.txt", "weights": {"c": 1.0}}
    async with paying() as pipe:
        for name, value in wrong.items():
            with pytest.raises(hr.HeadraceError, match="'c'" if name == "weights" else name):
                await pipe.evaluate(**{name: value})
        with pytest.raises(hr.OptionError, match="render_mode='rgb_array'"):
            await pipe.evaluate(video=tmp_path / "film.mp4")
        monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
        with pytest.raises(ImportError, match=r"pip install '.\[video\]'"):
            await pipe.evaluate(video=tmp_path / "film.mp4")
    assert not list(tmp_path.iterdir())


class Drawn(Counter):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def render(self):
        return np.full((5, 7, 3), 100 * self.time, np.uint8) if self.render_mode else None


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (lambda: gym.Wrapper(Drawn()), "new/a b.mp4"),
        (Drawn(), "a.gif"),
        (lambda: gym.vector.SyncVectorEnv([Drawn]), "a.webm"),
    ],
)
async def test_a_video_shows_each_step_of_each_episode(env, name, tmp_path):
    await hr.evaluate(env, episodes=2, video=tmp_path / name)
    _, *frames = imageio_ffmpeg.read_frames(str(tmp_path / name))
    assert [frame[0] for frame in frames] == pytest.approx([0, 100, 200] * 2, abs=25)


def test_an_attached_program_evaluates_and_films_an_id(tmp_path):
    with hr.sync.Pipeline("CartPole-v1", name="scored", runtime=hr.Inline()) as pipe:
        with hr.sync.connect("scored") as attached:
            found = attached.evaluate(1, seed=3, video=tmp_path / "film.mp4")
        assert found == pipe.evaluate(1, seed=3)
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "film.mp4")[0] == found.lengths[0]
