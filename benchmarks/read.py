"""Compare reading voxels with the libraries that are commonly used for each format."""

import sys
import tempfile
from pathlib import Path

import dask.array
import ngff_zarr
import nibabel
import numpy as np
import samples
import SimpleITK as sitk
import tensorstore
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file
from table import Row, SoloRow
from timing import median_seconds

import xvox


def agreeing(ways, truth, rounds=5):
    for name, way in ways.items():
        assert np.array_equal(way(), truth), name
    return median_seconds(ways, rounds).values()


def with_tensorstore(store):
    spec = {"driver": "zarr3", "kvstore": f"file://{store}/0"}
    return tensorstore.open(spec).result().read().result()


def whole_store(folder):
    store = samples.one_level(folder / "head.zarr")
    ways = {
        "xvox": lambda: xvox.open(store).values,
        "dask": lambda: dask.array.from_zarr(store / "0").compute(),
        "tensorstore": lambda: with_tensorstore(store),
    }
    ours, with_dask, theirs = agreeing(ways, samples.noisy_head())
    yield Row("512³ OME-Zarr, whole", "`dask.array.from_zarr`", ours, with_dask, target=4)
    yield Row("512³ OME-Zarr, whole", "tensorstore", ours, theirs, target=1 / 2)


def empty_background(folder):
    """Over half of the chunks are zeros, and are left out by zarr and from xvox's shards."""
    head = np.where(samples.noisy_head() < samples.NOISE, 0, samples.noisy_head())
    plain, sharded = folder / "plain.zarr", folder / "sharded.zarr"
    samples.empty_store(plain, head.shape)[:] = head
    xvox.create_voxeldata(head, dims="kji", spacing=(1, 1, 1)).vox.save(sharded)
    for store, layout in ((plain, "a file for each chunk"), (sharded, "in shards")):
        ways = {
            "xvox": lambda store=store: xvox.open(store).values,
            "tensorstore": lambda store=store: with_tensorstore(store),
        }
        work = f"512³ OME-Zarr with empty background, {layout}"
        yield Row(work, "tensorstore", *agreeing(ways, head, 15), target=1)


def crop(folder):
    store, box = folder / "huge.zarr", (slice(3000, 3100),) * 3
    samples.empty_store(store, (6400,) * 3)[box] = truth = samples.noisy_head()[200:300, :100, :100]
    ways = {
        "xvox": lambda: xvox.open(store).vox.crop(**dict.fromkeys("zyx", (3000, 3099))).values,
        "ngff-zarr": lambda: ngff_zarr.from_ngff_zarr(store).images[0].data[box].compute(),
    }
    work = "Opening a store of a million chunks, and a 100³ world crop"
    yield Row(work, "ngff-zarr through dask", *agreeing(ways, truth, 3), target=20)


def nifti(folder):
    nibabel.Nifti1Image(samples.noisy_head().T, np.eye(4)).to_filename(path := folder / "a.nii.gz")
    assert np.array_equal(xvox.open(path), sitk.GetArrayFromImage(sitk.ReadImage(path)))
    ways = {"xvox": lambda: xvox.open(path).values, "itk": lambda: sitk.ReadImage(path)}
    yield Row("512³ `.nii.gz`", "SimpleITK", *median_seconds(ways, 5).values(), target=1 / 0.8)
    frames = samples.noisy_head().reshape(-1, 64, 128, 128)
    nibabel.Nifti1Image(frames.T, np.eye(4)).to_filename(path)
    ways["itk"] = lambda: [frame.values for frame in xvox.open(path)]
    at_once, one_by_one = median_seconds(ways, 3).values()
    work = "128 frames of a `.nii.gz`, one by one"
    yield Row(work, "xvox, all frames at once", one_by_one, at_once)


def write_series(folder):
    """Write 500 slices with a real CT header, including private tags, and shuffled file names."""
    dataset, rng = dcmread(get_testdata_file("CT_small.dcm")), np.random.default_rng(0)
    dataset.Rows = dataset.Columns = 512
    for k, name in enumerate(rng.permutation(500)):
        dataset.SOPInstanceUID, dataset.InstanceNumber = uid.generate_uid(), k + 1
        dataset.ImagePositionPatient = [-158.1, -179.0, 0.625 * k]
        dataset.PixelData = rng.integers(0, 4096, (512, 512), dtype=np.int16).tobytes()
        dataset.save_as(folder / f"{name}.dcm")


def dicom(folder):
    def with_simpleitk():
        return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))

    write_series(folder)
    series = xvox.open(folder)
    assert np.array_equal(series, sitk.GetArrayFromImage(with_simpleitk()))
    ways = {"xvox": lambda: xvox.open(folder).values, "itk": with_simpleitk}
    yield Row("500 DICOM slices", "SimpleITK", *median_seconds(ways, 5).values(), target=1 / 1.2)
    opened = set()
    sys.addaudithook(lambda event, details: event == "open" and opened.add(str(details[0])))
    series[250].compute()
    files = sum(name.endswith(".dcm") for name in opened)
    yield SoloRow("Files opened to read one of those slices", files, limit=1, unit="")


def rows():
    for benchmark in (whole_store, empty_background, crop, nifti, dicom):
        with tempfile.TemporaryDirectory() as folder:
            yield from benchmark(Path(folder))
