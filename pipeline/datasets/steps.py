"""Reading the steps that a description names. Every format's values are checked here.

Invariant: no row joins two episodes, and no flag or next observation is made up. Where a dataset
contradicts itself or the caller, it is refused. Each array is read once, from first row to last.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from headrace.datasets.dataset import EPISODE_KEYS, NEXT_OBSERVATION, Dataset, LoadOptions, Span
from headrace.datasets.files import SavedArray
from headrace.storage.errors import DatasetError, key_name
from headrace.storage.schema import (
    ACTION,
    CARRIERS,
    DONE,
    DTYPES,
    IS_INIT,
    OBSERVATION,
    POLICY_VERSION,
    REWARD,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    Array,
    Arrays,
    Field,
    Key,
    Schema,
    under,
)

_CHUNK_BYTES, _CHUNK_ROWS = 8 << 20, 1 << 16
_END_MARKS = [TRUNCATED, DONE, IS_INIT, TRAJ_IDS]

# Bits that say where a row lies in its span. They travel with a chunk under a key of no row.
_PLACE: Key = ()
_STARTS, _LAST, _UNFINISHED = 1, 2, 4


def chunk_rows(row_bytes: int) -> int:
    """Few enough for bounded memory, and enough that a chunk's fixed costs don't count."""
    return max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // max(row_bytes, 1)))


def read_steps(dataset: Dataset, options: LoadOptions, most_rows: int) -> Iterator[Arrays]:
    """All steps in chunks, with the keys of collected rows. Episodes are numbered from 0."""
    columns = {key: _ArrayReader.of(key, dataset, options) for key in dataset.names}
    observed = [key for key in columns if under(key, OBSERVATION)]
    if dataset.saves_next:
        _check_next_observations({key: column.field for key, column in columns.items()})
    row_bytes = sum(column.field.nbytes for column in columns.values())
    row_bytes += sum(columns[key].field.nbytes for key in observed if not dataset.saves_next)
    chunks = _chunks(dataset, columns, min(most_rows, chunk_rows(row_bytes)))
    episodes = _EpisodeMarker(dataset, options, observed)
    chunks = itertools.starmap(episodes.mark, _with_following(chunks))
    if dataset.derives_next(options):
        chunks = (_take_next(*pair, observed) for pair in _with_following(chunks))
    for chunk in chunks:
        if count := len(chunk[IS_INIT]):
            chunk[DONE] = chunk[TERMINATED] | chunk[TRUNCATED]
            chunk.setdefault(POLICY_VERSION, np.broadcast_to(np.int64(-1), count))
            if options.next_observations is False:
                chunk = {key: chunk[key] for key in chunk if not under(key, NEXT_OBSERVATION)}
            yield chunk


@dataclass(frozen=True)
class _ArrayReader:
    """Gives a saved array the shape and type of its key. No value changes, but by rounding."""

    name: str
    field: Field
    one_more: bool
    allow_nan: bool

    @classmethod
    def of(cls, key: Key, dataset: Dataset, options: LoadOptions) -> "_ArrayReader":
        name = dataset.names[key]
        saved = dataset.arrays[name]
        given = Field(saved.shape[1:], "text" if _is_text(saved.dtype) else saved.dtype.name)
        if not saved.shape or given.dtype not in (*DTYPES, "text") or saved.dtype.kind == "c":
            held = "pickled objects" if saved.dtype.kind == "O" else saved.dtype
            raise DatasetError(
                f"{name!r} holds {held} in the shape {list(saved.shape)}, but it must have real "
                "numbers or text, a row for each step. Nothing is unpickled: save plain arrays, "
                f"or leave it out with keys={{{name!r}: None}}."
            )
        field = _as_collected(key, dataset.declared.get(name, given))
        if key not in EPISODE_KEYS:
            field = options.stored.get(key, field)
        convertible = field.dtype not in CARRIERS and field.variable == given.variable
        if not convertible or _squeezed(given.shape) != _squeezed(field.shape):
            raise DatasetError(
                f"a row of {name!r} is {given}, but {key_name(key)} must be {field}, as a flag, "
                "or in this buffer, or by the dataset's own metadata."
            )
        return cls(name, field, name in dataset.one_more, options.allow_nan)

    def read(self, saved: SavedArray, start: int, stop: int, prefix: str) -> Array:
        given = array = saved[start:stop]
        if given.size != len(given) * math.prod(self.field.shape):
            raise DatasetError(
                f"the rows of {prefix + self.name!r} differ in shape from the first."
            )
        if self.field.variable:
            return self._text(given, prefix).reshape(len(given), *self.field.shape)
        kind, wrong = self.field.numpy.kind, None
        if given.dtype != self.field.numpy:
            with np.errstate(all="ignore"):
                array = given.astype(self.field.numpy)
            if kind != "f":
                wrong = array != given
        if kind == "f" and not np.isfinite(array).all():
            wrong = ~np.isfinite(array) & (np.isfinite(given) | (not self.allow_nan))
        if wrong is not None and wrong.any():
            place = tuple(np.argwhere(wrong)[0])
            wanted = "0 or 1" if kind == "b" else f"a number that {self.field.dtype} can hold"
            remedy = "Mend or remove that step"
            if kind == "f" and not np.isfinite(given[place]):
                remedy += ", or pass allow_nan=True"
            raise DatasetError(
                f"{prefix + self.name!r} has {given[place]} in row {start + place[0]:,}, where it "
                f"needs {wanted}. {remedy}."
            )
        return array.reshape(len(array), *self.field.shape)

    def _text(self, given: Array, prefix: str) -> Array:
        if given.dtype.kind == "U":
            return given.astype(object)
        try:
            return np.strings.decode(given.astype(bytes), "utf-8").astype(object)
        except UnicodeDecodeError:
            raise DatasetError(
                f"{prefix + self.name!r} holds bytes that aren't UTF-8. Save it as UTF-8, or leave "
                f"it out with keys={{{self.name!r}: None}}."
            ) from None


def _is_text(dtype: np.dtype[np.generic]) -> bool:
    hdf5: Mapping[str, object] = dtype.metadata or {}
    return dtype.kind in "SU" or hdf5.get("vlen") in (str, bytes)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return () if shape == (1,) else shape


def _as_collected(key: Key, given: Field) -> Field:
    if key in EPISODE_KEYS:
        return Field((), "int64") if key == TRAJ_IDS else Field((1,), "bool")
    if key == REWARD:
        return Field(given.shape or (1,), "float32")
    if not given.shape and given.numpy.kind in "iu":
        return Field((), "int64")
    return Field(given.shape, "float32") if given.dtype == "float64" else given


def _check_next_observations(fields: Schema) -> None:
    following = {key[1:]: field for key, field in fields.items() if under(key, NEXT_OBSERVATION)}
    for key in [*following, *(key for key in fields if under(key, OBSERVATION))]:
        if fields.get(key) != following.get(key):
            raise DatasetError(
                f"{key_name(key)} is {fields.get(key, 'absent')}, but its next observation is "
                f"{following.get(key, 'absent')}. Save both alike, or leave both out with keys=."
            )


def _chunks(dataset: Dataset, columns: dict[Key, _ArrayReader], rows: int) -> Iterator[Arrays]:
    """At most `rows` steps at a time. Short spans share a chunk."""
    pieces: list[Arrays] = []
    held = total = 0
    for span in dataset.spans():
        for piece in _pieces(span, columns, rows):
            count = len(piece[_PLACE])
            if held + count > rows:
                yield _joined(pieces)
                pieces, held = [], 0
            pieces.append(piece)
            held, total = held + count, total + count
    if total != dataset.steps:
        raise DatasetError(f"its metadata counts {dataset.steps:,} steps, but it has {total:,}.")
    if pieces:
        yield _joined(pieces)


def _pieces(span: Span, columns: dict[Key, _ArrayReader], rows: int) -> Iterator[Arrays]:
    arrays = {key: span.array(column.name) for key, column in columns.items()}
    counted = REWARD if REWARD in columns else next(key for key in columns if under(key, ACTION))
    steps = arrays[counted].shape[0]
    for key, column in columns.items():
        if (length := arrays[key].shape[0]) != steps + column.one_more:
            relation = "one more than" if column.one_more else "as many as"
            raise DatasetError(
                f"{span.prefix + column.name!r} has {length:,} rows, but needs "
                f"{steps + column.one_more:,}: {relation} {columns[counted].name!r}."
            )
    latest: Arrays = {}  # The last row that was read of each array that has one more.
    for start in range(0, steps, rows):
        stop = min(start + rows, steps)
        place = np.zeros(stop - start, np.uint8)
        if start == 0 and span.has_start:
            place[0] = _STARTS
        if stop == steps:
            place[-1] |= _LAST if span.has_end else _LAST | _UNFINISHED
        piece = {_PLACE: place}
        for key, column in columns.items():
            if not column.one_more:
                piece[key] = column.read(arrays[key], start, stop, span.prefix)
                continue
            array = column.read(arrays[key], start + 1 if start else 0, stop + 1, span.prefix)
            if start:
                array = np.concatenate([latest[key], array])
            latest[key] = array[-1:]
            piece[key] = array[1:] if key[0] == "next" else array[:-1]
            if under(key, OBSERVATION):
                piece["next", *key] = array[1:]
        yield piece


def _joined(pieces: list[Arrays]) -> Arrays:
    if len(pieces) == 1:
        return pieces[0]
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


def _with_following(chunks: Iterator[Arrays]) -> Iterator[tuple[Arrays, Arrays]]:
    """Each chunk with the row that follows it. The last chunk's own last row stands in."""
    chunk = next(chunks, None)
    while chunk is not None:
        later = next(chunks, None)
        source, row = (chunk, slice(-1, None)) if later is None else (later, slice(1))
        yield chunk, {key: array[row] for key, array in source.items()}
        chunk = later


def _ahead(chunk: Arrays, following: Arrays, key: Key) -> Array:
    """Each row's successor."""
    return np.concatenate([chunk[key][1:], following[key]])


def unequal_rows(one: Array, other: Array) -> Array:
    """The numbers of the rows in which two arrays of one shape and type differ."""
    if not one.size:
        return np.empty(0, np.int64)
    if one.dtype == object:
        return np.flatnonzero((one != other).reshape(len(one), -1).any(1))
    # As the widest integers that fit a row: it is quicker, and NaN equals itself.
    word = f"u{math.gcd(one[0].nbytes, 8)}"
    one, other = (np.ascontiguousarray(a).reshape(len(a), -1).view(word) for a in (one, other))
    if one.shape[1] > 64:
        return np.flatnonzero((one != other).any(1))
    return np.flatnonzero(one != other) // one.shape[1]


class _EpisodeMarker:
    """Turns whatever marks a dataset's episodes into the flags and ids of collected rows."""

    def __init__(self, dataset: Dataset, options: LoadOptions, observed: list[Key]) -> None:
        self._dataset, self._limit, self._observed = dataset, options.max_episode_steps, observed
        self._checks_finals = dataset.saves_next and options.next_observations is None
        self._row = 0  # The number of the next chunk's first row.
        self._episode = self._age = 0  # That row's episode, and its steps before that row.
        self._ended_ids: set[int] = set()

    def mark(self, chunk: Arrays, following: Arrays) -> Arrays:
        dataset, place = self._dataset, chunk.pop(_PLACE)
        unset, last = np.zeros(len(place), bool), place & _LAST != 0
        terminated, timed_out, done = (
            chunk[key][:, 0] if key in chunk else unset for key in (TERMINATED, TRUNCATED, DONE)
        )
        if dataset.names.get(TERMINATED) in dataset.lasting:
            terminated = terminated & last
        if dataset.names.get(DONE) in dataset.lasting:
            done = done & last
        done = done | self._before_starts(chunk, following)
        ends = terminated | timed_out | done | last
        breaks = self._breaks(chunk, following, ends) if dataset.saves_next else unset
        at_limit = self._at_limit(ends | breaks, self._limit) if self._limit else unset
        if REWARD in chunk and not chunk.keys() & set(EPISODE_KEYS):
            self._refuse_unknown_outcomes(breaks & ~at_limit & ~last)
        ends, done = ends | breaks | at_limit, done & ~at_limit
        if self._checks_finals:
            self._refuse_resets(chunk, np.flatnonzero(ends & ~breaks & ~last))
        if TERMINATED not in chunk and (self._limit or TRUNCATED in chunk):
            terminated = done & ~timed_out
        truncated = (timed_out | ends & ~terminated) & (place & _UNFINISHED == 0)
        starts = np.append(self._age == 0, ends[:-1])
        is_init = place & _STARTS != 0 if dataset.episodic else starts
        if IS_INIT in chunk and self._row == 0:  # The file may begin in mid-episode.
            is_init[0] = chunk[IS_INIT][0, 0]
        chunk[TERMINATED], chunk[TRUNCATED] = terminated[:, None], truncated[:, None]
        chunk[IS_INIT], chunk[TRAJ_IDS] = is_init[:, None], self._number(ends)
        return chunk

    def _before_starts(self, chunk: Arrays, following: Arrays) -> Array:
        """The rows after which the dataset's `is_init` or episode ids begin another episode."""
        found = np.zeros(len(chunk[self._observed[0]]), bool)
        if IS_INIT in chunk:
            found |= _ahead(chunk, following, IS_INIT)[:, 0]
        if TRAJ_IDS in chunk:
            later = _ahead(chunk, following, TRAJ_IDS)
            found |= (changes := later != chunk[TRAJ_IDS])
            for row in np.flatnonzero(changes):
                self._ended_ids.add(int(chunk[TRAJ_IDS][row]))
                if later[row] in self._ended_ids:
                    raise DatasetError(
                        f"{self._dataset.names[TRAJ_IDS]!r} returns to episode {later[row]} in row "
                        f"{self._row + row + 1:,}. Sort the rows by episode, and then by time."
                    )
        if self._row + len(found) == self._dataset.steps:
            found[-1] = False
        return found

    def _breaks(self, chunk: Arrays, following: Arrays, ends: Array) -> Array:
        """The rows whose next observation isn't the following row's observation."""
        breaks = np.zeros(len(ends), bool)
        for key in self._observed:
            before, after = chunk[key], chunk["next", *key]
            breaks[unequal_rows(after[:-1], before[1:])] = True
            breaks[-1] |= len(unequal_rows(after[-1:], following[key])) > 0
        if self._dataset.marks_all_ends and (unmarked := np.flatnonzero(breaks & ~ends)).size:
            remedy = (
                f"To end an episode at each such row, pass keys={self._leaving_out(_END_MARKS)}."
            )
            if self._dataset.episodic:
                remedy = f"To do without them, pass keys={self._leaving_out([NEXT_OBSERVATION])}."
            raise DatasetError(
                f"row {self._row + unmarked[0]:,} ends no episode, but its next observation isn't "
                "the following row's observation: steps are missing, shuffled, or of several envs "
                f"in turn. {remedy}"
            )
        return breaks

    def _at_limit(self, ends: Array, limit: int) -> Array:
        """The rows at which an episode reaches `max_episode_steps`."""
        rows = np.arange(len(ends))
        firsts = np.maximum.accumulate(np.append(-self._age, np.where(ends, rows + 1, -self._age)))
        ages = rows - firsts[:-1] + 1
        if not self._dataset.marks_all_ends:
            return np.asarray(ages % limit == 0)
        if ages.max() > limit:
            marks = self._leaving_out(_END_MARKS)
            remedy = "" if self._dataset.episodic else f" To cut it there, pass keys={marks}."
            raise DatasetError(
                f"the episode of row {self._row + np.argmax(ages > limit):,} is longer than "
                f"max_episode_steps={limit}. Pass the limit that it was recorded with.{remedy}"
            )
        return np.asarray(ends & (ages == limit))

    def _number(self, ends: Array) -> Array:
        """Each row's episode. Moves on to the next chunk."""
        stops = np.flatnonzero(ends) + 1
        lengths = np.diff(stops, prepend=0, append=len(ends))
        episodes = np.repeat(self._episode + np.arange(len(lengths)), lengths)
        self._age = int(lengths[-1]) if len(stops) else self._age + len(ends)
        self._episode += len(stops)
        self._row += len(ends)
        return episodes

    def _refuse_unknown_outcomes(self, unexplained: Array) -> None:
        """A learner needs to know whether to bootstrap, which a break alone doesn't show."""
        if unexplained.any():
            raise DatasetError(
                f"the observations break off after row {self._row + np.argmax(unexplained):,}, "
                "but it has no 'terminals' to show whether that episode terminated. Give an array "
                f"the key {key_name(TERMINATED)}, or if the env never terminates, pass its limit "
                "as max_episode_steps=."
            )

    def _refuse_resets(self, chunk: Arrays, joined: Array) -> None:
        """`joined` are the last rows of episodes that lead to the following episode's first.

        A vector env's log has its resets there, and an env with few states may get there by
        chance. Only the caller knows which. A row that repeats its own observation leads nowhere.
        """
        for key in self._observed:
            if len(moved := unequal_rows(chunk["next", *key][joined], chunk[key][joined])):
                raise DatasetError(
                    f"row {self._row + joined[moved[0]]:,} ends an episode with the following "
                    "episode's first observation. If it holds resets in place of final "
                    f"observations, pass keys={self._leaving_out([NEXT_OBSERVATION])} to do "
                    "without them. If they are the true ones, pass next_observations=True."
                )

    def _leaving_out(self, roots: list[Key]) -> dict[str, None]:
        """The `keys` that leave these keys' arrays unread."""
        names = self._dataset.names
        return {names[key]: None for key in names if any(under(key, root) for root in roots)}


def _take_next(chunk: Arrays, following: Arrays, observed: list[Key]) -> Arrays:
    """Take next observations from the following rows.

    That of a truncated step is unknown, and a learner would bootstrap from it, so the episode
    ends one step sooner. That of a terminated step isn't used, so its own stands in.
    """
    terminated = chunk[TERMINATED]
    kept = np.flatnonzero(terminated | ~chunk[TRUNCATED])
    next_is_lost = _ahead(chunk, following, TRUNCATED) & ~_ahead(chunk, following, TERMINATED)
    rows = chunk | {TRUNCATED: chunk[TRUNCATED] | next_is_lost & ~terminated}
    rows = {key: array.take(kept, 0) for key, array in rows.items()}
    sources = kept + ~terminated[kept, 0]
    for key in observed:
        rows["next", *key] = chunk[key].take(sources, 0, mode="clip")
        if len(sources) and sources[-1] == len(terminated):
            rows["next", *key][-1:] = following[key]
    return rows
