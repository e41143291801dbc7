"""Random sequences of calls, against a model that keeps each shard's rows in a plain list."""

import asyncio
import copy
import itertools
import tempfile
from dataclasses import astuple, dataclass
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
from headrace.actors.replay.fifo import QueueReader
from headrace.storage.ring import queue as queues
from tests.buffers import SAMPLERS, all_rows, buffer, group, groups_in, held, steps
from tests.buffers import each_ring as each_ring

LENGTH, RECENT = 5, 3
SEEN, GOAL = ("observation", "achieved_goal"), ("observation", "desired_goal")
MASK = ("collector", "mask")


@dataclass
class Row:
    count: int
    priority: float
    follows: bool  # Whether the env's row before it leads to it.
    state: int = 0


def counts(observations):
    return (observations[..., 1] * LENGTH + observations[..., 2]).tolist()


def names_of(observations):
    return list(zip(observations[:, 0].tolist(), counts(observations), strict=True))


def written(envs, first, end):
    """Steps whose observation is the goal that they achieved, with a state to rewrite."""
    data = torch.stack([steps(first, end, env=env, length=LENGTH) for env in range(envs)])
    for part in (data, data["next"]):
        seen = part.pop("observation")
        part[SEEN], part[GOAL] = seen, -torch.ones_like(seen)
    return data.set("state", torch.zeros(data.shape, dtype=torch.int64))


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner, self.folder, self.replay = (
            asyncio.Runner(),
            tempfile.TemporaryDirectory(),
            None,
        )
        self.run, self.path = (
            self.runner.get_loop().run_until_complete,
            Path(self.folder.name) / "saved",
        )

    def teardown(self):
        if self.replay:
            self.run(self.replay.close())
        self.runner.close()
        self.folder.cleanup()


class Model(Machine):
    """One env a shard, which the first write after a clear makes sure of."""

    @initialize(
        room=st.integers(1, 12),
        shards=st.integers(1, 3),
        sampler=st.sampled_from([hr.Prioritized(1.0, 1.0), *SAMPLERS[::2], hr.Recent]),
        compact=st.booleans(),
    )
    def start(self, room, shards, sampler, compact):
        self.room, self.prioritized = room, isinstance(sampler, hr.Prioritized)
        self.newest = RECENT if sampler is hr.Recent else room  # The rows that can be drawn.
        sampler = hr.Recent(RECENT * shards) if sampler is hr.Recent else sampler
        self.replay = buffer(room * shards, shards=shards, sampler=sampler, compact=compact)
        self.run(self.replay.start())
        self.lists, self.saved = [[] for _ in range(shards)], None
        self.clock = self.inserted = 0
        self.largest, self.linked, self.meanings, self.era = 0.0, False, {}, 0
        self.iterators = {}

    @rule(size=st.integers(1, 14), lazy=st.booleans(), priority=st.sampled_from([None, 1.0, 2.0]))
    def extend(self, size, lazy, priority):
        span = self.clock, self.clock + size
        data = written(len(self.lists), *span)
        if priority and self.prioritized:
            data["priority"] = torch.full(data.shape, priority)
        data = lazy_stack(list(data.unbind(1)), 1) if lazy else data
        self.run(self.replay.extend(data, same_envs=True))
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
        lists = [[astuple(row) for row in rows] for rows in self.lists]
        self.saved = lists, self.largest, self.inserted

    @precondition(lambda self: self.saved)
    @rule()
    def restore(self):
        self.run(self.replay.restore(self.path))
        lists, self.largest, self.inserted = self.saved
        self.lists = [[Row(*row) for row in rows] for rows in lists]
        self.linked, self.era = False, self.era + 1

    def reach(self, env, count, length, cross=False):
        """The rows that a window from this one reaches. There are none if it is evicted."""
        rows = list(itertools.dropwhile(lambda row: row.count != count, self.lists[env]))
        for place, later in enumerate(rows[1:length], 1):
            if not later.follows or (later.count % LENGTH == 0 and not cross):
                return rows[:place]
        return rows[:length]

    def windows(self, length, cross):
        """For each row that can be drawn, the steps that a window from it reaches."""
        for env, rows in enumerate(self.lists):
            for first in rows[-self.newest :]:
                yield env, [row.count for row in self.reach(env, first.count, length, cross)]

    def reach_from(self, index, length, cross):
        era, env, count = self.meanings[index]
        return self.reach(env, count, length, cross) if era == self.era else []

    @precondition(lambda self: self.meanings)
    @rule(data=st.data(), length=st.integers(1, 4), cross=st.booleans())
    def get_and_rewrite_any_indices_ever_seen(self, data, length, cross):
        index = data.draw(st.lists(st.sampled_from(sorted(self.meanings)[::-1]), min_size=1))
        form = {"sequence_length": length, "boundary": "cross" if cross else "pad"}
        if cross and length > self.room:
            return
        reached = [self.reach_from(one, length, cross) for one in index]
        if not all(reached):
            with pytest.raises(hr.EvictedError):
                self.run(self.replay.get(index))
        batch = self.run(self.replay.get(index, missing="skip", **form))
        real = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool))
        expected = [rows for rows in reached if len(rows) >= (length if cross else 1)]
        found = [counts(seen[mask]) for seen, mask in zip(batch[SEEN], real, strict=True)]
        assert found == [[row.count for row in rows] for rows in expected]

        states = torch.arange(batch.shape.numel()).view(batch.shape) + 100 * self.clock
        self.run(self.replay.update(batch["index"], {"state": states}, mask=states % 3 > 0))
        self.run(self.replay.update(index, {"state": torch.tensor(index)}))
        for rows, values in zip(expected, states.tolist(), strict=True):
            for row, value in zip(rows, values, strict=False):
                row.state = value if value % 3 else row.state
        for one, rows in zip(index, reached, strict=True):
            for row in rows[:1]:
                row.state = one

    @precondition(lambda self: self.lists[0])
    @rule(length=st.integers(1, 6))
    def sample_episodes(self, length):
        form = {"sequence_length": length, "boundary": "episode"}
        whole = [(e, w[:length]) for e, w in self.windows(LENGTH, False) if len(w) == LENGTH]
        if not whole:
            with pytest.raises(hr.StallError):
                self.run(self.replay.sample(1, timeout=0, **form))
            return
        batch = self.run(held(self.replay, **form))
        found = [seen[mask] for seen, mask in zip(batch[SEEN], batch[MASK], strict=True)]
        assert sorted((*set(seen[:, 0].tolist()), counts(seen)) for seen in found) == sorted(whole)

    @precondition(lambda self: self.lists[0])
    @rule(hindsight=st.booleans())
    def sample_futures(self, hindsight):
        relabel = hr.Hindsight(
            lambda a, goal, _: (a - goal).sum(-1), lambda a, goal, _: (a == goal).all(-1), 1
        )
        future = relabel if hindsight else hr.Future([("next", *SEEN)])
        batch = self.run(self.replay.sample(150 * sum(map(len, self.lists)), future=future))
        later = batch["future", "next", SEEN]
        if hindsight:
            assert torch.equal(batch[GOAL], later)
            assert torch.equal(batch["next", GOAL], later)
            assert torch.equal(batch["next", "reward"], -batch["future", "steps"].float())
            assert torch.equal(batch["next", "terminated"], batch["future", "steps"] == 0)
        found = set(zip(names_of(batch[SEEN]), names_of(later), strict=True))
        windows = self.windows(LENGTH, cross=False)
        assert found == {((env, w[0]), (env, count + 1)) for env, w in windows for count in w}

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
        real = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool))
        found = [seen[mask] for seen, mask in zip(batch[SEEN], real, strict=True)]
        assert sorted((*set(seen[:, 0].tolist()), counts(seen)) for seen in found) == expected

    @precondition(lambda self: self.lists[0])
    @rule(offsets=st.lists(st.integers(-6, 6), min_size=1, max_size=3))
    def sample_offsets(self, offsets):
        expected = []
        for env, (count,) in self.windows(1, cross=False):
            first = count - count % LENGTH
            wanted = [min(max(count + step, first), first + LENGTH - 1) for step in offsets]
            span = max(count, *wanted) - (oldest := min(count, *wanted)) + 1
            if len(self.reach(env, oldest, span)) == span:
                expected.append((env, count + 1, wanted))
        if not expected:
            with pytest.raises(hr.StallError):
                self.run(self.replay.sample(1, timeout=0, offsets={SEEN: offsets}))
            return
        batch = self.run(held(self.replay, offsets={SEEN: offsets}))
        found = zip(names_of(batch["next", SEEN]), counts(batch[SEEN]), strict=True)
        assert sorted((*name, seen) for name, seen in found) == sorted(expected)

    @precondition(lambda self: self.lists[0])
    @rule(n_step=st.integers(1, 6))
    def sample_n_step(self, n_step):
        batch = self.run(held(self.replay, n_step=n_step, gamma=0.5))
        found = zip(
            batch[SEEN][:, 0].tolist(),
            counts(batch[SEEN]),
            counts(batch["next", SEEN]),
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

    @precondition(lambda self: self.lists[0])
    @rule(prefetch=st.sampled_from([None, 0, 2]), mixed=st.booleans(), count=st.integers(1, 9))
    def take_batches(self, prefetch, mixed, count):
        """Each iterator lasts through the other rules. A thread need only follow clears."""
        if (prefetch, mixed) not in self.iterators:
            source = hr.mix({self.replay: 1}) if mixed else self.replay
            self.iterators[prefetch, mixed] = source.batches(4, prefetch=prefetch)
        lists = enumerate(rows[-self.newest :] for rows in self.lists)
        drawable = {(env, row.count): row for env, rows in lists for row in rows}
        for _ in range(count):
            batch = self.run(self.iterators[prefetch, mixed].__anext__())
            known = [self.meanings[i] for i in batch["index"].tolist() if i in self.meanings]
            assert all(era == self.era for era, *_ in known)
            if not prefetch:
                rows = [drawable[name] for name in names_of(batch[SEEN])]
                assert batch["state"].tolist() == [row.state for row in rows]
            if not prefetch and self.prioritized:
                least = min(row.priority for row in drawable.values())
                weights = [least / row.priority for row in rows]
                assert batch["priority_weight"].tolist() == pytest.approx(weights)

    @invariant()
    def holds_the_models_rows(self):
        stats = self.run(self.replay.stats())
        assert stats.shard_sizes == tuple(map(len, self.lists))
        assert stats.inserted == self.inserted
        if not stats.size:
            return
        stored = self.run(all_rows(self.replay, batch_size=7))
        for env, rows in enumerate(self.lists):
            own = stored[stored[SEEN][:, 0] == env]
            assert counts(own[SEEN]) == [row.count for row in rows]
            assert own["state"].tolist() == [row.state for row in rows]
        batch = self.run(held(self.replay))
        names = names_of(batch[SEEN])
        lists = enumerate(rows[-self.newest :] for rows in self.lists)
        model = {(env, row.count): row.priority for env, rows in lists for row in rows}
        assert sorted(names) == sorted(model)
        for index, name in zip(batch["index"].tolist(), names, strict=True):
            assert self.meanings.setdefault(index, (self.era, *name)) == (self.era, *name)
        if self.prioritized:
            weights = [min(model.values()) / model[name] for name in names]
            assert batch["priority_weight"].tolist() == pytest.approx(weights)


class Queue(Machine):
    """One shard, into which all envs write. `unread` has the env and step of its rows."""

    @initialize(room=st.integers(16, 30), envs=st.integers(1, 3), compact=st.booleans())
    def start(self, room, envs, compact):
        def transform(batch):
            if self.fails:
                raise ZeroDivisionError
            return batch

        self.room, self.envs, self.fails = room, envs, False
        self.replay = buffer(room, sampler=hr.Fifo(), compact=compact, transform=transform)
        self.run(self.replay.start())
        self.unread, self.saved, self.clock = [], None, 0

    @rule(size=st.integers(1, 3))
    def extend(self, size):
        data = written(self.envs, self.clock, self.clock + size)
        try:
            self.run(self.replay.extend(data, timeout=0, same_envs=True))
        except hr.StallError:  # Read rows stay until all before them are read.
            assert self.span() + data.numel() > self.room
            return
        stored = names_of(self.run(all_rows(self.replay))[SEEN])[len(self.unread) :]
        assert sorted(stored) == names_of(data[SEEN].flatten(0, 1))
        self.unread, self.clock = self.unread + stored, self.clock + size

    def span(self):
        """The rows from the oldest unread one to the newest."""
        oldest = self.run(all_rows(self.replay))["index"][0]
        return self.replay._service.client.rings[0].head - int(oldest)

    @rule(
        count=st.integers(1, 3),
        length=st.sampled_from([None, 2]),
        cross=st.booleans(),
        fails=st.booleans(),
    )
    def take(self, count, length, cross, fails):
        form = (
            {"sequence_length": length, "boundary": "cross" if cross else "pad"} if length else {}
        )
        self.fails = fails
        try:
            batch = self.run(self.replay.sample(count, timeout=0, **form))
        except ZeroDivisionError:
            return
        except hr.StallError:
            assert len(self.unread) < count * (length or 1) + (self.envs * 3 if length else 0)
            return
        if length:
            for seen, mask in zip(batch[SEEN], batch[MASK], strict=True):
                (env, first), *others = run = names_of(seen[mask])
                assert others in ([], [(env, first + 1)])
                assert cross or not others or (first + 1) % LENGTH
                for name in run:
                    self.unread.remove(name)
        else:
            assert names_of(batch[SEEN]) == self.unread[: len(batch)]
            del self.unread[: len(batch)]

    @rule()
    def clear(self):
        self.run(self.replay.clear())
        self.unread = []

    @rule()
    def save(self):
        self.run(self.replay.save(self.path))
        self.saved = self.unread.copy()

    @precondition(lambda self: self.saved is not None)
    @rule()
    def restore(self):
        self.run(self.replay.restore(self.path))
        self.unread = self.saved.copy()

    @invariant()
    def holds_the_unread_rows(self):
        assert self.run(self.replay.stats()).size == len(self.unread)
        if self.unread:
            assert names_of(self.run(all_rows(self.replay))[SEEN]) == self.unread


class Groups(Machine):
    """A queue of episodes, with two writers. Each group is held, taken, stale or dropped.

    `held` has the finished ones, in that order. `open` has each writer's unfinished one.
    """

    FORM = {"sequence_length": 8, "boundary": "episode", "timeout": 0}  # noqa: RUF012

    @initialize(limit=st.integers(0, 2))
    def start(self, limit):
        self.replay = buffer(400, sampler=hr.Fifo(), max_staleness=limit)
        self.run(self.replay.start())
        self.limit, self.names, self.saved, self.finished = limit, itertools.count(), None, False
        self.writers, self.open, self.held = [copy.copy(self.replay) for _ in "ab"], {}, []
        self.counts = dict.fromkeys(("sampled", "stale", "dropped"), 0)
        self.publish()
        self.take(1, killed=False)

    def teardown(self):
        for writer in self.writers if self.replay else ():
            self.run(writer.close())
        super().teardown()

    @rule(
        writer=st.integers(0, 1), size=st.integers(1, 3), done=st.booleans(), lag=st.integers(0, 3)
    )
    def write(self, writer, size, done, lag):
        name, versions = self.open.get(writer) or (next(self.names), [])
        done, version = done or len(versions) > 1, max(-1, self.version - lag)
        rows = group(name, len(versions), len(versions) + size, done, version)
        if self.finished:
            with pytest.raises(hr.FinishedError):
                self.run(self.writers[writer].extend(rows))
            return
        self.run(self.writers[writer].extend(rows))
        self.open[writer] = name, versions + [version] * size
        if done:
            self.held.append(self.open.pop(writer))

    @rule(writer=st.integers(0, 1))
    def replace_writer(self, writer):
        self.run(self.writers[writer].close())
        self.writers[writer] = copy.copy(self.replay)
        self.counts["dropped"] += len(self.open.pop(writer, (0, []))[1])

    @rule()
    def publish(self):
        self.version = self.run(self.replay.update_policy({"w": torch.zeros(1)}))

    @rule(count=st.integers(1, 3), killed=st.booleans())
    def take(self, count, killed):
        taken = self.held[:count]
        if len(taken) < (1 if self.finished else count):
            with pytest.raises(hr.FinishedError if self.finished else hr.StallError):
                self.run(self.replay.sample(count, **self.FORM))
            return
        with pytest.MonkeyPatch.context() as patch:
            if killed:  # It never settles its claim, which expires.
                patch.setattr(QueueReader, "settle", lambda *_, read: None)
            batch = self.run(self.replay.sample(count, **self.FORM))
            later = queues._now() + 10**4
            patch.setattr(queues, "_now", lambda: later)
            self.replay._service.client.table.settle(-1, False)
        assert groups_in(batch) == [(name, len(versions)) for name, versions in taken]
        self.counts["sampled"] += sum(len(versions) for _, versions in taken)
        del self.held[:count]

    @precondition(lambda self: len(self.held) > 2)
    @rule()
    def finish(self):
        self.run(self.replay.finish())
        self.counts["dropped"] += sum(len(versions) for _, versions in self.open.values())
        self.open, self.finished = {}, True

    @rule()
    def save(self):
        self.run(self.replay.save(self.path))
        unfinished = sum(len(versions) for _, versions in self.open.values())
        counts = self.counts | {"dropped": self.counts["dropped"] + unfinished}
        self.saved = self.held.copy(), counts, self.version, self.finished

    @precondition(lambda self: self.saved)
    @rule()
    def restore(self):
        self.run(self.replay.restore(self.path))
        self.held, self.counts, self.version, self.finished = copy.deepcopy(self.saved)
        self.open = {}

    @invariant()
    def has_each_group_in_one_state(self):
        for name, versions in self.held.copy():
            if any(0 <= version < self.version - self.limit for version in versions):
                self.held.remove((name, versions))
                self.counts["stale"] += len(versions)
        stats = self.run(self.replay.stats())
        assert {name: getattr(stats, name) for name in self.counts} == self.counts
        assert stats.size == sum(len(versions) for _, versions in [*self.held, *self.open.values()])
        assert stats.inserted == stats.size + sum(self.counts.values())


def test_a_queue_of_episodes_has_each_in_one_state():
    run_state_machine_as_test(Groups, settings=settings(max_examples=12, stateful_step_count=30))


def test_a_queue_does_what_a_plain_list_does():
    run_state_machine_as_test(Queue, settings=settings(max_examples=15, stateful_step_count=25))


def test_the_buffer_does_what_plain_lists_do():
    run_state_machine_as_test(Model, settings=settings(max_examples=20, stateful_step_count=20))
