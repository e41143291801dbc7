import asyncio

from headrace.actors.runtime import heartbeat


async def test_time_since_the_last_answer_counts_toward_the_wait(monkeypatch):
    pace = heartbeat.Heartbeat()
    monkeypatch.setattr(heartbeat, "monotonic", lambda: 5000.0)
    pace.answer()
    monkeypatch.setattr(heartbeat, "monotonic", lambda: 6000.0)
    waiting = asyncio.ensure_future(pace.wait(1000, asyncio.Event()))
    await asyncio.sleep(0)
    assert waiting.done()


async def test_news_ends_a_wait():
    pace, news = heartbeat.Heartbeat(), asyncio.Event()
    pace.answer()
    waiting = asyncio.ensure_future(pace.wait(1000, news))
    await asyncio.sleep(0)
    assert not waiting.done()
    news.set()
    await waiting
