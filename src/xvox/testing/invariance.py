"""Search for an input and a way to store it that change a function's result."""

import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS
from xvox.model.properties import geometry_fault, index_of
from xvox.testing.assertions import assert_same_place
from xvox.testing.comparison import Closeness
from xvox.testing.storage import Storage


def check_storage_invariance(
    func: Callable[[xr.DataArray], Any],
    arrays: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 1e-9,
    max_examples: int = 50,
    seed: int | None = None,
    **storage: Any,
) -> None:
    """Assert that the result of ``func`` does not depend on how its input is stored.

    A failure names the smallest input and the least change of storage that were found.

    Parameters
    ----------
    func : callable
        Takes a VoxelData array. It may return such arrays, which are compared in the world;
        other arrays, numbers or text; or tuples, lists, dicts and dataclasses of these.
    arrays : VoxelData array or strategy, optional
        By default single volumes of 2 to 5 voxels a side, in RAS and mm, on any kind of grid.
    rtol, atol : float
        Floats may differ by ``atol`` plus ``rtol`` of the largest in their array.
    max_examples : int
    seed : int, optional
        By default hypothesis's settings decide.
    **storage
        The arguments of ``strategies.restorages``. ``units=None`` keeps the input's unit.

    Examples
    --------
    >>> check_storage_invariance(lambda da: da.sum(), max_examples=5)
    """
    __tracebackhide__ = True
    # First, since it knows what to say if hypothesis is missing.
    from xvox.testing.search import smallest_case

    def fails(array: xr.DataArray, other: Storage) -> Exception | None:
        return _failure(func, array, other, Closeness(rtol, atol))

    source = None if seed is None else random.Random(seed)
    if (failure := smallest_case(fails, arrays, storage, max_examples, source)) is not None:
        raise failure


def _failure(
    func: Callable[[xr.DataArray], Any], array: xr.DataArray, storage: Storage, close: Closeness
) -> Exception | None:
    name, restored = getattr(func, "__name__", "the function"), storage.of(array)
    try:
        expected = _result(func, array)
    except Exception as error:
        error.add_note(f"{name} raised this on {_described(array)}\nChoose inputs with arrays=.")
        return error
    if expected is None:
        return TypeError(f"{name} returned None, so nothing can be compared. Return its result.")
    try:
        actual, cause = _result(func, restored), None
    except Exception as error:
        fault, cause = f"It raises {error!r}.", error
    else:
        fault = next(_differences(actual, expected, close, "result"), "")
    if not fault:
        return None
    failure = AssertionError(
        f"The result of {name} changes when its input is stored with {storage}.\n{fault}\n"
        f"The input was {_described(array)}"
    )
    failure.__cause__ = cause
    return failure


def _result(func: Callable[[xr.DataArray], Any], array: xr.DataArray) -> Any:
    """From a copy, since the function may write into its input."""
    return _loaded(func(array.copy(deep=False, data=array.data.copy())))


def _loaded(result: Any) -> Any:
    """Containers as dicts, and all that is lazy computed, so that its errors are the function's."""
    if dataclasses.is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list | Iterator):
        result = dict(enumerate(result))
    if isinstance(result, Mapping):
        return {key: _loaded(part) for key, part in result.items()}
    if isinstance(result, xr.DataArray):
        return result if result.chunks is None else result.copy(deep=False, data=result.values)
    return result.compute() if hasattr(result, "__dask_graph__") else result


def _differences(actual: Any, expected: Any, close: Closeness, path: str) -> Iterator[str]:
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            yield f"The {path} has the entries {list(actual)}, not {list(expected)}."
        for key in (key for key in expected if key in actual):
            yield from _differences(actual[key], expected[key], close, f"{path}[{key!r}]")
    elif _is_placed(actual) and _is_placed(expected):
        try:
            assert_same_place(actual, expected, atol=_slack(expected.values, close))
        except AssertionError as error:
            yield str(error) if path == "result" else f"In the {path}: {error}"
    elif _is_placed(actual) or _is_placed(expected):
        yield f"The {path} has a place in the world for only one of the two inputs."
    else:
        mine, theirs = np.asarray(actual), np.asarray(expected)
        if mine.shape != theirs.shape:
            yield f"The {path} has the shape {mine.shape}, not {theirs.shape}."
        elif not Closeness(atol=_slack(theirs, close)).where(mine, theirs).all():
            yield f"The {path} is {mine}, not {theirs}."


def _is_placed(result: Any) -> bool:
    return isinstance(result, xr.DataArray) and result.size > 0 and not geometry_fault(result)


def _slack(expected: Any, close: Closeness) -> float:
    if expected.dtype.kind not in "fc":
        return 0.0
    return close.atol + close.rtol * float(np.abs(expected[np.isfinite(expected)]).max(initial=0))


def _described(array: xr.DataArray) -> str:
    index = index_of(array)
    labels = (np.array2string(index.labels[dim].values, threshold=8) for dim in VOXEL_DIMS)
    matrix = np.array2string(index.voxel_to_world, precision=6, suppress_small=True)
    return (
        f"{array.dtype} of sizes {dict(array.sizes)}, with the labels {', '.join(labels)}, the "
        f"orientation {array.vox.orientation}, and this voxel_to_world, in "
        f"{index.frame.units or 'no known unit'}:\n{matrix}"
    )
