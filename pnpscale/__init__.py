"""Self-sizing models that answer P, not-P or undecided."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pnpscale.deploy.predictor import Predictor
    from pnpscale.system.storage import Location

__version__ = "0.5.0"


def load(path: "Location", device: str = "auto") -> "Predictor":
    """Open a saved model from a local path or an fsspec URL."""
    from pnpscale.deploy.predictor import Predictor  # here, so that --help does not wait for torch

    return Predictor(path, device)
