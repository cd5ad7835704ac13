"""What the hardware does well."""

import torch


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    torch.backends.cudnn.allow_tf32 = False  # fp32 is to mean the same on a GPU as where the model is used
    if precision == "auto":
        precision = "bf16" if _has_bf16(device) else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _has_bf16(device: torch.device) -> bool:
    """Whether it has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())
