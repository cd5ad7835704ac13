"""The keys of `study`."""

from dataclasses import dataclass

from pnpscale.config.schema import section, setting
from pnpscale.config.train import TrainConfig

PLANTED = ("capacity", "optimization", "data", "saturated")


@dataclass
class StudySettings:
    kind: str = setting("claim", "Test the claim, or search for a config.", choices=("claim", "search"))
    planted: str | None = setting(None, "Generate data whose limit is known.", choices=PLANTED)
    hours: float = setting(
        4.0, "The budget, in hours of one worker: a core or a GPU. Default steps shrink to fit it.", least=0
    )
    smallest_effect: float = setting(
        0.01, "The least fall in error that matters. Error is the Brier score, or 1 - Dice.", between=(0, 1)
    )
    alpha: float = setting(0.05, "The chance allowed that a lever without effect passes.", between=(0, 0.5))
    seeds: int = setting(4, "Paired seeds per arm. One more is used to tune learning rates.", least=2)
    ladder: list[int] = setting(
        [], "The values of k_max. Default: 1, 3 and 8 times the starting width.", least=1
    )
    trials: int = setting(16, "How many configs a search tries.", least=1)
    space: list[str] = setting(
        [
            "sen.k_max=2|4|8|16",
            "sen.k_start=1|2|4",
            "sen.growth=0.2..1.5",
            "sen.growth_groups=1|2",
            "sen.validations=15|30|60",
            "sen.patience=2|3|5",
            "sen.rule=payoff|post|steps",
        ],
        "What a search varies: choices with |, or a range with .., which is sampled on a log scale.",
    )
    also: list[str] = setting([], "More of the same, as in study.also=[model.depth=1|2|4].")
    flop_price: float = setting(
        0.05, "In a search, the share of the loss that twice the FLOPs must save.", least=0
    )


@dataclass
class StudyConfig(TrainConfig):
    """Find out whether capacity, optimization or data limits a model, or search for how it should grow.

    The keys of train describe the baseline. `workers` is per trial, and trials fill the machine or cluster.
    """

    study: StudySettings = section(StudySettings)
