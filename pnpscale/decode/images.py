"""An image file to the model's pixels. `pack` and `predict` both read through here."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pnpscale.decode.files import is_dicom
from pnpscale.decode.pixels import TOO_LARGE, Picture, Scale, check_extent, from_array, turned
from pnpscale.system.errors import UserError

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "AVIF")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION = 274  # the EXIF and TIFF tag
_PNG_DEPTH = 24  # the byte of the header that holds it

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower


def load_image(
    image: bytes | np.ndarray, shape: Sequence[int], channels: int, scale: Scale | None = None
) -> tuple[np.ndarray, tuple[int, int]]:
    """The pixels as `pack` stores them, and the height and width of the upright original."""
    picture = gray_or_rgb(decode(image).rendered(scale))
    return with_channels(squash(picture, shape), channels), (picture.height, picture.width)


def decode(image: bytes | np.ndarray) -> Picture:
    """The file's own values. The limits are checked on the header, before any pixel is decoded."""
    if isinstance(image, np.ndarray):
        return from_array(image)
    with refusing_damage():
        if is_dicom(image):
            from pnpscale.decode.dicom import read_dicom

            return read_dicom(image)
        if image.startswith(np.lib.format.MAGIC_PREFIX):
            array = np.load(io.BytesIO(image), allow_pickle=False)
            check_extent(math.prod(array.shape[:2]), 1)
            return from_array(array)
        return _tiff(image) if image.startswith(_TIFF_STARTS) else _by_pillow(image, _FORMATS)


def gray_or_rgb(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _by_pillow(content: bytes, formats: tuple[str, ...]) -> Picture:
    image = Image.open(io.BytesIO(content), formats=formats)
    # A camera's JPEG may carry a preview as a second frame, and so may a TIFF.
    frames = 1 if image.format in ("MPO", "TIFF") else getattr(image, "n_frames", 1)
    is_deep = image.format == "PNG" and content[_PNG_DEPTH] == 16
    check_extent(image.width * image.height, frames, 2 * len(image.getbands()) if is_deep else 1)
    orientation = image.getexif().get(_ORIENTATION, 1)
    if is_deep:
        from imagecodecs import png_decode  # Pillow would keep only the high byte of each colour

        return from_array(turned(png_decode(content), orientation), orientation=orientation)
    image.load()  # which also turns a TIFF upright
    ImageOps.exif_transpose(image, in_place=True)
    return Picture(np.asarray(image) if image.mode[0] in "IF" else image, orientation)


def _tiff(content: bytes) -> Picture:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        frames = sum(not other.aspage().is_reduced for other in file.pages[1:8]) + page.imagedepth
        pixel_bytes = page.samplesperpixel * (page.dtype.itemsize if page.dtype else 1)
        check_extent(
            page.imagewidth * page.imagelength,
            (file.imagej_metadata or {}).get("images", frames),
            pixel_bytes,
        )
        # Pillow cuts deep colour to its high byte, and lacks several types.
        if page.bitspersample <= 8 and page.sampleformat == tifffile.SAMPLEFORMAT.UINT:
            return _by_pillow(content, ("TIFF",))
        array, orientation = page.asarray(), int(page.tags.valueof(_ORIENTATION, 1))
        array = turned(np.moveaxis(array, 0, -1) if page.axes == "SYX" else array, orientation)
        if page.photometric == tifffile.PHOTOMETRIC.SEPARATED:
            inks = (array[..., :4] >> 8 * (array.itemsize - 1)).astype(np.uint8)
            return Picture(Image.frombytes("CMYK", inks.shape[1::-1], inks.tobytes()), orientation)
        return from_array(
            array, orientation=orientation, inverted=page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        )


def is_picture(start: bytes) -> bool:
    """By a file's first bytes."""
    Image.init()
    accepts = (Image.OPEN[name][1] for name in _FORMATS if name in Image.OPEN)
    return is_dicom(start) or start.startswith(_TIFF_STARTS) or any(test and test(start) for test in accepts)


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except MemoryError:
        raise UserError("there is not enough memory to decode it") from None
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
