"""Write an array of any size with few tasks, each of which reads many blocks by itself."""

import uuid
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dask.array.core import normalize_chunks

from xvox.multiscale.chunks import Box, count_blocks, grow_block, to_box, walk_boxes
from xvox.multiscale.tasks import (
    BlockFunction,
    Loop,
    get_direct_source,
    map_boxes,
    map_writes,
    may_loop,
    to_blocks,
)
from xvox.storage.location import Location
from xvox.storage.target import Target

MAX_BOX_TASKS = 2**12  # enough for a large cluster, in a graph that takes about a second


def plan_block_writes(
    function: BlockFunction, data: Any, block: tuple[int, ...], target: Target
) -> Any:
    """Return what `run_writes` needs to call ``function`` on ``data`` in blocks of one shape."""
    if (source := get_direct_source(data)) is None:
        return map_writes(function, to_blocks(data, block))
    if may_loop():
        copy, count = (
            partial(_copy_blocks, function, source, block),
            count_blocks(data.shape, block),
        )
        return Loop(copy, walk_boxes(to_box(data.shape), [block]), count)

    def is_too_small(box: list[int], _: list[int]) -> bool:
        return count_blocks(data.shape, box) > MAX_BOX_TASKS

    box = tuple(grow_block(block, data.shape, range(data.ndim), is_too_small))
    source = source if box == block else stop_with_save(source, target)
    copy = partial(_copy_blocks, function, source, block)
    return map_boxes(copy, normalize_chunks(box, data.shape))


def _copy_blocks(function: BlockFunction, source: Any, block: tuple[int, ...], box: Box) -> None:
    for part in walk_boxes(box, [block]):
        function([cut.start for cut in part], np.asarray(source[part]))


def stop_with_save(source: Any, target: Target) -> Any:
    """Return a source that fails once the save to ``target`` has ended.

    A cluster cannot stop a running task, and a long one would go on writing after a failure.
    """
    scratch, name = target.scratch("running"), uuid.uuid4().hex
    scratch.put(name, b"")
    return _SourceOfSave(source, scratch.location.child(name))


@dataclass(frozen=True)
class _SourceOfSave:
    source: Any
    mark: Location

    def __getitem__(self, box: Box) -> Any:
        if self.mark.read_if_present(1) is None:
            raise OSError(
                f"{self.mark} is not there, so the save has ended. If it has not, let every worker "
                "see the target's folder under the same path."
            )
        return self.source[box]
