"""The settings of `pack`."""

from dataclasses import dataclass
from typing import Any

from pnpscale.config.cluster import SpreadConfig
from pnpscale.config.schema import REQUIRED, setting


def decimal_mark() -> Any:
    return setting(None, "The table's decimal mark, if its numbers leave that open.", choices=(".", ","))


@dataclass
class PackConfig(SpreadConfig):
    """Check images or table rows, split them without leakage, and write the shards that train reads."""

    source: str = setting(
        REQUIRED,
        "A folder, zip or URL with class folders, images and a label table, images and masks, or "
        "WebDataset shards; a MedMNIST .npz file; or a CSV, Excel or Parquet table with a row per case.",
    )
    out: str = setting(REQUIRED, "The folder or URL to write: new, empty, or an earlier pack to replace.")
    task: str = setting("classify", "One label per image, or per pixel.", choices=("classify", "segment"))
    positive: list[str] = setting(
        [],
        "The class folders or label values that mean P, as in positive=[2,3,4]. The rest mean not-P. "
        "For task=segment these are mask values, colours (#ff0000) or outlines' names, by default all but 0.",
    )
    questions: list[str] = setting(
        [],
        "Several yes/no questions for one model: label columns, findings in a cell, classes, or mask values. "
        "In a column, positive= names what means yes, if that is not 1, yes or true.",
    )
    ambiguous: list[str] = setting([], "The classes or mask values that are neither P nor not-P.")
    ignore: list[str] = setting([], "The mask values that do not count, or classes to pack without a label.")
    negative: list[str] = setting([], "Labels that are not-P although they contain a positive class's name.")
    blank: str | None = setting(
        None, "What an empty label cell means.", choices=("not-P", "ambiguous", "unlabelled")
    )
    any_row: bool = setting(
        False, "Each row of a case is one of its findings, so one positive row makes it P."
    )
    intensity: list[str] = setting(
        [],
        "For images of more than 8 bits, the values of black and white, as in [-160,240], or each for a "
        "scale per image. By default one scale is chosen from the whole set.",
    )
    masks_follow: str | None = setting(
        None,
        "Whether masks were drawn on images as EXIF has them shown, or as stored.",
        choices=("shown", "stored"),
    )
    size: Any = setting(
        None,
        "The side, or [HEIGHT,WIDTH], that images are stored at. By default their usual shape, shrunk to "
        "about 224 pixels a side unless masks have thin structures. Volumes take [DEPTH,HEIGHT,WIDTH].",
        least=8,
        most=2048,
    )
    spacing: list[float] = setting(
        [],
        "For volumes with masks, the mm between voxels: up, back and sideways. By default the median.",
        least=1e-6,
    )
    series: bool | None = setting(
        None,
        "Whether each folder of DICOM files is one volume. By default, if most hold one series of slices.",
    )
    channels: int | None = setting(None, "By default 3 if the images have colour.", choices=(1, 3))
    group: str | None = setting(
        None,
        "What names the patient: a column of the label table, or a regular expression searched in the "
        "file's name, then in its path. By default a patient id is looked for; group=none turns that off.",
    )
    labels: list[str] = setting(
        [],
        "Tables with a row per image, COCO files, or a folder of them; by default those in the source. "
        "labels=none packs the images without labels.",
    )
    label_column: str | None = setting(None, "The table's column of labels, if that is not evident.")
    id_column: str | None = setting(None, "The table's column of file names or ids, if that is not evident.")
    split_column: str | None = setting(None, "The table's column of splits; by default one named split.")
    text_column: list[str] = setting([], "The columns of free text. By default, those that plainly are.")
    image_column: str | None = setting(
        None, "The column with each row's image, as a path from the table's folder."
    )
    columns: list[str] = setting([], "The fields to learn from. By default all but the label and ids.")
    exclude: list[str] = setting([], "Columns to leave out.")
    categorical: list[str] = setting([], "Columns whose numbers are codes, not amounts.")
    text_length: int = setting(256, "Texts are cut after this many subwords.", least=1, most=8192)
    decimal: str | None = decimal_mark()
    mask_name: str | None = setting(
        None, "The folder name or name suffix that marks masks, if it is not a usual one such as mask or gt."
    )
    resplit: bool = setting(False, "Disregard the source's own splits and make new ones.")
    splits_from: str | None = setting(
        None, "An earlier pack whose cases keep their splits. By default, the one that out replaces."
    )
    test_fraction: float = setting(0.15, "The share for a test split, if none is given.", least=0, most=0.4)
    val_fraction: float = setting(
        0.1, "The share for a validation split, if none is given.", between=(0, 0.3)
    )
    calibration_fraction: float | None = setting(
        None, "The share for calibration; by default 5-25%, as the band needs.", least=0, most=0.4
    )
    epsilon: float = setting(0.05, "The band.epsilon to size the calibration split for.", between=(0, 1))
    delta: float = setting(0.1, "The band.delta to size the calibration split for.", between=(0, 1))
    fold: int | None = setting(
        None, "The cross-validation fold, from 0, to hold out: as test, or as val if test is given.", least=0
    )
    folds: int = setting(5, "The number of cross-validation folds.", least=2)
    seed: int = setting(0, "Decides the splits and the order in the shards.", least=0)
    skip_bad: bool = setting(False, "Leave out and list the files that have problems, instead of stopping.")
    compress: bool | None = setting(
        None, "Compress images and masks without loss. By default, if out is in an object store."
    )
