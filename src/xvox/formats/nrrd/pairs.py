"""A header's key/value pairs, to and from attributes."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import xarray as xr

from xvox.formats.extension import KEY
from xvox.formats.nrrd import diffusion, segments
from xvox.formats.nrrd.header import is_field
from xvox.model.meaning import LABEL_MARK
from xvox.model.spaces import ATTRIBUTE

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


def convert_to_attrs(pairs: Mapping[str, str]) -> dict[Hashable, Any]:
    attrs: dict[Hashable, Any] = {key: text for key, text in pairs.items() if _is_attribute(key)}
    if segments.is_segmentation(pairs):
        attrs[LABEL_MARK] = segments.read_label_table(pairs)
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
        if not (
            is_field(key) or segments.is_segment_key(key) or diffusion.is_diffusion_key(key, text)
        )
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
