"""Estimate the motion between two volumes, with SimpleITK."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.geometry.affines import (
    VOXEL_DIMS,
    Floats,
)
from xvox.model.attach import canonical, geometry_of, with_index
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.placement import grid_of, index_of
from xvox.model.relocate import applied
from xvox.model.validate import require_dataarray
from xvox.ops.itk_world import ItkWorld, matrix_of, simpleitk

LARGEST_VOXELS = 2**29
_MOST_SAMPLES = 2**16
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
    if len(shrink_factors) != len(smoothing_sigmas):
        raise ValueError("shrink_factors and smoothing_sigmas need one entry for each resolution.")
    still, moved = _one_volume(fixed, "fixed"), _one_volume(moving, "moving")
    world = ItkWorld(sitk, index_of(still).frame, grid_of(still))
    images = world.image(still, "fixed"), world.image(moved, "moving")
    first = world.first_guess(initialization, *images)
    search = _Search(world, images, first, transform_type)
    method = search.method
    if metric == "correlation":
        method.SetMetricAsCorrelation()
    else:
        method.SetMetricAsMattesMutualInformation(number_of_histogram_bins)
    for mask, use in ((fixed_mask, "SetMetricFixedMask"), (moving_mask, "SetMetricMovingMask")):
        if mask is not None:
            getattr(method, use)(world.mask(_one_volume(mask, "A mask")))
    levels = list(zip(shrink_factors, smoothing_sigmas, strict=True))
    # A level with a handful of voxels would only lead the optimiser astray.
    levels = [one for one in levels if np.median(still.shape) / one[0] >= 8] or levels[-1:]
    levels = levels if use_multi_resolution else [(1, 0)]
    counted = still.size * (1.0 if fixed_mask is None else float((fixed_mask != 0).mean()))
    # Descent is sure to go downhill but stalls in flat valleys, so L-BFGS finishes.
    step = world.voxel * (4.0 if learning_rate == "auto" else float(learning_rate))
    # The last number stops it where the gradient vanishes, which it would otherwise divide by.
    method.SetOptimizerAsRegularStepGradientDescent(
        step, step / 100, number_of_iterations, 0.7, 1e-12
    )
    search.run(levels[:-1] or levels, max(counted, 1))
    method.SetOptimizerAsLBFGS2(
        1e-7, number_of_iterations, 6, convergence_window_size, convergence_minimum_value
    )
    search.run(levels[-1:], max(counted, 1))
    transform = world.from_itk(first @ matrix_of(search.free))
    outcome = (
        method.GetMetricValue(),
        len(search.values),
        method.GetOptimizerStopConditionDescription(),
    )
    diagnostics = Diagnostics(metric, np.array(search.values), *outcome)
    if resample:
        options = (transform, resample_interpolation, fill_value, True)
        registered = resampling.resample_like(moving, still, *options)
    else:
        registered = _moved_onto(moving, world.frame, transform)
    return Registration(registered, transform, diagnostics)


def _check_choices(**given: str) -> None:
    for name, choice in given.items():
        if choice not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {list(_CHOICES[name])}, not {choice!r}.")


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
        sitk, self._world, self._images = world.sitk, world, images
        self.values: list[float] = []
        self.free = {
            "translation": sitk.TranslationTransform(3),
            "rigid": sitk.Euler3DTransform(),
            "affine": sitk.AffineTransform(3),
        }[kind]
        self.method = method = sitk.ImageRegistrationMethod()
        method.SetInterpolator(sitk.sitkLinear)
        # Gradients only at the samples, not filtered over both whole images.
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetMovingInitialTransform(
            sitk.AffineTransform(first[:3, :3].ravel().tolist(), first[:3, 3].tolist())
        )
        method.SetInitialTransform(self.free, inPlace=True)
        method.AddCommand(
            sitk.sitkIterationEvent, lambda: self.values.append(method.GetMetricValue())
        )

    def run(self, levels: list[tuple[int, float]], counted_voxels: float) -> None:
        """``levels`` are (shrink factor, sigma in voxels)."""
        method = self.method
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
    known = frame if frame.conflict(index.frame) else frame.completed_by(index.frame)
    return with_index(moving, applied(index, matrix).replace(frame=known))
