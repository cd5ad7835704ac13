"""A config made ready to run: data opened, defaults filled in, and mistakes found before Ray starts."""

import copy
import dataclasses
import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from upath import UPath

from pnpscale.config.paths import new_run_dir
from pnpscale.config.train import KINDS, TrainConfig
from pnpscale.data.dataset import Dataset
from pnpscale.data.folds import POOLED, Fold, fold_of_each
from pnpscale.data.phantoms import pack_phantoms
from pnpscale.data.reader import check_shards
from pnpscale.data.subset import Subset
from pnpscale.model.architecture import Architecture
from pnpscale.model.memory import memory_per_rank
from pnpscale.run.defaults import fill_defaults
from pnpscale.run.encoding import Encoding
from pnpscale.run.recipe import Recipe, recipe_for
from pnpscale.run.saved_settings import claim_folder, earlier_settings, has_results
from pnpscale.run.start import StartingModel
from pnpscale.sen.budget import ceiling
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate
from pnpscale.tasks.base import Task

MAX_INTERVAL = 2000
PHANTOM_STEPS = 1000
RECIPE_KEYS = [field.name for field in dataclasses.fields(Recipe)]


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    dataset: Dataset
    folder: UPath
    optimizer: str
    peak_rate: float
    steps: int
    batch_size: int
    warmup: float
    interval: int
    started: float  # when the command began, as time.time()
    left_out: dict[str, np.ndarray]  # by split, the samples that the model in `init` has met

    fold: int | None = None  # if it is one of another job's

    @cached_property
    def start(self) -> StartingModel:
        return StartingModel(self.config, self.dataset)

    @property
    def architecture(self) -> Architecture:
        """The model at step 0."""
        return self.start.architecture

    @property
    def task(self) -> Task:
        return self.start.task

    @property
    def counts(self) -> list[int]:
        """Of each `Label` in the training split."""
        return self.dataset.splits["train"].labels

    @property
    def encoding(self) -> Encoding:
        run = self.folder if self.fold is None else self.folder.parent.parent
        return Encoding(
            self.start, run, locate(self.config.run.cache or run / ".cache"), self.training_reader
        )

    @cached_property
    def folds(self) -> list["Job"]:
        """Empty unless it trains an ensemble."""
        count, seed, jobs = self.config.folds or 1, self.config.seed, []
        held_out = fold_of_each(self.dataset, count, seed) if count > 1 else np.zeros(0)
        for fold in range(count) if count > 1 else ():
            config = copy.deepcopy(self.config)
            config.folds, config.seed = 1, count * seed + fold
            config.wandb.group = config.wandb.group or self.folder.name
            dataset = Fold.of(self.dataset, train=(POOLED, held_out != fold))
            folder = self.folder / "folds" / str(fold)
            jobs.append(dataclasses.replace(self, config=config, dataset=dataset, folder=folder, fold=fold))
            vars(jobs[-1])["start"] = self.start  # so they share one encoder
        return jobs

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.optimizer, self.peak_rate, self.batch_size, self.steps, self.warmup)

    def record(self, config: TrainConfig) -> dict[str, Any]:
        """`config` with what this job has filled in."""
        record: dict[str, Any] = dataclasses.asdict(config) | {"task": self.task.name}
        record["data"]["fingerprint"] = self.dataset.fingerprint
        # The same cells may be packed as other kinds or lengths.
        if rows := self.start.inputs.preprocessing.rows:
            record["data"]["fingerprint"] += f"-{zlib.crc32(repr(rows).encode()):08x}"
        record["band"]["epsilon"], record["folds"] = self.config.band.epsilon, self.config.folds
        record["model"]["backbone"] = self.config.model.backbone
        record["model"]["tuning_epochs"] = self.config.model.tuning_epochs
        record["data"]["crop"] = self.config.data.crop
        record["model"]["token_width"] = self.architecture.token_width
        defaults = [key for key in RECIPE_KEYS if record["train"][key] is None]
        record["train"] |= dataclasses.asdict(self.recipe) | {"defaults": defaults}
        return record

    def learning_rate(self, step: int) -> float:
        """Warm-up, stable, decay: groups that are grown late still meet the full rate."""
        rising = (step + 1) / max(self.warmup * self.steps, 1)
        falling = (self.steps - step) / max(self.config.train.decay * self.steps, 1)
        return self.peak_rate * min(rising, 1, falling)

    def reader(self, split: str, repeats: list[int] | None = None, all_cases: bool = False) -> Subset:
        """The samples of a split that this run uses. Pretraining takes `all_cases`, whatever their labels."""
        data = self.config.data
        labelled = 1 if all_cases else data.label_fraction
        fraction = {"train": labelled * data.train_fraction, "val": labelled}.get(split, 1)
        whole = self.task.reader(self.dataset, split, self.start.inputs)
        shuffled = data.shuffle_labels and split in ("train", "val")
        return Subset(whole, fraction, shuffled, self.config.seed, repeats, self.left_out.get(split))

    def training_reader(self) -> Subset:
        return self.reader("train", self.task.repeats(self.config, self.counts), not self.task.labelled)

    def step_flops(self, model: Architecture) -> int:
        student, teacher = self.task.views
        return round(self.batch_size * (student * model.training_flops + teacher * model.flops))

    def samples_at_once(self, workers: int) -> int:
        """The most that one worker passes through the model together."""
        return -(-self.batch_size // (workers * self.config.train.accumulation))

    def memory(self, model: Architecture, workers: int, value_bytes: int) -> dict[str, float]:
        """The estimate for one worker, in bytes by use."""
        config, views = self.config, math.ceil(self.task.views[0] * self.samples_at_once(workers))
        stored = self.start.inputs.preprocessing.shape
        return memory_per_rank(
            model, config.zero.stage, workers, views, value_bytes, config.train.recompute, stored
        )

    def next_validation(self, step: int) -> int:
        return min((step // self.interval + 1) * self.interval, self.steps)

    def may_edit(self, step: int) -> bool:
        last = (1 - self.config.train.decay) * self.steps
        return step < self.steps and self.warmup * self.steps <= step <= last

    def flops_allowed(self, step: int) -> float:
        """For the trained layers after a validation. The last chance to edit brings them to their budget."""
        if not (budget := self.start.budgets[1]):
            return math.inf
        later = self.next_validation(step)
        is_last = later >= self.steps or later > (1 - self.config.train.decay) * self.steps
        return ceiling(self.architecture.flops, budget, 1 if is_last else step / self.steps)


def prepare(config: TrainConfig, started: float, folder: UPath | None = None) -> Job:
    path = (folder or run_folder(config, "config.yaml")) / "config.yaml"
    job = checked_job(config, path, started)
    record = job.record(config)
    record["sen"]["interval"] = job.interval
    claim_folder(path, record)
    if not (job.finished or config.run.dry):
        job.encoding.prepare()
    return job


def run_folder(config: TrainConfig, record: str) -> UPath:
    """A folder that is new, empty, or marked by this file as an earlier start of the same command."""
    folder = locate(config.run.dir or new_run_dir())
    if folder.exists() and not (folder / record).exists():
        names = (path.name for path in folder.iterdir())
        if folder.is_file() or any(
            name not in ("phantoms", "packed", "study.log") and name[0] != "." for name in names
        ):
            raise UserError(f"{folder} holds files that are not a run. Choose another run.dir.")
    return folder


def checked_job(config: TrainConfig, record: UPath, started: float) -> Job:
    """`record` is where the run's settings are kept, or will be."""
    folder = record.parent
    # Workers run in another directory.
    config.init = config.init and str(locate(config.init))
    config.run.cache = config.run.cache and str(locate(config.run.cache))
    config.model.backbone_file = config.model.backbone_file and str(locate(config.model.backbone_file))
    dataset = Dataset.open(config.data.path) if config.data.path else _phantoms(folder / "phantoms")
    earlier = earlier_settings(record) if has_results(folder) else {}
    fill_defaults(config, dataset, earlier)
    start = StartingModel(config, dataset)
    start.task.check(config, dataset)
    recipe = recipe_for(_with_defaults_kept(config, earlier), dataset, start.architecture)
    check_shards(dataset)
    interval = config.sen.interval or min(math.ceil(recipe.steps / config.sen.validations), MAX_INTERVAL)
    job = Job(
        config,
        dataset,
        folder,
        recipe.optimizer,
        recipe.learning_rate,
        recipe.steps,
        recipe.batch_size,
        recipe.warmup,
        interval,
        started,
        start.met_before(),
    )
    _check_data(job)
    _check_settings(job)
    return job


def _with_defaults_kept(config: TrainConfig, earlier: dict[str, Any]) -> TrainConfig:
    """A run ends with the defaults that it began with, whichever release chose them."""
    kept: dict[str, Any] = {} if config.data.path else {"steps": PHANTOM_STEPS}
    kept |= {
        key: earlier.get(f"train.{key}") for key in earlier.get("train.defaults", RECIPE_KEYS) if earlier
    }
    unset = {key: value for key, value in kept.items() if getattr(config.train, key) is None}
    return dataclasses.replace(config, train=dataclasses.replace(config.train, **unset))


def _phantoms(root: UPath) -> Dataset:
    return Dataset.open(root) if (root / "dataset.json").exists() else pack_phantoms(root)


def _check_data(job: Job) -> None:
    dataset = job.dataset
    if not dataset.splits["val"].samples:
        raise UserError(f"{dataset.root} has no val split. Pack it again with more data.")
    if job.left_out and job.left_out["val"].all():
        raise UserError(
            f"init has trained on all val cases of {dataset.root}. Pack it with splits_from= that run's data."
        )


def _check_settings(job: Job) -> None:
    config = job.config
    if job.batch_size < config.workers * config.train.accumulation:
        raise UserError(f"train.batch_size={job.batch_size} must be at least workers × train.accumulation.")
    if unknown := set(config.sen.k_max_by_kind) - set(KINDS):
        raise UserError(f"sen.k_max_by_kind has no kind '{min(unknown)}'. The kinds are {', '.join(KINDS)}.")
    if job.folds and job.left_out:
        raise UserError("folds= cannot follow init= from a model that has learned labels. Set folds=1.")
    for fold in job.folds:
        job.task.check(config, fold.dataset)
    if config.model.tuning_epochs and not (job.start.inputs.preprocessing.encoder and job.task.labelled):
        raise UserError("model.tuning_epochs is for train with a frozen: backbone.")
    if config.model.tuning_epochs and job.folds:
        raise UserError(
            "The folds share one encoder, so fine-tuning would show it the cases that certify the band. "
            "Set folds=1 or model.tuning_epochs=0."
        )
    if config.freeze and not (config.init or config.model.backbone != "none"):
        raise UserError("freeze=true needs weights to keep: give init= or model.backbone=.")
    if config.model.backbone_file and config.model.backbone == "none":
        raise UserError("model.backbone_file needs the network's name, as in model.backbone=resnet18.")
    start = job.architecture
    if not config.init and not (job.folder / "checkpoints").exists():
        for tokenizer in start.tokenizers.values():
            tokenizer.pretrained(config.model.backbone_file)  # so that any download is done before Ray starts
    if start.parameters > (most := config.sen.max_parameters or math.inf):
        raise UserError(
            f"The model starts at {start.parameters}, above sen.max_parameters={most}. "
            "Raise that, or start smaller."
        )
    job.start.budgets  # noqa: B018 - refuses one that is out of reach
