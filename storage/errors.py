"""Headrace's errors. Each also derives from the built-in that a caller would catch."""

from collections.abc import Iterable


class HeadraceError(Exception):
    """The base of every error that Headrace raises."""


class OptionError(HeadraceError, ValueError):
    """An option or argument has a value that can't work."""


class UnknownOptionError(OptionError, TypeError):
    """A call has no keyword argument of that name."""


class SchemaError(HeadraceError, ValueError):
    """Data doesn't have the keys, shapes, types or values that it must have."""


class MissingKeyError(SchemaError, KeyError):
    """A key that something needs is absent."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes.


class EvictedError(HeadraceError, IndexError):
    """An index names a row that the buffer no longer holds, or never did."""


class CapacityError(HeadraceError, MemoryError, ValueError):
    """A buffer needs more memory than the machine, the container or the GPU has free."""


class DiskError(HeadraceError, OSError):
    """A folder can't be written, or its disk is full."""


class DeviceError(HeadraceError, ValueError, RuntimeError):
    """A GPU is absent or refused a request."""


class CheckpointError(HeadraceError, ValueError):
    """A checkpoint is damaged, too new, or not a checkpoint."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the path."""


class DatasetError(HeadraceError, ValueError):
    """A dataset is damaged, ambiguous or not a dataset, or there is nothing to make one of."""


class DatasetNotFoundError(DatasetError, FileNotFoundError):
    """There is no dataset at the path."""


class DatasetExistsError(DatasetError, FileExistsError):
    """The path for a new dataset is taken."""


class MissingExtraError(HeadraceError, ImportError):
    """A feature needs a package that isn't installed. The message has the `pip install` line."""


class WorkerError(HeadraceError, RuntimeError):
    """An actor failed for good. The message holds its traceback."""


class WorkerSchemaError(WorkerError, SchemaError):
    """An env, policy or `postprocess` gave data that can't be stored, which no restart mends."""


class WorkerMissingKeyError(WorkerSchemaError, MissingKeyError):
    """An actor needed a key that is absent."""


class ClosedError(HeadraceError, RuntimeError):
    """The buffer or pipeline is closed, or was never started."""


class StallError(HeadraceError, TimeoutError):
    """A wait ran past its timeout. The message says which side waited, and for what."""


class FinishedError(StallError, ClosedError):
    """Collection has finished, so what the call waits for can never come."""


def missing_key(key: object, needed_by: str, present: Iterable[object]) -> MissingKeyError:
    """Name the key, what needed it, and the keys that are there."""
    there = ", ".join(sorted(map(key_name, present))) or "none"
    return MissingKeyError(
        f"{needed_by} needs the key {key_name(key)}, which is missing. Keys present: {there}."
    )


def key_name(key: object) -> str:
    """Spell a key as a user would type it: `'action'` or `('next', 'reward')`."""
    return repr(key[0] if isinstance(key, tuple) and len(key) == 1 else key)
