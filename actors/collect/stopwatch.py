"""Where a collector's time goes."""

from time import perf_counter


class Stopwatch:
    """Charges all time to one activity after another."""

    def __init__(self) -> None:
        self.activity = "starting"
        self._since = perf_counter()
        self._totals = dict.fromkeys(
            ("starting", "envs", "inference", "shards", "learner", "paused", "done"), 0.0
        )

    def switch(self, activity: str) -> None:
        now = perf_counter()
        self._totals[self.activity] += now - self._since
        self.activity, self._since = activity, now

    def totals(self) -> dict[str, float]:
        self.switch(self.activity)
        return {k: v for k, v in self._totals.items() if k not in ("starting", "done")}
