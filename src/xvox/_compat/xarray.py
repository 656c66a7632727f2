"""Everything that xvox needs from xarray beyond its public API.

The subclasses of ``Variable`` in ``model/`` also rely on which methods xarray calls on them.
``tests/_compat/test_xarray.py`` checks each assumption, and names the one that no longer holds.
"""

import itertools
import sys
import traceback
from collections.abc import Hashable, Mapping
from typing import Any, Self, TypeVar

import xarray as xr
from xarray.core.indexing import CopyOnWriteArray, MemoryCachedArray
from xarray.indexes import PandasIndex

# `open_dataarray` takes a variable of this name for unnamed, and reads a name from this attribute.
UNNAMED_VARIABLE = "__xarray_dataarray_variable__"
NAME_ATTRIBUTE = "__xarray_dataarray_name__"

_V = TypeVar("_V", bound=xr.Variable)


def find_requested_dim() -> Hashable | None:
    """Tell ``to_pandas_index`` the key of its caller ``get_index``, which does not pass it on."""
    caller = sys._getframe(2)
    return caller.f_locals.get("key") if caller.f_code.co_name == "get_index" else None


def is_exact_join() -> bool:
    """Tell ``Index.equals`` whether xarray is aligning with ``join="exact"``."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 12)
    return any(frame.f_locals.get("join") == "exact" for frame, _ in callers)


def is_merging(args: tuple[Any, ...], options: Mapping[str, Any]) -> bool:
    """Tell ``broadcast_equals`` whether xarray is merging, when it also passes ``equiv``."""
    return bool(args) or "equiv" in options


def make_variable(cls: type[_V], dims: Any, data: Any, attrs: Any, encoding: Any = None) -> _V:
    """Build a variable without xarray's checks of the data, which would slow every selection."""
    return cls(dims, data, attrs, encoding, fastpath=True)


def wrap_pandas_index(index: Any, dim: Hashable) -> PandasIndex:
    """Build a ``PandasIndex`` without xarray's checks, which would slow ``sel`` by a tenth."""
    return PandasIndex(index, dim, fastpath=True)


def holds_index(variable: xr.IndexVariable, index: object) -> bool:
    """Return whether the variable holds this very pandas index. ``to_index`` would copy it."""
    return variable._data.array is index


class ImmutableIndex(xr.Index):
    """An index that the copies of an array share, so that it compares by identity."""

    def _copy(self, deep: bool = True, memo: dict[int, Any] | None = None) -> Self:
        return self


class ExtensiblePandasIndex(PandasIndex):
    """A pandas index whose extra attributes survive selecting, renaming and copying."""

    def _replace(self, *args: Any, **options: Any) -> Any:
        new = super()._replace(*args, **options)
        new.__dict__ = self.__dict__ | new.__dict__
        return new


class ClassKeepingVariable(xr.Variable):
    """A variable that keeps its class where xarray would make a plain ``Variable`` of it."""

    __slots__ = ()

    def set_dims(self, dim: Any, shape: Any = None) -> Self:
        """xarray calls this to stack and to merge."""
        wide = super().set_dims(dim, shape)
        return make_variable(type(self), wide.dims, wide._data, wide.attrs, wide.encoding)

    def to_base_variable(self) -> Self:
        """xarray calls this to unstack, and on the coordinates that a new array is given."""
        return self.copy(deep=False)


class UncachedVariable(xr.Variable):
    """A variable that refuses the cache of ``open_dataset``, which would hide its dask array."""

    __slots__ = ()

    @xr.Variable.data.setter  # type: ignore[attr-defined, untyped-decorator]
    def data(self, data: Any) -> None:
        if not isinstance(data, CopyOnWriteArray | MemoryCachedArray):
            xr.Variable.data.fset(self, data)  # type: ignore[attr-defined]
