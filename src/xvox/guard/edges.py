"""Fit the edges of an image to those of a reference, and score the fit.

Only the direction of an edge counts, not its sign or strength, so the modality and a bias field
hardly matter. A score is the mean of (3 cos² - 1) / 2 over the angles between the normals of the
image's edges and the reference's: 0 for unrelated images, and 1 for sharp and equal ones.

Lengths are in steps of the grid on which edges are found, measured from each image's middle.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage, optimize
from scipy.spatial.transform import Rotation

from xvox.geometry.affines import Floats, column_norms, compose, unit_columns

_STEPS = 60  # along the side of a cube as large as the larger image
_MAX_STEPS = 160
_POINTS = 12_000
_BLOCKS = 4  # along each axis of the image
# All shifts are tried at once, on a periodic grid of this many cells, each this many steps wide.
_CELLS, _CELL = 32, 2.5
# No turn, and twelve of 22 degrees that are spread evenly around it.
_AXES = [axis for axis in itertools.product((0, -1, 1), repeat=3) if np.abs(axis).sum() in (0, 2)]
TURNS = Rotation.from_rotvec(np.array(_AXES) * 22 / np.sqrt(2), degrees=True).as_matrix()
# Stretches are logarithms. Templates are often a tenth larger than the heads that they stand for.
_FIRST_STRETCHES, _MAX_STRETCH = (0.0, 0.13), 0.22
# The share of the score that a stretch costs, as a quadratic form. Size is cheaper than shape.
_STRETCH_COST = 0.3 * np.eye(3) + 6 * (np.eye(3) - 1 / 3)
_RADIUS = 25.0  # an angle or a stretch moves a typical point this many times as far

# A symmetric matrix is stored as these six of its elements.
_ROWS, _COLUMNS = np.array([(0, 1, 2, 0, 0, 1), (0, 1, 2, 1, 2, 2)])
_ELEMENTS = np.array([(0, 3, 4), (3, 1, 5), (4, 5, 2)])
_REPEATS = np.array([1, 1, 1, 2, 2, 2], np.float32)


class Edges(NamedTuple):
    """Points on an image's edges, and gradients there, both in terms of its voxel axes.

    ``blocks`` divides the points among compact parts of the image, with about as many in each.
    ``tensors`` has all edges, on a grid of unit steps for voxels that are ``spacing`` apart.
    """

    positions: Floats
    gradients: Floats
    blocks: NDArray[np.int64]
    tensors: NDArray[np.float32]
    spacing: Floats

    def place(self, linear: Floats, count: int | None = None) -> tuple[Floats, Floats]:
        """Return the first points and their unit normals, if ``linear`` places the voxels."""
        normals = _to_unit(self.gradients[:count] @ np.linalg.inv(linear))
        return self.positions[:count] @ linear.T, normals


class Pose(NamedTuple):
    """A voxel is placed by ``linear``, turned, stretched along the reference's axes and shifted."""

    score: float
    linear: Floats
    turn: Floats
    stretch: Floats
    shift: Floats

    @property
    def matrix(self) -> Floats:
        return compose(np.exp(self.stretch)[:, np.newaxis] * self.turn @ self.linear, self.shift)


class Fit(NamedTuple):
    """The score by block of either image, and the share of the image inside the reference."""

    block_scores: Floats
    overlap: float

    @property
    def score(self) -> float:
        return float(self.block_scores.sum())


def choose_step(*extents: Floats) -> float:
    """Return a step that is fine enough for boxes of these sizes, and keeps their grids small."""
    sides = [np.cbrt(np.maximum(extent, extent.max() / 4).prod()) for extent in extents]
    return float(max(max(sides) / _STEPS, np.max(extents) / _MAX_STEPS))


def _find_gradients(values: NDArray[np.float32], spacing: Floats) -> NDArray[np.float32]:
    """Return gradients on a grid of unit steps along the voxel axes. Unmeasured voxels are NaN."""
    is_measured = np.isfinite(values)
    sums = np.stack([np.where(is_measured, values, 0), is_measured], dtype=np.float32)
    for size, width in zip(values.shape, spacing, strict=True):
        count = max(round(size * width), 1)
        gaps = np.subtract.outer(_centre_range(size) * width, _centre_range(count))
        weights = np.exp(-0.5 * (gaps / (0.55 * max(width, 1))) ** 2)
        weights = np.where(weights > 1e-6, weights / weights.sum(axis=0), 0)
        sums = np.tensordot(sums, weights.astype(np.float32), (1, 0))
    smooth = sums[0] / np.where(sums[1] > 0.3, sums[1], np.nan)
    slopes = [
        np.gradient(smooth, axis=axis) if count > 1 else 0 * smooth
        for axis, count in enumerate(smooth.shape)
    ]
    gradients = np.stack(slopes, axis=-1)
    # Values run from 0 to 1, so anything less is rounding.
    return np.where(np.abs(gradients) > 1e-6, gradients, 0)


def _centre_range(count: int) -> Floats:
    return np.arange(count) - (count - 1) / 2


def _to_unit(vectors: NDArray[Any]) -> NDArray[Any]:
    lengths = np.sqrt(np.einsum("...n,...n", vectors, vectors))[..., np.newaxis]
    return np.asarray(vectors / np.where(lengths, lengths, 1))


def _weigh(gradients: NDArray[Any]) -> NDArray[np.float32]:
    """Return how surely each gradient is an edge rather than noise, from 0 to 1."""
    squares = np.einsum("...n,...n", gradients, gradients).astype(np.float32)
    noise = 0.6 * np.sqrt(squares).sum() / max(np.count_nonzero(squares), 1)
    return np.asarray(squares / (squares + (noise**2 or 1)))


def _to_products(normals: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(normals[..., _ROWS] * normals[..., _COLUMNS], np.float32)


def _to_tensors(normals: NDArray[Any]) -> NDArray[np.float32]:
    """Return matrices T such that u·T·u is the score of the unit normal u."""
    tensors = 1.5 * _to_products(normals)
    tensors[..., :3] -= tensors[..., :3].mean(axis=-1, keepdims=True)
    return tensors


def find_edges(values: NDArray[np.float32], spacing: Floats) -> Edges | None:
    """Draw a repeatable sample of points from the edges of an image, if it has any."""
    gradients = _find_gradients(values, spacing)
    normals, sureness = _to_unit(gradients), _weigh(gradients)
    # A smooth shell, such as the scalp, fits itself at any angle. So an edge counts for less the
    # better its neighbours predict its direction.
    tensors = _to_tensors(normals) * sureness[..., np.newaxis]
    around = ndimage.uniform_filter(tensors, 7, axes=(0, 1, 2))
    expected = (around * _to_products(normals)) @ _REPEATS
    expected /= ndimage.uniform_filter(sureness, 7) + 1e-6
    weights = ((sureness * (1 - expected.clip(0, 0.99))) ** 2).ravel().cumsum(dtype=np.float64)
    if not weights[-1]:
        return None
    numbers = weights.searchsorted((np.arange(_POINTS) + 0.5) / _POINTS * weights[-1])
    numbers = np.random.default_rng(0).permutation(numbers)
    shape = np.array(gradients.shape[:3])
    positions = (np.transpose(np.unravel_index(numbers, shape)) - (shape - 1) / 2) / spacing
    ends = np.quantile(positions, np.arange(1, _BLOCKS) / _BLOCKS, axis=0)
    blocks = (positions[:, np.newaxis] > ends).sum(axis=1) @ _BLOCKS ** np.arange(3)
    return Edges(positions, gradients.reshape(-1, 3)[numbers] * spacing, blocks, tensors, spacing)


class _Field:
    """An image's tensors, which can be scored at any point. They fade to 0 outside it."""

    def __init__(self, tensors: NDArray[np.float32], directions: Floats, blur: float) -> None:
        padded = np.pad(tensors, [(round(2 * blur),)] * 3 + [(0,)])
        padded = ndimage.gaussian_filter(padded, blur, mode="constant", axes=(0, 1, 2))
        padded = np.pad(padded, [(1,)] * 3 + [(0,)])
        self._shape = np.array(padded.shape[:3])
        self._strides = np.array([self._shape[1] * self._shape[2], self._shape[2], 1])
        self._corners = np.array(list(np.ndindex(2, 2, 2))) @ self._strides
        self._tensors = padded.reshape(-1, 6)
        self._to_grid = np.linalg.inv(directions)

    def score(self, points: Floats, normals: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each point's score, and its gradients by the position and by the normal."""
        places = (points @ self._to_grid.T + (self._shape - 1) / 2).clip(0, self._shape - 1.001)
        first = places.astype(np.int64)
        k, j, i = (places - first).T.astype(np.float32)
        corners = self._tensors.take(first @ self._strides + self._corners[:, np.newaxis], axis=0)
        scores = np.einsum("cnt,nt->cn", corners, _to_products(normals) * _REPEATS)
        scores = scores.reshape(2, 2, 2, -1)
        slopes = [
            _mix(scores[1] - scores[0], j, i),
            _mix(scores[:, 1] - scores[:, 0], k, i),
            _mix(scores[:, :, 1] - scores[:, :, 0], k, j),
        ]
        tensors = _mix(corners.reshape(2, 2, 2, -1, 6), *(share[:, None] for share in (k, j, i)))
        by_normal = 2 * np.einsum("nab,nb->na", tensors[:, _ELEMENTS], normals)
        return _mix(scores, k, j, i), np.transpose(slopes) @ self._to_grid, by_normal


def _mix(corners: Any, *shares: Any) -> Any:
    """Interpolate linearly along the first axes, which have two entries each."""
    for share in shares:
        corners = corners[0] + (corners[1] - corners[0]) * share
    return corners


def _transform_edges(points: Floats, normals: Floats) -> NDArray[np.complex64]:
    """Return the Fourier transform of the tensors of edges, for each of their six elements."""
    cells = np.ravel_multi_index(np.rint(points / _CELL).astype(int).T, (_CELLS,) * 3, "wrap")
    sums = [np.bincount(cells, column, _CELLS**3) for column in _to_tensors(normals).T]
    grids = np.reshape(sums, (6, _CELLS, _CELLS, _CELLS)).astype(np.float32)
    return np.asarray(fft.rfftn(grids, axes=(1, 2, 3)))


class Reference:
    """Fits images to one volume, whose voxels ``linear`` places."""

    def __init__(self, values: NDArray[np.float32], linear: Floats, edges: Edges) -> None:
        directions = unit_columns(linear)
        gradients = _find_gradients(values, column_norms(linear)) @ np.linalg.inv(directions)
        tensors = _to_tensors(_to_unit(gradients)) * _weigh(gradients)[..., np.newaxis]
        self._blurred, self._sharp = (_Field(tensors, directions, blur) for blur in (1.2, 0))
        # A mask may have blanked a part of the array, so the box is that of the edges.
        margins = 0.5 / edges.spacing
        self._box = edges.positions.min(axis=0) - margins, edges.positions.max(axis=0) + margins
        self._to_voxels = np.linalg.inv(linear)
        self._blocks, self._edges = edges.blocks, edges.place(linear)
        points, normals = self._edges
        self.centre = points.mean(axis=0)
        self._starts = list(itertools.product(_FIRST_STRETCHES, TURNS))
        spectra = [
            _transform_edges((points - self.centre) @ turn / np.exp(stretch), normals @ turn)
            for stretch, turn in self._starts
        ]
        blurred = ndimage.fourier_gaussian(np.array(spectra), (0, 0, 0.5, 0.5, 0.5), _CELLS)
        self._spectra = blurred * _REPEATS.reshape(6, 1, 1, 1)

    def search(self, edges: Edges, linear: Floats) -> list[Pose]:
        """Return the best shift for each of several turns and sizes, the best pose first."""
        points, normals = edges.place(linear)
        centre = points.mean(axis=0)
        spectrum = _transform_edges(points - centre, normals).conj()
        poses = []
        for (stretch, turn), spectra in zip(self._starts, self._spectra, strict=True):
            scores = fft.irfftn((spectra * spectrum).sum(axis=0))
            cell = np.array(np.unravel_index(scores.argmax(), scores.shape))
            offset = ((cell + _CELLS // 2) % _CELLS - _CELLS // 2) * _CELL
            shift = np.exp(stretch) * turn @ (offset - centre) + self.centre
            poses.append(Pose(scores.max(), linear, turn, np.full(3, stretch), shift))
        return sorted(poses, key=lambda pose: -pose.score)

    def refine(self, edges: Edges, pose: Pose, is_final: bool) -> Pose:
        """Climb to the nearest maximum of the score, which is blurred unless ``is_final``."""
        field, count, limit = (self._sharp, 4000, 25) if is_final else (self._blurred, 1500, 20)
        points, normals = edges.place(pose.turn @ pose.linear, count)
        centre = points.mean(axis=0)
        points = points - centre

        def evaluate(steps: Floats) -> tuple[float, Floats]:
            angles, stretch = steps[:3] / _RADIUS, steps[3:6] / _RADIUS
            turn, scales = Rotation.from_rotvec(angles).as_matrix(), np.exp(stretch)
            turned, facing = points @ turn.T, normals @ turn.T
            scores, by_point, by_normal = field.score(turned * scales + steps[6:], facing)
            moments = turned.T @ (by_point * scales) / count
            twists = moments + facing.T @ by_normal / count
            # This is exact only at no angle, which is close enough for the angles left to find.
            by_angle = (twists - twists.T)[(1, 2, 0), (2, 0, 1)]
            score, kept = float(scores.mean()), _discount(stretch)
            by_stretch = moments.diagonal() * kept - 2 * score * _STRETCH_COST @ stretch
            slopes = by_angle * kept / _RADIUS, by_stretch / _RADIUS, by_point.mean(axis=0) * kept
            # In per cent, since the optimiser's tolerance is absolute below 1.
            return -100 * score * kept, -100 * np.concatenate(slopes)

        start = [0, 0, 0, *pose.stretch * _RADIUS, *pose.shift + np.exp(pose.stretch) * centre]
        free, bound = [(None, None)] * 3, [(-_MAX_STRETCH * _RADIUS, _MAX_STRETCH * _RADIUS)] * 3
        found = optimize.minimize(
            evaluate,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=free + bound + free,
            options={"maxfun": limit, "maxls": 5, "ftol": 3e-4},
        )
        turn = Rotation.from_rotvec(found.x[:3] / _RADIUS).as_matrix() @ pose.turn
        stretch = found.x[3:6] / _RADIUS
        shift = found.x[6:] - np.exp(stretch) * centre
        return Pose(-found.fun / 100, pose.linear, turn, stretch, shift)

    def measure(self, edges: Edges, pose: Pose) -> Fit:
        """Score each image's edges on the other, since either may show more than the other does."""
        points, normals = edges.place(pose.turn @ pose.linear)
        points = points * np.exp(pose.stretch) + pose.shift
        forward = np.bincount(edges.blocks, self._sharp.score(points, normals)[0], _BLOCKS**3)
        voxels, (low, high) = points @ self._to_voxels.T, self._box
        overlap = float(((voxels >= low) & (voxels <= high)).all(axis=1).mean())
        (points, normals), from_grid = self._edges, pose.matrix[:3, :3] / edges.spacing
        field = _Field(edges.tensors, from_grid, 0)
        scores = field.score(points - pose.shift, _to_unit(normals @ from_grid))[0]
        both = np.concatenate([forward, np.bincount(self._blocks, scores, _BLOCKS**3)])
        return Fit(both * _discount(pose.stretch) / (2 * _POINTS), overlap)


def _discount(stretch: Floats) -> float:
    return float(1 - stretch @ _STRETCH_COST @ stretch)
