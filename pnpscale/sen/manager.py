"""The GateManager: watches validation loss, and decides what to prune and grow."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pnpscale.config.train import SenConfig
from pnpscale.model.architecture import Architecture
from pnpscale.model.snapshot import Snapshot
from pnpscale.sen.budget import evolving, gain_per_flop, limit, obstacle
from pnpscale.sen.edits import Edit, edited_architecture
from pnpscale.sen.ranking import within_budget
from pnpscale.sen.utility import Utilities

PRUNES_TRIED = 3  # at one plateau, by the default rule; each costs a validation pass

LossWithout = Callable[[Mapping[str, list[int]]], float]


@dataclass
class GateState:
    """All that the manager remembers. It is plain JSON, and part of every checkpoint."""

    validations: int = 0
    best_loss: float | None = None
    stale: int = 0  # validations since the loss last improved
    recent: list[float] = field(default_factory=list)  # the last `patience` losses
    grown_at: float | None = None  # their mean at the last growth
    history: list[dict[str, Any]] = field(default_factory=list)  # the edits made, each with its validation
    utilities: dict[str, dict[str, list[Any]]] = field(default_factory=dict)  # the latest measured


class GateManager:
    """A group is active while it has tensors, dormant while it is unused budget, or pruned for good."""

    def __init__(
        self,
        config: SenConfig,
        state: GateState,
        seed: int,
        fits: Callable[[Architecture], bool] = lambda _: True,  # in memory
    ) -> None:
        self.config, self.state, self.seed, self._fits = config, state, seed, fits

    def due(self, loss: float) -> bool:
        """Note a validation loss, and say whether it is time to edit."""
        state = self.state
        state.validations += 1
        state.stale += 1
        state.recent = [*state.recent, loss][-self.config.patience :]
        if state.best_loss is None or loss < state.best_loss * (1 - self.config.min_gain):
            state.best_loss = loss
            if self.config.rule != "steps":
                state.stale = 0
        return self.config.rule != "none" and state.stale >= self.config.patience

    def plan(
        self,
        architecture: Architecture,
        loss: float,
        utilities: Mapping[str, Utilities],
        loss_without: LossWithout,
    ) -> list[Edit]:
        rule = self.config.rule
        if rule == "random":
            utilities, loss_without = self._shuffled(architecture, utilities), lambda _: loss
        edits = [] if rule == "steps" else self._prune(architecture, loss, utilities, loss_without)
        pruned = {edit.layer for edit in edits if edit.action == "prune"} | self._recently("prune")
        open_layers = [
            name
            for name in evolving(self.config, architecture)
            if name not in pruned and (name in utilities or architecture.layers[name].follows in utilities)
        ]
        if rule in ("post", "steps"):
            edits += self._grow_everywhere(edited_architecture(architecture, edits), open_layers)
        else:
            edits += self._grow_where_it_pays(architecture, edits, open_layers, utilities)
        self.state.stale = 0
        return self._noted(edits)

    def trim(self, snapshot: Snapshot, flops: float) -> list[Edit]:
        """Down to so many FLOPs. A gate's second moment is the mean square of its recent gradients."""
        model = snapshot.architecture
        names = [name for name in evolving(self.config, model) if model.count(name)]
        worth = [
            (snapshot.read(f"{name}.gate", "value").square() * snapshot.read(f"{name}.gate", "exp_avg_sq"))
            .cpu()
            .numpy()
            for name in names
        ]
        stays = within_budget(
            worth,
            [model.layers[name].group_flops for name in names],
            flops - model.with_groups(model.groups | {name: [] for name in names}).flops,
            self.config.ranking,
            np.random.default_rng([self.seed, self.state.validations]),
            [not model.layers[name].residual for name in names],
        )
        gone = {
            name: np.array(model.groups[name])[~own].tolist() for name, own in zip(names, stays, strict=True)
        }
        return self._noted([Edit(name, "prune", ids, "for the budget") for name, ids in gone.items() if ids])

    def _noted(self, edits: list[Edit]) -> list[Edit]:
        made = (edit for edit in edits if edit.action != "skip")
        self.state.history += [
            {"validation": self.state.validations, **dataclasses.asdict(edit)} for edit in made
        ]
        return edits

    def record(self, architecture: Architecture, utilities: Mapping[str, Utilities]) -> None:
        self.state.utilities = {
            name: {
                "id": architecture.groups[name],
                "semantic": layer.semantic.round(4).tolist(),
                "gradient": layer.gradient.round(4).tolist(),
                "active": layer.active.tolist(),
                "useful": (layer.gradient >= self.config.prune_below).tolist(),
                "implies_p": layer.implies_p.tolist(),
            }
            for name, layer in utilities.items()
        }

    def census(self, architecture: Architecture) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "active": architecture.count(name),
                "dormant": max(limit(self.config, architecture, name) - architecture.count(name), 0),
                "pruned": len(self._edited_groups(name, "prune")),
                "groups": self.state.utilities.get(name, {}),
            }
            for name in architecture.layers
        }

    def _prune(
        self,
        architecture: Architecture,
        loss: float,
        utilities: Mapping[str, Utilities],
        loss_without: LossWithout,
    ) -> list[Edit]:
        candidates, cooling = [], self._recently("prune") | self._recently("grow")
        for name in evolving(self.config, architecture):
            if name not in cooling and architecture.count(name) > (
                0 if architecture.layers[name].residual else 1
            ):
                scores = getattr(utilities[name], self.config.utility)
                if scores.min() < self.config.prune_below:
                    candidates.append((float(scores.min()), name, architecture.groups[name][scores.argmin()]))
        edits: list[Edit] = []
        removed: dict[str, list[int]] = {}
        for score, name, group in sorted(candidates)[: None if self.config.rule == "post" else PRUNES_TRIED]:
            reason = f"{self.config.utility} utility {score:.2f}"
            harm = loss_without(removed | {name: [group]}) / max(loss, 1e-12) - 1
            if harm <= self.config.prune_tolerance:
                removed[name] = [group]
                edits.append(Edit(name, "prune", [group], reason))
            else:
                edits.append(
                    Edit(
                        name,
                        "skip",
                        [group],
                        f"{reason}, but validation loss is {harm:.1%} higher without it",
                    )
                )
        return edits

    def _grow_everywhere(self, architecture: Architecture, layers: list[str]) -> list[Edit]:
        edits = []
        for name in layers:
            before = architecture
            for _ in range(self.config.growth_groups):
                if not self._obstacle(architecture, name):
                    architecture = self._with_new_group(architecture, name)
            edits += self._growth(
                before, architecture, [name], "on schedule" if self.config.rule == "steps" else "plateau"
            )
        return edits

    def _grow_where_it_pays(
        self,
        measured: Architecture,
        prunes: list[Edit],
        layers: list[str],
        utilities: Mapping[str, Utilities],
    ) -> list[Edit]:
        state = self.state
        # Plateaus are compared by their means, since the best of a few noisy losses always looks like a gain.
        level = float(np.mean(state.recent))
        if state.grown_at is not None and level > state.grown_at * (1 - self.config.payoff):
            return [Edit("all", "skip", [], "the last growth has not lowered validation loss enough")]
        importance = {name: float(layer.importance.mean()) for name, layer in utilities.items()}
        before = grown = edited_architecture(measured, prunes)
        while grown is before or grown.flops < before.flops * (1 + self.config.growth):
            # The estimate holds only near the present size, so a layer at most doubles.
            room = [name for name in layers if grown.count(name) < max(2 * before.count(name), 1)]
            room = [name for name in room if not self._obstacle(grown, name)]
            if not room:
                break
            best = max(room, key=lambda name: gain_per_flop(measured, grown, name, importance))
            grown = self._with_new_group(grown, best)
        if grown is not before:
            state.grown_at = level
        reason = (
            "plateau; chosen at random" if self.config.rule == "random" else "plateau; most gain per FLOP"
        )
        return self._growth(before, grown, layers, reason)

    def _growth(
        self, before: Architecture, after: Architecture, layers: list[str], reason: str
    ) -> list[Edit]:
        edits = []
        for name in layers:
            if added := after.groups.get(name, [])[before.count(name) :]:
                edits.append(Edit(name, "grow", added, reason))
            elif blocked := self._obstacle(after, name):
                edits.append(Edit(name, "skip", [], blocked))
        return edits

    def _obstacle(self, architecture: Architecture, name: str) -> str:
        if budget := obstacle(self.config, architecture, name):
            return budget
        return "" if self._fits(self._with_new_group(architecture, name)) else "would not fit in memory"

    def _with_new_group(self, architecture: Architecture, name: str) -> Architecture:
        ids = architecture.groups.get(name, [])
        # Ids are never reused. The starting groups are below k_start, even if pruned just now.
        used = [
            min(self.config.k_start, limit(self.config, architecture, name)) - 1,
            *ids,
            *self._edited_groups(name, "grow"),
            *self._edited_groups(name, "prune"),
        ]
        return architecture.with_groups(architecture.groups | {name: [*ids, max(used) + 1]})

    def _edited_groups(self, name: str, action: str) -> list[int]:
        edits = (edit for edit in self.state.history if (edit["layer"], edit["action"]) == (name, action))
        return [group for edit in edits for group in edit["groups"]]

    def _recently(self, action: str) -> set[str]:
        since = self.state.validations - self.config.cooldown
        return {
            edit["layer"]
            for edit in self.state.history
            if edit["action"] == action and edit["validation"] >= since
        }

    def _shuffled(
        self, architecture: Architecture, utilities: Mapping[str, Utilities]
    ) -> dict[str, Utilities]:
        """The control: the default rule, with scores dealt to groups by chance and no layer favoured."""
        random = np.random.default_rng([self.seed, self.state.validations])
        return {
            name: dataclasses.replace(
                layer,
                semantic=random.permutation(layer.semantic),
                gradient=random.permutation(layer.gradient),
                importance=random.exponential(architecture.layers[name].group_flops, 1),
            )
            for name, layer in utilities.items()
        }
