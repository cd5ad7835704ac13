"""The `train` command: start Ray, run the workers, and show one display while they do."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import psutil
from upath import UPath

from pnpscale.cluster.local import private_ray
from pnpscale.config.train import TrainConfig
from pnpscale.cores import usable_cores
from pnpscale.job import prepare
from pnpscale.report.progress import Display
from pnpscale.report.summary import summary_text
from pnpscale.storage import is_local


def launch(config: TrainConfig) -> None:
    job = prepare(config, started=time.time() - _age())
    if job.finished:
        print("This run is already finished.")
    else:
        cores = usable_cores()
        with (
            # Ray's socket paths must stay under 104 bytes, which rules out most values of TMPDIR.
            tempfile.TemporaryDirectory(prefix="pnp", dir="/tmp", ignore_cleanup_errors=True) as scratch,
            _output_to(job.folder / "train.log", Path(scratch)) as terminal,
            Display(job, terminal) as display,
            private_ray(Path(scratch), max(cores, config.workers)),
        ):
            from pnpscale.cluster.workers import run_workers  # imports Ray, which has its settings only now

            run_workers(job, Path(scratch), cores, display.update)
    print(summary_text(job))


def _age() -> float:
    """Seconds since this process began."""
    return time.time() - psutil.Process().create_time()


@contextlib.contextmanager
def _output_to(log: UPath, scratch: Path) -> Iterator[TextIO]:
    """Send all that this process and its children print to the log. Yields the real standard output."""
    local = Path(log.path) if is_local(log) else scratch / log.name
    sys.stdout.flush()
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with local.open("ab") as file, open(originals[1], "w", closefd=False) as terminal:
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
                log.write_bytes(local.read_bytes())
