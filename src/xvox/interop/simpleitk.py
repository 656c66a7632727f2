"""Convert to and from SimpleITK's images, whose physical space is LPS."""

from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.directions import BETWEEN_LPS_AND_RAS
from xvox.formats.extension import join_remarks, split_remarks
from xvox.formats.medical.nifti.header import LABEL_INTENTS
from xvox.formats.medical.nifti.metadata import (
    DISPLACEMENT,
    OTHER_CONVENTIONS,
    STATISTICS,
    VECTOR,
    is_measured,
)
from xvox.formats.medical.nifti.timing import Coords
from xvox.formats.medical.nifti.writer import place_in_file
from xvox.formats.medical.nrrd.key_values import is_segmentation, read_label_table
from xvox.formats.writing import choose_portable_dtype, is_sheared
from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, compose, reverse_axes, unit_columns
from xvox.geometry.units import DURATIONS, LENGTHS, duration_ratio, length_ratio, to_short_name
from xvox.interop.common import (
    describe_remarks,
    parse_remarks,
    require_one_grid,
    restore_marks,
    restore_uncertainty,
)
from xvox.model import vectors
from xvox.model.assemble import assemble, make_regular_index
from xvox.model.frame import Space, WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.properties import get_grid, get_index
from xvox.model.time import DURATION, make_regular_time
from xvox.ops.register_itk import import_simpleitk, set_geometry
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import RAS, UNKNOWN

_BETWEEN_LPS_AND_RAS = compose(BETWEEN_LPS_AND_RAS, 0)
_MODALITY = "0008|0060"
_ASSUMED = Finding(
    "orientation-assumed",
    None,
    "The image has the origin and direction that ITK gives to one without any, and was taken for "
    "LPS. State its anatomy with da.vox.set_orientation, or pass anatomical=False.",
)


def read_sitk_image(
    image: Any, anatomical: bool, units: str | None, is_field: bool | None
) -> xr.DataArray:
    sitk = import_simpleitk("from_sitk")
    if not isinstance(image, sitk.Image):
        raise TypeError(
            f"from_sitk takes a SimpleITK.Image, not {type(image).__name__}. "
            "For a file, use xvox.open."
        )
    linear, origin = _read_geometry(image)
    affine = as_affine(reverse_axes(compose(linear[:3, :3], origin[:3])), "The image's geometry")
    frame = WorldFrame(units and to_short_name(units), UNKNOWN)
    keys = {key: image.GetMetaData(key) for key in image.GetMetaDataKeys()}
    remarks = parse_remarks(join_remarks(keys))
    if anatomical and image.GetDimension() > 2:
        unset = not origin[:3].any() and (unit_columns(affine) == np.eye(3)).all()
        evidence = Evidence("the SimpleITK image", warnings=(_ASSUMED,) if unset else ())
        affine, frame = _BETWEEN_LPS_AND_RAS @ affine + 0.0, WorldFrame(frame.units, RAS, evidence)
    values, dims, coords = sitk.GetArrayFromImage(image), list(VOXEL_DIMS), Coords()
    if image.GetDimension() == 4:
        coords["time"] = make_regular_time(len(values), origin[3], linear[3, 3], None)
        dims.insert(0, "time")
    elif image.GetDimension() == 2:
        values = values[np.newaxis]
    if values.ndim > len(dims):
        values, dims = np.moveaxis(values, -1, 0), ["channel", *dims]
        coords |= _describe_components(values, keys, remarks, is_field, any(frame.terms))
    index = make_regular_index(values.shape[-3:], affine, restore_uncertainty(frame, remarks))
    array = assemble(xr.Variable(dims, values), index, coords)
    if (dim := vectors.find_component_dim(array)) is not None and any(frame.terms):
        to_itk = vectors.compute_mix_matrix(array[dim].variable, BETWEEN_LPS_AND_RAS)
        array = vectors.mix_along(array, dim, np.linalg.inv(to_itk))
    return restore_marks(array, _find_label_table(keys, remarks), _has_intensities(keys, remarks))


def _describe_components(
    values: Any,
    keys: dict[str, str],
    remarks: dict[str, Any],
    is_field: bool | None,
    has_anatomy: bool,
) -> Coords:
    """Return a vector field's coordinate. ITK has one pixel type for vectors and for channels."""
    count, intent = len(values), _read_intent(keys)
    if is_field and (count != 3 or values.dtype.kind not in "if"):
        raise ValueError(
            f"vectors=True needs pixels of 3 signed numbers, not of {count} {values.dtype}."
        )
    if is_field is None and "components" in remarks:
        if not (attrs := remarks["components"]):
            return {}
        attrs = attrs if has_anatomy else attrs | {"frame": "world"}
        return {"channel": xr.Variable("channel", np.arange(count), attrs)}
    # xvox.open gives the same numbers and frame for these files.
    is_stored = intent == VECTOR or any(key.startswith("NRRD_") for key in keys)
    if is_field is None and count == 3 and values.dtype.kind == "f":
        is_field = (
            is_stored or intent == DISPLACEMENT or (has_anatomy and _looks_like_vectors(values))
        )
        is_field &= keys.get("intent_name") not in OTHER_CONVENTIONS
    if not is_field:
        return {}
    # ITK's displacement fields are float64.
    moves = not is_stored and (intent == DISPLACEMENT or values.dtype == np.float64)
    kind = vectors.DISPLACEMENT if moves else "vector"
    to_world = BETWEEN_LPS_AND_RAS if is_stored and has_anatomy else None
    return {"channel": vectors.make_component_coord("channel", kind, count, to_world)}


def _read_intent(keys: dict[str, str]) -> int:
    """ITK copies a NIfTI header's fields into an image's metadata."""
    return int(text) if (text := keys.get("intent_code", "")).isdecimal() else 0


def _looks_like_vectors(values: Any) -> bool:
    """Guess that values are vectors if some are negative, or if they are one constant shift."""
    rows = values.reshape(3, -1)
    return bool((rows < 0).any() or (rows == rows[:, :1]).all())


def _find_label_table(keys: dict[str, str], remarks: dict[str, Any]) -> Any:
    if remarks:
        return remarks.get(LABEL_ATTRIBUTE)
    if is_segmentation(keys):
        return read_label_table(keys)
    return {} if _read_intent(keys) in LABEL_INTENTS else None


def _has_intensities(keys: dict[str, str], remarks: dict[str, Any]) -> bool:
    is_statistic = _read_intent(keys) in STATISTICS
    return bool(remarks.get("intensities", is_statistic or is_measured(keys.get(_MODALITY))))


def _read_geometry(image: Any) -> tuple[Floats, Floats]:
    """Return the steps of x, y, z and t as columns, and the origin."""
    count, linear, origin = image.GetDimension(), np.eye(4), np.zeros(4)
    if count > 4 or not image.GetNumberOfPixels():
        raise ValueError(
            f"from_sitk takes voxels in 2 to 4 dimensions, not the size {image.GetSize()}. "
            "Select from the image first."
        )
    linear[:count, :count] = np.reshape(image.GetDirection(), (count, count)) * image.GetSpacing()
    origin[:count] = image.GetOrigin()
    if linear[3, :3].any() or linear[:3, 3].any() or linear[3, 3] <= 0:
        raise ValueError(
            f"The fourth axis is taken for time, but the direction {image.GetDirection()} mixes it "
            "with space, or reverses it. Select one volume, as in image[:, :, :, 0]."
        )
    return linear, origin


def to_image(array: xr.DataArray) -> Any:
    sitk, array = import_simpleitk("to_sitk"), require_one_grid(array, "SimpleITK")
    others = [dim for dim in array.dims if dim not in ("time", *VOXEL_DIMS)]
    if len(others) > (array.dtype.kind != "c"):
        raise ValueError(
            "Beside time and space, a SimpleITK image has room for one dimension of real numbers, "
            f"not for {others} of {array.dtype}. Select from them with isel."
        )
    affine, frame = _make_physical_affine(array), get_index(array).frame
    original = array
    motion = affine @ np.linalg.inv(get_grid(array).index_to_world)
    ratio = length_ratio(frame.units, "mm") if frame.units in LENGTHS else 1.0
    array = vectors.express_in_world(vectors.sort_components(array), motion[:3, :3], ratio)
    dtype = choose_portable_dtype(array.dtype, "SimpleITK")
    values = np.asarray(array.variable.transpose(..., *others), dtype=dtype)
    image = sitk.GetImageFromArray(values, isVector=bool(others))
    # from_sitk returns RAS, so the vectors' original frame is kept only if it refers to RAS.
    framed = original if frame.terms == RAS else array
    attrs = None if (dim := vectors.find_component_dim(array)) is None else framed[dim].attrs
    for key, text in split_remarks(describe_remarks(original, components=attrs)).items():
        image.SetMetaData(key, text)
    return set_geometry(image, affine, *_measure_time_axis(array))


def _make_physical_affine(array: xr.DataArray) -> Floats:
    """Return the affine from positions to LPS in mm, as far as anatomy and unit are known."""
    frame, to_world = get_index(array).frame, get_grid(array).index_to_world
    affine, placed = place_in_file(Space(np.eye(4), frame), "mm", to_world)
    if frame.units not in (None, *LENGTHS):
        warn(f"ITK's unit is mm, and it will take these {frame.units!r} for that.")
    if placed.terms != RAS:
        state = f"run {frame.terms}" if any(frame.terms) else "have no known anatomy"
        warn(
            f"ITK's world is LPS, and it will take this one for that, but its z, y, x {state}. "
            "See da.vox.set_orientation."
        )
    if is_sheared(affine):
        warn(
            "The image keeps this grid's shear, but ITK's filters and writers may assume right "
            "angles. For them, resample onto a grid without shear."
        )
    return _BETWEEN_LPS_AND_RAS @ affine + 0.0 if any(frame.terms) else affine


def _measure_time_axis(array: xr.DataArray) -> tuple[float, ...]:
    """Return the start and the step of time, in seconds if the unit is known."""
    if "time" not in array.dims:
        return ()
    time = array["time"]
    units = to_short_name(time.attrs["units"])
    second = duration_ratio(units, "s") if units in DURATIONS else 1.0
    return float(time[0]) * second, time.attrs[DURATION] * second
