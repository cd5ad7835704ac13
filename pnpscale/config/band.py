"""The `band.*` keys, which `train` and `calibrate` share."""

from dataclasses import dataclass

from pnpscale.config.schema import setting

EPSILON = 0.05
LIMITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4)  # whose price in undecided cases a run reports


@dataclass
class BandConfig:
    epsilon: float | None = setting(
        None,
        f"The most negatives called P, and positives called not-P. By default {EPSILON}, and for masks the "
        "tightest that leaves at most a tenth of the validation pixels undecided.",
        between=(0, 0.5),
    )
    epsilon_fp: float | None = setting(None, "Replaces epsilon for negatives called P.", between=(0, 1))
    epsilon_fn: float | None = setting(None, "Replaces epsilon for positives called not-P.", between=(0, 1))
    delta: float = setting(0.1, "The chance allowed that the band exceeds epsilon.", between=(0, 1))
    rule: str = setting(
        "class",
        "class limits each error as a share of its class, and joint as a share of all cases. "
        "fixed takes alpha and beta, and certifies nothing.",
        choices=("class", "joint", "fixed"),
    )
    alpha: float = setting(0.1, "A fixed band says P above 1 - alpha.", between=(0, 0.5))
    beta: float = setting(0.1, "A fixed band says not-P below beta.", between=(0, 0.5))

    @property
    def limits(self) -> tuple[float, float]:
        return self.epsilon_fp or self.epsilon or EPSILON, self.epsilon_fn or self.epsilon or EPSILON
