"""Read Aperio SVS slides: find the levels and the pixel size among the pages of the TIFF file."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from xvox.containers.tiff import Page, TiledSource, get_fill_value, read_pages
from xvox.errors import warn
from xvox.formats.base import (
    ImageDescriptor,
    Reader,
    derive_report,
    report_no_anatomy,
    require_no_image,
)
from xvox.geometry.affines import VOXEL_DIMS, Floats, make_scaling
from xvox.model.frame import WorldFrame
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Location

_NO_ANATOMY = report_no_anatomy("A slide does not record how its section lay in the body.")


def read(location: Location, image: str | None) -> ImageDescriptor:
    require_no_image(image, "a slide")
    stamp, pages = location.stamp(), read_pages(location)
    sources = _find_levels(location, stamp, pages)
    first = pages[0]
    micrometres = _parse_number(first.description, "MPP")
    if micrometres is None:
        warn(f"{location} states no usable MPP, so its pixel size is unknown. The spacing is 1.")
    pixel, units = (1.0, None) if micrometres is None else (micrometres / 1000, "mm")
    samples = first.shape[2]
    others = {dim: n for dim, n in {"focus": 0, "channel": 3}.items() if sources[0].shape[n] > 1}
    levels = tuple(
        StoredLevel(
            RearrangedSource(source, (*others.values(), None, 1, 2)),
            make_scaling([pixel] * 3, 0) @ _map_to_finest(first.shape[:2], source.shape[1:3]),
        )
        for source in sources
    )
    coords: dict[Hashable, xr.Variable] = {}
    if samples > 1:
        coords["channel"] = xr.Variable("channel", list("RGBA"[:samples]))
    magnification = _parse_number(first.description, "AppMag")
    attrs: dict[Hashable, Any] = {"magnification": magnification} if magnification else {}
    name = re.sub(r"\.svs$", "", location.name, flags=re.IGNORECASE)
    frame = _make_frame(location, units)
    dims = (*others, *VOXEL_DIMS)
    return ImageDescriptor(
        StoredPyramid(levels), dims, frame, coords, name, {}, attrs, is_intensities=True
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "a slide")
    units = None if _parse_number(read_pages(location)[0].description, "MPP") is None else "mm"
    return derive_report(np.eye(4), _make_frame(location, units), "zyx")


def _make_frame(location: Location, units: str | None) -> WorldFrame:
    return WorldFrame(units, evidence=Evidence(str(location), "svs", warnings=(_NO_ANATOMY,)))


def _parse_number(description: str, key: str) -> float | None:
    """Return a field of the description. The scanner may write a decimal comma, by its locale."""
    pairs = (part.partition("=") for part in description.split("|")[1:])
    texts = [text for name, _, text in pairs if name.strip().lower() == key.lower()]
    try:
        number = float(texts[-1].replace(",", "."))
    except (IndexError, ValueError):
        return None
    return number if 1e-9 < number < 1e9 else None


def _find_levels(location: Location, stamp: object, pages: list[Page]) -> list[TiledSource]:
    """Return the levels, finest first. Pages of one size are the focal planes of a level."""
    first = pages[0]
    by_shape, levels = defaultdict(list), list[TiledSource]()
    for number, page in enumerate(pages):
        by_shape[page.shape].append(number)
    for shape in sorted(by_shape, key=lambda shape: (shape != first.shape, -math.prod(shape))):
        planes = [pages[number] for number in by_shape[shape]]
        kinds = {(len(planes), plane.dtype, plane.shape[2], plane.tile) for plane in planes}
        expected = (len(by_shape[first.shape]), first.dtype, first.shape[2], planes[0].tile)
        is_consistent = kinds == {expected}
        if shape == first.shape and not is_consistent:
            raise ValueError("its focal planes differ in their type or tiles. Export it again.")
        if not is_consistent or shape[0] > first.shape[0] or shape[1] > first.shape[1]:
            warn(f"{location}: the image of {shape} is not a level of the first. It is left out.")
            continue
        if absent := sum(int((plane.extents[..., 1] == 0).sum()) for plane in planes):
            value = get_fill_value(first.dtype, shape[2])
            warn(f"{location} stores nothing for {absent} tiles of {shape}; they read as {value}.")
        sizes = (len(planes), *shape), (1, *planes[0].tile)
        levels.append(TiledSource(location, stamp, tuple(by_shape[shape]), *sizes, first.dtype))
    return levels


def _map_to_finest(fine: tuple[int, ...], coarse: tuple[int, ...]) -> Floats:
    """Map a level's voxels to the finest's. Sizes are rounded, so prefer a whole factor."""
    ratios = np.divide(fine, coarse)
    power = 2.0 ** np.rint(np.log2(ratios[np.argmax(coarse)]))
    for whole in (power, np.rint(ratios[np.argmax(coarse)])):
        if np.abs(np.divide(fine, whole) - coarse).max() < 1:
            ratios[:] = whole
            break
    return make_scaling([1, *ratios], [0, *(ratios - 1) / 2])  # levels share their first corner


READER = Reader(read, check_orientation)
