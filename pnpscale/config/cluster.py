"""The `cluster.*` keys: where workers run, and what happens when one is lost."""

from dataclasses import KW_ONLY, dataclass

from pnpscale.config.schema import section, setting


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

    @property
    def patience(self) -> float:
        return 900 if self.wait_seconds is None else self.wait_seconds


@dataclass
class SpreadConfig:
    """The keys of a command that can run on Ray Data."""

    UNUSED = ("cluster.min_workers", "cluster.lease_seconds", "cluster.retries")

    _: KW_ONLY
    workers: int | None = setting(
        None,
        "More than 1 spreads the work over so many Ray workers, each with a core or a GPU. "
        "Default: all that a cluster has, or else this machine without Ray.",
        least=1,
    )
    cluster: ClusterConfig = section(ClusterConfig)
