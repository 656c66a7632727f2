"""MRC, MGH, MetaImage and Imaris files, written by mrcfile, nibabel, SimpleITK and h5py."""

import gzip

import h5py
import mrcfile
import nibabel
import numpy as np
import SimpleITK as sitk

from support.volumes import affine, swap_order


def write_mrc(path, values, sizes=(1.25, 0.5, 2.0), **fields):
    """``sizes`` are along x, y and z. ``fields`` are set after mrcfile has had its say."""
    with mrcfile.new(path, values, "gzip" if path.suffix == ".gz" else None, True) as file:
        file.voxel_size = tuple(sizes)
        for name, value in fields.items():
            file.header[name] = value
    return path


def write_mgh(path, values, matrix, **fields):
    """Older versions of nibabel have no uint16, so its code is set afterwards."""
    is_unsigned = values.dtype == np.uint16
    image = nibabel.MGHImage((values.view("i2") if is_unsigned else values).T, swap_order(matrix))
    for name, value in fields.items():
        image.header[name] = value
    whole = bytearray(image.to_bytes())
    whole[23] = 10 if is_unsigned else whole[23]
    path.write_bytes(gzip.compress(whole) if path.suffix == ".mgz" else whole)
    return path


def write_metaimage(path, values, compressed=False, matrix=None, vectors=False):
    """``matrix`` is in RAS, and is for three dimensions."""
    image = sitk.GetImageFromArray(values, isVector=vectors)
    if matrix is not None:
        lps = np.diag([-1.0, -1, 1, 1]) @ swap_order(matrix)
        steps = np.linalg.norm(lps[:3, :3], axis=0)
        image.SetSpacing(steps)
        image.SetDirection((lps[:3, :3] / steps).ravel())
        image.SetOrigin(lps[:3, 3])
    sitk.WriteImage(image, path, compressed)
    return path


def spell(value):
    """Imaris stores every attribute as an array of single bytes."""
    return np.frombuffer(
        (value if isinstance(value, bytes) else str(value).encode()) or b"\0", "S1"
    )


def write_imaris(path, levels, matrix=None, info=(), number="", **storage):
    """Each level is (time, channel, z, y, x). ``info`` has attributes by group of DataSetInfo."""
    storage = {"chunks": (4, 16, 16), "compression": "gzip"} | storage
    matrix, shape = affine() if matrix is None else matrix, levels[0].shape[2:]
    low = matrix[:3, 3] - matrix.diagonal()[:3] / 2
    image = {"Unit": "um", **dict(zip("ZYX", shape, strict=True))}
    for end, corner in {"Min": low, "Max": low + matrix.diagonal()[:3] * shape}.items():
        image |= {f"Ext{end}{axis}": at for axis, at in enumerate(corner[::-1])}
    with h5py.File(path, "a" if number else "w") as file:
        for name, attrs in {**dict(info), "Image": image | dict(info).get("Image", {})}.items():
            group = file.create_group(f"DataSetInfo{number}/{name}")
            group.attrs.update({key: spell(value) for key, value in attrs.items()})
        for n, level in enumerate(levels):
            for t, c in np.ndindex(level.shape[:2]):
                name = f"DataSet{number}/ResolutionLevel {n}/TimePoint {t}/Channel {c}"
                group, sizes = file.create_group(name), level.shape[2:]
                for axis, size in zip("ZYX", sizes, strict=True):
                    group.attrs[f"ImageSize{axis}"] = spell(size)
                padding = [(0, -size % 16) for size in sizes]
                group.create_dataset("Data", data=np.pad(level[t, c], padding), **storage)
    return path


CONTRACT = {
    "a.mrc": lambda path, values, matrix: write_mrc(
        path, values, matrix.diagonal()[2::-1], origin=tuple(matrix[2::-1, 3])
    ),
    "a.mgz": write_mgh,
    "a.mha": lambda path, values, matrix: write_metaimage(path, values, True, matrix),
    "a.mhd": lambda path, values, matrix: write_metaimage(path, values, False, matrix),
    "a.ims": lambda path, values, matrix: write_imaris(
        path, [values[None, None]], matrix, {"Image": {"Unit": "mm"}}, chunks=(16, 32, 32)
    ),
}
