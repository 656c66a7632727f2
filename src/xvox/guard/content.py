"""Judge an image's fits to a reference, and add the verdict to its orientation report."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS, Floats
from xvox.guard.edges import Fit
from xvox.guard.search import Match, NoEdgesError, Search, list_candidates
from xvox.guard.volume import Volume, read_volume, select_volume
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.properties import get_grid, get_index, is_regular
from xvox.orientation.arrangement import Arrangement, Heading
from xvox.orientation.report import Finding, OrientationReport, Pictures
from xvox.orientation.vocabulary import WorldTerms, abbreviate


class _Margin(NamedTuple):
    """By how much a fit must beat another: as a ratio, as a difference, and consistently.

    Over the blocks of the image, chance gives a consistency of about 1, and an equal gain in all 64
    gives 8. docs/guard.md says how the margins were chosen.
    """

    ratio: float
    gain: float
    consistency: float

    def separates(self, best: Fit, other: Fit) -> bool:
        gains = best.block_scores - other.block_scores
        least = max(self.gain, self.consistency * float(np.linalg.norm(gains)))
        return best.score > max(self.ratio * other.score, other.score + least)


_OVER_RIVAL = _Margin(1.3, 0.015, 2.3)
_OVER_HEADER = _Margin(1.6, 0.025, 3.0)
# A mirrored body still fits well, and one person's right may happen to resemble another's left.
_OVER_MIRROR = _Margin(1.2, 0.04, 3.0)
_CLOSE_FIT = 0.2
_MIN_OVERLAP = 0.6  # as a share of the best fit's
_SIDES = ("left-to-right", "right-to-left")

_NO_EDGES = (
    "The voxels cannot be compared, since the image or the reference is blank, or is a speck "
    "beside the other. Check their first volumes and their units."
)


def check_content(
    report: OrientationReport, array: xr.DataArray, reference: xr.DataArray
) -> OrientationReport:
    image, reference = select_volume(array, "image"), select_volume(reference, "reference")
    frame, trusted = get_index(image).frame, get_index(reference).frame
    to_reference = frame_to_frame(frame, trusted)
    terms = _translate_terms(trusted.terms, to_reference)
    may_move = is_regular(array) and (frame.terms == terms or not any(terms))
    candidates = list_candidates(
        get_grid(image), to_reference, any(terms) or not may_move, may_move
    )
    volumes = read_volume(image, "image"), read_volume(reference, "reference")
    try:
        search = Search(*volumes, candidates)
        matches = search.run()
    except NoEdgesError:
        warnings = [Finding("content-undecided", dim, _NO_EDGES) for dim in VOXEL_DIMS]
        return replace(report, warnings=[*report.warnings, *warnings])
    verdict = _Verdict(
        matches, candidates[0].arrangement, frame.terms, terms, search.measure_overlap()
    )
    return replace(
        report,
        violations=[*report.violations, *verdict.list_violations()],
        warnings=[*report.warnings, *verdict.list_warnings()],
        scores={verdict.name(match): match.fit.score for match in matches},
        proposed=verdict.proposed,
        _draw=partial(_draw, *volumes, trusted, verdict.list_shown_fits()),
    )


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

    ``overlap`` is the share of the image that its header puts inside the reference.
    """

    matches: list[Match]
    header: Arrangement
    claimed: WorldTerms
    trusted: WorldTerms
    overlap: float

    @cached_property
    def _contenders(self) -> list[Match]:
        """The best match, and those that are not clearly worse."""
        return [match for match in self.matches if not self._is_beaten(match)]

    def _is_beaten(self, match: Match) -> bool:
        best, is_own = self.matches[0].fit, match is self._own
        if not self._is_other_side(match):
            return (_OVER_HEADER if is_own else _OVER_RIVAL).separates(best, match.fit)
        is_excused = is_own and self._may_show_opposite_sides()
        return _OVER_MIRROR.separates(best, match.fit) and not is_excused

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
        """Return whether it differs from the best only along an axis that may be left and right."""
        pairs = zip(match.candidate.arrangement, self.matches[0].candidate.arrangement, strict=True)
        changed = [mine.axis for mine, best in pairs if mine != best]
        return len(changed) == 1 and self.trusted[changed[0]] in (*_SIDES, None)

    @cached_property
    def _settled(self) -> dict[str, Heading]:
        headings = zip(*(match.candidate.arrangement for match in self._contenders), strict=True)
        found = zip(VOXEL_DIMS, headings, strict=True)
        return {dim: each[0] for dim, each in found if len(set(each)) == 1}

    @cached_property
    def _wrong(self) -> list[str]:
        """The settled axes that contradict the header, where the reference can vouch for them."""
        has_anatomy = any(self.claimed) or any(self.trusted)
        return [
            dim
            for dim, own in zip(VOXEL_DIMS, self.header, strict=True)
            if self._settled.get(dim, own) != own
            and (not has_anatomy or (self.claimed[own.axis] and self.trusted[own.axis]))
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
        header = dict(zip(VOXEL_DIMS, self.header, strict=True))
        faults = "; ".join(
            f"axis {dim!r} runs {self._settled[dim].describe(self.trusted)}, "
            f"not {header[dim].describe(self.claimed)}"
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
        arguments = []
        arrangement, moves_voxels, _ = self._chosen.candidate
        for dim, own, found in zip(VOXEL_DIMS, self.header, arrangement, strict=True):
            if found != own or (dim in self.proposed and not self.claimed[own.axis]):
                term = self.proposed.get(dim) if any(self.trusted) else found.describe(self.trusted)
                arguments.append(f"{dim}={term!r}")
        arguments += ["move_voxels=True"] * (moves_voxels or not any(self.trusted))
        return f"da.vox.set_orientation({', '.join(arguments)})"

    def list_warnings(self) -> list[Finding]:
        warnings = []
        header = dict(zip(VOXEL_DIMS, self.header, strict=True))
        if not self._wrong and any(not self.claimed[header[dim].axis] for dim in self.proposed):
            message = (
                "The voxels show anatomy that the header does not state. If the report's pictures "
                f"agree, state it with {self._write_call()}"
            )
            warnings.append(Finding("orientation-proposed", None, message))
        for number, (dim, own) in enumerate(header.items()):
            if dim not in self._settled:
                warnings.append(Finding("content-undecided", dim, self._explain_tie(number)))
            elif self._settled[dim] != own and self.claimed[own.axis] and dim not in self._wrong:
                message = (
                    f"Axis {dim!r} fits better another way, but the reference does not say which "
                    "way that is. State the reference's anatomy with da.vox.set_orientation."
                )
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
