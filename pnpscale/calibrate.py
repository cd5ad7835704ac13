"""python -m pnpscale.calibrate"""

from pnpscale.config.cli import run_command
from pnpscale.config.deploy import CalibrateConfig


def main(config: CalibrateConfig) -> None:
    from pnpscale.deploy.calibrate import calibrate

    calibrate(config)


if __name__ == "__main__":
    run_command("calibrate", CalibrateConfig, main)
