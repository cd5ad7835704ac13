"""Whole tensors from the fragments that the ranks hold."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, distributed

from pnpscale.system import ranks

# A collective costs a millisecond however little it carries, so small tensors travel with their neighbours.
BUCKET_ELEMENTS = 2**17

Fragment = tuple[int, Tensor] | None  # where in the flattened tensor this rank's part starts, and the part


def assembled(
    shapes: Mapping[str, torch.Size],
    fragment: Callable[[str, str], Fragment],
    dtype: torch.dtype = torch.float32,
) -> Callable[[str, str], Tensor]:
    """A snapshot's `read`. It holds one bucket per role at a time."""
    buckets: list[dict[str, int]] = [{}]
    for name, shape in shapes.items():
        if buckets[-1] and sum(buckets[-1].values()) + shape.numel() > BUCKET_ELEMENTS:
            buckets.append({})
        buckets[-1][name] = shape.numel()
    number_of = {name: number for number, bucket in enumerate(buckets) for name in bucket}
    latest: dict[str, dict[str, Tensor]] = {}

    def fetch(number: int, role: str) -> dict[str, Tensor]:
        sizes = buckets[number]
        flat = torch.zeros(sum(sizes.values()), dtype=dtype, device=ranks.device())
        tensors = dict(zip(sizes, flat.split(list(sizes.values())), strict=True))
        for name, tensor in tensors.items():
            if own := fragment(name, role):
                start, values = own
                tensor[start : start + values.numel()] = values.detach().flatten()
        distributed.all_reduce(flat)
        return tensors

    def read(name: str, role: str) -> Tensor:
        if name not in latest.get(role, ()):
            latest[role] = fetch(number_of[name], role)
        return latest[role][name].view(shapes[name])

    return read
