"""Builds the learner that the options name, with its settings and the run's final options."""

import dataclasses
import inspect
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

import headrace as hr
from headrace import OptionError
from headrace.cli.config import Given, checked, hints_of
from headrace.cli.factories import EnvFactory, EnvFacts, PolicyFactory, describe, find, users_code
from headrace.cli.options import BufferOptions, RunOptions, ServeOptions
from headrace.learners import BUILT_IN, PPO, default_for, migration, presets
from headrace.storage import checks

_OPTIONS = hints_of(RunOptions)
# Options that only a learner with a buffer uses, unless it declares them as settings.
_REPLAY = ("batch_size", "samples_per_insert", "random_steps", *hints_of(BufferOptions))
# Options whose default a learner changes by declaring a setting of that name.
_SHARED = ("envs_per_collector", "rollout_length", *_REPLAY[:3])


@dataclass(frozen=True)
class Built:
    """A learner with all that a run needs around it.

    Attributes:
        options: The final ones: the preset's, then the learner's, then those that were given.
        buffer_options: The learner's arguments for its buffer that no option stands for.
        record: Every option and setting, for `config.toml`.
    """

    learner: hr.Learner
    env: EnvFacts
    make_env: EnvFactory
    options: RunOptions
    buffer_options: dict[str, Any]
    record: dict[str, Any]

    @property
    def acting(self) -> Any:
        return self.options.acting(self.learner.acting)

    @property
    def recording(self) -> Any:
        return self.options.recording(self.learner.recording)


def build(given: Given, cwd: Path) -> Built:
    """Look at the env, and make the learner for it.

    Raises:
        OptionError: Either can't be made, or the learner doesn't suit the env or the options.
    """
    options = RunOptions(**given.options)
    make_env = EnvFactory.of(options, cwd, given.old_format)
    env = describe(make_env, options.seed)
    name = options.learner or default_for(env.action_space)
    preset = options.preset or ("control" if given.old_format else env.family)
    kind = _find_class(name, cwd)
    _check_fits(kind, env)
    _check_device(options.device)
    hints = hints_of(kind.Settings)
    values = presets.settings_of(preset, kind)
    if options.policy is not None:  # The critic can share only the default network's layers.
        values.pop("shared_layers", None)
    values |= _settings(kind, hints, given, env)

    torch.default_generator.manual_seed(options.seed)
    offered: dict[str, Any] = {
        "observation_space": env.observation_space,
        "action_space": env.action_space,
    }
    if options.policy is not None:
        offered["network"] = _network(kind, options, env, cwd)
    with users_code(str(cwd), f"learner {name!r} for actions of {env.action_space}"):
        declared = kind.Settings(**values)
        offered |= {"settings": declared, "device": options.device}
        taken = {key: offered[key] for key in offered.keys() & _parameters(kind)}
        learner = kind(**taken).to(options.device)
    _check_members(learner)

    settings = {key: getattr(declared, key) for key in hints}
    defaults, buffer_options = _defaults_of(learner, given)
    defaults |= {key: settings[key] for key in _SHARED if key in settings}
    chosen = {key: checked(key, _OPTIONS[key], value) for key, value in defaults.items()}
    chosen = presets.OPTIONS[preset] | env.buffer_defaults(given) | chosen | given.options
    chosen |= {"learner": name, "preset": preset, "env_kwargs": make_env.arguments_as_json()}
    options = RunOptions(**chosen)

    unused = [key for key in _REPLAY if kind.on_policy and key not in settings]
    for key in given.options.keys() & unused:
        if given.options[key] != getattr(RunOptions, key):
            raise OptionError(f"{kind.__name__} is on-policy and has no buffer, so no {key}.")
    record = {key: value for key, value in vars(options).items() if key not in unused} | settings
    make_env = dataclasses.replace(make_env, count=options.envs_per_collector)
    return Built(learner, env, make_env, options, buffer_options, record)


def _check_fits(kind: type[hr.Learner], env: EnvFacts) -> None:
    """Refuse an env whose rows the built-in learners would misread."""
    if kind not in BUILT_IN.values():
        return
    if env.obstacle:
        raise OptionError(
            f"No built-in learner can train this env, because {env.obstacle}. A learner of your "
            "own can: --learner module:Class."
        )
    if kind is PPO and env.turn_based:
        raise OptionError("PPO can't train an env whose players take turns. DQN can.")


def _check_members(learner: hr.Learner) -> None:
    name = type(learner).__name__
    if not isinstance(getattr(learner, "policy", None), nn.Module):
        raise OptionError(f"{name} must set self.policy to the module that acts.")
    checks.instance(f"{name}.acting", learner.acting, hr.Acting, "an hr.Acting")
    checks.instance(f"{name}.recording", learner.recording, hr.Recording, "an hr.Recording")
    checks.whole(f"{name}.publish_interval", learner.publish_interval)
    known = inspect.signature(hr.ReplayBuffer).parameters.keys() - {"name", "runtime", "seed"}
    checks.keywords(f"{name}.buffer_options", learner.buffer_options, known)
    if learner.on_policy and learner.buffer_options:
        raise OptionError(f"{name} is on-policy and has no buffer, so no buffer_options.")


def _defaults_of(learner: hr.Learner, given: Given) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that the learner's members stand for, and the rest of its `buffer_options`."""
    compile, rest = learner.acting.compile, dict(learner.buffer_options)
    defaults: dict[str, Any] = {
        "policy_device": learner.acting.device,
        "compile": "onnx" if compile == "onnx" else "torch" if compile else "none",
    }
    if type(sampler := rest.get("sampler")) is hr.Prioritized:
        defaults |= {"prioritized": True, "alpha": sampler.alpha, "beta": sampler.beta}
    if "prioritized" in defaults or given.options.get("prioritized"):
        rest.pop("sampler", None)
    for key in list(rest):
        option = f"buffer_{key}" if key in ("device", "directory") else key
        if option in _OPTIONS and isinstance(rest[key], str | int | float):
            defaults[option] = rest.pop(key)
        elif given.options.get(option):
            del rest[key]
    return defaults, rest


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


def _settings(
    kind: type[hr.Learner], hints: dict[str, Any], given: Given, env: EnvFacts
) -> dict[str, Any]:
    """The arguments for the learner's `Settings`."""
    pinned: dict[str, Any] = {}
    if env.info_mask is not None and "info_mask" in hints:
        pinned["info_mask"] = True
    if given.old_format:
        pinned = migration.defaults_of(kind, own_network="policy" in given.options)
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


def _network(kind: type[hr.Learner], options: RunOptions, env: EnvFacts, cwd: Path) -> nn.Module:
    if "network" not in _parameters(kind):
        raise OptionError(f"{kind.__name__} takes no argument `network`, so it can't use --policy.")
    factory = PolicyFactory(str(options.policy), str(cwd), env.observation_space, env.action_space)
    if not isinstance(network := factory(hr.Context(0, 1, options.seed)), nn.Module):
        raise OptionError(f"To be trained, {options.policy!r} must give a torch.nn.Module.")
    return network
