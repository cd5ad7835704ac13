"""An image file to the model's pixels. `pack` and `predict` both read through here."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pnpscale.decode.files import is_dicom
from pnpscale.decode.pixels import TOO_LARGE, check_extent, from_array, to_8_bits
from pnpscale.system.errors import UserError

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION = 274  # the EXIF and TIFF tag
_PNG_DEPTH = 24  # the byte of the header that holds it

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower


def load_image(
    image: bytes | np.ndarray, shape: Sequence[int], channels: int
) -> tuple[np.ndarray, tuple[int, int]]:
    """The pixels as `pack` stores them, and the height and width of the upright original."""
    picture = decode(image) if isinstance(image, bytes) else from_array(image)
    return with_channels(squash(picture, shape), channels), (picture.height, picture.width)


def decode(content: bytes) -> Image.Image:
    """The upright picture, as 8-bit gray or RGB."""
    with refusing_damage():
        if is_dicom(content):
            from pnpscale.decode.dicom import read_dicom

            return from_array(read_dicom(content))
        if is_npy(content):
            return from_array(read_npy(content))
        image = open_upright(content)
        if image.mode.startswith(("I", "F")):
            return from_array(np.asarray(image))
        return image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")


def open_upright(content: bytes) -> Image.Image:
    """The file's own values. The limits are checked on the header, before any pixel is decoded."""
    if content.startswith(_TIFF_STARTS):
        return _open_tiff(content)
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    # A camera's JPEG may carry a preview as a second frame.
    check_extent(image.width * image.height, 1 if image.format == "MPO" else getattr(image, "n_frames", 1))
    if image.format == "PNG" and content[_PNG_DEPTH] == 16 and not image.mode.startswith("I"):
        from imagecodecs import png_decode  # Pillow would keep only the high byte of each colour

        return _upright(from_array(png_decode(content)), image.getexif().get(_ORIENTATION, 1))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def is_picture(start: bytes) -> bool:
    """By a file's first bytes."""
    Image.init()
    accepts = (Image.OPEN[name][1] for name in _FORMATS if name in Image.OPEN)
    return is_dicom(start) or start.startswith(_TIFF_STARTS) or any(test and test(start) for test in accepts)


def is_npy(content: bytes) -> bool:
    return content.startswith(np.lib.format.MAGIC_PREFIX)


def read_npy(content: bytes) -> np.ndarray:
    array = np.load(io.BytesIO(content), allow_pickle=False)
    check_extent(math.prod(array.shape[:2]), 1)
    return array


def _open_tiff(content: bytes) -> Image.Image:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        frames = sum(not other.aspage().is_reduced for other in file.pages[1:8]) + page.imagedepth
        check_extent(page.imagewidth * page.imagelength, (file.imagej_metadata or {}).get("images", frames))
        # Pillow cuts deep colour to its high byte, and has no 64-bit types.
        if page.bitspersample > 8:
            array = np.moveaxis(page.asarray(), 0, -1) if page.axes == "SYX" else page.asarray()
            if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
                array = 255 - to_8_bits(array)
            wide = np.float32 if array.dtype.kind == "f" else np.int32
            image = Image.fromarray(array.astype(wide)) if array.ndim == 2 else from_array(array)
            return _upright(image, int(page.tags.valueof(_ORIENTATION, 1)))
    image = Image.open(io.BytesIO(content), formats=["TIFF"])
    image.load()  # which also turns a TIFF upright
    return image


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    image.getexif()[_ORIENTATION] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UserError("it is not a 2-D PNG, JPEG, TIFF, BMP or DICOM image") from None
    except Exception as error:  # decoders raise all kinds on a damaged file
        raise UserError(f"it cannot be decoded: {' '.join(str(error).split())}") from None


def squash(picture: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """With 1 or 3 channels, as the picture has."""
    return np.array(picture.resize((shape[1], shape[0]), Image.Resampling.BICUBIC)).reshape(*shape, -1)


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    if pixels.shape[2] == channels:
        return pixels
    if channels == 3:
        return pixels.repeat(3, axis=2)
    return np.array(Image.fromarray(pixels).convert("L"))[..., None]
