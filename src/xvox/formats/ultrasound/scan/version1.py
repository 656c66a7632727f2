"""Parse version 1 of the SCAN format, which is an HDF5 file."""

import contextlib
import math
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.containers.checks import check_text, explain_read_errors, require_sane_shape
from xvox.containers.hdf5 import (
    find_dataset,
    open_hdf5,
    read_count,
    read_field,
    read_numbers,
    read_positive_number,
)
from xvox.formats.extension import parse_affine
from xvox.formats.ultrasound.common import Recording
from xvox.geometry.affines import VOXEL_DIMS, Floats, compose
from xvox.multiscale.chunks import Box, get_box_shape, split_box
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
_TO_VENDOR_VOXEL = compose([[0, 0, 1], [1, 0, 0], [0, 1, 0]], 1)


def read(location: Location) -> Recording:
    stamp = location.stamp()
    with open_hdf5(location) as root:
        mode = _read_text(root, "acqMetaData/acquisitionMode")
        data = find_dataset(root, "Data")
        if not mode or data is None or data.dtype.kind not in "iufc":
            raise ValueError(
                "it is HDF5 but not SCAN: it lacks Data or acqMetaData/acquisitionMode."
            )
        stored = _read_stored_shape(root, mode, data.shape)
        times = None if mode in _VOLUME_MODES else _read_times(root, stored)
        dims = ("time",) * (times is not None) + ("pose",) * (stored[1] > 1) + VOXEL_DIMS
        return Recording(
            _Source(location, stamp, data.shape, stored, dims, data.dtype.newbyteorder("=")),
            dims,
            _read_matrices(root, "voxelsToProbe", 1)[0] @ _TO_VENDOR_VOXEL,
            _read_matrices(root, "probeToLab", stored[1]),
            times,
            read_positive_number(root, "acqMetaData/voxDim/dt"),
            _read_attrs(root, mode),
        )


def _read_stored_shape(root: Any, mode: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return (scan, pose, block, j, k, i). MATLAB leaves some axes of length 1 out of Data."""
    require_sane_shape(shape, "the shape of its Data")

    def read_sizes(*names: str) -> tuple[int, ...]:
        return tuple(read_count(root, f"acqMetaData/imgDim/{name}") for name in names)

    volume = read_sizes("sizeZ", "sizeY", "sizeX")
    if mode in _SERIES_MODES:
        stored = (1, 1, math.prod(shape) // math.prod(volume) or 1, *volume)
    elif mode in _VOLUME_MODES:
        stored = (1, *read_sizes("npose"), 1, *volume)
    elif mode in _SWEEP_MODES:
        stored = (*read_sizes("nscanRepeat", "npose", "nblockRepeat"), *volume)
    else:
        known = (*_SERIES_MODES, *_VOLUME_MODES, *_SWEEP_MODES)
        raise ValueError(f"its mode is {mode[:40]!r}, and xvox reads {known}. Export it as NIfTI.")
    if [size for size in shape if size > 1] != [size for size in stored if size > 1]:
        raise ValueError(
            f"its Data has the shape {shape}, but imgDim makes a {mode} {stored}. Export it again."
        )
    return stored


def _read_times(root: Any, stored: tuple[int, ...]) -> Floats:
    times = read_numbers(root, "acqMetaData/time")
    shape = (stored[0] * stored[2], stored[1], 1)
    if times.size != math.prod(shape) or max(times.shape, default=1) != times.size:
        raise ValueError(
            f"its timestamps have the shape {times.shape}, for {shape[0]} volumes at {shape[1]} "
            "poses. Export it again."
        )
    return times.reshape(shape)


def _read_matrices(root: Any, name: str, count: int) -> Floats:
    numbers = read_numbers(root, f"acqMetaData/{name}")
    matrices = parse_affine(numbers, f"its {name}").reshape(-1, 4, 4)
    if len(matrices) != count:
        raise ValueError(f"its {name} has {len(matrices)} matrices, not {count}. Export it again.")
    return matrices


def _read_text(root: Any, path: str) -> str:
    found = read_field(root, path)
    text = b"" if found is None else found.flat[0]
    decoded = text.decode(errors="surrogateescape") if isinstance(text, bytes) else ""
    return check_text(decoded.strip("\0 \t\r\n"), "This SCAN header")


def _read_attrs(root: Any, mode: str) -> dict[Hashable, Any]:
    texts = {key: _read_text(root, f"scanMetaData/{name}") for key, name in _TEXTS.items()}
    date = _read_text(root, "scanMetaData/Date")
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(date)
        date = moment.replace(tzinfo=moment.tzinfo or UTC).isoformat()
    texts |= {"iconeus_scan_mode": mode, "iconeus_datetime": date}
    return {key: text for key, text in texts.items() if text}


@dataclass(frozen=True, eq=False)
class _Source:
    """``dataset_shape`` is ``stored`` less some axes of length 1. Time is (scan, block)."""

    location: Location
    stamp: object
    dataset_shape: tuple[int, ...]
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
        cuts = dict(zip(self.dims, box, strict=True))
        first = slice(0, 1, 1)
        time, pose = cuts.get("time", first), cuts.get("pose", first)
        k, j, i = box[-3:]
        scans, _, blocks = self.stored[:3]
        runs = [(time, first)]
        if blocks > 1:
            pieces = split_box((time,), (scans * blocks,), (blocks,))
            runs = [(slice(scan, scan + 1), within) for (scan,), (within,), _ in pieces]
        with explain_read_errors(self.location):
            self.location.require_unchanged(self.stamp)
            with open_hdf5(self.location) as root:
                data = root["Data"]
                parts = [self._read_part(data, (scan, pose, run, j, k, i)) for scan, run in runs]
        values = np.concatenate(parts, axis=2) if len(parts) > 1 else parts[0]
        return values.transpose(0, 2, 1, 4, 3, 5).reshape(get_box_shape(box, self.shape))

    def _read_part(self, data: Any, box: Box) -> NDArray[Any]:
        # Read whole rows, since HDF5 reads a stride along the last axis one voxel at a time.
        rows = (*box[:-1], slice(box[-1].start, box[-1].stop))
        long = iter([cut for cut, size in zip(rows, self.stored, strict=True) if size > 1])
        values = data[tuple(next(long) if size > 1 else 0 for size in self.dataset_shape)]
        values = np.asarray(values, self.dtype).reshape(get_box_shape(rows, self.stored))
        return np.asarray(values[..., :: box[-1].step])
