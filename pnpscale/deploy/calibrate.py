"""The `calibrate` command: a saved model with a new band."""

import dataclasses

import torch

from pnpscale.band.certificate import certify_classes
from pnpscale.config.band import LIMITS, BandConfig
from pnpscale.config.deploy import CalibrateConfig
from pnpscale.data.dataset import Dataset
from pnpscale.deploy.bundle import FILES, Bundle, load_bundle, save_bundle, weights_of
from pnpscale.deploy.known_cases import TRAINED, remember
from pnpscale.deploy.packed_cases import audit_of, check_direction, out_of_fold, unseen_cases
from pnpscale.evaluation.calibration import reference_from
from pnpscale.evaluation.held_out import HeldOut
from pnpscale.evaluation.questions import band_lines
from pnpscale.evaluation.wording import guarantee, left_out_text, thresholds
from pnpscale.model.familiarity import CASES
from pnpscale.model.safeguards import Safeguards
from pnpscale.render.text import labelled
from pnpscale.system.devices import full_precision
from pnpscale.system.errors import UserError
from pnpscale.system.outputs import replacing
from pnpscale.system.storage import locate


def calibrate(config: CalibrateConfig) -> None:
    bundle, out = load_bundle(locate(config.model), config.device), locate(config.out)
    if (out / "model.json").exists() or (out / "model").exists():
        raise UserError(f"{out} already holds a model. Choose another out, or remove it.")
    model, names = bundle.model, bundle.description.questions
    with replacing(out, FILES, [config.model, config.data.path]) as folder, torch.no_grad(), full_precision():
        # Its calibration cases may serve again, since they have not changed its scores.
        dataset, cases, left_out = out_of_fold(bundle, config) or unseen_cases(bundle, config, TRAINED)
        familiarity = bundle.safeguards.familiarity
        if familiarity and dataset.fingerprint != bundle.description.provenance.get("data"):
            familiarity = familiarity.admitting(cases.traits(model, CASES))
        each = [
            _refitted(bundle, dataset, own, dataclasses.replace(before, familiarity=familiarity), config.band)
            for own, before in zip(cases.by_question(), bundle.each_question, strict=True)
        ]
        bands = dict(zip(names, (own.band for own in each), strict=False))
        said = band_lines(bands) if names else [thresholds(each[0].band), guarantee(each[0].band)]
        if config.band.rule != "fixed" and not any(own.band.certified for own in each):
            more = "split=all takes every case that the model has not trained on." * (
                "all" not in config.split
            )
            lines = "No model was written.", said[0 if names else 1], left_out_text(left_out), more
            raise UserError(" ".join(filter(None, lines)))
        audit, origin = audit_of(bundle, dataset), {"data": dataset.fingerprint, "splits": cases.splits}
        provenance = bundle.description.provenance | {"calibrated_on": origin, "audit": audit}
        description = dataclasses.replace(bundle.description, provenance=provenance)
        known = [own for own in bundle.known if own.use in TRAINED]
        known.append(remember("calibration", dataset, cases.splits, description.preprocessing))
        weights = weights_of([member.state_dict() for member in model.members], bundle.inputs)
        save_bundle(folder, description, weights, each, known)
    print(labelled({"Band": said, "Cases": [left_out_text(left_out)], "Audit": audit, "Model": [str(out)]}))


def _refitted(
    bundle: Bundle, dataset: Dataset, cases: HeldOut, before: Safeguards, limits: BandConfig
) -> Safeguards:
    """For one question."""
    if before.band.unit == "pixels" and not limits.epsilon:  # only validation cases may choose it
        limits = dataclasses.replace(limits, epsilon=min(before.band.epsilon, LIMITS[-1]))
    scores = cases.score(bundle.model, final=True, joint=limits.rule == "joint")
    check_direction(bundle, dataset, scores)
    band = certify_classes(scores.units, limits, pixels=bundle.task.pixels)
    band = dataclasses.replace(band, folds=0 if cases.folds is None else len(bundle.model.members))
    same_cases = cases.folds is not None or any(
        (each.use, each.data, each.splits) == ("calibration", dataset.fingerprint, cases.splits)
        for each in bundle.known
    )
    reference = (same_cases and before.reference) or reference_from(bundle.model, cases, scores.units, None)
    return Safeguards(band, before.familiarity, reference)
