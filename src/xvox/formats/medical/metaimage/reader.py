"""Open a MetaImage, and place it as ITK does: in LPS, which is converted to RAS."""

import json
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.base import (
    ImageDescriptor,
    Reader,
    derive_report,
    report_no_anatomy,
    require_no_image,
)
from xvox.formats.directions import BETWEEN_LPS_AND_RAS, make_stored_coordinate
from xvox.formats.extension import frame_from_json, join_remarks
from xvox.formats.medical.metaimage.header import Header, read_header
from xvox.formats.medical.metaimage.source import open_voxels
from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, compose, reverse_axes, unit_columns
from xvox.geometry.units import LENGTHS, to_short_name
from xvox.model.frame import WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.time import make_regular_time
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, Finding, OrientationReport
from xvox.orientation.vocabulary import RAS
from xvox.storage.location import Location

# Each has several names, which are listed in the order in which ITK prefers them.
_ORIGIN = ("ElementOrigin", "ImagePosition", "Origin", "Position", "Offset")
_DIRECTIONS = ("ElementDirection", "TransformMatrix", "Rotation", "Orientation")
_SPACING = ("ElementSpacing", "ElementSize")

_MODALITIES = {f"MET_MOD_{name}": name for name in ("CT", "MR", "NM", "US")}
# AnatomicalOrientation names the side that each axis comes from. These are directions in LPS.
_LETTERS = dict(zip("RAILPS", np.vstack([np.eye(3), -np.eye(3)]), strict=True))
_MIN_AGREEMENT = 0.3  # A very oblique axis may get a letter from which it is over 60° away.

_PLANE = report_no_anatomy("A MetaImage of two dimensions does not say how its plane lies.")
_ASSUMED = Finding(
    "orientation-assumed",
    None,
    "The header has no position or direction, or those that ITK gives to an image without any. "
    "It was taken for LPS. Check against a known landmark, and use da.vox.set_orientation.",
)


def read(location: Location, image: str | None) -> ImageDescriptor:
    require_no_image(image, "a MetaImage")
    header = read_header(location)
    remarks = _parse_remarks(header, location)
    affine, frame = _read_geometry(header, remarks, location)
    stored = open_voxels(location, header)
    *sizes, channels = stored.shape
    axes: list[int | None] = [None, 0, 1] if len(sizes) == 2 else list(range(len(sizes)))
    dims = list(VOXEL_DIMS)
    coords: dict[Hashable, xr.Variable] = {}
    if channels > 1:
        axes.insert(-3, len(sizes))
        dims.insert(0, "channel")
    if len(sizes) == 4:
        linear, origin = _read_placement(header)
        coords["time"] = _make_time(sizes[0], linear, origin)
        dims.insert(0, "time")
    if channels == 3 and stored.dtype.kind == "f" and remarks.get("components", True):
        to_world = BETWEEN_LPS_AND_RAS if any(frame.terms) else None
        coords["channel"] = make_stored_coordinate("channel", "vector", 3, stored.dtype, to_world)
    _warn_of_scaling(header, location)
    attrs: dict[Hashable, Any] = {}
    if modality := _MODALITIES.get(header.fields.get("Modality", "")):
        attrs["modality"] = modality
    if isinstance(table := remarks.get(LABEL_ATTRIBUTE), dict):
        attrs[LABEL_ATTRIBUTE] = table
    return ImageDescriptor(
        StoredPyramid((StoredLevel(RearrangedSource(stored, tuple(axes)), affine),)),
        tuple(dims),
        frame,
        coords,
        re.sub(r"\.mh[ad]$", "", location.name, flags=re.IGNORECASE),
        attrs=attrs,
        is_intensities=bool(remarks.get("intensities", modality)),
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "a MetaImage")
    header = read_header(location)
    return derive_report(*_read_geometry(header, _parse_remarks(header, location), location))


def _read_placement(header: Header) -> tuple[Floats, Floats]:
    """Return the steps of x, y, z and t as columns, and the origin."""
    count, linear, origin = len(header.sizes), np.eye(4), np.zeros(4)
    if (directions := header.get_numbers(count**2, *_DIRECTIONS)) is not None:
        linear[:count, :count] = directions.reshape(count, count).T
    if (steps := header.get_numbers(count, *_SPACING)) is not None:
        linear[:, :count] *= steps
    if (stated := header.get_numbers(count, *_ORIGIN)) is not None:
        origin[:count] = stated
    if linear[3, :3].any() or linear[:3, 3].any():
        raise ValueError("its fourth axis is mixed with space. Correct its TransformMatrix.")
    return linear, origin


def _make_time(count: int, linear: Floats, origin: Floats) -> xr.Variable:
    start, step = float(origin[3]), float(linear[3, 3])
    if not step > 1e-14 * (abs(start) + abs(step) * count):
        raise ValueError(f"its fourth axis, time, has the step {step}. Correct its ElementSpacing.")
    return make_regular_time(count, start, step, None)


def _read_geometry(
    header: Header, remarks: dict[str, Any], location: Location
) -> tuple[Floats, WorldFrame]:
    linear, origin = _read_placement(header)
    with np.errstate(all="ignore"):
        lps = as_affine(compose(linear[:3, :3], origin[:3]), "the matrix of its spacing and axes")
    units: str | None = to_short_name(header.fields.get("DistanceUnits", ""))
    if units not in LENGTHS:
        units = "mm" if header.fields.keys() & _SPACING else None
    if len(header.sizes) == 2:
        evidence = Evidence(str(location), "metaimage", warnings=(_PLANE,))
        return reverse_axes(lps), WorldFrame(units, evidence=evidence)
    directions = unit_columns(lps)
    is_unset = not origin[:3].any() and (directions == np.eye(3)).all()
    has_no_axes = not header.fields.keys() & _DIRECTIONS
    findings = _check_letters(header, directions) or (_ASSUMED,) * bool(is_unset or has_no_axes)
    evidence = Evidence(str(location), "metaimage", warnings=findings)
    affine = compose(BETWEEN_LPS_AND_RAS, 0) @ reverse_axes(lps) + 0.0
    return affine, WorldFrame(units, RAS, evidence.with_doubts(remarks.get("doubts", ())))


def _check_letters(header: Header, directions: Floats) -> tuple[Finding, ...]:
    """ITK writes AnatomicalOrientation, but never reads it. Other programs do."""
    letters = header.fields.get("AnatomicalOrientation", "")[:3]
    return tuple(
        Finding(
            "orientation-contradicts-affine",
            dim,
            f"AnatomicalOrientation is {letters!r}, but the matrix gives axis {dim} another "
            "direction. The matrix is followed, as in ITK. Check against a known landmark.",
        )
        for dim, letter, direction in zip("ijk", letters, directions.T, strict=False)
        if letter in _LETTERS and _LETTERS[letter] @ direction < _MIN_AGREEMENT
    )


def _warn_of_scaling(header: Header, location: Location) -> None:
    for name, plain in (("Slope", 1), ("Offset", 0)):
        stated = header.get_numbers(1, key := f"ElementToIntensityFunction{name}")
        if stated is not None and stated[0] != plain:
            warn(f"{location} has the {key} {stated[0]:g}. As in ITK, it is not applied.")


def _parse_remarks(header: Header, location: Location) -> dict[str, Any]:
    """Return what `to_sitk` noted in the image that ITK then saved: labels, and any doubts."""
    try:
        remarks = dict(json.loads(join_remarks(header.fields) or "{}"))
        frame = frame_from_json({**remarks, "units": None, "orientation": {}})
    except (RecursionError, TypeError, ValueError) as error:
        warn(
            f"{location} has damaged remarks of xvox ({error}), so its labels and doubts are lost."
        )
        return {}
    return remarks | {"doubts": frame.evidence.doubts}


READER = Reader(read, check_orientation)
