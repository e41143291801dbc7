"""What a write says about episodes, and the keys that are filled in where a dataset lacks them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from headrace.storage.errors import SchemaError, key_name
from headrace.storage.ring import kernels
from headrace.storage.ring.rows import Leaf, Rows
from headrace.storage.ring.tree import masses_of
from headrace.storage.schema import (
    ACTION,
    CARRIERS,
    DONE,
    INDEX,
    IS_INIT,
    OBSERVATION,
    POLICY_VERSION,
    PRIORITY,
    PRIORITY_WEIGHT,
    REWARD,
    TERMINATED,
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
_NO_POLICY = Leaf.dense(np.broadcast_to(np.int64(-1), (2, 2)))  # Every row lies at one address.


@dataclass(slots=True)
class Prepared:
    """Rows as the buffer will store them, and what was read from them first.

    Attributes:
        flags: Each row's ENDS and TERMINATES bits.
        ids: The episode ids that the caller gave, if any.
        masses: The masses of the priorities that the caller gave, if any.
        blanks: Added keys whose values depend on how the rows chain up.
    """

    rows: Rows
    flags: Array
    ids: Array | None
    masses: Array | None
    blanks: list[Key]


def episode_flags(rows: Rows) -> Array:
    """The ENDS and TERMINATES bits."""
    leaves = [rows.leaves.get(key) for key in _FLAGS]
    for place, leaf in enumerate(leaves):
        if leaf and leaf.field.dtype != "bool":
            leaves[place] = leaf.converted(Field(leaf.field.shape, "bool"))
    plan = [(*leaf.place, 0, 0, leaf.field.nbytes) if leaf else (0,) * 8 for leaf in leaves]
    flags = np.zeros(len(rows), np.uint8)
    if any(leaves):
        kernels.read_flags(np.array(plan), rows.grid[1], flags)
    return flags


def prepare(
    given: Rows, alpha: float | None, store_keys: Collection[Key] | None, flags: Array | None = None
) -> Prepared:
    """Read the bookkeeping, fill in what transitions lack, and narrow to `store_keys`."""
    rows = Rows(dict(given.leaves), given.grid, given.timed)
    flags = episode_flags(rows) if flags is None else flags
    ids = _numbers(rows, TRAJ_IDS, "iu").astype(np.int64) if TRAJ_IDS in rows.leaves else None
    masses = None
    if alpha is not None and PRIORITY in rows.leaves:
        masses = masses_of(_numbers(rows, PRIORITY, "biuf"), alpha)
        del rows.leaves[PRIORITY]
    blanks = _fill(rows, flags) if _is_transition(rows) else []
    if store_keys is not None:
        rows.leaves = {key: rows.leaves[key] for key in narrow(rows.schema, store_keys)}
    check_unreserved(rows.leaves, alpha)
    return Prepared(rows, flags, ids, masses, [key for key in blanks if key in rows.leaves])


def check_unreserved(keys: Collection[Key], alpha: float | None) -> None:
    if not keys:
        raise SchemaError("The rows have no key to store.")
    for key in (INDEX,) if alpha is None else (INDEX, PRIORITY_WEIGHT):
        if key in keys:
            raise SchemaError(
                f"Samples carry their own {key_name(key)}, so it can't be stored. Rename it, or "
                f"drop it with data.exclude({key_name(key)})."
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


def _fill(rows: Rows, flags: Array) -> list[Key]:
    # With no flag at all, where episodes end is unknown, and nothing is made up.
    if present := [rows.leaves[key].field for key in _FLAGS if key in rows.leaves]:
        for key in _FLAGS:
            if key not in rows.leaves:
                ended = {DONE: flags > 0, TERMINATED: flags > kernels.ENDS}
                values = ended.get(key, flags == kernels.ENDS)
                rows.put(key, values, Field(present[0].shape, "bool"))
    if POLICY_VERSION not in rows.leaves:
        rows.leaves[POLICY_VERSION] = Leaf(_ID, rows.grid, _NO_POLICY.place, _NO_POLICY)
    blanks = [key for key in (IS_INIT, TRAJ_IDS) if key not in rows.leaves]
    for key in blanks:
        rows.put(key, None, _FLAG if key == IS_INIT else _ID)
    return blanks
