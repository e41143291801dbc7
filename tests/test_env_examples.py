"""The examples on masks and multi-agent envs each run briefly."""

import importlib
import re

import pytest
import torch


@pytest.mark.parametrize(
    ("example", "steps", "flags"),
    [("masked_dqn", 2048, ""), ("mappo", 1600, ""), ("self_play", 2048, "--games 10")],
)
def test_an_example_spends_its_budget_and_publishes_weights(example, steps, flags, capsys):
    with torch.random.fork_rng():
        arguments = f"--inline --total-steps {steps} {flags}".split()
        importlib.import_module(f"examples.{example}").main(arguments)
    done, version = re.findall(r"steps (\d+) .* version (\d+)", capsys.readouterr().out)[-1]
    assert int(done) == steps
    assert int(version) >= 1
