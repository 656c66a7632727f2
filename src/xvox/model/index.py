"""The xarray index that holds an array's geometry, and the rules for aligning two such indexes.

xarray calls the index to select, align and concatenate, so voxels keep their world positions.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from xvox._compat.xarray import ImmutableIndex, find_requested_dim, is_exact_join, make_variable
from xvox.errors import warn
from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS, WORLD_AXES, Floats, column_norms
from xvox.model.coordinates import GRID_AXIS, GridAxis, WorldCoordinate, WorldVariable
from xvox.model.frame import UNCERTAINTY_LOST, Space, WorldFrame, stack_spaces
from xvox.model.indexing import AxisCoordinates, find_positions

_RESAMPLE = "Bring one onto the other's grid first, with b.vox.resample_like(a)."
_IGNORE_PLACE = "To combine the values by array position, write b.variable for b."


class VoxelToWorldIndex(ImmutableIndex):
    """Derives lazy z, y, x from the labels k, j, i, through one affine per pose.

    It owns k, j, i and pose as well as z, y, x, so xarray cannot relabel or reindex voxels
    without it. It is immutable: every selection makes a new one. Build arrays with
    `create_voxeldata` and query them with ``da.vox``. Its methods and attributes are not public
    API.
    """

    def __init__(
        self,
        affines: Floats,
        labels: Mapping[str, AxisCoordinates],
        frame: WorldFrame,
        spaces: Mapping[str, Space] | None = None,
        pose_rows: AxisCoordinates | None = None,
    ) -> None:
        """``affines`` has every original pose's matrix. ``pose_rows`` lists the selected."""
        if affines.ndim == 3 and pose_rows is None:
            pose_rows = AxisCoordinates.along("pose", range(len(affines)))
        self._affines = affines
        self._spaces = spaces or {}
        self.labels = dict(labels)
        self.frame = frame
        self.pose_rows = pose_rows

    @property
    def voxel_to_world(self) -> Floats:
        """A (4, 4) matrix, or one per pose while there is a pose dimension."""
        return self._affines if self.pose_rows is None else self._affines[self.pose_rows.values]

    @property
    def spaces(self) -> Mapping[str, Space]:
        if self.pose_rows is None:
            return self._spaces
        return {name: space.select(self.pose_rows.values) for name, space in self._spaces.items()}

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

    @functools.cached_property
    def tolerance(self) -> float:
        """The distance within which two world positions count as equal."""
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
        """Return an index with these parts replaced, and only the selected poses' matrices."""
        return type(self)(
            self.voxel_to_world if affines is None else affines,
            labels or self.labels,
            frame or self.frame,
            self.spaces if spaces is None else spaces,
        )

    def compute_summands(self, row: int) -> list[Floats]:
        """Return thin arrays whose broadcast sum is the world coordinate z, y or x."""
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
                data = lazy if dims else np.asarray(lazy)
                attrs = units if old is None else old.attrs
                created[name] = make_variable(WorldVariable, dims, data, attrs, {GRID_AXIS: axis})
        return created

    def isel(self, indexers: Mapping[Any, Any]) -> Self:
        labels = {name: old.isel(indexers) for name, old in self.labels.items()}
        rows = None if self.pose_rows is None else self.pose_rows.isel(indexers)
        return type(self)(self._affines, labels, self.frame, self._spaces, rows)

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
        """Test alignment if xarray passes ``exclude``, or else whether the two can merge."""
        if other is self or not isinstance(other, VoxelToWorldIndex):
            return other is self
        return _can_merge(self, other) if exclude is None else _are_aligned(self, other, exclude)

    def join(self, other: Self, how: str = "inner") -> "VoxelToWorldIndex":
        _require_same_grid(self, other)
        _warn_if_spaces_differ(self, other)
        labels = dict(self.labels)
        for name in _find_unequal_labels(self, other):
            labels[name] = _join_labels(self.labels[name], other.labels[name], how)
        frame = self.frame.fill_from(other.frame)
        if self.voxel_to_world.ndim == 2:
            return self.replace(None, labels, frame, {**other.spaces, **self.spaces})
        both = _concat_poses([self, other], frame)
        listed = both.labels["pose"].values.tolist()
        rows = [listed.index(pose) for pose in labels["pose"].values]
        return both.isel({"pose": np.array(rows, dtype=int)}).with_labels(labels)

    def reindex_like(self, other: Self, **options: Any) -> dict[Hashable, Any]:
        """Return the position here of each label of ``other``, or -1 where it is missing."""
        _require_same_grid(self, other)
        if not other.frame.is_as_uncertain(self.frame):
            raise ValueError(UNCERTAINTY_LOST)
        # List unchanged dimensions too, since xarray keeps the old index if the dict is empty.
        return {
            name: _locate_labels(other.labels[name], labels, options)
            for name, labels in self.labels.items()
            if labels.dims == (name,)
        }

    @classmethod
    def concat(
        cls,
        indexes: Sequence[Self],
        dim: Hashable,
        positions: Iterable[Iterable[int]] | None = None,
    ) -> "VoxelToWorldIndex":
        """xarray has already aligned the other dimensions."""
        frame = functools.reduce(_merge_frames, (index.frame for index in indexes))
        is_poses = dim == "pose" and dim in indexes[0].labels
        joined = _concat_poses(indexes, frame) if is_poses else _concat_voxels(indexes, dim, frame)
        if positions is None or dim not in joined.labels:
            return joined
        return joined.isel({dim: np.argsort(np.concatenate([list(part) for part in positions]))})

    def rename(self, name_dict: Mapping[Any, Hashable], dims_dict: Mapping[Any, Hashable]) -> Self:
        owned = {*self.labels, *WORLD_AXES, *self.sizes}
        if renamed := [name for name in {**name_dict, **dims_dict} if name in owned]:
            raise ValueError(
                f"Cannot rename {renamed}: the geometry needs these names. To discard it, "
                f"call drop_indexes({[*self.labels, *WORLD_AXES]}) first."
            )
        return self

    def to_pandas_index(self) -> "pd.Index[int]":
        dim = find_requested_dim()  # drop_sel, to_dataframe and others ask for one dimension.
        if dim in self.labels and self.labels[dim].dims == (dim,):
            return self.labels[dim].pandas_index
        raise TypeError(
            "This operation needs pandas indexes, which z, y and x cannot have. Do it on "
            f"da.drop_vars({[*self.labels, *WORLD_AXES]}), and give the result its geometry back "
            "with result.vox.restore_geometry(da)."
        )

    def __dask_tokenize__(self) -> object:
        from dask.base import tokenize

        frame = self.frame
        labels = {name: (axis.dims, axis.values) for name, axis in self.labels.items()}
        spaces = {
            name: (space.matrix, space.frame.units, space.frame.terms)
            for name, space in self.spaces.items()
        }
        codes = [finding.code for finding in frame.evidence.doubts]
        return tokenize(self.voxel_to_world, labels, frame.units, frame.terms, spaces, codes)

    def __repr__(self) -> str:
        spaces = f", spaces={list(self._spaces)}" if self._spaces else ""
        return (
            f"VoxelToWorldIndex(units={self.frame.units!r}, zyx={self.frame.terms}{spaces})\n"
            f"{np.array2string(self.voxel_to_world, precision=4, suppress_small=True)}"
        )


_Index: TypeAlias = VoxelToWorldIndex
_Dims: TypeAlias = Collection[Hashable]


def _are_aligned(first: _Index, second: _Index, exclude: _Dims) -> bool:
    """Return False if a join is needed. Raise if none can work, since xarray omits the cause."""
    _require_same_grid(first, second, exclude)
    unequal = _find_unequal_labels(first, second, exclude)
    if any(name in exclude for name in first.labels):
        if unequal:
            raise ValueError(
                f"These arrays differ in their {unequal[0]} labels, and cannot be joined along "
                f"{unequal[0]} and {list(exclude)} at once. Select the same {unequal[0]} in each."
            )
        return True
    if unequal or first.frame.fill_from(second.frame) != first.frame:
        return False
    if not first.frame.is_as_uncertain(second.frame):
        if is_exact_join():  # xarray would refuse too, but would blame the labels.
            raise ValueError(UNCERTAINTY_LOST)
        return False
    _warn_if_spaces_differ(first, second)
    return True


def _can_merge(first: _Index, second: _Index) -> bool:
    """xarray asks this about arrays that it has aligned, and about those in ``a += b``."""
    if first.labels.keys() != second.labels.keys():
        return False
    unequal = _find_unequal_labels(first, second)
    planes = [name for name in unequal[:1] if not first.labels[name].dims]
    if unequal != planes or _describe_mismatch(first, second, planes):
        return False
    if planes:
        # These are two planes of one grid. NotImplementedError makes xarray compare coordinates one
        # by one: concat compares only those that the planes share, while a += b compares all, and
        # is refused.
        raise NotImplementedError
    return first.frame.is_as_uncertain(second.frame)


def _find_unequal_labels(first: _Index, second: _Index, exclude: _Dims = ()) -> list[str]:
    return [
        name
        for name, labels in first.labels.items()
        if not _is_excluded(name, labels, exclude) and not labels.equals(second.labels[name])
    ]


def _is_excluded(name: str, labels: AxisCoordinates, exclude: _Dims) -> bool:
    return any(dim in exclude for dim in labels.dims or (name,))


def _require_same_grid(first: _Index, second: _Index, exclude: _Dims = ()) -> None:
    if mismatch := _describe_mismatch(first, second, exclude):
        raise ValueError(f"These arrays are not on the same grid: {mismatch}")


def _describe_mismatch(first: _Index, second: _Index, exclude: _Dims) -> str | None:
    """Return why the two are not parts of one grid, with the remedy, or None if they are."""
    if conflict := first.frame.find_conflict(second.frame):
        return f"{conflict}. {_RESAMPLE}"
    if first.labels.keys() != second.labels.keys():
        return f"only one of them has a pose. {_RESAMPLE} {_IGNORE_PLACE}"
    for name, mine in first.labels.items():
        theirs = second.labels[name]
        if _is_excluded(name, mine, exclude) or mine.dims == theirs.dims == (name,):
            continue
        if mine.dims != theirs.dims:
            return f"only one of them extends along {name}. {_IGNORE_PLACE}"
        if not mine.equals(theirs):
            return f"they lie at {name}={mine.values} and {name}={theirs.values}. {_IGNORE_PLACE}"
    may_differ = "pose" in exclude and "pose" in first.labels
    if not may_differ and _measure_offset(first, second) > first.tolerance:
        return f"their voxel-to-world affines differ. {_RESAMPLE}"
    return None


def _select_shared_poses(first: _Index, second: _Index) -> tuple[_Index, _Index]:
    if first.voxel_to_world.ndim == 2 or first.labels["pose"].equals(second.labels["pose"]):
        return first, second
    poses = [index.labels["pose"].values for index in (first, second)]
    _, mine, theirs = np.intersect1d(poses[0], poses[1], return_indices=True)
    return first.isel({"pose": mine}), second.isel({"pose": theirs})


def _measure_offset(first: _Index, second: _Index) -> float:
    """Return how far apart the two affines can put one voxel, along any world axis."""
    mine, theirs = (index.voxel_to_world for index in _select_shared_poses(first, second))
    if mine is theirs:
        return 0.0
    largest_labels = [
        max(np.abs(index.labels[dim].values).max(initial=1) for index in (first, second))
        for dim in VOXEL_DIMS
    ]
    return float((np.abs(mine - theirs)[..., :3, :] @ [*largest_labels, 1]).max(initial=0))


def _warn_if_spaces_differ(first: _Index, second: _Index) -> None:
    mine, theirs = (index.spaces for index in _select_shared_poses(first, second))
    for name in mine.keys() & theirs.keys():
        if not mine[name].agrees_with(theirs[name]):
            warn(f"These arrays disagree on the space {name!r}. The result has the first one's.")


def _join_labels(first: AxisCoordinates, second: AxisCoordinates, how: str) -> AxisCoordinates:
    """Join the labels in the direction of ``first``, so that the join flips nothing."""
    if how == "inner":
        return AxisCoordinates(first.dims, first.values[np.isin(first.values, second.values)])
    sense = (first if first.values.size > 1 else second).sense or 1
    return AxisCoordinates(first.dims, np.union1d(first.values, second.values)[::sense])


def _locate_labels(wanted: AxisCoordinates, within: AxisCoordinates, options: Any) -> Any:
    if within.equals(wanted):
        return np.arange(len(within.values))
    if not within.pandas_index.is_unique:
        raise ValueError(f"Cannot align along {within.dims[0]}: some of its labels are repeated.")
    return within.pandas_index.get_indexer(wanted.pandas_index, **options)


def _merge_frames(first: WorldFrame, second: WorldFrame) -> WorldFrame:
    if conflict := first.find_conflict(second):
        raise ValueError(f"These arrays are not on the same grid: {conflict}. {_RESAMPLE}")
    return first.fill_from(second)


def _concat_voxels(indexes: Sequence[_Index], dim: Hashable, frame: WorldFrame) -> _Index:
    first = indexes[0]
    spaces: dict[str, Space] = {}
    for index in indexes:
        _warn_if_spaces_differ(first, index)
        spaces = {**index.spaces, **spaces}
    labels = dict(first.labels)
    for name, own in first.labels.items():
        if name == dim or dim in own.dims:
            labels[name] = _concat_labels([index.labels[name] for index in indexes], dim)
    if first.pose_rows is not None and dim in first.pose_rows.dims:
        raise ValueError(
            f"Pointwise selections across poses cannot be concatenated. {_IGNORE_PLACE}"
        )
    return first.replace(None, labels, frame, spaces)


def _concat_poses(indexes: Sequence[_Index], frame: WorldFrame) -> _Index:
    affines = [index.voxel_to_world.reshape(-1, 4, 4) for index in indexes]
    poses = _concat_labels([index.labels["pose"] for index in indexes], "pose")
    spaces = stack_spaces(zip((index.spaces for index in indexes), map(len, affines), strict=True))
    labels = indexes[0].labels | {"pose": poses}
    return indexes[0].replace(np.concatenate(affines), labels, frame, spaces)


def _concat_labels(parts: Sequence[AxisCoordinates], dim: Hashable) -> AxisCoordinates:
    dims = next((part.dims for part in parts if dim in part.dims), (dim,))
    values = np.concatenate([part.spread_over(dims) for part in parts], dims.index(dim))
    return AxisCoordinates(dims, values)
