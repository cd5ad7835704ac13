"""The settings that a folder's results were made with, so that a resume cannot change what is computed."""

from typing import Any

import yaml
from upath import UPath

from pnpscale.config.schema import flat
from pnpscale.system.errors import UserError
from pnpscale.system.storage import write_whole

# These say where and how a run is computed, not what it computes.
MAY_CHANGE = (
    "data.path",
    "run.",
    "workers",
    "cluster.",
    "device",
    "precision",
    "zero.",
    "train.accumulation",
    "train.recompute",
    "train.compile",
    "train.log_every",
    "train.defaults",
    "sen.max_memory",
    "model.backbone_file",
    "wandb.",
    "study.hours",
    "study.trials",
)


def earlier_settings(path: UPath) -> dict[str, Any]:
    """By dotted key, and empty if there is none."""
    if not path.exists():
        return {}
    try:
        record = flat(yaml.safe_load(path.read_bytes()))
    except yaml.YAMLError:
        record = {}
    if "data.fingerprint" not in record:
        raise UserError(f"{path} was not written by pnpscale. Choose another run.dir.")
    # Releases before 0.5 had neither a default backbone nor folds.
    return record | {
        "model.backbone": record.get("model.backbone") or "none",
        "folds": record.get("folds") or 1,
    }


def has_results(folder: UPath) -> bool:
    return any((folder / name).exists() for name in ("checkpoints", "model", "trials", "folds"))


def claim_folder(path: UPath, record: dict[str, Any]) -> None:
    """Write the record, unless there are results beside it that were made with other settings."""
    if before := earlier_settings(path):
        changes = [
            f"  {key}: {before[key]} → {value}"
            for key, value in flat(record).items()
            if before.get(key, value) != value and not key.startswith(MAY_CHANGE)
        ]
        if changes and has_results(path.parent):
            advice = f"{path.parent} holds a different run. Choose another run.dir, or undo:"
            raise UserError("\n".join([advice, *changes]))
    if not (path.parent / "summary.json").exists():
        write_whole(path, yaml.safe_dump(record, sort_keys=False).encode())
