"""python -m pnpscale.evaluate"""

from pnpscale.config.cli import run_command
from pnpscale.config.deploy import EvaluateConfig


def main(config: EvaluateConfig) -> None:
    from pnpscale.cluster.spread import workers_for
    from pnpscale.deploy.evaluate import evaluate

    evaluate(config, workers_for(config, config.device))


if __name__ == "__main__":
    run_command("evaluate", EvaluateConfig, main)
