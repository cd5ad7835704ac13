"""A function over many items: here on this machine's cores, and in `cluster.data` on Ray."""

import itertools
import multiprocessing
import operator
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import track
from upath import UPath

from pnpscale.system.cores import usable_cores
from pnpscale.system.spool import Spool
from pnpscale.system.storage import CONNECTIONS

Task = partial[list[Any]]  # takes a chunk of items


class Workers:
    folder: UPath  # of the spool
    resumes = False  # a rerun finds finished tasks in `folder`, so every worker must reach it
    device = "cpu"

    def __init__(self, count: int | None = None) -> None:
        self.count = count or usable_cores()
        self.worth_processes = False  # starting them takes about half a second
        self._pools: dict[tuple[int, bool], Executor] = {}

    @contextmanager
    def started(self, folder: UPath, inputs: Sequence[str] = ()) -> Iterator[None]:
        """`inputs` are the locations that tasks will read."""
        self.folder = folder
        with ExitStack() as self._lifetime:
            yield

    def map[Item, Result](
        self,
        function: Callable[[Spool, Item], Result],
        items: Iterable[Item],
        title: str,
        at_once: int = 1,
        remote: bool = False,
    ) -> Iterator[Result]:
        """In order, with `at_once` items in each task. If they are `remote`, threads hide the latency."""
        task = partial(_on_chunk, function, self.folder, remote)
        results = itertools.chain.from_iterable(self._run(task, itertools.batched(items, at_once), title))
        yield from tracked(results, title, operator.length_hint(items) or None)

    def _run(self, task: Task, chunks: Iterable[Sequence[Any]], title: str) -> Iterator[list[Any]]:
        """Runs only a little ahead."""
        pool, pending = self._pool(), deque[Future[list[Any]]]()
        for chunk in chunks:
            pending.append(pool.submit(task, chunk))
            if len(pending) > 2 * self.count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _pool(self) -> Executor:
        in_processes = self.count > 1 and self.worth_processes
        kind = self.count, in_processes  # the count falls for large volumes
        if kind not in self._pools:
            context = multiprocessing.get_context("spawn")  # s3fs hangs after a fork
            self._pools[kind] = pool = (
                ProcessPoolExecutor(self.count, context, _serve_parent)
                if in_processes
                else ThreadPoolExecutor(self.count)
            )
            self._lifetime.callback(pool.shutdown, cancel_futures=True)
        return self._pools[kind]


def tracked[Item](items: Iterable[Item], title: str, total: int | None) -> Iterable[Item]:
    """With a progress bar, if there is a terminal."""
    console = Console(stderr=True)
    return track(items, title, total, console=console, transient=True, disable=not console.is_terminal)


def in_own_process(function: Callable[[], None]) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _serve_parent) as pool:
        process = pool.submit(os.getpid).result()
        try:
            pool.submit(function).result()
        except KeyboardInterrupt:
            os.kill(process, signal.SIGKILL)
            raise


def overlapped[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], remote: bool
) -> Iterator[Result]:
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        yield from (threads.map if remote else map)(function, items)


def _on_chunk(function: Callable[..., Any], folder: UPath, remote: bool, items: Sequence[Any]) -> list[Any]:
    spool = Spool(folder)
    results = list(overlapped(partial(function, spool), items, remote))
    spool.save()
    return results


def _serve_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
