"""List the arrays of a Zarr group from their metadata, without importing zarr or dask."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xvox.concurrency.cancellation import for_each
from xvox.containers.zarr.layout import METADATA_FILES
from xvox.formats.microscopy.ome_zarr.group import Group, as_object, read_group
from xvox.storage.location import Location

AFFINE = "voxel_to_world"
UNNAMED = "__xarray_dataarray_variable__"
_MAX_ARRAYS = 2**12


@dataclass(frozen=True, eq=False)
class Member:
    location: Location
    document: dict[str, Any]
    attrs: dict[str, Any]
    group: Group

    @property
    def dims(self) -> tuple[str, ...]:
        names = self.document.get("dimension_names") or self.attrs.get("_ARRAY_DIMENSIONS")
        return tuple(map(str, names)) if isinstance(names, list) else ()

    @property
    def coordinates(self) -> list[str]:
        return [*self.dims, *str(self.attrs.get("coordinates", "")).split()]


def holds_voxeldata(group: Group) -> bool:
    """Return True for a voxeldata store, or for the image array inside one."""
    with contextlib.suppress(PermissionError):  # A bucket may answer 403 for an absent key.
        return AFFINE in group.attributes or _read_member(group, "k") is not None
    return False


def holds_one_array(location: Location) -> bool:
    """Return True if a local folder has one image array, its coordinates, and no other node."""
    if (group := read_group(location)) is None:
        return False
    members = read_members(group)
    images = [name for name, member in members.items() if AFFINE in member.attrs]
    return len(images) == 1 and set(_list_names(group)) <= {
        *images,
        *members[images[0]].coordinates,
    }


def read_members(group: Group, also: str | None = None) -> dict[str, Member]:
    """Read each array's own metadata. A consolidated copy may be stale, so it only gives names."""
    found: dict[str, Member | None] = {}
    names = sorted({*_list_names(group), *filter(None, [also])})
    if len(names) > _MAX_ARRAYS:
        raise ValueError(f"it has over {_MAX_ARRAYS} arrays. Save the one that you need by itself.")

    def fetch(name: str) -> None:
        found[name] = _read_member(group, name)

    for_each(fetch, names, group.location.request_threads)
    if also and (named := found.get(also)):
        for_each(
            fetch, set(named.coordinates[:_MAX_ARRAYS]) - set(found), group.location.request_threads
        )
    return {name: member for name in sorted(found) if (member := found[name]) is not None}


def _list_names(group: Group) -> list[str]:
    if group.location.is_local:
        return [path.name for path in Path(group.location.address).iterdir() if path.is_dir()]
    listing = group.location.child("zarr.json" if group.zarr_format == 3 else ".zmetadata")
    document = listing.read_json()
    for key in ("consolidated_metadata", "metadata")[3 - group.zarr_format :]:
        document = as_object(document).get(key)
    return [key.partition("/")[0] for key in as_object(document) if not key.startswith(".z")]


def _read_member(group: Group, name: str) -> Member | None:
    location = group.location.child(name)
    document = location.child(METADATA_FILES[group.zarr_format]).read_json()
    if document is None or as_object(document).get("node_type") == "group":
        return None
    attrs = document.get("attributes", {}) if isinstance(document, dict) else None
    if group.zarr_format == 2 and attrs is not None:
        attrs = location.child(".zattrs").read_json() or {}
    if not isinstance(attrs, dict):
        raise ValueError(f"the metadata of its array {name!r} is not an object. Repair it.")
    return Member(location, document, attrs, group)
