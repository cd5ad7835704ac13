"""A table row to symbols and values, with statistics and a vocabulary from the training split.

A row has a slot per field, and then one per subword. Symbols are numbered: 0 for padding, an "unknown" for
each field, then each field's categories or its one symbol for "a number", and last the subwords.
"""

import dataclasses
import itertools
import math
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from pnpscale.decode.cells import Cells

FIRST_UNKNOWN = 1
LEAST_USES = 2  # of a category. Rarer ones are unknown, like those never seen.
MOST_CATEGORIES, MOST_SUBWORDS, LEAST_SUBWORD_USES = 10_000, 8192, 8
TOKENIZER_TEXTS, TEXTS_AT_ONCE = 200_000, 1024
CHARACTERS_PER_SUBWORD = 32  # more than any text has, so that a book need not be tokenized to be cut


@dataclass(frozen=True)
class Field:
    name: str
    categories: list[str] | None = None  # None for a number
    centre: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, name: str, numeric: bool, cells: Sequence[Any]) -> "Field":
        if not numeric:
            uses = Counter(sorted(cells)).most_common(MOST_CATEGORIES)
            return cls(name, [category for category, count in uses if count >= LEAST_USES])
        low, middle, high = np.percentile(cells or [0], [25, 50, 75]).tolist()
        return cls(name, None, middle, (high - low) / 1.35 or float(np.std(cells or [0])) or 1.0)


@dataclass(frozen=True)
class RowEncoding:
    fields: list[Field]
    texts: list[str]  # the columns, which are read as one text
    tokenizer: str  # in the JSON of the tokenizers library
    words: int  # the most subwords that are read
    usual_words: int
    image_column: str | None = None
    id_column: str | None = None
    decimal: str | None = dataclasses.field(default=None, repr=False, compare=False)  # as given to pack

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "RowEncoding":
        return dataclasses.replace(cls(**saved), fields=[Field(**field) for field in saved["fields"]])

    @classmethod
    def fit(
        cls,
        rows: Iterable[Cells],
        numeric: Mapping[str, bool],
        texts: list[str],
        words: int,
        **columns: str | None,
    ) -> "RowEncoding":
        cells: dict[str, Any] = {name: array("d") if kind else [] for name, kind in numeric.items()}
        sample = list[str]()
        for row in rows:
            for name in numeric.keys() & row.keys():
                cells[name].append(row[name] if numeric[name] else sys.intern(str(row[name])))
            if texts and len(sample) < TOKENIZER_TEXTS:
                sample.append(_text(row, texts, words))
        fields = [Field.fit(name, kind, cells[name]) for name, kind in numeric.items()]
        if not texts:
            return cls(fields, [], "", 0, 0, **columns)
        tokenizer = _learn_subwords(sample)
        usual = np.mean([min(len(each), words) for each in tokenizer.encode_batch_fast(sample[:2000])])
        return cls(fields, texts, tokenizer.to_str(), words, math.ceil(usual), **columns)

    @property
    def columns(self) -> dict[str, str]:
        """The kind of each column that is read: number, category, text or image."""
        kinds = {field.name: "number" if field.categories is None else "category" for field in self.fields}
        return (
            kinds
            | dict.fromkeys(self.texts, "text")
            | ({self.image_column: "image"} if self.image_column else {})
        )

    @property
    def slots(self) -> int:
        return len(self.fields) + self.words

    @property
    def symbols(self) -> int:
        return self._firsts[-1] + (self._subwords.get_vocab_size() if self.texts else 0)

    def encode(self, row: Cells) -> tuple[np.ndarray, np.ndarray, bool]:
        """Symbols, values, and whether the text was cut."""
        symbols = np.zeros(self.slots, np.int32)
        values = np.zeros(self.slots, np.float32)
        count = len(self.fields)
        if any(field.name in row for field in self.fields):
            symbols[:count], values[:count] = zip(
                *(self._field(slot, row) for slot in range(count)), strict=True
            )
        text = _text(row, self.texts, self.words)
        ids = self._subwords.encode(text).ids if text else []
        kept = slice(count, count + min(len(ids), self.words))
        symbols[kept], values[kept] = np.array(ids[: self.words]) + self._firsts[-1], 1
        return symbols, values, len(ids) > self.words

    def describe(self, symbols: np.ndarray, values: np.ndarray) -> str:
        """A row as the model sees it."""
        words = symbols[len(self.fields) :]
        parts = (
            [self._subwords.decode((words[words > 0] - self._firsts[-1]).tolist()).strip()]
            if words.any()
            else []
        )
        for field, first, symbol, value in zip(self.fields, self._firsts, symbols, values, strict=False):
            if symbol >= first and field.categories is None:
                parts.append(f"{field.name} {field.centre + 2 * field.scale * math.sinh(value / 2):.4g}")
            elif symbol >= first and field.categories:
                parts.append(f"{field.name} {field.categories[symbol - first]}")
        return "; ".join(parts)

    def parts(self, symbols: np.ndarray) -> list[tuple[str, list[int]]]:
        """The name and the slots of each field that a row has, and of each word."""
        count, words = len(self.fields), list[list[int]]()
        ids = {
            slot: int(symbols[slot]) - self._firsts[-1]
            for slot in np.flatnonzero(symbols).tolist()
            if slot >= count
        }
        for slot, subword in ids.items():
            if not words or self._subwords.decode([subword]).startswith(" "):
                words.append([])
            words[-1].append(slot)
        fields = [
            (field.name, [slot]) for slot, field in enumerate(self.fields[: len(symbols)]) if symbols[slot]
        ]
        return fields + [(self._subwords.decode([ids[slot] for slot in own]).strip(), own) for own in words]

    def count_cut(self, rows: Iterable[Cells]) -> int:
        texts = (_text(row, self.texts, self.words) for row in rows)
        batches = iter(lambda: list(itertools.islice(texts, TEXTS_AT_ONCE)), [])
        return sum(
            len(ids) > self.words for batch in batches for ids in self._subwords.encode_batch_fast(batch)
        )

    def _field(self, slot: int, row: Cells) -> tuple[int, float]:
        field, cell = self.fields[slot], row.get(self.fields[slot].name)
        if field.categories is None and isinstance(cell, float):
            # Linear near the centre and logarithmic far from it, so that no outlier drowns the rest.
            return self._firsts[slot], 2 * math.asinh((cell - field.centre) / field.scale / 2)
        symbol = self._categories[slot].get(cell)
        # The model ignores an unknown's value, which tells a new spelling from an empty cell.
        return (symbol, 0) if symbol else (FIRST_UNKNOWN + slot, cell is not None)

    @cached_property
    def _firsts(self) -> list[int]:
        """Each field's first symbol, and then that of the subwords."""
        counts = (1 if field.categories is None else len(field.categories) for field in self.fields)
        return list(itertools.accumulate(counts, initial=FIRST_UNKNOWN + len(self.fields)))

    @cached_property
    def _categories(self) -> list[dict[Any, int]]:
        pairs = zip(self.fields, self._firsts, strict=False)
        return [
            {name: first + at for at, name in enumerate(field.categories or ())} for field, first in pairs
        ]

    @cached_property
    def _subwords(self) -> Tokenizer:
        return Tokenizer.from_str(self.tokenizer)


def _text(row: Cells, columns: list[str], words: int) -> str:
    """Without double quotes, which a table file may or may not mean literally."""
    text = " ".join(" ".join(str(row.get(column, "")) for column in columns).replace('"', "").split())
    return text[: (words + 1) * CHARACTERS_PER_SUBWORD]


def _learn_subwords(texts: list[str]) -> Tokenizer:
    """Byte-level BPE can spell any text, and unlike WordPiece it learns the same subwords each time."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=MOST_SUBWORDS,
        min_frequency=LEAST_SUBWORD_USES,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=CHARACTERS_PER_SUBWORD,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
