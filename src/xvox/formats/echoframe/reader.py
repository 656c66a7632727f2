"""The reader contract for EchoFrame."""

import contextlib
import os
from numbers import Real
from pathlib import Path

import numpy as np
import xarray as xr

from xvox.formats.chunking import require_sane_shape
from xvox.formats.contract import ImageDescriptor, ImageSelectionError, require_no_image
from xvox.formats.echoframe import PARAMETERS
from xvox.formats.echoframe.parameters import Parameters
from xvox.formats.echoframe.stream import Stream, holds_images
from xvox.formats.packed import PackedSource, size_of, strides_of
from xvox.formats.ultrasound import probe_frame, probe_report
from xvox.geometry.affines import VOXEL_DIMS, scaling
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.model.timing import DURATION, REFERENCE, UNKNOWN_UNITS
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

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
    file = _stream_file(location, image)
    stamp, stream = file.stamp(), Stream.of(file)
    described = file.parent.child(PARAMETERS) if meta_path is None else Location.of(meta_path)
    found = Parameters.of(described, is_doppler=stream.dtype.kind == "f")
    source = _source(file, stamp, stream, found)
    depth, lateral = found.depth, found.lateral
    matrix = scaling((thickness, depth.step, lateral.step), (0, depth.start, lateral.start))
    return ImageDescriptor(
        StoredPyramid((StoredLevel(source, matrix),)),
        _DIMS,
        probe_frame(location, "echoframe"),
        {"time": _time(stream.buffers, found)},
        file.name.rpartition(".")[0] or file.name,
        attrs=found.attrs | {"n_volumes_per_block": found.images},
        is_intensities=True,
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    Stream.of(_stream_file(location, image))
    return probe_report(location, "echoframe")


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


def _source(file: Location, stamp: object, stream: Stream, found: Parameters) -> PackedSource:
    block = (found.images, 1, found.depth.size, found.lateral.size)
    if stream.elements != block[0] * block[2] * block[3]:
        raise ValueError(
            f"a buffer of {file.name} has {stream.elements} values, where its parameters make "
            f"{block[0]} images of {block[2]} by {block[3]}. Check that both are of one recording."
        )
    require_sane_shape((stream.buffers * block[0], *block[1:]), "its shape")
    offsets = stream.offset + stream.step * np.arange(stream.buffers)
    sizes = dict(zip(_DIMS, block, strict=True))
    strides = strides_of(("time", "k", "i", "j"), sizes, _DIMS, stream.dtype.itemsize)
    starts = np.stack([np.zeros_like(offsets), offsets], axis=1)
    return PackedSource((file,), (stamp,), starts, block, strides, stream.dtype, (1, *block[1:]))


def _time(buffers: int, found: Parameters) -> xr.Variable:
    """Without a frame rate it counts frames."""
    rate = found.attrs.get("compound_sampling_frequency")
    frames = np.add.outer(found.repeats * np.arange(buffers), found.shift * np.arange(found.images))
    attrs = {"long_name": "Time", "units": "s" if rate else UNKNOWN_UNITS, REFERENCE: "start"}
    attrs_with_duration = attrs | {DURATION: found.ensemble / (rate or 1)}
    return xr.Variable("time", frames.ravel() / (rate or 1), attrs_with_duration)
