"""Checks of options and arguments, whose errors name the option."""

import math
import numbers
from collections.abc import Sequence

from headrace.storage.errors import OptionError


def whole(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, float) and value.is_integer():  # 1e6 is how people type a million.
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise OptionError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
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
