"""To and from nibabel's images, by way of the NIfTI header's reader and writer."""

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
from xvox.formats.medical.nifti import writer
from xvox.formats.medical.nifti.header import (
    label_tolerance,
    make_whole,
    read_geometry,
    spaces_of,
    stem_of,
    warn_if_mirrored,
)
from xvox.formats.medical.nifti.metadata import (
    FIFTH,
    INTENT,
    TEXT_ATTRS,
    VECTOR,
    coordinate_of,
    states_intensities,
    world_to_stored,
)
from xvox.formats.medical.nifti.reader import attrs_of, sizes_of
from xvox.formats.medical.nifti.timing import Coords, FourthAxis, take_coordinates
from xvox.formats.medical.nifti.writer import OWN, in_file
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine, reverse_axes
from xvox.interop.common import (
    REMARKS_KEY,
    add_doubts,
    add_marks,
    describe_remarks,
    on_one_grid,
    parse_remarks,
)
from xvox.model import vectors
from xvox.model.affine_ops import apply_affine
from xvox.model.assemble import assemble, canonical, regular_index, with_index
from xvox.model.frame import Space, WorldFrame
from xvox.model.meaning import LABEL_MARK
from xvox.model.properties import index_of
from xvox.model.time import regular_time
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import RAS
from xvox.storage.location import Location

_ASSUMED = Finding(
    "orientation-assumed",
    None,
    "Analyze does not record left and right dependably, so nibabel has assumed them. Check a "
    "landmark, and correct with da.vox.set_orientation.",
)
_KEPT_ATTRS = ("sform_code", "qform_code", LABEL_MARK, INTENT, *TEXT_ATTRS)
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


def _affine(image: Any) -> Floats:
    matrix = image.header.get_best_affine() if image.affine is None else image.affine
    return as_affine(reverse_axes(matrix), "The image's affine")


def _values(image: Any) -> tuple[NDArray[Any], Coords]:
    """In C order, with the parts of a colour first, and the coordinate of those."""
    values = np.asarray(image.dataobj).T
    if parts := values.dtype.names:
        channel = xr.Variable("channel", list(parts))
        return np.moveaxis(structured_to_unstructured(values), -1, 0), {"channel": channel}
    return values.astype(values.dtype.newbyteorder("="), copy=False), {}


def _from_nifti(image: Any) -> xr.DataArray:
    affine, filename = _affine(image), image.get_filename()
    # The header as nibabel would save it: it lags behind an affine that was edited in place.
    header = type(image)(image.dataobj, image.affine, image.header).header
    location = Location.of(filename or "the nibabel image")
    stated, frame = read_geometry(header, location)
    warn_if_mirrored(frame, location)
    ours = parse_remarks(image.extra.get(REMARKS_KEY))
    frame = add_doubts(frame, ours)
    values, coords = _values(image)
    sizes = {str(dim): len(one) for dim, one in coords.items()}
    sizes |= sizes_of(header, FourthAxis.of(header).name)
    coords |= take_coordinates(header, sizes, {}, location)
    coords |= coordinate_of(header, sizes, values.dtype)
    if FIFTH in coords and ours.get("components"):
        coords[FIFTH].attrs = ours["components"]
    extensions = [(int(entry.get_code()), entry.content) for entry in header.extensions]
    attrs = attrs_of(header, stated, {}, coords, extensions)
    values = _whole(image, values.reshape(tuple(sizes.values())), LABEL_MARK in attrs)
    index = regular_index(values.shape[-3:], affine, frame, spaces_of(header, stated, frame))
    name = filename and stem_of(location.name)
    array = canonical(assemble(xr.Variable(tuple(sizes), values), index, coords, name, attrs))
    if (dim := vectors.component_dim(array)) is not None:
        to_stored = world_to_stored(header, array[dim].variable)
        array = vectors.mix_along(array, dim, np.linalg.inv(to_stored))
    table = (ours.get(LABEL_MARK) or {}) if LABEL_MARK in attrs else None
    is_measured = ours.get("intensities") or states_intensities(header, attrs, array.dtype)
    return add_marks(array, table, is_measured)


def _whole(image: Any, values: NDArray[Any], is_claimed: bool) -> NDArray[Any]:
    """Undo the rounding errors that a file's scaling has left in labels."""
    stored = image.dataobj
    if not isinstance(stored, ArrayProxy):
        return values
    rescale = float(stored.slope), float(stored.inter)
    return make_whole(values, label_tolerance(stored.dtype, rescale, is_claimed), is_claimed)


def _from_other(image: Any) -> xr.DataArray:
    kind, minc = type(image).__name__, isinstance(image, nibabel.Minc1Image)
    if image.ndim > (3 if minc else 4):
        raise ValueError(
            f"nibabel does not tell what the {image.ndim} axes of this {kind} are. Open its file "
            "with xvox.open, or name them with xvox.create_voxeldata."
        )
    values, coords = _values(image)
    mgh, analyze = (isinstance(image, one) for one in (nibabel.MGHImage, nibabel.AnalyzeImage))
    if image.ndim == 4:
        step = float(image.header.get_zooms()[3])
        units = "ms" if mgh and step > 0 else None
        coords["time"] = regular_time(image.shape[3], 0.0, step if step > 0 else 1.0, units)
    shape = (*image.shape, 1, 1)[2::-1]
    values = _whole(image, values.reshape(*map(len, coords.values()), *shape), False)
    variable = xr.Variable((*coords, *VOXEL_DIMS), values)
    evidence = Evidence(image.get_filename() or f"the {kind}", warnings=(_ASSUMED,) * analyze)
    index = regular_index(shape, _affine(image), WorldFrame("mm", RAS, evidence))
    return assemble(variable, index, coords)


def to_image(array: xr.DataArray) -> Any:
    array = _for_header(on_one_grid(array, "nibabel"))
    plan = writer.plan(array, None, None, OWN)
    writer.warn_of_hidden_doubts(plan)
    plan.header.extensions += [Nifti1Extension(*entry) for entry in plan.extensions]
    values = np.asarray(plan.data, dtype=plan.dtype)
    if (stored := plan.header.get_data_dtype()).names:
        values = np.ascontiguousarray(values).view(stored)[..., 0]
    kind: Any = nibabel.Nifti2Image if plan.header.sizeof_hdr == 540 else nibabel.Nifti1Image
    values = values.reshape(plan.header.get_data_shape()[::-1]).T
    # The intent of a vector is written for channels too, so it does not tell what these are.
    are_channels = plan.header["intent_code"] == VECTOR and plan.components is None
    described = {"kind": "vector", "frame": "unknown"} if are_channels else plan.components
    extra = {REMARKS_KEY: describe_remarks(array, components=described)}
    return kind(values, reverse_axes(plan.forms.matrices["sform"]), plan.header, extra)


def _for_header(array: xr.DataArray) -> xr.DataArray:
    """Without what only a sidecar can hold, and so in a world that is called RAS."""
    index = index_of(array)
    frame = index.frame
    matrix, placed = in_file(Space(np.eye(4), frame), frame.units, np.eye(4))
    if placed.terms != RAS:
        state = f"run {frame.terms}" if any(frame.terms) else "have no known anatomy"
        warn(
            f"nibabel's world is RAS, and it will take this one for that, but its z, y, x {state}. "
            "See da.vox.set_orientation."
        )
        index = apply_affine(index.replace(spaces={}), matrix)
        index = index.replace(frame=replace(frame, terms=RAS))
        array = vectors.turn_directions(array, matrix[:3, :3])
    kinds = [dim for dim in array.dims if "kind" in array[dim].attrs]
    kept = (*_KEPT_COORDS, *kinds, *vectors.GRADIENTS, *index.labels, *WORLD_AXES)
    bare = array.drop_vars([name for name in array.coords if name not in kept])
    bare.attrs = {name: array.attrs[name] for name in _KEPT_ATTRS if name in array.attrs}
    return with_index(bare, index)
