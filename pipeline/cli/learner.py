"""Builds the learner that the options name, with its settings."""

import dataclasses
import inspect
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import nn

import headrace as hr
from headrace import OptionError
from headrace.cli.config import Given, checked, hints_of
from headrace.cli.factories import PolicyFactory, find, users_code
from headrace.cli.options import BufferOptions, RunOptions, ServeOptions
from headrace.learners import BUILT_IN, default_for, migration

_OPTIONS = hints_of(RunOptions)
# Options that only a learner with a buffer uses, unless it declares them as settings.
_REPLAY = ("batch_size", "samples_per_insert", "random_steps", *hints_of(BufferOptions))
# Options whose default a learner changes by declaring a setting of that name.
_SHARED = ("envs_per_collector", "rollout_length", *_REPLAY[:3])


@dataclass(frozen=True)
class Built:
    """A learner, the run's final options, and all that `config.toml` records of both."""

    learner: hr.Learner
    options: RunOptions
    record: dict[str, Any]


def build(given: Given, observations: gym.Space[Any], actions: gym.Space[Any], cwd: Path) -> Built:
    """Make the learner for an env with these spaces.

    Raises:
        OptionError: It can't be made, or doesn't suit the env or the options.
    """
    options = RunOptions(**given.options)
    name = options.learner or default_for(actions)
    kind = _find_class(name, cwd)
    hints = hints_of(kind.Settings)
    values = _settings(kind, hints, given)
    _check_device(options.device)

    offered: dict[str, Any] = {"observation_space": observations, "action_space": actions}
    if options.policy is not None:
        offered["network"] = _network(kind, options, observations, actions, cwd)
    with users_code(str(cwd), f"learner {name!r} for actions of {actions}"):
        offered |= {"settings": kind.Settings(**values), "device": options.device}
        taken = {key: offered[key] for key in offered.keys() & _parameters(kind)}
        learner = kind(**taken).to(options.device)
    if not isinstance(getattr(learner, "policy", None), nn.Module):
        raise OptionError(f"{kind.__name__} must set self.policy to the module that acts.")

    settings = {key: getattr(offered["settings"], key) for key in hints}
    shared = {key: checked(key, _OPTIONS[key], settings[key]) for key in _SHARED if key in settings}
    unused = [key for key in _REPLAY if kind.on_policy and key not in settings]
    for key in unused:
        if getattr(options, key) != getattr(RunOptions, key):
            raise OptionError(f"{kind.__name__} is on-policy and has no buffer, so no {key}.")
    options = dataclasses.replace(options, learner=name, **shared)
    used = {key: value for key, value in vars(options).items() if key not in unused}
    return Built(learner, options, used | settings)


def _find_class(name: str, cwd: Path) -> type[hr.Learner]:
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    if ":" not in name:
        raise OptionError(f"learner must be {', '.join(BUILT_IN)} or module:Class, not {name!r}.")
    with users_code(str(cwd), f"learner {name!r}"):
        kind = find(name)
    if not (isinstance(kind, type) and issubclass(kind, hr.Learner)):
        raise OptionError(f"The learner {name!r} must be a subclass of hr.Learner.")
    _check_settings_class(kind.Settings, kind.__name__)
    return kind


def _check_settings_class(settings: type, learner: str) -> None:
    """Refuse a class that would silently lose a setting, or a new default for one."""
    own, annotated = vars(settings), inspect.get_annotations(settings)
    if not dataclasses.is_dataclass(settings) or (annotated and "__dataclass_fields__" not in own):
        raise OptionError(f"{learner}.Settings must be a dataclass. Put @dataclass above it.")
    reserved = {*_OPTIONS, *hints_of(ServeOptions), "help"} - set(_SHARED)
    for name in (field.name for field in dataclasses.fields(settings)):
        if name in reserved:
            raise OptionError(
                f"{learner}'s setting {name} has the name of one of Headrace's own options, so no "
                "flag could reach it. Rename it."
            )
        if name in own and name not in annotated and not hasattr(own[name], "__get__"):
            raise OptionError(
                f"{learner}.Settings gives {name} no type, so its dataclass would ignore the new "
                f"default. Write {name}: {type(own[name]).__name__} = {own[name]!r}."
            )


def _settings(kind: type[hr.Learner], hints: dict[str, Any], given: Given) -> dict[str, Any]:
    """The arguments for the learner's `Settings`."""
    pinned: dict[str, Any] = {}
    if given.old_format:
        pinned = migration.defaults_of(kind)
        gone = migration.removed_settings(kind)
        keys = {key: entry for key, entry in given.keys.items() if key not in gone}
        given = dataclasses.replace(given, keys=keys)
    try:
        own = given.settings(hints, [*_OPTIONS, *hints])
    except OptionError as error:
        names = ", ".join(hints) or "none"
        raise OptionError(f"{error} The settings of {kind.__name__} are: {names}.") from None
    return pinned | own | {key: given.options[key] for key in given.options.keys() & hints}


def _parameters(kind: type[hr.Learner]) -> Collection[str]:
    """The constructor's names, and those of base classes that its `**kwargs` can pass on."""
    names: set[str] = set()
    for base in kind.__mro__:
        if constructor := vars(base).get("__init__"):
            parameters = inspect.signature(constructor).parameters
            names |= parameters.keys()
            if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
                break
    return names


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
