"""Config files, and how their values combine with the flags'."""

import dataclasses
import difflib
import io
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
import webencodings

from headrace import OptionError
from headrace.cli.options import Options, RunOptions, ServeOptions, check, value_type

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
    values |= {name: value for name, value in flags.items() if value is not None}
    if resume := values.get("resume"):
        folder = expand(resume)
        if not (folder / SAVED_CONFIG).is_file():
            raise OptionError(f"Can't resume {resume}: it isn't a folder with a {SAVED_CONFIG}.")
        values = read(kind, folder / SAVED_CONFIG) | {"run_dir": resume} | values
    return kind(**values)


def read(kind: type[Options], path: Path) -> dict[str, Any]:
    """Read and check a TOML file. Every error names the file."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    try:
        values = _parse(_text(path))
        for key, value in values.items():
            if key not in fields:
                raise OptionError(_unknown(key, value, list(fields)))
            if value_type(fields[key]) is int and isinstance(value, float) and value.is_integer():
                values[key] = int(value)  # As in `total_steps = 1e6`.
            check(fields[key], values[key])
    except OSError as error:
        raise OptionError(f"Can't read the config {path}: {error.strerror}.") from None
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None
    return values


def to_toml(options: Options) -> str:
    """The options that are set, as `read` takes them."""
    saved = {name: value for name, value in vars(options).items() if name not in _NOT_SAVED}
    return tomli_w.dumps({name: value for name, value in saved.items() if value is not None})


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


def _unknown(key: str, value: object, known: list[str]) -> str:
    if isinstance(value, dict):
        return f"unknown table [{key}]. Options go at the top level, as in: seed = 1"
    for command, kind in _COMMANDS.items():
        if key in (field.name for field in dataclasses.fields(kind)):
            return f"the key {key!r} is an option of `headrace {command}` only."
    (nearest,) = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)
    return f"unknown key {key!r}. Did you mean {nearest!r}?"
