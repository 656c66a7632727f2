"""Estimate the motion between two volumes, with SimpleITK."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.model.attach import canonical, geometry_of, with_index
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.placement import grid_of, index_of
from xvox.model.relocate import applied
from xvox.model.validate import require_dataarray
from xvox.ops.itk_world import ItkWorld, matrix_of, simpleitk

LARGEST_VOXELS = 2**29
_MOST_SAMPLES = 2**16
_Levels = list[tuple[int, float]]  # (shrink factor, sigma in voxels), coarsest first
_CHOICES = {
    "transform_type": ("translation", "rigid", "affine"),
    "metric": ("correlation", "mattes_mi"),
    "initialization": ("center_geometry", "center_moments"),
}


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """``metric_values`` has one entry per iteration; lower is better."""

    metric: str
    metric_values: Floats
    final_metric_value: float
    n_iterations: int
    stop_condition: str


class Registration(NamedTuple):
    registered: xr.DataArray
    transform: Floats
    diagnostics: Diagnostics


def register_volume(
    moving: xr.DataArray,
    fixed: xr.DataArray,
    *,
    fixed_mask: xr.DataArray | None = None,
    moving_mask: xr.DataArray | None = None,
    transform_type: str = "rigid",
    metric: str = "correlation",
    number_of_histogram_bins: int = 50,
    learning_rate: float | str = "auto",
    number_of_iterations: int = 100,
    convergence_minimum_value: float = 1e-6,
    convergence_window_size: int = 10,
    initialization: str | ArrayLike | None = "center_geometry",
    use_multi_resolution: bool = True,
    shrink_factors: Sequence[int] = (6, 2, 1),
    smoothing_sigmas: Sequence[float] = (3, 1, 0),
    resample: bool = True,
    resample_interpolation: str = "linear",
    fill_value: float | None = None,
) -> Registration:
    """Find the transform that lays ``moving`` over ``fixed``. Both are read into memory.

    Needs SimpleITK, which the extra ``registration`` brings.

    Parameters
    ----------
    moving, fixed : VoxelData arrays
        One volume each, on regular grids, without NaN. Units and frames may differ.
    fixed_mask, moving_mask : VoxelData arrays, optional
        Only voxels where they are not zero count.
    transform_type : {"translation", "rigid", "affine"}
    metric : {"correlation", "mattes_mi"}
        Mutual information, with ``number_of_histogram_bins``, suits different modalities.
    learning_rate : float or "auto"
        The optimiser's first step, in voxels of ``fixed``.
    number_of_iterations : int
        The most, at each resolution.
    convergence_minimum_value, convergence_window_size
        Stop once the metric changes by less than this fraction over this many iterations.
    initialization : "center_geometry", "center_moments", a (4, 4) transform, or None
        None starts from where the two are.
    use_multi_resolution, shrink_factors, smoothing_sigmas
        Work from coarse to fine. Sigmas are in voxels of ``fixed``.
    resample, resample_interpolation, fill_value
        Whether and how ``registered`` is resampled onto ``fixed``. If not, it has the voxels of
        ``moving``, moved by its affine.

    Returns
    -------
    registered : xarray.DataArray
    transform : (4, 4) array
        Takes a point of ``fixed`` to that of ``moving``, in the unit and frame of ``fixed``, as
        ``resample_like`` wants it. It is stored on neither array.
    diagnostics
        With ``metric``, ``metric_values``, ``final_metric_value``, ``n_iterations`` and
        ``stop_condition``.
    """
    from xvox.ops import resample as resampling

    sitk = simpleitk("register_volume")
    start = initialization if isinstance(initialization, str) else "center_geometry"
    _check_choices(transform_type=transform_type, metric=metric, initialization=start)
    still, moved = _one_volume(fixed, "fixed"), _one_volume(moving, "moving")
    levels = _resolutions(shrink_factors, smoothing_sigmas, still.shape, use_multi_resolution)
    world = ItkWorld(sitk, index_of(still).frame, grid_of(still))
    images = world.image(still, "fixed"), world.image(moved, "moving")
    search = _Search(world, images, world.first_guess(initialization, *images), transform_type)
    search.compare_by(metric, number_of_histogram_bins, fixed_mask, moving_mask)
    # Descent is sure to go downhill but stalls in flat valleys, so L-BFGS finishes.
    search.descend(levels[:-1] or levels, learning_rate, number_of_iterations)
    search.finish(
        levels[-1:], number_of_iterations, convergence_window_size, convergence_minimum_value
    )
    transform = search.transform
    if resample:
        options = (transform, resample_interpolation, fill_value, True)
        registered = resampling.resample_like(moving, still, *options)
    else:
        registered = _moved_onto(moving, world.frame, transform)
    return Registration(registered, transform, search.diagnostics(metric))


def _check_choices(**given: str) -> None:
    for name, choice in given.items():
        if choice not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {list(_CHOICES[name])}, not {choice!r}.")


def _resolutions(
    shrinks: Sequence[int], sigmas: Sequence[float], shape: Sequence[int], several: bool
) -> _Levels:
    if len(shrinks) != len(sigmas):
        raise ValueError("shrink_factors and smoothing_sigmas need one entry for each resolution.")
    if not several:
        return [(1, 0)]
    if min(shrinks, default=0) < 1:
        raise ValueError(f"shrink_factors must be numbers from 1, as (4, 2, 1), not {shrinks!r}.")
    levels = list(zip(shrinks, sigmas, strict=True))
    # A level with a handful of voxels would only lead the optimiser astray.
    return [one for one in levels if np.median(shape) / one[0] >= 8] or levels[-1:]


def _one_volume(array: xr.DataArray, role: str) -> xr.DataArray:
    require_dataarray(array)
    array = canonical(array)
    others = {dim: size for dim, size in array.sizes.items() if dim not in VOXEL_DIMS}
    if others.get("pose", 0) > 1:
        grid_of(array)  # Its refusal names the ways to merge poses.
    if several := [dim for dim, size in others.items() if size > 1]:
        raise ValueError(f"{role} has several volumes along {several}. Select or average them.")
    if not 0 < array.size <= LARGEST_VOXELS:
        raise ValueError(
            f"{role} has {array.size} voxels, and registration holds 1 to {LARGEST_VOXELS} in "
            "memory. Register one of da.vox.levels; the transform holds for all."
        )
    return array.isel(dict.fromkeys(others, 0))


class _Search:
    """Looks for the transform to apply before ``first``; each run goes on from the last."""

    def __init__(self, world: ItkWorld, images: Sequence[Any], first: Floats, kind: str) -> None:
        sitk, self._world, self._images, self._first = world.sitk, world, images, first
        self._counted_voxels = float(np.prod(world.grid.shape))
        self._values: list[float] = []
        self._free = {
            "translation": sitk.TranslationTransform(3),
            "rigid": sitk.Euler3DTransform(),
            "affine": sitk.AffineTransform(3),
        }[kind]
        self._method = method = sitk.ImageRegistrationMethod()
        method.SetInterpolator(sitk.sitkLinear)
        # Gradients only at the samples, not filtered over both whole images.
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetMovingInitialTransform(
            sitk.AffineTransform(first[:3, :3].ravel().tolist(), first[:3, 3].tolist())
        )
        method.SetInitialTransform(self._free, inPlace=True)
        method.AddCommand(
            sitk.sitkIterationEvent, lambda: self._values.append(method.GetMetricValue())
        )

    def compare_by(
        self, metric: str, bins: int, fixed: xr.DataArray | None, moving: xr.DataArray | None
    ) -> None:
        """``fixed`` and ``moving`` are the masks."""
        if metric == "correlation":
            self._method.SetMetricAsCorrelation()
        else:
            self._method.SetMetricAsMattesMutualInformation(bins)
        if fixed is not None:
            self._method.SetMetricFixedMask(self._world.mask(_one_volume(fixed, "A mask")))
            self._counted_voxels = max(self._counted_voxels * float((fixed != 0).mean()), 1)
        if moving is not None:
            self._method.SetMetricMovingMask(self._world.mask(_one_volume(moving, "A mask")))

    def descend(self, levels: _Levels, rate: float | str, limit: int) -> None:
        step = self._world.voxel * (4.0 if rate == "auto" else float(rate))
        # The last number stops it where the gradient vanishes, which it would otherwise divide by.
        self._method.SetOptimizerAsRegularStepGradientDescent(step, step / 100, limit, 0.7, 1e-12)
        self._run(levels)

    def finish(self, levels: _Levels, limit: int, window: int, least_change: float) -> None:
        self._method.SetOptimizerAsLBFGS2(1e-7, limit, 6, window, least_change)
        self._run(levels)

    @property
    def transform(self) -> Floats:
        return self._world.from_itk(self._first @ matrix_of(self._free))

    def diagnostics(self, metric: str) -> Diagnostics:
        values, final = np.array(self._values), self._method.GetMetricValue()
        why = self._method.GetOptimizerStopConditionDescription()
        return Diagnostics(metric, values, final, len(values), why)

    def _run(self, levels: _Levels) -> None:
        method, counted_voxels = self._method, self._counted_voxels
        method.SetShrinkFactorsPerLevel([int(shrink) for shrink, _ in levels])
        method.SetSmoothingSigmasPerLevel([sigma * self._world.voxel for _, sigma in levels])
        parts = [min(1.0, _MOST_SAMPLES * shrink**3 / counted_voxels) for shrink, _ in levels]
        method.SetMetricSamplingStrategy(method.RANDOM if min(parts) < 1 else method.NONE)
        method.SetMetricSamplingPercentagePerLevel(parts, 1)
        try:
            method.Execute(*self._images)
            failure = None if method.GetMetricNumberOfValidPoints() else "the two do not overlap"
        except RuntimeError as error:
            failure = str(error).strip().splitlines()[-1]
        if failure:
            raise RuntimeError(f"Registration failed ({failure}). Try another initialization.")


def _moved_onto(moving: xr.DataArray, frame: WorldFrame, transform: Floats) -> xr.DataArray:
    index = geometry_of(moving)
    matrix = np.linalg.solve(transform, frame_to_frame(index.frame, frame))
    return with_index(moving, applied(index, matrix).replace(frame=frame.completed_by(index.frame)))
