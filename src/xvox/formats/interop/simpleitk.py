"""To and from SimpleITK's images, whose physical space is LPS."""

from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.fitting import is_sheared, portable_dtype
from xvox.formats.interop.outgoing import on_one_grid
from xvox.formats.nifti.forms import in_file
from xvox.formats.nifti.timing import Coords
from xvox.geometry.affines import (
    VOXEL_DIMS,
    Floats,
    as_affine,
    compose,
    reverse_axes,
    scaling,
    unit_columns,
)
from xvox.geometry.units import DURATIONS, LENGTHS, duration_ratio, short_name
from xvox.model.attach import assemble, regular_index
from xvox.model.frame import WorldFrame
from xvox.model.placement import grid_of, index_of
from xvox.model.spaces import Space
from xvox.model.timing import DURATION, regular_time
from xvox.ops.itk_world import place, simpleitk
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import RAS, UNKNOWN

_BETWEEN_LPS_AND_RAS = scaling((1, -1, -1), 0)
_ASSUMED = Finding(
    "orientation-assumed",
    None,
    "The image has the origin and direction that ITK gives to one without any, and was taken for "
    "LPS. State its anatomy with da.vox.set_orientation, or pass anatomical=False.",
)


def from_image(image: Any, anatomical: bool, units: str | None) -> xr.DataArray:
    sitk = simpleitk("from_sitk")
    if not isinstance(image, sitk.Image):
        raise TypeError(
            f"from_sitk takes a SimpleITK.Image, not {type(image).__name__}. "
            "For a file, use xvox.open."
        )
    linear, origin = _geometry(image)
    affine = as_affine(reverse_axes(compose(linear[:3, :3], origin[:3])), "The image's geometry")
    frame = WorldFrame(units and short_name(units), UNKNOWN)
    if anatomical and image.GetDimension() > 2:
        unset = not origin[:3].any() and (unit_columns(affine) == np.eye(3)).all()
        evidence = Evidence("the SimpleITK image", warnings=(_ASSUMED,) if unset else ())
        affine, frame = _BETWEEN_LPS_AND_RAS @ affine + 0.0, WorldFrame(frame.units, RAS, evidence)
    values, dims, coords = sitk.GetArrayFromImage(image), list(VOXEL_DIMS), Coords()
    if image.GetDimension() == 4:
        coords["time"] = regular_time(len(values), origin[3], linear[3, 3], None)
        dims.insert(0, "time")
    elif image.GetDimension() == 2:
        values = values[np.newaxis]
    if values.ndim > len(dims):
        values, dims = np.moveaxis(values, -1, 0), ["channel", *dims]
    index = regular_index(values.shape[-3:], affine, frame)
    return assemble(xr.Variable(dims, values), index, coords)


def _geometry(image: Any) -> tuple[Floats, Floats]:
    """The steps as columns, and the origin, of (x, y, z, t)."""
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
    sitk, array = simpleitk("to_sitk"), on_one_grid(array, "SimpleITK")
    others = [dim for dim in array.dims if dim not in ("time", *VOXEL_DIMS)]
    if len(others) > (array.dtype.kind != "c"):
        raise ValueError(
            "Beside time and space, a SimpleITK image has room for one dimension of real numbers, "
            f"not for {others} of {array.dtype}. Select from them with isel."
        )
    dtype, affine = portable_dtype(array.dtype, "SimpleITK"), _physical(array)
    values = np.asarray(array.variable.transpose(..., *others), dtype=dtype)
    image = sitk.GetImageFromArray(values, isVector=bool(others))
    return place(image, affine, *_time_axis(array))


def _physical(array: xr.DataArray) -> Floats:
    """From positions to LPS in mm, as far as the anatomy and the unit are known."""
    frame, to_world = index_of(array).frame, grid_of(array).index_to_world
    affine, placed = in_file(Space(np.eye(4), frame), "mm", to_world)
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
            "angles. For them, resample onto a grid that has such."
        )
    return _BETWEEN_LPS_AND_RAS @ affine + 0.0 if any(frame.terms) else affine


def _time_axis(array: xr.DataArray) -> tuple[float, ...]:
    """Its start and step, in seconds if the unit is known."""
    if "time" not in array.dims:
        return ()
    time = array["time"]
    units = short_name(time.attrs["units"])
    second = duration_ratio(units, "s") if units in DURATIONS else 1.0
    return float(time[0]) * second, time.attrs[DURATION] * second
