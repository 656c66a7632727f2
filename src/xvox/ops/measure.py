"""Make the table of an image's labelled regions.

This module pairs the two arrays, in the world and along time and channels, and names the results.
`tally` does the sums.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import dask.array
import numpy as np
import pandas as pd
import xarray as xr
from dask.base import compute
from numpy.typing import NDArray

from xvox.errors import warn
from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS, WORLD_AXES, Floats, transform_points
from xvox.geometry.grid import RectilinearGrid
from xvox.geometry.units import duration_ratio_if_known
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.meaning import LABEL_ATTRIBUTE, get_padding, is_labels, read_label_table
from xvox.model.points import describe_frame, free_names, get_other_coords
from xvox.model.properties import get_index
from xvox.model.vectors import express_in_world
from xvox.ops.resample import as_rectilinear, warp_as_ras
from xvox.ops.tally import Tally, list_labels, tally_regions
from xvox.ops.warp import Sampling

_STATISTICS = ("mean", "std", "min", "max")
_OWN_NAMES = (
    *("label", "name", "component", "bound"),
    *("count", "volume", "centroid", "bounds", *_STATISTICS, "nan_count"),
)


class RegionTable(xr.Dataset):
    """A Dataset whose data frame has one row for each region, and not one for each component."""

    __slots__ = ()

    def to_dataframe(self, dim_order: Sequence[Hashable] | None = None) -> pd.DataFrame:
        """Return a data frame with columns such as ``centroid_z`` and ``bounds_min_x``."""
        spread = [dim for dim in ("bound", "component") if dim not in (dim_order or ())]
        columns: dict[Hashable, xr.Variable] = {}
        for name, variable in self.data_vars.variables.items():
            dims = [dim for dim in spread if dim in variable.dims]
            for at in np.ndindex(*(self.sizes[dim] for dim in dims)):
                picks = dict(zip(dims, at, strict=True))
                suffix = "".join(f"_{self[dim].values[n]}" for dim, n in picks.items())
                columns[f"{name}{suffix}"] = variable.isel(picks)
        coords = self.drop_dims(spread, errors="ignore").coords
        flat = xr.Dataset(coords=coords).assign(columns)
        flat = flat if flat.dims else flat.expand_dims("label")
        table = flat.to_dataframe(dim_order or sorted(flat.dims, key=lambda dim: dim != "label"))
        table.attrs = dict(self.attrs)
        return table


def measure(image: xr.DataArray, labels: xr.DataArray) -> xr.Dataset:
    _check_types(image, labels)
    names = _get_names(labels)
    image, grid = as_rectilinear(image)
    labels, label_grid = as_rectilinear(labels)
    frame = get_index(image).frame.add_uncertainty(get_index(labels).frame)
    label_grid = label_grid.transform(frame_to_frame(get_index(labels).frame, frame))
    image = free_names(express_in_world(image), _OWN_NAMES)
    labels = _pair_dims(free_names(labels, _OWN_NAMES), image)
    label_dims = labels.dims[:-3]
    own_dims = [dim for dim in image.dims[:-3] if dim not in label_dims]
    values = image.variable.set_dims([*label_dims, *own_dims, *VOXEL_DIMS]).data

    placed, listed = labels.data, None
    if not _is_same_grid(label_grid, grid):
        _refuse_unplaced(labels, label_grid, image, grid)
        placed = warp_as_ras(labels.data, frame, label_grid, grid, Sampling("nearest", False, 0))
        listed = list_labels(labels.data)  # so that a label that no voxel falls in has its row too
    tallies = tally_regions(values, placed, grid, get_padding(image), len(label_dims))
    is_lazy = any(isinstance(array.data, dask.array.Array) for array in (image, labels))
    tallies, listed = compute(tallies, listed, **({} if is_lazy else {"scheduler": "threads"}))

    found = np.unique(np.concatenate([tally["label"] for tally in tallies]))
    rows = found if listed is None else listed
    if len(rows) and not len(found):
        warn(
            "No voxel of the image lies in a labelled region, so nothing is measured. Check that "
            "the two are in one space, with the right units: compare their vox.affine.bounding_box."
        )
    sums = _spread_over_rows(tallies, rows, labels.shape[:-3])
    variables = _describe_shapes(sums, label_dims, grid, frame)
    dims = (*label_dims, *own_dims, "label")
    order = [*(dim for dim in label_dims if dim not in image.dims), *image.dims[:-3], "label"]
    units = {"units": image.attrs["units"]} if "units" in image.attrs else {}
    for name, column in _describe_values(sums).items():
        attrs = units if name in _STATISTICS else {}
        variables[name] = xr.Variable(dims, column, attrs).transpose(*order)
    named = np.array([names.get(label, "") for label in rows.tolist()], object)
    coords: dict[Hashable, Any] = {"label": rows, "name": ("label", named)}
    coords |= {name: own for name, own in get_other_coords(labels).items() if own.dims}
    coords |= get_other_coords(image)
    coords |= {"component": list(WORLD_AXES), "bound": ["min", "max"]}
    return RegionTable(variables, coords, describe_frame(frame))


def _check_types(image: xr.DataArray, labels: object) -> None:
    if not isinstance(labels, xr.DataArray):
        raise TypeError(
            f"labels must be a VoxelData array, not {type(labels).__name__}. If they are on the "
            "image's grid, pass image.copy(data=labels)."
        )
    if labels.dtype.kind not in "biuf":
        raise TypeError(f"labels must be whole numbers or bool, not {labels.dtype}.")
    if image.dtype.kind not in "biuf":
        remedy = "Measure abs(da), da.real or da.imag." if image.dtype.kind == "c" else ""
        raise TypeError(f"measure needs real numbers, not {image.dtype}. {remedy}".strip())


def _get_names(labels: xr.DataArray) -> dict[int, str]:
    stated = read_label_table(labels.attrs.get(LABEL_ATTRIBUTE), "properties", "name")
    names = {label: str(name) for label, name in stated if name is not None}
    # xarray copies the attribute onto ``atlas > 0``, whose 1 is not the atlas's 1.
    return names if names and is_labels(labels) else {}


def _pair_dims(labels: xr.DataArray, image: xr.DataArray) -> xr.DataArray:
    """Drop the dimensions in which the labels have one volume, and check those that both have."""
    labels = labels.squeeze([dim for dim in labels.dims[:-3] if labels.sizes[dim] == 1], drop=True)
    for dim in (dim for dim in labels.dims[:-3] if dim in (*image.dims, *image.coords)):
        if labels.sizes[dim] != (size := image.sizes.get(dim, 1)):
            raise ValueError(
                f"The labels have {labels.sizes[dim]} volumes along {dim}, and the image has "
                f"{size}. Select one volume of the labels, or the same ones of both."
            )
        if dim in labels.coords and dim in image.coords and not _agree(labels[dim], image[dim]):
            raise ValueError(
                f"The labels and the image differ in their {dim}. Select the same in both or, to "
                f"pair the volumes in order, pass labels.drop_vars({dim!r})."
            )
    return labels


def _agree(first: xr.DataArray, second: xr.DataArray) -> bool:
    if not {first.dtype.kind, second.dtype.kind} <= set("iuf"):
        return bool(np.array_equal(first, second))
    ratio = duration_ratio_if_known(first.attrs.get("units"), second.attrs.get("units"))
    tolerance = 0.01 * np.abs(np.diff(second.values.astype(float))).min()  # headers round times
    return bool(np.allclose(first.values * ratio, second.values, rtol=0, atol=tolerance))


def _is_same_grid(first: RectilinearGrid, second: RectilinearGrid) -> bool:
    if first.shape != second.shape:
        return False
    to_voxels = np.linalg.inv(second.to_world)
    corners = [transform_points(to_voxels, grid.corners) for grid in (first, second)]
    pairs = [corners, *zip(first.positions, second.positions, strict=True)]
    return all(np.abs(mine - theirs).max() <= SAME_PLACE for mine, theirs in pairs)


def _refuse_unplaced(
    labels: xr.DataArray, label_grid: RectilinearGrid, image: xr.DataArray, grid: RectilinearGrid
) -> None:
    """Tools often save a segmentation without its image's voxel size, which would misplace it."""
    if label_grid.shape != grid.shape:
        return
    for role, index in (("labels have", get_index(labels)), ("image has", get_index(image))):
        if not index.frame.units and np.array_equal(index.voxel_to_world, np.eye(4)):
            raise ValueError(
                f"The image and the labels have one shape, but the {role} no voxel size or unit. "
                "If they are the same voxels, give both the same grid: open them with spacing= "
                "and units=, or use a.copy(data=b.data) for b's values on a's grid."
            )


def _spread_over_rows(tallies: Sequence[Tally], rows: NDArray[Any], shape: Sequence[int]) -> Tally:
    """Stack the tallies into ``shape``, with an entry for every row. Missing extremes are NaN."""
    places = [rows.searchsorted(tally["label"]) for tally in tallies]
    sums = {}
    for name, first in tallies[0].items():
        fill = np.nan if name in ("low", "high", "min", "max") else 0
        stack = np.full((len(tallies), *first.shape[:-1], len(rows)), fill, first.dtype)
        for volume, tally, place in zip(stack, tallies, places, strict=True):
            volume[..., place] = tally[name]
        sums[name] = stack.reshape(*shape, *stack.shape[1:])
    return sums


@np.errstate(invalid="ignore")
def _describe_shapes(
    sums: Tally, dims: Sequence[Hashable], grid: RectilinearGrid, frame: WorldFrame
) -> dict[Hashable, xr.Variable]:
    dims, attrs = (*dims, "label"), describe_frame(frame)
    centres = np.moveaxis(sums["moment"], -2, -1) / sums["volume"][..., np.newaxis]
    bounds = np.moveaxis(np.stack([sums["low"], sums["high"]], -3), -1, -3)
    volume = sums["volume"] * _measure_voxel(grid.to_world)
    return {
        "count": xr.Variable(dims, sums["count"]),
        "volume": xr.Variable(dims, volume, {"units": f"{frame.units}^3"} if frame.units else {}),
        "centroid": xr.Variable(
            (*dims, "component"), transform_points(grid.to_world, centres), attrs
        ),
        "bounds": xr.Variable((*dims, "bound", "component"), bounds, attrs),
    }


def _measure_voxel(to_world: Floats) -> float:
    """Return a voxel's volume. `numpy.linalg.det` would give 7.999999999999998 for 2 mm."""
    k, j, i = to_world[:3, :3].T
    return abs(float(k @ np.cross(j, i)))


@np.errstate(invalid="ignore")
def _describe_values(sums: Tally) -> Tally:
    mean, std = sums["total"] / sums["weight"], np.sqrt(sums["squares"] / sums["weight"])
    return {"mean": mean, "std": std} | {name: sums[name] for name in ("min", "max", "nan_count")}
