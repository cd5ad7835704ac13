"""What the clouds' modules share."""

from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]

KEEPS_CHECKPOINTS = "so it keeps every checkpoint that a run deletes: up to terabytes a day, all billed"


class Refused(Exception):
    """Shown without a traceback. The message names the cause and the fix."""


@dataclass
class Findings:
    """What the check before `up` found."""

    problems: list[str] = field(default_factory=list)  # which stop `up`
    warnings: list[str] = field(default_factory=list)
    facts: Settings = field(default_factory=dict)  # what was looked up, and holds for the cluster's life

    def quota(self, name: str, limit: float, per_node: int, nodes: int) -> None:
        said = f"The quota {name} is {limit:g}, and each node takes {per_node}"
        advice = f"Ask for {per_node * max(nodes, 1)}"
        if limit < per_node:
            self.problems.append(f"{said}. {advice}, or choose another --machine.")
        elif limit < per_node * nodes:
            self.warnings.append(f"{said}, so only {limit // per_node:g} of {nodes} can start. {advice}.")
