"""Read OME-XML: which page of which file holds each plane, and what the planes show.

tifffile's own reading of it opens only local files, and puts zeros in place of missing ones.
"""

import json
import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.containers.tiff import MAX_PAGES, open_directory
from xvox.containers.tiff_source import ABSENT, make_planes
from xvox.formats.extension import KEY, Extension
from xvox.formats.microscopy.tiff.ome_geometry import read_calibration, read_time
from xvox.formats.microscopy.tiff.series import Choices
from xvox.formats.microscopy.tiff.stack import USE_BIOIO, Stack, make_channel_coords
from xvox.model.extra_coordinates import COLOR
from xvox.storage.location import MAX_METADATA_BYTES, Location

COMPANION = ".companion.ome"

_ROOT = re.compile(r"<(\w+:)?OME[\s>]")
_MAX_PROLOGUE = 2**12


@dataclass(frozen=True, eq=False)
class Document:
    """The XML, with its namespaces removed, and the file that it is in."""

    root: Element
    location: Location

    def list_files(self) -> dict[str, Location]:
        """Map the key of each file that is referred to, as `_get_file_key` gives it."""
        own = self.location
        uuids = {_get_file_key(data): data.findtext("UUID") for data in self.root.iter("TiffData")}
        mine = [
            key for key, uuid in uuids.items() if uuid and uuid.strip() == self.root.get("UUID")
        ]
        if len(uuids) == 1 and "UUID" not in self.root.attrib:
            mine = list(uuids)
        # A file that was renamed still has its old name inside.
        is_renamed = own.name not in uuids and len(mine) == 1 and not is_companion(own)
        selves = {"", own.name, *(mine if is_renamed else ())}
        return {key: own if key in selves else own.parent.child(key) for key in uuids}


def is_companion(location: Location) -> bool:
    return location.name.lower().endswith(COMPANION)


def read_document(location: Location, may_refer: bool = True) -> Document | None:
    """Return the file's OME-XML, or the one that it refers to. Return None for another TIFF."""
    text: str | bytes | None
    if location.name.lower().endswith((COMPANION, ".xml")):
        if (text := location.read_if_present(MAX_METADATA_BYTES)) is None:
            raise FileNotFoundError(f"{location} does not exist. Check the path.")
    elif not _ROOT.search(
        (text := str(open_directory(location).first.description))[:_MAX_PROLOGUE]
    ):
        return None
    if len(text) > MAX_METADATA_BYTES:
        raise ValueError(f"its OME-XML is over the limit of {MAX_METADATA_BYTES >> 20} MiB.")
    try:
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(
            f"its OME-XML is damaged ({error}). Repair it with tiffcomment."
        ) from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    if (reference := root.find("BinaryOnly")) is None or not may_refer:
        return Document(root, location)
    holder = location.parent.child(reference.get("MetadataFile", ""))
    try:
        return read_document(holder, may_refer=False)
    except FileNotFoundError as error:
        raise ValueError(f"its metadata is in {holder.name}, which is missing. Copy it.") from error


def list_ome_images(document: Document) -> Choices:
    files, choices = document.list_files(), Choices()
    for number, image in enumerate(document.root.findall("Image")):
        if (pixels := image.find("Pixels[TiffData]")) is not None:
            sizes = ", ".join(f"{axis} {pixels.get(f'Size{axis}')}" for axis in "TCZYX")
            read = partial(_read_image, document, files, image, pixels)
            choices[str(number)] = f"{image.get('Name', '')} ({sizes})".strip(), read
    if not choices:
        raise ValueError(f"its OME-XML lists no image in a TIFF file. {USE_BIOIO}")
    return choices


def _read_image(
    document: Document, files: dict[str, Location], image: Element, pixels: Element
) -> Stack:
    entries = pixels.findall("TiffData")
    keys = {key: number for number, key in enumerate(dict.fromkeys(map(_get_file_key, entries)))}
    used = tuple(files[key] for key in keys)
    page = open_directory(used[0]).read_page(_get_count(entries[0], "IFD", 0))
    sizes = {axis: _get_count(pixels, f"Size{axis}") for axis in "TCZYX"}
    samples = page.shape[0] * page.shape[4]
    if page.shape[1:4] != (1, sizes["Y"], sizes["X"]) or (sizes["C"] > 1 and sizes["C"] % samples):
        raise ValueError(
            f"its OME-XML gives the sizes {sizes}, but its first plane is {page.describe()}. "
            "Export the image again."
        )
    sizes["C"] = -(-sizes["C"] // samples)
    planes = _list_planes(pixels, sizes, keys, used)
    calibration, notes = read_calibration(pixels, sizes["Z"])
    coords = _read_channels(pixels, sizes["C"]) if samples == 1 or sizes["C"] > 1 else {}
    if sizes["T"] > 1 and (time := read_time(pixels, sizes["T"])) is not None:
        coords["time"] = time
    linked = {link.get("ID") for link in image.iter("AnnotationRef")}
    notices = [
        found for found in document.root.findall("*/*[@Namespace]") if found.get("ID") in linked
    ]
    if any(found.find(".//Modulo/*") is not None for found in notices):
        notes.append("folds further axes, such as angles, into Z, C or T. They stay folded.")
    stack = Stack(used, planes, "TCZSQYXS", calibration, coords, notes=tuple(notes))
    ours = next((found for found in notices if found.get("Namespace") == KEY), None)
    return stack if ours is None else _add_extension(stack, ours, pixels, document.location)


def _get_file_key(data: Element) -> str:
    uuid = data.find("UUID")
    return "" if uuid is None else uuid.get("FileName") or (uuid.text or "").strip()


def _get_count(element: Element, name: str, default: int | None = None) -> int:
    text = element.get(name, str(default)).strip()
    if not (text.isdecimal() and len(text) < 10 and (int(text) or default is not None)):
        raise ValueError(f"its OME-XML gives {name} as {text[:40]!r}. Correct it.")
    return int(text)


def _list_planes(
    pixels: Element, sizes: dict[str, int], keys: dict[str, int], files: tuple[Location, ...]
) -> NDArray[np.int64]:
    """Return the planes along T, C and Z. Each TiffData element places a run of pages."""
    order = pixels.get("DimensionOrder", "")[:1:-1]
    if sorted(order) != sorted("TCZ"):
        raise ValueError(f"its DimensionOrder is {pixels.get('DimensionOrder')!r}. Correct it.")
    shape = [sizes[axis] for axis in order]
    if (total := math.prod(shape)) > MAX_PAGES:
        raise ValueError(f"it has {total} planes, and the limit is {MAX_PAGES}. {USE_BIOIO}")
    planes, placed = make_planes(ABSENT, np.zeros(total)), 0
    for data in pixels.iter("TiffData"):
        first = [_get_count(data, f"First{axis}", 0) for axis in order]
        if any(at >= size for at, size in zip(first, shape, strict=True)):
            raise ValueError(f"a TiffData starts at {first} of {order}, past {shape}. Correct it.")
        file, start = keys[_get_file_key(data)], int(np.ravel_multi_index(first, shape))
        count = _get_count(data, "PlaneCount", _get_count(data, "NumPlanes", 0))
        if not count and data.get("PlaneCount") is None:
            count = 1 if "IFD" in data.attrib else open_directory(files[file]).count_pages()
        count = min(count, total - start)
        if (placed := placed + count) > 2 * MAX_PAGES:
            raise ValueError("its TiffData elements overlap. Correct them.")
        planes[start : start + count, 0] = file
        planes[start : start + count, 1] = _get_count(data, "IFD", 0) + np.arange(count)
    if not placed:
        raise ValueError("its TiffData elements list no plane. Export the image again.")
    return planes.reshape(*shape, 3).transpose(*map(order.index, "TCZ"), 3)


def _read_channels(pixels: Element, count: int) -> dict[Hashable, xr.Variable]:
    channels, found = pixels.findall("Channel"), {}
    if len(channels) != count:
        return {}
    if any(names := [channel.get("Name", "") for channel in channels]):
        found["channel"] = names
    # A colour is RGBA in one signed number, and white if it is left out.
    colors = [channel.get("Color", "-1") for channel in channels]
    if set(colors) != {"-1"} and all(re.fullmatch(r"-?\d{1,10}", color) for color in colors):
        found[COLOR] = [f"#{int(color) >> 8 & 0xFFFFFF:06X}" for color in colors]
    return make_channel_coords(found)


def make_fingerprint(pixels: Element) -> list[Any]:
    """Return what the extension depends on, rounded to survive another tool's copy."""
    sizes = [_get_count(pixels, f"Size{axis}") for axis in "TCZYX"]
    found, _ = read_calibration(pixels, sizes[2])
    time = read_time(pixels, sizes[0]) if sizes[0] > 1 else None
    ends = () if time is None else time.values[[0, 1, -1]]
    numbers = [float(f"{number or 0:.6g}") for number in (*found.sizes, *found.origin, *ends)]
    channels = [
        coordinate.values.tolist() for coordinate in _read_channels(pixels, sizes[1]).values()
    ]
    return [sizes, found.units, numbers, channels]


def _add_extension(stack: Stack, annotation: Element, pixels: Element, source: Location) -> Stack:
    try:
        stored = json.loads(annotation.findtext("Value", ""))
    except (RecursionError, ValueError) as error:
        raise ValueError(f"its annotation {KEY!r} is not JSON ({error}). Remove it.") from error
    if (extension := Extension.from_json(stored, make_fingerprint(pixels), source)) is None:
        return stack
    return replace(stack, coords={}, notes=(), kept=str(stored.get("axes")), extension=extension)
