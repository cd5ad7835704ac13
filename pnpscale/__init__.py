"""Self-sizing models that answer P, not-P or undecided."""

from typing import TYPE_CHECKING, Any

from pnpscale.system.errors import UserError

if TYPE_CHECKING:
    from pnpscale.deploy.predictor import Predictor
    from pnpscale.system.storage import Location

__all__ = ["UserError", "fit", "load"]
__version__ = "0.5.0"


def load(path: "Location", device: str = "auto") -> "Predictor":
    """Open a saved model from a local path or an fsspec URL."""
    from pnpscale.deploy.predictor import Predictor  # here, so that --help does not wait for torch

    return Predictor(path, device)


def fit(source: Any, out: "Location | None" = None, **keys: Any) -> "Predictor":
    """Pack a path or a data frame, train on it in the folder `out`, and return the model.

    `keys` are those of `pack` and `train`. Write `train.steps=500` as `train={"steps": 500}`.
    """
    from pnpscale.run import fit as fitting

    return load(fitting.fit(source, out, keys))
