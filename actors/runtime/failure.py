"""An error as plain data, so that it can cross processes whatever its class."""

import traceback
from dataclasses import dataclass

from headrace.storage import errors
from headrace.storage.errors import ClosedError, HeadraceError, StallError, WorkerError

_LONGEST = 8000  # Characters of a message or traceback. It must fit a socket message.
_AS_WORKER_ERROR: dict[object, type[WorkerError]] = {
    errors.SchemaError: errors.WorkerSchemaError,
    errors.MissingKeyError: errors.WorkerMissingKeyError,
}


class ActorLostError(WorkerError, ConnectionError):
    """The actor's process or machine is gone."""


@dataclass(frozen=True)
class Failure:
    """What went wrong in an actor.

    Attributes:
        kind: The class of one of Headrace's errors, or None for any other error.
        message: What happened, with no traceback.
        trace: The traceback, where there is one.
    """

    kind: type[HeadraceError] | None
    message: str
    trace: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(known := getattr(error, "failure", None), Failure):
            return known
        if isinstance(error, ActorLostError):  # Whoever gets this has not lost its own callee.
            return cls(None, str(error)[:_LONGEST])
        trace = "".join(traceback.format_exception(error))[-_LONGEST:]
        if isinstance(error, HeadraceError) and type(error).__module__ == errors.__name__:
            return cls(type(error), str(error)[:_LONGEST], trace)
        return cls(None, f"{type(error).__name__}: {error}"[:_LONGEST], trace)

    @property
    def permanent(self) -> bool:
        """Whether a restart would only fail the same way."""
        return self.kind not in (None, WorkerError, ClosedError, StallError)

    def error(self) -> HeadraceError:
        """The error for whoever made the call that failed. A WorkerError shows the traceback."""
        kind, text = self.kind or WorkerError, self.message
        if self.trace and issubclass(kind, WorkerError):
            text += f"\n\nIts traceback:\n{self.trace}"
        error = kind(text)
        vars(error)["failure"] = self
        return error

    def blame(self, what_happened: str) -> "Failure":
        """The same as a WorkerError, whose message says which actor failed."""
        kind = _AS_WORKER_ERROR.get(self.kind, WorkerError)
        return Failure(kind, f"{what_happened}: {self.message}", self.trace)
