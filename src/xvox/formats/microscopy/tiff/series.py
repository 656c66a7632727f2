"""Read the images of a TIFF file that has no OME-XML. tifffile groups the pages into series."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.containers.tiff import MAX_PAGES, Directory, explain_damage
from xvox.containers.tiff_source import make_planes
from xvox.formats.calibration import Calibration, to_size
from xvox.formats.extension import MAX_NUMBER
from xvox.formats.microscopy.tiff.stack import USE_BIOIO, Stack, make_channel_coords
from xvox.geometry.units import LENGTHS, length_ratio, to_short_name
from xvox.model.extra_coordinates import COLOR
from xvox.model.time import make_regular_time

# The pages of these kinds cannot be read, or ordered, by their TIFF tags alone.
_VENDORS = ("lsm", "ndpi", "ndtiff", "mdgel", "eer", "philips")
_MICROMETRES = {3: 1e4, 4: 1e3, 5: 1.0}  # in each metric ResolutionUnit
_DEFAULT_DPI = (72, 96, 150, 300)

Choices = dict[str, tuple[str, Callable[[], Stack]]]


def list_series(directory: Directory) -> Choices:
    """Map each value of ``image=`` to a description, and to a function that reads its headers."""
    directory.count_pages()
    with explain_damage(directory.location):
        tiff = directory.open_tiff()
        kinds = {*tiff.flags, *directory.first.flags}
    if vendor := next((kind for kind in _VENDORS if kind in kinds), None):
        raise ValueError(f"it is a vendor's kind of TIFF ({vendor.upper()}). {USE_BIOIO}")
    with explain_damage(directory.location):
        found = tiff.series
        # tifffile makes a series of each plane that was written by a call of its own.
        if len(found) > 1 and all(
            s.kind == "shaped" and s.shape == s.keyframe.shape for s in found
        ):
            found = directory.open_tiff(is_shaped=False).series
        if tiff.is_imagej and found[0].kind not in ("imagej", "shaped"):
            raise ValueError("it lacks planes that its ImageJ description lists")
        found = [series for series in found if not series.keyframe.is_subifd]
        found = [series for series in found if not series.keyframe.is_reduced] or found
        return {
            str(number): (
                f"{series.dtype} {series.shape}, from page {series.keyframe.index}",
                partial(_read_series, directory, series),
            )
            for number, series in enumerate(found)
        }


def _read_series(directory: Directory, series: Any) -> Stack:
    page = directory.read_page(series.keyframe.index)
    axes, shape = _split_axes(series, page.shape)
    with explain_damage(directory.location):
        planes = _list_planes(series, shape)
        levels = [level for level in series.levels[1:] if not level.keyframe.is_subifd]
        coarser = tuple(_list_planes(level, shape) for level in levels)
        imagej = series.parent.imagej_metadata or {}
        calibration = _read_calibration(series.keyframe, imagej)
        coords = _read_imagej_coords(imagej, dict(zip(axes, (*shape, *page.shape), strict=True)))
    numbers = planes[..., 1].ravel()
    if series.kind == "generic" and len(set(steps := np.diff(numbers))) > 1:
        odd = int(numbers[steps.argmax()]) + 1
        raise ValueError(
            f"its page {odd}, {directory.read_page(odd).describe()}, interrupts a stack of "
            f"{page.describe()} planes. Export the stack again."
        )
    notes: tuple[str, ...] = ("has ImageJ's calibration of values, which is not applied.",) * (
        "cf" in imagej
    )
    if ".ome." in directory.location.name.lower():
        notes += ("has no OME-XML, so its channels and times may be mixed along k.",)
    return Stack((directory.location,), planes, axes, calibration, coords, coarser, notes)


def _split_axes(series: Any, page: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Return the letters of all axes, and the sizes of those that run across pages."""
    named = [pair for pair in zip(series.axes, series.shape, strict=True) if pair[1] != 1]
    inner = [size for size in page if size > 1]
    outer = named[: len(named) - len(inner)]
    if [size for _, size in named[len(outer) :]] != inner:
        raise ValueError(f"its shape {series.shape} is not a stack of its pages. {USE_BIOIO}")
    letters = iter(letter for letter, _ in named[len(outer) :])
    own = [next(letters) if size > 1 else "" for size in page]
    if {"Y", "X"} <= set(series.axes):
        defaults = "SQ" + "".join("Q" if letter in own else letter for letter in "YX") + "S"
        own = [letter or default for letter, default in zip(own, defaults, strict=True)]
    else:
        own = [own[0] or "S", own[1] or "Q", "Y", "X", own[4] or "S"]
    return "".join([*(letter for letter, _ in outer), *own]), tuple(size for _, size in outer)


def _list_planes(series: Any, shape: tuple[int, ...]) -> NDArray[np.int64]:
    first, count = series.keyframe, math.prod(shape)
    if not 0 < count <= MAX_PAGES:
        raise ValueError(f"it lists {count} planes, and the limit is {MAX_PAGES}")
    # ImageJ gives a large stack one page, which all planes follow.
    if series.is_truncated or (series.kind == "imagej" and series.dataoffset is not None):
        if first.dataoffsets[0] + count * first.nbytes > series.parent.filehandle.size:
            raise ValueError("it is cut short")
        return make_planes(0, first.index, np.arange(count).reshape(shape) * first.nbytes)
    if len(series) != count or (series.dataoffset is None and None in list(series)):
        raise ValueError(f"its description lists {count} planes, which it does not have")
    if series.kind == "shaped" and series.dataoffset is not None:
        return make_planes(0, first.index + np.arange(count).reshape(shape))
    return make_planes(0, np.reshape([page.index for page in series], shape))


def _read_calibration(tags: Any, imagej: dict[str, Any]) -> Calibration:
    ratios = [tags.tags.valueof(name, (0, 1)) for name in ("YResolution", "XResolution")]
    sizes = [to_size(ratio[0] and ratio[1] / ratio[0]) for ratio in ratios]
    if "unit" in imagej:
        return _read_imagej_calibration([to_size(imagej.get("spacing")), *sizes], imagej)
    # Programs fill in a resolution for print, mostly in inches, whatever the picture shows.
    factor = _MICROMETRES.get(tags.resolutionunit)
    if (
        factor
        and sizes[1] not in (None, 1)
        and round(25400 / factor / sizes[1]) not in _DEFAULT_DPI
    ):
        return Calibration((None, *(size and size * factor for size in sizes)), "um")
    if imagej and ("spacing" in imagej or sizes != [1, 1]) and tags.resolutionunit == 1:
        return Calibration((to_size(imagej.get("spacing")), *sizes))
    return Calibration()


def _read_imagej_calibration(sizes: list[float | None], imagej: dict[str, Any]) -> Calibration:
    names = [_parse_unit(imagej.get(key, imagej["unit"])) for key in ("zunit", "yunit", "unit")]
    units = names[-1]
    if units in ("", "pixel", "pixels", "inch"):  # ImageJ takes inches from a resolution for print.
        return Calibration()
    for axis, (name, size) in enumerate(zip(names, sizes, strict=True)):
        if size and name != units:
            sizes[axis] = size * length_ratio(name, units) if {name, units} <= {*LENGTHS} else None
    # ImageJ's origin is the pixel at which the world's zero lies.
    zeros = [float(imagej.get(f"{axis}origin", 0)) for axis in "zyx"]
    if not all(abs(zero) < MAX_NUMBER for zero in zeros):
        raise ValueError(f"its origin is {zeros}")
    return Calibration(tuple(sizes), units, zero=zeros)


def _parse_unit(text: object) -> str:
    """ImageJ writes what is not ASCII as Java's escapes."""
    plain = str(text).replace("\\u00B5", "u").replace("\\u00b5", "u").replace("\\u03BC", "u")
    is_angstrom = plain in ("\\u00C5", "\\u212B", "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}")
    return "angstrom" if is_angstrom else to_short_name(plain)


def _read_imagej_coords(
    imagej: dict[str, Any], sizes: dict[str, int]
) -> dict[Hashable, xr.Variable]:
    found, count = {}, sizes.get("C", 0)
    tables, labels = imagej.get("LUTs"), imagej.get("Labels")
    if count > 1 and isinstance(tables, list) and len(tables) == count:
        found[COLOR] = [f"#{bytes(table[:, -1]).hex().upper()}" for table in tables]
    # Each plane has a label. They name channels if they repeat for each slice and frame.
    names = labels[:count] if count > 1 and isinstance(labels, list) else []
    if names and len(set(names)) == count and labels == names * (len(labels or ()) // count):
        found["channel"] = names
    coords = make_channel_coords(found)
    if "T" in sizes and (step := to_size(imagej.get("finterval"))):
        coords["time"] = make_regular_time(
            sizes["T"], 0, step, _parse_unit(imagej.get("tunit", "s"))
        )
    return coords
