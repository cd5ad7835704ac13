"""For `benchmarks.scale`: `pack` or `predict` in a process that has imported nothing else."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pnpscale.cluster.spread import RayWorkers
from pnpscale.config.cli import parse
from pnpscale.config.deploy import PredictConfig
from pnpscale.config.pack import PackConfig


def drive(name: str, *keys: str) -> None:
    """The command, with the rate of its first stage from its first result to its last."""
    began, rates = time.monotonic(), []

    class Timed(RayWorkers):
        def _run(self, *arguments: Any) -> Iterator[list[Any]]:
            times = []
            for result in super()._run(*arguments):
                times.append(time.monotonic())
                yield result
            if len(times) > 4:  # by the third, both workers have started
                rates.append((len(times) - 3) / len(times) / (times[-1] - times[2]))

    if name == "pack":
        from pnpscale.packing.pack import pack

        pack(config := parse(name, PackConfig, keys), Timed(config, "cpu"))
    else:
        from pnpscale.deploy.predict import write_predictions

        write_predictions(own := parse(name, PredictConfig, keys), Timed(own, "cpu"))
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
    print(json.dumps({"seconds": time.monotonic() - began, "GiB": peak, "share per second": rates[0]}))


if __name__ == "__main__":
    drive(*sys.argv[1:])
