"""Compare `measure` with scikit-image and nilearn, and watch its and `project`'s memory grow."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import samples
from table import Row
from timing import in_new_process, median_costs, median_seconds

import xvox

PROPERTIES = (
    *("label", "num_pixels", "area", "centroid", "bbox"),
    *("intensity_mean", "intensity_std", "intensity_min", "intensity_max"),
)


def make_cells(shape, count, radius):
    """Return ``count`` balls at random places, which share out the voxels where they meet."""
    from scipy.spatial import KDTree

    centres = np.random.default_rng(0).uniform(0, shape, (count, 3))
    voxels = np.indices(shape, np.int16).reshape(3, -1).T
    _, nearest = KDTree(centres).query(voxels, distance_upper_bound=radius, workers=-1)
    return ((nearest + 1) % (count + 1)).astype(np.uint16).reshape(shape)


def objects():
    from skimage.measure import regionprops_table

    spacing = np.array([2, 0.5, 0.5])
    labels = make_cells((128, 384, 384), 10_000, radius=6)
    values = np.random.default_rng(1).integers(0, 4096, labels.shape, np.uint16)
    image, cells = (
        xvox.create_voxeldata(data, dims="kji", spacing=spacing) for data in (values, labels)
    )
    ways = {
        "xvox": lambda: image.vox.measure(cells).to_dataframe(),
        "peer": lambda: regionprops_table(labels, values, PROPERTIES, spacing=spacing),
    }
    ours, theirs = ways["xvox"]().reset_index(), ways["peer"]()
    assert len(ours) == 10_000
    pairs = {"label": "label", "count": "num_pixels", "volume": "area"}
    pairs |= {name: f"intensity_{name}" for name in ("mean", "std", "min", "max")}
    pairs |= {f"centroid_{axis}": f"centroid-{n}" for n, axis in enumerate("zyx")}
    for mine, other in pairs.items():
        np.testing.assert_allclose(ours[mine], theirs[other])
    for n, edges in enumerate(ours.filter(like="bounds").to_numpy().T):
        np.testing.assert_allclose(edges, (theirs[f"bbox-{n}"] - 0.5) * spacing[n % 3])
    return median_seconds(ways, rounds=5).values()


def time_courses(folder):
    """Yield the times for a run of 200 volumes at 3 mm, with an atlas at 3 mm and at 1.5 mm."""
    import nibabel
    from nilearn.maskers import NiftiLabelsMasker

    shape = (61, 73, 61)
    radii = np.linalg.norm(np.indices(shape).T / np.subtract(shape, 1) - 0.5, axis=-1).T
    labels = make_cells(shape, 1400, radius=100) * (radii < 0.4)  # a quarter, like a brain
    values = np.random.default_rng(1).standard_normal((200, *shape), np.float32) + 100
    run = nibabel.Nifti1Image(values.T, np.diag([3.0, 3, 3, 1]))
    atlas = nibabel.Nifti1Image(labels.T, run.affine)
    fine = nibabel.Nifti1Image(labels.T.repeat(2, 0).repeat(2, 1).repeat(2, 2), run.affine / 2)
    fine.affine[:, 3] = -0.5, -0.5, -0.5, 1
    paths = folder / "run.nii", folder / "atlas.nii"
    for image, path in zip((run, fine), paths, strict=True):
        image.header.set_xyzt_units("mm", "sec")
        image.to_filename(path)

    def with_nilearn(run, atlas):
        with warnings.catch_warnings(action="ignore"):
            return NiftiLabelsMasker(atlas, standardize=None, reports=False).fit_transform(run)

    image = xvox.open(paths[0]).compute()
    regions = image.isel(time=0).copy(data=labels)
    cases = {
        "in memory": (lambda: image.vox.measure(regions), lambda: with_nilearn(run, atlas)),
        "from .nii, atlas on a finer grid": (
            lambda: xvox.open(paths[0]).vox.measure(xvox.open(paths[1])),
            lambda: with_nilearn(*paths),
        ),
    }
    for name, (mine, theirs) in cases.items():
        np.testing.assert_allclose(mine()["mean"], theirs(), rtol=1e-6)
        yield name, median_seconds({"xvox": mine, "peer": theirs}, rounds=5).values()


def write_blocks(path, repeats):
    """Write the same 4096 labels whatever the size, so that only the voxels grow."""
    array = samples.empty_store(path, (samples.EDGE * repeats, samples.EDGE, samples.EDGE))
    k, j, i = np.ix_(*[np.arange(samples.EDGE, dtype="u2") // 32] * 3)
    for repeat in range(repeats):
        array[repeat * samples.EDGE : (repeat + 1) * samples.EDGE] = 1 + k * 256 + j * 16 + i
    return path


def measured(image, labels):
    table = xvox.open(image).vox.measure(xvox.open(labels))
    return table["count"].sum().item(), table["mean"].values


def growth(folder):
    jobs = {
        repeats: (
            (*samples.XVOX, "xvox.ops.measure"),
            measured,
            samples.one_level(folder / f"image-{repeats}.zarr", repeats),
            write_blocks(folder / f"labels-{repeats}.zarr", repeats),
        )
        for repeats in (1, 10)
    }
    small, large = median_costs(jobs, rounds=1).values()
    assert large.result[0] == 10 * small.result[0] == 10 * samples.EDGE**3
    np.testing.assert_allclose(large.result[1], small.result[1])
    return large.mebibytes, small.mebibytes


def write_cube(folder, edge):
    """Write an oblique image, and 512 labels on an upright grid that is half as fine."""
    from warp import place

    folder.mkdir()
    values = np.random.default_rng(0).integers(0, 4000, (edge,) * 3, "u2")
    place(values, is_oblique=True).vox.save(folder / "image.nii")
    k, j, i = np.ix_(*[(np.arange(edge // 2) * 16 // edge).astype("u2")] * 3)
    place(1 + k * 64 + j * 8 + i, 2.0).vox.save(folder / "labels.nii")
    return folder


def measure_cube(folder):
    table = xvox.open(folder / "image.nii").vox.measure(xvox.open(folder / "labels.nii"))
    assert abs(table["mean"].median() - 2000) < 5


def project_cube(folder):
    assert np.nanmedian(xvox.open(folder / "image.nii").vox.project("z").values) > 3950


def oblique_growth(folder):
    cubes = [in_new_process(write_cube, folder / str(edge), edge) for edge in (256, 552)]
    ways = {"`measure` by labels on another grid": measure_cube, "Oblique `project`": project_cube}
    for work, way in ways.items():
        jobs = {cube: (samples.XVOX, way, cube) for cube in cubes}
        small, large = (cost.mebibytes for cost in median_costs(jobs, rounds=1).values())
        work += ", peak memory at ten times 256³"
        yield Row(work, "xvox at 256³", large, small, target=1 / 1.2, unit="MiB")


def rows():
    yield Row("`measure`, 10,000 objects", "scikit-image", *objects(), target=3)
    with tempfile.TemporaryDirectory() as folder:
        for name, seconds in time_courses(Path(folder)):
            yield Row(f"`measure`, 200 volumes, {name}", "nilearn", *seconds, target=3)
        work, peer = "`measure`, peak memory at ten times 512³", "xvox at 512³"
        yield Row(work, peer, *growth(Path(folder)), target=1 / 1.2, unit="MiB")
        yield from oblique_growth(Path(folder))
