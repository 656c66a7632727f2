"""A plane in matplotlib axes, read back from what matplotlib draws."""

import io
import sys

import numpy as np
import pytest
from matplotlib import colormaps, rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import xvox
from support.volumes import affine, dense_world, volume

MATRIX, SHAPE = affine((2, 2, 2), (-30, -40, -50)), (40, 50, 60)


def ball(centre, world="RAS", matrix=MATRIX, shape=SHAPE):
    inside = np.linalg.norm(dense_world(shape, matrix) - centre, axis=-1) < 9
    return volume(inside.astype("f4"), matrix, world, units="mm")


def plot(da, *position, **options):
    ax = Figure((4, 4)).subplots()
    assert da.vox.plot(*position, ax=ax, panel_size=200, **options) is ax
    return ax


def find_red(ax):
    """Return the middle of the red pixels on the screen, in the axes' data coordinates."""
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3]
    middle = np.argwhere((pixels == (255, 0, 0)).all(axis=-1)).mean(axis=0)[::-1] + 0.5
    return ax.transData.inverted().transform(middle)


@pytest.mark.parametrize("convention", ["radiological", "neurological"])
@pytest.mark.parametrize(("world", "sign"), [("RAS", 1), ("LPS", -1)])
def test_a_ball_on_the_subjects_right_is_at_its_coordinates_beside_the_r(convention, world, sign):
    centre = (10, 20 * sign, 30 * sign)
    ax = plot(ball(centre, world), centre, convention=convention, cmap=["black", "red"])
    found = find_red(ax)
    assert_allclose(found, centre[:0:-1], atol=0.6)
    right, up = np.sign(ax.transData.transform(found) - ax.transData.transform((0, 0)))
    assert (right, up) == (1 if convention == "neurological" else -1, 1)
    letters = {text.get_text(): text.xy for text in ax.texts}
    assert (letters["R"], letters["A"]) == ((right > 0, 0.5), (0.5, 1))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x (mm)", "y (mm)")


@pytest.mark.parametrize(
    ("options", "truth"), [({"plane": "sagittal"}, (20, 10)), ({"cuts": {"y": [20]}}, (30, 10))]
)
def test_other_planes_are_in_world_coordinates(options, truth):
    ax = plot(ball((10, 20, 30)), (10, 20, 30), cmap=["black", "red"], frame=False, **options)
    found = find_red(ax)
    assert_allclose(found, truth, atol=0.6)
    assert np.ptp(ax.lines[0].get_xdata()) == pytest.approx(20)
    assert "20 mm" in [text.get_text() for text in ax.texts]


def test_a_tilted_slab_is_in_world_coordinates():
    matrix, shape = affine((1, 1, 1), degrees=(0, 0, 30)), (1, 100, 80)
    centre = dense_world(shape, matrix)[0, 75, 20]
    ax = plot(ball(centre, "RAS", matrix, shape), cmap=["black", "red"])
    found = find_red(ax)
    assert_allclose(found, centre[:0:-1], atol=0.6)


def test_points_and_meshes_are_vectors_at_their_places():
    triangle = xvox.Mesh([(-10, 0, 0), (10, 20, 0), (10, 0, 40)], [(0, 1, 2)])
    ax = plot(ball((0, 0, 0)), (0, 0, 0), overlays=[xvox.Points([(3, 20, -30)], 5), triangle])
    disc, line = (
        each.get_paths()[0].transformed(each.get_transform() - ax.transData)
        for each in ax.collections
    )
    assert_allclose(disc.get_extents().extents, (-34, 16, -26, 24), atol=1e-3)
    assert_allclose(sorted(line.vertices.round(6).tolist()), [(0, 10), (20, 0)])


def test_colour_bars_and_the_legend_are_matplotlibs_and_keep_the_users_text():
    da = ball((0, 0, 0))
    overlay = xvox.Overlay(da, cmap="viridis", vmin=2, vmax=6, name=r"$\bad$", units="Bq")
    ax = plot(da, overlays=[overlay, xvox.Points([(0, 0, 0)], name="_$a^$")], colorbar=True)
    bar = ax.figure.axes[-1]
    assert bar.get_ylim() == (2, 6)
    assert_allclose(bar.collections[-1].to_rgba(3.0), colormaps["viridis"](0.25), atol=0.02)
    file = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(file, format="svg")
    assert r">$\bad$ (Bq)<" in file.getvalue()
    assert ">_$a^$<" in file.getvalue()


def test_doubt_about_the_orientation_is_written():
    assert "orientation unknown" in [text.get_text() for text in plot(ball((0, 0, 0), None)).texts]


def test_wrong_axes_and_several_cuts_are_explained():
    with pytest.raises(TypeError, match="one ordinary matplotlib Axes, not ndarray"):
        ball((0, 0, 0)).vox.plot(ax=Figure().subplots(2))
    with pytest.raises(ValueError, match="ax takes one plane, but cuts has 2"):
        plot(ball((0, 0, 0)), cuts={"z": 2})


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "xvox.plot.axes", raising=False)
    monkeypatch.delattr("xvox.plot.axes", raising=False)
    with pytest.raises(ImportError, match=r"xvox\[matplotlib\]"):
        ball((0, 0, 0)).vox.plot(ax=object())
