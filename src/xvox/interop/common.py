"""Helpers for converting to and from nibabel and SimpleITK.

Their images have one regular grid and even times. What they have no field for, such as a label
table, travels as JSON "remarks" in their free-form metadata.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats import extension
from xvox.formats.medical.nifti.timing import find_even_step
from xvox.model.frame import WorldFrame
from xvox.model.meaning import (
    LABEL_ATTRIBUTE,
    is_intensities,
    mark_intensities,
    mark_labels,
    mark_unstated,
    normalize_marks,
)
from xvox.model.properties import MAKE_REGULAR, get_grid, get_index
from xvox.model.time import DURATION, compute_onsets, make_regular_time
from xvox.model.validate import ensure_voxeldata


def require_one_grid(array: xr.DataArray, library: str) -> xr.DataArray:
    array = ensure_voxeldata(array)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{library} cannot hold {array.dtype} voxels. Convert them to numbers.")
    if array.sizes.get("pose", 1) > 1:
        raise ValueError(
            f"A {library} image has one affine for all voxels, so it cannot hold poses. Select "
            f"one, or merge them with xvox.consolidate_poses. {MAKE_REGULAR}"
        )
    array = normalize_marks(array.isel(pose=0) if "pose" in array.dims else array)
    get_grid(array)
    if "time" not in array.dims:
        return array
    return array.assign_coords(time=_make_even_onsets(array["time"].variable, library))


def _make_even_onsets(time: xr.Variable, library: str) -> xr.Variable:
    """Return evenly spaced onsets, in which each volume lasts one step."""
    starts = np.asarray(compute_onsets(time))
    if step := find_even_step(starts) if len(starts) > 1 else time.attrs[DURATION]:
        return make_regular_time(len(starts), starts[0], step, time.attrs["units"])
    warn(f"A {library} image cannot hold uneven times, so its volumes are counted from 0 instead.")
    return make_regular_time(len(starts), 0.0, 1.0, None)


def describe_remarks(array: xr.DataArray, **further: Any) -> str:
    """Return the remarks as JSON. ``array`` must come from `require_one_grid`."""
    remarks = {
        "doubts": extension.frame_to_json(get_index(array).frame).get("doubts", []),
        "intensities": is_intensities(array),
        LABEL_ATTRIBUTE: array.attrs.get(LABEL_ATTRIBUTE),
    }
    return json.dumps(extension.attrs_to_json(remarks | further, []), separators=(",", ":"))


def parse_remarks(text: str | None) -> dict[str, Any]:
    try:
        return dict(json.loads(text or "{}"))
    except (TypeError, ValueError) as error:
        # A library may have cut the text short when it saved the image.
        warn(
            f"The image's key {extension.REMARKS_KEY!r} is damaged ({error}), so its label table "
            "and any uncertainty about its orientation are lost."
        )
        return {}


def restore_uncertainty(frame: WorldFrame, remarks: dict[str, Any]) -> WorldFrame:
    stated = {"units": None, "orientation": {}, "doubts": remarks.get("doubts", ())}
    doubts = extension.frame_from_json(stated).evidence.doubts if any(frame.terms) else ()
    return replace(frame, evidence=frame.evidence.with_doubts(doubts))


def restore_marks(array: xr.DataArray, table: Any, has_intensities: bool) -> xr.DataArray:
    if table is not None:
        return mark_labels(array, table)
    return mark_intensities(array) if has_intensities else mark_unstated(array)
