"""`evaluate` and `calibrate`: a saved model on packed cases, in one process."""

import dataclasses

import torch
from upath import UPath

from pnpscale.band import Band
from pnpscale.band.certificate import certify_classes
from pnpscale.band.metrics import auc
from pnpscale.config.deploy import CalibrateConfig, EvaluateConfig
from pnpscale.data.dataset import SPLITS, Dataset, Label
from pnpscale.data.items import some
from pnpscale.data.labels import label_key
from pnpscale.data.reader import SplitReader, check_shards
from pnpscale.data.subset import Subset
from pnpscale.devices import full_precision
from pnpscale.errors import UserError
from pnpscale.evaluation.assessment import assess
from pnpscale.evaluation.calibration import reference_from, remember
from pnpscale.evaluation.curves import LIMITS
from pnpscale.evaluation.held_out import HeldOut, Judged
from pnpscale.evaluation.scoring import Scores
from pnpscale.model.bundle import FILES, Bundle, Safeguards, load_bundle, save_bundle
from pnpscale.model.familiarity import CASES
from pnpscale.model.known_cases import ALL_USES, TRAINED, known_among
from pnpscale.model.predictor import batch_size, is_certified, reason
from pnpscale.outputs import replacing
from pnpscale.report.words import guarantee, labelled, left_out_text, metric_lines, thresholds
from pnpscale.storage import locate, write_csv, write_json

EVALUATION_FILES = ("metrics.json", "cases.csv", "report.html", "report")


def evaluate(config: EvaluateConfig) -> None:
    from pnpscale.report.page import write_report  # matplotlib is slow to import

    bundle, out = load_bundle(locate(config.model), config.device), locate(config.out)
    band = bundle.safeguards.band
    with replacing(out, EVALUATION_FILES, [config.model, config.data.path]) as folder:
        dataset, cases, left_out = _cases(bundle, config, ALL_USES)
        audit = _audit(bundle, dataset)
        with torch.no_grad(), full_precision():
            judged = cases.judge(bundle.model, bundle.safeguards)
            _check_direction(bundle, dataset, judged.scores)
            assessment = assess(cases, judged, bundle.model, bundle.safeguards, dataset.positive, audit)
        notes = {"band": assessment["band"], "audit": audit, "left_out": left_out}
        write_json(folder / "metrics.json", assessment["metrics"] | notes)
        _write_cases(folder / "cases.csv", cases, judged, band)
        write_report(folder, assessment | {"left_out": left_out_text(left_out)})
    parts = {
        "Band": [thresholds(band), guarantee(band)],
        "Cases": [*metric_lines(assessment["metrics"]), left_out_text(left_out)],
        "Audit": audit,
        "Report": [str(out / "report.html")],
    }
    print(labelled(parts))


def calibrate(config: CalibrateConfig) -> None:
    bundle, out = load_bundle(locate(config.model), config.device), locate(config.out)
    if (out / "model.json").exists() or (out / "model").exists():
        raise UserError(f"{out} already holds a model. Choose another out, or remove it.")
    model, before, limits = bundle.model, bundle.safeguards, config.band
    if before.band.unit == "pixels" and not limits.epsilon:  # only validation cases may choose it
        limits = dataclasses.replace(limits, epsilon=min(before.band.epsilon, LIMITS[-1]))
    with replacing(out, FILES, [config.model, config.data.path]) as folder, torch.no_grad(), full_precision():
        # Its calibration cases may serve again, since they have not changed its scores.
        dataset, cases, left_out = _cases(bundle, config, TRAINED)
        scores, familiarity = cases.score(model, final=True, joint=limits.rule == "joint"), before.familiarity
        _check_direction(bundle, dataset, scores)
        if familiarity and dataset.fingerprint != bundle.description.provenance.get("data"):
            familiarity = familiarity.admitting(cases.traits(model, CASES))
        band = certify_classes(scores.units, limits, pixels=cases.task == "segment")
        if not band.certified and band.rule != "fixed":
            more = (
                ""
                if "all" in config.split
                else "split=all takes every case that the model has not trained on."
            )
            lines = "No model was written.", guarantee(band), left_out_text(left_out), more
            raise UserError(" ".join(filter(None, lines)))
        same_cases = any(
            (each.use, each.data, each.splits) == ("calibration", dataset.fingerprint, cases.splits)
            for each in bundle.known
        )
        reference = (same_cases and before.reference) or reference_from(model, cases, scores.units, None)
        audit, origin = _audit(bundle, dataset), {"data": dataset.fingerprint, "splits": cases.splits}
        provenance = bundle.description.provenance | {"calibrated_on": origin, "audit": audit}
        description = dataclasses.replace(bundle.description, band=band, provenance=provenance)
        known = [each for each in bundle.known if each.use in TRAINED]
        known.append(remember("calibration", dataset, cases.splits, description.preprocessing))
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        save_bundle(folder, description, weights, Safeguards(band, familiarity, reference), known)
    parts = {"Band": [thresholds(band), guarantee(band)], "Cases": [left_out_text(left_out)], "Audit": audit}
    print(labelled(parts | {"Model": [str(out)]}))


def _cases(
    bundle: Bundle, config: EvaluateConfig | CalibrateConfig, uses: tuple[str, ...]
) -> tuple[Dataset, HeldOut, dict[str, int]]:
    """Without those that the model has met in one of these uses, and with their number by split."""
    dataset, task, wanted = (
        Dataset.open(config.data.path),
        bundle.description.architecture.task,
        bundle.description.preprocessing,
    )
    if wanted.channels and (dataset.preprocessing.size, dataset.preprocessing.channels) != (
        wanted.size,
        wanted.channels,
    ):
        raise UserError(
            f"{dataset.root} does not fit the model. "
            f"Pack it with size={wanted.size} channels={wanted.channels}."
        )
    columns, packed = (each.rows.columns if each.rows else {} for each in (wanted, dataset.preprocessing))
    if lacking := [
        f"{name} ({kind})" for name, kind in columns.items() if kind != "image" and packed.get(name) != kind
    ]:
        raise UserError(
            f"{dataset.root} lacks the model's column {some(lacking, 30)}. Pack it again with that."
        )
    if task == "segment" and not dataset.has_masks:
        raise UserError(f"{dataset.root} has no masks. Pack it with task=segment.")
    splits = [split for split in SPLITS if {split, "all"} & set(config.split)]
    if not any(sum(dataset.splits[split].labels[: Label.AMBIGUOUS]) for split in splits):
        raise UserError(f"{dataset.root} has no P or not-P cases in split={','.join(config.split)}.")
    check_shards(dataset)
    if not wanted.rows and not all(dataset.index(split)["image"]["size"].all() for split in splits):
        raise UserError(f"The model takes images alone, and some cases in {dataset.root} have none.")
    _check_meaning(bundle, dataset)
    met = {split: known_among(dataset, split, bundle.known, uses) for split in splits}
    readers = {
        split: Subset(SplitReader(dataset, split, task == "segment", wanted), left_out=met[split])
        for split in splits
    }
    cases, counts = (
        HeldOut(readers, task, batch_size(bundle)),
        {split: int(met[split].sum()) for split in splits},
    )
    if not (cases.labels <= Label.P).any():
        raise UserError(
            f"All {sum(counts.values()):,} cases in split={','.join(config.split)} took part in training or "
            "calibrating the model. Choose another split, or pack new cases."
        )
    return dataset, cases, counts


def _check_meaning(bundle: Bundle, dataset: Dataset) -> None:
    """Another site may have other names for its classes, but not another meaning for the same name."""
    provenance = bundle.description.provenance
    theirs = _classes(provenance.get("classes"), provenance.get("positive", dataset.positive))
    own = _classes(dataset.classes, dataset.positive)
    positives = [{name for name, label in classes.items() if label == Label.P} for classes in (theirs, own)]
    # Where an earlier format has not recorded the not-P classes, they are all the others.
    unrecorded = not (provenance.get("classes") and dataset.classes)
    differs = unrecorded and positives[0] & positives[1] and positives[0] != positives[1]
    if differs or any(theirs.get(name, label) != label for name, label in own.items()):
        raise _other_meaning(bundle, dataset, "")


def _check_direction(bundle: Bundle, dataset: Dataset, scores: Scores) -> None:
    trained = bundle.description.provenance.get("positive", dataset.positive)
    if set(map(label_key, trained)) != set(map(label_key, dataset.positive)):
        if (value := auc(*scores.cases)) is not None and value < 0.5:
            raise _other_meaning(bundle, dataset, f", and its AUC here is {value:.2f}")
        print(f"P is {_named(dataset.positive)} in these cases, and was {_named(trained)} in training.")


def _classes(recorded: dict[str, int] | None, positive: list[str]) -> dict[str, int]:
    return recorded or dict.fromkeys(map(label_key, positive), Label.P)


def _other_meaning(bundle: Bundle, dataset: Dataset, evidence: str) -> UserError:
    return UserError(
        f"P has another meaning in {dataset.root}: it is {_named(dataset.positive)}, but for the model it is "
        f"{_named(bundle.description.provenance['positive'])}{evidence}. Pack it with the model's positive=."
    )


def _named(positive: list[str]) -> str:
    return some(positive, 20) or "every mask value but 0"


def _audit(bundle: Bundle, dataset: Dataset) -> list[str]:
    own = bundle.description.provenance.get("audit", [])
    others = (f"In the held-out cases' pack: {text}" for text in dataset.audit if text not in own)
    return list(dict.fromkeys([*own, *others]))


def _write_cases(path: UPath, cases: HeldOut, judged: Judged, band: Band) -> None:
    unfamiliar, decisions = judged.unfamiliar.tolist(), judged.decisions.tolist()
    table = {
        "source": cases.sources(),
        "label": cases.labels.tolist(),
        "probability": judged.probabilities.tolist(),
        "decision": decisions,
        "reason": list(map(reason, decisions, band.choose(judged.probabilities), unfamiliar)),
    } | ({"dice": judged.tally.dice.tolist()} if cases.task == "segment" else {})
    table["certified"] = [str(is_certified(judged.band, len(cases), odd)).lower() for odd in unfamiliar]
    write_csv(path, table, zip(*table.values(), strict=True))
