"""The keys of the commands that take a saved model."""

from dataclasses import dataclass
from typing import Any

from pnpscale.config.band import BandConfig
from pnpscale.config.cluster import SpreadConfig
from pnpscale.config.pack import decimal_mark
from pnpscale.config.schema import REQUIRED, section, setting

SPLIT_CHOICES = ("train", "val", "calibration", "test", "all")


def _model() -> Any:
    return setting(REQUIRED, "The model folder of a run.")


def _device() -> Any:
    return setting("auto", "auto takes a GPU if there is one.", choices=("auto", "cpu", "cuda"))


@dataclass
class PackedData:
    path: str = setting(REQUIRED, "A folder written by pack, at the model's size.")


@dataclass
class PredictConfig(SpreadConfig):
    """Answer P, not-P or undecided for every image or table row, in out/predictions.csv.

    A segmentation model also writes its best masks to out/masks/, where 255 is P and 0 is not-P, and to
    out/bands/ the same with 128 for what is undecided.
    """

    model: str = _model()
    source: str = setting(
        REQUIRED, "A folder, which is searched recursively, a zip file, one image, or a table."
    )
    out: str = setting("predictions", "The folder to write to.")
    decimal: str | None = decimal_mark()
    device: str = _device()
    explain: bool = setting(
        False,
        "Also write out/maps/: where each image's score comes from, and what fields and words add to it.",
    )


@dataclass
class EvaluateConfig(SpreadConfig):
    """Measure a model on labelled cases, and check its certificate against them.

    Writes metrics.json, cases.csv and report.html.
    """

    model: str = _model()
    data: PackedData = section(PackedData)
    split: list[str] = setting(["test"], "The split, or a list of them.", choices=SPLIT_CHOICES)
    out: str = setting("evaluation", "The folder to write to.")
    device: str = _device()
    by: list[str] = setting([], "Columns of the labels' table to give figures by, as in by=[site,sex].")
    against: str | None = setting(None, "Another model, to compare with on the same cases by a paired test.")


@dataclass
class CalibrateConfig:
    """Fit a new band on labelled cases that the model has not trained on, and save it as a new model."""

    model: str = _model()
    data: PackedData = section(PackedData)
    split: list[str] = setting(["calibration"], "The split, or a list of them.", choices=SPLIT_CHOICES)
    out: str = setting(REQUIRED, "The folder for the new model.")
    band: BandConfig = section(BandConfig)
    device: str = _device()


@dataclass
class ExportConfig:
    """Write a model as ONNX, with its band, and check that onnxruntime gives the same answers."""

    model: str = _model()
    out: str = setting("model.onnx", "The file to write, or a folder for model.onnx.")
