"""The user's env and policy, from the names given as options.

A factory holds only a name and a folder, and imports for itself, so it works in any actor that
can see that folder or has the module installed.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
import math
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium import spaces

import headrace as hr
from headrace.actors.envs.base import reward_shape
from headrace.actors.envs.layers import attribute, is_a
from headrace.actors.envs.source import TAKEN, kind_of
from headrace.actors.envs.spaces import box_of
from headrace.cli.config import Given
from headrace.cli.options import PipelineOptions, env_arguments
from headrace.learners import atari, migration, presets
from headrace.storage.extras import missing_extra
from headrace.storage.threads import background

_EXTRAS = {"ale_py": "atari", "cv2": "atari", "mujoco": "mujoco"}  # By the module that is missing.
_CUSTOMARY_TARGETS = {"Pendulum-v1": -200.0}  # Gymnasium gives it no threshold.


@dataclass(frozen=True)
class EnvFactory:
    """Makes an env from a Gymnasium id, `module:Id-v0` or `module:function`.

    Attributes:
        count: How many games an Atari id makes, as one vector env.
    """

    name: str
    folder: str
    arguments: Mapping[str, Any]
    count: int = 1

    @classmethod
    def of(cls, options: PipelineOptions, cwd: Path, old_format: bool) -> "EnvFactory":
        pinned = migration.ATARI if old_format and atari.is_atari(options.env) else {}
        return cls(options.env, str(cwd), pinned | env_arguments(options.env_kwargs))

    def arguments_as_json(self) -> str | None:
        return json.dumps(self.arguments) if self.arguments else None

    def for_video(self) -> "EnvFactory":
        """ALE's vector env can't render, so this asks for one single game."""
        if not atari.is_atari(self.name):
            return self
        arguments = {**self.arguments, "render_mode": "rgb_array"}
        return dataclasses.replace(self, arguments=arguments, count=1)

    def __call__(self, context: "hr.Context") -> Any:
        with users_code(self.folder, f"env {self.name!r}"):
            if atari.is_atari(self.name):
                return atari.make(self.name, self.count, self.arguments)
            _, colon, last = self.name.partition(":")
            if not (colon and all(map(str.isidentifier, last.split(".")))):
                return gym.make(self.name, **self.arguments)
            function = find(self.name)
            env = function(**self.arguments, **taken_by(function, {"context": context}))
            if kind_of(env) is None:
                raise TypeError(f"it gave a {type(env).__name__}, but an env is {TAKEN}")
            return env


@dataclass
class EnvFacts:
    """What a command needs to know of its env before any actor starts.

    Attributes:
        observation_space: That of one env or player. For agents that act at once, it is a Dict of
            each one's, and so is `action_space`.
        family: The preset that suits it.
        target: The return at which it counts as solved, if there is one.
        frames: How many Atari frames an observation stacks, or 0.
        info_mask: The action mask in a reset's info, if there is one.
        turn_based: Whether players take turns in it.
        obstacle: Why no built-in learner can train it, if so.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    family: str = "control"
    target: float | None = None
    frames: int = 0
    info_mask: Any = None
    turn_based: bool = False
    obstacle: str | None = None

    def buffer_defaults(self, given: Given) -> dict[str, Any]:
        """Atari's frames are stored once each, and compressed."""
        if not self.frames or given.options.get("compact") is False:
            return {}
        in_memory = given.options.get("buffer_device", "cpu") == "cpu"
        compress = in_memory and not (given.old_format or "buffer_directory" in given.options)
        return {"compact": True, "frame_stack": self.frames, "compress": compress}


def describe(make_env: EnvFactory, seed: int) -> EnvFacts:
    """Make the env once, as a lone collector would, and close it again."""
    env = make_env(hr.Context(index=0, count=1, seed=seed))
    try:
        with users_code(make_env.folder, f"env {make_env.name!r}"):
            facts = _facts_of(env)
    finally:
        with contextlib.suppress(Exception):  # The collectors report an env that fails to close.
            _awaited(env.close())
    facts.family, shape = presets.family_of(env), facts.observation_space.shape or ()
    if atari.is_atari(make_env.name):
        facts.family, facts.frames = "atari", shape[0] if len(shape) > 2 else 0
    if spec := getattr(env, "spec", None):
        config = getattr(spec, "config", spec)  # EnvPool's spec has it there.
        threshold = getattr(config, "reward_threshold", None)
        target = _CUSTOMARY_TARGETS.get(getattr(spec, "id", ""), threshold)
        facts.target = target if target is not None and math.isfinite(target) else None
    return facts


def _awaited(result: Any) -> Any:
    """The result of an env's method, which may be `async def`. All such calls share one loop."""
    return background("env").submit(result).result() if inspect.iscoroutine(result) else result


def _facts_of(env: Any) -> EnvFacts:
    if is_a(env, "torchrl.envs", "EnvBase"):
        return _facts_of_torchrl(env)
    if is_a(env, "pettingzoo", "AECEnv"):
        first = env.possible_agents[0]
        facts = EnvFacts(env.observation_space(first), env.action_space(first), turn_based=True)
        env.reset()
        facts.info_mask = (env.last()[-1] or {}).get("action_mask")
        return facts
    if is_a(env, "pettingzoo", "ParallelEnv"):
        seen, chosen = (
            spaces.Dict({agent: space_of(agent) for agent in env.possible_agents})
            for space_of in (env.observation_space, env.action_space)
        )
        return EnvFacts(seen, chosen, obstacle="several agents act in it at once")

    kind = kind_of(env)
    prefix = "single_" if kind and kind.batched else ""
    seen, chosen = (attribute(env, prefix + name) for name in ("observation_space", "action_space"))
    facts = EnvFacts(seen, chosen)
    if reward_shape(env) != (1,):
        facts.obstacle = "it gives a vector of rewards"
    if not isinstance(chosen, spaces.Box):
        first = _awaited(env.reset())
        info = first[-1] if isinstance(first, tuple) else None
        if isinstance(info, Mapping) and (mask := info.get("action_mask")) is not None:
            facts.info_mask = mask[0] if prefix else mask
    return facts


def _facts_of_torchrl(env: Any) -> EnvFacts:
    """The spaces are those of the keys "observation" and "action", or else of all keys."""
    from torchrl import data

    def space_of(spec: Any) -> gym.Space[Any]:
        if isinstance(spec, data.Composite):
            return spaces.Dict({name: space_of(inner) for name, inner in spec.items()})
        spec = spec[(0,) * len(env.batch_size)] if env.batch_size else spec
        if type(spec) is data.Categorical and not spec.shape:
            return spaces.Discrete(spec.n)
        dtype = spec.zero().cpu().numpy().dtype
        if isinstance(spec, data.Bounded):
            low, high = (bound.cpu().numpy() for bound in (spec.low, spec.high))
            return spaces.Box(low, high, tuple(spec.shape), dtype)
        return box_of(tuple(spec.shape), dtype)

    seen, chosen = env.full_observation_spec, env.full_action_spec
    observation, action = seen.get("observation", seen), chosen.get("action", chosen)
    facts = EnvFacts(space_of(observation), space_of(action))
    if observation is seen or action is chosen:
        facts.obstacle = "its specs lack the key 'observation' or 'action'. RenameTransform adds it"
    elif isinstance(action, data.OneHot):
        facts.obstacle = "its actions are one-hot. GymEnv takes categorical_action_encoding=True"
    elif "action_mask" in seen:
        facts.obstacle = "its action_mask lies outside its observation"
    return facts


@dataclass(frozen=True)
class PolicyFactory:
    """Calls `module:function`, with the env's spaces if it has arguments named for them."""

    name: str
    folder: str
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]

    def __call__(self, context: "hr.Context") -> Any:
        with users_code(self.folder, f"policy {self.name!r}"):
            function = find(self.name)
            offered = {
                "observation_space": self.observation_space,
                "action_space": self.action_space,
            }
            policy = function(**taken_by(function, {"context": context, **offered}))
            if not callable(policy):
                raise TypeError(f"it gave a {type(policy).__name__}, not a module")
            return policy


def find(name: str) -> Any:
    """The function or class `module:name`."""
    module, _, path = name.partition(":")
    if not path or "/" in module:
        raise ValueError("expected module:function, as in my_package.my_module:make")
    imported = importlib.import_module(module.removesuffix(".py"))
    function: Any = functools.reduce(getattr, path.split("."), imported)
    if not callable(function):
        raise TypeError(f"{path} is a {type(function).__name__}, not a function or class")
    return function


def taken_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the arguments that the function names."""
    wanted = inspect.signature(function).parameters
    return {key: value for key, value in offered.items() if key in wanted}


@contextlib.contextmanager
def users_code(folder: str, what: str) -> Iterator[None]:
    """Import from `folder`, and turn whatever is raised into one line that says what to do."""
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # Or once for each env.
            yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".removeprefix("OptionError: ")
        missing = error.__cause__ or error  # Gymnasium raises its own error from the import's.
        if isinstance(missing, ImportError) and (extra := _EXTRAS.get(missing.name or "")):
            cause = str(missing_extra(str(missing.name), extra, "It"))
        raise hr.OptionError(f"Can't make the {what}: {cause}{_place(error, folder)}") from error


def _place(error: Exception, folder: str) -> str:
    """The innermost line of the user's own modules, and not of a library that lies beside them."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = Path(frame.f_code.co_filename)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if file == Path(folder, f"{package}.py") or file.is_relative_to(Path(folder, package)):
            return f" ({file.relative_to(folder)}, line {line})"
    return ""
