"""EnvPool's pools: vector envs that are seeded when they are made, and may answer out of order."""

from typing import Any

from headrace.actors.envs.checks import first_reset
from headrace.actors.envs.vector import VectorEnvs
from headrace.storage.errors import OptionError

_DEFAULT_SEED = 42


class EnvPoolEnvs(VectorEnvs):
    def _first_reset(self, env: Any, seed: int) -> tuple[Any, Any]:
        config = env.unwrapped.config
        if config["batch_size"] not in (0, config["num_envs"]):
            raise OptionError(
                f"The EnvPool has batch_size={config['batch_size']}, so each step would answer for "
                f"other envs of its {config['num_envs']}. Leave batch_size out."
            )
        if config["seed"] == _DEFAULT_SEED:
            self._settings.warnings.once(
                "envpool seed",
                "The EnvPool has its default seed, so every collector and every restart plays the "
                "same episodes. Give the factory an argument `context`, and pass "
                "seed=context.seed to envpool.make.",
            )
        return first_reset(env, **self._settings.options())
