"""Which tiles of the picture can show anything. No ray is cast for the others."""

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.camera import Projection

TILE = 8  # pixels along the edge of the square that one workgroup draws
_DEALT_ROWS = 8


def covered_tiles(projection: Projection, corners: Floats) -> NDArray[np.uint32]:
    """The tiles under boxes of (box, 8, 3) world corners, packed as ``row << 16 | column``."""
    size = np.array(projection.size)
    counts = -(-size // TILE)
    in_view = projection.to_view(corners)
    pixel = projection.pixel_at(in_view[..., 2:])
    on_screen = size / 2 + in_view[..., :2] * (1, -1) / np.where(pixel > 0, pixel, 1)
    # A box that reaches behind a perspective eye can appear anywhere.
    around_eye = (pixel <= 0).any(axis=1)
    first = np.where(around_eye, 0, on_screen.min(axis=1) // TILE).clip(0, counts)
    stop = np.where(around_eye, counts, on_screen.max(axis=1) // TILE + 1).clip(0, counts)
    covered = np.zeros(counts[::-1], bool)
    for left, top, right, bottom in np.hstack([first, stop]).astype(int).tolist():
        covered[top:bottom, left:right] = True
    rows, columns = np.nonzero(covered)
    # A software driver gives each thread one stretch of the list; dealing rows out evens the load.
    order = np.argsort(rows % _DEALT_ROWS, kind="stable")
    return (rows << 16 | columns)[order].astype(np.uint32)
