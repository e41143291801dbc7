"""Envs that write down every step they take, and checks of batches against that history."""

import itertools
import random
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv

ACTIONS = 5
MASK, TRAJ_IDS = ("collector", "mask"), ("collector", "traj_ids")


class Step(NamedTuple):
    """`number` counts the env's steps over all its episodes."""

    env: int
    number: int
    episode: int
    time: int
    action: int
    reward: float
    terminated: bool
    truncated: bool

    @property
    def done(self):
        return self.terminated or self.truncated


class History:
    """Every step of every `Witnessed` env of this process that was made with it."""

    def __init__(self):
        self.names = itertools.count(1)
        self.by_observation, self.by_number = {}, {}

    def note(self, step):
        self.by_number[step.env, step.number] = step
        self.by_observation[step.env, step.episode, step.time] = step

    def after(self, step):
        return self.by_number.get((step.env, step.number + 1))

    def steps_of(self, rows, gamma=None, n_step=1):
        """The step that each of these `[rows]` is. Fails on a row that didn't happen just so."""
        names = ["observation", "action", "is_init", "policy_version", TRAJ_IDS]
        names += [("next", name) for name in ("observation", "reward", "terminated", "truncated")]
        names += [("next", "done"), *(["steps_to_next_obs", "discount"] if gamma else [])]
        columns = [rows[name].reshape(len(rows), -1).squeeze(1).tolist() for name in names]
        steps, episodes = [], set()
        for seen, action, is_init, version, traj_id, *ahead in zip(*columns, strict=True):
            step = self.by_observation.get(tuple(seen))
            assert step, f"No env ever stepped from {seen}."
            assert (action, is_init) == (step.action, step.time == 0), step
            assert version < 0 or action == (version + step.time) % ACTIONS, (step, version)
            count = ahead[5] if gamma else 1
            assert 1 <= count <= n_step
            assert ahead == self._ahead(step, count, gamma), (step, count, ahead)
            steps.append(step)
            episodes.add((traj_id, (step.env, step.episode)))
        if "future" in rows:
            self._check_future(steps, rows["future"])
        assert len(episodes) == len(dict(episodes)), "Two episodes share an id."
        assert len(episodes) == len({episode for _, episode in episodes}), "An episode has two ids."
        return steps

    def _check_future(self, steps, future):
        seen, distances = future["observation"].tolist(), future["steps"][:, 0].tolist()
        for step, later, distance in zip(steps, seen, distances, strict=True):
            assert later == [step.env, step.episode, step.time + distance]
            assert tuple(later) in self.by_observation

    def _ahead(self, step, count, gamma):
        window = [self.by_number[step.env, step.number + k] for k in range(count)]
        assert not any(each.done for each in window[:-1]), f"{window} spans two episodes."
        last, total = window[-1], sum((gamma or 1) ** k * s.reward for k, s in enumerate(window))
        ahead = [[last.env, last.episode, last.time + 1], total, *last[-2:], last.done]
        return ahead + ([count, 0 if last.terminated else gamma**count] if gamma else [])

    def sequences_of(self, batch, boundary, gamma=None, n_step=1):
        """The same for `[sequences, time]`, each of which must be one env's consecutive steps."""
        real = batch[MASK] if MASK in batch.keys(True) else batch["index"] >= 0
        assert real[:, 0].all()
        assert (real[:, :-1] >= real[:, 1:]).all()
        assert not batch["observation"][~real].any()
        steps = iter(self.steps_of(batch[real], gamma, n_step))
        sequences = [list(itertools.islice(steps, length)) for length in real.sum(1).tolist()]
        for sequence in sequences:
            if boundary == "episode":
                assert sequence[0].time == 0
                assert sequence[-1].done or len(sequence) == real.shape[1]
            for step, following in itertools.pairwise(sequence):
                assert following == self.after(step), f"A false link: {step} to {following}."
                assert boundary == "cross" or not step.done, sequence
        return sequences


class Witnessed(gym.Env):
    """Observes (name, episode, time), in one array that it reuses. Episodes end at random."""

    observation_space = gym.spaces.Box(0, 2**40, (3,), np.int64)
    action_space = gym.spaces.Discrete(ACTIONS)

    def __init__(self, history, ending=0.2, before_step=bool, reuses=True):
        self.history, self.ending, self.before_step = history, ending, before_step
        self.seen, self.reuses = np.array([next(history.names), -1, 0]), reuses
        self.random, self.numbers = random.Random(int(self.seen[0])), itertools.count()

    def observe(self):
        return self.seen if self.reuses else self.seen.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen[1:] = self.seen[1] + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.before_step()
        name, episode, time = self.seen.tolist()
        reward, luck = float(self.random.randrange(-4, 5)), self.random.random()
        ends = luck < self.ending / 2, self.ending / 2 <= luck < self.ending
        self.history.note(Step(name, next(self.numbers), episode, time, int(action), reward, *ends))
        self.seen[2] += 1
        return self.observe(), reward, *ends, {}


class InTurns(AECEnv):
    """Two players, each of which plays an env of its own, and leaves when that one ends."""

    def __init__(self, make):
        self.possible_agents = ["player_0", "player_1"]
        self.envs = {agent: make() for agent in self.possible_agents}

    def observation_space(self, agent):
        return Witnessed.observation_space

    def action_space(self, agent):
        return Witnessed.action_space

    def observe(self, agent):
        return self.envs[agent].observe()

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.envs), self.possible_agents[0]
        self.infos = {agent: env.reset()[1] for agent, env in self.envs.items()}
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.envs, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.envs, False) for _ in range(2))

    def step(self, action):
        agent = self.agent_selection
        following = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
        else:
            _, reward, *ends, _ = self.envs[agent].step(action)
            self._cumulative_rewards[agent] = reward
            self.terminations[agent], self.truncations[agent] = ends
        self.agent_selection = following
