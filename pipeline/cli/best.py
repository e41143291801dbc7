"""The best policy of a run, which outlasts a resume."""

import json
import math
from collections.abc import Mapping

from torch import Tensor

from headrace import CheckpointError
from headrace.cli.folder import RunFolder, load_weights, replacing, save_weights
from headrace.cli.options import RunOptions, env_arguments
from headrace.cli.terminal import note


class Best:
    """Keeps `best.pt`, and in `best.json` its return and what that was measured on.

    Attributes:
        mean_return: None until a policy has been scored on this env.
        unscored: A resumed run's policy that has no such score. Offer it first, and
            replace no policy until then.
    """

    def __init__(self, folder: RunFolder, options: RunOptions, resumed: RunFolder | None) -> None:
        self._folder = folder
        self._task = {"env": options.env, "env_kwargs": env_arguments(options.env_kwargs)}
        self.mean_return: float | None = None
        self.unscored: dict[str, Tensor] | None = None
        if resumed is None or not (path := resumed.best_or_last).exists():
            return
        try:
            weights = load_weights(path)
        except CheckpointError as error:
            note(f"{error} The run goes on from its checkpoint, and will write a new one.")
            return
        try:
            record = json.loads(resumed.best_record.read_bytes())
            same = path == resumed.best and record["task"] == self._task
            earlier = (float(record["return"]), int(record["steps"])) if same else None
        except (OSError, ValueError, KeyError, TypeError):
            earlier = None
        if earlier:
            self.offer(weights, *earlier)
        else:
            self.unscored = weights

    def offer(self, weights: Mapping[str, Tensor], mean_return: float, steps: int) -> None:
        """Keep these weights, unless earlier ones scored higher."""
        self.unscored = None
        if math.isnan(mean_return) or (
            self.mean_return is not None and mean_return < self.mean_return
        ):
            return
        self.mean_return = mean_return
        save_weights(weights, self._folder.best)
        record = {"return": mean_return, "steps": steps, "task": self._task}
        with replacing(self._folder.best_record) as file:
            file.write(json.dumps(record).encode())
