"""Everything that xvox takes from dask beyond its stable interface.

``import xvox`` loads this module but must not load dask, so each function imports what it needs.
"""

import itertools
import math
import operator
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
# dask's form of chunks: their lengths along each axis.
Chunks = tuple[tuple[int, ...], ...]

_ORIGIN = "read from"
_RECORD = "read as"
_MAX_CONSTANT_SIZE = 2**16
_OPERATORS = "abs add and_ eq floordiv ge gt invert le lshift lt mod mul ne neg or_ pos pow rshift"
# Besides ufuncs, the functions whose result at an element depends on that element alone.
_ELEMENTWISE = (
    *(getattr(operator, name) for name in (*_OPERATORS.split(), "sub", "truediv", "xor")),
    *(np.where, np.clip, np.round, np.real, np.imag, np.angle, np.isclose, np.nan_to_num),
)


class EqualToBase(type):
    """Metaclass that makes a subclass of dask's ``Array`` compare equal to ``Array``.

    xarray collects the types of a call's chunked arrays in a set, and raises "Mixing chunked array
    types" if there are two. With this metaclass, the set has one member.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def refuse_query_planning() -> None:
    """Raise if dask's arrays are expressions, which have no graph layers and no constructor."""
    import dask.array

    if dask.array.array_expr_enabled():
        raise RuntimeError(
            "xvox does not support dask's experimental setting array.query-planning. Turn it off "
            "(unset DASK_ARRAY__QUERY_PLANNING, or edit dask's configuration) and restart Python."
        )


def wrap_as_subclass(
    cls: type[T], source: Any, chunks: Chunks, name: str, origin: object, record: object = None
) -> T:
    """Wrap an array-like in a subclass of ``Array``. Its graph keeps ``origin`` and ``record``."""
    import dask.array

    refuse_query_planning()
    meta = np.empty((0,) * source.ndim, source.dtype)
    plain = dask.array.from_array(source, chunks, name, meta=meta, inline_array=True, fancy=False)
    array = cls(plain.dask, name, chunks, meta=meta)  # type: ignore[call-arg]
    plain.dask.layers[name].collection_annotations.update({_ORIGIN: origin, _RECORD: record})
    return array


def read_origins(array: Any) -> set[Any]:
    """Return the origins that `wrap_as_subclass` recorded anywhere in a dask array's graph."""
    refuse_query_planning()
    annotations = (layer.collection_annotations or {} for layer in array.dask.layers.values())
    return {annotation[_ORIGIN] for annotation in annotations if annotation.get(_ORIGIN)}


class Operand(NamedTuple):
    """An array that a step uses. Its axis ``n`` runs along axis ``axes[n]`` of the step's result,
    where it takes ``indices[n]``. An axis that runs along None takes one index for all positions.
    """

    name: str
    axes: tuple[int | None, ...]
    indices: tuple[Sequence[int], ...]


@dataclass(frozen=True)
class Step:
    """How an array in a graph is made. With no other field set, it is its one operand."""

    dtype: np.dtype[Any]
    operands: tuple[Operand, ...] = ()
    func: Callable[..., Any] | None = None  # applied to the operands, element by element
    join_axis: int | None = None  # along which the operands are concatenated
    values: Any = None  # a small NumPy array, which is broadcast
    record: Any = None  # as given to `wrap_as_subclass`


def read_step(array: Any, name: str, elementwise: Collection[Any] = ()) -> Step | None:
    """Return the step that makes ``name`` in a dask array's graph, or None for any other kind.

    ``elementwise`` has further functions that treat each element by itself. The cost grows with the
    chunks along each axis, and not with their product.
    """
    from dask.blockwise import Blockwise

    graph = array.dask
    layer, inputs = graph.layers[name], sorted(graph.dependencies[name])
    notes = {key: graph.layers[key].collection_annotations or {} for key in (name, *inputs)}
    chunks: dict[str, Any] = {key: note.get("chunks") for key, note in notes.items()}
    if any(
        known is None or not all(sum(along) > 0 for along in known) for known in chunks.values()
    ):
        return None  # It is not an array, or is empty, or has an unknown length.
    make = partial(Step, np.dtype(notes[name]["dtype"]))
    kind = name.rpartition("-")[0]
    if record := notes[name].get(_RECORD):
        return make(record=record)
    if not inputs:
        values = _read_constant(layer, name, chunks[name])
        return None if values is None else make(values=values)
    if isinstance(layer, Blockwise):
        found = _read_blockwise(layer, chunks, elementwise)
        return found and make(*found)
    if kind == "concatenate":
        axis, parts = _read_concatenation(layer, name, chunks)
        return make(tuple(_align(part, chunks[part]) for part in parts), join_axis=axis)
    if kind in ("rechunk-merge", "broadcast_to"):
        return make((_align(inputs[0], chunks[inputs[0]], len(chunks[name])),))
    if kind == "getitem" and len(inputs) == 1:
        return make((_read_indexing(layer, name, inputs[0], chunks),))
    return None


def _align(name: str, chunks: Chunks, ndim: int | None = None) -> Operand:
    """Return the operand that is a whole array, broadcast by NumPy's rules if ``ndim`` is given."""
    indices = tuple(range(sum(along)) for along in chunks)
    if ndim is None:
        return Operand(name, tuple(range(len(chunks))), indices)
    pairs = enumerate(indices, ndim - len(chunks))
    return Operand(name, tuple(axis if len(along) > 1 else None for axis, along in pairs), indices)


def _read_constant(layer: Any, name: str, chunks: Chunks) -> Any:
    from dask.blockwise import Blockwise

    if isinstance(layer, Blockwise):
        # xarray's isnull of integers is one of these. Its task takes the shape of a chunk.
        is_full = name.rpartition("-")[0].removesuffix("_like") in ("zeros", "ones", "full")
        return layer.task.func((1,) * len(chunks)) if is_full else None
    if math.prod(map(sum, chunks)) > _MAX_CONSTANT_SIZE:
        return None
    blocks = np.empty(list(map(len, chunks)), object)
    for number in np.ndindex(blocks.shape):
        blocks[number] = block = layer.get((name, *number))
        if type(block) is not np.ndarray:
            return None
    return np.block(blocks.tolist())


def _read_blockwise(
    layer: Any, chunks: dict[str, Chunks], elementwise: Collection[Any]
) -> tuple[tuple[Operand, ...], Callable[..., Any] | None] | None:
    from dask.array.chunk import astype
    from dask.array.core import _enforce_dtype

    func, options, result = layer.task.func, layer.task.kwargs, chunks[layer.output]
    arrays = [(name, letters) for name, letters in layer.indices if letters is not None]
    if {name for name, _ in arrays} != set(chunks) - {layer.output}:
        return None
    if func is np.transpose and len(layer.indices) == 1 and "axes" in options:
        name, letters = arrays[0]
        axes = tuple(map(layer.output_indices.index, letters))
        is_whole = tuple(np.argsort(axes)) == options["axes"]  # and not each chunk in its place
        return ((_align(name, chunks[name])._replace(axes=axes),), None) if is_whole else None
    inner = options["enforce_dtype_function"] if func is _enforce_dtype else func
    is_ufunc = isinstance(inner, np.ufunc) and inner.signature is None and inner.nout == 1
    if not (is_ufunc or inner in (*_ELEMENTWISE, astype, *elementwise)):
        return None
    scalars = {n: value for n, (value, letters) in enumerate(layer.indices) if letters is None}
    if any(np.asarray(value, object).ndim for value in (*scalars.values(), *options.values())):
        return None
    for name, letters in arrays:
        # map_blocks pairs chunks by their numbers, wherever they lie.
        pairs = zip(chunks[name][::-1], result[::-1], strict=False)
        is_aligned = letters == layer.output_indices[len(result) - len(letters) :]
        if not is_aligned or any(own not in (along, (1,)) for own, along in pairs):
            return None
    operands = tuple(_align(name, chunks[name], len(result)) for name, _ in arrays)
    return operands, partial(_call_with_scalars, partial(func, **options), scalars)


def _call_with_scalars(func: Callable[..., Any], scalars: dict[int, Any], *arrays: Any) -> Any:
    arguments = list(arrays)
    for position, value in scalars.items():
        arguments.insert(position, value)
    return func(*arguments)


def _list_keys_along(name: str, chunks: Chunks, axis: int) -> list[tuple[Any, ...]]:
    numbers = (range(len(along) if n == axis else 1) for n, along in enumerate(chunks))
    return list(itertools.product([name], *numbers))


def _read_concatenation(layer: Any, name: str, chunks: dict[str, Chunks]) -> tuple[int, list[str]]:
    """Return the axis and the parts in order. Each chunk of the layer is a part's chunk's key."""
    result = chunks[name]
    first = chunks[layer[(name, *(0 for _ in result))][0]]
    axis = list(map(operator.ne, first, result)).index(True)
    keys = (layer[key] for key in _list_keys_along(name, result, axis))
    return axis, [part for part, *number in keys if not any(number)]


def _read_indexing(layer: Any, name: str, source: str, chunks: dict[str, Chunks]) -> Operand:
    """Find what is selected by running one row of the layer's tasks along each axis on probes."""
    edges = [[0, *itertools.accumulate(along)] for along in chunks[source]]

    def run(key: Any) -> Any:
        if key in layer:
            return layer[key]({needed: run(needed) for needed in layer[key].dependencies})
        spans = (np.arange(*along[n : n + 2]) for along, n in zip(edges, key[1:], strict=True))
        return _Probe(tuple(range(len(edges))), dict(enumerate(spans)))

    first = run((name, *(0 for _ in chunks[name])))
    axes: list[int | None] = [None] * len(edges)
    indices = dict(first.indices)
    for axis, own in enumerate(first.axes):
        if own is not None:
            row = map(run, _list_keys_along(name, chunks[name], axis))
            axes[own], indices[own] = axis, np.concatenate([probe.indices[own] for probe in row])
    return Operand(source, tuple(axes), tuple(along.tolist() for along in indices.values()))


@dataclass(frozen=True)
class _Probe:
    """Stands in for a chunk, and holds its indices along each of the source's axes, not values."""

    axes: tuple[int | None, ...]  # the source's axis for each, or None for a new one
    indices: dict[Any, Any]

    def __getitem__(self, key: tuple[Any, ...]) -> "_Probe":
        rest, axes, indices = iter(self.axes), [], dict(self.indices)
        for part in key:
            axis = None if part is None else next(rest)
            if axis is not None:
                indices[axis] = np.atleast_1d(indices[axis][part])
            if part is None or isinstance(part, slice) or np.ndim(part):
                axes.append(axis)
        return _Probe((*axes, *rest), indices)

    def __array_function__(self, func: Any, types: Any, args: Any, options: Any) -> "_Probe":
        """Do np.concatenate or np.take, with which dask selects by a list."""
        own = self.axes[options["axis"]]
        if func is np.take:
            return _Probe(self.axes, self.indices | {own: self.indices[own][args[1]]})
        joined = func([probe.indices[own] for probe in args[0]])
        return _Probe(self.axes, self.indices | {own: joined})


def build_array(
    name: str, tasks: Mapping[Any, Any], chunks: Chunks, dtype: np.dtype[Any], inputs: Sequence[Any]
) -> Any:
    """Return the dask array whose chunks are the tasks ``(name, ...)``, which use ``inputs``."""
    import dask.array
    from dask.highlevelgraph import HighLevelGraph

    refuse_query_planning()
    graph = HighLevelGraph.from_collections(name, tasks, inputs)
    return dask.array.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _find_scheduler() -> Any:
    """Return the scheduler that the user has chosen, if any."""
    from dask import base, config

    # dask would import distributed to look for a client, which takes 0.2 s and 15 MiB.
    may_be_chosen = "distributed" in sys.modules or config.get("scheduler", None)
    return base.get_scheduler() if may_be_chosen else None


def has_callbacks() -> bool:
    """Return whether the user watches dask's tasks, as with a progress bar."""
    from dask import callbacks

    return bool(callbacks.Callback.active)


def has_custom_scheduling() -> bool:
    """Return whether the user has chosen where tasks run, or watches them with a callback."""
    from dask import config

    settings = (config.get(name, None) for name in ("num_workers", "pool"))
    return bool(_find_scheduler() or any(settings) or has_callbacks())


def is_scheduled_on_threads() -> bool:
    from dask import threaded

    return _find_scheduler() in (None, threaded.get)


def forget_thread_pools() -> None:
    """Drop dask's pools in a forked child, which lacks their threads and would wait forever."""
    if threaded := sys.modules.get("dask.threaded"):
        vars(threaded).update(default_pool=None, pools_lock=threading.Lock())
        threaded.pools.clear()
