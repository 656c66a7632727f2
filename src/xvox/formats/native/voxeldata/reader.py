"""The attributes that place a store's voxels. docs/voxeldata.md describes them.
The reader contract for VoxelData stores: ours, ConfUSIus's and the voxeldata package's.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, ImageSelectionError, Reader
from xvox.formats.extension import KEY, frame_from_json, frame_json, stored_affine
from xvox.formats.microscopy.ome_zarr.group import Group, read_group, store_at
from xvox.formats.native.voxeldata.store import AFFINE, UNNAMED, Member, members_of
from xvox.formats.native.voxeldata.variables import decoded
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats
from xvox.geometry.units import short_name
from xvox.model.assemble import assemble, canonical_order
from xvox.model.frame import ATTRIBUTE, Space, WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.properties import orientation_report
from xvox.model.validate import ensure_voxeldata
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, stored_array
from xvox.orientation.report import Evidence, Finding, OrientationReport
from xvox.storage.location import Location

UNITS = "voxel_to_world_units"
# Those of the voxeldata package.
_NAMED, _STACKED_ALONG = "voxel_to_world_named_affines", "voxel_to_world_geometry_dims"
GEOMETRY_KEYS = (AFFINE, UNITS, ATTRIBUTE, _NAMED, _STACKED_ALONG)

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
    spaces = {name: one.matrix.tolist() for name, one in index.spaces.items()}
    placed = {AFFINE: index.voxel_to_world.tolist(), UNITS: index.frame.units or _UNKNOWN}
    return placed | ({ATTRIBUTE: spaces} if spaces else {})


def frames_of(index: VoxelToWorldIndex) -> dict[str, Any]:
    warnings = index.frame.evidence.warnings
    return {
        **frame_json(index.frame),
        # The world's entry is always there, and has the source's lesser warnings too.
        "doubts": [[found.code, found.axis, found.message] for found in warnings],
        "spaces": {name: frame_json(one.frame) for name, one in index.spaces.items()},
        "written_with": describe_geometry(index),
    }


def read_index(
    attrs: Mapping[Any, Any],
    labels: dict[str, AxisCoordinates],
    ours: Mapping[str, Any] | None,
    source: str,
) -> VoxelToWorldIndex:
    poses = len(labels["pose"].values) if "pose" in labels and labels["pose"].dims else None
    along = attrs.get(_STACKED_ALONG) or ["pose"]
    affines = _matrices(attrs[AFFINE], f"its {AFFINE}", along, poses)
    if poses is not None:
        affines = np.broadcast_to(affines, (poses, 4, 4))
    world, frames = _frames(attrs, ours, source)
    spaces = {
        name: Space(
            _matrices(matrix, f"its space {name!r}", along, poses),
            frames.get(name, WorldFrame(world.units)),
        )
        for name, matrix in _named(attrs, source).items()
    }
    return VoxelToWorldIndex(affines, labels, world, spaces)


def _named(attrs: Mapping[Any, Any], source: str) -> dict[str, Any]:
    named = dict(attrs.get(_NAMED, attrs.get(ATTRIBUTE)) or {})
    if stale := sorted(set(attrs.get(ATTRIBUTE) or ()) - set(named)):
        warn(f"{source}: {stale} in {ATTRIBUTE!r} are left out, since {_NAMED!r} replaces that.")
    return named


def _matrices(stored: Any, what: str, along: list[str], poses: int | None) -> Floats:
    matrices = np.array(stored, dtype=np.float64)
    if matrices.ndim > 2 and along != ["pose"]:
        if not (matrices == matrices[(0,) * (matrices.ndim - 2)]).all():
            raise ValueError(
                f"{what} varies along {along}, and xvox lets it vary along 'pose' only. Rename "
                "that dimension, or select from it, and save again."
            )
        matrices = matrices[(0,) * (matrices.ndim - 2)]
    if (checked := stored_affine(matrices, what)).ndim == 3 and len(checked) != poses:
        raise ValueError(f"{what} has {len(checked)} matrices for {poses or 0} poses. Correct it.")
    return checked


def _frames(
    attrs: Mapping[Any, Any], ours: Mapping[str, Any] | None, source: str
) -> tuple[WorldFrame, dict[str, WorldFrame]]:
    """Those of the world, and of the spaces that still have the matrix that xvox wrote."""
    units = attrs.get(UNITS, "mm")
    if not isinstance(units, str | None):
        raise ValueError(f"its {UNITS} is {units!r}, not text. Correct it.")
    units = short_name(units) if units and units != _UNKNOWN else None
    unknown = WorldFrame(units, evidence=Evidence(source, "voxeldata", warnings=(_NO_ANATOMY,)))
    if ours is None:
        return unknown, {}
    written = ours["written_with"]
    if written[AFFINE] != attrs[AFFINE]:
        warn(f"{source}: its {AFFINE} was changed after xvox wrote it, so its anatomy is unknown.")
        return unknown, {}
    spaces = {
        name: frame_from_json(one)
        for name, one in ours["spaces"].items()
        if (attrs.get(ATTRIBUTE) or {}).get(name) == written[ATTRIBUTE][name]
    }
    stored = frame_from_json(ours)
    if not any(stored.terms):
        return unknown.with_doubts_of(stored), spaces
    evidence = Evidence(source, "voxeldata", warnings=stored.evidence.warnings)
    return WorldFrame(units, stored.terms, evidence), spaces


def read(location: Location, image: str | None, *, fill_missing: bool = False) -> ImageDescriptor:
    return _read(location, image, fill_missing)[0]


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    return orientation_report(_read(location, image)[1])


def list_images(location: Location) -> dict[str, str]:
    members = members_of(_group_at(store_at(location)))
    return {
        name: f"{one.document.get('shape')} along {', '.join(one.dims)}"
        for name, one in members.items()
        if AFFINE in one.attrs
    }


def _read(
    location: Location, image: str | None, fill_missing: bool = False
) -> tuple[ImageDescriptor, xr.DataArray]:
    group, members, name = _chosen(store_at(location), image)
    ours = group.attributes.get(KEY)
    if ours is not None and not (isinstance(ours, dict) and ours.get("version") == VERSION):
        version = ours.get("version") if isinstance(ours, dict) else None
        raise ValueError(f"its {KEY!r} attribute has version {version!r}. Upgrade xvox.")
    try:
        ours = ours if ours and ours["array"] == name else None
        group = replace(group, is_complete=ours is not None and not fill_missing)
        members = {key: replace(member, group=group) for key, member in members.items()}
        found = _image(members, name, ours, location)
        assert found.index is not None
        data = xr.Variable(found.dims, stored_array(found.pyramid))
        array = ensure_voxeldata(assemble(data, found.index, found.coords))
    except (AttributeError, LookupError, OverflowError, TypeError) as error:
        raise ValueError(f"its attributes are damaged ({error!r}). Restore them.") from error
    # With the time attributes that were missing.
    return replace(found, coords={key: array[key].variable for key in found.coords}), array


def _group_at(location: Location) -> Group:
    if (group := read_group(location)) is None:
        raise FileNotFoundError(
            f"{location} is not a Zarr store: it has neither zarr.json nor .zattrs. Check the path."
        )
    return group


def _chosen(store: Location, image: str | None) -> tuple[Group, dict[str, Member], str]:
    """The group, the array's name, and the arrays that it needs. A path may lead to either."""
    path = str(image or "").strip("/")
    group, name = read_group(store.child(path)) if path else _group_at(store), None
    if group is not None and AFFINE in group.attributes:
        group, name = _group_at(group.location.parent), group.location.name
    members = members_of(group or _group_at(store), name)
    images = [key for key, one in members.items() if AFFINE in one.attrs]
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
    return group, {key: one for key, one in members.items() if key in wanted}, name


def _image(
    members: dict[str, Member], name: str, ours: Mapping[str, Any] | None, location: Location
) -> ImageDescriptor:
    described, source, coords = decoded(members, name)
    stored_attrs, names = dict(described.attrs), {} if ours is None else ours["names"]
    attrs = {key: one for key, one in stored_attrs.items() if key not in GEOMETRY_KEYS}
    for key, kept in ({} if ours is None else ours["attrs"]).items():
        if key == name or key in coords:
            (attrs if key == name else coords[key].attrs).update(kept)
    coords = {names.get(key, key): one for key, one in coords.items()}
    index = read_index(stored_attrs, _labels(coords, described), ours, str(location))
    dims = canonical_order([*described.dims, *(d for d in VOXEL_DIMS if d not in described.dims)])
    if dims != described.dims:
        order = tuple(described.dims.index(d) if d in described.dims else None for d in dims)
        source = RearrangedSource(source, order)
    level = StoredLevel(source, index.voxel_to_world.reshape(-1, 4, 4)[0])
    return ImageDescriptor(
        StoredPyramid((level,)),
        tuple(map(str, dims)),
        index.frame,
        {key: one for key, one in coords.items() if key not in index.labels},
        names.get(name, None if name == UNNAMED else name),
        attrs=attrs,
        index=index,
        is_intensities=ours is not None and ours.get("intensities") is True,
    )


def _labels(
    coords: Mapping[Hashable, xr.Variable], array: xr.Variable
) -> dict[str, AxisCoordinates]:
    """The matrix maps these, not positions. Only poses can do without."""
    labels = {}
    if "pose" in array.dims and "pose" not in coords:
        labels["pose"] = AxisCoordinates.along("pose", np.arange(array.sizes["pose"]))
    for dim in ("pose", *VOXEL_DIMS) if "pose" in coords else VOXEL_DIMS:
        if dim not in coords or coords[dim].dims != ((dim,) if dim in array.dims else ()):
            raise ValueError(f"it has no labels along {dim!r}. Check that it was copied whole.")
        values = coords[dim].values
        are_numbers = values.dtype.kind in "iuf" and (abs(values * 1.0) < _MAX_LABEL).all()
        if not are_numbers or (values % 1).any():
            raise ValueError(f"its {dim} labels are lost, or no whole numbers. Restore them.")
        is_scalar_pose = dim == "pose" and not values.ndim
        labels[dim] = (
            AxisCoordinates((), values.astype(np.int64))
            if is_scalar_pose
            else AxisCoordinates.along(dim, values)
        )
    return labels


READER = Reader(read, check_orientation, list_images)
