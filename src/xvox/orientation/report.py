"""What a check of orientation found.
Hold a report against the orientation that a script relies on.
"""

import html
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from xvox.geometry.affines import VOXEL_DIMS
from xvox.orientation.vocabulary import parse_world_terms

# The file gives two answers for which way an axis runs.
_CONFLICTS = frozenset(
    {
        "duplicate-anatomical-axis",
        "orientation-contradicts-affine",
        "qform-sform-axcode-mismatch",
        "qform-sform-mirrored",
    }
)
# With one of these, the terms are not known to be right.
_DOUBTS = _CONFLICTS | {"orientation-assumed"}
# This one swaps left and right, so it is a violation. The RFC-4 suite's JSON has it as a warning.
_MIRRORED = "qform-sform-mirrored"
# These say nothing of which way an axis runs, so the canonical JSON has no place for them.
_GEOMETRY_CODES = frozenset(
    {
        "geometry-unreadable",
        "labels-misaligned",
        "level-misaligned",
        "missing-units",
        "shear-or-tilt",
    }
)

Expected: TypeAlias = str | Mapping[str, str]


@dataclass(frozen=True)
class Finding:
    """One broken rule. ``axis`` is None where no single axis is at fault."""

    code: str
    axis: str | None
    message: str


@dataclass(frozen=True)
class Evidence:
    """Where a world's terms came from, and what was wrong with them there.

    ``layout`` has the warnings about the source's levels and labels, which no copy inherits.
    """

    source: str | None = None
    format: str | None = None
    declared: bool = False
    violations: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    layout: tuple[Finding, ...] = ()

    @property
    def doubts(self) -> tuple[Finding, ...]:
        """The findings that make the terms assumed or conflicting. Every copy inherits them."""
        return tuple(found for found in self.warnings if found.code in _DOUBTS)

    def with_doubts(self, doubts: Iterable[Finding]) -> "Evidence":
        """Return this evidence with the doubts of another source, each kind and axis once."""
        known = {(found.code, found.axis) for found in self.warnings}
        new = [found for found in doubts if (found.code, found.axis) not in known]
        return replace(self, warnings=(*self.warnings, *new)) if new else self


@dataclass(frozen=True, repr=False)
class OrientationReport:
    """Which way each axis runs through the body, and what speaks against it.

    Attributes
    ----------
    axes : dict
        The anatomical term of each axis that has one.
    violations, warnings : list
        Findings with ``code``, ``axis`` and ``message``.
    rfc4_valid : bool or None
        Whether declared terms obey RFC-4. None for terms derived from a matrix.
    """

    axes: dict[str, str]
    violations: list[Finding]
    warnings: list[Finding]
    rfc4_valid: bool | None
    _evidence: Evidence = field(compare=False)
    _axis_names: tuple[str, ...] = field(compare=False)
    _voxel_terms: dict[str, str] = field(compare=False)  # by k, j and i, as on the opened array

    @property
    def ok(self) -> bool:
        """True if there is no violation. Warnings and unknown axes do not count."""
        return not self.violations

    def raise_if_invalid(self) -> None:
        """Raise a ValueError that lists every violation, if there is one."""
        if self.violations:
            reasons = " ".join(f"[{found.code}] {found.message}" for found in self.violations)
            raise ValueError(f"The orientation of {self._subject} is invalid. {reasons}")

    def to_dict(self) -> dict[str, Any]:
        """The report as the canonical JSON object of the RFC-4 conformance suite.

        Warnings about units, shear, levels and labels are not part of it. That suite counts
        ``qform-sform-mirrored`` as a warning, so it is listed as one.
        """
        codes = [found.code for found in self.violations]
        warnings = [found.code for found in self.warnings if found.code not in _GEOMETRY_CODES]
        return {
            "input": self._evidence.source,
            "format": self._evidence.format,
            "rfc4_valid": self.rfc4_valid,
            "axes": dict(self.axes),
            "violations": [code for code in codes if code != _MIRRORED],
            "warnings": warnings + [code for code in codes if code == _MIRRORED],
        }

    @property
    def _subject(self) -> str:
        return self._evidence.source or "this array"

    @property
    def basis(self) -> Literal["stated", "derived", "assumed", "conflicting", "unknown"]:
        """What the terms rest on. Those of a source that breaks a rule count as unknown."""
        codes = {found.code for found in (*self.violations, *self.warnings)}
        if codes & _CONFLICTS:
            return "conflicting"
        if self._evidence.violations or not self.axes:
            return "unknown"
        if "orientation-assumed" in codes:
            return "assumed"
        return "stated" if self._evidence.declared else "derived"

    def _verdict(self) -> str:
        if self.violations:
            return "INVALID"
        if not self.axes:
            return "unknown"
        basis = {"stated": "declared, valid RFC-4", "derived": "derived from the affine"}.get(
            self.basis, self.basis
        )
        return f"{basis}, with warnings" if self.warnings else basis

    def _rows(self) -> list[tuple[str, str]]:
        names = dict.fromkeys([*self._axis_names, *self.axes])
        rows = [(name, self.axes.get(name, "unknown")) for name in names]
        for level, findings in (("violation", self.violations), ("warning", self.warnings)):
            rows += [(f"{level} {found.code}", found.message) for found in findings]
        return rows

    def __repr__(self) -> str:
        rows = (f"  {name}: {text}" for name, text in self._rows())
        return "\n".join([f"Orientation of {self._subject}: {self._verdict()}", *rows])

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {left}>{html.escape(name)}</th><td {left}>{html.escape(text)}</td></tr>"
            for name, text in self._rows()
        )
        title = f"Orientation of {html.escape(self._subject)}: <b>{self._verdict()}</b>"
        # The class keeps Jupyter from reading dollar signs in a file's name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{rows}</table></div>'


def make_report(
    axes: dict[str, str],
    evidence: Evidence,
    axis_names: tuple[str, ...],
    further_warnings: list[Finding] | None = None,
    voxel_terms: dict[str, str] | None = None,
) -> OrientationReport:
    """``voxel_terms`` are by k, j and i, where ``axes`` has other names."""
    warnings = [*evidence.warnings, *(further_warnings or []), *evidence.layout]
    mirrored = [found for found in warnings if found.code == _MIRRORED]
    warnings = [found for found in warnings if found.code != _MIRRORED]
    return OrientationReport(
        axes,
        [*evidence.violations, *mirrored],
        sorted(warnings, key=lambda found: found.code != "not-roughly-aligned"),  # as the suite
        not evidence.violations if evidence.declared else None,
        evidence,
        axis_names,
        axes if voxel_terms is None else voxel_terms,
    )


def expected_terms(expect: Expected) -> dict[str, str]:
    """By axis name. A code says where i, j and k point."""
    if isinstance(expect, str):
        return dict(zip(VOXEL_DIMS, map(str, parse_world_terms(expect)), strict=True))
    if not isinstance(expect, Mapping) or not expect or None in expect.values():
        raise ValueError(f"expect takes a code such as 'RAS', or terms by axis, not {expect!r}.")
    for term in expect.values():
        parse_world_terms({"z": term})
    return {str(axis): term for axis, term in expect.items()}


def expecting(report: OrientationReport, expect: Expected | None) -> OrientationReport:
    """Add a violation for each axis that is not known to run as expected."""
    if expect is None:
        return report
    found = {dim: report._voxel_terms.get(dim) for dim in VOXEL_DIMS}
    if not isinstance(expect, str):
        # The format's names come first: MINC's i is the array's k.
        found |= dict.fromkeys(report._axis_names) | report.axes
    is_doubted = bool(report._evidence.doubts)
    faults = [
        Finding("wrong-orientation", axis, _why(axis, term, found, report.basis))
        for axis, term in expected_terms(expect).items()
        if is_doubted or found.get(axis) != term
    ]
    return replace(report, violations=[*report.violations, *faults])


def _why(axis: str, term: str, found: Mapping[str, str | None], basis: str) -> str:
    wanted = f"Axis {axis!r} was expected to run {term}"
    if axis not in found:
        return f"{wanted}, but there is no such axis. Name one of {', '.join(found)}."
    if found[axis] is None:
        return f"{wanted}, but its direction is unknown. State it with da.vox.set_orientation."
    if basis in ("assumed", "conflicting"):
        return (
            f"{wanted}, but its direction, {found[axis]}, is {basis}. Check it against a "
            "landmark, and state it with da.vox.set_orientation."
        )
    return f"{wanted}, but runs {found[axis]}. Rearrange the array with da.vox.reorient."
