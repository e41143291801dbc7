"""The description of a dataset: which array is which key, and where its episodes end.

A DatasetError that is raised while reading holds the end of a sentence, which `load` completes.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.datasets.files import SavedArray
from headrace.storage.errors import DatasetError, key_name
from headrace.storage.schema import (
    ACTION,
    DONE,
    IS_INIT,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    Field,
    Key,
    Schema,
    check_keys,
    under,
)

NEXT_OBSERVATION: Key = ("next", *OBSERVATION)
USUAL_NAMES = {
    "observations": OBSERVATION,
    "next_observations": NEXT_OBSERVATION,
    "actions": ACTION,
    "rewards": REWARD,
    "terminals": TERMINATED,
    "terminations": TERMINATED,
    "timeouts": TRUNCATED,
    "truncations": TRUNCATED,
}
EPISODE_KEYS = (TERMINATED, TRUNCATED, DONE, IS_INIT, TRAJ_IDS)
LIMIT_ADVICE = (
    "max_episode_steps=: the env's limit, or if it had none, any number above the longest episode."
)


@dataclass(frozen=True)
class LoadOptions:
    """What the caller of `load` said, and what the buffer stores.

    Attributes:
        keys: The key for an array or a group, by its name. None leaves it unread.
        stored: The buffer's schema, which is empty before its first write.
        needs_next: The buffer is compact, or stores next observations.
    """

    keys: Mapping[str, Key | None]
    max_episode_steps: int | None
    stored: Schema
    allow_nan: bool = False
    split: str | None = None
    next_observations: bool | None = None
    needs_next: bool = False

    @property
    def wants_next(self) -> bool:
        """Whether the caller, or else the buffer, asks for next observations."""
        return self.needs_next if self.next_observations is None else self.next_observations


@dataclass(frozen=True)
class Span:
    """Arrays of consecutive steps: one episode, or all of a file that has its episodes end to end.

    Attributes:
        prefix: Goes before an array's name in messages, as in `"episode_3/"`.
        has_start: Its first step is the first of an episode.
        has_end: Its last step is the last of one.
    """

    arrays: Mapping[str, SavedArray]
    prefix: str = ""
    has_start: bool = True
    has_end: bool = True

    def array(self, name: str) -> SavedArray:
        try:
            return self.arrays[name]
        except KeyError:
            raise DatasetError(
                f"it has no {self.prefix + name!r}, but every episode needs the same arrays. "
                f"Leave it out with keys={{{name!r}: None}}."
            ) from None


@dataclass(frozen=True)
class Dataset:
    """An open dataset.

    Attributes:
        arrays: All of the first span's, read or not.
        names: The array that each key is read from.
        spans: Opens them in order, each time that it is called.
        episodic: Each span is one episode. Otherwise arrays of `EPISODE_KEYS` mark the ends.
        one_more: The arrays that have a row for the reset, and then one after each step.
        declared: The shapes and types that its metadata states, by the arrays' names.
        lasting: Flags that may be set before an episode's last step too, where they don't count.
        for_imitation: Its users want every action, rather than next observations that it lacks.
    """

    format: str
    steps: int
    arrays: Mapping[str, SavedArray]
    names: Mapping[Key, str]
    spans: Callable[[], Iterable[Span]]
    episodic: bool = True
    one_more: Collection[str] = ()
    declared: Mapping[str, Field] = field(default_factory=dict)
    lasting: Collection[str] = ()
    for_imitation: bool = False

    @property
    def marks_all_ends(self) -> bool:
        """Whether it says where each episode ends, at a time limit too."""
        keys = self.names.keys()
        return (
            self.episodic
            or bool(keys & {TRUNCATED, IS_INIT, TRAJ_IDS})
            or keys >= {DONE, TERMINATED}
        )

    @property
    def saves_next(self) -> bool:
        """Whether it has arrays of next observations."""
        return any(under(key, NEXT_OBSERVATION) for key in self.names)

    def derives_next(self, options: LoadOptions) -> bool:
        """Whether next observations are taken from the following rows, which can cost a row."""
        observed = (name for key, name in self.names.items() if under(key, OBSERVATION))
        if self.saves_next or any(name in self.one_more for name in observed):
            return False
        return options.wants_next or (options.next_observations is None and not self.for_imitation)

    def unread(self) -> list[str]:
        return sorted(set(self.arrays) - set(self.names.values()))

    def summary(self, options: LoadOptions) -> str:
        """The description in one line."""
        read = [f"{name!r} as {key_name(key)}" for key, name in self.names.items()]
        ends = [repr(self.names[key]) for key in EPISODE_KEYS if key in self.names]
        if self.episodic:
            ends = ["the ends of the saved episodes"]
        elif not self.marks_all_ends:
            ends += ["breaks in the observations"] if self.saves_next else []
            ends += [f"{options.max_episode_steps:,} steps"] if options.max_episode_steps else []
        parts = [self.format, ", ".join(read), f"episodes end at {' and '.join(ends)}"]
        if self.derives_next(options):
            parts.append("next observations are the following rows'")
        if unread := self.unread():
            parts.append(f"unread: {listing(unread)}")
        return "; ".join(parts)


def choose_arrays(
    arrays: Collection[str], usual: Mapping[str, Key], keys: Mapping[str, Key | None]
) -> dict[Key, str]:
    """The name of each key's array, by a format's `usual` names and the caller's `keys`.

    A group's name stands for all that is in it, and the longest name that fits wins.
    """
    for name in keys:
        if not any(is_within(other, name) for other in arrays):
            raise DatasetError(
                f"keys names {name!r}, which isn't among its arrays: {listing(arrays)}. keys maps "
                "names in the file to keys of a row, as in keys={'obs': 'observation'}."
            )
    wanted = {name: key for name, key in usual.items() if key not in keys.values()} | dict(keys)
    chosen: dict[Key, str] = {}
    for name in arrays:
        group = max((group for group in wanted if is_within(name, group)), key=len, default="")
        if (root := wanted.get(group)) is None:
            continue
        key = root + nested_key(name.removeprefix(group))
        if key in chosen:
            raise DatasetError(
                f"both {chosen[key]!r} and {name!r} would be {key_name(key)}. Choose with keys=."
            )
        chosen[key] = name
    check_keys(chosen)
    for root in (OBSERVATION, ACTION):
        if not any(under(key, root) for key in chosen):
            expected = next((name for name, key in usual.items() if under(key, root)), root[0])
            raise DatasetError(
                f"it has no {expected!r}. Its arrays are {listing(arrays)}. If one of them is "
                f"that, say so with keys={{'its name': {key_name(root)}}}."
            )
    return chosen


def check_outcomes_are_known(names: Mapping[Key, str], options: LoadOptions) -> None:
    """Refuse rewards whose episodes may have ended in either way, as a learner needs to know."""
    marks = [names[key] for key in (DONE, IS_INIT, TRAJ_IDS) if key in names]
    known = options.max_episode_steps or names.keys() & {TERMINATED, TRUNCATED}
    if marks and REWARD in names and not known:
        raise DatasetError(
            f"{marks[0]!r} shows where episodes end, but not whether they terminated or met a "
            f"time limit. Give an array the key {key_name(TERMINATED)}, or pass {LIMIT_ADVICE}"
        )


def choose_split(splits: Mapping[str, Any], name: str) -> Any:
    if name not in list(splits):
        raise DatasetError(f"it has no split {name!r}. Its splits are: {listing(splits)}.")
    return splits[name]


def is_within(name: str, group: str) -> bool:
    return name == group or name.startswith(group + "/")


def nested_key(path: str) -> Key:
    """The levels of a path within a group. Minari calls a Tuple's members `_index_0` and so on."""
    return tuple(level.removeprefix("_index_") for level in path.split("/") if level)


def listing(names: Collection[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:30])) or "none"
    return shown + ", ..." if len(names) > 30 else shown
