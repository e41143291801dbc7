"""The learner that the options name: found, given its settings, built and tried."""

import dataclasses
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import nn

import headrace as hr
from headrace import OptionError
from headrace.cli.factories import PolicyFactory, find, users_code
from headrace.cli.options import BUFFER, TUNED, Given, RunOptions, ServeOptions, check, options_of
from headrace.cli.settings import check_declared, check_required, convert, types_of
from headrace.cli.trial import try_learner
from headrace.learners import BUILT_IN, default_for

_OPTIONS = options_of(RunOptions)


@dataclass(frozen=True)
class Rollouts:
    """What every run reads from a learner's settings, and its defaults for those it lacks."""

    envs_per_collector: int = 8
    rollout_length: int = 32


@dataclass(frozen=True)
class Replay(Rollouts):
    """The same for a learner that samples a buffer."""

    batch_size: int = 128
    samples_per_insert: float = 8.0
    random_steps: int = 1_000


@dataclass(frozen=True)
class Built:
    """A learner, how to feed it, and the options with its settings' final types."""

    learner: hr.Learner
    feeding: Rollouts
    options: RunOptions


def build(
    options: RunOptions, observations: gym.Space[Any], actions: gym.Space[Any], cwd: Path
) -> Built:
    """Make the learner for an env with these spaces.

    Raises:
        OptionError: It can't be made, lacks something, or doesn't suit the env or the options.
    """
    name = options.learner or default_for(actions)
    kind = _find_class(name, cwd)
    feeding = Rollouts if kind.on_policy else Replay
    kinds = types_of(kind.Settings)
    own = convert(options.settings, types_of(feeding) | kinds, _OPTIONS, kind.__name__)
    tuned = {key: value for key in TUNED if (value := getattr(options, key)) is not None}
    _check_names(kind.__name__, kinds, tuned.keys() - types_of(feeding).keys())
    check_required(kind.Settings, own | tuned, kind.__name__)
    _check_device(options.device)
    if kind.on_policy:
        _refuse_buffer_options(kind.__name__, options)

    offered: dict[str, Any] = {"observation_space": observations, "action_space": actions}
    if options.policy is not None:
        offered["network"] = _network(kind, options, observations, actions, cwd)
    with users_code(str(cwd), f"learner {name!r} for actions of {actions}"):
        settings = kind.Settings(**{k: v for k, v in (own | tuned).items() if k in kinds})
        offered |= {"settings": settings, "device": options.device}
        learner = kind(**_arguments(kind, offered)).to(options.device)
    try_learner(learner, observations, actions, options.device)

    sizes = {key: getattr(settings, key) for key in types_of(feeding) if key in kinds}
    sizes |= {key: value for key, value in tuned.items() if key in types_of(feeding)}
    for key, value in sizes.items():
        check(_OPTIONS[key], value)
    typed = {key: Given(value) for key, value in own.items()}
    return Built(learner, feeding(**sizes), dataclasses.replace(options, settings=typed))


def _find_class(name: str, cwd: Path) -> type[hr.Learner]:
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    if ":" not in name:
        raise OptionError(f"learner must be {', '.join(BUILT_IN)} or module:Class, not {name!r}.")
    with users_code(str(cwd), f"learner {name!r}"):
        kind = find(name)
    if not (isinstance(kind, type) and issubclass(kind, hr.Learner)):
        raise OptionError(f"The learner {name!r} must be a subclass of hr.Learner.")
    if missing := sorted(kind.__abstractmethods__):
        raise OptionError(f"The learner {name!r} lacks a method: {', '.join(missing)}.")
    check_declared(kind.Settings, kind.__name__)
    return kind


def _parameters(kind: type[hr.Learner]) -> set[str]:
    """The constructor's names, and those of base classes that its `**kwargs` can pass on."""
    names: set[str] = set()
    for base in kind.__mro__:
        if constructor := vars(base).get("__init__"):
            parameters = inspect.signature(constructor).parameters
            names |= parameters.keys()
            if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
                break
    return names


def _arguments(kind: type[hr.Learner], offered: dict[str, Any]) -> dict[str, Any]:
    taken = {name: offered[name] for name in offered.keys() & _parameters(kind)}
    try:
        inspect.signature(kind).bind(**taken)
    except TypeError as error:
        raise OptionError(
            f"{error}. Its constructor can take only observation_space, action_space, settings, "
            "device and, with --policy, network."
        ) from None
    return taken


def _check_names(learner: str, settings: dict[str, Any], needed: set[str]) -> None:
    if absent := sorted(needed - settings.keys()):
        raise OptionError(f"{learner} has no setting {absent[0]}, so that option would do nothing.")
    reserved = {*_OPTIONS, *options_of(ServeOptions), "config", "help"} - set(TUNED)
    if taken := sorted(settings.keys() & reserved):
        raise OptionError(
            f"{learner}'s setting {taken[0]} has the name of one of Headrace's own options, so no "
            "flag could reach it. Rename it."
        )


def _refuse_buffer_options(learner: str, options: RunOptions) -> None:
    for name, field in _OPTIONS.items():
        if field.metadata["group"] == BUFFER and getattr(options, name) != field.default:
            raise OptionError(f"{learner} is on-policy and has no buffer, so it can't use {name}.")


def _check_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise OptionError(f"The device {device!r} can't be used: {cause}") from error


def _network(
    kind: type[hr.Learner], options: RunOptions, observations: Any, actions: Any, cwd: Path
) -> nn.Module:
    if "network" not in _parameters(kind):
        raise OptionError(f"{kind.__name__} takes no argument `network`, so it can't use --policy.")
    factory = PolicyFactory(str(options.policy), str(cwd), observations, actions)
    if not isinstance(network := factory(hr.Context(0, 1, options.seed)), nn.Module):
        raise OptionError(f"To be trained, {options.policy!r} must give a torch.nn.Module.")
    return network
