"""VoxelData arrays."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xarray as xr
from hypothesis import strategies as st
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, Floats, column_norms, compose, unit_columns
from xvox.model.create import create_voxeldata
from xvox.testing.storage import spaced
from xvox.testing.strategies.anatomy import partial_orientations
from xvox.testing.strategies.matrices import ORIGINS, affines
from xvox.testing.strategies.parts import chunkings, part, triples

_SHAPES = triples(st.integers(1, 5))
_DTYPES = st.sampled_from(["float64", "float32", "uint8", "int16", "uint16", "int32"])
_UNITS = st.sampled_from(["mm", "mm", "um", "m", None])
_AFFINES = affines()
_ORIENTATIONS = st.sampled_from(["RAS", "LPS", None]) | partial_orientations()
_TIMES = st.sampled_from([None, None, None, 1, 2, 3])
_EXTRA_DIMS = st.sampled_from([{}, {}, {}, {"channel": 2}, {"echo": 1}, {"echo": 3, "channel": 2}])
_LAZY = st.sampled_from([False, False, False, True])
_TIME_STEPS = st.sampled_from([1.0, 0.5, 2.5])

LABELS = st.tuples(st.sampled_from([0, 1, 4, 10]), st.sampled_from([1, 1, 2, -1, -3]))


@st.composite
def voxel_arrays(
    draw: st.DrawFn,
    *,
    shape: Any = ...,
    dtype: Any = ...,
    values: Callable[..., st.SearchStrategy[Any]] | None = None,
    voxel_to_world: Any = ...,
    units: Any = ...,
    orientation: Any = ...,
    labels: Any = ...,
    times: Any = ...,
    poses: Any = None,
    extra_dims: Any = ...,
    chunks: Any = ...,
    attrs: Any = None,
) -> xr.DataArray:
    """Valid VoxelData arrays. They shrink to one voxel of 1 mm at the origin of RAS.

    Parameters
    ----------
    shape : three numbers
        Of k, j and i; by default 1 to 5 each.
    dtype : dtype
        By default floats and integers.
    values : callable, optional
        Takes ``shape=`` and ``dtype=`` and gives a strategy, as hypothesis's ``arrays`` does. By
        default 1 to n in any order, so that a value tells its voxel as far as the dtype allows.
    voxel_to_world : (4, 4) array, or one for each pose
        By default `affines`. Further poses are shifted from the first, and may be turned.
    units, orientation, attrs
        As for `xvox.create_voxeldata`. By default known or unknown, with any of the 24 terms.
    labels : (start, step)
        Drawn for each of k, j and i: what crops, strides and flips leave.
    times, poses : int or None
        The lengths of these dimensions. There are poses only if you ask for them.
    extra_dims : dict
        Lengths by name.
    chunks : dask chunks, or None for NumPy
    """
    counts = {"time": draw(part(times, _TIMES)), "pose": draw(part(poses, st.none()))}
    sizes: dict[Hashable, int] = {**(draw(part(extra_dims, _EXTRA_DIMS)) or {})}
    sizes |= {dim: count for dim, count in counts.items() if count}
    sizes |= zip(VOXEL_DIMS, draw(part(shape, _SHAPES)), strict=True)
    kind = np.dtype(draw(part(dtype, _DTYPES)))
    lengths = tuple(sizes.values())
    data = draw(values(shape=lengths, dtype=kind)) if values else _numbered(draw, lengths, kind)
    matrix = np.array(draw(part(voxel_to_world, _AFFINES)), dtype=np.float64)
    if "pose" in sizes and matrix.ndim == 2:
        matrix = np.stack([matrix, *(draw(_moved(matrix)) for _ in range(sizes["pose"] - 1))])
    arguments = {"dims": tuple(sizes), "voxel_to_world": matrix, "units": draw(part(units, _UNITS))}
    arguments["orientation"] = draw(part(orientation, _ORIENTATIONS))
    for dim in VOXEL_DIMS:
        if (start_and_step := draw(part(labels, LABELS))) not in (None, (0, 1)):
            arguments[dim] = spaced(dim, np.arange(sizes[dim]), *start_and_step).values
    if "time" in sizes:
        arguments |= _timing(draw(_TIME_STEPS), sizes.get("pose"))
    if (drawn := draw(part(attrs, st.none()))) is not None:
        arguments["attrs"] = drawn
    lazily = _LAZY.flatmap(lambda lazy: chunkings(sizes) if lazy else st.none())
    if (drawn := draw(part(chunks, lazily))) is not None:
        data = xr.Variable(tuple(sizes), data).chunk(drawn).data
    # By way of builds, so that hypothesis can report the call.
    given = {name: st.just(value) for name, value in arguments.items()}
    return draw(st.builds(create_voxeldata, st.just(data), **given))


def _numbered(draw: st.DrawFn, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    numbers: NDArray[Any] = np.arange(1, math.prod(shape) + 1)
    if seed := draw(st.integers(0, 255)):
        numbers = np.random.default_rng(seed).permutation(numbers)
    if dtype.kind == "c":
        numbers = numbers + 1j * numbers[::-1]
    return (numbers % 2 if dtype.kind == "b" else numbers).astype(dtype).reshape(shape)


@st.composite
def _moved(draw: st.DrawFn, matrix: Floats) -> Floats:
    turn = draw(affines(kind=st.sampled_from(["aligned", "oblique"]), origin=(0, 0, 0)))
    # A probe cannot be mirrored.
    rotation = unit_columns(turn) * np.sign(np.linalg.det(turn))
    shift = np.array(draw(ORIGINS)) * column_norms(matrix).max()
    return compose(rotation @ matrix[:3, :3], matrix[:3, 3] + shift)


def _timing(step: float, poses: int | None) -> dict[str, Any]:
    return {"dt": step} | ({"t0": step * np.arange(poses) / poses} if poses else {})
