"""python -m pnpscale.pretrain"""

from pnpscale.config.cli import run_command
from pnpscale.config.pretrain import PretrainConfig
from pnpscale.train import main

if __name__ == "__main__":
    run_command("pretrain", PretrainConfig, main)
