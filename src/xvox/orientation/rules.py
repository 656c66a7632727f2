"""Checks that produce findings: the rules of RFC-4, and warnings about shear, units and levels.

R1 to R8 are the numbers that the RFC-4 conformance suite gives its rules.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.orientation.report import Finding
from xvox.orientation.vocabulary import TERMS, AxisAnatomy, to_pair

_MAX_OBLIQUE_DEGREES = 15.0
# A rotation of exactly 15 degrees must still pass after a header has rounded it to float32.
_ROUNDING_DEGREES = 1e-4
# Cosines that are rounded to three decimals cause less shear, and any gantry tilt causes more.
MAX_SHEAR_DEGREES = 0.1
# How far a level's corners may be off, in its own voxels. Taking every n-th voxel moves the first
# corner by less than half a voxel, and rounding sizes down moves the last by up to one more.
_MAX_FIRST_GAP, _MAX_GAP = 0.501, 1.5


@dataclass
class DeclaredAxes:
    """The result of `check_declared_axes`. ``terms`` includes axes that break a rule."""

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
        faults = list(_check_axis(axis))
        term = orientation.get("value") if isinstance(orientation, dict) else None
        if isinstance(term, str) and term in TERMS:
            faults += _check_duplicate(term, found.terms)
            found.terms[name] = term
        found.violations += [Finding(code, name, f"Axis {name!r} {why}") for code, why in faults]
    return found


def _check_axis(axis: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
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


def _check_duplicate(term: str, earlier: Mapping[str, str]) -> Iterator[tuple[str, str]]:  # R5
    duplicates = [name for name, other in earlier.items() if to_pair(other) == to_pair(term)]
    if duplicates:
        why = f"is {term}, but axis {duplicates[0]!r} already runs that way or back; correct one."
        yield "duplicate-anatomical-axis", why


def check_alignment(anatomy: Mapping[str, AxisAnatomy]) -> list[Finding]:
    """Apply R8: warn of each axis that is far from the direction that its term names."""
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
    """Warn if the unit columns of ``directions`` are not at right angles, in any pose."""
    stack = directions.reshape(-1, 3, 3)
    cosines = np.abs(stack.transpose(0, 2, 1) @ stack).max(axis=0, initial=0)
    pair = max(itertools.combinations(range(3), 2), key=lambda pair: float(cosines[pair]))
    degrees = np.degrees(np.arcsin(min(cosines[pair], 1.0)))
    if degrees <= MAX_SHEAR_DEGREES:
        return []
    message = (
        f"Axes {names[pair[0]]!r} and {names[pair[1]]!r} are {degrees:.1f} degrees off a right "
        "angle, as after a gantry tilt or an affine registration. A tool that takes them for "
        "perpendicular distorts the image; give it a copy from da.vox.resample(upright=True)."
    )
    return [Finding("shear-or-tilt", None, message)]


def check_units(units: str | None) -> list[Finding]:
    message = (
        "Its unit of length is not stated, so sizes are bare numbers and another image's unit is "
        "taken on trust. State it with da.vox.affine.set_units."
    )
    return [] if units else [Finding("missing-units", None, message)]


def describe_misfit(reference: Grid, other: Grid) -> str | None:
    """Describe how far ``other`` is from covering ``reference``. Return None if it fits."""
    to_voxels = np.linalg.inv(reference.edge_to_world)
    gaps = transform_points(to_voxels, other.corners)
    gaps -= transform_points(to_voxels, reference.corners)
    coarse = np.abs(gaps) / np.maximum(other.spacing / reference.spacing, 1)
    if coarse[0].max() <= _MAX_FIRST_GAP and coarse.max() <= _MAX_GAP:
        return None
    return f"has a corner {np.abs(gaps).max():.3g} voxels from that of level 0"


def check_levels(shapes: Sequence[tuple[int, ...]], matrices: Sequence[Floats]) -> list[Finding]:
    """Warn of each level that does not cover level 0. Each shape ends with k, j and i."""
    grids = [Grid(shape[-3:], matrix) for shape, matrix in zip(shapes, matrices, strict=True)]
    findings = []
    for number, shape in enumerate(shapes[1:], 1):
        cause = describe_misfit(grids[0], grids[number])
        if shape[:-3] != shapes[0][:-3]:
            cause = f"has {shape[:-3]} times or channels where level 0 has {shapes[0][:-3]}"
        if cause:
            message = (
                f"Level {number} {cause}, so the image jumps when a viewer zooms. Correct its "
                "scale and translation, or write the pyramid again with xvox convert."
            )
            findings.append(Finding("level-misaligned", None, message))
    return findings
