"""Which files make up each volume: a DICOM series' slices, or the channels of nnU-Net's layout."""

import io
import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pnpscale.decode.files import VOLUME_SUFFIXES, SourceFile, is_dicom, without_suffix

LEAST_SLICES, FOLDERS_LOOKED_AT = 4, 8
_CHANNEL = re.compile(r"(.+)_(0\d{3})")


@dataclass(frozen=True, eq=False)
class VolumeFiles(SourceFile):
    parts: tuple[SourceFile, ...] = ()
    is_series: bool = False


def is_volume(image: SourceFile | np.ndarray | None) -> bool:
    if isinstance(image, np.ndarray):
        return image.ndim > 2 and image.shape[2] > 4
    return isinstance(image, VolumeFiles) or bool(image and image.name.lower().endswith(VOLUME_SUFFIXES))


def gathered(images: list[SourceFile], series: bool | None, root: str = "series") -> list[SourceFile]:
    """With one entry for each volume. Unless `series` says so, DICOM files stay images where in doubt."""
    folders, channels = defaultdict(list), defaultdict(list)
    for file in images:
        if not is_volume(file):
            folders[posixpath.dirname(file.name)].append(file)
        elif match := _CHANNEL.fullmatch(stem := without_suffix(file.name)):
            channels[match[1] + file.name.removeprefix(stem)].append((int(match[2]), file))
    # Every case has the same few channels. Otherwise the numbers count cases.
    numberings = {tuple(number for number, _ in own) for own in channels.values()}
    are_channels = len(numberings) == 1 and all(own == tuple(range(min(len(own), 8))) for own in numberings)
    joined = {name: [file for _, file in own] for name, own in channels.items() if are_channels}
    if series is None:
        sample = list(folders.values())[:: max(len(folders) // FOLDERS_LOOKED_AT, 1)]
        series = len(folders) > 2 and sum(map(_is_series, sample)) > len(sample) / 2
    slices = {name or root: own for name, own in folders.items() if series and is_dicom(own[0].read(132))}
    volumes = [
        VolumeFiles(
            name, own[0].path, sum(file.size for file in own), parts=tuple(own), is_series=name in slices
        )
        for name, own in (joined | slices).items()
    ]
    taken = {file for volume in volumes for file in volume.parts}
    return sorted([*volumes, *(file for file in images if file not in taken)], key=lambda file: file.name)


def _is_series(files: list[SourceFile]) -> bool:
    if len(files) < LEAST_SLICES or not is_dicom(files[0].read(132)):
        return False
    import pydicom  # slow to import

    try:
        ends = [
            pydicom.dcmread(io.BytesIO(file.read()), force=True) for file in (files[0], files[1], files[-1])
        ]
        return (
            len({end.SeriesInstanceUID for end in ends})
            == 1
            < len({tuple(end.ImagePositionPatient) for end in ends})
        )
    except Exception:  # pydicom raises all kinds, and reading the files will say what is wrong
        return False
