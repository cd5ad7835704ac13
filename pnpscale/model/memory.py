"""Estimates of the memory that each kind of pass takes on one rank."""

import math

from pnpscale.model.architecture import Architecture, Layer, Shape

GIB = 2**30
BACKBONE_FLOPS_PER_VALUE = 400  # about that of ResNet-50
LARGEST_BUCKET = 2**24  # DeepSpeed's default allocates 2 GB, whatever the model's size


def memory_per_rank(
    architecture: Architecture,
    stage: int,
    ranks: int,
    samples: int,
    value_bytes: int,
    recompute: bool,
    stored: Shape,
) -> dict[str, float]:
    """Bytes by use, for `samples` passing through the model together, cut from cases of a `stored` shape.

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
        **({"teacher": 4 * parameters} if architecture.task.has_teacher else {}),
        "activations": max(
            samples * training_bytes(architecture, value_bytes, recompute),
            utility_bytes(architecture, recompute) + scoring_bytes(architecture, stored),
        ),
        "batches": 2
        * samples
        * sum(each.input_bytes(stored)[0] for each in architecture.tokenizers.values()),
    }


def bucket_elements(architecture: Architecture) -> int:
    """How many gradients travel in one collective."""
    return min(LARGEST_BUCKET, architecture.parameters)


def training_bytes(architecture: Architecture, value_bytes: int, recompute: bool) -> int:
    """Per sample: what is saved, the gradients of the largest layer, and the input."""
    values = saved_values(architecture, recompute) + max(_saved_by_layer(architecture))
    return value_bytes * values + _input_bytes(architecture)


def utility_bytes(architecture: Architecture, recompute: bool) -> int:
    """Per sample, in fp32. Utilities are sums over copies of a layer's features."""
    return training_bytes(architecture, 4, recompute) + 4 * max(_saved_by_layer(architecture))


def scoring_bytes(architecture: Architecture, stored: Shape) -> int:
    """Per sample of that shape, in fp32 and without gradients: one layer at work, and the skips."""
    maps = sum(math.prod(grid) * width for grid, width in architecture.maps) * (
        5 if architecture.backbone else 1
    )
    values = 2 * max(_saved_by_layer(architecture)) + maps
    return architecture.task.scoring_bytes + 4 * values + _input_bytes(architecture, stored)


def saved_values(architecture: Architecture, recompute: bool = False) -> int:
    """How many numbers the backward pass keeps per sample."""
    layers, each = architecture.layers, _saved_by_layer(architecture)
    inputs = (
        layers[name].positions * layers[name].stride ** layers[name].axes * layers[name].inputs
        for name in architecture.groups
    )
    own = sum(inputs) + max(each) if recompute else sum(each)
    if (backbone := architecture.backbone) and "backbone" not in architecture.frozen:
        own += backbone.flops // BACKBONE_FLOPS_PER_VALUE
    return own


def _input_bytes(architecture: Architecture, stored: Shape | None = None) -> int:
    return sum(each.input_bytes(stored)[1] for each in architecture.tokenizers.values())


def _saved_by_layer(architecture: Architecture) -> list[int]:
    return [_saved(architecture.layers[name], len(ids)) for name, ids in architecture.groups.items()]


def _saved(layer: Layer, groups: int) -> int:
    hidden = groups * layer.group_size
    if layer.kind == "attention":  # query, key, value and result, and each head's map
        return layer.positions * (2 * layer.inputs + 5 * hidden + groups * layer.positions)
    if layer.kernel:  # before the norm, before the activation, and after it
        return layer.positions * (layer.stride**layer.axes * layer.inputs + 3 * hidden)
    return layer.positions * (2 * layer.inputs + 3 * hidden)
