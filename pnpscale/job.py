"""A config made ready to run: data opened, defaults filled in, and mistakes found before Ray starts."""

import dataclasses
import math
import time
from dataclasses import dataclass
from typing import Any

import yaml
from upath import UPath

from pnpscale.config.train import KINDS, TrainConfig
from pnpscale.data.dataset import Dataset, Label
from pnpscale.data.phantoms import pack_phantoms
from pnpscale.data.reader import check_shards
from pnpscale.errors import UserError
from pnpscale.model.architecture import Architecture
from pnpscale.sen.budget import starting_architecture
from pnpscale.storage import locate, write_whole

VALIDATIONS = 30
MAX_INTERVAL = 2000
PHANTOM_STEPS = 750
# These say where and how a run is computed, not what it computes, so a resume may change them.
MAY_CHANGE = (
    "data.path",
    "run.",
    "workers",
    "cluster.",
    "device",
    "precision",
    "zero.",
    "train.accumulation",
    "train.log_every",
    "sen.max_memory",
    "wandb.",
)


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    dataset: Dataset
    folder: UPath
    task: str
    steps: int
    batch_size: int
    interval: int
    started: float  # when the command began, as time.time()

    @property
    def architecture(self) -> Architecture:
        """The model at step 0."""
        model, preprocessing = self.config.model, self.dataset.preprocessing
        size = self.config.data.crop or preprocessing.size
        empty = Architecture(
            self.task, size, preprocessing.channels, model.stem_width, model.token_width, model.depth
        )
        return starting_architecture(self.config.sen, empty)

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    def learning_rate(self, step: int) -> float:
        """Warm-up, stable, decay: groups that are grown late still meet the full rate."""
        train = self.config.train
        rising = (step + 1) / max(train.warmup * self.steps, 1)
        falling = (self.steps - step) / max(train.decay * self.steps, 1)
        return train.learning_rate * min(rising, 1, falling)

    def samples_at_once(self, workers: int) -> int:
        """The most that one worker passes through the model together."""
        return -(-self.batch_size // (workers * self.config.train.accumulation))

    def next_validation(self, step: int) -> int:
        return min((step // self.interval + 1) * self.interval, self.steps)

    @property
    def class_shares(self) -> list[float]:
        """The parts of the training samples that hold not-P and P. Every mask is taken to hold not-P."""
        split = self.dataset.splits["train"]
        negatives = split.samples if self.task == "segment" else split.labels[Label.NOT_P]
        return [negatives / split.samples, split.labels[Label.P] / split.samples]

    def may_edit(self, step: int) -> bool:
        train = self.config.train
        return step < self.steps and train.warmup * self.steps <= step <= (1 - train.decay) * self.steps


def prepare(config: TrainConfig, started: float) -> Job:
    folder = locate(config.run.dir or f"runs/{time.strftime('%Y-%m-%d-%H%M%S')}")
    _refuse_foreign(folder)
    dataset = Dataset.open(config.data.path) if config.data.path else _phantoms(folder / "phantoms")
    task = config.task or dataset.task
    batch_size = config.train.batch_size or (16 if task == "segment" else 64)
    default_steps = _default_steps(dataset, task, batch_size) if config.data.path else PHANTOM_STEPS
    steps = config.train.steps or default_steps
    interval = config.sen.interval or min(math.ceil(steps / VALIDATIONS), MAX_INTERVAL)
    job = Job(config, dataset, folder, task, steps, batch_size, interval, started)
    _check_data(job)
    _check_settings(job)
    _claim_folder(job)
    return job


def _default_steps(dataset: Dataset, task: str, batch_size: int) -> int:
    """Small sets need more passes than large ones, and a mask teaches more per pass than a label."""
    samples = dataset.splits["train"].samples
    seen = (800 if task == "segment" else 1600) * math.sqrt(samples)
    return math.ceil(max(seen, 10 * samples) / batch_size)


def _phantoms(root: UPath) -> Dataset:
    return Dataset.open(root) if (root / "dataset.json").exists() else pack_phantoms(root)


def _check_data(job: Job) -> None:
    dataset = job.dataset
    check_shards(dataset)
    labels = dataset.splits["train"].labels
    if job.task == "segment" and not dataset.has_masks:
        raise UserError(f"{dataset.root} has no masks. Pack it with task=segment.")
    if not labels[Label.P] or (job.task == "classify" and not labels[Label.NOT_P]):
        raise UserError(
            f"The training split of {dataset.root} has {labels[Label.P]} P and {labels[Label.NOT_P]} not-P "
            "samples. Check positive= and pack it again."
        )
    if not dataset.splits["val"].samples:
        raise UserError(f"{dataset.root} has no val split. Pack it again with more data.")


def _check_settings(job: Job) -> None:
    config, size = job.config, job.dataset.preprocessing.size
    if config.data.crop and (job.task != "segment" or config.data.crop > size):
        raise UserError(f"data.crop is for segmentation, and must be at most the packed size, {size}.")
    if job.batch_size < config.workers * config.train.accumulation:
        raise UserError(f"train.batch_size={job.batch_size} must be at least workers × train.accumulation.")
    if unknown := set(config.sen.k_max_by_kind) - set(KINDS):
        raise UserError(f"sen.k_max_by_kind has no kind '{min(unknown)}'. The kinds are {', '.join(KINDS)}.")
    start = job.architecture
    for key, cost, most in (
        ("sen.max_parameters", start.parameters, config.sen.max_parameters),
        ("sen.max_flops", start.flops, config.sen.max_flops),
    ):
        if most and cost > most:
            raise UserError(f"The model starts at {cost}, above {key}={most}. Raise that, or start smaller.")


def _refuse_foreign(folder: UPath) -> None:
    if not folder.exists() or (folder / "config.yaml").exists():
        return
    if folder.is_file() or any(path.name != "phantoms" and path.name[0] != "." for path in folder.iterdir()):
        raise UserError(f"{folder} holds files that are not a run. Choose another run.dir.")


def _claim_folder(job: Job) -> None:
    """Write config.yaml, unless the folder holds the results of a different run."""
    path, record = job.folder / "config.yaml", dataclasses.asdict(job.config)
    record["task"] = job.task
    record["data"]["fingerprint"], record["sen"]["interval"] = job.dataset.fingerprint, job.interval
    record["train"] |= {"steps": job.steps, "batch_size": job.batch_size}
    if path.exists():
        try:
            before = _flat(yaml.safe_load(path.read_bytes()))
        except yaml.YAMLError:
            before = {}
        if "data.fingerprint" not in before:
            raise UserError(f"{path} was not written by pnpscale.train. Choose another run.dir.")
        changes = [
            f"  {key}: {before[key]} → {value}"
            for key, value in _flat(record).items()
            if before.get(key, value) != value and not key.startswith(MAY_CHANGE)
        ]
        if changes and any((job.folder / name).exists() for name in ("checkpoints", "model")):
            advice = f"{job.folder} holds a different run. Choose another run.dir, or undo:"
            raise UserError("\n".join([advice, *changes]))
    if not job.finished:
        write_whole(path, yaml.safe_dump(record, sort_keys=False).encode())


def _flat(record: Any) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in record.items() if isinstance(record, dict) else ():
        flat |= {f"{name}.{key}": value[key] for key in value} if isinstance(value, dict) else {name: value}
    return flat
