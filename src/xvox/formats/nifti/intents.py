"""What the header says that the values are, and whether that still holds when they are saved."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.nifti import components
from xvox.formats.nifti.header import LABEL_INTENTS, shape_of
from xvox.formats.nifti.notes import fit_text, text_of
from xvox.geometry.affines import Floats, unit_columns
from xvox.model.meaning import LABEL_MARK, MEASURED_MODALITIES, is_intensities
from xvox.model.vectors import component_dim, is_whole_field

INTENT = "nifti_intent"
STATISTICS = range(2, 25)

_PARAMETERS = ("intent_p1", "intent_p2", "intent_p3")
_MAX_NAME_LENGTH = 16
_TIME_SERIES = 2001
_FIELDS = (components.DISPLACEMENT, components.VECTOR)
# Matrices and FSL's warps, whose components most tools measure along the voxel axes.
_ALONG_VOXELS = (components.MATRIX, components.SYMMETRIC_MATRIX, 2006, 2007, 2008, 2009)
_NOT_MEASURED_SUFFIXES = ("mask", "dseg")


def read_intent_attrs(
    header: Any, affine: Floats, fifth: xr.Variable | None
) -> dict[Hashable, Any]:
    """Return the mark of labels, and the intent unless the array itself implies all of it."""
    code, name = int(header["intent_code"]), text_of(header, "intent_name")
    parameters = [float(str(header[field][()])) for field in _PARAMETERS]
    parameters = [number if math.isfinite(number) else 0.0 for number in parameters]
    attrs: dict[Hashable, Any] = {LABEL_MARK: {}} if code in LABEL_INTENTS else {}
    is_field = fifth is not None and is_whole_field(fifth)
    is_implied = code in (0, LABEL_INTENTS[0]) or is_field
    is_implied |= code == components.VECTOR and fifth is not None
    if is_implied and not name and not any(parameters):
        return attrs
    intent: dict[str, Any] = {"code": code, "parameters": parameters, "name": name}
    if code > LABEL_INTENTS[-1] or len(_further_sizes(header)) > 1:
        intent["sizes"] = _further_sizes(header)
    if code in _ALONG_VOXELS:
        intent["axes"] = (np.round(unit_columns(affine), 6) + 0.0).tolist()
    return attrs | {INTENT: intent}


def _further_sizes(header: Any) -> list[int]:
    """Of a fifth axis and later ones, the fourth does not count."""
    sizes = np.trim_zeros(np.subtract(shape_of(header)[3:], 1), "b") + 1
    return [1, *map(int, sizes[1:])] if len(sizes) > 1 else list(map(int, sizes))


def states_intensities(
    header: Any, attrs: Mapping[Any, Any], dtype: np.dtype[Any], stem: str = ""
) -> bool:
    """Return whether the intent or the sidecar says that the values were measured or estimated."""
    if (code := int(header["intent_code"])) in LABEL_INTENTS:
        return False
    if code and (code not in _FIELDS or INTENT in attrs):
        return True
    # A mask is often saved with the sidecar of its image. No scanner gives these types.
    is_mask = dtype.itemsize == 1 or dtype == np.int64
    is_mask |= stem.rpartition("_")[2].lower() in _NOT_MEASURED_SUFFIXES
    return is_measured(attrs.get("Modality")) and not is_mask


def is_measured(modality: object) -> bool:
    return str(modality).strip().upper() in {*MEASURED_MODALITIES, "MRI", "PET"}


def set_intent(header: Any, array: xr.DataArray, later: list[Hashable], affine: Floats) -> None:
    """The source's intent is kept while the values are its own, which computing ends."""
    intent = array.attrs.get(INTENT)
    code, parameters, name = _parse(intent)
    if LABEL_MARK in array.attrs:
        written = code if code in LABEL_INTENTS else LABEL_INTENTS[0]
    else:
        written = components.intent_of(array, later)
        is_free = code and code not in LABEL_INTENTS and component_dim(array) is None
        if is_free and _is_whole(header, array, later) and is_intensities(array):
            written = code
    header["intent_code"] = written
    if written == components.SYMMETRIC_MATRIX:
        header["intent_p1"] = 3  # the number of rows, unless the source says otherwise
    if intent is None or written != code:
        return
    header["intent_name"] = fit_text(name, _MAX_NAME_LENGTH)
    for field, number in zip(_PARAMETERS, parameters, strict=False):
        header[field] = number
    if "axes" in intent and not np.allclose(intent["axes"], unit_columns(affine), atol=1e-4):
        warn(
            f"NIfTI gives the components of intent {code} no frame, so they were not turned. Most "
            "tools measure them along the voxel axes, which now run differently."
        )


def _parse(intent: Any) -> tuple[int, list[float], str]:
    if intent is None:
        return 0, [], ""
    try:
        parameters = list(map(float, intent.get("parameters", ())))
        return int(intent["code"]), parameters, str(intent.get("name", ""))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"attrs[{INTENT!r}] must be a dict with a 'code' ({error!r}). Correct or delete it."
        ) from error


def _is_whole(header: Any, array: xr.DataArray, later: list[Hashable]) -> bool:
    """Return whether a value of several numbers still has all of them, in their order."""
    stated, sizes = array.attrs[INTENT].get("sizes"), _further_sizes(header)
    if stated is None:
        return True
    if array.attrs[INTENT]["code"] == _TIME_SERIES:
        return bool(sizes) or not stated
    is_in_order = all(np.array_equal(array[dim], np.arange(array.sizes[dim])) for dim in later)
    return stated == sizes and is_in_order
