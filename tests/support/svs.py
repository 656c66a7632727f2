"""Aperio slides, made by tifffile in the order of the scanner's own."""

import numpy as np
import tifffile


def write_svs(path, levels, keys="|AppMag = 20|MPP = 0.25", compression="zlib", **file_options):
    """Each level is (rows, columns, 3), (rows, columns), or a list of those: its focal planes."""
    planes = [one for level in levels for one in (level if isinstance(level, list) else [level])]
    description = f"Aperio Image Library v12\r\nsynthetic{keys}|Filename = Zoe Muller"
    common = {"metadata": None, "compression": compression}
    with tifffile.TiffWriter(path, **file_options) as tiff:
        for number, plane in enumerate(planes):
            tiff.write(plane, tile=(32, 16), description=description, **common)
            if number == 0:
                tiff.write(plane[::7, ::7], description=description, **common)
        label = np.zeros((9, 11, 3), np.uint8)
        tiff.write(label, description="Aperio Image Library\nlabel", subfiletype=1, metadata=None)
    return path


def _as_focal_planes(path, values, matrix):
    return write_svs(path, [list(values)], f"|MPP = {1000 * np.linalg.norm(matrix[:3, 2])}")


# A slide has square pixels, no origin and no anatomy: k comes back as ``focus``, beside a k of 1.
CONTRACT = {"a.svs": _as_focal_planes}
