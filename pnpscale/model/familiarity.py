"""Whether an input is like the training data: the Mahalanobis distance of its traits."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.data.batches import Batch
from pnpscale.data.modalities import present_tokens
from pnpscale.model.architecture import Architecture

CASES = 1024  # the most that are taken from a split
QUANTILE = 0.99  # of held-out distances, from which the limit is set
ORDINARY = 1.0  # no scaled number below this is strange


def traits_of(architecture: Architecture, batch: Batch, maps: list[Tensor]) -> Tensor:
    """A row per case, with NaN for what it lacks."""
    parts = []
    if "images" in batch:
        # Each tokenizer feature's mean, and the brightness, contrast and detail that its norms hide.
        images = batch["images"]
        brightness = images.mean((1, 2), keepdim=True)
        changes = images - brightness, images[:, 1:] - images[:, :-1]
        sizes = [(change.abs().mean((1, 2)) + 1e-4).log() for change in changes]
        own = torch.cat([brightness.flatten(1), *sizes, *(each.mean((1, 2)) for each in maps)], 1)
        parts.append(own.masked_fill(~batch["pictured"][:, None], torch.nan) if "pictured" in batch else own)
    if rows := architecture.rows:
        # The most extreme number. Correlations between fields would make each missing value look strange.
        numbers = functional.pad(batch["values"][:, : rows.fields].abs(), (0, 1))
        parts.append(numbers.amax(1, keepdim=True).clamp_min(ORDINARY))
        anything = torch.cat(list(present_tokens(batch, rows.fields).values()), 1).any(1, keepdim=True)
        parts.append(anything.to(numbers))
    return torch.cat(parts, 1)


@dataclass(frozen=True)
class Familiarity:
    centre: Tensor
    whitening: Tensor  # scaled so that the limit lies at distance 1

    @classmethod
    def fit(cls, training: Tensor, held_out: Tensor) -> "Familiarity":
        """Both hold a row of traits per case."""
        centre = training.nanmean(0).nan_to_num()
        scale = (training - centre).square().nanmean(0).nan_to_num(1).sqrt().clamp_min(1e-6)
        scaled = ((training - centre) / scale).nan_to_num().double()
        # There may be fewer cases than traits, and the ridge stands in for the directions never seen.
        ridge = max(0.01, 5 / len(scaled)) * torch.eye(len(centre))
        values, vectors = torch.linalg.eigh(scaled.T @ scaled / len(scaled) + ridge)
        unscaled = cls(centre, (vectors * values.rsqrt()).float() / scale[:, None])
        return cls(centre, (unscaled.whitening / unscaled._limit_for(held_out)).contiguous())

    def strangeness(self, traits: Tensor) -> Tensor:
        """Above 1 is unfamiliar."""
        offsets = traits - self.centre.to(traits)
        return (offsets.masked_fill(offsets.isnan(), 0) @ self.whitening.to(traits)).norm(dim=1)

    def admitting(self, traits: Tensor) -> "Familiarity":
        """With the limit moved out as far as these cases need."""
        return Familiarity(self.centre, self.whitening / max(self._limit_for(traits), 1))

    def _limit_for(self, traits: Tensor) -> float:
        margin = 1.1 + 2 / len(traits)  # few cases understate the tail
        return max(margin * self.strangeness(traits).quantile(QUANTILE).item(), 1e-3)
