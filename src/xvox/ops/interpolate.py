"""Sample a block of voxels at fractional positions: nearest, linear or by cubic B-spline."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats

# Takes one array per axis, which broadcast together and lie within the block.
Sampler = Callable[[Sequence[Floats]], NDArray[Any]]

# How many voxels away a value still affects a sample. A spline's weight falls 3.7-fold per voxel.
REACH = {"nearest": 1, "linear": 1, "bspline": 18}
SLAB_VOXELS = 2**16  # voxels whose temporaries stay in the processor's cache


def to_float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the smallest floating type that holds every value of ``dtype``."""
    return np.result_type(dtype, np.float32)


def round_to_dtype(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if values.dtype == dtype or dtype.kind not in "biu":
        return values
    if dtype.kind == "b":
        return values >= 0.5
    limits = np.iinfo(dtype)
    # The largest 64-bit integers round up to a float that is out of range.
    top = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
    rounded: NDArray[Any] = np.rint(values).clip(limits.min, top)
    return rounded


def make_sampler(values: NDArray[Any], interpolation: str) -> Sampler:
    if interpolation == "nearest":
        return _make_nearest(values)
    smooth = _make_linear if interpolation == "linear" else _make_spline
    if values.dtype.kind in "biu" or (finite := np.isfinite(values)).all():
        return smooth(values)
    # Zero times NaN is NaN, which would spread to samples that give that voxel no weight.
    finite_part = smooth(np.where(finite, values, 0))
    nonfinite_weight = _make_linear(~finite)
    nearest = _make_nearest(np.where(finite, np.nan, values))
    return lambda at: np.where(nonfinite_weight(at) > 1e-6, nearest(at), finite_part(at))


def _make_nearest(values: NDArray[Any]) -> Sampler:
    flat = values.ravel()
    _, rows, columns = values.shape

    def sample(at: Sequence[Floats]) -> NDArray[Any]:
        k, j, i = ((positions + 0.5).astype(np.intp) for positions in at)
        return np.asarray(flat.take(k * (rows * columns) + j * columns + i))

    return sample


def _make_linear(values: NDArray[Any]) -> Sampler:
    # Add one plane along each axis, which only ever gets a weight of zero.
    padded = np.zeros([size + 1 for size in values.shape], to_float_dtype(values.dtype))
    padded[:-1, :-1, :-1] = values
    flat = padded.ravel()
    strides = [stride // padded.itemsize for stride in padded.strides]

    def sample(at: Sequence[Floats]) -> NDArray[Any]:
        # Work axis by axis and in place, so that the data stays in the processor's cache.
        fractions = []
        flat_index = np.zeros(np.broadcast_shapes(*map(np.shape, at)))
        for positions, stride in zip(at, strides, strict=True):
            low = np.trunc(positions)
            fractions.append(np.subtract(positions, low, out=np.empty(low.shape, flat.real.dtype)))
            low *= stride
            flat_index += low
        corner = flat_index.astype(np.intp)

        def blend(axis: int, offset: int) -> NDArray[Any]:
            if axis == 3:
                return flat[offset:].take(corner, mode="wrap")
            low, high = blend(axis + 1, offset), blend(axis + 1, offset + strides[axis])
            high -= low
            high *= fractions[axis]
            high += low
            return high

        return blend(0, 0)

    return sample


def _make_spline(values: NDArray[Any]) -> Sampler:
    from scipy.ndimage import map_coordinates, spline_filter

    floats = values.astype(to_float_dtype(values.dtype))
    weights = spline_filter(floats, output=np.result_type(values, np.float64), mode="mirror")
    return lambda at: np.asarray(
        map_coordinates(weights, np.broadcast_arrays(*at), mode="mirror", prefilter=False)
    )
