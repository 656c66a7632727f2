"""The arrays of a Zarr group, from their metadata."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xvox.concurrency.cancellation import for_each
from xvox.containers.zarr.layout import METADATA_FILES
from xvox.formats.microscopy.ome_zarr.group import Group, read_group
from xvox.storage.location import Location

AFFINE = "voxel_to_world"
UNNAMED = "__xarray_dataarray_variable__"
MAX_ARRAYS = 2**12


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
    """``group`` may be the array itself."""
    with contextlib.suppress(PermissionError):  # how a bucket says "absent"
        return AFFINE in group.attributes or _member(group, "k") is not None
    return False


def holds_one_array(location: Location) -> bool:
    """Whether this local folder has one array and its coordinates, and no other array or group."""
    if (group := read_group(location)) is None:
        return False
    members = members_of(group)
    images = [name for name, one in members.items() if AFFINE in one.attrs]
    folders = {path.name for path in Path(location.address).iterdir() if path.is_dir()}
    return len(images) == 1 and folders <= {*images, *members[images[0]].coordinates}


def members_of(group: Group, also: str | None = None) -> dict[str, Member]:
    """Consolidated metadata goes stale when an array is edited, so it only supplies names."""
    found: dict[str, Member | None] = {}
    names = sorted({*_listed(group), *filter(None, [also])})
    if len(names) > MAX_ARRAYS:
        raise ValueError(f"it has over {MAX_ARRAYS} arrays. Save the one that you need by itself.")

    def fetch(name: str) -> None:
        found[name] = _member(group, name)

    threads = 1 if group.location.is_local else group.location.transport.threads
    for_each(fetch, names, threads)
    named = found.get(also) if also else None
    for_each(fetch, set(named.coordinates[:MAX_ARRAYS] if named else ()) - set(found), threads)
    return {name: one for name in sorted(found) if (one := found[name]) is not None}


def _listed(group: Group) -> list[str]:
    if group.location.is_local:
        return [path.name for path in Path(group.location.address).iterdir() if path.is_dir()]
    listing = group.location.child("zarr.json" if group.zarr_format == 3 else ".zmetadata")
    document = listing.read_json()
    for key in ("consolidated_metadata", "metadata")[3 - group.zarr_format :]:
        document = document.get(key) if isinstance(document, dict) else None
    keys = document if isinstance(document, dict) else {}
    return [key.partition("/")[0] for key in keys if not key.startswith(".z")]


def _member(group: Group, name: str) -> Member | None:
    location = group.location.child(name)
    document = location.child(METADATA_FILES[group.zarr_format]).read_json()
    if document is None or (isinstance(document, dict) and document.get("node_type") == "group"):
        return None
    attrs = document.get("attributes", {}) if isinstance(document, dict) else None
    if group.zarr_format == 2 and attrs is not None:
        attrs = location.child(".zattrs").read_json() or {}
    if not isinstance(attrs, dict):
        raise ValueError(f"the metadata of its array {name!r} is not an object. Repair it.")
    return Member(location, document, attrs, group)
