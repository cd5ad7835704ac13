"""python -m pnpscale.predict"""

from pnpscale.config.cli import run_command
from pnpscale.config.deploy import PredictConfig


def main(config: PredictConfig) -> None:
    from pnpscale.cluster.spread import workers_for
    from pnpscale.deploy.predict import write_predictions

    write_predictions(config, workers_for(config, config.device))


if __name__ == "__main__":
    run_command("predict", PredictConfig, main)
