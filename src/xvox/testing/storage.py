"""Store an array another way without changing the physical image, and describe the change."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, make_scaling
from xvox.model.affine_ops import apply_affine, convert_units
from xvox.model.assemble import get_geometry, to_canonical, with_axes_from
from xvox.model.comparison import join_and
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.properties import get_index
from xvox.model.vectors import transform_directions
from xvox.orientation.vocabulary import parse_world_terms, to_pair

Orientation = str | Mapping[str, str | None] | None
Chunks = int | str | tuple[Any, ...] | Mapping[Any, Any] | None  # as xarray's `chunk` takes them


@dataclass(frozen=True)
class Storage:
    """One drawn set of the arguments of ``strategies.restorages``. None means no change."""

    order: Sequence[str] | None
    flips: Sequence[str] | None
    labels: tuple[int, int] | None
    units: str | None
    orientation: Orientation
    chunks: Chunks

    def __post_init__(self) -> None:
        if sorted(self.order or VOXEL_DIMS) != sorted(VOXEL_DIMS):
            raise ValueError(f"order must name each of k, j and i once, not {self.order!r}.")
        if not set(self.flips or ()) <= set(VOXEL_DIMS):
            raise ValueError(f"flips must be some of k, j and i, not {self.flips!r}.")

    def apply(self, array: xr.DataArray) -> xr.DataArray:
        array = restore_grid_dims(array)
        order, flips = tuple(self.order or VOXEL_DIMS), tuple(self.flips or ())
        index = self._change_frame(self._rearrange(get_geometry(array), order, flips))
        reverse = dict.fromkeys(flips, slice(None, None, -1))
        stored = with_axes_from(turn_to_frame(array, index.frame).isel(reverse), order, index)
        if self.chunks is None:
            return stored
        if self.chunks is False:
            return stored.compute()
        # Chunk only the values, so that coordinates stay in memory.
        return stored.copy(deep=False, data=stored.variable.chunk(self.chunks).data)

    def _rearrange(
        self, index: VoxelToWorldIndex, order: tuple[str, ...], flips: tuple[str, ...]
    ) -> VoxelToWorldIndex:
        labels = dict(index.labels)
        scales, shifts = [], []
        for new, old in zip(VOXEL_DIMS, order, strict=True):
            own = index.labels[old]
            sign = -1 if old in flips else 1
            values = own.values[::sign]
            pitch = own.pitch * (own.sense or 1)
            start, step = self.labels or (own.values[0], pitch)
            labels[new] = make_labels(new, (values - values[0]) // (sign * pitch), start, step)
            # A single plane is one label thick, whatever the step.
            scales.append(sign * pitch / step if len(values) > 1 else sign)
            shifts.append(values[0] - scales[-1] * start)
        columns = [*map(VOXEL_DIMS.index, order), 3]
        matrices = index.voxel_to_world[..., columns] @ make_scaling(scales, shifts) + 0.0
        return index.replace(matrices, labels)

    def _change_frame(self, index: VoxelToWorldIndex) -> VoxelToWorldIndex:
        if self.units is not None:
            index = convert_units(index, self.units)
        if self.orientation is None:
            return index
        own, terms = index.frame.terms, parse_world_terms(self.orientation)
        if {to_pair(str(term)) for term in own} != {to_pair(str(term)) for term in terms}:
            raise ValueError(
                f"A world whose z, y, x run {own} cannot be restated as {self.orientation!r}. "
                "Pass orientation=None, or state the array's anatomy with da.vox.set_orientation."
            )
        matrix = frame_to_frame(index.frame, WorldFrame(index.frame.units, terms))
        return apply_affine(index, matrix, self.orientation)

    @property
    def is_change(self) -> bool:
        return any(self._list_changes())

    def list_simplifications(self, fixed: Sequence[str]) -> Iterator[Callable[..., "Storage"]]:
        """Yield functions that each undo one change, except in the parts named in ``fixed``."""
        for part in ("chunks", "labels", "units", "orientation", "order"):
            value = getattr(self, part)
            is_plain = value is None or (part == "order" and tuple(value) == VOXEL_DIMS)
            if not is_plain and part not in fixed:
                yield partial(replace, **{part: None})
        for dim in () if "flips" in fixed else self.flips or ():
            yield partial(Storage._without_flip, dim=dim)

    def _without_flip(self, dim: str) -> "Storage":
        return replace(self, flips=[other for other in self.flips or () if other != dim])

    def __str__(self) -> str:
        return join_and(list(self._list_changes()) or ["no change at all"])

    def _list_changes(self) -> Iterator[str]:
        if self.flips:
            yield f"{join_and(self.flips)} reversed"
        if self.order and tuple(self.order) != VOXEL_DIMS:
            yield f"its axes in the order {', '.join(self.order)}"
        if self.labels:
            yield "labels from {} in steps of {}".format(*self.labels)
        if self.units:
            yield f"its world in {self.units}"
        if self.orientation:
            yield f"its world as {self.orientation}"
        if self.chunks is not None:
            yield "its values in NumPy" if self.chunks is False else f"dask chunks {self.chunks}"


def turn_to_frame(array: xr.DataArray, frame: WorldFrame) -> xr.DataArray:
    """Return the array with its vectors and gradients in ``frame``, and its geometry as it was."""
    linear = frame_to_frame(get_index(array).frame, frame)[:3, :3]
    return transform_directions(array, linear, float(np.abs(linear).max()))


def restore_grid_dims(array: xr.DataArray) -> xr.DataArray:
    """Restore a k, j or i that a scalar selection has dropped. Return other arrays as they are."""
    indexed = get_index(array).sizes.keys()
    return array if indexed == {*VOXEL_DIMS, *{"pose"} & set(array.dims)} else to_canonical(array)


def make_labels(dim: str, counts: NDArray[Any], start: int, step: int) -> AxisCoordinates:
    if not all(isinstance(n, int | np.integer) for n in (start, step)) or not step:
        raise ValueError(
            f"labels must be an integer start and a nonzero step, not {(start, step)}."
        )
    return AxisCoordinates.along(dim, start + step * counts)
