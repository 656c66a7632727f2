"""The labels of one voxel axis, or of the poses, as selections leave them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES
from xvox.model.variables import GRID_AXIS, GridAxis, LabelVariable

# The coordinates that a VoxelToWorldIndex may own.
GEOMETRY_NAMES = ("pose", *VOXEL_DIMS, *WORLD_AXES)


@dataclass(frozen=True, eq=False)
class AxisCoordinates:
    """1-D along its own dimension; 0-D after a scalar selection; any shape after a pointwise."""

    dims: tuple[Hashable, ...]
    values: NDArray[Any]

    @classmethod
    def along(cls, dim: Hashable, values: Any) -> "AxisCoordinates":
        return cls((dim,), np.array(values, dtype=np.int64).reshape(-1))

    def isel(self, indexers: Mapping[Any, Any]) -> "AxisCoordinates":
        mine = {dim: indexers[dim] for dim in self.dims if dim in indexers}
        if not mine:
            return self
        if len(self.dims) == 1 and isinstance(cut := mine[self.dims[0]], slice | int):
            if isinstance(cut, int):
                return AxisCoordinates((), self.values[cut, ...])
            part = AxisCoordinates(self.dims, self.values[cut])
            # Slicing a pandas index takes a fifth of the time of making one.
            part.__dict__["pandas_index"] = self.pandas_index[cut]
            return part
        picked = xr.Variable(self.dims, self.values).isel(mine)
        return AxisCoordinates(picked.dims, picked.values)

    def roll(self, shifts: Mapping[Any, int]) -> "AxisCoordinates":
        values = self.values
        for axis, dim in enumerate(self.dims):
            values = np.roll(values, shifts.get(dim, 0), axis)
        return AxisCoordinates(self.dims, values)

    def spread_over(self, dims: Sequence[Hashable]) -> NDArray[Any]:
        """The values with an axis for each of ``dims``, of length 1 where they do not vary."""
        order = [self.dims.index(dim) for dim in dims if dim in self.dims]
        new_axes = tuple(slice(None) if dim in self.dims else np.newaxis for dim in dims)
        return self.values.transpose(order)[(*new_axes, ...)]

    def same_as(self, other: "AxisCoordinates") -> bool:
        return self is other or (
            self.dims == other.dims and np.array_equal(self.values, other.values)
        )

    def _frozen_copy(self) -> NDArray[Any]:
        # So that writing into a coordinate cannot reach the index.
        values = self.values.copy()
        values.flags.writeable = False
        return values

    @cached_property
    def pandas_index(self) -> "pd.Index[int]":
        index: pd.Index[int] = pd.Index(self._frozen_copy(), name=self.dims[0], copy=False)
        return index

    def to_variable(self, old: xr.Variable | None, axis: GridAxis) -> xr.Variable:
        """With the attributes of ``old``; or that itself, if it already holds these labels."""
        attrs = None if old is None else old._attrs
        if len(self.dims) != 1:
            return xr.Variable(self.dims, self._frozen_copy(), attrs, fastpath=True)
        if isinstance(old, LabelVariable) and old._data.array is self.pandas_index:
            known = old.encoding.get(GRID_AXIS)
            if known and known.affines is axis.affines and known.frame is axis.frame:
                return old
        return LabelVariable(self.dims, self.pandas_index, attrs, {GRID_AXIS: axis}, fastpath=True)  # type: ignore[no-untyped-call]

    @property
    def step(self) -> int | None:
        """The constant difference between labels, or None. A single label has step 1."""
        if self.values.size < 2:
            return 1
        steps = np.diff(self.values.ravel())
        return int(steps[0]) if steps[0] and (steps == steps[0]).all() else None

    @property
    def pitch(self) -> int:
        """The width of a voxel in labels: the step of the even labels that these are part of."""
        return int(np.gcd.reduce(np.diff(self.values.ravel()))) or 1

    @cached_property
    def sense(self) -> int:
        """+1 if the labels ascend, -1 if they descend, 0 if they do neither."""
        steps = np.diff(self.values.ravel())
        return 1 if (steps > 0).all() else -1 if (steps < 0).all() else 0
