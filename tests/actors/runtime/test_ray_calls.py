"""A call through Ray takes effect once, and only a dead actor counts as lost."""

import asyncio
import json
import threading
from concurrent.futures import Future

import pytest

import headrace as hr
from headrace.actors.runtime import ray_calls, ray_connection
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.runtime import repeatable
from tests.lossy import losing


def tally():
    class Tally:  # Local, so that it is pickled whole, and its actor imports no test.
        count = 0

        async def add(self):
            self.count += 1
            return self.count

        @repeatable
        async def add_again(self):
            return await self.add()

        async def add_to(self, other, times):
            return [await other.call(Tally.add) for _ in range(times)]

        async def wait(self):
            await asyncio.Event().wait()

        async def lock(self):
            return threading.Lock()

    return Tally


Tally = tally()


@pytest.fixture
async def counter(ray_runtime):
    actor = await ray_runtime.spawn("agent", Tally)
    yield actor
    actor.kill()


async def test_whichever_way_a_call_fails_it_runs_once_unless_it_is_repeatable(counter, tmp_path):
    for what, first in (("request", 1), ("reply", 9)):
        with losing(what, tmp_path / what):
            assert [await counter.call(Tally.add) for _ in range(8)] == [*range(first, first + 8)]
        assert len((tmp_path / what).read_text().splitlines()) == 4
    with losing("reply", tmp_path / "again"):
        assert await counter.call(Tally.add_again) == 18

    with pytest.raises(hr.WorkerError, match=r"(?s)can't carry a call to agent 0.*lock") as raised:
        await counter.call(Tally.lock)
    assert not isinstance(raised.value, ActorLostError)
    counter.kill()
    with pytest.raises(ActorLostError):
        await counter.call(Tally.wait)


@pytest.mark.slow
async def test_calls_run_once_when_rays_own_transport_fails(counter):
    chances = {"req_failure_prob": 10, "resp_failure_prob": 10, "in_flight_failure_prob": 10}
    failures = {"CoreWorkerService.grpc_client.PushTask": {"num_failures": 6, **chances}}
    variables = {"RAY_testing_rpc_failure": json.dumps(failures)}
    runtime = hr.Ray(shard_options={"runtime_env": {"env_vars": variables}})
    caller = await runtime.spawn("shard", Tally)
    try:
        assert await caller.call(Tally.add_to, counter, 100) == list(range(1, 101))
    finally:
        caller.kill()


async def test_a_copy_that_comes_while_the_call_runs_gets_its_answer():
    answers, freed, runs = ray_calls.Answers(), asyncio.Event(), []

    async def run():
        runs.append(1)
        await freed.wait()
        return len(runs)

    copies = asyncio.gather(answers.once(b"a", run), answers.once(b"a", run))
    await asyncio.sleep(0)
    freed.set()
    assert await copies == [1, 1]
    answers.forget([b"a"])
    assert await answers.once(b"a", run) == 2


async def test_answers_that_nobody_fetches_are_not_kept_for_ever(monkeypatch):
    monkeypatch.setattr(ray_calls, "_KEPT", 2)
    answers = ray_calls.Answers()
    for call in (b"a", b"b", b"c"):
        await answers.once(call, lambda: asyncio.sleep(0, "old"))
    assert await answers.once(b"b", lambda: asyncio.sleep(0, "new")) == "old"
    assert await answers.once(b"a", lambda: asyncio.sleep(0, "new")) == "new"


async def test_an_actor_that_stays_out_of_reach_is_named(ray_runtime, monkeypatch, caplog):
    monkeypatch.setattr("headrace.actors.runtime.deadline.FIRST_REPORT", 0.01)

    def send(first):
        reply = Future()
        if caplog.text:
            reply.set_result("reached")
        else:
            errors = ray_connection.import_ray().exceptions
            reply.set_exception(errors.ActorUnavailableError("no route", None))
        return reply

    assert await ray_calls.deliver(send, "shard 3") == "reached"
    assert "for Ray to reach shard 3" in caplog.text
    assert "no route" in caplog.text
