"""An estimate of the memory that training takes on one rank."""

from pnpscale.model.architecture import Architecture, Layer

GIB = 2**30
BACKBONE_FLOPS_PER_VALUE = 400  # about that of ResNet-50


def memory_per_rank(
    architecture: Architecture,
    stage: int,
    ranks: int,
    samples: int,
    value_bytes: int,
    recompute: bool = False,
) -> dict[str, float]:
    """Bytes by use, for `samples` passing through the model together."""
    parameters = architecture.parameters
    whole, largest = parameters * value_bytes, _largest_layer(architecture) * value_bytes
    return {
        "weights": whole / ranks + largest if stage == 3 else whole,
        "gradients": whole / ranks + largest if stage >= 2 else whole,
        "optimizer": 16 * parameters / ranks,  # fp32 weights, gradients and two moments
        **({"teacher": 4 * parameters} if architecture.prototypes else {}),
        "activations": samples * value_bytes * saved_values(architecture, recompute),
    }


def saved_values(architecture: Architecture, recompute: bool = False) -> int:
    """How many numbers the backward pass keeps per sample."""
    layers = architecture.layers
    each = [_saved(layers[name], len(ids)) for name, ids in architecture.groups.items()]
    inputs = (
        layers[name].positions * layers[name].stride ** 2 * layers[name].inputs
        for name in architecture.groups
    )
    own = sum(inputs) + max(each) if recompute else sum(each)
    if (backbone := architecture.backbone) and "backbone" not in architecture.frozen:
        own += backbone.flops // BACKBONE_FLOPS_PER_VALUE
    return own


def _saved(layer: Layer, groups: int) -> int:
    hidden = groups * layer.group_size
    if layer.kind == "attention":  # query, key, value and result, and each head's map
        return layer.positions * (2 * layer.inputs + 5 * hidden + groups * layer.positions)
    if layer.kernel:  # before the norm, before the activation, and after it
        return layer.positions * (layer.stride**2 * layer.inputs + 3 * hidden)
    return layer.positions * (2 * layer.inputs + 3 * hidden)


def _largest_layer(architecture: Architecture) -> int:
    return max(
        architecture.count(name) * layer.group_parameters for name, layer in architecture.layers.items()
    )
