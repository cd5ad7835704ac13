"""What a command's paths mean under `ray job submit`, whose working directory is a temporary copy."""

import os
import secrets
import time
from pathlib import Path
from typing import Any

from pnpscale.config.schema import assign, settings
from pnpscale.system.errors import UserError
from pnpscale.system.storage import is_local, locate

INPUTS = "data.path", "model", "against", "source", "splits_from", "init", "model.backbone_file", "run.cache"
OUTPUTS = "out", "run.dir"


def in_job() -> bool:
    """Whether `ray job submit` started this. RAY_ADDRESS would not tell: users set it in order to submit."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def new_run_dir() -> str:
    return f"runs/{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}"


def leave_job_directory(config: Any) -> None:
    """An input that came along with the job stays where it is."""
    for key, _, value in settings(config) if in_job() else ():
        if key in OUTPUTS or (key in INPUTS and value and not Path(value).exists()):
            assign(config, key, job_location(value or new_run_dir()))


def for_workers(location: str) -> str:
    """Each worker of a job has its own copy of what came along, under the same relative path."""
    return location if in_job() else str(locate(location))


def job_location(location: str) -> str:
    """Where a path lies for a Ray job, whose own directory is a temporary copy. Unchanged outside a job."""
    if not in_job() or "://" in location:
        return location
    base, path = locate(os.environ.get("PNPSCALE_STORAGE") or "~"), Path(location).expanduser()
    place = locate(path) if path.is_absolute() else base / location
    if is_local(place) and "runtime_resources" in Path(place.path).resolve().parts:
        raise UserError(f"{place} is in the job's temporary directory, which Ray deletes. Choose another.")
    return str(place)
