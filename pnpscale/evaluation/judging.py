"""Cases as a finished model answers them: sums over any share of them, and the verdict on all."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from pnpscale.band import Band
from pnpscale.band.metrics import Tally
from pnpscale.band.shift import Shift, count_below
from pnpscale.decode.labels import Label
from pnpscale.evaluation.lesions import lesion_figures
from pnpscale.model.operator import Outputs
from pnpscale.model.safeguards import Safeguards, views_of
from pnpscale.tasks.base import Answering
from pnpscale.tasks.scores import Answers, Judged, Scores, Sums, slabs


def judging_sums(
    task: Answering,
    safeguards: Safeguards,
    outputs: Iterable[tuple[np.ndarray, Outputs, Tensor]],
    as_written: Callable[[Answers], Answers],
    spacing: list[float] | None = None,
) -> Sums:
    """With `spacing`, lesions are measured too. It is empty for images, whose unit is a file's pixel."""
    extent = np.zeros(0)  # of the latest scan, in mm
    band, reference, sums = safeguards.band, safeguards.reference, Sums()
    cautious = reference.band_under(Shift(0, 0, gross=False), band) if reference else band

    def inspected() -> Answers:
        nonlocal extent
        for places, own, labels in outputs:
            extent = np.multiply(own.logits.shape[2:], spacing) if spacing else extent
            sums.add(unfamiliar=safeguards.unfamiliar(own.traits)[: len(places)])
            if reference:
                sums.total(below=count_below(reference.edges, views_of(own)[: len(places)]))
            yield places, own.logits[:, 0], labels

    for places, logits, labels in as_written(inspected()):
        logits, labels = logits[: len(places)], labels[: len(places)]
        task.sum_up(sums, logits, labels, True)
        counts = sum(
            torch.stack([_counts(each, *slab) for each in (band, cautious)], 1)
            for slab in slabs(logits, labels)
        )
        sums.add(places=places, highest=logits.reshape(len(places), -1).amax(1), counts=counts)
        if spacing is not None:
            found = ((logits[0] >= 0) & (labels[0] <= Label.P)).cpu().numpy()
            truth = (labels[0] == Label.P).cpu().numpy()
            sums.add(
                lesions=np.array(
                    [lesion_figures(found, truth, extent / truth.shape if spacing else np.ones(2))]
                )
            )
    return sums


def judged(sums: Sums, scores: Scores, safeguards: Safeguards, groups: np.ndarray) -> Judged:
    """As `predict` would answer them in one batch."""
    band, reference = safeguards.band, safeguards.reference
    shift = reference.shift_of(sums.totals["below"], len(groups)) if reference and len(groups) else None
    unfamiliar, counts = sums.table("unfamiliar") > 0, sums.table("counts", 2, 3, 4)
    return Judged(
        scores,
        _tally(counts[:, int(bool(shift))], unfamiliar | bool(shift and shift.gross), groups),
        expit(sums.table("highest").astype(float)),
        unfamiliar,
        reference.band_under(shift, band) if reference else band,
        shift,
        _tally(counts[:, 0], unfamiliar, groups),
    )


def _counts(band: Band, logits: Tensor, labels: Tensor) -> Tensor:
    """Cases × labels × (below the band, above it, all, from 0.5 up)."""
    below, above = band.sides(logits)
    classes = [labels == label for label in (Label.NOT_P, Label.P, Label.AMBIGUOUS)]
    counts = [(own & kind).count_nonzero(1) for own in classes for kind in (below, above, own, logits >= 0)]
    return torch.stack(counts, 1).unflatten(1, (len(classes), -1))


def _tally(counts: np.ndarray, withheld: np.ndarray, groups: np.ndarray) -> Tally:
    below, above, everything, found = np.moveaxis(counts, -1, 0)
    below, above = (side * ~withheld[:, None] for side in (below, above))
    return Tally(np.stack([below, everything - below - above, above], -1), found[:, :2], groups)
