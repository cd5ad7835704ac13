"""What a model keeps of the cases that calibrate it, in `train` and `calibrate` alike."""

import numpy as np

from pnpscale.band.shift import Reference
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.model.operator import Operator
from pnpscale.tasks.scores import Classes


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
