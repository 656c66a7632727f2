"""Run hypothesis for ``check_storage_invariance``."""

import contextlib
from collections.abc import Callable, Mapping
from random import Random
from typing import Any

import xarray as xr
from hypothesis import Phase, find, settings
from hypothesis import strategies as st
from hypothesis.errors import FlakyFailure, NoSuchExample

from xvox.model.validate import require_dataarray
from xvox.testing.storage import Storage
from xvox.testing.strategies import affines, part, storages, triples, voxel_arrays

# No centre lies on a round number, where rounding would decide a right function's ``x < 0``.
_OFF_ROUND = triples(st.integers(-5, 5).map(lambda whole: whole - 0.9))
_VOLUMES = voxel_arrays(
    shape=triples(st.integers(2, 5)),
    dtype=st.sampled_from(["float64", "float32", "int16"]),
    voxel_to_world=affines(origin=_OFF_ROUND),
    units="mm",
    orientation="RAS",
    labels=None,
    times=None,
    extra_dims=None,
    chunks=None,
)


class _Case:
    """Opaque, since hypothesis would spend its time on a report that nobody sees."""

    def __init__(self, array: xr.DataArray, storage: Storage) -> None:
        self.array, self.storage = array, storage


def smallest_case(
    fails: Callable[[xr.DataArray, Storage], Exception | None],
    arrays: Any,
    parts: Mapping[str, Any],
    max_examples: int,
    random: Random | None,
) -> Exception | None:
    """What ``fails`` gives for the smallest array and storage for which it gives anything."""
    failures: list[Exception] = []

    @st.composite
    def cases(draw: st.DrawFn) -> _Case:
        array = draw(_VOLUMES if arrays is None else part(arrays, _VOLUMES))
        require_dataarray(array)
        return _Case(array, draw(storages(array, **parts)))

    def failing(case: _Case) -> bool:
        if (failure := fails(case.array, case.storage)) is not None:
            failures[:] = [failure]
        return failure is not None

    phases = {Phase.generate} | {Phase.shrink} & set(settings().phases)
    chosen = settings(max_examples=max_examples, deadline=None, database=None, phases=phases)
    # A function that fails only now and then is no less wrong.
    with contextlib.suppress(NoSuchExample, FlakyFailure):
        find(cases(), failing, settings=chosen, random=random)
    return next(iter(failures), None)
