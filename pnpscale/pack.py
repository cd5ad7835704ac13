"""python -m pnpscale.pack: a user's cases and labels to audited shards."""

import sys

from pnpscale.config.cli import run_command
from pnpscale.config.pack import PackConfig


def main(config: PackConfig) -> None:
    from pnpscale.cluster.spread import workers_for
    from pnpscale.packing.pack import pack  # after parsing, so that --help and mistakes answer at once

    pack(config, workers_for(config))


if __name__ == "__main__":
    # Messages hold the user's file names, whatever the locale.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    run_command("pack", PackConfig, main)
