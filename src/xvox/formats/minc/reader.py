"""The reader contract for MINC."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.contract import Image, require_no_image
from xvox.formats.gzipped import unpacked
from xvox.formats.hdf5 import HDF5_MAGIC
from xvox.formats.minc import NETCDF_MAGICS, hdf5, netcdf
from xvox.formats.minc.stored import Rescaled, Variable
from xvox.formats.reporting import derived_report
from xvox.formats.views import Rearranged
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine, compose
from xvox.geometry.units import DURATIONS, length_ratio, short_name
from xvox.model.frame import WorldFrame
from xvox.model.selection import VoxelSource
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.model.timing import DURATION, default_duration, regular_time
from xvox.orientation.report import Evidence, OrientationReport
from xvox.orientation.vocabulary import RAS
from xvox.storage.location import Location

_SPACE = ("zspace", "yspace", "xspace")
_RESERVED = {*VOXEL_DIMS, *WORLD_AXES, "pose", "channel"}

Variables = Mapping[str, Variable]


def read(location: Location, image: str | None) -> Image:
    variables = _variables(location, image)
    stored = variables["image"]
    if stored.text("complete") == "false":
        raise ValueError(
            "its image is marked as incomplete: writing it was cut off. Make it again."
        )
    affine, frame = _geometry(variables, location)
    others = sorted(set(stored.dims) - set(_SPACE), key=lambda dim: (dim == "time", dim))
    order = [*others, *_spatial(stored)]
    axes = tuple(stored.dims.index(dim) if dim in stored.dims else None for dim in order)
    source = Rearranged(_real_values(variables, location), axes)
    dims = ("channel" if dim == "vector_dimension" else dim for dim in others)
    coords = dict[Hashable, xr.Variable]()
    if "time" in others:
        coords["time"] = _time(_dimension(variables, "time"), source.shape[len(others) - 1])
    name = re.sub(r"\.mnc2?(\.gz)?$", "", location.name, flags=re.IGNORECASE)
    pyramid = StoredPyramid((StoredLevel(source, affine),))
    return Image(pyramid, (*dims, *VOXEL_DIMS), frame, coords, name)


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    """The RFC-4 suite calls the slowest axis of a MINC file i."""
    return derived_report(*_geometry(_variables(location, image), location), names="ijk")


def _variables(location: Location, image: str | None) -> Variables:
    require_no_image(image, "a MINC file")
    with location.open() as file:
        start = file.read(4096)
    if start.startswith(HDF5_MAGIC):
        variables = hdf5.variables_of(location)
    elif unpacked(start).startswith(NETCDF_MAGICS):
        variables = netcdf.variables_of(location)
    elif unpacked(start).startswith(HDF5_MAGIC):
        raise ValueError("it is a gzipped MINC 2 file, which cannot be read in place. Unpack it.")
    else:
        raise ValueError("it starts as neither MINC 1 nor MINC 2. Check that it is complete.")
    if (stored := variables.get("image")) is None:
        raise ValueError("it has no variable 'image', so it is not MINC.")
    dims = set(stored.dims)
    if len(dims) != len(stored.shape) or len(dims & set(_SPACE)) < 2 or dims & _RESERVED:
        raise ValueError(
            f"its image of shape {stored.shape} has the dimensions {stored.dims}, which must each "
            f"have a name of their own, and two or more of {_SPACE}. Check it with mincinfo."
        )
    return variables


def _spatial(stored: Variable) -> list[str]:
    """The dimensions for k, j and i. A single plane gets the one that it lacks as its k."""
    absent = [dim for dim in _SPACE if dim not in stored.dims]
    return absent + [dim for dim in stored.dims if dim in _SPACE]


def _dimension(variables: Variables, name: str) -> Variable:
    """A dimension that has no variable has the defaults."""
    absent: Any = None
    return variables.get(name) or Variable(name, (), (), {}, absent, absent)


def _geometry(variables: Variables, location: Location) -> tuple[Floats, WorldFrame]:
    dims = [_dimension(variables, name) for name in _spatial(variables["image"])]
    stated = [short_name(dim.text("units")) or "mm" for dim in dims]
    columns, origin = [], np.zeros(3)
    for dim, units in zip(dims, stated, strict=True):
        if dim.text("spacing") == "irregular":
            raise ValueError(
                f"its {dim.name} has irregular spacing. Make it regular with mincresample."
            )
        axis = np.eye(3)[::-1][_SPACE.index(dim.name)]
        cosines = dim.numbers("direction_cosines", *axis)[::-1]
        with np.errstate(all="ignore"):
            way = cosines / np.linalg.norm(cosines) * length_ratio(units, stated[-1])
            columns.append(way * dim.numbers("step", 1.0))
            origin += way * dim.numbers("start", 0.0)
    with np.errstate(all="ignore"):
        matrix = compose(np.transpose(columns), origin) + 0.0
        affine = as_affine(matrix, "the matrix of its steps and direction cosines")
    return affine, WorldFrame(stated[-1], RAS, Evidence(str(location), "minc"))


def _time(dim: Variable, count: int) -> xr.Variable:
    units = short_name(dim.text("units"))
    start, step = dim.numbers("start", 0.0)[0], dim.numbers("step", 1.0)[0]
    time = regular_time(count, start, float(step), units if units in DURATIONS else None)
    if dim.text("spacing") == "irregular" and dim.shape == (count,):
        times = dim.small_values()
        time = xr.Variable("time", times, time.attrs | {DURATION: default_duration(times) or 1.0})
    if not (np.isfinite(time.values).all() and (np.diff(time.values) > 0).all()):
        raise ValueError("its times do not increase. Correct them with minc_modify_header.")
    time.attrs[DURATION] = abs(time.attrs[DURATION]) or 1.0
    return time


def _real_values(variables: Variables, location: Location) -> VoxelSource:
    """Integers in ``valid_range`` stand for the reals from ``image-min`` to ``image-max``."""
    stored = variables["image"]
    source = stored.source()
    if source.dtype.kind not in "iuf":
        raise ValueError("its image holds no numbers. Check it with mincinfo.")
    if source.dtype.kind == "f":
        return source
    if not {"image-min", "image-max"} <= set(variables):
        warn(f"{location} lacks image-min or image-max, so its stored integers are not scaled.")
        return source
    limits = np.iinfo(source.dtype)
    ends = stored.numbers("valid_min", limits.min)[0], stored.numbers("valid_max", limits.max)[0]
    first, last = sorted(stored.numbers("valid_range", *ends).tolist())
    if not limits.min <= first < last <= limits.max:
        raise ValueError(
            f"its valid_range, {first:g} to {last:g}, is no range of {source.dtype}. Correct it."
        )
    low, high = (_spread(variables[name], stored) for name in ("image-min", "image-max"))
    slopes = (high - low) / (last - first)
    if (low == first).all() and (high == last).all():
        return source
    return Rescaled(source, (first, last), slopes, low - first * slopes)


def _spread(scale: Variable, stored: Variable) -> Floats:
    """Its values, with an axis for each of the image's."""
    sizes = dict(zip(stored.dims, stored.shape, strict=True))
    own = tuple(sizes[dim] for dim in stored.dims if dim in scale.dims)
    single = np.prod(scale.shape, dtype=float) == 1
    in_order = scale.dims == tuple(dim for dim in stored.dims if dim in scale.dims)
    if not (single or (in_order and own == scale.shape)):
        raise ValueError(
            f"its {scale.name} of shape {scale.shape} along {scale.dims} does not fit its image, "
            f"{sizes}. Make the file again."
        )
    values = scale.small_values()
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise ValueError(f"its {scale.name} holds NaN or huge numbers. Make the file again.")
    return values.reshape([1 if single or dim not in scale.dims else sizes[dim] for dim in sizes])
