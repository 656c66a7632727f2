"""Convert NRRD's diffusion keys (NA-MIC's ``DWMRI_`` convention) to and from coordinates.

`directions` needs this for every format, so the module must not import pynrrd.
"""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.geometry.affines import Floats
from xvox.model.vectors import (
    B_VALUE,
    GRADIENTS,
    has_gradients,
    make_gradient_coords,
    rotate_gradients,
)

_NOMINAL = "DWMRI_b-value"

_VOLUME_KEY = re.compile(r"DWMRI_(gradient|B-matrix|NEX)_(\d+)", re.IGNORECASE)
_COUNTS = {"gradient": 3, "b-matrix": 6, "nex": 1}
_SYMMETRIC = [0, 1, 2, 1, 3, 4, 2, 4, 5]  # expands an upper triangle to the whole matrix
_ROUNDING = 2e-5  # the error from gradients with five decimals, as a share of the nominal b-value


def is_diffusion_key(key: Hashable, value: object) -> bool:
    is_modality = key == "modality" and str(value).strip().upper() == "DWMRI"
    return is_modality or key == _NOMINAL or bool(_VOLUME_KEY.fullmatch(str(key)))


def take_diffusion_coordinates(
    pairs: dict[Any, Any], sizes: Mapping[str, int], source: object
) -> dict[Hashable, xr.Variable]:
    """Remove the keys from ``pairs``, and return coordinates in the measurement frame."""
    if not any(_VOLUME_KEY.fullmatch(str(key)) for key in pairs):
        return {}
    try:
        if len(sizes) != 1:
            raise ValueError(f"it has {len(sizes)} axes beside those of space, not 1")
        ((dim, count),) = sizes.items()
        table = _read_table(pairs, count)
    except ValueError as error:
        warn(f"{source} opens without diffusion gradients, since {error}. Correct its DWMRI keys.")
        return {}
    if table.shape[1] == 3:
        directions, weights = table, np.square(table).sum(axis=1)
    else:
        matrices = table[:, _SYMMETRIC].reshape(-1, 3, 3)
        directions, weights = _find_main_axes(matrices), np.linalg.norm(matrices, axis=(1, 2))
    return make_gradient_coords(dim, take_nominal_b_value(pairs, weights), directions)


def _read_table(pairs: Mapping[Any, Any], count: int) -> Floats:
    stated: dict[str, dict[int, list[float]]] = {kind: {} for kind in _COUNTS}
    for key, text in pairs.items():
        if match := _VOLUME_KEY.fullmatch(str(key)):
            kind = match[1].lower()
            stated[kind][int(match[2])] = _parse_numbers(key, str(text), _COUNTS[kind])
    rows = stated["gradient"] or stated["b-matrix"]
    for first, (repeats,) in stated["nex"].items():
        if first in rows:
            later = range(first + 1, min(first + int(repeats), count + 1))
            rows = dict.fromkeys(later, rows[first]) | rows
    if sorted(rows) != list(range(count)):
        raise ValueError(f"its {len(rows)} gradients are not numbered like its {count} volumes")
    return np.array([rows[volume] for volume in range(count)])


def _parse_numbers(key: str, text: str, count: int) -> list[float]:
    try:
        numbers = [float(word) for word in re.findall(r"[^\s,()]+", text)]
    except ValueError:
        numbers = []
    if len(numbers) != count or not all(abs(number) < 1e30 for number in numbers):
        raise ValueError(f"{key} is {text!r:.60}, which is not {count} finite numbers")
    return numbers


def _find_main_axes(matrices: Floats) -> Floats:
    """Return each B-matrix's direction. It has no sign, so the largest component is positive."""
    values, axes = np.linalg.eigh(matrices)
    main = axes[:, :, 2]
    signs = np.sign(np.take_along_axis(main, np.abs(main).argmax(axis=1)[:, None], axis=1))
    has_direction = values[:, 2:] - values[:, 1:2] > 1e-6 * np.abs(values[:, 2:])
    directions: Floats = main * signs * has_direction
    return directions


def take_nominal_b_value(
    pairs: dict[Any, Any], weights: Floats, min_weight: float = 0.0
) -> Floats | None:
    """Remove the diffusion keys, and return b-values. The largest weight gets the nominal one."""
    text = pairs.get(_NOMINAL)
    for key in [key for key, value in pairs.items() if is_diffusion_key(key, value)]:
        del pairs[key]
    if text is None:
        return None
    try:
        (nominal,) = _parse_numbers(_NOMINAL, str(text), 1)
    except ValueError as error:
        warn(f"The diffusion series has no b-values, since {error}. Correct it.")
        return None
    b_values = nominal * weights / (max(weights.max(), min_weight) or 1.0)
    whole = np.round(b_values)
    return np.where(np.abs(b_values - whole) <= _ROUNDING * nominal, whole, b_values)


def describe_diffusion(array: xr.DataArray, linear: Floats) -> tuple[dict[str, str], list[str]]:
    """Return the keys, and the coordinates held exactly. ``linear`` maps to the file's space."""
    coords = array.coords.variables
    names = [name for name in (B_VALUE, *GRADIENTS) if name in coords]
    if not has_gradients(coords) or not any(coords[name].ndim for name in names):
        return {}, []
    if array.ndim != 4 or any(coords[name].dims != array.dims[:1] for name in names):
        warn("NRRD holds gradients for one axis of volumes only, so only xvox will see these.")
        return {}, []
    table = np.column_stack([part.values for part in rotate_gradients(coords, linear).values()])
    pairs = {"modality": "DWMRI"}
    is_exact = bool(np.isfinite(table).all())
    table = np.nan_to_num(table)
    if B_VALUE in coords:
        b_values = coords[B_VALUE].values.astype(float)
        lengths = np.linalg.norm(table, axis=1)
        if ((b_values > 0) & (lengths == 0)).any():
            warn(
                "NRRD has no b-value for a volume without a direction, such as a trace image, so "
                "other tools will take it for b = 0."
            )
        weighted = np.where((lengths > 0) & (b_values > 0), b_values, 0)
        scales = np.sqrt(weighted / (weighted.max() or 1.0)) / np.where(lengths > 0, lengths, 1)
        table = table * scales[:, np.newaxis]
        pairs[_NOMINAL] = f"{weighted.max():.15g}"
        is_exact &= np.array_equal(np.round(weighted), b_values)
        is_exact &= np.array_equal(weighted > 0, lengths > 0)
    for volume, row in enumerate((table + 0.0).tolist()):
        pairs[f"DWMRI_gradient_{volume:04}"] = " ".join(map(repr, row))
    return pairs, names if is_exact else []
