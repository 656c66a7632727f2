"""Find an image's metadata in a store."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from xvox.storage.location import Location

_VERSIONS = ("0.4", "0.5")
_METADATA_FILES: dict[str, Literal[2, 3]] = {"zarr.json": 3, ".zattrs": 2}
_MOST_LISTED = 12


@dataclass(frozen=True)
class Group:
    location: Location
    zarr_format: Literal[2, 3]
    attributes: dict[str, Any]

    @property
    def ome(self) -> dict[str, Any]:
        """0.5 nests the OME keys under ``ome``; 0.4 has them at the top."""
        nested = self.attributes.get("ome")
        return nested if isinstance(nested, dict) else self.attributes


def image_group(location: Location, image: str | None) -> Group | None:
    """The group of the chosen image, or None if there is no Zarr group."""
    group = _read_group(location if image is None else location.child(str(image).strip("/")))
    if group is None or "multiscales" in group.ome:
        return group
    inside = _images_inside(group)
    if len(inside) == 1:
        return _read_group(group.location.child(inside[0]))
    if inside:
        prefix = "" if image is None else f"{image}/"
        listed = ", ".join(repr(prefix + path) for path in inside[:_MOST_LISTED])
        more = " and more" if len(inside) > _MOST_LISTED else ""
        raise ValueError(f"it holds several images. Choose one with image=: {listed}{more}.")
    return group


def require_known_version(group: Group) -> None:
    multiscales = group.ome.get("multiscales")
    first = multiscales[0] if isinstance(multiscales, list) and multiscales else None
    fallback = first.get("version") if isinstance(first, dict) else None
    version = group.ome.get("version", fallback)
    if version is not None and str(version) not in _VERSIONS:
        raise ValueError(
            f"it is OME-Zarr {version}, and xvox reads {' and '.join(_VERSIONS)}. "
            "Convert it, for example with ngff-zarr."
        )


def _read_group(location: Location) -> Group | None:
    # A bucket may answer 403 for an absent key, which must not hide the other name.
    refusals = []
    for name, zarr_format in _METADATA_FILES.items():
        try:
            text = location.child(name).read_if_present()
        except PermissionError as error:
            refusals.append(error)
            continue
        if text is not None:
            return Group(location, zarr_format, _attributes(name, text))
    if refusals:
        raise refusals[0]
    return None


def _attributes(name: str, text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its {name} is not valid JSON ({error}). Repair that file.") from error
    if name == "zarr.json" and isinstance(document, dict):
        document = document.get("attributes", {})
    if not isinstance(document, dict):
        raise ValueError(f"its {name} does not hold an object of attributes. Repair that file.")
    return document


def _images_inside(group: Group) -> list[str]:
    """The first few images of a plate, a well or a bioformats2raw collection."""
    found: list[str] = []
    if "plate" in group.ome:
        for well in _paths(group.ome["plate"], "wells"):
            inner = _read_group(group.location.child(well))
            found += [
                f"{well}/{path}" for path in _paths(inner and inner.ome.get("well"), "images")
            ]
            if len(found) > _MOST_LISTED:
                break
    elif "bioformats2raw.layout" in group.ome:
        listing = _read_group(group.location.child("OME"))
        if listing is not None and isinstance(series := listing.ome.get("series"), list):
            return list(map(str, series))
        while len(found) <= _MOST_LISTED and _read_group(group.location.child(str(len(found)))):
            found.append(str(len(found)))
    return found or _paths(group.ome.get("well"), "images")


def _paths(holder: Any, key: str) -> list[str]:
    entries = holder.get(key) if isinstance(holder, dict) else None
    if not isinstance(entries, list):
        return []
    return [str(entry["path"]) for entry in entries if isinstance(entry, dict) and "path" in entry]
