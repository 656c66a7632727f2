"""The transform files of ITK and ANTs, which map fixed points to moving ones, in LPS and mm.

Text, MATLAB and HDF5 files all list a type, parameters and fixed parameters for each transform.
SimpleITK gives those their meaning. It is not handed the files, since it would load whole fields,
and would keep only the first of several transforms. nitransforms takes every type for an affine.
"""

import io
import math
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.containers.checks import explain_read_errors
from xvox.containers.hdf5 import find_dataset, open_hdf5, read_numbers
from xvox.errors import require_extra
from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, compose, reverse_axes
from xvox.geometry.grid import Grid
from xvox.model.assemble import assemble, make_regular_index
from xvox.model.properties import get_index
from xvox.model.vectors import make_component_coord, mix
from xvox.multiscale.chunks import Box
from xvox.multiscale.dask_array import SourceInfo, StoredLevel, StoredPyramid, make_stored_array
from xvox.ops.displacement import Field, Step, join_matrices
from xvox.ops.register_itk import set_geometry, to_matrix
from xvox.ops.transforms import LPS_MM, RAS_MM, Transform, parse_field
from xvox.storage.location import Location

_FIELD_TYPE = re.compile(
    r"(|GaussianSmoothingOnUpdate|BSplineSmoothingOnUpdate)DisplacementFieldTransform_\w+_3_3"
)


class _Entry(NamedTuple):
    kind: str
    parameters: Any  # For a field in an HDF5 file, these are a lazy (k, j, i, component).
    fixed: Floats


def read_text(text: str) -> Transform:
    entries = []
    for block in re.split(r"(?m)^\s*Transform:", text)[1:]:
        found = dict(re.findall(r"(?m)^\s*(Parameters|FixedParameters):(.*)", block))
        kind = "".join(block.split()[:1])
        if len(found) < 2 and not kind.startswith("Composite"):
            raise ValueError(f"Its {kind} lacks Parameters or FixedParameters. Copy it again.")
        lines = (found.get(name, "").split() for name in ("Parameters", "FixedParameters"))
        entries.append(_Entry(kind, *(np.array(words, dtype=np.float64) for words in lines)))
    return _join(entries)


def read_matlab(content: bytes) -> Transform:
    from scipy.io.matlab import MatReadError, loadmat

    try:
        found = loadmat(io.BytesIO(content))
        (kind,) = (name for name in found if "Transform" in name)
        entry = _Entry(kind, found[kind].ravel(), found["fixed"].ravel())
    except (KeyError, MatReadError, OSError, TypeError, ValueError) as error:
        raise ValueError(
            "It is cut short, or is not a MATLAB file of one ITK transform."
        ) from error
    # A MATLAB file can repeat a name, and loadmat then keeps only the last.
    if content.count(b"fixed\0") > 1:
        raise ValueError("It holds several transforms. Save each in a file of its own.")
    return _join([entry])


def read_hdf5(location: Location) -> Transform:
    entries = []
    with open_hdf5(location) as root:
        if "TransformGroup" not in root:
            raise ValueError("It has no TransformGroup, so ITK did not write it as a transform.")
        for number in range(len(root["TransformGroup"])):
            group = root[f"TransformGroup/{number}"]
            kind = group["TransformType"][0].decode()
            # Older versions of ITK misspell the names.
            prefix = f"{group.name}/{'Tranform' if 'TranformParameters' in group else 'Transform'}"
            has_fixed = find_dataset(root, f"{prefix}FixedParameters") is not None
            fixed = read_numbers(root, f"{prefix}FixedParameters") if has_fixed else np.zeros(0)
            if "DisplacementField" in kind and kind.endswith("_3_3"):
                values = _open_field(location, root, f"{prefix}Parameters", fixed)
            else:
                has_values = find_dataset(root, f"{prefix}Parameters") is not None
                values = read_numbers(root, f"{prefix}Parameters") if has_values else np.zeros(0)
            entries.append(_Entry(kind, values, fixed))
    return _join(entries)


def read_field_image(image: xr.DataArray) -> Transform:
    """ITK worked in LPS, even if it saved the field in NIfTI's RAS."""
    field, frame = parse_field(image), get_index(image).frame
    if frame.terms == RAS_MM.terms:
        frame = replace(frame, terms=LPS_MM.terms)
    return Transform(tuple(field.express_in(frame)), frame, _is_itk=True)


def _open_field(location: Location, root: Any, path: str, fixed: Floats) -> Any:
    dataset = find_dataset(root, path)
    shape = _find_field_shape(fixed, 0 if dataset is None else dataset.size)
    source = _FlatSource(location, path, shape, dataset.dtype.newbyteorder("="), location.stamp())
    origin = SourceInfo(location.resolved, location.transport.meter)
    return make_stored_array(StoredPyramid((StoredLevel(source, np.eye(4)),), origin))


def _find_field_shape(fixed: Floats, count: int) -> tuple[int, ...]:
    if len(fixed) != 18 or not count or 3 * math.prod(fixed[:3]) != count:
        raise ValueError(f"Its field of {fixed[:3]} voxels has {count} values. Copy it again.")
    return (*(int(size) for size in fixed[2::-1]), 3)


@dataclass(frozen=True, eq=False)
class _FlatSource:
    """A field of shape (k, j, i, component), which ITK stores as one long list."""

    location: Location
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stamp: object

    @property
    def chunks(self) -> tuple[int, ...]:
        return (1, *self.shape[1:])

    def read(self, box: Box) -> NDArray[Any]:
        import h5py

        planes, rows = (range(size)[cut] for size, cut in zip(self.shape[:2], box, strict=False))
        row, plane = math.prod(self.shape[2:]), math.prod(self.shape[1:])
        start, length = planes[0] * plane + rows[0] * row, (rows[-1] + 1 - rows[0]) * row
        wanted = h5py.MultiBlockSlice(start, planes.step * plane, len(planes), length)
        with explain_read_errors(self.location):
            self.location.require_unchanged(self.stamp)
            with open_hdf5(self.location) as root:
                values = np.asarray(root[self.path][wanted], self.dtype)
        return values.reshape(len(planes), -1, *self.shape[2:])[:, :: rows.step, box[2], box[3]]


def _join(entries: list[_Entry]) -> Transform:
    if entries and entries[0].kind.startswith("Composite"):
        entries = entries[:0:-1]  # ITK applies the last transform of a composite first.
    elif len(entries) > 1:
        raise ValueError(
            f"It lists {len(entries)} separate transforms, as for the volumes of a run, and not a "
            "composite. Save each in a file of its own."
        )
    if not entries:
        raise ValueError("It holds no transform. Copy it again.")
    return Transform(tuple(map(_make_step, entries)), LPS_MM, _is_itk=True)


def _make_step(entry: _Entry) -> Step:
    if not entry.kind.endswith("_3_3"):
        raise ValueError(f"Its {entry.kind!r:.80} is not a 3-D transform. Register in 3-D.")
    if entry.kind.startswith("Inverse"):
        raise ValueError(
            f"Its {entry.kind!r:.80} stores the opposite warp, which only 3D Slicer inverts. "
            "Convert it to a displacement field there."
        )
    if not _FIELD_TYPE.fullmatch(entry.kind):
        return as_affine(reverse_axes(_compute_matrix(entry)), f"Its {entry.kind}")
    shape = _find_field_shape(entry.fixed, entry.parameters.size)
    origin, spacing, direction = np.split(entry.fixed[3:], (3, 6))
    affine = as_affine(compose(direction.reshape(3, 3) * spacing, origin), "Its field's grid")
    values = entry.parameters if entry.parameters.ndim > 1 else entry.parameters.reshape(shape)
    grid = Grid(shape[:3], reverse_axes(affine))
    return Field(values.transpose(3, 0, 1, 2), grid, np.eye(3)[::-1])


def _compute_matrix(entry: _Entry) -> Floats:
    sitk = _import_simpleitk()
    if re.search("Spline|Velocity", entry.kind):
        raise ValueError(
            f"Its {entry.kind} is neither linear nor a displacement field. Convert it with "
            "SimpleITK's TransformToDisplacementField, or with antsApplyTransforms."
        )
    parameters, fixed = (" ".join(map(repr, numbers.tolist())) for numbers in entry[1:])
    kind = entry.kind.replace("_float_", "_double_")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "one.tfm")
        # SimpleITK cannot return some types unless they are within a composite.
        file.write_text(
            f"Transform: CompositeTransform_double_3_3\nTransform: {kind}\n"
            f"Parameters: {parameters}\nFixedParameters: {fixed}\n"
        )
        try:
            found = sitk.ReadTransform(str(file))
        except RuntimeError as error:
            raise ValueError(
                f"ITK does not know its {entry.kind!r:.80} with {len(entry.parameters)} parameters "
                f"and {len(entry.fixed)} fixed ones. Check that the file is whole."
            ) from error
    # ITK accepts too many numbers, and for some types too few.
    if found.GetNumberOfParameters() != len(entry.parameters) or not found.IsLinear():
        raise ValueError(f"Its {entry.kind} cannot have {len(entry.parameters)} parameters.")
    return to_matrix(found)


def _import_simpleitk() -> Any:
    with require_extra("transforms", "A transform file of ITK"):
        import SimpleITK
    return SimpleITK


def write(transform: Transform, path: Path) -> None:
    sitk, steps = _import_simpleitk(), transform.express_in(LPS_MM)
    if transform.is_linear:
        made = _to_simpleitk(sitk, join_matrices(steps))
    else:
        made = sitk.CompositeTransform([_to_simpleitk(sitk, step) for step in reversed(steps)])
    try:
        sitk.WriteTransform(made, str(path))
        # ITK does not notice when the disk is full.
        is_whole = sitk.ReadTransform(str(path)).GetFixedParameters() == made.GetFixedParameters()
    except RuntimeError:
        is_whole = False
    if not is_whole:
        raise OSError("ITK could not write the file. Check that the disk has room.")


def _to_simpleitk(sitk: Any, step: Step) -> Any:
    if not isinstance(step, Field):
        matrix = reverse_axes(step)
        return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())
    vectors = mix(list(np.asarray(step.data)), step.to_world[::-1], -1, np.float64)
    image = set_geometry(sitk.GetImageFromArray(vectors, isVector=True), step.grid.index_to_world)
    return sitk.DisplacementFieldTransform(image)


def to_field_image(transform: Transform) -> xr.DataArray:
    """Return a lone field as the vector image that ANTs would write."""
    field, *others = transform.express_in(LPS_MM)
    if others or not isinstance(field, Field):
        raise ValueError("An image file holds one displacement field only. Write it as .h5.")
    dtype = np.result_type(field.data.dtype, np.float32)
    vectors = mix([field.data[n] for n in range(3)], field.to_world[::-1], 0, dtype)
    index = make_regular_index(field.grid.shape, field.grid.index_to_world, LPS_MM)
    coords: Any = {"vector": make_component_coord("vector", "vector", 3)}
    return assemble(xr.Variable(("vector", *VOXEL_DIMS), vectors), index, coords)
