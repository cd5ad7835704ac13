"""A scan in one orientation, and the plan that makes the model's voxels of it."""

import itertools
import math
import shutil
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from pnpscale.decode.files import SourceFile, without_suffix
from pnpscale.decode.images import refusing_damage
from pnpscale.decode.volume_files import VolumeFiles, is_volume
from pnpscale.system.errors import UserError

MAX_VOXELS = 2**28  # of one scan, over all its channels
TOO_LARGE = f"it is past the limit of {MAX_VOXELS:,} voxels; crop it"
SLACK = 0.1  # of a step between slices, that a position may be off by
RANGE = 2  # a window is stored from minus this to plus this


@dataclass(frozen=True)
class Geometry:
    """A voxel's place in mm, as left, posterior and superior, is `affine` times its indices and a 1."""

    affine: np.ndarray
    shape: tuple[int, ...]

    @property
    def _turn(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The file's axes that come nearest to up, back and left, and which of those run against them."""
        steps = self.affine[::-1, :3] / np.linalg.norm(self.affine[:, :3], axis=0)
        order = max(itertools.permutations(range(3)), key=lambda own: abs(steps[range(3), own]).sum())
        return order, tuple(np.flatnonzero(steps[range(3), order] < 0))

    @property
    def spacing(self) -> np.ndarray:
        """Of the upright array."""
        return np.linalg.norm(self.affine[:, :3], axis=0)[list(self._turn[0])]

    def upright(self, array: np.ndarray) -> np.ndarray:
        order, flips = self._turn
        return np.flip(array.transpose(*order, *range(3, array.ndim)), flips)

    def as_in_file(self, array: np.ndarray) -> np.ndarray:
        order, flips = self._turn
        return np.flip(array, flips).transpose(np.argsort(order).tolist())

    def matches(self, other: "Geometry") -> bool:
        """Whether the upright arrays lie on one grid."""

        def corners(own: Geometry) -> np.ndarray:
            ends = np.stack(np.meshgrid(*([0, side - 1] for side in own.shape), [1], indexing="ij"), -1)
            return own.upright(ends[:, :, :, 0] @ own.affine.T)

        shapes = [[own.shape[axis] for axis in own._turn[0]] for own in (self, other)]
        return shapes[0] == shapes[1] and abs(corners(self) - corners(other)).max() < self.spacing.min() / 2


@dataclass(frozen=True)
class Volume:
    values: np.ndarray  # upright, with channels last
    geometry: Geometry
    patient: str = ""


@dataclass(frozen=True)
class VolumePlan:
    spacing: list[float] | None  # in mm. Without it, every scan is resized to one shape.
    windows: list[list[float] | None]  # by channel. Without one, each scan is standardised by itself.

    def shape_of(self, shape: tuple[int, ...], spacing: np.ndarray, usual: list[int]) -> list[int]:
        own = (
            np.maximum(np.rint(spacing * shape / self.spacing), 1).astype(int).tolist()
            if self.spacing
            else usual
        )
        if math.prod(own) * len(self.windows) > MAX_VOXELS:
            raise UserError(f"at a spacing of {self.spacing} mm {TOO_LARGE}")
        return own

    def voxels(self, volume: Volume, usual: list[int]) -> np.ndarray:
        """As `pack` stores them."""
        *own, channels = volume.values.shape
        if channels != len(self.windows):
            raise UserError(f"it has {channels} channels, and the model takes {len(self.windows)}")
        shape = self.shape_of(tuple(own), volume.geometry.spacing, usual)
        stored = np.empty((*shape, channels), np.float16)
        for channel, window in enumerate(self.windows):
            values = np.nan_to_num(volume.values[..., channel].astype(np.float32, order="C"), False, 0, 0, 0)
            if window:
                low, high = window
                centre, scale = (low + high) / 2, (high - low) / (2 * RANGE)
            else:  # hot voxels are cut off
                sample = sample_of(values).astype(np.float64)
                low, high = np.quantile(sample, [0.0005, 0.9995]).tolist()
                centre, scale = sample.clip(low, high).mean(), sample.clip(low, high).std()
            values.clip(low, high, out=values)
            values -= centre
            values /= scale or 1
            stored[..., channel] = resampled(values, shape)
        return stored


def sample_of(values: np.ndarray, count: int = 100_000) -> np.ndarray:
    step = math.ceil((values.size / count) ** (1 / 3))
    return values[::step, ::step, ::step].ravel()


def resampled(values: np.ndarray, shape: list[int], smooth: bool = True) -> np.ndarray:
    """Edges meet edges, as in torch's `interpolate`, which takes the model's answers back."""
    from scipy import ndimage  # slow to import

    if list(values.shape) == shape:
        return values
    factors = np.divide(shape, values.shape)
    if smooth and factors.min() < 0.7:
        values = ndimage.gaussian_filter(
            values, np.maximum(1 / factors - 1, 0) / 2, mode="nearest", truncate=2.5
        )
    return ndimage.zoom(values, factors, order=int(smooth), mode="nearest", grid_mode=True)


def read_volume(source: SourceFile | np.ndarray) -> Volume:
    """An array is taken to be upright, with voxels of 1 mm."""
    if not is_volume(source):
        raise UserError("it is no volume; those are NIfTI, NRRD or MHA files, or folders of DICOM slices")
    with refusing_damage():
        if isinstance(source, np.ndarray):
            return _volume(source, np.eye(3, 4)[::-1])
        if not isinstance(source, VolumeFiles):
            return _from_file(source)
        if source.is_series:
            return _from_series(source.parts)
        first, *others = each = list(map(_from_file, source.parts))
        if not all(first.geometry.matches(other.geometry) for other in others):
            raise UserError("its channels do not lie on one grid")
        return Volume(np.concatenate([own.values for own in each], 3), first.geometry)


def write_mask(path: str, mask: np.ndarray, affine: np.ndarray) -> None:
    import SimpleITK

    image, steps = SimpleITK.GetImageFromArray(mask), affine[:, 2::-1]
    image.SetSpacing((spacing := np.linalg.norm(steps, axis=0)).tolist())
    image.SetDirection((steps / spacing).ravel().tolist())
    image.SetOrigin(affine[:, 3].tolist())
    SimpleITK.WriteImage(image, path)


def _volume(array: np.ndarray, affine: np.ndarray, patient: str = "") -> Volume:
    if array.ndim not in (3, 4) or min(array.shape[:3]) < 2 or array.dtype.kind not in "buif":
        raise UserError(f"an array of shape {array.shape} and type {array.dtype} is no volume")
    geometry = Geometry(affine, array.shape[:3])
    return Volume(geometry.upright(array if array.ndim == 4 else array[..., None]), geometry, patient)


def _from_file(file: SourceFile) -> Volume:
    import SimpleITK  # slow to import

    suffix = file.name.removeprefix(without_suffix(file.name)).lower()
    if suffix in (".mhd", ".mgz"):
        raise UserError(f"{suffix} files are not read; convert it to NIfTI")
    with tempfile.NamedTemporaryFile(suffix=suffix) as copy, file.opened() as content:
        shutil.copyfileobj(content, copy)
        copy.flush()
        reader: Any = SimpleITK.ImageFileReader()
        reader.SetFileName(copy.name)
        try:
            reader.ReadImageInformation()
            if math.prod(reader.GetSize()) * reader.GetNumberOfComponents() > MAX_VOXELS:
                raise UserError(TOO_LARGE)
            image = reader.Execute()
        except RuntimeError as error:
            raise UserError(
                f"it cannot be decoded: {str(error).splitlines()[-1].replace(copy.name, file.name)}"
            ) from None
    if (axes := image.GetDimension()) < 3:
        raise UserError("it is a single slice, and no volume")
    steps = (np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing())[:3, 2::-1]
    array = SimpleITK.GetArrayFromImage(image)
    return _volume(
        np.moveaxis(array, 0, -1) if axes == 4 else array, np.column_stack([steps, image.GetOrigin()[:3]])
    )


def _from_series(files: tuple[SourceFile, ...]) -> Volume:
    from pydicom.pixels import apply_modality_lut

    from pnpscale.decode.dicom import opened

    slices = [opened(file.read()) for file in files]
    if (count := len({own.get("SeriesInstanceUID") for own in slices})) > 1:
        raise UserError(f"it holds {count} series; give each a folder of its own")
    tags = "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"
    if len(slices) < 2 or not all(own.get(tag) and own.NumberOfFrames == 1 for own in slices for tag in tags):
        raise UserError(
            "it is no series of single slices that each have a position, an orientation and a spacing"
        )
    grids = np.array(
        [[*own.ImageOrientationPatient, *own.PixelSpacing, own.Rows, own.Columns] for own in slices], float
    )
    if np.ptp(grids, axis=0).max() > 1e-3:
        raise UserError("its slices differ in orientation or size; remove any localizer")
    if len(slices) * grids[0, -2:].prod() > MAX_VOXELS:
        raise UserError(TOO_LARGE)
    across, down = grids[0, :3], grids[0, 3:6]
    places, normal = np.array([own.ImagePositionPatient for own in slices], float), np.cross(across, down)
    order = np.argsort(places @ normal)
    step = _even_step(places[order], normal)
    array = np.empty((len(slices), slices[0].Rows, slices[0].Columns), np.float32)
    for at, own in enumerate(slices[number] for number in order):
        array[at] = apply_modality_lut(own.pixel_array, own)
    affine = np.column_stack([step * normal, down * grids[0, 6], across * grids[0, 7], places[order[0]]])
    return _volume(array, affine, str(slices[0].get("PatientID") or ""))


def _even_step(places: np.ndarray, normal: np.ndarray) -> float:
    steps = np.diff(places @ normal)
    usual, mean = np.median(steps), steps.mean()
    if steps.min() <= SLACK * usual:
        raise UserError(
            "several of its slices have one position; give each phase or echo a folder of its own"
        )
    if abs(steps - usual).max() > SLACK * usual:
        whole = abs(steps / usual - np.rint(steps / usual)).max() < SLACK
        fault = "a slice is missing" if whole else "its slices are unevenly spaced"
        raise UserError(f"{fault}: steps range from {steps.min():.3g} to {steps.max():.3g} mm")
    if (tilt := np.linalg.norm(np.cross(places[-1] - places[0], normal)) / steps.sum()) > 0.01:
        raise UserError(
            f"its gantry is tilted by {math.degrees(math.atan(tilt)):.1f}°; correct that, as dcm2niix does"
        )
    return float(mean)
