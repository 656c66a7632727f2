"""SCAN version 1, which is HDF5."""

import contextlib
import math
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.containers.checks import check_text, reading_voxels, require_sane_shape
from xvox.containers.hdf5 import hdf5_file
from xvox.formats.extension import stored_affine
from xvox.formats.ultrasound.common import (
    Recording,
    find_dataset,
    read_count,
    read_field,
    read_numbers,
    read_positive_number,
)
from xvox.geometry.affines import VOXEL_DIMS, Floats, compose
from xvox.multiscale.chunks import Box, pieces_under, shape_of
from xvox.storage.location import Location

_SERIES_MODES = ("2Dscan", "4DscanRCA")
_VOLUME_MODES = ("3Dscan", "3DscanRCA")
_SWEEP_MODES = ("4Dscan", "4DscanCustom")
_TEXTS = {
    "device_serial_number": "Machine_SN",
    "software_version": "Neuroscan_version",
    "iconeus_subject": "Subject_tag",
    "iconeus_session": "Session_tag",
    "iconeus_scan": "Scan_tag",
    "iconeus_project": "Project_tag",
}
# The vendor counts voxels from 1, in the order X, Y, Z.
_TO_VENDORS_VOXEL = compose([[0, 0, 1], [1, 0, 0], [0, 1, 0]], 1)


def read(location: Location) -> Recording:
    stamp = location.stamp()
    with hdf5_file(location) as top:
        mode, data = _text(top, "acqMetaData/acquisitionMode"), find_dataset(top, "Data")
        if not mode or data is None or data.dtype.kind not in "iufc":
            raise ValueError(
                "it is HDF5, but lacks Data or acqMetaData/acquisitionMode, so it is no SCAN file."
            )
        stored = _stored_shape(top, mode, data.shape)
        times = None if mode in _VOLUME_MODES else _times(top, stored)
        dims = ("time",) * (times is not None) + ("pose",) * (stored[1] > 1) + VOXEL_DIMS
        dtype, shape = data.dtype.newbyteorder("="), data.shape
        return Recording(
            _Source(location, stamp, shape, stored, dims, dtype),
            dims,
            _matrices(top, "voxelsToProbe", 1)[0] @ _TO_VENDORS_VOXEL,
            _matrices(top, "probeToLab", stored[1]),
            times,
            read_positive_number(top, "acqMetaData/voxDim/dt"),
            _attrs(top, mode),
        )


def _stored_shape(top: Any, mode: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """(scan, pose, block, j, k, i). MATLAB leaves out some axes of length 1."""
    require_sane_shape(shape, "the shape of its Data")

    def sizes(*names: str) -> tuple[int, ...]:
        return tuple(read_count(top, f"acqMetaData/imgDim/{name}") for name in names)

    volume = sizes("sizeZ", "sizeY", "sizeX")
    if mode in _SERIES_MODES:
        stored = (1, 1, math.prod(shape) // math.prod(volume) or 1, *volume)
    elif mode in _VOLUME_MODES:
        stored = (1, *sizes("npose"), 1, *volume)
    elif mode in _SWEEP_MODES:
        stored = (*sizes("nscanRepeat", "npose", "nblockRepeat"), *volume)
    else:
        known = (*_SERIES_MODES, *_VOLUME_MODES, *_SWEEP_MODES)
        raise ValueError(f"its mode is {mode[:40]!r}, and xvox reads {known}. Export it as NIfTI.")
    if [size for size in shape if size > 1] != [size for size in stored if size > 1]:
        raise ValueError(
            f"its Data has the shape {shape}, but imgDim makes a {mode} {stored}. Export it again."
        )
    return stored


def _times(top: Any, stored: tuple[int, ...]) -> Floats:
    times, shape = read_numbers(top, "acqMetaData/time"), (stored[0] * stored[2], stored[1], 1)
    if times.size != math.prod(shape) or max(times.shape, default=1) != times.size:
        raise ValueError(
            f"its timestamps have the shape {times.shape}, for {shape[0]} volumes at {shape[1]} "
            "poses. Export it again."
        )
    return times.reshape(shape)


def _matrices(top: Any, name: str, count: int) -> Floats:
    matrices = stored_affine(read_numbers(top, f"acqMetaData/{name}"), f"its {name}").reshape(
        -1, 4, 4
    )
    if len(matrices) != count:
        raise ValueError(f"its {name} has {len(matrices)} matrices, not {count}. Export it again.")
    return matrices


def _text(top: Any, path: str) -> str:
    found = read_field(top, path)
    text = b"" if found is None else found.flat[0]
    decoded = text.decode(errors="surrogateescape") if isinstance(text, bytes) else ""
    return check_text(decoded.strip("\0 \t\r\n"), "This SCAN header")


def _attrs(top: Any, mode: str) -> dict[Hashable, Any]:
    texts = {key: _text(top, f"scanMetaData/{name}") for key, name in _TEXTS.items()}
    date = _text(top, "scanMetaData/Date")
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(date)
        date = moment.replace(tzinfo=moment.tzinfo or UTC).isoformat()
    texts |= {"iconeus_scan_mode": mode, "iconeus_datetime": date}
    return {key: text for key, text in texts.items() if text}


@dataclass(frozen=True, eq=False)
class _Source:
    """``in_file`` is ``stored`` but for axes of length 1. Time counts blocks within scans."""

    location: Location
    stamp: object
    in_file: tuple[int, ...]
    stored: tuple[int, ...]
    dims: tuple[str, ...]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        scans, poses, blocks, j, k, i = self.stored
        sizes = {"time": scans * blocks, "pose": poses, "k": k, "j": j, "i": i}
        return tuple(sizes[dim] for dim in self.dims)

    @property
    def chunks(self) -> tuple[int, ...]:
        return (*(1 for _ in self.dims[:-3]), *self.shape[-3:])

    def read(self, box: Box) -> NDArray[Any]:
        cuts, only = dict(zip(self.dims, box, strict=True)), slice(0, 1, 1)
        time, pose = cuts.get("time", only), cuts.get("pose", only)
        scans, _, blocks = self.stored[:3]
        runs = [(time, only)]
        if blocks > 1:
            pieces = pieces_under((time,), (scans * blocks,), (blocks,))
            runs = [(slice(one.number[0], one.number[0] + 1), one.within[0]) for one in pieces]
        with reading_voxels(self.location):
            self.location.require_unchanged(self.stamp)
            with hdf5_file(self.location) as top:
                data, volume = top["Data"], [cuts[dim] for dim in "jki"]
                parts = [self._part(data, (scan, pose, block, *volume)) for scan, block in runs]
        values = np.concatenate(parts, axis=2) if len(parts) > 1 else parts[0]
        return values.transpose(0, 2, 1, 4, 3, 5).reshape(shape_of(box, self.shape))

    def _part(self, data: Any, box: Box) -> NDArray[Any]:
        # HDF5 takes strides along the last axis one voxel at a time.
        rows = (*box[:-1], slice(box[-1].start, box[-1].stop))
        long = iter([cut for cut, size in zip(rows, self.stored, strict=True) if size > 1])
        values = data[tuple(next(long) if size > 1 else 0 for size in self.in_file)]
        values = np.asarray(values, self.dtype).reshape(shape_of(rows, self.stored))
        return np.asarray(values[..., :: box[-1].step])
