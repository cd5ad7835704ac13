"""The keys of `pretrain`."""

from dataclasses import dataclass
from functools import partial

from pnpscale.config.schema import section, setting
from pnpscale.config.train import SenConfig, TrainConfig

VIEWS = 2  # of each case, besides the crops


@dataclass
class SslConfig:
    kind: str = setting("sigreg", "The objective.", choices=("dino", "sigreg"))
    repulsion: float = setting(0.05, "The weight of KoLeo for dino, or of SIGReg.", least=0, most=1)
    crops: int = setting(4, "Views of half the side, besides the two whole ones.", least=0)
    prototypes: int = setting(512, "For dino, how many classes the teacher chooses among.", least=2)
    momentum: float = setting(0.99, "For dino, the teacher's at the start. It rises to 1.", least=0, most=1)
    temperature: float = setting(0.03, "For dino, the teacher's after its warm-up from half.", between=(0, 1))
    temperature_warmup: float = setting(0.3, "The share of the steps that this takes.", least=0, most=1)
    freeze_centre: float = setting(
        1.0, "For dino, the share of the steps after which the centre stays as it is.", least=0, most=1
    )
    collapse_below: float = setting(
        0.25,
        "Stop if the distance between samples stays under this share of its peak. 0 is off.",
        least=0,
        most=1,
    )


@dataclass
class PretrainConfig(TrainConfig):
    """Learn features without labels, for `train init=RUN` to start from.

    All training cases are used. Labels, if there are any, only serve a linear probe that watches.
    """

    UNUSED = ("band.", "loss.", "folds")  # of the keys of train

    task: str | None = setting("pretrain", "There is no other.", choices=("pretrain",))
    sen: SenConfig = section(partial(SenConfig, utility="gradient", validations=20))
    ssl: SslConfig = section(SslConfig)
