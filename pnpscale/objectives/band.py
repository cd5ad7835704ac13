"""The first post's loss: cross-entropy, a penalty on the mass in the band, and limits on both error rates."""

import math

import torch
from torch import Tensor

from pnpscale.config.train import TrainConfig
from pnpscale.decode.labels import Label
from pnpscale.objectives.supervised import Losses, Supervised
from pnpscale.system import ranks

SOFTNESS = 0.5  # in logits, of the steps that stand in for the band's edges
ASCENT = 0.05  # a multiplier's change per step and unit of excess error


class BandLoss(Supervised):
    """Each limit has a Lagrange multiplier, which rises while the error over all ranks is above it."""

    def __init__(
        self,
        losses: Losses,
        config: TrainConfig,
        prior_shift: float,
        shares: list[float],
        state: dict[str, list[float]],
    ) -> None:
        """`shares` are the parts of a batch that hold not-P and P."""
        super().__init__(losses, prior_shift, config.loss.regions)
        self._mass, band, device = config.loss.band_mass, config.band, ranks.device()
        self._upper, self._lower = math.log(1 / band.alpha - 1), -math.log(1 / band.beta - 1)
        self._limits = torch.tensor(band.limits, device=device)
        self._shares = torch.tensor([1.0, 1.0] if band.rule == "joint" else shares, device=device)
        self._multipliers = torch.tensor(state.get("multipliers", [0.0, 0.0]), device=device)
        self._errors = torch.zeros(2, device=device)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        flat = logits.float().reshape(len(logits), -1)
        wrong = torch.stack([flat - self._upper, self._lower - flat]).div(SOFTNESS).sigmoid()
        members = torch.stack([labels == Label.NOT_P, labels == Label.P]).reshape(wrong.shape)
        sizes = members.sum(2)
        errors = (wrong * members).sum(2) / sizes.clamp_min(1) / self._shares[:, None]
        undecided = ((1 - wrong.sum(0)) * members.any(0)).sum(1) / sizes.sum(0).clamp_min(1)
        self._errors += errors.detach().sum(1)
        return super().losses(logits, labels) + self._mass * undecided + self._multipliers @ errors

    def end_step(self, batch_size: int) -> None:
        torch.distributed.all_reduce(self._errors)
        excess = self._errors / batch_size - self._limits
        self._multipliers = (self._multipliers + ASCENT * excess).clamp_min(0)
        self._errors.zero_()

    @property
    def state(self) -> dict[str, list[float]]:
        return {"multipliers": self._multipliers.tolist()}

    @property
    def logged(self) -> dict[str, list[float]]:
        return self.state
