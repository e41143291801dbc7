"""The examples of hindsight, datasets, `update` and queues run briefly."""

import importlib
import re

import pytest
import torch

from headrace.calls import ReplayCalls


@pytest.fixture
def run(capsys):
    """Run an example in this process. Each report is a label, steps, a score and a version."""

    def run(example, flags):
        importlib.import_module(f"examples.{example}").main(["--inline", *flags.split()])
        form = r"(.*)steps (\d+)  \w+ (\S+)  version (\d+)"
        reports = re.findall(form, capsys.readouterr().out)
        return [(label, *map(float, numbers)) for label, *numbers in reports]

    with torch.random.fork_rng():
        yield run


def test_hindsight_learns_to_flip_bits(run):
    *_, (_, steps, success, _) = run("hindsight_bits", "--bits 6 --total-steps 7168")
    assert steps == 7168
    assert success > 0.5  # Random flips succeed in under a tenth of episodes.


def test_sac_with_hindsight_takes_fetchs_own_reward_function(run):
    *_, (_, steps, _, version) = run("hindsight_fetch", "--total-steps 1100")
    assert steps == 1100
    assert version >= 1


def test_rlpd_learns_from_what_its_first_run_exported(run):
    reports = run("rlpd", "--total-steps 225")
    assert [report[:2] for report in reports] == [
        ("online alone: ", 225),
        ("with the dataset: ", 225),
    ]
    assert all(version >= 1 for *_, version in reports)


def test_a_recurrent_learner_stores_the_states_that_it_computed(run, monkeypatch):
    update, changed = ReplayCalls.update, []

    async def watched(self, index, data):
        real = index[0][index[0] >= 0]
        before = (await self.get(real))["state"]
        await update(self, index[:1], {"state": data["state"][:1]})
        after = (await self.get(real))["state"]
        assert torch.equal(after, data["state"][0, : len(real)])
        if not changed:  # No weight has changed yet, so these are the collector's states.
            assert torch.allclose(after, before, atol=1e-5)
        changed.append(not torch.allclose(after, before))

    monkeypatch.setattr(ReplayCalls, "update", watched)
    run("recurrent_dqn", "--refresh --total-steps 2048")
    assert any(changed)


def test_impala_learns_from_every_step_once(run):
    *_, (_, steps, _, version) = run("impala", "--total-steps 2048")
    assert steps == 2048 == version * 8 * 32


@pytest.mark.slow
def test_action_chunks_are_learned_from_two_frames(capsys):
    with torch.random.fork_rng():
        importlib.import_module("examples.action_chunks").main(["--inline", "--updates=400"])
    assert float(capsys.readouterr().out.split()[-1]) > 0.5  # A paddle that stays catches a sixth.


def test_a_policy_reads_minigrids_mission(run):
    *_, (label, steps, _, version) = run("minigrid_mission", "--total-steps 1536 --eval-episodes 1")
    assert (label, steps) == ("greedy: ", 1536)
    assert version >= 1
