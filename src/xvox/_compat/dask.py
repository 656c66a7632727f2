"""Everything that xvox takes from dask beyond its stable interface.

``import xvox`` loads this module but must not load dask, so each function imports what it needs.
"""

import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
# dask's form of chunks: their lengths along each axis.
Chunks = tuple[tuple[int, ...], ...]

_ORIGIN = "read from"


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


def wrap_as_subclass(cls: type[T], source: Any, chunks: Chunks, name: str, origin: object) -> T:
    """Wrap an array-like in a subclass of ``Array``, and record ``origin`` in its graph."""
    import dask.array

    refuse_query_planning()
    meta = np.empty((0,) * source.ndim, source.dtype)
    plain = dask.array.from_array(source, chunks, name, meta=meta, inline_array=True, fancy=False)
    array = cls(plain.dask, name, chunks, meta=meta)  # type: ignore[call-arg]
    plain.dask.layers[name].collection_annotations[_ORIGIN] = origin
    return array


def read_origins(array: Any) -> set[Any]:
    """Return the origins that `wrap_as_subclass` recorded anywhere in a dask array's graph."""
    refuse_query_planning()
    annotations = (layer.collection_annotations or {} for layer in array.dask.layers.values())
    return {annotation[_ORIGIN] for annotation in annotations if annotation.get(_ORIGIN)}


def build_array(
    name: str, tasks: Mapping[Any, Any], chunks: Chunks, dtype: np.dtype[Any], inputs: Sequence[Any]
) -> Any:
    """Return the dask array whose chunks are the tasks ``(name, ...)``, which use ``inputs``."""
    import dask.array
    from dask.highlevelgraph import HighLevelGraph

    refuse_query_planning()
    graph = HighLevelGraph.from_collections(name, tasks, inputs)
    return dask.array.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def has_custom_scheduling() -> bool:
    """Return whether the user has chosen where tasks run, or watches them with a callback."""
    from dask import base, callbacks, config

    settings = (config.get(name, None) for name in ("num_workers", "pool"))
    return bool(base.get_scheduler() or any(settings) or callbacks.Callback.active)


def is_scheduled_on_threads() -> bool:
    from dask import base, threaded

    return base.get_scheduler() in (None, threaded.get)


def forget_thread_pools() -> None:
    """Drop dask's pools in a forked child, which lacks their threads and would wait forever."""
    if threaded := sys.modules.get("dask.threaded"):
        vars(threaded).update(default_pool=None, pools_lock=threading.Lock())
        threaded.pools.clear()
