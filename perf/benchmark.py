"""What a benchmark is: a row of contenders that do the same work, and the targets between them."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Mode = Literal["smoke", "quick", "full"]

# Runs for about so many seconds and returns one value. Values are costs: lower is better.
Measure = Callable[[float], float]


class Unavailable(Exception):
    """This machine can't run a contender or a row. The message says why."""


class WrongResult(Exception):
    """A contender did not do the work that its row describes."""


def check(condition: object, problem: str) -> None:
    if not condition:
        raise WrongResult(problem)


def require(*modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise Unavailable(f"can't import {module}: {error}") from error


@dataclass(frozen=True)
class Plan:
    """How much to measure.

    Attributes:
        mode: Smoke runs shrink the workloads. Quick and full runs use the real ones.
        rounds: Values for each contender.
        seconds: The time that one value covers, before a row's `stretch`.
        output: The folder for results and scratch files.
        without: Name prefixes of the contenders to leave out.
    """

    mode: Mode
    rounds: int
    seconds: float
    output: Path
    without: tuple[str, ...] = ()

    def size(self, real: int, smoke: int) -> int:
        return smoke if self.mode == "smoke" else real


@dataclass(frozen=True)
class Target:
    """One comparison of `subject` with the best contender whose name starts with `against`.

    Attributes:
        kind: "speed" is against / subject, and must be at least the bound. "cost" is
            subject / against, "excess" is subject - against and "value" is the subject's own:
            those must be at most the bound.
    """

    kind: Literal["speed", "cost", "excess", "value"]
    against: str = ""
    must: float | None = None
    goal: float | None = None
    subject: str = "headrace"


@dataclass(frozen=True)
class Row:
    """One workload.

    Attributes:
        contenders: By name, a function that sets one up, checks its results, puts its clean-up
            on the stack and returns its measure. Names start with "headrace", with a peer's
            name, or else are limits.
        unit: How values are shown. "rate" is one over a value in seconds, and "core" is
            processor seconds a second.
        mode: The smallest run that has this row without its being named.
        cluster: "shared" runs beside the run's embedded Ray cluster, "none" with no cluster
            up, and "loopback" in a process where Ray's own tools can start one.
        stretch: How many times the plan's `seconds` a value needs.
        rounds: The most values worth taking, for slow rows.
        repeat: How many times the plan's rounds it takes, for a ratio that noise would hide.
        interleave: False where one contender's presence would count in another's value.
        needs: Raises `Unavailable` if no contender can run.
    """

    name: str
    title: str
    contenders: dict[str, Callable[[ExitStack], Measure]]
    targets: Sequence[Target]
    unit: Literal["time", "rate", "bytes", "core"] = "time"
    mode: Mode = "quick"
    cluster: Literal["shared", "none", "loopback"] = "shared"
    stretch: float = 1.0
    rounds: int | None = None
    repeat: int = 1
    interleave: bool = True
    needs: Callable[[], None] = lambda: None


PEERS = ("torchrl", "cpprb", "flashbax", "ray-queue", "lerobot", "transfer-queue")


def role(contender: str) -> Literal["headrace", "peer", "limit"]:
    if contender.startswith("headrace"):
        return "headrace"
    return "peer" if contender.startswith(PEERS) else "limit"
