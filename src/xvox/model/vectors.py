"""Keep vector fields, tensors and diffusion gradients true when an array's world changes.

Gradients are always expressed along the world's x, y and z.

A dimension holds a field's components if its coordinate has the attributes ``kind`` and ``frame``.
Its labels number the components, x first, and the kinds are NRRD's. The frame is "world", unless
the numbers are still those of a file that measured them along other axes. It is then a list of
those axes, each as an (x, y, z) of the world.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import xarray as xr

from xvox._compat.xarray import ExtensiblePandasIndex
from xvox.geometry.affines import Floats, as_affine, compose

GRADIENTS = ("gradient_x", "gradient_y", "gradient_z")
B_VALUE = "b_value"
DISPLACEMENT = "displacement"
# The space that leads to the frame of a NRRD file's components.
MEASUREMENT = "world_to_measurement"

_COVARIANT = ("covariant-vector", "3-gradient")
_NORMALS = ("normal", "3-normal")
# The row and the column of each component. A masked tensor starts with its mask.
_TENSORS = {"3D-symmetric-matrix": np.triu_indices(3), "3D-matrix": np.divmod(np.arange(9), 3)}
_SIZES = dict.fromkeys((DISPLACEMENT, "vector", "3-vector", *_COVARIANT, *_NORMALS), 3) | {
    "3D-symmetric-matrix": 6,
    "3D-masked-symmetric-matrix": 7,
    "3D-matrix": 9,
    "3D-masked-matrix": 10,
}
_EPSILON = 1e-12

_Dim = TypeVar("_Dim", bound=Hashable)


class ComponentIndex(ExtensiblePandasIndex):
    """Labels a field's components, and refuses to pair them with those along other axes."""

    to_world: Floats | None = None

    def equals(self, other: xr.Index, *, exclude: frozenset[Hashable] | None = None) -> Any:
        """xarray passes ``exclude`` when it aligns."""
        if exclude is not None:
            _find_common_frame([self, other], self.dim)
        return _is_same_frame(self, other) and super().equals(other)

    def join(self, other: Self, how: str = "inner") -> Self:
        joined = super().join(other, how)
        joined.to_world = _find_common_frame([self, other], self.dim)
        return joined

    @classmethod
    def concat(cls, indexes: Sequence[Self], dim: Hashable, positions: Any = None) -> Self:
        joined = super().concat(indexes, dim, positions)
        joined.to_world = _find_common_frame(indexes, dim)
        return joined


def _is_same_frame(first: xr.Index, second: xr.Index) -> bool:
    """An index without a frame goes with any other."""
    mine, theirs = (getattr(index, "to_world", None) for index in (first, second))
    return mine is None or theirs is None or np.allclose(mine, theirs, atol=1e-6)


def _find_common_frame(indexes: Sequence[Any], dim: Hashable) -> Floats | None:
    framed = [index for index in indexes if getattr(index, "to_world", None) is not None]
    if not all(_is_same_frame(framed[0], index) for index in framed):
        raise ValueError(
            f"The components of these fields, along {dim!r}, are measured in different "
            "frames. Express each in its world first, with da.vox.affine.apply(np.eye(4))."
        )
    return framed[0].to_world if framed else None


def with_component_index(array: xr.DataArray) -> xr.DataArray:
    if (dim := find_component_dim(array)) is None:
        return array
    coordinate = array.coords.variables[dim]
    index = ComponentIndex(coordinate.values, dim)
    index.to_world = frame_to_world(coordinate)
    variables = index.create_variables({dim: coordinate})
    return array.assign_coords(xr.Coordinates(variables, {dim: index}))


def transform_directions(
    array: xr.DataArray, linear: Floats, unit_ratio: float = 1.0
) -> xr.DataArray:
    """Return the array with its vectors, tensors and gradients expressed in another world.

    ``linear`` is the (3, 3) matrix from the old world's (z, y, x) to the new one's. If the unit
    changes too, ``unit_ratio`` is that factor within it: only displacements are in the world's
    unit. The geometry is left alone, and lazy values stay lazy.
    """
    linear = np.asarray(linear, dtype=np.float64)
    if not has_directions(array) or is_identity(linear):
        return array
    if linear.ndim > 2:
        if not np.allclose(linear, linear[0], rtol=1e-9, atol=0):
            raise ValueError(
                "These matrices would turn this array's vectors or gradients differently in each "
                "pose. Select one pose, and apply its matrix."
            )
        return transform_directions(array, linear[0], unit_ratio)
    array = array.assign_coords(rotate_gradients(array.coords.variables, linear))
    if (dim := find_component_dim(array)) is None:
        return _forget_components(array)
    # If the change does not affect this kind of field, leave it in the frame that it has.
    if is_identity(_compute_kind_matrix(array[dim].attrs["kind"], linear, unit_ratio)):
        return array
    return express_in_world(array, linear, unit_ratio)


def express_in_world(
    array: xr.DataArray, linear: Floats | None = None, unit_ratio: float = 1.0
) -> xr.DataArray:
    """Return a field with its components along the axes of its world, or of the one given."""
    if (dim := find_component_dim(array)) is None:
        return array
    old = array[dim].variable
    matrix = compute_mix_matrix(old, np.eye(3) if linear is None else linear, unit_ratio)
    new = xr.Variable(old.dims, old.values, old.attrs | {"frame": "world"})
    return with_component_index(mix_along(array, dim, matrix).assign_coords({dim: new}))


def mix_along(array: xr.DataArray, dim: Hashable, matrix: Floats) -> xr.DataArray:
    """Return the array with its components multiplied by ``matrix``."""
    if is_identity(matrix):
        return array
    parts = [array.variable.isel({dim: n}).data for n in range(len(matrix))]
    return array.copy(deep=False, data=mix(parts, matrix, array.dims.index(dim)))


def sort_components(array: xr.DataArray) -> xr.DataArray:
    """Return a field with its components in the order that files have them in, x first."""
    if (dim := find_component_dim(array)) is None:
        return array
    order = np.argsort(_get_component_order(array[dim].variable))
    return array if (order == np.arange(len(order))).all() else array.isel({dim: order})


def has_directions(array: xr.DataArray) -> bool:
    coords = array.coords.variables
    return has_gradients(coords) or any(map(has_frame, coords.values()))


def has_gradients(coords: Mapping[Hashable, xr.Variable]) -> bool:
    return all(name in coords for name in GRADIENTS)


def is_identity(matrix: Floats) -> bool:
    return bool(np.abs(matrix - np.eye(matrix.shape[-1])).max() <= _EPSILON)


def has_all_components(kind: object, size: int) -> bool:
    """Return whether that many components of this kind make a whole vector or tensor."""
    return _SIZES.get(str(kind)) == size


def make_component_coord(
    dim: str, kind: str, size: int, to_world: Floats | None = None
) -> xr.Variable:
    """``to_world`` is the (3, 3) matrix from the components' own (z, y, x) to the world's."""
    frame: Any = "world"
    if to_world is not None and not is_identity(to_world):
        frame = (to_world[::-1, ::-1].T + 0.0).tolist()
    return xr.Variable(dim, np.arange(size), {"kind": kind, "frame": frame})


def frame_to_world(coordinate: xr.Variable) -> Floats | None:
    """Return the matrix that `make_component_coord` takes; None if the components have no frame."""
    kind = str(coordinate.attrs.get("kind"))
    frame = coordinate.attrs.get("frame", "world" if kind == DISPLACEMENT else "unknown")
    if kind not in _SIZES or isinstance(frame, str):
        return np.eye(3) if kind in _SIZES and frame == "world" else None
    try:
        return as_affine(compose(np.reshape(frame, (3, 3)).T[::-1, ::-1], 0), "It")[:3, :3]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The frame of {coordinate.dims} must be 'world' or three axes, not {frame!r:.80}."
        ) from error


def has_frame(coordinate: xr.Variable) -> bool:
    return frame_to_world(coordinate) is not None


def _get_component_order(coordinate: xr.Variable) -> list[Any]:
    """Return the number of each component. The labels "x", "y" and "z" stand for 0, 1 and 2."""
    return [{"x": 0, "y": 1, "z": 2}.get(label, label) for label in coordinate.values.tolist()]


def is_whole_field(coordinate: xr.Variable) -> bool:
    """Return whether the coordinate has a frame, and every component in any order."""
    if coordinate.ndim != 1 or not has_frame(coordinate):
        return False
    is_each_once = set(_get_component_order(coordinate)) == set(range(coordinate.size))
    return is_each_once and has_all_components(coordinate.attrs["kind"], coordinate.size)


def find_component_dim(array: xr.DataArray) -> Hashable | None:
    """Return the dimension of the components. A mask or an incomplete field has none."""
    return find_components(array.dims, array.coords.variables, array.dtype)


def is_displacement(array: xr.DataArray) -> bool:
    dim = find_component_dim(array)
    return dim is not None and array[dim].attrs["kind"] == DISPLACEMENT


def find_components(
    dims: Sequence[_Dim], coords: Mapping[Hashable, xr.Variable], dtype: np.dtype[Any]
) -> _Dim | None:
    found = (dim for dim in dims if dim in coords and is_whole_field(coords[dim]))
    return next(found, None) if dtype.kind in "ifc" else None


def _forget_components(array: xr.DataArray) -> xr.DataArray:
    """Mark the components as plain numbers, so that they are never joined into a wrong vector."""
    plain = {
        name: xr.Variable(coordinate.dims, coordinate.data, coordinate.attrs | {"frame": "unknown"})
        for name, coordinate in array.coords.variables.items()
        if has_frame(coordinate)
    }
    return array.assign_coords(plain) if plain else array


def compute_mix_matrix(coordinate: xr.Variable, linear: Floats, unit_ratio: float = 1.0) -> Floats:
    """Return the matrix from a whole field's components in the old world to those in the new."""
    order = _get_component_order(coordinate)
    kind = coordinate.attrs["kind"]
    matrix = _compute_kind_matrix(kind, linear, unit_ratio)
    if (to_world := frame_to_world(coordinate)) is not None:
        matrix = _snap(matrix @ _compute_kind_matrix(kind, to_world, 1.0))
    return matrix.take(order, 0).take(order, 1)


def _compute_kind_matrix(kind: str, linear: Floats, unit_ratio: float) -> Floats:
    xyz = linear[::-1, ::-1] / (1.0 if kind == DISPLACEMENT else unit_ratio)
    if kind in _COVARIANT or kind in _NORMALS:
        scale = np.cbrt(abs(np.linalg.det(xyz))) if kind in _NORMALS else 1.0
        return _snap(np.linalg.inv(xyz).T * scale)
    if not kind.endswith("matrix"):
        return _snap(xyz)
    # A tensor describes the tissue, which is rotated but not stretched.
    turn = _find_nearest_rotation(xyz)
    rows, columns = _TENSORS[kind.replace("masked-", "")]
    weights = turn[np.ix_(rows, rows)] * turn[np.ix_(columns, columns)]
    if "symmetric" in kind:
        weights += turn[np.ix_(rows, columns)] * turn[np.ix_(columns, rows)] * (rows != columns)
    matrix = np.eye(_SIZES[kind])
    matrix[-len(rows) :, -len(rows) :] = weights
    return _snap(matrix)


def _find_nearest_rotation(linear: Floats) -> Floats:
    """Return the nearest rotation or mirroring."""
    left, _, right = np.linalg.svd(linear)
    return _snap(left @ right)


def _snap(matrix: Floats) -> Floats:
    """Remove rounding errors from 0 and 1, so that a flip changes signs and nothing else."""
    matrix = np.where(np.abs(matrix) <= _EPSILON * np.abs(matrix).max(), 0.0, matrix)
    return np.where(np.abs(np.abs(matrix) - 1) <= _EPSILON, np.sign(matrix), matrix)


def choose_mix_dtype(dtype: np.dtype[Any], matrix: Floats) -> np.dtype[Any]:
    is_flip = dtype.kind != "u" and (np.abs(matrix).sum(axis=1) == 1).all()
    return dtype if is_flip and (matrix % 1 == 0).all() else np.result_type(dtype, np.float32)


def mix(parts: Sequence[Any], matrix: Floats, axis: int, dtype: Any = None) -> Any:
    """Stack the sums of ``parts`` that the rows of ``matrix`` give.

    Terms with the weight 0 are left out, so that a NaN does not spread through them.
    """
    dtype = np.dtype(dtype or choose_mix_dtype(parts[0].dtype, matrix))
    sums = [
        sum(parts[n].astype(dtype) * dtype.type(row[n]) for n in np.flatnonzero(row).tolist())
        for row in matrix
    ]
    return np.stack(sums, axis)


def make_gradient_coords(
    dim: Hashable, b_values: Any, directions: Floats | None
) -> dict[Hashable, xr.Variable]:
    """Return the coordinates of a diffusion series. ``directions`` has an (x, y, z) in each row."""
    coords: dict[Hashable, xr.Variable] = {}
    if b_values is not None:
        coords[B_VALUE] = xr.Variable((dim,), np.asarray(b_values, float), {"units": "s/mm^2"})
    if directions is not None:
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        units = directions / np.where(lengths > 0, lengths, 1) + 0.0
        coords |= {name: xr.Variable((dim,), units[:, n]) for n, name in enumerate(GRADIENTS)}
    return coords


def rotate_gradients(
    coords: Mapping[Hashable, xr.Variable], linear: Floats
) -> dict[Hashable, xr.Variable]:
    """Return the gradient coordinates in the new world, if there are any."""
    if not has_gradients(coords):
        return {}
    old = [coords[name] for name in GRADIENTS]
    turn = _find_nearest_rotation(linear[::-1, ::-1])
    new = [row[0] * old[0] + row[1] * old[1] + row[2] * old[2] + 0.0 for row in turn]
    return {
        name: xr.Variable(turned.dims, turned.data, coords[name].attrs)
        for name, turned in zip(GRADIENTS, new, strict=True)
    }
