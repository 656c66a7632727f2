"""What every reader provides. A reader is a module with the two functions of `Reader`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import xarray as xr

from xvox.model.frame import WorldFrame
from xvox.model.spaces import Space
from xvox.model.stored import StoredPyramid
from xvox.orientation.report import OrientationReport
from xvox.storage.location import Location


@dataclass(frozen=True)
class Image:
    """All that the headers say. ``dims`` names each level's axes, and ends with k, j, i."""

    pyramid: StoredPyramid
    dims: tuple[str, ...]
    frame: WorldFrame
    coords: Mapping[Hashable, xr.Variable] = field(default_factory=dict)
    name: str | None = None
    spaces: Mapping[str, Space] = field(default_factory=dict)
    attrs: Mapping[Hashable, Any] = field(default_factory=dict)


class Reader(Protocol):
    def read(self, location: Location, image: str | None) -> Image:
        """Read headers only. Raise ValueError with the cause and the remedy for a bad file."""

    def check_orientation(self, location: Location, image: str | None) -> OrientationReport:
        """Report on the file's orientation, under the format's own axis names."""


def require_no_image(image: str | None, what: str) -> None:
    if image is not None:
        raise ValueError(f"{what} holds one image, so image={image!r} does not apply.")
