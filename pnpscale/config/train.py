"""The keys of `train`."""

from dataclasses import dataclass

from pnpscale.config.band import BandConfig
from pnpscale.config.cluster import ClusterConfig
from pnpscale.config.schema import section, setting

KINDS = ("tokenizer", "projection", "gmlp", "attention", "decoder", "head")


@dataclass
class DataConfig:
    path: str | None = setting(None, "A folder written by pack. Without it, train on generated phantoms.")
    crop: int | None = setting(
        None,
        "Train on random crops of this side, and predict in tiles of it. Default: for large masks.",
        least=8,
    )
    label_fraction: float = setting(
        1.0, "Use only this share of the train and val splits.", least=1e-6, most=1
    )
    train_fraction: float = setting(1.0, "Use only this share of the train split.", least=1e-6, most=1)
    least_share: float = setting(
        0.25, "Repeat a rarer class in training until it nears this share. 0 is off.", least=0, most=0.5
    )
    shuffle_labels: bool = setting(False, "A control: deal the train and val labels out at random.")


@dataclass
class RunConfig:
    dir: str | None = setting(
        None, "Where results go; running again resumes. Default: a new folder in runs/."
    )
    checkpoint_seconds: float = setting(60.0, "Time between checkpoints. Every edit writes one too.", least=0)
    keep: int = setting(3, "How many of the latest checkpoints to keep.", least=1)
    cache: str | None = setting(
        None, "A folder for a frozen backbone's work, which runs may share and which is kept."
    )
    report: bool = setting(True, "Write report.html, which takes a few more passes over the test split.")
    dry: bool = setting(False, "Only print the model's parameters, FLOPs and memory per rank.")


@dataclass
class ZeroConfig:
    stage: int = setting(
        1, "ZeRO splits optimizer state (1), also gradients (2), also weights (3).", choices=(1, 2, 3)
    )


@dataclass
class OptimizationConfig:
    steps: int | None = setting(
        None, "Optimizer steps. Default: from the size of the training split.", least=1
    )
    batch_size: int | None = setting(
        None, "Samples per step over all workers. Default: 64, or 16 to segment; more if wide.", least=1
    )
    accumulation: int = setting(
        1, "Parts in which each worker takes its share of a batch, to save memory.", least=1
    )
    recompute: bool = setting(False, "Compute activations again in the backward pass, to save memory.")
    compile: bool | None = setting(
        None, "On a GPU, compile each layer. Default: in a long run, if there is a C compiler."
    )
    optimizer: str | None = setting(
        None,
        "Default: muon where the model learns its own convolutions on images alone, and otherwise adamw.",
        choices=("muon", "adamw"),
    )
    learning_rate: float | None = setting(
        None,
        "The peak learning rate. Default: by task; see docs/training.md.",
        between=(0, 1),
    )
    weight_decay: float = setting(0.05, "Decoupled weight decay.", least=0)
    warmup: float | None = setting(
        None,
        "Share of the steps over which the learning rate rises. Default: 3%, or up to 10% in a short run.",
        least=0,
        most=1,
    )
    decay: float = setting(
        0.35, "Share of the steps over which it falls to 0. SEN rests then.", least=0, most=1
    )
    log_every: int = setting(10, "Steps between lines of metrics.jsonl.", least=1)


@dataclass
class AugmentConfig:
    rotation: float = setting(15.0, "Largest rotation, in degrees.", least=0, most=180)
    zoom: float = setting(0.3, "Largest change of scale.", least=0)
    shift: float = setting(0.1, "Largest shift, as a share of the side.", least=0, most=0.5)
    intensity: float = setting(
        0.4, "Largest change of contrast; midtones and brightness follow.", least=0, most=0.8
    )
    flip: bool = setting(False, "Mirror half of the images. Wrong where left and right matter to the label.")
    views: int = setting(
        3, "With a frozen: backbone, how many fixed views each image has.", least=1, most=1000
    )
    feature_dropout: float = setting(
        0.7, "With one, the share of its features that a classifier is not shown.", least=0, most=0.95
    )
    dropout: float = setting(
        0.25,
        "The share of a row's words, and in a small table its fields, that are hidden.",
        least=0,
        most=0.9,
    )
    noise: float = setting(0.75, "Largest change of a small table's numbers, in deviations.", least=0)
    modality_dropout: float = setting(
        0.2, "For mixed inputs, the share of cases that lose one modality.", least=0, most=1
    )


@dataclass
class ModelConfig:
    stem_width: int = setting(
        16, "Width after the first tokenizer stage. Each later stage doubles it.", least=2
    )
    token_width: int | None = setting(
        None, "Width of a token, and the limit of that doubling. Default: 128, or 64 without images.", least=4
    )
    depth: int = setting(2, "The most GMLP-attention blocks, K, that the model may grow.", least=1)
    backbone: str | None = setting(
        None,
        "none learns a tokenizer. A timm network, such as resnet18.a1_in1k, is fine-tuned as one. With "
        "frozen: before its name, a vision transformer is run once per view. Default: a frozen DINOv2.",
    )
    backbone_file: str | None = setting(None, "A file with that network's weights. Default: download them.")
    tuning_epochs: float | None = setting(
        None,
        "Passes over the training cases that fine-tune a frozen: backbone first; 0 is off. "
        "Default: by the data and the hardware; see docs/training.md.",
        least=0,
    )
    regions: int | None = setting(
        None,
        "A classifier on a frozen backbone also sees the means of a grid of so many regions a side. "
        "Default: 3, from 1,000 training cases.",
        least=0,
        most=8,
    )
    tokens: int | None = setting(
        None,
        "About how many patches a frozen backbone sees. Default: 49 to 256, by the data.",
        least=4,
        most=4096,
    )


@dataclass
class SenConfig:
    utility: str = setting("semantic", "What ranks groups for pruning.", choices=("semantic", "gradient"))
    rule: str = setting(
        "payoff", "When and where to edit.", choices=("payoff", "post", "steps", "random", "none")
    )
    k_start: int = setting(2, "Groups per layer at the start; a residual layer gets half.", least=1)
    start_depth: int = setting(1, "GMLP-attention blocks at the start.", least=1)
    k_max: int = setting(8, "The most groups that a layer may have.", least=1)
    k_max_by_kind: dict[str, int] = setting(
        {}, "Limits that replace k_max, as in sen.k_max_by_kind.gmlp=16.", least=0
    )
    kinds: list[str] = setting(
        list(KINDS), "Kinds of layer that evolve. The others stay at k_max.", choices=KINDS
    )
    max_parameters: int | None = setting(None, "Do not grow past this many parameters.", least=1)
    keep: float | None = setting(
        None,
        "End at this share of the starting model's FLOPs; 1 sets no budget and cuts nothing from an encoder. "
        "Default: cut a classifier's frozen encoder as far as validation shows no loss.",
        least=1e-3,
        most=1,
    )
    max_flops: int | None = setting(None, "End with at most this many FLOPs to predict a case.", least=1)
    ranking: str = setting(
        "utility",
        "Which groups go to meet a budget. The others are controls: by chance, by chance in proportion to "
        "cost, the last layers first, or the same share of each layer.",
        choices=("utility", "random", "cost", "depth", "uniform"),
    )
    max_memory: float | None = setting(
        None, "Do not grow past this many GiB per rank, as estimated. Default: what there is.", least=0
    )
    validations: int = setting(30, "How often a run is validated. Each validation may edit.", least=1)
    interval: int | None = setting(
        None, "Steps between validations, if not to follow from their number.", least=1
    )
    patience: int = setting(3, "Validations without improvement that make a plateau.", least=1)
    min_gain: float = setting(
        0.1, "The relative fall in validation loss that counts as improvement.", least=0, most=1
    )
    cooldown: int = setting(
        2, "Validations for which an edited layer is not pruned, nor a pruned one grown.", least=0
    )
    payoff: float = setting(
        0.1, "Grow again only once the plateau is this share lower than last time.", most=1
    )
    growth: float = setting(0.4, "How much one growth adds, as a share of the model's FLOPs.", least=0)
    growth_groups: int = setting(
        1, "Groups that the post, steps and random rules add to a layer at once.", least=1
    )
    prune_below: float = setting(
        0.1, "Prune groups whose utility is below this; a layer's mean magnitude is 1."
    )
    prune_tolerance: float = setting(
        0.005, "Refuse a prune that raises validation loss by more than this share."
    )
    lambda_bg: float = setting(0.5, "Weight of the background in semantic utility.", least=0)
    utility_samples: int = setting(128, "Validation samples over which utilities are pooled.", least=1)


@dataclass
class LossConfig:
    kind: str = setting(
        "entropy",
        "Cross-entropy, or that with a penalty on the fixed band and limits on both errors.",
        choices=("entropy", "band"),
    )
    band_mass: float = setting(0.25, "For loss.kind=band, the weight of the undecided share.", least=0)
    regions: float = setting(
        0.0,
        "The weight of a term that pushes P and not-P features apart, with ambiguous ones between.",
        least=0,
    )


@dataclass
class WandbConfig:
    project: str | None = setting(None, "Send metrics and edits to this Weights & Biases project.")
    group: str | None = setting(None, "The group of runs that this one belongs to.")
    images: bool = setting(False, "Also upload the report's example images, with their file names.")


@dataclass
class TrainConfig:
    """Train a P¬P model, certify its undecided band, and save it in run.dir/model.

    With no arguments, trains on generated phantom images.
    """

    data: DataConfig = section(DataConfig)
    run: RunConfig = section(RunConfig)
    task: str | None = setting(
        None, "Default: what the data was packed for.", choices=("classify", "segment")
    )
    init: str | None = setting(None, "A finished run of pretrain or train, whose weights to start from.")
    freeze: bool = setting(False, "Keep the weights from init or model.backbone as they are, except a head.")
    folds: int | None = setting(
        None,
        "Train an ensemble of so many models, and fit the band on out-of-fold scores. Default: 5 where "
        "the calibration split is too small, and otherwise 1.",
        least=1,
        most=100,
    )
    workers: int = setting(1, "Training processes. Each takes one GPU, or a share of the cores.", least=1)
    device: str = setting("auto", "auto takes GPUs where there are any.", choices=("auto", "cpu", "cuda"))
    precision: str = setting(
        "auto", "auto takes bf16 where the hardware has it.", choices=("auto", "fp32", "bf16")
    )
    seed: int = setting(0, "Decides starting weights, sample order and augmentation.", least=0)
    cluster: ClusterConfig = section(ClusterConfig)
    zero: ZeroConfig = section(ZeroConfig)
    train: OptimizationConfig = section(OptimizationConfig)
    augment: AugmentConfig = section(AugmentConfig)
    model: ModelConfig = section(ModelConfig)
    sen: SenConfig = section(SenConfig)
    loss: LossConfig = section(LossConfig)
    band: BandConfig = section(BandConfig)
    wandb: WandbConfig = section(WandbConfig)
