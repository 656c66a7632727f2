"""NRRD files made by pynrrd or by hand."""

import nrrd
import numpy as np

from support.volumes import swap_order

LPS = np.diag([-1.0, -1, 1, 1])


def write_nrrd(path, values, matrix, **fields):
    xyz = LPS @ swap_order(matrix)
    header = {
        "space": "left-posterior-superior",
        "space directions": xyz[:3, :3].T,
        "space origin": xyz[:3, 3],
        "space units": ["mm"] * 3,
    }
    nrrd.write(str(path), values, header | fields, index_order="C")
    return path


def write_by_hand(path, data, pairs=(), **fields):
    """Of 5 x 4 x 3 uint16, unless ``fields`` differ. None leaves one out; _ is a space."""
    usual = {"type": "uint16", "sizes": "5 4 3", "endian": "little", "encoding": "raw"}
    fields = usual | fields
    fields = {"dimension": len((fields["sizes"] or "").split())} | fields
    lines = [f"{key.replace('_', ' ')}: {one}" for key, one in fields.items() if one is not None]
    path.write_bytes("\n".join(["NRRD0005", *lines, *pairs, "", ""]).encode() + bytes(data))
    return path


CONTRACT = {
    "gzip é.nrrd": write_nrrd,
    "raw.nrrd": lambda *arguments: write_nrrd(*arguments, encoding="raw"),
    "bzip2.nrrd": lambda *arguments: write_nrrd(*arguments, encoding="bzip2"),
    "detached.nhdr": write_nrrd,
}
