"""Overlays, labels, shapes and mosaics in a plot, read back from its pixels."""

import numpy as np
import pytest
import xarray as xr
from matplotlib import colormaps
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import xvox
from support.volumes import OBLIQUE, affine, dense_world, space_axes, volume, write_ome_zarr
from xvox.scene.layers import Layers
from xvox.scene.volume import VolumeLayer

SIDE, MARGIN = 130, 15
RED, BLUE, GREY = (255, 0, 0), (0, 0, 255), (102, 102, 102)
# A cube of 130 mm around the origin, so that a pixel is 1 mm. It is drawn in GREY.
MATRIX = affine((10, 10, 10), (-60, -60, -60))
CUBE = volume(np.full((13, 13, 13), 40.0), MATRIX, units="mm")
TABLE = {"names": {1: "one", 2: "two"}, "colors": {1: "red", 2: "blue"}}


def plot(da=CUBE, **options):
    return da.vox.plot(**{"panel_size": 160, "vmin": 0, "vmax": 100} | options)


def axial(da=CUBE, **options):
    """Return the first panel. Its pixel (row, column) is at y = 64.5 - row, x = 64.5 - column."""
    picture = np.asarray(plot(da, crosshair=False, **options))
    return picture[2 * MARGIN :, MARGIN:][:SIDE, :SIDE].astype(int)


def has_color(picture, color):
    return (np.asarray(picture)[..., :3] == color).all(axis=-1)


def find_boxes(picture, color):
    """Return the slices of each patch of a colour, in reading order. Text is too thin to count."""
    mask = ndimage.binary_opening(has_color(picture, color), np.ones((3, 3)))
    return ndimage.find_objects(ndimage.label(mask)[0])


def read_text(picture):
    return picture.info["description"].splitlines()


def fill(color, array=CUBE, **options):
    return xvox.Overlay(array, cmap=[color, color], **{"opacity": 1} | options)


@pytest.mark.parametrize(("world", "sign"), [("RAS", 1), ("LPS", -1)])
@pytest.mark.parametrize(("units", "per_mm"), [("mm", 1), ("um", 1000)])
def test_an_opaque_overlay_on_its_own_grid_has_its_colour_maps_colours(world, sign, units, per_mm):
    values = np.random.default_rng(0).uniform(-8, 8, (12, 40, 20))
    own = np.diag([per_mm, sign * per_mm, sign * per_mm, 1]) @ OBLIQUE
    array = volume(values, own, world, units=units).chunk(8)
    found = axial(overlays=xvox.Overlay(array, cmap="viridis", vmin=-8, vmax=8, threshold=3))
    y, x = 64.5 - np.indices((SIDE, SIDE))
    at = np.tensordot(np.linalg.inv(OBLIQUE)[:3], [0 * x, y, x, 1 + 0 * x], 1)
    seen = ndimage.map_coordinates(values, at, order=0, mode="grid-constant")
    truth = np.where(
        abs(seen[..., None]) < 3, GREY, 255 * colormaps["viridis"](seen / 16 + 0.5)[..., :3]
    )
    assert (abs(seen) >= 3).sum() > 100
    assert (abs(found - truth).max(axis=-1) > 3).sum() <= 1  # A pixel may lie on a voxel's face.


def test_layers_are_blended_in_order_with_labels_and_then_shapes_on_top():
    labels = xr.ones_like(CUBE, int).vox.as_labels(colors={1: "lime"})
    dot = xvox.Points([(0, 0, 0)], 5, "yellow")
    layers = [dot, fill("red", opacity=0.5), fill("blue", opacity=0.25)]
    found = axial(overlays=layers, labels=labels, label_opacity=0.2)
    truth = np.array(GREY)
    for color, alpha in [(RED, 0.5), (BLUE, 0.25), ((0, 255, 0), 0.2)]:
        truth = truth + alpha * (color - truth)
    assert_allclose(found[0, 0], truth, atol=1)
    assert found[65, 65].tolist() == [255, 255, 0]


def test_vmin_vmax_and_gamma_shape_the_image():
    assert_allclose(axial(vmin=20, vmax=60, gamma=2)[0, 0], 255 * 0.5**2, atol=1)
    assert_allclose(axial(window=(50, 100), vmin=None, vmax=80)[0, 0], 255 / 2, atol=1)


def test_a_sphere_is_cut_as_a_disc_and_a_mesh_as_its_outline():
    found = has_color(axial(overlays=xvox.Points([(12, 20, -30)], 20)), RED)
    assert_allclose(ndimage.center_of_mass(found), (44.5, 94.5), atol=0.3)
    assert np.sqrt(found.sum() / np.pi) == pytest.approx(16, abs=0.6)
    corners = 40 * np.concatenate([np.eye(3), -np.eye(3)])
    faces = [(a, b, c) for a in (0, 3) for b in (1, 4) for c in (2, 5)]
    found = axial(position=(10, 0, 0), overlays=xvox.Mesh(corners, faces, "red"))
    line = np.argwhere(found[..., 1] < 50) - 64.5
    assert len(line) > 100
    assert_allclose(abs(line).sum(axis=1), 30, atol=1.5)


def test_the_planes_hold_a_layer_that_reaches_beyond_the_image():
    tall = volume(np.ones((26, 13, 13)), MATRIX, units="mm")
    picture = plot(overlays=fill("red", tall), position=(150, 0, 0), crosshair=False)
    sizes = [has_color(picture, RED)[box].shape for box in find_boxes(picture, RED)]
    assert sorted(sizes) == [(65, 65), (130, 65), (130, 65)]
    with pytest.raises(ValueError, match=r"outside the volume and its overlays.*z -65 to 195"):
        plot(overlays=tall, position=(200, 0, 0))


def test_an_overlay_follows_the_images_clock():
    def series(values, step, units):
        da = xr.concat([xr.full_like(CUBE, value) for value in values], "time")
        return da.assign_coords(time=("time", step * np.arange(len(values)), {"units": units}))

    image = series([40] * 6, 1.0, "s")
    overlay = xvox.Overlay(
        series([0, 1], 2000.0, "ms"), cmap=["red", "blue"], vmin=0, vmax=1, opacity=1
    )
    colors = [tuple(axial(image, overlays=overlay, time=time)[0, 0]) for time in (1, 2, 5)]
    assert colors == [RED, BLUE, GREY]
    assert tuple(axial(overlays=overlay, time=1)[0, 0]) == BLUE


def test_labels_are_selected_outlined_and_listed():
    values = np.zeros(CUBE.shape, int)
    values[:, 2:5, 2:5], values[:, 2:5, 5:9] = 1, 2
    labels = CUBE.copy(data=values).vox.as_labels(**TABLE)
    region = np.kron(values[0, ::-1, ::-1] == 2, np.ones((10, 10), bool))
    found = axial(labels=labels, show_labels=["two"], label_outlines=True)
    assert_array_equal(has_color(found, BLUE), region & ~ndimage.binary_erosion(region))
    assert (has_color(found, BLUE) | has_color(found, GREY)).all()
    found = axial(labels, show_labels=2, vmin=None, vmax=None)
    assert_array_equal(found, region[..., None] * BLUE)
    found = axial(overlays=xvox.Overlay(labels, opacity=1))
    assert_array_equal(has_color(found, BLUE), region)
    assert read_text(plot(labels=labels))[-2:] == ["one", "two"]
    assert "one" not in read_text(plot(labels=labels, legend=False))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_small_overlay_gets_the_range_that_a_view_gives_it(lazy, tmp_path):
    values = np.random.default_rng(0).normal(size=CUBE.shape)
    values[:3, :3, :3] = 9  # off the planes
    array = CUBE.copy(data=values)
    if lazy:
        array.vox.save(tmp_path / "z.ome.zarr")
        array = xvox.open(tmp_path / "z.ome.zarr")
    assert Layers(VolumeLayer(CUBE)).with_overlays(array).overlays[0].style.window.high == 9
    picture = plot(overlays=xvox.Overlay(array, name="z", units="SD"), colorbar=True)
    assert read_text(picture)[-1] == "z (SD): -9 to 9"


def test_a_computed_overlay_is_computed_only_under_the_planes():
    computed = set()

    def record(block, block_id=None):
        computed.add(block_id)
        return block

    lazy = CUBE.copy(data=np.random.default_rng(0).random(CUBE.shape)).chunk(5)
    lazy = lazy.copy(data=lazy.data.map_blocks(record, meta=np.empty((0, 0, 0))))
    plot(lazy, overlays=lazy, cuts={"z": [0]}, colorbar=True, vmin=None, vmax=None)
    assert computed == {(1, j, i) for j in range(3) for i in range(3)}


@pytest.mark.slow
def test_a_large_stored_overlay_is_read_only_under_the_planes(tmp_path):
    values = np.random.default_rng(0).random((130,) * 3, "f4")
    levels = [(values, (1, 1, 1), (-64.5,) * 3)]
    store = write_ome_zarr(tmp_path / "a.zarr", levels, space_axes(), chunks=(26, 65, 65))
    for file in store.glob("s0/c/[0134]/*/*"):
        file.write_bytes(b"reading this is an error")
    plot(overlays=xvox.open(store), plane="z", colorbar=True)
    with pytest.raises(OSError, match=r"a\.zarr"):
        plot(overlays=xvox.open(store), cuts={"z": [50]})


@pytest.mark.parametrize("frame", [True, False])
def test_a_mosaic_shows_each_cut_in_order_and_cropped(frame):
    matrix = affine((1, 1, 1), (0, 0, 0))
    ramp = volume(dense_world((100, 130, 60), matrix)[..., 0], matrix, units="mm")
    heights = [80, 20, 30, 40, 60, 70, 10, 90]
    picture = plot(ramp, cuts={"z": heights}, cmap=["black", "red"], vmax=255, frame=frame)
    boxes = [box for z in heights for box in find_boxes(picture, (z, 0, 0))]
    assert [np.asarray(picture)[box].shape[:2] for box in boxes] == [(130, 60)] * 8
    corners = [(rows.start, columns.start) for rows, columns in boxes]
    assert corners == sorted(corners)
    assert len({top for top, _ in corners}) == 2
    assert not has_color(picture, (79, 195, 247)).any()  # no cross hairs
    assert ("window 0 to 255" in read_text(picture)) == frame


def test_a_count_spreads_cuts_evenly_and_a_plane_is_one_cut():
    titles = [line.split(";")[0] for line in read_text(plot(cuts={"x": 4, "coronal": 1}))[:5]]
    assert titles == [*(f"sagittal, x = {x} mm" for x in (-39, -13, 13, 39)), "coronal, y = 0 mm"]
    assert_array_equal(plot(plane="y", position=(0, 20, 0)), plot(cuts={"y": [20]}))


def test_the_background_shows_where_nothing_was_measured():
    half = CUBE.where(CUBE.x > 0)
    options = {"overlays": fill("red", opacity=0.5), "plane": "z", "frame": False}
    clear = np.asarray(plot(half, background=None, **options))
    assert clear[0, 0, 3] == 0
    assert ((abs(clear.astype(int) - (255, 0, 0, 128)) <= 1).all(axis=-1)).sum() == 70 * SIDE
    white = plot(half, background="white", **options)
    assert white.mode == "RGB"
    assert (abs(np.asarray(white, int) - (255, 128, 128)) <= 1).all(axis=-1).sum() == 70 * SIDE
    assert has_color(white, (32, 32, 32)).any()  # dark text


def test_microscopy_has_axis_letters_and_no_warning(tmp_path):
    volume(np.ones((4, 4, 4)), orientation=None, units="um").vox.save(tmp_path / "a.ome.zarr")
    lines = read_text(plot(xvox.open(tmp_path / "a.ome.zarr")))
    assert lines[0] == "z = 2 µm; left -x, right +x, top -y, bottom +y"
    assert "orientation unknown" not in lines


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuts": {"z": [0, 70]}}, "cut z = 70 is outside the volume.*-65 to 65"),
        ({"cuts": {"z": [np.nan]}}, "cut z = nan is outside"),
        *(({"cuts": cuts}, "cuts must be a dict") for cuts in ({}, [1, 2], {"k": 3})),
        *(
            ({"cuts": {"z": given}}, r"cuts\['z'\] must be a list")
            for given in (0, 2.5, 65, True, "3", [], [[1], [2, 3]])
        ),
        ({"cuts": {"z": 40, "y": 40}}, "80 cuts, and the limit is 64"),
        ({"cuts": {"z": 9}, "panel_size": 2048}, "smaller panel_size"),
        ({"cuts": {"z": 2}, "plane": "y"}, "either plane or cuts"),
        ({"plane": "top"}, "plane must be one of"),
        ({"background": "paper"}, "not a colour"),
        ({"show_labels": [1]}, "show_labels needs labels="),
        ({"vmin": 200}, "vmin must be a number below vmax"),
        ({"overlays": xvox.Overlay(CUBE, vmin=2, vmax=1, name="PET")}, "layer 'PET'"),
    ],
)
def test_a_wrong_argument_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        plot(**options)
