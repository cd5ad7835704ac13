"""`pack` and `predict` on two Ray nodes of one core each, and how fast one rank streams from S3.

usage: tests/isolated python -m benchmarks.scale SOURCES OUT [growth] [streaming] [traffic]

`streaming` needs SeaweedFS's `weed` on the path, since moto is itself too slow.
"""

import asyncio
import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.runs import PLAIN, command, job_for, on_ranks, row, saved, table
from pnpscale.data.dataset import Dataset
from pnpscale.data.order import training_samples
from pnpscale.system.storage import locate

RUNS = (100_000, 1), (100_000, 2), (1_000_000, 2)  # images and workers
COPIED, LATENCY, BATCH = 100, 0.03, 128


def write_textures(folder: Path, count: int) -> dict[str, Any]:
    """JPEGs of 32 px. One in a hundred is a darker, more compressed copy of the one before it."""
    random, coarse = np.random.default_rng(0), np.zeros(0)
    for name in "ab":
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        is_copy = number % COPIED == 1
        coarse = coarse // 4 * 3 if is_copy else random.integers(30, 225, (8, 8), np.uint8)
        image = Image.fromarray(coarse).resize((32, 32), Image.Resampling.BICUBIC)
        image.save(folder / "ab"[number // 2 % 2] / f"{number}.jpg", quality=75 if is_copy else 90)
    return {}


def growth(_: Path, out: Path) -> None:
    from tests.cluster.processes import Cluster

    for count in dict(RUNS):
        saved(out / f"{count}.json", write_textures, out / str(count), count)
    if not (out / "model").exists():
        command("train", f"run.dir={out}/model", "train.steps=20", "run.report=false", *PLAIN)
    table("Command", "Images", "Workers", "Seconds", "Driver's GiB", "First stage, images/s", "Copies found")
    with Cluster() as cluster:
        for core in sorted(os.sched_getaffinity(0))[:2]:
            cluster.add_node(prefix=("taskset", "-c", str(core)))

        def driven(*arguments: str) -> dict[str, Any]:
            address = f"cluster.address={cluster.address}:{cluster.port}"
            line = sys.executable, "-m", "benchmarks.scale_driver", *arguments, address
            return json.loads(
                subprocess.check_output(line, env=os.environ | cluster.environment).splitlines()[-1]
            )

        for (count, workers), (name, key) in itertools.product(
            RUNS, [("pack", "positive=a"), ("predict", f"model={out}/model")]
        ):
            folder = out / f"{name}-{count}-{workers}"
            keys = f"source={out}/{count}", f"out={folder}", f"workers={workers}", key
            own = saved(folder.with_suffix(".json"), driven, name, *keys)
            found = copies_found(folder, count) if name == "pack" else ""
            row(
                name,
                count,
                workers,
                own["seconds"],
                own["GiB"],
                round(count * own["share per second"]),
                found,
            )


def copies_found(pack: Path, count: int) -> str:
    with (pack / "samples.csv").open() as file:
        groups = {int(Path(own["source"]).stem): own["group"] for own in csv.DictReader(file)}
    return f"{np.mean([groups[at] == groups[at - 1] for at in range(1, count, COPIED)]):.1%}"


def streaming(sources: Path, out: Path) -> None:
    """Each sample is read once, so no cache helps. The latency is added to each request by the client."""
    from tests.cluster.processes import Program
    from tests.harness import reader_of

    (store := out / "store").mkdir(parents=True, exist_ok=True)
    os.environ.update(
        AWS_ENDPOINT_URL="http://127.0.0.1:8333", AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b"
    )
    saved(out / "photographs.json", write_photographs, sources, out / "photographs")
    table("Shards", "kB per sample", "Samples/s", "Cores of the rank", "Cores of the server")
    with Program(
        "weed", "server", "-s3", "-ip=127.0.0.1", f"-dir={store}", "-master.volumeSizeLimitMB=1024"
    ) as server:
        server.wait_until(lambda: "Start Seaweed S3 API Server" in server.error)
        (bucket := locate("s3://scale")).fs.makedirs("scale", exist_ok=True)
        for compress in (False, True):
            keys = f"out=s3://scale/{compress}", f"compress={compress}", "size=224", "val_fraction=0.01"
            saved(
                out / f"packed-{compress}.json",
                lambda keys=keys: command("pack", f"source={out}/photographs", *keys) or {},
            )
        bucket.fs.s3.meta.events.register("before-send.s3", lambda **_: asyncio.sleep(LATENCY))
        for compress in (False, True):
            reader = reader_of(Dataset.open(bucket / str(compress)), "train")
            steps = range(len(reader) // BATCH)
            before = np.array(
                [time.monotonic(), time.process_time(), sum(server.processes()[0].cpu_times()[:2])]
            )
            for _ in reader.stream(training_samples(len(reader), BATCH, 0, step) for step in steps):
                pass
            seconds, *busy = [
                time.monotonic(),
                time.process_time(),
                sum(server.processes()[0].cpu_times()[:2]),
            ] - before
            size = reader.index["record"]["size"].mean() / 1000
            row(
                "Compressed" if compress else "Plain",
                size,
                round(BATCH * len(steps) / seconds),
                *(busy / seconds),
            )


def traffic(*_: Path) -> None:
    """All that crosses the loopback interface, so the isolation matters."""
    table("ZeRO stage", "Bytes that each of two ranks sends, per parameter and step")
    with tempfile.TemporaryDirectory() as folder:
        keys = "sen=fixed", "train.batch_size=2", "workers=2", "device=cpu", "precision=bf16", "zero.stage=2"
        row(2, max(on_ranks(2, _bytes_sent, job_for(f"run.dir={folder}", *keys))))


def _bytes_sent(job: Any, steps: int = 10) -> float:
    from torch import distributed

    from pnpscale.engine.trainer import Trainer

    run, counts = Trainer(job), []
    for step in (2, 2 + steps):
        run.take_steps(step)
        distributed.barrier()
        counts.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
    return (counts[1] - counts[0]) / steps / 2 / job.architecture.parameters


def write_photographs(sources: Path, folder: Path, count: int = 12_000) -> dict[str, Any]:
    """Four fundus photographs in each, so that no detail is enlarged."""
    from pnpscale.decode.files import list_images
    from pnpscale.decode.images import load_image

    random, files = np.random.default_rng(0), list_images(f"{sources}/retinopathy_idrid.zip")
    tiles = np.stack([load_image(file.read(), [112, 112], 3)[0] for file in files])
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        mosaic = np.hstack(np.hstack(tiles[random.integers(len(tiles), size=(2, 2))]))
        Image.fromarray(mosaic).save(folder / f"{number}.jpg", quality=90)
    return {}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (growth, streaming, traffic)}
    for name in sys.argv[3:] or parts:
        parts[name](Path(sys.argv[1]), Path(sys.argv[2]) / "scale")
