"""The labels of one voxel axis, or of the poses, as selections leave them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray


class Labels(NamedTuple):
    """1-D along its own dimension; 0-D after a scalar selection; any shape after a pointwise."""

    dims: tuple[Hashable, ...]
    values: NDArray[Any]

    @classmethod
    def along(cls, dim: Hashable, values: Any) -> "Labels":
        return cls((dim,), np.array(values))

    def isel(self, indexers: Mapping[Any, Any]) -> "Labels":
        mine = {dim: indexers[dim] for dim in self.dims if dim in indexers}
        if not mine:
            return self
        if len(self.dims) == 1 and isinstance(cut := mine[self.dims[0]], slice):
            return Labels(self.dims, self.values[cut])
        picked = xr.Variable(self.dims, self.values).isel(mine)
        return Labels(picked.dims, picked.values)

    def roll(self, shifts: Mapping[Any, int]) -> "Labels":
        values = self.values
        for axis, dim in enumerate(self.dims):
            values = np.roll(values, shifts.get(dim, 0), axis)
        return Labels(self.dims, values)

    def spread_over(self, dims: Sequence[Hashable]) -> NDArray[Any]:
        """The values with an axis for each of ``dims``, of length 1 where they do not vary."""
        order = [self.dims.index(dim) for dim in dims if dim in self.dims]
        new_axes = tuple(slice(None) if dim in self.dims else np.newaxis for dim in dims)
        return self.values.transpose(order)[(*new_axes, ...)]

    def same_as(self, other: "Labels") -> bool:
        return self.dims == other.dims and np.array_equal(self.values, other.values)

    def to_variable(self) -> xr.Variable:
        # A copy, so that writing into a coordinate cannot reach the index.
        values = self.values.copy()
        values.flags.writeable = False
        return (xr.IndexVariable if len(self.dims) == 1 else xr.Variable)(self.dims, values)

    @property
    def step(self) -> int | None:
        """The constant difference between labels, or None. A single label has step 1."""
        if self.values.size < 2:
            return 1
        steps = np.diff(self.values.ravel())
        return int(steps[0]) if steps[0] and (steps == steps[0]).all() else None

    @property
    def sense(self) -> int:
        """+1 if the labels ascend, -1 if they descend, 0 if they do neither."""
        steps = np.diff(self.values.ravel())
        return 1 if (steps > 0).all() else -1 if (steps < 0).all() else 0
