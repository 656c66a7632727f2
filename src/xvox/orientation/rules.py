"""The rules of RFC-4, numbered as its conformance suite numbers them.
Warnings that RFC-4 has no rule for: what else misplaces an image.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.orientation.report import Finding
from xvox.orientation.vocabulary import TERMS, AxisAnatomy, pair_of

_MAX_OBLIQUE_DEGREES = 15.0
# A turn of exactly 15 degrees must pass after a header has rounded it to float32.
_ROUNDING_DEGREES = 1e-4

# Above the rounding of cosines to three decimals, and below any gantry's step.
SHEAR_DEGREES = 0.1
# In voxels of the coarser grid. Taking every f-th voxel moves the first corner by under a half,
# and rounding sizes down moves the last by up to one more.
_FIRST_CORNER, _ANY_CORNER = 0.501, 1.5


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
            f"{_MAX_OBLIQUE_DEGREES:g}; rely on world coordinates, not on the term.",
        )
        for name, (term, degrees) in anatomy.items()
        if degrees > _MAX_OBLIQUE_DEGREES + _ROUNDING_DEGREES
    ]


def check_shear(directions: Floats, names: Sequence[str]) -> list[Finding]:
    """``directions`` has unit columns, which ``names`` name. Of a stack, the worst counts."""
    stack = directions.reshape(-1, 3, 3)
    cosines = np.abs(stack.transpose(0, 2, 1) @ stack).max(axis=0, initial=0)
    pair = max(itertools.combinations(range(3), 2), key=lambda pair: float(cosines[pair]))
    degrees = np.degrees(np.arcsin(min(cosines[pair], 1.0)))
    if degrees <= SHEAR_DEGREES:
        return []
    message = (
        f"Axes {names[pair[0]]!r} and {names[pair[1]]!r} are {degrees:.1f} degrees off a right "
        "angle, as after a gantry tilt or an affine registration. A tool that takes them for "
        "perpendicular distorts the image; give it a copy from da.vox.resample_like(upright)."
    )
    return [Finding("shear-or-tilt", None, message)]


def check_units(units: str | None) -> list[Finding]:
    message = (
        "Its unit of length is not stated, so sizes are bare numbers and another image's unit is "
        "taken on trust. State it with da.vox.affine.set_units."
    )
    return [] if units else [Finding("missing-units", None, message)]


def misfit(reference: Grid, other: Grid) -> str | None:
    """How ``other`` fails to cover the region of ``reference``, or None if it does."""
    gaps = transform_points(np.linalg.inv(reference.edge_to_world), other.corners)
    gaps -= transform_points(np.linalg.inv(reference.edge_to_world), reference.corners)
    coarse = np.abs(gaps) / np.maximum(other.spacing / reference.spacing, 1)
    if coarse[0].max() <= _FIRST_CORNER and coarse.max() <= _ANY_CORNER:
        return None
    return f"has a corner {np.abs(gaps).max():.3g} voxels from that of level 0"


def check_levels(shapes: Sequence[tuple[int, ...]], matrices: Sequence[Floats]) -> list[Finding]:
    """Each shape ends with k, j and i."""
    grids = [Grid(shape[-3:], matrix) for shape, matrix in zip(shapes, matrices, strict=True)]
    findings = []
    for number, shape in enumerate(shapes[1:], 1):
        cause = misfit(grids[0], grids[number])
        if shape[:-3] != shapes[0][:-3]:
            cause = f"has {shape[:-3]} times or channels where level 0 has {shapes[0][:-3]}"
        if cause:
            message = (
                f"Level {number} {cause}, so the image jumps when a viewer zooms. Correct its "
                "scale and translation, or write the pyramid again with xvox convert."
            )
            findings.append(Finding("level-misaligned", None, message))
    return findings
