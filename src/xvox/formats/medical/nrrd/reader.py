"""Open a NRRD file: combine its geometry, voxels and key/value pairs into one image.

``ours`` is the `Extension` that xvox stored in the header under its own key.
"""

import json
import re
from dataclasses import replace
from typing import Any

import numpy as np

from xvox.errors import warn
from xvox.formats import directions
from xvox.formats.base import ImageDescriptor, Reader, derive_report, require_no_image
from xvox.formats.extension import KEY, Extension
from xvox.formats.medical.nrrd import key_values
from xvox.formats.medical.nrrd.diffusion import is_diffusion_key, take_diffusion_coordinates
from xvox.formats.medical.nrrd.geometry import (
    Coords,
    Geometry,
    is_directed_kind,
    name_axes,
    read_geometry,
)
from xvox.formats.medical.nrrd.header import Header, read_header
from xvox.formats.medical.nrrd.key_values import is_segment_key, make_layer_coords, read_label_table
from xvox.formats.medical.nrrd.source import VoxelLayout, open_voxels
from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, column_norms, compose, reverse_axes
from xvox.model import vectors
from xvox.model.frame import Space, WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location


def read(location: Location, image: str | None, *, data_outside: bool = False) -> ImageDescriptor:
    require_no_image(image, "a NRRD file")
    header = read_header(location)
    geometry = read_geometry(header, str(location))
    source, others = _open_source(location, header, geometry, data_outside)
    pairs = dict(header.pairs)
    ours = _parse_extension(header, location)
    is_weighted = any(is_diffusion_key(*pair) for pair in pairs.items())
    is_directed = any(map(is_directed_kind, geometry.kinds))
    is_framed = is_weighted or is_directed or "measurement frame" in header.fields
    to_world = _read_measurement_frame(header, geometry, location) if others and is_framed else None
    frame = None if to_world is None or is_weighted else to_world[:3, :3]
    dims, coords = name_axes(geometry, header.sizes, others, source.dtype, frame)
    further = dict(zip(dims, source.shape, strict=False))
    coords |= _take_gradients(pairs, further, geometry, ours, to_world, location)
    coords |= key_values.take_frame_lists(pairs, further)
    if ours is not None and LABEL_ATTRIBUTE in ours.attrs:
        # The writer made the segment keys from the extension's label table.
        pairs = {key: text for key, text in pairs.items() if not is_segment_key(key)}
    coords |= make_layer_coords(pairs, further)
    spaces = {}
    if to_world is not None and not vectors.has_gradients(coords):
        from_world = np.linalg.inv(to_world) + 0.0
        spaces[vectors.MEASUREMENT] = Space(from_world, WorldFrame(geometry.frame.units))
    pyramid = StoredPyramid((StoredLevel(source, geometry.affine),))
    name = re.sub(r"\.(nrrd|nhdr)$", "", location.name, flags=re.IGNORECASE)
    attrs = key_values.convert_to_attrs(pairs)
    all_dims = (*dims, *VOXEL_DIMS)
    found = ImageDescriptor(pyramid, all_dims, geometry.frame, coords, name, spaces, attrs)
    if ours is None:
        return found
    found = replace(ours.apply(found, location), frame=_merge_frames(geometry, ours))
    dim = directions.find_field_dim(found) if is_directed else None
    if dim is not None and to_world is not None:
        # The extension has the unit and the frame that the field had before it was saved.
        motion = geometry.affine @ np.linalg.inv(ours.voxel_to_world)
        linear = np.linalg.solve(to_world, motion)[:3, :3]
        to_stored = vectors.compute_mix_matrix(
            found.coords[dim], linear, float(column_norms(motion)[0])
        )
        found = directions.mix_components(found, dim, np.linalg.inv(to_stored))
    return _add_segment_names(found)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    require_no_image(image, "a NRRD file")
    header = read_header(location)
    geometry = read_geometry(header, str(location))
    ours = _parse_extension(header, location)
    names = [*map(str, geometry.spatial), ""][2::-1]
    if ours is None:
        return derive_report(geometry.affine, geometry.frame, names)
    return derive_report(ours.voxel_to_world, _merge_frames(geometry, ours), names)


def _open_source(
    location: Location, header: Header, geometry: Geometry, data_outside: bool
) -> tuple[RearrangedSource, list[int]]:
    """Return the voxels with k, j and i last, and the file's axes for the other dimensions."""
    sizes, dtype = header.sizes, header.dtype
    # The two parts of a complex number are an axis in the file, but one value in the array.
    is_complex = (geometry.kinds[0], sizes[0], dtype.kind) == ("complex", 2, "f")
    first = int(is_complex and 0 not in geometry.spatial)
    if first:
        dtype = np.dtype(f"{dtype.str[0]}c{2 * dtype.itemsize}")
    axes = list(range(first, len(sizes)))[::-1]
    stored = VoxelLayout(tuple(sizes[n] for n in axes), dtype, geometry.spatial[1] + 1 - first)
    others = [n for n in axes if n not in geometry.spatial]
    spatial = [*map(axes.index, geometry.spatial), None][2::-1]  # a plane gets a new axis for k
    source = open_voxels(location, header, stored, data_outside)
    return RearrangedSource(source, (*map(axes.index, others), *spatial)), others


def _take_gradients(
    pairs: dict[str, str],
    sizes: dict[str, int],
    geometry: Geometry,
    ours: Extension | None,
    to_world: Floats | None,
    location: Location,
) -> Coords:
    coords = take_diffusion_coordinates(pairs, sizes, location)
    if ours is not None and vectors.has_gradients(ours.coords):
        return {}
    if to_world is None:
        return {name: coords[name] for name in coords if name not in vectors.GRADIENTS}
    motion = np.eye(4) if ours is None else ours.voxel_to_world @ np.linalg.inv(geometry.affine)
    return coords | vectors.rotate_gradients(coords, (motion @ to_world)[:3, :3])


def _add_segment_names(found: ImageDescriptor) -> ImageDescriptor:
    """Fill an empty label table from Slicer's keys, which a copy may have in its extension."""
    if found.attrs.get(LABEL_ATTRIBUTE) != {}:
        return found
    return replace(found, attrs={**found.attrs, LABEL_ATTRIBUTE: read_label_table(found.attrs)})


def make_fingerprint(fields: dict[str, Any]) -> list[Any]:
    """Return the fields that the extension depends on, rounded to survive another tool's copy."""
    rows = [*fields.get("space directions", ()), fields.get("space origin")]
    rounded = [None if row is None else [float(f"{n:.9g}") for n in row] for row in rows]
    return [fields.get("space"), list(map(int, fields["sizes"])), rounded]


def _parse_extension(header: Header, location: Location) -> Extension | None:
    try:
        stored = json.loads(header.pairs.get(KEY, "null"))
    except (RecursionError, ValueError) as error:
        raise ValueError(f"its key {KEY!r} is not JSON ({error}). Remove that line.") from error
    if isinstance(stored, dict) and stored.get("written_with") != make_fingerprint(header.fields):
        warn(
            f"{location} was moved or resized after xvox wrote it, so the names, coordinates and "
            f"spaces that xvox kept are ignored. Remove the key {KEY!r} from its header."
        )
        return None
    return Extension.from_json(stored, make_fingerprint(header.fields), location)


def _merge_frames(geometry: Geometry, ours: Extension) -> WorldFrame:
    evidence = geometry.frame.evidence
    evidence = replace(evidence, warnings=()) if any(ours.frame.terms) else evidence
    return replace(ours.frame, evidence=evidence.with_doubts(ours.frame.evidence.doubts))


def _read_measurement_frame(header: Header, geometry: Geometry, source: Location) -> Floats | None:
    stated = header.fields.get("measurement frame")
    try:
        columns = np.eye(3) if stated is None else stated[:3, :3].T
        with np.errstate(all="ignore"):
            to_space = as_affine(reverse_axes(compose(columns, 0)), "the matrix")
    except ValueError as error:
        warn(
            f"{source} has a measurement frame that is unusable, so its gradients and vectors "
            f"have no known direction ({error})"
        )
        return None
    return geometry.space_to_world @ to_space


READER = Reader(read, check_orientation)
