"""The `predict` command: a row per case, and a mask for a segmentation model."""

import csv
import io
import itertools
import sys
from collections import Counter
from pathlib import PurePosixPath

from PIL import Image
from upath import UPath

from pnpscale.config.deploy import PredictConfig
from pnpscale.data.files import SourceFile, fold, list_images
from pnpscale.errors import UserError
from pnpscale.model.predictor import Predictor
from pnpscale.report.words import guarantee
from pnpscale.storage import csv_text, locate


def write_predictions(config: PredictConfig) -> None:
    predictor, out = Predictor(config.model, config.device), locate(config.out)
    rows, masks = predictor.description.preprocessing.rows, {}
    files = []
    if predictor.description.architecture.task == "segment":
        files = _without_earlier_masks(list_images(config.source), out)
        masks = _mask_paths(files, out / "masks")
    answers = predictor.stream(files if masks else locate(config.source), config.decimal)
    first, cut = next(answers), 0  # a table that does not fit is refused before anything is written
    ids = ["id"] if first.id is not None else []
    out.mkdir(parents=True, exist_ok=True)
    partial, decisions = out / "predictions.csv.partial", Counter[str]()
    with partial.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["source", "probability", "decision", "reason", *ids])
        for answer in itertools.chain([first], answers):
            texts = map(csv_text, [answer.reason, *(answer.id or "" for _ in ids)])
            table.writerow([csv_text(answer.source), answer.probability, answer.decision, *texts])
            cut += answer.cut
            decisions[answer.decision] += 1
            if answer.error:
                print(f"warning: {answer.source}: {answer.error}", file=sys.stderr)
            if answer.mask is not None:
                png = io.BytesIO()
                Image.fromarray(answer.mask).save(png, "PNG", compress_level=1)
                masks[answer.source].parent.mkdir(parents=True, exist_ok=True)
                masks[answer.source].write_bytes(png.getvalue())
    if set(decisions) == {"unreadable"}:
        raise UserError(f"None of the cases in {config.source} could be read.")
    partial.fs.mv(partial.path, (out / "predictions.csv").path)
    counts = ", ".join(f"{count:,} {decision}" for decision, count in decisions.most_common())
    print(f"{counts}: {out / 'predictions.csv'}")
    if rows and cut:
        print(f"{cut:,} texts were cut after {rows.words} subwords.")
    if not predictor.band.certified:
        print(guarantee(predictor.band))


def _without_earlier_masks(files: list[SourceFile], out: UPath) -> list[SourceFile]:
    folder = out / "masks"
    if folder.exists() and not any(out.glob("predictions.csv*")):
        raise UserError(f"{folder} was not written by predict, and would be overwritten. Choose another out.")
    return [file for file in files if not str(file.path).startswith(f"{folder}/")]


def _mask_paths(files: list[SourceFile], folder: UPath) -> dict[str, UPath]:
    """`a.jpg` gets `a.png`. Where `a.jpg` and `a.tif` would then collide, each keeps its whole name."""
    names = {file.name: PurePosixPath(file.name.lstrip("/")) for file in files}
    uses = Counter(fold(str(name)) for path in names.values() for name in (path.with_suffix(""), path))
    return {
        name: folder / f"{path if uses[fold(str(path.with_suffix('')))] > 1 else path.with_suffix('')}.png"
        for name, path in names.items()
    }
