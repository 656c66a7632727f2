"""Record whether an array's values are labels or intensities, which decides how to resample them.

The mark is kept in xarray's ``encoding``. That survives selecting, transposing, loading and
pickling, and arithmetic into a new array drops it. Attributes would not do: xarray copies them onto
results, so ``image * (labels > 0)`` would pass for labels.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.geometry.window import Padding
from xvox.model.vectors import find_component_dim
from xvox.multiscale.sampling import classify_values, is_whole, sample_patches

# The attribute with the labels' names and colours. Its name and layout are OME-Zarr's.
LABEL_ATTRIBUTE = "image-label"
# The attribute with the lowest and highest value that only pads the image.
PADDING = "padding_range"
# DICOM's modalities whose pixels are measurements.
MEASURED_MODALITIES = frozenset(
    ("CT", "MR", "PT", "NM", "US", "IVUS", "RTDOSE", "RTIMAGE", "CR", "DX", "MG", "XA", "RF")
) | {"OPT", "OCT", "IVOCT"}

_MEANING = "xvox_meaning"


class LabelTable(dict[str, Any]):
    """An ``image-label`` attribute that xvox set. By itself it does not make values labels."""


def mark_labels(array: xr.DataArray, table: Mapping[str, Any] | None = None) -> xr.DataArray:
    """Return the array marked as labels, without looking at its values."""
    table = array.attrs.get(LABEL_ATTRIBUTE) if table is None else table
    marked = _with_meaning(array, "labels")
    marked.attrs[LABEL_ATTRIBUTE] = LabelTable(table if isinstance(table, Mapping) else {})
    return marked


def mark_stated_labels(array: xr.DataArray) -> xr.DataArray:
    """Return the array marked as a file says. Floats are sampled each time `is_labels` is asked.

    Floats need the check because tools copy a label image's header onto their results.
    """
    marked = mark_labels(array)
    if array.dtype.kind == "f":
        marked.encoding[_MEANING] = f"unchecked labels {array.dtype.name}"
    return marked


def mark_intensities(array: xr.DataArray) -> xr.DataArray:
    """Return the array marked as measured values, which may be interpolated in any dtype."""
    return _with_meaning(array, "intensities")


def mark_unstated(array: xr.DataArray) -> xr.DataArray:
    """Return the array marked as a file's own values, of which the file does not say the kind."""
    return _with_meaning(array, "unstated")


def is_unstated(array: xr.DataArray) -> bool:
    return _is_marked(array, "unstated")


def has_stated_meaning(array: xr.DataArray) -> bool:
    """Return whether the array is marked as labels or intensities, without checking the mark."""
    return not array.encoding.get(_MEANING, "unstated").startswith("unstated")


def drop_marks(array: xr.DataArray) -> xr.DataArray:
    return _with_meaning(array, None)


def _with_meaning(array: xr.DataArray, meaning: str | None) -> xr.DataArray:
    result = array.copy(deep=False)
    result.attrs = {key: value for key, value in array.attrs.items() if key != LABEL_ATTRIBUTE}
    result.encoding = {key: value for key, value in array.encoding.items() if key != _MEANING}
    if meaning is not None:
        # copy(data=...) keeps the encoding. Record the dtype, so that new data of another dtype
        # voids the mark.
        result.encoding[_MEANING] = f"{meaning} {array.dtype.name}"
    return result


def _is_marked(array: xr.DataArray, meaning: str) -> bool:
    return array.encoding.get(_MEANING) == f"{meaning} {array.dtype.name}"


def get_marks(array: xr.DataArray) -> dict[Hashable, Any]:
    """Return the encoding for a new array whose values mean what these do."""
    return {key: value for key, value in array.encoding.items() if key == _MEANING}


def get_spatial_data(array: xr.DataArray) -> Any:
    """Return the values with k, j and i last. If k has length 1, pose takes its place."""
    if array.sizes.get("k") == 1 and array.dims[-4:] == ("pose", *"kji"):
        return array.data[..., 0, :, :]
    spatial = {dim: array.sizes.get(dim, 1) for dim in "kji"}
    others = {dim: size for dim, size in array.sizes.items() if dim not in spatial}
    if array.dims == (*others, *spatial):
        return array.data
    return array.variable.set_dims(others | spatial).data


def get_padding(array: xr.DataArray) -> Padding:
    """Return the lowest and highest value that only pads the image, or None."""
    ends = np.ravel(array.attrs.get(PADDING, ()))
    if len(ends) != 2 or ends.dtype.kind not in "iuf":
        return None
    # An unmarked array may have inherited this; ignore a range that holds 0, a real value in masks.
    is_stale = not has_stated_meaning(array) and ends.min() <= 0 <= ends.max()
    return None if is_stale else sorted(ends.tolist())


def is_labels(array: xr.DataArray) -> bool:
    is_marked = _is_marked(array, "labels")
    if is_marked and not (array.chunks is None and array.dtype.kind == "f"):
        return True
    if is_marked or _is_marked(array, "unchecked labels"):
        return all(map(is_whole, sample_patches(get_spatial_data(array))))
    table = array.attrs.get(LABEL_ATTRIBUTE)
    if table is None or isinstance(table, LabelTable):
        return False
    # The caller set the attribute, here or on an array that this one was computed from.
    return classify_values(get_spatial_data(array), is_claimed=True) != "other"


def is_intensities(array: xr.DataArray) -> bool:
    """Return whether the values are those that a file called intensities."""
    from xvox.multiscale.dask_array import is_stored

    if not _is_marked(array, "intensities"):
        return False
    # ct.copy(data=segmentation) keeps the mark, so check any values that are not from the file.
    return is_stored(array.data) or classify_values(get_spatial_data(array)) == "other"


def may_always_blend(array: xr.DataArray) -> bool:
    """Return whether the values may be blended even if they look like labels.

    A BIDS sidecar's ``Modality`` is not enough, since masks are saved with their image's sidecar.
    """
    is_stated = "Modality" not in array.attrs and is_intensities(array)
    return is_stated or find_component_dim(array) is not None


def normalize_marks(array: xr.DataArray) -> xr.DataArray:
    """Return a copy with checked marks, which has ``image-label`` only if it is labels."""
    if is_labels(array):
        return mark_labels(array)
    if is_unstated(array):
        return mark_unstated(array)
    return mark_intensities(array) if is_intensities(array) else drop_marks(array)


def choose_downsampling(array: xr.DataArray) -> str:
    """Return how coarser levels are made: "max" for a mask, "mode" for labels, else "mean".

    Unless the values are bool or surely measured, this reads a sample, and may read them all.
    """
    from xvox.multiscale.dask_array import drop_coarser_levels

    if array.dtype == bool:
        return "max"
    if may_always_blend(array):
        return "mean"
    data = get_spatial_data(array)
    is_claimed = is_labels(array)
    # Without stored levels, deriving a level reads every voxel anyway.
    may_read_all = drop_coarser_levels(data) is data
    found = classify_values(data, is_claimed=is_claimed, may_read_all=may_read_all)
    return "max" if found == "mask" else "mode" if is_claimed or found == "labels" else "mean"


def as_labels(
    array: xr.DataArray, names: Mapping[int, str] | None, colors: Mapping[int, Any] | None
) -> xr.DataArray:
    from xvox.multiscale.dask_array import drop_coarser_levels

    require_whole(array, "as_labels")
    was_labels = is_labels(array)
    stated = array.attrs.get(LABEL_ATTRIBUTE)
    is_own = isinstance(stated, Mapping) and (was_labels or not isinstance(stated, LabelTable))
    table = dict(stated) if is_own and stated else {}
    if names is not None:
        table["properties"] = _with_entries(table.get("properties"), "name", names, str)
    if colors is not None:
        table["colors"] = _with_entries(table.get("colors"), "rgba", colors, _to_rgba)
    if not was_labels and array.dtype != bool:
        # The stored levels of an image that was not known to be labels may be means.
        array = array.copy(deep=False, data=drop_coarser_levels(array.data))
    return mark_labels(array, table)


def require_whole(array: xr.DataArray, caller: str) -> None:
    """Refuse fractions, and name ``caller`` in the error. A lazy array is only sampled."""
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{caller} needs whole numbers or bool, not {array.dtype}.")
    if array.dtype.kind != "f":
        return
    parts = [array.data] if array.chunks is None else sample_patches(get_spatial_data(array))
    if not all(map(is_whole, parts)):
        raise ValueError(describe_fractions(caller))


def describe_fractions(caller: str) -> str:
    return (
        f"{caller} needs whole numbers, but this array has fractions. Threshold continuous values, "
        "as in da > 3, or round labels that were scaled, with da.round()."
    )


def read_label_table(table: object, part: str, key: str) -> Iterator[tuple[int, Any]]:
    """Yield ``(label, value)`` from an ``image-label`` attribute, but for its malformed entries."""
    entries = table.get(part) if isinstance(table, Mapping) else None
    for entry in entries if isinstance(entries, list) else ():
        try:
            yield int(entry["label-value"]), entry[key]
        except (KeyError, TypeError, ValueError):
            continue


def _with_entries(listed: Any, key: str, given: Mapping[int, Any], convert: Any) -> list[Any]:
    """Set ``key`` for the given labels in one of OME-Zarr's lists, and keep all else."""
    if not isinstance(given, Mapping) or not all(map(_is_label_value, given)):
        raise TypeError(f"Give names and colors as dicts by label, such as {{17: ...}}: {given!r}.")
    known = [entry for entry in listed if isinstance(entry, dict)] if listed else []
    entries = {entry.get("label-value"): entry for entry in known}
    for label, value in given.items():
        entries[int(label)] = {"label-value": int(label), **entries.get(label, {})}
        entries[int(label)][key] = convert(value)
    return list(entries.values())


def _is_label_value(label: Any) -> bool:
    return isinstance(label, int | float | np.number) and float(label).is_integer()


def _to_rgba(color: Any) -> list[int]:
    from cmap import Color

    try:
        return [round(255 * part) for part in Color(color).rgba]
    except (TypeError, ValueError):
        raise ValueError(f"{color!r} is not a colour. Try 'red' or '#00FF00'.") from None
