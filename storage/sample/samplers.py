"""The ways to choose rows, and what one call to `sample` asks for."""

from dataclasses import dataclass

from headrace.storage import checks
from headrace.storage.errors import OptionError


@dataclass(frozen=True)
class Uniform:
    """Every row is as likely, with replacement."""


@dataclass(frozen=True)
class Prioritized:
    """Row `i` is drawn with probability `P(i)`, in proportion to `priority ** alpha`.

    Samples carry `priority_weight`, `(P(i) / P_min) ** -beta`, with `P` over all shards. A new row
    takes its `priority` key if it has one, else the largest priority so far. A row of priority 0
    is drawn only when all rows have it, and doesn't count toward `P_min`.

    Attributes:
        alpha: 0 is uniform, and 1 is in proportion to the priorities.
        beta: 0 gives weights of 1, and 1 undoes the bias in full. `sample(beta=)` overrides it.
    """

    alpha: float = 0.6
    beta: float = 0.4

    def __post_init__(self) -> None:
        checks.number("alpha", self.alpha)
        checks.number("beta", self.beta)


@dataclass(frozen=True)
class WithoutReplacement:
    """Each caller sees each row once a pass, in a random order.

    A pass covers the rows held when it began. Those evicted before their turn are skipped, and
    those written since join the next pass. A batch that ends a pass is filled from the next.
    """


Sampler = Uniform | Prioritized | WithoutReplacement


@dataclass(frozen=True)
class Request:
    """The form of each sampled item: a row or a sequence, with or without n-step returns."""

    length: int | None = None
    boundary: str = "strict"
    n_step: int = 1
    gamma: float | None = None

    @classmethod
    def checked(
        cls, length: int | None, boundary: str, n_step: int, gamma: float | None
    ) -> "Request":
        checks.one_of("boundary", boundary, ("strict", "pad", "cross"))
        if length is None and boundary != "strict":
            raise OptionError(f"boundary={boundary!r} applies to sequences: pass sequence_length.")
        if checks.whole("n_step", n_step) > 1 and gamma is None:
            raise OptionError(f"n_step={n_step} needs gamma, to discount the rewards.")
        return cls(
            None if length is None else checks.whole("sequence_length", length),
            boundary,
            int(n_step),
            None if gamma is None else checks.number("gamma", gamma, maximum=1),
        )

    @property
    def selective(self) -> bool:
        """Whether some rows can't start an item."""
        return self.length is not None and self.length > 1 and self.boundary != "pad"
