"""How large each layer starts and may become, and where new groups buy most."""

from collections.abc import Mapping

from pnpscale.config.train import SenConfig
from pnpscale.model.architecture import Architecture

PRUNING = 0.1, 0.4  # the shares of the steps between which a model comes down to its budget


def limit(config: SenConfig, architecture: Architecture, name: str) -> int:
    layer = architecture.layers[name]
    return max(config.k_max_by_kind.get(layer.kind, config.k_max), 0 if layer.residual else 1)


def evolving(config: SenConfig, architecture: Architecture) -> list[str]:
    return [
        name
        for name, layer in architecture.layers.items()
        if config.rule != "none" and layer.kind in config.kinds and name not in architecture.frozen
    ]


def starting_architecture(config: SenConfig, empty: Architecture) -> Architecture:
    """Layers that evolve start at `k_start`, residual ones at half of it, and K at `start_depth`."""
    counts = {name: limit(config, empty, name) for name in empty.layers}
    for name in evolving(config, empty):
        layer = empty.layers[name]
        start = -(-config.k_start // 2) if layer.residual else config.k_start
        later = (
            layer.kind in ("gmlp", "attention") and int(name.removeprefix(layer.kind)) >= config.start_depth
        )
        slow = name == "refine0"  # few channels on many pixels: an eighth of a step, for no measured gain
        counts[name] = 0 if later or slow else min(start, counts[name])
    return empty.with_groups({name: list(range(count)) for name, count in counts.items()})


def largest_architecture(config: SenConfig, start: Architecture) -> Architecture:
    counts = {name: max(limit(config, start, name), start.count(name)) for name in evolving(config, start)}
    return start.with_groups(start.groups | {name: list(range(count)) for name, count in counts.items()})


def smallest_architecture(config: SenConfig, start: Architecture) -> Architecture:
    counts = {name: int(not start.layers[name].residual) for name in evolving(config, start)}
    return start.with_groups(start.groups | {name: list(range(count)) for name, count in counts.items()})


def flop_budget(config: SenConfig, start: int) -> int | None:
    """What a model that starts at so many FLOPs may end with."""
    share = max(int(config.keep * start), 1) if config.keep and config.keep < 1 else None
    return min(filter(None, (config.max_flops, share)), default=None)


def ceiling(start: int, budget: int, progress: float) -> float:
    """The FLOPs allowed at that share of the steps. Most go early, while the rest can still make up."""
    first, last = PRUNING
    return budget + max(start - budget, 0) * min(max((last - progress) / (last - first), 0), 1) ** 2


def obstacle(config: SenConfig, architecture: Architecture, name: str) -> str:
    """Why the layer cannot take one more group, or nothing if it can."""
    layer = architecture.layers[name]
    if architecture.count(name) >= limit(config, architecture, name):
        return "at k_max"
    if config.max_parameters and architecture.parameters + layer.group_parameters > config.max_parameters:
        return "at the parameter budget"
    if config.max_flops and architecture.flops + layer.group_flops > config.max_flops:
        return "at the FLOP budget"
    return ""


def gain_per_flop(
    before: Architecture, now: Architecture, name: str, importance: Mapping[str, float]
) -> float:
    """The estimated worth of a layer's next group, from the mean importance of the groups it had `before`.

    A group's importance falls about as 1/k² with the number k of groups that share the work. A layer that
    is absent is judged as an extension of the layer that it follows.
    """
    layer = now.layers[name]
    source = name if before.count(name) else layer.follows
    groups = now.count(name) + (0 if source == name else before.count(source))
    return importance[source] * (before.count(source) / (groups + 1)) ** 2 / layer.group_flops
