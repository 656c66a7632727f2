"""The reader contract for MINC."""

import re

import numpy as np

from xvox.formats.contract import ImageDescriptor, require_no_image
from xvox.formats.gzipped import unpacked
from xvox.formats.hdf5 import HDF5_MAGIC
from xvox.formats.minc import NETCDF_MAGICS, hdf5, netcdf
from xvox.formats.minc.stored import Variable, Variables, variable_of
from xvox.formats.minc.values import open_values, read_attrs, read_meaning
from xvox.formats.minc.volumes import read_coordinates
from xvox.formats.reporting import derived_report
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, as_affine, compose
from xvox.geometry.units import length_ratio, short_name
from xvox.model.frame import WorldFrame
from xvox.model.stored import StoredLevel, StoredPyramid
from xvox.model.vectors import DISPLACEMENT, component_coordinate
from xvox.orientation.report import Evidence, OrientationReport
from xvox.orientation.vocabulary import RAS
from xvox.storage.location import Location

_SPACE = ("zspace", "yspace", "xspace")
_RESERVED = {*VOXEL_DIMS, *WORLD_AXES, "pose", "channel"}


def read(location: Location, image: str | None) -> ImageDescriptor:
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
    meaning = read_meaning(variables)
    source = open_values(variables, axes, meaning, location)
    sizes = dict(zip(others, source.shape, strict=False))
    dims = ("channel" if dim == "vector_dimension" else dim for dim in others)
    coords = read_coordinates(variables, sizes, location)
    name = re.sub(r"\.mnc2?(\.gz)?$", "", location.name, flags=re.IGNORECASE)
    # libminc gives this name to the displacements of a nonlinear transform.
    if sizes == {"vector_dimension": 3} and re.search(r"_grid_\d+$", name):
        coords["channel"] = component_coordinate("channel", DISPLACEMENT, 3)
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
    """The RFC-4 suite calls the slowest axis of a MINC file i."""
    return derived_report(*_geometry(_variables(location, image), location), names="ijk")


def _variables(location: Location, image: str | None) -> Variables:
    require_no_image(image, "a MINC file")
    with location.open() as file:
        start = file.read(4096)
    if start.startswith(HDF5_MAGIC):
        variables = hdf5.read_hdf5_variables(location)
    elif unpacked(start).startswith(NETCDF_MAGICS):
        variables = netcdf.read_netcdf_variables(location)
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


def _geometry(variables: Variables, location: Location) -> tuple[Floats, WorldFrame]:
    dims = [variable_of(variables, name) for name in _spatial(variables["image"])]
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
