"""Reads flags and config files into the fields of a dataclass.

tyro parses the flags, and msgspec checks every value against its field's type and bounds. Flags
win over the config file, which wins over a resumed run's own options.
"""

import dataclasses
import difflib
import functools
import inspect
import io
import json
import math
import operator
import os
import re
import tomllib
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli_w
import tyro
import webencodings
from tyro.constructors import PrimitiveConstructorSpec, PrimitiveTypeInfo

from headrace import OptionError
from headrace.cli.options import COMMANDS, PipelineOptions, RunOptions

SAVED_CONFIG = "config.toml"

_LARGEST_CONFIG = 1_000_000
# A run folder's config.toml has this key, unless it is of format 1 or 2.
_FORMAT_KEY, _FORMAT = "folder_format", 3
# These describe one launch rather than the experiment, so a resumed run doesn't inherit them.
_NOT_SAVED = ("config", "resume", "run_dir", "json", "verbose", "address")
_UNIONS = (typing.Union, types.UnionType)

_registry = tyro.constructors.ConstructorRegistry()
_PARSING: dict[str, Any] = {"config": (tyro.conf.DisallowNone,), "registry": _registry}


@dataclass(frozen=True)
class Given:
    """What the user gave to `run` or `serve`.

    Attributes:
        options: The command's own options, checked.
        keys: The other keys of config files, each with its value and its file.
        flags: The other flags. They and `keys` should be the learner's settings.
        old_format: The run's folder is of format 1 or 2, which don't record defaults.
    """

    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    keys: dict[str, tuple[Any, Path]] = dataclasses.field(default_factory=dict)
    flags: Sequence[str] = ()
    old_format: bool = False

    def __or__(self, later: "Given") -> "Given":
        """`later` wins. Flags come last of all, and a run's folder first."""
        options, keys = self.options | later.options, self.keys | later.keys
        return Given(options, keys, later.flags, self.old_format)

    def settings(self, hints: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
        """The values of `keys` and `flags`. One that isn't in `hints` gets the nearest `known`."""
        values = {}
        for key, (value, file) in self.keys.items():
            if key not in hints:
                nearest = _nearest(key, known)
                raise OptionError(f"{file}: unknown key {key!r}. Did you mean {nearest!r}?")
            values[key] = checked(f"{file}: {key}", hints[key], value)
        flags, unknown = _parse_flags(hints, self.flags)
        if not unknown:
            return values | flags
        if not unknown[0].startswith("-"):
            raise OptionError(f"{unknown[0]!r} follows no flag. Options are given as in --seed 1.")
        flag = unknown[0].partition("=")[0]
        nearest = _nearest(flag.lstrip("-"), known).replace("_", "-")
        raise OptionError(f"There is no flag {flag}. Did you mean --{nearest}?")


def exit_with_help(words: Sequence[str]) -> None:
    """Print the help that the words ask for, or the commands that there are."""
    tyro.extras.subcommand_cli_from_dict(
        dict(COMMANDS),
        args=[words[0], "--help"] if words and words[0] in COMMANDS else words,
        prog="headrace",
        description="Carry experience from Gymnasium environments to PyTorch learners.",
        **_PARSING,
    )


def parse(command: str, words: Sequence[str]) -> Any:
    """The options of a command that has no config file."""
    options: Any = tyro.cli(COMMANDS[command], args=words, prog=f"headrace {command}", **_PARSING)
    for name, hint in hints_of(type(options)).items():
        checked(name, hint, getattr(options, name))
    return options


def gather(kind: type[PipelineOptions], words: Sequence[str]) -> Given:
    """Join the flags, the config file that they name, and the options of a resumed run."""
    hints = hints_of(kind)
    options, flags = _parse_flags(hints, words)
    given = Given(options, flags=flags)
    if "config" in options:
        in_file = _read(kind, Path(options["config"]))
        given = dataclasses.replace(in_file | given, old_format=False)
    if resume := given.options.get("resume"):
        saved = saved_in(kind, resume, "resume")
        preset = saved.options.get("preset", "control")
        if given.options.get("preset", preset) != preset:
            raise OptionError(
                f"{resume} goes on with its own settings, from the preset {preset}, so another "
                "would change nothing. Leave --preset out, and pass the settings to change."
            )
        given = saved | Given({"run_dir": resume}) | given
    if kind is not RunOptions:
        given.settings({}, hints)
    return given


def saved_in(kind: type[PipelineOptions], folder: str | Path, purpose: str) -> Given:
    """The options of the run in this folder."""
    if not (path := expand(folder) / SAVED_CONFIG).is_file():
        in_run = path.parent.is_file() and (path.parent.parent / SAVED_CONFIG).is_file()
        raise OptionError(
            f"Can't {purpose} {folder}: it isn't a folder with a {SAVED_CONFIG}. "
            f"Name the run's folder{f', {Path(folder).parent}' if in_run else ''}."
        )
    return _read(kind, path)


def to_toml(values: Mapping[str, Any]) -> str:
    """The text of a run folder's config.toml."""
    saved = {k: value for k, value in values.items() if value is not None and k not in _NOT_SAVED}
    return tomli_w.dumps({_FORMAT_KEY: _FORMAT, **saved})


def expand(path: str | os.PathLike[str]) -> Path:
    """`~` is the home folder. As in a shell, `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(path))


def checked(name: str, hint: Any, value: Any) -> Any:
    """The value as that type. Raises OptionError if it has another, or is out of bounds."""
    if isinstance(value, float) and math.isnan(value):
        raise OptionError(f"{name} can't be nan.")
    try:
        return msgspec.convert(value, hint, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise OptionError(f"{name} can't be {value!r}. {error}.") from None


def hints_of(kind: type) -> dict[str, Any]:
    """The type of each field of a dataclass that a flag can give."""
    hints = {}
    for field in dataclasses.fields(kind):
        owner = next(base for base in kind.__mro__ if field.name in inspect.get_annotations(base))
        # Each is resolved alone, because one may name what only type checkers import.
        alone = {"__module__": owner.__module__, "__annotations__": {"": field.type}}
        try:
            hint = typing.get_type_hints(type("Alone", (), alone), include_extras=True)[""]
        except (NameError, AttributeError, TypeError):
            continue
        if field.init and _is_plain(hint):
            hints[field.name] = hint
    return hints


def _is_plain(hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _is_plain(parts[0])
    if origin in (*_UNIONS, list, tuple, Sequence):
        return all(map(_is_plain, parts))
    return origin is Literal or hint in (bool, int, float, str, types.NoneType, ...)


def _parse_flags(
    hints: Mapping[str, Any], words: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """The values of the flags that were given, and the words that belong to none."""
    fields = [(name, _optional(hint), None) for name, hint in hints.items()]
    parsed: Any
    parsed, unknown = tyro.cli(
        dataclasses.make_dataclass("Flags", fields),
        args=words,
        prog="headrace",
        add_help=False,
        return_unknown_args=True,
        **_PARSING,
    )
    given = {name: value for name, value in vars(parsed).items() if value is not None}
    return {name: checked(name, hints[name], value) for name, value in given.items()}, unknown


def _optional(hint: Any) -> Any:
    """The type or None. tyro takes the first choice that fits a word, so text comes last."""
    choices = typing.get_args(hint) if typing.get_origin(hint) in _UNIONS else [hint]
    ordered = sorted(choices, key=lambda choice: choice is str)
    return functools.reduce(operator.or_, ordered) | None


@_registry.primitive_rule
def _whole_numbers(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[int] | None:
    """`1e6` is a whole number too, as in a config."""

    def whole(words: list[str]) -> int:
        if not float(words[0]).is_integer():
            raise ValueError("it isn't a whole number")
        return int(words[0]) if words[0].lstrip("-").isdecimal() else int(float(words[0]))

    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(1, "INT", whole, lambda n: type(n) is int, lambda n: [str(n)])


def _read(kind: type[PipelineOptions], path: Path) -> Given:
    """Every error names the file."""
    try:
        with expand(path).open("rb") as file:
            data = file.read(_LARGEST_CONFIG + 1)
        if len(data) > _LARGEST_CONFIG:
            raise OptionError(f"{path}: a config may not be larger than 1 MB.")
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
        text = io.StringIO(text, newline=None).read()
        table = tomllib.loads(text)
    except OSError as error:
        raise OptionError(f"Can't read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise OptionError(f"{path}: line {number} isn't UTF-8. Save the file as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        # As a repr, so that an invisible character shows.
        line = ": " + repr(text.split("\n")[int(place[1]) - 1][:100]) if place else "."
        raise OptionError(f"{path}: this isn't valid TOML. {error}{line}") from None

    version = table.pop(_FORMAT_KEY, None)
    if version not in (None, _FORMAT):
        raise OptionError(f"{path} is of a newer Headrace. Upgrade to read it.")
    if isinstance(table.get("env_kwargs"), dict):  # Dates are all that TOML has and JSON lacks.
        table["env_kwargs"] = json.dumps(table["env_kwargs"], default=str)
    hints, given = hints_of(kind), Given(old_format=version is None)
    for key, value in table.items():
        if isinstance(value, dict):
            raise OptionError(f"{path}: unknown table [{key}]. Options go at the top level.")
        if key in hints and key != "config":
            given.options[key] = checked(f"{path}: {key}", hints[key], value)
        else:
            given.keys[key] = value, path
    return given


def _nearest(name: str, known: Collection[str]) -> str:
    others, name = set(known) - {name}, name.lower()
    by_initials = [n for n in others if "_" in n and "".join(w[:1] for w in n.split("_")) == name]
    return difflib.get_close_matches(name, by_initials or others, n=1, cutoff=0)[0]
