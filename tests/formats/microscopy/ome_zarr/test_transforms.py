"""The transforms of OME-Zarr 0.6 place points, and label images, as its text says."""

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.stores import VALUES, editing, entry_of
from support.volumes import OBLIQUE, space_axes, volume, world_of

CHANNEL = {"name": "c", "type": "channel"}
WARP = {"type": "displacements", "path": "field"}


def scale(*factors):
    return {"type": "scale", "scale": factors}


def shift(*offsets):
    return {"type": "translation", "translation": offsets}


def part(transform, inputs, outputs):
    return {"transformation": transform, "inputAxes": inputs, "outputAxes": outputs}


def combine(kind, *members):
    return {"type": kind, "transformations": members}


def link(source, target, transform):
    ends = [end if isinstance(end, dict) else {"name": end} for end in (source, target)]
    return {"input": ends[0], "output": ends[1], **transform}


def write_image(path, transforms, values=VALUES, own=None, **systems):
    """The arrays' own system has steps of 1, so a voxel's position is its point there."""
    systems = {"own": own or space_axes(), **systems}
    to_own = link({"path": "0"}, "own", {"type": "identity"})
    entry = {
        "coordinateSystems": [{"name": name, "axes": axes} for name, axes in systems.items()],
        "datasets": [{"path": "0", "coordinateTransformations": [to_own]}],
        **({"coordinateTransformations": transforms} if transforms else {}),
    }
    group = zarr.create_group(path, attributes={"ome": {"version": "0.6", "multiscales": [entry]}})
    group.create_array("0", data=values)
    return path


def write_labels(store, transforms=(), **options):
    zarr.create_group(store / "labels", attributes={"ome": {"version": "0.6", "labels": ["a"]}})
    write_image(store / "labels/a", transforms, **options)


# Each transform maps the point (z, y, x) = (1, 2, 3) to the point listed with it.
LINEAR = {
    "byDimension": (
        combine("byDimension", part(shift(0.5, 1.5), [2, 1], [1, 2]), part(scale(2), [0], [0])),
        (2, 3.5, 3.5),
    ),
    "byDimension of a draft": (
        combine(
            "byDimension",
            scale(2, 10) | {"input_axes": ["x", "z"], "output_axes": ["z", "y"]},
            shift(5) | {"input_axes": ["y"], "output_axes": ["x"]},
        ),
        (6, 10, 7),
    ),
    "nested": (
        combine(
            "sequence",
            {"type": "mapAxis", "mapAxis": [2, 0, 1]},
            combine(
                "byDimension",
                part(combine("sequence", scale(2), shift(1)), [0], [0]),
                part({"type": "rotation", "rotation": [[0, -1], [1, 0]]}, [1, 2], [1, 2]),
            ),
        ),
        (7, -2, 1),
    ),
    "mapAxis by name": ({"type": "mapAxis", "mapAxis": {"z": "y", "y": "x", "x": "z"}}, (2, 3, 1)),
    "bijection": ({"type": "bijection", "forward": scale(2, 2, 4), "inverse": WARP}, (2, 4, 12)),
    "its inverse": ({"type": "bijection", "forward": WARP, "inverse": shift(1, 1, 5)}, (0, 1, -2)),
    "inverseOf": ({"type": "inverseOf", "transformation": scale(2, 4, 6)}, (0.5, 0.5, 0.5)),
}


@pytest.mark.parametrize("kind", LINEAR)
def test_a_linear_transform_gives_a_space_in_either_direction(tmp_path, kind):
    transform, point = LINEAR[kind]
    transforms = [link("own", "there", transform), link("back", "own", transform)]
    da = xvox.open(write_image(tmp_path / "a", transforms, there=space_axes(), back=space_axes()))
    assert_allclose(world_of(da.vox.affine.apply("world_to_there")[1, 2, 3]), point)
    assert_allclose(da.attrs["affines"]["world_to_back"] @ [*point, 1], [1, 2, 3, 1])


def test_axes_are_dropped_and_created(tmp_path):
    lift = {"type": "projectAxis", "droppedInputs": [0], "createdOutputs": [0]}
    transforms = [
        link("own", "stack", combine("sequence", lift, shift(7, 0, 1))),
        link("flat", "own", {"type": "projectAxis", "createdOutputs": [0]}),
    ]
    systems = {"stack": space_axes(), "flat": space_axes("yx")}
    path = write_image(tmp_path / "a", transforms, own=[CHANNEL, *space_axes("yx")], **systems)
    for space, point in {"stack": (7, 2, 4), "flat": (0, 2, 3)}.items():
        placed = xvox.open(path).vox.affine.apply(f"world_to_{space}")
        assert_allclose(world_of(placed[0, 0, 2, 3]), point)


@pytest.mark.parametrize(
    "transform",
    [
        combine("byDimension", part(scale(2, 2), [0, 1], [0, 1]), part(WARP, [2], [2])),
        combine("byDimension", part(scale(2, 2), [0, 1], [0, 1]), part(scale(2), [2], [1])),
        combine("byDimension", part(scale(2, 2, 2), [0, 1, 3], [0, 1, 2])),
        {"type": "projectAxis", "droppedInputs": [0], "createdOutputs": [0]},
        {"type": "mapAxis", "mapAxis": [0, 0, 1]},
        {"type": "bijection", "forward": WARP, "inverse": WARP},
    ],
)
def test_a_transform_that_is_invalid_or_not_linear_is_named(tmp_path, transform):
    path = write_image(tmp_path / "a", [link("own", "there", transform)], there=space_axes())
    with pytest.warns(xvox.XvoxWarning, match="to 'there' is not applied"):
        assert xvox.open(path).vox.affine.spaces == {}


LABELS = {"name": "own", "path": "labels/a"}


@pytest.mark.parametrize(
    ("transform", "point"),
    [
        (link(LABELS, "own", combine("sequence", scale(1, 1, 0.5), shift(0, 1, 2))), (1, 3, 3.5)),
        (link("own", LABELS | {"path": "./labels/a/"}, scale(1, 2, 4)), (1, 1, 0.75)),
        (link(LABELS | {"name": "tile"}, "own", {"type": "identity"}), (1, 2, 4)),
        (link(LABELS, "atlas", shift(10, 0, 0)), (1, 2, 3)),
        (link(LABELS | {"path": "labels/another"}, "own", scale(2, 2, 2)), (1, 2, 3)),
    ],
)
def test_a_label_image_lies_where_its_link_says_also_in_a_copy(tmp_path, transform, point):
    to_atlas = link("own", "atlas", shift(10, 0, 0))
    path = write_image(tmp_path / "a.zarr", [transform, to_atlas], atlas=space_axes())
    write_labels(path, [link("own", "tile", shift(0, 0, 1))], tile=space_axes())
    xvox.open(path).vox.save(copy := tmp_path / "b.zarr", version="0.6")
    for labels in (xvox.open(path, image="labels/a"), xvox.open(copy / "labels/a")):
        assert_array_equal(labels.values, VALUES)
        assert_allclose(world_of(labels[1, 2, 3]), point)
        for space, place in {"atlas": np.add(point, (10, 0, 0)), "tile": (1, 2, 4)}.items():
            assert_allclose(world_of(labels.vox.affine.apply(f"world_to_{space}")[1, 2, 3]), place)


def test_a_link_converts_units_and_times_and_the_report_follows_it(tmp_path):
    def axes(length, time):
        return [{"name": "t", "type": "time", "unit": time}, *space_axes(unit=length)]

    values = np.stack([VALUES] * 2)
    transform = link(LABELS, "own", combine("sequence", scale(2, 1, 1, 1), shift(5, 0, 0, 0)))
    path = write_image(tmp_path / "a.zarr", [transform], values, axes("micrometer", "second"))
    write_labels(path, values=values, own=axes("millimeter", "minute"))
    labels = xvox.open(path, image="labels/a")
    assert (labels.vox.affine.units, labels.time.attrs["units"]) == ("um", "s")
    assert labels.time.values.tolist() == [5, 7]
    assert xvox.validate_orientation(path).warnings == []


def test_a_link_that_another_tool_adds_leaves_our_affine_valid(tmp_path):
    volume(VALUES, OBLIQUE).vox.save(path := tmp_path / "a.zarr", version="0.6")
    write_labels(path)
    with editing(path) as attributes:
        steps = entry_of(attributes)["datasets"][0]["coordinateTransformations"][0]
        entry_of(attributes)["coordinateTransformations"].append(
            steps | {"input": LABELS, "output": {"name": "intrinsic"}}
        )
    assert_array_equal(xvox.open(path).vox.affine.voxel_to_world, OBLIQUE)
    assert_allclose(xvox.open(path, image="labels/a").vox.affine.voxel_to_world, OBLIQUE, atol=1e-9)


def test_a_link_that_cannot_be_followed_is_pointed_out(tmp_path):
    write_labels(path := write_image(tmp_path / "a.zarr", [link(LABELS, "own", WARP)]))
    with pytest.warns(xvox.XvoxWarning, match="may lie off its image.*displacements"):
        xvox.open(path, image="labels/a")
