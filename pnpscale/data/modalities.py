"""Which of an image, fields and text each case of a batch has, and taking them away."""

from collections.abc import Callable

import torch
from torch import Tensor

from pnpscale.config.train import AugmentConfig
from pnpscale.data.encoding import FIRST_UNKNOWN, RowEncoding

SMALL_TABLE = 400  # rows


def present_tokens(batch: dict[str, Tensor], fields: int, image_tokens: int = 1) -> dict[str, Tensor]:
    """By modality, in the order of their tokens: cases × tokens."""
    present = {"image": batch["pictured"][:, None].expand(-1, image_tokens)} if "pictured" in batch else {}
    return present | {"fields": batch["symbols"][:, :fields] > 0, "text": batch["symbols"][:, fields:] > 0}


def without(
    batch: dict[str, Tensor], fields: int, modality: str, cases: Tensor | None = None
) -> dict[str, Tensor]:
    """As if these cases, by default all, had come without it."""
    cases = torch.ones_like(batch["symbols"][:, 0], dtype=torch.bool) if cases is None else cases
    if modality == "image":
        return batch | {"pictured": batch["pictured"] & ~cases}
    in_fields = torch.arange(batch["symbols"].shape[1], device=cases.device) < fields
    gone = cases[:, None] & (in_fields if modality == "fields" else ~in_fields)
    return batch | {name: batch[name].masked_fill(gone, 0) for name in ("symbols", "values")}


def augment_rows(
    batch: dict[str, Tensor],
    encoding: RowEncoding,
    draws: Callable[[int], Tensor],
    config: AugmentConfig,
    cases: int,
) -> dict[str, Tensor]:
    """Hiding parts teaches the model to do without them. `draws` gives so many per case, in [-1, 1)."""
    symbols, fields = batch["symbols"], len(encoding.fields)
    slots = torch.arange(symbols.shape[1], device=symbols.device, dtype=symbols.dtype)
    hiding, noise = (draws(encoding.slots)[:, : len(slots)] for _ in range(2))
    # What keeps a small table from being learned by heart would blur what a large one can show.
    strength = min((SMALL_TABLE / cases) ** 0.5, 1)
    hidden = (hiding.abs() < config.dropout * torch.where(slots < fields, strength, 1)) & (symbols > 0)
    is_number = (slots < fields) & (batch["values"] != 0)
    batch = batch | {
        "symbols": torch.where(hidden, (FIRST_UNKNOWN + slots) * (slots < fields), symbols),
        "values": (batch["values"] + strength * config.noise * noise * is_number).masked_fill(hidden, 0),
    }
    present = present_tokens(batch, fields)
    has = torch.stack([mask.any(1) for mask in present.values()], 1)
    chance, choice = draws(2).abs().T
    loses = (chance < config.modality_dropout) & (has.sum(1) > 1)
    chosen = has & (has.cumsum(1) == (choice * has.sum(1)).ceil()[:, None])
    for modality, losing in zip(present, chosen.T, strict=True):
        batch = without(batch, fields, modality, losing & loses)
    return batch
