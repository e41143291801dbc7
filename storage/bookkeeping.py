"""What a write says about episodes, and the keys that are filled in where a dataset lacks them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from headrace.storage.errors import SchemaError, key_name, missing_key
from headrace.storage.ring import kernels
from headrace.storage.ring.priorities import masses_of
from headrace.storage.ring.rows import Leaf, Rows
from headrace.storage.schema import (
    ACTION,
    CARRIERS,
    DONE,
    ENDS,
    INDEX,
    IS_INIT,
    OBSERVATION,
    POLICY_VERSION,
    PRIORITY,
    PRIORITY_WEIGHT,
    REWARD,
    TERMINATED,
    TERMINATES,
    TRAJ_IDS,
    TRUNCATED,
    Array,
    Field,
    Key,
    Schema,
    check_fits,
    narrow,
)

_FLAG, _ID = Field((1,), "bool"), Field((), "int64")
_FLAGS = (DONE, TERMINATED, TRUNCATED)
_ORIGINS = (POLICY_VERSION, IS_INIT, TRAJ_IDS)
FILLED = {*_FLAGS, *_ORIGINS}  # The keys that transitions get if they lack them.
_NO_POLICY = Leaf.dense(np.broadcast_to(np.int64(-1), (2, 2)))  # Every row lies at one address.


@dataclass(frozen=True)
class Continuity:
    """What a collector states about the rows of a `[time, envs]` rollout, in that order.

    Attributes:
        tracks: Whose step each row is: an env's, or one of its players'.
        steps: How many steps that track had before it, stored or not.
    """

    tracks: Array
    steps: Array


@dataclass(slots=True)
class Prepared:
    """Rows as the buffer will store them, and what was read from them first.

    Attributes:
        flags: Each row's ENDS, TERMINATES and SKIP bits.
        episode_ids: The ids that the caller gave, if any.
        masses: The masses of the priorities that the caller gave, if any.
        is_init: That key as the caller gave it, whether or not it is stored.
        same_envs: The caller says that the rows go on from the envs of its last write.
        blanks: Added keys whose values depend on how the rows chain up.
        stored: Whether the write has been carried out.
    """

    rows: Rows
    flags: Array
    episode_ids: Array | None = None
    masses: Array | None = None
    is_init: Leaf | None = None
    same_envs: bool = False
    blanks: Collection[Key] = ()
    continuity: Continuity | None = None
    stored: bool = False


def episode_flags(rows: Rows) -> Array:
    """The ENDS and TERMINATES bits."""
    leaves = [rows.leaves.get(key) for key in _FLAGS]
    for place, leaf in enumerate(leaves):
        if leaf and leaf.field.dtype != "bool":
            leaves[place] = leaf.converted(Field(leaf.field.shape, "bool"))
    plan = [(*leaf.place, 0, 0, leaf.field.nbytes) if leaf else (0,) * 8 for leaf in leaves]
    flags = np.zeros(len(rows), np.uint8)
    if any(leaves) and len(flags):
        kernels.read_flags(np.array(plan), rows.grid[1], flags)
    return flags


def episode_ids(rows: Rows) -> Array | None:
    return _numbers(rows, TRAJ_IDS, "iu").astype(np.int64) if TRAJ_IDS in rows.leaves else None


def prepare(
    given: Rows,
    alpha: float | None,
    store_keys: Collection[Key] | None,
    schema: Schema | None,
    *,
    flags: Array | None = None,
    collected: bool = False,
) -> Prepared:
    """Read the bookkeeping, fill in what transitions lack, and narrow to `store_keys`.

    Args:
        schema: The buffer's, if it has one. No key beyond it is filled in.
        flags: Each row's bits, if the caller knows them better than the rows do.
        collected: The rows are a collector's, so where their episodes begin can't be told here.
    """
    rows = Rows(dict(given.leaves), given.grid, given.timed)
    data = Prepared(rows, episode_flags(rows) if flags is None else flags)
    data.is_init = rows.leaves.get(IS_INIT)
    if not collected:  # `postprocess` may have dropped steps.
        data.episode_ids = episode_ids(rows)
    if alpha is not None and PRIORITY in rows.leaves:
        data.masses = masses_in(rows, alpha)
        del rows.leaves[PRIORITY]
    if _is_transition(rows):
        lacking = [key for key in _FLAGS + _ORIGINS * (not collected) if key not in rows.leaves]
        _fill(data, lacking if schema is None else [key for key in lacking if key in schema])
    if store_keys is not None:
        rows.leaves = {key: rows.leaves[key] for key in storable(rows.schema, alpha, store_keys)}
        data.blanks = [key for key in data.blanks if key in rows.leaves]
    check_unreserved(rows.leaves, alpha)
    return data


def masses_in(rows: Rows, alpha: float) -> Array:
    """The masses of the rows' `priority` key."""
    return masses_of(_numbers(rows, PRIORITY, "biuf"), alpha)


def storable(schema: Schema, alpha: float | None, store_keys: Collection[Key] | None) -> Schema:
    """What a buffer with these options would store of such rows."""
    own = {key: field for key, field in schema.items() if alpha is None or key != PRIORITY}
    if store_keys is not None and alpha is not None:
        store_keys = [key for key in store_keys if key != PRIORITY]
    check_unreserved(own := narrow(own, store_keys), alpha)
    return own


def check_unreserved(keys: Collection[Key], alpha: float | None) -> None:
    if not keys:
        raise SchemaError("The rows have no key to store.")
    for key in (INDEX,) if alpha is None else (INDEX, PRIORITY_WEIGHT):
        if key in keys:
            raise SchemaError(
                f"Samples carry their own {key_name(key)}, so it can't be stored. Rename it, or "
                f"drop it with data.exclude({key_name(key)})."
            )


def check_versioned(schema: Schema) -> None:
    """Refuse rows whose staleness can't be told."""
    if (field := schema.get(POLICY_VERSION)) is None:
        raise missing_key(POLICY_VERSION, "max_staleness", schema)
    if not isinstance(field, Field) or field.shape not in ((), (1,)) or "int" not in field.dtype:
        raise SchemaError(
            f"max_staleness needs 'policy_version' as one integer a row, not {field}."
        )


def conform(rows: Rows, schema: Schema) -> None:
    """Refuse rows that don't fit the schema, and widen the types that are narrower."""
    if (given := rows.schema) != schema:
        check_fits(given, schema)
        for key, field in schema.items():
            if given[key] != field:
                rows.leaves[key] = rows.leaves[key].converted(field)


def _numbers(rows: Rows, key: Key, kinds: str) -> Array:
    field = rows.leaves[key].field
    if field.shape not in ((), (1,)) or field.numpy.kind not in kinds or field.dtype in CARRIERS:
        wanted = "number" if "f" in kinds else "integer"
        raise SchemaError(f"{key_name(key)} must be one {wanted} a row, not {field}.")
    return rows.leaves[key].flat().reshape(-1)


def _is_transition(rows: Rows) -> bool:
    return REWARD in rows.leaves and {key[:1] for key in rows.leaves} >= {OBSERVATION, ACTION}


def _fill(data: Prepared, keys: Collection[Key]) -> None:
    rows, flags = data.rows, data.flags
    present = [rows.leaves[key].field for key in _FLAGS if key in rows.leaves]
    for key in keys:
        if key == POLICY_VERSION:
            rows.leaves[key] = Leaf(_ID, rows.grid, _NO_POLICY.place, _NO_POLICY)
        elif key in _ORIGINS:
            rows.put(key, None, _FLAG if key == IS_INIT else _ID)
            data.blanks = [*data.blanks, key]
        elif present:  # With no flag at all, where episodes end is unknown, and none is made up.
            ended = {DONE: flags & ENDS, TERMINATED: flags & TERMINATES}.get(key, flags == ENDS)
            rows.put(key, ended, Field(present[0].shape, "bool"))
