"""python -m pnpscale.pack: a user's cases and labels to audited shards."""

import importlib
import sys

from pnpscale.config.cli import run_command
from pnpscale.config.pack import PackConfig


def main(config: PackConfig) -> None:
    from pnpscale.packing.pack import pack  # after parsing, so that --help and mistakes answer at once

    # webdataset works without torch, which takes longer to import than a small set to pack.
    if __name__ == "__main__" and "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        importlib.import_module("webdataset")
        del sys.modules["torch"]
    pack(config)


if __name__ == "__main__":
    # Messages hold the user's file names, whatever the locale.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    run_command("pack", PackConfig, main)
