"""Results of any kind and scale: a wrong one fails, and a right one with rounding noise passes."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import ndimage

from support.volumes import OBLIQUE, volume
from xvox.testing import check_storage_invariance

VALUES = np.random.default_rng(0).uniform(1, 2, (3, 4, 5))
HEAD = volume(VALUES, OBLIQUE)
FLIP = dict.fromkeys(["order", "labels", "units", "orientation", "chunks"]) | {"flips": "i"}


def right(da):
    return da.values.sum()


def wrong(da):
    """It is off by about a thousandth."""
    return right(da) + da.values[0, 0, 0] / 5


FORMS = {
    "missing": lambda da, value: pd.Series([pd.NA, (1, value)]),
    "number": lambda da, value: float(value),
    "complex": lambda da, value: value * 1j,
    "beside a large number": lambda da, value: np.array([1e40, value, 0]),
    "matrix": lambda da, value: np.diag([value, value, value, 1]),
    "masked": lambda da, value: np.ma.masked_array([value, da[0, 0, 0]], [False, True]),
    "container": lambda da, value: {"a": [1e40, ("text", value)]},
    "image": lambda da, value: da * value,
    "image with a fill value": lambda da, value: (da * value).where(da < 1.3, 1e300),
    "image with a bright channel": lambda da, value: xr.concat([da * 1e40, da * value], "channel"),
    "Dataset": lambda da, value: xr.Dataset({"a": ("label", [1e40]), "b": ("label", [value])}),
    "Dataset of images": lambda da, value: xr.Dataset({"a": da, "b": da * value, "c": 1}),
    "coordinate": lambda da, value: xr.DataArray([1], {"peak": [value]}),
    "unused coordinate": lambda da, value: xr.Dataset({"a": 1}, {"peak": [value]}),
    "point": lambda da, value: xr.DataArray(1, {"z": 1, "y": 1, "x": value}),
    "DataFrame": lambda da, value: pd.DataFrame(
        {"name": pd.array(["a", None]), "b": [value, 1e40]}
    ),
    "repeated column": lambda da, value: pd.DataFrame([[value, 1]], columns=["a", "a"]),
    "Series": lambda da, value: pd.Series({"name": "a", "volume": value}),
}


@pytest.mark.parametrize(
    ("form", "scale"), [*((form, 1e-27) for form in FORMS), ("number", 1e20), ("image", 1e20)]
)
def test_the_tolerance_is_relative_in_every_kind_of_result(form, scale):
    def nearly_right(da):
        return FORMS[form](da, scale * (right(da) + 1e-6 * da.values[0, 0, 0]))

    check_storage_invariance(nearly_right, HEAD, **FLIP)
    with pytest.raises(AssertionError, match=r"changes when.*\n.*, not "):
        check_storage_invariance(lambda da: FORMS[form](da, scale * wrong(da)), HEAD, **FLIP)


def mean_z_score(da):
    values = da.values
    return ((values - values.mean()) / values.std()).mean()


def centred_x(da):
    return (da.x.values - da.x.values.mean()).sum()


def fourier_residual(da):
    values = da.values
    return da.copy(data=np.fft.ifftn(np.fft.fftn(values)).real - values)


def largest_residual(da):
    return np.abs(fourier_residual(da).values).max()


ZEROS = [mean_z_score, centred_x, fourier_residual, largest_residual]


@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.parametrize("zero", ZEROS)
def test_what_should_be_zero_passes_with_its_rounding_noise(zero, scale):
    check_storage_invariance(lambda da: zero(da) * scale, max_examples=6, seed=0)


def test_noise_hides_no_smaller_fault_beside_it_and_rtol_0_allows_none():
    turned = FLIP | {"order": "ijk"}
    check_storage_invariance(mean_z_score, HEAD, **turned)
    with pytest.raises(AssertionError, match="changes when"):
        check_storage_invariance(mean_z_score, HEAD, rtol=0, **turned)
    with pytest.raises(AssertionError, match="values differ"):
        check_storage_invariance(
            lambda da: np.array([mean_z_score(da), 1e-30 * wrong(da)]), HEAD, **turned
        )


@pytest.mark.parametrize("select", [np.greater, np.greater_equal, np.equal])
def test_a_value_on_a_threshold_is_not_taken_for_noise(select):
    def cubic_metres(da):
        return select(da.values[..., 0], 1).sum() * 1e-9

    with pytest.raises(AssertionError, match="changes when"):
        check_storage_invariance(cubic_metres, volume(np.array([[[1, 0], [2, 0]]])), **FLIP)


def test_chance_is_not_taken_for_noise():
    chance = np.random.default_rng(0)
    with pytest.raises(AssertionError, match="changes when it is called again"):
        check_storage_invariance(lambda da: chance.normal(), HEAD, seed=0, max_examples=1)


def test_the_message_shows_the_fault_and_not_the_noise_beside_it():
    with pytest.raises(AssertionError, match=r"2 of 2 values differ. At \[1\]"):
        check_storage_invariance(
            lambda da: np.array([mean_z_score(da), wrong(da)]), HEAD, **FLIP | {"order": "ijk"}
        )


def test_whole_numbers_are_exact_unless_atol_is_given():
    def count(da):
        return 10**9 + int(da[0, 0, 0] == VALUES[0, 0, 0])

    check_storage_invariance(count, HEAD, atol=1, **FLIP)
    with pytest.raises(AssertionError, match="is 1000000000, not 1000000001"):
        check_storage_invariance(count, HEAD, **FLIP)


def tabulate(da):
    """The rows come in the order in which the labels are first met."""
    labels = pd.unique((da.values * 4).astype(int).ravel())
    means = ndimage.mean(da.values, (da.values * 4).astype(int), labels)
    return xr.Dataset({"mean": ("label", means)}, {"label": labels})


def test_rows_are_matched_by_their_labels():
    assert list(tabulate(HEAD).label) != list(tabulate(HEAD[..., ::-1]).label)
    check_storage_invariance(tabulate, HEAD, **FLIP)
    check_storage_invariance(lambda da: tabulate(da).to_dataframe(), HEAD, **FLIP)
    with pytest.raises(AssertionError, match=r"result\['mean'\], .* differ. At label \d it has"):
        check_storage_invariance(
            lambda da: tabulate(da).assign_coords(label=[4, 5, 6, 7]), HEAD, **FLIP
        )


def test_the_places_of_points_are_compared_in_one_world():
    def peak(da):
        position = np.unravel_index(da.values.argmax(), da.shape)
        return da.isel(
            {dim: xr.Variable("point", [n]) for dim, n in zip("kji", position, strict=True)}
        )

    check_storage_invariance(peak, HEAD, units="um", orientation="LPS", max_examples=4, seed=0)
    with pytest.raises(AssertionError, match=r"result.coords\['[zyx]'\]"):
        check_storage_invariance(lambda da: peak(da * 0), HEAD, **FLIP)


def test_a_result_in_a_reused_buffer_is_not_compared_with_itself():
    buffer = np.zeros(1)

    def corner(da):
        buffer[:] = da.values[0, 0, 0]
        return buffer

    with pytest.raises(AssertionError, match="values differ"):
        check_storage_invariance(corner, HEAD, **FLIP)


def test_shrinking_does_not_end_on_noise():
    def with_noise(da):
        return mean_z_score(da), da.vox.affine.units

    for seed in range(2):
        with pytest.raises(AssertionError, match=r"stored with its world in u?m.\nThe result\[1\]"):
            check_storage_invariance(with_noise, HEAD, seed=seed)


def test_a_failure_is_simplified_even_with_no_time_to_shrink(monkeypatch):
    monkeypatch.setattr("xvox.testing.invariance._SHRINKING_SECONDS", 0)
    with pytest.raises(AssertionError, match=r"stored with i reversed.\n"):
        check_storage_invariance(wrong, seed=0)
