"""Change an index's affine, unit or anatomical terms for ``da.vox``, without touching voxels."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.geometry.affines import (
    VOXEL_DIMS,
    WORLD_AXES,
    Floats,
    as_affine,
    make_scaling,
    unit_columns,
)
from xvox.geometry.grid import Grid
from xvox.geometry.units import length_ratio, to_short_name
from xvox.model.frame import ATTRIBUTE, Space, WorldFrame, frame_to_frame, is_same_affine
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.properties import MAKE_REGULAR, get_label_steps, get_pose_directions
from xvox.orientation.arrangement import ARRANGEMENTS, find_arrangement, rearrange
from xvox.orientation.vocabulary import (
    TERMS,
    UNKNOWN,
    WorldTerms,
    nearest_world_axes,
    opposite,
    parse_world_terms,
)

Orientation = str | Mapping[str, str | None]


def _get_space(index: VoxelToWorldIndex, name: str) -> Space:
    if name not in index.spaces:
        raise KeyError(
            f"This array has no space named {name!r}; it has {sorted(index.spaces) or 'none'}. "
            f"Store a matrix in attrs[{ATTRIBUTE!r}][{name!r}]."
        )
    return index.spaces[name]


def apply_affine(
    index: VoxelToWorldIndex,
    matrix_or_key: ArrayLike | str,
    orientation: Orientation | None = None,
    units: str | None = None,
) -> VoxelToWorldIndex:
    """Move the world by a matrix, or into a named space. The other spaces stay where they are."""
    spaces = dict(index.spaces)
    frame = index.frame
    if isinstance(matrix_or_key, str):
        space = _get_space(index, matrix_or_key)
        matrix, frame = space.matrix, space.frame
        del spaces[matrix_or_key]
    else:
        matrix = as_affine(matrix_or_key, "The matrix")
    if matrix.ndim == 3 and matrix.shape != index.voxel_to_world.shape:
        raise ValueError(f"A stack of {len(matrix)} matrices needs as many poses. Give one (4, 4).")
    if orientation is not None:
        frame = WorldFrame(frame.units, parse_world_terms(orientation))
    if units is not None:
        frame = replace(frame, units=to_short_name(units))
    frame = frame.add_uncertainty(index.frame)
    back = np.linalg.inv(matrix)
    spaces = {name: Space(old.matrix @ back + 0.0, old.frame) for name, old in spaces.items()}
    return index.replace(matrix @ index.voxel_to_world + 0.0, None, frame, spaces)


def world_to_world(source: VoxelToWorldIndex, target: VoxelToWorldIndex, via: str) -> Floats:
    mine, theirs = _get_space(source, via), _get_space(target, via)
    if mine.matrix.ndim == theirs.matrix.ndim == 3 and len(mine.matrix) != len(theirs.matrix):
        raise ValueError(f"The two have {via!r} for different numbers of poses. Select one pose.")
    return np.linalg.inv(theirs.matrix) @ frame_to_frame(mine.frame, theirs.frame) @ mine.matrix


def with_units(index: VoxelToWorldIndex, units: str | None) -> VoxelToWorldIndex:
    """Rename the unit without scaling, also in the spaces that had the same mistaken unit."""
    new = None if units is None else to_short_name(units) or None
    spaces = dict(index.spaces)
    for name, space in index.spaces.items():
        if space.frame.units == index.frame.units:
            spaces[name] = Space(space.matrix, replace(space.frame, units=new))
    return index.replace(frame=replace(index.frame, units=new), spaces=spaces)


def convert_units(index: VoxelToWorldIndex, units: str) -> VoxelToWorldIndex:
    if index.frame.units is None:
        raise ValueError("This array's unit is unknown. State it first, with affine.set_units.")
    ratio = length_ratio(index.frame.units, units)
    return apply_affine(index, make_scaling([ratio] * 3, 0), units=units)


def with_terms(index: VoxelToWorldIndex, terms: Mapping[str, str | None]) -> VoxelToWorldIndex:
    """Name the world's axes so that the given voxel axes, or world axes, get these terms."""
    if unknown := [name for name in terms if name not in (*VOXEL_DIMS, *WORLD_AXES)]:
        raise TypeError(f"set_orientation takes terms for k, j, i or z, y, x, not {unknown}.")
    changed: dict[str, str | None] = {}
    for name, term in terms.items():
        parse_world_terms({"z": term})
        axis, sign = (name, 1) if name in WORLD_AXES else _find_world_axis(index, name)
        if axis in changed:
            raise ValueError(f"{list(terms)} describes the world's {axis} twice; name it once.")
        changed[axis] = opposite(term) if term and sign < 0 else term
    new = _merge_terms(dict(zip(WORLD_AXES, index.frame.terms, strict=True)), changed)
    frame = WorldFrame(index.frame.units, new)
    index = index.replace(spaces=_rename_copies(index, new))
    # Uncertainty is mostly about left and right, so naming only another axis does not resolve it.
    unstated = [term for axis, term in zip(WORLD_AXES, new, strict=True) if axis not in changed]
    if not changed or {"left-to-right", "right-to-left"}.intersection(unstated):
        return index.replace(frame=frame.add_uncertainty(index.frame))
    spaces = {name: _resolve_uncertainty(space, frame) for name, space in index.spaces.items()}
    return index.replace(frame=frame, spaces=spaces)


def _rename_copies(index: VoxelToWorldIndex, terms: WorldTerms) -> dict[str, Space]:
    """Give the world's new terms to the spaces that only repeat it, such as a NIfTI's forms."""
    spaces = dict(index.spaces)
    for name, space in index.spaces.items():
        if space.frame == index.frame and is_same_affine(space.matrix, np.eye(4)):
            spaces[name] = replace(space, frame=replace(space.frame, terms=terms))
    return spaces


def move_voxels(index: VoxelToWorldIndex, terms: Mapping[str, str | None]) -> VoxelToWorldIndex:
    """Flip and swap the places of the voxels, so that their axes run as the terms say."""
    if unknown := [name for name in terms if name not in VOXEL_DIMS]:
        raise TypeError(f"With move_voxels, set_orientation takes only k, j and i, not {unknown}.")
    if index.voxel_to_world.ndim > 2:
        raise ValueError(f"move_voxels needs one grid, but this array has poses. {MAKE_REGULAR}")
    to_labels = make_scaling(*get_label_steps(index))
    shape = tuple(index.labels[dim].values.size for dim in VOXEL_DIMS)
    grid, world = Grid(shape, index.voxel_to_world @ to_labels), index.frame.terms
    now = zip(VOXEL_DIMS, find_arrangement(grid.index_to_world), strict=True)
    wanted = [terms.get(dim, heading.describe(world)) for dim, heading in now]
    for arrangement in ARRANGEMENTS:
        names = [(heading.describe(world), heading.describe(UNKNOWN)) for heading in arrangement]
        if all(term in (None, *both) for term, both in zip(wanted, names, strict=True)):
            moved = index.replace(
                rearrange(grid, arrangement).index_to_world @ np.linalg.inv(to_labels)
            )
            stated = {dim: term for dim, term in terms.items() if term is None or term in TERMS}
            return with_terms(moved, stated)
    raise ValueError(
        f"k, j and i cannot run {wanted} in a world whose z, y, x run {world}. Give each its own "
        "axis of that world, as a term or as '+z', '-x' and so on."
    )


def _resolve_uncertainty(space: Space, world: WorldFrame) -> Space:
    """Clear a space's uncertainty if it puts each side of the body where the world does."""
    if not space.frame.evidence.doubts:
        return space
    try:
        expected = frame_to_frame(world, space.frame)
    except ValueError:
        return space
    difference = unit_columns(np.linalg.solve(expected, space.matrix))
    if (np.diagonal(difference, axis1=-2, axis2=-1) <= np.sqrt(0.5)).any():
        return space
    evidence = replace(space.frame.evidence, warnings=())
    return replace(space, frame=replace(space.frame, evidence=evidence))


def _merge_terms(old: dict[str, str | None], changed: dict[str, str | None]) -> WorldTerms:
    try:
        return parse_world_terms(old | changed)
    except ValueError:
        raise ValueError(
            f"Two axes would run along one anatomical axis: {old | changed}. "
            "Give the other one a new term too, or None."
        ) from None


def _find_world_axis(index: VoxelToWorldIndex, dim: str) -> tuple[str, float]:
    column = VOXEL_DIMS.index(dim)
    if not index.labels[dim].sense:
        raise ValueError(f"{dim} has no direction: its labels are shuffled. Use sortby.")
    found = set()
    for direction in get_pose_directions(index).reshape(-1, 3, 3):
        row = nearest_world_axes(direction)[column]
        found.add((WORLD_AXES[row], float(np.sign(direction[row, column]))))
    if len(found) != 1:
        raise ValueError(f"{dim} points differently in each pose. Give terms for z, y, x instead.")
    return found.pop()


def reindex_voxels(index: VoxelToWorldIndex) -> VoxelToWorldIndex:
    """Relabel k, j and i from 0 in steps of 1, keeping every voxel's world position."""
    steps, firsts = get_label_steps(index)
    labels = dict(index.labels)
    for dim in VOXEL_DIMS:
        old = labels[dim].values
        labels[dim] = AxisCoordinates(labels[dim].dims, np.arange(old.size).reshape(old.shape))
    return index.replace(index.voxel_to_world @ make_scaling(steps, firsts) + 0.0, labels)


def reindex_voxels_like(
    index: VoxelToWorldIndex, reference: VoxelToWorldIndex, atol: float | None
) -> VoxelToWorldIndex:
    moved = apply_affine(index, frame_to_frame(index.frame, reference.frame))
    tolerance = reference.tolerance if atol is None else atol
    if moved.sizes != reference.sizes:
        cause = f"its sizes are {moved.sizes}, not {reference.sizes}"
    elif (gap := _compute_max_distance(moved, reference)) > tolerance:
        cause = f"its voxels are up to {gap:.3g} from the reference's"
    else:
        frame = reference.frame.fill_from(index.frame)
        return reference.replace(frame=frame, spaces=moved.spaces)
    raise ValueError(f"This array is not on the reference's grid: {cause}. Use resample_like.")


def _compute_max_distance(first: VoxelToWorldIndex, second: VoxelToWorldIndex) -> float:
    mine, theirs = first.create_variables(), second.create_variables()
    if not first.sizes:
        return max(abs(float(mine[axis] - theirs[axis])) for axis in WORLD_AXES)
    return max(float(mine[axis].data.measure_distance(theirs[axis].data)) for axis in WORLD_AXES)


def compute_bounding_box(index: VoxelToWorldIndex) -> xr.DataArray:
    axes = [index.labels[dim] for dim in VOXEL_DIMS]
    if not all(axis.values.size for axis in axes):
        raise ValueError("This array has no voxels, so it has no bounds. Widen the selection.")
    ends = np.array([(axis.values.min(), axis.values.max()) for axis in axes]).T
    edges = ends + np.outer([-0.5, 0.5], [axis.pitch for axis in axes])
    affines = index.voxel_to_world
    reach = affines[..., np.newaxis, :3, :3] * edges[:, np.newaxis, :]
    sides = [end(reach, axis=-3).sum(axis=-1) + affines[..., :3, 3] for end in (np.min, np.max)]
    poses = {"pose": index.labels["pose"].values} if affines.ndim == 3 else {}
    coords = {**poses, "bound": ["min", "max"], "component": list(WORLD_AXES)}
    attrs = {"units": index.frame.units} if index.frame.units else {}
    return xr.DataArray(np.stack(sides, axis=-2), coords, tuple(coords), attrs=attrs)
