"""Sample a block of voxels at fractional positions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats

# Takes one array per axis, which broadcast together and lie within the block.
Sampler = Callable[[Sequence[Floats]], NDArray[Any]]

# The voxels beyond a position that still weigh on it. A spline's pull falls 3.7-fold per voxel.
REACH = {"nearest": 1, "linear": 1, "bspline": 18}


def fractional_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The smallest floating type that holds every value of ``dtype``."""
    return np.result_type(dtype, np.float32)


def in_dtype(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if values.dtype == dtype or dtype.kind not in "biu":
        return values
    if dtype.kind == "b":
        return values >= 0.5
    limits = np.iinfo(dtype)
    # The largest 64-bit integers round up to a float that is out of range.
    top = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
    rounded: NDArray[Any] = np.rint(values).clip(limits.min, top)
    return rounded


def sampler(values: NDArray[Any], interpolation: str) -> Sampler:
    if interpolation == "nearest":
        return _nearest(values)
    smooth = _linear if interpolation == "linear" else _spline
    if values.dtype.kind in "biu" or (finite := np.isfinite(values)).all():
        return smooth(values)
    # A weight of zero times NaN is NaN, which would spread it to samples that it has no part in.
    sound, tainted = smooth(np.where(finite, values, 0)), _linear(~finite)
    nearest = _nearest(np.where(finite, np.nan, values))
    return lambda at: np.where(tainted(at) > 1e-6, nearest(at), sound(at))


def _flat(indices: Sequence[NDArray[np.intp]], shape: Sequence[int]) -> NDArray[np.intp]:
    return indices[0] * (shape[1] * shape[2]) + indices[1] * shape[2] + indices[2]


def _nearest(values: NDArray[Any]) -> Sampler:
    flat = values.ravel()
    return lambda at: flat.take(_flat([(one + 0.5).astype(np.intp) for one in at], values.shape))


def _linear(values: NDArray[Any]) -> Sampler:
    # One more plane along each axis, which only ever gets a weight of zero.
    padded = np.zeros([size + 1 for size in values.shape], fractional_dtype(values.dtype))
    padded[:-1, :-1, :-1] = values
    flat, strides = padded.ravel(), [stride // padded.itemsize for stride in padded.strides]

    def sample(at: Sequence[Floats]) -> NDArray[Any]:
        # Axis by axis and in place, so that little leaves the processor's cache.
        parts, place = [], np.zeros(np.broadcast_shapes(*map(np.shape, at)))
        for one, stride in zip(at, strides, strict=True):
            low = np.trunc(one)
            parts.append(np.subtract(one, low, out=np.empty(one.shape, flat.real.dtype)))
            low *= stride
            place += low
        corner = place.astype(np.intp)

        def blend(axis: int, offset: int) -> NDArray[Any]:
            if axis == 3:
                return flat[offset:].take(corner, mode="wrap")
            low, high = blend(axis + 1, offset), blend(axis + 1, offset + strides[axis])
            high -= low
            high *= parts[axis]
            high += low
            return high

        return blend(0, 0)

    return sample


def _spline(values: NDArray[Any]) -> Sampler:
    from scipy import ndimage

    weights = ndimage.spline_filter(
        values.astype(fractional_dtype(values.dtype)),
        output=np.result_type(values, np.float64),
        mode="mirror",
    )

    def sample(at: Sequence[Floats]) -> NDArray[Any]:
        points = np.broadcast_arrays(*at)
        found: NDArray[Any] = ndimage.map_coordinates(
            weights, points, mode="mirror", prefilter=False
        )
        return found

    return sample
