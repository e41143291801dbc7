"""Every option of the commands, declared once for the flags and the config file.

`None` leaves the choice to the learner, the env or the library. Upper limits lie far above real
runs, and refuse a slip of the keyboard before anything is built. Nothing here imports PyTorch.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from headrace import OptionError

ENV, COLLECTION, BUFFER, LEARNER = "Env and policy", "Collection", "Buffer", "Learner"
FILES, RUNTIME = "Files and output", "Runtime"
GROUPS = ENV, COLLECTION, BUFFER, LEARNER, FILES, RUNTIME


def option(default: Any, group: str, text: str, shown: str | None = None, **bounds: float) -> Any:
    """An option with its `--help`. `shown` words its default. Bounds are least, above and most."""
    metadata = {"group": group, "text": text, "shown": shown, **bounds}
    return dataclasses.field(default=default, metadata=metadata)


tuned = functools.partial(option, None, shown="the learner's")


@dataclass(frozen=True)
class Given:
    """A learner's setting: its value in the config `file`, or else the words after its flag."""

    value: Any
    file: Path | None = dataclasses.field(default=None, compare=False)


@dataclass(frozen=True)
class Options:
    """What `run` and `serve` share. Types and ranges are checked when it is made."""

    env: str = option("CartPole-v1", ENV, "A Gymnasium id, or module:function that makes an env.")
    env_kwargs: str | None = option(
        None, ENV, """The env's arguments as JSON, such as '{"is_slippery": false}'."""
    )
    seed: int = option(0, ENV, "Seeds the envs, the policy and sampling.", least=0, most=2**32 - 1)

    num_collectors: int = option(2, COLLECTION, "Processes that step envs.", least=1, most=10_000)
    inference: Literal["local", "central"] = option(
        "local", COLLECTION, "Run the policy in each collector, or batched in one actor."
    )
    policy_device: str = option("cpu", COLLECTION, "Where the actors run the policy.")
    compile: Literal["none", "onnx", "torch"] = option(
        "none", COLLECTION, "Run the actors' policy through ONNX Runtime or torch.compile."
    )
    max_restarts: int = option(3, COLLECTION, "Restarts before a failure is final.", least=0)
    step_timeout: float = option(120.0, COLLECTION, "Seconds until a step counts as hung.", above=0)

    capacity: int = option(100_000, BUFFER, "Rows, over all shards.", least=1)
    shards: int = option(1, BUFFER, "Actors that hold the rows.", least=1)
    prioritized: bool = option(False, BUFFER, "Sample by priority rather than uniformly.")
    alpha: float = option(0.6, BUFFER, "The priorities' exponent.", least=0)
    beta: float = option(0.4, BUFFER, "The importance weights' exponent.", least=0, most=1)
    compact: bool | None = option(None, BUFFER, "Store each observation once.", shown="for Atari")
    frame_stack: int | None = option(
        None, BUFFER, "Frames in an observation, each stored once.", shown="1; Atari 4", least=1
    )
    buffer_device: str = option("cpu", BUFFER, "Where the rows live.")
    buffer_directory: str | None = option(None, BUFFER, "Keep the rows in files in this folder.")

    checkpoint_interval: float = option(300.0, FILES, "Seconds between checkpoints.", above=0)
    resume: str | None = option(None, FILES, "Go on from this run folder, with its options.")
    json: bool = option(False, FILES, "Print the result as one JSON object on standard output.")
    verbose: bool = option(False, FILES, "Show Headrace's log, and tracebacks.")

    runtime: Literal["ray", "inline"] = option(
        "ray", RUNTIME, "Run the actors on Ray, or in this process for a debugger."
    )
    address: str | None = option(
        None, RUNTIME, "A Ray cluster to join, or 'local' to start one.", shown="yours, else local"
    )

    def __post_init__(self) -> None:
        for name, field in options_of(type(self)).items():
            check(field, getattr(self, name))
        if self.runtime == "inline" and self.address is not None:
            raise OptionError("address names a Ray cluster, which runtime 'inline' doesn't use.")


@dataclass(frozen=True)
class RunOptions(Options):
    """The options of `headrace run`. `settings` are the learner's that aren't among them."""

    learner: str | None = option(
        None, LEARNER, "dqn, sac, ppo, or module:Class of your own.", shown="by the action space"
    )
    policy: str | None = option(
        None, ENV, "module:function that makes the network to train.", shown="an MLP or a CNN"
    )
    total_steps: int = option(500_000, COLLECTION, "The budget of env steps.", least=1)
    envs_per_collector: int | None = tuned(COLLECTION, "Envs in a collector.", least=1, most=10**6)
    rollout_length: int | None = tuned(COLLECTION, "A rollout's steps.", least=1, most=10**6)
    random_steps: int | None = tuned(COLLECTION, "Random steps before learning.", least=0)
    samples_per_insert: float | None = tuned(
        BUFFER, "Rows learned from for each step collected.", above=0
    )

    target_return: float | None = option(
        None, LEARNER, "Stop at this evaluation return; inf never does.", shown="the env's"
    )
    eval_episodes: int = option(20, LEARNER, "Episodes in an evaluation.", least=1, most=10**5)
    batch_size: int | None = tuned(LEARNER, "Rows in an update.", least=1, most=10**6)
    learning_rate: float | None = tuned(LEARNER, "For Adam.", above=0, most=1_000)
    gamma: float | None = tuned(LEARNER, "The discount.", least=0, most=1)
    n_step: int | None = tuned(LEARNER, "Rewards in a return.", least=1, most=10**5)
    hidden_size: int | None = tuned(LEARNER, "Layer width.", least=1, most=32_768)
    device: str = option("cpu", LEARNER, "Where the learner computes.")
    threads: int = option(1, LEARNER, "PyTorch threads of the learner.", least=1, most=1_024)

    run_dir: str | None = option(
        None, FILES, "Folder for the checkpoint, policy and logs.", shown="runs/ENV-TIME"
    )
    name: str | None = option(None, RUNTIME, "A name for `headrace status`.")
    settings: Mapping[str, Given] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class ServeOptions(Options):
    """The options of `headrace serve`."""

    policy: str | None = option(
        None, ENV, "module:function that makes a policy that gives actions.", shown="random actions"
    )
    total_steps: int | None = option(None, COLLECTION, "Stop collecting, not serving.", least=1)
    envs_per_collector: int = option(16, COLLECTION, "Envs in a collector.", least=1, most=10**6)
    rollout_length: int = option(64, COLLECTION, "A rollout's steps.", least=1, most=10**6)
    random_steps: int = option(0, COLLECTION, "Steps of random actions at the start.", least=0)
    max_policy_lag: int | None = option(
        None, COLLECTION, "Rollouts that a collector may run ahead of new weights.", least=0
    )
    min_size: int = option(1, BUFFER, "Rows needed before the first sample.", least=1)
    samples_per_insert: float | None = option(
        None, BUFFER, "Rows sampled for each step collected.", shown="no limit", above=0
    )
    run_dir: str | None = option(None, FILES, "Folder for the checkpoint and logs.", shown="none")
    name: str | None = option(None, RUNTIME, "The name that learners connect to. Required.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is None:
            raise OptionError("serve needs --name: the name that learners pass to hr.connect.")
        if self.runtime == "inline":
            raise OptionError("Other programs can't attach to runtime 'inline'. Use 'ray'.")


def options_of(kind: type[Options]) -> dict[str, dataclasses.Field[Any]]:
    """The fields that are flags."""
    return {field.name: field for field in dataclasses.fields(kind) if field.metadata}


# The options that are settings of the learner, if it has one of that name.
TUNED = [
    name for name, f in options_of(RunOptions).items() if f.metadata["shown"] == "the learner's"
]


def env_arguments(text: str | None) -> dict[str, Any]:
    """The keyword arguments in `env_kwargs`."""
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise OptionError(
            f"""env_kwargs must be a JSON object, as in '{{"is_slippery": false}}', not {text!r}."""
        )
    return arguments


def value_type(field: dataclasses.Field[Any]) -> Any:
    """An option's type, without its `| None`."""
    optional = isinstance(field.type, types.UnionType)
    return typing.get_args(field.type)[0] if optional else field.type


_KINDS: dict[type, tuple[str, tuple[type, ...]]] = {
    bool: ("true or false", (bool,)),
    int: ("a whole number", (int,)),
    float: ("a number", (int, float)),
    str: ("text", (str,)),
}


def check(field: dataclasses.Field[Any], value: object) -> None:
    """Raise `OptionError` unless the option can take this value."""
    if value is not None and (wanted := _fault(field, value)):
        raise OptionError(f"{field.name} must be {wanted}, not {value!r}.")
    if field.name == "env_kwargs":
        env_arguments(typing.cast(str | None, value))


def type_fault(kind: Any, value: Any) -> str | None:
    """What the value should have been, if it isn't of this type."""
    if typing.get_origin(kind) is Literal:
        choices = typing.get_args(kind)
        return None if value in choices else " or ".join(map(repr, choices))
    if kind not in _KINDS:
        return f"set in the code, because a flag or a config can't give a {kind}"
    words, accepted = _KINDS[kind]
    wrong = type(value) not in accepted or (isinstance(value, float) and math.isnan(value))
    return words if wrong else None


def _fault(field: dataclasses.Field[Any], value: Any) -> str | None:
    """What the value should have been, if it is wrong."""
    kind = value_type(field)
    if wanted := type_fault(kind, value):
        return wanted
    if kind is str and (not value.strip() or "\0" in value):
        return "some text"
    least, above, most = map(field.metadata.get, ("least", "above", "most"))
    if least is not None and value < least:
        return f"at least {least}"
    if above is not None and value <= above:
        return f"above {above}"
    if most is not None and value > most:
        return f"at most {most:,}"
    return None
