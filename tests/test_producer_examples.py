"""The examples whose rows come from no env: a language model's, and a robot's."""

import importlib
import re
import threading

import pytest
import torch

import headrace as hr

ON_BOTH_RUNTIMES = pytest.mark.parametrize(
    "inline", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["threads", "processes"]
)


@pytest.fixture
def run(request, capfd):
    """Run an example, and return the numbers in each of its reports."""

    def run(example, flags, inline=True):
        if not inline:
            request.getfixturevalue("ray_runtime")
        words = [*flags.split(), "--inline"] if inline else flags.split()
        importlib.import_module(f"examples.{example}").main(words)
        reports = [line for line in capfd.readouterr().out.splitlines() if "version " in line]
        return [{k: float(v) for k, v in re.findall(r"(\w+) ([\d.]+)", line)} for line in reports]

    threads = torch.get_num_threads()
    with torch.random.fork_rng():
        yield run
    torch.set_num_threads(threads)


@pytest.fixture
def tiny_model(tmp_path):
    """A folder with a GPT-2 of random weights, which knows only the example's words."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    from examples.grpo import WORDS

    vocabulary = {
        word: n for n, word in enumerate(["<end>", "Q", ":", "How", "many", "?", "A", "7", *WORDS])
    }
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path)
    sizes = {"vocab_size": len(vocabulary), "n_positions": 16, "n_embd": 64, "n_layer": 1}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = GPT2Config(**sizes, n_head=2, bos_token_id=0, eos_token_id=0)
        GPT2LMHeadModel(config).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
@ON_BOTH_RUNTIMES
def test_grpo_raises_the_reward_of_a_tiny_model(run, tiny_model, inline):
    first, *_, last = run("grpo", f"--model {tiny_model} --groups 80 --learning-rate 1e-3", inline)
    assert last["reward"] > first["reward"] + 0.1


@ON_BOTH_RUNTIMES
def test_the_robot_acts_with_weights_that_were_learned_from_its_rows(run, inline):
    (report,) = run("robot", "--steps 500 --hertz 100", inline)
    assert report["version"] >= 1


def test_the_robot_goes_on_while_its_writes_are_held_up(run, monkeypatch):
    example, controlled = importlib.import_module("examples.robot"), threading.Event()
    control, extend = example.control, hr.sync.ReplayBuffer.extend

    def held_up(buffer, rows):
        assert controlled.wait(60)
        extend(buffer, rows)

    monkeypatch.setattr(example, "control", lambda *given: control(*given) or controlled.set())
    monkeypatch.setattr(hr.sync.ReplayBuffer, "extend", held_up)
    (report,) = run("robot", "--steps 500 --hertz 5000")
    assert (report["steps"], report["version"]) == (500, 0)
