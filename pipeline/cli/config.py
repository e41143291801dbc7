"""Config files, and how their values combine with the flags'."""

import dataclasses
import difflib
import io
import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
import webencodings

from headrace import OptionError
from headrace.cli.options import (
    Given,
    Options,
    RunOptions,
    ServeOptions,
    check,
    options_of,
    value_type,
)

LARGEST_CONFIG = 1_000_000
SAVED_CONFIG = "config.toml"

# These describe one launch rather than the experiment, so a resumed run doesn't inherit them.
_NOT_SAVED = ("resume", "run_dir", "json", "verbose", "address")
_COMMANDS = {"run": RunOptions, "serve": ServeOptions}

AnyOptions = TypeVar("AnyOptions", bound=Options)


def expand(path: str | Path) -> Path:
    """`~` is the home folder. As in a shell, `~name` stays as it is if there is no such user."""
    return Path(os.path.expanduser(path))


def resolve(kind: type[AnyOptions], flags: Mapping[str, Any], config: Path | None) -> AnyOptions:
    """Flags win over the config file, which wins over a resumed run's own options."""
    values = read(kind, config) if config else {}
    values = _merged(values, {name: value for name, value in flags.items() if value is not None})
    if resume := values.get("resume"):
        values = _merged(saved_in(kind, resume, "resume") | {"run_dir": resume}, values)
    return kind(**values)


def saved_in(kind: type[Options], folder: str, purpose: str) -> dict[str, Any]:
    """The options of the run in this folder."""
    if not (path := expand(folder) / SAVED_CONFIG).is_file():
        fault = f"Can't {purpose} {folder}: it isn't a folder with a {SAVED_CONFIG}."
        near = [expand(folder).parent / SAVED_CONFIG] if expand(folder).is_file() else []
        near += expand(folder).glob(f"*/{SAVED_CONFIG}")
        if runs := [each for each in near if each.is_file()]:
            newest = max(runs, key=lambda each: each.stat().st_mtime)
            fault += f" Did you mean {newest.parent}?"
        raise OptionError(fault)
    return read(kind, path)


def read(kind: type[Options], path: Path) -> dict[str, Any]:
    """Read and check a TOML file. Every error names the file.

    For `run`, keys that are no command's options are left for the learner, as `settings`.
    """
    fields, values, settings = options_of(kind), {}, {}
    try:
        for key, value in _parse(_text(path)).items():
            if key in fields:
                values[key] = _value(fields[key], value)
                continue
            _refuse_misplaced(key, value)
            if kind is not RunOptions:
                raise OptionError(unknown_key(key, fields))
            settings[key] = Given(value, path)
    except OSError as error:
        raise OptionError(f"Can't read the config {path}: {error.strerror}.") from None
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None
    return values | ({"settings": settings} if settings else {})


def to_toml(options: Options) -> str:
    """The options that are set, as `read` takes them."""
    saved = {name: value for name, value in vars(options).items() if name not in _NOT_SAVED}
    saved |= {name: given.value for name, given in saved.pop("settings", {}).items()}
    return tomli_w.dumps({name: value for name, value in saved.items() if value is not None})


def unknown_key(key: str, known: Collection[str]) -> str:
    return f"unknown key {key!r}. Did you mean {nearest(key, known)!r}?"


def nearest(name: str, known: Collection[str]) -> str:
    return difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)[0]


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    settings = earlier.get("settings", {}) | later.get("settings", {})
    return earlier | later | ({"settings": settings} if settings else {})


def _value(field: dataclasses.Field[Any], value: Any) -> Any:
    if value_type(field) is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # As in `total_steps = 1e6`.
    if field.name == "env_kwargs" and isinstance(value, dict):
        value = json.dumps(value, default=str)  # Dates are all that TOML has and JSON lacks.
    check(field, value)
    return value


def _text(path: Path) -> str:
    with expand(path).open("rb") as file:
        data = file.read(LARGEST_CONFIG + 1)
    if len(data) > LARGEST_CONFIG:
        raise OptionError("a config may not be larger than 1 MB.")
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise OptionError(f"line {line} isn't UTF-8. Save the file as UTF-8.") from None
    return io.StringIO(text, newline=None).read()


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        # As a repr, so that an invisible character shows.
        line = ": " + repr(text.split("\n")[int(place[1]) - 1][:100]) if place else "."
        raise OptionError(f"this isn't valid TOML. {error}{line}") from None


def _refuse_misplaced(key: str, value: object) -> None:
    if isinstance(value, dict):
        raise OptionError(f"unknown table [{key}]. Options go at the top level, as in: seed = 1")
    for command, kind in _COMMANDS.items():
        if key in options_of(kind):
            raise OptionError(f"the key {key!r} is an option of `headrace {command}` only.")
