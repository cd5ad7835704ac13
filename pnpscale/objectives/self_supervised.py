"""Objectives without labels: views of one case must agree, and something must keep cases apart."""

import math
from functools import partial

import torch
from torch import Tensor

from pnpscale.config.pretrain import VIEWS, SslConfig
from pnpscale.data.batches import Batch
from pnpscale.objectives.objective import Network, Objective
from pnpscale.objectives.repulsion import koleo, over_all_ranks, sigreg
from pnpscale.system import ranks

STUDENT_TEMPERATURE, CENTRE_MOMENTUM = 0.1, 0.9
CROPS = "small "  # before the names of the small views in a batch


class SelfSupervised(Objective):
    def __init__(self, config: SslConfig, steps: int, batch_size: int, step: int) -> None:
        self.config, self.steps, self.batch_size, self.step = config, steps, batch_size, step

    def begin_step(self, step: int) -> None:
        self.step = step

    @property
    def warming_up(self) -> bool:
        return False

    def monitors(self, student: Network, batch: Batch, teacher: Network | None) -> dict[str, Tensor]:
        """More figures for the log, as sums over this rank's cases."""
        return {}


class Dino(SelfSupervised):
    """The student predicts, from any view, which prototype a slower copy of it picks for another view."""

    def __init__(
        self, config: SslConfig, steps: int, batch_size: int, step: int, state: dict[str, list[float]]
    ) -> None:
        super().__init__(config, steps, batch_size, step)
        self._centre = torch.tensor(state.get("centre", [0.0] * config.prototypes), device=ranks.device())
        self._seen = torch.zeros_like(self._centre)

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self._seen.zero_()
        self.teacher_momentum = (
            1 - (1 - self.config.momentum) * (1 + math.cos(math.pi * step / self.steps)) / 2
        )

    def loss(self, student: Network, batch: Batch, teacher: Network | None = None) -> Tensor:
        assert teacher
        scores, features = outputs_by_view(student, batch)
        taught = outputs_by_view(teacher, without_crops(batch))[0]
        self._seen += taught.mean(1).sum(0)
        entropies = -self._targets(taught) @ (scores / STUDENT_TEMPERATURE).log_softmax(2).mT
        other_view = 1 - torch.eye(*entropies.shape[1:], device=entropies.device)
        loss = (entropies * other_view).sum() / other_view.sum()
        if not self.config.repulsion:
            return loss
        return loss + self.config.repulsion * over_all_ranks(koleo, features[:, :VIEWS], self.batch_size)

    def end_step(self, batch_size: int) -> None:
        if self.step < self.config.freeze_centre * self.steps:
            torch.distributed.all_reduce(self._seen)
            self._centre.lerp_(self._seen / batch_size, 1 - CENTRE_MOMENTUM)

    def monitors(self, student: Network, batch: Batch, teacher: Network | None) -> dict[str, Tensor]:
        assert teacher
        own, taught = (outputs_by_view(network, without_crops(batch))[0] for network in (student, teacher))
        shares = {
            "student_entropy": (own / STUDENT_TEMPERATURE).softmax(2),
            "teacher_entropy": self._targets(taught),
        }
        return {name: torch.special.entr(each).sum() / VIEWS for name, each in shares.items()}

    @property
    def warming_up(self) -> bool:
        return self.step < self.config.temperature_warmup * self.steps

    @property
    def state(self) -> dict[str, list[float]]:
        return {"centre": self._centre.tolist()}

    def _targets(self, scores: Tensor) -> Tensor:
        warmed = min(self.step / max(self.config.temperature_warmup * self.steps, 1), 1)
        temperature = self.config.temperature * (1 + warmed) / 2
        return ((scores - self._centre) / temperature).softmax(2)


class Sigreg(SelfSupervised):
    """LeJEPA's objective: views gather at their mean, and the cases spread as a standard normal does."""

    def loss(self, student: Network, batch: Batch, teacher: Network | None = None) -> Tensor:
        embeddings, weight = outputs_by_view(student, batch)[0], self.config.repulsion
        apart = (embeddings - embeddings[:, :VIEWS].mean(1, keepdim=True)).square().mean((1, 2)).sum()
        spread = over_all_ranks(partial(sigreg, self.step), embeddings, self.batch_size)
        return (1 - weight) * apart + weight * spread


def outputs_by_view(network: Network, batch: Batch) -> tuple[Tensor, Tensor]:
    """Logits and features as cases × views × width, with the crops last."""
    passes = [{name: tensor.flatten(0, 1) for name, tensor in without_crops(batch).items()}]
    crops = {
        name.removeprefix(CROPS): each.flatten(0, 1) for name, each in batch.items() if name.startswith(CROPS)
    }
    passes += [crops] if crops else []
    outputs, cases = [network(each) for each in passes], len(next(iter(batch.values())))
    logits, features = (
        torch.cat([each[at].float().unflatten(0, (cases, -1)) for each in outputs], 1) for at in (0, 1)
    )
    return logits, features


def without_crops(batch: Batch) -> Batch:
    return {name: tensor for name, tensor in batch.items() if not name.startswith(CROPS)}
