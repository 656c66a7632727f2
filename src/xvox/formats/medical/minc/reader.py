"""Open a MINC file: read its geometry, and the times and diffusion gradients of its volumes.

`variables` hides the difference between MINC 1 and MINC 2, and `values` supplies the voxels.
"""

import re
from collections.abc import Hashable, Mapping

import numpy as np
import xarray as xr

from xvox.containers.compression import read_start
from xvox.containers.hdf5 import HDF5_MAGIC
from xvox.errors import warn
from xvox.formats.base import ImageDescriptor, Reader, derive_report, require_no_image
from xvox.formats.medical.minc.values import open_values, read_attrs, read_meaning
from xvox.formats.medical.minc.variables import (
    Variable,
    Variables,
    list_programs,
    read_hdf5_variables,
    read_netcdf_variables,
)
from xvox.formats.registry import NETCDF_MAGICS
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine, compose
from xvox.geometry.units import (
    DURATIONS,
    duration_ratio,
    duration_ratio_if_known,
    length_ratio,
    to_short_name,
)
from xvox.model.frame import WorldFrame
from xvox.model.time import (
    DURATION,
    FRAME_DURATION,
    REFERENCE,
    compute_onsets,
    infer_duration,
    make_regular_time,
)
from xvox.model.vectors import DISPLACEMENT, make_component_coord, make_gradient_coords
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid
from xvox.orientation.report import Evidence, OrientationReport
from xvox.orientation.vocabulary import RAS
from xvox.storage.location import Location

_SPATIAL_DIMS = ("zspace", "yspace", "xspace")
_RESERVED = {*VOXEL_DIMS, *WORLD_AXES, "pose", "channel"}
_REFERENCES = {"centre": "center", "center": "center", "end": "end"}
_DIRECTIONS = ("direction_x", "direction_y", "direction_z")
_MAX_WIDTH = 1e30  # netCDF fills values that were never written with about 1e37

Coords = dict[Hashable, xr.Variable]


def read(location: Location, image: str | None) -> ImageDescriptor:
    variables = _read_variables(location, image)
    stored = variables["image"]
    if stored.get_keyword("complete") == "false":
        raise ValueError("its image is marked as incomplete: writing was cut off. Make it again.")
    affine, frame = _read_geometry(variables, location)
    others = sorted(set(stored.dims) - set(_SPATIAL_DIMS), key=lambda dim: (dim == "time", dim))
    order = [*others, *_list_spatial_dims(stored)]
    axes = tuple(stored.dims.index(dim) if dim in stored.dims else None for dim in order)
    meaning = read_meaning(variables)
    source = open_values(variables, axes, meaning, location)
    sizes = dict(zip(others, source.shape, strict=False))
    dims = ("channel" if dim == "vector_dimension" else dim for dim in others)
    coords = _read_coordinates(variables, sizes, location)
    name = re.sub(r"\.mnc2?(\.gz)?$", "", location.name, flags=re.IGNORECASE)
    # libminc gives this name to the displacements of a nonlinear transform.
    if sizes == {"vector_dimension": 3} and re.search(r"_grid_\d+$", name):
        coords["channel"] = make_component_coord("channel", DISPLACEMENT, 3)
    return ImageDescriptor(
        StoredPyramid((StoredLevel(source, affine),)),
        (*dims, *VOXEL_DIMS),
        frame,
        coords,
        name,
        attrs=read_attrs(variables, meaning),
        is_intensities=meaning == "intensities",
    )


def check_orientation(location: Location, image: str | None) -> OrientationReport:
    """Return the orientation report. As in the RFC-4 suite, it calls the slowest axis i."""
    return derive_report(*_read_geometry(_read_variables(location, image), location), names="ijk")


def _read_variables(location: Location, image: str | None) -> Variables:
    require_no_image(image, "a MINC file")
    with location.open() as file:
        start = read_start(file)
    if start.startswith(HDF5_MAGIC):
        variables = read_hdf5_variables(location)
    elif start.startswith(NETCDF_MAGICS):
        variables = read_netcdf_variables(location)
    else:
        raise ValueError("it starts as neither MINC 1 nor MINC 2. Check that it is complete.")
    if (stored := variables.get("image")) is None:
        raise ValueError("it has no variable 'image', so it is not MINC.")
    dims = set(stored.dims)
    if len(dims) != len(stored.shape) or len(dims & set(_SPATIAL_DIMS)) < 2 or dims & _RESERVED:
        raise ValueError(
            f"its image of shape {stored.shape} has the dimensions {stored.dims}, which must each "
            f"have a name of their own, and two or more of {_SPATIAL_DIMS}. Check it with mincinfo."
        )
    return variables


def _list_spatial_dims(stored: Variable) -> list[str]:
    """Return the dimensions for k, j and i. A single plane gets its missing dimension as k."""
    absent = [dim for dim in _SPATIAL_DIMS if dim not in stored.dims]
    return absent + [dim for dim in stored.dims if dim in _SPATIAL_DIMS]


def _read_geometry(variables: Variables, location: Location) -> tuple[Floats, WorldFrame]:
    dims = [variables[name] for name in _list_spatial_dims(variables["image"])]
    all_units = [to_short_name(dim.get_keyword("units")) or "mm" for dim in dims]
    columns = []
    origin = np.zeros(3)
    for dim, units in zip(dims, all_units, strict=True):
        if dim.get_keyword("spacing") == "irregular":
            raise ValueError(
                f"its {dim.name} has irregular spacing. Make it regular with mincresample."
            )
        axis = np.eye(3)[::-1][_SPATIAL_DIMS.index(dim.name)]
        cosines = dim.get_numbers("direction_cosines", *axis)[::-1]
        with np.errstate(all="ignore"):
            direction = cosines / np.linalg.norm(cosines) * length_ratio(units, all_units[-1])
            columns.append(direction * dim.get_numbers("step", 1.0))
            origin += direction * dim.get_numbers("start", 0.0)
    with np.errstate(all="ignore"):
        matrix = compose(np.transpose(columns), origin) + 0.0
        affine = as_affine(matrix, "the matrix of its steps and direction cosines")
    return affine, WorldFrame(all_units[-1], RAS, Evidence(str(location), "minc"))


def _read_coordinates(variables: Variables, sizes: Mapping[str, int], location: Location) -> Coords:
    """Return the coordinates of the non-spatial dimensions. ``sizes`` uses MINC's names."""
    coords = Coords()
    for name, count in sizes.items():
        dim = variables[name]
        if name == "time":
            coords |= _read_times(dim, variables["time-width"], count)
        elif name != "vector_dimension" and _is_listed(dim, count):
            attrs = {"units": dim.get_text("units")} if dim.get_text("units") else {}
            coords[name] = xr.Variable(name, dim.read_values(), attrs)
    return coords | _read_diffusion(variables, sizes, location)


def _is_listed(dim: Variable, count: int) -> bool:
    return dim.get_keyword("spacing") == "irregular" and dim.shape == (count,)


def _read_times(dim: Variable, width: Variable, count: int) -> Coords:
    widths = _read_widths(width, count)
    # MINC's default unit is the second, but an axis with no unit and no widths may count volumes.
    width_units = width.get_keyword("units")
    units = to_short_name(
        dim.get_keyword("units") or width_units or ("" if widths is None else "s")
    )
    start, step = dim.get_numbers("start", 0.0)[0], dim.get_numbers("step", 1.0)[0]
    time = make_regular_time(count, start, float(step), units if units in DURATIONS else None)
    if _is_listed(dim, count):
        times = dim.read_values()
        time = xr.Variable("time", times, time.attrs | {DURATION: infer_duration(times) or 1.0})
    time.attrs[DURATION] = abs(time.attrs[DURATION]) or 1.0
    time.attrs[REFERENCE] = _REFERENCES.get(dim.get_keyword("alignment"), "start")
    coords: Coords = {"time": time}
    if widths is not None:
        coords = _add_frame_lengths(time, widths / duration_ratio_if_known(units, width_units))
    times = coords["time"].values
    if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise ValueError("its times do not increase. Correct them with minc_modify_header.")
    return coords


def _read_widths(width: Variable, count: int) -> Floats | None:
    """Return the frames' lengths, or None if a converter left them zero or unwritten."""
    is_listed = width.shape == (count,)
    widths = width.read_values() if is_listed else np.repeat(width.get_numbers("width", 0.0), count)
    return widths if ((widths > 0) & (widths < _MAX_WIDTH)).all() else None


def _add_frame_lengths(time: xr.Variable, widths: Floats) -> Coords:
    if np.ptp(widths):
        # The time coordinate has one duration, so frames of unequal length get their start times.
        starts = compute_onsets(xr.Variable("time", time.values, time.attrs | {DURATION: widths}))
        time = xr.Variable("time", starts.values, time.attrs | {REFERENCE: "start"})
    time.attrs[DURATION] = float(widths.min())
    if time.attrs["units"] not in DURATIONS:
        return {"time": time, FRAME_DURATION: xr.Variable("time", widths)}
    seconds = widths * duration_ratio(time.attrs["units"], "s")
    return {"time": time, FRAME_DURATION: xr.Variable("time", seconds, {"units": "s"})}


def _read_diffusion(variables: Variables, sizes: Mapping[str, int], location: Location) -> Coords:
    b_values, *parts = map(variables["acquisition"].get_list, ("bvalues", *_DIRECTIONS))
    if not sizes or not (b_values > 0).any():
        return {}
    fitting = [name for name, count in sizes.items() if count == len(b_values)]
    if not fitting or {len(part) for part in parts} not in ({0}, {len(b_values)}):
        warn(
            f"{location} has the volumes {dict(sizes)}, but {len(b_values)} b-values and "
            f"{len(parts[0])} directions, so these are left out. mincreshape and mincconcat do "
            "not update them; correct them with minc_modify_header."
        )
        return {}
    directions = np.column_stack(parts) * _choose_signs(variables) if len(parts[0]) else None
    dim = "channel" if fitting[-1] == "vector_dimension" else fitting[-1]
    # dcm2mnc writes -1 for an unweighted volume that has no b-value.
    return make_gradient_coords(dim, b_values.clip(0), directions)


def _choose_signs(variables: Variables) -> tuple[int, int, int]:
    if "dcm2mnc" not in list_programs(variables):
        return 1, 1, 1
    # dcm2mnc copies DICOM's LPS directions, and negates z in those from Siemens's private tags.
    is_siemens = "siemens" in variables["study"].get_keyword("manufacturer")
    is_private = is_siemens and "xa" not in variables["study"].get_keyword("software_version")
    return -1, -1, -1 if is_private else 1


READER = Reader(read, check_orientation)
