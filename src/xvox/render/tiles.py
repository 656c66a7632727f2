"""Find the tiles of a picture that need rays, and submit them in short batches.

Windows resets a driver whose submission takes 2 s, so each batch is sized from the time that the
previous one took. Almost any change can make rays far slower, so a frame starts with only a few
tiles, unless it shows the same content as the previous frame from nearly the same place.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection
from xvox.render.device import MAX_FENCE_INCREMENT

Tiles = NDArray[np.uint32]  # each is packed as `(row << 16) | column`

_TILE = 8  # pixels along the edge of the square that one workgroup draws
_INTERLEAVED_ROWS = 8
_BATCH_SECONDS = 0.25  # the time that a batch should take
_FIRST_TILES, _FIRST_SLICE_TILES = 16, 8192  # a slice takes a single sample for each pixel
_MAX_GROWTH = 16  # a batch is at most this many times the tiles that have been timed
_RECOVERY = 1.05  # after a drop, the limit rises by this factor with each finished batch
_MAX_TRIES = 3  # for a batch of a single tile
_MIN_RUNS = 32
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# Two frames are alike if the camera turns by less than this angle, and the volume moves by less
# than this fraction of its own size and of the picture's.
_SMALL_TURN, _SMALL_MOVE = math.radians(15), 0.15


def _project_boxes(projection: Projection, corners: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the pixels of (box, 8, 3) corners, and which boxes reach behind a perspective eye."""
    in_view = projection.to_view(corners)
    pixel = projection.pixel_at(in_view[..., 2:])
    from_center = in_view[..., :2] * (1, -1) / np.where(pixel > 0, pixel, 1)
    return np.array(projection.size) / 2 + from_center, np.asarray((pixel <= 0).any(axis=1))


def find_covered_tiles(projection: Projection, corners: Floats) -> Tiles:
    """Return the tiles that some box covers. The boxes are (box, 8, 3) world corners."""
    counts = -(-np.array(projection.size) // _TILE)
    on_screen, around_eye = _project_boxes(projection, corners)
    # A box that reaches behind the eye can appear anywhere in the picture.
    first = np.where(around_eye, 0, on_screen.min(axis=1) // _TILE).clip(0, counts)
    stop = np.where(around_eye, counts, on_screen.max(axis=1) // _TILE + 1).clip(0, counts)
    covered = np.zeros(counts[::-1], bool)
    for left, top, right, bottom in np.hstack([first, stop]).astype(int).tolist():
        covered[top:bottom, left:right] = True
    rows, columns = np.nonzero(covered)
    # A software driver gives each thread one part of the list, so interleave rows to share work.
    order = np.argsort(rows % _INTERLEAVED_ROWS, kind="stable")
    return ((rows << 16) | columns)[order].astype(np.uint32)


@dataclass(frozen=True, eq=False)
class Workload:
    """The inputs that decide how long a frame takes. ``content`` is all but the camera."""

    content: object
    forward: Floats
    outline: Floats | None  # the volumes' corners as fractions of the picture, if all are ahead

    @classmethod
    def from_view(cls, content: object, view: Projection, corners: Floats) -> "Workload":
        # Inside a volume, a tiny move can take the eye from opaque voxels into slow, thin fog.
        ahead = ((corners - view.eye) @ view.forward > 0).all()
        outline = _project_boxes(view, corners)[0] / view.size if ahead else None
        return cls(content, view.forward, outline)

    def resembles(self, other: "Workload") -> bool:
        if self.outline is None or other.outline is None or self.content != other.content:
            return False
        extent = min(np.ptp(other.outline, axis=1).max(), 1)
        moved = np.abs(self.outline - other.outline).max() / extent
        return bool(moved < _SMALL_MOVE and self.forward @ other.forward > math.cos(_SMALL_TURN))


class BatchScheduler:
    def __init__(self) -> None:
        self._limit = float(MAX_FENCE_INCREMENT)
        # The previous frame's workload, number of tiles, and seconds.
        self._last: tuple[Workload, int, float] | None = None

    def run(
        self, tiles: Tiles, workload: Workload | None, draw: Callable[[Tiles, bool, bool], bool]
    ) -> None:
        """Call ``draw(batch, is_first, is_last)``, which returns whether the batch was finished.

        A slice, or the one ray of a pick, has no ``workload``.
        """
        size = self._choose_first_size(len(tiles), workload)
        done = failures = 0
        spent = 0.0
        order = None
        while done < len(tiles):
            batch = tiles
            stop = done + max(int(min(size, self._limit)), 1)
            if done or stop < len(tiles):
                order = _spread(len(tiles), stop) if order is None else order
                batch = tiles[np.sort(order[done:stop])]
            start = time.perf_counter()
            if draw(batch, done == 0, done + len(batch) == len(tiles)):
                seconds = max(time.perf_counter() - start, 1e-6)
                done += len(batch)
                spent += seconds
                failures = 0
                size = min(len(batch) * _BATCH_SECONDS / seconds, _MAX_GROWTH * done)
                self._limit = min(self._limit * _RECOVERY, MAX_FENCE_INCREMENT)
                continue
            self._limit = max(len(batch) / 4, 1)
            failures += len(batch) == 1
            if failures == _MAX_TRIES:
                raise RuntimeError(
                    "The graphics driver dropped the work for a picture, even in the smallest "
                    "batches. Crop the volume along the line of sight, pass a coarser level=, or "
                    "restart Python."
                )
        if workload is not None:
            self._last = workload, done, spent

    def _choose_first_size(self, count: int, workload: Workload | None) -> float:
        if workload is None:
            return _FIRST_SLICE_TILES
        if self._last is None or not workload.resembles(self._last[0]):
            return _FIRST_TILES
        # If this frame has fewer tiles, they may contain the same amount of work.
        _, tiles, seconds = self._last
        return min(min(count, tiles) * _BATCH_SECONDS / seconds, _MAX_GROWTH * tiles)


def _spread(count: int, first_size: int) -> NDArray[np.intp]:
    """Order the tiles so that each batch covers the picture evenly, and so predicts the next.

    Large batches take runs of neighbouring tiles, which suits the device's caches.
    """
    runs = np.arange(count) // max(first_size // _MIN_RUNS, 1)
    return np.argsort(runs * _GOLDEN_RATIO % 1, kind="stable")
