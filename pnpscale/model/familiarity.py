"""Whether a case is like the training data, by its traits' Mahalanobis distance and its columns' ranges."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pnpscale.model.architecture import Architecture

CASES = 1024  # the most that are taken from a split
QUANTILE, FOLDS = 0.99, 5  # of held-out distances, from which a limit is set


@dataclass(frozen=True)
class Familiarity:
    centre: Tensor  # of the first traits
    whitening: Tensor  # a matrix for each distance, scaled so that its limit is 1
    ranges: Tensor = field(default_factory=lambda: torch.zeros(2, 0))  # the lows and highs of the last traits

    @classmethod
    def fit(cls, architecture: Architecture, training: Tensor, held_out: Tensor) -> "Familiarity":
        """Both hold a row of traits per case."""
        fixed, ranged = map(
            sum, zip(*(each.trait_counts for each in architecture.tokenizers.values()), strict=True)
        )
        split = training.shape[1] - ranged
        centre, whitenings = training[:, :split].nanmean(0).nan_to_num(), []
        # Among all traits the tokenizer's count for little, so they also get a distance of their own.
        for count in (split - fixed, split) if fixed else (split,):
            whitening = _whitening(training[:, :count])
            distances = _distances(held_out[:, :count], centre[:count], whitening)
            limit = _limit(torch.cat([distances, *_out_of_fold(training[:, :count])]))
            whitenings.append(torch.block_diag(whitening / limit, torch.zeros(split - count, split - count)))
        return cls(centre, torch.stack(whitenings), _ranges(training[:, split:], held_out[:, split:]))

    def strangeness(self, traits: Tensor) -> Tensor:
        """Above 1 is unfamiliar."""
        distance = self._distances(traits).amax(0)
        if not (count := self.ranges.shape[1]):
            return distance
        (low, high), last = self.ranges.to(traits), traits[:, -count:]
        return distance + ((last < low) | (last > high)).sum(1)

    def admitting(self, traits: Tensor) -> "Familiarity":
        """With the limits moved out as far as these cases need."""
        limits = torch.tensor([max(_limit(own), 1) for own in self._distances(traits)])
        theirs = _ranges(*[traits[:, traits.shape[1] - self.ranges.shape[1] :]] * 2)
        ranges = torch.stack([self.ranges[0].minimum(theirs[0]), self.ranges[1].maximum(theirs[1])])
        return Familiarity(self.centre, self.whitening / limits[:, None, None], ranges)

    def _distances(self, traits: Tensor) -> Tensor:
        return _distances(traits[:, : len(self.centre)], self.centre.to(traits), self.whitening.to(traits))


def _distances(traits: Tensor, centre: Tensor, whitening: Tensor) -> Tensor:
    offsets = traits - centre
    return (offsets.masked_fill(offsets.isnan(), 0) @ whitening).norm(dim=-1)


def _whitening(traits: Tensor) -> Tensor:
    offsets = traits - traits.nanmean(0)
    scale = offsets.square().nanmean(0).nan_to_num(1).sqrt().clamp_min(1e-3)
    scaled = (offsets / scale).nan_to_num().double()
    # There may be fewer cases than traits, and the ridge stands in for the directions never seen.
    ridge = max(0.01, 5 / len(scaled)) * torch.eye(len(scale))
    values, vectors = torch.linalg.eigh(scaled.T @ scaled / len(scaled) + ridge)
    return (vectors * values.rsqrt()).float() / scale[:, None]


def _out_of_fold(traits: Tensor) -> list[Tensor]:
    """Training cases as if they were held out, since a small validation split says little about a tail."""
    folds = [torch.arange(len(traits)) % FOLDS == fold for fold in range(FOLDS) if len(traits) >= FOLDS]
    return [_distances(traits[own], traits[~own].nanmean(0), _whitening(traits[~own])) for own in folds]


def _limit(distances: Tensor) -> float:
    median, high, highest = distances.quantile(torch.tensor([0.5, 0.95, QUANTILE])).tolist()
    # A few odd images must not open the door to all others. Where most distances are equal, none is odd.
    usual_tail = median + 2.2 * (high - median) if high > 1.1 * median else highest
    return max((1.05 + 2 / len(distances)) * min(highest, usual_tail), 1e-3)


def _ranges(training: Tensor, held_out: Tensor) -> Tensor:
    """What was seen, and a margin that grows with what the held-out cases needed."""
    middle = training.nanmedian(0).values.nan_to_num()
    seen, later = (torch.where(each.isnan(), middle, each) - middle for each in (training, held_out))
    ends, later_ends = (torch.stack([each.amin(0), each.amax(0)]) for each in (seen, later))
    reach = later / torch.where(later < 0, ends[0], ends[1])
    needed = torch.nn.functional.pad(reach.nan_to_num(0, 0, 0), (0, 1), value=1).amax(1).quantile(QUANTILE)
    ends = ends * min(needed.item(), 2) * (1.1 + 10 / len(training))
    low, high = ends[0].minimum(later_ends[0]), ends[1].maximum(later_ends[1])
    return torch.stack([middle + low - 1e-2, middle + high + 1e-2])
