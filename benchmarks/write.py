"""Compare writing a pyramid with ngff-zarr and ome-zarr-py."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import samples
from table import Row
from timing import median_costs

FACTORS = [2, 4, 8]
NGFF_METHODS = ("itkwasm_bin_shrink", "dask_bin_shrink")


def new_store(source):
    return str(Path(tempfile.mkdtemp(dir=source.parent), "copy.ome.zarr"))


def with_xvox(source):
    import xvox

    xvox.open(source).vox.save(target := new_store(source))
    return target


def with_ngff_zarr(source, method):
    import dask.array
    import ngff_zarr

    image = ngff_zarr.to_ngff_image(dask.array.from_zarr(source / "0"), dims=("z", "y", "x"))
    pyramid = ngff_zarr.to_multiscales(image, FACTORS, ngff_zarr.Methods(method), 64, cache=False)
    target = new_store(source)
    ngff_zarr.to_ngff_zarr(target, pyramid, version="0.5", compressors=[samples.codec()])
    return target


def with_ome_zarr_py(source):
    import dask.array
    import zarr
    from ome_zarr.writer import write_image

    with warnings.catch_warnings(action="ignore"):
        write_image(
            dask.array.from_zarr(source / "0"),
            zarr.create_group(target := new_store(source)),
            scale_factors=[dict.fromkeys("zyx", factor) for factor in FACTORS],
            method="local_mean",
            axes="zyx",
            storage_options={"chunks": (64,) * 3, "compressors": [samples.codec()]},
        )
    return target


def levels_of(store):
    import zarr

    group = zarr.open_group(store, mode="r")
    datasets = group.attrs["ome"]["multiscales"][0]["datasets"]
    return [group[dataset["path"]][:] for dataset in datasets]


def rows():
    with tempfile.TemporaryDirectory() as folder:
        source = samples.one_level(Path(folder, "head.zarr"))
        jobs = {
            "xvox": (samples.XVOX, with_xvox, source),
            **{
                method: (("dask.array", "ngff_zarr"), with_ngff_zarr, source, method)
                for method in NGFF_METHODS
            },
            "ome-zarr-py": (("ome_zarr.writer",), with_ome_zarr_py, source),
        }
        costs = median_costs(jobs, rounds=3)
        ours = levels_of((mine := costs.pop("xvox")).result)
        for name, cost in costs.items():
            for number, (level, other) in enumerate(zip(ours, levels_of(cost.result), strict=True)):
                # Each level may add a rounding error of 1.
                assert np.abs(level.astype("i4") - other).max() <= number, (name, number)
    best = min(NGFF_METHODS, key=lambda name: costs[name].seconds)
    work, peer = "Writing a 512³ pyramid", f"ngff-zarr, `{best}`"
    yield Row(work, peer, mine.seconds, costs[best].seconds, target=3)
    yield Row(work, "ome-zarr-py", mine.seconds, costs["ome-zarr-py"].seconds, target=6)
    yield Row("Peak memory while writing", peer, mine.mebibytes, costs[best].mebibytes, unit="MiB")
