"""Apply a user's filter to overlapping blocks, and refuse one that reaches beyond the overlap."""

import inspect
import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np
import xarray as xr
from numpy.typing import DTypeLike, NDArray

from xvox.geometry.affines import column_norms
from xvox.geometry.grid import RectilinearGrid
from xvox.model.poses import drop_single_pose
from xvox.model.properties import get_grid
from xvox.multiscale.chunks import Box
from xvox.ops import filtering
from xvox.ops.intensity import forget_meaning

_TRIAL_CORE = 8  # edge length of the voxels that are compared
_TRIAL_MARGIN = 4  # voxels beyond the halo, which must make no difference
_MAX_SEAM = 0.01  # as a share of the largest result, which allows for a kernel's far tail


def map_overlap(
    array: xr.DataArray,
    func: Callable[..., Any],
    depth: float,
    dtype: DTypeLike | None,
    check: bool,
) -> xr.DataArray:
    depth = filtering.parse_length("depth", depth)
    canonical = filtering.as_filterable(array, "map_overlap")
    get_grid(drop_single_pose(canonical))  # The function cannot know of gaps between planes.
    finest = filtering.get_rectilinear_grid(canonical)
    takes_spacing = _takes_spacing(func)
    # Pickle at once, so that later changes to what the function refers to have no effect.
    pickled = cloudpickle.dumps(func)

    def place(grid: RectilinearGrid) -> _UserFilter:
        # A function that does not know the spacing reaches as many voxels on every level.
        reach = filtering.measure_ball(grid if takes_spacing else finest, depth)
        halo = tuple(np.ceil(reach - 1e-6).astype(int).tolist())
        spacing = tuple(column_norms(grid.to_world).tolist())
        return _UserFilter(
            pickled, {"spacing": spacing} if takes_spacing else {}, halo, array.dtype
        )

    filtering.require_bounded_blocks(canonical, place(finest))
    if check or dtype is None:
        found = _try_function(place(finest), finest.shape, check)
        dtype = found if dtype is None else dtype
    data = filtering.run_filter(canonical, lambda grid: replace(place(grid), dtype=np.dtype(dtype)))
    return forget_meaning(filtering.with_filtered(array, canonical, data))


def _takes_spacing(func: Callable[..., Any]) -> bool:
    if not callable(func):
        raise TypeError(f"map_overlap needs a function of a NumPy block, not {func!r}.")
    try:
        return "spacing" in inspect.signature(func).parameters
    except ValueError:  # A compiled function may have no signature.
        return False


@dataclass(frozen=True, eq=False)
class _UserFilter:
    pickled: bytes
    options: dict[str, Any]
    halo: tuple[int, ...]
    dtype: np.dtype[Any]

    def load(self) -> filtering.VolumeFunction:
        func = pickle.loads(self.pickled)

        def call(volume: NDArray[Any]) -> NDArray[Any]:
            # Pass a copy, since the function may write into its block.
            result = np.asarray(func(volume.copy(), **self.options))
            if result.shape != volume.shape:
                raise ValueError(
                    f"map_overlap needs a function that returns one array of its block's shape, "
                    f"but this one made {result.shape} of {volume.shape}."
                )
            return result

        return call

    def prepare(self, source: Box, core: Box) -> filtering.VolumeFunction:
        call = self.load()

        def apply(volume: NDArray[Any]) -> NDArray[Any]:
            result = call(volume)
            if not np.can_cast(result.dtype, self.dtype):
                raise ValueError(
                    f"The function returned {result.dtype}, which a result of {self.dtype} cannot "
                    "hold. Make it return one type, with astype, or pass a wider dtype."
                )
            return result[core]

        return apply


def _try_function(rule: _UserFilter, shape: tuple[int, ...], check: bool) -> np.dtype[Any]:
    """Try made-up blocks of ``rule.dtype``, and return the dtype of the results."""
    # No block is ever cut along an axis that the halo spans.
    is_cut = np.array(rule.halo) < np.subtract(shape, 1)
    borders = np.where(is_cut, np.add(rule.halo, _TRIAL_MARGIN), 0)
    sizes = np.where(is_cut, _TRIAL_CORE + 2 * borders, shape)
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 2 if rule.dtype == bool else 100, sizes, np.uint8)
    # A dilation or a labelling shows its reach only where there is background.
    specks = rng.random(sizes, np.float32) < 0.5 / np.prod(np.add(rule.halo, 1))
    call = rule.load()
    margins = _TRIAL_MARGIN * is_cut
    dtypes: list[np.dtype[Any]] = []
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for trial in (specks, ~specks, noise) if check else (specks,):
            values = trial.astype(rule.dtype)
            try:
                whole = call(values)
            except Exception as error:
                if dtypes:
                    continue  # A look-up table may reject the larger values.
                error.add_note(
                    f"map_overlap tried the function on made-up {values.dtype} values. To skip "
                    "that, pass the result's dtype and check=False."
                )
                raise
            dtypes.append(whole.dtype)
            if check:
                part = call(_trim(values, margins))
                _require_no_seam(_trim(whole, borders), _trim(part, borders - margins), rule.halo)
    return np.result_type(*dtypes)


def _trim(values: NDArray[Any], widths: NDArray[Any]) -> NDArray[Any]:
    return values[tuple(slice(width, -width or None) for width in widths.tolist())]


def _require_no_seam(expected: NDArray[Any], found: NDArray[Any], halo: tuple[int, ...]) -> None:
    tolerance = _MAX_SEAM * np.abs(expected[np.isfinite(expected)] * 1.0).max(initial=0)
    if not np.allclose(found, expected, 0, max(tolerance, 1e-6), equal_nan=True):
        raise ValueError(
            f"The function's results depend on voxels beyond depth, which spans {list(halo)} "
            "voxels along k, j, i, so blocks would not join up. Raise depth. Apply a function of "
            "the whole volume, such as a labelling, to da.values. If seams do not matter, pass "
            "check=False."
        )
