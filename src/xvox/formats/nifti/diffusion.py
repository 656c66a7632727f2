"""The ``.bval`` and ``.bvec`` files beside a NIfTI file, to and from coordinates.

FSL's directions are along the voxel axes, with the first reversed if those are right-handed.
"""

import codecs
import io
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.nifti.header import FORMS, HUGE, beside
from xvox.formats.nifti.sidecar import inherited
from xvox.geometry.affines import Floats, reverse_axes, unit_columns
from xvox.model.vectors import B_VALUE, GRADIENTS, gradient_coordinates, has_gradients
from xvox.storage.location import MAX_METADATA_BYTES, Location

BVAL, BVEC = ".bval", ".bvec"

_UNIT_LENGTH = 0.02  # how far from 1 a direction of two decimals can be


def _fsl_to_world(header: Any, affine: Floats) -> Floats:
    """Both sides are (x, y, z). FSL takes a file without a form for left-handed."""
    axes = unit_columns(reverse_axes(affine))
    is_right_handed = any(header[f"{form}_code"] > 0 for form in FORMS) and np.linalg.det(axes) > 0
    return axes * (-1 if is_right_handed else 1, 1, 1)


def read_gradients(
    location: Location, header: Any, affine: Floats, dim: str | None, count: int
) -> dict[Hashable, xr.Variable]:
    """Return the coordinates along ``dim``, or scalar ones for an image of one volume."""
    b_values, directions = (_read_table(location, ending, dim, count) for ending in (BVAL, BVEC))
    if directions is not None:
        lengths = np.linalg.norm(directions, axis=1)
        is_weighted = lengths > 0 if b_values is None else (lengths > 0) & (b_values[:, 0] > 0)
        if (np.abs(lengths[is_weighted] - 1) > _UNIT_LENGTH).any():
            warn(
                f"{location}: some directions in its {BVEC} do not have the length 1, and are "
                f"given it. If their length stands for a lower b-value, put that in the {BVAL}."
            )
        directions = directions @ _fsl_to_world(header, affine).T
    coords = gradient_coordinates(dim, None if b_values is None else b_values[:, 0], directions)
    return coords if dim else {name: column[0] for name, column in coords.items()}


def _read_table(location: Location, ending: str, dim: str | None, count: int) -> Floats | None:
    """Return one row for each volume, from the nearest file that applies."""
    own = beside(location, ending)
    if own is None or not (dim or location.is_local):
        return None
    for file in [own, *(reversed(list(inherited(location, ending))) if dim else ())]:
        try:
            content = file.read_if_present(MAX_METADATA_BYTES)
        except PermissionError:
            if file.is_local:
                raise
            continue  # Buckets refuse what they do not have.
        if content is None:
            continue
        table = _rows_by_volume(_parse(content, file.name), count, 3 if ending == BVEC else 1)
        if table is None:
            warn(
                f"{location} has {count} volumes, and {file.name} has no entry for exactly each, "
                "so it is ignored. Correct or remove that file."
            )
        return table
    return None


def _parse(content: bytes, name: str) -> Floats:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    # Between numbers a comma is a separator. It is a decimal mark if there are other separators.
    words = text.replace(";", " ").split()
    is_decimal = "." not in text and len(words) > len(text.strip().splitlines())
    is_decimal &= not any(word.endswith(",") or word.count(",") > 1 for word in words)
    text = text.replace(",", "." if is_decimal else " ").translate(str.maketrans(';"', "  "))
    lines = [line for line in text.splitlines() if line.partition("#")[0].strip()]
    try:
        table = np.loadtxt(io.StringIO("\n".join(lines)), ndmin=2) if lines else np.zeros((0, 0))
        if (np.abs(table) > HUGE).any() or (name.lower().endswith(BVAL) and not (table >= 0).all()):
            raise ValueError("it has one that is infinite, or no b-value")
    except ValueError as error:
        raise ValueError(
            f"its {name} is no table of numbers ({str(error).partition(';')[0]:.100}). Correct "
            "it, or pass sidecar=False."
        ) from error
    # Some converters give an unweighted volume the direction NaN.
    return np.nan_to_num(table)


def _rows_by_volume(table: Floats, count: int, width: int) -> Floats | None:
    """FSL has a column for each volume, and other tools a row. Of three, the lengths tell."""
    readings = [rows for rows in (table.T, table) if rows.shape == (count, width)]
    return min(readings, key=_count_odd_lengths, default=None)


def _count_odd_lengths(rows: Floats) -> int:
    lengths = np.linalg.norm(rows, axis=1)
    return int(np.count_nonzero((lengths > 0) & (np.abs(lengths - 1) > _UNIT_LENGTH)))


def volume_dims(coords: Mapping[Hashable, xr.Variable]) -> set[Hashable]:
    return {dim for name in (B_VALUE, *GRADIENTS) if name in coords for dim in coords[name].dims}


def describe_gradients(
    array: xr.DataArray, header: Any, affine: Floats, fourth: list[Hashable]
) -> tuple[dict[str, str], list[str]]:
    """Return the text of each file by its ending, and the coordinates that these hold."""
    coords, sizes = array.coords.variables, {dim: array.sizes[dim] for dim in fourth}
    if not volume_dims(coords) <= set(fourth):
        warn(f"{BVAL} and {BVEC} describe the fourth axis only, so only xvox will see these.")
        return {}, []
    files, held = {}, []
    if B_VALUE in coords and np.isfinite(coords[B_VALUE].values).all():
        files[BVAL], held = _text(coords[B_VALUE].set_dims(sizes).values.reshape(1, -1)), [B_VALUE]
    if has_gradients(coords):
        world = np.array([coords[name].set_dims(sizes).values.ravel() for name in GRADIENTS], float)
        along_voxels = np.linalg.solve(_fsl_to_world(header, affine), np.nan_to_num(world))
        lengths = np.linalg.norm(along_voxels, axis=0)
        files[BVEC] = _text(along_voxels / np.where(lengths > 0, lengths, 1))
        held += GRADIENTS
    return files, [name for name in held if fourth and coords[name].dims == tuple(fourth)]


def _text(rows: Any) -> str:
    tidy = np.round(np.asarray(rows, float), 12) + 0.0
    return "".join(" ".join(f"{number:.12g}" for number in row) + "\n" for row in tidy)


def has_same_numbers(there: bytes, text: str, ending: str) -> bool:
    """Return whether a file that is there says what ``text`` does."""
    new = _parse(text.encode(), ending)
    try:
        old = _rows_by_volume(_parse(there, ending), *new.shape[::-1])
    except ValueError:
        return False
    return old is not None and bool(np.allclose(old, new.T, rtol=0, atol=1e-3))
