"""The 300M model at 224 px in bf16 on one card, beside the usual recipe and a bare loop. It needs no Ray.

usage: python -m benchmarks.gpu PACK OUT

PACK is a pack of gray images, which are enlarged for this. Without a GPU a small model stands in, so that
the benchmark itself can be tried. Each line is printed as it is measured.
"""

import io
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from torch.profiler import DeviceType, profile

from benchmarks import usual_recipe
from benchmarks.runs import PLAIN, job_for, on_ranks, row, saved, table
from benchmarks.throughput import DTYPE, GPU, WARM_UP, bare, ours, per_second, recipe_rate, recipe_run
from benchmarks.usual_loader import write_shard
from pnpscale.data.dataset import Dataset
from pnpscale.data.writer import Sample, write_dataset
from pnpscale.engine.checkpoints import spread
from pnpscale.engine.trainer import Trainer
from pnpscale.model.memory import GIB
from pnpscale.run.job import Job
from pnpscale.sen.edits import Edit, edited
from pnpscale.system.cores import usable_cores
from pnpscale.system.storage import locate
from tests.harness import reader_of

SIDE, MATRIX = (224, 8192) if GPU else (32, 1024)
MODEL = ["preset=node", "workers=1", "train.batch_size=256"] if GPU else ["sen.k_max=2"]
STEPS, PROFILED_STEPS, EDITS, KERNELS = 33, 3, 10, 12


def enlarge(pack: Path, out: Path) -> dict[str, Any]:
    """The same images as our shards, and as JPEGs for the recipe."""
    reader = reader_of(Dataset.open(pack), "train", False)
    cases = reader.read(np.arange(len(reader)))
    images = [Image.fromarray(image[..., 0]).resize((SIDE, SIDE)) for image in cases["images"]]
    samples = [
        Sample(f"s{at}", np.asarray(image)[..., None], label, at)
        for at, (image, label) in enumerate(zip(images, cases["labels"].tolist(), strict=True))
    ]
    write_dataset(locate(out / "data"), "classify", [], {"train": samples, "val": samples[:8]}).commit()
    write_shard(out / "jpegs.tar", map(jpeg, images), None, "L")
    return {}


def jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def matrix_rate() -> float:
    torch.set_num_threads(usable_cores())
    matrix = torch.randn(MATRIX, MATRIX, dtype=DTYPE, device="cuda" if GPU else "cpu")
    return max(2 * MATRIX**3 * per_second(partial(torch.mm, matrix, matrix), 50) for _ in range(2))


def recipe(job: Job, shard: Path) -> float:
    out = shard.with_name("times.json")
    usual_recipe.work(recipe_run(job, shard, max(usable_cores() - 2, 1), out))
    return recipe_rate(job, json.loads(out.read_text()))


def inspected(job: Job) -> dict[str, Any]:
    """Our speed, where a step's time goes, and what becomes of memory. On a CPU, that is the process's."""
    torch.set_num_threads(usable_cores())
    used = torch.cuda.memory_allocated if GPU else lambda: psutil.Process().memory_info().rss
    run = Trainer(job)
    first = 1 / per_second(lambda: run.take_steps(WARM_UP))
    rate = (STEPS - WARM_UP) * job.batch_size * per_second(lambda: run.take_steps(STEPS))
    with profile() as profiler:
        run.take_steps(STEPS + PROFILED_STEPS)
    kind, own_time = (
        (DeviceType.CUDA, "self_device_time_total") if GPU else (DeviceType.CPU, "self_cpu_time_total")
    )
    times = {
        each.key: getattr(each, own_time) for each in profiler.key_averages() if each.device_type == kind
    }
    before, after_edits = used(), []
    for number in range(EDITS):
        edit = Edit("gmlp0", "prune" if number % 2 else "grow", [100 + number // 2], "")
        run._rebuild(spread(edited(run.engine.snapshot(), [edit], 0)), DTYPE)
        after_edits.append(1 / per_second(lambda: run.take_steps(run.engine.step + 1)))
    return {
        "rate": rate,
        "first": first,
        "after_edit": max(after_edits),
        "times": times,
        "before": before,
        "after": used(),
        "peak": torch.cuda.max_memory_allocated() if GPU else used(),
    }


def main(pack: Path, out: Path) -> None:
    def measured(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return saved(out / f"{name}.json", lambda: {"result": on_ranks(1, function, *arguments)[0]})["result"]

    def speed(name: str, rate: float) -> None:
        row(name, rate, f"{rate / usual:.2f}×", f"{rate * model.training_flops / peak:.0%}")

    saved(out / "enlarged.json", enlarge, pack, out)
    keys = *PLAIN, *MODEL, "sen=fixed", "zero.stage=1", f"data.path={out}/data", "run.checkpoint_seconds=1e9"

    def job(optimizer: str, compiled: bool, steps: int = STEPS) -> Job:
        own = f"train.optimizer={optimizer}", f"train.compile={compiled}", f"train.steps={steps}"
        return job_for(*keys, *own, f"run.dir={out}/{optimizer}-{compiled}")

    muon, adamw = job("muon", True, STEPS + PROFILED_STEPS + EDITS), job("adamw", True)
    model, peak = muon.architecture, measured("matrix", matrix_rate)
    usual = measured("recipe", recipe, adamw, out / "jpegs.tar")
    print(f"\n{model.parameters:,} parameters at {SIDE} px in {DTYPE}, {muon.batch_size} samples a step")
    table("", "Samples/s", "Of the recipe", f"Of {peak / 1e12:.3g} TFLOP/s")
    speed("The usual recipe", usual)
    seen = measured("inspected", inspected, muon)
    speed("pnpscale", seen["rate"])
    speed("pnpscale with AdamW", measured("adamw", ours, adamw))
    speed("pnpscale, not compiled", measured("eager", ours, job("muon", False)))
    speed("A bare loop with AdamW", measured("bare", bare, adamw))
    print(f"\nThe first steps took {seen['first']:.0f} s, and one after an edit {seen['after_edit']:.0f} s.")
    estimate = sum(muon.memory(model, 1, DTYPE.itemsize).values())
    most, before, after = (seen[name] / GIB for name in ("peak", "before", "after"))
    print(f"Peak memory is {most:.2f} GiB, and the estimate {estimate / GIB:.2f}.")
    print(f"Between steps it is {before:.3f} GiB, and after {EDITS} edits {after:.3f}.\n")
    for name, spent in sorted(seen["times"].items(), key=lambda each: -each[1])[:KERNELS]:
        row(
            f"{spent / sum(seen['times'].values()):.1%}", f"{spent / 1e3 / PROFILED_STEPS:.1f} ms", name[:120]
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
