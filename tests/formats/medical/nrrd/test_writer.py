"""Other tools read our NRRD files to the same places, and xvox reads back the rest."""

import nrrd
import numpy as np
import pytest
import SimpleITK
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.nrrd_files import write_by_hand
from support.volumes import (
    OBLIQUE,
    affine,
    dense_world,
    numbered,
    posed,
    swap_order,
    volume,
    world_of,
)

VALUES = numbered((4, 5, 6))
# The (z, y, x) of a world in LPS, which ITK's physical space is.
TO_LPS = {
    "RAS": lambda z, y, x: (z, -y, -x),
    "LPS": lambda z, y, x: (z, y, x),
    "LAS": lambda z, y, x: (z, -y, x),
    "PIR": lambda z, y, x: (-y, x, -z),
    None: lambda z, y, x: (z, y, x),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.nrrd"


def read_with_simpleitk(path):
    """Return the values, and the (z, y, x) of each voxel."""
    image = SimpleITK.ReadImage(path)
    indices = np.ndindex(image.GetSize()[::-1])
    points = [image.TransformIndexToPhysicalPoint(index[::-1])[::-1] for index in indices]
    return SimpleITK.GetArrayFromImage(image), np.reshape(points, (*image.GetSize()[::-1], 3))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_simpleitk_finds_every_voxel_where_it_was(path, seed):
    random = np.random.default_rng(seed)
    code, (units, mm) = list(TO_LPS)[seed % 5], [("mm", 1), ("um", 1e-3), ("m", 1e3)][seed % 3]
    spacing = random.uniform(0.2, 3, 3) * random.choice([-1, 1], 3)
    matrix = affine(spacing, random.normal(0, 99, 3), random.uniform(-180, 180, 3), seed % 2 / 4)
    cut = tuple(slice(random.integers(3), None, random.choice([1, 2, 3, -1, -2])) for _ in range(3))
    da = volume(VALUES, matrix, code, units=units).chunk(2)[cut]
    da.transpose(*random.permutation(da.dims)).vox.save(path)
    values, points = read_with_simpleitk(path)
    world = np.moveaxis(dense_world(VALUES.shape, matrix)[cut], -1, 0)
    lps = np.stack(TO_LPS[code](*world), -1)
    assert_array_equal(values, VALUES[cut])
    assert_allclose(points, lps * mm, rtol=0, atol=1e-9 * mm)
    back = xvox.open(path)
    assert_array_equal(back, VALUES[cut])
    assert_allclose(world_of(back), lps * ((1, -1, -1) if code else 1), rtol=0, atol=1e-9)
    assert (back.vox.affine.units, back.vox.orientation) == (units, da.vox.orientation)


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", ">i2", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
)
def test_values_are_exact(path, dtype):
    kind = np.dtype(dtype).kind
    values = VALUES.astype(dtype) + (1j if kind == "c" else False)
    if kind in "iu":
        values[0, 0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    volume(values.astype(dtype)).vox.save(path)
    assert_array_equal(read_with_simpleitk(path)[0], values)
    assert_array_equal(back := xvox.open(path), values)
    assert back.dtype == ("f4" if dtype == "f2" else values.dtype)


def test_a_plain_volume_has_a_plain_header_that_stays_the_same(path):
    volume(VALUES, OBLIQUE).vox.save(path)
    assert "xvox" not in nrrd.read_header(str(path))
    xvox.open(path).vox.save(path.with_stem("b"))
    assert path.with_stem("b").read_bytes() == path.read_bytes()


def test_time_names_attributes_and_spaces_come_back(path):
    values = numbered((2, 3, 4, 5, 6), "f4")
    da = xvox.create_voxeldata(
        values,
        dims=("echo", "time", "k", "j", "i"),
        voxel_to_world=OBLIQUE,
        orientation="LPS",
        time=[0, 1.5, 4],
    ).assign_coords(echo=["a\nb", 'é\\n"'])
    da.attrs |= {"note": "x\n\nspace: RAS", "affines": {"world_to_lab": affine()}}
    da.vox.save(path)
    back = xvox.open(path)
    assert_array_equal(nrrd.read(str(path), index_order="C")[0], values)
    assert back.dims == da.dims
    assert back.attrs["note"] == da.attrs["note"]
    for name in ("echo", "time"):
        xr.testing.assert_identical(back[name].variable, da[name].variable)
    assert_allclose(*(world_of(image.vox.affine.apply("world_to_lab")) for image in (back, da)))
    da[0].vox.save(path, overwrite=True)
    series, points = read_with_simpleitk(path)
    assert_array_equal(np.moveaxis(series, -1, 0), values[0])
    assert_allclose(points, world_of(da))


def test_colours(path):
    values = numbered((3, 2, 4, 5), "u1")
    da = xvox.create_voxeldata(values, dims=("channel", "k", "j", "i"), voxel_to_world=affine())
    da.assign_coords(channel=list("RGB")).vox.save(path)
    assert nrrd.read_header(str(path))["kinds"][-1] == "RGB-color"
    assert_array_equal(np.moveaxis(read_with_simpleitk(path)[0], -1, 0), values)


def test_gradients_follow_a_selection_and_keep_their_way_through_the_body(path):
    pairs = ["modality:=DWMRI", "DWMRI_b-value:=1000"]
    pairs += [f"DWMRI_gradient_{n:04}:={n} 0.5 -1" for n in range(3)]
    place = {"space": "RAS", "space_directions": "none (1,0,0) (0,1,0) (0,0,1)"}
    place["measurement_frame"] = "(0,1,0) (0,0,1) (1,0,0)"
    source = write_by_hand(path.with_stem("b"), bytes(48), pairs, sizes="3 2 2 2", **place)
    xvox.open(source)[1:, ::-1].vox.save(path)
    header = nrrd.read_header(str(path))
    written = [header[f"DWMRI_gradient_{n:04}"].split() for n in (0, 1)]
    # The components run along anterior, superior and right, and the longest has length 1.
    assert_allclose(np.array(written, float) * 5.25**0.5, [(1, -1, 0.5), (1, -2, 0.5)])
    assert "DWMRI_gradient_0002" not in header
    assert (header["space"], header["DWMRI_b-value"]) == ("left-posterior-superior", "1000")
    assert_allclose(header["measurement frame"], np.eye(3))


def test_a_vector_field_keeps_its_kind_while_it_is_whole(path):
    place = {"space": "RAS", "space_directions": "none (1,0,0) (0,1,0) (0,0,1)"}
    fields = {"sizes": "3 2 2 2", "kinds": "3-vector space space space", **place}
    da = xvox.open(write_by_hand(path.with_stem("b"), bytes(48), **fields))
    for part, kind in ((da, "3-vector"), (da[:2], "list"), (da[::-1], "list")):
        part.vox.save(path, overwrite=True)
        header = nrrd.read_header(str(path))
        assert header["kinds"][-1] == kind
        assert_allclose(header["measurement frame"], np.diag([-1, -1, 1]))


@pytest.mark.parametrize("x", ["left-to-right", "right-to-left"])
def test_a_quadruped_is_warned_of_and_never_mirrored(path, x):
    terms = {"z": "caudal-to-rostral", "y": "dorsal-to-ventral", "x": x}
    da = volume(VALUES, affine(), terms)
    with pytest.warns(xvox.XvoxWarning, match="NRRD has no space"):
        da.vox.save(path)
    sign = 1 if x == "right-to-left" else -1
    assert_allclose(read_with_simpleitk(path)[1], world_of(da) * (1, -1, sign))
    assert xvox.open(path).vox.orientation == da.vox.orientation
    assert xvox.validate_orientation(path).axes["2"] == "caudal-to-rostral"


def test_our_key_is_ignored_once_another_tool_has_moved_the_image(path):
    volume(VALUES, OBLIQUE, units="um").vox.save(path)
    values, header = nrrd.read(str(path))
    nrrd.write(str(path), values, header)
    assert xvox.open(path).vox.affine.units == "um"
    nrrd.write(str(path), values, header | {"space origin": np.ones(3)})
    with pytest.warns(xvox.XvoxWarning, match="moved or resized"):
        moved = xvox.open(path)
    assert_allclose(swap_order(moved.vox.affine.voxel_to_world)[:3, 3], (-1, -1, 1))


def test_what_nrrd_cannot_hold_is_refused(path):
    for array, cause in ((posed([0, 5]), "poses"), (volume(VALUES)[[0, 1, 3]], "resample")):
        with pytest.raises(ValueError, match=cause):
            array.vox.save(path)
    assert not list(path.parent.iterdir())
