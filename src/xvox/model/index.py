"""The xarray index that keeps every voxel in its place."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import xarray as xr
from xarray.core.indexing import IndexSelResult

from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, column_norms
from xvox.model.coordinates import WorldCoordinate, WorldVariable
from xvox.model.frame import WorldFrame
from xvox.model.labels import Labels
from xvox.model.lookup import find_positions

# Two grids are the same if no voxel differs by more than this part of the finest spacing.
SAME_PLACE = 1e-3


class VoxelToWorldIndex(xr.Index):
    """Derives lazy z, y, x from the labels k, j, i, through one affine per pose.

    It owns k, j, i and pose as well as z, y, x, so xarray refuses to relabel or reindex voxels
    behind its back. It never changes; every selection makes a new one.
    """

    def __init__(
        self,
        affines: Floats,
        labels: Mapping[str, Labels],
        frame: WorldFrame,
        pose_rows: Labels | None = None,
    ) -> None:
        """``pose_rows`` says which matrix of a stack of ``affines`` each pose now has."""
        if affines.ndim == 3 and pose_rows is None:
            pose_rows = Labels.along("pose", range(len(affines)))
        self._affines, self._pose_rows = affines, pose_rows
        self.labels, self.frame = dict(labels), frame

    @property
    def voxel_to_world(self) -> Floats:
        """A (4, 4) matrix, or one per pose while there is a pose dimension."""
        return self._affines if self._pose_rows is None else self._affines[self._pose_rows.values]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return {
            dim: size
            for labels in self.labels.values()
            for dim, size in zip(labels.dims, labels.values.shape, strict=True)
        }

    def with_labels(self, changed: Mapping[str, Labels]) -> Self:
        return type(self)(self._affines, {**self.labels, **changed}, self.frame, self._pose_rows)

    def to_coordinates(self) -> xr.Coordinates:
        return xr.Coordinates.from_xindex(self)

    def create_variables(
        self, variables: Mapping[Any, xr.Variable] | None = None
    ) -> dict[Hashable, xr.Variable]:
        created: dict[Hashable, xr.Variable] = {
            name: labels.to_variable() for name, labels in self.labels.items()
        }
        created.update(self._world_variables())
        if variables is None:
            return created
        for name, old in variables.items():
            created[name].attrs = old.attrs
        return {name: created[name] for name in variables}

    def _world_variables(self) -> dict[Hashable, xr.Variable]:
        sizes = self.sizes
        dims, shape = tuple(sizes), tuple(sizes.values())
        voxels = [self.labels[dim].spread_over(dims) for dim in VOXEL_DIMS]
        if self._pose_rows is None:
            affines = self._affines[(np.newaxis,) * len(dims)]
        else:
            affines = self._affines[self._pose_rows.spread_over(dims)]
        attrs = {} if self.frame.units is None else {"units": self.frame.units}
        variables: dict[Hashable, xr.Variable] = {}
        for row, name in enumerate(WORLD_AXES):
            addends = [affines[..., row, 3]]
            addends += [affines[..., row, column] * voxels[column] for column in range(3)]
            values = WorldCoordinate(addends, shape)
            variables[name] = WorldVariable(dims, values if dims else np.asarray(values), attrs)
        return variables

    def isel(self, indexers: Mapping[Any, Any]) -> "VoxelToWorldIndex":
        labels = {name: old.isel(indexers) for name, old in self.labels.items()}
        rows = None if self._pose_rows is None else self._pose_rows.isel(indexers)
        return VoxelToWorldIndex(self._affines, labels, self.frame, rows)

    def roll(self, shifts: Mapping[Any, int]) -> Self:
        labels = {name: old.roll(shifts) for name, old in self.labels.items()}
        rows = None if self._pose_rows is None else self._pose_rows.roll(shifts)
        return type(self)(self._affines, labels, self.frame, rows)

    def sel(
        self, labels: dict[Any, Any], method: str | None = None, tolerance: Any = None
    ) -> IndexSelResult:
        found = find_positions(self.labels, self.voxel_to_world, labels, method, tolerance)
        return IndexSelResult(found)

    def equals(self, other: xr.Index, *, exclude: frozenset[Hashable] | None = None) -> bool:
        return isinstance(other, VoxelToWorldIndex) and self._difference(other, exclude) is None

    def _difference(
        self, other: "VoxelToWorldIndex", exclude: frozenset[Hashable] | None = None
    ) -> str | None:
        """What keeps two indexes from being one grid, ignoring the dimensions ``exclude``."""
        skipped = exclude or frozenset()
        if self.frame.units != other.frame.units:
            return f"their units are {self.frame.units!r} and {other.frame.units!r}"
        if self.frame.terms != other.frame.terms:
            return f"their z, y, x run {self.frame.terms} and {other.frame.terms}"
        if self.labels.keys() != other.labels.keys():
            return "only one of them has poses"
        for name, labels in self.labels.items():
            if skipped.isdisjoint(labels.dims) and not labels.same_as(other.labels[name]):
                return f"their {name} labels differ"
        if "pose" not in skipped and not self._places_voxels_like(other):
            return "their voxel-to-world affines differ"
        return None

    def _places_voxels_like(self, other: "VoxelToWorldIndex") -> bool:
        mine, theirs = self.voxel_to_world, other.voxel_to_world
        if mine is theirs or not mine.size:
            return True
        reach = [np.abs(self.labels[dim].values).max(initial=1) for dim in VOXEL_DIMS]
        drift = np.abs(mine - theirs)[..., :3, :] @ [*reach, 1]
        return bool(drift.max() <= SAME_PLACE * column_norms(mine).min())

    def join(self, other: Self, how: str = "inner") -> NoReturn:
        raise ValueError(
            f"These arrays are not on the same grid: {self._difference(other)}. "
            "Bring them onto one grid first, or combine their .data if you mean positions."
        )

    def reindex_like(self, other: Self, **_: Any) -> dict[Hashable, Any]:
        return {} if self.equals(other) else self.join(other)

    @classmethod
    def concat(
        cls,
        indexes: Sequence[Self],
        dim: Hashable,
        positions: Iterable[Iterable[int]] | None = None,
    ) -> NoReturn:
        raise ValueError(f"Arrays cannot be concatenated along {dim!r}, which places voxels.")

    def rename(self, name_dict: Mapping[Any, Hashable], dims_dict: Mapping[Any, Hashable]) -> Self:
        mine = {*self.labels, *WORLD_AXES, *self.sizes}
        if renamed := [name for name in {**name_dict, **dims_dict} if name in mine]:
            raise ValueError(
                f"Cannot rename {renamed}: the geometry needs these names. To give it up, "
                f"call drop_indexes({[*self.labels, *WORLD_AXES]}) first."
            )
        return self

    def to_pandas_index(self) -> NoReturn:
        raise TypeError(
            "This operation needs pandas indexes, which a VoxelData array does not have on "
            "k, j, i. Select with isel or sel, or give up the geometry first with "
            f"drop_vars({[*self.labels, *WORLD_AXES]})."
        )

    def _copy(self, deep: bool = True, memo: dict[int, Any] | None = None) -> Self:
        return super()._copy(deep=False)

    def __repr__(self) -> str:
        return (
            f"VoxelToWorldIndex(units={self.frame.units!r}, zyx={self.frame.terms})\n"
            f"{np.array2string(self.voxel_to_world, precision=4, suppress_small=True)}"
        )
