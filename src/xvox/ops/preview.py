"""Preview a voxel-wise result of stored arrays from their stored levels, for display only.

The steps in the result's dask graph are traced back to the stored arrays. Selections move to those
inputs, which leaves a formula that can be evaluated on any box of any level that they all have.
A filter's result brings previews of its own, which take the place of stored levels.
A threshold of means is not a mean of thresholds, so `levels` and `save` must never get a preview.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import dask.array
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox._compat.dask import Operand, Step, read_step
from xvox.geometry.affines import VOXEL_DIMS
from xvox.model.meaning import is_labels
from xvox.multiscale.chunks import Box
from xvox.multiscale.dask_array import (
    StoredLevel,
    StoredPyramid,
    find_origins,
    is_stored,
    make_stored_array,
)
from xvox.multiscale.source import Pick, Selection, to_pick
from xvox.ops.intensity import window_values
from xvox.ops.levels import Region, list_coarse_regions

_MAX_DEPTH = 128  # steps in a row, which keeps recursion within Python's limit

# For each axis of an array in the graph: the result's axis that it runs along, and the indices that
# it takes there. An axis that runs along None takes one index for all positions.
_View: TypeAlias = tuple[tuple[int | None, Pick], ...]


def with_preview_levels(array: xr.DataArray, as_labels: bool = False) -> xr.DataArray:
    """Return an equal array that has preview levels, or ``array`` itself if it can have none.

    With ``as_labels``, the levels must be valid labels even if the array is not marked as labels.
    """
    if array.chunks is None or not isinstance(array.data, dask.array.Array):
        return array
    data: Any = array.data
    if not array.size or (is_stored(data) and not data.pyramid.previews):
        return array
    dims = [*(dim for dim in array.dims if dim not in VOXEL_DIMS), *VOXEL_DIMS]
    shape = tuple(array.sizes.get(dim, 1) for dim in dims)
    axes = tuple(map(dims.index, array.dims))
    tracer = _Tracer(data, shape)
    try:
        formula = tracer.trace(data.name, tuple((axis, range(shape[axis])) for axis in axes))
    except _NoPreviewError:
        return array
    levels = tuple(
        StoredLevel(
            _FormulaSource(formula, inputs, shape[:-3] + inputs[0].shape[-3:], data.dtype),
            regions[0].position_to_fine,
        )
        for regions in _match_levels(tracer.inputs)
        for inputs in [tuple(region.selection for region in regions)]
    )
    if len(levels) < 2:
        return array
    pyramid = StoredPyramid(levels, frozenset(find_origins(data)), is_preview=True)
    selection = replace(Selection.from_source(levels[0].source), axes=axes)
    preview = array.copy(deep=False, data=make_stored_array(pyramid, selection))
    # The graph does not say whether an input's levels are means, which look like other labels.
    return array if formula.may_be_means and (as_labels or is_labels(preview)) else preview


def _match_levels(inputs: list[list[Region]]) -> list[list[Region]]:
    """Return each input's region for every level on which all of them have the same grid."""

    def is_same_grid(one: Region, other: Region) -> bool:
        is_same_shape = one.selection.shape[-3:] == other.selection.shape[-3:]
        return is_same_shape and np.allclose(one.position_to_fine, other.position_to_fine, 0, 1e-3)

    levels = []
    for wanted in inputs[0] if inputs else ():
        found = [[each for each in regions if is_same_grid(each, wanted)] for regions in inputs]
        if all(found):
            levels.append([matches[0] for matches in found])
    return levels


@dataclass(frozen=True, eq=False)
class _Formula:
    """``may_be_means`` is true if stored numbers reach the values other than through a mask."""

    may_be_means: bool


@dataclass(frozen=True, eq=False)
class _Input(_Formula):
    """A constant, or the number of a stored input. ``axes`` are the result's axes that it has."""

    values: NDArray[Any] | int
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Call(_Formula):
    func: Callable[..., Any]
    arguments: tuple[_Formula, ...]


@dataclass(frozen=True, eq=False)
class _Join(_Formula):
    """``parts`` has, for each position along ``axis``, a formula and the position within it."""

    axis: int
    parts: tuple[tuple[_Formula, int], ...]


class _NoPreviewError(Exception):
    """A step is unknown, mixes voxels or depends on their positions."""


class _Tracer:
    """Turn a dask graph into a formula. ``inputs`` collects each stored input's levels."""

    def __init__(self, data: Any, shape: tuple[int, ...]) -> None:
        self._data, self._shape = data, shape
        self._spatial = range(len(shape))[-3:]
        self._traced: dict[tuple[str, _View], _Formula] = {}
        self.inputs: list[list[Region]] = []

    def trace(self, name: str, view: _View, depth: int = 0) -> _Formula:
        view = tuple((axis if len(pick) > 1 else None, pick) for axis, pick in view)
        if (name, view) not in self._traced:
            step = read_step(self._data, name, [window_values])
            if step is None or depth > _MAX_DEPTH:
                raise _NoPreviewError
            self._traced[name, view] = self._trace_step(step, view, depth + 1)
        return self._traced[name, view]

    def _trace_step(self, step: Step, view: _View, depth: int) -> _Formula:
        if step.record is not None:
            pyramid, selection = step.record
            if pyramid.previews:
                pyramid = replace(pyramid, levels=pyramid.previews)
                selection = replace(selection, source=pyramid.previews[0].source)
            return self._add_stored(pyramid, selection, view)
        if step.values is not None:
            return self._make_constant(step.values, view)
        if step.join_axis is not None:
            return self._trace_join(step.operands, step.join_axis, view, depth)
        parts = [self.trace(each.name, _follow(view, each), depth) for each in step.operands]
        if step.func is None:
            return parts[0]
        may_be_means = step.dtype != bool and any(part.may_be_means for part in parts)
        return _Call(may_be_means, step.func, tuple(parts))

    def _trace_join(
        self, operands: Sequence[Operand], own: int, view: _View, depth: int
    ) -> _Formula:
        axis, pick = view[own]
        places = [(each.name, index) for each in operands for index in each.indices[own]]
        parts: list[tuple[_Formula, int]] = []
        for name, run in itertools.groupby((places[n] for n in pick), lambda place: place[0]):
            indices = to_pick([index for _, index in run])
            if len(indices) < len(pick) and axis in self._spatial:
                raise _NoPreviewError
            part = self.trace(name, (*view[:own], (axis, indices), *view[own + 1 :]), depth)
            parts += [(part, position) for position in range(len(indices))]
        if axis is None or len(indices) == len(pick):
            return part
        return _Join(any(part.may_be_means for part, _ in parts), axis, tuple(parts))

    def _make_constant(self, values: NDArray[Any], view: _View) -> _Formula:
        view = tuple(
            each if size > 1 else (None, range(1))
            for each, size in zip(view, values.shape, strict=True)
        )
        axes = [axis for axis, _ in view if axis is not None]
        if any(axis in self._spatial for axis in axes):
            raise _NoPreviewError
        values = np.squeeze(values[np.ix_(*(pick for _, pick in view))])
        return _Input(False, values.transpose(np.argsort(axes)), tuple(sorted(axes)))

    def _add_stored(self, pyramid: StoredPyramid, selection: Selection, view: _View) -> _Formula:
        picks, stored_axes = list(selection.picks), {}
        for own, (axis, pick) in zip(selection.axes, view, strict=True):
            picks[own] = _compose(picks[own], pick)
            if axis is not None:
                stored_axes[axis] = own
        # An axis of one voxel runs along nothing, so pair those of the input and of the result.
        spare = (own for own in range(len(picks))[-3:] if own not in stored_axes.values())
        single = [axis for axis in self._spatial if self._shape[axis] == 1]
        stored_axes |= dict(zip(single, spare, strict=False))
        if not all(axis in stored_axes for axis in self._spatial):
            raise _NoPreviewError
        axes = tuple(sorted(stored_axes))
        selection = Selection(selection.source, tuple(picks), tuple(stored_axes[n] for n in axes))
        if not (coarse := list_coarse_regions(pyramid, selection)):
            raise _NoPreviewError
        self.inputs.append([Region(0, selection, np.eye(4)), *coarse])
        return _Input(selection.dtype != bool, len(self.inputs) - 1, axes)


def _follow(view: _View, operand: Operand) -> _View:
    """Return the view of a step's operand, given the view of the step's result."""
    pairs = ((None, range(1)) if axis is None else view[axis] for axis in operand.axes)
    return tuple(
        (axis, _compose(indices, pick))
        for (axis, pick), indices in zip(pairs, operand.indices, strict=True)
    )


def _compose(indices: Sequence[int], pick: Pick) -> Pick:
    if isinstance(indices, range) and isinstance(pick, range):
        step = indices.step * pick.step
        return range(indices[pick[0]], indices[pick[-1]] + step, step)
    return to_pick([indices[n] for n in pick])


@dataclass(frozen=True, eq=False)
class _FormulaSource:
    """One level of a preview: the formula, evaluated on boxes of that level's ``inputs``."""

    formula: _Formula
    inputs: tuple[Selection, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(map(max, self._chunk_lengths))

    @property
    def chunk_offsets(self) -> tuple[int, ...]:
        """A crop starts inside a chunk. Without these, each block would read eight chunks."""
        return tuple(max(lengths) - lengths[0] for lengths in self._chunk_lengths)

    @cached_property
    def _chunk_lengths(self) -> list[tuple[int, ...]]:
        """Along each spatial axis, those of the input with the largest chunks."""
        lengths = [each.get_block_lengths(each.source.chunks)[-3:] for each in self.inputs]
        largest = [max(along, key=max) for along in zip(*lengths, strict=True)]
        return [(1,)] * (len(self.shape) - 3) + largest

    def read(self, box: Box) -> NDArray[Any]:
        wanted = tuple(range(size)[cut] for cut, size in zip(box, self.shape, strict=True))
        # A coarse level may divide by a zero that the exact result never meets.
        with np.errstate(all="ignore"):
            values = self._evaluate(self.formula, wanted, {})
        return np.broadcast_to(values, tuple(map(len, wanted))).astype(self.dtype)

    def _evaluate(self, formula: _Formula, box: tuple[range, ...], known: dict[Any, Any]) -> Any:
        """Return values that broadcast to the box. ``known`` saves reading an input twice."""
        if (formula, box) in known:
            return known[formula, box]
        match formula:
            case _Input(_, values, axes):
                data = self.inputs[values] if isinstance(values, int) else values
                cuts = tuple(slice(box[n].start, box[n].stop, box[n].step) for n in axes)
                result = data[cuts].reshape([len(r) if n in axes else 1 for n, r in enumerate(box)])
            case _Call(_, func, arguments):
                result = func(*[self._evaluate(each, box, known) for each in arguments])
            case _Join(_, axis, parts):
                layers = []
                for part, n in (parts[position] for position in box[axis]):
                    one = (*box[:axis], range(n, n + 1), *box[axis + 1 :])
                    layer = self._evaluate(part, one, known)
                    layers.append(np.broadcast_to(layer, tuple(map(len, one))))
                result = np.concatenate(layers, axis)
        known[formula, box] = result
        return result
