"""Starting, dropping, cancelling and closing harm no other caller."""

import asyncio
import contextlib
import copy
import gc
import itertools
import threading

import pytest
import torch

import headrace as hr
from tests.buffers import buffer, each_sampler, numbered, rollout
from tests.collecting import small
from tests.envs import Counter
from tests.faults import DEADLINE, until

DROPPED = "was dropped while it ran"
both_kinds = pytest.mark.parametrize(
    "make", [lambda: buffer(10), lambda: small(buffer=buffer(10))], ids=["buffer", "pipeline"]
)


@both_kinds
@pytest.mark.parametrize("cancelled", [0, 1])
async def test_cancelling_one_caller_of_start_leaves_it_running_for_the_other(make, cancelled):
    thing = make()
    starts = [asyncio.ensure_future(thing.start()) for _ in range(2)]
    await asyncio.sleep(0)
    starts.pop(cancelled).cancel()
    async with await starts[0]:
        assert await thing.stats()


async def test_a_start_that_all_give_up_closes_its_envs():
    made, closed, go = [], [], threading.Event()

    def env():
        made.append(one := Counter())
        one.close = lambda: closed.append(one)
        go.wait(DEADLINE)
        return one

    pipe = small(env, num_collectors=1, envs_per_collector=1)
    starts = [asyncio.ensure_future(pipe.start()) for _ in range(2)]
    await until(lambda: made)
    for start in starts:
        start.cancel()
    go.set()
    await asyncio.wait(starts)
    assert closed == made
    with pytest.raises(hr.ClosedError, match="Make a new one"):
        await pipe.start()


@both_kinds
async def test_cancelling_one_caller_of_close_closes_it_for_the_other(make):
    thing = await make().start()
    first, second = (asyncio.ensure_future(thing.close()) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    await second
    with pytest.raises(hr.ClosedError):
        await thing.sample(1)


ITERATORS = {
    "batches": lambda pipe: pipe.batches(1, prefetch=0),
    "prefetched batches": lambda pipe: pipe.batches(1, prefetch=2),
    "episodes": lambda pipe: pipe.episodes(),
    "rollouts": lambda pipe: pipe.rollouts(),
}


def _for(iterator, env=Counter, **options):
    return small(env, buffer=None if iterator == "rollouts" else buffer(100), **options)


@pytest.mark.parametrize("name", ITERATORS)
async def test_closing_an_iterator_ends_the_task_that_waits_on_it_and_no_other(name):
    go, env = threading.Event(), Counter()
    env.step = lambda action: go.wait(DEADLINE) and Counter.step(env, action)
    async with _for(name, lambda: env, num_collectors=1, envs_per_collector=1) as pipe:
        iterators = [ITERATORS[name](pipe) for _ in range(2)]
        ended, other = (asyncio.ensure_future(anext(each, "ended")) for each in iterators)
        await asyncio.sleep(0.05)
        await iterators[0].aclose()
        assert await ended == "ended"
        go.set()
        assert not isinstance(await other, str)


@pytest.mark.parametrize("name", ITERATORS)
async def test_a_dropped_pipeline_runs_as_long_as_its_iterator_and_then_closes(name, caplog):
    iterator = ITERATORS[name](pipe := await _for(name).start())
    run = pipe._service
    del pipe
    gc.collect()
    for _ in range(3):
        await anext(iterator)
    assert not run.closed
    del iterator
    await until(lambda: run.closed or gc.collect() < 0)
    assert caplog.text.count(f"A pipeline {DROPPED}") == 1
    await run.close()


@pytest.mark.parametrize("started", [False, True])
async def test_a_dropped_pipeline_runs_as_long_as_its_buffer_is_in_reach(started, caplog):
    replay = await buffer(100).start() if started else buffer(100)
    services = [(await small(buffer=replay).start())._service, replay._service]
    gc.collect()
    await replay.clear()
    await replay.sample(1, timeout=DEADLINE)
    assert DROPPED not in caplog.text
    del replay
    await until(lambda: all(service.closed for service in services) or gc.collect() < 0)
    assert f"A pipeline {DROPPED}" in caplog.text
    for service in services:
        await service.close()


def test_running_a_notebooks_start_cell_again_closes_the_first_pipelines_envs(caplog):
    closed = threading.Semaphore(0)

    def env():
        (one := Counter()).close = closed.release
        return one

    for _ in range(2):
        replay = hr.sync.ReplayBuffer(100)
        pipe = hr.sync.Pipeline(env, buffer=replay, envs_per_collector=1, runtime=hr.Inline())
        pipe.start().sample(1)
    with pipe:
        assert all(closed.acquire(timeout=DEADLINE) for _ in range(2))
        assert len(replay.sample(4)) == 4
    assert caplog.text.count(DROPPED) == 1
    assert "close()" in caplog.text


@pytest.mark.parametrize("way", ["name", "copy", "pipeline's name", "pipeline's buffer's copy"])
async def test_what_others_can_still_reach_is_not_closed_when_dropped(way, caplog):
    name = "dropped" if "name" in way else None
    if "pipeline" in way:
        owner = await small(buffer=buffer(100), name=name).start()
    else:
        await (owner := await buffer(100, name=name).start()).extend(numbered(0, 4))
    service, other = owner._service, None if name else copy.copy(getattr(owner, "buffer", owner))
    del owner
    gc.collect()
    async with other or await hr.connect(name) as user:
        assert len(await user.sample(4)) == 4
    assert not service.closed
    await service.close()
    assert DROPPED not in caplog.text


async def test_a_dropped_copy_lets_go_of_the_rows_at_once(caplog):
    async with buffer(100) as owner:
        await owner.extend(numbered(0, 4))
        other = copy.copy(owner)
        await other.sample(4)
        service = other._service
        del other
        assert service.closed
        assert len(await owner.sample(4)) == 4
    assert not caplog.records


@both_kinds
async def test_dropping_what_is_closed_or_was_never_started_says_nothing(make, caplog):
    make()
    await (await make().start()).close()
    gc.collect()
    assert DROPPED not in caplog.text


async def test_a_batch_and_a_lent_rollout_outlive_their_pipeline():
    async with small(total_steps=16, num_collectors=1) as pipe:
        lent = await anext(pipe.rollouts(lazy=True))
        kept = lent.to_tensordict().clone()
    del pipe
    gc.collect()
    assert (lent == kept).all()


@pytest.mark.parametrize("form", [{}, {"sequence_length": 2}], ids=["rows", "sequences"])
async def test_a_sample_that_is_cancelled_at_any_turn_loses_no_row_of_its_pass(form):
    """A batch of many short passes, which takes the call several turns of the loop."""
    async with buffer(4, sampler=hr.WithoutReplacement()) as replay:
        await replay.extend(rollout(1, 0, 4))
        starts, drawn = 4 - len(form), []
        for turns in range(40):
            task = asyncio.ensure_future(replay.sample(10 * starts + 1, **form))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                drawn += (await task)["index"].reshape(10 * starts + 1, -1)[:, 0].tolist()
            drawn += (await replay.sample(1, **form))["index"].flatten()[:1].tolist()
        assert (await replay.stats()).sampled == len(drawn) * (1 + len(form))
    passes = torch.tensor(drawn[: len(drawn) // starts * starts]).reshape(-1, starts)
    assert (passes.sort().values == torch.arange(starts)).all()


@each_sampler
def test_an_iterator_may_be_collected_at_any_moment_of_a_sample(sampler):
    async def learn():
        async with buffer(100, sampler=sampler) as replay:
            await replay.extend(numbered(0, 100))
            for allocations in range(40):
                gc.disable()
                cycle = [replay.batches(4)]
                await anext(cycle[0])
                await asyncio.sleep(0.002)
                cycle.append(cycle)
                del cycle
                gc.set_threshold(gc.get_count()[0] + allocations)
                gc.enable()
                await replay.sample(100)
        finished.set()

    finished, thresholds = threading.Event(), gc.get_threshold()
    threading.Thread(target=asyncio.run, args=[learn()], daemon=True).start()
    try:
        assert finished.wait(30)
    finally:
        gc.set_threshold(*thresholds)
        gc.enable()


OPTIONS = [("buffer", "samples_per_insert"), ("buffer", "capacity"), ("pipeline", "policy")]


@pytest.mark.parametrize(("module", "option"), list(itertools.product([hr, hr.sync], OPTIONS)))
def test_setting_an_option_afterwards_is_refused_with_the_way_to_pass_it(module, option):
    kind, name = option
    thing = module.ReplayBuffer(10) if kind == "buffer" else module.Pipeline(Counter)
    with pytest.raises(AttributeError, match=rf"{type(thing).__name__}\(\.\.\., {name}=8\)"):
        setattr(thing, name, 8)
    thing.note = "A user's own attribute is no option."
