"""python -m pnpscale.train"""

from pnpscale.config.cli import run_command
from pnpscale.config.train import TrainConfig


def main(config: TrainConfig) -> None:
    if config.run.dry:
        from pnpscale.run.dry_run import dry_run

        dry_run(config)
    else:
        from pnpscale.cluster.launch import launch

        launch(config)


if __name__ == "__main__":
    run_command("train", TrainConfig, main)
