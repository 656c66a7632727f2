"""`Overlay`, `Points` and `Mesh`: the layers that users pass as ``overlays=``.

They check their arguments at once. scene/layers.py then places them in an image's world.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from xvox.geometry.affines import Floats, transform_points
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.points import select_components

if TYPE_CHECKING:
    from xvox.scene.settings import ColorLike, ColormapLike, OpacityLike, WindowLike


@dataclass(frozen=True, eq=False)
class Overlay:
    """A volume to show with an image. It may have any grid, unit, frame and times.

    Parameters
    ----------
    array : VoxelData array
        One channel of values, a mask or a label image.
    cmap : str or list of colours, optional
        By default a diverging map for signed values, one colour for a mask, and else a warm map.
    vmin, vmax : number, optional
        The values at the ends of the colour map. For signed values they default to a range that is
        centred on 0.
    window : (center, width) or the name of a CT window, optional
        Another way to give those ends.
    threshold : number, optional
        Hide the values whose magnitude is below this. If the colour map covers values of one sign
        only, or the array is a CT, those of the other sign are hidden too.
    opacity : number, or list of (windowed value, alpha), optional
        The alpha in slices and projections; in 3-D, the alpha of one voxel. By default it rises
        with the value's magnitude, but with a ``threshold`` it is 1 in slices and projections.
    gamma : number
        The power to which windowed values are raised before they are coloured. For signed values
        it applies to the magnitude.
    name, units : str, optional
        The text of the colour bar. By default the array's name and ``attrs["units"]``.

    Examples
    --------
    >>> import xvox
    >>> head = xvox.phantom(32)
    >>> figure = head.vox.plot(overlays=[xvox.Overlay(head, threshold=1500, name="bone")])
    """

    array: xr.DataArray
    _: KW_ONLY
    cmap: "ColormapLike | None" = None
    vmin: float | None = None
    vmax: float | None = None
    window: "WindowLike | None" = None
    threshold: float | None = None
    opacity: "float | OpacityLike | None" = None
    gamma: float = 1.0
    name: str | None = None
    units: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.array, xr.DataArray):
            raise TypeError(
                f"{_name_layer(self)} needs a VoxelData array, not {type(self.array).__name__}. "
                "Use xvox.open or xvox.create_voxeldata."
            )
        for option, low in (("vmin", -math.inf), ("vmax", -math.inf), ("threshold", 0)):
            if getattr(self, option) is not None:
                _store_number(self, option, low, math.inf)
        _store_number(self, "gamma", 1e-3, 1e3)
        if self.opacity is not None and not isinstance(self.opacity, Sequence | np.ndarray):
            _store_number(self, "opacity", 0, 1)


@dataclass(frozen=True, eq=False, init=False)
class Points:
    """Spheres, such as electrodes or detected cells.

    Parameters
    ----------
    positions : (n, 3) array, or table
        Their centres as (z, y, x), in the image's world. A table needs columns named z, y and x,
        in any order. The centroids of ``measure`` are converted from their own unit and frame.
    radius : number, or one for each point, optional
        In the image's unit. By default a hundredth of the image's diagonal.
    color : colour, or one for each point
    names : list of str, optional
        A name for each point, which `View.pick` and the widget report.
    name : str, optional
        The name of the whole set, for the legend.
    """

    positions: Floats
    radius: Floats | None
    color: NDArray[np.uint8]
    names: tuple[str, ...] | None
    name: str | None

    def __init__(
        self,
        positions: ArrayLike,
        radius: ArrayLike | None = None,
        color: "ColorLike | Sequence[ColorLike]" = "red",
        names: Sequence[str] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        vars(self)["name"] = name
        positions = _parse_positions(self, "positions", positions)
        count = len(positions)
        if radius is not None:
            radius = _to_array(radius)
            if radius.shape not in ((), (count,)) or not ((radius > 0) & (radius < np.inf)).all():
                raise ValueError(
                    f"{_name_layer(self)} needs a positive radius, or one for each of its {count} "
                    "positions."
                )
        if names is not None:
            names = (names,) if isinstance(names, str) else tuple(map(str, names))
            if len(names) != count:
                raise ValueError(
                    f"{_name_layer(self)} has {len(names)} names for {count} positions."
                )
        colors = _parse_colors(self, color, count)
        vars(self).update(positions=positions, radius=radius, color=colors, names=names)


@dataclass(frozen=True, eq=False, init=False)
class Mesh:
    """A surface of triangles. A slice shows its outline.

    Parameters
    ----------
    vertices : (n, 3) array
        Positions as (z, y, x), in the image's world. GIFTI and most other files store (x, y, z), so
        pass ``vertices[:, ::-1]`` for those.
    faces : (m, 3) array of integers
        The vertices of each triangle, counted from 0.
    color : colour, or one for each vertex
    opacity : number
        The alpha that a ray meets each time it crosses the surface.
    name : str, optional
        The name for the legend.
    """

    vertices: Floats
    faces: NDArray[np.intp]
    color: NDArray[np.uint8]
    opacity: float
    name: str | None

    def __init__(
        self,
        vertices: ArrayLike,
        faces: ArrayLike,
        color: "ColorLike | Sequence[ColorLike]" = "white",
        opacity: float = 1,
        *,
        name: str | None = None,
    ) -> None:
        vars(self).update(name=name, opacity=opacity)
        _store_number(self, "opacity", 0, 1)
        vertices = _parse_positions(self, "vertices", vertices)
        faces = _to_array(faces)
        if faces.ndim != 2 or faces.shape[1] != 3:
            raise ValueError(
                f"{_name_layer(self)} needs faces of shape (m, 3), not {faces.shape}. Split other "
                "polygons into triangles."
            )
        if not (valid := (faces >= 0) & (faces < len(vertices)) & (faces == faces.round())).all():
            row = int(valid.all(axis=1).argmin())
            raise ValueError(
                f"{_name_layer(self)} has {len(vertices)} vertices, but face {row} has the index "
                f"{faces[row][~valid[row]][0]:g}. Indices count from 0."
            )
        colors = _parse_colors(self, color, len(vertices))
        vars(self).update(vertices=vertices, faces=faces.astype(np.intp), color=colors)


Layer = xr.DataArray | Overlay | Points | Mesh


def place_positions(layer: Points | Mesh, frame: WorldFrame) -> Floats:
    """Return the centres or vertices in ``frame``."""
    positions = layer.positions if isinstance(layer, Points) else layer.vertices
    if (own := vars(layer)["_frame"]) == WorldFrame():
        return positions
    return transform_points(frame_to_frame(own, frame), positions)


def _name_layer(layer: Overlay | Points | Mesh) -> str:
    return type(layer).__name__ + ("" if layer.name is None else f" {layer.name!r}")


def _to_array(values: Any) -> Floats:
    """Return a copy as floats, or NaN if the values are not numbers."""
    try:
        return np.array(values, dtype=np.float64)
    except (TypeError, ValueError):
        return np.array(np.nan)


def _store_number(layer: Overlay | Mesh, option: str, low: float, high: float) -> None:
    value = _to_array(given := getattr(layer, option))
    if value.ndim or not (np.isfinite(value) and low <= value <= high):
        span = "" if low == -math.inf else f" from {low:g} to {high:g}"
        raise ValueError(f"{_name_layer(layer)} needs a number{span} as {option}, not {given!r}.")
    vars(layer)[option] = float(value)


def _parse_positions(layer: Points | Mesh, option: str, given: Any) -> Floats:
    """Return the positions, and store the frame that they state, as `measure`'s centroids do."""
    try:
        given, vars(layer)["_frame"] = select_components(given)
    except ValueError as error:
        raise ValueError(f"{_name_layer(layer)} cannot read its {option}. {error}") from None
    if hasattr(given, "columns"):
        # BIDS writes "n/a" for a missing position, which is reported below with its row.
        given = pd.DataFrame(np.asarray(given)).apply(pd.to_numeric, errors="coerce")
    positions = _to_array(given)
    positions = positions.reshape(-1, 3) if positions.shape in ((0,), (3,)) else positions
    if positions.ndim != 2 or positions.shape[1] != 3:
        raise ValueError(
            f"{_name_layer(layer)} needs {option} as numbers of shape (n, 3), ordered (z, y, x)."
        )
    if len(bad := np.flatnonzero(~np.isfinite(positions).all(axis=1))):
        raise ValueError(
            f"{_name_layer(layer)} has NaN or infinity in {len(bad)} of its {option}, first in row "
            f"{bad[0]}. Leave those rows out."
        )
    return positions


def _parse_colors(layer: Points | Mesh, given: Any, count: int) -> NDArray[np.uint8]:
    """Return (count, 4) RGBA. Numbers are fractions, unless they are integers up to 255."""
    from xvox.render.scene import parse_color

    try:
        numbers = _to_array(given)
        if numbers.ndim == 2 and numbers.shape[1] in (3, 4):
            rgba = np.ones((len(numbers), 4))
            is_bytes = np.asarray(given).dtype.kind in "iu" and numbers.max(initial=0) > 1
            rgba[:, : numbers.shape[1]] = numbers / (255 if is_bytes else 1)
        elif isinstance(given, str) or numbers.ndim == 1:
            rgba = np.array([parse_color(given)])
        else:
            known = {color: parse_color(color) for color in set(given)}
            rgba = np.reshape([known[color] for color in given], (-1, 4))
        if not ((rgba >= 0) & (rgba <= 1)).all():
            raise ValueError("Its parts must be from 0 to 1, or integers up to 255.")
        return np.broadcast_to(np.rint(rgba * 255), (count, 4)).astype(np.uint8, order="C")
    except (TypeError, ValueError) as error:
        cause = str(error)[:200]
        raise ValueError(f"{_name_layer(layer)} needs 1 or {count} colours. {cause}") from None
