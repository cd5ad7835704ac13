"""Estimates of the memory that each kind of pass takes on one rank."""

from pnpscale.model.architecture import Architecture, Layer

GIB = 2**30
BACKBONE_FLOPS_PER_VALUE = 400  # about that of ResNet-50
LARGEST_BUCKET = 2**24  # DeepSpeed's default allocates 2 GB, whatever the model's size
HISTOGRAM_BYTES = 2**19  # of a mask's scores
PIXEL_BYTES, CHANNEL_BYTES = 32, 16  # of the copies and indexes that augmenting, or judging a mask, makes


def memory_per_rank(
    architecture: Architecture,
    stage: int,
    ranks: int,
    samples: int,
    value_bytes: int,
    recompute: bool,
    side: int,
) -> dict[str, float]:
    """Bytes by use, for `samples` passing through the model together, cut from images of that `side`.

    Other passes take fewer samples at once, but at least one.
    """
    parameters, bucket = architecture.parameters, bucket_elements(architecture)
    largest = max(
        architecture.count(name) * each.group_parameters for name, each in architecture.layers.items()
    )
    return {
        # The last passes are in fp32.
        "weights": 4 * (parameters / ranks + bucket + largest if stage == 3 else parameters),
        "gradients": value_bytes * (parameters / ranks + largest if stage >= 2 else parameters) + 12 * bucket,
        # fp32 weights, gradients and two moments, and what Muon makes of them.
        "optimizer": (24 + value_bytes) * parameters / ranks + 4 * largest,
        **({"teacher": 4 * parameters} if architecture.prototypes else {}),
        "activations": max(
            samples * training_bytes(architecture, value_bytes, recompute),
            utility_bytes(architecture, recompute) + scoring_bytes(architecture, side),
        ),
        "batches": 2 * samples * side**2 * (architecture.channels + 1),
    }


def bucket_elements(architecture: Architecture) -> int:
    """How many gradients travel in one collective."""
    return min(LARGEST_BUCKET, architecture.parameters)


def training_bytes(architecture: Architecture, value_bytes: int, recompute: bool) -> int:
    """Per sample: what is saved, the gradients of the largest layer, and the input."""
    values = saved_values(architecture, recompute) + max(_saved_by_layer(architecture))
    return value_bytes * values + _input_bytes(architecture, architecture.size)


def utility_bytes(architecture: Architecture, recompute: bool) -> int:
    """Per sample, in fp32. Utilities are sums over copies of a layer's features."""
    return training_bytes(architecture, 4, recompute) + 4 * max(_saved_by_layer(architecture))


def scoring_bytes(architecture: Architecture, side: int) -> int:
    """Per sample of that side, in fp32 and without gradients: one layer at work, and the skip connections."""
    maps = sum(side**2 * width for side, width in zip(architecture.sides, architecture.widths, strict=True))
    inside_backbone = 4 * maps if architecture.backbone else 0
    counts = HISTOGRAM_BYTES if architecture.task == "segment" else 0
    return (
        counts
        + 4 * (2 * max(_saved_by_layer(architecture)) + maps + inside_backbone)
        + _input_bytes(architecture, side)
    )


def saved_values(architecture: Architecture, recompute: bool = False) -> int:
    """How many numbers the backward pass keeps per sample."""
    layers, each = architecture.layers, _saved_by_layer(architecture)
    inputs = (
        layers[name].positions * layers[name].stride ** 2 * layers[name].inputs
        for name in architecture.groups
    )
    own = sum(inputs) + max(each) if recompute else sum(each)
    if (backbone := architecture.backbone) and "backbone" not in architecture.frozen:
        own += backbone.flops // BACKBONE_FLOPS_PER_VALUE
    return own


def _input_bytes(architecture: Architecture, side: int) -> int:
    return side**2 * (PIXEL_BYTES + CHANNEL_BYTES * architecture.channels)


def _saved_by_layer(architecture: Architecture) -> list[int]:
    return [_saved(architecture.layers[name], len(ids)) for name, ids in architecture.groups.items()]


def _saved(layer: Layer, groups: int) -> int:
    hidden = groups * layer.group_size
    if layer.kind == "attention":  # query, key, value and result, and each head's map
        return layer.positions * (2 * layer.inputs + 5 * hidden + groups * layer.positions)
    if layer.kernel:  # before the norm, before the activation, and after it
        return layer.positions * (layer.stride**2 * layer.inputs + 3 * hidden)
    return layer.positions * (2 * layer.inputs + 3 * hidden)
