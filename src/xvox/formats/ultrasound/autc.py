"""Read AUTC recordings. Their files have no geometry or timing, so the caller supplies both.

Each DAT file is a series of records: a header of ten integers, then a numbered block of frames.
"""

import math
import struct
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import require_sane_shape
from xvox.containers.strided import StridedSource, compute_strides, read_file_size
from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, Reader, require_no_image
from xvox.formats.registry import AUTC_PATTERN
from xvox.formats.ultrasound.common import make_probe_frame, make_probe_report, make_time_coordinate
from xvox.geometry.affines import VOXEL_DIMS, Floats, make_scaling
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

_DIMS = ("time", *VOXEL_DIMS)
_MAX_BLOCKS = 2**20

_HEADER = struct.Struct("<i4x3i20x")  # the block's number, nz, nx and the number of frames
_DTYPE = np.dtype(np.complex64)


def read(
    location: Location,
    image: str | None,
    *,
    spacing: ArrayLike | None = None,
    origin: ArrayLike | None = None,
    dats_pattern: str = AUTC_PATTERN,
    skip_first_blocks: int = 0,
    skip_last_blocks: int = 0,
    block_times: ArrayLike | None = None,
    compound_sampling_frequency: float | None = None,
    pulse_repetition_frequency: float | None = None,
    plane_wave_angles: ArrayLike | None = None,
    transmit_frequency: float | None = None,
    beamforming_sound_velocity: float | None = None,
    beamforming_method: str | None = None,
    probe_n_elements: int | None = None,
    probe_pitch: float | None = None,
) -> ImageDescriptor:
    require_no_image(image, "an AUTC recording")
    source = _skip_blocks(_open_blocks(location, dats_pattern), skip_first_blocks, skip_last_blocks)
    attrs = _check_positive(
        compound_sampling_frequency=compound_sampling_frequency,
        pulse_repetition_frequency=pulse_repetition_frequency,
        transmit_frequency=transmit_frequency,
        beamforming_sound_velocity=beamforming_sound_velocity,
        probe_pitch=probe_pitch,
    )
    if probe_n_elements is not None:
        attrs["probe_number_of_elements"] = int(_as_floats(probe_n_elements, "probe_n_elements"))
    if plane_wave_angles is not None:
        angles = np.ravel(plane_wave_angles)
        attrs["plane_wave_angles"] = _as_floats(angles, "plane_wave_angles", angles.shape).tolist()
    if beamforming_method is not None:
        attrs["beamforming_method"] = beamforming_method
    pyramid = StoredPyramid((StoredLevel(source, _make_affine(spacing, origin, source.shape[-1])),))
    time = _make_time(source, skip_first_blocks, block_times, attrs)
    frame = make_probe_frame(location, "autc")
    return ImageDescriptor(
        pyramid, _DIMS, frame, {"time": time}, "iq", attrs=attrs, is_intensities=True
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "an AUTC recording")
    _open_blocks(location, AUTC_PATTERN)
    return make_probe_report(location, "autc")


def _open_blocks(location: Location, pattern: str) -> StridedSource:
    """Return a source that joins the blocks of all files in the order of their numbers."""
    files = _list_files(location, pattern)
    stamps = tuple(file.stamp() for file in files)
    _, block = _read_header(files[0], 0)
    places: dict[int, tuple[int, int]] = {}  # each block's file number and offset
    for file_number, file in enumerate(files):
        for number, offset in _scan_records(file, block, _MAX_BLOCKS - len(places)):
            if number in places:
                raise ValueError(
                    f"block {number} is in {files[places[number][0]].name} and again in "
                    f"{file.name}. Keep one recording to a folder, or pass dats_pattern=."
                )
            places[number] = file_number, offset
    require_sane_shape((len(places) * block[0], *block[1:]), "its shape")
    if missing := max(places) - min(places) + 1 - len(places):
        warn(
            f"{location} lacks {missing} of the blocks {min(places)} to {max(places)}. Time has no "
            "gap for them, unless you pass block_times=."
        )
    starts = np.array([places[number] for number in sorted(places)])
    sizes = dict(zip(_DIMS, block, strict=True))
    strides = compute_strides(("k", "i", "j", "time"), sizes, _DIMS, _DTYPE.itemsize)
    return StridedSource(files, stamps, starts, block, strides, _DTYPE, block)


def _skip_blocks(source: StridedSource, first: int, last: int) -> StridedSource:
    count = len(source.starts)
    are_counts = all(isinstance(skip, int | np.integer) and skip >= 0 for skip in (first, last))
    if not are_counts or first + last >= count:
        raise ValueError(
            f"it has {count} blocks, so the first {first!r} and the last {last!r} cannot be "
            "skipped. Give counts from 0 that leave at least one block."
        )
    return replace(source, starts=source.starts[first : count - last])


def _list_files(location: Location, pattern: str) -> tuple[Location, ...]:
    if location.is_local and location.is_folder:
        paths = sorted(filter(Path.is_file, Path(location.address).glob(pattern)))
        files = [location.child(path.relative_to(location.address).as_posix()) for path in paths]
    elif location.is_local or location.name.lower().endswith(".dat"):
        files = [location]
    else:
        raise ValueError("a folder of AUTC files cannot be listed at a URL. Download it first.")
    empty = [file for file in files if not read_file_size(file)]
    if len(empty) == len(files):
        raise ValueError(f"it is empty: there is no record in a file {pattern}. Check the path.")
    if empty:
        warn(f"{location}: {', '.join(file.name for file in empty)} is empty, and is skipped.")
    return tuple(file for file in files if file not in empty)


def _read_header(file: Location, offset: int) -> tuple[int, tuple[int, ...]]:
    if not offset and read_file_size(file) < _HEADER.size:
        raise ValueError(f"{file.name} is cut short: it holds no record. Copy it again.")
    number, depth, width, frames = _HEADER.unpack(file.read_exactly(offset, _HEADER.size))
    if number < 0 or min(depth, width, frames) < 1:
        raise ValueError(
            f"{file.name} has at byte {offset} a block {number} of {frames} frames of {depth} by "
            f"{width}. It is damaged, or not an AUTC file."
        )
    return number, (frames, 1, depth, width)


def _scan_records(file: Location, block: tuple[int, ...], limit: int) -> list[tuple[int, int]]:
    """Return each block's number and the offset of its frames."""
    size = read_file_size(file)
    length = _HEADER.size + _DTYPE.itemsize * math.prod(block)
    numbers = {}

    def check_record(offset: int) -> None:
        numbers[offset], shape = _read_header(file, offset)
        if shape != block:
            raise ValueError(
                f"{file.name} has at byte {offset} a block of shape {shape}, after one of "
                f"{block}. Keep one recording to a folder, or pass dats_pattern=."
            )

    check_record(0)
    if size % length:
        raise ValueError(
            f"{file.name} is cut short or damaged: {size} bytes are not whole records of {length}. "
            f"Copy it again, or cut a copy to {size - size % length} bytes."
        )
    if size // length > limit:
        raise ValueError(f"it has more than the limit of {_MAX_BLOCKS} blocks. Open it in parts.")
    for_each(check_record, range(length, size, length), file.request_threads)
    return [(number, offset + _HEADER.size) for offset, number in sorted(numbers.items())]


def _as_floats(given: ArrayLike, name: str, shape: tuple[int, ...] = ()) -> Floats:
    values = np.asarray(given)
    if values.dtype.kind not in "iuf" or values.shape != shape or not np.isfinite(values).all():
        wanted = f"{shape[0]} numbers" if shape else "a number"
        raise ValueError(f"{name}= must be {wanted}, not {np.array2string(values, threshold=6)}.")
    return values.astype(np.float64)


def _check_positive(**options: float | None) -> dict[Hashable, Any]:
    """Return the options that were given, as floats."""
    given = {key: float(_as_floats(raw, key)) for key, raw in options.items() if raw is not None}
    for key, value in given.items():
        if value <= 0:
            raise ValueError(f"{key}= must be positive, not {value}.")
    return dict(given.items())


def _make_affine(spacing: ArrayLike | None, origin: ArrayLike | None, width: int) -> Floats:
    if spacing is None:
        raise ValueError(
            "AUTC files do not record their voxel size. Pass spacing=(elevation, depth, lateral), "
            "in mm."
        )
    if not ((steps := _as_floats(spacing, "spacing", (3,))) > 0).all():
        raise ValueError(f"spacing= must be positive, not {steps.tolist()}.")
    if origin is None:
        origin = (0, steps[1] / 2, -steps[2] * (width - 1) / 2)
    return make_scaling(steps, _as_floats(origin, "origin", (3,)))


def _make_time(
    source: StridedSource, skipped: int, block_times: ArrayLike | None, attrs: dict[Hashable, Any]
) -> xr.Variable:
    """Return the time coordinate, which counts frames if there is no frame rate."""
    rate = attrs.get("compound_sampling_frequency")
    frames = source.block[0]
    if block_times is None:
        times = (skipped * frames + np.arange(source.shape[0])) / (rate or 1)
    elif rate is None:
        raise ValueError("block_times= needs compound_sampling_frequency= too, to time each frame.")
    else:
        starts = _as_floats(block_times, "block_times", (len(source.starts),))
        times = np.add.outer(starts, np.arange(frames) / rate).ravel()
        if not (np.diff(times) > 0).all():
            raise ValueError(
                f"block_times= must rise by about {frames / rate:g} s a block or more."
            )
    angles, pulses = attrs.get("plane_wave_angles"), attrs.get("pulse_repetition_frequency")
    duration = len(angles) / pulses if rate and angles and pulses else 1 / (rate or 1)
    return make_time_coordinate(times, duration, is_seconds=bool(rate))


READER = Reader(read, check_orientation)
