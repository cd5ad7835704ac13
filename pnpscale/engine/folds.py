"""A fold's run ends with its weights alone. Together they become one model."""

import dataclasses
import json

import safetensors.numpy
import safetensors.torch

from pnpscale.deploy.bundle import as_tensors, operator_of
from pnpscale.engine.results import Totals, whole_weights, write_results
from pnpscale.engine.trainer import Trainer
from pnpscale.model.operator import Ensemble
from pnpscale.run.job import Job
from pnpscale.system import ranks
from pnpscale.system.devices import choose_dtype, full_precision
from pnpscale.system.storage import write_json, write_whole


class FoldTrainer(Trainer):
    def finish(self) -> None:
        self._count_time()
        (weights,), layers = whole_weights(self.engine), self._census()
        if ranks.rank() == 0:
            write_whole(self.job.folder / "weights.safetensors", safetensors.torch.save(weights))
            own = {"totals": dataclasses.asdict(self.totals), "groups": self.engine.architecture.groups}
            write_json(self.job.folder / "summary.json", own | {"layers": layers})


def join_folds(job: Job) -> None:
    """The run's journals, and the layers in its summary, are the first fold's."""
    ranks.gather(None)  # rank 0 has written the last fold
    job.encoding.start(ranks.device(), choose_dtype(job.config.precision, ranks.device()))
    saved = [json.loads((fold.folder / "summary.json").read_bytes()) for fold in job.folds]
    arrays = [
        safetensors.numpy.load((fold.folder / "weights.safetensors").read_bytes()) for fold in job.folds
    ]
    members = [
        operator_of(job.architecture.with_groups(own["groups"]), each)
        for own, each in zip(saved, arrays, strict=True)
    ]
    sums = {name: sum(own["totals"][name] for own in saved) for name in saved[0]["totals"]}
    totals = Totals(**sums | {"startup_seconds": min(own["totals"]["startup_seconds"] for own in saved)})
    for name in ("metrics.jsonl", "edits.jsonl") if ranks.rank() == 0 else ():
        write_whole(job.folder / name, (job.folds[0].folder / name).read_bytes())
    with full_precision():
        model = Ensemble(members).to(ranks.device())
        write_results(job, model, lambda: list(map(as_tensors, arrays)), totals, lambda: saved[0]["layers"])
