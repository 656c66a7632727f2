"""Compare converting a 2 GB OME-TIFF to OME-Zarr with ngff-zarr."""

import tempfile
from pathlib import Path

import numpy as np
import samples
from table import Row, SoloRow
from timing import median_costs
from write import new_store

REPEATS = 2  # of the 512³ head along each axis
FACTORS = [2, 4, 8, 16]
METHOD = "dask_bin_shrink"  # On this file, itkwasm_bin_shrink takes several times as long.


def write_tiff(path):
    """Write 1024³ uint16 voxels as a microscope does: uncompressed, and a plane to a page."""
    import tifffile

    head = samples.noisy_head()
    planes = (np.tile(plane, (REPEATS, REPEATS)) for _ in range(REPEATS) for plane in head)
    metadata = {"axes": "ZYX", **{f"PhysicalSize{axis}": 0.5 for axis in "ZYX"}}
    shape = tuple(REPEATS * size for size in head.shape)
    tifffile.imwrite(path, planes, shape=shape, dtype=head.dtype, bigtiff=True, metadata=metadata)
    return path


def with_xvox(source):
    import xvox

    xvox.open(source).vox.save(target := new_store(source))
    return target


def with_ngff_zarr(source):
    import ngff_zarr

    ((_, image),) = ngff_zarr.tiff_file_to_ngff_images(source)
    pyramid = ngff_zarr.to_multiscales(image, FACTORS, ngff_zarr.Methods(METHOD), 64, cache=False)
    target = new_store(source)
    ngff_zarr.to_ngff_zarr(target, pyramid, version="0.5", compressors=[samples.codec()])
    return target


def require_same_levels(store, other):
    import zarr

    groups = [zarr.open_group(path, mode="r") for path in (store, other)]
    datasets = [group.attrs["ome"]["multiscales"][0]["datasets"] for group in groups]
    for number, pair in enumerate(zip(*datasets, strict=True)):
        ours, theirs = (group[entry["path"]] for group, entry in zip(groups, pair, strict=True))
        assert ours.shape == theirs.shape, (other, number)
        for start in range(0, ours.shape[0], 64):
            slab = slice(start, start + 64)
            # Each level may add a rounding error of 1.
            assert np.abs(ours[slab].astype("i4") - theirs[slab]).max() <= number, (other, number)


def rows():
    with tempfile.TemporaryDirectory() as folder:
        source = write_tiff(Path(folder, "head.ome.tif"))
        # dask imports distributed when it first looks for a scheduler.
        modules = (*samples.XVOX, "distributed", "xvox.formats.microscopy.tiff.reader")
        jobs = {
            "xvox": (modules, with_xvox, source),
            "ngff-zarr": (("distributed", "ngff_zarr", "tifffile"), with_ngff_zarr, source),
        }
        ours, theirs = median_costs(jobs, rounds=3).values()
        require_same_levels(ours.result, theirs.result)
    work, peer = "Converting a 2 GB OME-TIFF", f"ngff-zarr, `{METHOD}`"
    yield Row(work, peer, ours.seconds, theirs.seconds, target=3)
    yield Row("Peak memory while converting", peer, ours.mebibytes, theirs.mebibytes, unit="MiB")
    yield SoloRow("Peak memory of xvox while converting", ours.mebibytes, 500, unit="MiB")
