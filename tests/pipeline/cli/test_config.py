import dataclasses
import math
import re
from pathlib import Path

import pytest

import headrace as hr
from headrace.cli.config import gather, hints_of, to_toml
from headrace.cli.options import RunOptions, ServeOptions
from headrace.learners import BUILT_IN

CLEAN = '# Größe\nenv = "Acrobot-v1"\nnum_collectors = 3\nprioritized = true\ntotal_steps = 1e5\n'
EXPECTED = RunOptions(env="Acrobot-v1", num_collectors=3, prioritized=True, total_steps=100_000)


def options_in(path, *flags):
    given = gather(RunOptions, ["--config", str(path), *flags])
    return dataclasses.replace(RunOptions(**given.options), config=None)


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "run.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(config, encoding, newline):
    path = config(CLEAN.replace("\n", newline).encode(encoding))
    assert options_in(path) == EXPECTED


def test_big_endian_utf16_reads_the_same(config):
    assert options_in(config(f"\ufeff{CLEAN}".encode("utf-16-be"))) == EXPECTED


def test_only_a_files_line_endings_are_translated(config):
    assert options_in(config('name = "a\u2028b\x85"\r')).name == "a\u2028b\x85"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-32"),
        "seed = 1".encode("utf-16-le"),
        CLEAN.encode("utf-16")[:-1],
        'name = "Größe"'.encode("cp1252"),
    ],
    ids=["utf-32", "utf-16 with no mark", "cut short", "cp1252"],
)
def test_a_config_in_another_encoding_is_refused_and_never_misread(config, content):
    with pytest.raises(hr.OptionError, match=r"run\.toml: .*isn't (UTF-8|valid TOML)"):
        options_in(config(content))


def test_flags_win_over_the_config_which_wins_over_the_resumed_run(config, tmp_path):
    (tmp_path / "config.toml").write_text("seed = 7\nnum_collectors = 9\nshards = 2")
    flags = ["--resume", str(tmp_path), "--no-prioritized"]
    assert options_in(config(CLEAN), *flags) == dataclasses.replace(
        EXPECTED, prioritized=False, seed=7, shards=2, resume=str(tmp_path), run_dir=str(tmp_path)
    )


def test_saved_options_read_back(config):
    options = RunOptions(name='a "b" \\ [c] é 🙂\n\x7f', target_return=math.inf, alpha=1e-7)
    assert options_in(config(to_toml(vars(options)))) == options


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("env_kwargs = 3", "env_kwargs can't be 3"),
        ("folder_format = 4", "of a newer Headrace"),
        ("[run]\nseed = 2", "unknown table [run]"),
        ('seed = "one"', "seed can't be 'one'"),
        ("seed = true", "seed can't be True"),
        ("seed = 1.5", "seed can't be 1.5"),
        ("env = 3", "Expected `str`"),
        ("beta = nan", "beta can't be nan"),
        ("beta = 2", "<= 1"),
        ("shards = 0", "shards can't be 0"),
        ('inference = "remote"', "inference can't be 'remote'"),
        ("seed = 1\nenv = CartPole", "line 2"),
        ("seed =\xa01", r"'seed =\xa01'"),
        ("seed = 1\n# caf\xe9".encode("latin-1"), "line 2 isn't UTF-8"),
        pytest.param("#" * 1_000_001, "larger than 1 MB", id="huge"),
    ],
)
def test_a_wrong_config_is_named_with_its_fault(config, content, message):
    with pytest.raises(hr.OptionError) as caught:
        options_in(config(content))
    assert "run.toml" in str(caught.value)
    assert message in str(caught.value)


@pytest.mark.parametrize("command", ["run", "serve --name a"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("num_colectors = 2", "unknown key 'num_colectors'. Did you mean 'num_collectors'?"),
        ("total-steps = 2", "Did you mean 'total_steps'?"),
    ],
)
def test_an_unknown_key_is_named_with_the_nearest(headrace, config, command, content, message):
    status, _, err = headrace(command, "--config", str(config(content)))
    assert status == 2
    assert "run.toml" in err
    assert message in err


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[3] / "docs/reference/command-line.md").read_text()
    names = [*hints_of(RunOptions), *hints_of(ServeOptions)]
    names += [
        field.name for kind in BUILT_IN.values() for field in dataclasses.fields(kind.Settings)
    ]
    for name in names:
        assert re.search(f"`--{name.replace('_', '-')}[ `]", manual), name
