"""Prepare single planes and thin slabs for registration, which ITK does only for whole volumes.

Two planes are laid on each other and then registered in 2-D. A plane is registered to a volume in
3-D, as a thin slab.
"""

from dataclasses import replace

import numpy as np

from xvox.geometry.affines import Floats, column_norms, compose, make_scaling, transform_points
from xvox.ops.similarity import Volume

MIN_AXIS_LENGTH = 4  # what ITK's smoothing needs

_THICKNESS = 0.2  # of a plane, in its own pixels
_MAX_DEGREES = 45  # between two planes that may still show the same section
_PARALLEL_DEGREES = 0.01


def is_plane(volume: Volume) -> bool:
    return 1 in volume.values.shape


def find_plane_axes(shape: tuple[int, ...], index_to_world: Floats) -> Floats:
    """Return a plane's normal and two directions within it, as orthonormal rows."""
    within = index_to_world[:3, :3][:, np.array(shape) > 1]
    return np.linalg.qr(within, "complete")[0].T[::-1]


def flatten(volume: Volume) -> Volume:
    """Make a plane thin and straight, since its stated thickness and shear are often arbitrary."""
    if not is_plane(volume):
        return volume
    shape, matrix = volume.values.shape, volume.index_to_world.copy()
    pixel = np.delete(column_norms(matrix), shape.index(1)).min()
    matrix[:3, shape.index(1)] = find_plane_axes(shape, matrix)[0] * pixel * _THICKNESS
    return replace(volume, index_to_world=matrix)


def subdivide(volume: Volume) -> Volume:
    """Split the voxels along an axis that is too short for ITK."""
    from scipy.ndimage import zoom

    factors = -(-MIN_AXIS_LENGTH // np.array(volume.values.shape))
    if factors.max() == 1:
        return volume
    values = zoom(volume.values, factors, order=1, mode="nearest", grid_mode=True)
    mask = volume.mask.repeat(factors.max(), int(factors.argmax()))
    return Volume(
        values, mask, volume.index_to_world @ make_scaling(1 / factors, (1 / factors - 1) / 2)
    )


def lay_on(start: Floats, fixed: Volume, moving: Volume, may_turn: bool) -> Floats:
    """Follow ``start`` by the least motion that takes the fixed plane into the moving plane."""
    from scipy.spatial.transform import Rotation

    placed = start @ fixed.index_to_world
    own = find_plane_axes(fixed.values.shape, placed)[0]
    normal = find_plane_axes(moving.values.shape, moving.index_to_world)[0]
    turn = Rotation.align_vectors(normal, own if own @ normal > 0 else -own)[0]
    degrees = np.degrees(turn.magnitude())
    if degrees > (_MAX_DEGREES if may_turn else _PARALLEL_DEGREES):
        remedy = "" if may_turn else 'use transform_type="rigid", or '
        raise ValueError(
            f"The two planes are {degrees:.3g}° apart. If they show the same section, {remedy}give "
            "an initialization that turns fixed into the plane of moving."
        )
    centre = transform_points(placed, (np.array(fixed.values.shape) - 1) / 2)
    foot = centre + normal * ((moving.index_to_world[:3, 3] - centre) @ normal)
    return compose(turn.as_matrix(), foot - turn.apply(centre)) @ start
