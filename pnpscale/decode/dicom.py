"""A 2-D DICOM file, with what its tags say about showing it. This is also a plugin for pydicom."""

import io
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi, get_decoder

from pnpscale.decode.pixels import Picture, check_extent, from_array
from pnpscale.system.errors import UserError

_CODECS = {
    **dict.fromkeys([uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1], "jpeg8"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls"),
    **dict.fromkeys(
        [uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K], "jpeg2k"
    ),
}


def read_dicom(content: bytes) -> Picture:
    file = opened(content)
    check_extent(
        file.Rows * file.Columns, int(file.NumberOfFrames), file.SamplesPerPixel * -(-file.BitsAllocated // 8)
    )
    stored, facts = file.pixel_array, {"patient": str(file.get("PatientID") or "")}
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return from_array(apply_color_lut(stored, file), **facts)
    if not file.PhotometricInterpretation.startswith("MONOCHROME"):
        return from_array(stored, **facts)  # pydicom has turned YBR into RGB
    del file[next(tag for tag in ("PixelData", "FloatPixelData", "DoubleFloatPixelData") if tag in file)]
    return from_array(stored, **facts, **_showing(file, stored))


def opened(content: bytes) -> pydicom.Dataset:
    """With the tags of an enhanced file where a plain one has them."""
    file = pydicom.dcmread(io.BytesIO(content), force=True)
    if "Rows" not in file:
        raise UserError("it is a DICOM file without an image")
    if "TransferSyntaxUID" not in file.file_meta:
        implicit, little = file.original_encoding
        file.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian
            if implicit
            else uid.ExplicitVRLittleEndian
            if little
            else uid.ExplicitVRBigEndian
        )
    for group in (
        *file.get("SharedFunctionalGroupsSequence", ()),
        *file.get("PerFrameFunctionalGroupsSequence", ()),
    ):
        for tags in (
            *group.get("PixelValueTransformationSequence", ()),
            *group.get("FrameVOILUTSequence", ()),
        ):
            file.update(tags)
    file.NumberOfFrames = file.get("NumberOfFrames") or 1
    return file


def _showing(file: pydicom.Dataset, stored: np.ndarray) -> dict[str, Any]:
    file.RescaleSlope = file.get("RescaleSlope") or 1
    file.RescaleIntercept = file.get("RescaleIntercept") or 0
    facts: dict[str, Any] = {"inverted": file.PhotometricInterpretation == "MONOCHROME1"}
    rescaled = file.get("ModalityLUTSequence") or (file.RescaleSlope, file.RescaleIntercept) != (1, 0)
    facts["is_ct"] = file.get("Modality") == "CT" or file.get("RescaleType") == "HU"
    if (padding := file.get("PixelPaddingValue")) is not None and stored.dtype.kind in "iu":
        ends = np.array([padding, file.get("PixelPaddingRangeLimit", padding)]).astype(stored.dtype)
        facts["padding"] = int(ends.min()), int(ends.max())
    if file.get("WindowCenter") is not None and file.get("WindowWidth"):
        centre, width = (float(np.ravel(value)[0]) for value in (file.WindowCenter, file.WindowWidth))
        function = file.get("VOILUTFunction") or "LINEAR"
        centre, width = (centre - 0.5, max(width - 1, 1e-6)) if function == "LINEAR" else (centre, width)
        facts |= {
            "window": (centre - width / 2, centre + width / 2),
            "curve": partial(_window, function, centre, width),
        }
    elif file.get("VOILUTSequence"):
        top = 2 ** file.VOILUTSequence[0].LUTDescriptor[2] - 1
        facts["curve"] = lambda values: apply_voi(values.astype(np.int64), file) / top
    elif stored.dtype.kind == "u" and file.BitsStored < 16 and not (rescaled or facts["is_ct"]):
        facts["depth"] = 0, 2**file.BitsStored - 1
    if rescaled or "curve" in facts:
        facts["rescale"] = partial(apply_modality_lut, ds=file)
    return facts


def _window(function: str, centre: float, width: float, values: np.ndarray) -> np.ndarray:
    """pydicom's own maps onto a range that it does not return."""
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2
    return np.clip((values - centre) / width + 0.5, 0, 1)


def is_available(syntax: str) -> bool:
    return syntax in _CODECS


def decode_frame(frame: bytes, runner: Any) -> bytearray:
    codec = _CODECS[runner.transfer_syntax]
    # A JPEG's colours stay as they are stored, since pydicom converts them by the file's tags.
    as_stored = (
        {"colorspace": "RGB", "outcolorspace": "RGB"}
        if codec == "jpeg8" and runner.samples_per_pixel == 3
        else {}
    )
    pixels = getattr(imagecodecs, f"{codec}_decode")(frame, **as_stored)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    runner.set_option(
        "planar_configuration", int(pixels.ndim == 3 and pixels.shape[:2] != (runner.rows, runner.columns))
    )
    return bytearray(pixels.tobytes())


for _syntax in _CODECS:
    get_decoder(_syntax).add_plugin("imagecodecs", (__name__, "decode_frame"))
