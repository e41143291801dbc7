"""A row of a turn-based env runs from a player's turn to its next, and none is ever dropped."""

import gymnasium as gym
import pettingzoo
import pytest
import torch
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import collect, listing_buffer, small, stored
from tests.envs import assert_transitions
from tests.kinds import Turns


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


@pytest.mark.parametrize("lives", [(4,), (1, 5), (5, 1, 2), (2,) * 7], ids=str)
async def test_players_that_leave_early_get_all_their_rows_however_short_the_rollouts(lives):
    rollout = await collect(lambda: Turns(lives), rounds=15, rollout_length=2, num_collectors=1)
    assert rollout.batch_size == (2, 30)
    for player, length in enumerate(lives):
        for line in rollout:
            rows = line[line["player"] == player]
            assert len(rows) >= length
            assert_transitions(rows, length)
            _, episode, time = rows["observation"].T
            assert (length * episode + time).tolist() == list(range(len(rows)))


async def test_both_players_of_tic_tac_toe_learn_how_their_game_ended():
    async with small(tictactoe, total_steps=640, num_collectors=1, rollout_length=320) as pipe:
        rollout = await anext(pipe.rollouts())
        episodes = [episode async for episode in pipe.episodes()]
    for line in rollout:
        ends = line[line["next", "done"][:, 0]]
        pairs = ends[: len(ends) // 2 * 2].reshape(-1, 2)
        assert (pairs["player"].sum(1) == 1).all()
        assert not pairs["next", "reward"].sum(1).any()
    rows = rollout.reshape(-1)
    board, following = (rows[*at, "observation", "observation"] for at in ((), ("next",)))
    gained = (following - board).flatten(1, 2)
    assert torch.equal(gained[..., 0], torch.eye(9, dtype=torch.int8)[rows["action"]])
    assert (gained[..., 1].sum(1) == 1)[~rows["next", "done"][:, 0]].all()
    assert torch.equal(rows["is_init"][:, 0], board[..., 0].sum((1, 2)) == 0)
    by_player = [[e.episode_return for e in episodes if e.player == n] for n in range(2)]
    assert sum(by_player[0]) > 0 > sum(by_player[1])  # Between random players, the first wins more.


async def test_a_row_keeps_the_version_that_made_its_move():
    class Stamping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("version", torch.tensor(0))

        def forward(self, player):
            return player, self.version.expand(len(player))

    policy = TensorDictModule(Stamping(), ["player"], ["action", "stamp"])
    async with small(Turns, policy=policy, max_policy_lag=0, random_steps=12) as pipe:
        stream = pipe.rollouts()
        assert (await anext(stream))["policy_version"].tolist() == [[-1] * 3 + [0] * 5] * 4
        await pipe.update_policy({"module.version": 1})
        rollout = await anext(stream)
    assert rollout["policy_version"].tolist() == rollout["stamp"].tolist() == [[0] + [1] * 7] * 4
    assert torch.equal(rollout["action"], rollout["player"])


async def test_rows_that_postprocess_cuts_are_never_joined_across_players():
    options = {"postprocess": lambda rollout: rollout[:, :5], "total_steps": 64}
    async with small(Turns, buffer=hr.ReplayBuffer(999), **options) as pipe:
        await pipe.join()
        with pytest.raises(hr.OptionError, match="independent"):
            await pipe.sample(100, n_step=2, gamma=1)


async def test_players_with_unequal_spaces_are_refused():
    class Unequal(Turns):
        def action_space(self, agent):
            return gym.spaces.Discrete(2 + self.possible_agents.index(agent))

    with pytest.raises(hr.SchemaError, match="turn-based env need equal action spaces"):
        await small(Unequal).start()


async def test_a_game_that_gives_a_player_no_last_turn_is_refused():
    class Abrupt(Turns):
        def step(self, action):
            super().step(action)
            self.agents = [] if any(self.terminations.values()) else self.agents

    with pytest.raises(hr.SchemaError, match="no last turn"):
        await collect(Abrupt)


async def test_a_buffer_takes_rollouts_that_are_shorter_than_a_round_of_turns():
    options = {"rollout_length": 1, "total_steps": 60, "buffer": listing_buffer(shards=2)}
    recording = hr.Recording(info_keys=["time"])
    async with small(lambda: Turns((3,) * 4), recording=recording, **options) as pipe:
        rows = await stored(pipe)
    assert len(rows) == 60
    assert_transitions(rows, 3)
    assert torch.equal(rows["next", "info", "time"], rows["next", "observation"][:, 2])
