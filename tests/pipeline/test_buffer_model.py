"""Random sequences of calls, against a model that keeps each shard's rows in a plain list."""

import asyncio
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tensordict import lazy_stack

import headrace as hr
from tests.buffers import SAMPLERS, buffer, held, steps
from tests.buffers import each_ring as each_ring

LENGTH = 5


@dataclass
class Row:
    count: int
    priority: float
    follows: bool  # Whether the env's row before it leads to it.


def counts(observations):
    return (observations[..., 1] * LENGTH + observations[..., 2]).tolist()


class Model(RuleBasedStateMachine):
    """One env a shard, which the first write after a clear makes sure of."""

    def __init__(self):
        super().__init__()
        self.runner, self.folder, self.replay = (
            asyncio.Runner(),
            tempfile.TemporaryDirectory(),
            None,
        )
        self.run, self.path = self.runner.run, Path(self.folder.name) / "saved"

    @initialize(
        room=st.integers(1, 12),
        shards=st.integers(1, 3),
        sampler=st.sampled_from([hr.Prioritized(1.0, 1.0), *SAMPLERS[::2]]),
        compact=st.booleans(),
    )
    def start(self, room, shards, sampler, compact):
        self.room, self.prioritized = room, isinstance(sampler, hr.Prioritized)
        self.replay = buffer(room * shards, shards=shards, sampler=sampler, compact=compact)
        self.run(self.replay.start())
        self.lists, self.saved = [[] for _ in range(shards)], None
        self.clock = self.inserted = 0
        self.largest, self.linked, self.meanings, self.era = 0.0, False, {}, 0

    def teardown(self):
        if self.replay:
            self.run(self.replay.close())
        self.runner.close()
        self.folder.cleanup()

    @rule(size=st.integers(1, 14), lazy=st.booleans(), priority=st.sampled_from([None, 1.0, 2.0]))
    def extend(self, size, lazy, priority):
        span = self.clock, self.clock + size
        envs = range(len(self.lists))
        data = torch.stack([steps(*span, env=env, length=LENGTH) for env in envs])
        if priority and self.prioritized:
            data["priority"] = torch.full(data.shape, priority)
        self.run(self.replay.extend(lazy_stack(list(data.unbind(1)), 1) if lazy else data))
        priority = priority or self.largest or 1.0
        for rows in self.lists:
            rows += [Row(n, priority, self.linked or n > self.clock) for n in range(*span)]
            del rows[: -self.room]
        self.clock, self.inserted = span[1], self.inserted + data.numel()
        self.largest, self.linked = max(self.largest, priority), True

    @precondition(lambda self: self.prioritized and self.meanings)
    @rule(data=st.data(), priority=st.sampled_from([1.0, 1.5, 2.0]))
    def update_any_index_ever_seen(self, data, priority):
        index = data.draw(st.sampled_from(sorted(self.meanings)))
        self.run(self.replay.update_priority([index], [priority]))
        era, env, count = self.meanings[index]
        for row in self.lists[env]:
            if (era, count) == (self.era, row.count):
                row.priority, self.largest = priority, max(self.largest, priority)

    @rule()
    def clear(self):
        self.run(self.replay.clear())
        self.lists, self.largest = [[] for _ in self.lists], 0.0
        self.linked, self.era = False, self.era + 1

    @rule()
    def save(self):
        self.run(self.replay.save(self.path))
        lists = [[(row.count, row.priority, row.follows) for row in rows] for rows in self.lists]
        self.saved = lists, self.largest, self.inserted

    @precondition(lambda self: self.saved)
    @rule()
    def restore(self):
        self.run(self.replay.restore(self.path))
        lists, self.largest, self.inserted = self.saved
        self.lists = [[Row(*row) for row in rows] for rows in lists]
        self.linked, self.era = False, self.era + 1

    def windows(self, length, cross):
        """For each row, the rows that a window from it reaches."""
        for env, rows in enumerate(self.lists):
            for place, row in enumerate(rows):
                window = [row.count]
                for later in rows[place + 1 : place + length]:
                    if not later.follows or (later.count % LENGTH == 0 and not cross):
                        break
                    window.append(later.count)
                yield env, window

    @precondition(lambda self: self.lists[0])
    @rule(length=st.integers(1, 6), boundary=st.sampled_from(["strict", "pad", "cross"]))
    def sample_sequences(self, length, boundary):
        form = {"sequence_length": length, "boundary": boundary}
        expected = self.windows(length, boundary == "cross")
        expected = sorted(w for w in expected if boundary == "pad" or len(w[1]) == length)
        if not expected:
            with pytest.raises(hr.StallError if length <= self.room else hr.OptionError):
                self.run(self.replay.sample(1, timeout=0, **form))
            return
        batch = self.run(held(self.replay, **form))
        real = batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool))
        found = [seen[mask] for seen, mask in zip(batch["observation"], real, strict=True)]
        assert sorted((*set(seen[:, 0].tolist()), counts(seen)) for seen in found) == expected

    @precondition(lambda self: self.lists[0])
    @rule(n_step=st.integers(1, 6))
    def sample_n_step(self, n_step):
        batch = self.run(held(self.replay, n_step=n_step, gamma=0.5))
        found = zip(
            batch["observation"][:, 0].tolist(),
            counts(batch["observation"]),
            counts(batch["next", "observation"]),
            batch["next", "reward"][:, 0].tolist(),
            batch["discount"][:, 0].tolist(),
            strict=True,
        )
        expected = []
        for env, window in self.windows(n_step, cross=False):
            total = sum(0.5**k * (count % LENGTH + 1) for k, count in enumerate(window))
            discount = 0.5 ** len(window) if (window[-1] + 1) % LENGTH else 0.0
            expected.append((env, window[0], window[-1] + 1, total, discount))
        assert sorted(found) == sorted(expected)

    @invariant()
    def holds_the_models_rows(self):
        stats = self.run(self.replay.stats())
        assert stats.shard_sizes == tuple(map(len, self.lists))
        assert stats.inserted == self.inserted
        if not stats.size:
            return
        batch = self.run(held(self.replay))
        names = list(
            zip(batch["observation"][:, 0].tolist(), counts(batch["observation"]), strict=True)
        )
        model = {(env, r.count): r.priority for env, rows in enumerate(self.lists) for r in rows}
        assert sorted(names) == sorted(model)
        for index, name in zip(batch["index"].tolist(), names, strict=True):
            assert self.meanings.setdefault(index, (self.era, *name)) == (self.era, *name)
        if self.prioritized:
            weights = [min(model.values()) / model[name] for name in names]
            assert batch["priority_weight"].tolist() == pytest.approx(weights)


def test_the_buffer_does_what_plain_lists_do():
    run_state_machine_as_test(Model, settings=settings(max_examples=20, stateful_step_count=20))
