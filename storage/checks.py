"""Checks of options and arguments, whose errors name the option."""

import difflib
import math
import numbers
import os
from collections.abc import Collection, Sequence

from headrace.storage.errors import OptionError, UnknownOptionError

# The largest inputs that Headrace takes. Past them a call is refused before it allocates.
MAX_SHARDS = 1024  # A row id has ten bits for the shard.
MAX_COLLECTORS = 4096
MAX_ENVS_PER_COLLECTOR = 65_536
MAX_ROLLOUT_STEPS = 1 << 28  # Of all of a collector's envs, in one rollout.
MAX_POLICY_LAG = 1_000_000_000
MAX_BATCH_ROWS = 1 << 28  # A sequence counts as its length.
MAX_N_STEP = 100_000_000
MAX_OFFSET = 65_536  # How far a step of `offsets` is from its anchor, and how many a key has.
MAX_PREFETCH = 4096
MAX_SAMPLES_PER_INSERT = 1e9
MAX_WRITERS = 1 << 26  # That a checkpoint carries over. A writer's number tops its episodes' ids.
MAX_VALUE_BYTES = 1 << 27  # Of one row's text, ragged value or compressed frame.
MAX_KEY_DEPTH = 64
MAX_EVALUATION_EPISODES = 10_000_000
MAX_EXTRA_VALUES = 1_000_000  # In a checkpoint's `extra`. A tensor counts as one.


def whole(name: str, value: object, minimum: int = 1, *, limit: float = math.inf) -> int:
    """Return `value` as an int, if it is a whole number from `minimum` to `limit`."""
    if isinstance(value, float) and value.is_integer():  # 1e6 is how people type a million.
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise OptionError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if int(value) > limit:
        raise OptionError(f"{name}={int(value):,} is past Headrace's limit of {limit:,}.")
    return int(value)


def number(name: str, value: object, *, maximum: float = math.inf, zero: bool = True) -> float:
    """Return `value` as a float, if it is finite, not negative, and at most `maximum`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        result = float(value)
        if math.isfinite(result) and 0 <= result <= maximum and (zero or result > 0):
            return result
    bounds = "of at least 0" if zero else "above 0"
    if maximum < math.inf:
        bounds += f" and at most {maximum:g}"
    raise OptionError(f"{name} must be a finite number {bounds}, not {value!r}.")


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    """Refuse a value that is none of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def instance(name: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    """Refuse a value of another type. `wanted` says in words what would do."""
    if not isinstance(value, kinds):
        raise OptionError(f"{name} must be {wanted}, not {value!r}.")


def optional_callable(name: str, value: object) -> None:
    """Refuse a value that is neither None nor callable."""
    if value is not None and not callable(value):
        raise OptionError(f"{name} must be callable, not {value!r}.")


def timeout(value: object) -> float | None:
    """Return the seconds that a call may wait, or None for no limit."""
    return None if value is None else number("timeout", value)


def path(name: str, value: object) -> str:
    """Return the file that a path names now, wherever the program is later. A last "/" stays."""
    if not isinstance(value, str | bytes | os.PathLike) or "\0" in (text := os.fsdecode(value)):
        raise OptionError(f"{name} must be a path, not {value!r}.")
    return os.path.realpath(os.path.expanduser(text)) + os.sep * text.endswith(os.sep)


def keywords(call: str, given: Collection[str], known: Collection[str]) -> None:
    """Refuse a keyword argument that `call` doesn't have."""
    for name in given:
        if name not in known:
            (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
            raise UnknownOptionError(f"{call} has no option {name!r}. Did you mean {nearest!r}?")
