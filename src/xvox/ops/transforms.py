"""`Transform`, which knows its world, and the parsing of everything that ``transform=`` takes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.geometry.affines import VOXEL_DIMS, Floats, as_affine, transform_points
from xvox.model.assemble import to_canonical
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.points import parse_positions
from xvox.model.properties import get_grid, get_index
from xvox.model.vectors import (
    DISPLACEMENT,
    find_component_dim,
    frame_to_world,
    sort_components,
)
from xvox.ops.displacement import Field, Step, join_matrices
from xvox.orientation.vocabulary import LETTERS, parse_world_terms, split_term

LPS_MM = WorldFrame("mm", parse_world_terms("LPS"))
RAS_MM = WorldFrame("mm", parse_world_terms("RAS"))


@dataclass(frozen=True, eq=False, repr=False)
class Transform:
    """Maps a point of the fixed image to the matching point of the moving image.

    That is the direction in which ``resample_like`` applies it, whichever way its file ran.
    ``world`` below is an array, whose unit and frame are used, or a code such as ``"RAS"``, in mm.
    """

    _steps: tuple[Step, ...]
    _frame: WorldFrame

    direction = "fixed-to-moving"

    @property
    def units(self) -> str | None:
        """The unit of the transform's own world."""
        return self._frame.units

    @property
    def orientation(self) -> str | None:
        """Where x, y and z of the transform's own world point, such as ``"LPS"``."""
        sides = [LETTERS.get(split_term(term or "")[1], "") for term in self._frame.terms[::-1]]
        return "".join(sides) if all(sides) else None

    @property
    def is_linear(self) -> bool:
        return not any(isinstance(step, Field) for step in self._steps)

    def inverse(self) -> "Transform":
        """Return the transform that swaps the fixed and the moving image. It must be linear."""
        self._require_linear("inverted", "Read the inverse warp that its tool wrote.")
        return Transform((np.linalg.inv(join_matrices(self._steps)),), self._frame)

    def to_matrix(self, world: xr.DataArray | str) -> Floats:
        """Return the (4, 4) matrix for points (z, y, x) of ``world``. It must be linear."""
        self._require_linear("given as a matrix", "Pass the transform itself to resample_like.")
        return join_matrices(self.express_in(_parse_world(world)))

    def transform_points(self, points: ArrayLike, world: xr.DataArray | str) -> Floats:
        """Move points of shape (..., 3). They are (z, y, x) in ``world``, before and after.

        A data frame's columns z, y and x are taken by name, and the centroids of ``measure`` are
        converted from their own world.
        """
        frame = _parse_world(world)
        given = parse_positions(points, frame)
        moved: Floats = given.reshape(-1, 3)
        for step in self.express_in(frame):
            moved = step.move(moved) if isinstance(step, Field) else transform_points(step, moved)
        return moved.reshape(given.shape)

    def express_in(self, frame: WorldFrame) -> list[Step]:
        there = frame_to_frame(self._frame, frame)
        back = np.linalg.inv(there)
        return [
            step.transform(there) if isinstance(step, Field) else there @ step @ back
            for step in self._steps
        ]

    def _require_linear(self, action: str, remedy: str) -> None:
        if not self.is_linear:
            raise ValueError(f"A transform with a displacement field cannot be {action}. {remedy}")

    def __array__(self, *_: object, **__: object) -> Floats:
        raise TypeError("This needs a matrix, which depends on a world. Call to_matrix(array).")

    def __repr__(self) -> str:
        names = (f"field {s.grid.shape}" if isinstance(s, Field) else "affine" for s in self._steps)
        world = f"{self.orientation or 'unknown frame'}, {self.units or 'unknown unit'}"
        return f"<Transform {self.direction} ({world}): {', then '.join(names)}>"


def _parse_world(world: xr.DataArray | str) -> WorldFrame:
    if isinstance(world, xr.DataArray):
        return get_index(world).frame
    if not isinstance(world, str):
        raise TypeError(f"world must be an array or a code such as 'RAS', not {world!r:.80}.")
    return WorldFrame("mm", parse_world_terms(world))


def parse_transform(given: Any) -> list[Transform | Floats]:
    """Return the links of a chain, in the order in which a point passes through them."""
    if isinstance(given, Transform):
        return [given]
    if isinstance(given, xr.DataArray) and given.ndim > 2:
        return [parse_field(given)]
    if isinstance(given, str) or hasattr(given, "__fspath__"):
        raise TypeError(f"Read the transform {str(given)!r} first, with xvox.read_transform.")
    if isinstance(given, tuple) and hasattr(given, "transform"):  # what register_volume returns
        return parse_transform(given.transform)
    if isinstance(given, list | tuple) and not all(map(_is_row, given)):
        return [link for part in given for link in parse_transform(part)]
    matrix = as_affine(given, "transform")
    if matrix.ndim != 2:
        raise ValueError(f"transform must be one (4, 4) matrix, not of shape {matrix.shape}.")
    return [matrix]


def _is_row(part: Any) -> bool:
    is_listed = isinstance(part, list | tuple | np.ndarray)
    return is_listed and all(isinstance(item, int | float | np.number) for item in part)


def parse_field(array: xr.DataArray) -> Transform:
    array = sort_components(to_canonical(array))
    dim, frame = find_component_dim(array), get_index(array).frame
    kind = None if dim is None else array[dim].attrs["kind"]
    if kind not in (DISPLACEMENT, "vector", "3-vector") or array.dtype.kind == "c":
        raise ValueError(
            f"This image of sizes {dict(array.sizes)} is not a displacement field along known "
            "axes, as ITK and ANTs write it. Convert a warp of FSL, SPM or NiftyReg to ITK's form, "
            "or give its components a coordinate with kind='displacement' and their frame."
        )
    # ITK does not say that its vectors are lengths, and converts the unit of only some formats.
    if kind != DISPLACEMENT and frame.units not in ("mm", None):
        raise ValueError(
            f"This field's grid is in {frame.units}, and its vectors state no unit. If they are in "
            "mm, call convert_units('mm'). If they are in its own unit, set kind='displacement'."
        )
    others = [other for other in array.dims if other not in (dim, *VOXEL_DIMS)]
    if several := [other for other in others if array.sizes[other] > 1]:
        raise ValueError(f"This array has several fields along {several}. Select one.")
    array = array.isel(dict.fromkeys(others, 0)).transpose(dim, *VOXEL_DIMS)
    to_world = frame_to_world(array[dim].variable)
    assert to_world is not None
    return Transform((Field(array.data, get_grid(array), to_world[:, ::-1]),), frame)


def get_frames(links: Iterable[Transform | Floats]) -> list[WorldFrame]:
    return [link._frame for link in links if isinstance(link, Transform)]


def join_chain(links: list[Transform | Floats], frames: list[WorldFrame]) -> Transform:
    """Return one transform in the first frame, which is also that of any bare matrix.

    What it leaves unknown is taken from the further frames, or else from the links' own.
    """
    known = [*frames, *get_frames(links)]
    units = next((frame.units for frame in known if frame.units), None)
    frame = replace(next((frame for frame in known if any(frame.terms)), known[0]), units=units)
    parts = (link.express_in(frame) if isinstance(link, Transform) else [link] for link in links)
    return Transform(tuple(step for part in parts for step in part), frame)
