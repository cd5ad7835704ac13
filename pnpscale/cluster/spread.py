"""Workers on Ray Data. Each task's result is stored, so that a rerun does only what is left."""

import hashlib
import inspect
import io
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from upath import UPath

import pnpscale
from pnpscale.cluster.connection import connected, on_cluster
from pnpscale.cluster.local import restore_home
from pnpscale.config.cluster import SpreadConfig
from pnpscale.config.paths import for_workers
from pnpscale.data.compression import npy_bytes
from pnpscale.decode.files import HeldFile, SourceFile, scratch_folder
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate, make_folder, reporting_outages, write_whole
from pnpscale.system.workers import Task, Workers


def workers_for(config: SpreadConfig, device: str = "cpu") -> Workers | None:
    """None where the command does without Ray."""
    return RayWorkers(config, device) if on_cluster(config.cluster) or (config.workers or 1) > 1 else None


class RayWorkers(Workers):
    resumes = True

    def __init__(self, config: SpreadConfig, device: str, is_connected: bool = False) -> None:
        self._config, self.device, self._is_connected = config, device, is_connected

    @contextmanager
    def started(self, folder: UPath, inputs: Sequence[str] = ()) -> Iterator[None]:
        make_folder(folder)
        cluster = self._config.cluster
        self.folder = folder
        self._check = partial(_check_inputs, list(map(for_workers, inputs)))
        with (
            nullcontext() if self._is_connected else connected(cluster, self._config.workers or 1, quiet=True)
        ):
            from pnpscale.cluster.data import RayData  # imports Ray, which has its settings only now

            self._data = RayData(self._config, self.device, folder, ", ".join(inputs), self._check)
            self.device = "cuda" if self._data.resource == "GPU" else "cpu"
            yield

    def _run(self, task: Task, chunks: Iterable[Sequence[Any]], title: str) -> Iterator[list[Any]]:
        import msgspec

        result: Any = inspect.signature(task.args[0], eval_str=True).return_annotation
        decoder = msgspec.msgpack.Decoder(
            list[result], dec_hook=lambda _, content: np.load(io.BytesIO(content))
        )
        payloads = (_pickled(partial(task, chunk), on_cluster(self._config.cluster)) for chunk in chunks)
        for content in self._data.map(partial(_once, self.folder, self._check), payloads, title):
            yield decoder.decode(content)


def _check_inputs(inputs: Sequence[str]) -> None:
    for location in inputs:
        with reporting_outages(location):
            if not locate(location).exists():
                raise UserError(f"{location} does not exist on every node.")


def _pickled(work: object, leaves_machine: bool) -> bytes:
    class Pickler(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, UPath):  # which would remember how it was put together
                return locate, (str(part),)
            # What came with the job, or out of an archive, lies only on this node.
            if leaves_machine and type(part) is SourceFile and any(own in str(part.location) for own in ours):
                return HeldFile, (part.name, "", part.size, None, None, None, part.read())
            return NotImplemented

    ours, pickler = (f"{scratch_folder()}/", "/runtime_resources/"), Pickler(file := io.BytesIO())
    pickler.fast = True  # so that equal work gives equal bytes, whichever objects it shares
    pickler.dump((pnpscale.__version__, work))
    return file.getvalue()


def _once(folder: UPath, check: partial[None], payload: bytes) -> bytes:
    """The payload came through Ray. What is stored is plain data, since others may write there."""
    import msgspec

    def plain(value: Any) -> Any:
        return npy_bytes(value) if isinstance(value, np.ndarray) else value.item()

    restore_home()
    path = folder / f"{hashlib.sha256(payload).hexdigest()[:32]}.done"
    with reporting_outages(path):
        if path.exists():
            return path.read_bytes()
        check()  # or a node without the source would report, and store, that each file is unreadable
        write_whole(path, content := msgspec.msgpack.encode(pickle.loads(payload)[1](), enc_hook=plain))
    return content
