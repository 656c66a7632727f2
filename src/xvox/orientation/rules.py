"""The rules of RFC-4, numbered as its conformance suite numbers them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xvox.orientation.derive import AxisAnatomy
from xvox.orientation.report import Finding
from xvox.orientation.vocabulary import TERMS, pair_of

ROUGHLY_ALIGNED_DEGREES = 15.0
# A turn of exactly 15 degrees must pass after a header has rounded it to float32.
_ROUNDING_DEGREES = 1e-4


@dataclass
class DeclaredAxes:
    """``terms`` lists every known term, even on an axis that breaks a rule."""

    terms: dict[str, str] = field(default_factory=dict)
    violations: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


def check_declared_axes(axes: Sequence[Mapping[str, Any]]) -> DeclaredAxes:
    """Apply R1 to R6 to one ``axes`` list of OME-Zarr metadata."""
    found = DeclaredAxes()
    for position, axis in enumerate(axes):
        if "orientation" not in axis:
            continue
        name, orientation = str(axis.get("name", position)), axis["orientation"]
        if orientation is None:
            message = f"Axis {name!r} has a null orientation; leave the key out instead."
            found.warnings.append(Finding("null-orientation", name, message))
            continue
        faults = list(_axis_faults(axis))
        term = orientation.get("value") if isinstance(orientation, dict) else None
        if isinstance(term, str) and term in TERMS:
            faults += _duplicate_faults(term, found.terms)
            found.terms[name] = term
        found.violations += [Finding(code, name, f"Axis {name!r} {why}") for code, why in faults]
    return found


def _axis_faults(axis: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    orientation = axis["orientation"]
    if axis.get("type") != "space":  # R1
        why = f"has type {axis.get('type')!r}; only a 'space' axis may have an orientation."
        yield "orientation-on-non-space", why
    if not isinstance(orientation, dict):  # R2
        why = f'has orientation {orientation!r}; write {{"type": "anatomical", "value": TERM}}.'
        yield "orientation-not-object", why
        return
    kind, term = orientation.get("type"), orientation.get("value")
    if kind is None:  # R2
        yield "missing-type", 'has an orientation without a type; add "type": "anatomical".'
    elif kind != "anatomical":  # R3
        yield "bad-type", f"has orientation type {kind!r}; it must be 'anatomical'."
    if term is None:  # R2
        yield "missing-value", "has an orientation without a value; add one of the 24 terms."
    elif term not in TERMS:  # R4
        yield "bad-value", f"has the value {term!r}; use one of the 24 terms, as 'left-to-right'."


def _duplicate_faults(term: str, earlier: Mapping[str, str]) -> Iterator[tuple[str, str]]:  # R5
    rivals = [name for name, other in earlier.items() if pair_of(other) == pair_of(term)]
    if rivals:
        why = f"is {term}, but axis {rivals[0]!r} already runs that way or back; correct one."
        yield "duplicate-anatomical-axis", why


def check_alignment(anatomy: Mapping[str, AxisAnatomy]) -> list[Finding]:
    """Apply R8: a term should describe its axis well."""
    return [
        Finding(
            "not-roughly-aligned",
            name,
            f"Axis {name!r} is {degrees:.1f} degrees off {term}, more than "
            f"{ROUGHLY_ALIGNED_DEGREES:g}; rely on world coordinates, not on the term.",
        )
        for name, (term, degrees) in anatomy.items()
        if degrees > ROUGHLY_ALIGNED_DEGREES + _ROUNDING_DEGREES
    ]
