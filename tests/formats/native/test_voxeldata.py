"""The voxeldata layout: what we write, what xarray reads of it, and what others write."""

import json
import pickle
import shutil
import warnings

import dask.array
import nibabel
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import xvox
from support.ultrasound import write_store
from support.volumes import OBLIQUE, dense_world, numbered, posed, shifted, volume, world_of
from xvox.model.meaning import is_intensities, mark_intensities
from xvox.model.vectors import make_component_coord, make_gradient_coords, transform_directions

VALUES = numbered((3, 4, 5))
PLACED = {"voxel_to_world": OBLIQUE.tolist()}

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata is currently not part")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.zarr"


def round_trip(array, path):
    array.vox.save(path, "voxeldata")
    return xvox.open(path)


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def sweep():
    times = np.arange(6.0).reshape(2, 3)
    spaces = {"affines": {"world_to_table": np.stack([shifted(z=n) for n in range(3)])}}
    return posed([0, 2, 5], times=times, attrs=spaces, orientation="LPS", name="sweep")


def awkward():
    array = volume(VALUES, OBLIQUE, units=None, name="k").expand_dims({"a b": ["é", "", "c/d"]})
    attrs = {"scale_factor": 2, "_FillValue": 7, "voxel_to_world": "mine", "xvox": [1, None]}
    coords = {
        "K": ("k", [0.5, np.nan, 2], {"add_offset": 1, "units": "days since 2000-01-01"}),
        "../mask": (tuple("kji"), VALUES % 2 == 0),
        "day": np.datetime64("2024-03-05T10:20:30", "ns"),
        "delay": ("j", np.arange(4).astype("timedelta64[ms]")),
        "good": ("i", np.arange(5) > 2),
    }
    return array.assign_coords(coords).assign_attrs(attrs)


ARRAYS = {
    "poses": sweep,
    "one pose": lambda: sweep()[:, 1:2],
    "scalar pose": lambda: sweep().isel(pose=2).set_xindex("time"),
    "scalar time": lambda: sweep().isel(time=1),
    "slice times": lambda: xvox.consolidate_poses(posed([0, 2], times=[[0, 1], [2, 3]])),
    "labels": lambda: volume(VALUES, OBLIQUE, units="um")[1:, ::-2, [0, 1, 4]],
    "awkward": awkward,
    "bool": lambda: volume(VALUES > 9).rename("é a"),
    "complex": lambda: volume((VALUES * 1j).astype(">c8"), orientation=None).rename(3),
    "special": lambda: volume(np.array([[[np.nan, -0.0, np.inf]]], "float16")),
    "whole": lambda: volume(np.array([[[2**64 - 1, 0, 2**53 + 1]]], "uint64")),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARRAYS)
def test_any_array_comes_back(kind, path):
    array = xvox.ensure_voxeldata(ARRAYS[kind]())
    back = pickle.loads(pickle.dumps(round_trip(array, path)))
    xvox.validate_voxeldata(back)
    xr.testing.assert_identical(back, array)
    assert back.values.tobytes() == array.values.astype(back.dtype).tobytes()
    assert back.dtype == array.dtype.newbyteorder("=")
    assert_array_equal(back.vox.affine.voxel_to_world, array.vox.affine.voxel_to_world)
    assert back.vox.affine.units == array.vox.affine.units
    assert back.vox.orientation == array.vox.orientation
    # Plain xarray also reads the values, and the metadata that places them.
    (plain,) = xr.open_zarr(path).data_vars.values()
    assert_array_equal(plain, array)
    labels = np.array([plain[dim].values[-1] for dim in "kji"])
    matrix = np.reshape(plain.attrs["voxel_to_world"], (-1, 4, 4))[-1]
    assert_allclose((matrix @ [*labels, 1])[:3], world_of(array).reshape(-1, 3)[-1])


def test_the_stored_form_of_version_1(path):
    """Later releases must open exactly this."""
    terms = {"z": "inferior-to-superior", "y": None, "x": "right-to-left"}
    placed = {**PLACED, "voxel_to_world_units": "unknown", "affines": {"a": shifted(1).tolist()}}
    ours = {
        "version": 1,
        "array": "pwd",
        "names": {"pwd": "my scan", "coordinate-0": "a b"},
        "attrs": {"pwd": {"scale_factor": 2}},
        "units": None,
        "orientation": terms,
        "spaces": {"a": {"units": "um", "orientation": dict.fromkeys("zyx")}},
        "doubts": [["orientation-assumed", None, "A guess."]],
        "written_with": placed,
    }
    write_store(path, VALUES, tuple("kji"), placed, {"coordinate-0": 1.5})
    zarr.open_group(path).attrs["xvox"] = ours
    da = xvox.open(path)
    assert (da.name, da.scale_factor, da["a b"], da.vox.affine.units) == ("my scan", 2, 1.5, None)
    assert da.vox.orientation["i"] == "right-to-left"
    assert da.vox.affine.apply("a").vox.affine.units == "um"
    assert "orientation-assumed" in xvox.validate_orientation(path).to_dict()["warnings"]
    assert_array_equal(round_trip(da, path.with_name("b.zarr")), VALUES)
    written = zarr.open_group(path.with_name("b.zarr")).attrs["xvox"]
    unnamed = json.dumps(ours).replace("pwd", "__xarray_dataarray_variable__")
    assert written == json.loads(unnamed) | {"complete": ["k", "j", "i", "coordinate-0"]}
    zarr.open_group(path).attrs["xvox"] = ours | {"version": 2}
    with pytest.raises(ValueError, match=r"version 2\. Upgrade xvox"):
        xvox.open(path)


def test_anatomy_does_not_outlive_another_tools_edit(path):
    round_trip(volume(VALUES, OBLIQUE).rename("v"), path)
    mirrored = np.diag([1, 1, -1, 1]) @ OBLIQUE
    zarr.open_array(path / "v").attrs["voxel_to_world"] = mirrored.tolist()
    with pytest.warns(xvox.XvoxWarning, match="changed after xvox wrote it"):
        da = xvox.open(path)
    assert da.vox.orientation == {}
    assert_array_equal(da.vox.affine.voxel_to_world, mirrored)


def test_many_shards_are_written_from_uneven_chunks_and_read_in_part(server, monkeypatch):
    monkeypatch.setattr("xvox.formats.native.voxeldata.writer._SHARD_BYTES", 2**20)
    values = np.random.default_rng(0).integers(0, 9999, (3, 70, 130, 65), dtype="uint16")
    lazy = dask.array.from_array(values, ((2, 1), (9, 61), 50, 65))
    array = xvox.create_voxeldata(lazy, dims=("time", *"kji"), spacing=(1, 1, 1), dt=2, name="v")
    array.vox.save(server.root / "store", "voxeldata")
    assert_array_equal(zarr.open_array(server.root / "store/v")[...], values)
    da = xvox.open(f"{server.url}/store")
    assert not [request for request in server.requests if "/v/c/" in request]
    assert_array_equal(da[1, :9, :9, :9], values[1, :9, :9, :9])
    assert da.vox.network.total_bytes < values.nbytes / 5


def test_what_cannot_be_kept_is_named(path):
    array = volume(VALUES).assign_attrs(f=print).assign_coords(o=("k", [None, 1, "a"]))
    with pytest.warns(xvox.XvoxWarning, match="the coordinate 'o', the attribute 'f'"):
        assert_array_equal(round_trip(array, path), VALUES)


def test_only_a_store_of_one_array_is_replaced(path):
    round_trip(awkward(), path)
    volume(VALUES).vox.save(path, "voxeldata", overwrite=True)
    zarr.create_array(path / "notes", shape=(2,), dtype="u1", dimension_names=["n"])
    with pytest.raises(FileExistsError, match="not a Zarr store of one image"):
        volume(VALUES).vox.save(path, "voxeldata", overwrite=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_stores_of_xarray_with_other_orders_and_packing(server, zarr_format):
    values, path = np.where(VALUES == 7, np.nan, VALUES / 4).T, server.root / "a.zarr"
    packing = {"pwd": {"dtype": "int16", "scale_factor": 0.25, "add_offset": 3, "_FillValue": -99}}
    options = {"zarr_format": zarr_format, "encoding": packing, "consolidated": True}
    write_store(path, values, tuple("ijk"), PLACED, {"j": [9, 6, 3, 0]}, **options)
    shutil.make_archive(path, "zip", path)
    for source in (path, path / "pwd", f"{server.url}/a.zarr", f"{server.url}/a.zarr.zip"):
        da = xvox.open(source)
        assert_array_equal(da, values.T)
        assert_allclose(world_of(da), dense_world((3, 10, 5), OBLIQUE)[:, ::-3])
        assert (da.vox.affine.units, da.attrs) == ("mm", {})


def test_a_store_of_several_arrays_and_one_that_cannot_be_listed(server):
    path = write_store(server.root / "a.zarr", VALUES, tuple("kji"), PLACED)
    write_store(path, -VALUES, tuple("kji"), PLACED, name="velocity", mode="a")
    for image in (None, "other"):
        with pytest.raises(ValueError, match=r"\['pwd', 'velocity'\]. Choose one with image="):
            xvox.open(path, image=image)
    with pytest.raises(ValueError, match="without consolidated metadata"):
        xvox.open(f"{server.url}/a.zarr")
    for source in (path, f"{server.url}/a.zarr"):
        assert_array_equal(xvox.open(source, image="velocity"), -VALUES)


def test_the_keys_of_the_voxeldata_package(path):
    stack = [OBLIQUE.tolist(), (shifted(3) @ OBLIQUE).tolist()]
    attrs = {"voxel_to_world": stack, "voxel_to_world_named_affines": {"lab": stack[::-1]}}
    for dim in ("pose", "view"):
        attrs["voxel_to_world_geometry_dims"] = [dim]
        write_store(path / dim, np.stack([VALUES] * 2), (dim, *"kji"), attrs)
    da = xvox.open(path / "pose")
    assert_array_equal(da.vox.affine.voxel_to_world, stack)
    assert_array_equal(da.attrs.pop("affines")["lab"], stack[::-1])
    assert da.attrs == {}
    with pytest.raises(ValueError, match=r"varies along \['view'\]"):
        xvox.open(path / "view")


def test_a_time_without_a_duration_gets_its_step(path):
    time = ("time", [0, 0.5], {"units": "s", "volume_acquisition_reference": "start"})
    write_store(path, np.stack([VALUES] * 2), ("time", *"kji"), PLACED, {"time": time})
    with pytest.warns(xvox.XvoxWarning, match="lacks attributes"):
        assert xvox.open(path).time.volume_acquisition_duration == 0.5


def attribute(**changed):
    return lambda path: edit(
        path / "sweep/zarr.json", lambda array: array["attributes"].update(changed)
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: shutil.rmtree(path / "j"), r"coordinates \['j'\] are missing"),
        (lambda path: (path / "k/c/0").unlink(), "k/c/0 is missing"),
        (lambda path: (path / "time/c/0/0").unlink(), "time/c/0/0 is missing"),
        (lambda path: (path / "i/c/0").write_bytes(b"\1"), "coordinate 'i' is damaged"),
        (lambda path: (path / "sweep/zarr.json").write_text("{"), "not valid JSON"),
        (lambda path: shutil.rmtree(path / "sweep"), "no array with the attribute"),
        (
            lambda path: edit(path / "i/zarr.json", lambda array: array.update(shape=[9])),
            "conflicting",
        ),
        (attribute(voxel_to_world=[OBLIQUE.tolist()] * 2), "2 matrices for 3 poses"),
        (attribute(voxel_to_world=np.diag([1, 0, 1, 1]).tolist()), "singular"),
        (attribute(voxel_to_world_units=3), "not text"),
    ],
)
def test_a_damaged_store_is_an_error_with_its_cause(path, damage, cause):
    sweep()[:, :, 1:].vox.save(path, "voxeldata")
    damage(path)
    with pytest.raises(ValueError, match=rf"(?s)a\.zarr.*{cause}") as caught:
        xvox.open(path)
    assert "looks like" not in str(caught.value)


@pytest.mark.parametrize(
    ("chunk", "cause"), [("k/c/0", "k labels are lost"), ("time/c/0/0", "not all finite")]
)
def test_lost_labels_and_times_are_never_filled_in(path, chunk, cause):
    sweep()[:, :, 1:].vox.save(path, "voxeldata")
    (path / chunk).unlink()
    with pytest.raises(ValueError, match=cause):
        xvox.open(path, fill_missing=True)


def test_a_damaged_shard_is_an_error_and_the_wrong_format_is_named(path):
    da = round_trip(sweep(), path)
    (shard,) = (file for file in (path / "sweep/c").rglob("*") if file.is_file())
    shard.write_bytes(shard.read_bytes()[:-3])
    with pytest.raises(OSError, match="corrupt or cut short"):
        da.compute()
    with pytest.raises(ValueError, match="it is of the format 'voxeldata'"):
        xvox.open(path, "ome-zarr")


def test_labels_keep_their_names_and_what_is_computed_from_them_is_no_labels(tmp_path):
    atlas = volume(VALUES % 3, OBLIQUE).vox.as_labels(names={1: "cortex"}, colors={2: "red"})
    copy = round_trip(atlas, tmp_path / "a.zarr")
    assert copy.vox.is_labels
    assert copy.attrs["image-label"] == {
        "properties": [{"label-value": 1, "name": "cortex"}],
        "colors": [{"label-value": 2, "rgba": [255, 0, 0, 255]}],
    }
    masked = round_trip((copy > 0) * volume(VALUES, OBLIQUE), tmp_path / "b.zarr")
    assert not masked.vox.is_labels
    assert "image-label" not in masked.attrs


def test_intensities_stay_intensities_until_something_is_computed(tmp_path):
    copy = round_trip(mark_intensities(volume(VALUES, OBLIQUE)), tmp_path / "a.zarr")
    assert is_intensities(round_trip(copy[1:], tmp_path / "b.zarr"))
    assert not is_intensities(round_trip(copy // 20, tmp_path / "c.zarr"))


def test_the_doubts_of_the_world_and_of_a_space_survive_two_copies(tmp_path):
    image = nibabel.Nifti1Image(VALUES.astype("f4"), np.eye(4))
    image.set_qform(np.diag([-1, 1, 1, 1]), 1)
    image.to_filename(tmp_path / "a.nii")
    with warnings.catch_warnings(action="ignore", category=xvox.XvoxWarning):
        source = xvox.open(tmp_path / "a.nii")
        copy = round_trip(round_trip(source, tmp_path / "a.zarr"), tmp_path / "b.zarr")
    for array in (copy, *map(copy.vox.affine.apply, copy.vox.affine.spaces)):
        violations = array.vox.validate_orientation().violations
        assert [found.code for found in violations] == ["qform-sform-mirrored"]


def test_vectors_and_gradients_still_turn_after_a_copy(path):
    values = numbered((3, 2, 3, 4, 5), "float64")
    field = xvox.create_voxeldata(
        values, dims=("component", "volume", *"kji"), spacing=(1, 1, 1), orientation="RAS"
    )
    coords = make_gradient_coords("volume", [0, 1000], np.array([[0, 0, 0], [0.6, 0, 0.8]]))
    coords["component"] = make_component_coord("component", "displacement", 3)
    turned = transform_directions(
        round_trip(field.assign_coords(coords), path), np.diag([1, 1, -1])
    )
    assert_array_equal(turned, values * np.reshape([-1, 1, 1], (3, 1, 1, 1, 1)))
    assert_allclose(turned.gradient_x, [0, -0.6])
    assert turned.b_value.attrs == {"units": "s/mm^2"}
