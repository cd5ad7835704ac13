"""f = h ∘ POOL ∘ (ATT ∘ GMLP)^K ∘ T, where the inputs give T and the task gives h."""

import zlib
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pnpscale.data.batches import Batch
from pnpscale.model.architecture import Architecture, Present
from pnpscale.model.units import GatedUnit, unit_type


class Outputs(NamedTuple):
    logits: Tensor  # as `Head` gives them
    features: Tensor  # the pooled tokens
    traits: Tensor  # what familiarity is judged by; empty unless asked for
    peaks: Tensor  # for the test of a shift: each case's highest logit for each question, by one operator

    def of(self, question: int) -> "Outputs":
        """As if there were no other."""
        return self._replace(
            logits=self.logits[:, question, None], peaks=self.peaks[:, question : question + 1]
        )


class Operator(nn.Module):
    def __init__(self, architecture: Architecture, recompute: bool = False) -> None:
        """With `recompute`, each gated layer keeps only its input for the backward pass."""
        super().__init__()
        self.architecture, self.recompute = architecture, recompute
        for tokenizer in architecture.tokenizers.values():
            for name, module in tokenizer.modules().items():
                self.add_module(name, module)
        self.units: dict[str, GatedUnit] = {}
        for name, ids in architecture.groups.items():
            layer = architecture.layers[name]
            self.units[name] = unit_type(layer)(layer, len(ids))
            self.add_module(name, self.units[name])
        for name, shape in architecture.ungated.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        for name, parameter in self.named_parameters():
            if name.partition(".")[0] in architecture.frozen:
                parameter.requires_grad_(False)

    def forward(self, batch: Batch, with_traits: bool = False) -> Outputs:
        """`batch` has been normalised."""
        tokenizers = self.architecture.tokenizers.values()
        parts, each_maps = zip(*(each(self, batch) for each in tokenizers), strict=True)
        tokens = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        maps = [x for own in each_maps for x in own]
        masks = [mask for each in tokenizers for mask in each.present(batch)]
        present = torch.cat(masks, 1) if masks else None
        for block in range(self.architecture.depth):
            tokens = self.through(tokens, f"gmlp{block}", f"attention{block}", present=present)
        pooled = _pooled(tokens, masks)
        traits = pooled[:, :0].detach()
        if with_traits:  # stored models rely on this order
            kinds = zip(*(each.traits(batch, maps) for each in tokenizers), strict=True)
            traits = torch.cat([trait.float() for kind in kinds for own in kind for trait in own], 1)
        logits = self.architecture.task(self, tokens, pooled, maps)
        return Outputs(logits, pooled, traits, _peaks(logits.detach()) if with_traits else traits)

    @property
    def members(self) -> list["Operator"]:
        return [self]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def through(self, x: Tensor, *layers: str, present: Present = None) -> Tensor:
        for name in layers:
            if unit := self.units.get(name):
                again = self.recompute and torch.is_grad_enabled()
                x = (
                    checkpoint(unit, x, present, use_reentrant=False, preserve_rng_state=False)
                    if again
                    else unit(x, present)
                )
        return x


class Ensemble(Operator):
    """The mean logit of the folds' models. A batch's `folds` ask for one model's, case by case."""

    def __init__(self, members: list[Operator]) -> None:
        nn.Module.__init__(self)
        self.architecture, self.recompute = members[0].architecture, False
        self.each = nn.ModuleList(members)

    def forward(self, batch: Batch, with_traits: bool = False) -> Outputs:
        first, *others = self.members
        own = first(batch, with_traits)
        logits = torch.stack([own.logits, *(member(batch).logits for member in others)])
        cases = torch.arange(logits.shape[1], device=logits.device)
        # The band's reference holds single models' scores, so the test takes one at random for each case.
        chosen = (
            batch["folds"]
            if "folds" in batch
            else (logits.flatten(2)[0, :, 0].abs() * 997).long() % len(logits)
        )
        single = logits[chosen, cases]
        return own._replace(logits=single if "folds" in batch else logits.mean(0), peaks=_peaks(single))

    @property
    def members(self) -> list[Operator]:
        return cast(list[Operator], list(self.each))


def _peaks(logits: Tensor) -> Tensor:
    return logits[..., None].flatten(2).amax(2)


def _pooled(tokens: Tensor, present: list[Tensor]) -> Tensor:
    """Modalities weigh alike, whatever their lengths."""
    if not present:
        return tokens.mean(1)
    shares = torch.cat([mask / mask.sum(1, keepdim=True).clamp_min(1) for mask in present], 1)
    return (tokens * (shares / shares.sum(1, keepdim=True).clamp_min(1))[..., None].to(tokens)).sum(1)


def in_parts(network: Callable[[Batch], Outputs], architecture: Architecture, batch: Batch) -> Outputs:
    """What `network` gives for the batch, from parts whose texts are of like length."""
    if not (parts := [part for each in architecture.tokenizers.values() for part in each.by_length(batch)]):
        return network(batch)
    order = torch.cat([rows for rows, _ in parts]).argsort()[: len(next(iter(batch.values())))]
    outputs = zip(*(network(part) for _, part in parts), strict=True)
    return Outputs(*(torch.cat(kind)[order] for kind in outputs))


def blank(architecture: Architecture) -> Operator:
    """A model with shapes but no storage."""
    with torch.device("meta"):
        return Operator(architecture)


def parameter_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in blank(architecture).named_parameters()}


def initial_value(name: str, shape: torch.Size, *seed: int) -> Tensor:
    """A tensor's starting value, which depends on its name and the seed alone."""
    role = name.rpartition(".")[2]
    if role in ("bias", "slopes", "gate", "scale"):
        return torch.zeros(shape) if role in ("bias", "slopes") else torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {seed}".encode()))
    deviation = 0.02 if role in ("position", "symbols", "slots") else shape[1:].numel() ** -0.5
    return torch.randn(shape, generator=generator) * deviation
