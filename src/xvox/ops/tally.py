"""Add up the shape and the values of each labelled region, in one pass over blocks of voxels.

This is the numerical part of `measure`. A block is cut into *runs*, which are stretches of one
label along i, so that no step loops over labels, and only the values cost work for each voxel. A
*tally* holds sums and extremes by name, with the labels along the last axis of each.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array
import numpy as np
from dask.base import tokenize
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from xvox._compat.dask import build_array
from xvox.geometry.affines import Floats
from xvox.geometry.grid import RectilinearGrid
from xvox.geometry.window import Padding, find_padding
from xvox.model.meaning import describe_fractions
from xvox.multiscale.chunks import (
    Box,
    get_chunk_box,
    shrink_block,
    split_shape,
    to_edges,
)
from xvox.multiscale.downsample import as_dask
from xvox.multiscale.read_chunks import choose_chunks
from xvox.multiscale.sampling import is_whole

Tally = dict[str, NDArray[Any]]

# How the parts of a region add up. "squares", the sum of squared deviations, has its own rule.
_SHAPE_RULES = {
    **dict.fromkeys(("count", "volume", "moment"), np.add),
    **{"low": np.fmin, "high": np.fmax},
}
_VALUE_RULES = {
    **dict.fromkeys(("nan_count", "weight", "total", "squares"), np.add),
    **{"min": np.fmin, "max": np.fmax},
}
_RULES: dict[str, np.ufunc] = {**_SHAPE_RULES, **_VALUE_RULES}

_SLAB_VOXELS = 2**20  # bounds the temporaries
_CACHED_VALUES = 2**16
_MERGED_AT_ONCE = 8


def tally_regions(
    values: Any, labels: Any, grid: RectilinearGrid, padding: Padding, label_axes: int
) -> Any:
    """Return a lazy array that holds a tally for each volume of ``labels``.

    Both arrays end in the axes of ``grid``, and ``labels`` has ``label_axes`` more before them.
    ``values`` starts with those, in which it may have length 1, and may have further ones.
    """
    chunks = choose_chunks(values, labels, label_axes)
    own_chunks = (*((1,) * size for size in labels.shape[:label_axes]), *chunks[-3:])
    values = as_dask(values, chunks).rechunk(chunks)
    labels = as_dask(labels, own_chunks).rechunk(own_chunks)
    job = _TallyJob(grid, padding)
    name = f"xvox-measure-{tokenize(values, labels, job)}"
    frame_edges, space_edges = to_edges(chunks[label_axes:-3]), to_edges(chunks[-3:])
    frames = list(np.ndindex(values.numblocks[label_axes:-3]))
    boxes = [get_chunk_box(number, frame_edges) for number in frames]
    tasks: dict[Any, Task] = {}

    def add(function: Any, *arguments: Any) -> TaskRef:
        key = f"{name}-part", len(tasks)
        tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    for number, volume in enumerate(np.ndindex(labels.shape[:label_axes])):
        paired = [at % size for at, size in zip(volume, values.shape, strict=False)]
        parts = []
        for place in np.ndindex(labels.numblocks[-3:]):
            block = get_chunk_box(place, space_edges), TaskRef((labels.name, *volume, *place))
            keys = [(values.name, *paired, *frame, *place) for frame in frames]
            tallies = [add(job.run, *block, TaskRef(key), key is keys[0]) for key in keys]
            # Frames are joined first, so that dask lets go of one block of labels before the next.
            parts.append(add(_join_frames, values.shape[label_axes:-3], boxes, *tallies))
        while len(parts) > _MERGED_AT_ONCE:
            starts = range(0, len(parts), _MERGED_AT_ONCE)
            parts = [add(merge_tallies, *parts[at : at + _MERGED_AT_ONCE]) for at in starts]
        tasks[name, number] = Task((name, number), _merge_into_chunk, *parts)
    volumes = (1,) * math.prod(labels.shape[:label_axes])
    return build_array(name, tasks, (volumes,), np.dtype(object), [values, labels])


def list_labels(labels: Any) -> Any:
    """Return a lazy array of the labels other than 0."""
    chunks = choose_chunks(labels)
    return dask.array.reduction(
        as_dask(labels, chunks).rechunk(chunks),
        lambda block, **_: np.unique(_find_runs(block).labels),
        lambda parts, **_: np.unique(np.concatenate(list(dask.core.flatten([parts])))),
        dtype=_choose_label_dtype(labels.dtype),
        concatenate=False,
        meta=np.empty((), object),
    )


class _Runs(NamedTuple):
    """``starts`` are positions in the flattened block."""

    labels: NDArray[Any]
    starts: NDArray[np.intp]
    lengths: NDArray[np.intp]


def _find_runs(labels: NDArray[Any]) -> _Runs:
    """Return the runs of all labels but 0 and NaN, sorted by label."""
    if labels.dtype.kind == "f":
        labels = np.where(np.isnan(labels), 0, labels)
    is_start = np.ones(labels.shape, bool)
    np.not_equal(labels[..., 1:], labels[..., :-1], out=is_start[..., 1:])
    starts = np.flatnonzero(is_start)
    found, lengths = labels.take(starts), np.diff(starts, append=labels.size)
    kept = np.flatnonzero(found)
    order = kept[np.argsort(found[kept], kind="stable")]
    return _Runs(_to_integers(found[order]), starts[order], lengths[order])


def _choose_label_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint64 if (dtype.kind, dtype.itemsize) == ("u", 8) else np.int64)


def _to_integers(labels: NDArray[Any]) -> NDArray[Any]:
    if labels.dtype.kind == "f":
        if (largest := float(np.abs(labels).max(initial=0))) >= 2**63:
            raise ValueError(f"{largest:g} is too large for a label. Convert the labels to uint64.")
        if not is_whole(labels):
            raise ValueError(describe_fractions("measure(labels)"))
    return labels.astype(_choose_label_dtype(labels.dtype))


def _find_groups(ordered: NDArray[Any]) -> NDArray[np.intp]:
    """Return where each stretch of equal values starts."""
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return np.flatnonzero(is_first)


def find_voxel_edges(positions: Floats) -> Floats:
    """Return the edges along one axis of a `RectilinearGrid`. Voxels meet midway across a gap."""
    return np.concatenate([[-0.5], (positions[1:] + positions[:-1]) / 2, positions[-1:] + 0.5])


@dataclass(frozen=True, eq=False)
class _TallyJob:
    grid: RectilinearGrid
    padding: Padding

    def run(self, box: Box, labels: Any, values: Any, with_shapes: bool) -> Tally:
        """Tally one block. The values' volumes are flattened into one axis."""
        labels = np.asarray(labels).reshape(labels.shape[-3:])
        values = np.asarray(values).reshape(-1, *labels.shape)
        slab = shrink_block(labels.shape, lambda block: math.prod(block) <= _SLAB_VOXELS)
        tallies = []
        for cuts in split_shape(labels.shape, slab):
            axes = [
                (line[outer][cut], find_voxel_edges(line)[outer.start :][cut.start : cut.stop + 1])
                for line, outer, cut in zip(self.grid.positions, box, cuts, strict=True)
            ]
            tallies.append(self._tally_slab(labels[cuts], values[:, *cuts], axes, with_shapes))
        return merge_tallies(*tallies)

    def _tally_slab(
        self,
        labels: NDArray[Any],
        values: NDArray[Any],
        axes: Sequence[tuple[Floats, Floats]],
        with_shapes: bool,
    ) -> Tally:
        runs = _find_runs(labels)
        firsts = _find_groups(runs.labels)
        tally = {"label": runs.labels[firsts]}
        if with_shapes:
            shapes = _measure_runs(runs, axes, self.grid.to_world)
            tally |= {name: _RULES[name].reduceat(shapes[name], firsts, -1) for name in shapes}
        # List the labelled voxels region by region, so that each region is one stretch of values.
        offsets = np.cumsum(runs.lengths) - runs.lengths
        voxels = np.repeat(runs.starts - offsets, runs.lengths)
        voxels += np.arange(len(voxels))
        weights = None
        if not all(self.grid.even):
            k, j, i = np.ix_(*(np.diff(edges) for _, edges in axes))
            weights = (k * j * i).take(voxels)
        step, parts = max(_CACHED_VALUES // labels.size, 1), []
        for at in range(0, len(values), step):
            gathered = values[at : at + step].reshape(-1, labels.size).take(voxels, axis=1)
            parts.append(_tally_values(gathered, offsets[firsts], weights, self.padding))
        return tally | {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _measure_runs(runs: _Runs, axes: Sequence[tuple[Floats, Floats]], to_world: Floats) -> Tally:
    """Return each run's shape. ``axes`` has the voxels' centres and edges, in voxel widths.

    ``low`` and ``high`` are in the world, and the rest is in voxel widths.
    """
    (k_centres, k_edges), (j_centres, j_edges), (i_centres, i_edges) = axes
    k, j, i = np.unravel_index(runs.starts, [len(centres) for centres, _ in axes])
    stop = i + runs.lengths
    near = np.stack([k_edges[k], j_edges[j], i_edges[i]])
    sizes = np.stack([k_edges[k + 1], j_edges[j + 1], i_edges[stop]]) - near
    i_moments = np.concatenate([[0], np.cumsum(i_centres * np.diff(i_edges))])
    centres = np.stack([k_centres[k], j_centres[j], (i_moments[stop] - i_moments[i]) / sizes[2]])
    volumes = sizes.prod(axis=0)
    linear = to_world[:3, :3]
    # einsum starts no threads, unlike a matrix product, and the blocks already run in parallel.
    corner = np.einsum("wv,vn->wn", linear, near) + to_world[:3, 3:]
    return {
        "count": runs.lengths,
        "volume": volumes,
        "moment": centres * volumes,
        "low": corner + np.einsum("wv,vn->wn", linear.clip(max=0), sizes),
        "high": corner + np.einsum("wv,vn->wn", linear.clip(min=0), sizes),
    }


@np.errstate(invalid="ignore", over="ignore")
def _tally_values(
    stored: NDArray[Any], starts: NDArray[np.intp], weights: Floats | None, padding: Padding
) -> Tally:
    """``stored`` is (volume, voxel), and each region's voxels begin at one of ``starts``."""

    def add_up(terms: NDArray[Any]) -> NDArray[Any]:
        return np.add.reduceat(terms if weights is None else terms * weights, starts, -1)

    sizes = np.diff(starts, append=stored.shape[1])
    values = stored.astype(np.float64)
    if (is_padding := find_padding(stored, padding)) is not None:
        values[is_padding] = np.nan
    tally = {"min": np.fmin.reduceat(values, starts, -1)}
    tally["max"] = np.fmax.reduceat(values, starts, -1)
    total, is_missing = add_up(values), None
    if np.isnan(total).any():
        is_missing = np.isnan(values)
        values[is_missing] = 0
        total, weight = add_up(values), add_up(~is_missing)
        tally["nan_count"] = np.add.reduceat(is_missing, starts, -1)
    else:
        weight = sizes if weights is None else np.add.reduceat(weights, starts)
        tally["nan_count"] = np.zeros(total.shape, np.int64)
    # Deviations from the region's own mean keep their digits, however large that mean is.
    values -= np.repeat(total / weight, sizes, axis=1)
    if is_missing is not None:
        values[is_missing] = 0
    values *= values
    weight = np.broadcast_to(weight.astype(np.float64), total.shape)
    return tally | {"weight": weight, "total": total, "squares": add_up(values)}


def _join_frames(shape: Sequence[int], boxes: Sequence[Box], *tallies: Tally) -> Tally:
    """Join the tallies of one block of labels in several ``boxes`` of time and channels."""
    joined = dict(tallies[0])
    for name in _VALUE_RULES:
        joined[name] = np.empty((*shape, len(joined["label"])), joined[name].dtype)
        for box, tally in zip(boxes, tallies, strict=True):
            joined[name][box] = tally[name].reshape(joined[name][box].shape)
    return joined


@np.errstate(invalid="ignore", over="ignore")
def merge_tallies(*tallies: Mapping[str, NDArray[Any]]) -> Tally:
    """Return the tally of all the blocks that these are the tallies of."""
    if len(tallies) == 1:
        return dict(tallies[0])
    labels = np.concatenate([tally["label"] for tally in tallies])
    order = np.argsort(labels, kind="stable")
    firsts = _find_groups(labels[order])

    def gather(name: str) -> NDArray[Any]:
        return np.concatenate([tally[name] for tally in tallies], -1).take(order, -1)

    merged = {"label": labels[order[firsts]]}
    for name in _RULES.keys() & tallies[0].keys():
        merged[name] = _RULES[name].reduceat(gather(name), firsts, -1)
    # Each part's deviations were from its own mean. Add those of that mean from the region's.
    weight, sizes = gather("weight"), np.diff(firsts, append=len(order))
    shift = gather("total") / weight - np.repeat(merged["total"] / merged["weight"], sizes, -1)
    merged["squares"] += np.add.reduceat(np.where(weight > 0, weight * shift**2, 0), firsts, -1)
    return merged


def _merge_into_chunk(*tallies: Tally) -> NDArray[Any]:
    return np.array([merge_tallies(*tallies)], object)
