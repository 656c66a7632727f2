"""Every valid encoding opens, and no decoder holds much more than it should produce."""

import bz2
import gzip
import json
import lzma
import struct
import tracemalloc
import warnings
import zlib

import nibabel
import numcodecs
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from pydicom import uid
from pydicom.encaps import encapsulate
from zarr import codecs

import xvox
from support.bruker import write_bruker
from support.dicom import enhanced, image, write
from support.fdf import write_fdf
from support.volumes import affine, numbered, volume, write_ome_zarr

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

VALUES = numbered((4, 6, 8), "<u2") * (np.arange(8) < 6).astype("<u2")
RAW = VALUES.tobytes()
MIB = 2**20
BYTES, BIG = codecs.BytesCodec(), codecs.BytesCodec(endian="big")


def store_with(path, **options):
    version = "0.4" if options.get("zarr_format") == 2 else "0.5"
    write_ome_zarr(path, [(VALUES, (1, 1, 1), None)], version=version)
    options = {"chunks": VALUES.shape, "compressors": None} | options
    zarr.create_array(path / "s0", data=VALUES, overwrite=True, **options)
    return path


def shard(shape=(2, 3, 2), **options):
    return codecs.ShardingCodec(chunk_shape=shape, **options)


def turn(*order):
    return codecs.TransposeCodec(order=order)


def wrapped(name, **settings):
    with warnings.catch_warnings(action="ignore"):  # It is not in the specification.
        return getattr(codecs.numcodecs, name)(**settings)


ENCODINGS = {
    "index first": {"serializer": shard(index_location="start")},
    "big index without checksum": {"serializer": shard(index_codecs=[BIG])},
    "transposed index": {"serializer": shard(index_codecs=[turn(2, 3, 0, 1), BYTES])},
    "other checksums": {
        "serializer": shard(index_codecs=[BYTES, wrapped("Adler32"), codecs.Crc32cCodec()])
    },
    "transposed chunks": {"serializer": shard(codecs=[turn(1, 2, 0), turn(0, 2, 1), BIG])},
    "transposed shard": {"serializer": shard((2, 2, 2)), "filters": [turn(2, 0, 1)]},
    "compressed shard": {"serializer": shard(), "compressors": codecs.GzipCodec()},
    "nested": {
        "serializer": shard(
            (4, 6, 4), codecs=[shard((2, 3, 2), codecs=[shard((1, 1, 1))], index_location="start")]
        )
    },
    "filtered chunks": {
        "serializer": shard(codecs=[wrapped("Delta", dtype="<u2"), BYTES, wrapped("LZ4")])
    },
    "filtered shard": {
        "serializer": shard(),
        "filters": [wrapped("AsType", encode_dtype="uint32", decode_dtype="uint16")],
    },
    "shuffled": {"compressors": [wrapped("Shuffle"), wrapped("BZ2"), wrapped("Fletcher32")]},
    "version 2": {
        "zarr_format": 2,
        "order": "F",
        "filters": [numcodecs.Delta("<u2", "<i8"), numcodecs.Shuffle(8)],
        "compressors": numcodecs.LZMA(),
    },
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_what_zarr_writes(tmp_path, name):
    opened = xvox.open(store_with(tmp_path / "a.zarr", **ENCODINGS[name]))
    assert_array_equal(opened, VALUES)
    assert_array_equal(opened[1:, ::4, 3:], VALUES[1:, ::4, 3:])


def test_a_transposed_shard_states_its_chunks_along_the_transposed_axes(tmp_path):
    store = store_with(tmp_path / "a.zarr")
    settings = {"chunk_shape": [8, 2, 3], "codecs": [BYTES.to_dict()]}
    settings["index_codecs"] = settings["codecs"]
    document = json.loads((store / "s0/zarr.json").read_text())
    sharding = {"name": "sharding_indexed", "configuration": settings}
    document["codecs"] = [turn(2, 0, 1).to_dict(), sharding]
    (store / "s0/zarr.json").write_text(json.dumps(document))
    turned = VALUES.transpose(2, 0, 1)
    chunks = [turned[:, k : k + 2, j : j + 3].tobytes() for k in (0, 2) for j in (0, 3)]
    index = b"".join(struct.pack("<QQ", 96 * n, 96) for n in range(4))
    (store / "s0/c/0/0/0").write_bytes(b"".join(chunks) + index)
    assert_array_equal(xvox.open(store), VALUES)


def test_an_index_without_a_fixed_size_is_refused(tmp_path):
    store = store_with(tmp_path / "a.zarr", serializer=shard())
    file = store / "s0/zarr.json"
    file.write_text(file.read_text().replace('"crc32c"', '"gzip"'))
    with pytest.raises(ValueError, match="no fixed size"):
        xvox.open(store)


def members(data):
    """A gzip file with an extra field, a name, an empty member and padding."""
    first = gzip.compress(data[:3])
    named = first[:3] + b"\x0c" + first[4:10] + b"\6\0XV\2\0hi" + b"name\0" + first[10:]
    rest = (gzip.compress(data[at : at + 99]) for at in range(3, len(data), 99))
    whole = named + gzip.compress(b"") + bytes(70) + b"".join(rest) + bytes(512)
    assert gzip.decompress(whole) == data
    return whole


def zstd_without_size(blocks):
    """Each block is a tuple of its kind (0 raw, 1 a run), its size and its content."""
    last = len(blocks) - 1
    return b"\x28\xb5\x2f\xfd\x00\x50" + b"".join(
        (size << 3 | kind << 1 | (n == last)).to_bytes(3, "little") + content
        for n, (kind, size, content) in enumerate(blocks)
    )


def one_chunk(path, compressor, data):
    store = store_with(path, zarr_format=2, compressors=numcodecs.get_codec({"id": compressor}))
    (store / "s0/0.0.0").write_bytes(data)
    return store


ZSTD = numcodecs.Zstd().encode


@pytest.mark.parametrize(
    ("compressor", "data"),
    [
        ("gzip", members(RAW)),
        ("bz2", bz2.compress(RAW[:9]) + bz2.compress(RAW[9:])),
        ("zstd", ZSTD(RAW[:300]) + b"\x5a\x2a\x4d\x18\2\0\0\0hi" + ZSTD(RAW[300:])),
        ("zstd", zstd_without_size([(0, 384, RAW)])),
        ("zstd", zstd_without_size([(0, 48, RAW[at : at + 48]) for at in range(0, 384, 48)])),
    ],
    ids=["members", "streams", "frames", "no size", "many blocks"],
)
def test_a_chunk_in_several_parts(tmp_path, compressor, data):
    assert_array_equal(xvox.open(one_chunk(tmp_path / "a.zarr", compressor, data)), VALUES)


@pytest.mark.parametrize(
    "data", [ZSTD(RAW[:-2]), ZSTD(RAW)[:-2], zstd_without_size([(0, 48, RAW[:48])] * 7)], ids=len
)
def test_a_short_zstd_chunk_is_not_padded(tmp_path, data):
    with pytest.raises(OSError, match="corrupt chunk"):
        xvox.open(one_chunk(tmp_path / "a.zarr", "zstd", data)).compute()


def test_files_of_several_gzip_members(tmp_path):
    nifti = members(nibabel.Nifti1Image(VALUES.T, np.eye(4)).to_bytes())
    nrrd = b"NRRD0004\ntype: ushort\ndimension: 3\nsizes: 8 6 4\nendian: little\nencoding: gz\n"
    files = {"a.nii.gz": nifti, "unnamed": nifti, "a.nrrd": nrrd + b"\n" + members(RAW)}
    files["b.nrrd"] = nrrd + b"byte skip: -1\n\n" + members(b"before" + RAW)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        assert_array_equal(xvox.open(tmp_path / name), VALUES)


def peak_of(action, refusal=None):
    tracemalloc.start()
    try:
        if refusal is None:
            action()
        else:
            with pytest.raises((OSError, ValueError), match=refusal):
                action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


GROWING = {
    "zstd without a size": ("zstd", lambda: zstd_without_size([(1, 2**17, b"\0")] * 256)),
    "zstd frames": ("zstd", lambda: ZSTD(RAW) + ZSTD(bytes(2**16)) * 512),
    "zstd, with a size at first": (
        "zstd",
        lambda: ZSTD(RAW) + zstd_without_size([(1, 2**17, b"\0")] * 256),
    ),
    "gzip members": ("gzip", lambda: gzip.compress(bytes(2**16)) * 512),
    "zlib": ("zlib", lambda: zlib.compress(bytes(32 * MIB))),
    "bz2": ("bz2", lambda: bz2.compress(bytes(MIB)) * 32),
    "lzma": ("lzma", lambda: lzma.compress(bytes(MIB), preset=0) * 32),
    "lz4": ("lz4", lambda: numcodecs.LZ4().encode(bytes(12 * MIB))),
    "blosc": ("blosc", lambda: numcodecs.Blosc("zstd").encode(bytes(32 * MIB))),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_chunk_is_refused_before_it_grows(tmp_path, name):
    compressor, make = GROWING[name]
    opened = xvox.open(one_chunk(tmp_path / "a.zarr", compressor, make()))
    assert peak_of(opened.compute, "corrupt chunk") < 6 * MIB


def test_a_coordinate_is_refused_before_it_grows(tmp_path):
    volume(VALUES).vox.save(tmp_path / "a.zarr", "voxeldata")
    xvox.open(tmp_path / "a.zarr")
    (tmp_path / "a.zarr/k/c/0").write_bytes(ZSTD(bytes(32 * MIB)))
    assert peak_of(lambda: xvox.open(tmp_path / "a.zarr"), "'k' is damaged") < 6 * MIB


def test_a_text_coordinate_that_claims_too_many_entries(tmp_path):
    volume(VALUES).assign_coords(name=("k", list("abcd"))).vox.save(tmp_path / "a", "voxeldata")
    (tmp_path / "a/name/c/0").write_bytes(ZSTD(struct.pack("<I", 2**22)))
    assert peak_of(lambda: xvox.open(tmp_path / "a"), "'name' is damaged") < 6 * MIB


def test_a_deflated_dicom_is_never_held_whole(tmp_path):
    values = np.arange(64, dtype="u2")[:, None, None] + np.zeros((512, 512), "u2")
    path = write(tmp_path / "a", enhanced(values, affine()), uid.DeflatedExplicitVRLittleEndian)
    assert_array_equal(xvox.open(path)[[40, 3], 0, 0], [40, 3])
    assert peak_of(lambda: xvox.open(path)[50].compute()) < 12 * MIB


def test_a_deflated_header_has_a_limit(tmp_path):
    (dataset := image(VALUES[0])).add_new(0x00091001, "OB", bytes(65 * MIB))
    path = write(tmp_path / "a.dcm", dataset, uid.DeflatedExplicitVRLittleEndian)
    xvox.open(write(tmp_path / "b.dcm", image(VALUES[0])))
    assert peak_of(lambda: xvox.open(path), "limit of 64 MiB") < 6 * MIB


def test_runs_far_past_the_end_of_a_frame_are_refused(tmp_path):
    frame = struct.pack("<16L", 2, 64, 66, *[0] * 13) + b"\x81\0" * 2**18
    path = write(tmp_path / "a", image(VALUES[0], PixelData=encapsulate([frame])), uid.RLELossless)
    assert peak_of(xvox.open(path).compute, "over the limit") < 6 * MIB


NRRD = "NRRD0004\n# Zoë\ntype: uchar\ndimension: 2\nsizes: 1 1\nencoding: raw\n{}\n\n\1"


def test_a_nrrd_header_that_is_not_utf8(tmp_path):
    (path := tmp_path / "a.nrrd").write_bytes(NRRD.format("organ:=Füße").encode())
    assert xvox.open(path).attrs["organ"] == "Füße"
    path.write_bytes(NRRD.format("organ:=Füße").encode("cp1252"))
    with pytest.warns(xvox.XvoxWarning, match=r"a\.nrrd.*not UTF-8.*organ"):
        assert xvox.open(path).attrs["organ"] == r"F\xfc\xdfe"
    path.write_bytes(NRRD.format('units: "µm" "µm"').encode("cp1252"))
    with pytest.raises(ValueError, match=r"a\.nrrd.*xb5m.*not UTF-8"):
        xvox.open(path)
    path.write_bytes(NRRD.format("organ:=Füße").encode("utf-16"))
    with pytest.raises(ValueError, match="is UTF-16"):
        xvox.open(path)


def test_fdf_and_bruker_text_that_is_not_utf8(tmp_path):
    fdf = write_fdf(tmp_path / "a.fdf", VALUES.astype("f4"), affine())
    whole = fdf.read_bytes()
    fdf.write_bytes(whole.replace(b"\n", b'\nchar *sequence = "s\xe9ms";\n', 1))
    visu = write_bruker(tmp_path / "scan", VALUES.astype("i2"), affine()) / "visu_pars"
    protocol = b"##$VisuAcquisitionProtocol=( 65 )\n<s\xe9ms>\n##END="
    visu.write_bytes(visu.read_bytes().replace(b"##END=", protocol))
    for path in (fdf, visu.parent):
        with pytest.warns(xvox.XvoxWarning, match="not UTF-8"):
            assert r"s\xe9ms" in xvox.open(path).attrs.values()
