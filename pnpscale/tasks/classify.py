"""One answer per case."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from pnpscale.band import Band
from pnpscale.band.certificate import class_scores
from pnpscale.band.metrics import Estimate, Tally, auc, auc_estimate, auc_influence
from pnpscale.config.train import TrainConfig
from pnpscale.data.dataset import Dataset
from pnpscale.data.reader import Arrays
from pnpscale.decode.labels import LABEL_NAMES, Label
from pnpscale.model.architecture import Architecture, Layer, Parts
from pnpscale.objectives.supervised import entropies
from pnpscale.system.errors import UserError
from pnpscale.tasks.base import Answering
from pnpscale.tasks.scores import Judged, Scores, Sums


@dataclass(frozen=True)
class Classify(Answering):
    name: str = "classify"

    activity, error_name, changed_cases, losses = "Training to classify", "Brier score", 256, entropies
    measure = "auc"
    recipes: ClassVar = {"muon": (5e-3, 700), "adamw": (3e-3, 1600)}

    def layers(self, model: Architecture) -> dict[str, Layer]:
        return {"head": Layer("head", model.token_width, self.questions, model.token_width // 4, 1)}

    def __call__(self, model: Parts, tokens: Tensor, pooled: Tensor, maps: list[Tensor]) -> Tensor:
        return model.through(pooled, "head") + model.get_parameter("bias")

    def check(self, config: TrainConfig, dataset: Dataset) -> None:
        super().check(config, dataset)
        if (plan := dataset.preprocessing.volume) and plan.spacing:
            raise UserError(
                "These volumes were packed to segment. To classify them, pack with task=classify."
            )
        if config.data.crop:
            raise UserError("data.crop is for segmentation.")

    def repeats(self, config: TrainConfig, counts: list[int]) -> list[int]:
        if self.questions > 1:  # what is rare for one is common for another
            return [1, 1, 1, 0]
        least = config.data.least_share
        wanted = least / (1 - least) * max(counts[Label.NOT_P], counts[Label.P])
        return [*(max(int(wanted / counts[label]), 1) for label in (Label.NOT_P, Label.P)), 1, 0]

    def sum_up(self, sums: Sums, logits: Tensor, labels: Tensor, final: bool) -> None:
        sums.add(logits=logits)

    def scores(self, sums: Sums, labels: np.ndarray, groups: np.ndarray, final: bool, joint: bool) -> Scores:
        logits, truth = torch.from_numpy(sums.table("logits")).double(), torch.from_numpy(labels.copy())
        probabilities = logits.sigmoid().numpy()
        # At a full learning rate all logits drift together. That hides plateaus, and the band undoes it.
        loss = partial(_mean_loss, logits, truth)
        centred = minimize_scalar(loss, bounds=(-10, 10), method="bounded").fun
        cases = class_scores(probabilities, labels, np.arange(len(labels)))
        units = class_scores(probabilities, labels, groups, joint)
        return Scores({"loss": loss(0), "auc": auc(*cases)}, float(centred), cases, units)

    def headline(self, probabilities: np.ndarray, tally: Tally) -> dict[str, Estimate | None]:
        return {self.measure: auc_estimate(probabilities, tally)}

    def influence(self, probabilities: np.ndarray, tally: Tally) -> tuple[float, np.ndarray]:
        return auc_influence(probabilities, tally)

    def errors(self, judged: Judged) -> np.ndarray:
        counts = judged.tally.zones.sum(2)
        targets = (counts[:, 1] + counts[:, 2] / 2) / np.where(counts.any(1), counts.sum(1), np.nan)
        return np.square(judged.probabilities - targets)

    def worst(self, judged: Judged, labels: np.ndarray) -> dict[str, np.ndarray]:
        from_truth = np.abs(judged.probabilities - (labels == Label.P))
        from_middle = np.abs(judged.probabilities - (judged.band.lower + judged.band.upper) / 2)
        undecided = judged.tally.zones[:, :, 1].sum(1)
        return {"errors": judged.tally.errors.sum(1) * from_truth, "undecided": undecided * (2 - from_middle)}

    def example(self, judged: Judged, number: int, case: Arrays) -> tuple[str, Arrays]:
        return f"is {LABEL_NAMES[Label(int(case['labels']))]}, scored {judged.probabilities[number]:.3f}", {}

    def answer(
        self, logits: np.ndarray, shape: tuple[int, ...], band: Band, device: torch.device
    ) -> tuple[float, dict[str, Any]]:
        return float(logits), {}


def _mean_loss(logits: Tensor, labels: Tensor, shift: float) -> float:
    return entropies(logits + shift, labels).mean().item()
