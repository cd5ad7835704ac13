import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from pnpscale.decode.images import load_image
from pnpscale.system.errors import UserError
from tests.data.examples import encoded, picture

GRAY = picture(0, 48)[:40]
COLOUR = np.stack([picture(seed, 48)[:40] for seed in range(3)], -1)
WIDE = GRAY.astype(np.uint16)
TWELVE_BITS = np.rint(GRAY * (4095 / 255)).astype(np.uint16)


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def tiff_with_preview(array):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(array)
        writer.write(array[::4, ::4], subfiletype=1)
    return file.getvalue()


def dicom(array, interpretation="MONOCHROME2", bits=None, **fields):
    dataset, file = pydicom.Dataset(), io.BytesIO()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(array, interpretation, bits or 8 * array.itemsize)
    dataset.update(fields)
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def sideways(array, format):
    exif = Image.Exif()
    exif[274] = 6
    return encoded(np.rot90(array), format, exif=exif)


GRAY_FILES = {
    "BMP": encoded(GRAY, "BMP"),
    "LZW TIFF": encoded(GRAY, "TIFF", compression="tiff_lzw"),
    "as RGB": encoded(Image.fromarray(GRAY).convert("RGB")),
    "as RGBA": encoded(Image.fromarray(GRAY).convert("RGBA")),
    "palette": encoded(Image.fromarray(GRAY).quantize(256, Image.Quantize.MEDIANCUT), "TIFF"),
    "16 bits": encoded(WIDE * 257),
    "16 bits, shifted": encoded(WIDE << 8),
    "8 bits of 16": tiff(WIDE),
    "12 bits of 16": tiff(TWELVE_BITS, byteorder=">", compression="lzw"),
    "white is zero": tiff(~(WIDE * 257), photometric="miniswhite"),
    "float": tiff(GRAY / 255),
    "TIFF with a preview": tiff_with_preview(GRAY),
    "sideways PNG": sideways(GRAY, "PNG"),
    "sideways TIFF": sideways(GRAY, "TIFF"),
    "sideways 16-bit TIFF": sideways(WIDE * 257, "TIFF"),
    "DICOM": dicom(GRAY),
    "DICOM MONOCHROME1": dicom(4095 - TWELVE_BITS, "MONOCHROME1", 12),
    "DICOM with rescale and windows": dicom(
        WIDE * 2 + 1800,
        RescaleSlope=0.5,
        RescaleIntercept=-1000,
        WindowCenter=[28, 500],
        WindowWidth=[256, 9],
    ),
}
COLOUR_FILES = {
    "CMYK": encoded(Image.fromarray(COLOUR).convert("CMYK"), "TIFF"),
    "12-bit PNG": imagecodecs.png_encode(np.rint(COLOUR * (4095 / 255)).astype(np.uint16)),
    "8 bits of 16": tiff(COLOUR.astype(np.uint16), photometric="rgb"),
    "planes": tiff(np.moveaxis(COLOUR, -1, 0).astype(np.uint16) * 257, photometric="rgb"),
    "DICOM": dicom(COLOUR, "RGB"),
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("original", "content"),
    [pytest.param(GRAY, content, id=f"gray {name}") for name, content in GRAY_FILES.items()]
    + [pytest.param(COLOUR, content, id=f"colour {name}") for name, content in COLOUR_FILES.items()],
)
def test_one_picture_gives_the_same_pixels_however_it_is_saved(original, content, channels):
    pixels, shape = load_image(content, [24, 24], channels)
    assert shape == (40, 48) and pixels.shape == (24, 24, channels)
    np.testing.assert_array_equal(pixels, load_image(original, [24, 24], channels)[0])


def test_a_sideways_jpeg_comes_upright():
    pixels, shape = load_image(sideways(GRAY, "JPEG"), [24, 24], 1)
    assert shape == (40, 48)
    assert np.abs(pixels.astype(int) - load_image(GRAY, [24, 24], 1)[0]).mean() < 4


def test_a_dark_picture_stays_dark_in_16_bits():
    assert np.array_equal(
        load_image(encoded(WIDE // 8 * 257), [24, 24], 1)[0], load_image(GRAY // 8, [24, 24], 1)[0]
    )


def png_claiming(side):
    content = bytearray(encoded(GRAY))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def pickled():
    file = io.BytesIO()
    np.save(file, np.array([{}]), allow_pickle=True)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not a 2-D"),
        (b"<html>", "not a 2-D"),
        (encoded(GRAY, "JPEG")[:500], "cannot be decoded"),
        (tiff(np.stack([GRAY] * 5)), "volume"),
        (tiff(np.stack([WIDE] * 2), imagej=True), "volume"),
        (dicom(np.stack([GRAY] * 2)), "volume"),
        (png_claiming(9000), "64 megapixels"),
        (png_claiming(90000), "64 megapixels"),
        (pickled(), "allow_pickle=False"),
    ],
    ids=range(9),
)
def test_refusals_give_the_reason(content, reason):
    with pytest.raises(UserError, match=reason):
        load_image(content, [24, 24], 1)


def test_an_array_with_channels_first_is_refused():
    with pytest.raises(UserError, match="come last"):
        load_image(np.moveaxis(COLOUR, -1, 0), [24, 24], 3)[0]


def test_reading_images_imports_nothing_heavy():
    code = "import sys, pnpscale.decode.images; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "scipy", "sklearn", "pydicom", "tifffile", "s3fs"} & set(loaded.split())
