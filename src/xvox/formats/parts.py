"""What the readers of images that come in several files, or several to a folder, share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.flow.errand import for_each
from xvox.formats.chunking import Box, ChunkPiece, pieces_under, shape_of
from xvox.formats.contract import ImageSelectionError
from xvox.model.selection import VoxelSource

_MAX_LISTED = 30


@dataclass(frozen=True, eq=False)
class JoinedSource:
    """``parts`` have one shape, with as many axes as ``shape``, and fill that in C order."""

    parts: tuple[VoxelSource, ...]
    shape: tuple[int, ...]
    threads: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parts[0].dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.parts[0].chunks

    def read(self, box: Box) -> NDArray[Any]:
        values, each = np.empty(shape_of(box, self.shape), self.dtype), self.parts[0].shape
        counts = [whole // part for whole, part in zip(self.shape, each, strict=True)]

        def put(piece: ChunkPiece) -> None:
            part = self.parts[int(np.ravel_multi_index(piece.number, counts))]
            values[piece.place] = part.read(piece.within)

        for_each(put, pieces_under(box, self.shape, each), self.threads)
        return values


def select_image(images: Mapping[str, str], image: str | None) -> str:
    """``images`` has a description for each value of ``image=``."""
    if image in images or (image is None and len(images) == 1):
        return next(iter(images)) if image is None else image
    listed = [f"\n  {key!r}: {text}" for key, text in images.items()]
    more = f"\n  and {len(listed) - _MAX_LISTED} more" if len(listed) > _MAX_LISTED else ""
    cause = f"it holds {len(images)} images" if image is None else f"it has no image {image!r}"
    raise ImageSelectionError(f"{cause}. Choose with image=:{''.join(listed[:_MAX_LISTED])}{more}")
