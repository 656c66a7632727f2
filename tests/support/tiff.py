"""TIFF files, written by tifffile."""

import numpy as np
import tifffile

from support.volumes import volume

SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"


def write_ome(path, values, metadata=None, **options):
    options = {"photometric": "minisblack", "ome": True} | options
    tifffile.imwrite(path, values, metadata={"axes": "ZYX"} | (metadata or {}), **options)
    return path


def sizes(z, y, x, unit="µm"):
    keys = {
        f"PhysicalSize{axis}": size for axis, size in zip("ZYX", (z, y, x), strict=True) if size
    }
    return keys | {f"{key}Unit": unit for key in keys}


def ome_xml(pixels, inside, uuid="urn:uuid:0"):
    """OME-XML as other programs than tifffile write it. ``pixels`` has that element's keys."""
    keys = {"DimensionOrder": "XYZCT", "Type": "uint16", "SizeC": 1, "SizeT": 1} | pixels
    listed = " ".join(f'{key}="{value}"' for key, value in keys.items())
    return (
        f'<?xml version="1.0" encoding="UTF-8"?><OME xmlns="{SCHEMA}" UUID="{uuid}">'
        f'<Image ID="Image:0"><Pixels ID="Pixels:0" {listed}>{inside}</Pixels></Image></OME>'
    ).encode()


def write_plain(path, values, description=None, **options):
    options = {"photometric": "minisblack", "metadata": None, "ome": False} | options
    tifffile.imwrite(path, values, description=description, **options)
    return path


def _placed(path, values, matrix, **options):
    steps, (z, y, x) = np.diag(matrix)[:3], matrix[:3, 3]
    count = len(values)
    planes = {"PositionZ": z + steps[0] * np.arange(count), "PositionY": [y] * count}
    planes = {key: list(map(float, planes[key])) for key in planes} | {"PositionX": [x] * count}
    planes |= {f"{key}Unit": ["mm"] * count for key in planes}
    return write_ome(path, values, sizes(*steps, "mm") | {"Plane": planes}, **options)


def _imagej(path, values, matrix):
    steps = np.diag(matrix)[:3]
    zeros = dict(zip(("zorigin", "yorigin", "xorigin"), -matrix[:3, 3] / steps, strict=True))
    metadata = {"axes": "ZYX", "unit": "mm", "spacing": steps[0], **zeros}
    tifffile.imwrite(path, values, imagej=True, resolution=1 / steps[:0:-1], metadata=metadata)
    return path


def _saved(path, values, matrix):
    volume(values, matrix).vox.save(path)
    return path


CONTRACT = {
    "a.ome.tif": lambda *args: _placed(*args, tile=(32, 32), compression="zlib", bigtiff=True),
    "imagej.tif": _imagej,
    "ours.ome.tif": _saved,
}
NO_ANATOMY = {"a.ome.tif", "imagej.tif"}
