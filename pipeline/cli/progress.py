"""What successive `stats()` add up to: rates, shares of time, and the return curve."""

import dataclasses
import statistics
from collections import deque

from headrace.stats import PipelineStats

_WINDOW = 5.0  # Seconds that rates and shares are measured over.
_MOST_POINTS = 1_000
_WORTH_COMPILING = 0.2  # The policy's share of the collectors' time.


class Progress:
    """A run's recent past.

    Attributes:
        curve: The mean return of recent episodes, at even intervals over the whole run.
        eval_return: The latest evaluation, if there is a learner.
        target_return: The evaluation that ends the run, if one does.
        eager_on_cpu: Whether the actors run a policy in plain PyTorch, on the CPU.
    """

    def __init__(self, first: PipelineStats, *, eager_on_cpu: bool = False) -> None:
        self.eager_on_cpu = eager_on_cpu
        self.curve: list[float] = []
        self.eval_return: float | None = None
        self.target_return: float | None = None
        self._recent = deque([first])
        self._seen = 0
        self._stride = 1

    def add(self, stats: PipelineStats) -> None:
        self._recent.append(stats)
        while len(self._recent) > 2 and stats.elapsed - self._recent[1].elapsed >= _WINDOW:
            self._recent.popleft()
        if (mean := self.mean_return) is None:
            return
        if self._seen % self._stride == 0:
            self.curve.append(mean)
        self._seen += 1
        if len(self.curve) >= _MOST_POINTS:
            self.curve, self._stride = self.curve[::2], 2 * self._stride

    @property
    def stats(self) -> PipelineStats:
        return self._recent[-1]

    @property
    def mean_return(self) -> float | None:
        returns = self.stats.recent_returns
        return statistics.fmean(returns) if returns else None

    @property
    def steps_per_second(self) -> float:
        return self._rate(self.stats.steps - self._recent[0].steps)

    @property
    def samples_per_second(self) -> float:
        then, now = self._recent[0].buffer, self.stats.buffer
        return self._rate(now.sampled - then.sampled) if now and then else 0.0

    @property
    def shares(self) -> dict[str, float]:
        """The share of the collectors' time that went to each field of `Times`."""
        then, now = dataclasses.asdict(self._recent[0].times), dataclasses.asdict(self.stats.times)
        spent = {name: max(now[name] - then[name], 0.0) for name in now}
        total = sum(spent.values())
        return {name: seconds / total if total else 0.0 for name, seconds in spent.items()}

    @property
    def advice(self) -> str | None:
        """A flag that would make this run faster."""
        share = self.shares["inference"]
        if self.eager_on_cpu and self.stats.state == "running" and share >= _WORTH_COMPILING:
            return f"--compile onnx speeds up the policy, which takes {share:.0%} of collecting"
        return None

    @property
    def scalars(self) -> dict[str, float | None]:
        """The figures for TensorBoard, by tag."""
        return {
            "return/train": self.mean_return,
            "speed/steps_per_second": self.steps_per_second,
            "speed/samples_per_second": self.samples_per_second,
            "pipeline/rows": self.stats.buffer.size if self.stats.buffer else None,
            "pipeline/policy_lag": self.stats.policy_lag,
            "pipeline/restarts": self.stats.restarts,
            **{f"time/{name}": share for name, share in self.shares.items()},
        }

    def _rate(self, count: int) -> float:
        seconds = self.stats.elapsed - self._recent[0].elapsed
        # Prefetched batches that are never taken are counted back out.
        return max(count, 0) / seconds if seconds > 0 else 0.0
