"""What each learner does: it checks all that it samples, publishes weights, and writes rows."""

import asyncio
import itertools
import logging
import random

import torch
from tensordict import TensorDict

import headrace as hr
from tests.envs import assert_consecutive, assert_transitions
from tests.soak.env import EPISODE

CHECKED = 1024 + 64 * 8 + 512  # Rows, by one call of `learn`.
REST = 0.15  # Seconds between two such calls. It leaves the processor to the restarts.


class Witness(torch.nn.Module):
    """Acts 1 if all its weights come from one update, else 0."""

    def __init__(self, value=0.0):
        super().__init__()
        self.register_buffer("first", torch.full((50_000,), value))
        self.register_buffer("second", torch.full((50_000,), value))

    def forward(self, observation):
        whole = self.first[0] == self.first[-1] == self.second[0] == self.second[-1]
        return torch.full((len(observation),), int(whole))


def check_rows(rows):
    assert_transitions(rows, EPISODE)
    assert rows["action"].all(), "An action was chosen by torn weights."


async def learn(pipe):
    """Check rows, sequences and n-step windows, and publish. Returns the rows drawn singly."""
    rows = await pipe.sample(1024)
    check_rows(rows)
    await pipe.update_priority(rows["index"], torch.rand(1024) + 0.1)
    sequences = await pipe.sample(64, sequence_length=8)
    check_rows(sequences)
    assert_consecutive(sequences)
    windows = await pipe.sample(512, n_step=3, gamma=1.0)
    first, last = windows["observation"], windows["next", "observation"]
    steps = windows["steps_to_next_obs"][:, 0]
    assert torch.equal(last, first + steps[:, None] * torch.tensor([0, 0, 1]))
    rewards = steps * (first[:, 2] + 1 + last[:, 2]) / 2
    assert torch.equal(windows["next", "reward"][:, 0], rewards)
    await pipe.update_policy(Witness(random.random()))
    return rows


def episode(name, number):
    """The rows of one episode of an env, as `[1, time]`."""
    seen = torch.tensor([[[name, number, step] for step in range(EPISODE)]])
    following = seen + torch.tensor([0, 0, 1])
    done = following[..., 2:] == EPISODE
    after = {"observation": following, "reward": following[..., 2:].float(), "done": done}
    after |= {"terminated": done, "truncated": torch.zeros_like(done)}
    action = torch.ones(1, EPISODE, dtype=torch.int64)
    return TensorDict({"observation": seen, "action": action, "next": after}, [1, EPISODE])


def attach(pipeline, address, name, reports):
    """Learn and write until killed, and report the rows written so far after each turn."""

    async def work():
        async with await hr.connect(pipeline, address) as pipe:
            for number in itertools.count():
                await learn(pipe)
                await pipe.buffer.extend(episode(name, number), count=False)
                reports.send((number + 1) * EPISODE)
                await asyncio.sleep(REST)

    torch.set_num_threads(1)
    logging.getLogger("headrace").setLevel(logging.ERROR)
    asyncio.run(work())
