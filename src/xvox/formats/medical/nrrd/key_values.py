"""Diffusion weighting as NA-MIC's ``DWMRI_`` keys, to and from coordinates.
3D Slicer's segments, to and from the names and colours of labels.

Segments that overlap lie in several layers, along one more axis, and may share a value.
A header's key/value pairs, to and from attributes.
"""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.extension import KEY
from xvox.formats.medical.nrrd.header import is_field
from xvox.geometry.affines import Floats
from xvox.model.frame import ATTRIBUTE
from xvox.model.meaning import LABEL_MARK
from xvox.model.vectors import (
    B_VALUE,
    GRADIENTS,
    gradient_coordinates,
    has_gradients,
    turn_gradients,
)
from xvox.multiscale.downsample import as_dask

NOMINAL = "DWMRI_b-value"

_VOLUME_KEY = re.compile(r"DWMRI_(gradient|B-matrix|NEX)_(\d+)", re.IGNORECASE)
_COUNTS = {"gradient": 3, "b-matrix": 6, "nex": 1}
_SYMMETRIC = [0, 1, 2, 1, 3, 4, 2, 4, 5]
_ROUNDING = 2e-5  # of the nominal b-value, which gradients of five decimals leave

LAYER = "segment_layer"

_FIELD = re.compile(r"Segment(\d+)_(.+)")
_MAX_SEGMENTS = 2**13  # more would not fit in a header

Segments = dict[tuple[int, int], dict[str, str]]  # the fields, by layer and label value

# Converters copy DICOM's tags, the patient's name among them.
_DICOM_KEY = re.compile(r"[0-9a-f]{4}[|,][0-9a-f]{4}|dicom", re.IGNORECASE)
# ITK copies the geometry of its source into keys, which would not follow a change.
_ITK_GEOMETRY = re.compile(
    r"ITK_original_\w+|(pix)?dim\[\d\]|srow_[xyz]|quatern_[bcd]|qoffset_[xyz]|qto_xyz|qfac"
    r"|[qs]form_code(_name)?"
)
_PLAIN_KEY = re.compile(r"\w([\w .\-/()\[\]]*[\w.)\]])?", re.ASCII)
# 3D Slicer's sequences name their axis of volumes by its place in the file.
_INDEX_KEY = re.compile(r"axis \d+ index (values|type)")
_INDEX, _FRAME_LABEL = "index_value", "frame_label"
_FRAME_KEYS = ("MultiVolume.FrameLabels", "MultiVolume.NumberOfFrames")


def is_diffusion_key(key: Hashable, value: object) -> bool:
    is_modality = key == "modality" and str(value).strip().upper() == "DWMRI"
    return is_modality or key == NOMINAL or bool(_VOLUME_KEY.fullmatch(str(key)))


def take_diffusion_coordinates(
    pairs: dict[Any, Any], sizes: Mapping[str, int], source: object
) -> dict[Hashable, xr.Variable]:
    """Remove the keys from ``pairs``, and return coordinates in the measurement frame."""
    if not any(_VOLUME_KEY.fullmatch(str(key)) for key in pairs):
        return {}
    try:
        if len(sizes) != 1:
            raise ValueError(f"it has {len(sizes)} axes beside those of space, not 1")
        ((dim, count),) = sizes.items()
        table = _table(pairs, count)
    except ValueError as error:
        warn(f"{source} opens without diffusion gradients, since {error}. Correct its DWMRI keys.")
        return {}
    if table.shape[1] == 3:
        directions, weights = table, np.square(table).sum(axis=1)
    else:
        matrices = table[:, _SYMMETRIC].reshape(-1, 3, 3)
        directions, weights = _main_axes(matrices), np.linalg.norm(matrices, axis=(1, 2))
    return gradient_coordinates(dim, take_nominal_b_value(pairs, weights), directions)


def _table(pairs: Mapping[Any, Any], count: int) -> Floats:
    stated: dict[str, dict[int, list[float]]] = {kind: {} for kind in _COUNTS}
    for key, text in pairs.items():
        if match := _VOLUME_KEY.fullmatch(str(key)):
            kind = match[1].lower()
            stated[kind][int(match[2])] = _numbers(key, str(text), _COUNTS[kind])
    rows = stated["gradient"] or stated["b-matrix"]
    for first, (repeats,) in stated["nex"].items():
        if first in rows:
            later = range(first + 1, min(first + int(repeats), count + 1))
            rows = dict.fromkeys(later, rows[first]) | rows
    if sorted(rows) != list(range(count)):
        raise ValueError(f"it has {count} volumes, and {len(rows)} gradients up to another number")
    return np.array([rows[volume] for volume in range(count)])


def _numbers(key: str, text: str, count: int) -> list[float]:
    try:
        numbers = [float(word) for word in re.findall(r"[^\s,()]+", text)]
    except ValueError:
        numbers = []
    if len(numbers) != count or not all(abs(number) < 1e30 for number in numbers):
        raise ValueError(f"{key} is {text!r:.60}, which is not {count} finite numbers")
    return numbers


def _main_axes(matrices: Floats) -> Floats:
    """A B-matrix has no sign, so each direction's largest component is made positive."""
    values, axes = np.linalg.eigh(matrices)
    main = axes[:, :, 2]
    signs = np.sign(np.take_along_axis(main, np.abs(main).argmax(axis=1)[:, None], axis=1))
    has_direction = values[:, 2:] - values[:, 1:2] > 1e-6 * np.abs(values[:, 2:])
    directions: Floats = main * signs * has_direction
    return directions


def take_nominal_b_value(
    pairs: dict[Any, Any], weights: Floats, least: float = 0.0
) -> Floats | None:
    """Remove the keys, and return the b-values. The nominal one is that of the largest weight."""
    text = pairs.get(NOMINAL)
    for key in [key for key, value in pairs.items() if is_diffusion_key(key, value)]:
        del pairs[key]
    if text is None:
        return None
    try:
        (nominal,) = _numbers(NOMINAL, str(text), 1)
    except ValueError as error:
        warn(f"The diffusion series has no b-values, since {error}. Correct it.")
        return None
    b_values = nominal * weights / (max(weights.max(), least) or 1.0)
    whole = np.round(b_values)
    return np.where(np.abs(b_values - whole) <= _ROUNDING * nominal, whole, b_values)


def describe_diffusion(array: xr.DataArray, linear: Floats) -> tuple[dict[str, str], list[str]]:
    """Return the keys, and the coordinates that they hold exactly. ``linear`` leads to the file."""
    coords = array.coords.variables
    names = [name for name in (B_VALUE, *GRADIENTS) if name in coords]
    if not has_gradients(coords) or not any(coords[name].ndim for name in names):
        return {}, []
    if array.ndim != 4 or any(coords[name].dims != array.dims[:1] for name in names):
        warn("NRRD holds gradients for one axis of volumes only, so only xvox will see these.")
        return {}, []
    table = np.column_stack([part.values for part in turn_gradients(coords, linear).values()])
    pairs, is_exact = {"modality": "DWMRI"}, bool(np.isfinite(table).all())
    table = np.nan_to_num(table)
    if B_VALUE in coords:
        b_values, lengths = coords[B_VALUE].values.astype(float), np.linalg.norm(table, axis=1)
        if ((b_values > 0) & (lengths == 0)).any():
            warn(
                "NRRD has no b-value for a volume without a direction, such as a trace image, so "
                "other tools will take it for b = 0."
            )
        weighted = np.where((lengths > 0) & (b_values > 0), b_values, 0)
        scales = np.sqrt(weighted / (weighted.max() or 1.0)) / np.where(lengths > 0, lengths, 1)
        table, pairs[NOMINAL] = table * scales[:, np.newaxis], f"{weighted.max():.15g}"
        is_exact &= np.array_equal(np.round(weighted), b_values)
        is_exact &= np.array_equal(weighted > 0, lengths > 0)
    for volume, row in enumerate((table + 0.0).tolist()):
        pairs[f"DWMRI_gradient_{volume:04}"] = " ".join(map(repr, row))
    return pairs, names if is_exact else []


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


def convert_to_attrs(pairs: Mapping[str, str]) -> dict[Hashable, Any]:
    attrs: dict[Hashable, Any] = {key: text for key, text in pairs.items() if _is_attribute(key)}
    if is_segmentation(pairs):
        attrs[LABEL_MARK] = read_label_table(pairs)
    return attrs


def _is_attribute(key: str) -> bool:
    is_ours = key in (KEY, ATTRIBUTE, LABEL_MARK) or key.startswith(f"{KEY}_remarks")
    return not (is_ours or _DICOM_KEY.match(key) or _ITK_GEOMETRY.fullmatch(key))


def convert_from_attrs(attrs: Mapping[Hashable, Any]) -> dict[str, str]:
    """Return the text attributes that every reader parses back as they are."""
    return {
        key: text
        for key, text in attrs.items()
        if isinstance(key, str) and _PLAIN_KEY.fullmatch(key) and _is_attribute(key)
        if isinstance(text, str) and text == text.strip() and text.replace("\n", "").isprintable()
        if not (is_field(key) or is_segment_key(key) or is_diffusion_key(key, text))
    }


def take_frame_lists(
    pairs: dict[str, str], sizes: Mapping[str, int]
) -> dict[Hashable, xr.Variable]:
    """Remove 3D Slicer's lists with an entry for each volume, and return them as coordinates."""
    if len(sizes) != 1:
        return {}
    ((dim, count),) = sizes.items()
    coords: dict[Hashable, xr.Variable] = {}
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


def frame_list_pairs(array: xr.DataArray) -> dict[str, str]:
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
