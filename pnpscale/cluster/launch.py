"""The `train` command: take the run, connect to Ray, and show one display while the workers train."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import TextIO

import psutil
from upath import UPath

from pnpscale.cluster.connection import connected, on_cluster
from pnpscale.cluster.signals import Signals
from pnpscale.config.train import TrainConfig
from pnpscale.run.job import Job, prepare, run_folder
from pnpscale.run.progress import Display
from pnpscale.run.summary import summary_text
from pnpscale.system.errors import UserError
from pnpscale.system.lease import Lease
from pnpscale.system.storage import is_local


def launch(config: TrainConfig) -> None:
    cluster = config.cluster
    if (cluster.min_workers or 0) > config.workers:
        raise UserError(f"cluster.min_workers={cluster.min_workers} is above workers={config.workers}.")
    started, folder = time.time() - _age(), run_folder(config, "config.yaml")
    with Lease(folder, cluster.lease_seconds, private=not on_cluster(cluster)) as lease:
        job = prepare(config, started, folder)
        if job.finished:
            print("This run is already finished.")
        else:
            _train(job, lease)
        job.encoding.discard()
        print(summary_text(job))


def _train(job: Job, lease: Lease) -> None:
    with (
        output_to(job.folder / "train.log") as terminal,
        Display(job, terminal) as display,
        connected(job.config.cluster, job.config.workers),
        Signals() as signals,
    ):
        from pnpscale.cluster.supervisor import Supervisor  # imports Ray, which has its settings only now

        Supervisor(job, lease, display, signals).run()
    if not job.finished:
        signals.exit_if_caught(job.folder)


def _age() -> float:
    """Seconds since this process began."""
    return time.time() - psutil.Process().create_time()


@contextlib.contextmanager
def output_to(log: UPath) -> Iterator[TextIO]:
    """Send all that this process and its children print to the log. Yields the real standard output."""
    sys.stdout.flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with (
        log.open("ab") if is_local(log) else tempfile.TemporaryFile("a+b") as file,
        open(originals[1], "w", closefd=False) as terminal,
    ):
        for descriptor in originals:
            os.dup2(file.fileno(), descriptor)
        try:
            yield terminal
        finally:
            sys.stdout.flush()
            terminal.flush()
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            if not is_local(log):
                file.seek(0)
                log.write_bytes((log.read_bytes() if log.exists() else b"") + file.read())
