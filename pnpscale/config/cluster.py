"""The `cluster.*` keys: where workers run, and what happens when one is lost."""

from dataclasses import dataclass

from pnpscale.config.schema import setting


@dataclass
class ClusterConfig:
    retries: int = setting(3, "How often lost workers are replaced before the run gives up.", least=0)
