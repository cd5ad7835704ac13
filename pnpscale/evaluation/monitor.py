"""What stands in for validation while pretraining: the monitors, the probe and the collapse guard."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.data.batches import Batch
from pnpscale.decode.labels import Label
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.linear_probe import linear_auc
from pnpscale.model.operator import Operator
from pnpscale.objectives.objective import Network
from pnpscale.objectives.self_supervised import SelfSupervised, without_crops
from pnpscale.sen.utility import Utilities, measure_utilities, silenced
from pnpscale.system import ranks
from pnpscale.tasks.scores import Scores

CASES = 1024  # the most that are taken from a split
STRIKES, RECOVERY = 3, 1.1
HEALTHY = 0.8  # of the peak distance between samples


@dataclass
class GuardState:
    """Plain JSON, and part of every checkpoint."""

    untrained: dict[str, float | None] = field(default_factory=dict)
    peak_distance: float = 0.0
    strikes: int = 0  # validations in a row at which the distance was too low
    collapsed: bool = False
    last_distance: float = 0.0

    def observe(self, distance: float, collapse_below: float, warming_up: bool) -> None:
        """DINO contracts at first and then recovers, which is no collapse."""
        self.peak_distance = max(self.peak_distance, distance)
        self.strikes = self.strikes + 1 if distance < collapse_below * self.peak_distance else 0
        recovering = distance > RECOVERY * self.last_distance
        self.collapsed = self.strikes >= STRIKES and not (warming_up or recovering)
        self.last_distance = distance


@dataclass
class Monitor:
    objective: SelfSupervised
    views: list[Batch]  # this rank's share of some validation batches, the same each time
    teacher: Callable[[], Network | None]
    cases: HeldOut
    labelled: dict[str, HeldOut]  # the train and val cases that the probe may use
    state: GuardState

    def score(self, model: Operator) -> Scores:
        metrics, objective = self.geometry(model), self.objective
        self.state.observe(metrics["distance"] or 0.0, objective.config.collapse_below, objective.warming_up)
        loss = self._loss(model)
        with torch.no_grad():
            sums = [self.objective.monitors(model, batch, self.teacher()) for batch in self.views]
        metrics |= {name: self._mean([each[name] for each in sums]) for name in sums[0]}
        return Scores(metrics | {"loss": loss}, loss, (), ())

    def geometry(self, model: Operator) -> dict[str, float | None]:
        outputs = self.cases.collect(model, self.cases.spaced(CASES), "features", "logits")
        features, logits = (each.double() for each in outputs)
        own = {
            "effective_rank": effective_rank(features),
            "distance": functional.pdist(functional.normalize(logits)).mean().nan_to_num().item(),
            "std_logits": logits.std(0, correction=0).mean().item(),
            "probe_auc": self._probe(model),
        }
        return ranks.gather(own)[0]  # decisions follow from them, so rounding must not differ between ranks

    def shortfall(self, distance: float | None, probe_auc: float | None) -> float | None:
        """The checkpoint where this is least is the best. None for a collapsed one."""
        # Without labels, all healthy ones tie and the latest wins. The rank can rise in a collapse.
        health = min((distance or 0) / max(self.state.peak_distance, 1e-12), HEALTHY)
        return None if self.state.strikes else -(probe_auc or health)

    def loss_without(self, model: Operator, groups: Mapping[str, list[int]]) -> float:
        with silenced(model, groups):
            return self._loss(model)

    def utilities(self, model: Operator, most: int, lambda_bg: float) -> dict[str, Utilities]:
        """Without labels everything is background. Crops would take a second pass, so they are left out."""
        batches = map(without_crops, self.views[: -(-most // self.objective.batch_size)])
        return measure_utilities(
            model, batches, lambda_bg, partial(self.objective.loss, teacher=self.teacher())
        )

    @torch.no_grad()
    def _loss(self, model: Operator) -> float:
        return self._mean([self.objective.loss(model, batch, self.teacher()) for batch in self.views])

    def _mean(self, sums: list[Tensor]) -> float:
        return ranks.total(torch.stack(sums).mean()).item() / self.objective.batch_size

    def _probe(self, model: Operator) -> float | None:
        """The validation AUC of a logistic regression on the features."""
        chosen = {
            split: cases.spaced(CASES, among=cases.labels <= Label.P)
            for split, cases in self.labelled.items()
        }
        labels = {split: self.labelled[split].labels[samples] for split, samples in chosen.items()}
        if any(len(np.unique(each)) < 2 for each in labels.values()):
            return None
        features = {
            split: self.labelled[split].collect(model, chosen[split], "features")[0] for split in chosen
        }
        if not all(each.isfinite().all() for each in features.values()):
            return None
        return linear_auc(features["train"].numpy(), labels["train"], features["val"].numpy(), labels["val"])


def effective_rank(features: Tensor) -> float:
    """RankMe: the exponential of the entropy of the singular values."""
    values = torch.linalg.svdvals(features.nan_to_num())
    return torch.special.entr(values / values.sum().clamp_min(1e-30)).sum().exp().item()
