"""Convert to and from nibabel's images, using the NIfTI reader's and writer's header code."""

from dataclasses import replace
from typing import Any

import nibabel
import numpy as np
import xarray as xr
from nibabel.arrayproxy import ArrayProxy
from nibabel.nifti1 import Nifti1Extension
from nibabel.spatialimages import SpatialImage
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from xvox.errors import warn
from xvox.formats.extension import REMARKS_KEY
from xvox.formats.medical.nifti import writer
from xvox.formats.medical.nifti.header import (
    estimate_label_tolerance,
    read_geometry,
    read_spaces,
    round_scaled_labels,
    strip_ending,
    warn_if_mirrored,
)
from xvox.formats.medical.nifti.metadata import (
    FIFTH,
    INTENT,
    TEXT_ATTRS,
    VECTOR,
    make_world_to_stored,
    read_components,
    states_intensities,
)
from xvox.formats.medical.nifti.reader import read_attrs, read_sizes
from xvox.formats.medical.nifti.timing import Coords, FourthAxis, take_coordinates
from xvox.formats.medical.nifti.writer import OWN_WORLD, place_in_file
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine, reverse_axes
from xvox.interop.common import (
    describe_remarks,
    parse_remarks,
    require_one_grid,
    restore_marks,
    restore_uncertainty,
)
from xvox.model import vectors
from xvox.model.affine_ops import apply_affine
from xvox.model.assemble import assemble, make_regular_index, to_canonical, with_index
from xvox.model.frame import Space, WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.properties import get_index
from xvox.model.time import make_regular_time
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import RAS
from xvox.storage.location import Location

_ASSUMED = Finding(
    "orientation-assumed",
    None,
    "Analyze does not record left and right dependably, so nibabel has assumed them. Check a "
    "landmark, and correct with da.vox.set_orientation.",
)
_KEPT_ATTRS = ("sform_code", "qform_code", LABEL_ATTRIBUTE, INTENT, *TEXT_ATTRS)
_KEPT_COORDS = ("time", "dim3", "channel", FIFTH, "slice_time")


def read_nibabel_image(image: Any) -> xr.DataArray:
    if not isinstance(image, SpatialImage):
        raise TypeError(
            f"from_nibabel takes a nibabel image of a volume, not {type(image).__name__}. "
            "For a file, use xvox.open."
        )
    if isinstance(image, nibabel.Nifti1Pair):
        return _from_nifti(image)
    return _from_other(image)


def _read_affine(image: Any) -> Floats:
    matrix = image.header.get_best_affine() if image.affine is None else image.affine
    return as_affine(reverse_axes(matrix), "The image's affine")


def _read_values(image: Any) -> tuple[NDArray[Any], Coords]:
    """Return the values in C order with colour components first, and their coordinate."""
    values = np.asarray(image.dataobj).T
    if parts := values.dtype.names:
        channel = xr.Variable("channel", list(parts))
        return np.moveaxis(structured_to_unstructured(values), -1, 0), {"channel": channel}
    return values.astype(values.dtype.newbyteorder("="), copy=False), {}


def _from_nifti(image: Any) -> xr.DataArray:
    affine, filename = _read_affine(image), image.get_filename()
    # Rebuild the header as nibabel would on saving, in case the affine was edited in place.
    header = type(image)(image.dataobj, image.affine, image.header).header
    location = Location.parse(filename or "the nibabel image")
    stated, frame = read_geometry(header, location)
    warn_if_mirrored(frame, location)
    remarks = parse_remarks(image.extra.get(REMARKS_KEY))
    frame = restore_uncertainty(frame, remarks)
    values, coords = _read_values(image)
    sizes = {str(dim): len(coordinate) for dim, coordinate in coords.items()}
    sizes |= read_sizes(header, FourthAxis.from_header(header).name)
    coords |= take_coordinates(header, sizes, {}, location)
    coords |= read_components(header, sizes, values.dtype)
    if FIFTH in coords and remarks.get("components"):
        coords[FIFTH].attrs = remarks["components"]
    extensions = [(int(entry.get_code()), entry.content) for entry in header.extensions]
    attrs = read_attrs(header, stated, {}, coords, extensions)
    values = _round_labels(image, values.reshape(tuple(sizes.values())), LABEL_ATTRIBUTE in attrs)
    index = make_regular_index(values.shape[-3:], affine, frame, read_spaces(header, stated, frame))
    name = filename and strip_ending(location.name)
    array = to_canonical(assemble(xr.Variable(tuple(sizes), values), index, coords, name, attrs))
    if (dim := vectors.find_component_dim(array)) is not None:
        to_stored = make_world_to_stored(header, array[dim].variable)
        array = vectors.mix_along(array, dim, np.linalg.inv(to_stored))
    table = (remarks.get(LABEL_ATTRIBUTE) or {}) if LABEL_ATTRIBUTE in attrs else None
    is_measured = remarks.get("intensities") or states_intensities(header, attrs, array.dtype)
    return restore_marks(array, table, is_measured)


def _round_labels(image: Any, values: NDArray[Any], is_claimed: bool) -> NDArray[Any]:
    """Undo the rounding errors that a file's scaling has left in labels."""
    stored = image.dataobj
    if not isinstance(stored, ArrayProxy):
        return values
    rescale = float(stored.slope), float(stored.inter)
    return round_scaled_labels(
        values, estimate_label_tolerance(stored.dtype, rescale, is_claimed), is_claimed
    )


def _from_other(image: Any) -> xr.DataArray:
    kind = type(image).__name__
    if image.ndim > (3 if isinstance(image, nibabel.Minc1Image) else 4):
        raise ValueError(
            f"nibabel does not tell what the {image.ndim} axes of this {kind} are. Open its file "
            "with xvox.open, or name them with xvox.create_voxeldata."
        )
    values, coords = _read_values(image)
    if image.ndim == 4:
        step = float(image.header.get_zooms()[3])
        units = "ms" if isinstance(image, nibabel.MGHImage) and step > 0 else None
        coords["time"] = make_regular_time(image.shape[3], 0.0, step if step > 0 else 1.0, units)
    shape = (*image.shape, 1, 1)[2::-1]
    values = _round_labels(image, values.reshape(*map(len, coords.values()), *shape), False)
    variable = xr.Variable((*coords, *VOXEL_DIMS), values)
    warnings = (_ASSUMED,) if isinstance(image, nibabel.AnalyzeImage) else ()
    evidence = Evidence(image.get_filename() or f"the {kind}", warnings=warnings)
    index = make_regular_index(shape, _read_affine(image), WorldFrame("mm", RAS, evidence))
    return assemble(variable, index, coords)


def to_image(array: xr.DataArray) -> Any:
    array = _fit_to_header(require_one_grid(array, "nibabel"))
    plan = writer.plan_file(array, None, None, OWN_WORLD)
    writer.warn_of_hidden_uncertainty(plan)
    plan.header.extensions += [Nifti1Extension(*entry) for entry in plan.extensions]
    values = np.asarray(plan.data, dtype=plan.dtype)
    if (stored := plan.header.get_data_dtype()).names:
        values = np.ascontiguousarray(values).view(stored)[..., 0]
    kind: Any = nibabel.Nifti2Image if plan.header.sizeof_hdr == 540 else nibabel.Nifti1Image
    values = values.reshape(plan.header.get_data_shape()[::-1]).T
    # Channels get the vector intent too, so the remarks must say which of the two this is.
    are_channels = plan.header["intent_code"] == VECTOR and plan.components is None
    described = {"kind": "vector", "frame": "unknown"} if are_channels else plan.components
    extra = {REMARKS_KEY: describe_remarks(array, components=described)}
    return kind(values, reverse_axes(plan.forms.matrices["sform"]), plan.header, extra)


def _fit_to_header(array: xr.DataArray) -> xr.DataArray:
    """Drop what only a sidecar could hold. That includes any world other than RAS."""
    index = get_index(array)
    frame = index.frame
    matrix, placed = place_in_file(Space(np.eye(4), frame), frame.units, np.eye(4))
    if placed.terms != RAS:
        state = f"run {frame.terms}" if any(frame.terms) else "have no known anatomy"
        warn(
            f"nibabel's world is RAS, and it will take this one for that, but its z, y, x {state}. "
            "See da.vox.set_orientation."
        )
        index = apply_affine(index.replace(spaces={}), matrix)
        index = index.replace(frame=replace(frame, terms=RAS))
        array = vectors.transform_directions(array, matrix[:3, :3])
    kinds = [dim for dim in array.dims if "kind" in array[dim].attrs]
    kept = (*_KEPT_COORDS, *kinds, *vectors.GRADIENTS, *index.labels, *WORLD_AXES)
    bare = array.drop_vars([name for name in array.coords if name not in kept])
    bare.attrs = {name: array.attrs[name] for name in _KEPT_ATTRS if name in array.attrs}
    return with_index(bare, index)
