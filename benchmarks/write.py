"""Compare writing a pyramid with ngff-zarr and ome-zarr-py, and time the start of a huge save."""

import contextlib
import os
import signal
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import samples
from table import Row, SoloRow
from timing import median_costs

FACTORS = [2, 4, 8]
HUGE = 16384
PATIENCE_SECONDS = 100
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


def start_huge_save(folder, store=None):
    """Return the seconds until the first shard is in the staging folder, and then interrupt."""
    import xvox

    def watch():
        try:
            while time.perf_counter() - start < PATIENCE_SECONDS and not any(folder.glob(shards)):
                time.sleep(0.02)
            seconds.append(time.perf_counter() - start)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    shards = "huge.ome.zarr.*.partial/result/0/c/0/0/*"
    seconds, start = [], time.perf_counter()
    threading.Thread(target=watch, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt):
        (xvox.open(store) if store else xvox.phantom(HUGE)).vox.save(folder / "huge.ome.zarr")
    return seconds[0]


def huge(folder):
    store = folder / "source.zarr"
    samples.empty_store(store, (HUGE,) * 3)[(slice(samples.EDGE),) * 3] = samples.noisy_head()
    jobs = {
        "phantom": (samples.XVOX, start_huge_save, folder),
        "store": (samples.XVOX, start_huge_save, folder, store),
    }
    for name, cost in median_costs(jobs, rounds=1).items():
        work = f"Saving a {HUGE}³ {name}"
        yield SoloRow(f"{work}, until the first shard is stored", cost.result, limit=2)
        yield SoloRow(f"{work}, peak memory until then", cost.mebibytes, 300e6 / 2**20, "MiB")


def pyramid(folder):
    source = samples.one_level(folder / "head.zarr")
    # dask imports distributed when it first computes, which is no part of a peer's time.
    with_dask = ("dask.array", "distributed")
    jobs = {
        "xvox": (samples.XVOX, with_xvox, source),
        **{
            method: ((*with_dask, "ngff_zarr"), with_ngff_zarr, source, method)
            for method in NGFF_METHODS
        },
        "ome-zarr-py": ((*with_dask, "ome_zarr.writer"), with_ome_zarr_py, source),
    }
    costs = median_costs(jobs, rounds=3)
    ours = levels_of((mine := costs.pop("xvox")).result)
    for name, cost in costs.items():
        for number, (level, other) in enumerate(zip(ours, levels_of(cost.result), strict=True)):
            # Each level may add a rounding error of 1.
            assert np.abs(level.astype("i4") - other).max() <= number, (name, number)
    best = min(NGFF_METHODS, key=lambda name: costs[name].seconds)
    work, peer, theirs = "Writing a 512³ pyramid", f"ngff-zarr, `{best}`", costs[best]
    yield Row(work, peer, mine.seconds, theirs.seconds, target=4)
    yield Row(work, "ome-zarr-py", mine.seconds, costs["ome-zarr-py"].seconds, target=6)
    yield Row("Peak memory while writing", peer, mine.mebibytes, theirs.mebibytes, 1, "MiB")


def rows():
    for benchmark in (pyramid, huge):
        with tempfile.TemporaryDirectory() as folder:
            yield from benchmark(Path(folder))
