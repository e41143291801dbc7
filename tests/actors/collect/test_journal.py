"""An episode is counted once its rollout is stored, however its collector ends."""

import os

import numpy as np

from headrace.actors.collect.journal import ACTIVITIES, EPISODE, CollectorStatus, JournalWriter
from headrace.actors.collect.node_agent import NodeAgent
from headrace.actors.collect.rollout import Finished

TIMES = dict.fromkeys(ACTIVITIES, 1.0)


def finished(*returns, infos=None):
    return [Finished(np.array(returns, float), *np.ones((5, len(returns)), np.int64), infos)]


def returns(digest):
    return np.frombuffer(digest.episodes, EPISODE)["returns"].tolist()


async def watched():
    journal, agent = JournalWriter(), NodeAgent()
    await agent.watch(7, journal.handle)
    return journal, agent


async def test_episodes_wait_for_their_rollout_and_warnings_do_not():
    journal, agent = await watched()
    journal.add_rollout(10, finished(1), 0)
    journal.add_rollout(20, finished(2) + finished(3, infos=[{"won": 1}]), 4)
    journal.warn({"cause": "message"})
    journal.beat(CollectorStatus(10), TIMES)
    digest = await agent.read({})
    assert (returns(digest), digest.dropped, digest.warnings) == ([1], 0, {"cause": "message"})
    journal.beat(CollectorStatus(20), TIMES)
    digest = await agent.read({})
    assert (returns(digest), digest.dropped, digest.infos[1]) == ([2, 3], 4, {"won": 1})
    assert not digest.times.any()


async def test_a_collector_that_dies_within_an_entry_leaves_the_episodes_that_were_stored():
    journal, agent = await watched()
    for position in (10, 20, 30):
        journal.add_rollout(position, finished(position), 0)
    os.truncate(journal.handle.path, os.path.getsize(journal.handle.path) - 9)
    del journal
    assert returns(await agent.read({7: 10})) == [10]
    assert returns(await agent.read({})) == []


async def test_what_has_been_read_takes_no_memory():
    journal, agent = await watched()
    for position in range(1, 200):
        journal.add_rollout(position, finished(*range(1000)), 0)
        journal.beat(CollectorStatus(position), TIMES)
        assert len(returns(await agent.read({}))) == 1000
    assert os.stat(journal.handle.path).st_blocks * 512 < 200_000
