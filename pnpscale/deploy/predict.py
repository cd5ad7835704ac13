"""The `predict` command: a row per case, and two masks for a segmentation model."""

import csv
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

from upath import UPath

from pnpscale.band.shift import LEAST_CASES
from pnpscale.config.deploy import PredictConfig
from pnpscale.decode.files import list_files, outside
from pnpscale.deploy.mask_files import MaskWriter, mask_stems
from pnpscale.deploy.predictor import Prediction, Predictor
from pnpscale.deploy.spread import SavedModel, spread_answers
from pnpscale.evaluation.questions import band_lines
from pnpscale.evaluation.wording import guarantee
from pnpscale.inputs.cases import passed_over
from pnpscale.inputs.combined import Inputs
from pnpscale.render.text import labelled
from pnpscale.system.errors import UserError
from pnpscale.system.outputs import replacing, written_names
from pnpscale.system.storage import csv_text, locate, make_folder
from pnpscale.system.workers import Workers

TABLE = "predictions.csv"


def write_predictions(config: PredictConfig, workers: Workers | None = None) -> None:
    predictor, out = Predictor(config.model, "cpu" if workers else config.device), locate(config.out)
    folders = predictor.task.folders | ({"maps": "map_picture"} if config.explain else {})
    names, preprocessing = [TABLE, *folders], predictor.description.preprocessing
    own = [out / name for name in written_names(out, names)]
    listed = outside(list_files(config.source, with_litter=True), own)
    read = [config.source, config.model]
    with replacing(out, names, read, workers) as folder:
        files = [file for file in listed if f"/.{TABLE}." not in f"/{file.name}"]  # without our hidden ones
        inputs, others = Inputs(preprocessing)[-1].among(files, config.source)
        if predictor.task.folders and not isinstance(inputs, list):
            raise UserError("Masks are named after their images. Give a folder, a zip or an image as source.")
        masks = MaskWriter(
            folder, folders, mask_stems(inputs) if folders and isinstance(inputs, list) else {}
        )
        if workers:
            model = SavedModel.at(config.model, workers.device)
            answers = spread_answers(predictor, model, workers, inputs, config, masks.for_cases)
        else:
            answers = map(masks, predictor.stream(inputs, config.decimal, config.explain))
        if config.explain and preprocessing.rows:
            answers = _writing_contributions(answers, folder / "maps" / "contributions.csv")
        counts, shifts = _write_table(answers, folder / TABLE)
        cut = counts.pop("cut") // max(len(predictor.bands), 1)
        if set(counts) == {"unreadable"}:
            raise UserError(f"None of the cases in {config.source} could be read.")
    print(", ".join(f"{count:,} {decision}" for decision, count in counts.most_common()) + f": {out / TABLE}")
    notes = [passed_over(others)] if others else []
    notes += (
        [f"{cut:,} texts were cut after {preprocessing.rows.words} subwords."]
        if preprocessing.rows and cut
        else []
    )
    plain = {name: band for name, band in predictor.bands.items() if name not in shifts}
    verdict = [f"{name}. {text}" if name else text for name, text in shifts.items()]
    if plain or not shifts:
        verdict += [
            *(band_lines(plain) if plain else [guarantee(predictor.band)]),
            _untested(predictor, counts),
        ]
    audit = predictor.description.provenance.get("audit", [])
    print(labelled({"Band": verdict, "Audit": audit, "Input": notes}))


def _untested(predictor: Predictor, counts: Counter[str]) -> str:
    if not predictor.sees_shifts:
        return "This model cannot test a batch for a shift. Run calibrate to add that."
    few = counts.total() - counts["unreadable"] < LEAST_CASES * max(len(predictor.bands), 1)
    return f"Fewer than {LEAST_CASES} cases cannot be tested for a shift." * few


def _writing_contributions(answers: Iterable[Prediction], path: UPath) -> Iterator[Prediction]:
    make_folder(path.parent)
    with path.open("w", encoding="utf-8", newline="") as file:
        (table := csv.writer(file)).writerow(["source", "question", "part", "contribution"])
        for answer in answers:
            for name, fall in answer.contributions or ():
                table.writerow([*map(csv_text, [answer.source, answer.question or "", name]), fall])
            yield answer


def _write_table(answers: Iterable[Prediction], path: UPath) -> tuple[Counter[str], dict[str | None, str]]:
    """Returns the count of each decision and of the cut texts, and by question what is said of a shift."""
    counts, shifts = Counter({"cut": 0}), dict[str | None, str]()
    with path.open("w", encoding="utf-8", newline="") as file:
        # With these line ends, the csv module leaves a carriage return unquoted.
        plain, quoted = (
            csv.writer(file, lineterminator="\n", quoting=how) for how in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
        )
        for at, answer in enumerate(answers):
            if not at:
                ids = ["id"] if answer.id is not None else []
                asked, first = ["question"] if answer.question else [], answer.question
                plain.writerow(["source", "probability", "decision", "reason", *ids, "certified", *asked])
            source, *texts = map(csv_text, [answer.source, answer.reason, *(answer.id or "" for _ in ids)])
            row = [source, answer.probability, answer.decision, *texts, str(answer.certified).lower()]
            row += [csv_text(answer.question or "") for _ in asked]
            (quoted if "\r" in source + "".join(texts) else plain).writerow(row)
            counts[answer.decision] += 1
            counts["cut"] += answer.cut
            shifts |= {answer.question: answer.shift} if answer.shift else {}
            if answer.decision == "unreadable" and answer.question == first:
                print(f"warning: {answer.source}: {answer.reason}", file=sys.stderr)
    return counts, shifts
