"""World coordinates that are computed only for the voxels that are asked for."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from xvox.geometry.affines import Floats

if TYPE_CHECKING:
    from xvox.model.index import VoxelToWorldIndex

# Arithmetic on a coordinate with more voxels than this gives a dask array.
MAX_EAGER_VALUES = 2**24
_SLAB_VALUES = 2**16

# Reductions that can be taken addend by addend. A coordinate holds no NaN.
_SEPARABLE: dict[Any, Any] = {
    **dict.fromkeys((np.max, np.amax, np.nanmax), np.max),
    **dict.fromkeys((np.min, np.amin, np.nanmin), np.min),
    **dict.fromkeys((np.mean, np.nanmean), np.mean),
}


class WorldCoordinate(NDArrayOperatorsMixin):
    """An immutable duck array: the broadcast sum of a few thin arrays, one per voxel axis."""

    dtype = np.dtype(np.float64)

    def __init__(self, index: "VoxelToWorldIndex", row: int, shape: tuple[int, ...]) -> None:
        self.index, self._row, self.shape = index, row, shape

    @functools.cached_property
    def addends(self) -> list[Floats]:
        return self.index.addends(self._row)

    def _part(self, addends: Iterable[Floats], shape: tuple[int, ...]) -> "WorldCoordinate":
        part = WorldCoordinate(self.index, self._row, shape)
        part.addends = list(addends)
        return part

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(addend.nbytes for addend in self.addends)

    @property
    def real(self) -> Self:
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        values = np.empty(self.shape, dtype or self.dtype)
        values[...] = functools.reduce(np.add, self.addends)
        return values

    def __getitem__(self, key: Any) -> "WorldCoordinate | Floats":
        parts = key if isinstance(key, tuple) else (key,)
        picked = [np.broadcast_to(addend, self.shape)[key] for addend in self.addends]
        if picked[0].ndim and not any(isinstance(part, np.ndarray | list) for part in parts):
            return self._part(map(_unbroadcast, picked), picked[0].shape)
        return np.array(functools.reduce(np.add, picked))

    def transpose(self, order: Sequence[int]) -> "WorldCoordinate":
        shape = tuple(self.shape[axis] for axis in order)
        return self._part((addend.transpose(order) for addend in self.addends), shape)

    def astype(self, dtype: Any, **options: Any) -> Any:
        return _evaluate(self).astype(dtype, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, WorldCoordinate) for target in options.get("out", ())):
            raise TypeError("World coordinates follow from the affine and cannot be assigned to.")
        plain = method == "__call__" and ufunc.nout == 1 and not (options or ufunc.signature)
        if plain and _SLAB_VALUES < self.size <= MAX_EAGER_VALUES and all(map(self._fits, inputs)):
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
            return _reduce_sum(_SEPARABLE[func], self.addends, self.shape, options.get("axis"))
        return func(*_evaluate(args), **{key: _evaluate(arg) for key, arg in options.items()})

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __dask_tokenize__(self) -> object:
        from dask.base import tokenize

        # The index too, because xarray leaves indexes out of an array's token.
        return type(self).__name__, tokenize(self.index, self.addends), self.shape

    def same_as(self, other: "WorldCoordinate") -> bool:
        """Whether the two are the same places, within a small part of a voxel."""
        if self.shape != other.shape or self.index.frame.conflict(other.index.frame):
            return False
        return self is other or self.distance_to(other) <= self.index.slack

    def distance_to(self, other: "WorldCoordinate") -> float:
        if not self.size:
            return 0.0
        gaps = [*self.addends, *(-addend for addend in other.addends)]
        return max(abs(float(_reduce_sum(end, gaps, self.shape, None))) for end in (np.min, np.max))

    def _repr_inline_(self, max_width: int) -> str:
        if not self.size:
            return ""
        return f"{self[(0,) * self.ndim]:.4g} ... {self[(-1,) * self.ndim]:.4g}"

    def __repr__(self) -> str:
        return f"WorldCoordinate({self._repr_inline_(80)}, shape={self.shape})"


def _unbroadcast(view: Floats) -> Floats:
    return view[tuple(slice(None) if stride else slice(1) for stride in view.strides)]


def _reduce_sum(reduce: Any, addends: list[Floats], shape: tuple[int, ...], axis: Any) -> Any:
    """The minimum, maximum or mean of a sum. Only addends that share an axis are added up."""
    axes = np.arange(len(shape)) if axis is None else np.arange(len(shape))[np.ravel(axis)]
    for one in sorted(axes, key=lambda n: sum(addend.shape[n] > 1 for addend in addends)):
        if varying := [addend for addend in addends if addend.shape[one] > 1]:
            total = reduce(functools.reduce(np.add, varying), axis=one, keepdims=True)
            addends = [total, *(addend for addend in addends if addend.shape[one] == 1)]
    kept = [1 if n in axes else size for n, size in enumerate(shape)]
    return np.broadcast_to(functools.reduce(np.add, addends), kept).squeeze(tuple(axes)).copy()


def _apply_in_slabs(ufunc: np.ufunc, inputs: Sequence[Any], shape: tuple[int, ...]) -> Any:
    def slab(cut: Any) -> Any:
        return ufunc(*(np.asarray(one[cut]) if getattr(one, "ndim", 0) else one for one in inputs))

    result = np.empty(shape, slab(slice(0)).dtype)
    axis = int(np.argmax(shape))
    step = max(1, _SLAB_VALUES * shape[axis] // result.size)
    for start in range(0, shape[axis], step):
        cut = (*(slice(None),) * axis, slice(start, start + step))
        result[cut] = slab(cut)
    return result


def _evaluate(value: Any) -> Any:
    """``value`` with each WorldCoordinate in it made a NumPy array, or a dask one if large."""
    if isinstance(value, list | tuple):
        return type(value)(map(_evaluate, value))
    if not isinstance(value, WorldCoordinate):
        return value
    if value.size <= MAX_EAGER_VALUES:
        return np.asarray(value)
    import dask.array

    meta = np.empty((0,) * value.ndim)
    return dask.array.from_array(
        value, asarray=False, getitem=_compute_block, meta=meta, inline_array=True
    )


def _compute_block(coordinate: WorldCoordinate, key: Any) -> Floats:
    return np.asarray(coordinate[key])
