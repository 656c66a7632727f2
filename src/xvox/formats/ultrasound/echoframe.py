"""What ``ScanParameters.mat`` says of a stream.
The header of one DAT stream.
The reader contract for EchoFrame.
"""

import contextlib
import os
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xvox.containers.checks import require_sane_shape
from xvox.containers.hdf5 import hdf5_file
from xvox.containers.strided import StridedSource, compute_strides, size_of
from xvox.formats.base import ImageDescriptor, ImageSelectionError, Reader, require_no_image
from xvox.formats.registry import ECHOFRAME_PARAMETERS
from xvox.formats.ultrasound.common import (
    make_probe_frame,
    make_probe_report,
    read_count,
    read_field,
    read_numbers,
    read_positive_number,
)
from xvox.geometry.affines import VOXEL_DIMS, Floats, scaling
from xvox.model.time import DURATION, REFERENCE, UNKNOWN_UNITS
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

# In voxels. Positions may have been stored in single precision.
_UNEVENNESS = 0.1

_DTYPES = {2: "float32", 3: "complex64", 4: "float64", 5: "complex128"}

_DIMS = ("time", *VOXEL_DIMS)
_USUAL_STREAMS = {"bf_acq.dat": "beamformed IQ", "pdi_acq.dat": "power Doppler"}


@dataclass(frozen=True)
class Axis:
    size: int
    start: float
    step: float


@dataclass(frozen=True, eq=False)
class Parameters:
    """A buffer spans ``repeats`` frames; each of its images ``ensemble``, ``shift`` apart."""

    depth: Axis
    lateral: Axis
    repeats: int
    ensemble: int
    shift: int
    attrs: dict[Hashable, Any]

    @property
    def images(self) -> int:
        return (self.repeats - self.ensemble) // self.shift + 1

    @classmethod
    def of(cls, file: Location, is_doppler: bool) -> "Parameters":
        try:
            with file.open() as opened:
                if opened.read(10) == b"MATLAB 5.0":
                    raise ValueError("it is not of MATLAB 7.3. Save it again with -v7.3.")
            with hdf5_file(file) as top:
                return cls._within(top, is_doppler)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{file} does not exist, and an EchoFrame stream has no geometry without it. Put "
                "it there, or pass meta_path=."
            ) from None
        except ValueError as error:
            raise ValueError(f"{file.name} cannot be used: {error}") from error

    @classmethod
    def _within(cls, top: Any, is_doppler: bool) -> "Parameters":
        cropped = read_positive_number(top, "PDISpec/cropPDI" if is_doppler else "ReconSpec/cropBF")
        region = read_numbers(top, "ReconSpec/croppingROI").ravel() if cropped else None
        depth, lateral = (
            _axis(top, name, None if region is None else region[cut])
            for name, cut in (("z", slice(2)), ("x", slice(2, None)))
        )
        repeats, ensemble, shift = read_count(top, "ReceiveSpec/nRepeats"), 1, 1
        if is_doppler:
            ensemble, shift = (read_count(top, f"PDISpec/{n}Size") for n in ("ensemble", "shift"))
        return cls(depth, lateral, repeats, ensemble, shift, _attrs(top))


def _axis(top: Any, name: str, ends: Floats | None) -> Axis:
    places = read_numbers(top, f"ReconSpec/{name}Axis", f"ReconSpec/{name}_axis").ravel()
    count = len(places)
    step = (places[-1] - places[0]) / (count - 1) if count > 1 and _are_mm(places) else 0.0
    if abs(step) < 1e-9 or np.ptp(places - step * np.arange(count)) > _UNEVENNESS * abs(step):
        raise ValueError(f"its {name}Axis is not two or more evenly spaced positions. Correct it.")
    if ends is None:
        return Axis(count, float(places[0]), float(step))
    if len(ends) != 2 or not 0 <= ends[0] <= ends[1] < count or (ends % 1).any():
        raise ValueError(
            f"its croppingROI has {ends[:4].tolist()} for {name}, which are not a first and a last "
            f"voxel from 0 to {count - 1}. If it counts from 1, subtract 1."
        )
    return Axis(int(ends[1] - ends[0]) + 1, float(places[int(ends[0])]), float(step))


def _are_mm(places: Floats) -> bool:
    return bool((np.abs(places) < 1e6).all())


def _attrs(top: Any) -> dict[Hashable, Any]:
    elements = read_positive_number(top, "ProbeSpec/nElementsX", "ProbeSpec/nElements")
    pitch = read_positive_number(top, "ProbeSpec/pitchX", "ProbeSpec/pitch")
    pulse = read_positive_number(top, "ReceiveSpec/transmitReceiveTimeMus")
    steer = read_field(top, "TransmitSpec/steerX", "TransmitSpec/steer")
    angles = steer.ravel().tolist() if steer is not None and steer.dtype.kind in "iuf" else None
    pulses = 1e6 / pulse if pulse and 1e-6 < pulse < 1e12 else None
    method = read_field(top, "ReconSpec/method")
    codes = method.astype("<u2").tobytes() if method is not None and method.dtype == "u2" else b""
    found = {
        "probe_number_of_elements": elements and int(elements),
        "probe_pitch": pitch and 1000 * pitch,
        "plane_wave_angles": angles,
        "pulse_repetition_frequency": pulses,
        "compound_sampling_frequency": pulses / len(angles) if pulses and angles else None,
        "beamforming_method": codes.decode("utf-16-le", "replace"),
        "transmit_frequency": read_positive_number(top, "ProbeSpec/Fc"),
        "beamforming_sound_velocity": read_positive_number(top, "ReconSpec/c0"),
    }
    return {key: value for key, value in found.items() if value}


@dataclass(frozen=True)
class Stream:
    """``buffers`` of ``elements`` each start at ``offset``, ``step`` bytes apart."""

    dtype: np.dtype[Any]
    offset: int
    buffers: int
    elements: int
    step: int

    @classmethod
    def of(cls, file: Location) -> "Stream":
        if (size := size_of(file)) < 48:
            raise ValueError(f"{file.name} is empty or cut short: {size} bytes. Copy it again.")
        fields = struct.unpack("<6Q", file.read_exactly(0, 48))
        version, offset, buffers, elements, padding, code = fields
        if version > 1 or offset < 40 + 8 * version:
            raise ValueError(
                f"{file.name} has the version {version} and a header of {offset} bytes, so it is "
                "no EchoFrame stream of version 0 or 1. Check the file."
            )
        if not buffers or not elements:
            raise ValueError(
                f"{file.name} counts {buffers} buffers of {elements} values. Its recording was "
                "empty, or was not closed."
            )
        dtype = _dtype(file.name, code if version else 0)
        length = elements * dtype.itemsize
        if (end := offset + buffers * (length + padding) - padding) > size:
            raise ValueError(f"{file.name} is cut short: {size} of {end} bytes. Copy it again.")
        return cls(dtype, offset, buffers, elements, length + (padding if buffers > 1 else 0))


def holds_images(name: str) -> bool:
    """The channel data and its time tags have names that start with ``rf``."""
    return not name.lower().startswith(("rf_", "rftimetag", "."))


def _dtype(name: str, code: int) -> np.dtype[Any]:
    if not holds_images(name) or (code and code not in _DTYPES):
        raise ValueError(
            f"{name} holds channel data, or values of a type ({code}) that xvox does not read. "
            "Open bf_acq.dat or pdi_acq.dat, stored in single or double precision."
        )
    return np.dtype(_DTYPES.get(code, "float32" if "pdi" in name.lower() else "complex64"))


def read(
    location: Location,
    image: str | None,
    *,
    meta_path: str | os.PathLike[str] | None = None,
    thickness: float = 0.4,
) -> ImageDescriptor:
    if not (isinstance(thickness, Real) and 0 < thickness < np.inf):
        raise ValueError(f"thickness= must be a positive number of mm, not {thickness!r}.")
    file = _stream_file(location, image)
    stamp, stream = file.stamp(), Stream.of(file)
    described = (
        file.parent.child(ECHOFRAME_PARAMETERS) if meta_path is None else Location.of(meta_path)
    )
    found = Parameters.of(described, is_doppler=stream.dtype.kind == "f")
    source = _source(file, stamp, stream, found)
    depth, lateral = found.depth, found.lateral
    matrix = scaling((thickness, depth.step, lateral.step), (0, depth.start, lateral.start))
    return ImageDescriptor(
        StoredPyramid((StoredLevel(source, matrix),)),
        _DIMS,
        make_probe_frame(location, "echoframe"),
        {"time": _time(stream.buffers, found)},
        file.name.rpartition(".")[0] or file.name,
        attrs=found.attrs | {"n_volumes_per_block": found.images},
        is_intensities=True,
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    Stream.of(_stream_file(location, image))
    return make_probe_report(location, "echoframe")


def list_images(location: Location) -> dict[str, str]:
    """The streams of a folder. Of a URL, those that have the usual names."""
    if _is_stream(location):
        return {}
    names = []
    if location.is_local:
        files = sorted(Path(location.address).glob("*.[dD][aA][tT]"))
        names = [file.name for file in files if holds_images(file.name)]
    for name in () if location.is_local else _USUAL_STREAMS:
        with contextlib.suppress(FileNotFoundError):
            size_of(location.child(name))
            names.append(name)
    return {name: _USUAL_STREAMS.get(name, "a stream") for name in names}


def _is_stream(location: Location) -> bool:
    return not location.is_folder if location.is_local else location.name.lower().endswith(".dat")


def _stream_file(location: Location, image: str | None) -> Location:
    if _is_stream(location):
        require_no_image(image, "an EchoFrame stream")
        return location
    names = list(list_images(location))
    if image is not None and (image in names or not location.is_local):
        return location.child(image)
    if not names:
        raise ValueError(f"it has no stream such as {' or '.join(_USUAL_STREAMS)}. Check the path.")
    if image is not None or len(names) > 1:
        raise ImageSelectionError(f"it holds the streams {names[:12]}. Choose one with image=.")
    return location.child(names[0])


def _source(file: Location, stamp: object, stream: Stream, found: Parameters) -> StridedSource:
    block = (found.images, 1, found.depth.size, found.lateral.size)
    if stream.elements != block[0] * block[2] * block[3]:
        raise ValueError(
            f"a buffer of {file.name} has {stream.elements} values, where its parameters make "
            f"{block[0]} images of {block[2]} by {block[3]}. Check that both are of one recording."
        )
    require_sane_shape((stream.buffers * block[0], *block[1:]), "its shape")
    offsets = stream.offset + stream.step * np.arange(stream.buffers)
    sizes = dict(zip(_DIMS, block, strict=True))
    strides = compute_strides(("time", "k", "i", "j"), sizes, _DIMS, stream.dtype.itemsize)
    starts = np.stack([np.zeros_like(offsets), offsets], axis=1)
    return StridedSource((file,), (stamp,), starts, block, strides, stream.dtype, (1, *block[1:]))


def _time(buffers: int, found: Parameters) -> xr.Variable:
    """Without a frame rate it counts frames."""
    rate = found.attrs.get("compound_sampling_frequency")
    frames = np.add.outer(found.repeats * np.arange(buffers), found.shift * np.arange(found.images))
    attrs = {"long_name": "Time", "units": "s" if rate else UNKNOWN_UNITS, REFERENCE: "start"}
    attrs_with_duration = attrs | {DURATION: found.ensemble / (rate or 1)}
    return xr.Variable("time", frames.ravel() / (rate or 1), attrs_with_duration)


READER = Reader(read, check_orientation, list_images)
