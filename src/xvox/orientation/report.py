"""The orientation report: its findings, and its comparison with what a script expects."""

import base64
import html
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from xvox.geometry.affines import VOXEL_DIMS
from xvox.orientation.vocabulary import parse_world_terms

# These codes mean that the file gives two different directions for an axis.
_CONFLICTS = {
    "duplicate-anatomical-axis",
    "orientation-contradicts-affine",
    "qform-sform-axcode-mismatch",
    "qform-sform-mirrored",
}
# These codes make the orientation uncertain.
_UNCERTAIN = _CONFLICTS | {"orientation-assumed"}
# This can swap left and right, so xvox reports a violation. The RFC-4 suite's JSON has a warning.
_MIRRORED = "qform-sform-mirrored"
_UNKNOWN = "orientation-unknown"
# These codes say only that anatomy is missing.
_NO_ANATOMY = {"no-iop", "no-space", "orientation-absent", "unknown-space", _UNKNOWN}
# The suite's JSON has no place for these warnings.
_NOT_IN_SUITE = {
    "geometry-unreadable",
    "labels-misaligned",
    "level-misaligned",
    "missing-units",
    "shear-or-tilt",
    _UNKNOWN,
}
NONE_EXPECTED = "none"

Expected: TypeAlias = str | Mapping[str, str]
Pictures: TypeAlias = list[tuple[str, bytes]]  # captions and JPEG files


@dataclass(frozen=True)
class Finding:
    """One violation or warning. ``axis`` is None if no single axis is at fault."""

    code: str
    axis: str | None
    message: str


@dataclass(frozen=True)
class Evidence:
    """The source of a world's anatomical terms, and the findings about that source.

    ``layout`` has the warnings about its levels and label images, which copies do not inherit.
    ``is_qform_for_itk`` means that ITK places the file by its qform, away from the sform in use.
    """

    source: str | None = None
    format: str | None = None
    declared: bool = False
    violations: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    layout: tuple[Finding, ...] = ()
    is_qform_for_itk: bool = False

    @property
    def doubts(self) -> tuple[Finding, ...]:
        """The findings that make the orientation uncertain. Every copy inherits them."""
        return tuple(found for found in self.warnings if found.code in _UNCERTAIN)

    def with_doubts(self, doubts: Iterable[Finding]) -> "Evidence":
        """Return this evidence with more such findings, but each code only once per axis."""
        known = {(found.code, found.axis) for found in self.warnings}
        new = [found for found in doubts if (found.code, found.axis) not in known]
        return replace(self, warnings=(*self.warnings, *new)) if new else self


@dataclass(frozen=True, repr=False)
class OrientationReport:
    """The anatomical direction of each axis, and the problems that were found with it.

    Attributes
    ----------
    axes : dict
        The anatomical term of each axis that has one.
    violations, warnings : list
        The findings. Each has a ``code``, an ``axis`` and a ``message``.
    rfc4_valid : bool or None
        Whether the declared terms obey RFC-4. It is None if the terms are derived from an affine.
    scores : dict
        With ``reference=``, how well the voxels fit it in the header's arrangement and the
        likeliest others, from 0 to 1 and the best first. A key says where i, j and k point.
    proposed : dict
        With ``reference=``, the term of each of k, j and i that the voxels settle.
    """

    axes: dict[str, str]
    violations: list[Finding]
    warnings: list[Finding]
    rfc4_valid: bool | None
    _evidence: Evidence = field(compare=False)
    _axis_names: tuple[str, ...] = field(compare=False)
    _voxel_terms: dict[str, str] = field(compare=False)  # by k, j and i, as on the opened array
    scores: dict[str, float] = field(default_factory=dict)
    proposed: dict[str, str] = field(default_factory=dict)
    _is_strict: bool = False
    _draw: Callable[[], Pictures] = field(default=list, compare=False)

    @property
    def _failures(self) -> list[Finding]:
        return [*self.violations, *self.warnings] if self._is_strict else self.violations

    @property
    def ok(self) -> bool:
        """True if there is no violation. Warnings and unknown axes count only with ``strict``."""
        return not self._failures

    def raise_if_invalid(self) -> None:
        """Unless the report is `ok`, raise a ValueError that lists the findings that fail it."""
        if self._failures:
            reasons = " ".join(f"[{found.code}] {found.message}" for found in self._failures)
            raise ValueError(f"The orientation of {self._subject} is invalid. {reasons}")

    def to_dict(self) -> dict[str, Any]:
        """Return the report as the canonical JSON object of the RFC-4 conformance suite.

        Warnings about units, shear, levels and labels are not part of it. That suite counts
        ``qform-sform-mirrored`` as a warning, so it is listed as one.
        """
        codes = [found.code for found in self.violations]
        warnings = [found.code for found in self.warnings if found.code not in _NOT_IN_SUITE]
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
        """How the terms are known, and so how far they can be trusted.

        - ``"stated"``: the source declares them in RFC-4 metadata.
        - ``"derived"``: they follow from the affine and the anatomy of its world.
        - ``"assumed"``: they rest only on a convention of the format.
        - ``"conflicting"``: the source gives two different directions for an axis.
        - ``"unknown"``: no axis has a term, or the source breaks another rule of RFC-4.
        """
        codes = {found.code for found in (*self.violations, *self.warnings)}
        if codes & _CONFLICTS:
            return "conflicting"
        if self._evidence.violations or not self.axes:
            return "unknown"
        if "orientation-assumed" in codes:
            return "assumed"
        return "stated" if self._evidence.declared else "derived"

    def _summarize(self) -> str:
        if not self.ok:
            return "INVALID"
        if not self.axes:
            return "unknown"
        wording = {"stated": "declared, valid RFC-4", "derived": "derived from the affine"}
        basis = wording.get(self.basis, self.basis)
        return f"{basis}, with warnings" if self.warnings else basis

    def _list_rows(self) -> list[tuple[str, str]]:
        names = dict.fromkeys([*self._axis_names, *self.axes])
        rows = [(name, self.axes.get(name, "unknown")) for name in names]
        if self.scores:
            rows.append(("fit to the reference", format_scores(self.scores)))
        for level, findings in (("violation", self.violations), ("warning", self.warnings)):
            rows += [(f"{level} {found.code}", found.message) for found in findings]
        return rows

    def __repr__(self) -> str:
        rows = (f"  {name}: {text}" for name, text in self._list_rows())
        return "\n".join([f"Orientation of {self._subject}: {self._summarize()}", *rows])

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {left}>{html.escape(name)}</th><td {left}>{html.escape(text)}</td></tr>"
            for name, text in self._list_rows()
        )
        title = f"Orientation of {html.escape(self._subject)}: <b>{self._summarize()}</b>"
        body = f"{title}<table>{rows}</table>{format_pictures(self._draw())}"
        # The class keeps Jupyter from reading dollar signs in a file's name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def format_scores(scores: Mapping[str, float]) -> str:
    return "; ".join(f"{code} {score:.3f}" for code, score in scores.items())


def format_pictures(pictures: Pictures) -> str:
    return "".join(
        f'<p>{html.escape(caption)}</p><img alt="{html.escape(caption)}" '
        f'src="data:image/jpeg;base64,{base64.b64encode(picture).decode()}">'
        for caption, picture in pictures
    )


def make_report(
    axes: dict[str, str],
    evidence: Evidence,
    axis_names: tuple[str, ...],
    further_warnings: list[Finding] | None = None,
    voxel_terms: dict[str, str] | None = None,
) -> OrientationReport:
    """Assemble a report. If ``axes`` has other names, ``voxel_terms`` has those of k, j and i."""
    warnings = [*evidence.warnings, *(further_warnings or []), *evidence.layout]
    mirrored = [found for found in warnings if found.code == _MIRRORED]
    warnings = [found for found in warnings if found.code != _MIRRORED]
    warnings.sort(key=lambda found: found.code != "not-roughly-aligned")  # the suite's order
    return OrientationReport(
        axes,
        [*evidence.violations, *mirrored],
        warnings,
        not evidence.violations if evidence.declared else None,
        evidence,
        axis_names,
        axes if voxel_terms is None else voxel_terms,
    )


def parse_expected_terms(expect: Expected) -> dict[str, str]:
    """Return the expected term of each axis. A code such as "RAS" describes i, j and k."""
    if isinstance(expect, str):
        return dict(zip(VOXEL_DIMS, map(str, parse_world_terms(expect)), strict=True))
    if not isinstance(expect, Mapping) or not expect or None in expect.values():
        raise ValueError(f"expect takes a code such as 'RAS', or terms by axis, not {expect!r}.")
    for term in expect.values():
        parse_world_terms({"z": term})
    return {str(axis): term for axis, term in expect.items()}


def check_expected(report: OrientationReport, expect: Expected | None) -> OrientationReport:
    """Return the report with a violation for each axis that is not known to run as expected."""
    if expect is None:
        return report
    if expect == NONE_EXPECTED:
        kept = [found for found in report.warnings if found.code not in _NO_ANATOMY]
        return replace(report, warnings=kept)
    found = {dim: report._voxel_terms.get(dim) for dim in VOXEL_DIMS}
    if not isinstance(expect, str):
        # The format's own axis names take precedence: MINC's i, for example, is the array's k.
        found |= dict.fromkeys(report._axis_names) | report.axes
    is_uncertain = bool(report._evidence.doubts)
    mismatches = [
        Finding("wrong-orientation", axis, _explain_mismatch(axis, term, found, report.basis))
        for axis, term in parse_expected_terms(expect).items()
        if is_uncertain or found.get(axis) != term
    ]
    return replace(report, violations=[*report.violations, *mismatches])


def make_strict(report: OrientationReport) -> OrientationReport:
    """Return the report with a warning for unknown axes, and as one that any warning fails."""
    unknown = [dim for dim in VOXEL_DIMS if dim not in report._voxel_terms]
    is_explained = report.violations or any(found.code in _NO_ANATOMY for found in report.warnings)
    if not unknown or is_explained:
        return replace(report, _is_strict=True)
    message = (
        f"The anatomical direction of {', '.join(unknown)} is unknown. State it with "
        "da.vox.set_orientation or xvox orient. If the sample has no anatomy, pass "
        "expect='none', or --expect none to the audit."
    )
    warnings = [*report.warnings, Finding(_UNKNOWN, None, message)]
    return replace(report, warnings=warnings, _is_strict=True)


def _explain_mismatch(axis: str, term: str, found: Mapping[str, str | None], basis: str) -> str:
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
