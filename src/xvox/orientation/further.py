"""Warnings that RFC-4 has no rule for: what else misplaces an image."""

import itertools
from collections.abc import Sequence

import numpy as np

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.orientation.report import Finding

# Above the rounding of cosines to three decimals, and below any gantry's step.
SHEAR_DEGREES = 0.1
# In voxels of the coarser grid. Taking every f-th voxel moves the first corner by under a half,
# and rounding sizes down moves the last by up to one more.
_FIRST_CORNER, _ANY_CORNER = 0.501, 1.5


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
