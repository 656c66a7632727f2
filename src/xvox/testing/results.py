"""Take two results of a function apart, into pairs of arrays that should be equal."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from xvox import interop
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, transform_points
from xvox.model.properties import find_geometry_fault
from xvox.testing.assertions import pair_images
from xvox.testing.values import Closeness, Compare, SameObjects, find_worst


def load_result(result: Any, convert: Callable[[Any], Any]) -> Any:
    """Turn containers into dicts, and compute lazy values so that their errors surface here.

    ``convert`` is applied to everything that is not a container.
    """
    if isinstance(result, xr.Dataset):
        used = {name for array in result.data_vars.values() for name in array.coords}
        names = [*result.data_vars, *(name for name in result.coords if name not in used)]
        result = {name: result[name] for name in names}
    elif isinstance(result, pd.DataFrame):
        keys = result.columns if result.columns.is_unique else enumerate(result.columns)
        result = {key: result.iloc[:, n] for n, key in enumerate(keys)}
    elif isinstance(result, pd.Series) and result.infer_objects().dtype == object:
        # Its cells may hold anything, such as a centroid or a number among text.
        result = dict(result.items() if result.index.is_unique else enumerate(result.items()))
    elif isinstance(result, np.ndarray) and result.dtype == object and result.ndim:
        result = dict(np.ndenumerate(result))
    elif dataclasses.is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, tuple | list | Iterator):
        result = dict(enumerate(result))
    if isinstance(result, Mapping):
        return {key: load_result(value, convert) for key, value in result.items()}
    result = convert(_convert_foreign(result))
    if isinstance(result, xr.DataArray):
        # Copy the values, since a function may write its next result into the same buffer.
        return result.copy(deep=False, data=np.array(result.values))
    if result is None:
        return None
    if not any("__eq__" in vars(kind) for kind in type(result).__mro__[:-1]):
        raise TypeError(f"A {type(result).__name__} cannot be compared. Return its values.")
    return np.array(result)


def _convert_foreign(result: Any) -> Any:
    # The package's name tells an image's type without importing an optional library.
    packages = {kind.__module__.partition(".")[0] for kind in type(result).__mro__}
    if "nibabel" in packages and hasattr(result, "dataobj"):
        return interop.from_nibabel(result)
    if "SimpleITK" in packages and hasattr(result, "GetPixelID"):
        return interop.from_sitk(result)
    if isinstance(result, pd.Series):
        column = result.infer_objects()
        values = column.to_numpy(na_value=np.nan) if column.hasnans else column.to_numpy()
        return xr.DataArray(values, {"row": column.index.to_numpy()}, "row")
    if isinstance(result, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(result), np.nan, result.data)
    return np.nan if result is pd.NA else result


def list_parts(result: Any) -> Iterator[Any]:
    """Yield everything in a loaded result that is not a container."""
    if isinstance(result, dict):
        for value in result.values():
            yield from list_parts(value)
    else:
        yield result


def is_image(result: Any) -> bool:
    return isinstance(result, xr.DataArray) and result.size > 0 and not find_geometry_fault(result)


@dataclass(frozen=True, eq=False)
class Pair:
    """Two arrays of one shape from the same ``path`` of two results."""

    path: str
    actual: NDArray[Any]
    expected: NDArray[Any]
    close: Closeness
    explain: Callable[[], str]

    @property
    def is_float(self) -> bool:
        return _is_float(self.actual, self.expected) and not isinstance(self.close, SameObjects)

    def find_wrong(self) -> NDArray[np.bool_]:
        return ~self.close.compare(self.actual, self.expected)

    def measure_error(self) -> float:
        """Return the largest difference between floats that are not close."""
        worst = find_worst(self.actual, self.expected, self.find_wrong())
        return abs(complex(self.actual[worst]) - complex(self.expected[worst]))


def _is_float(*arrays: Any) -> bool:
    kinds = {array.dtype.kind for array in arrays}
    return kinds <= set("biufc") and not kinds <= set("biu")


@dataclass(frozen=True)
class Pairing:
    """The rules of a comparison. ``to_original`` has each input's map to its original frame."""

    rtol: float
    atol: float
    compare: Compare
    to_original: Sequence[Floats] = ()

    def pair(self, actual: Any, expected: Any, path: str = "result") -> Iterator[Pair]:
        """Yield the arrays of two loaded results. Raise AssertionError if they do not pair up."""
        if isinstance(actual, dict) and isinstance(expected, dict):
            if actual.keys() != expected.keys():
                entries = f"{list(actual)}, not {list(expected)}"
                raise AssertionError(f"The {path} has the entries {entries}.")
            for key in expected:
                yield from self.pair(actual[key], expected[key], f"{path}[{key!r}]")
        elif is_image(actual) and is_image(expected):
            yield self._pair_images(actual, expected, path)
        elif is_image(actual) or is_image(expected):
            raise AssertionError(f"The {path} has a place in the world for only one storage.")
        elif isinstance(actual, xr.DataArray) and isinstance(expected, xr.DataArray):
            yield from self._pair_labelled(actual, expected, path)
        else:
            yield self._pair_arrays(np.asarray(actual), np.asarray(expected), path)

    def _choose_closeness(self, actual: Any, expected: Any) -> Closeness:
        return Closeness(self.rtol if _is_float(actual, expected) else 0.0, self.atol)

    def _pair_images(self, actual: xr.DataArray, expected: xr.DataArray, path: str) -> Pair:
        where = "" if path == "result" else f"In the {path}: "
        close = self._choose_closeness(actual, expected)
        try:
            images = pair_images(actual, expected, close, self.compare)
        except AssertionError as error:
            raise AssertionError(f"{where}{error}") from None
        if images.close.rtol:
            atol = self.atol + images.close.rtol * _find_typical_magnitudes(images.expected)
            images = dataclasses.replace(images, close=Closeness(images.close.rtol, atol))
        if images.placed is None:
            raise AssertionError(f"{where}{images.explain()}")
        return Pair(
            path, images.placed, images.expected, images.close, lambda: f"{where}{images.explain()}"
        )

    def _pair_labelled(
        self, actual: xr.DataArray, expected: xr.DataArray, path: str
    ) -> Iterator[Pair]:
        """Pair arrays with named dimensions, such as the columns of a table."""
        if dict(actual.sizes) != dict(expected.sizes):
            sizes = f"{dict(actual.sizes)}, not {dict(expected.sizes)}"
            raise AssertionError(f"The {path} has the sizes {sizes}.")
        actual = _match_rows(actual.transpose(*expected.dims), expected)
        own, wanted = _read_coords(actual), _read_coords(expected)
        yield from self.pair(self._restate_places(own, wanted), wanted, f"{path}.coords")
        yield self._pair_arrays(actual.values, expected.values, path, expected)

    def _restate_places(
        self, own: dict[Hashable, Any], wanted: dict[Hashable, Any]
    ) -> dict[Hashable, Any]:
        """Convert z, y and x of points, which may be in the unit and frame of any input."""
        places = [coords[axis] for coords in (own, wanted) for axis in WORLD_AXES if axis in coords]
        if len(places) < 6 or len({part.shape for part in places}) > 1:
            return own
        mine, theirs = np.stack(places[:3], axis=-1), np.stack(places[3:], axis=-1)
        options = [mine, *(transform_points(matrix, mine) for matrix in self.to_original)]
        best = min(options, key=lambda points: float(np.nansum(np.abs(points - theirs))))
        return own | dict(zip(WORLD_AXES, np.moveaxis(best, -1, 0), strict=True))

    def _pair_arrays(
        self,
        actual: NDArray[Any],
        expected: NDArray[Any],
        path: str,
        labelled: xr.DataArray | None = None,
    ) -> Pair:
        if actual.shape != expected.shape:
            fault = f"The {path} has the shape {actual.shape}, not {expected.shape}."
            raise AssertionError(fault + _advise_on(expected))
        close = self._choose_closeness(actual, expected)
        explain = partial(_describe_arrays, actual, expected, close, path, labelled)
        return Pair(path, actual, expected, close, explain)


def _find_typical_magnitudes(values: NDArray[Any]) -> Floats:
    """Return the median of each volume's distinct magnitudes.

    The largest would not do: one hot voxel or a fill value of 1e30 would hide every error.
    """
    typical = np.zeros((*values.shape[:-4], 1, 1, 1, 1))
    for position in np.ndindex(values.shape[:-4]):
        found = np.unique(np.abs(values[position]))
        found = found[np.isfinite(found) & (found > 0)]
        typical[position] = found[(len(found) - 1) // 2] if len(found) else 0
    return typical


def _match_rows(actual: xr.DataArray, expected: xr.DataArray) -> xr.DataArray:
    """Reorder each dimension whose labels are the expected ones in another order."""
    for dim in set(actual.dims) & set(actual.xindexes) & set(expected.xindexes) - {*VOXEL_DIMS}:
        own, wanted = (pd.Index(array[dim].values) for array in (actual, expected))
        if own.is_unique and wanted.is_unique and wanted.isin(own).all():
            actual = actual.isel({dim: own.get_indexer(wanted)})
    return actual


def _read_coords(array: xr.DataArray) -> dict[Hashable, Any]:
    """Return the coordinates, without the index labels, which belong to the storage."""
    return {
        name: coordinate.variable.transpose(*array.dims, missing_dims="ignore").values
        for name, coordinate in array.coords.items()
        if name not in VOXEL_DIMS
    }


def _describe_arrays(
    actual: NDArray[Any],
    expected: NDArray[Any],
    close: Closeness,
    path: str,
    labelled: xr.DataArray | None,
) -> str:
    if not expected.ndim:
        return f"The {path} is {actual}, not {expected}."
    wrong = ~close.compare(actual, expected)
    worst = find_worst(actual, expected, wrong)
    place = str(list(worst))
    if labelled is not None:
        positions = zip(labelled.dims, worst, strict=True)
        place = ", ".join(f"{dim} {labelled[dim].values[n]}" for dim, n in positions)
    return (
        f"In the {path}, {wrong.sum()} of {wrong.size} values differ. "
        f"At {place} it has {actual[worst]}, not {expected[worst]}.{_advise_on(expected)}"
    )


def _advise_on(expected: NDArray[Any]) -> str:
    advice = " It has no place in the world. If it is an image, return da.copy(data=...)."
    return advice if expected.ndim >= 3 else ""
