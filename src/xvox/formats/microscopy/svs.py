"""Read Aperio SVS slides: find the levels and the pixel size among the pages of the TIFF file."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from xvox.containers.tiff import Page, explain_damage, open_directory
from xvox.containers.tiff_source import TiffSource, make_planes, map_to_finest
from xvox.errors import require_extra, warn
from xvox.formats.base import (
    ImageDescriptor,
    Reader,
    derive_report,
    report_no_anatomy,
    require_no_image,
)
from xvox.geometry.affines import VOXEL_DIMS, make_scaling
from xvox.model.frame import WorldFrame
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Location

_MAX_PAGES = 1024
_NO_ANATOMY = report_no_anatomy("A slide does not record how its section lay in the body.")


def read(location: Location, image: str | None) -> ImageDescriptor:
    require_no_image(image, "a slide")
    description, pages = _read_pages(location)
    sources = _find_levels(location, pages)
    first = pages[0]
    micrometres = _parse_number(description, "MPP")
    if micrometres is None:
        warn(f"{location} states no usable MPP, so its pixel size is unknown. The spacing is 1.")
    pixel, units = (1.0, None) if micrometres is None else (micrometres / 1000, "mm")
    samples = first.shape[4]
    others = {dim: n for dim, n in {"focus": 0, "channel": 5}.items() if sources[0].shape[n] > 1}
    levels = tuple(
        StoredLevel(
            RearrangedSource(source, (*others.values(), None, 3, 4)),
            make_scaling([pixel] * 3, 0) @ map_to_finest(first.shape[2:4], source.shape[3:5]),
        )
        for source in sources
    )
    coords: dict[Hashable, xr.Variable] = {}
    if samples > 1:
        coords["channel"] = xr.Variable("channel", list("RGBA"[:samples]))
    magnification = _parse_number(description, "AppMag")
    attrs: dict[Hashable, Any] = {"magnification": magnification} if magnification else {}
    name = re.sub(r"\.svs$", "", location.name, flags=re.IGNORECASE)
    frame = _make_frame(location, units)
    dims = (*others, *VOXEL_DIMS)
    return ImageDescriptor(
        StoredPyramid(levels), dims, frame, coords, name, {}, attrs, is_intensities=True
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "a slide")
    units = None if _parse_number(_read_pages(location)[0], "MPP") is None else "mm"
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


def _read_pages(location: Location) -> tuple[str, dict[int, Page]]:
    """Return the description and the tiled pages. Thumbnail, label and overview are not tiled."""
    with require_extra("slides", location):
        import imagecodecs  # noqa: F401
    directory = open_directory(location)
    found = list(map(directory.read_tags, range(directory.count_pages(_MAX_PAGES))))
    if not (found[0].is_tiled and str(found[0].description).startswith("Aperio")):
        raise ValueError("its first image is not tiled, or not marked as Aperio's. Copy it again.")
    with explain_damage(location):
        numbers = [
            n for n, tags in enumerate(found) if tags.is_tiled and not (n and tags.is_reduced)
        ]
    pages = {number: directory.read_page(number) for number in numbers}
    for page in pages.values():
        if page.shape[:2] != (1, 1) or page.shape[4] not in (1, 3, 4):
            raise ValueError(f"an image is {page.describe()}, not a grey or colour plane.")
    return found[0].description, pages


def _find_levels(location: Location, pages: dict[int, Page]) -> list[TiffSource]:
    """Return the levels, finest first. Pages of one size are the focal planes of a level."""
    first, finest = pages[0], pages[0].shape[2:]
    # A tile that is not stored is bare glass, so it is white if the slide is in colour.
    fill = 255 if first.dtype == np.uint8 and finest[2] > 1 else 0
    by_shape, levels = defaultdict(list), list[TiffSource]()
    for number, page in pages.items():
        by_shape[page.shape[2:]].append(number)
    for shape in sorted(by_shape, key=lambda shape: (shape != finest, -math.prod(shape))):
        planes = [pages[number] for number in by_shape[shape]]
        kinds = {(len(planes), plane.dtype, shape[2], plane.tile) for plane in planes}
        is_consistent = kinds == {(len(by_shape[finest]), first.dtype, finest[2], planes[0].tile)}
        if shape == finest and not is_consistent:
            raise ValueError("its focal planes differ in their type or tiles. Export it again.")
        if not is_consistent or shape[0] > finest[0] or shape[1] > finest[1]:
            warn(f"{location}: the image of {shape} is not a level of the first. It is left out.")
            continue
        if absent := sum(int((plane.extents[..., 1] == 0).sum()) for plane in planes):
            warn(f"{location} stores nothing for {absent} tiles of {shape}; they read as {fill}.")
        levels.append(
            TiffSource.from_planes((location,), make_planes(0, by_shape[shape]), fill=fill)
        )
    return levels


READER = Reader(read, check_orientation)
