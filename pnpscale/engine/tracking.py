"""A copy of a run's journals in Weights & Biases. The only importer of wandb."""

import base64
import dataclasses
import io
import json
import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from PIL import Image

from pnpscale.config.paths import INPUTS, OUTPUTS
from pnpscale.config.schema import flat
from pnpscale.run.job import Job
from pnpscale.system.journal import Follower
from pnpscale.system.storage import is_local, write_whole

LAST_WAIT = 30  # seconds, for what is still to be sent when training ends
LOCATIONS = {*INPUTS, *OUTPUTS, "cluster.address"}
# By default wandb also sends the console, the command line, the code and facts about the machine.
PRIVATE: dict[str, Any] = {
    "console": "off",
    "host": "pnpscale",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Tracker:
    """It works in a thread of its own, so that a slow or failing service never holds up training."""

    def __init__(self, job: Job, active: bool) -> None:
        self._job, self._active = job, active and bool(job.config.wandb.project)
        self._queue: SimpleQueue[Callable[[Any], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._send, daemon=True)
        if self._active:
            self._thread.start()

    def add(self, record: dict[str, Any]) -> None:
        values = {key: value for key, value in record.items() if isinstance(value, int | float)}
        if "action" in record:
            values[f"edits/{record['action']}/{record['layer']}"] = len(record["groups"])
        self._later(lambda run: run.log(values))

    def conclude(self, summary: dict[str, Any]) -> None:
        self._later(lambda run: run.summary.update(summary))
        self._later(self._send_tables)

    def close(self) -> None:
        if self._active:
            self._queue.put(None)
            self._thread.join(LAST_WAIT)

    def _later(self, action: Callable[[Any], object]) -> None:
        if self._active:
            self._queue.put(action)

    def _send(self) -> None:
        try:
            run = self._start()
            for action in iter(self._queue.get, None):
                action(run)
            run.finish()
        except Exception as error:
            self._active = False
            print(f"warning: training goes on without wandb: {error}", file=sys.stderr, flush=True)

    def _start(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        job, settings = self._job, dataclasses.asdict(self._job.config)
        for key in LOCATIONS.intersection(flat(settings)):
            section, _, name = key.rpartition(".")
            del settings.get(section, settings)[name]
        if not (id_file := job.folder / "wandb-id").exists():
            write_whole(id_file, secrets.token_hex(8).encode())
        run = wandb.init(
            project=job.config.wandb.project,
            group=job.config.wandb.group,
            id=id_file.read_text(),
            resume="allow",
            config=settings,
            allow_val_change=True,
            dir=job.folder.path if is_local(job.folder) else tempfile.gettempdir(),
            settings=wandb.Settings(**PRIVATE),
        )
        run.define_metric("*", step_metric="step")  # wandb's own step cannot go back to a checkpoint
        return run

    def _send_tables(self, run: Any) -> None:
        import wandb

        columns: list[Any] = ["step", "layer", "action", "groups", "reason"]
        edits = Follower(self._job.folder / "edits.jsonl").new_records()
        run.log({"edits": wandb.Table(columns, [[str(edit[name]) for name in columns] for edit in edits])})
        assessment = self._job.folder / "report" / "assessment.json"
        if self._job.config.wandb.images and assessment.exists():
            for kind, cases in json.loads(assessment.read_bytes())["examples"].items():
                run.log(
                    {
                        kind: [
                            wandb.Image(_opened(case["picture"]), caption=case["source"])
                            for case in cases
                            if case["picture"]
                        ]
                    }
                )


def _opened(url: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
