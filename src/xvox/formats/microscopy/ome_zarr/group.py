"""Read the attributes of Zarr groups, and find the images and label images in a store."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from xvox.formats.base import ImageSelectionError
from xvox.formats.extension import KEY
from xvox.orientation.report import Finding
from xvox.storage.location import ZIP_ENDINGS, Location

MAX_IMAGES = 2**20

_VERSIONS = re.compile(r"0\.[1-6](\D.*)?|0\.9\.dev\d+")
_METADATA_FILES: dict[str, Literal[2, 3]] = {"zarr.json": 3, ".zattrs": 2}
_MAX_LISTED = 12


@dataclass(frozen=True)
class Group:
    """A Zarr group. If ``is_complete``, xvox wrote every chunk, so an absent one is lost."""

    location: Location
    zarr_format: Literal[2, 3]
    attributes: dict[str, Any]
    is_complete: bool = False

    @property
    def file(self) -> Location:
        return self.location.child("zarr.json" if self.zarr_format == 3 else ".zattrs")

    @property
    def ome(self) -> dict[str, Any]:
        """The OME keys, which are under ``ome`` from version 0.5, and at the top before it."""
        nested = self.attributes.get("ome")
        return nested if isinstance(nested, dict) else self.attributes

    @property
    def entry(self) -> Any:
        """The first entry of ``multiscales``, which is the image that xvox reads."""
        return self.ome["multiscales"][0]

    @property
    def minor_version(self) -> int:
        """The 4 of version 0.4. If no version is stated, the first multiscale's form decides."""
        first = as_object(self.entry) if get_list(self.ome, "multiscales") else {}
        version = self.ome.get("version", first.get("version"))
        if version is None:
            has_transforms = "coordinateTransformations" in str(first.get("datasets"))
            return 6 if "coordinateSystems" in first else 4 if has_transforms else 3
        if not _VERSIONS.fullmatch(str(version)):
            raise ValueError(
                f"it is OME-Zarr {version}, and xvox reads 0.1 to 0.6. Upgrade xvox, or convert it."
            )
        return int(str(version)[2])


def open_store(location: Location) -> Location:
    if location.name in _METADATA_FILES:
        return location.parent
    if location.is_local:
        zipped = Path(location.address).is_file()
    else:
        zipped = location.name.lower().endswith(ZIP_ENDINGS)
    return location.inside_zip(_METADATA_FILES) if zipped else location


def find_image_group(location: Location, image: str | None) -> Group | None:
    """Return the group of the chosen image, or None if there is no Zarr group."""
    path = "" if image is None else str(image).strip("/")
    group = read_group(location.child(path) if path else location)
    if group is None or "multiscales" in group.ome:
        return group
    inside = list_images_inside(group, _MAX_LISTED)
    if len(inside) == 1:
        return read_group(group.location.child(inside[0]))
    if inside:
        listed = ", ".join(repr(f"{path}/{name}".lstrip("/")) for name in inside[:_MAX_LISTED])
        listed += " and more" if len(inside) > _MAX_LISTED else ""
        raise ImageSelectionError(f"it holds several images. Choose one with image=: {listed}.")
    return group


def read_group(location: Location) -> Group | None:
    # A bucket may answer 403 for an absent key, which must not hide the other name.
    refusals = []
    for name, zarr_format in _METADATA_FILES.items():
        try:
            document = location.child(name).read_json()
        except PermissionError as error:
            refusals.append(error)
            continue
        if document is not None:
            if name == "zarr.json" and isinstance(document, dict):
                document = document.get("attributes", {})
            if not isinstance(document, dict):
                raise ValueError(f"its {name} does not hold an object of attributes. Repair it.")
            return Group(location, zarr_format, document, KEY in document)
    if refusals:
        raise refusals[0]
    return None


def check_multiscales(group: Group | None) -> Finding | None:
    """Return a finding if the group describes no image."""
    if group is None or "multiscales" not in group.ome:
        message = "It has no 'multiscales' metadata. Give the path of an OME-Zarr image."
        return Finding("no-metadata", None, message)
    if not get_list(group.ome, "multiscales"):
        return Finding("no-multiscales", None, "Its 'multiscales' lists no image. Correct it.")
    return None


def list_label_names(group: Group) -> list[str]:
    try:
        return _get_names(read_group(group.location.child("labels")), "labels")
    except PermissionError:
        return []  # The image could be read, so this is how the server says "absent".


def _get_names(group: Group | None, key: str) -> list[str]:
    names = None if group is None else group.ome.get(key, group.attributes.get(key))
    return list(map(str, names)) if isinstance(names, list) else []


def list_images_inside(group: Group, limit: int) -> list[str]:
    """List a plate, well, bioformats2raw collection or ``labels`` group. Stop past ``limit``."""
    found: list[str] = []
    if "plate" in group.ome:
        for well in _get_paths(group.ome["plate"], "wells"):
            inner = read_group(group.location.child(well))
            paths = _get_paths(inner and inner.ome.get("well"), "images")
            found += [f"{well}/{path}" for path in paths]
            if len(found) > limit:
                break
    elif "bioformats2raw.layout" in group.ome:
        if series := _get_names(read_group(group.location.child("OME")), "series"):
            return series
        while len(found) <= limit and read_group(group.location.child(str(len(found)))):
            found.append(str(len(found)))
    return found or _get_paths(group.ome.get("well"), "images") or _get_names(group, "labels")


def _get_paths(holder: Any, key: str) -> list[str]:
    return [str(entry["path"]) for entry in get_list(holder, key) if "path" in as_object(entry)]


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def get_list(holder: Any, key: str) -> list[Any]:
    value = as_object(holder).get(key)
    return value if isinstance(value, list) else []


def get_objects(holder: Any, key: str) -> list[dict[str, Any]]:
    entries = get_list(holder, key)
    if not (entries and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError(f"its multiscales has no list of objects under {key!r}. Correct it.")
    return entries


def omit(mapping: Mapping[Any, Any], keys: Collection[str]) -> dict[Any, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}
