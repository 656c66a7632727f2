"""The reader contract for FDF: one file, or a folder of them."""

import math
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.contract import ImageDescriptor
from xvox.formats.fdf.geometry import affine_of, frame_of
from xvox.formats.fdf.header import Header, open_voxels
from xvox.formats.fdf.series import Series, images_in, placed, sorted_series, warn_if_incomplete
from xvox.formats.parts import JoinedSource, select_image
from xvox.formats.reporting import derived_report
from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.model.vectors import gradient_coordinates
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

_TIMES = {"echo_time": "TE", "inversion_time": "TI", "repetition_time": "TR"}


def read(location: Location, image: str | None) -> ImageDescriptor:
    images = images_in(location)
    series = sorted_series(images[select_image(_described(images), image)])
    first = series.headers[0]
    frame = frame_of(first, str(location))
    affine, index = placed(series, frame)
    sizes = {dim: len(numbers) for dim, numbers in series.counters.items()}
    k, j, i = first.shape
    if index is not None and "pose" in index.labels:
        sizes["pose"] = len(series.depths)
    else:
        k *= len(series.depths)
    parts = tuple(open_voxels(header, len(sizes)) for header in series.headers)
    source = JoinedSource(parts, (*sizes.values(), k, j, i), location.transport.threads)
    if location.is_folder:
        warn_if_incomplete(images, series, location)
    pyramid = StoredPyramid((StoredLevel(source, affine),))
    name = re.sub(r"\.(fdf|img)$", "", location.name, flags=re.IGNORECASE)
    attrs: dict[Hashable, Any] = {"sequence": t} if (t := first.word("sequence")) else {}
    dims, coords = (*sizes, *VOXEL_DIMS), _coordinates(series, location)
    return ImageDescriptor(
        pyramid, dims, frame, coords, name, {}, attrs, index, is_intensities=True
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    images = images_in(location)
    first = images[select_image(_described(images), image)][0]
    return derived_report(affine_of(first), frame_of(first, str(location)), "zyx")


def list_images(location: Location) -> dict[str, str]:
    return _described(images_in(location))


def _described(images: dict[str, list[Header]]) -> dict[str, str]:
    shapes = {name: " x ".join(map(str, headers[0].shape)) for name, headers in images.items()}
    return {name: f"{len(images[name])} of {shape}" for name, shape in shapes.items()}


def _coordinates(series: Series, location: Location) -> dict[Hashable, xr.Variable]:
    coords: dict[Hashable, xr.Variable] = {
        dim: xr.Variable(dim, numbers) for dim, numbers in series.counters.items()
    }
    for key, name in _TIMES.items():
        times = _read_by_volume(series, name) if series.counters else None
        if times is not None and np.ptp(times):
            coords[key] = xr.Variable(list(series.counters), times, {"units": "ms"})
    b_values = _read_by_volume(series, "bvalue") if "array" in coords else None
    if b_values is not None and b_values.any():
        # The array is the slowest counter, and its echoes and coils share their weighting.
        coords |= gradient_coordinates("array", b_values.reshape(len(b_values), -1)[:, 0], None)
        warn(
            f"{location} opens with b-values but without gradient directions. FDF gives those "
            "along read, phase and slice, and does not say how these lie in the image."
        )
    return coords


def _read_by_volume(series: Series, name: str) -> Floats | None:
    """Return a field of every volume, with an axis for each counter."""
    if not all(len(header.fields.get(name, ())) == 1 for header in series.headers):
        return None
    shape = [len(numbers) for numbers in series.counters.values()]
    firsts = series.headers[:: len(series.headers) // math.prod(shape)]
    return np.reshape([header.numbers(name, 1)[0] for header in firsts], shape)
