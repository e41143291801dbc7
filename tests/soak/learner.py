"""What each learner does: it checks all that it samples, publishes, rewrites and writes."""

import asyncio
import contextlib
import itertools
import logging
import random

import torch
from tensordict import TensorDict

import headrace as hr
from tests.envs import assert_consecutive, assert_transitions
from tests.soak.env import EPISODE, STAMPS

TAKEN = 256  # Rows, at most, by one call of `take`.
REST = 0.15  # Seconds between two turns of a learner. It leaves the processor to the restarts.
SEALS = 1 << 20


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
    stamp = rows["next", "info", "narrow"]
    assert (rows["next", "info", "wide"] == stamp).all(), "An update has torn a row."
    assert ((stamp == 0) | (stamp % SEALS == seal(rows))).all(), "An update hit another row."


def seal(rows):
    """The low bits of each row's stamps. The high ones differ from update to update."""
    return (rows["next", "observation"] % SEALS * torch.tensor([1, 32, 1])).sum(-1, True) % SEALS


async def rewrite(pipe, rows):
    stamp = seal(rows) + SEALS * torch.randint(1, 1 << 30, (*rows.shape, 1))
    stamps = {("next", "info", key): stamp + torch.tensor(zero) for key, zero in STAMPS.items()}
    await pipe.update(rows["index"], stamps)


async def learn(pipe):
    """Check rows, sequences and n-step windows, rewrite, publish. Returns the rows drawn singly."""
    rows = await pipe.sample(1024)
    check_rows(rows)
    await pipe.update_priority(rows["index"], torch.rand(1024) + 0.1)
    await rewrite(pipe, rows)
    sequences = await pipe.sample(64, sequence_length=8)
    check_rows(sequences)
    assert_consecutive(sequences)
    await rewrite(pipe, sequences)
    windows = await pipe.sample(512, n_step=3, gamma=1.0)
    first, last = windows["observation"], windows["next", "observation"]
    steps = windows["steps_to_next_obs"][:, 0]
    assert torch.equal(last, first + steps[:, None] * torch.tensor([0, 0, 1]))
    rewards = steps * (first[:, 2] + 1 + last[:, 2]) / 2
    assert torch.equal(windows["next", "reward"][:, 0], rewards)
    await pipe.update_policy(Witness(random.random()))
    return rows


async def take(pipe):
    """Take rows or sequences from a queue, after a few tries that are cancelled."""
    window = random.choice([{}, {"sequence_length": 8, "boundary": "pad"}])
    for limit in (0, random.random() / 200, None):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit):
                rows = await pipe.sample(TAKEN // window.get("sequence_length", 1), **window)
                break
    check_rows(rows := rows[rows["collector", "mask"]] if window else rows)
    return rows


def episode(name, number):
    """The rows of one episode of an env, as `[1, time]`."""
    seen = torch.tensor([[[name, number, step] for step in range(EPISODE)]])
    following = seen + torch.tensor([0, 0, 1])
    done = following[..., 2:] == EPISODE
    after = {"observation": following, "reward": following[..., 2:].float(), "done": done}
    after |= {"terminated": done, "truncated": torch.zeros_like(done)}
    after["info"] = {key: torch.tensor(zero).repeat(1, EPISODE, 1) for key, zero in STAMPS.items()}
    action = torch.ones(1, EPISODE, dtype=torch.int64)
    return TensorDict({"observation": seen, "action": action, "next": after}, [1, EPISODE])


def attach(pipeline, address, turn, name, reports):
    """Do `turn` and write, until killed. Report each step: see `Soak.keep_attached`."""

    async def work():
        async with await hr.connect(pipeline, address) as pipe:
            for number in itertools.count():
                reports.send(("drawing", None))
                reports.send(("drawn", (await turn(pipe))["observation"].numpy()))
                await pipe.buffer.extend(episode(name, number), count=False)
                reports.send(("written", (number + 1) * EPISODE))
                await asyncio.sleep(REST)

    torch.set_num_threads(1)
    logging.getLogger("headrace").setLevel(logging.ERROR)
    asyncio.run(work())
