"""The `cluster.*` keys: where workers run, and what happens when one is lost."""

from dataclasses import dataclass

from pnpscale.config.schema import setting


@dataclass
class ClusterConfig:
    address: str | None = setting(
        None, "host:port of a Ray head to join. Default: the cluster of a Ray job, or else a private Ray."
    )
    min_workers: int | None = setting(
        None, "Train on as few as this many while `workers` cannot be had. Default: all or none.", least=1
    )
    wait_seconds: float | None = setting(
        None, "How long to wait for workers. Default: 900, unless the cluster can never have them.", least=0
    )
    retries: int = setting(3, "How often in a row lost workers are replaced without progress.", least=0)
    lease_seconds: float = setting(
        30.0, "How long after its last sign of life a command keeps others out of run.dir.", least=6
    )
