"""How two indexes meet when xarray aligns, joins or concatenates arrays."""

import functools
import inspect
import itertools
import traceback
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from xvox.errors import warn
from xvox.geometry.affines import VOXEL_DIMS
from xvox.model.frame import UNCERTAINTY_LOST, Space, WorldFrame, stack_spaces
from xvox.model.indexing import AxisCoordinates

if TYPE_CHECKING:
    from xvox.model.index import VoxelToWorldIndex

Index: TypeAlias = "VoxelToWorldIndex"

_RESAMPLE = "Bring one onto the other's grid first, with b.vox.resample_like(a)."
_IGNORE_PLACE = "To combine the values whatever their place, write b.variable for b."


def are_aligned(first: Index, second: Index, exclude: Collection[Hashable]) -> bool:
    """False if a join is needed. Where none can help, raise: xarray would not say why."""
    if first is second:
        return True
    _require_one_grid(first, second, exclude)
    unequal = _unequal_labels(first, second, exclude)
    if any(name in exclude for name in first.labels):
        if unequal:
            raise ValueError(
                f"These arrays differ in their {unequal[0]} labels, and cannot be joined along "
                f"{unequal[0]} and {list(exclude)} at once. Select the same {unequal[0]} in each."
            )
        return True
    if unequal or first.frame.completed_by(second.frame) != first.frame:
        return False
    if not first.frame.has_doubts_of(second.frame):
        if _is_exact_join():
            raise ValueError(UNCERTAINTY_LOST)
        return False
    _report_disputed_spaces(first, second)
    return True


def _is_exact_join() -> bool:
    """xarray refuses unequal indexes in an exact join anyway, but would blame their labels."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 12)
    return any(frame.f_locals.get("join") == "exact" for frame, _ in callers)


def can_merge(first: Index, second: Index) -> bool:
    """xarray asks this of arrays that it has aligned, and of those in ``a += b``."""
    if first is second:
        return True
    if first.labels.keys() != second.labels.keys():
        return False
    unequal = _unequal_labels(first, second, ())
    planes = [name for name in unequal[:1] if not first.labels[name].dims]
    if unequal != planes or _obstacle(first, second, planes):
        return False
    if planes:
        # xarray then compares the coordinates one by one. concat asks only about those that the
        # planes share, while a += b asks about all, and is refused.
        raise NotImplementedError
    return first.frame.has_doubts_of(second.frame)


def join(first: Index, second: Index, how: str) -> Index:
    _require_one_grid(first, second)
    _report_disputed_spaces(first, second)
    labels = dict(first.labels)
    for name in _unequal_labels(first, second, ()):
        labels[name] = _joined_labels(first.labels[name], second.labels[name], how)
    frame = first.frame.completed_by(second.frame)
    if first.voxel_to_world.ndim == 2:
        return first.replace(None, labels, frame, {**second.spaces, **first.spaces})
    both = _with_poses_of([first, second], frame)
    listed = both.labels["pose"].values.tolist()
    rows = [listed.index(pose) for pose in labels["pose"].values]
    return both.isel({"pose": np.array(rows, dtype=int)}).with_labels(labels)


def positions_of(wanted: Index, within: Index, **options: Any) -> dict[Hashable, Any]:
    """Where each voxel of ``wanted`` is in ``within``; -1 where it is missing."""
    _require_one_grid(within, wanted)
    if not wanted.frame.has_doubts_of(within.frame):
        raise ValueError(UNCERTAINTY_LOST)
    # Dimensions that stay as they are count too: without any, xarray keeps the old index.
    return {
        name: np.arange(len(labels.values))
        if labels.same_as(wanted.labels[name])
        else _unique(labels).get_indexer(wanted.labels[name].pandas_index, **options)
        for name, labels in within.labels.items()
        if labels.dims == (name,)
    }


def concatenate(indexes: Sequence[Index], dim: Hashable) -> Index:
    """xarray has already aligned the other dimensions."""
    first = indexes[0]
    frame = functools.reduce(_agreed_frame, (one.frame for one in indexes))
    if dim == "pose" and dim in first.labels:
        return _with_poses_of(indexes, frame)
    spaces: dict[str, Space] = {}
    for one in indexes:
        _report_disputed_spaces(first, one)
        spaces = {**one.spaces, **spaces}
    labels = dict(first.labels)
    for name, own in first.labels.items():
        if name == dim or dim in own.dims:
            labels[name] = _end_to_end([one.labels[name] for one in indexes], dim)
    if first.pose_rows is not None and dim in first.pose_rows.dims:
        raise ValueError(f"Points of several poses cannot be concatenated. {_IGNORE_PLACE}")
    return first.replace(None, labels, frame, spaces)


def _agreed_frame(first: WorldFrame, second: WorldFrame) -> WorldFrame:
    if conflict := first.conflict(second):
        raise ValueError(f"These arrays are not on the same grid: {conflict}. {_RESAMPLE}")
    return first.completed_by(second)


def _end_to_end(parts: Sequence[AxisCoordinates], dim: Hashable) -> AxisCoordinates:
    dims = next((part.dims for part in parts if dim in part.dims), (dim,))
    return AxisCoordinates(
        dims, np.concatenate([part.spread_over(dims) for part in parts], dims.index(dim))
    )


def _with_poses_of(indexes: Sequence[Index], frame: WorldFrame) -> Index:
    affines = [one.voxel_to_world.reshape(-1, 4, 4) for one in indexes]
    poses = _end_to_end([one.labels["pose"] for one in indexes], "pose")
    spaces = stack_spaces(zip((one.spaces for one in indexes), map(len, affines), strict=True))
    labels = indexes[0].labels | {"pose": poses}
    return indexes[0].replace(np.concatenate(affines), labels, frame, spaces)


def _joined_labels(first: AxisCoordinates, second: AxisCoordinates, how: str) -> AxisCoordinates:
    """In the direction of ``first``, so that a join flips nothing."""
    if how == "inner":
        return AxisCoordinates(first.dims, first.values[np.isin(first.values, second.values)])
    leader = first if first.values.size > 1 else second
    return AxisCoordinates(
        first.dims, np.union1d(first.values, second.values)[:: leader.sense or 1]
    )


def _unique(labels: AxisCoordinates) -> Any:
    if not labels.pandas_index.is_unique:
        raise ValueError(f"Cannot align along {labels.dims[0]}: some of its labels are repeated.")
    return labels.pandas_index


def _unequal_labels(first: Index, second: Index, exclude: Collection[Hashable]) -> list[str]:
    return [
        name
        for name, labels in first.labels.items()
        if not _is_excluded(name, labels, exclude) and not labels.same_as(second.labels[name])
    ]


def _is_excluded(name: str, labels: AxisCoordinates, exclude: Collection[Hashable]) -> bool:
    return any(dim in exclude for dim in labels.dims or (name,))


def _require_one_grid(first: Index, second: Index, exclude: Collection[Hashable] = ()) -> None:
    if obstacle := _obstacle(first, second, exclude):
        raise ValueError(f"These arrays are not on the same grid: {obstacle}")


def _obstacle(first: Index, second: Index, exclude: Collection[Hashable]) -> str | None:
    """Why the two are not parts of one grid, and the remedy."""
    if conflict := first.frame.conflict(second.frame):
        return f"{conflict}. {_RESAMPLE}"
    if first.labels.keys() != second.labels.keys():
        return f"only one of them has a pose. {_RESAMPLE} {_IGNORE_PLACE}"
    for name, mine in first.labels.items():
        theirs = second.labels[name]
        if _is_excluded(name, mine, exclude) or mine.dims == theirs.dims == (name,):
            continue
        if mine.dims != theirs.dims:
            return f"only one of them extends along {name}. {_IGNORE_PLACE}"
        if not mine.same_as(theirs):
            return f"they lie at {name}={mine.values} and {name}={theirs.values}. {_IGNORE_PLACE}"
    if not ("pose" in exclude and "pose" in first.labels) and _drift(first, second) > first.slack:
        return f"their voxel-to-world affines differ. {_RESAMPLE}"
    return None


def _on_shared_poses(first: Index, second: Index) -> tuple[Index, Index]:
    if first.voxel_to_world.ndim == 2 or first.labels["pose"].same_as(second.labels["pose"]):
        return first, second
    poses = [one.labels["pose"].values for one in (first, second)]
    _, mine, theirs = np.intersect1d(poses[0], poses[1], return_indices=True)
    return first.isel({"pose": mine}), second.isel({"pose": theirs})


def _drift(first: Index, second: Index) -> float:
    """The farthest apart that the two put one label, along any world axis."""
    mine, theirs = (one.voxel_to_world for one in _on_shared_poses(first, second))
    if mine is theirs:
        return 0.0
    reach = [
        max(np.abs(one.labels[dim].values).max(initial=1) for one in (first, second))
        for dim in VOXEL_DIMS
    ]
    return float((np.abs(mine - theirs)[..., :3, :] @ [*reach, 1]).max(initial=0))


def _report_disputed_spaces(first: Index, second: Index) -> None:
    mine, theirs = (one.spaces for one in _on_shared_poses(first, second))
    for name in mine.keys() & theirs.keys():
        if not mine[name].agrees_with(theirs[name]):
            warn(f"These arrays disagree on the space {name!r}. The result has the first one's.")
