"""Judge an image's fits to a reference, and put the verdict into words."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.linalg import polar

from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.guard.edges import Fit
from xvox.guard.search import Candidate, Match, NoEdgesError, Search, list_candidates
from xvox.guard.volume import Volume, read_volume, select_volume
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.properties import get_grid, get_index, is_regular
from xvox.orientation.arrangement import Arrangement, Heading
from xvox.orientation.report import Finding, Pictures
from xvox.orientation.vocabulary import WorldTerms, abbreviate


class _Margin(NamedTuple):
    """By how much a fit must beat another: as a ratio, as a difference, and consistently.

    Over the blocks of both images, chance gives a consistency of about 1, and an equal gain in all
    128 gives 11. docs/guard.md says how the margins were chosen.
    """

    ratio: float
    gain: float
    consistency: float

    def separates(self, best: Fit, other: Fit) -> bool:
        gains = best.block_scores - other.block_scores
        least = max(self.gain, self.consistency * float(np.linalg.norm(gains)))
        return best.score > max(self.ratio * other.score, other.score + least)


_OVER_RIVAL = _Margin(1.3, 0.012, 2.6)
_OVER_HEADER = _Margin(1.5, 0.02, 3.5)
# A mirrored body still fits well, and one person's right may happen to resemble another's left.
_OVER_MIRROR = _Margin(1.2, 0.04, 4.0)
_CLOSE_FIT = 0.5  # the two halves of a real body, mirrored, fit each other less well
# Two parts of one body end in sections this large, as shares of each part's largest one.
_SMALLER_CUT, _LARGER_CUT = 0.5, 0.85
# A head's front, folded onto its back, scores up to 0.24, and up to 3.1 times as much as any rival.
_OTHER_PART_SCORE, _OTHER_PART_RATIO = 0.3, 4
_MIN_OVERLAP = 0.6  # as a share of the best fit's
_SIDES = ("left-to-right", "right-to-left")

_STATE_REFERENCE = "State the reference's anatomy with da.vox.set_orientation."
_NO_EDGES = (
    "The voxels cannot be compared, since the image or the reference is blank, or is a speck "
    "beside the other. Check their first volumes and their units."
)


class Content(NamedTuple):
    """What a comparison adds to an `OrientationReport`."""

    violations: list[Finding]
    warnings: list[Finding]
    scores: dict[str, float]
    proposed: dict[str, str]
    draw: Callable[[], Pictures]


def compare_content(array: xr.DataArray, reference: xr.DataArray) -> Content:
    image, reference = select_volume(array, "image"), select_volume(reference, "reference")
    frame, trusted = get_index(image).frame, get_index(reference).frame
    to_reference = frame_to_frame(frame, trusted)
    terms = _translate_terms(trusted.terms, to_reference)
    flips = _list_flips(array, image)
    # A repair must be one that can be written down with the terms that are known.
    may_move = frame.terms == terms or not any(terms)
    own, *others = list_candidates(get_grid(image), to_reference)

    def is_possible(candidate: Candidate) -> bool:
        if not candidate.moves_voxels:
            return all(terms) or not may_move
        pairs = zip(candidate.arrangement, own.arrangement, strict=True)
        return may_move and (not flips or all(new.axis == old.axis for new, old in pairs))

    volumes = read_volume(image, "image"), read_volume(reference, "reference")
    try:
        search = Search(*volumes, [own, *filter(is_possible, others)])
        matches = search.run()
    except NoEdgesError:
        warnings = [Finding("content-undecided", dim, _NO_EDGES) for dim in VOXEL_DIMS]
        return Content([], warnings, {}, {}, list)
    verdict = _Verdict(
        matches,
        header=own.arrangement,
        claimed=frame.terms,
        trusted=terms,
        overlap=search.measure_overlap(),
        side_axes=[axis for axis, term in enumerate(trusted.terms) if term in (*_SIDES, None)],
        facing_cuts=_list_facing_cuts(*volumes, to_reference),
        is_reference_sure=not trusted.evidence.doubts,
        flips=flips,
    )
    return Content(
        verdict.list_violations(),
        verdict.list_warnings(),
        {verdict.name(match): max(match.fit.score, 0) for match in matches},
        verdict.proposed,
        partial(_draw, *volumes, trusted, verdict.list_shown_fits()),
    )


def _list_flips(array: xr.DataArray, regular: xr.DataArray) -> dict[str, list[str]]:
    """Return the dimensions to reverse for a flip of k, j or i, if the grid is irregular."""
    if is_regular(array):
        return {}
    flips = {dim: [dim] for dim in VOXEL_DIMS}
    if "pose" in array.dims:
        stacked = max(VOXEL_DIMS, key=lambda dim: regular.sizes[dim] / array.sizes.get(dim, 1))
        flips[stacked].append("pose")
    return {dim: [name for name in names if name in array.dims] for dim, names in flips.items()}


def _list_facing_cuts(
    image: Volume, reference: Volume, to_reference: Floats
) -> list[tuple[Floats, Floats]]:
    """Return the normals of each two cuts at which, by the header, the images might join."""
    return [
        (own.normal, other.normal)
        for own, other in itertools.product(image.list_ends(), reference.list_ends())
        if min(own.area, other.area) >= _SMALLER_CUT
        and max(own.area, other.area) >= _LARGER_CUT
        and _point_alike(to_reference, own.normal, -other.normal)
    ]


def _point_alike(matrix: Floats, moved: Floats, fixed: Floats) -> bool:
    """Return whether ``matrix`` turns one unit vector to within 60 degrees of the other."""
    return bool(polar(matrix[:3, :3])[0] @ moved @ fixed > 0.5)


def _translate_terms(terms: WorldTerms, to_reference: Floats) -> WorldTerms:
    """Return the reference's terms for the axes of the image's world."""
    rows = np.abs(to_reference[:3, :3]).argmax(axis=0)
    headings = [Heading(row, np.sign(to_reference[row, axis])) for axis, row in enumerate(rows)]
    return tuple(terms[heading.axis] and heading.describe(terms) for heading in headings)


def _draw(image: Volume, reference: Volume, frame: WorldFrame, fits: dict[str, Floats]) -> Pictures:
    from xvox.guard.pictures import draw_fits

    return draw_fits(image, reference, frame, fits)


@dataclass(frozen=True)
class _Verdict:
    """``claimed`` and ``trusted`` are the image's and the reference's terms for the same axes.

    ``overlap`` is the share of the image that its header puts inside the reference. ``flips`` is
    from `_list_flips`, and ``facing_cuts`` from `_list_facing_cuts`.
    """

    matches: list[Match]
    header: Arrangement
    claimed: WorldTerms
    trusted: WorldTerms
    overlap: float
    side_axes: list[int]  # those of the reference's world that may run from left to right
    facing_cuts: list[tuple[Floats, Floats]]
    is_reference_sure: bool
    flips: dict[str, list[str]]

    @cached_property
    def _contenders(self) -> list[Match]:
        """The best match, and those that are not clearly worse."""
        return [match for match in self.matches if not self._is_beaten(match)]

    def _is_beaten(self, match: Match) -> bool:
        best, is_own = self.matches[0].fit, match is self._own
        if is_own and self._may_show_other_part():
            return False
        if not self._is_other_side(match):
            return (_OVER_HEADER if is_own else _OVER_RIVAL).separates(best, match.fit)
        is_excused = is_own and self._may_show_opposite_sides()
        return _OVER_MIRROR.separates(best, match.fit) and not is_excused

    def _may_show_other_part(self) -> bool:
        """The top of a head fits its bottom best upside down, so that both cuts face one way.

        That is ruled out if the fit is good, or far better than all but its mirror image.
        """
        best, *others = self.matches
        rival = max((one.fit.score for one in others if not self._is_other_side(one)), default=0)
        is_folded = any(_point_alike(best.matrix, *normals) for normals in self.facing_cuts)
        return is_folded and best.fit.score < min(_OTHER_PART_SCORE, _OTHER_PART_RATIO * rival)

    def _may_show_opposite_sides(self) -> bool:
        """A healthy image of a left half fits a reference of the right half best when mirrored.

        That is ruled out if the image also fits unmirrored, as it does when the reference has both
        halves, or if the fit is close and the header puts the image where the reference is.
        """
        best, own = self.matches[0].fit, self._own.fit
        others = [match.fit.score for match in self.matches[1:] if match is not self._own]
        least = _MIN_OVERLAP * best.overlap
        fits_too = own.score > _OVER_RIVAL.ratio * max(others, default=0) and own.overlap >= least
        return not fits_too and not (best.score >= _CLOSE_FIT and self.overlap >= least)

    def _is_other_side(self, match: Match) -> bool:
        """Return whether it mirrors the best fit across what may be the body's middle plane.

        On a very oblique grid, that need not be a flip of one voxel axis. A poor fit may drift
        towards a mirror image from elsewhere, so it counts only if it comes very close.
        """
        best = self.matches[0]

        def is_mirror(linear: Floats, least: float) -> bool:
            change = polar(linear @ np.linalg.inv(best.matrix[:3, :3]))[0]
            # A swap of two axes is a reflection too, but it leaves 0 on the diagonal.
            is_across = (change.diagonal()[self.side_axes] < -least).any()
            # A reflection with a further turn has the trace 2 cos(angle) - 1.
            is_level = (np.trace(change) + 1) / 2 > least
            return bool(is_across and is_level and np.linalg.det(change) < 0)

        start = best.tilt @ match.candidate.matrix[:3, :3]
        return is_mirror(start, 0.5) or is_mirror(match.matrix[:3, :3], 0.9)

    @cached_property
    def _settled(self) -> dict[str, Heading]:
        headings = zip(*(match.candidate.arrangement for match in self._contenders), strict=True)
        found = zip(VOXEL_DIMS, headings, strict=True)
        agreed = {dim: each[0] for dim, each in found if len(set(each)) == 1}
        return {dim: way for dim, way in agreed.items() if not self._is_in_doubt(way)}

    def _is_in_doubt(self, way: Heading) -> bool:
        return not self.is_reference_sure and self.trusted[way.axis] in _SIDES

    @cached_property
    def _stated(self) -> dict[str, Heading]:
        return dict(zip(VOXEL_DIMS, self.header, strict=True))

    @cached_property
    def _wrong(self) -> list[str]:
        """The settled axes that contradict the header, where the reference can vouch for them."""
        is_same_world = self.claimed == self.trusted
        return [
            dim
            for dim, own in self._stated.items()
            if self._settled.get(dim, own) != own
            and (is_same_world or (self.claimed[own.axis] and self.trusted[own.axis]))
        ]

    @cached_property
    def _chosen(self) -> Match:
        """The contender that changes the header least."""

        def count_changes(match: Match) -> int:
            return sum(map(Heading.__ne__, match.candidate.arrangement, self.header))

        return min(self._contenders, key=count_changes)

    @property
    def _own(self) -> Match:
        return next(match for match in self.matches if match.candidate.arrangement == self.header)

    @property
    def proposed(self) -> dict[str, str]:
        known = {dim: way for dim, way in self._settled.items() if self.trusted[way.axis]}
        return {dim: heading.describe(self.trusted) for dim, heading in known.items()}

    def name(self, match: Match) -> str:
        return abbreviate([way.describe(self.trusted) for way in match.candidate.arrangement])

    def list_violations(self) -> list[Finding]:
        if not self._wrong:
            return []
        faults = "; ".join(
            f"axis {dim!r} runs {self._settled[dim].describe(self.trusted)}, "
            f"not {self._stated[dim].describe(self.claimed)}"
            for dim in self._wrong
        )
        message = (
            f"The voxels contradict the header: {faults}. So arranged, they fit the reference with "
            f"a score of {self._chosen.fit.score:.2f} instead of {self._own.fit.score:.2f}. "
        )
        if unsettled := [dim for dim in VOXEL_DIMS if dim not in self._settled]:
            message += f"The direction of {' and '.join(map(repr, unsettled))} may be wrong too. "
        axis = self._wrong[0] if len(self._wrong) == 1 else None
        return [Finding("content-mismatch", axis, f"{message}Repair it with {self._write_call()}")]

    def _write_call(self) -> str:
        """Write the call that states what is settled, and makes unknown what has lost its axis."""
        arrangement, moves_voxels, _ = self._chosen.candidate
        terms = {}
        for (dim, own), found in zip(self._stated.items(), arrangement, strict=True):
            is_changed = found.axis != own.axis or (found != own and not self._is_in_doubt(found))
            if is_changed or (dim in self.proposed and not self.claimed[own.axis]):
                is_bare = moves_voxels and not self.trusted[found.axis]
                terms[dim] = found.describe(self.trusted) if is_bare else self.proposed.get(dim)
        if moves_voxels and self.flips:
            # No affine can flip uneven planes, so the values are reversed instead.
            names = [name for dim in terms for name in self.flips[dim]]
            reversals = ", ".join(f"{name}=slice(None, None, -1)" for name in names)
            return f"da.copy(data=da.isel({reversals}).data)"
        arguments = [f"{dim}={term!r}" for dim, term in terms.items()]
        arguments += ["move_voxels=True"] * moves_voxels
        return f"da.vox.set_orientation({', '.join(arguments)})"

    def list_warnings(self) -> list[Finding]:
        warnings = []
        unstated = [dim for dim, own in self._stated.items() if not self.claimed[own.axis]]
        new = [dim for dim in unstated if dim in self.proposed]
        if new and not self._wrong:
            message = (
                "The voxels show anatomy that the header does not state. If the report's pictures "
                f"agree, state it with {self._write_call()}"
            )
            warnings.append(Finding("orientation-proposed", None, message))
        for number, (dim, own) in enumerate(self._stated.items()):
            if self._is_in_doubt(self.matches[0].candidate.arrangement[number]):
                message = f"Axis {dim!r} was not checked, since the reference's own left and right "
                message += f"are uncertain. {_STATE_REFERENCE}"
            elif dim not in self._settled:
                message = self._explain_tie(number)
            elif self._settled[dim] != own and dim not in (*self._wrong, *new):
                message = f"Axis {dim!r} fits better another way, but the reference does not say "
                message += f"which way that is. {_STATE_REFERENCE}"
            else:
                continue
            warnings.append(Finding("content-undecided", dim, message))
        return warnings

    def _explain_tie(self, number: int) -> str:
        scores: dict[str, float] = {}
        for match in self._contenders:
            term = match.candidate.arrangement[number].describe(self.trusted)
            scores.setdefault(term, match.fit.score)
        ways = " or ".join(f"{term} (score {score:.2f})" for term, score in [*scores.items()][:2])
        cause = "Check it against a landmark, or use a reference that shows more of the same body."
        if set(scores) == set(_SIDES):
            cause = "Only another image of the same body, or a landmark, tells left from right."
        return f"The voxels do not settle whether axis {VOXEL_DIMS[number]!r} runs {ways}. {cause}"

    def list_shown_fits(self) -> dict[str, Floats]:
        """Return the matrices of the header's fit and of its strongest rival, by caption."""
        others = (match for match in (self._chosen, *self.matches) if match is not self._own)
        shown = {"As the header says": self._own, "Rearranged": next(others, None)}
        return {
            f"{title}: {self.name(match)}, score {match.fit.score:.2f}": match.matrix
            for title, match in shown.items()
            if match is not None
        }
