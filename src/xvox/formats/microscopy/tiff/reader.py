"""Open an image in TIFF files: choose it, name its axes, find its levels and place it."""

import re
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import xarray as xr
from tifffile import TIFF

from xvox.containers.tiff import open_directory
from xvox.containers.tiff_source import ABSENT, FILL_REMEDY, TiffSource, map_to_finest
from xvox.errors import warn
from xvox.formats.base import (
    ImageDescriptor,
    Reader,
    derive_report,
    is_pattern,
    report_no_anatomy,
    select_image,
)
from xvox.formats.calibration import Calibration, Spacing, calibrate
from xvox.formats.extension import Extension
from xvox.formats.microscopy.tiff.folder import (
    is_tiff_name,
    list_file_images,
    list_folder_images,
    match_names,
    refuse_other_formats,
)
from xvox.formats.microscopy.tiff.series import Choices
from xvox.formats.microscopy.tiff.stack import Stack
from xvox.geometry.affines import VOXEL_DIMS, column_norms, make_scaling, unit_columns
from xvox.model.frame import WorldFrame
from xvox.model.time import make_regular_time
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.storage.location import Location

_NO_ANATOMY = report_no_anatomy("TIFF does not record how the sample lay in the body.")
_DIMS = {"T": "time", "C": "channel", "Z": "k", "Y": "j", "X": "i"}
_MAX_LEVELS = 32


def read(
    location: Location,
    image: str | None,
    *,
    spacing: Spacing = None,
    units: str | None = None,
    fill_missing: bool = False,
) -> ImageDescriptor:
    stack, sources = _open_stack(location, image, fill_missing)
    file, number, _ = stack.planes[stack.planes[..., 0] != ABSENT][0].tolist()
    directory = open_directory(stack.files[file])
    axes, coords = _name_axes(stack, sources[0].shape, directory.read_page(number).is_color)
    for note in stack.notes:
        warn(f"{location} {note}")
    if (turn := directory.orientation) != 1:
        warn(f"{location} has the Orientation tag {turn}, which is not applied to its rows.")
    order = tuple(axes.values())
    shape = RearrangedSource(sources[0], order).shape
    affine, unit = make_scaling((1, 1, 1), 0), None
    if stack.extension is None:
        affine, unit = calibrate(stack.calibration, shape[-3], spacing, units, location)
    # Levels have fewer rows and columns than the pages, so those must be j and i.
    is_flat = order[-2:] == (len(stack.axes) - 3, len(stack.axes) - 2)
    levels = tuple(
        StoredLevel(
            RearrangedSource(source, order),
            affine @ map_to_finest(sources[0].shape[-3:-1], source.shape[-3:-1]),
        )
        for source in (sources if is_flat else sources[:1])
    )
    named = location.parent if is_pattern(location) else location
    name = re.sub(r"(?i)(\.companion)?(\.ome)?(\.tiff?|\.btf|\.tf[28])?$", "", named.name)
    frame = _make_frame(location, WorldFrame(unit))
    found = ImageDescriptor(
        StoredPyramid(levels), tuple(axes), frame, coords, name, files=stack.files
    )
    if stack.extension is None:
        return found
    ours = _restate(stack.extension, spacing, units)
    return replace(
        ours.apply(replace(found, coords={}), location), frame=_make_frame(location, ours.frame)
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    stack, sources = _open_stack(location, image)
    shape = sources[0].shape
    if ours := stack.extension:
        return derive_report(ours.voxel_to_world, _make_frame(location, ours.frame), "zyx")
    k = _name_axes(stack, shape, False)[0]["k"]
    affine, units = stack.calibration.place(1 if k is None else shape[k])
    return derive_report(affine, _make_frame(location, WorldFrame(units)), "zyx")


def list_images(location: Location) -> dict[str, str]:
    return {key: text for key, (text, _) in _list_choices(location).items()}


def _list_choices(location: Location) -> Choices:
    if is_pattern(location):
        if not (names := match_names(location.parent, location.name)):
            raise FileNotFoundError(f"No file matches {location}. Check the pattern.")
        return list_folder_images(location.parent, names, is_whole=False)
    if not location.is_folder:
        return list_file_images(location)
    refuse_other_formats(location)
    if not (names := list(filter(is_tiff_name, location.list_folder().files))):
        raise ValueError("it holds no TIFF file. Check the path.")
    return list_folder_images(location, names, is_whole=True)


def _open_stack(
    location: Location, image: str | None, fill_missing: bool = False
) -> tuple[Stack, list[TiffSource]]:
    """``image`` is an image's number, or the name that only one OME image has."""
    choices = _list_choices(location)
    texts = {key: text for key, (text, _) in choices.items()}
    key = None if image is None else str(image)
    named = [number for number, text in texts.items() if text.rpartition(" (T ")[0] == key]
    _, read_stack = choices[
        select_image(texts, named[0] if len(named) == 1 and key not in texts else key)
    ]
    try:
        stack = read_stack()
        return stack, _open_levels(stack, fill_missing)
    except FileNotFoundError as error:
        raise ValueError(f"one of its files is missing ({error}). Copy that too.") from error


def _open_levels(stack: Stack, fill_missing: bool) -> list[TiffSource]:
    if not fill_missing and len(absent := np.argwhere(stack.planes[..., 0] == ABSENT)):
        first = dict(zip(stack.axes, absent[0].tolist(), strict=False))
        raise ValueError(
            f"it lacks {len(absent)} of its {stack.count} planes, the first at {first}. The "
            f"acquisition may have been stopped. {FILL_REMEDY}."
        )
    fill = 0 if fill_missing else None
    finest = TiffSource.from_planes(stack.files, stack.planes, fill=fill)
    # The last page of each file shows whether it is whole. For a URL, that takes many requests.
    pages = sorted(
        (file, n) for file, n, _ in stack.planes.reshape(-1, 3).tolist() if file != ABSENT
    )
    ends = dict(pages).items() if stack.files[0].is_local else pages[:1]
    count = min(len(finest.read_page(file, number).subpages) for file, number in ends)
    others = [(stack.planes, level + 1) for level in range(min(count, _MAX_LEVELS))]
    sources = [finest]
    for planes, level in others or [(planes, 0) for planes in stack.coarser]:
        source = TiffSource.from_planes(stack.files, planes, level, fill)
        *alike, rows, columns, samples = sources[-1].shape
        is_alike = (*source.shape[:-3], source.shape[-1]) == (*alike, samples)
        is_smaller = source.shape[-3] <= rows and source.shape[-2] <= columns
        if (
            is_alike
            and is_smaller
            and source.dtype == finest.dtype
            and source.shape != sources[-1].shape
        ):
            sources.append(source)
    return sources


def _name_axes(
    stack: Stack, shape: tuple[int, ...], is_color: bool
) -> tuple[dict[str, int | None], dict[Hashable, xr.Variable]]:
    """Return the source's axis for each dimension, ending with k, j and i, and the coordinates."""
    pairs = enumerate(zip(stack.axes, shape, strict=True))
    letters = {axis: letter for axis, (letter, size) in pairs if size > 1 or letter in stack.kept}
    # The pages of a plain stack are taken for depths.
    unknown = [axis for axis, letter in letters.items() if letter in "QI"]
    if unknown and "Z" not in stack.axes:
        letters[unknown[-1]] = "Z"
    axes, coords = dict[str, int | None](), dict(stack.coords)
    for axis, letter in letters.items():
        dim = _DIMS.get(letter) or ("" if letter in "QI" else TIFF.AXES_NAMES.get(letter, ""))
        is_rgb = letter == "S" and is_color and shape[axis] in (3, 4)
        if letter == "S" and "C" not in letters.values():
            dim = "channel"
            coords |= {dim: xr.Variable(dim, list("RGBA"[: shape[axis]]))} if is_rgb else {}
        elif is_rgb:
            dim = "rgba"[: shape[axis]]
        axes[dim if dim and dim not in axes else f"dim_{axis}"] = axis
    if "time" in axes and "time" not in coords:
        coords["time"] = make_regular_time(shape[stack.axes.index("T")], 0.0, 1.0, None)
    spatial = {dim: axes.pop(dim, None) for dim in VOXEL_DIMS}
    return axes | spatial, coords


def _restate(ours: Extension, spacing: Spacing, units: str | None) -> Extension:
    if spacing is None and units is None:
        return ours
    if ours.spaces:
        raise TypeError(f"spacing= and units= would misplace the spaces {list(ours.spaces)}.")
    old = ours.voxel_to_world
    stated = Calibration(
        tuple(column_norms(old)), ours.frame.units, list(old[:3, 3]), unit_columns(old)
    )
    affine, units = stated.override(spacing, units).place(1)
    return replace(ours, voxel_to_world=affine, frame=replace(ours.frame, units=units))


def _make_frame(location: Location, frame: WorldFrame) -> WorldFrame:
    evidence = Evidence(str(location), "tiff", warnings=() if any(frame.terms) else (_NO_ANATOMY,))
    return replace(frame, evidence=evidence.with_doubts(frame.evidence.doubts))


READER = Reader(read, check_orientation, list_images)
