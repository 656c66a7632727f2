"""3D Slicer's segments, to and from the names and colours of labels.

Segments that overlap lie in several layers, along one more axis, and may share a value.
"""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.bricks.halve import as_dask
from xvox.model.meaning import LABEL_MARK

LAYER = "segment_layer"

_FIELD = re.compile(r"Segment(\d+)_(.+)")
_MAX_SEGMENTS = 2**13  # more would not fit in a header

Segments = dict[tuple[int, int], dict[str, str]]  # the fields, by layer and label value


def is_segment_key(key: Hashable) -> bool:
    return bool(_FIELD.fullmatch(str(key))) or str(key).startswith("Segmentation_")


def is_segmentation(pairs: Mapping[Any, Any]) -> bool:
    """A fractional labelmap holds the share of each voxel, and no labels."""
    kinds = (pairs.get(f"Segmentation_{word}Representation") for word in ("Source", "Master"))
    return "Segment0_ID" in pairs and "Fractional labelmap" not in kinds


def _segments_of(pairs: Mapping[Any, Any]) -> Segments:
    numbered: dict[int, dict[str, str]] = {}
    for key, text in pairs.items():
        if match := _FIELD.fullmatch(str(key)):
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
    for (_, value), fields in _segments_of(pairs).items():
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


def layer_coordinate(
    pairs: Mapping[Any, Any], sizes: Mapping[str, int]
) -> dict[Hashable, xr.Variable]:
    if len(sizes) != 1 or not is_segmentation(pairs):
        return {}
    return {LAYER: xr.Variable(list(sizes), np.arange(*sizes.values()))}


def describe_segments(array: xr.DataArray) -> dict[str, str]:
    """Return the keys for labels that have names or colours. The voxels are read for this.

    Slicer loads only the segments that are listed, so values without a name are listed too.
    """
    if LABEL_MARK not in array.attrs:
        return {}
    table, source = array.attrs[LABEL_MARK], _segments_of(array.attrs)
    names, colors = _by_value(table, "properties", "name"), _by_value(table, "colors", "rgba")
    is_layered = LAYER in array.coords and bool(source)
    if array.ndim > 3 + is_layered or not (names or colors or is_layered):
        return {}
    data = array.data if array.ndim == 4 else array.data[np.newaxis]
    layers = np.broadcast_to(array[LAYER].values if is_layered else 0, len(data)).tolist()
    extent = " ".join(f"0 {size - 1}" for size in array.shape[:-4:-1])
    listed: list[dict[str, str]] = []
    for position, layer in enumerate(layers):
        known = {value: fields for (stated, value), fields in source.items() if stated == layer}
        # Without layers the table decides, since the keys may be those of another image.
        stated_values = set(known) if is_layered else {*names, *colors}
        for value in sorted({*_values_in(data[position]), *stated_values} - {0}):
            former = known.get(value, {}) if value in stated_values else {}
            fields = _fields(former, names.get(value), colors.get(value), value)
            place = {"Extent": extent, "LabelValue": str(value), "Layer": str(position)}
            listed.append({"ID": f"Segment_{position}_{value}"} | fields | place)
    if not 0 < len(listed) <= _MAX_SEGMENTS:
        return {}
    pairs = {
        f"Segment{number}_{field}": text
        for number, fields in enumerate(listed)
        for field, text in fields.items()
    }
    # The offset places the voxels in the source's grid, which a crop or a flip has left.
    return pairs | {
        str(key): str(text)
        for key, text in array.attrs.items()
        if str(key).startswith("Segmentation_") and not str(key).endswith("ExtentOffset")
    }


def _by_value(table: Mapping[str, Any], listing: str, key: str) -> dict[int, Any]:
    entries = table.get(listing)
    return {
        int(entry["label-value"]): entry[key]
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and key in entry
        if isinstance(entry.get("label-value"), int | float | np.integer)
    }


def _values_in(volume: Any) -> list[int]:
    values = np.asarray(np.unique(as_dask(volume, volume.shape)))
    return list(map(int, values[np.isfinite(values)]))


def _fields(source: dict[str, str], name: Any, rgba: Any, value: int) -> dict[str, str]:
    """A segment that was renamed is another thing, so it loses its identifier and its terms."""
    fields = dict(source) if name is None or name == source.get("Name") else {"Name": str(name)}
    fields.setdefault("Name", f"Label_{value}")
    if isinstance(rgba, list | tuple) and _to_rgba(fields.get("Color", "")) != list(rgba):
        fields["Color"] = " ".join(f"{part / 255:.6g}" for part in rgba[:3])
    return fields
