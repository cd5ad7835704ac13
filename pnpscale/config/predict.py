"""The keys of `predict`."""

from dataclasses import dataclass

from pnpscale.config.schema import REQUIRED, setting


@dataclass
class PredictConfig:
    """Answer P, not-P or undecided for every image, in out/predictions.csv.

    A segmentation model also writes out/masks/, where 255 is P, 0 is not-P and 128 is undecided.
    """

    model: str = setting(REQUIRED, "The model folder of a run.")
    source: str = setting(REQUIRED, "A folder, which is searched recursively, a zip file, or one image.")
    out: str = setting("predictions", "The folder to write to.")
    device: str = setting("auto", "auto takes a GPU if there is one.", choices=("auto", "cpu", "cuda"))
