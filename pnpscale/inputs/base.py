"""What every kind of input provides. Its `Tokenizer` is the half that belongs to a model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pnpscale.config.train import AugmentConfig, TrainConfig
from pnpscale.data.batches import Batch, Draws
from pnpscale.data.dataset import Dataset, Preprocessing
from pnpscale.data.reader import Arrays, Decoder
from pnpscale.data.record_cache import RecordCache
from pnpscale.decode.cells import Cells
from pnpscale.decode.files import SourceFile
from pnpscale.inputs.occlusion import Falls
from pnpscale.model.architecture import Tokenizer

Change = Callable[[Batch, np.ndarray], Batch]  # alters cases, given their numbers


@dataclass(frozen=True)
class Case:
    source: str
    image: SourceFile | np.ndarray | None
    cells: Cells | None = None
    fault: str = ""  # why it cannot be read
    id: str | None = None
    full_name: str = ""  # tells it from a case with the same `source` under another input


class Input(Decoder):
    kind: str  # its key among a model's tokenizers
    modalities: list[str]
    token_width: int  # the default
    cost: int  # of one case in a batch, in pixels
    loads_in_threads = False  # since that releases the GIL
    most_changed = 10**9  # cases on which a report can afford to try a change
    most_traits = 10**9  # cases whose traits are worth taking
    has_maps = False  # it explains a case by a picture, and always in as many passes
    any_shape = False  # its cases differ in shape, and so pass one at a time
    module: nn.Module | None = None  # a frozen network that it runs, which is saved with the model
    trait_names: list[str]  # of its ranged traits
    other_traits: str  # what the rest is called

    @abstractmethod
    def tokenizer(self, config: TrainConfig, backbone: str | None) -> Tokenizer: ...

    @abstractmethod
    def for_model(
        self, own: Preprocessing, origin: Preprocessing | None, tokenizer: Tokenizer
    ) -> Preprocessing:
        """Weights that are carried over need the scaling and the vocabulary that they learned with."""

    def unfit_parts(self, origin: Preprocessing) -> list[str]:
        """The weights of an earlier model that would mean something else now."""
        return []

    @abstractmethod
    def check_fit(self, dataset: Dataset, splits: list[str]) -> None:
        """Refuse a pack that a model with this input cannot take."""

    @abstractmethod
    def cases(self, given: Any, decimal: str | None) -> Iterator[Case]: ...

    @abstractmethod
    def among(self, files: list[SourceFile], source: str) -> tuple[Any, list[SourceFile]]:
        """What `cases` is to be given of a source's files, and the files that it will not read."""

    @abstractmethod
    def load(self, case: Case) -> Arrays:
        """As `decode` does for a packed case. It may add a `shape`, an `affine`, a `length` and `cut`."""

    @abstractmethod
    def augmented(
        self, batch: Batch, draws: Draws, config: AugmentConfig, tokenizer: Any, cases: int
    ) -> Batch:
        """For a training split of so many `cases`. It includes what `scaled` does."""

    def scaled(self, batch: Batch) -> Batch:
        return batch

    def use(
        self,
        weights: dict[str, Tensor],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        cache: RecordCache | None = None,
        first_test: int = 0,
    ) -> None:
        """Build its `module`, if it has one."""

    def keep_encoded(self) -> None:
        """From now on, cases of one pack that come a second time need not pass its `module`."""

    def encoded(self, batch: Batch, piece: int) -> Batch:
        """With what its `module` makes of one of the pieces of a scaled batch."""
        return batch

    def normalised(self, batch: Batch) -> Batch:
        return batch

    @abstractmethod
    def present(self, batch: Batch) -> dict[str, Tensor]:
        """By modality, which cases have it. Empty if none can lack it."""

    @abstractmethod
    def without(self, batch: Batch, modality: str, cases: Tensor) -> Batch:
        """As if these cases had come without one of the modalities that `present` names."""

    def changes(self) -> dict[str, Change]:
        """What a report tries on the cases."""
        return {}

    def as_given(self, fields: dict[str, Any], affine: np.ndarray | None) -> dict[str, Any]:
        """A prediction's masks, in the geometry of the case's file."""
        return fields

    def explained(self, falls: Falls, case: Batch, windows: int) -> list[dict[str, Any]]:
        """For each question, fields of a prediction that tell where the score of one case comes from."""
        return []

    def excerpt(self, case: Batch) -> Batch:
        """The part of a case that a report shows."""
        return case

    @abstractmethod
    def shown(self, case: Arrays) -> dict[str, str]:
        """A report's `picture` or `text` of a scaled case."""
