"""Realistic bugs, each beside its correct twin. The kit must tell them apart on every seed."""

import numpy as np
import pytest
from scipy import ndimage

import xvox
from xvox.testing import check_storage_invariance

SEEDS = range(10)
MILLIMETRES = {"mm": 1, "um": 1e-3, "m": 1e3}


def to_ras(da):
    """The factors from the array's (z, y, x) to RAS."""
    return np.array(
        [1, 1, 1] if da.xindexes["z"].frame.terms[2] == "left-to-right" else [1, -1, -1]
    )


def to_mm(da):
    return MILLIMETRES[da.vox.affine.units]


def steps(da):
    return np.array([da.vox.spacing[dim] for dim in "kji"])


def origin(da):
    return np.array([da.vox.origin[axis] for axis in "zyx"])


def peak(da):
    return np.array(np.unravel_index(da.values.argmax(), da.shape))


def peak_place(da):
    return (origin(da) + da.vox.direction @ (steps(da) * peak(da))) * to_ras(da) * to_mm(da)


def assumes_ras(da):
    return (origin(da) + da.vox.direction @ (steps(da) * peak(da))) * to_mm(da)


def ignores_direction(da):
    return (origin(da) + steps(da) * peak(da)) * to_ras(da) * to_mm(da)


def transposes_the_matrix(da):
    return (origin(da) + da.vox.direction.T @ (steps(da) * peak(da))) * to_ras(da) * to_mm(da)


def scales_rows_not_columns(da):
    return (origin(da) + steps(da) * (da.vox.direction @ peak(da))) * to_ras(da) * to_mm(da)


def shifts_by_half_a_voxel(da):
    return (origin(da) + da.vox.direction @ (steps(da) * (peak(da) + 0.5))) * to_ras(da) * to_mm(da)


def peak_place_by_labels(da):
    labels = [da[dim].values[n] for dim, n in zip("kji", peak(da), strict=True)]
    return (da.vox.affine.voxel_to_world[:3] @ [*labels, 1]) * to_ras(da) * to_mm(da)


def ignores_a_crop(da):
    return (da.vox.affine.voxel_to_world[:3] @ [*peak(da), 1]) * to_ras(da) * to_mm(da)


def lesion_millilitres(da):
    voxel = abs(np.linalg.det(da.vox.direction * steps(da) * to_mm(da)))
    return (da.values > 4).sum() * voxel / 1000


def mixes_units(da):
    return (da.values > 4).sum() * abs(np.linalg.det(da.vox.direction * steps(da))) / 1000


def signs_the_volume(da):
    return (da.values > 4).sum() * np.linalg.det(da.vox.direction * steps(da) * to_mm(da)) / 1000


def ignores_a_stride(da):
    voxel = abs(np.linalg.det(da.vox.affine.voxel_to_world[:3, :3] * to_mm(da)))
    return (da.values > 4).sum() * voxel / 1000


def left_total(da):
    return da.values[da.x.values * to_ras(da)[2] < 0].sum()


def takes_low_i_for_left(da):
    return da.values[..., : da.sizes["i"] // 2].sum()


def smooth(da):
    sigma = 1.1 / (steps(da) * to_mm(da))
    return da.copy(data=ndimage.gaussian_filter(da.values.astype(float), sigma))


def reverses_the_spacing(da):
    sigma = 1.1 / (steps(da) * to_mm(da))[::-1]
    return da.copy(data=ndimage.gaussian_filter(da.values.astype(float), sigma))


def dilate(da):
    return da.copy(data=ndimage.maximum_filter(da.values, 3))


def forgets_the_overlap_of_chunks(da):
    if da.chunks is None:
        return dilate(da)
    return da.copy(data=da.data.map_blocks(ndimage.maximum_filter, 3, dtype=da.dtype))


def uses_an_even_window(da):
    return da.copy(data=ndimage.maximum_filter(da.values, 2))


def rebuilt(da, direction):
    world = dict(zip("zyx", da.xindexes["z"].frame.terms, strict=True))
    placed = {"spacing": steps(da), "origin": origin(da), "direction": direction}
    return xvox.create_voxeldata(
        da.values > 4, dims="kji", units=da.vox.affine.units, orientation=world, **placed
    )


def mask(da):
    return rebuilt(da, da.vox.direction)


def drops_the_direction_of_its_output(da):
    return rebuilt(da, None)


TWINS = {
    assumes_ras: peak_place,
    ignores_direction: peak_place,
    transposes_the_matrix: peak_place,
    scales_rows_not_columns: peak_place,
    shifts_by_half_a_voxel: peak_place,
    ignores_a_crop: peak_place_by_labels,
    mixes_units: lesion_millilitres,
    signs_the_volume: lesion_millilitres,
    ignores_a_stride: lesion_millilitres,
    takes_low_i_for_left: left_total,
    reverses_the_spacing: smooth,
    forgets_the_overlap_of_chunks: dilate,
    uses_an_even_window: dilate,
    drops_the_direction_of_its_output: mask,
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", TWINS, ids=lambda bug: bug.__name__)
def test_each_bug_is_caught_on_every_seed(bug, no_shrinking):
    for seed in SEEDS:
        with pytest.raises(AssertionError, match=f"The result of {bug.__name__} changes") as caught:
            check_storage_invariance(bug, seed=seed)
        assert "It raises" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_the_twins_pass(seed):
    # Together, since a seed draws the same inputs for each. None of them looks at chunks.
    twins = set(TWINS.values())

    def all_twins(da):
        loaded = da.copy(deep=False, data=da.values)
        return {twin.__name__: twin(loaded) for twin in twins}

    check_storage_invariance(all_twins, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "change"),
    [
        (assumes_ras, "its world as LPS"),
        (uses_an_even_window, "[kji] reversed"),
    ],
)
def test_a_failure_shrinks_to_its_cause(bug, change):
    with pytest.raises(AssertionError, match=f"stored with {change}.\n") as caught:
        check_storage_invariance(bug, seed=0)
    assert "float64 of sizes {'k': 2, 'j': 2, 'i': 2}" in str(caught.value)
    assert "[[ 1.   0.   0.  -0.9]\n [ 0.   1.   0.  -0.9]\n [ 0.   0.   1.  -0.9]" in str(
        caught.value
    )
