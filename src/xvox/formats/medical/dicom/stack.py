"""From the positions of planes to a grid: even, even with gaps, or one pose per slice."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xvox.formats.medical.dicom.planes import Plane, compute_axes
from xvox.geometry.affines import Floats, compose

_PLACE_TOLERANCE = 0.02  # of a pixel
_ROUNDING_MM = 0.025
_ROUNDING_STEPS = 0.05
_COARSE_DIGIT_MM = 0.1  # mm; some scanners write no more digits than this
_LPS_TO_WORLD = np.array([[0, 0, 1, 0], [0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1.0]])
MAX_K_LABELS = 2**16


@dataclass(frozen=True, eq=False)
class Stack:
    """``places`` has the planes at each position. With poses, ``affines`` has one for each."""

    places: list[list[Plane]]
    affines: Floats
    labels: NDArray[np.int64]
    notes: tuple[str, ...] = ()
    is_oriented: bool = True

    @property
    def has_poses(self) -> bool:
        return self.affines.ndim == 3


def number_places(planes: list[Plane]) -> NDArray[np.int64]:
    """Rising along the normal, and equal for planes in one place."""
    first = planes[0]
    along = np.array([plane.position for plane in planes]) @ compute_axes(first.cosines).T
    ranks = [
        _rank(values, _PLACE_TOLERANCE * min(first.spacing)) for values in along.T * first.sense
    ]
    return np.unique(np.transpose(ranks), axis=0, return_inverse=True)[1].ravel()


def _rank(values: Floats, slack: float) -> NDArray[np.int64]:
    order = np.argsort(values)
    ranks: NDArray[np.int64] = np.cumsum(np.diff(values[order], prepend=values.min()) > slack)
    return ranks[np.argsort(order)]


def make_stack(planes: list[Plane]) -> Stack:
    if not planes[0].is_placed:
        return _stack_unplaced(planes)
    numbers = number_places(planes)
    places: list[list[Plane]] = [[] for _ in range(numbers.max() + 1)]
    for number, plane in zip(numbers, planes, strict=True):
        places[number].append(plane)
    first, positions = places[0][0], np.array([place[0].position for place in places])
    normal = compute_axes(first.cosines)[0] * first.sense
    steps = np.diff(positions @ normal)
    if not steps.size:
        return Stack(places, _make_affine(first, normal * (first.thickness or 1)), np.arange(1))
    if steps.min() <= _PLACE_TOLERANCE * min(first.spacing):
        return _stack_as_poses(places, normal * (first.thickness or 1), "some lie side by side")
    labels = _label_even_slices(steps)
    stated = [place[0].frame >= 0 for place in places]  # a segmentation's omitted slices are not
    if labels is None or (line := _fit_line(positions[stated], labels[stated], normal)) is None:
        way = (positions[-1] - positions[0]) / steps.sum()
        apart = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        cause = f"they are from {apart.min():.4g} to {apart.max():.4g} mm apart, or off one line"
        return _stack_as_poses(places, way * np.median(steps), cause)
    start, step = line
    affine = _make_affine(first._replace(position=tuple(start.tolist())), step)
    return Stack(places, affine, labels, _describe_gaps(labels))


def _label_even_slices(steps: Floats) -> NDArray[np.int64] | None:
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
    apart = float(step @ normal)
    misfit = np.linalg.norm(positions[0] + np.outer(labels, step) - positions, axis=1).max()
    is_close = misfit <= min(_ROUNDING_MM, _ROUNDING_STEPS * apart)
    digits = positions / _COARSE_DIGIT_MM
    is_coarse = np.abs(digits - np.rint(digits)).max() < 1e-3 and apart > 3 * _COARSE_DIGIT_MM
    if is_coarse and not is_close:
        # Rounding must not pass for a tilt, so a step along the normal is tried first.
        upright = normal * _fit_slope(positions, labels, normal, apart)
        tilted = [_fit_slope(positions[:, [n]], labels, np.ones(1), step[n]) for n in range(3)]
        for candidate in (upright, np.array(tilted)):
            starts = positions - np.outer(labels, candidate)
            if np.ptp(starts, axis=0).max() <= _COARSE_DIGIT_MM * 1.001:
                return (starts.min(axis=0) + starts.max(axis=0)) / 2, candidate
    return (positions[0], step) if is_close else None


def _fit_slope(points: Floats, labels: NDArray[np.int64], way: Floats, guess: float) -> float:
    """Return the multiple of ``way`` for each label that leaves the smallest worst error."""
    from scipy.optimize import minimize_scalar

    def spread(change: float) -> float:
        return float(np.ptp(points - np.outer(labels, (guess + change) * way), axis=0).max())

    reach = 2 * _COARSE_DIGIT_MM / labels[-1]
    best = minimize_scalar(spread, bounds=(-reach, reach), options={"xatol": 1e-9 * reach})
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
    affines = np.array(
        [_make_affine(first._replace(position=one[0].position), step) for one in places]
    )
    note = (
        f"its slices are unevenly spaced ({cause}), so each is a pose of its own. "
        "da.vox.resample() makes the grid regular."
    )
    return Stack(places, affines, np.arange(1), (note,))


def _make_affine(plane: Plane, step: Floats) -> Floats:
    in_plane = compute_axes(plane.cosines)[1:].T * (plane.spacing or 1.0)
    matrix = compose(np.column_stack([step, in_plane]), plane.position or 0.0)
    world: Floats = _LPS_TO_WORLD @ matrix + 0.0
    return world


def make_direction_affine(cosines: tuple[float, ...]) -> Floats:
    """For directions alone."""
    world: Floats = _LPS_TO_WORLD @ compose(compute_axes(cosines).T, 0.0)
    return world


def _stack_unplaced(planes: list[Plane]) -> Stack:
    """Planes are slices if the step between them is known, or if no length is."""
    planes, first = sorted(planes, key=lambda plane: plane.moment[-2:]), planes[0]
    thickness = (first.thickness if first.spacing else 0) or 1.0
    note = "it lacks ImagePositionPatient, ImageOrientationPatient or PixelSpacing, so its {}."
    if first.cosines and len(planes) == 1:
        plane = first if first.spacing else first._replace(position=())
        affine = _make_affine(plane, compute_axes(first.cosines)[0] * thickness)
        return Stack([planes], affine, np.arange(1), (note.format("position is unknown"),))
    is_film = any(plane.moment.trigger for plane in planes) or (
        first.spacing and not first.thickness
    )
    places = [planes] if is_film else [[plane] for plane in planes]
    affine = np.diag([thickness, *(first.spacing or (1.0, 1.0)), 1.0])
    lost = "position and anatomy are unknown" + ", and slices are in numbered order" * bool(
        places[1:]
    )
    return Stack(places, affine, np.arange(len(places)), (note.format(lost),), False)
