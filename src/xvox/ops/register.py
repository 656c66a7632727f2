"""Estimate the motion between two images with SimpleITK, from one or more starting points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from xvox.errors import warn
from xvox.geometry.affines import (
    VOXEL_DIMS,
    Floats,
    as_affine,
    column_norms,
    make_scaling,
    transform_points,
)
from xvox.geometry.grid import Grid
from xvox.geometry.window import is_measured
from xvox.model.affine_ops import apply_affine
from xvox.model.assemble import get_geometry, to_canonical, with_index
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.meaning import get_padding
from xvox.model.properties import get_grid, get_index
from xvox.model.validate import require_dataarray
from xvox.model.vectors import transform_directions
from xvox.ops import register_planes as planes
from xvox.ops.register_itk import ItkWorld, import_simpleitk, silence_warnings, to_matrix
from xvox.ops.similarity import Fit, Volume, measure_fit

if TYPE_CHECKING:
    from xvox.ops.transforms import Transform

_MAX_VOXELS = 2**29
_MAX_SAMPLES = 2**16
_MIN_AGREEMENT = 0.5  # below this, a fit is poor
_GOOD_AGREEMENT = 0.95  # above this, no other start is tried
_MIN_OVERLAP = 0.02
_MIN_BINS = 5  # ITK pads the histogram with four
_Levels = list[tuple[int, float]]  # (shrink factor, sigma in voxels), coarsest first
_CHOICES = {
    "transform_type": ("translation", "rigid", "affine"),
    "metric": ("correlation", "mattes_mi"),
    "initialization": ("center_geometry", "center_moments"),
}


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """The outcome of a registration. ``metric_values`` has one per iteration; lower is better.

    ``converged`` is false if the fit is poor or iterations ran out; ``stop_condition`` says which.
    """

    metric: str
    metric_values: Floats
    final_metric_value: float
    n_iterations: int
    stop_condition: str
    converged: bool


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
    initialization: "str | ArrayLike | Transform | None" = "center_geometry",
    use_multi_resolution: bool = True,
    shrink_factors: Sequence[int] = (6, 2, 1),
    smoothing_sigmas: Sequence[float] = (3, 1, 0),
    resample: bool = True,
    resample_interpolation: str = "auto",
    fill_value: float | None = None,
) -> Registration:
    """Find the transform that aligns ``moving`` with ``fixed``. Both are read into memory.

    Needs SimpleITK, which the ``registration`` extra installs.

    Parameters
    ----------
    moving, fixed : VoxelData arrays
        One volume or plane each, on regular grids. Units and frames may differ. NaN and DICOM's
        pixel padding do not count. Two planes are taken to show the same section, and are aligned
        within it. A plane and a volume are aligned in 3-D.
    fixed_mask, moving_mask : VoxelData arrays, optional
        Only voxels where they are not zero count.
    transform_type : {"translation", "rigid", "affine"}
    metric : {"correlation", "mattes_mi"}
        Mutual information, with ``number_of_histogram_bins``, suits different modalities.
    learning_rate : float or "auto"
        The optimiser's first step, in voxels of ``fixed``.
    number_of_iterations : int
        The maximum at each resolution.
    convergence_minimum_value, convergence_window_size
        Stop once the metric changes by less than this fraction over this many iterations.
    initialization : "center_geometry", "center_moments", a transform, or None
        None starts from the current positions. Centring tries those too, and keeps the better fit.
        A transform is a (4, 4) matrix as returned, or a linear one from ``read_transform``.
    use_multi_resolution, shrink_factors, smoothing_sigmas
        Work from coarse to fine. Sigmas are in voxels of ``fixed``.
    resample, resample_interpolation, fill_value
        Whether and how ``registered`` is resampled onto ``fixed``, as in ``resample_like``. If
        not, it has the voxels of ``moving``, moved by its affine.

    Returns
    -------
    registered : xarray.DataArray
    transform : (4, 4) array
        Maps a point of ``fixed`` to the matching point of ``moving``, in the unit and frame of
        ``fixed``, as ``resample_like`` expects. It is not stored on either array.
    diagnostics
        With ``metric``, ``metric_values``, ``final_metric_value``, ``n_iterations``,
        ``stop_condition`` and ``converged``. If that is false, there is also a warning.
    """
    from xvox.ops import resample as resampling

    sitk = import_simpleitk("register_volume")
    start = initialization if isinstance(initialization, str) else "center_geometry"
    _check_choices(transform_type=transform_type, metric=metric, initialization=start)
    target, source = _select_volume(fixed, "fixed"), _select_volume(moving, "moving")
    if metric == "mattes_mi" and number_of_histogram_bins < _MIN_BINS:
        raise ValueError(f"number_of_histogram_bins must be at least {_MIN_BINS}.")
    # ITK samples the moving image at the fixed one's voxels, and few of a volume's lie on a plane.
    is_swapped = 1 in source.shape and 1 not in target.shape
    shape = source.shape if is_swapped else target.shape
    levels = _choose_levels(shrink_factors, smoothing_sigmas, shape, use_multi_resolution)
    frame = get_index(target).frame
    initial = _parse_initialization(initialization, frame, get_index(source).frame)
    volumes = _load(target, fixed_mask, frame, "fixed"), _load(source, moving_mask, frame, "moving")
    starts = _choose_starts(initial, *volumes)
    if is_swapped:
        volumes, starts = volumes[::-1], list(map(np.linalg.inv, starts))
    are_planes = all(map(planes.is_plane, volumes))
    if are_planes:
        starts = [planes.lay_on(each, *volumes, transform_type != "translation") for each in starts]
    world = ItkWorld(sitk, Grid(shape, volumes[0].index_to_world), 2 if are_planes else 3)

    def search_from(initial: Floats, levels: _Levels) -> _Attempt:
        search = _Search(world, volumes, initial, transform_type)
        search.compare_by(metric, number_of_histogram_bins)
        try:
            # Gradient descent is robust but stalls in flat valleys, so L-BFGS finishes.
            search.descend(levels[:-1] or levels, learning_rate, number_of_iterations)
            stops = number_of_iterations, convergence_window_size, convergence_minimum_value
            search.finish(levels[-1:], *stops)
        except _DivergedError:
            search.give_up()
        return _Attempt(search, measure(search.transform))

    def measure(transform: Floats) -> Fit:
        return measure_fit(*volumes, transform, metric)

    with silence_warnings(sitk):
        search, fit = _find_best(starts, levels, search_from, measure)
    transform = np.linalg.inv(search.transform) if is_swapped else search.transform
    diagnostics = search.diagnose(metric, fit)
    if not diagnostics.converged:
        warn(f"The registration may be wrong. {diagnostics.stop_condition}")
    if resample:
        options = (transform, resample_interpolation, fill_value, True)
        registered = resampling.resample_like(moving, target, *options)
        registered = registered.isel({dim: 0 for dim in VOXEL_DIMS if dim not in fixed.dims})
    else:
        registered = _move_affine(moving, frame, transform)
    return Registration(registered, transform, diagnostics)


class _Attempt(NamedTuple):
    search: "_Search"
    fit: Fit


def _parse_initialization(given: Any, fixed: WorldFrame, moving: WorldFrame) -> str | Floats:
    from xvox.ops.displacement import join_matrices
    from xvox.ops.transforms import Transform, join_chain

    if isinstance(given, Transform):
        if not given.is_linear:
            raise ValueError(
                "initialization must be linear, but has a displacement field. Apply it first, "
                "with moving.vox.resample_like(fixed, transform)."
            )
        return join_matrices(join_chain([given], fixed, moving).express_in(fixed))
    if isinstance(given, str):
        return given
    return np.eye(4) if given is None else as_affine(given, "initialization")


def _choose_starts(given: str | Floats, fixed: Volume, moving: Volume) -> list[Floats]:
    if not isinstance(given, str):
        return [given]
    shift = _find_centre(moving, given) - _find_centre(fixed, given)
    is_near = np.linalg.norm(shift) < column_norms(fixed.index_to_world).min()
    return [np.eye(4)] if is_near else [np.eye(4), make_scaling((1, 1, 1), shift)]


def _find_centre(volume: Volume, kind: str) -> Floats:
    from scipy.ndimage import center_of_mass

    middle = (np.array(volume.values.shape) - 1) / 2
    if kind == "center_moments":
        middle = np.array(center_of_mass(volume.values * volume.mask))
    return transform_points(volume.index_to_world, middle)


def _find_best(
    starts: list[Floats],
    levels: _Levels,
    search_from: Callable[[Floats, _Levels], _Attempt],
    measure: Callable[[Floats], Fit],
) -> _Attempt:
    """Search from the start that fits best, and from the others unless the result is good."""
    attempts: list[_Attempt] = []
    fits = [(fit, start) for start in starts if (fit := measure(start)).overlap]
    for fit, start in sorted(fits, key=lambda pair: -pair[0].score):
        # A narrow overlap is lost at coarse resolutions, so also try the finest alone.
        for resolutions in [levels, levels[-1:]][: len(levels)]:
            attempts.append(found := search_from(start, resolutions))
            if found.search.has_diverged:
                continue
            if found.fit.agreement >= _GOOD_AGREEMENT and found.fit.overlap >= fit.overlap / 2:
                return found
            if found.fit.agreement >= max(_MIN_AGREEMENT, 0.98 * fit.agreement):
                break
    if not attempts:
        raise RuntimeError(
            "Registration failed, since too little of the two images overlaps. Try another "
            "initialization, or wider masks."
        )
    return max(attempts, key=lambda run: run.fit.score * (0.9 if run.search.has_diverged else 1))


def _check_choices(**given: str) -> None:
    for name, choice in given.items():
        if choice not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {list(_CHOICES[name])}, not {choice!r}.")


def _choose_levels(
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
    return [level for level in levels if np.median(shape) / level[0] >= 8] or levels[-1:]


def _select_volume(array: xr.DataArray, role: str) -> xr.DataArray:
    require_dataarray(array)
    array = to_canonical(array)
    others = {dim: size for dim, size in array.sizes.items() if dim not in VOXEL_DIMS}
    if others.get("pose", 0) > 1:
        get_grid(array)  # This raises an error that lists the ways to merge poses.
    if several := [dim for dim, size in others.items() if size > 1]:
        raise ValueError(f"{role} has several volumes along {several}. Select or average them.")
    if not 0 < array.size <= _MAX_VOXELS:
        raise ValueError(
            f"{role} has {array.size} voxels, and registration holds 1 to {_MAX_VOXELS} in "
            "memory. Register one of da.vox.levels; the transform holds for all."
        )
    return array.isel(dict.fromkeys(others, 0))


def _load(array: xr.DataArray, mask: xr.DataArray | None, frame: WorldFrame, role: str) -> Volume:
    from xvox.ops.resample import resample_like

    to_world = frame_to_frame(get_index(array).frame, frame) @ get_grid(array).index_to_world
    if sorted(array.shape)[1] < planes.MIN_AXIS_LENGTH:
        raise ValueError(
            f"{role} has shape {array.shape}, but registration needs {planes.MIN_AXIS_LENGTH} "
            "voxels along two axes. Widen the selection."
        )
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{role} must be real, not {array.dtype}. Use abs(da).")
    values = array.values
    compared = measured = is_measured(values, get_padding(array))
    if mask is not None:
        mask = _select_volume(mask, "A mask")
        inside = resample_like(mask.notnull() & (mask != 0), array, None, "nearest", False, False)
        compared = measured & inside.values
    if not compared.any():
        raise ValueError(f"{role} has only NaN, padding and masked voxels: nothing to register.")
    low, high = (float(pick(values[measured])) for pick in (np.min, np.max))
    if low == high:
        raise ValueError(f"{role} is {low:g} everywhere, so there is nothing to register.")
    scaled = np.where(measured, (values - np.float64(low)) / (high - low), 0).astype(np.float32)
    filled = scaled if measured.all() else _fill_gaps(scaled, measured)
    return planes.flatten(Volume(filled, compared, to_world))


def _fill_gaps(values: NDArray[np.float32], measured: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Continue the image into its gaps, so that smoothing and interpolation find no edge there."""
    from scipy.ndimage import uniform_filter

    filled = np.where(measured, values, values.mean(where=measured))
    for width in (9, 3):
        sums, shares = (uniform_filter(part, width, np.float32) for part in (values, measured))
        np.divide(sums, shares, out=filled, where=~measured & (shares > 0.5 / width**3))
    return filled


class _DivergedError(Exception):
    """The optimiser has moved the two images apart."""


class _Search:
    """Searches for the transform to apply before ``initial``. Each run continues from the last."""

    def __init__(
        self, world: ItkWorld, volumes: Sequence[Volume], initial: Floats, kind: str
    ) -> None:
        sitk = world.sitk
        self._method = method = sitk.ImageRegistrationMethod()
        self._initial = matrix = world.to_itk(initial)
        if world.ndim == 2:
            # A 2-D transform cannot leave the plane, so bring the moving image into it.
            fixed, moving = volumes
            placed = np.linalg.solve(initial, moving.index_to_world)
            volumes = fixed, replace(moving, index_to_world=placed)
        else:
            volumes = list(map(planes.subdivide, volumes))
            method.SetMovingInitialTransform(
                sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())
            )
        self._world, self._volumes = world, volumes
        self._images = [world.make_image(item.values, item.index_to_world) for item in volumes]
        self._has_settled = self.has_diverged = False
        self._values: list[float] = []
        self._transform = {
            "translation": sitk.TranslationTransform(world.ndim),
            "rigid": sitk.Euler2DTransform() if world.ndim == 2 else sitk.Euler3DTransform(),
            "affine": sitk.AffineTransform(world.ndim),
        }[kind]
        method.SetInterpolator(sitk.sitkLinear)
        # Compute gradients only at the samples, instead of filtering both whole images.
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInitialTransform(self._transform, inPlace=True)
        method.AddCommand(
            sitk.sitkIterationEvent, lambda: self._values.append(method.GetMetricValue())
        )

    def compare_by(self, metric: str, bins: int) -> None:
        if metric == "correlation":
            self._method.SetMetricAsCorrelation()
        else:
            self._method.SetMetricAsMattesMutualInformation(bins)
        setters = self._method.SetMetricFixedMask, self._method.SetMetricMovingMask
        for volume, set_mask in zip(self._volumes, setters, strict=True):
            if not volume.mask.all():
                set_mask(self._world.make_image(volume.mask, volume.index_to_world))

    def descend(self, levels: _Levels, rate: float | str, limit: int) -> None:
        step = self._world.voxel_size * (4.0 if rate == "auto" else float(rate))
        # The last argument stops the descent before it divides by a vanishing gradient.
        self._method.SetOptimizerAsRegularStepGradientDescent(step, step / 100, limit, 0.7, 1e-12)
        self._run(levels)

    def finish(self, levels: _Levels, limit: int, window: int, least_change: float) -> None:
        self._method.SetOptimizerAsLBFGS2(1e-7, limit, 6, window, least_change)
        before = len(self._values)
        self._run(levels)
        self._has_settled = len(self._values) - before < limit

    def give_up(self) -> None:
        """Return to the initial transform."""
        self._transform.SetIdentity()
        self.has_diverged = True

    @property
    def transform(self) -> Floats:
        return self._world.from_itk(self._initial @ to_matrix(self._transform))

    def diagnose(self, metric: str, fit: Fit) -> Diagnostics:
        fault = _describe_fault(fit, metric)
        final = np.nan if self.has_diverged else self._method.GetMetricValue()
        if self.has_diverged:
            fault = fault or "The search moved the images apart, so this is where it started."
        elif not self._has_settled:
            fault = fault or "The fit had not settled. Raise number_of_iterations."
        why = fault or f"The fit settled, with an agreement of {fit.agreement:.2f} out of 1."
        return Diagnostics(metric, np.array(self._values), final, len(self._values), why, not fault)

    def _run(self, levels: _Levels) -> None:
        method = self._method
        voxels = np.count_nonzero(self._volumes[0].mask)
        method.SetShrinkFactorsPerLevel([int(shrink) for shrink, _ in levels])
        method.SetSmoothingSigmasPerLevel([sigma * self._world.voxel_size for _, sigma in levels])
        ndim = self._world.ndim
        shares = [min(1.0, _MAX_SAMPLES * shrink**ndim / voxels) for shrink, _ in levels]
        method.SetMetricSamplingStrategy(method.RANDOM if min(shares) < 1 else method.NONE)
        method.SetMetricSamplingPercentagePerLevel(shares, 1)
        try:
            method.Execute(*self._images)
        except RuntimeError as error:
            raise _DivergedError from error
        if not method.GetMetricNumberOfValidPoints():
            raise _DivergedError


def _describe_fault(fit: Fit, metric: str) -> str:
    if fit.overlap < _MIN_OVERLAP:
        return f"Only {fit.overlap:.1%} of the images overlap. Give another initialization."
    if fit.agreement < _MIN_AGREEMENT:
        other = ', or metric="mattes_mi" for two modalities' if metric == "correlation" else ""
        return (
            f"The fit is poor: the images agree by only {fit.agreement:.2f} out of 1. Give an "
            f"initialization that is closer, or masks{other}."
        )
    return ""


def _move_affine(moving: xr.DataArray, frame: WorldFrame, transform: Floats) -> xr.DataArray:
    index = get_geometry(moving)
    conversion = frame_to_frame(index.frame, frame)
    matrix = np.linalg.solve(transform, conversion)
    moved = apply_affine(index, matrix).replace(frame=frame.fill_from(index.frame))
    return transform_directions(
        with_index(moving, moved), matrix[:3, :3], column_norms(conversion)[0]
    )
