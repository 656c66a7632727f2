"""The reader contract for FDF: one file, or a folder of them."""

import math
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from xvox.formats.contract import Image
from xvox.formats.fdf.geometry import affine_of, frame_of
from xvox.formats.fdf.header import Header, open_voxels
from xvox.formats.fdf.series import Series, images_in, placed, sorted_series, warn_if_incomplete
from xvox.formats.parts import Joined, chosen_image
from xvox.formats.reporting import derived_report
from xvox.geometry.affines import VOXEL_DIMS
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location


def read(location: Location, image: str | None) -> Image:
    images = images_in(location)
    series = sorted_series(images[chosen_image(_described(images), image)])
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
    source = Joined(parts, (*sizes.values(), k, j, i), location.transport.threads)
    if location.is_folder:
        warn_if_incomplete(images, series, location)
    pyramid = StoredPyramid((StoredLevel(source, affine),))
    name = re.sub(r"\.(fdf|img)$", "", location.name, flags=re.IGNORECASE)
    attrs: dict[Hashable, Any] = {"sequence": t} if (t := first.word("sequence")) else {}
    return Image(
        pyramid, (*sizes, *VOXEL_DIMS), frame, _coordinates(series), name, {}, attrs, index
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    images = images_in(location)
    first = images[chosen_image(_described(images), image)][0]
    return derived_report(affine_of(first), frame_of(first, str(location)), "zyx")


def list_images(location: Location) -> dict[str, str]:
    return _described(images_in(location))


def _described(images: dict[str, list[Header]]) -> dict[str, str]:
    shapes = {name: " x ".join(map(str, headers[0].shape)) for name, headers in images.items()}
    return {name: f"{len(images[name])} of {shape}" for name, shape in shapes.items()}


def _coordinates(series: Series) -> dict[Hashable, xr.Variable]:
    coords: dict[Hashable, xr.Variable] = {
        dim: xr.Variable(dim, numbers) for dim, numbers in series.counters.items()
    }
    if coords and all(len(header.fields.get("TE", ())) == 1 for header in series.headers):
        shape = [len(numbers) for numbers in series.counters.values()]
        firsts = series.headers[:: len(series.headers) // math.prod(shape)]
        times = np.array([header.numbers("TE", 1)[0] for header in firsts])
        if len(set(times.tolist())) > 1:
            coords["echo_time"] = xr.Variable(list(coords), times.reshape(shape), {"units": "ms"})
    return coords
