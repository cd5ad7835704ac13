"""The `calibrate` command: a saved model with a new band."""

import dataclasses

import torch

from pnpscale.band.certificate import certify_classes
from pnpscale.config.band import LIMITS
from pnpscale.config.deploy import CalibrateConfig
from pnpscale.deploy.bundle import FILES, load_bundle, save_bundle, weights_of
from pnpscale.deploy.known_cases import TRAINED, remember
from pnpscale.deploy.packed_cases import audit_of, check_direction, out_of_fold, unseen_cases
from pnpscale.evaluation.calibration import reference_from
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
    model, before, limits = bundle.model, bundle.safeguards, config.band
    if before.band.unit == "pixels" and not limits.epsilon:  # only validation cases may choose it
        limits = dataclasses.replace(limits, epsilon=min(before.band.epsilon, LIMITS[-1]))
    with replacing(out, FILES, [config.model, config.data.path]) as folder, torch.no_grad(), full_precision():
        # Its calibration cases may serve again, since they have not changed its scores.
        dataset, cases, left_out = out_of_fold(bundle, config) or unseen_cases(bundle, config, TRAINED)
        scores, familiarity = cases.score(model, final=True, joint=limits.rule == "joint"), before.familiarity
        check_direction(bundle, dataset, scores)
        if familiarity and dataset.fingerprint != bundle.description.provenance.get("data"):
            familiarity = familiarity.admitting(cases.traits(model, CASES))
        band = certify_classes(scores.units, limits, pixels=bundle.task.pixels)
        band = dataclasses.replace(band, folds=0 if cases.folds is None else len(model.members))
        if not band.certified and band.rule != "fixed":
            more = (
                ""
                if "all" in config.split
                else "split=all takes every case that the model has not trained on."
            )
            lines = "No model was written.", guarantee(band), left_out_text(left_out), more
            raise UserError(" ".join(filter(None, lines)))
        same_cases = cases.folds is not None or any(
            (each.use, each.data, each.splits) == ("calibration", dataset.fingerprint, cases.splits)
            for each in bundle.known
        )
        reference = (same_cases and before.reference) or reference_from(model, cases, scores.units, None)
        audit, origin = audit_of(bundle, dataset), {"data": dataset.fingerprint, "splits": cases.splits}
        provenance = bundle.description.provenance | {"calibrated_on": origin, "audit": audit}
        description = dataclasses.replace(bundle.description, band=band, provenance=provenance)
        known = [each for each in bundle.known if each.use in TRAINED]
        known.append(remember("calibration", dataset, cases.splits, description.preprocessing))
        weights = weights_of([member.state_dict() for member in model.members], bundle.inputs)
        save_bundle(folder, description, weights, Safeguards(band, familiarity, reference), known)
    parts = {"Band": [thresholds(band), guarantee(band)], "Cases": [left_out_text(left_out)], "Audit": audit}
    print(labelled(parts | {"Model": [str(out)]}))
