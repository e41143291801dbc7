"""The built-in learners' policies run through ONNX Runtime."""

import json

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--learner dqn --env Blackjack-v1 --random-steps 64 --samples-per-insert 2",
        "--learner sac --env Pendulum-v1 --random-steps 64 --samples-per-insert 2",
        "--learner ppo --env CartPole-v1 --epochs 1",
        "--learner ppo --env Pendulum-v1 --epochs 1 --inference central",
    ],
)
def test_every_learner_trains_with_its_policy_exported(headrace, flags):
    outcome = headrace(
        "run --compile onnx --runtime inline --json --num-collectors 1 --envs-per-collector 2 "
        f"--rollout-length 16 --batch-size 16 --eval-episodes 1 --total-steps 256 {flags}"
    )
    assert outcome.status == 0, outcome.err
    result = json.loads(outcome.out)
    assert result["steps"] == 256
    assert result["updates"] > 0
