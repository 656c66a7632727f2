"""Search for an input, and for another way to store it, that change a function's result."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from xvox.errors import require_extra
from xvox.geometry.affines import VOXEL_DIMS
from xvox.model.properties import find_geometry_fault, get_index
from xvox.model.validate import require_dataarray
from xvox.testing.assertions import Closeness, assert_same_place
from xvox.testing.storage import Storage

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def check_storage_invariance(
    func: Callable[[xr.DataArray], object],
    arrays: "xr.DataArray | SearchStrategy[xr.DataArray] | None" = None,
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
        It takes a VoxelData array. It may return such arrays, which are compared in the world;
        other arrays, numbers or text; or tuples, lists, dicts and dataclasses of these.
    arrays : VoxelData array or strategy, optional
        The inputs. By default they are volumes of 2 to 5 voxels a side, in RAS and mm, on any grid.
    rtol, atol : float
        Floats may differ by ``atol`` plus ``rtol`` times the largest value in their array.
    max_examples, seed : int
        The number of cases to try, and the random seed, which hypothesis chooses by default.
    **storage
        The arguments of ``strategies.restorages``. ``units=None`` keeps the input's unit.

    Examples
    --------
    >>> check_storage_invariance(lambda da: da.sum(), max_examples=5)
    """
    __tracebackhide__ = True
    with require_extra("testing", "This part of xvox.testing"):
        from hypothesis import Phase, errors, find, settings
    failures: list[Exception] = []

    def fails(case: _Case) -> bool:
        failure = _run_case(func, case.array, case.storage, Closeness(rtol, atol))
        if failure is not None:
            failures[:] = [failure]  # hypothesis tries the smallest failing case last
        return failure is not None

    phases = {Phase.generate} | ({Phase.shrink} & set(settings().phases))
    chosen = settings(max_examples=max_examples, deadline=None, database=None, phases=phases)
    source = None if seed is None else random.Random(seed)
    # A function that fails only sometimes is still wrong, so a flaky failure is raised below too.
    with contextlib.suppress(errors.NoSuchExample, errors.FlakyFailure):
        find(_generate_cases(arrays, storage), fails, settings=chosen, random=source)
    if failures:
        raise failures[0]


class _Case:
    """Hides its contents, or hypothesis would spend time on printing them for an unused report."""

    def __init__(self, array: xr.DataArray, storage: Storage) -> None:
        self.array, self.storage = array, storage


def _generate_cases(arrays: Any, parts: Mapping[str, Any]) -> "SearchStrategy[_Case]":
    from hypothesis import strategies as st

    from xvox.testing.strategies import SMALL_VOLUMES, resolve, storages

    @st.composite
    def cases(draw: st.DrawFn) -> _Case:
        array = draw(SMALL_VOLUMES if arrays is None else resolve(arrays, SMALL_VOLUMES))
        require_dataarray(array)
        return _Case(array, draw(storages(array, **parts)))

    return cases()


def _run_case(
    func: Callable[[xr.DataArray], Any], array: xr.DataArray, storage: Storage, close: Closeness
) -> Exception | None:
    name = getattr(func, "__name__", "the function")
    restored = storage.apply(array)
    try:
        expected = _call(func, array)
    except Exception as error:
        error.add_note(f"{name} raised this on {_describe(array)}\nChoose inputs with arrays=.")
        return error
    if expected is None:
        return TypeError(f"{name} returned None, so nothing can be compared. Return its result.")
    try:
        actual, cause = _call(func, restored), None
    except Exception as error:
        fault, cause = f"It raises {error!r}.", error
    else:
        fault = next(_find_differences(actual, expected, close, "result"), "")
    if not fault:
        return None
    failure = AssertionError(
        f"The result of {name} changes when its input is stored with {storage}.\n{fault}\n"
        f"The input was {_describe(array)}"
    )
    failure.__cause__ = cause
    return failure


def _call(func: Callable[[xr.DataArray], Any], array: xr.DataArray) -> Any:
    """Call ``func`` on a copy, because it may write into its input."""
    return _load(func(array.copy(deep=False, data=array.data.copy())))


def _load(result: Any) -> Any:
    """Convert containers to dicts, and compute lazy values so that their errors surface here."""
    if dataclasses.is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple | list | Iterator):
        result = dict(enumerate(result))
    if isinstance(result, Mapping):
        return {key: _load(value) for key, value in result.items()}
    if isinstance(result, xr.DataArray):
        return result if result.chunks is None else result.copy(deep=False, data=result.values)
    return result.compute() if hasattr(result, "__dask_graph__") else result


def _find_differences(actual: Any, expected: Any, close: Closeness, path: str) -> Iterator[str]:
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            yield f"The {path} has the entries {list(actual)}, not {list(expected)}."
        for key in (key for key in expected if key in actual):
            yield from _find_differences(actual[key], expected[key], close, f"{path}[{key!r}]")
    elif _is_voxeldata(actual) and _is_voxeldata(expected):
        try:
            assert_same_place(actual, expected, atol=_compute_atol(expected.values, close))
        except AssertionError as error:
            yield str(error) if path == "result" else f"In the {path}: {error}"
    elif _is_voxeldata(actual) or _is_voxeldata(expected):
        yield f"The {path} has a place in the world for only one of the two inputs."
    else:
        mine, theirs = np.asarray(actual), np.asarray(expected)
        if mine.shape != theirs.shape:
            yield f"The {path} has the shape {mine.shape}, not {theirs.shape}."
        elif not Closeness(atol=_compute_atol(theirs, close)).compare(mine, theirs).all():
            yield f"The {path} is {mine}, not {theirs}."


def _is_voxeldata(result: Any) -> bool:
    return isinstance(result, xr.DataArray) and result.size > 0 and not find_geometry_fault(result)


def _compute_atol(expected: np.ndarray[Any, Any], close: Closeness) -> float:
    if expected.dtype.kind not in "fc":
        return 0.0
    return close.atol + close.rtol * float(np.abs(expected[np.isfinite(expected)]).max(initial=0))


def _describe(array: xr.DataArray) -> str:
    index = get_index(array)
    labels = (np.array2string(index.labels[dim].values, threshold=8) for dim in VOXEL_DIMS)
    matrix = np.array2string(index.voxel_to_world, precision=6, suppress_small=True)
    return (
        f"{array.dtype} of sizes {dict(array.sizes)}, with the labels {', '.join(labels)}, the "
        f"orientation {array.vox.orientation}, and this voxel_to_world, in "
        f"{index.frame.units or 'no known unit'}:\n{matrix}"
    )
