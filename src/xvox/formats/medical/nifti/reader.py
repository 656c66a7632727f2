"""The reader contract for NIfTI."""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats import directions
from xvox.formats.base import ImageDescriptor, Reader, derived_report, require_no_image
from xvox.formats.extension import KEY, Extension
from xvox.formats.medical.nifti import sidecar as sidecars
from xvox.formats.medical.nifti.companions import read_asl_context, read_gradients
from xvox.formats.medical.nifti.header import (
    FORMS,
    open_voxels,
    read_geometry,
    read_header,
    shape_of,
    spaces_of,
    stem_of,
    warn_if_mirrored,
    window_of,
)
from xvox.formats.medical.nifti.metadata import (
    FIFTH,
    INTENT,
    Extensions,
    coordinate_of,
    read_extensions,
    read_intent_attrs,
    read_text_attrs,
    states_intensities,
    world_to_stored,
)
from xvox.formats.medical.nifti.sidecar import take_list_coordinates
from xvox.formats.medical.nifti.timing import FRAME_DURATION, FourthAxis, take_coordinates
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine
from xvox.model.frame import ATTRIBUTE, Space, WorldFrame
from xvox.model.meaning import LABEL_MARK
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Finding, OrientationReport
from xvox.storage.location import Location

_COLOUR_TYPES = (128, 2304)
_NO_ANATOMY = Finding(
    "orientation-absent",
    None,
    "The sidecar says that the anatomy was unknown when this file was written. If you know it, "
    "state it with da.vox.set_orientation.",
)


def read(
    location: Location,
    image: str | None,
    *,
    coordinate_affine: str = "auto",
    sidecar: bool = True,
) -> ImageDescriptor:
    require_no_image(image, "a NIfTI file")
    if sidecar not in (True, False):
        raise ValueError(f"sidecar must be true or false, not {sidecar!r}.")
    header = read_header(location)
    affine, frame = read_geometry(header, location, coordinate_affine)
    if coordinate_affine == "auto":
        warn_if_mirrored(frame, location)
    keys = sidecars.read_sidecar(location) if sidecar else {}
    # Our own key has the same spaces, and knows whether they still apply.
    stated = {} if (affines := keys.pop(sidecars.AFFINES, None)) is None or KEY in keys else affines
    ours = _extension(keys.pop(KEY, None), header, location)
    sidecars.drop_bids_twins(keys, {} if ours is None else ours.attrs)
    frame = _frame(frame, ours)
    sizes = sizes_of(header, FourthAxis.of(header).name, ours)
    scaling = float(header["scl_slope"]), float(header["scl_inter"])
    source, parts = open_voxels(location, header, tuple(sizes.values()), *scaling)
    coords = take_coordinates(header, sizes, keys, location)
    coords |= _take_lists(header, sizes, keys, ours)
    if sidecar:
        volumes = next(iter(_volumes(sizes).items()), (None, 1))
        coords |= read_gradients(location, header, affine, *volumes)
        coords |= read_asl_context(location, *volumes)
    dims = _take_names(sizes, keys, coords)
    implied = coordinate_of(header, sizes, source.dtype)
    if FIFTH in (dims if ours is None else ours.dims):
        coords = implied | coords
    if parts:
        dims, coords["channel"] = ("channel", *dims), xr.Variable("channel", list(parts))
    spaces = _stated_spaces(stated, frame) | spaces_of(header, affine, frame)
    pyramid = StoredPyramid((StoredLevel(source, affine),), windows=(window_of(header),))
    name = stem_of(location.name)
    attrs = attrs_of(header, affine, keys, implied, read_extensions(location, header))
    is_measured = states_intensities(header, attrs, source.dtype, name)
    found = ImageDescriptor(
        pyramid, dims, frame, coords, name, spaces, attrs, is_intensities=is_measured
    )
    if ours is not None:
        found = _with_extension(found, ours, location)
    if (dim := directions.find_field_dim(found)) is not None:
        to_stored = world_to_stored(header, found.coords[dim])
        found = directions.mix_components(found, dim, np.linalg.inv(to_stored))
    return found


def _with_extension(found: ImageDescriptor, ours: Extension, location: Location) -> ImageDescriptor:
    affine = found.pyramid.levels[0].index_to_world
    back = ours.voxel_to_world @ np.linalg.inv(affine)
    spaces = {name: Space(space.matrix @ back, space.frame) for name, space in ours.spaces.items()}
    ours = replace(
        ours, voxel_to_world=affine, frame=found.frame, spaces={**spaces, **found.spaces}
    )
    return ours.applied(replace(found, attrs={**found.attrs, **ours.attrs}), location)


def _volumes(sizes: Mapping[str, int]) -> dict[str, int]:
    return {dim: size for dim, size in sizes.items() if dim in ("time", "dim3")}


def _take_lists(
    header: Any, sizes: Mapping[str, int], keys: dict[str, Any], ours: Extension | None
) -> dict[Hashable, xr.Variable]:
    slices = "k" if (stated := header.get_dim_info()[2]) is None else "ijk"[stated]
    kept, attributes = ((), ()) if ours is None else (ours.coords, ours.attrs)
    if FRAME_DURATION in kept and "time" not in sizes:
        for key in sidecars.PET_KEYS:
            keys.pop(key, None)
    along = _volumes(sizes), {slices: sizes[slices]}
    return take_list_coordinates(keys, *along, kept, attributes)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "a NIfTI file")
    header = read_header(location)
    affine, frame = read_geometry(header, location)
    with contextlib.suppress(ValueError):
        frame = _frame(
            frame, _extension(sidecars.read_sidecar(location).get(KEY), header, location)
        )
    return derived_report(affine, frame)


def fingerprint(header: Any) -> list[Any]:
    """What of a header our key in the sidecar depends on."""
    rows = [header[f"srow_{axis}"].tolist() for axis in "xyz"]
    return [list(shape_of(header)), int(header["sform_code"]) > 0, *rows]


def _extension(stored: Any, header: Any, location: Location) -> Extension | None:
    written_with = stored.get("written_with") if isinstance(stored, dict) else None
    ours = Extension.of(stored, written_with, location)
    if ours is None or written_with == fingerprint(header):
        return ours
    warn(
        f"{location} has another shape or sform than its sidecar was written for, so the spaces, "
        f"terms and names that xvox kept there are ignored. Remove the key {KEY!r} from it."
    )
    return None


def _frame(frame: WorldFrame, ours: Extension | None) -> WorldFrame:
    if ours is None:
        return frame
    evidence = frame.evidence.with_doubts(ours.frame.evidence.doubts)
    if any(frame.terms) and not any(ours.frame.terms):
        evidence = replace(evidence, warnings=(*evidence.warnings, _NO_ANATOMY))
    return WorldFrame(frame.units or ours.frame.units, ours.frame.terms, evidence)


def sizes_of(header: Any, fourth: str, ours: Extension | None = None) -> dict[str, int]:
    """Axes in C order. Writers pad ``dim`` with ones, so only named axes keep a length of 1."""
    if ours is not None and fourth not in ours.dims:
        fourth = "dim3"  # volumes that are no times
    names, shape = ("i", "j", "k", fourth, "dim4", "dim5", "dim6"), shape_of(header)
    sizes = dict(zip(names, (*shape, *(1,) * (3 - len(shape))), strict=False))
    named = set(VOXEL_DIMS if ours is None else names)
    if ours and len(ours.dims) - (int(header["datatype"]) in _COLOUR_TYPES) < len(shape) - 3:
        named.remove(fourth)
    return {dim: n for dim, n in reversed(sizes.items()) if n > 1 or dim in named}


def _take_names(
    sizes: Mapping[str, int], keys: dict[str, Any], coords: dict[Hashable, xr.Variable]
) -> tuple[str, ...]:
    """ConfUSIus names the further axes, and lists their coordinates."""
    names = {dim: dim for dim in sizes}
    for dim in ("dim4", "dim5", "dim6"):
        name, values, attrs = (
            keys.pop(f"ConfUSIus{dim.title()}{part}", None)
            for part in ("Name", "Coordinates", "Attrs")
        )
        if dim not in sizes:
            continue
        name = names[dim] = dim if name is None else name
        reserved = [*WORLD_AXES, "time", "pose", *(names[one] for one in names if one != dim)]
        fits = values is None or np.shape(values) == (sizes[dim],)
        if not (isinstance(name, str) and isinstance(attrs, dict | None) and fits) or (
            name in reserved
        ):
            raise ValueError(
                f"its sidecar's ConfUSIus{dim.title()} keys do not fit an axis of {sizes[dim]} "
                "with a name of its own. Correct them, or pass sidecar=False."
            )
        if values is not None:
            coords[name] = xr.Variable(name, values, attrs)
    return tuple(names.values())


def _stated_spaces(stated: Any, frame: WorldFrame) -> dict[str, Space]:
    try:
        return {
            name: Space(as_affine(np.reshape(matrix, (4, 4)), name), WorldFrame(frame.units))
            for name, matrix in stated.items()
        }
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(
            f"its sidecar's {sidecars.AFFINES} are not 4x4 matrices by name ({error}). "
            "Correct them, or pass sidecar=False."
        ) from error


def attrs_of(
    header: Any,
    affine: Floats,
    keys: Mapping[str, Any],
    coords: Mapping[Hashable, xr.Variable],
    extensions: Extensions,
) -> dict[Hashable, Any]:
    attrs = read_text_attrs(header, affine, extensions) | sidecars.convert_to_attrs(
        {key: keys[key] for key in keys if key not in (ATTRIBUTE, LABEL_MARK, INTENT)}
    )
    codes = {f"{form}_code": int(header[f"{form}_code"]) for form in FORMS}
    attrs.update({name: code for name, code in codes.items() if code > 0})
    return attrs | read_intent_attrs(header, affine, coords.get(FIFTH))


READER = Reader(read, check_orientation)
