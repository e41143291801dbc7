"""An error as plain text, so that it can cross processes whatever its class."""

import traceback
from dataclasses import dataclass

from headrace.storage import errors

_LONGEST = 8000  # Characters of a message or traceback. It must fit a socket message.


class ActorLostError(errors.WorkerError, ConnectionError):
    """The actor's process or machine is gone."""


@dataclass(frozen=True)
class Failure:
    """`kind` is the name of one of Headrace's errors, or empty for any other."""

    kind: str
    message: str
    trace: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(known := getattr(error, "failure", None), Failure):
            return known
        kind = type(error).__name__
        own = getattr(errors, kind, None) is type(error)
        message = str(error) if own or isinstance(error, ActorLostError) else f"{kind}: {error}"
        trace = (
            "" if isinstance(error, ActorLostError) else "".join(traceback.format_exception(error))
        )
        return cls(kind if own else "", message[:_LONGEST], trace[-_LONGEST:])

    @property
    def permanent(self) -> bool:
        """Whether a restart would only fail the same way."""
        return self.kind not in ("", "WorkerError", "ClosedError", "StallError")

    def error(self) -> errors.HeadraceError:
        """The error for whoever made the call that failed."""
        error: errors.HeadraceError
        if self.kind:
            error = getattr(errors, self.kind)(self.message)
        else:
            error = errors.WorkerError(f"{self.message}\n\n{self.trace}".strip())
        vars(error)["failure"] = self
        return error

    def blame(self, what_happened: str) -> "Failure":
        """The same as a WorkerError, whose message says which actor failed and holds the trace."""
        kinds = {"SchemaError": "WorkerSchemaError", "MissingKeyError": "WorkerMissingKeyError"}
        trace = f"\n\nIts traceback:\n{self.trace}" if self.trace else ""
        message = f"{what_happened}: {self.message}{trace}"
        return Failure(kinds.get(self.kind, "WorkerError"), message)
