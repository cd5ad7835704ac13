"""A pretrained timm network as the tokenizer. Only `loaded` may reach the network."""

import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pnpscale.model.architecture import Backbone, Shape
from pnpscale.system.errors import UserError
from pnpscale.system.storage import locate


@cache
def describe(name: str, shape: tuple[int, ...], channels: int) -> Backbone:
    from torch.utils.flop_counter import FlopCounterMode  # imports triton

    try:
        network = build(name, shape, channels)
        with FlopCounterMode(display=False) as counter:
            maps = feature_maps(network, torch.zeros(1, *shape, channels))
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UserError(f"model.backbone={name} cannot make tokens of {shape} px images: {error}") from None
    grids, widths = [list(each.shape[1:-1]) for each in maps], [each.shape[-1] for each in maps]
    mean, std = (
        list(values) if len(values) == channels else [sum(values) / len(values)] * channels
        for values in (settings_of(name).mean, settings_of(name).std)
    )
    parameters = sum(map(torch.numel, network.parameters()))
    return Backbone(name, grids, widths, mean, std, parameters, counter.get_total_flops())


def build(name: str, shape: Sequence[int], channels: int, **loading: Any) -> nn.Module:
    fixed: dict[str, Any] = {"img_size": tuple(shape)} if settings_of(name).fixed_input_size else {}
    import timm  # slow to import

    network: Any = timm.create_model(name, features_only=True, in_chans=channels, **fixed, **loading)
    # As parameters that never learn, BatchNorm's statistics travel in snapshots like all else.
    for module in network.modules():
        for key, buffer in list(module.named_buffers(recurse=False)):
            if key == "num_batches_tracked":
                setattr(module, key, None)
                module.track_running_stats = False
            elif key not in module._non_persistent_buffers_set:
                delattr(module, key)
                module.register_parameter(key, nn.Parameter(buffer, requires_grad=False))
    return network


def feature_maps(network: nn.Module, images: Tensor) -> list[Tensor]:
    if network.training:  # batch statistics and dropout would make results depend on the number of workers
        network.eval()
    maps = network(images.permute(0, 3, 1, 2))
    channels_last = str(getattr(network, "output_fmt", "")).endswith("NHWC")
    return [each if channels_last else each.permute(0, 2, 3, 1) for each in maps]


def pretrained_weights(name: str, shape: Shape, channels: int, file: str | None) -> dict[str, Tensor]:
    """From the file, or else from the Hugging Face hub or its cache."""
    network = loaded(name, file, partial(build, name, shape, channels))
    return {
        f"backbone.{key}": value.detach().float().contiguous() for key, value in network.named_parameters()
    }


def loaded(name: str, file: str | None, create: Callable[..., nn.Module]) -> nn.Module:
    """`create` takes timm's keywords."""
    with tempfile.NamedTemporaryFile(suffix=locate(file).suffix if file else "") as copy:
        if file:
            copy.write(locate(file).read_bytes())
            copy.flush()
        try:
            return create(pretrained=True, pretrained_cfg_overlay={"file": copy.name} if file else None)
        except Exception as error:  # the hub's, the unpickler's and safetensors' errors share no class
            cause = str(error).strip().partition("\n")[0]
            advice = "Is it that network's file?" if file else "Offline, give model.backbone_file=."
            raise UserError(f"The weights of {name} cannot be loaded ({cause}). {advice}") from None


def settings_of(name: str) -> Any:
    import timm

    if not timm.is_model(name):
        raise UserError(
            f"model.backbone={name} is not the name of a timm network, such as resnet18.a1_in1k. "
            "A file of its weights goes in model.backbone_file."
        )
    return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
