"""MINC files, written with SciPy's netCDF and with h5py."""

import gzip

import h5py
import numpy as np
from scipy.io import netcdf_file

SPACE = ("zspace", "yspace", "xspace")


def dimensions_of(matrix, names=SPACE):
    """The attributes of the dimensions that are stored as k, j and i."""
    columns = matrix[2::-1, :3]
    steps = np.linalg.norm(columns, axis=0) * np.sign(
        [columns[2 - SPACE.index(name), n] for n, name in enumerate(names)]
    )
    starts = np.linalg.solve(columns / steps, matrix[2::-1, 3])
    return {
        name: {"direction_cosines": way, "step": step, "start": start, "spacing": "regular__"}
        for name, way, step, start in zip(names, (columns / steps).T, steps, starts, strict=True)
    }


def _variables(values, dimensions, scales, attrs, info):
    """Each as (dims, values, attrs). ``scales`` is image-min and image-max, over leading axes."""
    dims = tuple(dimensions)
    if values.dtype.kind != "f":
        limits = np.iinfo(values.dtype)
        attrs = {"valid_range": np.array([limits.min, limits.max], float)} | attrs
    ends = attrs.get("valid_range", (0, 1)) if scales is None else scales
    variables = {"image": (dims, values, attrs)}
    for name, end in zip(("image-min", "image-max"), ends, strict=False):
        variables[name] = dims[: np.ndim(end)], np.asarray(end, float), {}
    for name, stated in (dimensions | dict(info)).items():
        own = np.asarray(stated.get("values", 0.0), float)
        others = {key: stated[key] for key in stated if key != "values"}
        variables[name] = (name.removesuffix("-width"),)[: own.ndim], own, others
    return variables


def write_minc1(
    path, values, dimensions, scales=None, unlimited=False, version=1, info=(), top=(), **attrs
):
    """``info`` has further variables, such as ``study``, and ``top`` the file's attributes."""
    attrs = {"signtype": "unsigned" if values.dtype.kind == "u" else "signed__"} | attrs
    with netcdf_file(path, "w", version=version) as file:
        for key, value in dict(top).items():
            setattr(file, key, value)
        for n, (name, size) in enumerate(zip(dimensions, values.shape, strict=True)):
            file.createDimension(name, None if unlimited and n == 0 else size)
        for name, (dims, data, stated) in _variables(
            values, dimensions, scales, attrs, info
        ).items():
            signed = data.view(data.dtype.str.replace("u", "i"))
            # SciPy lays out a single number as if it were one more record.
            if unlimited and not dims:
                file.dimensions.get("one") or file.createDimension("one", 1)
            variable = file.createVariable(name, signed.dtype, dims or ("one",) * unlimited)
            variable[slice(None) if variable.dimensions else ...] = signed
            for key, value in stated.items():
                setattr(variable, key, np.float64(value) if isinstance(value, float) else value)
    return path


def write_minc2(path, values, dimensions, scales=None, storage=None, info=(), top=(), **attrs):
    with h5py.File(path, "w") as file:
        file.create_group("minc-2.0/info")
        file["minc-2.0"].attrs.update({key: np.bytes_(text) for key, text in dict(top).items()})
        for name, (dims, data, stated) in _variables(
            values, dimensions, scales, attrs, info
        ).items():
            group = "dimensions" if name in dimensions else "info" if name in info else "image/0"
            options = storage or {} if name == "image" else {}
            stored = file.create_dataset(f"minc-2.0/{group}/{name}", data=data, **options)
            for key, value in (({"dimorder": ",".join(dims)} if dims else {}) | stated).items():
                stored.attrs[key] = np.bytes_(value) if isinstance(value, str) else value
    return path


def _gzipped(path, values, matrix, write=write_minc1):
    path.write_bytes(gzip.compress(write(path, values, dimensions_of(matrix)).read_bytes()))
    return path


CONTRACT = {
    "one.mnc": lambda path, values, matrix: write_minc1(path, values, dimensions_of(matrix)),
    "one.mnc.gz": _gzipped,
    "two.mnc.gz": lambda *arguments: _gzipped(*arguments, write_minc2),
    "two.mnc": lambda path, values, matrix: write_minc2(
        path, values, dimensions_of(matrix), storage={"chunks": True, "compression": "gzip"}
    ),
}
