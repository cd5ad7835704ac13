"""What a model takes from the cases that trained and calibrate it, in `train` and `calibrate` alike."""

import numpy as np

from pnpscale import ranks
from pnpscale.band.shift import Reference
from pnpscale.data.dataset import Dataset, Preprocessing
from pnpscale.data.identity import stored_keys
from pnpscale.data.order import share
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.scoring import Classes
from pnpscale.model.known_cases import KnownCases
from pnpscale.model.operator import Operator


def reference_from(
    model: Operator, cases: HeldOut, classes: Classes, validation: HeldOut | None
) -> Reference | None:
    """`classes` are the calibration `cases`' final scores. Validation cases like them sharpen the test."""
    parts = [each.views(model) for each in (cases, validation) if each]
    if not cases:
        return None
    alone = Reference.fit(*parts[0], classes)
    if len(parts) == 1 or not alone.explains(parts[1][0]):
        return alone
    views, labels, groups = map(np.concatenate, zip(*parts, strict=True))
    return Reference.fit(views, labels, groups, classes)


def remember(use: str, dataset: Dataset, splits: list[str], preprocessing: Preprocessing) -> KnownCases:
    """Each rank reads its share of the samples."""
    columns = list(preprocessing.rows.columns) if preprocessing.rows else []
    own = [
        stored_keys(
            dataset, split, columns, share(dataset.splits[split].samples, ranks.rank(), ranks.count())
        )
        for split in splits
    ]
    return KnownCases.of(use, dataset, splits, columns, np.concatenate(ranks.gather(np.concatenate(own))))
