"""Compare a warp by a displacement field with SimpleITK's, and measure how its memory grows."""

import tempfile
from pathlib import Path

import numpy as np
import samples
from scipy.spatial.transform import Rotation
from table import Row, SoloRow
from timing import in_new_process, median_costs, median_seconds

SHAPE = (189, 233, 197)  # the 1 mm MNI template
TURN = np.eye(4)
TURN[:3, :3] = Rotation.from_euler("xyz", (12, -7, 10), degrees=True).as_matrix()
TURN[:3, 3] = 3, -5, 2


def place(values, step=1.0, dims="kji", is_oblique=False):
    """Return the values on a grid that is centred on the world's origin."""
    import xvox

    to_world = np.diag([step, step, step, 1])
    to_world[:3, 3] = -step * (np.array(values.shape[-3:]) - 1) / 2
    to_world = TURN @ to_world if is_oblique else to_world
    return xvox.create_voxeldata(values, dims=dims, voxel_to_world=to_world, orientation="LPS")


def make_field(shape, step=1.0, is_oblique=False):
    """Return waves that are 4 mm high, with components along x, y and z."""
    k, j, i = np.ix_(*(np.arange(size, dtype="f4") * step / 15 for size in shape))
    vectors = 4 * np.sin([k + j + i, k - j + i, k + j - i])
    field = place(vectors, step, ("component", "k", "j", "i"), is_oblique)
    return field.assign_coords(component=("component", [0, 1, 2], {"kind": "displacement"}))


def compare(field, folder):
    """Time both with everything in memory, and then from the files that ANTs would write."""
    import SimpleITK as sitk

    import xvox

    moving = place(np.random.default_rng(0).random((200, 240, 220), dtype="f4"))
    fixed = place(np.zeros(SHAPE, "u1"))
    paths = Path(folder, "1Warp.nii.gz"), Path(folder, "0GenericAffine.mat")
    for transform, path in zip((field, TURN), paths, strict=True):
        xvox.write_transform(transform, path, fixed=fixed, overwrite=True)
    images = moving.vox.to_sitk(), fixed.vox.to_sitk()

    def read_with_itk():
        warp = sitk.DisplacementFieldTransform(sitk.ReadImage(paths[0], sitk.sitkVectorFloat64))
        return sitk.CompositeTransform([sitk.ReadTransform(paths[1]), warp])

    def with_xvox(chain):
        return moving.vox.resample_like(fixed, chain, "linear", fill_value=0).values

    chain = read_with_itk()
    cases = {
        "in memory": (lambda: with_xvox([field, TURN]), lambda: sitk.Resample(*images, chain)),
        "read from `.nii.gz`": (
            lambda: with_xvox(list(map(xvox.read_transform, paths))),
            lambda: sitk.Resample(*images, read_with_itk()),
        ),
    }
    for name, (ours, theirs) in cases.items():
        # A float32 header can put a point on the very edge of an image on either side of it.
        assert (np.abs(ours() - sitk.GetArrayFromImage(theirs())) > 1e-3).mean() < 1e-4
        yield name, median_seconds({"xvox": ours, "peer": theirs}, rounds=5).values()


def write_inputs(folder, planes):
    folder.mkdir()
    values = np.random.default_rng(0).integers(0, 4000, (planes, 256, 256), "u2")
    place(values).vox.save(folder / "moving.nii")
    make_field(values.shape).vox.save(folder / "warp.nii")
    return folder


def warp_files(folder):
    import xvox

    moving, warp = xvox.open(folder / "moving.nii"), xvox.read_transform(folder / "warp.nii")
    moving.vox.resample_like(moving, warp, "linear", fill_value=0).vox.save(folder / "out.ome.zarr")
    assert 1800 < xvox.open(folder / "out.ome.zarr").isel(k=-20).mean() < 2100


def rows():
    fields = {
        "on the template's grid": make_field(SHAPE),
        "at 2 mm": make_field((96, 118, 100), 2.0),
        "at 2 mm and oblique": make_field((96, 118, 100), 2.0, is_oblique=True),
    }
    with tempfile.TemporaryDirectory() as folder:
        for grid, field in fields.items():
            for name, seconds in compare(field, folder):
                work = f"A field {grid} and an affine, onto a 1 mm head, {name}"
                yield Row(work, "SimpleITK", *seconds, target=1 / 1.5)
        inputs = [in_new_process(write_inputs, Path(folder, str(n)), n) for n in (256, 2560)]
        jobs = {path: (samples.XVOX, warp_files, path) for path in inputs}
        small, large = (cost.mebibytes for cost in median_costs(jobs, rounds=1).values())
        work = f"Peak memory of a warp and `save` at ten times 256³ (at 256³: {small:.0f} MiB)"
        yield SoloRow(work, large, limit=1.25 * small, unit="MiB")
