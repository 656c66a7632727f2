"""Small volumes and files with known geometry, made without xvox's writers."""

import itertools

import nibabel
import numpy as np
import xarray
import zarr
from scipy.spatial.transform import Rotation

import xvox

RAS_TERMS = {"z": "inferior-to-superior", "y": "posterior-to-anterior", "x": "left-to-right"}
REFUSES_DROP = tuple(map(int, xarray.__version__.split(".")[:2])) >= (2026, 12)
STORAGES = list(
    itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
)


def affine(spacing=(2.0, 0.5, 1.25), origin=(-7.0, 10.0, 3.5), degrees=(0, 0, 0), shear=0.0):
    skew = np.eye(3)
    skew[1, 0] = shear
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ skew * spacing
    matrix[:3, 3] = origin
    return matrix


OBLIQUE = affine(degrees=(20, -10, 8), shear=0.3)


def numbered(shape, dtype="int32"):
    """Each voxel's value tells which voxel it is."""
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def volume(values, matrix=None, orientation="RAS", **options):
    matrix = np.eye(4) if matrix is None else matrix
    return xvox.create_voxeldata(
        values, dims=("k", "j", "i"), voxel_to_world=matrix, orientation=orientation, **options
    )


def dense_world(shape, matrix):
    """The (z, y, x) of every voxel, as (..., 3)."""
    return np.moveaxis(np.indices(shape), 0, -1) @ matrix[:3, :3].T + matrix[:3, 3]


def world_of(array):
    return np.stack([array[axis].values for axis in "zyx"], axis=-1)


def restored(values, matrix, order, signs):
    """The same physical image with its axes stored in another order and direction."""
    old_of_new = np.zeros((4, 4))
    old_of_new[3, 3] = 1
    for new, (old, sign) in enumerate(zip(order, signs, strict=True)):
        old_of_new[old, new] = sign
        old_of_new[old, 3] = 0 if sign > 0 else values.shape[old] - 1
    flips = tuple(slice(None, None, sign) for sign in signs)
    return values.transpose(order)[flips], matrix @ old_of_new


def swap_order(matrix):
    """Between (z, y, x) by (k, j, i) and NIfTI's (x, y, z) by (i, j, k)."""
    return np.asarray(matrix)[[2, 1, 0, 3]][:, [2, 1, 0, 3]]


def write_nifti(path, values, matrix=None, kind=nibabel.Nifti1Image, **fields):
    """``values`` is in C order. ``fields`` are set after nibabel has had its say."""
    image = kind(values.T, swap_order(affine() if matrix is None else matrix), dtype=values.dtype)
    image.header.set_xyzt_units("mm", "sec")
    image.to_filename(path)
    if fields:
        raw = path.read_bytes()
        header = kind.header_class(raw[: image.header.sizeof_hdr], check=False)
        for name, value in fields.items():
            header[name] = value
        path.write_bytes(header.binaryblock + raw[len(header.binaryblock) :])
    return path


def space_axes(names="zyx", terms=None, unit="millimeter"):
    axes = [{"name": name, "type": "space"} | ({"unit": unit} if unit else {}) for name in names]
    for axis in axes:
        if term := (terms or {}).get(axis["name"]):
            axis["orientation"] = {"type": "anatomical", "value": term}
    return axes


def write_ome_zarr(path, levels, axes=None, version="0.5", extra=None, more=None, **array_options):
    """``levels`` lists (values, scale, translation); ``more`` goes into the multiscale."""
    group = zarr.create_group(path, zarr_format=3 if version == "0.5" else 2)
    datasets = []
    for number, (values, scale, translation) in enumerate(levels):
        options = {"chunks": (8,) * values.ndim} | array_options
        group.create_array(f"s{number}", data=values, **options)
        transforms = [{"type": "scale", "scale": list(scale)}]
        if translation is not None:
            transforms.append({"type": "translation", "translation": list(translation)})
        datasets.append({"path": f"s{number}", "coordinateTransformations": transforms})
    multiscale = {"axes": axes or space_axes(), "datasets": datasets, **(more or {})}
    if version == "0.5":
        group.attrs["ome"] = {"version": version, "multiscales": [multiscale], **(extra or {})}
    else:
        group.attrs.update({"multiscales": [multiscale | {"version": version}], **(extra or {})})
    return path


def block_means(values, factor=2):
    k, j, i = (size // factor for size in values.shape)
    whole = values[: k * factor, : j * factor, : i * factor]
    return whole.reshape(k, factor, j, factor, i, factor).mean(axis=(1, 3, 5))


def shifted(z=0.0, y=0.0, x=0.0):
    return affine((1, 1, 1), (z, y, x))


def posed(offsets, shape=(2, 3, 4), matrix=OBLIQUE, times=None, **options):
    """Poses that lie ``offsets`` voxels along k from each other, with numbered voxels."""
    lead = (len(offsets),) if times is None else (len(times), len(offsets))
    return xvox.create_voxeldata(
        numbered((*lead, *shape), "float64"),
        dims=("time", "pose", "k", "j", "i")[-len(lead) - 3 :],
        voxel_to_world=[matrix @ shifted(z=offset) for offset in offsets],
        time=times,
        **{"orientation": "RAS"} | options,
    )


def places(array):
    """The (z, y, x) of each value, as (..., 3), whatever dimensions the array has."""
    return np.stack([array[axis].variable.set_dims(array.sizes).values for axis in "zyx"], -1)


def assert_in_place(result, original):
    """Each value of ``result`` numbers a voxel of ``original``, and is where that one was."""
    found = ~np.isnan(result.values)
    assert found.any()
    truth = places(original).reshape(-1, 3)[result.values[found].astype(int)]
    np.testing.assert_allclose(places(result)[found], truth, rtol=0, atol=1e-9)


def to_simpleitk(values, matrix):
    """An image whose physical space is the world's (x, y, z)."""
    import SimpleITK

    image, xyz = SimpleITK.GetImageFromArray(values), swap_order(matrix)
    spacing = np.linalg.norm(xyz[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((xyz[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(xyz[:3, 3].tolist())
    return image
