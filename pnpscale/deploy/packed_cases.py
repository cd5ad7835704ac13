"""The packed cases on which `evaluate` and `calibrate` may try a saved model."""

import math
from collections.abc import Sequence

from pnpscale.band.metrics import auc
from pnpscale.config.deploy import CalibrateConfig, EvaluateConfig
from pnpscale.data.dataset import SPLITS, Dataset
from pnpscale.data.folds import POOLED, fold_of_each
from pnpscale.data.identity import stored_keys
from pnpscale.data.reader import check_shards
from pnpscale.data.subset import Subset
from pnpscale.decode.labels import Label, label_key
from pnpscale.deploy.bundle import Bundle
from pnpscale.deploy.known_cases import Keys, KnownCases, known_among
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.tasks.scores import Scores


def unseen_cases(
    bundle: Bundle,
    config: EvaluateConfig | CalibrateConfig,
    uses: tuple[str, ...],
    keys_of: Keys = stored_keys,
    also: Sequence[KnownCases] = (),
) -> tuple[Dataset, HeldOut, dict[str, int]]:
    """Not those that the model has met in one of these uses, nor those `also` known, but their numbers."""
    dataset, task, inputs = Dataset.open(config.data.path), bundle.task, bundle.inputs
    splits = [split for split in SPLITS if {split, "all"} & set(config.split)]
    for each in inputs:
        each.check_fit(dataset, splits)
    if not any(sum(dataset.splits[split].labels[: Label.AMBIGUOUS]) for split in splits):
        raise UserError(f"{dataset.root} has no P or not-P cases in split={','.join(config.split)}.")
    check_shards(dataset)
    _check_meaning(bundle, dataset)
    inputs[0].keep_encoded()  # both commands make several passes
    met = {split: known_among(dataset, split, [*bundle.known, *also], uses, keys_of) for split in splits}
    readers = {split: Subset(task.reader(dataset, split, inputs), left_out=met[split]) for split in splits}
    cases = HeldOut(readers, task, inputs, bundle.batch_size)
    counts = {split: int(met[split].sum()) for split in splits}
    if not (cases.labels <= Label.P).any():
        raise UserError(
            f"All {sum(counts.values()):,} cases in split={','.join(config.split)} took part in training or "
            "calibrating the model. Choose another split, or pack new cases."
        )
    return dataset, cases, counts


def out_of_fold(bundle: Bundle, config: CalibrateConfig) -> tuple[Dataset, HeldOut, dict[str, int]] | None:
    """An ensemble's calibration cases in its own pack are all that its folds held out."""
    dataset = Dataset.open(config.data.path)
    provenance = bundle.description.provenance
    folds = len(bundle.model.members)
    if folds == 1 or config.split != ["calibration"] or dataset.fingerprint != provenance["data"]:
        return None
    check_shards(dataset)
    cases = HeldOut(
        {split: bundle.task.reader(dataset, split, bundle.inputs) for split in POOLED},
        bundle.task,
        bundle.inputs,
        bundle.batch_size,
    )
    cases.folds = fold_of_each(dataset, folds, provenance["seed"])
    return dataset, cases, {}


def _check_meaning(bundle: Bundle, dataset: Dataset) -> None:
    """Another site may have other names for its classes, but not another meaning for the same name."""
    provenance, asked = bundle.description.provenance, bundle.description.questions
    if list(map(label_key, asked)) != list(map(label_key, dataset.questions)):
        wanted = f"questions=[{','.join(asked)}]" if asked else "positive= and without questions="
        raise UserError(f"{dataset.root} has other questions than the model. Pack it with {wanted}.")
    theirs = _classes(provenance.get("classes"), provenance.get("positive", dataset.positive))
    own = _classes(dataset.classes, dataset.positive)
    positives = [{name for name, label in classes.items() if label == Label.P} for classes in (theirs, own)]
    # Where an earlier format has not recorded the not-P classes, they are all the others.
    unrecorded = not (provenance.get("classes") and dataset.classes)
    differs = unrecorded and positives[0] & positives[1] and positives[0] != positives[1]
    if differs or any(theirs.get(name, label) != label for name, label in own.items()):
        raise _other_meaning(bundle, dataset, "")


def check_direction(bundle: Bundle, dataset: Dataset, scores: Scores) -> None:
    trained = bundle.description.provenance.get("positive", dataset.positive)
    if set(map(label_key, trained)) != set(map(label_key, dataset.positive)):
        counts = [side.weights.sum() for side in scores.cases]
        chance = 2 * ((sum(counts) + 1) / max(12 * math.prod(counts), 1)) ** 0.5  # two standard errors
        if (value := auc(*scores.cases)) is not None and value < 0.5 - chance:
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
    return short_list(positive, 20) or "every mask value but 0"


def audit_of(bundle: Bundle, dataset: Dataset) -> list[str]:
    own = bundle.description.provenance.get("audit", [])
    others = (f"In the held-out cases' pack: {text}" for text in dataset.audit if text not in own)
    return list(dict.fromkeys([*own, *others]))
