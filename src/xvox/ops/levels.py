"""List an array's levels: its file's if the values are unchanged, or else derived ones."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from xvox.geometry.affines import Floats, make_scaling
from xvox.geometry.grid import Grid
from xvox.model.assemble import assemble_like, make_regular_index, to_canonical
from xvox.model.meaning import choose_downsampling, get_padding
from xvox.model.properties import get_grid, get_index
from xvox.multiscale.chunks import BRICK
from xvox.multiscale.dask_array import StoredPyramid, is_stored, make_stored_array
from xvox.multiscale.downsample import halve
from xvox.multiscale.sampling import decide_lazily
from xvox.multiscale.source import Selection


def list_levels(array: xr.DataArray) -> list[xr.DataArray]:
    array = to_canonical(array)
    levels = list_stored_levels(array)
    if len(levels) == 1 and levels[0][1].choose_halving_factors(BRICK):
        method = decide_lazily(choose_downsampling, array, "U4")
        while factors := levels[-1][1].choose_halving_factors(BRICK):
            data, grid = levels[-1]
            coarse = halve(data, factors, method, get_padding(array))
            levels.append((coarse, grid.coarsen(factors)))
    return [array, *(place_on_grid(array, data, grid) for data, grid in levels[1:])]


def place_on_grid(array: xr.DataArray, data: Any, grid: Grid) -> xr.DataArray:
    """Return an array like ``array``, with other voxels on another grid."""
    old = get_index(array)
    index = make_regular_index(grid.shape, grid.index_to_world, old.frame, old.spaces)
    return assemble_like(array, data, index)


def list_stored_levels(array: xr.DataArray) -> list[tuple[Any, Grid]]:
    """Return the array's own data and grid, then the same region of each coarser stored level.

    Levels are placed relative to the array, so they follow whatever was done to its geometry.
    """
    data, grid = array.data, get_grid(array)
    levels = [(data, grid)]
    if is_stored(data):
        pyramid = data.pyramid
        for number, selection, position_to_fine in list_coarse_regions(pyramid, data.selection):
            token = f"{pyramid.token}+{number}"
            rest = replace(pyramid, levels=pyramid.levels[number:], token=token)
            coarse_grid = Grid(selection.shape[-3:], grid.index_to_world @ position_to_fine)
            levels.append((make_stored_array(rest, selection), coarse_grid))
    return levels


class Region(NamedTuple):
    """The part of level ``number`` under a selection, and its map to positions in the selection."""

    number: int
    selection: Selection
    position_to_fine: Floats


def list_coarse_regions(pyramid: StoredPyramid, selection: Selection) -> list[Region]:
    regions: list[Region] = []
    if _is_spatial_box(pyramid, selection):
        spacing = np.ones(3)
        for number in range(1, len(pyramid.levels)):
            region = _select_region(pyramid, selection, number)
            scales = np.abs(region.position_to_fine.diagonal()[:3])
            # A strided selection is already as coarse as the first levels.
            if (scales > spacing * 1.01).any():
                regions.append(region)
                spacing = scales
    return regions


def _is_spatial_box(pyramid: StoredPyramid, selection: Selection) -> bool:
    picks, axes = selection.picks, selection.axes
    spatial = range(len(picks))[-3:]
    shapes = [level.source.shape for level in pyramid.levels]
    return sorted(axes[-3:]) == list(spatial) and all(
        # A single plane has no direction, so a thicker one cannot be placed relative to it.
        isinstance(picks[axis], range)
        and (len(picks[axis]) > 1 or len({shape[axis] for shape in shapes}) == 1)
        for axis in spatial
    )


def _select_region(pyramid: StoredPyramid, selection: Selection, number: int) -> Region:
    level = pyramid.levels[number]
    coarse_to_fine = np.linalg.solve(pyramid.levels[0].index_to_world, level.index_to_world)
    picks = list(selection.picks)
    scales, shifts = [], []
    for axis in selection.axes[-3:]:
        row = axis - len(picks) + 3
        fine = picks[axis]
        assert isinstance(fine, range)
        fine = fine if len(fine) > 1 else range(fine[0], fine[0] + 1)
        scale, shift = coarse_to_fine[row, row], coarse_to_fine[row, 3]
        picks[axis] = coarse = _find_covering(fine, scale, shift, level.source.shape[axis])
        scales.append(coarse.step * scale / fine.step)
        shifts.append((coarse.start * scale + shift - fine.start) / fine.step)
    coarse_selection = replace(selection, source=level.source, picks=tuple(picks))
    return Region(number, coarse_selection, make_scaling(scales, shifts))


def _find_covering(fine: range, scale: float, shift: float, size: int) -> range:
    """Return the coarse voxels that hold the centres of ``fine``, in the same direction."""
    first, last = (
        min(max(math.floor((end - shift) / scale + 0.5 + 1e-6), 0), size - 1)
        for end in (fine[0], fine[-1])
    )
    step = math.ceil(abs(fine.step) / scale - 0.05) or 1
    return range(first, last + 1, step) if fine.step > 0 else range(first, last - 1, -step)
