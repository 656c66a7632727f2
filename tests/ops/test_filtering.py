"""Filters and fusions of stored arrays read only what is asked for, and are previewed."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support import terabytes
from support.volumes import affine, shifted, volume, write_ome_zarr
from xvox.model.meaning import mark_intensities
from xvox.multiscale.block_reader import BlockCache
from xvox.multiscale.dask_array import find_origins
from xvox.multiscale.pyramid import BrickPyramid
from xvox.ops.levels import list_stored_levels
from xvox.ops.preview import with_preview_levels

# The levels have nothing to do with each other, so that none can be derived from another.
LEVELS = [
    np.random.default_rng(n).integers(0, 999, (72 // n, 16 // n, 24 // n), "i2") for n in (1, 2)
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    levels = [(LEVELS[0], (1, 1, 1), None), (LEVELS[1], (2, 2, 2), (0.5, 0.5, 0.5))]
    return xvox.open(write_ome_zarr(tmp_path_factory.mktemp("filter") / "a.zarr", levels))


@pytest.fixture
def huge(server):
    server.fault = terabytes.answer
    return xvox.open(f"{server.url}/huge.zarr")


def blur(values, sigma):
    sums, weights = (
        ndimage.gaussian_filter(part, sigma, output="f8", mode="constant")
        for part in (values, np.ones(values.shape))
    )
    return sums / weights


def dilate(block):
    return ndimage.maximum_filter(block, 3)


def read_previews(array):
    return [np.asarray(data) for data, _ in list_stored_levels(with_preview_levels(array))]


@pytest.mark.parametrize(
    ("func", "twin"),
    [
        (lambda da: da.vox.smooth(sigma=2), lambda a, step: blur(a, 2 / step)),
        (lambda da: (da > 500).vox.smooth(sigma=2), lambda a, step: blur(a > 500, 2 / step)),
        (
            lambda da: da.vox.smooth(sigma=1) - da.vox.smooth(sigma=2),
            lambda a, step: blur(a, 1 / step) - blur(a, 2 / step),
        ),
        (lambda da: da.vox.smooth(sigma=2)[8:16], lambda a, n: blur(a, 2 / n)[8 // n : 16 // n]),
        (lambda da: da.vox.map_overlap(dilate, 1), lambda a, step: dilate(a)),
        (lambda da: da.vox.map_overlap(lambda a, spacing: a * spacing[0], 0), np.multiply),
        (
            lambda da: da.vox.map_overlap(lambda a: dilate(a) / 2, 1).vox.smooth(sigma=1),
            lambda a, step: blur(dilate(a) / 2, 1 / step),
        ),
    ],
)
def test_a_preview_filters_each_stored_level(stored, func, twin):
    result = func(stored)
    assert_allclose(result, twin(LEVELS[0], 1), atol=1e-3)
    for found, level, step in zip(read_previews(result), LEVELS, (1, 2), strict=True):
        assert_allclose(found, twin(level, step), atol=1e-3)
    assert find_origins(result.data) == find_origins(stored.data)


def test_levels_and_saved_files_never_use_the_preview(stored, tmp_path):
    result = stored.vox.smooth(sigma=2)
    result.vox.save(tmp_path / "a.zarr")
    expected = volume(blur(LEVELS[0], 2)).vox.levels[1]
    for array in (result, pickle.loads(pickle.dumps(result)), xvox.open(tmp_path / "a.zarr")):
        assert_allclose(array.vox.levels[1], expected, rtol=1e-5)


def test_numbers_that_may_come_from_means_are_not_previewed_as_labels(stored):
    assert len(read_previews(stored.vox.map_overlap(dilate, 1).vox.as_labels())) == 1
    assert len(read_previews(stored.vox.map_overlap(lambda a: a > 9, 0).vox.as_labels())) == 2


@pytest.mark.slow
def test_a_crop_of_filtered_terabytes_reads_the_chunks_under_it(huge, server):
    result = (huge * 2.0).vox.smooth(sigma=1).vox.map_overlap(dilate, 1)
    assert not server.chunks
    values = terabytes.values_at(0, *np.ogrid[650:670, 5:25, 50:70]) * 2.0
    expected = dilate(blur(values, 1))[5:-5, 5:-5, 5:-5]
    assert_allclose(result[655:665, 10:20, 55:65], expected)
    assert len(server.chunks) == 2


@pytest.mark.slow
@pytest.mark.parametrize("picture", ["render", "plot"])
def test_filtered_terabytes_are_drawn_from_megabytes(huge, picture, request):
    if picture == "render":
        request.getfixturevalue("gpu")
        view = huge.vox.smooth(fwhm=6).vox.render(size=(128, 128), mode="mip", vmin=0, vmax=255)
        assert view.snapshot()[64, 64, :3].any()
        texts = [shape.get("text") for shape in view._model.annotate(view._model.layout)]
    else:
        texts = (
            huge.vox.map_overlap(np.sqrt, 1).vox.plot(plane="z").info["description"].splitlines()
        )
    assert "preview, computed from a coarse level" in texts
    assert 0 < huge.vox.network.total_bytes < 200e6


def test_a_view_reads_the_chunks_between_two_blocks_once(huge, server):
    result = with_preview_levels(huge.astype("f4").vox.smooth(sigma=0.3))
    pyramid = BrickPyramid(list_stored_levels(result), "mean", BlockCache(2**28))
    for index in [(0, 0, 127), (0, 0, 128)]:
        pyramid.read_voxel(0, index)
    assert len(server.chunks) == 3 * 3 * 5


def test_a_crop_of_a_fusion_reads_only_the_chunks_under_it(server):
    for name in "ab":
        write_ome_zarr(server.root / f"{name}.zarr", [(LEVELS[0].astype("f4"), (1, 1, 1), None)])
    # An unmarked tile would also be sampled, to see whether it is labels.
    first, second = (mark_intensities(xvox.open(f"{server.url}/{name}.zarr")) for name in "ab")
    fused = xvox.fuse([first, second.vox.affine.apply(shifted(z=60))])
    before = first.vox.network.total_bytes, second.vox.network.total_bytes
    assert_array_equal(fused[90:100], LEVELS[0][30:40])
    assert first.vox.network.total_bytes == before[0]
    assert 0 < second.vox.network.total_bytes - before[1] < LEVELS[0].size * 4 / 3


@pytest.mark.slow
def test_each_runs_on_a_cluster(stored):
    distributed = pytest.importorskip("distributed")
    computed = volume(LEVELS[0], affine(shear=0.3), orientation=None).chunk(k=20)
    results = [
        result
        for da in (stored, computed)
        for result in (
            da.vox.smooth(3),
            da.vox.map_overlap(lambda block: ndimage.minimum_filter(block, 3), 2),
            xvox.fuse([da[:40], da[30:]]),
        )
    ]
    expected = [result.values for result in results]
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 60}
    with distributed.Client(n_workers=1, threads_per_worker=2, **options):
        for result, values in zip(results, expected, strict=True):
            assert_array_equal(result, values)
