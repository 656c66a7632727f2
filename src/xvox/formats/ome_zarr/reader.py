"""The reader contract for OME-Zarr."""

import math
import re
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.contract import Image
from xvox.formats.ome_zarr.extension import Extension, read_extension
from xvox.formats.ome_zarr.group import Group, image_group, require_known_version
from xvox.formats.ome_zarr.multiscale import Multiscale
from xvox.formats.ome_zarr.source import ZarrSource
from xvox.geometry.affines import VOXEL_DIMS
from xvox.geometry.window import Window
from xvox.model.frame import WorldFrame
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.model.timing import regular_time
from xvox.orientation.report import Evidence, Finding, OrientationReport, make_report
from xvox.orientation.rules import DeclaredAxes, check_declared_axes
from xvox.storage.location import Location


def read(location: Location, image: str | None) -> Image:
    group = image_group(location, image)
    if group is None:
        raise _not_found(location, image)
    if fault := _missing_multiscales(group):
        raise ValueError(fault.message)
    entry = group.ome["multiscales"][0]
    multiscale = Multiscale.parse(entry)
    units, unit_factors = multiscale.common_unit(str(location))
    ndim, flat = len(multiscale.others) + len(multiscale.space), len(multiscale.space) == 2
    levels = tuple(
        StoredLevel(
            ZarrSource(group, dataset.path, ndim, flat),
            multiscale.index_to_world(dataset, unit_factors),
        )
        for dataset in multiscale.datasets
    )
    finest = max(range(len(levels)), key=lambda n: math.prod(levels[n].source.shape[-3:]))
    if finest:
        warn(f"{location} lists a coarse level first. Its finest opens with level={finest}.")
    dims, frame = multiscale.dims, _frame(location, group, multiscale, units)
    pyramid = StoredPyramid(levels, **_windows(group, dims, levels[0].source.shape))
    coords = _coords(group, multiscale, levels[0].source.shape)
    found = Image(pyramid, dims, frame, coords, re.sub(r"(\.ome)?\.zarr$", "", location.name))
    extension = read_extension(group, entry)
    return found if extension is None else _extended(found, extension)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    group = image_group(location, image)
    if group is None and (image is not None or not location.is_local):
        raise _not_found(location, image)
    fault = _missing_multiscales(group)
    declared = _declared(group) if group and not fault else DeclaredAxes()
    if fault:
        declared.violations.append(fault)
    return make_report(declared.terms, _evidence(location, declared), ())


def _not_found(location: Location, image: str | None) -> FileNotFoundError:
    return FileNotFoundError(
        f"{location if image is None else location.child(image)} is not an OME-Zarr image: "
        "it has neither zarr.json nor .zattrs. Check the path."
    )


def _missing_multiscales(group: Group | None) -> Finding | None:
    if group is None or "multiscales" not in group.ome:
        message = "It has no 'multiscales' metadata. Give the path of an OME-Zarr image."
        return Finding("no-metadata", None, message)
    require_known_version(group)
    if not (isinstance(group.ome["multiscales"], list) and group.ome["multiscales"]):
        return Finding("no-multiscales", None, "Its 'multiscales' lists no image. Correct it.")
    return None


def _declared(group: Group) -> DeclaredAxes:
    """The findings of every entry of ``multiscales``, with the terms of the first."""
    checked = []
    for entry in group.ome["multiscales"]:
        axes = entry.get("axes") if isinstance(entry, dict) else None
        if isinstance(axes, list) and all(isinstance(axis, dict) for axis in axes):
            checked.append(check_declared_axes(axes))
        else:
            fault = Finding("no-axes", None, "A 'multiscales' entry has no list of axes. Add it.")
            checked.append(DeclaredAxes(violations=[fault]))
    return DeclaredAxes(
        checked[0].terms,
        [found for one in checked for found in one.violations],
        [found for one in checked for found in one.warnings],
    )


def _evidence(location: Location, declared: DeclaredAxes) -> Evidence:
    violations, warnings = tuple(declared.violations), tuple(declared.warnings)
    return Evidence(str(location), "ome-zarr", True, violations, warnings)


def _frame(
    location: Location, group: Group, multiscale: Multiscale, units: str | None
) -> WorldFrame:
    declared = _declared(group)
    terms: list[str | None] = [None, None, None]
    if declared.violations:
        codes = ", ".join(dict.fromkeys(found.code for found in declared.violations))
        warn(
            f"{location} has an invalid orientation ({codes}), so its anatomy is taken as "
            "unknown. da.vox.validate_orientation() says what to correct."
        )
    else:
        for row, axis in zip(multiscale.world_rows[::-1], multiscale.space[::-1], strict=False):
            terms[row] = declared.terms.get(axis.name)
    return WorldFrame(units, tuple(terms), _evidence(location, declared))


def _coords(group: Group, multiscale: Multiscale, shape: tuple[int, ...]) -> dict[Hashable, Any]:
    coords: dict[Hashable, Any] = {}
    dims, finest = multiscale.dims, multiscale.datasets[0]
    if "time" in dims:
        axis = dims.index("time")
        start, step = float(finest.translation[axis]), float(finest.scale[axis])
        unit = multiscale.others[axis].unit
        if step <= 0:
            warn(f"{group.location} has a time step of {step:g}, so time counts volumes instead.")
            start, step, unit = 0.0, 1.0, None
        coords["time"] = regular_time(shape[axis], start, step, unit)
    labels = [channel.get("label") for channel in _channels(group)]
    named = all(isinstance(label, str) for label in labels) and len(set(labels)) == len(labels)
    if named and "channel" in dims and len(labels) == shape[dims.index("channel")]:
        coords["channel"] = labels
    return coords


def _channels(group: Group) -> list[dict[str, Any]]:
    omero = group.ome.get("omero")
    channels = omero.get("channels") if isinstance(omero, dict) else None
    if not isinstance(channels, list):
        return []
    return [channel if isinstance(channel, dict) else {} for channel in channels]


def _windows(group: Group, dims: tuple[str, ...], shape: tuple[int, ...]) -> dict[str, Any]:
    axis = dims.index("channel") if "channel" in dims else None
    stated = [channel.get("window") for channel in _channels(group)]
    if len(stated) != (1 if axis is None else shape[axis]):
        return {}
    return {
        "windows": tuple(_window(one, "start", "end") for one in stated),
        "ranges": tuple(_window(one, "min", "max") for one in stated),
        "window_axis": axis,
    }


def _window(stated: Any, *keys: str) -> Window | None:
    ends = [stated.get(key) for key in keys] if isinstance(stated, dict) else []
    numbers = [end for end in ends if isinstance(end, int | float) and math.isfinite(end)]
    return Window.between(*numbers) if len(numbers) == 2 and numbers[0] < numbers[1] else None


def _extended(image: Image, extension: Extension) -> Image:
    levels = image.pyramid.levels
    to_world = extension.voxel_to_world @ np.linalg.inv(levels[0].index_to_world)
    placed = (
        replace(levels[0], index_to_world=extension.voxel_to_world),
        *(replace(level, index_to_world=to_world @ level.index_to_world) for level in levels[1:]),
    )
    coords: dict[Hashable, Any] = {
        dim: xr.Variable(dim, coord["values"], coord["attrs"])
        for dim, coord in extension.coords.items()
        if coord["values"] is not None
    }
    return Image(
        replace(image.pyramid, levels=placed),
        (*extension.coords, *VOXEL_DIMS),
        replace(image.frame, terms=extension.terms),
        coords,
        image.name,
        extension.spaces,
    )
