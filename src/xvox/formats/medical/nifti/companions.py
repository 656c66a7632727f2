"""Read and write the tables beside a NIfTI file, and plan which companions a save replaces.

The tables are FSL's ``.bval`` and ``.bvec``, and BIDS's ``aslcontext.tsv``, which gives the type of
each volume of an ``_asl`` image. All become coordinates along the dimension of volumes.
"""

import codecs
import glob
import io
import json
import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.medical.nifti.header import (
    MAX_NUMBER,
    find_companion,
    list_forms,
    spell_ending,
    strip_ending,
)
from xvox.formats.medical.nifti.sidecar import find_inherited
from xvox.formats.medical.nifti.timing import Coords
from xvox.formats.registry import holds_bricks
from xvox.geometry.affines import Floats, reverse_axes, unit_columns
from xvox.model.time import ASL_CONTEXT
from xvox.model.vectors import B_VALUE, GRADIENTS, has_gradients, make_gradient_coords
from xvox.storage.location import MAX_METADATA_BYTES, Location

_BVAL, _BVEC = ".bval", ".bvec"
_LENGTH_TOLERANCE = 0.02  # how far from 1 the length of a direction with two decimals can be
_ASL_CONTEXT_ENDING = "context.tsv"
_ASL_COLUMN = "volume_type"
_STORE_FILES = ("zarr.json", "dataset_description.json")


def _make_fsl_to_world(header: Any, affine: Floats) -> Floats:
    """Return the matrix from FSL's directions to the world's, both as (x, y, z).

    FSL measures along the voxel axes, and reverses the first if they are right-handed. It takes a
    file without a form to be left-handed.
    """
    axes = unit_columns(reverse_axes(affine))
    is_right_handed = list_forms(header) and np.linalg.det(axes) > 0
    return axes * (-1 if is_right_handed else 1, 1, 1)


def read_gradients(
    location: Location, header: Any, affine: Floats, dim: str | None, count: int
) -> Coords:
    """Return the coordinates along ``dim``, or scalar ones for an image of one volume."""
    b_values, directions = (_read_table(location, ending, dim, count) for ending in (_BVAL, _BVEC))
    if directions is not None:
        lengths = np.linalg.norm(directions, axis=1)
        is_weighted = lengths > 0 if b_values is None else (lengths > 0) & (b_values[:, 0] > 0)
        if (np.abs(lengths[is_weighted] - 1) > _LENGTH_TOLERANCE).any():
            warn(
                f"{location}: some directions in its {_BVEC} do not have the length 1, and are "
                f"given it. If their length stands for a lower b-value, put that in the {_BVAL}."
            )
        directions = directions @ _make_fsl_to_world(header, affine).T
    coords = make_gradient_coords(dim, None if b_values is None else b_values[:, 0], directions)
    return coords if dim else {name: column[0] for name, column in coords.items()}


def _read_table(location: Location, ending: str, dim: str | None, count: int) -> Floats | None:
    """Return one row for each volume, from the nearest file that applies."""
    own = find_companion(location, ending)
    if own is None or not (dim or location.is_local):
        return None
    for file in [own, *(reversed(list(find_inherited(location, ending))) if dim else ())]:
        try:
            content = file.read_if_present(MAX_METADATA_BYTES)
        except PermissionError:
            if file.is_local:
                raise
            continue  # Buckets deny access to files that do not exist.
        if content is None:
            continue
        width = 3 if ending == _BVEC else 1
        table = _to_volume_rows(_parse_table(content, file.name), count, width)
        if table is None:
            warn(
                f"{location} has {count} volumes, and {file.name} does not have one entry for "
                "each, so it is ignored. Correct or remove that file."
            )
        return table
    return None


def _parse_table(content: bytes, name: str) -> Floats:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    # A comma is a decimal mark if something else separates the numbers, and a separator if not.
    words = text.replace(";", " ").split()
    has_decimal_commas = "." not in text and len(words) > len(text.strip().splitlines())
    has_decimal_commas &= not any(word.endswith(",") or word.count(",") > 1 for word in words)
    text = text.translate(str.maketrans(',;"', ".  " if has_decimal_commas else "   "))
    lines = [line for line in text.splitlines() if line.partition("#")[0].strip()]
    try:
        table = np.loadtxt(io.StringIO("\n".join(lines)), ndmin=2) if lines else np.zeros((0, 0))
        is_bval = name.lower().endswith(_BVAL)
        if (np.abs(table) > MAX_NUMBER).any() or (is_bval and not (table >= 0).all()):
            raise ValueError("a number is infinite, or is not a valid b-value")
    except ValueError as error:
        raise ValueError(
            f"its {name} is no table of numbers ({str(error).partition(';')[0]:.100}). Correct "
            "it, or pass sidecar=False."
        ) from error
    # Some converters give an unweighted volume the direction NaN.
    return np.nan_to_num(table)


def _to_volume_rows(table: Floats, count: int, width: int) -> Floats | None:
    """Return the table with one row per volume, or None if it has the wrong shape."""
    # FSL has a column per volume, and other tools a row. For 3 volumes, unit lengths decide.
    readings = [rows for rows in (table.T, table) if rows.shape == (count, width)]
    return min(readings, key=_count_odd_lengths, default=None)


def _count_odd_lengths(rows: Floats) -> int:
    lengths = np.linalg.norm(rows, axis=1)
    return int(np.count_nonzero((lengths > 0) & (np.abs(lengths - 1) > _LENGTH_TOLERANCE)))


def find_gradient_dims(coords: Mapping[Hashable, xr.Variable]) -> set[Hashable]:
    return {dim for name in (B_VALUE, *GRADIENTS) if name in coords for dim in coords[name].dims}


def describe_gradients(
    array: xr.DataArray, header: Any, affine: Floats, fourth: list[Hashable]
) -> tuple[dict[str, str], list[str]]:
    """Return each file's text by its ending, and the coordinates that the files hold exactly."""
    coords = array.coords.variables
    sizes = {dim: array.sizes[dim] for dim in fourth}
    if not find_gradient_dims(coords) <= set(fourth):
        warn(f"{_BVAL} and {_BVEC} describe the fourth axis only, so only xvox will see these.")
        return {}, []
    files, held = {}, []
    if B_VALUE in coords and np.isfinite(coords[B_VALUE].values).all():
        files[_BVAL] = _format_table(coords[B_VALUE].set_dims(sizes).values.reshape(1, -1))
        held.append(B_VALUE)
    if has_gradients(coords):
        world = np.array([coords[name].set_dims(sizes).values.ravel() for name in GRADIENTS], float)
        along_voxels = np.linalg.solve(_make_fsl_to_world(header, affine), np.nan_to_num(world))
        lengths = np.linalg.norm(along_voxels, axis=0)
        files[_BVEC] = _format_table(along_voxels / np.where(lengths > 0, lengths, 1))
        held += GRADIENTS
    return files, [name for name in held if fourth and coords[name].dims == tuple(fourth)]


def _format_table(rows: Floats) -> str:
    rounded = np.round(np.asarray(rows, float), 12) + 0.0
    return "".join(" ".join(f"{number:.12g}" for number in row) + "\n" for row in rounded)


def _is_asl_image(stem: str) -> bool:
    return stem.rpartition("_")[2] == "asl"


def read_asl_context(location: Location, dim: str | None, count: int) -> Coords:
    file = find_companion(location, _ASL_CONTEXT_ENDING)
    if file is None or dim is None or not _is_asl_image(strip_ending(location.name)):
        return {}
    if (content := file.read_if_present(MAX_METADATA_BYTES)) is None:
        return {}
    words = content.decode("utf-8-sig", "replace").replace('"', "").split()
    if words[:1] != [_ASL_COLUMN] or len(words) != count + 1:
        warn(
            f"{location} has {count} volumes, and {file.name} is not one column {_ASL_COLUMN!r} "
            "with a row for each, so it is ignored. Correct or remove that file."
        )
        return {}
    return {ASL_CONTEXT: xr.Variable(dim, words[1:])}


def describe_asl_context(array: xr.DataArray, fourth: list[Hashable]) -> dict[str, str]:
    """Return the table's text by its ending, if the volumes have an ASL context."""
    if ASL_CONTEXT not in array.coords or not set(array[ASL_CONTEXT].dims) <= set(fourth):
        return {}
    column = array[ASL_CONTEXT].variable.set_dims({dim: array.sizes[dim] for dim in fourth})
    words = [str(word).lower() or "n/a" for word in column.values.ravel()]
    return {_ASL_CONTEXT_ENDING: "\n".join([_ASL_COLUMN, *words, ""])}


def plan_companions(
    target: Path, keys: Mapping[str, Any], tables: Mapping[str, str], has_slice_code: bool
) -> dict[Path, bytes | None]:
    """Return the new content of each companion, or None for one that must be removed."""
    # The header has a plain RepetitionTime too, and slice times that follow a known order.
    in_header = {"RepetitionTime", *("SliceTiming", "SliceEncodingDirection") * has_slice_code}
    is_needless = set(keys) <= in_header
    stem = strip_ending(target.name)
    is_taken = stem.lower() == "volume" and holds_bricks(Location.parse(target.parent))
    if stem == target.name or f"{stem}.json".lower() in _STORE_FILES or is_taken:
        if is_needless and not tables.keys() & {_BVAL, _BVEC}:
            return {}
        raise ValueError(f"{target} needs a sidecar. Give it another name that ends with .nii.")
    texts = {".json": json.dumps(keys, indent=2, allow_nan=False) + "\n" if keys else ""}
    texts |= {ending: tables.get(ending, "") for ending in (_BVAL, _BVEC)}
    if _is_asl_image(stem):
        texts[_ASL_CONTEXT_ENDING] = tables.get(_ASL_CONTEXT_ENDING, "")
    files: dict[Path, bytes | None] = {}
    other = find_image(target.parent, stem, besides=target)
    for ending, text in texts.items():
        path, *shadowed = _find_spellings(target.parent, stem, ending)
        if path.is_dir():
            raise FileExistsError(f"{path} is a folder, so no sidecar can go there. Move it.")
        is_orphan = other is None and path.exists() and not target.exists()
        if is_orphan and (owner := _find_namesake(target.parent, stem)):
            raise FileExistsError(
                f"{path} may belong to {owner.name}, so it is not replaced, and {target.name} "
                "would read it. Save under another name."
            )
        if other is None:
            files |= {path: text.encode() or None} | dict.fromkeys(shadowed)
            continue
        agrees = _has_keys(path, keys, is_needless) if ending == ".json" else _has_table(path, text)
        if not agrees:
            raise FileExistsError(
                f"{target} would share {path.name} with {other.name}, and needs other content in "
                "it. Save it under another name, or in another folder."
            )
    return files


def _find_namesake(folder: Path, stem: str) -> Path | None:
    """Return a file of another format, such as a NRRD, that has this stem."""
    own = (".json", _BVAL, _BVEC, ".partial", ".old")
    named = folder.glob(f"{glob.escape(stem)}.*")
    return next((path for path in named if path.suffix.lower() not in own), None)


def _find_spellings(folder: Path, stem: str, ending: str) -> list[Path]:
    """Return the files with this ending in any letter case, or else the name for a new one."""
    paths = [folder / (stem + spelling) for spelling in spell_ending(ending)]
    found: list[Path] = []
    for path in filter(os.path.lexists, paths):
        if not any(_is_same_file(path, earlier) for earlier in found):
            found.append(path)
    return found or paths[:1]


def find_image(folder: Path, stem: str, besides: Path | None = None) -> Path | None:
    """Return an image that reads the companions with this stem."""
    endings = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
    spellings = (new for end in endings for old in (end, end.upper()) for new in spell_ending(old))
    images = filter(Path.exists, (folder / (stem + spelling) for spelling in spellings))
    return next((path for path in images if not (besides and _is_same_file(path, besides))), None)


def _is_same_file(first: Path, second: Path) -> bool:
    """Return whether two spellings name one file, as they do on a disk that ignores case."""
    is_alike = first.name.lower() == second.name.lower()
    return is_alike and first.exists() and second.exists() and first.samefile(second)


def _has_keys(path: Path, keys: Mapping[str, Any], is_needless: bool) -> bool:
    existing = Location.parse(path).read_json()
    if isinstance(existing, dict) and "SliceTiming" in existing:
        existing.setdefault("SliceEncodingDirection", "k")
    return bool(existing == keys or (existing is None and is_needless))


def _has_table(path: Path, text: str) -> bool:
    """Return whether a table says the same as ``text``. Empty text stands for no file."""
    if not (text and path.exists()):
        return not (text or path.exists())
    if path.name.lower().endswith(_ASL_CONTEXT_ENDING):
        return path.read_bytes().split() == text.encode().split()
    ending = path.suffix.lower()
    new = _parse_table(text.encode(), ending)
    try:
        old = _to_volume_rows(_parse_table(path.read_bytes(), ending), *new.shape[::-1])
    except ValueError:
        return False
    return old is not None and bool(np.allclose(old, new.T, rtol=0, atol=1e-3))
