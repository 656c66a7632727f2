"""Damage each header that xvox parses itself. It opens as a valid array, or says why not."""

import copy
import json
import os
import random
import warnings

import h5py
import numpy as np
import pytest

import xvox
from support import other_formats
from support import ultrasound as made
from support.reading import mutations
from support.stores import ignore_tilt
from support.volumes import OBLIQUE, RAS_TERMS, numbered, posed, space_axes, volume, write_ome_zarr

# A longer search: XVOX_FUZZ_ROUNDS=5000 pytest tests/formats/test_fuzz.py
ROUNDS = int(os.environ.get("XVOX_FUZZ_ROUNDS", "12"))

NUMBERS = [0, -1, 1, 2, 7, 0.5, 1e-320, 1e308, 2**31, 2**63, 2**64 - 1, float("nan"), float("inf")]
OTHERS = [None, True, "", "x", "..", "\0", [], [[]], [None], [1, 2], ["a"] * 3, {}, {"a": 1}]
GONE = object()
IQ = numbered((12, 7, 5), "complex64")


def assert_survives(path, what, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xvox.XvoxWarning)
        try:
            xvox.validate_orientation(path)  # Damage is a finding.
            try:
                use(path, options)
            except (ValueError, OSError) as error:
                if path.name not in str(error):
                    raise
        except BaseException as error:
            error.add_note(f"After {what}")
            raise


def use(path, options):
    da = xvox.open(path, **options)
    xvox.validate_voxeldata(da)
    for level in (da, xvox.open(path, level=-1, **options))[: 1 + (da.ndim < 5)]:
        level.data[(slice(9),) * da.ndim].compute(scheduler="sync")


def changed_bytes(data, header, rng):
    data, at = bytearray(data), rng.randrange(header)
    kind = rng.choice(["<f8", "<u8", "<u4", "bit", "cut", "drop"])
    if kind == "bit":
        data[at] ^= 1 << rng.randrange(8)
    elif kind in ("cut", "drop"):
        del data[at : None if kind == "cut" else at + 1]
    else:
        at -= at % rng.choice([1, 4, 8])
        with np.errstate(all="ignore"):
            new = np.array(rng.choice(NUMBERS)).astype(kind).tobytes()
        data[at : at + len(new)] = new
    return data, f"{kind} at {at}"


def scan2(folder):
    values = numbered((2, 2, 2, 2, 3, 4))
    return "a.scan", made.scan2_bytes(values, filters=[(0, bytes(20)), (2, bytes(20))]), 900


def scan2_slices(folder):
    return "a.scan", made.scan2_bytes(numbered((1, 2, 1, 2, 3, 4))), 450


def echoframe(folder):
    made.write_parameters(folder, made.echoframe_fields(7, 5, 6))
    return "bf_acq.dat", made.stream_bytes(IQ, 6, padding=8), 48


def autc(folder):
    return "bf_part1.dat", b"".join(made.autc_record(n, IQ[:1, :1, :2]) for n in (1, 2, 3)), 168


def mrc(folder):
    path = other_formats.write_mrc(folder / "a.mrc", IQ.real.copy(), origin=(1, 2, 3), nxstart=2)
    return path.name, path.read_bytes(), 224


def mgh(folder):
    path = other_formats.write_mgh(folder / "a.mgh", numbered((2, 2, 3, 4)), OBLIQUE)
    return path.name, path.read_bytes(), 90


@pytest.mark.parametrize("make", [scan2, scan2_slices, echoframe, autc, mrc, mgh])
def test_binary_headers(tmp_path, make):
    (name, data, header), rng = make(tmp_path), random.Random(0)
    for _ in range(ROUNDS):
        content, what = changed_bytes(data, header, rng)
        (tmp_path / name).write_bytes(content)
        assert_survives(tmp_path / name, what, **({"spacing": (1, 1, 1)} if make is autc else {}))


@pytest.mark.parametrize("format", ["scan", "echoframe"])
def test_hdf5_fields(tmp_path, format):
    rng, file, path = random.Random(0), tmp_path / "a.scan", tmp_path / "a.scan"
    fields = made.scan1_fields(numbered((2, 2, 2, 3, 4)), "4Dscan", np.stack([np.eye(4)] * 2))
    if format == "echoframe":
        file, path = tmp_path / "ScanParameters.mat", tmp_path / "pdi_acq.dat"
        path.write_bytes(made.stream_bytes(IQ.real.copy(), 2))
        fields = made.echoframe_fields(7, 5, 6) | {"PDISpec/cropPDI": 1, "ReconSpec/method": 1}
    for _ in range(ROUNDS):
        name, new = rng.choice(list(fields)), rng.choice([*NUMBERS, None, "x", b"\xff", [], 1j])
        if isinstance(new, int | float) and np.size(fields[name]) > 1 and rng.random() < 0.8:
            number, new = new, np.array(fields[name], float)
            new.flat[rng.randrange(new.size)] = number
        made.write_hdf5(file, fields | {name: new})
        assert_survives(path, f"{name} = {new!r}")


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4), (2, 2, 3, 4)])
def test_metaimage_headers(tmp_path, shape):
    path = other_formats.write_metaimage(tmp_path / "a.mha", numbered(shape), len(shape) == 3)
    whole = path.read_bytes()
    for content in mutations(whole, whole.index(b"LOCAL") + 6, ROUNDS):
        path.write_bytes(content)
        assert_survives(path, content[:600])


def test_imaris_attributes_and_members(tmp_path):
    rng, path, values = random.Random(0), tmp_path / "a.ims", numbered((2, 2, 2, 3, 4), "uint8")
    whole = other_formats.write_imaris(path, [values, values[..., :2]]).read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(whole)
        with h5py.File(path, "r+") as file:
            names = []
            file.visit(names.append)
            name, new = rng.choice(names), rng.choice([*NUMBERS, "", "x", "1 2", b"\xff"])
            if key := rng.choice([*file[name].attrs, None]):
                file[name].attrs[key] = rng.choice([new, other_formats.spell(new)])
            else:
                del file[name]
                if rng.random() < 0.5:
                    file[name] = new
        assert_survives(path, f"{name} {key} = {new!r}")


def places_in(document, trail=()):
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            if key != "consolidated_metadata":
                yield (*trail, key)
                yield from places_in(document[key], (*trail, key))


def with_value(document, place, value):
    holder = document = copy.deepcopy(document)
    for key in place[:-1]:
        holder = holder[key]
    if value is GONE:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    return json.dumps(document)


def bricks(path):
    volume(numbered((2, 3, 70), "uint8"), OBLIQUE).vox.save(path, "bricks")


def kilns_bricks(path):
    bricks(path)
    header = json.loads((path / "volume.json").read_text())
    (path / "volume.json").write_text(with_value(header, ["xvox"], GONE))


def our_ome(path):
    array = volume(numbered((2, 3, 70), "uint8"), OBLIQUE).expand_dims(channel=["a", "b"])
    array.assign_attrs(affines={"atlas": OBLIQUE}).vox.save(path, "ome-zarr", version="0.6")


def others_ome(path, version="0.5"):
    axes = [{"name": "t", "type": "time", "unit": "second"}, {"name": "c", "type": "channel"}]
    levels = [(numbered((2, 1, *[4 // f] * 3)), [1, 1, f, f, f], [0] * 5) for f in (1, 2)]
    window = {"start": 0, "end": 9, "min": 0, "max": 99}
    omero = {"channels": [{"label": "a", "color": "FF0000", "window": window}]}
    more = {"coordinateTransformations": [{"type": "scale", "scale": [2, 1, 1, 1, 1]}]}
    write_ome_zarr(
        path, levels, axes + space_axes(terms=RAS_TERMS), version, {"omero": omero}, more
    )


def older_ome(path):
    others_ome(path, "0.4")


def ome_06(path):
    our_ome(path)
    document = json.loads((path / "zarr.json").read_text())
    (path / "zarr.json").write_text(with_value(document, ["attributes", "xvox"], GONE))


def voxeldata(path):
    array = posed(
        [0, 2], times=[[0, 1], [2, 3]], orientation="RAS", attrs={"affines": {"a": OBLIQUE}}
    )
    array.vox.save(path, "voxeldata")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [bricks, kilns_bricks, our_ome, ome_06, others_ome, older_ome, voxeldata]
)
@ignore_tilt
def test_json_metadata(tmp_path, make):
    make(path := tmp_path / "store")
    files = sorted(
        file for file in path.rglob("*") if file.name.endswith(("json", "attrs", "array"))
    )
    documents, rng = {file: json.loads(file.read_text()) for file in files}, random.Random(0)
    places = [(file, place) for file in files for place in places_in(documents[file])]
    for _ in range(ROUNDS // (1 + 2 * (make is voxeldata))):
        (file, place), value = rng.choice(places), rng.choice([*NUMBERS, *OTHERS, GONE, 10**400])
        file.write_text(with_value(documents[file], place, value))
        assert_survives(path, f"{file.relative_to(path)} {place} = {value!r:.40}")
        file.write_text(json.dumps(documents[file]))


ENTRY = ("attributes", "ome", "multiscales", 0)
SCALE = (*ENTRY, "datasets", 0, "coordinateTransformations", 0, "scale")
ARRAY = "__xarray_dataarray_variable__/zarr.json"


@pytest.mark.filterwarnings("ignore:.*does not cover the same region")
@pytest.mark.parametrize(
    ("make", "name", "place", "value", "cause"),
    [
        (bricks, "volume.json", ("xvox", "voxel_to_world", 3, 3), 10**400, "numbers below"),
        (kilns_bricks, "volume.json", ("voxelSpacing", 0), 1e-320, "voxelSpacing"),
        (our_ome, "zarr.json", ("attributes", "xvox", "dims", 0), 0.5, "names the axes"),
        (our_ome, "zarr.json", ("attributes", "xvox", "dims", 0), "time", "time values"),
        (others_ome, "s1/zarr.json", ("shape", 1), 2, r"has the sizes \(2, 2\)"),
        (others_ome, "zarr.json", (*SCALE, 3), 1e-320, "singular"),
        (others_ome, "zarr.json", (*SCALE, 3), 1e200, "its scale is"),
        (voxeldata, ARRAY, ("attributes", "affines", "a", 0, 0), 1e308, "numbers below"),
    ],
    ids=range(8),
)
@ignore_tilt
def test_what_longer_searches_found(tmp_path, make, name, place, value, cause):
    make(path := tmp_path / "store")
    (path / name).write_text(with_value(json.loads((path / name).read_text()), place, value))
    with pytest.raises(ValueError, match=f"store.*{cause}"):
        use(path, {})
