"""Programs, command lines and run folders that worked with the release keep working.

`release/interface.json` is what this file prints when it is run as a script, with the release
installed. The folders beside it were written by the release's `headrace run`.
"""

import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import typer

import headrace as hr
from headrace import cli, learners
from headrace.cli.app import app
from headrace.cli.options import RunOptions, ServeOptions

RELEASE = Path(__file__).with_name("release")
SERVICES = ("Pipeline", "ReplayBuffer", "AttachedPipeline")
PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def public_objects():
    """By dotted name. Only the services' methods are public: a runtime's, say, are not."""
    found = {f"hr.{name}": getattr(hr, name) for name in hr.__all__}
    found |= {f"hr.sync.{name}": getattr(hr.sync, name) for name in (*SERVICES, "connect")}
    for path, owner in list(found.items()):
        for name in dir(owner):
            if name in PROTOCOLS or (path.endswith(SERVICES) and not name.startswith("_")):
                found[f"{path}.{name}"] = getattr(owner, name)
    found |= {f"learners.{name}": getattr(learners, name) for name in learners.__all__}
    return found | {"cli.main": cli.main}


def spelled(parameter):
    default = parameter.default
    if default is parameter.empty:
        return parameter.name
    if dataclasses.is_dataclass(default) and default == type(default)():
        return f"{parameter.name}={type(default).__name__}()"
    return f"{parameter.name}={default!r}"


def parameters(function):
    kinds = {"positional": [], "keywords": [], "rest": []}
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            kinds["rest"].append("**" if parameter.kind == parameter.VAR_KEYWORD else "*")
        elif parameter.kind == parameter.KEYWORD_ONLY:
            kinds["keywords"].append(spelled(parameter))
        elif parameter.name != "self":
            only = "/" if parameter.kind == parameter.POSITIONAL_ONLY else ""
            kinds["positional"].append(only + spelled(parameter))
    return kinds


def describe(path, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        named = [base for base in value.__mro__[1:-1] if base.__module__ == "builtins"]
        named += [base for base in value.__mro__[1:] if base.__name__ in hr.__all__]
        return {"bases": [base.__name__ for base in named]}
    # Only `connect` makes an AttachedPipeline, and a Learner is abstract, so neither's constructor
    # is public.
    if not callable(value) or path.endswith((*PROTOCOLS, "AttachedPipeline", ".Learner")):
        return {}
    description = parameters(value)
    if dataclasses.is_dataclass(value):
        description["fields"] = [field.name for field in dataclasses.fields(value)]
    return description


def flags():
    """Each command's flags and arguments, with their defaults."""
    top = typer.main.get_command(app)
    defaults = {"run": RunOptions, "serve": ServeOptions}
    return {
        f"headrace {name}".strip(): [
            f"{flag}={getattr(defaults.get(name), parameter.name, parameter.default)!r}"
            for parameter in command.params
            for flag in parameter.opts + parameter.secondary_opts
        ]
        for name, command in {"": top, **top.commands}.items()
    }


def interface():
    described = {path: describe(path, value) for path, value in public_objects().items()}
    for path, description in described.items():
        if "**" in description.get("rest", ()):  # Spell out the keywords that it passes on.
            method = path.endswith((".sample", ".batches"))
            target = "hr.ReplayBuffer.sample" if method else path.replace(".sync", "")
            more = described[target]["keywords"] + ["prefetch=2"] * path.endswith(".batches")
            description["keywords"] = list(dict.fromkeys(description["keywords"] + more))
    return described | {command: {"flags": listed} for command, listed in flags().items()}


def breaks(released, now):
    """How a caller of `released` would fail with `now`. Additions break nothing."""
    found = [
        f"lost {item}"
        for kind in ("bases", "fields", "flags")
        for item in released.get(kind, [])
        if item not in now.get(kind, [])
    ]
    before, after = released.get("positional", []), now.get("positional", [])
    if after[: len(before)] != before:
        found.append(f"takes {after}, not {before}")
    keywords, optional = (
        released.get("keywords", []),
        after[len(before) :] + now.get("keywords", []),
    )
    found += [f"lost {keyword}" for keyword in keywords if keyword not in optional]
    return found + [f"needs {new}" for new in optional if "=" not in new and new not in keywords]


@pytest.fixture(scope="module")
def released():
    return json.loads((RELEASE / "interface.json").read_text())


def test_every_released_name_signature_and_flag_still_holds(released):
    now = interface()
    assert not released.keys() - now.keys()
    for each in (released, now):  # The learners' defaults are tuned, which breaks no program.
        for entry in (each[path] for path in released if path.endswith("Settings")):
            entry["positional"] = [re.sub("=.*", "=", spelled) for spelled in entry["positional"]]
    broken = {path: breaks(released[path], now[path]) for path in released}
    assert not {path: reasons for path, reasons in broken.items() if reasons}


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, new=0, *, other=0, c=2: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, needed: None, False),
    ],
)
def test_only_additions_count_as_compatible(function, compatible):
    assert compatible == (not breaks(parameters(lambda a, b=1, *, c=2: None), parameters(function)))


@pytest.mark.parametrize("module", [hr, hr.sync], ids=["hr", "hr.sync"])
def test_a_pipeline_keeps_its_attributes(module):
    pipe = module.Pipeline("CartPole-v1", buffer=module.ReplayBuffer(8), runtime=hr.Inline())
    assert isinstance(pipe.buffer, module.ReplayBuffer)
    assert pipe.restored_extra == {}


def test_public_calls_say_what_they_return():
    returned = {
        path: str(inspect.signature(value).return_annotation)
        for path, value in public_objects().items()
        if inspect.isfunction(value)
    }
    assert not [path for path, text in returned.items() if re.search(r"\b(Any|_empty)\b", text)]


@pytest.mark.parametrize("learner", ["DQN", "SAC"])
def test_a_released_run_folder_resumes(learner, tmp_path, capfd):
    original = RELEASE / f"{learner.lower()}-run"
    folder = shutil.copytree(original, tmp_path / "run")

    def resume(total_steps):
        with torch.random.fork_rng():
            status = cli.main(
                ["run", f"--resume={folder}", f"--total-steps={total_steps}", "--json"]
            )
        out, err = capfd.readouterr()
        assert status == 0, err
        return json.loads(out)

    spent = resume(48)  # Its budget, so it has nothing left to do.
    assert (spent["learner"], spent["steps"], spent["updates"]) == (learner, 48, 13)
    policies = [torch.load(each / "policy.pt") for each in (folder, original)]
    torch.testing.assert_close(*policies, rtol=0, atol=0)

    longer = resume(96)
    assert longer["steps"] == 96
    assert longer["updates"] > 13


if __name__ == "__main__":
    lines = [
        f"{json.dumps(path)}: {json.dumps({kind: items for kind, items in entry.items() if items})}"
        for path, entry in interface().items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
