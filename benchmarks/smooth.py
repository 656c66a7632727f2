"""Compare `smooth` with nilearn's `smooth_img`, and measure how its memory grows."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import samples
from table import Row, SoloRow
from timing import median_costs, median_seconds

FWHM = 6


def against_nilearn(work, values, spacing):
    """``values`` is in C order, so both libraries get the memory layout of a NIfTI file."""
    import nibabel
    from nilearn.image import smooth_img

    import xvox

    image = nibabel.Nifti1Image(values.T, np.diag([spacing] * 3 + [1]))
    da = xvox.from_nibabel(image)
    ways = {
        "xvox": lambda: da.vox.smooth(FWHM).values,
        "nilearn": lambda: np.asarray(smooth_img(image, FWHM).dataobj).T,
    }
    # Near the faces, nilearn mirrors the image and xvox uses only what was measured.
    reach = int(4 * FWHM / np.sqrt(8 * np.log(2)) / spacing + 0.5)
    inner = (..., *[slice(reach, -reach)] * 3)
    ours, theirs = (way()[inner] for way in ways.values())
    np.testing.assert_allclose(ours, theirs, atol=1e-5 * theirs.max())
    return Row(work, "nilearn", *median_seconds(ways, rounds=7).values(), target=1)


def smoothed(store):
    import xvox

    target = store.with_name("smooth.zarr")
    shutil.rmtree(target, ignore_errors=True)
    xvox.open(store).vox.smooth(FWHM).vox.save(target)


def rows():
    from nilearn.datasets import load_mni152_template

    t1 = np.ascontiguousarray(load_mni152_template(1).get_fdata(dtype="f4").T)
    yield against_nilearn("`smooth`, 1 mm T1", t1, 1)
    run = np.random.default_rng(0).integers(0, 2000, (100, 48, 64, 64), "i2")
    yield against_nilearn("`smooth`, run of 100 volumes", run, 3)
    with tempfile.TemporaryDirectory() as folder:
        stores = [samples.one_level(Path(folder, f"{n}.zarr"), n) for n in (1, 10)]
        jobs = {store: (samples.XVOX, smoothed, store) for store in stores}
        small, large = median_costs(jobs, rounds=1).values()
    work = "`smooth` and save, peak memory"
    yield SoloRow(f"{work} at 512³", small.mebibytes, limit=1024, unit="MiB")
    yield SoloRow(f"{work} at ten times that", large.mebibytes, 1.25 * small.mebibytes, "MiB")
