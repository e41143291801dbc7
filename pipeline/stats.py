"""What `stats()`, `episodes()` and `evaluate()` return."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class BufferStats:
    """A buffer's counters, over all shards and learners.

    Attributes:
        size: Rows held now.
        capacity: Rows that it can hold.
        inserted: Rows ever written.
        sampled: Rows ever delivered. A sequence's padding counts too, except from a queue.
        nbytes: Memory or disk reserved, 0 until the first write.
        shard_sizes: Rows held by each shard.
        stale: Rows that a queue has dropped as too old.
        dropped: Rows that a queue has dropped because their episode could not become whole.
    """

    size: int
    capacity: int
    inserted: int
    sampled: int
    nbytes: int
    shard_sizes: tuple[int, ...]
    stale: int = 0
    dropped: int = 0


@dataclass(frozen=True)
class ActorInfo:
    """One running actor. `node` is Ray's id of its machine."""

    role: Literal["collector", "inference", "shard"]
    index: int
    pid: int
    node: str
    restarts: int


@dataclass(frozen=True)
class PendingActor:
    """An actor that waits for an autoscaler to add a node. `resources` are what it asks Ray for."""

    role: Literal["collector", "inference", "shard"]
    index: int
    resources: dict[str, float] = field(hash=False)


@dataclass(frozen=True)
class Times:
    """Where the collectors' time went, in seconds summed over collectors.

    Attributes:
        envs: Stepping envs, recording their steps and running `postprocess`.
        inference: Running the policy, or waiting for an inference actor.
        shards: Waiting for a shard to write a rollout.
        learner: Waiting for the learner: the rate limit, `max_policy_lag` or `rollouts()`.
        paused: Paused.
    """

    envs: float = 0.0
    inference: float = 0.0
    shards: float = 0.0
    learner: float = 0.0
    paused: float = 0.0


@dataclass(frozen=True)
class PipelineStats:
    """A pipeline's counters. Those of a restored pipeline go on from the checkpoint.

    Attributes:
        state: Whether collection is running, and if not, why.
        steps: Env steps stored, or handed to `rollouts()`.
        total_steps: The budget, if there is one.
        episodes: Episodes finished in those steps.
        recent_returns: The returns of the last 100 episodes, oldest first.
        restarts: Restarts of all actors together.
        policy_version: The newest version published.
        policy_lag: Versions between that and the oldest weights in the latest rollouts.
        elapsed: Seconds since collection started in this run.
        times: Where the collectors' time went in this run.
        bottleneck: The largest of the first four `times` over the last few seconds.
        actors: The collectors, inference actors and shards.
        buffer: The buffer's counters, if there is a buffer.
        pending: The actors that wait for a node. They are not among `actors`.
        dropped_steps: Steps of this run that a vector env took, but that fit no dense rollout,
            and those in which an `async def` env failed.
    """

    state: Literal["running", "paused", "finished", "failed", "closed"]
    steps: int
    total_steps: int | None
    episodes: int
    recent_returns: tuple[float, ...]
    restarts: int
    policy_version: int
    policy_lag: int
    elapsed: float
    times: Times
    bottleneck: Literal["envs", "inference", "shards", "learner"] | None
    actors: tuple[ActorInfo, ...]
    buffer: BufferStats | None
    pending: tuple[PendingActor, ...] = field(default=(), compare=False)
    dropped_steps: int = 0


@dataclass(frozen=True)
class Episode:
    """A finished episode. In a turn-based env, it is one player's game.

    Attributes:
        episode_return: The sum of its rewards, over all agents and objectives.
        policy_version: The version that chose its last action, or -1 for a random one.
        info: The single numbers in its last step's info, nested as they were there.
        first_policy_version: The version that chose its first action.
        player: In a turn-based env, the player's place in `possible_agents`.
    """

    episode_return: float
    length: int
    policy_version: int
    env_index: int
    info: dict[str, Any] = field(default_factory=dict, compare=False)
    first_policy_version: int = field(default=-1, compare=False)
    player: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Evaluation:
    """Whole episodes on one version of the weights. Each tuple has an entry for each episode.

    Attributes:
        returns: As `Episode.episode_return`.
        infos: As `Episode.info`, or empty if `max_steps` cut the episode.
        policy_version: The published version that was played, but for the `weights` given.
        players: In a turn-based env, whose game each was. Otherwise each is None.
    """

    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    infos: tuple[dict[str, Any], ...]
    policy_version: int
    players: tuple[int | None, ...] = field(default=(), repr=False)

    @property
    def mean_return(self) -> float:
        return sum(self.returns) / len(self.returns)
