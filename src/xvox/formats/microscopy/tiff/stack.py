"""`Stack`, one image in TIFF files, which every kind of TIFF metadata is turned into."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.formats.calibration import Calibration
from xvox.formats.extension import Extension
from xvox.storage.location import Location

USE_BIOIO = "Open it with bioio, as the manual's page on TIFF and bare arrays shows."


@dataclass(frozen=True, eq=False)
class Stack:
    """``planes`` is as in `TiffSource`. ``axes`` has a letter for each axis of that source.

    The letters are tifffile's: T, C, Z, Y, X, S for the samples of a pixel, and Q or I for an axis
    of unknown meaning. An axis of length 1 is dropped, unless its letter is in ``kept``.
    ``coarser`` has the planes of levels that are pages of their own, and not SubIFDs. ``notes`` are
    the warnings to give if the image is opened.
    """

    files: tuple[Location, ...]
    planes: NDArray[np.int64]
    axes: str
    calibration: Calibration
    coords: Mapping[Hashable, xr.Variable] = field(default_factory=dict)
    coarser: tuple[NDArray[np.int64], ...] = ()
    notes: tuple[str, ...] = ()
    kept: str = ""
    extension: Extension | None = None

    @property
    def count(self) -> int:
        return math.prod(self.planes.shape[:-1])


def make_channel_coords(coords: Mapping[str, list[Any]]) -> dict[Hashable, xr.Variable]:
    """A single channel has no dimension, so its coordinates are scalars."""
    return {
        name: xr.Variable("channel", values) if len(values) > 1 else xr.Variable((), values[0])
        for name, values in coords.items()
    }
