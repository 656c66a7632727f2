"""FDF files, written as VnmrJ does. No library writes them."""

import numpy as np

from support.volumes import swap_order


def _declaration(name, value):
    if isinstance(value, str):
        return f'char  *{name} = "{value}";'
    if np.ndim(value) == 0:
        return f"float  {name} = {value};"
    if isinstance(value[0], str):
        return f"char  *{name}[] = {{" + ", ".join(f'"{one}"' for one in value) + "};"
    return f"float  {name}[] = {{" + ",".join(f"{one:.9f}" for one in value) + "};"


def write_fdf(path, values, matrix, thickness=1.0, /, **fields):
    """``values`` is a plane or a volume. ``matrix`` has right angles, in mm of the magnet."""
    xyz, sizes = swap_order(matrix), np.array([*values.shape[::-1], 1][:3])
    spacing = np.linalg.norm(xyz[:3, :3], axis=0)
    rows = (xyz[:3, :3] / spacing).T
    roi = (
        spacing * sizes / 10 if values.ndim == 3 else [*(spacing * sizes / 10)[:2], thickness / 10]
    )
    usual = {
        "rank": values.ndim,
        "spatial_rank": f"{values.ndim}dfov",
        "storage": "integer" if values.dtype.kind in "iu" else "float",
        "bits": 8 * values.real.dtype.itemsize,
        "type": "complex" if values.dtype.kind == "c" else "absval",
        "matrix": sizes[: values.ndim],
        "abscissa": ["cm"] * values.ndim,
        "span": roi[: values.ndim],
        "location": rows @ (xyz @ [*(sizes - 1) / 2, 1])[:3] / 10,
        "roi": roi,
        "orientation": rows.ravel(),
        "file": "/home/zoë; b=2/fid",
        "bigendian": None if values.dtype.str[0] == ">" else 0,
    }
    lines = [_declaration(*item) for item in (usual | fields).items() if item[1] is not None]
    header = "\n".join(["#!/usr/local/fdf/startup", *lines, "\f\n"]).encode()
    path.write_bytes(header + b"\n" * (-(len(header) + 1) % 8) + b"\0" + values.tobytes())
    return path


def write_slices(folder, values, matrix, depths=None, echo=1, image=1, **fields):
    """The files are numbered against the slices' order. ``depths`` are their values of k."""
    folder.mkdir(exist_ok=True)
    for n, k in enumerate(range(len(values)) if depths is None else depths):
        moved, number = matrix.copy(), len(values) - n
        moved[:3, 3] += k * matrix[:3, 0]
        counts = {"slice_no": number, "slices": len(values), "echo_no": echo, "array_index": image}
        name = f"slice{number:03}image{image:03}echo{echo:03}.fdf"
        write_fdf(folder / name, values[n], moved, **counts | fields)
    return folder


# FDF has no uint16 and no anatomy; its world is the magnet's.
CONTRACT = {"a.fdf": lambda path, values, matrix: write_fdf(path, values.astype("f4"), matrix)}
