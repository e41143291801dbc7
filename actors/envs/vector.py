"""One env that steps a batch: Gymnasium's vector envs, and simulators with the same methods.

A wrong autoreset mode would store resets as steps, so the mode is never inferred. `Recording`
states it, or the env declares it, or a final observation in its info declares it to be same-step.
"""

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space

from headrace.actors.envs import tensors
from headrace.actors.envs.base import Envs, EnvSettings, EpisodeNote, Tracks
from headrace.actors.envs.checks import checked_flags, checked_reset, checked_step
from headrace.actors.envs.info import (
    InfoColumns,
    batched,
    numbers_of_batch,
    of_env,
    reported_score,
    statistics_key,
)
from headrace.actors.envs.layers import attribute, layers, own, statistics_wrapper
from headrace.actors.envs.random_actions import MASK, RandomActions
from headrace.actors.envs.spaces import Shape, on_host
from headrace.actors.options import autoreset_name
from headrace.storage.errors import MissingKeyError, OptionError, SchemaError, missing_key
from headrace.storage.schema import ACTION, OBSERVATION, TERMINATED, TRUNCATED, Array, Arrays

_LISTS = (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)
_STATE_THE_MODE = (
    "State its mode with recording=hr.Recording(autoreset=...): 'same_step' if step() resets the "
    "envs that end, 'next_step' if the following step() does, or 'disabled' if none does."
)


def is_batched(env: Any) -> bool:
    """Isaac Lab's and ManiSkill's envs are a `gym.Env`, whose own spaces are those of the batch."""
    if isinstance(env, gym.vector.VectorEnv):
        return True
    names = "num_envs", "single_observation_space", "single_action_space", "reset", "step"
    count, seen, chosen, *methods = (attribute(env, name) for name in names)
    if any(found is None for found in (count, seen, chosen, *methods)):
        return False
    # A wrapper may turn a batch of one into an ordinary env, and then has its spaces.
    spaces = [(attribute(env, "observation_space"), seen), (attribute(env, "action_space"), chosen)]
    if count > 1 or not isinstance(env, gym.Env) or any(whole is None for whole, _ in spaces):
        return True
    return any(_shapes(whole) == _shapes(batch_space(single, 1)) for whole, single in spaces)


def _shapes(space: Any) -> list[tuple[int, ...]]:
    return [field.shape for field in Shape(space, (), False).schema.values()]


class VectorEnvs(Envs):
    """With next-step autoreset, the step that an env spends on its reset is a skipped row."""

    divisible = False

    def __init__(
        self, envs: Sequence[Any], seeds: Sequence[int], action_seed: int, settings: EnvSettings
    ) -> None:
        env, float64 = envs[0], settings.recording.float64
        observation = Shape(_single_space(env, "observation"), OBSERVATION, float64)
        action = Shape(_single_space(env, "action"), ACTION, float64)
        super().__init__(int(attribute(env, "num_envs")), observation, action, settings)
        self._add_reward(env)
        self._read_info, self._stored_info = self._add_info()
        self._random = RandomActions(action, [action.space] * self.count, action_seed)
        self._statistics = _Statistics(env)
        self._undecided: dict[int, dict[str, Any]] = {}  # The last infos of games that may go on.
        self._mode = _declared_mode(env, settings)
        self.dense = self.writes_final = self._mode != "next_step"
        if self._mode != "disabled":
            _prepare_autoresets(env, self._mode, settings)
        self._resetting = np.zeros(self.count, bool)  # Whose next step is its reset.
        self._reset_info: Any = None  # The info of the last reset of some envs, and their mask.
        self._info: Any = None
        self._start(env, seeds[0])

    def _start(self, env: Any, seed: int) -> None:
        seen, info = checked_reset(env.reset(seed=seed, **self.settings.options()))
        self._env, self._info = (
            tensors.bridged(env, self.observation, seen),
            batched(tensors.arrays_in(info)),
        )
        self.observation.put(self.inputs, slice(None), seen)

    def step(self, tracks: Tracks, actions: Arrays) -> None:
        self._record(tracks, self._env.step(self.action.for_env(actions, slice(None))))

    def _record(self, tracks: Tracks, result: Any) -> None:
        """Take the result of a step of these envs."""
        seen, rewards, terminated, truncated, info = checked_step(result)
        rows, at = self.rows, self.at(tracks)
        count = self.count if isinstance(tracks, slice) else len(tracks)
        info = self._info = batched(info)
        self._record_reward(at, rewards, (count,))
        rows[TERMINATED][*at, 0] = terminated = checked_flags(terminated, count, TERMINATED)
        rows[TRUNCATED][*at, 0] = truncated = checked_flags(truncated, count, TRUNCATED)
        self.observation.put(self.inputs, tracks, seen)
        ended = terminated | truncated
        if not self.dense:
            self.marks[at] = resets = self._resets(tracks, info)
            np.greater(ended, resets, out=ended)
            self._resetting[tracks] = ended if self._mode == "next_step" else False
        if info or self.writes_final or self._stored_info.keys or self._read_info.keys:
            self._record_rest(self._all[tracks], ended, seen, info)
        for track in [track for track in self._undecided if not self._resetting[track]]:
            last = self._undecided.pop(track)
            if self._began_anew(track):
                self._note(track).after = [(0.0, last)]

    def _resets(self, tracks: Tracks, info: Any) -> Array:
        """Which of these envs spent their step on a reset."""
        return self._resetting[tracks]

    def _began_anew(self, track: int) -> bool:
        """Whether the reset after an end that left its game undecided has begun a new game."""
        return not self._statistics.in_members or not self._statistics.counted(track)[1]

    def counted(self, env: int) -> tuple[float, int] | None:
        return self._statistics.counted(env) if self._statistics.present else None

    @property
    def bridge(self) -> tensors.Bridge | None:
        """Set for an env of tensors that resets within a step, and whose infos can wait."""
        if self.observation.variable:
            return None
        deferrable = self._mode in (None, "same_step") and not self._statistics.present
        return self._env if deferrable and isinstance(self._env, tensors.Bridge) else None

    def record_info(self, time: int, ended: Array, info: Any) -> None:
        """Take the info of a step of the `bridge`'s env, whose observations the caller has."""
        self.time[:], self.line, self._info = time, time, info
        self._record_rest(self._all, ended, None, info)

    def _record_rest(self, tracks: Array, ended: Array, seen: Any, info: Any) -> None:
        """Take the infos and what else ends an episode, and reset the envs that need it."""
        places, last_info, self._reset_info = ended.nonzero()[0], info, None
        if len(places):
            final = info.get("final_obs", info.get("final_observation"))  # The latter is older.
            self._check_mode(final)
            if seen is None and (final is not None or self.settings.recording.final_fallback):
                pass
            elif self._mode == "same_step" and final is not None:
                self._record_final(tracks[places], places, final, seen, len(tracks))
            elif self.writes_final:
                self._record_stand_in(tracks[places], info)
            last_info = self._last_info(info) if self._mode == "same_step" else info
            if last_info or self._may_play_on({}):
                self._note_ends(tracks[places], numbers_of_batch(last_info, places, len(tracks)))
        if self._stored_info.keys:
            at = np.broadcast_arrays(*self.at(tracks))
            self._stored_info.put_batch(at, info, (self.marks[*at] == 0) & ~ended)
            self._stored_info.put_batch(at, last_info, ended)
        if self._read_info.keys:
            self._read_info.put_batch((tracks,), info, ~ended | (self._mode == "same_step"))
        if len(places) and self._mode == "disabled":
            self._reset_ended(ended)

    def _record_stand_in(self, tracks: Array, info: Any) -> None:
        """With no `final_obs`, store what the step returned, or else what came before it."""
        fallback = self.settings.recording.final_fallback
        if self._mode == "same_step" and fallback is None:
            raise _lacks(
                "final_obs", info, "as Isaac Lab does with compute_final_obs", "observation"
            )
        at, previous = self.at(tracks), self._mode == "same_step" and fallback == "previous"
        for key in self.derived:
            self.rows["next", *key][at] = (
                self.rows[key][at] if previous else self.inputs[key][tracks]
            )

    def _check_mode(self, final: Any) -> None:
        if self._mode is None and final is None:
            raise SchemaError(
                "The batched env declares no autoreset mode, and the info of an episode's end has "
                f"no final_obs, so its resets can't be told from its steps. {_STATE_THE_MODE}"
            )
        if (
            self._mode == "next_step"
            and final is not None
            and not self.settings.recording.autoreset
        ):
            raise SchemaError(
                "The batched env declares next-step autoreset, but its info has a final_obs, as "
                f"after a reset in the same step. {_STATE_THE_MODE}"
            )
        self._mode = self._mode or "same_step"

    def _record_final(
        self, tracks: Array, places: Array, final: Any, seen: Any, count: int
    ) -> None:
        nesting = tuple if isinstance(self.observation.space, gym.spaces.Tuple) else Mapping
        is_array = isinstance(final, np.ndarray) and final.dtype != object
        if is_array or (isinstance(final, nesting) and self.observation.root not in self.derived):
            fresh = self.observation.split(seen, "the env")
            for key, array in self._leaves(final, count).items():
                if array.dtype != object and np.shares_memory(array, on_host(fresh[key])):
                    raise SchemaError(
                        "The batched env's final_obs is the same array as its observation, so the "
                        "reset has overwritten it. Return a copy from before the reset."
                    )
                self.rows["next", *key][self.at(tracks)] = array[places]
        else:
            for track, place in zip(tracks.tolist(), places.tolist(), strict=True):
                self.observation.put(self.rows, self.at(track), final[place], ("next",))

    def _last_info(self, info: Any) -> Any:
        """With same-step autoreset, the info proper is that of the reset."""
        last = info.get("final_info")
        if last is None and self.settings.recording.final_fallback:
            return info
        key = self._statistics.key  # A vector wrapper reports beside the final info.
        outer = {name: info[name] for name in (key, f"_{key}") if name in info}
        if last is None and any(path[0] != key for path in self._stored_info.keys.values()):
            raise _lacks("final_info", info, "as Gymnasium's do", "info")
        return {**batched(list(last) if isinstance(last, np.ndarray) else last), **outer}

    def _note_ends(self, tracks: Array, infos: list[dict[str, Any]]) -> None:
        notes = [EpisodeNote(info) for info in infos]
        places = self.at(tracks)[0] * self.tracks + tracks
        self.notes.update(zip(places.tolist(), notes, strict=True))
        for track, note in zip(tracks.tolist(), notes, strict=True):
            if self._statistics.present:
                note.score = reported_score(self._statistics.key, note.info)
            if note.score is None and self._may_play_on(note.info):
                note.goes_on = not self.rows[TRUNCATED][self.at(track)][0]
            if note.goes_on:
                self._undecided[track] = note.info

    def _may_play_on(self, last: dict[str, Any]) -> bool:
        """Whether an end with this info, and no reported score, may be only that of a life."""
        return self._statistics.present

    def _reset_ended(self, ended: Array) -> None:
        self._info = copy.copy(self._info)  # The reset may fill the same dict anew.
        options = {**(self.settings.reset_options or {}), "reset_mask": ended.copy()}
        seen, info = checked_reset(self._env.reset(options=options))
        for key, array in self._leaves(seen, self.count).items():
            current = self.inputs[key]
            others = array[~ended].astype(current.dtype)
            if not (self.settings.recording.noisy_resets or _same(others, current[~ended])):
                raise SchemaError(
                    "reset(options={'reset_mask': ...}) changed the observations of envs that had "
                    "not ended. With autoreset disabled, a batched env must reset only those in "
                    "the mask. If it does, and only observes the others anew, pass "
                    "recording=hr.Recording(noisy_resets=True)."
                )
            current[ended] = array[ended]
        self._reset_info = batched(info), ended
        self._read_info.put_batch((self._all,), *self._reset_info)

    def _leaves(self, batch: Any, count: int) -> Arrays:
        fields = self.observation.schema
        return {
            key: self.observation.checked(key, leaf, (count, *fields[key].shape))
            for key, leaf in self.observation.split(batch, "the env").items()
        }

    def _masks_in_infos(self, tracks: Array) -> list[Any] | None:
        infos = self._info, self._reset_info and self._reset_info[0]
        masked = any(MASK in (info or ()) for info in infos)
        return super()._masks_in_infos(tracks) if masked else None

    def _infos(self, tracks: Array) -> list[tuple[InfoColumns, Any, Any]]:
        fresh, was_reset = self._reset_info or ({}, np.zeros(len(tracks), bool))
        return [
            (self._read_info, track, of_env(fresh if was_reset[n] else self._info, n, len(tracks)))
            for n, track in enumerate(tracks.tolist())
        ]


def _same(one: Array, other: Array) -> bool:
    if one.dtype == object:
        return all(map(np.array_equal, one, other))
    return np.array_equal(one, other, equal_nan=True)


def _single_space(env: Any, name: str) -> Any:
    if (space := attribute(env, f"single_{name}_space")) is None:
        raise SchemaError(
            f"The vector env has no single_{name}_space. Set it to the {name} space of one env."
        )
    return space


def _declared_mode(env: Any, settings: EnvSettings) -> str | None:
    """`"next_step"`, `"same_step"`, `"disabled"`, or None if nothing says."""
    mode = autoreset_name(settings.recording.autoreset or _own_mode(env))
    if mode not in (None, "next_step", "same_step", "disabled"):
        raise SchemaError(
            f"The env declares the unknown autoreset mode {mode!r}. {_STATE_THE_MODE}"
        )
    # These workers forget their own reset when asked for one, which wastes no step. With pipes for
    # their observations they don't, and would reset a second time.
    bare = type(env) is gym.vector.AsyncVectorEnv
    if mode == "next_step" and bare and env.shared_memory and env.worker is None:
        return "disabled"
    return mode  # type: ignore[no-any-return]


def _own_mode(env: Any) -> Any:
    """The outermost word on it, as an attribute or in the metadata."""
    stack = list(layers(env))
    # ALE's vector env writes its mode into the metadata that all vector envs inherit.
    unsafe = gym.vector.VectorEnv.metadata if "ale_py.vector_env" in sys.modules else None
    metadata = [getattr(layer, "metadata", None) for layer in stack]
    modes = [
        each.get("autoreset_mode") if each and each is not unsafe else None for each in metadata
    ]
    for layer, mode, inner in zip(stack, modes, [*modes[1:], None], strict=True):
        if own(layer, "autoreset_mode") and layer.autoreset_mode:
            return layer.autoreset_mode
        if mode and mode != inner:
            return mode
    return None


def _prepare_autoresets(env: Any, mode: str | None, settings: EnvSettings) -> None:
    """See that the env's own resets keep final observations and get the options, or refuse it."""
    *_, inner = layers(env)
    if type(inner) is gym.vector.SyncVectorEnv:
        if mode == "same_step" or settings.reset_options is not None:
            inner.envs = [e if type(e) is _Member else _Member(e, settings) for e in inner.envs]
    elif settings.reset_options is not None:
        raise OptionError(
            "reset_options would reach only the first reset of a batched env that resets itself. "
            "Give it autoreset_mode=AutoresetMode.DISABLED, or pass a factory of single envs."
        )
    elif isinstance(inner, gym.vector.AsyncVectorEnv) and mode == "same_step":
        _check_keeps_observations(inner.env_fns[0]())


class _Member(gym.Wrapper[Any, Any, Any, Any]):
    """`SyncVectorEnv` resets an env with no options, and over its uncopied final observation."""

    def __init__(self, env: Any, settings: EnvSettings) -> None:
        super().__init__(env)
        self._options = settings.options

    def reset(self, **arguments: Any) -> Any:
        return self.env.reset(**self._options() | arguments)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        seen, reward, terminated, truncated, info = checked_step(self.env.step(action))
        if terminated or truncated:
            seen, info = copy.deepcopy(seen), copy.copy(info)
        return seen, reward, terminated, truncated, info


def _check_keeps_observations(env: Any) -> None:
    """A worker's reset overwrites a reused array out of reach, so a spare env is asked."""
    with env:
        shape = Shape(env.observation_space, OBSERVATION, True)
        env.reset(seed=0)
        stepped = shape.split(env.step(env.action_space.sample())[0], "the env")
        kept, fresh = copy.deepcopy(stepped), shape.split(env.reset()[0], "the env")
    for key, leaf in stepped.items():
        shared = np.may_share_memory(leaf, fresh[key]) and np.asarray(leaf).flags.writeable
        if shared or not data_equivalence(leaf, kept[key], exact=True):
            raise SchemaError(
                "The envs in the AsyncVectorEnv reuse the array of their observation, so with "
                "same-step autoreset each reset overwrites its final_obs. Return a copy, or use "
                "another autoreset mode."
            )


class _Statistics:
    """Gymnasium's episode statistics or a Monitor, around a vector env or around each of its envs.

    Attributes:
        key: Where in info they report.
        in_members: Whether they are around each env. A wrapper outside them may then end an
            episode that they don't.
    """

    def __init__(self, env: Any) -> None:
        *_, self._inner = layers(env)
        self.in_members = isinstance(self._inner, _LISTS) and self._all_have("episode_returns")
        self._wrapper = statistics_wrapper(env)
        self.present = self.in_members or self._wrapper is not None
        self.key = statistics_key(self._wrapper)
        if self.in_members:
            self._monitors = not self._all_have("_stats_key")
            self.key = "episode" if self._monitors else self._inner.get_attr("_stats_key")[0]

    def _all_have(self, name: str) -> bool:
        return all(self._inner.call("has_wrapper_attr", name))

    def counted(self, place: int) -> tuple[float, int]:
        """The return and length of that env's episode under way."""
        if self.in_members and self._monitors:
            rewards = self._inner.get_attr("rewards")[place]
            return sum(rewards), len(rewards)
        read = self._inner.get_attr if self.in_members else vars(self._wrapper).__getitem__
        return float(np.sum(read("episode_returns")[place])), int(read("episode_lengths")[place])


def _lacks(name: str, info: Any, example: str, what: str) -> MissingKeyError:
    error = missing_key(name, "The info of a vector env with same-step autoreset", info)
    return MissingKeyError(
        f"{error} Have the env give it, {example}, or use another autoreset mode. To store a "
        f"stand-in as an episode's last {what}, pass "
        "recording=hr.Recording(final_fallback='previous') or 'reset'."
    )
