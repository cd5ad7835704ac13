"""Whether an input is like the training data: the Mahalanobis distance of its traits."""

from dataclasses import dataclass

import torch
from torch import Tensor

CASES = 1024  # the most that are taken from a split
QUANTILE = 0.99  # of held-out distances, from which the limit is set


@dataclass(frozen=True)
class Familiarity:
    centre: Tensor
    whitening: Tensor  # scaled so that the limit lies at distance 1

    @classmethod
    def fit(cls, training: Tensor, held_out: Tensor) -> "Familiarity":
        """Both hold a row of traits per case."""
        centre, scale = training.mean(0), training.std(0, correction=0).clamp_min(1e-6)
        scaled = ((training - centre) / scale).double()
        # There may be fewer cases than traits, and the ridge stands in for the directions never seen.
        ridge = max(0.01, 5 / len(scaled)) * torch.eye(len(centre))
        values, vectors = torch.linalg.eigh(scaled.T @ scaled / len(scaled) + ridge)
        unscaled = cls(centre, (vectors * values.rsqrt()).float() / scale[:, None])
        return cls(centre, (unscaled.whitening / unscaled._limit_for(held_out)).contiguous())

    def strangeness(self, traits: Tensor) -> Tensor:
        """Above 1 is unfamiliar."""
        return ((traits - self.centre.to(traits)) @ self.whitening.to(traits)).norm(dim=1)

    def admitting(self, traits: Tensor) -> "Familiarity":
        """With the limit moved out as far as these cases need."""
        return Familiarity(self.centre, self.whitening / max(self._limit_for(traits), 1))

    def _limit_for(self, traits: Tensor) -> float:
        margin = 1.1 + 2 / len(traits)  # few cases understate the tail
        return max(margin * self.strangeness(traits).quantile(QUANTILE).item(), 1e-3)
