"""Checks that the tests of several readers share."""

import pickle
import re
import warnings

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.volumes import dense_world, world_of


def assert_holds(da, values, matrix, atol=1e-9):
    xvox.validate_voxeldata(da)
    assert da.chunks is not None
    assert_array_equal(pickle.loads(pickle.dumps(da)), values)
    assert_array_equal(da[..., ::-2, 1:, 1::3], values[..., ::-2, 1:, 1::3])
    assert_allclose(world_of(da), dense_world(values.shape[-3:], matrix), rtol=0, atol=atol)


def codes(report):
    return [found.code for found in report.warnings]


def assert_matches_case(da, case):
    xvox.validate_voxeldata(da)
    assert list(da.shape[-3:]) == case["shape_kji"]
    assert sorted(da.shape[:-3]) == sorted(case["extra_dims"].values())
    values = da.values
    first = values[(0,) * (da.ndim - 3)]
    for found, key in ((first, "sum"), (values, "sum_all")):
        assert abs(found.sum(dtype=float) - case[key]) <= 1e-6 * np.abs(found).sum(dtype=float)
    for probe in case["probes"]:
        index = tuple(probe["ijk"][::-1])
        assert abs(first[index] - probe["value"]) <= 1e-5 * np.abs(case["range"]).max()
        if probe["ras_mm"] is not None:
            assert_allclose(world_of(da[(..., *index)]), probe["ras_mm"][::-1], atol=1e-3)
    spacing = case.get("spacing_ijk", [])
    assert_allclose([da.vox.spacing[dim] for dim in "ijk"[: len(spacing)]], spacing)
    assert da.vox.orientation == dict(zip("ijk", case.get("orientation_ijk", ()), strict=False))


def assert_renders(da):
    view = da.vox.render(size=(32, 32))
    try:
        assert view.snapshot()[..., :3].any()
    finally:
        view.close()


def patch(path, offset, data):
    whole = path.read_bytes()
    path.write_bytes(whole[:offset] + data + whole[offset + len(data) :])
    return path


def mutations(data, header_length, count, seed=0):
    """Damaged copies: cuts, changed bytes, and numbers or lines swapped for awkward ones."""
    random, head, rest = np.random.default_rng(seed), data[:header_length], data[header_length:]
    words = [b"", b"0", b"-1", b"nan", b"inf", b"1e308", b"1e-320", b"2.5", b"9" * 30, b"x", b"1,"]
    numbers = [one.span() for one in re.finditer(rb"-?\d[\d.]*", head)]
    lines = [one.span() for one in re.finditer(rb".*\n", head)]
    for _ in range(count):
        at, kind = int(random.integers(len(head))), random.integers(6)
        start, end, new = at, at + 1, random.bytes(1)
        if kind < 3:
            (start, end), new = random.choice(numbers), words[random.integers(len(words))]
        elif kind == 3:
            start, end = random.choice(lines)
            new = head[start:end] * 2 * int(random.integers(2))
        yield data[:at] if kind == 4 else head[:start] + new + head[end:] + rest


def assert_opens_or_says_why(source, name):
    with warnings.catch_warnings(action="ignore", category=xvox.XvoxWarning):
        try:
            da = xvox.open(source)
            xvox.validate_voxeldata(da)
            xvox.validate_orientation(source)
            da[..., :9, :9].compute(scheduler="synchronous")
        except (OSError, ValueError) as error:
            message = str(error)
        else:
            return
    assert name in message
