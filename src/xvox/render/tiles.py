"""Which tiles of the picture can show anything. No ray is cast for the others.
Split a frame's tiles into submissions that are too short for a driver's watchdog.

Windows resets a driver whose submission takes 2 s. Each batch is sized by the time that the last
took. Almost any change can make rays far dearer, so a frame starts with a few tiles unless it is
the last one seen from nearly the same place.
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

TILE = 8  # pixels along the edge of the square that one workgroup draws
_DEALT_ROWS = 8

Tiles = NDArray[np.uint32]

_SECONDS = 0.25  # that a batch should take
_FIRST_TILES, _FIRST_SLICE_TILES = 16, 8192  # a slice takes a single sample for each pixel
_GROWTH = 16  # a batch is at most this many times the tiles that have been timed
_RECOVERY = 1.05  # after a drop, the limit rises by this factor with each finished batch
_TRIES = 3  # of a single tile
_MIN_RUNS = 32
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# Frames are alike if the camera turns less than this, and the volume moves less than this share
# of its own size and of the picture's.
_SMALL_TURN, _SMALL_MOVE = math.radians(15), 0.15


def screen_positions(projection: Projection, corners: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the pixels of (box, 8, 3) corners, and which boxes reach behind a perspective eye.

    Such a box can appear anywhere.
    """
    in_view = projection.to_view(corners)
    pixel = projection.pixel_at(in_view[..., 2:])
    from_center = in_view[..., :2] * (1, -1) / np.where(pixel > 0, pixel, 1)
    return np.array(projection.size) / 2 + from_center, np.asarray((pixel <= 0).any(axis=1))


def find_covered_tiles(projection: Projection, corners: Floats) -> NDArray[np.uint32]:
    """The tiles under boxes of (box, 8, 3) world corners, packed as ``row << 16 | column``."""
    counts = -(-np.array(projection.size) // TILE)
    on_screen, around_eye = screen_positions(projection, corners)
    first = np.where(around_eye, 0, on_screen.min(axis=1) // TILE).clip(0, counts)
    stop = np.where(around_eye, counts, on_screen.max(axis=1) // TILE + 1).clip(0, counts)
    covered = np.zeros(counts[::-1], bool)
    for left, top, right, bottom in np.hstack([first, stop]).astype(int).tolist():
        covered[top:bottom, left:right] = True
    rows, columns = np.nonzero(covered)
    # A software driver gives each thread one stretch of the list; dealing rows out evens the load.
    order = np.argsort(rows % _DEALT_ROWS, kind="stable")
    return (rows << 16 | columns)[order].astype(np.uint32)


@dataclass(frozen=True, eq=False)
class Workload:
    """What the cost of rays depends on. ``content`` is everything but the camera."""

    content: object
    forward: Floats
    outline: Floats | None  # the volumes' corners as shares of the picture, if all lie ahead

    @classmethod
    def of(cls, content: object, view: Projection, corners: Floats) -> "Workload":
        # An eye that cuts the volume can pass from opaque matter into fog with the least step.
        ahead = ((corners - view.eye) @ view.forward > 0).all()
        outline = screen_positions(view, corners)[0] / view.size if ahead else None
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
        # The last frame of rays, with its tiles and seconds.
        self._last: tuple[Workload, int, float] | None = None

    def run(
        self, tiles: Tiles, workload: Workload | None, draw: Callable[[Tiles, bool, bool], bool]
    ) -> None:
        """Call ``draw(batch, is_first, is_last)``, which returns whether the batch was finished.

        A slice, or the one ray of a pick, has no ``workload``.
        """
        size, done, failures, spent = self._first_size(len(tiles), workload), 0, 0, 0.0
        order = None
        while done < len(tiles):
            batch, stop = tiles, done + max(int(min(size, self._limit)), 1)
            if done or stop < len(tiles):
                order = _spread(len(tiles), stop) if order is None else order
                batch = tiles[np.sort(order[done:stop])]
            start = time.perf_counter()
            if draw(batch, done == 0, done + len(batch) == len(tiles)):
                seconds = max(time.perf_counter() - start, 1e-6)
                done, failures, spent = done + len(batch), 0, spent + seconds
                size = min(len(batch) * _SECONDS / seconds, _GROWTH * done)
                self._limit = min(self._limit * _RECOVERY, MAX_FENCE_INCREMENT)
                continue
            self._limit = max(len(batch) / 4, 1)
            if (failures := failures + (len(batch) == 1)) == _TRIES:
                raise RuntimeError(
                    "The graphics driver dropped the work for a picture, even in the smallest "
                    "batches. Crop the volume along the line of sight, pass a coarser level=, or "
                    "restart Python."
                )
        if workload is not None:
            self._last = workload, done, spent

    def _first_size(self, count: int, workload: Workload | None) -> float:
        if workload is None:
            return _FIRST_SLICE_TILES
        if self._last is None or not workload.resembles(self._last[0]):
            return _FIRST_TILES
        # If there are fewer tiles now, the same work may be packed into them.
        _, tiles, seconds = self._last
        return min(min(count, tiles) * _SECONDS / seconds, _GROWTH * tiles)


def _spread(count: int, first_size: int) -> NDArray[np.intp]:
    """Order tiles so that every stretch covers the picture evenly, and so predicts the next.

    Large batches take runs of neighbours, which suits the device's caches.
    """
    runs = np.arange(count) // max(first_size // _MIN_RUNS, 1)
    return np.argsort(runs * _GOLDEN_RATIO % 1, kind="stable")
