"""Crop and reorient arrays. Neither operation changes a voxel's value or world position."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, make_scaling
from xvox.model.affine_ops import Orientation, compute_bounding_box
from xvox.model.assemble import get_geometry, to_canonical, with_axes_from, with_index
from xvox.model.indexing import AxisCoordinates, find_enclosing_block, parse_world_box
from xvox.model.properties import get_index, get_orientation
from xvox.orientation.vocabulary import opposite, parse_world_terms


def crop(array: xr.DataArray, spans: Mapping[str, Any]) -> xr.DataArray:
    index = get_geometry(array)
    given = {axis: span for axis, span in spans.items() if span is not None}
    positions = find_enclosing_block(index.labels, index.voxel_to_world, parse_world_box(given))
    if positions is None:
        edges = compute_bounding_box(index).values.reshape(-1, 3)
        ends = zip(WORLD_AXES, edges.min(axis=0), edges.max(axis=0), strict=True)
        extent = ", ".join(f"{axis} {low:g} to {high:g}" for axis, low, high in ends)
        raise ValueError(f"No voxel centre is in the box {given}. The array spans {extent}.")
    return with_index(array.isel(positions), index.isel(positions))


def reorient(array: xr.DataArray, orientation: Orientation) -> xr.DataArray:
    array = to_canonical(array)
    current = get_orientation(array)
    wanted = _parse_voxel_terms(orientation)
    sources = {new: _find_axis(term, current) for new, term in wanted.items()}
    spare = iter(dim for dim in VOXEL_DIMS if dim not in sources.values())
    sources = {new: sources.get(new) or next(spare) for new in VOXEL_DIMS}
    flipped = [sources[new] for new, term in wanted.items() if current[sources[new]] != term]
    array = array.isel(dict.fromkeys(flipped, slice(None, None, -1)))
    index = get_index(array)
    labels = dict(index.labels)
    signs, shifts = np.ones(3), np.zeros(3)
    # Renumber each axis whose labels descend, and make up for that in the affine.
    for axis, (new, old) in enumerate(sources.items()):
        values = index.labels[old].values
        if index.labels[old].sense < 0 or (len(values) == 1 and old in flipped):
            signs[axis], shifts[axis] = -1, values[0] + values[-1]
        labels[new] = AxisCoordinates.along(new, shifts[axis] + signs[axis] * values)
    columns = [*(VOXEL_DIMS.index(old) for old in sources.values()), 3]
    affines = index.voxel_to_world[..., columns] @ make_scaling(signs, shifts) + 0.0
    return with_axes_from(array, list(sources.values()), index.replace(affines, labels))


def _parse_voxel_terms(orientation: Orientation) -> dict[str, str]:
    """Return the wanted term of each voxel axis. A code's letters describe i, j and k."""
    if not isinstance(orientation, str):
        if not isinstance(orientation, Mapping) or not orientation.keys() <= set(VOXEL_DIMS):
            raise ValueError(f"Give a code such as 'RAS', or terms for k, j, i: {orientation!r}.")
        orientation = {WORLD_AXES[VOXEL_DIMS.index(dim)]: orientation[dim] for dim in orientation}
    terms = zip(VOXEL_DIMS, parse_world_terms(orientation), strict=True)
    return {dim: term for dim, term in terms if term}


def _find_axis(term: str, current: Mapping[str, str]) -> str:
    for dim, current_term in current.items():
        if current_term in (term, opposite(term)):
            return dim
    raise ValueError(
        f"No axis of this array is known to run {term} or the opposite way; it has "
        f"{current or 'no terms'}. State its anatomy first, with da.vox.set_orientation."
    )
