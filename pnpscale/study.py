"""python -m pnpscale.study"""

from pnpscale.config.cli import run_command
from pnpscale.config.study import StudyConfig


def main(config: StudyConfig) -> None:
    from pnpscale.cluster.study import launch_study

    launch_study(config)


if __name__ == "__main__":
    run_command("study", StudyConfig, main)
