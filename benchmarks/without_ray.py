"""One run of `train` on one rank without Ray, and then its saved model on the test images.

usage: python -m benchmarks.without_ray key=value ...
"""

import json
import sys
import time

import numpy as np

import pnpscale
from benchmarks.runs import job_for, on_ranks
from pnpscale.band.metrics import plain_auc
from pnpscale.evaluation.wording import metric_lines
from pnpscale.run.job import Job


def trained(job: Job) -> str:
    import torch

    from pnpscale.engine.loop import train
    from pnpscale.system import ranks
    from pnpscale.system.cores import usable_cores

    torch.set_num_threads(usable_cores())
    train(job)
    return str(ranks.device())


def main(keys: list[str]) -> None:
    job = job_for(*keys)
    (device,) = on_ranks(1, trained, job)
    summary = json.loads((job.folder / "summary.json").read_bytes())
    print(
        f"{job.steps} steps took {summary['train_seconds']:.0f} s on {device}.",
        *metric_lines(summary["test"]),
        sep="\n",
    )
    reader, model = job.reader("test"), pnpscale.load(job.folder)
    cases, began = next(reader.stream([np.arange(len(reader))])), time.perf_counter()
    scores = np.array([answer.probability for answer in model.predict(cases["images"])])
    seconds, auc = time.perf_counter() - began, plain_auc(scores, cases["labels"] == 1)
    print(f"The saved model answers {len(scores)} images in {seconds:.1f} s, with an AUC of {auc:.3f}.")
    if abs(auc - summary["test"]["auc"]) > 1e-3:
        sys.exit("error: that is not the AUC of the summary.")


if __name__ == "__main__":
    main(sys.argv[1:])
