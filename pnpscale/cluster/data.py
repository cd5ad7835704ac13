"""A function over bytes on Ray Data, which spreads the tasks and repeats those that get lost."""

import gc
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from functools import partial
from typing import Any

import pyarrow
import ray
import ray.data
from ray.data.exceptions import ExecutionTimeoutError
from upath import UPath

from pnpscale.cluster.background import in_background
from pnpscale.cluster.local import private_scratch
from pnpscale.cluster.preflight import check_nodes
from pnpscale.cluster.supply import worker_resource
from pnpscale.config.cluster import SpreadConfig
from pnpscale.system.errors import UserError

LOOK_SECONDS, LINE_SECONDS = 2, 30
RESUME = "Run the same command again; it keeps what is finished."


class RayData:
    def __init__(
        self, config: SpreadConfig, device: str, folder: UPath, source: str, read: Callable[[], None]
    ) -> None:
        self._config, self.resource = config, worker_resource(device)
        self._check = partial(check_nodes, folder, source, read, self.resource, lambda: None)
        self._checked, self._supplied = set[str](), time.monotonic()
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.execution_no_progress_timeout_s += config.cluster.patience
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    def map(
        self, function: Callable[[bytes], bytes], payloads: Iterable[bytes], title: str
    ) -> Iterator[bytes]:
        """Payloads wait in Ray's object store, which spills to disk."""
        blocks: list[Any] = [ray.put(pyarrow.table({"bytes": [payload]})) for payload in payloads]
        if not blocks:
            return
        self._watch()
        rows = iter(
            self._mapped(ray.data.from_arrow_refs(blocks), function).iter_batches(
                batch_size=None, batch_format="pyarrow"
            )
        )
        said = time.monotonic()
        for done in range(1, len(blocks) + 1):
            # While its object store is full, Ray collects garbage often, and would walk every case's record.
            gc.collect()
            gc.freeze()
            following = in_background(partial(next, rows))
            while not wait([following], LOOK_SECONDS).done:
                self._watch()
            try:
                (row,) = following.result().to_pylist()
            except ExecutionTimeoutError:  # Ray repeats a lost task for as long
                raise UserError(f"{title} has stalled. Has a node run out of memory?\n{RESUME}") from None
            if row["error"]:
                raise UserError(f"{row['error']}\n{RESUME}")
            if not sys.stderr.isatty() and time.monotonic() - said > LINE_SECONDS:
                said = time.monotonic()
                print(f"{title}: {done:,} of {len(blocks):,} tasks", file=sys.stderr, flush=True)
            yield row["bytes"]

    def _mapped(self, payloads: ray.data.Dataset, function: Callable[[bytes], bytes]) -> ray.data.Dataset:
        most, how = self._config.workers, dict[str, Any](batch_size=None, batch_format="pyarrow")
        if self.resource == "CPU":
            tasks = ray.data.TaskPoolStrategy(most)
            return payloads.map_batches(_Call(function).__call__, compute=tasks, num_cpus=1, **how)
        actors = ray.data.ActorPoolStrategy(min_size=1, max_size=most)  # each keeps its model on its GPU
        return payloads.map_batches(_Call, fn_constructor_args=[function], compute=actors, num_gpus=1, **how)

    def _watch(self) -> None:
        """Ray would let any node take part, and not say what it waits for."""
        if not private_scratch():
            self._checked |= self._check(self._checked)
        if ray.cluster_resources().get(self.resource):
            self._supplied = time.monotonic()
        elif time.monotonic() - self._supplied > (0 if private_scratch() else self._config.cluster.patience):
            raise UserError(
                f"There is no {self.resource} for a worker. To wait longer, raise cluster.wait_seconds."
            )


class _Call:
    def __init__(self, function: Callable[[bytes], bytes]) -> None:
        self._function = function

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        """A user's error travels as text, since Ray would bury it in a traceback."""
        try:
            return pyarrow.table({"bytes": [self._function(block["bytes"][0].as_py())], "error": [""]})
        except (UserError, OSError) as error:
            return pyarrow.table({"bytes": [b""], "error": [str(error) or repr(error)]})
