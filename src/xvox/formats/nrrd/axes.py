"""Axes that are not spatial: between their NRRD kinds and their names and coordinates."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from xvox.formats.nrrd.geometry import Geometry, Steps
from xvox.model.channels import color_parts
from xvox.model.timing import regular_time

MEASUREMENT = "world_to_measurement"
GRADIENTS = ("gradient_x", "gradient_y", "gradient_z")
DIFFUSION_KEYS = ("modality", "DWMRI_b-value")

_COLOURS = {"RGB-color": "RGB", "RGBA-color": "RGBA", "HSV-color": "HSV", "XYZ-color": "XYZ"}
# Kinds whose components are measured along the axes of a space, with the size that each needs.
_DIRECTED = {"vector": 0, "covariant-vector": 0, "normal": 0, "point": 0}
_DIRECTED |= {"2-vector": 2, "3-vector": 3, "3-gradient": 3, "3-normal": 3, "4-vector": 4}
_DIRECTED |= {
    f"{n}D-{mask}{shape}matrix": size + bool(mask)
    for n in (2, 3)
    for mask in ("", "masked-")
    for shape, size in {"": n * n, "symmetric-": n * (n + 1) // 2}.items()
}
_SPELLED = {kind.lower(): kind for kind in (*_COLOURS, *_DIRECTED)}

Coords = dict[Hashable, xr.Variable]


def is_directed(kind: str) -> bool:
    return _SPELLED.get(kind) in _DIRECTED


def named_axes(
    geometry: Geometry, sizes: tuple[int, ...], axes: list[int]
) -> tuple[list[str], Coords]:
    names, coords = list[str](), Coords()
    for axis in axes:
        kind = _SPELLED.get(geometry.kinds[axis], geometry.kinds[axis])
        name = _name(kind) if _name(kind) not in ("", *names) else f"dim{axis}"
        if (coordinate := _coordinate(name, kind, sizes[axis], geometry.steps[axis])) is not None:
            coords[name] = coordinate
        names.append(name)
    return names, coords


def _name(kind: str) -> str:
    if kind in _DIRECTED:
        return "matrix" if kind.endswith("matrix") else "vector"
    return "channel" if kind.endswith("color") else kind if kind in ("time", "list") else ""


def _coordinate(name: str, kind: str, size: int, steps: Steps) -> xr.Variable | None:
    reach = abs(steps.start) + abs(steps.step) * size
    known = 1e-14 * reach < abs(steps.step)  # false for NaN, and where rounding would merge samples
    if name == "time" and known and steps.step < 0:
        raise ValueError(f"its time axis has the step {steps.step}. Make it run forwards.")
    if name == "time":
        return regular_time(size, *(steps if known else Steps(0.0, 1.0, None)))
    if len(parts := _COLOURS.get(kind, "")) == size:
        return xr.Variable(name, list(parts))
    if kind in _DIRECTED:
        return xr.Variable(name, np.arange(size), {"kind": kind})
    if known:
        attrs = {"units": steps.units} if steps.units else {}
        return xr.Variable(name, steps.start + steps.step * np.arange(size), attrs)
    return None


def kind_of(array: xr.DataArray, dim: Hashable) -> str:
    """Time is a list too, since ITK refuses an axis of that kind beside three of space."""
    labels = array[dim]
    if (parts := color_parts(array, dim)) in ("RGB", "RGBA"):
        return f"{parts}-color"
    kind = str(labels.attrs.get("kind"))
    whole = _DIRECTED.get(kind) in (0, labels.size)
    return kind if whole and np.array_equal(labels, np.arange(labels.size)) else "list"


def take_gradients(pairs: dict[str, str], sizes: dict[str, int]) -> Coords:
    """As coordinates they follow a selection of volumes, which attributes would not."""
    keys = sorted(key for key in pairs if key.startswith("DWMRI_gradient_"))
    if not keys or list(sizes.values()) != [len(keys)]:
        return {}
    try:
        table = np.array([pairs[key].split() for key in keys], float).reshape(len(keys), 3)
    except ValueError:
        return {}
    for key in keys:
        del pairs[key]
    return {name: xr.Variable(list(sizes), table[:, n]) for n, name in enumerate(GRADIENTS)}


def gradient_pairs(array: xr.DataArray) -> dict[str, str]:
    along = {array[name].dims if name in array.coords else () for name in GRADIENTS}
    if array.ndim != 4 or along != {array.dims[:1]}:
        return {}
    rows = np.column_stack([array[name] for name in GRADIENTS]).astype(float).tolist()
    pairs = {key: str(array.attrs[key]) for key in DIFFUSION_KEYS if key in array.attrs}
    return pairs | {f"DWMRI_gradient_{n:04}": " ".join(map(repr, v)) for n, v in enumerate(rows)}
