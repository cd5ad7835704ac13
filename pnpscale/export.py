"""python -m pnpscale.export"""

from pnpscale.config.cli import run_command
from pnpscale.config.deploy import ExportConfig


def main(config: ExportConfig) -> None:
    from pnpscale.deploy.export import export

    export(config)


if __name__ == "__main__":
    run_command("export", ExportConfig, main)
