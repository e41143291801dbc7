"""A learner of one's own: DQN with a bonus for rare observations (Tang et al., 2017).

The bonus makes an agent leave its valley where every step costs the same. From the repository's
root:

    headrace run --learner examples.novelty_dqn:NoveltyDQN --env MountainCar-v0
"""

from dataclasses import dataclass

import torch
from torch import nn

from headrace.learners import DQN

BITS = 16


class Counts(nn.Module):
    """Counts observations by the side of 16 random planes that they lie on."""

    def __init__(self, space):
        super().__init__()
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        self.register_buffer("centre", (high + low) / 2)
        self.register_buffer("planes", torch.randn(len(low), BITS) / ((high - low) / 2)[:, None])
        self.register_buffer("offsets", torch.randn(BITS) / 2)
        self.register_buffer("places", 2 ** torch.arange(BITS))
        self.register_buffer("counts", torch.ones(2**BITS))

    def forward(self, observations, weight):
        """Add `weight` to each observation's count, and return those counts."""
        sides = (observations - self.centre) @ self.planes + self.offsets > 0
        hashes = (sides * self.places).sum(dim=1)
        self.counts.index_add_(0, hashes, self.counts.new_full([len(hashes)], weight))
        return self.counts[hashes]


class NoveltyDQN(DQN):
    """For observations that are vectors with finite bounds."""

    @dataclass(frozen=True)
    class Settings(DQN.Settings):
        novelty: float = 6.0  # A new observation's bonus, as a multiple of a reward's mean size.

    def __init__(self, observation_space, **more):
        super().__init__(observation_space, **more)
        self.counts = Counts(observation_space)

    def learn(self, batch):
        # Each stored step is sampled about `samples_per_insert` times, and is to count once.
        counts = self.counts(batch["next", "observation"], 1 / self.settings.samples_per_insert)
        bonus = counts.rsqrt()[:, None]
        reward = batch["next", "reward"]
        # The bonuses sum to 0, so staying alive earns none.
        extra = self.settings.novelty * reward.abs().mean() * (bonus - bonus.mean())
        batch["next", "reward"] = reward + extra
        return super().learn(batch)
