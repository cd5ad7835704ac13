"""`pnpscale.fit`: `pack` and `train` in one call. As commands, they leave the caller's process alone."""

import csv
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pnpscale.config.cli import as_arguments, parse
from pnpscale.config.pack import PackConfig
from pnpscale.config.paths import new_run_dir
from pnpscale.config.schema import flat, settings
from pnpscale.config.train import TrainConfig
from pnpscale.decode.cells import kind_of
from pnpscale.decode.tables import distinct_keys, table_of
from pnpscale.system.errors import UserError
from pnpscale.system.storage import Location, locate

PACK_KEYS, TRAIN_KEYS = ({key for key, *_ in settings(schema())} for schema in (PackConfig, TrainConfig))
FOR_BOTH = ("seed", "task")  # other keys that both have are meant for train


def fit(source: Any, out: Location | None, keys: Mapping[str, Any]) -> str:
    """Returns the run's folder."""
    folder, keys = locate(out or new_run_dir()), flat(dict(keys))
    if own := keys.keys() & {"data.path", "run.dir"}:
        raise UserError(f"fit sets {min(own)} itself. Give source and out.")
    to_pack = {key: value for key, value in keys.items() if key in PACK_KEYS - TRAIN_KEYS or key in FOR_BOTH}
    to_pack = {
        key.removeprefix("band."): keys[key] for key in ("band.epsilon", "band.delta") if key in keys
    } | to_pack
    to_train = {key: value for key, value in keys.items() if key not in PACK_KEYS - TRAIN_KEYS}
    training = _arguments(to_train | {"data.path": folder / "packed", "run.dir": folder})
    parse("train", TrainConfig, training)  # so that a mistake does not wait for pack
    with tempfile.TemporaryDirectory() as scratch:
        if hasattr(source, "columns"):
            source = _saved(source, Path(scratch, "rows.csv"))
        _run("pack", _arguments(to_pack | {"source": source, "out": folder / "packed"}))
    _run("train", training)
    return str(folder)


def _arguments(keys: Mapping[str, Any]) -> list[str]:
    given = (text for key, value in keys.items() if value is not None for text in as_arguments(key, value))
    return [text.replace("${", r"\${") for text in given]


def _saved(frame: Any, path: Path) -> Path:
    """A frame's images are named from the current folder, and a file's from its own."""
    distinct_keys("The data frame", frame.columns)
    columns = [
        [str(Path(cell).absolute()) if cell and "://" not in cell else cell for cell in cells]
        if kind_of(cells[:1000]) == "image"
        else cells
        for cells in table_of(
            "The data frame", {name: frame[name] for name in frame.columns}
        ).columns.values()
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([frame.columns, *zip(*columns, strict=True)])
    return path


def _run(command: str, arguments: list[str]) -> None:
    """Its lines go through `print`, which a notebook shows. An interrupt lets it save first."""
    line = [sys.executable, "-X", "utf8", "-u", "-m", f"pnpscale.{command}", *arguments]
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as errors,
        subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8", process_group=0
        ) as process,
    ):
        try:
            for text in process.stdout or ():
                print(text, end="", flush=True)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            print(process.communicate()[0], end="")
            raise
        if process.wait():
            errors.seek(0)
            _, is_users, message = f"\n{errors.read()}".rpartition("\nerror: ")
            if is_users:
                raise UserError(message.strip())
            raise RuntimeError(f"{command} ended with status {process.returncode}.{message}")
