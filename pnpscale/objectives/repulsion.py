"""Terms that push different cases apart. Each is a statistic of the whole batch, over all ranks."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed
from torch.nn import functional

from pnpscale.data.order import nth_part
from pnpscale.system import ranks

DIRECTIONS, KNOTS, LAST_KNOT = 256, 17, 3.0


def over_all_ranks(term: Callable[[Tensor], Tensor], own: Tensor, batch_size: int) -> Tensor:
    """This rank's part of batch_size × `term` of the whole batch, in its value and in its gradient."""
    whole = own
    if ranks.count() > 1:
        slots = nth_part(batch_size, ranks.rank(), ranks.count())
        others = own.new_zeros(batch_size, *own.shape[1:])
        others[slots] = own.detach()
        distributed.all_reduce(others)
        whole = others.slice_scatter(own, 0, slots.start, slots.stop)
    value = term(whole)
    return len(own) * value.detach() + batch_size * (value - value.detach())


def koleo(features: Tensor) -> Tensor:
    """Of cases × views × width: minus the log of the distance to the nearest other case, on the sphere."""
    points = functional.normalize(features, dim=2).transpose(0, 1)
    with torch.no_grad():
        distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
        distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    nearest = points.gather(1, distances.argmin(2, keepdim=True).expand_as(points))
    return -((points - nearest).square().sum(2) + 1e-8).log().mean() / 2


def sigreg(seed: int, embeddings: Tensor) -> Tensor:
    """Of cases × views × width: the Epps-Pulley distance from a standard normal, in random directions."""
    directions = torch.randn(embeddings.shape[2], DIRECTIONS, generator=torch.Generator().manual_seed(seed))
    knots = torch.linspace(0, LAST_KNOT, KNOTS, device=embeddings.device)
    directions = functional.normalize(directions, dim=0).to(embeddings, non_blocking=True)
    angles = (embeddings @ directions)[..., None] * knots
    normal = (-knots.square() / 2).exp()  # its characteristic function, which is also the weight
    gaps = (angles.cos().mean(0) - normal).square() + angles.sin().mean(0).square()
    return len(embeddings) * 2 * torch.trapezoid(gaps * normal, knots).mean()
