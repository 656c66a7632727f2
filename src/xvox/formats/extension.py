"""The ``xvox`` attribute holds what a file format has no place for. docs/saving.md describes it."""

import itertools
import json
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.errors import warn
from xvox.formats.base import ImageDescriptor
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine, column_norms
from xvox.model.frame import ATTRIBUTE, Space, WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE, is_intensities
from xvox.model.properties import get_grid, get_index
from xvox.model.time import find_time_faults
from xvox.multiscale.adapters import BoolSource
from xvox.orientation.report import Evidence, Finding
from xvox.orientation.vocabulary import parse_world_terms

KEY = "xvox"
REMARKS_KEY = f"{KEY}_remarks"  # for what nibabel and ITK have no field for
_MAX_VALUE_LENGTH = 2000
VERSION = 1
MAX_COORDINATE_VALUES = 2**20
MAX_NUMBER = 1e30


def describe(
    array: xr.DataArray, written_with: Any, held_elsewhere: Collection[Hashable] = ()
) -> dict[str, Any]:
    """Build the attribute of an array in stored order. ``written_with`` is the file's geometry."""
    index = get_index(array)
    lost: list[str] = []
    skipped = {*VOXEL_DIMS, *WORLD_AXES, "pose", *held_elsewhere}
    coords = {
        str(name): stored
        for name, variable in array.coords.variables.items()
        if name not in skipped and (stored := _coordinate_to_json(name, variable, lost))
    }
    elsewhere = {ATTRIBUTE, *{LABEL_ATTRIBUTE}.intersection(held_elsewhere)}
    attrs = {key: array.attrs[key] for key in array.attrs if key not in elsewhere}
    document = {
        "version": VERSION,
        "voxel_to_world": get_grid(array).index_to_world.tolist(),
        **frame_to_json(index.frame),
        "spaces": {
            name: {"matrix": space.matrix.tolist(), **frame_to_json(space.frame)}
            for name, space in index.spaces.items()
        },
        "dims": list(map(str, array.dims[:-3])),
        "coords": coords,
        "attrs": attrs_to_json(attrs, lost),
        "bool": array.dtype == bool,
        **({"intensities": True} if is_intensities(array) else {}),
        "written_with": written_with,
    }
    warn_unsaved(lost)
    return document


def warn_unsaved(lost: list[str]) -> None:
    if lost:
        warn(f"Not saved (too large, or not numbers, text, lists or dicts): {', '.join(lost)}.")


def frame_to_json(frame: WorldFrame) -> dict[str, Any]:
    stored = {"units": frame.units, "orientation": dict(zip(WORLD_AXES, frame.terms, strict=True))}
    doubts = [[found.code, found.axis, found.message] for found in frame.evidence.doubts]
    return {**stored, "doubts": doubts} if doubts else stored


def _coordinate_to_json(name: Hashable, variable: xr.Variable, lost: list[str]) -> Any:
    values = variable.values if variable.size <= MAX_COORDINATE_VALUES else np.array(None)
    if values.dtype.kind in "OT" and all(isinstance(text, str) for text in values.flat):
        values = np.array(values.tolist(), dtype=str)
    if values.dtype.kind not in "biufUMm":
        lost.append(f"the coordinate {name!r}")
        return None
    listed = values.view(np.int64) if values.dtype.kind in "Mm" else values
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        listed = values.astype(str)  # JSON has no NaN
    return {
        "dims": list(map(str, variable.dims)),
        "dtype": "str" if values.dtype.kind == "U" else values.dtype.name,
        "values": listed.tolist(),
        "attrs": attrs_to_json(variable.attrs, lost),
    }


def attrs_to_json(attrs: Mapping[Any, Any], lost: list[str]) -> dict[str, Any]:
    """Return the attributes that JSON can hold, and name the others in ``lost``."""
    plain = {}
    for key, value in attrs.items():
        try:
            text = json.dumps(value, allow_nan=False, default=lambda numbers: numbers.tolist())
            plain[str(key)] = json.loads(text)
        except (AttributeError, TypeError, ValueError):
            lost.append(f"the attribute {key!r}")
    return plain


@dataclass(frozen=True, eq=False)
class Extension:
    voxel_to_world: Floats
    frame: WorldFrame
    spaces: Mapping[str, Space]
    dims: tuple[str, ...]
    coords: Mapping[Hashable, xr.Variable]
    attrs: Mapping[Hashable, Any]
    is_bool: bool
    is_intensities: bool

    @classmethod
    def from_json(cls, stored: Any, geometry: Any, source: object) -> "Extension | None":
        """Parse the attribute. Return None if it is absent, or is for another ``geometry``."""
        if stored is None:
            return None
        require_version(stored, VERSION)
        try:
            # Other tools copy unknown attributes, so this one can outlive an edit of the geometry.
            if stored["written_with"] != geometry:
                warn(
                    f"{source}: its axes or transforms were changed after xvox wrote it, so the "
                    "exact affine that xvox kept is ignored. A tilt, if it had one, is lost."
                )
                return None
            spaces = {
                name: Space(_parse_matrix(space["matrix"]), frame_from_json(space))
                for name, space in stored["spaces"].items()
            }
            return cls(
                _parse_matrix(stored["voxel_to_world"]),
                frame_from_json(stored),
                spaces,
                _parse_dims(stored["dims"], stored["coords"]),
                {name: _parse_coordinate(coord) for name, coord in stored["coords"].items()},
                {key: value for key, value in stored["attrs"].items() if key != ATTRIBUTE},
                bool(stored["bool"]),
                bool(stored.get("intensities")),
            )
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(
                f"its {KEY!r} attribute is damaged ({error!r}). Restore it."
            ) from error

    def place(self, image: ImageDescriptor, plain: Floats) -> ImageDescriptor:
        """Apply the exact geometry. ``plain`` is the file's own version of ``voxel_to_world``."""
        to_world = self.voxel_to_world @ np.linalg.inv(plain)
        levels = []
        for level in image.pyramid.levels:
            is_plain = np.array_equal(level.index_to_world, plain)  # It gets the affine exactly.
            matrix = self.voxel_to_world if is_plain else to_world @ level.index_to_world
            levels.append(replace(level, index_to_world=matrix))
        evidence = image.frame.evidence.with_doubts(self.frame.evidence.doubts)
        frame = replace(self.frame, evidence=evidence)
        pyramid = replace(image.pyramid, levels=tuple(levels))
        return replace(image, pyramid=pyramid, frame=frame, spaces=self.spaces)

    def apply(self, image: ImageDescriptor, source: object) -> ImageDescriptor:
        dims = (*self.dims, *VOXEL_DIMS)
        levels = image.pyramid.levels
        if len(dims) != len(image.dims):
            raise ValueError(f"its {KEY!r} attribute names other axes than it has. Restore it.")
        sizes = dict(zip(dims, levels[0].source.shape, strict=True))
        names: dict[Hashable, str] = dict(zip(image.dims, dims, strict=True))
        coords = {
            names.get(name, name): xr.Variable([names[d] for d in old.dims], old.data, old.attrs)
            for name, old in image.coords.items()
        }
        for name, saved in self.coords.items():
            if all(sizes.get(str(dim)) == size for dim, size in saved.sizes.items()):
                coords[name] = saved
            else:
                warn(f"{source} was resized after xvox wrote it, so its saved {name} is ignored.")
        stand_in = xr.DataArray(np.broadcast_to(False, levels[0].source.shape), coords, dims)
        if fault := next(find_time_faults(stand_in), None):
            raise ValueError(f"its {KEY!r} attribute is damaged. {fault} Restore it.")
        if self.is_bool:
            levels = tuple(replace(level, source=BoolSource(level.source)) for level in levels)
        pyramid = replace(image.pyramid, levels=levels)
        attrs = {**self.attrs, **image.attrs}
        image = replace(image, pyramid=pyramid, dims=dims, coords=coords, attrs=attrs)
        image = replace(image, is_intensities=self.is_intensities)
        return self.place(image, levels[0].index_to_world)


def require_version(stored: object, expected: int) -> None:
    version = stored.get("version") if isinstance(stored, dict) else None
    if version != expected:
        raise ValueError(f"its {KEY!r} attribute has version {version!r}. Upgrade xvox.")


def _parse_matrix(stored: Any) -> Floats:
    return parse_affine(np.reshape(stored, (4, 4)), "a matrix")


def parse_affine(stored: Any, what: str) -> Floats:
    """Check a file's matrix, or stack of matrices, for numbers whose products would overflow."""
    numbers = np.array(stored, dtype=object)
    if not are_sane_numbers(numbers):
        raise ValueError(f"{what} is not all numbers below {MAX_NUMBER:g}. Correct it.")
    matrix = as_affine(numbers, what)
    if (column_norms(matrix) < 1 / MAX_NUMBER).any():
        raise ValueError(f"{what} has a step below {1 / MAX_NUMBER:g}. Correct it.")
    return matrix


def are_sane_numbers(values: NDArray[np.object_]) -> bool:
    return all(isinstance(value, int | float) and abs(value) < MAX_NUMBER for value in values.flat)


def _parse_dims(dims: Any, coords: Collection[str]) -> tuple[str, ...]:
    taken = {*VOXEL_DIMS, *WORLD_AXES, "pose"}
    free = {dim for dim in dims if isinstance(dim, str)} - taken
    if not isinstance(dims, list) or len(free) < len(dims) or taken.intersection(coords):
        raise ValueError(f"it names the axes {dims!r} and the coordinates {list(coords)}")
    return tuple(dims)


def frame_from_json(stored: Mapping[str, Any]) -> WorldFrame:
    units = stored["units"]
    doubts = [
        Finding(str(code), axis and str(axis), str(message))
        for code, axis, message in stored.get("doubts", ())
    ]
    terms = parse_world_terms(dict(stored["orientation"]))
    return WorldFrame(units and str(units), terms, Evidence(warnings=tuple(doubts)))


def _parse_coordinate(stored: dict[str, Any]) -> xr.Variable:
    dtype = np.dtype(stored["dtype"])
    if dtype.kind not in "biufUMm" or dtype.itemsize > 16:
        raise ValueError(f"a coordinate has the dtype {dtype}")
    with np.errstate(all="ignore"):
        return xr.Variable(stored["dims"], np.array(stored["values"], dtype), stored["attrs"])


def split_remarks(text: str) -> dict[str, str]:
    """Return the text under several keys, since ITK writes an unreadable .mha for a long one."""
    pieces = [
        text[start : start + _MAX_VALUE_LENGTH] for start in range(0, len(text), _MAX_VALUE_LENGTH)
    ]
    # The bars keep file formats from trimming blanks and colons.
    return {f"{REMARKS_KEY}{number or ''}": f"|{piece}|" for number, piece in enumerate(pieces)}


def join_remarks(keys: Mapping[str, str]) -> str:
    names = (f"{REMARKS_KEY}{n or ''}" for n in itertools.count())
    return "".join(keys[name][1:-1] for name in itertools.takewhile(keys.__contains__, names))
