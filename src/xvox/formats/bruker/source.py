"""The frames in ``2dseq``, each with its own slope and offset."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.formats.bruker.geometry import Pack
from xvox.formats.bruker.parameters import Parameters
from xvox.formats.chunking import Box, require_sane_shape
from xvox.formats.packed import size_of
from xvox.formats.raw_source import RawSource
from xvox.geometry.affines import Floats
from xvox.storage.location import Location

_WORDS = {"_8bit_unsgn_int": "u1", "_16bit_sgn_int": "i2", "_32bit_sgn_int": "i4"}
_WORDS["_32bit_float"] = "f4"
_ORDERS = {"littleendian": "<", "bigendian": ">"}


@dataclass(frozen=True, eq=False)
class Frames:
    """The box ``kept`` of ``stored``. The two arrays of ``rescale`` broadcast to ``stored``."""

    stored: RawSource
    kept: tuple[range, ...]
    rescale: tuple[Floats, Floats] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.kept))

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.stored.chunks

    @property
    def dtype(self) -> np.dtype[Any]:
        stored = self.stored.dtype
        return stored if self.rescale is None else np.result_type(stored, np.float32)

    def read(self, box: Box) -> NDArray[Any]:
        picks = (kept[cut] for kept, cut in zip(self.kept, box, strict=True))
        box = tuple(slice(pick.start, pick.stop, pick.step) for pick in picks)
        values = self.stored.read(box).astype(self.dtype, copy=False)
        if self.rescale is not None:
            slope, offset = (np.broadcast_to(one, self.stored.shape)[box] for one in self.rescale)
            values *= slope
            values += offset
        return values


def open_frames(file: Location, visu: Parameters, pack: Pack, axis: int | None) -> Frames:
    """The axes are the frame groups, slowest first, and then those of one frame."""
    shape, dtype = (*(group.size for group in visu.groups), *pack.core), _dtype(visu)
    require_sane_shape(shape, "its shape")
    size, needed = size_of(file), math.prod(shape) * dtype.itemsize
    if size != needed:
        raise ValueError(
            f"its visu_pars describes {needed} bytes, but 2dseq has {size}. One is truncated, or "
            "they are of different reconstructions; copy both again."
        )
    across = (..., 0, *(np.newaxis for _ in pack.core))
    slope = visu.per_frame("VisuCoreDataSlope", default=1)[across]
    offset = visu.per_frame("VisuCoreDataOffs", default=0)[across]
    stored = RawSource(file, 0, shape, dtype, None, None, False, file.stamp())
    kept = tuple(pack.steps if n == axis else range(size) for n, size in enumerate(shape))
    return Frames(stored, kept, (slope, offset) if (slope != 1).any() or offset.any() else None)


def _dtype(visu: Parameters) -> np.dtype[Any]:
    if (word := _WORDS.get(visu.word("VisuCoreWordType").lower())) is None:
        raise visu.bad("VisuCoreWordType", f"one of {', '.join(_WORDS).upper()}")
    if (order := _ORDERS.get(visu.word("VisuCoreByteOrder").lower())) is None:
        raise visu.bad("VisuCoreByteOrder", "littleEndian or bigEndian")
    return np.dtype(order + word)
