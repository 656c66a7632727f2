"""Open a NIfTI file: combine its header, BIDS sidecar and other companions into one image.

Throughout, ``keys`` is the sidecar's content, from which each step removes what it uses, and
``ours`` is the `Extension` that xvox stored in the sidecar under its own key.
"""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats import directions
from xvox.formats.base import ImageDescriptor, Reader, derive_report, require_no_image
from xvox.formats.extension import KEY, Extension
from xvox.formats.medical.nifti import metadata
from xvox.formats.medical.nifti import sidecar as sidecars
from xvox.formats.medical.nifti.companions import read_asl_context, read_gradients
from xvox.formats.medical.nifti.header import (
    list_forms,
    open_voxels,
    read_geometry,
    read_header,
    read_shape,
    read_spaces,
    read_window,
    strip_ending,
    warn_if_mirrored,
)
from xvox.formats.medical.nifti.timing import Coords, FourthAxis, get_slice_dim, take_coordinates
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine
from xvox.model.frame import ATTRIBUTE, Space, WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.time import FRAME_DURATION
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
    location: Location, image: str | None, *, coordinate_affine: str = "auto", sidecar: bool = True
) -> ImageDescriptor:
    require_no_image(image, "a NIfTI file")
    if sidecar not in (True, False):
        raise ValueError(f"sidecar must be true or false, not {sidecar!r}.")
    header = read_header(location)
    affine, frame = read_geometry(header, location, coordinate_affine)
    if coordinate_affine == "auto":
        warn_if_mirrored(frame, location)
    keys = sidecars.read_sidecar(location) if sidecar else {}
    affines = keys.pop(sidecars.AFFINES, None)
    if affines is None or KEY in keys:
        affines = {}  # xvox's key has the same spaces, and records whether they still apply.
    ours = _parse_extension(keys.pop(KEY, None), header, location)
    sidecars.drop_bids_aliases(keys, {} if ours is None else ours.attrs)
    frame = _merge_frames(frame, ours)
    sizes = read_sizes(header, FourthAxis.from_header(header).name, ours)
    scaling = float(header["scl_slope"]), float(header["scl_inter"])
    source, channels = open_voxels(location, header, tuple(sizes.values()), *scaling)
    coords = take_coordinates(header, sizes, keys, location)
    coords |= _take_lists(header, sizes, keys, ours)
    if sidecar:
        volumes = next(iter(_select_volume_dims(sizes).items()), (None, 1))
        coords |= read_gradients(location, header, affine, *volumes)
        coords |= read_asl_context(location, *volumes)
    dims = _take_names(sizes, keys, coords)
    implied = metadata.read_components(header, sizes, source.dtype)
    if metadata.FIFTH in (dims if ours is None else ours.dims):
        coords = implied | coords
    if channels:
        dims = ("channel", *dims)
        coords["channel"] = xr.Variable("channel", list(channels))
    spaces = _parse_spaces(affines, frame) | read_spaces(header, affine, frame)
    pyramid = StoredPyramid((StoredLevel(source, affine),), windows=(read_window(header),))
    name = strip_ending(location.name)
    attrs = read_attrs(header, affine, keys, implied, metadata.read_extensions(location, header))
    is_measured = metadata.states_intensities(header, attrs, source.dtype, name)
    descriptor = ImageDescriptor(
        pyramid, dims, frame, coords, name, spaces, attrs, is_intensities=is_measured
    )
    if ours is not None:
        descriptor = _apply_extension(descriptor, ours, location)
    if (dim := directions.find_field_dim(descriptor)) is not None:
        to_stored = metadata.make_world_to_stored(header, descriptor.coords[dim])
        descriptor = directions.mix_components(descriptor, dim, np.linalg.inv(to_stored))
    return descriptor


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "a NIfTI file")
    header = read_header(location)
    affine, frame = read_geometry(header, location)
    with contextlib.suppress(ValueError):
        stored = sidecars.read_sidecar(location).get(KEY)
        frame = _merge_frames(frame, _parse_extension(stored, header, location))
    return derive_report(affine, frame)


def _apply_extension(image: ImageDescriptor, ours: Extension, source: Location) -> ImageDescriptor:
    """Apply the extension, but keep the header's affine and make its spaces start from that."""
    affine = image.pyramid.levels[0].index_to_world
    to_saved = ours.voxel_to_world @ np.linalg.inv(affine)
    spaces = {name: Space(old.matrix @ to_saved, old.frame) for name, old in ours.spaces.items()}
    spaces.update(image.spaces)
    ours = replace(ours, voxel_to_world=affine, frame=image.frame, spaces=spaces)
    return ours.apply(replace(image, attrs={**image.attrs, **ours.attrs}), source)


def _select_volume_dims(sizes: Mapping[str, int]) -> dict[str, int]:
    return {dim: size for dim, size in sizes.items() if dim in ("time", "dim3")}


def _take_lists(
    header: Any, sizes: Mapping[str, int], keys: dict[str, Any], ours: Extension | None
) -> Coords:
    slice_dim = get_slice_dim(header) or "k"
    kept, attributes = ((), ()) if ours is None else (ours.coords, ours.attrs)
    if FRAME_DURATION in kept and "time" not in sizes:
        for key in sidecars.PET_KEYS:
            keys.pop(key, None)
    volumes, slices = _select_volume_dims(sizes), {slice_dim: sizes[slice_dim]}
    return sidecars.take_list_coordinates(keys, volumes, slices, kept, attributes)


def make_fingerprint(header: Any) -> list[Any]:
    """Return the header's values that must stay the same for the extension to remain valid."""
    rows = [header[f"srow_{axis}"].tolist() for axis in "xyz"]
    return [list(read_shape(header)), int(header["sform_code"]) > 0, *rows]


def _parse_extension(stored: Any, header: Any, location: Location) -> Extension | None:
    written_with = stored.get("written_with") if isinstance(stored, dict) else None
    ours = Extension.from_json(stored, written_with, location)
    if ours is None or written_with == make_fingerprint(header):
        return ours
    warn(
        f"{location} has another shape or sform than its sidecar was written for, so the spaces, "
        f"terms and names that xvox kept there are ignored. Remove the key {KEY!r} from it."
    )
    return None


def _merge_frames(frame: WorldFrame, ours: Extension | None) -> WorldFrame:
    if ours is None:
        return frame
    evidence = frame.evidence.with_doubts(ours.frame.evidence.doubts)
    if any(frame.terms) and not any(ours.frame.terms):
        evidence = replace(evidence, warnings=(*evidence.warnings, _NO_ANATOMY))
    return WorldFrame(frame.units or ours.frame.units, ours.frame.terms, evidence)


def read_sizes(header: Any, fourth: str, ours: Extension | None = None) -> dict[str, int]:
    """Return the axes' sizes in C order. Writers pad ``dim`` with ones, which are dropped."""
    if ours is not None and fourth not in ours.dims:
        fourth = "dim3"  # The volumes are not a time series.
    names = ("i", "j", "k", fourth, "dim4", "dim5", "dim6")
    shape = read_shape(header)
    sizes = dict(zip(names, (*shape, *(1,) * (3 - len(shape))), strict=False))
    # An axis of length 1 stays if it is spatial, or if the extension names it.
    named = set(VOXEL_DIMS if ours is None else names)
    if ours and len(ours.dims) - (int(header["datatype"]) in _COLOUR_TYPES) < len(shape) - 3:
        named.remove(fourth)
    return {dim: n for dim, n in reversed(sizes.items()) if n > 1 or dim in named}


def _take_names(sizes: Mapping[str, int], keys: dict[str, Any], coords: Coords) -> tuple[str, ...]:
    """Return the dimensions, as ConfUSIus's keys name them. Add their coordinates to ``coords``."""
    names = {dim: dim for dim in sizes}
    for dim in ("dim4", "dim5", "dim6"):
        prefix = f"ConfUSIus{dim.title()}"
        name, values, attrs = (keys.pop(prefix + p, None) for p in ("Name", "Coordinates", "Attrs"))
        if dim not in sizes:
            continue
        name = names[dim] = dim if name is None else name
        others = [names[other] for other in names if other != dim]
        is_taken = name in (*WORLD_AXES, "time", "pose", *others)
        fits = values is None or np.shape(values) == (sizes[dim],)
        if not (fits and isinstance(name, str) and isinstance(attrs, dict | None)) or is_taken:
            raise ValueError(
                f"its sidecar's {prefix} keys do not fit an axis of {sizes[dim]} "
                "with a name of its own. Correct them, or pass sidecar=False."
            )
        if values is not None:
            coords[name] = xr.Variable(name, values, attrs)
    return tuple(names.values())


def _parse_spaces(stated: Any, frame: WorldFrame) -> dict[str, Space]:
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


def read_attrs(
    header: Any,
    affine: Floats,
    keys: Mapping[str, Any],
    coords: Mapping[Hashable, xr.Variable],
    extensions: metadata.Extensions,
) -> dict[Hashable, Any]:
    plain = {
        key: keys[key] for key in keys if key not in (ATTRIBUTE, LABEL_ATTRIBUTE, metadata.INTENT)
    }
    attrs = metadata.read_text_attrs(header, affine, extensions) | sidecars.convert_to_attrs(plain)
    attrs |= {f"{form}_code": int(header[f"{form}_code"]) for form in list_forms(header)}
    return attrs | metadata.read_intent_attrs(header, affine, coords.get(metadata.FIFTH))


READER = Reader(read, check_orientation)
