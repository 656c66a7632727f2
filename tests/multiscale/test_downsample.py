"""Means of integers are exact, whether or not their sums fit the voxels' own type."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from xvox.multiscale.downsample import halve_block


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "u4", "i2"])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("spare_bits", range(5))
@pytest.mark.parametrize("offset", [-1, 0])
def test_means_near_the_limit_of_a_sum(dtype, depth, spare_bits, offset):
    top = (np.iinfo(dtype).max >> spare_bits) + offset
    values = (top - np.random.default_rng(0).integers(0, 2, (4, 32, 32))).astype(dtype)
    means = values.reshape(-1, depth, 16, 2, 16, 2).mean((1, 3, 5))
    assert_array_equal(halve_block(values, (depth, 2, 2)), np.rint(means))
    assert_array_equal(halve_block(values, (depth, 2, 2), "mean-up"), np.floor(means + 0.5))
