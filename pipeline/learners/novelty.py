"""A bonus for rare observations, from counts of their hashes (Tang et al., 2017)."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from headrace.learners.networks import encoder
from headrace.learners.observations import Observations

_BITS = 16


class Novelty(nn.Module):
    """Counts the observations that it is called with, by the side of 16 planes that they lie on.

    Images get no bonus, because their features change as they are learned.
    """

    planes: Tensor
    offsets: Tensor
    places: Tensor
    counts: Tensor

    def __init__(self, space: Space[Any], samples_per_visit: float) -> None:
        super().__init__()
        features = encoder(space)
        self.features = None if list(features.parameters()) else features
        self._samples_per_visit = samples_per_visit
        self.register_buffer("planes", torch.randn(features.width, _BITS))
        self.register_buffer("offsets", torch.randn(_BITS) / 2)
        self.register_buffer("places", 2 ** torch.arange(_BITS))
        self.register_buffer("counts", torch.ones(2**_BITS))
        self.register_load_state_dict_pre_hook(_keep_what_is_absent)  # type: ignore[no-untyped-call]

    def forward(self, observations: Observations) -> Tensor | float:
        """Each row's bonus, `[batch]`. Their mean is 0, so staying alive earns none."""
        if self.features is None:
            return 0.0
        sides = torch.addmm(self.offsets, self.features(observations), self.planes) > 0
        hashes = (sides * self.places).sum(dim=1)
        self.counts.index_add_(
            0, hashes, self.counts.new_ones(len(hashes)), alpha=1 / self._samples_per_visit
        )
        bonus = self.counts[hashes].rsqrt()
        return bonus - bonus.mean()


def _keep_what_is_absent(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A DQN saved by version 0.1.0 has no counts."""
    for name, value in module.state_dict().items():
        state.setdefault(prefix + name, value)
