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
    _is_itk: bool = False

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
        return replace(self, _steps=(np.linalg.inv(join_matrices(self._steps)),))

    def to_matrix(self, world: xr.DataArray | str) -> Floats:
        """Return the (4, 4) matrix for points (z, y, x) of ``world``. It must be linear."""
        self._require_linear("given as a matrix", "Pass the transform itself to resample_like.")
        return join_matrices(self.express_in(self._parse_world(world)))

    def transform_points(self, points: ArrayLike, world: xr.DataArray | str) -> Floats:
        """Move points of shape (..., 3). They are (z, y, x) in ``world``, before and after.

        A data frame's columns z, y and x are taken by name, and the centroids of ``measure`` are
        converted from their own world.
        """
        frame = self._parse_world(world)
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

    def _parse_world(self, world: xr.DataArray | str) -> WorldFrame:
        if isinstance(world, str):
            return WorldFrame("mm", parse_world_terms(world))
        if not isinstance(world, xr.DataArray):
            raise TypeError(f"world must be an array or a code such as 'RAS', not {world!r:.80}.")
        frame = get_index(world).frame
        if self._is_itk:
            require_placed_as_by_itk(frame)
        return frame

    def _require_linear(self, action: str, remedy: str) -> None:
        if not self.is_linear:
            raise ValueError(f"A transform with a displacement field cannot be {action}. {remedy}")

    def __array__(self, *_: object, **__: object) -> Floats:
        raise TypeError("This needs a matrix, which depends on a world. Call to_matrix(array).")

    def __repr__(self) -> str:
        names = (f"field {s.grid.shape}" if isinstance(s, Field) else "affine" for s in self._steps)
        world = f"{self.orientation or 'unknown frame'}, {self.units or 'unknown unit'}"
        return f"<Transform {self.direction} ({world}): {', then '.join(names)}>"


def require_placed_as_by_itk(frame: WorldFrame) -> None:
    """ITK's transforms relate the places that ITK gives the images, which may not be xvox's."""
    source = frame.evidence.source
    if frame.evidence.is_qform_for_itk:
        raise ValueError(
            f"ITK and ANTs place {source} by its qform, and xvox by its sform, which differs. If "
            "they are given this file, open it with coordinate_affine='qform', and otherwise with "
            "coordinate_affine='sform'."
        )
    if frame.evidence.format == "nrrd" and frame.units not in ("mm", None):
        raise ValueError(
            f"This image from {source} is in {frame.units}, but ITK and ANTs take the numbers of "
            "any NRRD file for mm. If they are given such a file, do likewise with "
            "da.vox.affine.set_units('mm'), and otherwise call da.vox.affine.convert_units('mm')."
        )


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


def join_chain(
    links: list[Transform | Floats],
    fixed: WorldFrame | None,
    moving: WorldFrame | None,
    assumed: WorldFrame | None = None,
) -> Transform:
    """Return one transform in the fixed image's frame, which is also that of any bare matrix.

    What that leaves unknown is taken from the moving image, or else from the links. The result
    takes an image without anatomy to be in the frame ``assumed``, by default its own.
    """
    images = [frame for frame in (fixed, moving) if frame is not None]
    if any(isinstance(link, Transform) and link._is_itk for link in links):
        for image in images:
            require_placed_as_by_itk(image)
    known = [*images, *get_frames(links)]
    units = next((frame.units for frame in known if frame.units), None)
    frame = replace(next((frame for frame in known if any(frame.terms)), known[0]), units=units)

    def reinterpret(image: WorldFrame | None, end: list[Transform | Floats]) -> list[Floats]:
        """A tool takes an image without anatomy to be in the tool's frame, as ITK does with LPS."""
        if image is None or any(image.terms):
            return []
        of_link = next(iter(get_frames(end)), frame)
        by_link = frame_to_frame(WorldFrame(terms=of_link.terms), frame)
        by_result = frame_to_frame(WorldFrame(terms=(assumed or frame).terms), frame)
        return [] if np.array_equal(by_link, by_result) else [by_link @ np.linalg.inv(by_result)]

    parts = (link.express_in(frame) if isinstance(link, Transform) else [link] for link in links)
    first, last = reinterpret(fixed, links[:1]), map(np.linalg.inv, reinterpret(moving, links[-1:]))
    return Transform((*first, *(step for part in parts for step in part), *last), frame)
