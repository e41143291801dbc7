"""Saying why a call of the policy went wrong, and whose fault that is."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.storage.errors import MissingKeyError, SchemaError, key_name, missing_key
from headrace.storage.schema import Array, Arrays, Key

POLICY = "The policy"
_NOT_FINITE = "The policy gave NaN or infinite values"


def unknown_input(key: Key, offered: Iterable[Key]) -> MissingKeyError:
    error = missing_key(key, POLICY, offered)
    if "info" not in key[:-1]:
        return error
    return MissingKeyError(
        f"{error} If the info of a reset lacks it, give it a default: "
        f"hr.Recording(info_keys={{{key[-1]!r}: 0.0}})."
    )


def is_finite(values: Array) -> bool:
    return math.isfinite(values.sum()) or bool(np.isfinite(values).all())


def not_finite(key: Key, version: int) -> SchemaError:
    error = SchemaError(
        f"{_NOT_FINITE} for {key_name(key)}, with the weights of version {version}."
    )
    vars(error)["not_finite"] = True
    return error


def with_hint(error: SchemaError, returned: Any, space: Any) -> SchemaError:
    """Add the remedy to an error about what the policy returned for an action of `space`."""
    if isinstance(returned, tuple):
        return SchemaError(
            f"The policy returned a tuple of {len(returned)}, but must return only the action. "
            "Wrap it to return the first item, or to store the others too, in a TensorDictModule "
            "with an out_key for each."
        )
    if hasattr(returned, "log_prob"):
        return SchemaError(f"{error} Return the distribution's sample().")
    if isinstance(space, spaces.Discrete) and getattr(returned, "shape", ())[-1:] == (space.n,):
        return SchemaError(
            f"{error} If those are values, logits or one-hot actions, return their argmax(-1), or "
            "an index drawn from them."
        )
    if isinstance(returned, int | float) or getattr(returned, "ndim", None) == 0:
        return SchemaError(f"{error} A policy gets a batch of observations, one for each env.")
    return error


def explain_call(
    error: Exception, inputs: Arrays, weights: Iterable[tuple[str, Any]], version: int
) -> None:
    """Raise a better error if NaN went into the call that failed, which no restart would mend."""
    if isinstance(error, SchemaError) and not hasattr(error, "not_finite"):
        return
    what = _NOT_FINITE if isinstance(error, SchemaError) else f"The policy raised {error!r:.200}"
    # Infinite inputs may be meant, so only a result that isn't finite is put down to them.
    is_odd = (lambda a: ~np.isfinite(a)) if isinstance(error, SchemaError) else np.isnan
    for key, array in inputs.items():
        if array.dtype.kind == "f" and len(odd := array[is_odd(array)]):
            raise SchemaError(
                f"{what}, as its input {key_name(key)} has {odd[0]}. If that is an observation, "
                "mend the env, or wrap it to replace such values."
            ) from error
    if not isinstance(error, SchemaError):
        for name, weight in weights:
            if (weight != weight).any():  # For tensors and arrays alike.
                raise SchemaError(
                    f"{what}, as the weight {name!r} of version {version} has NaN. The learner may "
                    "have diverged."
                ) from error
