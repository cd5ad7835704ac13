"""`evaluate` and `calibrate`: a saved model on packed cases, in one process."""

import dataclasses

import torch
from upath import UPath

from pnpscale.band import Band
from pnpscale.band.certificate import certify_classes
from pnpscale.config.deploy import CalibrateConfig, EvaluateConfig
from pnpscale.data.dataset import SPLITS, Dataset, Label
from pnpscale.data.items import some
from pnpscale.data.reader import SplitReader, check_shards
from pnpscale.devices import full_precision
from pnpscale.errors import UserError
from pnpscale.evaluation.assessment import assess
from pnpscale.evaluation.held_out import HeldOut, Judged
from pnpscale.model.bundle import Bundle, load_bundle, save_bundle
from pnpscale.model.familiarity import CASES
from pnpscale.model.predictor import batch_size, reason
from pnpscale.report.words import guarantee, labelled, metric_lines, thresholds
from pnpscale.storage import locate, write_csv, write_json


def evaluate(config: EvaluateConfig) -> None:
    from pnpscale.report.page import write_report  # matplotlib is slow to import

    bundle, out = load_bundle(locate(config.model), config.device), locate(config.out)
    _refuse_to_overwrite(out, ("report.html", "report", "cases.csv"), unless="metrics.json")
    (dataset, cases), band = _cases(bundle, config), bundle.band
    with torch.no_grad(), full_precision():
        judged = cases.judge(bundle.model, band, bundle.familiarity)
        assessment = assess(cases, judged, bundle.model, band, bundle.familiarity, dataset.positive)
    write_json(out / "metrics.json", assessment["metrics"] | {"band": assessment["band"]})
    _write_cases(out / "cases.csv", cases, judged, band)
    write_report(out, assessment)
    lines = metric_lines(assessment["metrics"])
    if seen := _trained_on(bundle, dataset, cases):
        lines.append(f"The {seen} split took part in training, so these figures flatter the model.")
    print(
        labelled(
            {
                "Band": [thresholds(band), guarantee(band)],
                "Cases": lines,
                "Report": [str(out / "report.html")],
            }
        )
    )


def calibrate(config: CalibrateConfig) -> None:
    bundle, out = load_bundle(locate(config.model), config.device), locate(config.out)
    if (out / "model.json").exists() or (out / "model").exists():
        raise UserError(f"{out} already holds a model. Choose another out, or remove it.")
    _refuse_to_overwrite(out, ("weights.safetensors",), unless="model.json")
    dataset, cases = _cases(bundle, config)
    if seen := _trained_on(bundle, dataset, cases):
        raise UserError(
            f"The {seen} split took part in training, so it certifies nothing. Use split=calibration."
        )
    with torch.no_grad(), full_precision():
        scores = cases.score(bundle.model, with_bins=True, joint=config.band.rule == "joint")
        familiarity = bundle.familiarity
        if familiarity and dataset.fingerprint != bundle.description.provenance.get("data"):
            familiarity = familiarity.admitting(cases.traits(bundle.model, CASES))
    band = certify_classes(scores.units, config.band)
    if not band.certified and band.rule != "fixed":
        more = "" if "all" in config.split else " If the model trained on none of this data, set split=all."
        raise UserError(f"No model was written. {guarantee(band)}{more}")
    origin = {"calibrated_on": {"data": dataset.fingerprint, "splits": cases.splits}}
    description = dataclasses.replace(
        bundle.description, band=band, provenance=bundle.description.provenance | origin
    )
    weights = {name: tensor.cpu() for name, tensor in bundle.model.state_dict().items()}
    save_bundle(out, description, weights, familiarity)
    print(labelled({"Band": [thresholds(band), guarantee(band)], "Model": [str(out)]}))


def _cases(bundle: Bundle, config: EvaluateConfig | CalibrateConfig) -> tuple[Dataset, HeldOut]:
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
    if dataset.positive != (trained := bundle.description.provenance.get("positive", dataset.positive)):
        print(f"P is {dataset.positive} in these cases, and was {trained} in training.")
    readers = {split: SplitReader(dataset, split, task == "segment", wanted) for split in splits}
    return dataset, HeldOut(readers, task, batch_size(bundle))


def _trained_on(bundle: Bundle, dataset: Dataset, cases: HeldOut) -> str | None:
    own = dataset.fingerprint == bundle.description.provenance.get("data")
    return next((split for split in cases.splits if own and split in ("train", "val")), None)


def _refuse_to_overwrite(out: UPath, names: tuple[str, ...], unless: str) -> None:
    taken = [name for name in names if (out / name).exists()]
    if out.is_file() or (taken and not (out / unless).exists()):
        raise UserError(f"{out / taken[0] if taken else out} would be overwritten. Choose another out.")


def _write_cases(path: UPath, cases: HeldOut, judged: Judged, band: Band) -> None:
    unfamiliar, decisions = judged.strangeness > 1, judged.decisions(band)
    table = {
        "source": cases.sources(),
        "label": cases.labels.tolist(),
        "probability": judged.probabilities.tolist(),
        "decision": decisions.tolist(),
        "reason": list(map(reason, decisions, unfamiliar)),
    } | ({"dice": judged.tally.dice.tolist()} if cases.task == "segment" else {})
    write_csv(path, table, zip(*table.values(), strict=True))
