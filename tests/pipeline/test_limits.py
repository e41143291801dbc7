"""Input past a stated limit, in one child process whose memory and processor time are capped."""

import json
import re
from pathlib import Path

import pytest

from headrace.storage import checks
from tests.faults import outputs, program

# The limit's name, and calls that go past it.
CALLS = {
    "SHARDS": ["buffer(10**6, shards={past})", "buffer(10**12, shards=10**9)"],
    "COLLECTORS": [
        "pipeline(num_collectors={past})",
        "pipeline(num_collectors=10**5)",
        "pipeline(num_collectors=10**12)",
        "pipeline([Counter] * {past})",
    ],
    "ENVS_PER_COLLECTOR": [
        "pipeline(envs_per_collector={past})",
        "pipeline(envs_per_collector=10**9)",
    ],
    "ROLLOUT_STEPS": [
        "pipeline(envs_per_collector=1, rollout_length={past})",
        "pipeline(envs_per_collector=50_000, rollout_length=50_000)",
    ],
    "POLICY_LAG": ["pipeline(max_policy_lag={past})", "pipeline(max_policy_lag=10**30)"],
    "BATCH_ROWS": [
        "filled.sample({past})",
        "filled.sample(10**9)",
        "filled.sample(1e12)",
        "next(filled.batches(10**9))",
        "filled.rows(10**9)",
        "filled.get([0], sequence_length=10**9, boundary='pad')",
        "filled.sample(1, sequence_length=10**9, boundary='episode')",
        "hr.sync.mix({{filled: 1}}).sample(10**9)",
        "filled.sample(1, sequence_length=10**9, boundary='pad')",
        "filled.sample(10**5, sequence_length=10**5, boundary='pad')",
    ],
    "N_STEP": [
        "filled.sample(1, n_step={past}, gamma=0.5)",
        "next(filled.batches(1, n_step=10**9, gamma=0.5))",
    ],
    "OFFSET": ["filled.sample(1, offsets=dict(x=[{past}]))"],
    "PREFETCH": ["filled.batches(1, prefetch={past})", "filled.batches(1, prefetch=10**9)"],
    "SAMPLES_PER_INSERT": ["buffer(10, samples_per_insert={past})"],
    "EXTRA_VALUES": ["pipeline().save('unwritten', extra={{'a': [[0] * 10**4] * 10**5}})"],
    "EVALUATION_EPISODES": ["pipeline().evaluate({past})", "hr.sync.evaluate(Counter, None, 1e12)"],
    "KEY_DEPTH": [
        "filled.extend(nested({past}))",
        "filled.extend(nested(600))",
        "filled.add(nested(10**4))",
        "filled.extend({{('a',) * 600: torch.zeros(4)}})",
        "filled.extend(endless)",
        "filled.update([0] * 4, nested(600))",
    ],
}
PAST = {
    call.format(past=getattr(checks, f"MAX_{name}") + 1): getattr(checks, f"MAX_{name}")
    for name, calls in CALLS.items()
    for call in calls
}
TOO_LARGE = [
    "buffer(10**13).extend(rows)",
    "buffer(10**30).extend(rows)",
    "buffer(10**13, sampler=hr.Prioritized()).extend(rows)",
    "buffer(10, frame_stack=10**9).extend(rows)",
    "filled.sample(2**28)",
    "filled.get([0], sequence_length=10**8, boundary='pad')",
    "filled.sample(1, sequence_length=10**8, boundary='pad')",
    "filled.sample(1, sequence_length=10**8)",
    "pipeline(inference=hr.Central(actors=10**9), policy=lambda seen: seen[:, 0] * 0)",
]
WITHIN = [
    "next(filled.rows(2**28))",
    "(b := buffer(100, sampler=hr.Recent(10**30))).extend(rows), b.sample(1)",
    f"filled.sample(256, n_step={checks.MAX_N_STEP}, gamma=0.5)",
    f"filled.sample(16, sequence_length=4, n_step={checks.MAX_N_STEP}, gamma=0.5)",
    f"next(filled.batches(1, prefetch={checks.MAX_PREFETCH}))",
    f"(b := buffer(10)).extend(nested({checks.MAX_KEY_DEPTH})), b.sample(1)",
    "(b := buffer(10)).extend({(f'a{n}', 'x'): torch.zeros(2) for n in range(2500)}), b.sample(1)",
    f"next(pipeline(max_policy_lag={checks.MAX_POLICY_LAG}).rollouts(timeout=20))",
    "next(pipeline(total_steps=10**30).rollouts(timeout=20))",
    "next(pipeline(random_steps=10**30, max_restarts=10**30, seed=10**30).rollouts(timeout=20))",
    "next(pipeline(step_timeout=1e300).rollouts(timeout=1e300))",
    "(b := buffer(10, seed=10**30)).extend(rows), b.sample(1, timeout=1e300)",
    "(b := buffer(10, samples_per_insert=1e9)).extend(rows), b.clear()",
]
CHILD = """
    import contextlib, functools, json, resource, sys
    import psutil, torch
    import headrace as hr
    from tests.buffers import rollout
    from tests.envs import Counter

    torch.set_num_threads(1)
    opened = contextlib.ExitStack()

    def buffer(capacity, **options):
        return opened.enter_context(hr.sync.ReplayBuffer(capacity, runtime=hr.Inline(), **options))

    def pipeline(env=Counter, **options):
        return opened.enter_context(hr.sync.Pipeline(env, runtime=hr.Inline(), **options))

    def nested(depth):
        return functools.reduce(lambda inner, _: {"a": inner}, range(depth), torch.zeros(4))

    endless = {}
    endless["a"] = endless
    rows = rollout(2, 0, 40, length=10).set("wide", torch.zeros(2, 40, 4096))
    with hr.sync.ReplayBuffer(100, runtime=hr.Inline()) as filled:
        filled.extend(rows)
        filled.sample(4, sequence_length=2, n_step=2, gamma=0.5)
        room = psutil.Process().memory_info().data + (1 << 30)
        resource.setrlimit(resource.RLIMIT_DATA, (room, room))
        resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
        for call in json.load(sys.stdin):
            try:
                with opened:
                    eval(call)
                result = None
            except Exception as error:
                result = isinstance(error, hr.HeadraceError), repr(error)
            print(json.dumps([call, result]))
        filled.extend(rows)
        print(json.dumps(["inserted", filled.stats().inserted]))
"""


@pytest.fixture(scope="module")
def results():
    with program(CHILD) as child:
        output, errors = outputs(child, json.dumps([*PAST, *TOO_LARGE, *WITHIN]))
    assert child.returncode == 0, output[-500:] + errors
    return dict(map(json.loads, output.splitlines()))


@pytest.mark.parametrize("call", PAST)
def test_input_past_a_limit_is_refused_with_that_limit(call, results):
    ours, message = results[call]
    assert ours, message
    assert any(format(PAST[call], form) in message for form in ("", ",", "g")), message


@pytest.mark.parametrize("call", TOO_LARGE)
def test_input_that_can_never_fit_is_refused_before_it_allocates(call, results):
    ours, message = results[call]
    assert ours, message


@pytest.mark.parametrize("call", WITHIN)
def test_within_the_limits_memory_follows_the_job(call, results):
    assert results[call] is None


def test_a_buffer_goes_on_after_all_those_refusals(results):
    assert results["inserted"] == 160


def test_every_limit_is_tried_here():
    """No input is refused for WRITERS."""
    assert {name[4:] for name in vars(checks) if name[:4] == "MAX_"} == {
        *CALLS,
        "WRITERS",
        "VALUE_BYTES",
    }


@pytest.mark.parametrize("name", CALLS)
def test_every_limit_is_in_the_manual(name):
    pages = (Path(__file__).parents[2] / "docs/reference").glob("*.md")
    assert re.search(
        rf"\b{int(getattr(checks, 'MAX_' + name)):,}\b", " ".join(p.read_text() for p in pages)
    )
