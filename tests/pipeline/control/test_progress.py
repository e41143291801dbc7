import numpy as np
import pytest

import headrace as hr
from headrace.actors.collect.journal import EPISODE
from headrace.actors.collect.node_agent import Digest
from headrace.control.progress import Progress


def finished(first, end):
    records = [(n / 2, n + 1, n - 1, n % 7, n - 2, n % 2) for n in range(first, end)]
    return Digest(episodes=np.array(records, EPISODE).tobytes())


def episodes(first, end):
    return [hr.Episode(n / 2, n + 1, n - 1, n % 7) for n in range(first, end)]


@pytest.fixture
def progress(monkeypatch):
    monkeypatch.setattr("headrace.control.progress._KEPT", 50)
    return Progress()


def test_an_iterator_within_the_limit_misses_no_episode(progress, caplog):
    cursor, end, seen = 0, 0, []
    for count in [*np.random.default_rng(0).integers(0, 20, 200).tolist(), 500]:
        progress.add(finished(end, end := end + count))
        if end - cursor > 30:
            cursor, news = progress.since(cursor)
            seen += news
    assert seen == episodes(0, end)
    assert not caplog.records


def test_an_iterator_far_behind_is_refused_unless_it_skips(progress):
    for number in range(1000):
        progress.add(finished(number, number + 1))
    end, news = progress.since(0, skips=True)
    news = list(news)
    assert end == 1000
    assert 50 <= len(news) <= 101
    assert news == episodes(1000 - len(news), 1000)
    with pytest.raises(hr.EvictedError, match=f"missed {1000 - len(news)} .*missing='skip'"):
        progress.since(0)
