"""Points and meshes, in 3-D and cut by slices."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.raymarch import Solid, mix_solids, project, sphere_depths, triangle_depths
from support.volumes import affine, volume

SIZE = (48, 40)
PLAIN = {"size": SIZE, "annotations": False, "shading": False}
AIM = ((30, 70, -45), (0, 0, 0), (1, 0, 0))
CAMERAS = [xvox.Camera(*AIM, height=50), xvox.Camera(*AIM, fov=35)]
FOG = Solid(np.ones((30, 15, 20)), affine((1, 2, 1.5), (-14.5, -14, -14.25)), (1, 1, 1), None)
FOGGY = {"vmin": 0, "vmax": 1, "opacity": [(0, 0.03)]}
CORNERS = np.array([(-12, 3, -20), (16, -6, 2), (-9, 10, 15)])


def fog():
    return volume(FOG.values, FOG.matrix)


@pytest.mark.slow
@pytest.mark.parametrize("camera", CAMERAS)
def test_spheres_and_a_translucent_triangle_lie_at_their_depths_in_a_volume(camera):
    centres, radii = [(5, 12, -8), (-4, -8, 6), (10, -20, -10)], [4, 6, 5]
    colors = [(1.0, 0, 0), (0, 1.0, 0), (1.0, 1.0, 0)]
    layers = [xvox.Points(centres, radii, colors), xvox.Mesh(CORNERS, [(0, 1, 2)], "blue", 0.4)]
    picture = fog().vox.render(overlays=layers, camera=camera, **PLAIN, **FOGGY).snapshot()
    surfaces = [
        (sphere_depths(camera, SIZE, centre, radius), color, 1)
        for centre, radius, color in zip(centres, radii, colors, strict=True)
    ]
    surfaces.append((triangle_depths(camera, SIZE, CORNERS), (0, 0, 1), 0.4))
    solid = FOG._replace(alpha=lambda values: 0.03 * values)
    truth = mix_solids([solid], camera, SIZE, np.arange(50, 130, 0.05), surfaces)
    assert all(np.isfinite(depths).sum() > 20 for depths, *_ in surfaces)
    assert_allclose(picture[..., :3], truth, atol=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["points", "mesh"])
def test_each_pixel_shows_the_nearest_of_many_shapes(kind):
    rng, count, camera = np.random.default_rng(0), 1000, CAMERAS[1]
    centres, colors = rng.uniform(-20, 20, (count, 3)), rng.integers(40, 256, (count, 3))
    if kind == "points":
        layer = xvox.Points(centres, 1.2, colors)
        depths = [sphere_depths(camera, SIZE, centre, 1.2) for centre in centres]
    else:
        corners = centres[:, np.newaxis] + rng.normal(0, 2, (count, 3, 3))
        faces = np.arange(3 * count).reshape(-1, 3)
        layer = xvox.Mesh(corners.reshape(-1, 3), faces, colors.repeat(3, axis=0))
        depths = [triangle_depths(camera, SIZE, each) for each in corners]
    truth = colors[np.argmin(depths, axis=0)] * np.isfinite(depths).any(axis=0)[..., np.newaxis]
    view = fog().vox.render(overlays=[layer], camera=camera, opacity=[(0, 0)], **PLAIN)
    assert truth.any(axis=-1).mean() > 0.3
    assert_array_equal(view.snapshot()[..., :3], truth)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["dvr", "mip", "iso"])
def test_a_pick_names_the_point(mode):
    table = pd.DataFrame({"x": [-20, 18], "y": [20, 2], "z": [3, -6], "name": ["LA1", "RA1"]})
    points = xvox.Points(table, 3, names=table["name"], name="contacts")
    view = fog().vox.render(mode, overlays=[points], camera=CAMERAS[0], **PLAIN, **FOGGY)
    pick = view.pick(*project((3, 20, -20), CAMERAS[0], SIZE))
    assert (pick.layer, pick.point, pick.point_name) == ("contacts", 0, "LA1")
    assert (pick.position, pick.value) == ((3, 20, -20), None)


def test_centroids_are_drawn_where_they_were_measured():
    voxel = volume(np.ones((1, 1, 1), bool), affine((1, 1, 1), (3, -14, 12)), "LPS")
    centroids = voxel.vox.measure(voxel)["centroid"]
    points = xvox.Points(centroids.sel(component=[*"xyz"]), 3)
    view = fog().vox.render(overlays=[points], camera=CAMERAS[0], **PLAIN, **FOGGY)
    pick = view.pick(*project((3, 14, -12), CAMERAS[0], SIZE))
    assert (pick.point, pick.position) == (0, (3, 14, -12))


@pytest.mark.slow
def test_a_slice_cuts_a_sphere_as_a_disc_and_a_triangle_as_a_line():
    points = xvox.Points([(3, 6, -7), (9, 0, 0)], 5, "red", ["cut", "above"])
    mesh = xvox.Mesh([(-5, -8, -10), (5, -8, -10), (0, -8, 12)], [(0, 1, 2)], "lime")
    options = {"plane": "axial", "position": (0, 0, 0), "size": (300, 300), "vmin": 1, "vmax": 2}
    view = fog().vox.render("slices", overlays=[points, mesh], **PLAIN | options)
    picture, pixel = view.snapshot() / 255, view._model.layout.panels[0].pixel
    # The view is radiological: x falls to the right, and y rises upwards.
    y, x = (149.5 - np.indices((300, 300))) * pixel
    red, green = picture[..., 0], picture[..., 1]
    assert red.sum() * pixel**2 == pytest.approx(np.pi * (5**2 - 3**2), rel=0.02)
    assert_allclose([np.average(at, weights=red) for at in (y, x)], (6, -7), atol=pixel / 2)
    assert np.average(y, weights=green) == pytest.approx(-8, abs=pixel / 2)
    assert_allclose([x[green > 0].min(), x[green > 0].max()], (-10, 12), atol=pixel)
    pick = view.pick(149.5 + 7 / pixel, 149.5 - 6 / pixel)
    assert (pick.point_name, pick.value) == ("cut", 1)


@pytest.mark.slow
def test_clipping_cuts_shapes_too():
    points = xvox.Points([(0, 0, -8), (0, 0, 8)], 4, ["red", "blue"])
    options = {"camera": "anterior", "opacity": [(0, 0)], "clip": {"x": (0, None)}}
    picture = fog().vox.render(overlays=[points], **PLAIN, **options).snapshot()
    assert picture[..., :3].max(axis=(0, 1)).tolist() == [0, 0, 255]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: xvox.Points([(0, 0, 0), (1, np.nan, 0)], name="a"), "Points 'a' has NaN.*row 1"),
        (lambda: xvox.Points(pd.DataFrame({"R": [1], "A": [2], "S": [3]})), "Rename three"),
        (lambda: xvox.Points(pd.DataFrame(dict.fromkeys("xyz", ("1", "n/a")))), "NaN.*row 1"),
        (lambda: xvox.Points([(0, 0)]), r"shape \(n, 3\)"),
        (lambda: xvox.Points([(0, 0, 0)], radius=-1), "positive radius"),
        (lambda: xvox.Points([(0, 0, 0)], names=["a", "b"]), "2 names for 1 positions"),
        (lambda: xvox.Points([(0, 0, 0)], color=["red", "blue"]), "1 or 1 colours"),
        (lambda: xvox.Mesh(CORNERS, [(1, 2, 3)], name="b"), "Mesh 'b' has 3 vertices.*index 3"),
        (lambda: xvox.Mesh(CORNERS, [(-1, 0, 1)]), "face 0 has the index -1"),
        (lambda: xvox.Mesh(CORNERS, [(0, 1, 2, 0)]), "Split other polygons"),
        (lambda: xvox.Mesh(CORNERS, [(0, 1, 2)], opacity=2), "from 0 to 1 as opacity"),
    ],
)
def test_a_wrong_shape_is_named_with_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
