"""Arrays of any depth to 8-bit pictures."""

import numpy as np
from PIL import Image

from pnpscale.system.errors import UserError

MAX_PIXELS = 64_000_000
TOO_LARGE = f"it has more than the limit of {MAX_PIXELS // 10**6} megapixels; cut it into tiles"
VOLUME = "it is a volume or a sequence, and only 2-D images are supported; export its slices"


def check_extent(pixels: int, frames: int) -> None:
    if pixels > MAX_PIXELS:
        raise UserError(TOO_LARGE)
    if frames > 1:
        raise UserError(VOLUME)


def from_array(array: np.ndarray) -> Image.Image:
    if array.ndim not in (2, 3) or array.size == 0 or array.dtype.kind not in "buif":
        raise UserError(f"an array of shape {array.shape} and type {array.dtype} is not a 2-D image")
    if array.ndim == 3:
        if array.shape[2] > 4:
            raise UserError(f"{VOLUME} (shape {array.shape}; channels, at most 4, come last)")
        array = array[..., 0] if array.shape[2] < 3 else array[..., :3]
    return Image.fromarray(to_8_bits(array))


def to_8_bits(array: np.ndarray) -> np.ndarray:
    """Files do not say how much of a wide type they use, so white is the top of the least depth that fits."""
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
    black, white = min(float(values.min()), 0), float(values.max())
    if black == 0 and white <= 1 and array.dtype.kind in "bf":
        white = 1
    elif black == 0 and white < 2**16:
        depth = next(bits for bits in (8, 10, 12, 14, 16) if white < 2**bits)
        # An 8-bit picture that was widened, however dark it is.
        widened = (step for step in (257, 256) if depth > 8 and not (values % step).any())
        white = 255 * next(widened, (2**depth - 1) / 255)
    return np.rint((values - black) * (255 / ((white - black) or 1))).clip(0, 255).astype(np.uint8)
