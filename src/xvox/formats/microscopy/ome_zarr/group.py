"""Find an image's metadata in a store."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from xvox.formats.base import ImageSelectionError
from xvox.formats.extension import KEY
from xvox.storage.location import Location

ZIP_ENDINGS = (".ozx", ".zip")
MAX_IMAGES = 2**20

_VERSIONS = re.compile(r"0\.[1-6](\D.*)?|0\.9\.dev\d+")
_METADATA_FILES: dict[str, Literal[2, 3]] = {"zarr.json": 3, ".zattrs": 2}
_MAX_LISTED = 12


@dataclass(frozen=True)
class Group:
    """``is_complete`` says that xvox wrote it, and so left out no file of its arrays."""

    location: Location
    zarr_format: Literal[2, 3]
    attributes: dict[str, Any]
    is_complete: bool = False

    @property
    def file(self) -> Location:
        return self.location.child("zarr.json" if self.zarr_format == 3 else ".zattrs")

    @property
    def ome(self) -> dict[str, Any]:
        """From 0.5 the OME keys are under ``ome``; before, at the top."""
        nested = self.attributes.get("ome")
        return nested if isinstance(nested, dict) else self.attributes

    @property
    def minor_version(self) -> int:
        """If none is stated, the one that the first multiscale is written like."""
        multiscales = self.ome.get("multiscales")
        first = multiscales[0] if isinstance(multiscales, list) and multiscales else None
        first = first if isinstance(first, dict) else {}
        version = self.ome.get("version", first.get("version"))
        if version is None:
            has_transforms = "coordinateTransformations" in str(first.get("datasets"))
            return 6 if "coordinateSystems" in first else 4 if has_transforms else 3
        if not _VERSIONS.fullmatch(str(version)):
            raise ValueError(
                f"it is OME-Zarr {version}, and xvox reads 0.1 to 0.6. Upgrade xvox, or convert it."
            )
        return int(str(version)[2])


def store_at(location: Location) -> Location:
    if location.name in _METADATA_FILES:
        return location.parent
    if location.is_local:
        zipped = Path(location.address).is_file()
    else:
        zipped = location.name.lower().endswith(ZIP_ENDINGS)
    return location.inside_zip(_METADATA_FILES) if zipped else location


def image_group(location: Location, image: str | None) -> Group | None:
    """The group of the chosen image, or None if there is no Zarr group."""
    path = "" if image is None else str(image).strip("/")
    group = read_group(location.child(path) if path else location)
    if group is None or "multiscales" in group.ome:
        return group
    inside = images_inside(group, _MAX_LISTED)
    if len(inside) == 1:
        return read_group(group.location.child(inside[0]))
    if inside:
        listed = ", ".join(repr(f"{path}/{one}".lstrip("/")) for one in inside[:_MAX_LISTED])
        more = " and more" if len(inside) > _MAX_LISTED else ""
        raise ImageSelectionError(
            f"it holds several images. Choose one with image=: {listed}{more}."
        )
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


def label_names(group: Group) -> list[str]:
    """Those of an image, under ``labels/``."""
    try:
        return _names(read_group(group.location.child("labels")), "labels")
    except PermissionError:
        return []  # The image could be read, so this is how the server says "absent".


def _names(group: Group | None, key: str) -> list[str]:
    names = None if group is None else group.ome.get(key, group.attributes.get(key))
    return list(map(str, names)) if isinstance(names, list) else []


def images_inside(group: Group, enough: int) -> list[str]:
    """Those of a plate, well, bioformats2raw collection or ``labels``; it stops past ``enough``."""
    found: list[str] = []
    if "plate" in group.ome:
        for well in _paths(group.ome["plate"], "wells"):
            inner = read_group(group.location.child(well))
            found += [
                f"{well}/{path}" for path in _paths(inner and inner.ome.get("well"), "images")
            ]
            if len(found) > enough:
                break
    elif "bioformats2raw.layout" in group.ome:
        if series := _names(read_group(group.location.child("OME")), "series"):
            return series
        while len(found) <= enough and read_group(group.location.child(str(len(found)))):
            found.append(str(len(found)))
    return found or _paths(group.ome.get("well"), "images") or _names(group, "labels")


def _paths(holder: Any, key: str) -> list[str]:
    entries = holder.get(key) if isinstance(holder, dict) else None
    if not isinstance(entries, list):
        return []
    return [str(entry["path"]) for entry in entries if isinstance(entry, dict) and "path" in entry]
