"""The reader contract for NRRD."""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from xvox.errors import warn
from xvox.formats import directions
from xvox.formats.base import ImageDescriptor, Reader, derived_report, require_no_image
from xvox.formats.extension import KEY, Extension
from xvox.formats.medical.nrrd import key_values as key_pairs
from xvox.formats.medical.nrrd.geometry import (
    Coords,
    Geometry,
    geometry_of,
    is_directed_kind,
    named_axes,
)
from xvox.formats.medical.nrrd.header import Header, read_header
from xvox.formats.medical.nrrd.key_values import (
    is_diffusion_key,
    is_segment_key,
    layer_coordinate,
    read_label_table,
    take_diffusion_coordinates,
)
from xvox.formats.medical.nrrd.source import Stored, open_voxels
from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, column_norms, compose, reverse_axes
from xvox.model.frame import Space, WorldFrame
from xvox.model.meaning import LABEL_MARK
from xvox.model.vectors import (
    GRADIENTS,
    MEASUREMENT,
    has_gradients,
    matrix_for,
    turn_gradients,
)
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location


def read(location: Location, image: str | None, *, data_outside: bool = False) -> ImageDescriptor:
    require_no_image(image, "a NRRD file")
    header = read_header(location)
    geometry, sizes, dtype = geometry_of(header, str(location)), header.sizes, header.dtype
    paired = (geometry.kinds[0], sizes[0], dtype.kind) == ("complex", 2, "f")
    if paired := paired and 0 not in geometry.spatial:
        dtype = np.dtype(f"{dtype.str[0]}c{2 * dtype.itemsize}")
    kept = list(range(int(paired), len(sizes)))[::-1]
    stored = Stored(tuple(sizes[n] for n in kept), dtype, geometry.spatial[1] + 1 - paired)
    others = [n for n in kept if n not in geometry.spatial]
    order = [*map(kept.index, others), *_spatial_order(geometry, kept)]
    source = RearrangedSource(open_voxels(location, header, stored, data_outside), tuple(order))
    pairs, ours = dict(header.pairs), _extension(header, location)
    is_weighted = any(is_diffusion_key(*pair) for pair in pairs.items())
    is_directed = any(map(is_directed_kind, geometry.kinds))
    is_framed = is_weighted or is_directed or "measurement frame" in header.fields
    to_world = _measurement_to_world(header, geometry, location) if others and is_framed else None
    frame = None if to_world is None or is_weighted else to_world[:3, :3]
    dims, coords = named_axes(geometry, sizes, others, dtype, frame)
    further = dict(zip(dims, source.shape, strict=False))
    coords |= _take_gradients(pairs, further, geometry, ours, to_world, location)
    coords |= key_pairs.take_frame_lists(pairs, further)
    if ours is not None and LABEL_MARK in ours.attrs:
        # The segments were made from what our key holds.
        pairs = {key: text for key, text in pairs.items() if not is_segment_key(key)}
    coords |= layer_coordinate(pairs, further)
    spaces = {}
    if to_world is not None and not has_gradients(coords):
        spaces[MEASUREMENT] = Space(np.linalg.inv(to_world) + 0.0, WorldFrame(geometry.frame.units))
    pyramid = StoredPyramid((StoredLevel(source, geometry.affine),))
    name = re.sub(r"\.(nrrd|nhdr)$", "", location.name, flags=re.IGNORECASE)
    attrs = key_pairs.convert_to_attrs(pairs)
    found = ImageDescriptor(
        pyramid, (*dims, *VOXEL_DIMS), geometry.frame, coords, name, spaces, attrs
    )
    if ours is None:
        return found
    found = replace(ours.applied(found, location), frame=_frame(geometry, ours))
    if (
        is_directed
        and to_world is not None
        and (dim := directions.find_field_dim(found)) is not None
    ):
        # Our key has the unit and the frame that the field had before it was saved.
        motion = geometry.affine @ np.linalg.inv(ours.voxel_to_world)
        linear, ratio = np.linalg.solve(to_world, motion)[:3, :3], float(column_norms(motion)[0])
        to_stored = matrix_for(found.coords[dim], linear, ratio)
        found = directions.mix_components(found, dim, np.linalg.inv(to_stored))
    return _with_segment_names(found)


def _take_gradients(
    pairs: dict[str, str],
    sizes: dict[str, int],
    geometry: Geometry,
    ours: Extension | None,
    to_world: Floats | None,
    location: Location,
) -> Coords:
    coords = take_diffusion_coordinates(pairs, sizes, location)
    if ours is not None and has_gradients(ours.coords):
        return {}
    if to_world is None:
        return {name: coords[name] for name in coords if name not in GRADIENTS}
    motion = np.eye(4) if ours is None else ours.voxel_to_world @ np.linalg.inv(geometry.affine)
    return coords | turn_gradients(coords, (motion @ to_world)[:3, :3])


def _with_segment_names(found: ImageDescriptor) -> ImageDescriptor:
    """A copy may have Slicer's keys in our own key only, and no names made from them."""
    if found.attrs.get(LABEL_MARK) != {}:
        return found
    return replace(found, attrs={**found.attrs, LABEL_MARK: read_label_table(found.attrs)})


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "a NRRD file")
    header = read_header(location)
    geometry, ours = geometry_of(header, str(location)), _extension(header, location)
    names = [*map(str, geometry.spatial), ""][2::-1]
    if ours is None:
        return derived_report(geometry.affine, geometry.frame, names)
    return derived_report(ours.voxel_to_world, _frame(geometry, ours), names)


def fingerprint(fields: dict[str, Any]) -> list[Any]:
    """What of a header our key depends on, rounded so that another tool may write it again."""
    vectors = [*fields.get("space directions", ()), fields.get("space origin")]
    rounded = [None if one is None else [float(f"{n:.9g}") for n in one] for one in vectors]
    return [fields.get("space"), list(map(int, fields["sizes"])), rounded]


def _spatial_order(geometry: Geometry, kept: list[int]) -> list[int | None]:
    return [*map(kept.index, geometry.spatial), None][2::-1]


def _extension(header: Header, location: Location) -> Extension | None:
    try:
        stored = json.loads(header.pairs.get(KEY, "null"))
    except (RecursionError, ValueError) as error:
        raise ValueError(f"its key {KEY!r} is not JSON ({error}). Remove that line.") from error
    if isinstance(stored, dict) and stored.get("written_with") != fingerprint(header.fields):
        warn(
            f"{location} was moved or resized after xvox wrote it, so the names, coordinates and "
            f"spaces that xvox kept are ignored. Remove the key {KEY!r} from its header."
        )
        return None
    return Extension.of(stored, fingerprint(header.fields), location)


def _frame(geometry: Geometry, ours: Extension) -> WorldFrame:
    evidence = geometry.frame.evidence
    evidence = replace(evidence, warnings=()) if any(ours.frame.terms) else evidence
    return replace(ours.frame, evidence=evidence.with_doubts(ours.frame.evidence.doubts))


def _measurement_to_world(header: Header, geometry: Geometry, location: Location) -> Floats | None:
    stated = header.fields.get("measurement frame")
    try:
        columns = np.eye(3) if stated is None else stated[:3, :3].T
        with np.errstate(all="ignore"):
            to_space = as_affine(reverse_axes(compose(columns, 0)), "the matrix")
    except ValueError as error:
        warn(
            f"{location} has a measurement frame that is unusable, so its gradients and vectors "
            f"have no known direction ({error})"
        )
        return None
    return geometry.space_to_world @ to_space


READER = Reader(read, check_orientation)
