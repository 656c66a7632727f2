"""Find out from their grids that two images do not overlap, and say what probably caused it."""

import itertools
from collections.abc import Sequence

import numpy as np

from xvox.errors import warn
from xvox.geometry.affines import Floats, reverse_axes, unit_columns
from xvox.geometry.grid import RectilinearGrid
from xvox.model.frame import WorldFrame
from xvox.ops.displacement import Field, Step, join_matrices

_LPS_TO_RAS = np.diag([1.0, -1, -1, 1])
_SUSPECT_SIZE_RATIO = 200  # Units differ by 1000, and few pairs of images by this much.


def do_overlap(first: RectilinearGrid, second: RectilinearGrid) -> bool:
    """Return whether two grids share some volume. Grids that only touch do not.

    Two boxes are apart exactly if there is a gap across some two of their six edges.
    """
    edges = np.concatenate([unit_columns(grid.to_world).T for grid in (first, second)])
    normals = np.array([np.cross(*pair) for pair in itertools.combinations(edges, 2)])
    normals = normals[np.linalg.norm(normals, axis=1) > 1e-9]
    mine, theirs = first.corners @ normals.T, second.corners @ normals.T
    shared = np.minimum(mine.max(0), theirs.max(0)) - np.maximum(mine.min(0), theirs.min(0))
    return bool((shared > 1e-6 * np.minimum(np.ptp(mine, axis=0), np.ptp(theirs, axis=0))).all())


def warn_if_apart(
    source: RectilinearGrid,
    targets: Sequence[RectilinearGrid],
    frames: tuple[WorldFrame, WorldFrame],
    steps: Sequence[Step],
) -> None:
    """All grids are in the target's world. ``frames`` are the source's own and the target's."""

    def overlap_through(matrix: Floats, grid: RectilinearGrid = source) -> bool:
        return any(do_overlap(grid, target.transform(matrix)) for target in targets)

    for number, step in enumerate(steps):
        if isinstance(step, Field):
            grid = RectilinearGrid.regular(step.grid.shape, step.grid.index_to_world)
            if overlap_through(join_matrices(steps[:number]), grid):
                return  # Only the field's values could tell where the points go.
            warn(
                "The displacement field and the target do not overlap, so the field moves nothing. "
                "Check that it was made for this target, and that the chain starts at the target."
            )
    transform = join_matrices(steps)
    if overlap_through(transform):
        return
    boxes = source.corners, targets[0].transform(transform).corners
    sizes = [float(np.ptp(box, axis=0).max()) for box in boxes]
    distance = np.linalg.norm(boxes[0].mean(axis=0) - boxes[1].mean(axis=0))
    if overlap_through(np.linalg.inv(transform)):
        cause = (
            "They would with the inverse transform. It must map points of the target to points of "
            "the array that is resampled."
        )
    elif overlap_through(reverse_axes(transform)):
        cause = (
            "They would if the transform were (x, y, z), but a matrix is taken as (z, y, x). Read "
            "another tool's transform with xvox.read_transform."
        )
    elif overlap_through(np.eye(4)):
        cause = "They do without the transform. Check that it is for these two images."
    elif max(sizes) > _SUSPECT_SIZE_RATIO * min(sizes):
        cause = "One unit may be wrong or unknown. Correct it with da.vox.affine.set_units."
    elif not all(any(frame.terms) for frame in frames) and overlap_through(_LPS_TO_RAS @ transform):
        cause = (
            "They would if one were LPS and the other RAS. Give each its orientation with "
            "da.vox.set_orientation."
        )
    else:
        cause = (
            "They may be in different spaces, such as a scanner's and a template's. Align them "
            "with xvox.register_volume, or pass transform=."
        )
    unit = frames[1].units or "units"
    warn(
        f"The images do not overlap, so the result has only the fill value. They are {sizes[0]:.4g}"
        f" and {sizes[1]:.4g} {unit} wide, with centres {distance:.4g} {unit} apart. {cause}"
    )
