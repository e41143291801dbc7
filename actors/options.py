"""Options of collecting that belong together, and what user code is told about its place."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from headrace.storage import checks
from headrace.storage.errors import OptionError, key_name
from headrace.storage.extras import missing_extra
from headrace.storage.schema import Key, as_key

_AUTORESET_MODES = ("next_step", "same_step", "disabled")
_GYMNASIUM_MODES = dict(zip(("NextStep", "SameStep", "Disabled"), _AUTORESET_MODES, strict=True))

# From Python 3.14 on, a signature evaluates annotations, which may name what isn't imported.
_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    import annotationlib

    _UNEVALUATED["annotation_format"] = annotationlib.Format.STRING


@dataclass(frozen=True, kw_only=True)
class Central:
    """Run the policy in inference actors, on batches of several collectors' observations.

    A batch is run when it has `max_batch` envs, when every busy collector is in it, or when its
    oldest request has waited `max_wait` seconds. A slow collector doesn't count as busy.

    Attributes:
        actors: How many inference actors share the collectors.
        max_batch: Envs in a batch, or None for no limit. A request is never split.
        max_wait: 0 runs whatever has arrived. None is 0 on a CPU, and 0.001 on a GPU, which gains
            from waiting for more.
        overlap: Whether a collector steps half its envs while the other half waits for actions.
            None does so unless the policy would have to take a core from the collectors.
    """

    actors: int = 1
    max_batch: int | None = None
    max_wait: float | None = None
    overlap: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "actors", checks.whole("actors", self.actors))
        if self.max_wait is not None:
            checks.number("max_wait", self.max_wait)
        checks.instance("overlap", self.overlap, (bool, type(None)), "True, False or None")
        if self.max_batch is not None:
            object.__setattr__(self, "max_batch", checks.whole("max_batch", self.max_batch))


@dataclass(frozen=True, kw_only=True)
class Acting:
    """How the policy is run.

    Attributes:
        device: Where the policy runs: `"cpu"`, `"cuda"` or `"cuda:N"`.
        exploration: tensordict's interaction type, which its probabilistic modules follow.
        compile: `"onnx"` runs the policy through ONNX Runtime, on the CPU. True, or a dict of its
            options, runs it through `torch.compile`.
        initial_state: One env's recurrent state at a reset, by key. Without it the state is
            zeros, and the policy must accept its absence once, so that its shape can be seen.
        training: Put the policy in train mode rather than eval mode, as noisy nets need.
    """

    device: str = "cpu"
    exploration: Literal["random", "deterministic"] = "random"
    compile: bool | Literal["onnx"] | Mapping[str, Any] = False
    initial_state: Mapping[Any, Any] | None = None
    training: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", str(self.device))
        checks.one_of("exploration", self.exploration, ("random", "deterministic"))
        if self.compile != "onnx":
            forms = "True, False or a dict, or 'onnx'"
            checks.instance("compile", self.compile, (bool, Mapping), forms)
        elif self.device.partition(":")[0] != "cpu":
            raise OptionError(
                f"compile='onnx' runs the policy on the CPU, but device={self.device!r}. Leave one "
                "of them out."
            )
        elif importlib.util.find_spec("onnxruntime") is None:
            raise missing_extra("onnxruntime", "onnx", "compile='onnx'")
        checks.instance("initial_state", self.initial_state, (Mapping, type(None)), "a dict")
        checks.instance("training", self.training, bool, "True or False")
        for key in self.initial_state or ():
            as_key("initial_state", key)


@dataclass(frozen=True, kw_only=True)
class Recording:
    """What is stored of each step.

    Attributes:
        info_keys: Keys of a step's `info`, stored as `("next", "info", key)`. A tuple names a
            nested one. Every step must have those of a list. A dict gives each a default for the
            steps that lack it, which also fixes its shape and type.
        float64: Keep float64 observations, actions and infos, rather than make them float32.
        autoreset: How a batched env resets the envs that end, in place of what it declares:
            `"next_step"`, `"same_step"`, `"disabled"`, or one of Gymnasium's `AutoresetMode`.
        final_fallback: What to store as an episode's last observation if a batched env resets in
            the same step and doesn't give it: the `"previous"` observation, or the `"reset"` one
            that begins the next episode. None refuses such an env. With either, the info of the
            reset stands in for a `final_info` that is missing.
        allow_nan: Store NaN and infinite values that the env gives, rather than refuse them.
        noisy_resets: Accept that a reset of some envs of a batch changes what the others observe,
            as sensor noise does. Otherwise that counts as a reset of them all, and is refused.
    """

    info_keys: Sequence[str | Key] | Mapping[Any, Any] = ()
    float64: bool = False
    autoreset: Any = None
    final_fallback: Literal["previous", "reset"] | None = None
    allow_nan: bool = False
    noisy_resets: bool = False

    def __post_init__(self) -> None:
        keys = self.info_keys
        if not isinstance(keys, list | tuple | Mapping):
            raise OptionError(
                f"info_keys must be a list of strings, or a dict of their defaults, not {keys!r}."
            )
        for path, default in self.info_defaults().items():
            if isinstance(keys, Mapping) and not _is_numeric(default):
                raise OptionError(
                    f"The default of {key_name(path)} in info_keys must be a number or an array "
                    f"of them, not {default!r}."
                )
        for name in ("float64", "allow_nan", "noisy_resets"):
            checks.instance(name, getattr(self, name), bool, "True or False")
        if self.autoreset is not None:
            checks.one_of("autoreset", autoreset_name(self.autoreset), _AUTORESET_MODES)
        if self.final_fallback is not None:
            checks.one_of("final_fallback", self.final_fallback, ("previous", "reset"))

    def info_defaults(self) -> dict[Key, Any]:
        """Each of `info_keys` as a tuple, with its default or None."""
        keys = self.info_keys
        defaults = keys.values() if isinstance(keys, Mapping) else [None] * len(keys)
        return {as_key("info_keys", key): value for key, value in zip(keys, defaults, strict=True)}


def _is_numeric(value: Any) -> bool:
    try:
        return np.asarray(value).dtype.kind in "biuf"
    except (TypeError, ValueError):
        return False


def autoreset_name(mode: Any) -> Any:
    """`"same_step"` for `AutoresetMode.SAME_STEP` or its value `"SameStep"`, and so on."""
    value = getattr(mode, "value", mode)
    return _GYMNASIUM_MODES.get(value, value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Context:
    """Given to a factory or `postprocess` that takes an argument named `context`.

    Attributes:
        index: The collector's number, or the inference actor's for a central policy.
        count: How many of those there are.
        seed: A seed of its own, which is new after a restart. Each env gets another.
        policy: For `postprocess`: the policy, with the newest weights.
    """

    index: int
    count: int
    seed: int
    policy: Any = None


def wants_context(function: Callable[..., Any]) -> bool:
    return takes(function, "context")


def takes(function: Callable[..., Any], argument: str) -> bool:
    try:
        return argument in inspect.signature(function, **_UNEVALUATED).parameters
    except (TypeError, ValueError):
        return False


def call(function: Callable[..., Any], context: Context, *args: Any) -> Any:
    """Call user code, with `context` if it takes one."""
    return function(*args, context=context) if wants_context(function) else function(*args)


@dataclass(frozen=True)
class PolicyRecipe:
    """How an actor gets its policy. `copier` gives the policy, or its factory."""

    copier: Callable[[], Any]
    is_factory: bool
    acting: Acting
    seed: int
    shares_process: bool
