"""A moving average of the model. Each rank has all of it in fp32, since bf16 would lose its small steps."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pnpscale.data.batches import Batch
from pnpscale.model.operator import Operator, Outputs
from pnpscale.model.snapshot import Snapshot
from pnpscale.system import ranks


class Teacher:
    def __init__(self, snapshot: Snapshot, dtype: torch.dtype) -> None:
        self._model = Operator(snapshot.architecture).requires_grad_(False).to(ranks.device())
        self.weights, self._dtype = dict(self._model.named_parameters()), dtype
        for name, weight in self.weights.items():
            weight.copy_(snapshot.read(name, "teacher"))

    def __call__(self, batch: Batch) -> Outputs:
        with torch.autocast(ranks.device().type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            return self._model(batch)

    @torch.no_grad()
    def follow(self, student: Iterable[tuple[str, Tensor]], momentum: float) -> None:
        for name, value in student:
            self.weights[name].lerp_(value.float(), 1 - momentum)
