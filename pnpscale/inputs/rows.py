"""A table's fields and text as an input, and the embeddings that make tokens of them."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pnpscale.config.train import AugmentConfig, TrainConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Dataset, Preprocessing
from pnpscale.data.reader import Arrays
from pnpscale.data.row_encoding import FIRST_UNKNOWN, RowEncoding
from pnpscale.decode.files import SourceFile, is_image, is_litter
from pnpscale.decode.tables import tables_among
from pnpscale.inputs.base import Case, Input
from pnpscale.inputs.cases import row_cases
from pnpscale.inputs.occlusion import Falls
from pnpscale.model.architecture import Architecture, Layer, Parts, Tokenizer
from pnpscale.render.text import short_list
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate

SMALL_TABLE = 400  # rows
RATE, FIELDS_RATE, LENGTH = 1e-3, 3e-3, 500  # rows are soon learned by heart
ORDINARY = 1.0  # no scaled number below this is strange
SHOWN_CHARACTERS = 240
MIXED, KNOTS = 8, 16
SHORT_SHARE = 0.75  # of a batch of texts, the part that is not padded to its longest


class Rows(Input):
    """A batch has `symbols` and `values`, as data/row_encoding.py makes them."""

    kind, member, token_width, other_traits = "rows", "row", 64, "their numbers"

    def __init__(self, encoding: RowEncoding) -> None:
        self._encoding, self._fields = encoding, len(encoding.fields)
        self.settings = encoding
        self.layout = [("symbols", "i4", (encoding.slots,)), ("values", "f4", (encoding.slots,))]
        self.modalities = ["fields"] * bool(encoding.fields) + ["text"] * bool(encoding.texts)
        self.sorts_by_length, self.cost = bool(encoding.texts), encoding.slots**2 // 8
        fields = [f"the column '{field.name}'" for field in encoding.fields]
        self.trait_names = [*fields * 3, "the texts' lengths", "the texts' wording", "having an image"]

    def tokenizer(self, config: TrainConfig, backbone: str | None) -> "RowTokenizer":
        own, fields = self._encoding, self._fields
        sizes = own.symbols, fields, own.words, own.usual_words
        return RowTokenizer(*sizes, MIXED * (fields > 1), KNOTS * (fields > 0))

    def for_model(
        self, own: Preprocessing, origin: Preprocessing | None, tokenizer: Tokenizer
    ) -> Preprocessing:
        theirs = origin.rows if origin else None
        return (
            dataclasses.replace(own, rows=theirs)
            if theirs and theirs.columns == self._encoding.columns
            else own
        )

    def unfit_parts(self, origin: Preprocessing) -> list[str]:
        return (
            [] if origin.rows == self._encoding else ["symbols", "slots", "slopes", "row_projection", "mixer"]
        )

    def check_fit(self, dataset: Dataset, splits: list[str]) -> None:
        packed = dataset.preprocessing.rows.columns if dataset.preprocessing.rows else {}
        wanted = self._encoding.columns.items()
        if lacking := [
            f"{name} ({kind})" for name, kind in wanted if kind not in ("image", packed.get(name))
        ]:
            raise UserError(
                f"{dataset.root} lacks the model's column {short_list(lacking, 30)}. Pack it again with that."
            )

    def decode(self, content: memoryview, dataset: Dataset) -> Arrays:
        """Rows are stored as they came, so the encoding may be that of a model from other data."""
        return self.load(Case("", None, json.loads(bytes(content))))

    def trimmed(self, batch: Arrays) -> Arrays:
        used = np.flatnonzero(batch["symbols"].any(0)).max(initial=0) + 1
        return batch | {name: batch[name][:, :used].copy() for name in ("symbols", "values")}

    def cases(self, given: Any, decimal: str | None) -> Iterator[Case]:
        return row_cases(given, self._encoding, decimal)

    def among(self, files: list[SourceFile], source: str) -> tuple[Any, list[SourceFile]]:
        tables = tables_among([file for file in files if not is_litter(file.name)])
        named = self._encoding.image_column
        return locate(source), [
            file for file in files if file not in tables and not (named and is_image(file))
        ]

    def load(self, case: Case) -> Arrays:
        symbols, values, cut = self._encoding.encode(case.cells or {})
        return {
            "symbols": symbols,
            "values": values,
            "cut": np.array(cut),
            "length": np.array(np.count_nonzero(symbols)),
        }

    def augmented(
        self, batch: Batch, draws: Draws, config: AugmentConfig, tokenizer: Any, cases: int
    ) -> Batch:
        """Hiding parts teaches the model to do without them."""
        symbols, fields = batch["symbols"], self._fields
        slots = torch.arange(symbols.shape[1], device=symbols.device, dtype=symbols.dtype)
        hiding, noise = (draws(self._encoding.slots)[:, : len(slots)] for _ in range(2))
        # What keeps a small table from being learned by heart would blur what a large one can show.
        strength = min((SMALL_TABLE / cases) ** 0.5, 1)
        hidden = (hiding.abs() < config.dropout * torch.where(slots < fields, strength, 1)) & (symbols > 0)
        is_number = (slots < fields) & (batch["values"] != 0)
        if tokenizer.mixed:
            batch = batch | {"mixed": draws(fields * tokenizer.mixed).abs() >= config.dropout}
        return batch | {
            "symbols": torch.where(hidden, (FIRST_UNKNOWN + slots) * (slots < fields), symbols),
            "values": (batch["values"] + strength * config.noise * noise * is_number).masked_fill(hidden, 0),
        }

    def present(self, batch: Batch) -> dict[str, Tensor]:
        used = batch["symbols"] > 0
        return {"fields": used[:, : self._fields].any(1), "text": used[:, self._fields :].any(1)}

    def without(self, batch: Batch, modality: str, cases: Tensor) -> Batch:
        in_fields = torch.arange(batch["symbols"].shape[1], device=cases.device) < self._fields
        gone = cases[:, None] & (in_fields if modality == "fields" else ~in_fields)
        return batch | {name: batch[name].masked_fill(gone, 0) for name in ("symbols", "values")}

    def explained(self, falls: Falls, case: Batch, windows: int) -> list[dict[str, Any]]:
        """A field becomes empty, and a word is left out."""
        symbols, values = case["symbols"], case["values"]
        parts = self._encoding.parts(symbols[0].cpu().numpy())

        def without(slots: list[int]) -> Batch:
            own = case | {"symbols": symbols.clone(), "values": values.clone()}
            own["symbols"][0, slots] = FIRST_UNKNOWN + slots[0] if slots[0] < self._fields else 0
            own["values"][0, slots] = 0
            return own

        each = falls(without(slots) for _, slots in parts).T.tolist()
        return [{"contributions": list(zip((name for name, _ in parts), own, strict=True))} for own in each]

    def shown(self, case: Arrays) -> dict[str, str]:
        text = self._encoding.describe(case["symbols"], case["values"])
        return {"text": text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS)}


@dataclass(frozen=True)
class RowTokenizer(Tokenizer):
    """A token per field, followed by a token per subword of the text."""

    symbols: int
    fields: int
    words: int  # at most
    usual_words: int  # what costs are counted for
    mixed: int = 0  # if so many features of each field make one more token, in which fields interact at once
    knots: int = 0  # of the broken line along which a number's embedding may move, as in TabM

    @property
    def tokens(self) -> int:
        return self.fields + self.usual_words + bool(self.mixed)

    def layers(self, model: Architecture) -> dict[str, Layer]:
        token = model.token_width
        mixer = Layer("projection", self.fields * min(self.mixed, token), token, 2 * token, 1)
        own = Layer("projection", token, token, token // 2, self.fields + self.usual_words)
        return ({"mixer": mixer} if self.mixed else {}) | {"row_projection": own}

    def ungated(self, width: int) -> dict[str, tuple[int, ...]]:
        slopes = {"slopes": (self.fields, self.knots, width)} if self.knots else {}
        return {"symbols": (self.symbols, width), "slots": (self.fields + self.words, width), **slopes}

    def __call__(self, model: Parts, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """A slot's vector is a number's direction, or a word's position."""
        symbols, slots = batch["symbols"], model.get_parameter("slots")
        values = batch["values"] * (symbols >= FIRST_UNKNOWN + self.fields)
        embedded = (
            functional.embedding(symbols, model.get_parameter("symbols"))
            + values[..., None] * slots[: values.shape[1]]
        )
        if self.knots:
            ramps = _ramps(values[:, : self.fields], self.knots)
            bends = torch.einsum("cfk,fkw->cfw", ramps, model.get_parameter("slopes")[: ramps.shape[1]])
            embedded = embedded + functional.pad(bends, (0, 0, 0, values.shape[1] - bends.shape[1]))
        tokens = model.through(embedded, "row_projection", present=symbols > 0)
        if not self.mixed:
            return tokens, []
        fields = (embedded * (symbols > 0)[..., None])[:, : self.fields, : self.mixed]
        fields = functional.pad(fields, (0, 0, 0, self.fields - fields.shape[1])).flatten(1)
        if "mixed" in batch:
            fields = fields * batch["mixed"][:, : fields.shape[1]]
        mixed = model.through(fields[:, None], "mixer", present=self.present(batch)[-1])
        return torch.cat([tokens, mixed], 1), []

    def by_length(self, batch: Batch) -> list[tuple[Tensor, Batch]]:
        symbols = batch["symbols"]
        if not self.words or symbols.is_cuda:  # a GPU would have to wait for the lengths
            return []
        ends = ((symbols > 0) * torch.arange(1, symbols.shape[1] + 1)).amax(1)
        order, short = ends.argsort(stable=True), int(SHORT_SHARE * len(ends))
        parts = []
        for rows in (order[: max(short, 1)], order[short:]):  # always two, since all ranks must agree
            own, end = {name: tensor[rows] for name, tensor in batch.items()}, max(int(ends[rows].max()), 1)
            parts.append((rows, own | {name: own[name][:, :end] for name in ("symbols", "values")}))
        return parts

    def present(self, batch: Batch) -> list[Tensor]:
        fields, words = batch["symbols"][:, : self.fields] > 0, batch["symbols"][:, self.fields :] > 0
        return [fields, words, *([fields.any(1, keepdim=True)] if self.mixed else [])]

    def traits(self, batch: Batch, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        # The most extreme number. Correlations between fields would make each missing value look strange.
        is_known = batch["symbols"][:, : self.fields] >= FIRST_UNKNOWN + self.fields
        numbers = functional.pad(batch["values"][:, : self.fields].abs() * is_known, (0, 1))
        anything = (batch["symbols"] > 0).any(1, keepdim=True)
        anything = anything | batch["pictured"][:, None] if "pictured" in batch else anything
        return [numbers.amax(1, keepdim=True).clamp_min(ORDINARY), anything], [], _columns(batch, self.fields)

    @property
    def trait_counts(self) -> tuple[int, int]:
        return 0, 3 * self.fields + 3

    def recipe(self, usual: tuple[float, int], frozen: bool) -> tuple[float, int]:
        return RATE if self.words else FIELDS_RATE, LENGTH


def _ramps(values: Tensor, knots: int) -> Tensor:
    """Each rises by 1 around its knot. They are densest where scaled numbers usually lie. 0 gives 0."""
    places = [1.3 * NormalDist().inv_cdf((at + 0.5) / knots) for at in range(knots)]
    offsets = torch.tensor(places).to(values, non_blocking=True)
    rising = ((values[..., None] - offsets) * knots / 4).clamp(-0.5, 0.5)
    return rising - (-offsets * knots / 4).clamp(-0.5, 0.5)


def _columns(batch: Batch, fields: int) -> list[Tensor]:
    """For each field its number or category, whether it is empty, and whether its spelling is unknown.

    `Rows.trait_names` follows this order.
    """
    missing = max(fields - batch["symbols"].shape[1], 0)  # a batch is cut after its last symbol
    symbols, values = (functional.pad(batch[name], (0, missing)) for name in ("symbols", "values"))
    unknown, words = symbols[:, :fields] < FIRST_UNKNOWN + fields, symbols[:, fields:].float()
    misspelled = unknown & (values[:, :fields] != 0)
    content = (symbols[:, :fields] + values[:, :fields].float()).masked_fill(unknown, torch.nan)
    length = (words > 0).sum(1, keepdim=True)
    # Subwords are numbered by how common they are, so another language has another mean.
    wording = (words.log1p().sum(1, keepdim=True) / length.clamp_min(1)).masked_fill(length == 0, torch.nan)
    pictured = batch["pictured"][:, None] if "pictured" in batch else length * 0
    return [content, unknown & ~misspelled, misspelled, length.float().log1p(), wording, pictured]
