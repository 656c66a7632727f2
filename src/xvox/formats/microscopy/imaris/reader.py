"""Open an Imaris file: find its levels, and read its extent, times and channels."""

import re
from collections.abc import Hashable
from datetime import datetime
from typing import Any

import numpy as np
import xarray as xr

from xvox.containers.checks import check_text, require_sane_shape
from xvox.containers.hdf5 import HDF5_MAGIC, open_hdf5
from xvox.errors import warn
from xvox.formats.base import (
    ImageDescriptor,
    Reader,
    add_level_warnings,
    derive_report,
    report_no_anatomy,
    select_image,
)
from xvox.formats.calibration import Calibration, Spacing, calibrate, to_size
from xvox.formats.microscopy.imaris.source import LevelSource, get_text, open_dataset
from xvox.formats.registry import IMARIS_INFO
from xvox.geometry.affines import VOXEL_DIMS, Floats, make_scaling
from xvox.geometry.units import to_short_name
from xvox.geometry.window import Window
from xvox.model.extra_coordinates import COLOR
from xvox.model.frame import WorldFrame
from xvox.model.time import DURATION, infer_duration, make_regular_time
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Location

_MAX_LEVELS = 64
_MAX_MEMBERS = 2**20
_NO_NAME = "(name not specified)"
_NO_ANATOMY = report_no_anatomy("An Imaris file does not record how its specimen lay.")

Coords = dict[Hashable, xr.Variable]


def read(
    location: Location,
    image: str | None,
    *,
    fill_missing: bool = False,
    spacing: Spacing = None,
    units: str | None = None,
) -> ImageDescriptor:
    _require_hdf5(location)
    stamp = location.stamp()
    with open_hdf5(location) as root:
        name = select_image(_describe_images(root), image)
        info = root.get(name.replace("DataSet", IMARIS_INFO))
        if not hasattr(info, "get"):
            raise ValueError(
                f"its {name} has no {IMARIS_INFO}, so it is unfinished. Export it again."
            )
        sources = _open_levels(root[name], location, stamp, fill_missing)
        times, channels, *shape = sources[0].shape
        stated = _read_extent(info.get("Image"), shape, location)
        groups = [info.get(f"Channel {n}") for n in range(channels)]
        coords = _read_channels(groups, location)
        windows = tuple(map(_read_window, groups))
        if times > 1:
            coords["time"] = _read_times(info.get("TimeInfo"), times, location)
    affine, units = calibrate(stated, shape[0], spacing, units, location)
    # The extent begins at the outer faces of the first voxel.
    affine = affine @ make_scaling((1, 1, 1), [0.5 if size else 0 for size in stated.sizes])
    others = {dim: n for n, dim in enumerate(("time", "channel")) if sources[0].shape[n] > 1}
    levels = []
    for finer, source in zip([sources[0], *sources], sources, strict=False):
        affine = affine @ _map_to_finer(finer.shape[2:], source.shape[2:])
        levels.append(StoredLevel(RearrangedSource(source, (*others.values(), 2, 3, 4)), affine))
    axis = list(others).index("channel") if channels > 1 else None
    return ImageDescriptor(
        StoredPyramid(tuple(levels), windows=windows, window_axis=axis),
        (*others, *VOXEL_DIMS),
        WorldFrame(units, evidence=Evidence(str(location), "imaris", warnings=(_NO_ANATOMY,))),
        coords,
        re.sub(r"\.ims$", "", location.name, flags=re.IGNORECASE),
        is_intensities=True,
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    found = read(location, image)
    levels = found.pyramid.levels
    return derive_report(levels[0].index_to_world, add_level_warnings(found.frame, levels), "zyx")


def list_images(location: Location) -> dict[str, str]:
    _require_hdf5(location)
    with open_hdf5(location) as root:
        return _describe_images(root)


def _require_hdf5(location: Location) -> None:
    with location.open() as file:
        if file.read(len(HDF5_MAGIC)) != HDF5_MAGIC:
            raise ValueError(
                "it is not HDF5, so it is damaged or older than Imaris 5.5. Copy it again, or "
                "convert it with Imaris."
            )


def _describe_images(root: Any) -> dict[str, str]:
    names = [name for name in root if re.fullmatch(r"DataSet\d*", str(name))]
    if not names:
        raise ValueError("it has no group DataSet, so it is not an Imaris image. Export it again.")
    infos = (root.get(f"{name.replace('DataSet', IMARIS_INFO)}/Image") for name in names)
    return {name: repr(get_text(info, "Name")) for name, info in zip(names, infos, strict=True)}


def _count_members(group: Any, kind: str) -> int:
    """Count the members "<kind> 0", "<kind> 1" and so on. A gap among them is an error."""
    if not hasattr(group, "keys") or len(group) > _MAX_MEMBERS:
        raise ValueError(f"it has no {kind}, or over {_MAX_MEMBERS}. Export it again.")
    names = {name for name in group if re.fullmatch(rf"{kind} \d+", str(name))}
    expected = (f"{kind} {n}" for n in range(len(names) or 1))
    if absent := next((name for name in expected if name not in names), None):
        raise ValueError(f"its {group.name} lacks {absent}. It may be unfinished; export it again.")
    return len(names)


def _open_levels(
    group: Any, location: Location, stamp: object, fill_missing: bool
) -> list[LevelSource]:
    sources: list[LevelSource] = []
    for number in range(min(_count_members(group, "ResolutionLevel"), _MAX_LEVELS)):
        level = group[f"ResolutionLevel {number}"]
        try:
            times = _count_members(level, "TimePoint")
            counts = times, _count_members(level["TimePoint 0"], "Channel")
            data, shape = open_dataset(level, 0, 0)
            require_sane_shape((*counts, *shape), "its shape")
            dtype = np.dtype(data.dtype.str).newbyteorder("=")
            if sources and (counts, dtype) != (sources[0].shape[:2], sources[0].dtype):
                raise ValueError("its times, channels or type differ from those of the finest.")
        except ValueError as error:
            if not sources:
                raise
            warn(f"{location}: level {number} and all coarser ones are left out, since {error}")
            break
        chunks = (1, 1, *map(min, data.chunks or (1, *shape[1:]), shape))
        sizes = (*counts, *shape)
        sources.append(LevelSource(location, stamp, level.name, sizes, dtype, chunks, fill_missing))
    return sources


def _map_to_finer(fine: tuple[int, ...], coarse: tuple[int, ...]) -> Floats:
    """Imaris averages pairs of voxels from the first corner on, whether or not one is left over."""
    is_halved = (np.abs(np.divide(fine, 2) - coarse) < 1) & np.not_equal(fine, coarse)
    ratios = np.where(is_halved, 2.0, np.divide(fine, coarse))
    return make_scaling(ratios, (ratios - 1) / 2)


def _parse_numbers(texts: list[str], count: int) -> Floats | None:
    try:
        numbers = np.array(texts, float)
    except ValueError:
        return None
    return numbers if len(numbers) == count and (np.abs(numbers) < 1e100).all() else None


def _read_extent(image: Any, shape: list[int], location: Location) -> Calibration:
    texts = [get_text(image, f"Ext{end}{axis}") for end in ("Min", "Max") for axis in "210"]
    if not any(texts):
        return Calibration()
    if (ends := _parse_numbers(texts, 6)) is None:
        raise ValueError(f"its extent is {texts!r:.200}, not 6 numbers. Correct it in Imaris.")
    stated = _parse_numbers([get_text(image, axis) for axis in "ZYX"], 3)
    if stated is not None and stated.tolist() != shape:
        warn(
            f"{location} stores {shape} voxels, but describes {stated.tolist()}. Its extent is "
            "spread over those that are stored, so check the spacing."
        )
    steps = (ends[3:] - ends[:3]) / shape
    # Some writers spell the micro sign in Latin-1.
    units = to_short_name(check_text(get_text(image, "Unit").replace("\udcb5", "u"), location))
    signs = np.diag(np.where(steps < 0, -1.0, 1.0))
    return Calibration(tuple(map(to_size, abs(steps))), units or None, ends[:3].tolist(), signs)


def _read_channels(groups: list[Any], location: Location) -> Coords:
    """Return the names and colours. Those of a single channel are scalars."""
    coords = Coords()
    names = [check_text(get_text(group, "Name"), location) for group in groups]
    if any(names := ["" if name == _NO_NAME else name for name in names]):
        coords["channel"] = xr.Variable("channel", names)
    if all(colors := list(map(_read_color, groups))):
        coords[COLOR] = xr.Variable("channel", colors)
    return coords if groups[1:] else {name: values[0] for name, values in coords.items()}


def _read_color(group: Any) -> str | None:
    parts = _parse_numbers(get_text(group, "Color").split(), 3)
    if parts is None or get_text(group, "ColorMode") not in ("", "BaseColor"):
        return None
    return "#" + bytes(round(255 * part) for part in parts.clip(0, 1)).hex().upper()


def _read_window(group: Any) -> Window | None:
    ends = _parse_numbers(get_text(group, "ColorRange").split(), 2)
    return Window.between(*ends.tolist()) if ends is not None and ends[0] < ends[1] else None


def _read_times(info: Any, count: int, location: Location) -> xr.Variable:
    """Return seconds since the first timestamp, or else count the volumes."""
    texts = [get_text(info, f"TimePoint{n + 1}") for n in range(count)]
    try:
        stamps = list(map(datetime.fromisoformat, texts))
        seconds = np.array([(stamp - stamps[0]).total_seconds() for stamp in stamps])
    except (TypeError, ValueError):
        seconds = np.zeros(count)
    if not (np.diff(seconds) > 0).all():
        if any(texts):
            warn(f"{location} has no increasing timestamps, so its volumes are counted from 0.")
        return make_regular_time(count, 0.0, 1.0, None)
    attrs = make_regular_time(count, 0.0, 1.0, "s").attrs
    return xr.Variable("time", seconds, attrs | {DURATION: infer_duration(seconds)})


READER = Reader(read, check_orientation, list_images)
