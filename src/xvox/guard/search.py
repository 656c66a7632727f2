"""Fit an image to a reference in all 48 arrangements of its voxel axes.

A header can be wrong in two ways. The world's axes may be misnamed, as when LPS is taken for RAS.
Or the voxels were flipped or swapped under it, and then they also have each other's spacing.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.linalg import polar
from scipy.spatial.transform import Rotation

from xvox.geometry.affines import Floats, column_norms, compose
from xvox.geometry.grid import Grid
from xvox.guard.edges import TURNS, Edges, Fit, Pose, Reference, choose_step, find_edges
from xvox.guard.volume import Volume
from xvox.orientation.arrangement import (
    ARRANGEMENTS,
    Arrangement,
    find_arrangement,
    rearrange,
    to_matrix,
)

_MAX_TURN = np.radians(60)  # a head that is turned by no more than this was merely lying askew
_MAX_MIRROR_TURN = np.radians(30)  # twice the tilt of the reference's own middle plane
_MAX_LENGTH = 640  # of a candidate's box, in steps
_NEAR = 5  # steps
_ROUGH_FITS, _FINAL_FITS = 16, 6
_MIRROR_ROUNDS = 3
_MIRRORS = [np.diag(signs) for signs in 1 - 2 * np.eye(3)]


class Candidate(NamedTuple):
    """A header that the image might have had. ``matrix`` takes its world to the reference's."""

    arrangement: Arrangement
    moves_voxels: bool
    matrix: Floats


class Match(NamedTuple):
    """The best fit in one arrangement. ``matrix`` takes the image's world to the reference's."""

    candidate: Candidate
    fit: Fit
    matrix: Floats

    @property
    def tilt(self) -> Floats:
        """The turn that the fit adds to its candidate."""
        change = self.matrix @ np.linalg.inv(self.candidate.matrix)
        return np.asarray(polar(change[:3, :3])[0])


class NoEdgesError(Exception):
    """One of the two images is the same everywhere."""


def list_candidates(grid: Grid, to_reference: Floats) -> list[Candidate]:
    """List the header as it is and then the others, in an order that no storage changes."""
    header = find_arrangement(grid.index_to_world)
    candidates = [Candidate(header, False, to_reference)]
    for change in map(to_matrix, ARRANGEMENTS[1:]):
        arrangement = find_arrangement(compose(change @ to_matrix(header), 0))
        move = rearrange(grid, arrangement).index_to_world @ np.linalg.inv(grid.index_to_world)
        candidates.append(Candidate(arrangement, True, to_reference @ move))
        candidates.append(Candidate(arrangement, False, to_reference @ compose(change, 0)))
    return candidates


class Search:
    """Fits ``image`` to ``reference``, starting from each of the candidates."""

    def __init__(self, image: Volume, reference: Volume, candidates: list[Candidate]) -> None:
        # Thick slices' spacing on a long axis gives an absurd box, which must not set the step.
        extents = [
            image.grid.transform(one.matrix).spacing * image.grid.shape for one in candidates
        ]
        step = choose_step(min(extents, key=max), reference.grid.spacing * reference.grid.shape)
        step = max(step, extents[0].max() / _MAX_LENGTH)
        is_short = [extent.max() <= 1.01 * step * _MAX_LENGTH for extent in extents]
        self._image, self._candidates = image, list(itertools.compress(candidates, is_short))
        self._to_world = compose(step * np.eye(3), reference.centred_to_world[:3, 3])
        matrices = np.array([candidate.matrix for candidate in self._candidates])
        self._headers = np.linalg.solve(self._to_world, matrices @ image.centred_to_world)
        linear = reference.grid.index_to_world[:3, :3] / step
        edges = _require_edges(reference, column_norms(linear))
        self._reference = Reference(reference.values, linear, edges)
        self._edges: dict[tuple[float, ...], Edges] = {}
        own = self._headers[0]
        self._in_place = Pose(0, own[:3, :3], np.eye(3), np.zeros(3), own[:3, 3])
        self._best: Match | None = None

    def measure_overlap(self) -> float:
        """Return the share of the image's edges that its header puts inside the reference."""
        return self._measure(self._in_place).fit.overlap

    def run(self) -> list[Match]:
        """Return the best fit of the header and of each likely arrangement, the best one first."""
        own, *others = self._list_distinct_headers()
        starts = _rank(self._search(linear)[0] for linear in others)
        rough = self._keep_distinct(self._refine(starts[:_ROUGH_FITS]))
        poses = self._finish(rough[:_FINAL_FITS])
        # The header gets every chance: its own place, more turns, and wider ones if it loses.
        poses += self._finish(self._refine([self._in_place, *self._search(own)[:4]])[:2])
        if self._explain(_rank(poses)[0]) is not self._candidates[0]:
            wider = _rank(self._search(turn @ turn @ own)[0] for turn in TURNS[1:])
            poses += self._finish(self._refine(wider[:4])[:1])
        # A body is nearly symmetric, so the mirror image of the best fit is its closest rival.
        for _ in range(_MIRROR_ROUNDS):
            best = _rank(poses)[0]
            poses += self._finish(self._refine(self._mirror(best))[:2])
            # A much better fit that turns up here needs its own mirror image.
            if _rank(poses)[0].score < 1.1 * best.score:
                break
        self._best = self._measure(_rank(poses)[0])
        matches = map(self._measure, self._keep_distinct([*_rank(poses), self._in_place]))
        return sorted(matches, key=lambda match: -match.fit.score)

    def _list_distinct_headers(self) -> list[Floats]:
        distinct: list[Floats] = []
        for linear in self._headers[:, :3, :3]:
            differences = np.reshape(distinct, (-1, 3, 3)) @ np.linalg.inv(linear) - np.eye(3)
            if not (np.abs(differences).max(axis=(1, 2)) < 0.15).any():
                distinct.append(linear)
        return distinct

    def _get_edges(self, linear: Floats) -> Edges:
        # Spacings within a tenth of each other give nearly the same edges, so they share them.
        own = column_norms(self._headers[0])
        spacing = own * np.exp(np.log(column_norms(linear) / own).round(1))
        if (key := tuple(spacing)) not in self._edges:
            self._edges[key] = _require_edges(self._image, spacing)
        return self._edges[key]

    def _search(self, linear: Floats) -> list[Pose]:
        return self._reference.search(self._get_edges(linear), linear)

    def _refine(self, poses: list[Pose], is_final: bool = False) -> list[Pose]:
        refine = self._reference.refine
        return _rank(refine(self._get_edges(pose.linear), pose, is_final) for pose in poses)

    def _finish(self, poses: list[Pose]) -> list[Pose]:
        """Refine poses fully, and give them the score by which they will be judged."""
        finished = self._refine(poses, is_final=True)
        return [pose._replace(score=self._measure(pose).fit.score) for pose in finished]

    def _mirror(self, pose: Pose) -> list[Pose]:
        """Return starts for mirror images of a pose: in the reference's middle, and searched."""
        starts, centre = [], self._reference.centre
        for mirror in _MIRRORS:
            linear, shift = (
                mirror @ pose.turn @ pose.linear,
                mirror @ (pose.shift - centre) + centre,
            )
            starts += [Pose(0, linear, np.eye(3), pose.stretch, shift), *self._search(linear)[:2]]
        return starts

    def _keep_distinct(self, poses: list[Pose]) -> list[Pose]:
        """Keep the first pose in each arrangement."""
        firsts: dict[Arrangement, Pose] = {}
        for pose in poses:
            firsts.setdefault(self._explain(pose).arrangement, pose)
        return list(firsts.values())

    def _measure(self, pose: Pose) -> Match:
        fit = self._reference.measure(self._get_edges(pose.linear), pose)
        return Match(self._explain(pose), fit, self._to_matrix(pose))

    def _to_matrix(self, pose: Pose) -> Floats:
        """Return the affine from the image's world to the reference's."""
        return self._to_world @ pose.matrix @ np.linalg.inv(self._image.centred_to_world)

    def _explain(self, pose: Pose) -> Candidate:
        """Return the header if it needs only a modest turn, or else the nearest candidate."""
        changes = pose.matrix[:3, :3] @ np.linalg.inv(self._headers[:, :3, :3])
        if _is_turn(polar(changes[0])[0], _MAX_TURN):
            return self._candidates[0]
        # If the head lies halfway between two arrangements, all fits must be read with one tilt.
        tilt = np.eye(3) if self._best is None else self._best.tilt
        distances = np.linalg.norm(changes - tilt, axis=(1, 2))
        # Of two that are turned alike, the right one also puts the image in the right place. If
        # neither does, moving the voxels at least keeps them in their box.
        gaps = np.linalg.norm(self._headers[:, :3, 3] - pose.shift, axis=1)
        renames = np.array([not candidate.moves_voxels for candidate in self._candidates])
        costs = distances + 0.1 * np.minimum(gaps / _NEAR, 1) + 0.002 * renames
        order = np.argsort(costs[1:], kind="stable")
        ranked = [self._candidates[1 + int(number)] for number in order]
        mirrored = self._find_mirrored_arrangement(pose)
        return next((one for one in ranked if one.arrangement == mirrored), ranked[0])

    def _find_mirrored_arrangement(self, pose: Pose) -> Arrangement | None:
        """If the pose mirrors the best fit, return the best fit's arrangement, mirrored alike.

        The mirror image of a rolled head leans the other way, and would pass for a quarter turn.
        """
        if self._best is None:
            return None
        candidate, _, best = self._best
        change = polar((self._to_matrix(pose) @ np.linalg.inv(best))[:3, :3])[0]
        to_reference = self._candidates[0].matrix[:3, :3]
        for mirror in _MIRRORS:
            if _is_turn(mirror @ change, _MAX_MIRROR_TURN):
                in_image = np.linalg.solve(to_reference, mirror @ to_reference)
                return find_arrangement(compose(in_image @ to_matrix(candidate.arrangement), 0))
        return None


def _is_turn(matrix: Floats, max_angle: float) -> bool:
    return bool(np.linalg.det(matrix) > 0 and Rotation.from_matrix(matrix).magnitude() <= max_angle)


def _require_edges(volume: Volume, spacing: Floats) -> Edges:
    if (edges := find_edges(volume.values, spacing)) is None:
        raise NoEdgesError
    return edges


def _rank(poses: Iterable[Pose]) -> list[Pose]:
    return sorted(poses, key=lambda pose: -pose.score)
