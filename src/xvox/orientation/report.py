"""What a check of orientation found."""

import html
from dataclasses import dataclass, field
from typing import Any, Literal

# The file gives two answers for which way an axis runs.
_CONFLICTS = frozenset(
    {
        "duplicate-anatomical-axis",
        "orientation-contradicts-affine",
        "qform-sform-axcode-mismatch",
        "qform-sform-mirrored",
    }
)


@dataclass(frozen=True)
class Finding:
    """One broken rule. ``axis`` is None where no single axis is at fault."""

    code: str
    axis: str | None
    message: str


@dataclass(frozen=True)
class Evidence:
    """Where a world's terms came from, and what was wrong with them there."""

    source: str | None = None
    format: str | None = None
    declared: bool = False
    violations: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()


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
        """The report as the canonical JSON object of the RFC-4 conformance suite."""
        return {
            "input": self._evidence.source,
            "format": self._evidence.format,
            "rfc4_valid": self.rfc4_valid,
            "axes": dict(self.axes),
            "violations": [found.code for found in self.violations],
            "warnings": [found.code for found in self.warnings],
        }

    @property
    def _subject(self) -> str:
        return self._evidence.source or "this array"

    @property
    def _basis(self) -> Literal["stated", "derived", "assumed", "conflicting", "unknown"]:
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
        basis = "declared, valid RFC-4" if self.rfc4_valid else "derived from the affine"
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
) -> OrientationReport:
    return OrientationReport(
        axes,
        list(evidence.violations),
        [*(further_warnings or []), *evidence.warnings],
        not evidence.violations if evidence.declared else None,
        evidence,
        axis_names,
    )
