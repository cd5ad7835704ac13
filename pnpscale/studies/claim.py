"""The test of the claim: which arms run, and what their results say."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pnpscale.config.study import StudySettings
from pnpscale.data.folds import fold_of_each
from pnpscale.run.job import Job
from pnpscale.studies import statistics
from pnpscale.studies.trials import Trial, error_name

RATE_STEP, MOST_RATE_STEPS = 3, 3  # rates are tried a factor of 3 apart, up to 27 from the baseline's
DATA_ARM = "data0.5"
ENOUGH_TEST_CASES, LEAST_FOLDS = 500, 4

Changes = dict[str, Any]


class Claim:
    def __init__(self, base: Job, settings: StudySettings) -> None:
        self.base, self.settings, sen = base, settings, base.config.sen
        self._fixed = sen.rule == "none"
        width = sen.k_max if self._fixed else min(sen.k_start, sen.k_max)
        self.ladder = sorted(set(settings.ladder or [width, 3 * width, 8 * width]))
        # Seeds of different studies do not overlap. The first only tunes.
        self._tuning_seed, *self.seeds = range(
            1000 * base.config.seed, 1000 * base.config.seed + settings.seeds + 1
        )
        # By arm, and by steps from the baseline's learning rate.
        self.tuning: dict[str, dict[int, Trial]] = {}
        self.arms: dict[str, list[Trial]] = {}
        self.controls: dict[str, Trial] = {}
        # To help out a small test split, each seed is also tested on a fold of the training split.
        self._folds, self._fold_count = None, max(settings.seeds, LEAST_FOLDS)
        if base.dataset.splits["test"].samples < ENOUGH_TEST_CASES and not (base.folds or base.left_out):
            self._folds = fold_of_each(base.dataset, self._fold_count, base.config.seed, ["train"])

    @property
    def trials(self) -> list[Trial]:
        tuning = (rates.values() for rates in self.tuning.values())
        return self._distinct(*tuning, *self.arms.values(), self.controls.values())

    @staticmethod
    def _distinct(*groups: Iterable[Trial]) -> list[Trial]:
        """Arms may share a trial, and two workers must not run it at once."""
        return list({(trial.arm, trial.seed): trial for group in groups for trial in group}.values())

    def preview(self) -> list[Trial]:
        """The trials as far as they can be known before any has run."""
        self._plan_tuning()
        self._plan_arms()
        return self.trials

    def run(self, run_trials: Callable[[list[Trial]], None], say: Callable[[str], None] = print) -> None:
        self.tuning = {}
        while self._plan_tuning():
            run_trials(self._distinct(*(rates.values() for rates in self.tuning.values())))
        self._plan_arms()
        if self.detectable:
            say(f"Going by the tuning runs, the study can detect an effect of {self.detectable:.2g} at best.")
        run_trials(self.trials)

    @property
    def detectable(self) -> float | None:
        """From the validation errors of the baseline's two best rates. Noise between seeds comes on top."""
        best = sorted(self.tuning["baseline"].values(), key=lambda trial: trial.val_error)[:2]
        first, second = (trial.errors("val") for trial in best)
        if first is None or second is None:
            return None
        test, train = (len(np.unique(self.base.dataset.index(split)["group"])) for split in ("test", "train"))
        cases = test + (0 if self._folds is None else train / self._fold_count)
        return statistics.detectable(np.nanstd(first - second), cases, len(self.seeds), self.settings.alpha)

    def _rung(self, style: str, k_max: int) -> Changes:
        sen = self.base.config.sen
        by_kind = {
            kind: -(-most * k_max // sen.k_max) if kind in sen.kinds else most
            for kind, most in sen.k_max_by_kind.items()
        }
        rule = "none" if style == "fixed" else "payoff" if self._fixed else sen.rule
        limits: Changes = {"sen.max_parameters": None, "sen.max_flops": None}
        if style == "grown" and self._fixed:
            limits["sen.k_start"] = sen.k_max
        return {"sen.k_max": k_max, "sen.rule": rule, "sen.k_max_by_kind": by_kind} | limits

    def _plan_tuning(self) -> bool:
        """Three rates for each model, and then one more wherever the best is the highest or lowest so far."""
        more = False
        models: dict[str, Changes] = {"baseline": {}}
        models |= {f"fixed{k}": self._rung("fixed", k) for k in self.ladder}
        for arm, changes in models.items():
            tried = self.tuning.setdefault(arm, {})
            middle = self._best_rate(arm) if tried else 0
            for power in (middle - 1, middle, middle + 1):
                rate = self.base.peak_rate * RATE_STEP**power
                if power not in tried and abs(power) <= MOST_RATE_STEPS and rate < 1:
                    tried[power] = self._trial(
                        f"{arm}-rate{power:+}", self._tuning_seed, changes | {"train.learning_rate": rate}
                    )
                    more = True
        return more

    def _best_rate(self, arm: str) -> int:
        errors = {power: trial.val_error for power, trial in self.tuning[arm].items()}
        if all(trial.status == "diverged" for trial in self.tuning[arm].values()):
            return min(errors)
        # Among rates that are as good as each other, the one nearest the baseline's.
        good = min(errors.values()) + self.settings.smallest_effect / 10
        return min((power for power, error in errors.items() if error <= good), key=abs)

    def _plan_arms(self) -> None:
        best = {arm: trials[self._best_rate(arm)] for arm, trials in self.tuning.items()}
        rates = {
            arm: {"train.learning_rate": trial.changes["train.learning_rate"]} for arm, trial in best.items()
        }
        small, large = best["baseline"], best[f"fixed{self.ladder[-1]}"]
        longer = dict(rates["baseline"])
        flops = [
            trial.summary["train_flops"] if trial.status == "finished" else trial.expected_flops
            for trial in (small, large)
        ]
        longer["train.steps"] = round(self.base.steps * max(flops[1] / flops[0], 2))
        if small.status == "finished" and not self._fixed:  # or more steps would bring more capacity too
            longer["sen.max_parameters"] = max(small.summary["parameters"], self.base.architecture.parameters)
        arms: dict[str, Changes] = {"baseline": {}, "tuned": rates["baseline"], "longer": longer}
        for style in ("grown", "fixed"):
            arms |= {f"{style}{k}": self._rung(style, k) | rates[f"fixed{k}"] for k in self.ladder}
        share = self.base.config.data.train_fraction
        arms[DATA_ARM] = {"data.train_fraction": share / 2}
        self.arms = {}
        for arm, changes in arms.items():
            self.arms[arm] = [self._trial(arm, seed, changes) for seed in self.seeds]
        k_max = self.ladder[len(self.ladder) // 2] if self._fixed else self.base.config.sen.k_max
        post = self._rung("grown", k_max) | {"sen.rule": "post"}
        self.controls = {
            labels: self._trial(
                f"post-{labels}", self._tuning_seed, post | {"data.shuffle_labels": labels == "shuffled"}
            )
            for labels in ("true", "shuffled")
        }

    def _trial(self, arm: str, seed: int, changes: Changes) -> Trial:
        """An arm that turns out to equal another shares its runs."""
        fold = (seed - self._tuning_seed) % self._fold_count
        trial = Trial(self.base, arm, seed, changes, None if self._folds is None else self._folds == fold)
        return next((other for other in self.trials if other.settings == trial.settings), trial)

    def conclude(self) -> dict[str, Any]:
        """The only reader of the test split's errors."""
        index, smallest = self.base.dataset.index("test"), self.settings.smallest_effect
        size = {
            arm: np.median([t.summary["parameters"] for t in trials if t.status == "finished"] or 0)
            for arm, trials in self.arms.items()
        }
        # A backbone or a vocabulary is the same in every arm, and would hide how much the rest differs.
        model = self.base.architecture
        common = model.with_groups({name: model.groups.get(name, []) for name in model.frozen}).parameters
        larger = [
            f"{style}{k}"
            for style in ("grown", "fixed")
            for k in self.ladder
            if size[f"{style}{k}"] - common > 1.2 * (size["tuned"] - common)
        ]
        contrasts = {
            "capacity": ("tuned", larger),
            "optimization": ("baseline", ["tuned", "longer"]),
            "data": (DATA_ARM, ["baseline"]),
        }
        effects, levers = {}, {}
        for lever, (reference, candidates) in contrasts.items():
            val = {arm: np.array([trial.val_error for trial in self.arms[arm]]) for arm in candidates}
            chosen = statistics.choose(val) if val else []
            pairs = (
                (self.arms[reference][at].errors("test"), self.arms[arm][at].errors("test"))
                for at, arm in enumerate(chosen)
            )
            each = [before - after for before, after in pairs if before is not None and after is not None]
            gains = np.array([own[-len(index) :] for own in each]).reshape(-1, len(index))
            labelled = ~np.isnan(gains).any(0)
            in_folds = [own[: -len(index)][~np.isnan(own[: -len(index)])] for own in each]
            effect = statistics.effect(
                gains[:, labelled], index["group"][labelled], self.settings.alpha, in_folds
            )
            effects[lever] = effect
            levers[lever] = {
                "reference": reference,
                "chosen": chosen,
                "effect": effect and dataclasses.asdict(effect),
            }
        return {
            "verdict": statistics.verdict(effects, smallest),
            "limits": statistics.passing(effects, smallest),
            "undecided": statistics.undecided(effects, smallest),
            "levers": levers,
            "error": error_name(self.base),
            "smallest_effect": smallest,
            "detectable": self.detectable,
            "pooled_folds": self._folds is not None,
            "alpha": self.settings.alpha,
            "steps": self.base.steps,
            "ladder": self.ladder,
            "parameters": {arm: int(count) for arm, count in size.items()},
            "trials": dict(Counter(trial.status for trial in self.trials)),
            "post": {labels: _posts_evidence(trial) for labels, trial in self.controls.items()},
        }


def _posts_evidence(trial: Trial) -> dict[str, float] | None:
    """What the third post goes by: growth to k_max, nothing left to prune, and a loss that still falls."""
    if trial.status != "finished":
        return None
    layers, config = trial.summary["layers"].values(), trial.config
    utilities = np.array([value for layer in layers for value in layer["groups"].get("semantic", ())])
    active, dormant = (sum(layer[state] for layer in layers) for state in ("active", "dormant"))
    # Before the learning rate decays, which would lower any loss.
    stable = [
        line for line in trial.validations if line["step"] <= (1 - config.train.decay) * trial.base.steps
    ]
    late = stable[-max(len(stable) // 3, 2) :]
    slope = (
        np.polyfit([line["step"] for line in late], [line["sen_loss"] for line in late], 1)[0]
        if len(late) > 1
        else 0
    )
    return {
        "k_max": config.sen.k_max,
        "share_of_k_max": active / (active + dormant),
        "prune_candidates": int((utilities < config.sen.prune_below).sum()),
        "positive_utilities": float((utilities > 0).mean()),
        "loss_per_1000_steps": float(1000 * slope),
    }
