"""The three-panel plot, read back from its pixels."""

import warnings

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from PIL.PdfParser import PdfParser

import xvox
from support.analyze import write_analyze
from support.processes import python
from support.volumes import (
    OBLIQUE,
    RAS_TERMS,
    STORAGES,
    affine,
    block_means,
    dense_world,
    numbered,
    posed,
    restored,
    space_axes,
    volume,
    write_ome_zarr,
)

SIZE, MARGIN = 160, 15
SIDE = SIZE - 2 * MARGIN
CROSS_COLOR = (79, 195, 247)
BACKWARDS = slice(None, None, -1)


def plot(da, *position, **options):
    return da.vox.plot(*position, panel_size=SIZE, **options)


def panels(picture):
    rows = np.asarray(picture)[2 * MARGIN : 2 * MARGIN + SIDE]
    return [rows[:, n * SIZE + MARGIN :][:, :SIDE] for n in range(3)]


def find_pixels(panel, color=(255, 255, 255)):
    """Return the (right, up) offsets from the panel's middle of the pixels with this colour."""
    return (np.argwhere((panel == color).all(axis=-1))[:, ::-1] - (SIDE - 1) / 2) * (1, -1)


def read_text(picture):
    return picture.info["description"].splitlines()


def ball(centre, matrix, shape, radius=12):
    return (np.linalg.norm(dense_world(shape, matrix) - centre, axis=-1) < radius).astype("uint8")


@pytest.mark.parametrize(("convention", "sign"), [("radiological", -1), ("neurological", 1)])
@pytest.mark.parametrize(("world", "x_and_y"), [("RAS", 1), ("LPS", -1)])
def test_a_ball_is_round_and_on_its_side(convention, sign, world, x_and_y):
    # 130 mm wide, so a pixel is 1 mm. The ball is 30 mm right, 20 forward and 10 up.
    matrix, centre = affine((3, 1, 1), (-32, -49.5, -64.5)), (10, 20 * x_and_y, 30 * x_and_y)
    da = volume(ball(centre, matrix, (22, 100, 130), 10.6), matrix, world, units="mm")
    picture = plot(da, centre, convention=convention)
    truth = [(30 * sign, 20), (30 * sign, 10.5), (-20, 10.5)]  # the middle is at z = -0.5
    for panel, middle in zip(panels(picture), truth, strict=True):
        assert_allclose(find_pixels(panel).mean(axis=0), middle, atol=0.3)
        assert_allclose(np.ptp(find_pixels(panel), axis=0) + 1, 21.2, atol=1)
        assert_allclose(find_pixels(panel, CROSS_COLOR).mean(axis=0), middle, atol=1)
    sides = "left R, right L" if sign < 0 else "left L, right R"
    assert read_text(picture)[:3] == [
        f"axial, z = 10 mm; {sides}, top A, bottom P",
        f"coronal, y = {centre[1]} mm; {sides}, top S, bottom I",
        f"sagittal, x = {centre[2]} mm; left A, right P, top S, bottom I",
    ]
    assert read_text(picture)[3].startswith(convention)
    bar = np.asarray(picture)[SIZE + MARGIN + MARGIN // 2 + 1, -MARGIN - 24 :]
    assert (bar == 220).all(axis=-1).sum() == 20


def test_the_letters_are_drawn_where_they_are_said_to_be():
    def ink(picture, left):
        return (np.asarray(picture)[MARGIN:SIZE, left : left + MARGIN, 0] > 128).sum()

    picture = plot(xvox.phantom(8))
    assert ink(picture, 0) > 1.5 * ink(picture, SIZE - MARGIN) > 0  # an R, and an L
    picture = plot(xvox.phantom(8), convention="neurological")
    assert ink(picture, SIZE - MARGIN) > 1.5 * ink(picture, 0) > 0


@pytest.mark.parametrize(
    ("shape", "matrix"), [((5, 10, 13), affine()), ((9, 30, 14), OBLIQUE), ((1, 40, 30), OBLIQUE)]
)
def test_every_storage_order_gives_the_same_picture(shape, matrix):
    values = np.random.default_rng(0).random(shape)
    expected = plot(volume(values, matrix))
    for order, signs in STORAGES[1::5]:
        assert_array_equal(plot(volume(*restored(values, matrix, order, signs))), expected)


def test_a_mirrored_subject_gives_a_mirrored_picture():
    values = np.random.default_rng(0).random((13, 13, 13))
    first, mirrored = (panels(plot(volume(each)))[0] for each in (values, values[..., ::-1]))
    assert (first != mirrored).any()
    assert_array_equal(first[:50], mirrored[:50, ::-1])  # above the cross hairs


@pytest.mark.slow
@pytest.mark.corpus(where=lambda case: True)
def test_a_real_volume_and_its_flipped_copy_give_one_picture_and_opposite_terms(shared, case):
    with warnings.catch_warnings(action="ignore", category=xvox.XvoxWarning):
        da = xvox.open(shared / "corpus" / case["path"])
    flipped = da.isel(dict.fromkeys("kji", BACKWARDS))
    picture = plot(da)
    assert_array_equal(plot(flipped), picture)
    for dim, term in da.vox.orientation.items():
        if da.sizes[dim] > 1:
            assert flipped.vox.orientation[dim].split("-to-") == term.split("-to-")[::-1]
    if "range" in case:
        pixels = np.array(panels(picture))
        assert np.ptp(pixels[(pixels != CROSS_COLOR).any(axis=-1)]) > 20 or not np.ptp(
            case["range"]
        )
        # A microscopy format that claims no anatomy gets axis letters, and no note.
        is_unknown = not case.get("orientation_ijk") and case["format"] not in ("svs", "ome-zarr")
        assert ("orientation unknown" in read_text(picture)) == is_unknown


def test_a_tilted_plane_is_shown_whole_and_says_so():
    picture = plot(volume(np.ones((1, 130, 65)), affine((1, 1, 1), degrees=(0, 0, 30))))
    assert len(find_pixels(panels(picture)[0])) == pytest.approx(130 * 65, rel=0.02)
    assert {"planes tilted 30.0° to follow the slices", "a single plane"} <= set(read_text(picture))


def test_what_is_not_known_is_said_and_no_side_is_invented(tmp_path):
    values = numbered((4, 5, 6), "int16")
    unknown = plot(volume(values, orientation=None))
    assert read_text(unknown)[0].endswith("left -x, right +x, top -y, bottom +y")
    assert "orientation unknown" in read_text(unknown)
    assert "logical" not in unknown.info["description"]
    partly = plot(volume(values, orientation={"z": "inferior-to-superior"}))
    assert {"left and right unknown", "orientation partly unknown"} <= set(read_text(partly))
    write_analyze(tmp_path / "a.hdr", values)
    with warnings.catch_warnings(action="ignore", category=xvox.XvoxWarning):
        assumed = plot(xvox.open(tmp_path / "a.hdr"))
    assert "orientation assumed" in read_text(assumed)

    def is_alarming(picture):
        notes = np.asarray(picture)[SIZE + MARGIN :].astype(int)
        return (notes[..., 0] - notes[..., 1] > 50).any()

    assert list(map(is_alarming, (unknown, assumed, plot(volume(values))))) == [True, True, False]


def test_an_animal_has_its_own_terms():
    terms = {"z": "rostral-to-caudal", "y": "dorsal-to-ventral", "x": "left-to-right"}
    assert read_text(plot(volume(numbered((5, 5, 5)), orientation=terms, units="um")))[:3] == [
        "dorsal, y = 2 µm; left R, right L, top rostral, bottom caudal",
        "transverse, z = 2 µm; left R, right L, top dorsal, bottom ventral",
        "sagittal, x = 2 µm; left rostral, right caudal, top dorsal, bottom ventral",
    ]


@pytest.mark.parametrize("lazy", [False, True])
def test_window_time_and_channels_give_these_colours(lazy):
    values = np.ones((2, 3, 4, 4, 4)) * np.reshape([[0, 0, 0], [20, 50, 100]], (2, 3, 1, 1, 1))
    da = xvox.create_voxeldata(
        values, dims=("time", "channel", "k", "j", "i"), spacing=(1, 1, 1), dt=1
    )
    da = da.chunk(2) if lazy else da

    def color(**options):
        return panels(plot(da, **options))[0][0, 0].tolist()

    # A fifth of green, half of #FF30B0, and all of #0040FF.
    assert color(time=1, window=(50, 100)) == [128, 51 + 24 + 64, 255]
    assert color(time=1, window=(50, 100), channels=[0], cmap="gray") == [51, 51, 51]
    assert color(window=(50, 100)) == [0, 0, 0]


def test_labels_on_another_grid_and_frame_lie_on_their_ball():
    matrix, centre = affine((2, 2, 2), (-64, -64, -64)), (10, 20, 30)
    da = volume(ball(centre, matrix, (65, 65, 65)), matrix, units="mm")
    own = affine((1, 1, 1), (-10, -40, -50))
    mask = volume(7 * ball((10, -20, -30), own, (40, 40, 40), 6), own, "LPS", units="mm")
    mask.attrs["image-label"] = {"colors": [{"label-value": 7, "rgba": [255, 0, 0, 255]}]}
    picture = plot(da, centre, labels=mask.chunk(16), label_opacity=0.8)
    for panel, middle in zip(panels(picture), [(-30, 20), (-30, 10), (-20, 10)], strict=True):
        assert_allclose(find_pixels(panel, (255, 51, 51)).mean(axis=0), middle, atol=1)


def test_labels_meet_the_image_at_the_same_moment_whatever_the_units_of_time():
    def series(step, units):
        values = np.arange(1, 4, dtype="uint8").reshape(3, 1, 1, 1) * np.ones((4, 4, 4), "uint8")
        da = xvox.create_voxeldata(values, dims=("time", *"kji"), spacing=(1, 1, 1), dt=step)
        da.time.attrs["units"] = units
        return da

    image = series(1, "s")
    expected = plot(image, labels=image[2], time=2)
    assert_array_equal(plot(image, labels=series(1000, "ms"), time=2), expected)
    assert_array_equal(plot(image, labels=series(1, "unknown"), time=2), expected)
    with pytest.raises(ValueError, match="labels has several volumes"):
        plot(image, labels=series(1, "min"))


def test_poses_and_missing_values_are_drawn():
    da = posed([0, 2, 7], (2, 12, 8), affine(), times=[0.0, 1.0])
    picture = plot(da.where(da != 3), time=-1)
    assert "resampled to one regular grid" in read_text(picture)
    # Values grow with the pose, and the poses go upwards.
    column = panels(picture)[1][:, 45, 0]
    assert (np.diff(column[column > 0].astype(int)) <= 0).all()
    assert len(set(column)) == 7  # six slices, and the gap
    assert not panels(plot(xr.full_like(xvox.phantom(4), np.nan, float)))[0][:30].any()


@pytest.mark.slow
def test_only_the_level_and_the_chunks_under_the_planes_are_read(tmp_path):
    coarse = np.random.default_rng(0).integers(1, 255, (130, 24, 24), "uint8")
    fine = coarse.repeat(2, 0).repeat(2, 1).repeat(2, 2)
    levels = [
        (fine, (1, 1, 1), (0, 0, 0)),
        (block_means(fine).astype("uint8"), (2, 2, 2), (0.5,) * 3),
    ]
    store = write_ome_zarr(
        tmp_path / "a.zarr", levels, space_axes(terms=RAS_TERMS), chunks=(26, 8, 8)
    )
    expected = plot(xvox.open(store), (130, 22, 22))
    assert "level 1" in read_text(expected)
    for file in filter(lambda path: path.is_file(), store.glob("s?/c/*/*/*")):
        level, _, k, j, i = file.relative_to(store).parts
        if level == "s0" or not (k == "2" or "1" in (j, i)):
            file.write_bytes(b"reading this is an error")
    assert_array_equal(plot(xvox.open(store), (130, 22, 22)), expected)
    for elsewhere in (lambda da: plot(da, (0, 0, 0)), lambda da: da.vox.plot((130, 22, 22))):
        with pytest.raises(OSError, match=r"a\.zarr"):
            elsewhere(xvox.open(store))


@pytest.mark.slow
def test_terabytes_are_plotted_from_levels_and_refused_without():
    huge = xvox.phantom(8192)
    assert "level 5" in read_text(plot(huge))
    note = "preview, computed from a coarse level"
    assert note not in read_text(plot(huge))
    assert note in read_text(plot(huge + 1))
    assert note in read_text(plot(huge, overlays=huge > 1500))
    with pytest.raises(ValueError, match=r"at most 16 GiB.*map_levels"):
        plot(huge.copy(data=huge.data.map_blocks(np.flip, dtype=huge.dtype)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"convention": "left"}, "radiological"),
        ({"position": (0, 0, 999)}, "outside the volume.*x -120 to 120"),
        ({"position": (0, np.nan, 0)}, "three numbers"),
        ({"window": (1, 0)}, "positive width"),
        ({"time": 1}, "time must be"),
        ({"panel_size": 10**6}, "160 to 2048"),
    ],
)
def test_a_wrong_argument_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        xvox.phantom(8).vox.plot(**options)


@pytest.mark.slow
def test_it_is_saved_and_shown_without_wgpu(tmp_path):
    code = "import sys, xvox; picture = xvox.phantom(16).vox.plot(); picture.save('a.png')\n"
    code += "assert 'matplotlib' not in sys.modules\n"
    result = python(
        "-c", code + "print('wgpu' in sys.modules, picture._repr_png_()[:4])", cwd=tmp_path
    )
    assert result.stdout == "False b'\\x89PNG'\n"
    with Image.open(tmp_path / "a.png") as saved:
        assert_array_equal(saved, xvox.phantom(16).vox.plot())


def test_a_save_that_fails_leaves_the_old_picture(tmp_path):
    picture, file = xvox.phantom(8).vox.plot(panel_size=160), tmp_path / "a.png"
    picture.save(file)
    before = file.read_bytes()
    assert before.startswith(b"\x89PNG")
    with pytest.raises(OSError, match="cannot write mode RGB as XBM"):
        picture.save(file, "XBM")
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (before, [file])


def test_pages_are_appended_to_a_pdf(tmp_path):
    picture, file = xvox.phantom(8).vox.plot(panel_size=160), tmp_path / "a.pdf"
    picture.save(file)
    picture.save(file, append=True)
    assert len(PdfParser(buf=file.read_bytes()).pages) == 2
