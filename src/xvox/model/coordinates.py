"""World coordinates that are computed only for the voxels that are asked for."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.lib.mixins import NDArrayOperatorsMixin

from xvox.geometry.affines import Floats

# Arithmetic on a coordinate with more voxels than this gives a dask array.
LARGEST_EAGER = 2**24


class WorldCoordinate(NDArrayOperatorsMixin):
    """An immutable duck array: the broadcast sum of a few thin arrays, one per voxel axis."""

    dtype = np.dtype(np.float64)

    def __init__(self, addends: Iterable[Floats], shape: tuple[int, ...]) -> None:
        self.addends, self.shape = tuple(addends), shape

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
            return WorldCoordinate(map(_without_repeats, picked), picked[0].shape)
        return np.array(functools.reduce(np.add, picked))

    def transpose(self, order: Sequence[int]) -> "WorldCoordinate":
        shape = tuple(self.shape[axis] for axis in order)
        return WorldCoordinate((addend.transpose(order) for addend in self.addends), shape)

    def astype(self, dtype: Any, **options: Any) -> Any:
        return _evaluated(self).astype(dtype, **options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, WorldCoordinate) for target in options.get("out", ())):
            raise TypeError("World coordinates follow from the affine and cannot be assigned to.")
        return getattr(ufunc, method)(*_evaluated(inputs), **options)

    def __array_function__(
        self, func: Callable[..., Any], types: Any, args: Any, options: dict[str, Any]
    ) -> Any:
        if func is np.result_type:
            return func(*(getattr(arg, "dtype", arg) if arg is self else arg for arg in args))
        return func(*_evaluated(args), **{key: _evaluated(arg) for key, arg in options.items()})

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __dask_tokenize__(self) -> object:
        from dask.base import tokenize

        return type(self).__name__, tokenize(self.addends), self.shape

    def same_as(self, other: "WorldCoordinate") -> bool:
        return (
            self.shape == other.shape
            and len(self.addends) == len(other.addends)
            and all(map(np.array_equal, self.addends, other.addends))
        )

    def _repr_inline_(self, max_width: int) -> str:
        if not self.size:
            return ""
        return f"{self[(0,) * self.ndim]:.4g} ... {self[(-1,) * self.ndim]:.4g}"

    def __repr__(self) -> str:
        return f"WorldCoordinate({self._repr_inline_(80)}, shape={self.shape})"


def _without_repeats(view: Floats) -> Floats:
    return view[tuple(slice(None) if stride else slice(1) for stride in view.strides)]


def _evaluated(value: Any) -> Any:
    """``value`` with each WorldCoordinate in it made a NumPy array, or a dask one if large."""
    if isinstance(value, list | tuple):
        return type(value)(map(_evaluated, value))
    if not isinstance(value, WorldCoordinate):
        return value
    if value.size <= LARGEST_EAGER:
        return np.asarray(value)
    import dask.array

    meta = np.empty((0,) * value.ndim)
    return dask.array.from_array(value, asarray=False, getitem=_block, meta=meta, inline_array=True)


def _block(coordinate: WorldCoordinate, key: Any) -> Floats:
    return np.asarray(coordinate[key])


class WorldVariable(xr.Variable):
    """Keeps xarray from evaluating a WorldCoordinate merely to compare or chunk it."""

    __slots__ = ()

    def equals(self, other: Any, *args: Any, **options: Any) -> Any:
        other = getattr(other, "variable", other)
        mine, theirs = self._data, getattr(other, "_data", None)
        if isinstance(mine, WorldCoordinate) and isinstance(theirs, WorldCoordinate):
            if self.dims != other.dims or mine.shape != theirs.shape:
                return False
            if mine.same_as(theirs):
                return True
        return super().equals(other, *args, **options)  # type: ignore[no-untyped-call]

    def chunk(self, *args: Any, **options: Any) -> Self:
        if isinstance(self._data, WorldCoordinate):
            return self.copy(deep=False)
        return super().chunk(*args, **options)
