"""A 2-D DICOM file as a viewer shows it."""

import io

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi

from pnpscale.decode.pixels import check_extent, to_8_bits
from pnpscale.system.errors import UserError


def read_dicom(content: bytes) -> np.ndarray:
    file = pydicom.dcmread(io.BytesIO(content))
    if "Rows" not in file:
        raise UserError("it is a DICOM file without an image")
    check_extent(file.Rows * file.Columns, int(file.get("NumberOfFrames") or 1))
    if file.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(file.pixel_array, file)
    if not file.PhotometricInterpretation.startswith("MONOCHROME"):
        return file.pixel_array  # pydicom has turned YBR into RGB
    values = apply_modality_lut(file.pixel_array, file)
    if file.get("WindowCenter") is not None and file.get("WindowWidth"):
        values = _window(values, file)
    elif file.get("VOILUTSequence"):
        values = apply_voi(values.astype(np.int64), file)
    gray = to_8_bits(values)
    return 255 - gray if file.PhotometricInterpretation == "MONOCHROME1" else gray


def _window(values: np.ndarray, file: pydicom.Dataset) -> np.ndarray:
    """The first window, onto 0-1. pydicom's own maps onto a range that it does not return."""
    centre, width = (float(np.ravel(value)[0]) for value in (file.WindowCenter, file.WindowWidth))
    function = file.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2
    if function == "LINEAR":
        centre, width = centre - 0.5, max(width - 1, 1e-6)
    return np.clip((values - centre) / width + 0.5, 0, 1)
