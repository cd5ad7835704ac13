"""What the loop asks of every objective."""

from collections.abc import Callable

from torch import Tensor

from pnpscale.data.batches import Batch
from pnpscale.model.operator import Outputs

Network = Callable[[Batch], Outputs]


class Objective:
    teacher_momentum = 1.0  # how much of itself a teacher keeps in this step

    def begin_step(self, step: int) -> None:
        """Called on all ranks before each optimizer step."""

    def loss(self, student: Network, batch: Batch, teacher: Network | None = None) -> Tensor:
        """The sum over this rank's cases, so that ranks can share one denominator."""
        raise NotImplementedError

    def end_step(self, batch_size: int) -> None:
        """Called on all ranks after each optimizer step."""

    @property
    def state(self) -> dict[str, list[float]]:
        """What a checkpoint must keep."""
        return {}

    @property
    def logged(self) -> dict[str, list[float]]:
        return {}
