"""A projection of the presets' speed on 8 and 64 GPUs, from bytes and time per step measured on CPUs.

usage: tests/isolated python -m benchmarks.projection
The isolation matters: the bytes are all that crosses the loopback interface.
"""

import dataclasses
import tempfile
import time

import psutil

from benchmarks.runs import job_for, on_ranks
from pnpscale.engine.trainer import Trainer
from pnpscale.inputs.images import ImageTokenizer
from pnpscale.model.architecture import Architecture
from pnpscale.run.job import Job
from pnpscale.sen.budget import starting_architecture
from pnpscale.tasks.classify import Classify

STEPS, SIDE, SAMPLES_PER_GPU = 10, 224, 128
# Assumed, not measured: what a GPU sustains in bf16, and the bytes per second that a ring of them carries.
FLOPS = 400e12
RINGS = [
    (1, "none", float("inf")),
    (8, "NVLink", 150e9),
    (64, "100 Gbit/s per node", 10e9),
    (64, "1,600 Gbit/s per node", 150e9),
]


def measure(job: Job) -> tuple[float, float]:
    """Per rank and step: bytes sent for each parameter, and seconds of the training thread's CPU."""
    from torch import distributed

    def counters() -> tuple[int, float]:
        distributed.barrier()
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent, time.thread_time()

    run = Trainer(job)
    run.take_steps(2)
    before = counters()
    run.take_steps(2 + STEPS)
    sent, seconds = ((after - start) / STEPS for start, after in zip(before, counters(), strict=True))
    return sent / 2 / job.architecture.parameters, seconds


def main() -> None:
    rows = []
    for preset in ("node", "cluster"):
        with tempfile.TemporaryDirectory() as folder:
            keys = f"preset={preset}", "sen=fixed", f"run.dir={folder}"
            real = job_for(*keys).config
            # As many layers and tensors, so as much Python, but almost no arithmetic.
            narrow = "model.stem_width=8", "model.token_width=64", "train.batch_size=2", "workers=2"
            stand_in = job_for(*keys, *narrow, "device=cpu", "precision=bf16")
            sent_each, host = map(max, zip(*on_ranks(2, measure, stand_in), strict=True))
        empty = Architecture(
            Classify(),
            {"images": ImageTokenizer([SIDE, SIDE], 1)},
            real.model.stem_width,
            real.model.token_width,
            real.model.depth,
        )
        model = starting_architecture(dataclasses.replace(real.sen, rule="none"), empty)
        print(
            f"{preset}: measured on {stand_in.architecture.parameters:,} parameters, {sent_each:.2f} bytes "
            f"sent per parameter and {host * 1e3:.0f} ms; {model.training_flops:.3g} FLOPs per sample"
        )
        alone = max(host, SAMPLES_PER_GPU * model.training_flops / FLOPS)
        for gpus, link, speed in RINGS:
            # A ring's traffic per rank goes with (n - 1) / n, which is a half for the two ranks measured.
            sent = model.parameters * sent_each * 2 * (gpus - 1) / gpus
            step = alone + sent / speed
            figures = f"{sent / 1e9:.1f} | {step * 1e3:.0f} | {gpus * SAMPLES_PER_GPU / step:,.0f}"
            rows.append(
                f"| {model.parameters / 1e6:,.0f}M | {gpus} | {link} | {figures} | {alone / step:.0%} |"
            )
    print("| Parameters | GPUs | Link | GB sent per GPU and step | ms per step | Samples/s | Efficiency |")
    print("| --- " * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
