"""Each example runs briefly. two_learners.py needs `headrace serve`, so tests/cli runs that one."""

import importlib
import re

import pytest
import torch


@pytest.fixture
def run(capsys):
    """Run an example in this process, and return its last report and all that it printed."""

    def run(example, flags):
        importlib.import_module(f"examples.{example}").main(["--inline", *flags.split()])
        printed = capsys.readouterr().out
        reports = re.findall(r"steps (\d+)  return (\S+)  version (\d+)", printed)
        return *map(float, reports[-1]), printed

    threads = torch.get_num_threads()
    with torch.random.fork_rng():
        yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("example", "total_steps"),
    [("dqn_prioritized", 2_048), ("sac_torchrl", 1_200), ("recurrent_dqn", 2_048)],
)
def test_an_off_policy_example_spends_its_budget_and_publishes_weights(run, example, total_steps):
    steps, _, version, _ = run(example, f"--total-steps {total_steps}")
    assert steps == total_steps
    assert version >= 1


def test_ppo_learns(run):
    steps, mean_return, version, _ = run("ppo", "--total-steps 12288")
    assert (steps, version) == (12_288, 6)
    assert mean_return > 50  # Random actions score 22.


def test_apex_stores_one_frame_a_row(run):
    flags = (
        "--total-steps 256 --envs-per-collector 1 --capacity 4000 --min-size 128 --batch-size 32 "
        "--publish-interval 4"
    )
    steps, _, version, printed = run("apex_atari", flags)
    assert steps == 256
    assert version >= 1
    assert int(re.search(r"(\d+) bytes a row", printed)[1]) < 2 * 84 * 84
