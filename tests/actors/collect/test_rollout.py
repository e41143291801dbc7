"""Episode ids and returns run on from tape to tape, and blocks hold only real steps."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.actors.collect.rollout import DERIVED, FLAGS, STEP, Backlog, EpisodeTracker
from headrace.storage.schema import IS_INIT, REWARD, SKIP, TERMINATED, TRAJ_IDS, TRUNCATED, Field

FLAG = Field((1,), "bool")
SCHEMA = DERIVED | {IS_INIT: FLAG, TERMINATED: FLAG, TRUNCATED: FLAG, REWARD: Field((1,), "f4")}
SERIAL = ("serial",)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 7))
def test_episodes_do_not_depend_on_where_tapes_are_cut(lengths, steps):
    tally, lengths = (
        EpisodeTracker(len(lengths), first_env=10, stream=1, rewards=[REWARD]),
        np.array(lengths),
    )
    times = np.arange(4 * steps)[:, None] % lengths
    tape = {key: np.zeros(times.shape + f.shape, f.numpy) for key, f in SCHEMA.items()}
    tape[IS_INIT][..., 0], tape[TRUNCATED][..., 0] = times == 0, times == lengths - 1
    tape[REWARD][:] = 0.5
    finished = [
        tally.complete({key: array[first : first + steps] for key, array in tape.items()}, [])
        for first in range(0, len(times), steps)
    ]
    returns, sizes, _, envs = map(np.concatenate, zip(*(f[:4] for f in finished), strict=True))
    assert len(sizes) == (len(times) // lengths).sum()
    assert (sizes == lengths[envs - 10]).all()
    assert (returns == sizes / 2).all()
    assert (tape[STEP] == np.arange(len(times))[:, None]).all()
    assert len(np.unique(tape[TRAJ_IDS])) == (times == 0).sum()
    assert ((np.diff(tape[TRAJ_IDS], axis=0) != 0) == (times[1:] == 0)).all()


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 7), st.booleans())
def test_a_block_is_consecutive_steps_that_no_earlier_block_had(lengths, steps, carry):
    backlog, lengths = Backlog(len(lengths), steps, carry * steps), np.array(lengths)
    schema = {FLAGS: DERIVED[FLAGS], SERIAL: Field((), "int64")}
    clock, last = 0, np.full(len(lengths), -1)
    for _ in range(12):
        while missing := backlog.missing():
            tape = backlog.fit(schema, backlog.cursor + missing)
            for _ in range(missing):
                episode, time = np.divmod(clock, lengths + 1)
                tape[FLAGS][backlog.cursor] = SKIP * (time == lengths)
                tape[SERIAL][backlog.cursor] = episode * lengths + time
                clock, backlog.cursor = clock + 1, backlog.cursor + 1
        block = backlog.cut()
        assert not block[FLAGS].any()
        assert (np.diff(block[SERIAL]) == 1).all()
        assert (block[SERIAL][:, 0] > last).all()
        last = block[SERIAL][:, -1]
