"""Programs, commands and run folders that worked with a release keep working.

`release/manual.md` holds the code blocks of the released manual, page by page. The folders beside
it were written by the `headrace run` of the releases with checkpoint formats 1 and 2. None of these
is ever edited.
"""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import headrace as hr
from headrace import cli
from tests.manual import PAGES, ROOT, as_param, blocks_in, run_page

RELEASE = Path(__file__).with_name("release")

# The deliberate breaks: the released page, its text, what the upgrade step makes of that text, and
# words of that step in the changelog.
UPGRADES = [
    (
        "docs/how-to/datasets.md",
        '"mine.npz", keys=keys',
        '"mine.npz", keys=keys, max_episode_steps=50',
        "Pass `max_episode_steps=`",
    ),
    (
        "docs/how-to/train-from-the-shell.md",
        "import make_learner",
        "import DQN",
        "make_learner` is gone",
    ),
    (
        "docs/how-to/train-from-the-shell.md",
        "make_learner(env.observation_space, env.action_space)",
        "DQN(env.observation_space, env.action_space, DQN.Settings())",
        "DQN.Settings())",
    ),
]


def released_pages():
    _, *parts = re.split(r"^## (\S+\.md)\n", (RELEASE / "manual.md").read_text(), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def pages_to_run():
    """The upgraded pages, less those whose every block runs as part of today's manual."""
    today = {block for page in PAGES for block in blocks_in(page.read_text())}
    for name, text in released_pages().items():
        for page, released, upgraded, _ in UPGRADES:
            if page == name:
                text = text.replace(released, upgraded)
        if not today.issuperset(blocks := blocks_in(text)):
            yield as_param(name, blocks)


@pytest.mark.parametrize(("name", "blocks"), list(pages_to_run()))
def test_a_released_pages_programs_and_commands_run(name, blocks, request):
    run_page(name, blocks, request)


def test_each_break_has_its_upgrade_step_in_the_changelog():
    pages = released_pages()
    for page, released, _, step in UPGRADES:
        assert released in pages[page]
        assert step in " ".join((ROOT / "CHANGELOG.md").read_text().split())


@pytest.mark.parametrize("module", [hr, hr.sync], ids=["hr", "hr.sync"])
def test_a_pipeline_keeps_its_attributes(module):
    pipe = module.Pipeline("CartPole-v1", buffer=module.ReplayBuffer(8), runtime=hr.Inline())
    assert isinstance(pipe.buffer, module.ReplayBuffer)
    assert pipe.restored_extra == {}


@pytest.mark.parametrize("module", [hr, hr.sync], ids=["hr", "hr.sync"])
def test_public_calls_say_what_they_return(module):
    calls = [getattr(module, name) for name in hr.__all__ if hasattr(module, name)]
    for service in (module.Pipeline, module.ReplayBuffer, module.AttachedPipeline):
        calls += [getattr(service, name) for name in dir(service) if not name.startswith("_")]
    for call in filter(inspect.isfunction, calls):
        returned = str(inspect.signature(call).return_annotation)
        assert not re.search(r"\b(Any|_empty)\b", returned), call.__qualname__


@pytest.mark.parametrize(
    ("name", "learner", "updates", "score"),  # The score is what the release gave with this seed.
    [
        ("format-1/dqn", "DQN", 13, 8.5),
        ("format-1/sac", "SAC", 13, -1072.29),
        ("format-2/dqn", "DQN", 13, 8.5),  # It was trained with a novelty bonus.
        ("format-2/sac", "SAC", 13, -1072.36),
        ("format-2/ppo", "PPO", 3, 10.5),
        ("format-2/ppo-box", "PPO", 3, -866.1),
    ],
)
def test_a_released_run_folder_evaluates_and_resumes(
    name, learner, updates, score, tmp_path, capfd
):
    folder = shutil.copytree(RELEASE / name, tmp_path / "run")

    def command(*words):
        with torch.random.fork_rng():
            status = cli.main([*words, "--json"])
        out, err = capfd.readouterr()
        assert status == 0, err
        return json.loads(out)

    scored = command("eval", str(folder), "--episodes=2", "--seed=0")
    assert scored["mean_return"] == pytest.approx(score, abs=0.02)

    spent = command("run", f"--resume={folder}", "--total-steps=48")  # It has nothing left to do.
    assert (spent["learner"], spent["steps"], spent["updates"]) == (learner, 48, updates)
    policies = [torch.load(each / "policy.pt") for each in (folder, RELEASE / name)]
    torch.testing.assert_close(*policies, rtol=0, atol=0)

    longer = command("run", f"--resume={folder}", "--total-steps=96")
    assert longer["steps"] == 96
    assert longer["updates"] > updates
