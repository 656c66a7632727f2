"""Work out which axes of a NRRD file are spatial, and where they lie in the world.

The other axes get their names and coordinates from their NRRD kinds, and `choose_kind` does the
reverse for the writer. Axes are numbered as in the file, fastest first.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.base import report_no_anatomy
from xvox.formats.directions import make_stored_coordinate
from xvox.formats.medical.nrrd.header import MAX_AXES, Header
from xvox.geometry.affines import Floats, as_affine, compose, reverse_axes
from xvox.geometry.units import length_ratio, to_short_name
from xvox.model.extra_coordinates import get_color_parts
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.time import make_regular_time
from xvox.model.vectors import find_component_dim, has_frame, is_displacement
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import LETTERS, RAS, UNKNOWN, WorldTerms, parse_world_terms

_PLAIN_SPACES = ("scannerxyz", "3drighthanded", "3dlefthanded")

_COLOURS = {"RGB-color": "RGB", "RGBA-color": "RGBA", "HSV-color": "HSV", "XYZ-color": "XYZ"}
# Kinds whose components are measured along the axes of a space, and their sizes (0 for any).
_DIRECTED = {"vector": 0, "covariant-vector": 0, "normal": 0, "point": 0}
_DIRECTED |= {"2-vector": 2, "3-vector": 3, "3-gradient": 3, "3-normal": 3, "4-vector": 4}
_DIRECTED |= {
    f"{n}D-{mask}{shape}matrix": size + bool(mask)
    for n in (2, 3)
    for mask in ("", "masked-")
    for shape, size in {"": n * n, "symmetric-": n * (n + 1) // 2}.items()
}
_SPELLINGS = {kind.lower(): kind for kind in (*_COLOURS, *_DIRECTED)}

Coords = dict[Hashable, xr.Variable]
_Placed = tuple[list[int], Floats, Floats, list[str | None]]  # axes, directions, origin and units


class _Steps(NamedTuple):
    """The samples of one axis lie at ``start + n * step``. The step is NaN if unknown."""

    start: float
    step: float
    units: str | None


@dataclass(frozen=True, eq=False)
class Geometry:
    """A file's place in the world. ``spatial`` has its axes for i, j and, if it has one, k."""

    spatial: tuple[int, ...]
    affine: Floats
    frame: WorldFrame
    space_to_world: Floats
    steps: list[_Steps]
    kinds: list[str]


def read_geometry(header: Header, source: str) -> Geometry:
    with np.errstate(all="ignore"):
        steps = _read_steps(header)
        kinds = header.kinds
        place = _place_by_directions if "space directions" in header.fields else _place_by_spacings
        spatial, columns, origin, units = place(header, steps, kinds, source)
        columns, origin, unit = _to_one_unit(columns, origin, units)
        if len(spatial) == 2:
            columns = np.column_stack([columns, _make_normal(columns)])
        terms, to_world, findings = _read_space(header)
        try:
            matrix = to_world @ reverse_axes(compose(columns, origin)) + 0.0
            affine = as_affine(matrix, "the matrix")
        except ValueError as error:
            raise ValueError(f"its directions or spacings are unusable ({error})") from error
    frame = WorldFrame(unit, terms, Evidence(source, "nrrd", warnings=findings))
    return Geometry(tuple(spatial), affine, frame, to_world, steps, kinds)


def _read_steps(header: Header) -> list[_Steps]:
    lows, highs, steps = (
        np.array(header.get_per_axis(name, np.nan))
        for name in ("axis mins", "axis maxs", "spacings")
    )
    nodes = np.array([word.lower() == "node" for word in header.get_per_axis("centerings", "cell")])
    intervals = np.maximum(np.array(header.sizes) - nodes, 1)
    steps = np.where(np.isnan(steps), (highs - lows) / intervals, steps)
    lows = np.where(np.isnan(lows), highs - steps * intervals, lows)
    starts = lows + np.where(nodes | np.isnan(steps), 0, steps / 2)
    units = [to_short_name(unit) or None for unit in header.get_per_axis("units", "")]
    return list(map(_Steps, np.where(np.isnan(starts), 0, starts).tolist(), steps.tolist(), units))


def _place_by_spacings(header: Header, steps: list[_Steps], kinds: list[str], name: str) -> _Placed:
    spatial = [n for n, kind in enumerate(kinds) if kind in ("", "domain", "space")]
    spaced = [n for n in spatial if not np.isnan(steps[n].step)]
    spatial = _check_spatial((spaced if len(spaced) > 2 else spatial)[:3])
    if unspaced := [n for n in spatial if spaced and n not in spaced]:
        warn(f"{name} has no spacing for its axes {unspaced}, so they get 1.")
    chosen = [steps[n] for n in spatial]
    columns = np.eye(3, len(chosen)) * [1 if np.isnan(axis.step) else axis.step for axis in chosen]
    origin = np.eye(3, len(chosen)) @ [axis.start for axis in chosen]
    if len(stated := header.fields.get("space origin", ())) == 3:
        origin = np.where(np.isnan(stated), origin, stated)
    return spatial, columns, origin, [axis.units for axis in chosen]


def _place_by_directions(
    header: Header, steps: list[_Steps], kinds: list[str], source: str
) -> _Placed:
    """Place the axes. One along a fourth or later coordinate updates ``steps`` and ``kinds``."""
    stated = enumerate(header.fields["space directions"])
    vectors = {n: step for n, step in stated if step is not None and not np.isnan(step).all()}
    width = _count_coordinates(header, vectors)
    origin = header.fields.get("space origin", np.zeros(width))
    origin = np.zeros(width) if np.isnan(origin).all() else origin
    units = [to_short_name(unit) or None for unit in header.fields.get("space units", [""] * width)]
    spatial = _check_spatial([n for n, step in vectors.items() if step[:3].any() or not step.any()])
    for n, vector in vectors.items():
        if n in spatial and vector[3:].any():
            warn(f"{source}: axis {n} also runs along a fourth coordinate, which is left out.")
        elif n not in spatial:
            along = int(np.flatnonzero(vector)[0])
            steps[n] = _Steps(float(origin[along]), float(vector[along]), units[along])
            kinds[n] = "time" if "space" in header.fields else kinds[n]
    padded = np.eye(3, width)
    columns = np.column_stack([padded @ vectors[n] for n in spatial])
    return spatial, columns, padded @ origin, units[:3]


def _count_coordinates(header: Header, vectors: dict[int, Floats]) -> int:
    fields = header.fields
    widths = {f"the direction of axis {n}": len(vector) for n, vector in vectors.items()}
    widths |= {repr(n): len(fields[n]) for n in ("space origin", "space units") if n in fields}
    if "space dimension" in fields:
        widths["'space dimension'"] = fields["space dimension"]
    if "space" in fields and (named := _parse_space_name(fields["space"])):
        widths["'space'"] = 3 + named.has_time
    if len(set(widths.values())) > 1 or (width := max(widths.values(), default=3)) < 2:
        listed = ", ".join(f"{name} has {count}" for name, count in widths.items())
        raise ValueError(f"its numbers of coordinates do not fit one space: {listed}. Correct it.")
    if width > MAX_AXES:
        raise ValueError(f"its space has {width} coordinates, over the limit of {MAX_AXES}.")
    return int(width)


def _check_spatial(spatial: list[int]) -> list[int]:
    if len(spatial) not in (2, 3):
        raise ValueError(
            f"it has {len(spatial)} spatial axes, but an image has 2 or 3. Check its 'kinds' and "
            "'space directions'."
        )
    return spatial


def _to_one_unit(
    columns: Floats, origin: Floats, units: list[str | None]
) -> tuple[Floats, Floats, str | None]:
    if len(set(units)) == 1:
        return columns, origin, units[0]
    try:
        ratios = np.ones(3)
        ratios[: len(units)] = [length_ratio(unit or "", units[0] or "") for unit in units]
    except ValueError as error:
        raise ValueError(f"its spatial units are {units}. {error} Correct them.") from error
    return columns * ratios[:, np.newaxis], origin * ratios, units[0]


def _make_normal(columns: Floats) -> Floats:
    """Return the step along a plane's normal. The plane is as thick as its finest spacing."""
    normal = np.cross(*columns.T)
    across: Floats = normal / np.linalg.norm(normal) * np.linalg.norm(columns, axis=0).min()
    return across


class _NamedSpace(NamedTuple):
    terms: WorldTerms
    has_time: bool


def _parse_space_name(name: str) -> _NamedSpace | None:
    words = re.findall(r"[a-z0-9]+", name.lower())
    code = "".join(LETTERS.get(word, word) for word in words).lower()
    plain = re.sub("(time|t)$", "", code)
    if "".join(words).removesuffix("time") in _PLAIN_SPACES:
        return _NamedSpace(UNKNOWN, code.endswith("time"))
    try:
        return _NamedSpace(parse_world_terms(plain), plain != code)
    except ValueError:
        return None


def _read_space(header: Header) -> tuple[WorldTerms, Floats, tuple[Finding, ...]]:
    """Return the world's terms, the matrix from the file's space to it, and any findings."""
    name = header.fields.get("space")
    if name is None or "space directions" not in header.fields:
        cause = "The header lacks 'space' or 'space directions'."
        return UNKNOWN, np.eye(4), _report_no_anatomy("no-space", cause)
    if (named := _parse_space_name(name)) and any(named.terms):
        return RAS, frame_to_frame(WorldFrame(None, named.terms), WorldFrame(None, RAS)), ()
    # xvox draws a world without anatomy as right-handed, so a left-handed space must be mirrored.
    x = -1.0 if named and "left" in name.lower() else 1.0
    cause = f"The space {name!r} is not an anatomical one."
    return UNKNOWN, np.diag([1, 1, x, 1]), _report_no_anatomy("unknown-space", cause)


def _report_no_anatomy(code: str, cause: str) -> tuple[Finding, ...]:
    return Finding(code, None, cause), report_no_anatomy("Other tools may take this file for LPS.")


def is_directed_kind(kind: str) -> bool:
    return _SPELLINGS.get(kind) in _DIRECTED


def name_axes(
    geometry: Geometry,
    sizes: tuple[int, ...],
    axes: list[int],
    dtype: np.dtype[Any],
    to_world: Floats | None,
) -> tuple[list[str], Coords]:
    """Return the names and coordinates of ``axes``. ``to_world`` is their components' frame."""
    names: list[str] = []
    coords = Coords()
    for axis in axes:
        kind = _SPELLINGS.get(geometry.kinds[axis], geometry.kinds[axis])
        if (name := _choose_dim_name(kind)) in ("", *names):
            name = f"dim{axis}"
        if kind in _DIRECTED:
            coords[name] = make_stored_coordinate(name, kind, sizes[axis], dtype, to_world)
        else:
            coords |= _make_coords(name, kind, sizes[axis], geometry.steps[axis])
        names.append(name)
    return names, coords


def _choose_dim_name(kind: str) -> str:
    if kind in _DIRECTED:
        return "matrix" if kind.endswith("matrix") else "vector"
    return "channel" if kind.endswith("color") else kind if kind in ("time", "list") else ""


def _make_coords(name: str, kind: str, size: int, steps: _Steps) -> Coords:
    reach = abs(steps.start) + abs(steps.step) * size
    known = 1e-14 * reach < abs(steps.step)  # false for NaN, and where rounding would merge samples
    if name == "time" and known and steps.step < 0:
        raise ValueError(f"its time axis has the step {steps.step}. Make it run forwards.")
    if name == "time":
        return {name: make_regular_time(size, *(steps if known else _Steps(0.0, 1.0, None)))}
    if len(parts := _COLOURS.get(kind, "")) == size:
        return {name: xr.Variable(name, list(parts))}
    if known:
        attrs = {"units": steps.units} if steps.units else {}
        return {name: xr.Variable(name, steps.start + steps.step * np.arange(size), attrs)}
    return {}


def choose_kind(array: xr.DataArray, dim: Hashable) -> str:
    """Return an axis's NRRD kind. Time is a "list", since ITK refuses "time" beside 3-D space."""
    labels = array[dim]
    if (parts := get_color_parts(array, dim)) in ("RGB", "RGBA"):
        return f"{parts}-color"
    kind = str(labels.attrs.get("kind"))
    if dim == find_component_dim(array):
        return "vector" if is_displacement(array) else kind
    # A selection of a field's components is not a vector.
    is_whole = _DIRECTED.get(kind) in (0, labels.size) and not has_frame(labels.variable)
    return kind if is_whole and np.array_equal(labels, np.arange(labels.size)) else "list"
