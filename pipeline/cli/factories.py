"""The user's env and policy, from the names given as options.

A factory holds only a name and a folder, and imports for itself, so it works in any actor that
can see that folder or has the module installed.
"""

import contextlib
import functools
import importlib
import inspect
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import headrace as hr

ATARI_FRAMES = 4

_ATARI_ID = re.compile(r"ALE/.*|\w+NoFrameskip-v\d+")
_EXTRAS = {"ale_py": "atari", "cv2": "atari", "opencv": "atari", "mujoco": "mujoco"}


@dataclass(frozen=True)
class EnvFactory:
    """Makes an env from a Gymnasium id, `module:Id-v0` or `module:function`."""

    name: str
    folder: str
    arguments: Mapping[str, Any]

    @property
    def is_atari(self) -> bool:
        return _ATARI_ID.fullmatch(self.name) is not None

    def __call__(self, context: "hr.Context") -> Any:
        with users_code(self.folder, f"env {self.name!r}"):
            if self.is_atari:
                return self._atari()
            _, colon, last = self.name.partition(":")
            if colon and all(map(str.isidentifier, last.split("."))):
                function = find(self.name)
                env = function(**self.arguments, **taken_by(function, {"context": context}))
            else:
                env = gym.make(self.name, **self.arguments)
            if not isinstance(env, gym.Env | gym.vector.VectorEnv):
                raise TypeError(f"it gave a {type(env).__name__}, not a Gymnasium env")
            return env

    def _atari(self) -> gym.Env[Any, Any]:
        """The usual preprocessing: every fourth frame, grey, 84 by 84, in stacks of four."""
        ale_py = importlib.import_module("ale_py")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        env = AtariPreprocessing(gym.make(self.name, **{"frameskip": 1, **self.arguments}))
        return FrameStackObservation(env, ATARI_FRAMES)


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
            spaces = {
                "observation_space": self.observation_space,
                "action_space": self.action_space,
            }
            policy = function(**taken_by(function, {"context": context, **spaces}))
            if not callable(policy):
                raise TypeError(f"it gave a {type(policy).__name__}, not a module")
            return policy


def spaces_of(env: Any) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """One env's observation and action spaces."""
    if isinstance(env, gym.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def longest_episode(env: Any) -> int:
    """Where an evaluation cuts an episode off, as a greedy policy can walk in a circle for ever."""
    return max(getattr(env.spec, "max_episode_steps", None) or 0, 10_000)


def find(name: str) -> Any:
    """The function or class `module:name`."""
    module, _, attribute = name.partition(":")
    if not attribute or "/" in module:
        raise ValueError("expected module:function, as in my_package.my_module:make")
    imported = importlib.import_module(module.removesuffix(".py"))
    function: Any = functools.reduce(getattr, attribute.split("."), imported)
    if not callable(function):
        raise TypeError(f"{attribute} is a {type(function).__name__}, not a function or class")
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
        if isinstance(error, ImportError | gym.error.DependencyNotInstalled):
            for package, extra in _EXTRAS.items():
                if re.search(rf"\b{package}\b", str(error), re.IGNORECASE):
                    cause = f"it needs the {extra} extra: pip install 'headrace[{extra}]'"
        raise hr.OptionError(f"Can't make the {what}: {cause}{_place(error, folder)}") from error


def _place(error: Exception, folder: str) -> str:
    """The innermost line of the user's own modules, and not of a library that lies beside them."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = Path(frame.f_code.co_filename)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if file == Path(folder, f"{package}.py") or file.is_relative_to(Path(folder, package)):
            return f" ({file.relative_to(folder)}, line {line})"
    return ""
