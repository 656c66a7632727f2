"""Write a NRRD file with an attached header and raw voxels, in LPS and mm as ITK expects."""

import json
from typing import Any

import numpy as np
import xarray as xr

from xvox.containers.raw_sink import write_raw
from xvox.errors import warn
from xvox.formats import extension
from xvox.formats.medical.nrrd import key_values
from xvox.formats.medical.nrrd.diffusion import describe_diffusion
from xvox.formats.medical.nrrd.geometry import choose_kind
from xvox.formats.medical.nrrd.header import MAX_AXES, MAX_HEADER_BYTES, escape
from xvox.formats.medical.nrrd.key_values import describe_segments, is_segment_key
from xvox.formats.medical.nrrd.reader import make_fingerprint
from xvox.formats.writing import (
    SaveOptions,
    choose_portable_dtype,
    refuse_poses,
    warn_uncertain_orientation,
)
from xvox.geometry.affines import Floats, compose, reverse_axes, unit_columns
from xvox.geometry.units import LENGTHS, length_ratio, to_short_name
from xvox.model import vectors
from xvox.model.assemble import get_geometry, make_regular_index, with_index
from xvox.model.frame import Space, WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE
from xvox.model.properties import get_grid
from xvox.orientation.vocabulary import RAS, Body, opposite
from xvox.storage.target import Target

_HUMAN = {*RAS, *(opposite(str(term)) for term in RAS)}
_RAS_TO_LPS = np.diag([1.0, -1, -1, 1])


def write(array: xr.DataArray, target: Target, options: SaveOptions) -> None:
    refuse_poses(array, "NRRD")
    if array.ndim + (array.dtype.kind == "c") > MAX_AXES:
        raise ValueError(f"NRRD holds {MAX_AXES} axes. Save with format='voxeldata'.")
    array = _convert_to_ras(vectors.sort_components(array))
    motion, ratio = _make_world_to_file(get_geometry(array).frame)
    segment_pairs = describe_segments(array)
    if not (segment_pairs or array.attrs.get(LABEL_ATTRIBUTE)):
        array.attrs = {key: array.attrs[key] for key in array.attrs if not is_segment_key(key)}
    data, measurement = _express_components(array, motion, ratio)
    dtype = choose_portable_dtype(data.dtype, "NRRD").newbyteorder("<")
    # 3D Slicer has the layers of a segmentation on the fastest axis.
    is_layered = bool(segment_pairs) and array.ndim == 4
    data = data.transpose(1, 2, 3, 0) if is_layered else data
    diffusion_pairs, held = describe_diffusion(array, motion[:3, :3])
    fields = _make_fields(array, dtype, is_layered)
    if measurement is not None and array.ndim > 3:
        columns = unit_columns(reverse_axes(measurement)) + 0.0
        fields["measurement frame"] = list(map(tuple, columns.T))
    made = segment_pairs | diffusion_pairs | key_values.describe_frame_lists(array)
    texts = key_values.convert_from_attrs(array.attrs)
    plain = {key: text for key, text in texts.items() if key not in made}
    array.attrs = {key: value for key, value in array.attrs.items() if key not in plain}
    pairs = plain | made | _make_own_pair(array, fields, held)
    lines = [f"{name}: {_format_value(value)}" for name, value in fields.items()]
    lines += [f"{key}:={escape(text).replace(chr(13), ' ')}" for key, text in pairs.items()]
    header = "\n".join(["NRRD0005", *lines, "", ""]).encode(errors="replace")
    if len(header) > MAX_HEADER_BYTES // 2:
        raise ValueError(
            f"The coordinates and attributes take over {MAX_HEADER_BYTES >> 21} MiB, too much for "
            "a NRRD header. Drop some, or save with format='voxeldata'."
        )
    _warn_of_anatomy(get_geometry(array).frame)
    write_raw(target, header, data, dtype, options.progress)
    target.commit()


def _make_world_to_ras(frame: WorldFrame) -> Floats:
    """Return the matrix that takes human terms to RAS. Other axes fill the rest, unmirrored."""
    human = Body.from_terms(tuple(term if term in _HUMAN else None for term in frame.terms))
    rows = human.axes.copy()
    if human.handedness != Body.from_terms(frame.terms).handedness:
        rows[max({0, 1, 2} - human.known)] *= -1
    return compose(rows, 0)


def _convert_to_ras(array: xr.DataArray) -> xr.DataArray:
    """Return the array as it will open: with positions as labels, and in RAS if it is human."""
    index, grid = get_geometry(array), get_grid(array)
    is_human = set(index.frame.terms) <= _HUMAN
    turn = _make_world_to_ras(index.frame) if is_human else np.eye(4)
    frame = WorldFrame(index.frame.units, RAS, index.frame.evidence) if is_human else index.frame
    spaces = {name: Space(old.matrix @ turn.T, old.frame) for name, old in index.spaces.items()}
    array = vectors.transform_directions(array, turn[:3, :3])
    return with_index(
        array, make_regular_index(grid.shape, turn @ grid.index_to_world, frame, spaces)
    )


def _make_world_to_file(frame: WorldFrame) -> tuple[Floats, float]:
    """Return the matrix to LPS and mm, which ITK assumes for every NRRD, and its unit ratio."""
    turn = _RAS_TO_LPS @ _make_world_to_ras(frame) if any(frame.terms) else np.eye(4)
    is_length = frame.units and to_short_name(frame.units) in LENGTHS
    ratio = length_ratio(str(frame.units), "mm") if is_length else 1.0
    return compose(turn[:3, :3] * ratio, 0), ratio


def _express_components(
    array: xr.DataArray, motion: Floats, ratio: float
) -> tuple[Any, Floats | None]:
    """Return the values for the file, and the matrix from their frame to its space."""
    if (dim := vectors.find_component_dim(array)) is None:
        if vectors.has_gradients(array.coords.variables):
            return array.data, np.eye(4)
        space = get_geometry(array).spaces.get(vectors.MEASUREMENT)
        return array.data, None if space is None else motion @ np.linalg.inv(space.matrix)
    labels = array[dim].variable
    # Tools for tensors heed the measurement frame. ITK's for vectors do not.
    if labels.attrs["kind"].endswith("matrix") and not isinstance(labels.attrs["frame"], str):
        return array.data, motion @ compose(np.asarray(vectors.frame_to_world(labels)), 0)
    return vectors.express_in_world(array, motion[:3, :3], ratio).data, np.eye(4)


def _make_fields(array: xr.DataArray, dtype: np.dtype[Any], is_layered: bool) -> dict[str, Any]:
    index = get_geometry(array)
    frame = index.frame
    units = _choose_units(frame.units)
    motion, _ = _make_world_to_file(frame)
    matrix = reverse_axes(motion @ index.voxel_to_world)[:3] + 0.0
    parts = [("complex", 2, None)] if dtype.kind == "c" else []
    spatial = [("domain", array.shape[-1 - n], tuple(matrix[:, n])) for n in range(3)]
    others = [(choose_kind(array, dim), array.sizes[dim], None) for dim in array.dims[-4::-1]]
    listed = [*others, *spatial] if is_layered else [*parts, *spatial, *others]
    kinds, sizes, directions = map(list, zip(*listed, strict=True))
    number = np.finfo(dtype).dtype if parts else dtype
    return {
        "type": {"float32": "float", "float64": "double"}.get(number.name, number.name),
        "dimension": len(sizes),
        **({"space": "left-posterior-superior"} if frame.terms == RAS else {"space dimension": 3}),
        "sizes": sizes,
        "space directions": directions,
        "kinds": kinds,
        "endian": "little",
        "encoding": "raw",
        "space origin": tuple(matrix[:, 3]),
        **({"space units": [f'"{units}"'] * 3} if units else {}),
    }


def _choose_units(units: str | None) -> str | None:
    if units is None or to_short_name(units) in LENGTHS:
        return units and "mm"
    warn(f"{units!r} is no known length, so other tools will see no unit, or take it for mm.")
    return None


def _make_own_pair(array: xr.DataArray, fields: dict[str, Any], held: list[str]) -> dict[str, str]:
    """Return the extension as a key/value pair, unless NRRD's fields already hold everything."""
    ours = extension.describe(array, make_fingerprint(fields), held)
    frame = get_geometry(array).frame
    implied = frame.units in (None, "mm") and (frame.terms == RAS or not any(frame.terms))
    kept = ("spaces", "dims", "coords", "attrs", "bool", "doubts", "intensities")
    if implied and not any(map(ours.get, kept)):
        return {}
    return {extension.KEY: json.dumps(ours, allow_nan=False, separators=(",", ":"))}


def _format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({','.join(repr(float(number)) for number in value)})"
    if isinstance(value, list):
        return " ".join(map(_format_value, value))
    return "none" if value is None else str(value)


def _warn_of_anatomy(frame: WorldFrame) -> None:
    if any(frame.terms) and frame.terms != RAS:
        warn(
            f"NRRD has no space whose z, y, x run {frame.terms}. The file keeps these terms for "
            "xvox, but other tools will see none, or take it for LPS."
        )
    else:
        warn_uncertain_orientation(frame, "NRRD")
