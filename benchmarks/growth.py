"""Measure how time and memory grow when a volume has ten times as many voxels."""

import tempfile
from pathlib import Path

import samples
from table import GrowthRow
from timing import median_costs
from write import with_xvox as converted


def opened(store):
    import xvox

    return xvox.open(store).shape


def cropped(store):
    import xvox

    return xvox.open(store).vox.crop(**dict.fromkeys("zyx", (200, 299))).values


def rendered(store):
    import xvox

    assert xvox.open(store).vox.render(size=(512, 512)).snapshot().std() > 5


def compared(work, modules, func, stores):
    jobs = {store: (modules, func, store) for store in stores}
    small, large = median_costs(jobs, rounds=3).values()
    yield GrowthRow(f"{work}, time", small.seconds, large.seconds)
    yield GrowthRow(f"{work}, peak memory", small.mebibytes, large.mebibytes, unit="MiB")
    return small.result, large.result


def rows():
    with tempfile.TemporaryDirectory() as folder:
        sources = [
            samples.one_level(Path(folder, f"{repeats}.zarr"), repeats) for repeats in (1, 10)
        ]
        pyramids = yield from compared("Converting", samples.XVOX, converted, sources)
        yield from compared("Opening", samples.XVOX, opened, pyramids)
        yield from compared("Opening and a 100³ crop", samples.XVOX, cropped, pyramids)
        yield from compared("Opening and rendering", samples.XVOX_VIEWER, rendered, pyramids)
