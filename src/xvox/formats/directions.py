"""Helpers for readers whose files store vectors, tensors or gradients in their own frame."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.formats.base import ImageDescriptor
from xvox.formats.medical.nrrd.diffusion import take_diffusion_coordinates, take_nominal_b_value
from xvox.geometry.affines import Floats, unit_columns
from xvox.model import vectors
from xvox.model.frame import ATTRIBUTE, WorldFrame, frame_to_frame
from xvox.multiscale.adapters import ConvertedSource
from xvox.multiscale.chunks import Box
from xvox.orientation.vocabulary import parse_world_terms

# ITK's vectors are in LPS. This matrix converts (z, y, x) from RAS to LPS, and back.
BETWEEN_LPS_AND_RAS = np.diag([1.0, -1, -1])


@dataclass(frozen=True, eq=False)
class _MixedSource(ConvertedSource):
    """Multiplies the stored components along ``axis`` by ``matrix``."""

    axis: int
    matrix: Floats

    @property
    def dtype(self) -> np.dtype[Any]:
        return vectors.choose_mix_dtype(self.stored.dtype, self.matrix)

    def read(self, box: Box) -> NDArray[Any]:
        rows = self.matrix[box[self.axis]]
        needed = np.flatnonzero(rows.any(axis=0))
        span = slice(int(needed[0]), int(needed[-1]) + 1)
        values = self.stored.read((*box[: self.axis], span, *box[self.axis + 1 :]))
        parts = list(np.moveaxis(values, self.axis, 0))
        return np.asarray(vectors.mix(parts, rows[:, span], self.axis, self.dtype))


def mix_components(image: ImageDescriptor, dim: str, matrix: Floats) -> ImageDescriptor:
    """Return the image with its components multiplied by ``matrix`` as they are read."""
    if vectors.is_identity(matrix):
        return image
    axis = image.dims.index(dim)
    levels = tuple(
        replace(level, source=_MixedSource(level.source, axis, matrix))
        for level in image.pyramid.levels
    )
    return replace(image, pyramid=replace(image.pyramid, levels=levels, ranges=()))


def find_field_dim(image: ImageDescriptor) -> str | None:
    """Return the dimension that holds a whole vector or tensor, if there is one."""
    return vectors.find_components(image.dims, image.coords, image.pyramid.levels[0].source.dtype)


def make_stored_coordinate(
    dim: str, kind: str, size: int, dtype: np.dtype[Any], to_world: Floats | None
) -> xr.Variable:
    """Return the coordinate for a file's components. ``to_world`` is None for an unknown frame.

    ITK calls any pixel of several numbers a "vector", so one of integers is taken for channels.
    """
    is_signed = dtype.kind in ("f" if kind == "vector" else "if")
    if to_world is not None and is_signed and vectors.has_all_components(kind, size):
        return vectors.make_component_coord(dim, kind, size, to_world)
    could_be_field = vectors.has_all_components(kind, size) or kind == vectors.DISPLACEMENT
    attrs = {"kind": kind, "frame": "unknown"} if could_be_field else {"kind": kind}
    return xr.Variable(dim, np.arange(size), attrs)


def upgrade_directions(image: ImageDescriptor) -> ImageDescriptor:
    """Convert an image that an earlier xvox saved without a frame for its directions.

    Such a copy has the space ``world_to_measurement``, or holds the components of one of ITK's
    NIfTI files. Its component coordinate names no frame, and its gradients have no b-values.
    """
    spaces = image.spaces if image.index is None else image.index.spaces
    if (space := spaces.get(vectors.MEASUREMENT)) is None or space.matrix.ndim > 2:
        is_itk = "dim4" in image.coords and image.coords["dim4"].attrs.get("kind") == "vector"
        return _upgrade_field(image, _make_lps_to_world(image.frame)) if is_itk else image
    linear = unit_columns(np.linalg.inv(space.matrix))
    if (new := _upgrade_gradients(image, linear)) is None:
        return _upgrade_field(image, linear)
    spaces = {name: other for name, other in spaces.items() if name != vectors.MEASUREMENT}
    attrs = {key: value for key, value in new.attrs.items() if key != ATTRIBUTE}
    index = None if image.index is None else image.index.replace(spaces=spaces)
    return replace(new, spaces=spaces, attrs=attrs, index=index)


def _make_lps_to_world(frame: WorldFrame) -> Floats:
    try:
        return frame_to_frame(WorldFrame(None, parse_world_terms("LPS")), frame)[:3, :3]
    except ValueError:
        return np.eye(3)


def _upgrade_field(image: ImageDescriptor, to_world: Floats) -> ImageDescriptor:
    coords = dict(image.coords)
    dtype = image.pyramid.levels[0].source.dtype
    for dim, old in image.coords.items():
        kind = old.attrs.get("kind", vectors.DISPLACEMENT)
        if dim in image.dims and kind != vectors.DISPLACEMENT and "frame" not in old.attrs:
            stated = make_stored_coordinate(str(dim), str(kind), old.size, dtype, to_world)
            if vectors.has_frame(stated):
                coords[dim] = xr.Variable(old.dims, old.values, old.attrs | stated.attrs)
    return replace(image, coords=coords)


def _upgrade_gradients(image: ImageDescriptor, linear: Floats) -> ImageDescriptor | None:
    attrs, coords = dict(image.attrs), dict(image.coords)
    found: dict[Hashable, xr.Variable]
    if vectors.B_VALUE in coords:
        return None
    if vectors.has_gradients(coords):
        parts = [coords[name] for name in vectors.GRADIENTS]
        table = np.column_stack([part.values.ravel() for part in parts])
        b_values = take_nominal_b_value(attrs, np.square(table).sum(axis=1), min_weight=1.0)
        listed = vectors.make_gradient_coords("volume", b_values, table)
        found = {
            name: xr.Variable(parts[0].dims, column.values.reshape(parts[0].shape), column.attrs)
            for name, column in listed.items()
        }
    else:
        sizes = dict(zip(image.dims[:-3], image.pyramid.levels[0].source.shape, strict=False))
        # Invalid keys were already reported when the original file was opened.
        with warnings.catch_warnings(action="ignore"):
            found = take_diffusion_coordinates(attrs, sizes, image.name)
    if not found:
        return None
    coords |= found | vectors.rotate_gradients(found, linear)
    return replace(image, coords=coords, attrs=attrs)
