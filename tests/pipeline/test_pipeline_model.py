"""Random options and random moves on a whole pipeline, checked against what its envs really did.

A seed fixes the options and the moves. Threads decide how far collecting has come at each.
MODEL_GAMES=N plays N seeds with longer games, from MODEL_SEED on.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import random
import re
import time

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict

import headrace as hr
from tests.faults import DEADLINE
from tests.history import ACTIONS, TRAJ_IDS, History, InTurns, Witnessed

GAMES, FIRST = int(os.environ.get("MODEL_GAMES", 0)), int(os.environ.get("MODEL_SEED", 0))
SEEDS, MOVES = (range(FIRST, FIRST + GAMES), 60) if GAMES else (range(15), 14)


def vector(mode, make):
    # Gymnasium's own same-step mode loses the final observation of an env that reuses its array.
    envs = gym.vector.SyncVectorEnv(
        [functools.partial(make, reuses=False)] * 2, autoreset_mode=mode
    )
    return gym.vector.VectorWrapper(envs)


ENVS = {
    "single": lambda make: make(),
    "next step": functools.partial(vector, AutoresetMode.NEXT_STEP),
    "same step": functools.partial(vector, AutoresetMode.SAME_STEP),
    "disabled": functools.partial(vector, AutoresetMode.DISABLED),
    "turn-based": InTurns,
}
EDITS = {
    "keep": lambda rollout: rollout,
    "drop": lambda rollout: rollout.reshape(-1)[:0],
    "drop all steps": lambda rollout: rollout[:, :0],
    "thin": lambda rollout: rollout[:, ::2],
    "cut": lambda rollout: rollout[:, 1:],
    "one env": lambda rollout: rollout[:1],
    "filter": lambda rollout: rollout[rollout["action"] > 1],
    "flatten": lambda rollout: rollout.reshape(-1),
    "one line": lambda rollout: rollout.reshape(1, -1),
    "transpose": lambda rollout: rollout.transpose(0, 1),
    "reverse time": lambda rollout: rollout[:, torch.arange(rollout.shape[1]).flip(0)],
    "rotate envs": lambda rollout: rollout[torch.arange(len(rollout)).roll(1)],
}


class Shifted(torch.nn.Module):
    """Its action shows its weight, which the model keeps equal to the policy's version."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor(0))

    def forward(self, observation):
        return (observation[:, 2] + self.shift) % ACTIONS


class Game:
    """One history, and the buffers and pipelines that follow one another in it.

    Attributes:
        faults: With "env" the next step raises, and with "rollout" no rollout fits the buffer.
        whole: Whether each env's stored steps must be all its steps up to some point.
        linked: Whether each stored step must be linked to its stored successor.
    """

    def __init__(self, seed, folder):
        self.may_flatten = False
        self.random, self.folder, self.history = random.Random(seed), folder, History()
        pick = self.random.choice
        self.kind = list(ENVS)[seed % len(ENVS)]
        self.edits = pick([[], [], ["keep", "drop"], ["keep", pick(list(EDITS))], list(EDITS)])
        self.ending, self.faults = pick([0.0, 0.05, 0.2, 0.2, 0.7]), {}
        self.whole = self.linked = not self.edits
        # Checkpoints remember it, so it outlasts this pipeline.
        self.may_flatten |= bool(set(self.edits) - {"keep", "drop", "drop all steps"})
        self.saved, self.meanings, self.own = None, {}, Witnessed(self.history)
        self.own.reset()
        self.buffer = self.pipe = None

    def before_step(self):
        time.sleep(0.0005)  # Leaves the GIL to the learner.
        if self.faults.pop("env", False):
            raise RuntimeError("The env broke.")

    def postprocess(self):
        edits = random.Random(self.random.random())

        def edit(rollout):
            if "rollout" in self.faults:
                return rollout.set("stray", rollout["action"])
            return EDITS[edits.choice(self.edits)](rollout)

        return edit if self.edits else None

    async def open_buffer(self, capacity=None, **given):
        pick = self.random.choice
        options = {
            "shards": pick([1, 1, 2, 3, 5]),
            "sampler": pick(
                [hr.Uniform(), hr.Prioritized(), hr.WithoutReplacement(), hr.Recent(30)]
            ),
            "compact": pick([False, True]),
            "samples_per_insert": pick([None, None, 4]),
            "seed": 0,
        } | given
        capacity = capacity or pick([35, 120, 50_000, 50_000])
        print("buffer", capacity, options)
        self.buffer = await hr.ReplayBuffer(capacity, runtime=hr.Inline(), **options).start()
        self.prioritized = isinstance(options["sampler"], hr.Prioritized)
        self.whole &= capacity > 120
        self.linked &= options["shards"] == 1

    async def open_pipeline(self, restore_from=None):
        await self.start_pipeline(restore_from=restore_from)
        await self.collect()

    async def start_pipeline(self, **given):
        pick = self.random.choice
        options = {
            "num_collectors": pick([1, 2]),
            "envs_per_collector": pick([1, 2, 3]),
            "rollout_length": pick([1, 3, 4, 7]),
            "inference": pick(["local", "local", "central", hr.Central(overlap=True)]),
            "max_policy_lag": pick([None, 0, 2]),
            "random_steps": pick([0, 10]),
        } | given
        print("pipeline", self.kind, self.ending, self.edits, options)
        make = functools.partial(Witnessed, self.history, self.ending, self.before_step)
        self.faults.clear()
        self.pipe = await hr.Pipeline(
            lambda: ENVS[self.kind](make),
            policy=Shifted(),
            buffer=self.buffer,
            postprocess=self.postprocess(),
            max_restarts=1000,
            **options,
        ).start()
        if self.kind in ("next step", "turn-based") and options["max_policy_lag"] is not None:
            self.whole = False  # A round leaves out the steps of an env that is ahead.

    async def close(self):
        for each in (self.pipe, self.buffer):
            if each is not None:
                await each.close()

    async def collect(self, until=lambda: True):
        """Do all that collectors can be waiting for, until another rollout is stored."""
        await self.pipe.resume()
        before = (await self.pipe.stats()).steps
        async with asyncio.timeout(DEADLINE):
            while True:
                stats = await self.pipe.stats()
                if stats.steps > before and stats.buffer.size and until():
                    return
                await self.pipe.update_policy({"shift": torch.tensor(stats.policy_version + 1)})
                with contextlib.suppress(hr.StallError):
                    self.note(await self.pipe.sample(64, timeout=0))
                await asyncio.sleep(0.005)

    def note(self, rows, **form):
        """Check `[rows]`, and that no index has ever meant another row."""
        steps = self.history.steps_of(rows, **form)
        for index, step in zip(rows["index"].tolist(), steps, strict=True):
            assert self.meanings.setdefault(index, step) == step
        return steps

    def form(self, boundaries):
        """Options of `sample`: those of its window, and those that look at later rows."""
        pick = self.random.choice
        boundary, length = pick(boundaries), pick([2, 3, 6])
        window = {"boundary": boundary, "sequence_length": length} if boundary else {}
        ahead = pick([{}, {"gamma": 0.5, "n_step": pick([1, 2, 5])}])
        future = pick([None, hr.Future(["observation"], pick([None, 0.5]))])
        return window | ahead | {"future": future}

    def check(self, batch, form):
        """The steps of each item."""
        ahead = {name: form[name] for name in form.keys() & {"gamma", "n_step"}}
        if "boundary" in form:
            return self.history.sequences_of(batch, form["boundary"], **ahead)
        return [[step] for step in self.note(batch, **ahead)]

    async def sample(self):
        form = self.form([None, "strict", "pad", "cross", "episode"])
        priority = self.random.choice([0.0, 0.001, 5.0])
        try:
            await self.sample_with(form, priority)
        except hr.OptionError as error:
            # Only an edit can make independent rows, and only a look past a row is refused then.
            looks_ahead = form.get("n_step", 1) > 1 or form["future"]
            if not (self.may_flatten and looks_ahead and "independent" in str(error)):
                raise
            one_step = {"n_step": 1} if "n_step" in form else {}
            await self.sample_with(form | one_step | {"future": None}, priority)

    async def sample_with(self, form, priority):
        with contextlib.suppress(hr.StallError):
            batch = await self.pipe.sample(64, timeout=0, **form)
            firsts = {item[0] for item in self.check(batch, form)}
            if len(again := await self.pipe.get(batch["index"], missing="skip", **form)):
                assert {item[0] for item in self.check(again, form)} <= firsts
            if self.prioritized:
                await self.pipe.update_priority(batch["index"], torch.full([64], priority))

    async def read_all(self):
        steps = [step async for rows in self.pipe.rows(50) for step in self.note(rows)]
        assert len(set(steps)) == len(steps)

    async def pause(self):
        await self.pipe.pause()

    async def break_an_env(self):
        self.faults["env"] = True
        await self.collect(until=lambda: not self.faults)

    async def kill_an_actor(self):
        members = [worker.actor for worker in self.pipe._service.workers.everyone]
        shards = [place.actor for place in self.buffer._service.client.directory.places]
        victim = self.random.choice(self.random.choice([members, shards]))
        self.linked &= victim not in shards
        victim.kill()

    async def refuse_a_rollout(self):
        """That ends the pipeline. Another goes on with its buffer."""
        if self.edits:
            self.faults["rollout"] = True
            with pytest.raises(hr.WorkerError, match="stray"):
                await self.collect(until=bool)
            await self.pipe.close()
            await self.open_pipeline()

    async def write(self):
        """Steps of the learner's own env, which are refused before they are taken."""
        rows, env = [], self.own
        for _ in range(self.random.randrange(1, 9)):
            seen = torch.tensor(env.seen)
            following, reward, terminated, truncated, _ = env.step(0)
            ahead = {"reward": [reward], "terminated": [terminated], "truncated": [truncated]}
            row = {"observation": seen, "action": 0, "is_init": seen[2:] == 0, TRAJ_IDS: seen[1]}
            row |= {"player": 0} if self.kind == "turn-based" else {}
            rows.append(TensorDict(row | {"next": ahead | {"observation": following.copy()}}))
            if terminated or truncated:
                env.reset()
        data = torch.stack(rows)
        with pytest.raises(hr.SchemaError):
            await self.buffer.extend(data.exclude("observation"), count=False)
        await self.buffer.extend(data, count=False)

    async def save(self):
        meanings = dict(self.meanings)
        await self.pipe.save(self.folder / "saved")
        self.saved = meanings

    async def restore(self):
        """Into the buffer that the collectors are writing to."""
        if self.saved is not None:
            self.whole = self.linked = False
            await self.buffer.restore(self.folder / "saved", evict=True)

    async def clear(self):
        self.whole = False
        await self.buffer.clear()

    async def start_again(self):
        """From the last save, with other options."""
        if self.saved is None:
            await self.save()
        await self.close()
        self.meanings, self.own = dict(self.saved), Witnessed(self.history)
        self.own.reset()
        self.own.seen[1] = self.own.seen[0] << 20  # Its episodes' ids are new too.
        await self.open_buffer()
        try:
            await self.open_pipeline(self.folder / "saved")
        except hr.CapacityError as error:  # A buffer that is too small is refused.
            held = int(re.search(r"has ([\d,]+) rows", str(error))[1].replace(",", ""))
            assert held > (await self.buffer.stats()).capacity
            await self.close()
            await self.open_buffer(50_000)
            await self.open_pipeline(self.folder / "saved")

    async def audit(self):
        """Every row and every link of the buffer, through a copy of it."""
        await self.buffer.save(self.folder / "audit")
        stats = await self.buffer.stats()
        options = {"shards": len(stats.shard_sizes), "sampler": hr.WithoutReplacement()}
        async with hr.ReplayBuffer(stats.capacity, runtime=hr.Inline(), **options) as copy:
            await copy.restore(self.folder / "audit")
            if not (size := (await copy.stats()).size):
                return
            try:
                steps = self.history.steps_of(await copy.sample(size, n_step=4, gamma=0.5), 0.5, 4)
            except hr.OptionError as error:
                if not (self.may_flatten and "independent" in str(error)):
                    raise
                steps = self.history.steps_of(await copy.sample(size))
            pairs = await copy.sample(size, sequence_length=2, boundary="pad")
            pairs = self.history.sequences_of(pairs, "pad")
            with contextlib.suppress(hr.StallError):
                crossing = await copy.sample(size, sequence_length=2, boundary="cross", timeout=0)
                self.history.sequences_of(crossing, "cross")
        assert len(held := set(steps)) == size, "A row is stored twice."
        if self.whole:
            for _, own in itertools.groupby(sorted(steps), lambda step: step.env):
                numbers = [step.number for step in own]
                assert numbers == list(range(len(numbers))), "A row is lost."
        if self.linked:
            alone = [pair[0] for pair in pairs if len(pair) == 1 and not pair[0].done]
            assert not [step for step in alone if self.history.after(step) in held]


WEIGHTS = {
    Game.collect: 6,
    Game.sample: 8,
    Game.read_all: 1,
    Game.pause: 1,
    Game.break_an_env: 2,
    Game.kill_an_actor: 2,
    Game.refuse_a_rollout: 1,
    Game.write: 2,
    Game.save: 2,
    Game.restore: 0.7,
    Game.clear: 0.3,
    Game.start_again: 1,
    Game.audit: 1,
}


@pytest.mark.parametrize("seed", SEEDS)
async def test_every_row_and_window_is_what_an_env_did(seed, tmp_path):
    game = Game(seed, tmp_path)
    moves = game.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=MOVES)
    try:
        await game.open_buffer()
        await game.open_pipeline()
        for move in [*moves, Game.collect, Game.audit]:
            print(move.__name__)
            await move(game)
    finally:
        await game.close()


@pytest.mark.parametrize("seed", SEEDS[::3])
async def test_a_queue_hands_out_each_step_once(seed, tmp_path):
    game, taken = Game(seed, tmp_path), []
    pick, form = game.random.choice, game.form([None, None, "pad", "cross"])
    size = pick([1, 8, 60]) // form.get("sequence_length", 1) or 1
    moves = game.random.choices([Game.kill_an_actor, Game.save, None], [1, 1, 6], k=12)
    game.edits = []
    print(size, form)
    try:
        await game.open_buffer(pick([90, 300]), sampler=hr.Fifo(), samples_per_insert=None)
        await game.start_pipeline(total_steps=size * 12 + 60, max_policy_lag=None)
        batches = game.pipe.batches(size, timeout=DEADLINE, **form)
        while True:
            step = asyncio.ensure_future(anext(batches, None))
            await asyncio.wait([step], timeout=pick([0, 0.001, None]))
            if step.cancel():
                await asyncio.wait([step])
            if step.cancelled():
                continue
            if (batch := step.result()) is None:
                break
            taken += itertools.chain(*game.check(batch, form))
            if moves and (move := moves.pop()):
                await move(game)
        assert len(set(taken)) == len(taken) == (await game.pipe.stats()).steps
    finally:
        await game.close()
