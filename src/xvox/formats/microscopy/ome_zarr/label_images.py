"""Prepare the label images to save with an image: the user's, and its store's, cut to match."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.errors import warn
from xvox.formats.base import ImageDescriptor
from xvox.formats.extension import KEY
from xvox.formats.microscopy.ome_zarr.group import list_label_names, read_group
from xvox.formats.microscopy.ome_zarr.provenance import FOREIGN_ATTRIBUTE, OpenedImage, StoreRegion
from xvox.formats.microscopy.ome_zarr.reader import read_image, read_stamp
from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS, Floats, transform_points, unit_columns
from xvox.geometry.grid import UNIT_CUBE_CORNERS, Grid
from xvox.model.affine_ops import apply_affine
from xvox.model.assemble import (
    assemble,
    make_regular_index,
    to_canonical,
    with_axes_from,
    with_index,
)
from xvox.model.frame import Space, frame_to_frame
from xvox.model.meaning import LABEL_ATTRIBUTE, mark_labels
from xvox.model.properties import get_grid, get_index
from xvox.multiscale.dask_array import is_stored, make_stored_array
from xvox.multiscale.sampling import is_whole
from xvox.orientation.vocabulary import nearest_world_axes
from xvox.storage.target import is_windows_device


def list_labels(image: xr.DataArray, store: OpenedImage) -> list[str]:
    """Return the names of the label images in the image's store."""
    with _skip_unreadable(image, f"Any label image of {store.group.location}"):
        return list_label_names(store.group) if store.label_names is None else store.label_names
    return []


@contextlib.contextmanager
def _skip_unreadable(image: xr.DataArray, what: str) -> Iterator[None]:
    """Warn of lost or damaged labels. Other read errors are raised unless the image is loaded."""
    try:
        yield
    except (OSError, ValueError) as error:
        if image.chunks is not None and not isinstance(error, FileNotFoundError | ValueError):
            raise
        cause = str(error).partition(". ")[0].rstrip(".")
        warn(f"{what} is left out: {cause}. Pass it in labels=, or labels={{}} to save none.")


def follow_labels(
    image: xr.DataArray, trace: StoreRegion, names: Iterable[str]
) -> dict[str, xr.DataArray]:
    """Return the label images of the image's store with these names, cut as the image is."""
    followed = {}
    for name in names:
        with _skip_unreadable(image, f"The label image {name!r} of {trace.store.group.location}"):
            if (label := _follow_label(image, trace, name)).size:
                followed[name.strip("/")] = label
    return followed


def _follow_label(image: xr.DataArray, trace: StoreRegion, name: str) -> xr.DataArray:
    store = trace.store
    if trace.to_level is None:
        raise ValueError("the image was moved or rearranged, and also loaded")
    found = _read_label(store, name)
    to_store = frame_to_frame(found.frame, store.frame)
    from_world = np.linalg.solve(trace.level.index_to_world, to_store)
    label = _open_matching_level(found, from_world)
    label = _crop(label, from_world @ get_grid(label).index_to_world, image, trace)
    if not label.size:
        return label
    label = _select_others(label, image, trace)
    # Apply to the label image any affine that was applied to the image.
    moved = get_grid(image).index_to_world @ np.linalg.solve(trace.to_level, from_world)
    is_unmoved = np.allclose(moved, np.eye(4), rtol=0, atol=1e-9)
    index = get_index(label) if is_unmoved else apply_affine(get_index(label), moved)
    own = get_index(image)
    # The user may have resolved the image's uncertainty, but not any that only the labels have.
    shared = {finding.code for finding in store.frame.evidence.doubts}
    extra = [finding for finding in found.frame.evidence.doubts if finding.code not in shared]
    frame = own.frame
    if is_unmoved and not any(store.frame.terms) and not any(frame.terms):
        frame = replace(frame, terms=found.frame.terms)
    frame = replace(frame, evidence=frame.evidence.with_doubts(extra))
    return with_index(label, index.replace(frame=frame, spaces={**index.spaces, **own.spaces}))


def _read_label(store: OpenedImage, name: str) -> ImageDescriptor:
    location = store.group.location
    if (current := read_group(location)) is None:
        raise FileNotFoundError("the store is gone")
    # Compare as text, since NaN is unequal to itself.
    is_edited = str(current.ome.get("multiscales")) != str(store.group.ome.get("multiscales"))
    if is_edited or read_stamp(current) != store.stamp:
        raise ValueError("the store has changed since it was opened")
    group = read_group(location.child(f"labels/{name}"))
    if group is None or not group.ome.get("multiscales"):
        raise FileNotFoundError("it is listed, but is not there")
    if KEY in store.group.attributes and not store.group.is_complete:
        group = replace(group, is_complete=False)  # The image was opened with fill_missing.
    return read_image(group, group.location, group.location.name)


def _open_matching_level(found: ImageDescriptor, to_level: Floats) -> xr.DataArray:
    """Return the coarsest level whose voxels are no larger than the image's, or the finest."""
    levels = found.pyramid.levels
    sizes = [Grid((), to_level @ level.index_to_world).spacing for level in levels]
    limit = np.maximum(sizes[0], 1) * 1.01
    number = max(
        (n for n in range(len(levels)) if (sizes[n] <= limit).all()),
        key=lambda n: float(sizes[n].prod()),
    )
    data = make_stored_array(replace(found.pyramid, levels=levels[number:]))
    index = make_regular_index(
        data.shape[-3:], levels[number].index_to_world, found.frame, found.spaces
    )
    coords = {
        name: coordinate
        for name, coordinate in found.coords.items()
        if not number or set(coordinate.dims).isdisjoint(VOXEL_DIMS)
    }
    array = assemble(xr.Variable(found.dims, data), index, coords, found.name, found.attrs)
    return mark_labels(to_canonical(array))


def _crop(
    label: xr.DataArray, to_level: Floats, image: xr.DataArray, trace: StoreRegion
) -> xr.DataArray:
    """Cut labels on the image's grid as the image was cut, and others to the voxels it overlaps."""
    assert trace.to_level is not None
    shape = trace.level.shape
    steps = np.abs(trace.to_level[:3, :3]).sum(axis=1).astype(int)
    ends = transform_points(trace.to_level, np.outer([0, 1], np.subtract(image.shape[-3:], 1)))
    first, last = np.sort(ends, axis=0).round().astype(int)
    own = Grid(label.shape[-3:], to_level)
    if own.shape == shape and np.allclose(own.corners, Grid(shape, np.eye(4)).corners, 0, 0.01):
        cuts = map(slice, first.tolist(), (last + 1).tolist(), steps.tolist())
        return label.isel(dict(zip(VOXEL_DIMS, cuts, strict=True)))
    # On a side where the image was not cut, keep any labels that extend beyond it.
    low = np.where(first >= steps, first - steps / 2, own.corners.min(axis=0))
    high = np.where(last + steps < shape, last + steps / 2, own.corners.max(axis=0))
    if (low >= high).any() and 1 not in own.shape:
        return label.isel(k=slice(0))
    box = transform_points(np.linalg.inv(own.edge_to_world), low + UNIT_CUBE_CORNERS * (high - low))
    starts, stops = np.floor(box.min(axis=0) + SAME_PLACE), np.ceil(box.max(axis=0) - SAME_PLACE)
    # A single plane of labels may apply to every plane of the image, so it is never cut.
    return label.isel(
        {
            dim: slice(max(int(start), 0), max(int(stop), 0))
            for dim, size, start, stop in zip(VOXEL_DIMS, own.shape, starts, stops, strict=True)
            if size > 1
        }
    )


def _select_others(label: xr.DataArray, image: xr.DataArray, trace: StoreRegion) -> xr.DataArray:
    """Select the image's times and channels. A single one in the labels applies to them all."""
    for dim in map(str, label.dims[:-3]):
        is_gone = dim in trace.picks and dim not in image.dims
        if label.sizes[dim] == trace.store.sizes.get(dim):
            if (picks := trace.picks[dim]) is not None:
                label = label.isel({dim: picks})
            elif label.sizes[dim] > 1:
                raise ValueError(f"the part of its {dim} that matches the image is unknown")
            if dim == "time" and label.sizes[dim] == image.sizes.get(dim):
                label = label.assign_coords(time=image.coords["time"].variable)
        if is_gone and label.sizes[dim] == 1:
            label = label.isel({dim: 0})
    return label


def arrange_like(label: xr.DataArray, image: xr.DataArray) -> xr.DataArray:
    """Return the labels in the image's world, and stored along its axes, as other tools expect."""
    own, grid = get_index(label), get_grid(label)
    frame = get_index(image).frame
    matrix = frame_to_frame(own.frame, frame)
    to_image = np.linalg.solve(get_grid(image).index_to_world, matrix @ grid.index_to_world)
    columns = np.argsort(nearest_world_axes(unit_columns(to_image))).tolist()
    is_flipped = to_image[range(3), columns] < 0
    new_to_old = np.eye(4)[:, [*columns, 3]]
    for new, old in enumerate(columns):
        if is_flipped[new]:
            label = label.isel({VOXEL_DIMS[old]: slice(None, None, -1)})
            new_to_old[old, [new, 3]] = -1, grid.shape[old] - 1
    back = np.linalg.inv(matrix)
    spaces = {name: Space(space.matrix @ back, space.frame) for name, space in own.spaces.items()}
    index = make_regular_index(
        [grid.shape[old] for old in columns],
        matrix @ grid.index_to_world @ new_to_old + 0.0,
        frame.fill_from(own.frame),
        spaces,
    )
    return with_axes_from(label, [VOXEL_DIMS[old] for old in columns], index)


def require_portable_name(name: str) -> None:
    unfit = r'(?i)^$|^\.|[. ]$|^zarr\.json$|[/\\:*?"<>|\0-\x1f\ud800-\udfff]'
    is_plain = isinstance(name, str) and not re.search(unfit, name) and len(name.encode()) <= 255
    if not is_plain or is_windows_device(name):
        raise ValueError(
            f"{name!r} cannot name a label image's folder on every system. Choose a plain name, "
            f"and leave an inherited one out with labels={{{name!r}: None}}."
        )


def prepare_labels(label: xr.DataArray, name: str) -> xr.DataArray:
    """Return a user's array as a label image of integers, as OME-Zarr requires."""
    require_portable_name(name)
    if label.dtype.kind not in "biuf":
        raise TypeError(f"The labels {name!r} are {label.dtype}. Convert them to integers.")
    get_grid(label)  # This raises a helpful error for an array with poses.
    data = label.data
    attrs = dict(label.attrs)
    if LABEL_ATTRIBUTE not in attrs and not is_stored(data):
        # Labels computed from an image inherit its attributes, which do not describe them.
        attrs.pop(FOREIGN_ATTRIBUTE, None)
    if label.dtype.kind == "f" and label.chunks is None:
        data = _to_int32(data, name)
    elif label.dtype.kind == "f":
        data = data.map_blocks(_to_int32, name, meta=np.empty((0,) * label.ndim, np.int32))
    label = label.copy(deep=False, data=data)
    label.attrs = attrs
    return mark_labels(label)


def _to_int32(values: NDArray[Any], name: str) -> NDArray[np.int32]:
    if not is_whole(values := np.asarray(values)):
        raise ValueError(
            f"The labels {name!r} have fractions. Threshold a map, as in da > 3, or round labels "
            "that were scaled, with da.round()."
        )
    values = np.nan_to_num(values)
    if float(np.abs(values).max(initial=0)) >= 2**31:
        raise ValueError(f"The labels {name!r} exceed int32. Convert them with astype('int64').")
    return np.asarray(values, np.int32)
