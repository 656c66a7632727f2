"""What every format provides: `Signs` in its package, and `Reader` in its ``reader`` module."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import xarray as xr

from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.spaces import Space
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location

if TYPE_CHECKING:
    from xvox.model.stored import StoredPyramid


@dataclass(frozen=True)
class ImageDescriptor:
    """All that the headers say. ``dims`` names each level's axes, and ends with k, j, i.

    An image with poses, or with labels that are not its positions, has one level and an
    ``index``, which stands for that level's matrix, ``frame`` and ``spaces``.

    The attribute ``image-label`` marks labels. ``is_intensities`` is for a file that says that
    its values were measured, as a CT does: they are then interpolated, whatever their dtype.
    """

    pyramid: "StoredPyramid"
    dims: tuple[str, ...]
    frame: WorldFrame
    coords: Mapping[Hashable, xr.Variable] = field(default_factory=dict)
    name: str | None = None
    spaces: Mapping[str, Space] = field(default_factory=dict)
    attrs: Mapping[Hashable, Any] = field(default_factory=dict)
    index: VoxelToWorldIndex | None = None
    is_intensities: bool = False


class Signs(Protocol):
    """How to know the format. It is imported for every opening, so it loads no library."""

    ENDINGS: tuple[str, ...]  # in lower case, without ".gz"

    def matches_file(self, location: Location, start: bytes) -> bool:
        """``start`` is the first 4 KiB."""

    def matches_folder(self, location: Location) -> bool: ...


class ImageSelectionError(ValueError):
    """The caller must choose, or chose wrongly. The file is not at fault."""


class OtherFormatError(ImageSelectionError):
    """A reader has found a format that shares its name ending."""

    def __init__(self, format: str) -> None:
        super().__init__(f"it is of the format {format!r}. Pass that, or leave format= out.")
        self.format = format


class Reader(Protocol):
    def read(self, location: Location, image: str | None) -> ImageDescriptor:
        """Read headers only. Raise ValueError with the cause and the remedy for a bad file.

        Keyword-only parameters are the format's options, which `xvox.open` passes on.
        """

    def check_orientation(self, location: Location, image: str | None) -> OrientationReport:
        """Report on the file's orientation, under the format's own axis names."""


def require_no_image(image: str | None, what: str) -> None:
    if image is not None:
        raise ImageSelectionError(f"{what} holds one image, so image={image!r} does not apply.")
