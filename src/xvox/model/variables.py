"""The xarray variables that hold the voxel labels and the world coordinates.

Each remembers its grid. Where xarray has dropped the index, as in ``stack`` or a reduction, they
refuse to be paired with the coordinates of other places.
"""

from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import xarray as xr

from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS, Floats, column_norms
from xvox.model.coordinates import WorldCoordinate
from xvox.model.frame import UNCERTAINTY_LOST, WorldFrame

GRID_AXIS = "xvox_grid_axis"
_PAIRING_REMEDY = (
    "Bring one array onto the other's grid first, with b.vox.resample_like(a). To combine the "
    "values whatever their place, write b.variable for b."
)


class GridAxis(NamedTuple):
    """The grid that a coordinate was made for, and its name there. It is kept in ``encoding``."""

    name: str
    affines: Floats
    frame: WorldFrame
    has_poses: bool

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def has_planes_of(self, other: "GridAxis", reach: float) -> bool:
        """Return whether labels up to ``reach`` name the same planes of the world in both."""
        if self.name != other.name:
            return True
        if self.frame.conflict(other.frame):
            return False
        stacks = {len(axis.affines) for axis in (self, other) if axis.affines.ndim == 3}
        if self.affines is other.affines or len(stacks) > 1:
            return True  # Different selections of poses cannot be matched without their labels.
        drift = np.abs(np.linalg.solve(self.affines, other.affines) - np.eye(4))
        rows = slice(3) if self.name == "pose" else VOXEL_DIMS.index(self.name)
        return bool((drift[..., rows, :] @ [reach, reach, reach, 1] <= SAME_PLACE).all())


def is_merging(args: Any, options: dict[str, Any]) -> bool:
    """xarray passes ``equiv`` when it merges coordinates, and then drops unequal ones silently."""
    return bool(args) or "equiv" in options


def _refuse_pairing(name: Any) -> NoReturn:
    # Not a MergeError, which xarray would swallow.
    raise ValueError(
        f"These arrays have lost their index and differ in where their {name} lies, so xarray "
        f"would pair voxels of different places. {_PAIRING_REMEDY}"
    )


def _require_no_lost_doubt(first: xr.Variable, second: xr.Variable) -> None:
    """The result of a merge gets the first array's coordinates."""
    mine, theirs = first.encoding.get(GRID_AXIS), second.encoding.get(GRID_AXIS)
    if mine and theirs and not mine.frame.has_doubts_of(theirs.frame):
        raise ValueError(UNCERTAINTY_LOST)


class LabelVariable(xr.IndexVariable):
    """The labels of k, j, i or pose. Equal numbers on different grids are not equal labels."""

    __slots__ = ()

    def _has_grid_of(self, other: Any, across_poses: bool) -> bool:
        mine, theirs = self.encoding.get(GRID_AXIS), getattr(other, "encoding", {}).get(GRID_AXIS)
        if mine is None or theirs is None or self.dtype.kind not in "iuf":
            return True
        if across_poses and mine.has_poses and theirs.has_poses and mine.name != "pose":
            return True
        return bool(mine.has_planes_of(theirs, np.abs(self.values).max(initial=1)))

    def equals(self, other: Any, *args: Any, **options: Any) -> Any:
        same = super().equals(other, *args, **options)
        # concat needs poses to share k, j and i. The pose labels tell their grids apart.
        return same and self._has_grid_of(other, across_poses=True)

    def broadcast_equals(self, other: Any, *args: Any, **options: Any) -> Any:
        if not is_merging(args, options) or self.sizes != other.sizes:
            return super().broadcast_equals(other, *args, **options)
        if not (self.equals(other) and self._has_grid_of(other, across_poses=False)):
            _refuse_pairing(self.dims[0])
        _require_no_lost_doubt(self, other)
        return True

    def set_dims(self, dim: Any, shape: Any = None) -> Any:
        return self if tuple(dim) == self.dims else super().set_dims(dim, shape)

    @xr.IndexVariable.data.setter  # type: ignore[untyped-decorator]
    def data(self, data: Any) -> None:
        # concat assigns to labels that it found unequal, and xarray's own error would mislead.
        raise ValueError(
            f"The {self.dims[0]} labels cannot be replaced, or concatenated with those of other "
            f"places. {_PAIRING_REMEDY}"
        )

    def __repr__(self) -> str:
        # xarray shows this when it refuses a[...] = b.
        return f"{super().__repr__()}\nThese labels belong to one grid. {_PAIRING_REMEDY}"


class WorldVariable(xr.Variable):
    """Keeps xarray from evaluating a WorldCoordinate merely to compare or chunk it."""

    __slots__ = ()

    def set_dims(self, dim: Any, shape: Any = None) -> Any:
        """xarray would return a plain Variable, and it calls this to stack and to merge."""
        wide = super().set_dims(dim, shape)
        return type(self)(wide.dims, wide._data, wide.attrs, wide.encoding, fastpath=True)

    def to_base_variable(self) -> Any:
        """xarray calls this to unstack, and to build an array with given coordinates."""
        return self.copy(deep=False)

    def pad(self, *args: Any, **options: Any) -> Any:
        padded = super().pad(*args, **options)
        padded.encoding = self.encoding
        return padded

    def _has_places_of(self, other: xr.Variable) -> bool:
        """NaN, which an outer join or ``pad`` leaves, matches any place."""
        mine, theirs = self.encoding.get(GRID_AXIS), other.encoding.get(GRID_AXIS)
        if mine is None or theirs is None:
            return True
        tolerance = SAME_PLACE * column_norms(mine.affines).min(initial=np.inf)
        is_elsewhere = abs(self - other) > tolerance
        # fill_value= fills the coordinates too, so on one grid some places may be wrong.
        is_one_grid = np.array_equal(mine.affines, theirs.affines)
        differs = is_elsewhere.all() if is_one_grid else is_elsewhere.any()
        return not (mine.frame.conflict(theirs.frame) or (self.size and differs))

    def equals(self, other: Any, *args: Any, **options: Any) -> Any:
        other = getattr(other, "variable", other)
        mine, theirs = self._data, getattr(other, "_data", None)
        if isinstance(mine, WorldCoordinate) and isinstance(theirs, WorldCoordinate):
            return self.dims == other.dims and mine.same_as(theirs)
        return super().equals(other, *args, **options)

    def broadcast_equals(self, other: Any, *args: Any, **options: Any) -> Any:
        other = getattr(other, "variable", other)
        is_paired = is_merging(args, options) and self.dims and self.sizes == other.sizes
        if is_paired and not self._has_places_of(other):
            _refuse_pairing(self.encoding[GRID_AXIS].name)
        if is_paired:
            _require_no_lost_doubt(self, other)
        if isinstance(other, WorldVariable) and set(self.dims) == set(other.dims):
            return self.equals(other.transpose(*self.dims), *args, **options)
        return super().broadcast_equals(other, *args, **options)

    def chunk(self, *args: Any, **options: Any) -> Self:
        if isinstance(self._data, WorldCoordinate):
            return self.copy(deep=False)
        return super().chunk(*args, **options)
