"""The xarray index that keeps every voxel in its place."""

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS, WORLD_AXES, Floats, column_norms
from xvox.model import alignment
from xvox.model.coordinates import WorldCoordinate
from xvox.model.frame import Space, WorldFrame
from xvox.model.indexing import AxisCoordinates, find_positions
from xvox.model.variables import GRID_AXIS, GridAxis, WorldVariable


class VoxelToWorldIndex(xr.Index):
    """Derives lazy z, y, x from the labels k, j, i, through one affine per pose.

    It owns k, j, i and pose as well as z, y, x, so xarray refuses to relabel or reindex voxels
    behind its back. It never changes; every selection makes a new one. Build arrays with
    `create_voxeldata` and ask ``da.vox``: this class's own members are private.
    """

    def __init__(
        self,
        affines: Floats,
        labels: Mapping[str, AxisCoordinates],
        frame: WorldFrame,
        spaces: Mapping[str, Space] | None = None,
        pose_rows: AxisCoordinates | None = None,
    ) -> None:
        """``pose_rows`` says which matrix of each stack every pose now has."""
        if affines.ndim == 3 and pose_rows is None:
            pose_rows = AxisCoordinates.along("pose", range(len(affines)))
        self._affines, self._spaces, self.pose_rows = affines, spaces or {}, pose_rows
        self.labels, self.frame = dict(labels), frame

    @property
    def voxel_to_world(self) -> Floats:
        """A (4, 4) matrix, or one per pose while there is a pose dimension."""
        return self._affines if self.pose_rows is None else self._affines[self.pose_rows.values]

    @property
    def spaces(self) -> Mapping[str, Space]:
        if self.pose_rows is None:
            return self._spaces
        return {name: one.selected(self.pose_rows.values) for name, one in self._spaces.items()}

    @property
    def poses_before_selection(self) -> int:
        return 0 if self.pose_rows is None else len(self._affines)

    @property
    def sizes(self) -> dict[Hashable, int]:
        return {
            dim: size
            for labels in self.labels.values()
            for dim, size in zip(labels.dims, labels.values.shape, strict=True)
        }

    @cached_property
    def slack(self) -> float:
        """The distance within which two places count as one."""
        return SAME_PLACE * float(column_norms(self._affines).min(initial=np.inf))

    def with_labels(self, changed: Mapping[str, AxisCoordinates]) -> Self:
        labels = {**self.labels, **changed}
        return type(self)(self._affines, labels, self.frame, self._spaces, self.pose_rows)

    def replace(
        self,
        affines: Floats | None = None,
        labels: Mapping[str, AxisCoordinates] | None = None,
        frame: WorldFrame | None = None,
        spaces: Mapping[str, Space] | None = None,
    ) -> Self:
        """A new index for the poses now selected."""
        return type(self)(
            self.voxel_to_world if affines is None else affines,
            labels or self.labels,
            frame or self.frame,
            self.spaces if spaces is None else spaces,
        )

    def create_variables(
        self, variables: Mapping[Any, xr.Variable] | None = None
    ) -> dict[Hashable, xr.Variable]:
        sizes = self.sizes
        dims, shape = tuple(sizes), tuple(sizes.values())
        units = {} if self.frame.units is None else {"units": self.frame.units}
        affines = self.voxel_to_world
        created: dict[Hashable, xr.Variable] = {}
        for name, old in (variables or dict.fromkeys((*self.labels, *WORLD_AXES))).items():
            axis = GridAxis(name, affines, self.frame, "pose" in self.labels)
            if name in self.labels:
                created[name] = self.labels[name].to_variable(old, axis)
            else:
                lazy = WorldCoordinate(self, WORLD_AXES.index(name), shape)
                attrs = units if old is None else old.attrs
                created[name] = WorldVariable(
                    dims,
                    lazy if dims else np.asarray(lazy),
                    attrs,
                    {GRID_AXIS: axis},
                    fastpath=True,
                )
        return created

    def addends(self, row: int) -> list[Floats]:
        """Thin arrays whose broadcast sum is one world coordinate."""
        dims = tuple(self.sizes)
        if self.pose_rows is None:
            rows = self._affines[(*(np.newaxis,) * len(dims), row)]
        else:
            rows = self._affines[self.pose_rows.spread_over(dims), row]
        return [rows[..., 3]] + [
            rows[..., column] * self.labels[dim].spread_over(dims)
            for column, dim in enumerate(VOXEL_DIMS)
            if rows[..., column].any()
        ]

    def isel(self, indexers: Mapping[Any, Any]) -> "VoxelToWorldIndex":
        labels = {name: old.isel(indexers) for name, old in self.labels.items()}
        rows = None if self.pose_rows is None else self.pose_rows.isel(indexers)
        return VoxelToWorldIndex(self._affines, labels, self.frame, self._spaces, rows)

    def roll(self, shifts: Mapping[Any, int]) -> Self:
        labels = {name: old.roll(shifts) for name, old in self.labels.items()}
        rows = None if self.pose_rows is None else self.pose_rows.roll(shifts)
        return type(self)(self._affines, labels, self.frame, self._spaces, rows)

    def sel(
        self, labels: dict[Any, Any], method: str | None = None, tolerance: Any = None
    ) -> xr.IndexSelResult:
        found = find_positions(self.labels, self.voxel_to_world, labels, method, tolerance)
        return xr.IndexSelResult(found)

    def equals(self, other: xr.Index, *, exclude: frozenset[Hashable] | None = None) -> bool:
        """xarray passes ``exclude`` when it aligns, and not when it merges what it has aligned."""
        if not isinstance(other, VoxelToWorldIndex):
            return False
        if exclude is None:
            return alignment.can_merge(self, other)
        return alignment.are_aligned(self, other, exclude)

    def join(self, other: Self, how: str = "inner") -> "VoxelToWorldIndex":
        return alignment.join(self, other, how)

    def reindex_like(self, other: Self, **options: Any) -> dict[Hashable, Any]:
        return alignment.positions_of(other, self, **options)

    @classmethod
    def concat(
        cls,
        indexes: Sequence[Self],
        dim: Hashable,
        positions: Iterable[Iterable[int]] | None = None,
    ) -> "VoxelToWorldIndex":
        joined = alignment.concatenate(indexes, dim)
        if positions is None or dim not in joined.labels:
            return joined
        return joined.isel({dim: np.argsort(np.concatenate([list(one) for one in positions]))})

    def rename(self, name_dict: Mapping[Any, Hashable], dims_dict: Mapping[Any, Hashable]) -> Self:
        mine = {*self.labels, *WORLD_AXES, *self.sizes}
        if renamed := [name for name in {**name_dict, **dims_dict} if name in mine]:
            raise ValueError(
                f"Cannot rename {renamed}: the geometry needs these names. To give it up, "
                f"call drop_indexes({[*self.labels, *WORLD_AXES]}) first."
            )
        return self

    def to_pandas_index(self) -> "pd.Index[int]":
        # drop_sel, to_dataframe and others call get_index(key), which does not pass the key on.
        caller = sys._getframe(1)
        key = caller.f_locals.get("key") if caller.f_code.co_name == "get_index" else None
        if key in self.labels and self.labels[key].dims == (key,):
            return self.labels[key].pandas_index
        raise TypeError(
            "This operation needs pandas indexes, and z, y, x cannot be such. Do it on "
            f"da.drop_vars({[*self.labels, *WORLD_AXES]}), and put the result back in its place "
            "with result.vox.restore_geometry(da)."
        )

    def _copy(self, deep: bool = True, memo: dict[int, Any] | None = None) -> Self:
        return self

    def __dask_tokenize__(self) -> object:
        from dask.base import tokenize

        labels = {name: (one.dims, one.values) for name, one in self.labels.items()}
        spaces = {
            name: (one.matrix, one.frame.units, one.frame.terms)
            for name, one in self.spaces.items()
        }
        doubts = [found.code for found in self.frame.evidence.doubts]
        return tokenize(
            self.voxel_to_world, labels, self.frame.units, self.frame.terms, spaces, doubts
        )

    def __repr__(self) -> str:
        spaces = f", spaces={list(self._spaces)}" if self._spaces else ""
        return (
            f"VoxelToWorldIndex(units={self.frame.units!r}, zyx={self.frame.terms}{spaces})\n"
            f"{np.array2string(self.voxel_to_world, precision=4, suppress_small=True)}"
        )
