"""What decides whether a score becomes an answer."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pnpscale.band import Band
from pnpscale.band.shift import Reference
from pnpscale.model.familiarity import Familiarity
from pnpscale.model.operator import Outputs


@dataclass(frozen=True)
class Safeguards:
    band: Band
    familiarity: Familiarity | None = None  # format 1 has none
    reference: Reference | None = None  # formats before 4 have none

    def unfamiliar(self, traits: Tensor) -> Tensor:
        return (self.familiarity.strangeness(traits) if self.familiarity else traits[:, 0] * 0) > 1


def views_of(outputs: Outputs) -> np.ndarray:
    """For the test of a shift. A mask is represented by its most likely pixel."""
    return torch.column_stack([outputs.peaks, outputs.traits]).cpu().numpy()
