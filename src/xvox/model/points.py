"""Describe points of the world outside any grid, such as centroids, and read them back.

Points have no index, so their attributes say which unit and frame they are in.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xvox.geometry.affines import WORLD_AXES, Floats, transform_points
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.indexing import GEOMETRY_NAMES
from xvox.orientation.vocabulary import LETTERS, parse_world_terms, split_term

DOUBTS = "orientation_doubts"


def describe_frame(frame: WorldFrame) -> dict[str, str]:
    """Return the attributes of points in this frame, as text that any file can hold.

    >>> describe_frame(WorldFrame("mm", parse_world_terms("LPS")))
    {'units': 'mm', 'orientation': 'LPS'}
    >>> describe_frame(WorldFrame(None, parse_world_terms({"z": "ventral-to-dorsal"})))
    {'orientation': 'z=ventral-to-dorsal'}
    """
    known = {axis: term for axis, term in zip(WORLD_AXES, frame.terms, strict=True) if term}
    code = "".join(LETTERS.get(split_term(term)[1], "") for term in known.values())[::-1]
    attrs = {
        "units": frame.units,
        "orientation": code if len(code) == 3 else " ".join(map("=".join, known.items())),
        DOUBTS: " ".join(sorted({found.code for found in frame.evidence.doubts})),
    }
    return {name: text for name, text in attrs.items() if text}


def _parse_frame(attrs: dict[Any, Any]) -> WorldFrame:
    orientation = attrs.get("orientation")
    if isinstance(orientation, str) and "=" in orientation:
        orientation = dict(part.split("=") for part in orientation.split())
    return WorldFrame(attrs.get("units"), parse_world_terms(orientation))


def parse_positions(positions: Any, frame: WorldFrame) -> Floats:
    """Return (..., 3) points in ``frame``. Components that have names are taken by name."""
    try:
        positions, own_frame = select_components(positions)
        points = np.asarray(positions, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"positions must be numbers, or a table with the columns z, y and x. {error}"
        ) from error
    points = points.reshape(0, 3) if points.shape == (0,) else points
    if points.shape[-1:] != (3,):
        raise ValueError(f"positions must be (z, y, x), of shape (n, 3), not {points.shape}.")
    with np.errstate(invalid="ignore"):
        return transform_points(frame_to_frame(own_frame, frame), points)


def select_components(points: Any) -> tuple[Any, WorldFrame]:
    """Return the points with z, y and x along the last axis, and the frame that they state.

    Names may be in either case. A table's columns are usually x, y, z, which would swap two axes.
    """
    frame = _parse_frame(getattr(points, "attrs", {}))
    if isinstance(points, xr.DataArray):
        for dim, index in points.indexes.items():
            if len(index) == 3 and (names := _find_components(index)):
                return points.sel({dim: names}).transpose(..., dim), frame
        return points, frame
    labels = list(points.index if isinstance(points, pd.Series) else getattr(points, "columns", ()))
    if names := _find_components(labels):
        return points[names], frame
    if not all(str(label).isdigit() for label in labels):
        raise ValueError(f"Its columns are {labels[:12]}. Rename three of them to z, y and x.")
    return points, frame


def _find_components(labels: Iterable[Hashable]) -> list[Hashable]:
    names = {str(label).lower(): label for label in labels}
    return [names[axis] for axis in WORLD_AXES] if names.keys() >= set(WORLD_AXES) else []


def get_other_coords(array: xr.DataArray) -> dict[Hashable, xr.Variable]:
    """Return the coordinates that still hold without the grid, such as time and channels."""
    return {
        name: coordinate
        for name, coordinate in array.coords.variables.items()
        if {name, *coordinate.dims}.isdisjoint(GEOMETRY_NAMES)
    }


def free_names(array: xr.DataArray, needed: Collection[str]) -> xr.DataArray:
    """Put ``image_`` before each dimension or coordinate that has one of the ``needed`` names."""
    taken = {name: f"image_{name}" for name in needed if name in (*array.dims, *array.coords)}
    return array.rename(taken) if taken else array
