"""Convert a NRRD header's key/value pairs to and from attributes and coordinates.

3D Slicer's segments become the names and colours of labels. Segments that overlap lie in several
layers, along one more axis, and may share a value. `diffusion` handles the diffusion keys.
"""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.formats.extension import KEY
from xvox.formats.medical.nrrd.diffusion import is_diffusion_key
from xvox.formats.medical.nrrd.geometry import Coords
from xvox.formats.medical.nrrd.header import is_field
from xvox.model.frame import ATTRIBUTE
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.multiscale.downsample import as_dask

_LAYER = "segment_layer"
_SEGMENT_KEY = re.compile(r"Segment(\d+)_(.+)")
_MAX_SEGMENTS = 2**13  # more would not fit in a header

_Segments = dict[tuple[int, int], dict[str, str]]  # the fields, by layer and label value

# Converters copy DICOM's tags, the patient's name among them.
_DICOM_KEY = re.compile(r"[0-9a-f]{4}[|,][0-9a-f]{4}|dicom", re.IGNORECASE)
# ITK copies its source's geometry into keys, which would go stale when the array changes.
_ITK_GEOMETRY = re.compile(
    r"ITK_original_\w+|(pix)?dim\[\d\]|srow_[xyz]|quatern_[bcd]|qoffset_[xyz]|qto_xyz|qfac"
    r"|[qs]form_code(_name)?"
)
_PLAIN_KEY = re.compile(r"\w([\w .\-/()\[\]]*[\w.)\]])?", re.ASCII)
# 3D Slicer's sequences name their axis of volumes by its position in the file.
_INDEX_KEY = re.compile(r"axis \d+ index (values|type)")
_INDEX, _FRAME_LABEL = "index_value", "frame_label"
_FRAME_KEYS = ("MultiVolume.FrameLabels", "MultiVolume.NumberOfFrames")


def is_segment_key(key: Hashable) -> bool:
    return bool(_SEGMENT_KEY.fullmatch(str(key))) or str(key).startswith("Segmentation_")


def is_segmentation(pairs: Mapping[Any, Any]) -> bool:
    """Return whether the keys describe labels. A fractional labelmap holds shares instead."""
    kinds = (pairs.get(f"Segmentation_{word}Representation") for word in ("Source", "Master"))
    return "Segment0_ID" in pairs and "Fractional labelmap" not in kinds


def _parse_segments(pairs: Mapping[Any, Any]) -> _Segments:
    numbered: dict[int, dict[str, str]] = {}
    for key, text in pairs.items():
        if match := _SEGMENT_KEY.fullmatch(str(key)):
            numbered.setdefault(int(match[1]), {})[match[2]] = str(text)
    segments = {}
    for number, fields in sorted(numbered.items()):
        # Early files have neither field, and one layer of 0 and 1 for each segment.
        layer = fields.get("Layer", "0" if "LabelValue" in fields else str(number))
        try:
            segments[int(layer), int(fields.get("LabelValue", 1))] = fields
        except ValueError:
            continue
    return segments


def read_label_table(pairs: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the ``image-label`` attribute. A value that several segments share has no entry."""
    by_value: dict[int, list[dict[str, str]]] = {}
    for (_, value), fields in _parse_segments(pairs).items():
        by_value.setdefault(value, []).append(fields)
    table: dict[str, Any] = {}
    for value, (fields, *others) in by_value.items():
        if "Name" in fields and not others:
            entry = {"label-value": value, "name": fields["Name"]}
            table.setdefault("properties", []).append(entry)
        if (rgba := _to_rgba(fields.get("Color", ""))) and not others:
            table.setdefault("colors", []).append({"label-value": value, "rgba": rgba})
    return table


def _to_rgba(text: str) -> list[int] | None:
    try:
        red, green, blue = (round(255 * min(max(float(part), 0), 1)) for part in text.split())
    except ValueError:
        return None
    return [red, green, blue, 255]


def make_layer_coords(pairs: Mapping[Any, Any], sizes: Mapping[str, int]) -> Coords:
    if len(sizes) != 1 or not is_segmentation(pairs):
        return {}
    return {_LAYER: xr.Variable(list(sizes), np.arange(*sizes.values()))}


def describe_segments(array: xr.DataArray) -> dict[str, str]:
    """Return the keys for labels that have names or colours. The voxels are read for this.

    Slicer loads only the segments that are listed, so values without a name are listed too.
    """
    if LABEL_ATTRIBUTE not in array.attrs:
        return {}
    table = array.attrs[LABEL_ATTRIBUTE]
    source = _parse_segments(array.attrs)
    names = _index_by_value(table, "properties", "name")
    colors = _index_by_value(table, "colors", "rgba")
    is_layered = _LAYER in array.coords and bool(source)
    if array.ndim > 3 + is_layered or not (names or colors or is_layered):
        return {}
    data = array.data if array.ndim == 4 else array.data[np.newaxis]
    layers = np.broadcast_to(array[_LAYER].values if is_layered else 0, len(data)).tolist()
    extent = " ".join(f"0 {size - 1}" for size in array.shape[:-4:-1])
    listed: list[dict[str, str]] = []
    for position, layer in enumerate(layers):
        known = {value: fields for (stated, value), fields in source.items() if stated == layer}
        # Without layers the table decides, since the keys may be those of another image.
        stated_values = set(known) if is_layered else {*names, *colors}
        for value in sorted({*_list_values(data[position]), *stated_values} - {0}):
            former = known.get(value, {}) if value in stated_values else {}
            fields = _make_fields(former, names.get(value), colors.get(value), value)
            place = {"Extent": extent, "LabelValue": str(value), "Layer": str(position)}
            listed.append({"ID": f"Segment_{position}_{value}"} | fields | place)
    if not 0 < len(listed) <= _MAX_SEGMENTS:
        return {}
    pairs = {
        f"Segment{number}_{field}": text
        for number, fields in enumerate(listed)
        for field, text in fields.items()
    }
    # The extent offset refers to the source's grid, so it would be wrong after a crop or a flip.
    return pairs | {
        str(key): str(text)
        for key, text in array.attrs.items()
        if str(key).startswith("Segmentation_") and not str(key).endswith("ExtentOffset")
    }


def _index_by_value(table: Mapping[str, Any], listing: str, key: str) -> dict[int, Any]:
    entries = table.get(listing)
    return {
        int(entry["label-value"]): entry[key]
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and key in entry
        if isinstance(entry.get("label-value"), int | float | np.integer)
    }


def _list_values(volume: Any) -> list[int]:
    values = np.asarray(np.unique(as_dask(volume, volume.shape)))
    return list(map(int, values[np.isfinite(values)]))


def _make_fields(source: dict[str, str], name: Any, rgba: Any, value: int) -> dict[str, str]:
    """Return a segment's fields. A renamed segment is a new one, so it loses its ID and tags."""
    fields = dict(source) if name is None or name == source.get("Name") else {"Name": str(name)}
    fields.setdefault("Name", f"Label_{value}")
    if isinstance(rgba, list | tuple) and _to_rgba(fields.get("Color", "")) != list(rgba):
        fields["Color"] = " ".join(f"{part / 255:.6g}" for part in rgba[:3])
    return fields


def convert_to_attrs(pairs: Mapping[str, str]) -> dict[Hashable, Any]:
    attrs: dict[Hashable, Any] = {key: text for key, text in pairs.items() if _is_attribute(key)}
    if is_segmentation(pairs):
        attrs[LABEL_ATTRIBUTE] = read_label_table(pairs)
    return attrs


def _is_attribute(key: str) -> bool:
    is_ours = key in (KEY, ATTRIBUTE, LABEL_ATTRIBUTE) or key.startswith(f"{KEY}_remarks")
    return not (is_ours or _DICOM_KEY.match(key) or _ITK_GEOMETRY.fullmatch(key))


def convert_from_attrs(attrs: Mapping[Hashable, Any]) -> dict[str, str]:
    """Return the text attributes that every NRRD reader would read back unchanged."""
    return {
        key: text
        for key, text in attrs.items()
        if isinstance(key, str) and _PLAIN_KEY.fullmatch(key) and _is_attribute(key)
        if isinstance(text, str) and text == text.strip() and text.replace("\n", "").isprintable()
        if not (is_field(key) or is_segment_key(key) or is_diffusion_key(key, text))
    }


def take_frame_lists(pairs: dict[str, str], sizes: Mapping[str, int]) -> Coords:
    """Remove 3D Slicer's lists with an entry for each volume, and return them as coordinates."""
    if len(sizes) != 1:
        return {}
    ((dim, count),) = sizes.items()
    coords = Coords()
    keys = {match[1]: key for key in pairs if (match := _INDEX_KEY.fullmatch(key))}
    if len(values := pairs.get(keys.get("values", ""), "").split()) == count:
        del pairs[keys["values"]]
        attrs = {"type": pairs.pop(keys["type"])} if "type" in keys else {}
        coords[_INDEX] = xr.Variable(dim, values, attrs)
    if _FRAME_KEYS[0] in pairs and len(labels := pairs[_FRAME_KEYS[0]].split(",")) == count:
        coords[_FRAME_LABEL] = xr.Variable(dim, labels)
        for key in _FRAME_KEYS:
            pairs.pop(key, None)
    return coords


def describe_frame_lists(array: xr.DataArray) -> dict[str, str]:
    along = {
        name: coordinate
        for name, coordinate in array.coords.variables.items()
        if array.ndim == 4 and coordinate.dims == array.dims[:1]
    }
    pairs = {}
    if _INDEX in along:
        pairs["axis 3 index type"] = str(along[_INDEX].attrs.get("type", "text"))
        pairs["axis 3 index values"] = " ".join(map(str, along[_INDEX].values))
    if _FRAME_LABEL in along:
        pairs[_FRAME_KEYS[0]] = ",".join(map(str, along[_FRAME_LABEL].values))
        pairs[_FRAME_KEYS[1]] = str(len(array))
    return pairs
