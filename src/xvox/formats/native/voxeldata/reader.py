"""Open a voxeldata store, and describe its geometry for the writer. See docs/voxeldata.md."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, ImageSelectionError, Reader
from xvox.formats.extension import (
    KEY,
    frame_from_json,
    frame_to_json,
    parse_affine,
    require_version,
)
from xvox.formats.microscopy.ome_zarr.group import Group, omit, open_store, read_group
from xvox.formats.native.voxeldata.store import AFFINE, UNNAMED, Member, read_members
from xvox.formats.native.voxeldata.variables import decode_variables
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats
from xvox.geometry.units import to_short_name
from xvox.model.assemble import assemble, sort_dims
from xvox.model.frame import ATTRIBUTE, Space, WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.properties import report_orientation
from xvox.model.validate import ensure_voxeldata
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, make_stored_array
from xvox.orientation.report import Evidence, Finding, OrientationReport
from xvox.storage.location import Location

_UNITS = "voxel_to_world_units"
# The voxeldata package writes these two attributes.
_NAMED, _STACKED_ALONG = "voxel_to_world_named_affines", "voxel_to_world_geometry_dims"
GEOMETRY_KEYS = (AFFINE, _UNITS, ATTRIBUTE, _NAMED, _STACKED_ALONG)

# Other readers take a missing unit for millimetres.
_UNKNOWN = "unknown"
_NO_ANATOMY = Finding(
    "orientation-absent",
    None,
    "The store does not say which way its axes run. If you know, state it with "
    "da.vox.set_orientation.",
)

VERSION = 1
_MAX_LABEL = 2**53


def describe_geometry(index: VoxelToWorldIndex) -> dict[str, Any]:
    spaces = {name: space.matrix.tolist() for name, space in index.spaces.items()}
    placed = {AFFINE: index.voxel_to_world.tolist(), _UNITS: index.frame.units or _UNKNOWN}
    return placed | ({ATTRIBUTE: spaces} if spaces else {})


def describe_frames(index: VoxelToWorldIndex) -> dict[str, Any]:
    warnings = index.frame.evidence.warnings
    return {
        **frame_to_json(index.frame),
        # For the world this key is always written, and holds all warnings from the source.
        "doubts": [[found.code, found.axis, found.message] for found in warnings],
        "spaces": {name: frame_to_json(space.frame) for name, space in index.spaces.items()},
        "written_with": describe_geometry(index),
    }


def _read_index(
    attrs: Mapping[Any, Any],
    labels: dict[str, AxisCoordinates],
    extension: Mapping[str, Any] | None,
    source: str,
) -> VoxelToWorldIndex:
    poses = len(labels["pose"].values) if "pose" in labels and labels["pose"].dims else None
    along = attrs.get(_STACKED_ALONG) or ["pose"]
    affines = _parse_matrices(attrs[AFFINE], f"its {AFFINE}", along, poses)
    if poses is not None:
        affines = np.broadcast_to(affines, (poses, 4, 4))
    world, frames = _read_frames(attrs, extension, source)
    spaces = {
        name: Space(
            _parse_matrices(matrix, f"its space {name!r}", along, poses),
            frames.get(name, WorldFrame(world.units)),
        )
        for name, matrix in _get_named_affines(attrs, source).items()
    }
    return VoxelToWorldIndex(affines, labels, world, spaces)


def _get_named_affines(attrs: Mapping[Any, Any], source: str) -> dict[str, Any]:
    named = dict(attrs.get(_NAMED, attrs.get(ATTRIBUTE)) or {})
    if stale := sorted(set(attrs.get(ATTRIBUTE) or ()) - set(named)):
        warn(f"{source}: {stale} in {ATTRIBUTE!r} are left out, since {_NAMED!r} replaces that.")
    return named


def _parse_matrices(stored: Any, what: str, along: list[str], poses: int | None) -> Floats:
    matrices = np.array(stored, dtype=np.float64)
    if matrices.ndim > 2 and along != ["pose"]:
        if not (matrices == matrices[(0,) * (matrices.ndim - 2)]).all():
            raise ValueError(
                f"{what} varies along {along}, and xvox lets it vary along 'pose' only. Rename "
                "that dimension, or select from it, and save again."
            )
        matrices = matrices[(0,) * (matrices.ndim - 2)]
    if (checked := parse_affine(matrices, what)).ndim == 3 and len(checked) != poses:
        raise ValueError(f"{what} has {len(checked)} matrices for {poses or 0} poses. Correct it.")
    return checked


def _read_frames(
    attrs: Mapping[Any, Any], extension: Mapping[str, Any] | None, source: str
) -> tuple[WorldFrame, dict[str, WorldFrame]]:
    """Return the frames of the world, and of the spaces whose matrices are as xvox wrote them."""
    units = attrs.get(_UNITS, "mm")
    if not isinstance(units, str | None):
        raise ValueError(f"its {_UNITS} is {units!r}, not text. Correct it.")
    units = to_short_name(units) if units and units != _UNKNOWN else None
    unknown = WorldFrame(units, evidence=Evidence(source, "voxeldata", warnings=(_NO_ANATOMY,)))
    if extension is None:
        return unknown, {}
    written = extension["written_with"]
    if written[AFFINE] != attrs[AFFINE]:
        warn(f"{source}: its {AFFINE} was changed after xvox wrote it, so its anatomy is unknown.")
        return unknown, {}
    spaces = {
        name: frame_from_json(space)
        for name, space in extension["spaces"].items()
        if (attrs.get(ATTRIBUTE) or {}).get(name) == written[ATTRIBUTE][name]
    }
    stored = frame_from_json(extension)
    if not any(stored.terms):
        return unknown.add_uncertainty(stored), spaces
    evidence = Evidence(source, "voxeldata", warnings=stored.evidence.warnings)
    return WorldFrame(units, stored.terms, evidence), spaces


def read(location: Location, image: str | None, *, fill_missing: bool = False) -> ImageDescriptor:
    """Read a store written by xvox, ConfUSIus or the voxeldata package."""
    return _read(location, image, fill_missing)[0]


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    return report_orientation(_read(location, image)[1])


def list_images(location: Location) -> dict[str, str]:
    members = read_members(_require_group(open_store(location)))
    return {
        name: f"{member.document.get('shape')} along {', '.join(member.dims)}"
        for name, member in members.items()
        if AFFINE in member.attrs
    }


def _read(
    location: Location, image: str | None, fill_missing: bool = False
) -> tuple[ImageDescriptor, xr.DataArray]:
    group, members, name = _choose_image(open_store(location), image)
    extension = group.attributes.get(KEY)
    if extension is not None:
        require_version(extension, VERSION)
    try:
        extension = extension if extension and extension["array"] == name else None
        group = replace(group, is_complete=extension is not None and not fill_missing)
        members = {key: replace(member, group=group) for key, member in members.items()}
        found = _describe_image(members, name, extension, location)
        assert found.index is not None
        data = xr.Variable(found.dims, make_stored_array(found.pyramid))
        array = ensure_voxeldata(assemble(data, found.index, found.coords))
    except (AttributeError, LookupError, OverflowError, TypeError) as error:
        raise ValueError(f"its attributes are damaged ({error!r}). Restore them.") from error
    # The array's coordinates have gained any time attributes that the store lacks.
    return replace(found, coords={key: array[key].variable for key in found.coords}), array


def _require_group(location: Location) -> Group:
    if (group := read_group(location)) is None:
        raise FileNotFoundError(
            f"{location} is not a Zarr store: it has neither zarr.json nor .zattrs. Check the path."
        )
    return group


def _choose_image(store: Location, image: str | None) -> tuple[Group, dict[str, Member], str]:
    """Return the group, the arrays needed and the image's name. Paths name a group or an array."""
    path = str(image or "").strip("/")
    group = read_group(store.child(path)) if path else _require_group(store)
    name = None
    if group is not None and AFFINE in group.attributes:
        group, name = _require_group(group.location.parent), group.location.name
    members = read_members(group or _require_group(store), name)
    images = [key for key, member in members.items() if AFFINE in member.attrs]
    if not images:
        raise ValueError(
            f"no array with the attribute {AFFINE!r} is found in it. If it is in a subgroup, or at "
            "a URL without consolidated metadata, give its path as image=."
        )
    if group is None or (name is None and len(images) > 1):
        raise ImageSelectionError(f"it holds the images {images[:12]}. Choose one with image=.")
    name = name or images[0]
    listed = str(members[name].attrs.get("coordinates", "")).split()
    needed = [*listed, *(dim for dim in VOXEL_DIMS if dim in members[name].dims)]
    if missing := [key for key in needed if key not in members and key not in WORLD_AXES]:
        raise ValueError(f"its coordinates {missing} are missing. Check that it was copied whole.")
    wanted = {name} | set(members[name].coordinates).difference(WORLD_AXES)
    return group, {key: member for key, member in members.items() if key in wanted}, name


def _describe_image(
    members: dict[str, Member], name: str, extension: Mapping[str, Any] | None, location: Location
) -> ImageDescriptor:
    described, source, stored = decode_variables(members, name)
    names = {} if extension is None else extension["names"]
    attrs = omit(described.attrs, GEOMETRY_KEYS)
    for key, kept in ({} if extension is None else extension["attrs"]).items():
        if key == name or key in stored:
            (attrs if key == name else stored[key].attrs).update(kept)
    coords = {names.get(key, key): coord for key, coord in stored.items()}
    index = _read_index(described.attrs, _read_labels(coords, described), extension, str(location))
    dims = sort_dims([*described.dims, *(d for d in VOXEL_DIMS if d not in described.dims)])
    if dims != described.dims:
        order = tuple(described.dims.index(d) if d in described.dims else None for d in dims)
        source = RearrangedSource(source, order)
    level = StoredLevel(source, index.voxel_to_world.reshape(-1, 4, 4)[0])
    return ImageDescriptor(
        StoredPyramid((level,)),
        tuple(map(str, dims)),
        index.frame,
        omit(coords, index.labels),
        names.get(name, None if name == UNNAMED else name),
        attrs=attrs,
        index=index,
        is_intensities=extension is not None and extension.get("intensities") is True,
    )


def _read_labels(
    coords: Mapping[Hashable, xr.Variable], array: xr.Variable
) -> dict[str, AxisCoordinates]:
    """Return the index labels, which the affine maps. Only those of poses may be missing."""
    labels = {}
    if "pose" in array.dims and "pose" not in coords:
        labels["pose"] = AxisCoordinates.along("pose", np.arange(array.sizes["pose"]))
    for dim in ("pose", *VOXEL_DIMS) if "pose" in coords else VOXEL_DIMS:
        if dim not in coords or coords[dim].dims != ((dim,) if dim in array.dims else ()):
            raise ValueError(f"it has no labels along {dim!r}. Check that it was copied whole.")
        values = coords[dim].values
        are_numbers = values.dtype.kind in "iuf" and (abs(values * 1.0) < _MAX_LABEL).all()
        if not are_numbers or (values % 1).any():
            raise ValueError(f"its {dim} labels are lost, or not integers. Restore them.")
        if dim == "pose" and not values.ndim:
            labels[dim] = AxisCoordinates((), values.astype(np.int64))
        else:
            labels[dim] = AxisCoordinates.along(dim, values)
    return labels


READER = Reader(read, check_orientation, list_images)
