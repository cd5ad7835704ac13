"""The `predict` command: a row per case, and two masks for a segmentation model."""

import csv
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from PIL import Image
from upath import UPath

from pnpscale.band.shift import LEAST_CASES
from pnpscale.config.deploy import PredictConfig
from pnpscale.data.files import SourceFile, fold, is_image, is_litter, list_files, outside
from pnpscale.data.inputs import Input, images_among, passed_over
from pnpscale.data.sheets import SHEET_SUFFIXES, sheets_among
from pnpscale.errors import UserError
from pnpscale.model.predictor import Prediction, Predictor
from pnpscale.outputs import replacing, written_names
from pnpscale.report.words import guarantee, labelled
from pnpscale.storage import csv_text, locate

TABLE = "predictions.csv"


def write_predictions(config: PredictConfig) -> None:
    predictor, out = Predictor(config.model, config.device), locate(config.out)
    segments = predictor.description.architecture.task == "segment"
    names = [TABLE, "masks", "bands"] if segments else [TABLE]
    own = [out / name for name in written_names(out, names)]
    listed = outside(list_files(config.source, with_litter=True), own)
    with replacing(out, names, [config.source, config.model]) as folder:
        inputs, others = _inputs(config.source, listed, predictor)
        answers = predictor.stream(inputs, config.decimal)
        if segments and isinstance(inputs, list):
            answers = _writing_masks(answers, inputs, folder)
        counts, shift = _write_table(answers, folder / TABLE)
        cut = counts.pop("cut")
        if set(counts) == {"unreadable"}:
            raise UserError(f"None of the cases in {config.source} could be read.")
    print(", ".join(f"{count:,} {decision}" for decision, count in counts.most_common()) + f": {out / TABLE}")
    rows, notes = predictor.description.preprocessing.rows, [passed_over(others)] if others else []
    notes += [f"{cut:,} texts were cut after {rows.words} subwords."] if rows and cut else []
    verdict = [shift] if shift else [guarantee(predictor.band), _untested(predictor, counts)]
    audit = predictor.description.provenance.get("audit", [])
    print(labelled({"Band": verdict, "Audit": audit, "Input": notes}))


def _inputs(
    source: str, listed: list[SourceFile], predictor: Predictor
) -> tuple[Input | list[SourceFile], list[SourceFile]]:
    """What the predictor takes, and the files that it will not read. Our own hidden files do not count."""
    files = [file for file in listed if f"/.{TABLE}." not in f"/{file.name}"]
    if rows := predictor.description.preprocessing.rows:
        tables = sheets_among([file for file in files if not is_litter(file.name)])
        unread = (file for file in files if file not in tables and not (rows.image_column and is_image(file)))
        return locate(source), list(unread)
    if source.lower().endswith(SHEET_SUFFIXES) and predictor.description.architecture.task != "segment":
        return locate(source), []
    return images_among(files, source)


def _untested(predictor: Predictor, counts: Counter[str]) -> str:
    if not predictor.sees_shifts:
        return "This model cannot test a batch for a shift. Run calibrate to add that."
    few = counts.total() - counts["unreadable"] < LEAST_CASES
    return f"Fewer than {LEAST_CASES} cases cannot be tested for a shift." * few


def _write_table(answers: Iterable[Prediction], path: UPath) -> tuple[Counter[str], str]:
    """Returns the count of each decision and of the cut texts, and what is to be said of a shift."""
    counts, shift = Counter({"cut": 0}), ""
    with path.open("w", encoding="utf-8", newline="") as file:
        # With these line ends, the csv module leaves a carriage return unquoted.
        plain, quoted = (
            csv.writer(file, lineterminator="\n", quoting=how) for how in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
        )
        for at, answer in enumerate(answers):
            if not at:
                ids = ["id"] if answer.id is not None else []
                plain.writerow(["source", "probability", "decision", "reason", *ids, "certified"])
            source, *texts = map(csv_text, [answer.source, answer.reason, *(answer.id or "" for _ in ids)])
            row = [source, answer.probability, answer.decision, *texts, str(answer.certified).lower()]
            (quoted if "\r" in source + "".join(texts) else plain).writerow(row)
            counts[answer.decision] += 1
            counts["cut"] += answer.cut
            shift = shift or answer.shift
            if answer.error:
                print(f"warning: {answer.source}: {answer.error}", file=sys.stderr)
    return counts, shift


def _writing_masks(
    answers: Iterable[Prediction], files: list[SourceFile], out: UPath
) -> Iterator[Prediction]:
    """`a.jpg` gets `a.png`. Where `a.jpg` and `a.tif` would then collide, each keeps its whole name."""
    paths = {file.name: PurePosixPath(file.name.lstrip("/")) for file in files}
    uses = Counter(
        name for path in paths.values() for name in {fold(str(path.with_suffix(""))), fold(str(path))}
    )
    for answer in answers:
        path = paths[answer.source]
        name = path if uses[fold(str(path.with_suffix("")))] > 1 else path.with_suffix("")
        for folder, mask in (("masks", answer.mask), ("bands", answer.band_mask)):
            if mask is not None:
                (target := out / folder / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(mask).save(target.path, "PNG", compress_level=1)
        yield answer
