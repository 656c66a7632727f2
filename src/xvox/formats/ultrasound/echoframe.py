"""Read EchoFrame recordings: a DAT stream of buffers, described by ``ScanParameters.mat``."""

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
from xvox.containers.hdf5 import (
    open_hdf5,
    read_count,
    read_field,
    read_numbers,
    read_positive_number,
)
from xvox.containers.strided import StridedSource, compute_strides, read_file_size
from xvox.formats.base import ImageDescriptor, ImageSelectionError, Reader, require_no_image
from xvox.formats.registry import ECHOFRAME_PARAMETERS
from xvox.formats.ultrasound.common import make_probe_frame, make_probe_report, make_time_coordinate
from xvox.geometry.affines import VOXEL_DIMS, Floats, make_scaling
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

_MAX_UNEVENNESS = 0.1  # in voxels, since positions may have been stored in single precision
_MAX_POSITION = 1e6  # mm
_DTYPES = {2: "float32", 3: "complex64", 4: "float64", 5: "complex128"}
_DIMS = ("time", *VOXEL_DIMS)
_USUAL_STREAMS = {"bf_acq.dat": "beamformed IQ", "pdi_acq.dat": "power Doppler"}


def read(
    location: Location,
    image: str | None,
    *,
    meta_path: str | os.PathLike[str] | None = None,
    thickness: float = 0.4,
) -> ImageDescriptor:
    if not (isinstance(thickness, Real) and 0 < thickness < np.inf):
        raise ValueError(f"thickness= must be a positive number of mm, not {thickness!r}.")
    file = _find_stream(location, image)
    stamp, stream = file.stamp(), _Stream.read(file)
    meta = (
        file.parent.child(ECHOFRAME_PARAMETERS) if meta_path is None else Location.parse(meta_path)
    )
    parameters = _Parameters.read(meta, is_doppler=stream.dtype.kind == "f")
    source = _make_source(file, stamp, stream, parameters)
    depth, lateral = parameters.depth, parameters.lateral
    matrix = make_scaling((thickness, depth.step, lateral.step), (0, depth.start, lateral.start))
    return ImageDescriptor(
        StoredPyramid((StoredLevel(source, matrix),)),
        _DIMS,
        make_probe_frame(location, "echoframe"),
        {"time": _make_time(stream.buffers, parameters)},
        file.name.rpartition(".")[0] or file.name,
        attrs=parameters.attrs | {"n_volumes_per_block": parameters.images},
        is_intensities=True,
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    _Stream.read(_find_stream(location, image))
    return make_probe_report(location, "echoframe")


def list_images(location: Location) -> dict[str, str]:
    """List a folder's streams. A URL cannot be listed, so only the usual names are tried there."""
    if _is_stream(location):
        return {}
    names = []
    if location.is_local:
        files = sorted(Path(location.address).glob("*.[dD][aA][tT]"))
        names = [file.name for file in files if _has_images(file.name)]
    else:
        for name in _USUAL_STREAMS:
            with contextlib.suppress(FileNotFoundError):
                read_file_size(location.child(name))
                names.append(name)
    return {name: _USUAL_STREAMS.get(name, "a stream") for name in names}


@dataclass(frozen=True)
class _Axis:
    size: int
    start: float
    step: float


@dataclass(frozen=True, eq=False)
class _Parameters:
    """A buffer spans ``repeats`` frames. Its images span ``ensemble``, and are ``shift`` apart."""

    depth: _Axis
    lateral: _Axis
    repeats: int
    ensemble: int
    shift: int
    attrs: dict[Hashable, Any]

    @property
    def images(self) -> int:
        return (self.repeats - self.ensemble) // self.shift + 1

    @classmethod
    def read(cls, file: Location, is_doppler: bool) -> "_Parameters":
        try:
            with file.open() as opened:
                if opened.read(10) == b"MATLAB 5.0":
                    raise ValueError("it is not of MATLAB 7.3. Save it again with -v7.3.")
            with open_hdf5(file) as root:
                return cls._parse(root, is_doppler)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{file} does not exist, and an EchoFrame stream has no geometry without it. Put "
                "it there, or pass meta_path=."
            ) from None
        except ValueError as error:
            raise ValueError(f"{file.name} cannot be used: {error}") from error

    @classmethod
    def _parse(cls, root: Any, is_doppler: bool) -> "_Parameters":
        cropped = read_positive_number(
            root, "PDISpec/cropPDI" if is_doppler else "ReconSpec/cropBF"
        )
        region = read_numbers(root, "ReconSpec/croppingROI").ravel() if cropped else None
        depth = _read_axis(root, "z", None if region is None else region[:2])
        lateral = _read_axis(root, "x", None if region is None else region[2:])
        repeats = read_count(root, "ReceiveSpec/nRepeats")
        ensemble = shift = 1
        if is_doppler:
            ensemble, shift = (read_count(root, f"PDISpec/{n}Size") for n in ("ensemble", "shift"))
        return cls(depth, lateral, repeats, ensemble, shift, _read_attrs(root))


def _read_axis(root: Any, name: str, ends: Floats | None) -> _Axis:
    positions = read_numbers(root, f"ReconSpec/{name}Axis", f"ReconSpec/{name}_axis").ravel()
    count = len(positions)
    is_plausible = count > 1 and (np.abs(positions) < _MAX_POSITION).all()
    step = (positions[-1] - positions[0]) / (count - 1) if is_plausible else 0.0
    tolerance = _MAX_UNEVENNESS * abs(step)
    if abs(step) < 1e-9 or np.ptp(positions - step * np.arange(count)) > tolerance:
        raise ValueError(f"its {name}Axis is not two or more evenly spaced positions. Correct it.")
    if ends is None:
        return _Axis(count, float(positions[0]), float(step))
    if len(ends) != 2 or not 0 <= ends[0] <= ends[1] < count or (ends % 1).any():
        raise ValueError(
            f"its croppingROI has {ends[:4].tolist()} for {name}, which are not a first and a last "
            f"voxel from 0 to {count - 1}. If it counts from 1, subtract 1."
        )
    return _Axis(int(ends[1] - ends[0]) + 1, float(positions[int(ends[0])]), float(step))


def _read_attrs(root: Any) -> dict[Hashable, Any]:
    elements = read_positive_number(root, "ProbeSpec/nElementsX", "ProbeSpec/nElements")
    pitch = read_positive_number(root, "ProbeSpec/pitchX", "ProbeSpec/pitch")
    pulse = read_positive_number(root, "ReceiveSpec/transmitReceiveTimeMus")
    steer = read_field(root, "TransmitSpec/steerX", "TransmitSpec/steer")
    angles = steer.ravel().tolist() if steer is not None and steer.dtype.kind in "iuf" else None
    pulses = 1e6 / pulse if pulse and 1e-6 < pulse < 1e12 else None
    method = read_field(root, "ReconSpec/method")
    codes = method.astype("<u2").tobytes() if method is not None and method.dtype == "u2" else b""
    found = {
        "probe_number_of_elements": elements and int(elements),
        "probe_pitch": pitch and 1000 * pitch,
        "plane_wave_angles": angles,
        "pulse_repetition_frequency": pulses,
        "compound_sampling_frequency": pulses / len(angles) if pulses and angles else None,
        "beamforming_method": codes.decode("utf-16-le", "replace"),
        "transmit_frequency": read_positive_number(root, "ProbeSpec/Fc"),
        "beamforming_sound_velocity": read_positive_number(root, "ReconSpec/c0"),
    }
    return {key: value for key, value in found.items() if value}


@dataclass(frozen=True)
class _Stream:
    """A DAT file's header: ``buffers`` of ``elements`` values, ``step`` bytes apart."""

    dtype: np.dtype[Any]
    offset: int
    buffers: int
    elements: int
    step: int

    @classmethod
    def read(cls, file: Location) -> "_Stream":
        if (size := read_file_size(file)) < 48:
            raise ValueError(f"{file.name} is empty or cut short: {size} bytes. Copy it again.")
        fields = struct.unpack("<6Q", file.read_exactly(0, 48))
        version, offset, buffers, elements, padding, code = fields
        if version > 1 or offset < 40 + 8 * version:
            raise ValueError(
                f"{file.name} has the version {version} and a header of {offset} bytes, so it is "
                "not an EchoFrame stream of version 0 or 1. Check the file."
            )
        if not buffers or not elements:
            raise ValueError(
                f"{file.name} counts {buffers} buffers of {elements} values. Its recording was "
                "empty, or was not closed."
            )
        dtype = _choose_dtype(file.name, code if version else 0)
        length = elements * dtype.itemsize
        if (end := offset + buffers * (length + padding) - padding) > size:
            raise ValueError(f"{file.name} is cut short: {size} of {end} bytes. Copy it again.")
        return cls(dtype, offset, buffers, elements, length + (padding if buffers > 1 else 0))


def _has_images(name: str) -> bool:
    """Files of channel data and its time tags have names that start with ``rf``."""
    return not name.lower().startswith(("rf_", "rftimetag", "."))


def _choose_dtype(name: str, code: int) -> np.dtype[Any]:
    if not _has_images(name) or (code and code not in _DTYPES):
        raise ValueError(
            f"{name} holds channel data, or values of a type ({code}) that xvox does not read. "
            "Open bf_acq.dat or pdi_acq.dat, stored in single or double precision."
        )
    return np.dtype(_DTYPES.get(code, "float32" if "pdi" in name.lower() else "complex64"))


def _is_stream(location: Location) -> bool:
    return not location.is_folder if location.is_local else location.name.lower().endswith(".dat")


def _find_stream(location: Location, image: str | None) -> Location:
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


def _make_source(
    file: Location, stamp: object, stream: _Stream, parameters: _Parameters
) -> StridedSource:
    block = (parameters.images, 1, parameters.depth.size, parameters.lateral.size)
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


def _make_time(buffers: int, parameters: _Parameters) -> xr.Variable:
    """Return the time coordinate, which counts frames if there is no frame rate."""
    rate = parameters.attrs.get("compound_sampling_frequency")
    buffer_starts = parameters.repeats * np.arange(buffers)
    frames = np.add.outer(buffer_starts, parameters.shift * np.arange(parameters.images)).ravel()
    return make_time_coordinate(frames / (rate or 1), parameters.ensemble / (rate or 1), bool(rate))


READER = Reader(read, check_orientation, list_images)
