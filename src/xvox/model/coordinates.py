"""The coordinates that the index creates: lazy z, y and x, and the labels k, j, i and pose.

Each coordinate records its grid. If xarray drops the index, as in ``stack`` or a reduction, it
would pair voxels of different grids by position. The variable classes here raise instead.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, Self

import numpy as np
import xarray as xr
from numpy.lib.mixins import NDArrayOperatorsMixin

from xvox._compat.xarray import ClassKeepingVariable, is_merging
from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS, Floats, column_norms
from xvox.model.frame import UNCERTAINTY_LOST, WorldFrame

GRID_AXIS = "xvox_grid_axis"  # The key of a `GridAxis` in a coordinate's encoding.
_MAX_EAGER_VALUES = 2**24  # Arithmetic on a larger coordinate gives a dask array.
_SLAB_VALUES = 2**16
_PAIRING_REMEDY = (
    "Bring one array onto the other's grid first, with b.vox.resample_like(a). To combine the "
    "values whatever their place, write b.variable for b."
)
# Reductions that can be computed term by term. A coordinate holds no NaN.
_SEPARABLE: dict[Any, Any] = {
    **dict.fromkeys((np.max, np.amax, np.nanmax), np.max),
    **dict.fromkeys((np.min, np.amin, np.nanmin), np.min),
    **dict.fromkeys((np.mean, np.nanmean), np.mean),
}


class _Geometry(Protocol):
    """The part of `VoxelToWorldIndex` that a world coordinate uses."""

    frame: WorldFrame

    @property
    def tolerance(self) -> float: ...
    def compute_summands(self, row: int) -> list[Floats]: ...


class WorldCoordinate(NDArrayOperatorsMixin):
    """An immutable duck array: the broadcast sum of a few thin terms, one per voxel axis."""

    dtype = np.dtype(np.float64)

    def __init__(self, index: _Geometry, row: int, shape: tuple[int, ...]) -> None:
        self.index = index
        self._row = row
        self.shape = shape

    @functools.cached_property
    def terms(self) -> list[Floats]:
        return self.index.compute_summands(self._row)

    def _with_terms(self, terms: Iterable[Floats], shape: tuple[int, ...]) -> "WorldCoordinate":
        part = WorldCoordinate(self.index, self._row, shape)
        part.terms = list(terms)
        return part

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(term.nbytes for term in self.terms)

    @property
    def real(self) -> Self:
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        values = np.empty(self.shape, dtype or self.dtype)
        values[...] = functools.reduce(np.add, self.terms)
        return values

    def __getitem__(self, key: Any) -> "WorldCoordinate | Floats":
        parts = key if isinstance(key, tuple) else (key,)
        picked = [np.broadcast_to(term, self.shape)[key] for term in self.terms]
        if picked[0].ndim and not any(isinstance(part, np.ndarray | list) for part in parts):
            return self._with_terms(map(_unbroadcast, picked), picked[0].shape)
        return np.array(functools.reduce(np.add, picked))

    def transpose(self, order: Sequence[int]) -> "WorldCoordinate":
        shape = tuple(self.shape[axis] for axis in order)
        return self._with_terms((term.transpose(order) for term in self.terms), shape)

    def astype(self, dtype: Any, **options: Any) -> Any:
        return _evaluate(self).astype(dtype, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, WorldCoordinate) for target in options.get("out", ())):
            raise TypeError("World coordinates follow from the affine and cannot be assigned to.")
        plain = method == "__call__" and ufunc.nout == 1 and not (options or ufunc.signature)
        if plain and _SLAB_VALUES < self.size <= _MAX_EAGER_VALUES and all(map(self._fits, inputs)):
            return _apply_in_slabs(ufunc, inputs, self.shape)
        return getattr(ufunc, method)(*_evaluate(inputs), **options)

    def _fits(self, operand: Any) -> bool:
        in_memory = isinstance(operand, WorldCoordinate | np.ndarray)
        return np.isscalar(operand) or (in_memory and operand.shape in (self.shape, ()))

    def __array_function__(
        self, func: Callable[..., Any], types: Any, args: Any, options: dict[str, Any]
    ) -> Any:
        if func is np.result_type:
            return func(*(getattr(arg, "dtype", arg) if arg is self else arg for arg in args))
        given = {key for key, option in options.items() if option is not None}
        if func in _SEPARABLE and len(args) == 1 and given <= {"axis"} and self.size:
            return _reduce_sum(_SEPARABLE[func], self.terms, self.shape, options.get("axis"))
        return func(*_evaluate(args), **{key: _evaluate(arg) for key, arg in options.items()})

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __dask_tokenize__(self) -> object:
        from dask.base import tokenize

        # Include the index, because xarray leaves indexes out of an array's token.
        return type(self).__name__, tokenize(self.index, self.terms), self.shape

    def is_close(self, other: "WorldCoordinate") -> bool:
        """Return whether the positions agree within a small fraction of a voxel."""
        if self.shape != other.shape or self.index.frame.find_conflict(other.index.frame):
            return False
        return self is other or self.measure_distance(other) <= self.index.tolerance

    def measure_distance(self, other: "WorldCoordinate") -> float:
        if not self.size:
            return 0.0
        gaps = [*self.terms, *(-term for term in other.terms)]
        return max(abs(float(_reduce_sum(end, gaps, self.shape, None))) for end in (np.min, np.max))

    def _repr_inline_(self, max_width: int) -> str:
        if not self.size:
            return ""
        return f"{self[(0,) * self.ndim]:.4g} ... {self[(-1,) * self.ndim]:.4g}"

    def __repr__(self) -> str:
        return f"WorldCoordinate({self._repr_inline_(80)}, shape={self.shape})"


def _unbroadcast(view: Floats) -> Floats:
    return view[tuple(slice(None) if stride else slice(1) for stride in view.strides)]


def _reduce_sum(reduce: Any, terms: list[Floats], shape: tuple[int, ...], axis: Any) -> Any:
    """Return the minimum, maximum or mean of a sum, adding only the terms that share an axis."""
    axes = np.arange(len(shape)) if axis is None else np.arange(len(shape))[np.ravel(axis)]
    for reduced in sorted(axes, key=lambda n: sum(term.shape[n] > 1 for term in terms)):
        if varying := [term for term in terms if term.shape[reduced] > 1]:
            total = reduce(functools.reduce(np.add, varying), axis=reduced, keepdims=True)
            terms = [total, *(term for term in terms if term.shape[reduced] == 1)]
    kept = [1 if n in axes else size for n, size in enumerate(shape)]
    return np.broadcast_to(functools.reduce(np.add, terms), kept).squeeze(tuple(axes)).copy()


def _apply_in_slabs(ufunc: np.ufunc, inputs: Sequence[Any], shape: tuple[int, ...]) -> Any:
    def apply(cut: Any) -> Any:
        return ufunc(*(np.asarray(arg[cut]) if getattr(arg, "ndim", 0) else arg for arg in inputs))

    result = np.empty(shape, apply(slice(0)).dtype)
    axis = int(np.argmax(shape))
    step = max(1, _SLAB_VALUES * shape[axis] // result.size)
    for start in range(0, shape[axis], step):
        cut = (*(slice(None),) * axis, slice(start, start + step))
        result[cut] = apply(cut)
    return result


def _evaluate(value: Any) -> Any:
    """Replace each `WorldCoordinate` in ``value`` by a NumPy array, or a dask array if large."""
    if isinstance(value, list | tuple):
        return type(value)(map(_evaluate, value))
    if not isinstance(value, WorldCoordinate):
        return value
    if value.size <= _MAX_EAGER_VALUES:
        return np.asarray(value)
    import dask.array

    meta = np.empty((0,) * value.ndim)
    return dask.array.from_array(
        value, asarray=False, getitem=_compute_block, meta=meta, inline_array=True
    )


def _compute_block(coordinate: WorldCoordinate, key: Any) -> Floats:
    return np.asarray(coordinate[key])


class GridAxis(NamedTuple):
    """The grid that a coordinate was made for, and the coordinate's name in that grid."""

    name: str
    affines: Floats
    frame: WorldFrame
    has_poses: bool

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def has_same_planes(self, other: "GridAxis", max_label: float) -> bool:
        """Return whether labels up to ``max_label`` name the same planes of the world in both."""
        if self.name != other.name:
            return True
        if self.frame.find_conflict(other.frame):
            return False
        pose_counts = {len(axis.affines) for axis in (self, other) if axis.affines.ndim == 3}
        if self.affines is other.affines or len(pose_counts) > 1:
            return True  # Different selections of poses cannot be matched without their labels.
        error = np.abs(np.linalg.solve(self.affines, other.affines) - np.eye(4))
        rows = slice(3) if self.name == "pose" else VOXEL_DIMS.index(self.name)
        return bool((error[..., rows, :] @ [*[max_label] * 3, 1] <= SAME_PLACE).all())


class LabelVariable(xr.IndexVariable):
    """The labels of k, j, i or pose. Equal numbers on different grids are not equal labels."""

    __slots__ = ()

    def _has_same_grid(self, other: Any, across_poses: bool) -> bool:
        mine, theirs = self.encoding.get(GRID_AXIS), getattr(other, "encoding", {}).get(GRID_AXIS)
        if mine is None or theirs is None or self.dtype.kind not in "iuf":
            return True
        if across_poses and mine.has_poses and theirs.has_poses and mine.name != "pose":
            return True
        return bool(mine.has_same_planes(theirs, np.abs(self.values).max(initial=1)))

    def equals(self, other: Any, *args: Any, **options: Any) -> Any:
        same = super().equals(other, *args, **options)
        # concat needs poses to share k, j and i. The pose labels tell their grids apart.
        return same and self._has_same_grid(other, across_poses=True)

    def broadcast_equals(self, other: Any, *args: Any, **options: Any) -> Any:
        if not is_merging(args, options) or self.sizes != other.sizes:
            return super().broadcast_equals(other, *args, **options)
        if not (self.equals(other) and self._has_same_grid(other, across_poses=False)):
            _refuse_pairing(self.dims[0])
        _require_uncertainty_kept(self, other)
        return True

    def set_dims(self, dim: Any, shape: Any = None) -> Any:
        return self if tuple(dim) == self.dims else super().set_dims(dim, shape)

    @xr.IndexVariable.data.setter  # type: ignore[untyped-decorator]
    def data(self, data: Any) -> None:
        # concat assigns to labels that it found unequal, and xarray's own error would mislead.
        raise ValueError(
            f"The {self.dims[0]} labels cannot be replaced, or concatenated with those of other "
            f"places. {_PAIRING_REMEDY}"
        )

    def __repr__(self) -> str:
        # xarray shows this when it refuses a[...] = b.
        return f"{super().__repr__()}\nThese labels belong to one grid. {_PAIRING_REMEDY}"


class WorldVariable(ClassKeepingVariable):
    """z, y or x. It keeps xarray from evaluating a `WorldCoordinate` to compare or chunk it."""

    __slots__ = ()

    def pad(self, *args: Any, **options: Any) -> Any:
        padded = super().pad(*args, **options)
        padded.encoding = self.encoding
        return padded

    def _has_same_positions(self, other: xr.Variable) -> bool:
        """NaN, which an outer join or ``pad`` leaves, matches any position."""
        mine, theirs = self.encoding.get(GRID_AXIS), other.encoding.get(GRID_AXIS)
        if mine is None or theirs is None:
            return True
        tolerance = SAME_PLACE * column_norms(mine.affines).min(initial=np.inf)
        is_elsewhere = abs(self - other) > tolerance
        # fill_value= fills the coordinates too, so some positions may be wrong even on one grid.
        is_same_grid = np.array_equal(mine.affines, theirs.affines)
        differs = is_elsewhere.all() if is_same_grid else is_elsewhere.any()
        return not (mine.frame.find_conflict(theirs.frame) or (self.size and differs))

    def equals(self, other: Any, *args: Any, **options: Any) -> Any:
        other = getattr(other, "variable", other)
        is_comparable = isinstance(other, xr.Variable) and self.dims == other.dims
        if is_comparable and type(self.data) is type(other.data) is WorldCoordinate:
            return self.data.is_close(other.data)
        return super().equals(other, *args, **options)

    def broadcast_equals(self, other: Any, *args: Any, **options: Any) -> Any:
        other = getattr(other, "variable", other)
        if is_merging(args, options) and self.dims and self.sizes == other.sizes:
            if not self._has_same_positions(other):
                _refuse_pairing(self.encoding[GRID_AXIS].name)
            _require_uncertainty_kept(self, other)
        if isinstance(other, WorldVariable) and set(self.dims) == set(other.dims):
            return self.equals(other.transpose(*self.dims), *args, **options)
        return super().broadcast_equals(other, *args, **options)

    def chunk(self, *args: Any, **options: Any) -> Self:
        if isinstance(self.data, WorldCoordinate):
            return self.copy(deep=False)
        return super().chunk(*args, **options)


def _refuse_pairing(name: Any) -> NoReturn:
    # xarray would swallow a MergeError, and silently drop the coordinate.
    raise ValueError(
        f"These arrays have lost their index and differ in where their {name} lies, so xarray "
        f"would pair voxels of different places. {_PAIRING_REMEDY}"
    )


def _require_uncertainty_kept(first: xr.Variable, second: xr.Variable) -> None:
    """A merge keeps the first array's coordinates, so they must be as uncertain as the second's."""
    mine, theirs = first.encoding.get(GRID_AXIS), second.encoding.get(GRID_AXIS)
    if mine and theirs and not mine.frame.is_as_uncertain(theirs.frame):
        raise ValueError(UNCERTAINTY_LOST)
