"""How a batched env resets the envs that end. A wrong mode would store resets as steps.

The mode is stated in `Recording`, or declared by the env, or shown by a final observation in its
info. Otherwise it can only be next-step, which is checked before the first episode's end is stored.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.layers import layers, own
from headrace.actors.options import autoreset_name
from headrace.storage.errors import MissingKeyError, SchemaError, missing_key
from headrace.storage.schema import Array, Arrays

if TYPE_CHECKING:
    from headrace.actors.envs.base import Settings

_STATE_IT = (
    "State its mode with recording=hr.Recording(autoreset=...): 'same_step' if step() resets the "
    "envs that end, 'next_step' if the following step() does, or 'disabled' if none does."
)


def declared(env: Any, settings: "Settings") -> str | None:
    """`"next_step"`, `"same_step"`, `"disabled"`, or None if nothing says."""
    mode = autoreset_name(settings.recording.autoreset or _own_mode(env))
    if mode not in (None, "next_step", "same_step", "disabled"):
        raise SchemaError(f"The env declares the unknown autoreset mode {mode!r}. {_STATE_IT}")
    # These workers forget their own reset when asked for one, which wastes no step. With pipes for
    # their observations they don't, and would reset a second time.
    bare = type(env) is gym.vector.AsyncVectorEnv
    if mode == "next_step" and bare and env.shared_memory and env.worker is None:
        return "disabled"
    if mode != "disabled" and settings.reset_options is not None:
        settings.warnings.once(
            "reset_options",
            "reset_options reach only the first reset of a batched env that resets itself. Give "
            "it autoreset_mode=AutoresetMode.DISABLED, or pass a factory of single envs.",
        )
    return mode  # type: ignore[no-any-return]


def _own_mode(env: Any) -> Any:
    """The outermost word on it. ALE's envs share their metadata, so an attribute comes first."""
    stack = list(layers(env))
    modes = [(getattr(layer, "metadata", None) or {}).get("autoreset_mode") for layer in stack]
    for layer, mode, inner in zip(stack, modes, [*modes[1:], None], strict=True):
        if own(layer, "autoreset_mode") and layer.autoreset_mode:
            return layer.autoreset_mode
        if mode and mode != inner:
            return mode
    return None


def no_final_observation(info: Any) -> MissingKeyError:
    present = info if isinstance(info, Mapping) else ()
    error = missing_key("final_obs", "The info of a vector env with same-step autoreset", present)
    return MissingKeyError(
        f"{error} Have the env give it, as Isaac Lab does with compute_final_obs. If it can't, say "
        "what to store as an episode's last observation, with "
        "recording=hr.Recording(final_fallback='previous') or 'reset'."
    )


class Check:
    """Compares a batched env's first resets with its mode.

    A reset shows in the numbers that all envs began with, such as a step count: they come back.

    Attributes:
        waits: Whether the first episode has ended, and the next step has yet to show the mode.
    """

    def __init__(self, first: Arrays, warnings: Warnings) -> None:
        self._warnings = warnings
        self._first = {key: array[0].copy() for key, array in first.items()}
        self._shared = {key: (array == array[0]).all(0) for key, array in first.items()}
        self._ended = np.zeros(len(next(iter(first.values()))), bool)
        self._before = self._last = self._as_at_first(first)
        self._always_paid = True
        self._judged = self.waits = False

    def _as_at_first(self, seen: Arrays) -> Array:
        """For each env and each of those numbers, whether it has its first value."""
        return np.hstack(
            [(array == self._first[key])[:, self._shared[key]] for key, array in seen.items()]
        )

    def next_step(self, seen: Arrays, rewards: Array, ended: Array) -> bool:
        """Follow a step of an env with no mode. Returns whether it has proved to be next-step."""
        resets, paid = self._ended, np.asarray(rewards.reshape(len(ended), -1).any(1))
        evidence = 0
        if not self._judged:
            before, last, now = self._before, self._last, self._as_at_first(seen)
            evidence = int((now & ~last)[resets].sum()) - int((last & ~before & ~now)[resets].sum())
            self._before, self._last = last, now
            self._always_paid &= bool(paid[~resets].all())
        if evidence < 0 or (not evidence and (paid | ended)[resets].any()):
            raise SchemaError(
                "The batched env declares no autoreset mode, and its info has no final_obs. The "
                "step after an episode's end was no reset, so it isn't next-step autoreset, and "
                f"its steps would be stored wrongly. {_STATE_IT}"
            )
        if resets.any() and not self._judged:
            self._judged = True
            if not evidence and not self._always_paid:
                self._warnings.once(
                    "autoreset",
                    "The batched env declares no autoreset mode. Its first episode's end fits "
                    f"next-step autoreset, but doesn't prove it. {_STATE_IT}",
                )
        self._ended = ended & ~resets
        self.waits = bool(self._ended.any()) and not self._judged
        return evidence > 0

    def not_same_step(self, returned: Arrays, final: Arrays) -> None:
        if not _equal(returned, final, slice(None)):
            raise SchemaError(
                "The batched env declares next-step autoreset, but an episode's last step gave "
                f"another observation than its info's final_obs, as a reset would. {_STATE_IT}"
            )

    def final_observations(self, final: Arrays, fresh: Arrays, ended: Array) -> None:
        if _equal(final, fresh, ended):
            self._warnings.once(
                "final_obs",
                "The first final_obs of the batched env equals the observation of the reset after "
                "it. If the env reuses one array, the reset has overwritten it, and episodes are "
                "stored with a false end: return a copy, or use another autoreset mode.",
            )

    def masked_reset(self, before: Arrays, after: Arrays, running: Array) -> None:
        if _equal(before, after, running):
            return
        message = (
            "reset(options={'reset_mask': ...}) changed the observations of envs that had not "
            "ended. With autoreset disabled, a batched env must reset only those in the mask."
        )
        was, now = self._as_at_first(before)[running], self._as_at_first(after)[running]
        if (now.all(0) & ~was.all(0)).any():
            raise SchemaError(message)
        self._warnings.once("reset_mask", f"{message} If it did reset them, their steps are false.")


def _equal(one: Arrays, other: Arrays, places: Any) -> bool:
    return all(np.array_equal(a[places], other[k][places], equal_nan=True) for k, a in one.items())
