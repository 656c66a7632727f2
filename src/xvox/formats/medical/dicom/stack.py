"""Fit a grid to the positions of planes: an even one, one with gaps, or a pose for each slice.

A *place* is one slice position. It holds a plane from each volume.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xvox.formats.medical.dicom.planes import Plane, compute_axes
from xvox.geometry.affines import Floats, compose

_PLACE_TOLERANCE = 0.02  # of a pixel
_ROUNDING_MM = 0.025  # how far rounding may move a slice off an even grid
_ROUNDING_STEPS = 0.05  # the same limit, as a fraction of the step
_COARSE_DIGIT_MM = 0.1  # some scanners round positions to this
_LPS_TO_WORLD = np.array([[0, 0, 1, 0], [0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1.0]])
MAX_K_LABELS = 2**16


@dataclass(frozen=True, eq=False)
class Stack:
    """The planes at each place, their k labels, and one affine (or one for each pose)."""

    places: list[list[Plane]]
    affines: Floats
    labels: NDArray[np.int64]
    notes: tuple[str, ...] = ()
    is_oriented: bool = True

    @property
    def has_poses(self) -> bool:
        return self.affines.ndim == 3


def number_places(planes: list[Plane]) -> NDArray[np.int64]:
    """Return the number of each plane's place. The numbers increase along the normal."""
    first = planes[0]
    along = np.array([plane.position for plane in planes]) @ compute_axes(first.cosines).T
    tolerance = _PLACE_TOLERANCE * min(first.spacing)
    ranks = [_rank(values, tolerance) for values in along.T * first.normal_sign]
    return np.unique(np.transpose(ranks), axis=0, return_inverse=True)[1].ravel()


def _rank(values: Floats, tolerance: float) -> NDArray[np.int64]:
    """Return the rank of each value. Values within ``tolerance`` of each other share a rank."""
    order = np.argsort(values)
    ranks: NDArray[np.int64] = np.cumsum(np.diff(values[order], prepend=values.min()) > tolerance)
    return ranks[np.argsort(order)]


def make_stack(planes: list[Plane]) -> Stack:
    if not planes[0].is_placed:
        return _stack_unplaced(planes)
    numbers = number_places(planes)
    places: list[list[Plane]] = [[] for _ in range(numbers.max() + 1)]
    for number, plane in zip(numbers, planes, strict=True):
        places[number].append(plane)
    first = places[0][0]
    positions = np.array([place[0].position for place in places])
    normal = compute_axes(first.cosines)[0] * first.normal_sign
    steps = np.diff(positions @ normal)
    if not steps.size:
        return Stack(places, _make_affine(first, normal * (first.thickness or 1)), np.arange(1))
    if steps.min() <= _PLACE_TOLERANCE * min(first.spacing):
        return _stack_as_poses(places, normal * (first.thickness or 1), "some lie side by side")
    labels = _label_even_slices(steps)
    stated = [place[0].frame >= 0 for place in places]  # False for a segmentation's omitted slices
    if labels is None or (line := _fit_line(positions[stated], labels[stated], normal)) is None:
        direction = (positions[-1] - positions[0]) / steps.sum()
        spacing = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        cause = (
            f"they are from {spacing.min():.4g} to {spacing.max():.4g} mm apart, or off one line"
        )
        return _stack_as_poses(places, direction * np.median(steps), cause)
    start, step = line
    affine = _make_affine(first._replace(position=tuple(start.tolist())), step)
    return Stack(places, affine, labels, _describe_gaps(labels))


def _label_even_slices(steps: Floats) -> NDArray[np.int64] | None:
    """Return k labels that skip missing slices, or None if the steps suggest no even grid."""
    step = float(steps[steps < 1.25 * steps.min()].mean())
    if steps.sum() / step > max(MAX_K_LABELS, 2 * len(steps)):
        return None
    counts = np.rint(steps / step).astype(np.int64)
    wide = counts > 1
    # A run of wider steps is a thicker part of the scan, and not a loss of files.
    if 2 * wide.sum() > wide.size or (wide[:-2] & wide[1:-1] & wide[2:]).any():
        return None
    return np.concatenate([[0], np.cumsum(counts)])


def _fit_line(
    positions: Floats, labels: NDArray[np.int64], normal: Floats
) -> tuple[Floats, Floats] | None:
    """Return the first position and the step of even slices, if rounding explains the misfit."""
    step = (positions[-1] - positions[0]) / labels[-1]
    spacing = float(step @ normal)
    misfit = np.linalg.norm(positions[0] + np.outer(labels, step) - positions, axis=1).max()
    is_close = misfit <= min(_ROUNDING_MM, _ROUNDING_STEPS * spacing)
    digits = positions / _COARSE_DIGIT_MM
    is_coarse = np.abs(digits - np.rint(digits)).max() < 1e-3 and spacing > 3 * _COARSE_DIGIT_MM
    if is_coarse and not is_close:
        # Rounding must not be mistaken for a tilt, so a step along the normal is tried first.
        upright = normal * _fit_slope(positions, labels, normal, spacing)
        tilted = [_fit_slope(positions[:, [n]], labels, np.ones(1), step[n]) for n in range(3)]
        for candidate in (upright, np.array(tilted)):
            starts = positions - np.outer(labels, candidate)
            if np.ptp(starts, axis=0).max() <= _COARSE_DIGIT_MM * 1.001:
                return (starts.min(axis=0) + starts.max(axis=0)) / 2, candidate
    return (positions[0], step) if is_close else None


def _fit_slope(points: Floats, labels: NDArray[np.int64], direction: Floats, guess: float) -> float:
    """Return the step per label, in units of ``direction``, that minimises the largest error."""
    from scipy.optimize import minimize_scalar

    def measure_spread(change: float) -> float:
        return float(np.ptp(points - np.outer(labels, (guess + change) * direction), axis=0).max())

    reach = 2 * _COARSE_DIGIT_MM / labels[-1]
    best = minimize_scalar(measure_spread, bounds=(-reach, reach), options={"xatol": 1e-9 * reach})
    return round(guess + float(best.x), 9)


def _describe_gaps(labels: NDArray[np.int64]) -> tuple[str, ...]:
    if not (missing := np.setdiff1d(np.arange(labels[-1]), labels).tolist()):
        return ()
    listed = ", ".join(map(str, missing[:10])) + ", ..." * (len(missing) > 10)
    return (
        f"{len(missing)} of its {labels[-1] + 1} slices {'are' if missing[1:] else 'is'} missing, "
        f"which leaves a gap in the labels at k = {listed}. The others are in their places. "
        "Restore the files, or interpolate with da.vox.resample().",
    )


def _stack_as_poses(places: list[list[Plane]], step: Floats, cause: str) -> Stack:
    first = places[0][0]
    affines = [_make_affine(first._replace(position=place[0].position), step) for place in places]
    note = (
        f"its slices are unevenly spaced ({cause}), so each is a pose of its own. "
        "da.vox.resample() makes the grid regular."
    )
    return Stack(places, np.array(affines), np.arange(1), (note,))


def _make_affine(plane: Plane, step: Floats) -> Floats:
    in_plane = compute_axes(plane.cosines)[1:].T * (plane.spacing or 1.0)
    matrix = compose(np.column_stack([step, in_plane]), plane.position or 0.0)
    world: Floats = _LPS_TO_WORLD @ matrix + 0.0
    return world


def make_direction_affine(cosines: tuple[float, ...]) -> Floats:
    """Return an affine with the directions of ``cosines``, but no spacing or position."""
    world: Floats = _LPS_TO_WORLD @ compose(compute_axes(cosines).T, 0.0)
    return world


def _stack_unplaced(planes: list[Plane]) -> Stack:
    """Stack planes that have no position, as time points of a cine loop or else as slices."""
    first = planes[0]
    planes = sorted(planes, key=lambda plane: (plane.moment.instance, plane.moment.frame))
    thickness = (first.thickness if first.spacing else 0) or 1.0
    note = "it lacks ImagePositionPatient, ImageOrientationPatient or PixelSpacing, so its {}."
    if first.cosines and len(planes) == 1:
        plane = first if first.spacing else first._replace(position=())
        affine = _make_affine(plane, compute_axes(first.cosines)[0] * thickness)
        return Stack([planes], affine, np.arange(1), (note.format("position is unknown"),))
    # Untimed planes are slices if the step between them is known, or if no length is known.
    is_timed = any(plane.moment.trigger for plane in planes)
    is_cine = is_timed or (first.spacing and not first.thickness)
    places = [planes] if is_cine else [[plane] for plane in planes]
    affine = np.diag([thickness, *(first.spacing or (1.0, 1.0)), 1.0])
    order = ", and slices are in numbered order" if len(places) > 1 else ""
    lost = f"position and anatomy are unknown{order}"
    return Stack(places, affine, np.arange(len(places)), (note.format(lost),), is_oriented=False)
