"""Truncated, mislabelled and self-contradictory DICOM."""

import sys
import warnings

import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

import xvox
from support.dicom import IDENTIFIERS, enhanced, image, write, write_series
from support.processes import python
from support.volumes import affine, numbered, write_nifti

VALUES = numbered((3, 6, 8), "int16")
PLAIN = affine()


def sample(path, syntax=uid.ExplicitVRLittleEndian):
    dataset = enhanced(VALUES, PLAIN, SOPInstanceUID="1.2.3.4")
    if syntax.is_compressed:
        dataset.compress(syntax, generate_instance_uid=False)
    return write(path, dataset, syntax)


SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.RLELossless]


@pytest.mark.parametrize("syntax", [*SYNTAXES, uid.DeflatedExplicitVRLittleEndian])
def test_a_file_cut_anywhere_is_refused_on_opening(tmp_path, syntax):
    whole = (path := sample(tmp_path / "cut.dcm", syntax)).read_bytes()
    for length in range(0, len(whole) - 1, 19):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cut\.dcm: .*(cut short|empty).* again"):
            xvox.open(path)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Rows": 7}, "cut short: it has 96 bytes of 112"),
        ({"Columns": 4}, "has 96 bytes, but its sizes call for 48"),
        ({"Rows": 0}, "not all positive"),
        ({"Rows": 65535, "Columns": 65535}, r"over 2\*\*28 pixels"),
        ({"NumberOfFrames": 2**31 - 1}, "cut short"),
        ({"BitsStored": 17}, "BitsStored and BitsAllocated"),
        ({"BitsStored": 12, "HighBit": 15}, "HighBit"),
        ({"PhotometricInterpretation": "RGB"}, "PhotometricInterpretation"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "palette is missing"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "right angle"),
        ({"ImageOrientationPatient": [1, 0, 0]}, "ImageOrientationPatient is not 6 numbers"),
        ({"ImagePositionPatient": [1, 2]}, "ImagePositionPatient is not 3 numbers"),
        ({"PixelSpacing": [1, -1]}, "PixelSpacing"),
        ({"RescaleSlope": 0}, "RescaleSlope is 0"),
        ({"PerFrameFunctionalGroupsSequence": [image(VALUES[0])] * 2}, "describes 2"),
        ({"Rows": 3, "NumberOfFrames": 2, "GridFrameOffsetVector": [5, 6]}, "starts neither"),
    ],
)
def test_a_header_that_contradicts_itself(tmp_path, tags, cause):
    with pytest.raises(ValueError, match=rf"bad\.dcm: .*{cause}"):
        xvox.open(write(tmp_path / "bad.dcm", image(VALUES[0], **tags)))


def test_spellings_of_numbers(tmp_path):
    whole = write(path := tmp_path / "a.dcm", image(VALUES[0], spacing=(0.625, 1.125))).read_bytes()
    for spelling in (b"+.625\\1.125\0", b"625e-3\\1.125", b" .625\\ 1.125"):
        path.write_bytes(whole.replace(b"0.625\\1.125 ", spelling))
        assert list(xvox.open(path).vox.spacing.values())[1:] == [0.625, 1.125]
    path.write_bytes(whole.replace(b"0.625\\1.125", b"0,625\\1,125"))
    with pytest.raises(ValueError, match="PixelSpacing is not 2 numbers"):
        xvox.open(path)


def test_another_format_under_the_name(tmp_path):
    path = write_nifti(tmp_path / "a.nii", VALUES).rename(tmp_path / "a.dcm")
    with pytest.raises(ValueError, match=r"does not start as DICOM.*looks like nifti"):
        xvox.open(path)


def test_a_damaged_file_shuts_its_own_series_only(tmp_path):
    write_series(tmp_path, VALUES, PLAIN, prefix="other", series=2)
    last = write_series(tmp_path, VALUES, PLAIN) / "3.dcm"
    last.write_bytes(last.read_bytes()[:-10])
    with pytest.raises(ValueError, match=r"3\.dcm is unusable: its pixel data is cut short"):
        xvox.open(tmp_path, image="1")
    assert_array_equal(xvox.open(tmp_path, image="2"), VALUES)


@pytest.mark.parametrize("length", [0, 140, 330, 420])
def test_a_file_too_short_to_name_its_series_is_reported(tmp_path, length):
    last = write_series(tmp_path, VALUES, PLAIN) / "3.dcm"
    last.write_bytes(last.read_bytes()[:length])
    with pytest.warns(xvox.XvoxWarning, match=r"3\.dcm is unusable.*may be of this series"):
        assert_array_equal(xvox.open(tmp_path), VALUES[:2])


def test_a_syntax_that_cannot_be_decoded(tmp_path, monkeypatch):
    dataset = image(VALUES[0], PixelData=encapsulate([b"none"]))
    with pytest.raises(ValueError, match=r"MPEG2.*Export it uncompressed"):
        xvox.open(write(tmp_path / "a.dcm", dataset, uid.MPEG2MPML))
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImportError, match=r"a\.dcm.*pip install 'xvox\[dicom-codecs\]'"):
        xvox.open(write(tmp_path / "a.dcm", dataset, uid.JPEGLosslessSV1))
    assert xvox.validate_orientation(tmp_path / "a.dcm").axes["x"] == "right-to-left"


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless])
def test_a_frame_that_does_not_decode_is_an_error(tmp_path, syntax):
    (dataset := image(VALUES[0])).compress(syntax)
    frame = next(generate_frames(dataset.PixelData, number_of_frames=1))
    dataset.PixelData = encapsulate([frame[:-10]])
    with pytest.raises(OSError, match=r"Cannot read the voxels of .*a\.dcm"):
        xvox.open(write(tmp_path / "a.dcm", dataset)).compute()


def test_a_compressed_frame_of_another_shape_is_not_scrambled(tmp_path):
    (dataset := image(VALUES[0])).compress(uid.JPEGLSLossless)
    dataset.Rows, dataset.Columns = 8, 6
    with pytest.raises(OSError, match=r"frame has \(6, 8, 1\) values.*says \(8, 6, 1\)"):
        xvox.open(write(tmp_path / "a.dcm", dataset)).compute()


def test_stray_bytes_between_jpeg_markers(tmp_path):
    frame = bytes(imagecodecs.jpeg8_encode(VALUES[0].astype("uint16"), lossless=True))
    dataset = image(VALUES[0], PixelData=encapsulate([b"\xff\xd8\xff\xfe\0\2stray!" + frame[2:]]))
    with pytest.raises(OSError, match="a frame is damaged"):
        xvox.open(write(tmp_path / "a.dcm", dataset, uid.JPEGLosslessSV1)).compute()


def test_a_jp2_wrapper_without_a_codestream_box(tmp_path):
    frame = bytes(imagecodecs.jpeg2k_encode(VALUES[0], codecformat="jp2"))
    frame = frame[: frame.index(b"jp2c") - 4] + b"\0\0\0\0lost" + frame.partition(b"jp2c")[2]
    dataset = image(VALUES[0], PixelData=encapsulate([frame]))
    with pytest.raises(OSError, match="a frame is damaged"):
        xvox.open(write(tmp_path / "a.dcm", dataset, uid.JPEG2000Lossless)).compute()


NOISE = np.random.default_rng(0).integers(0, 2**12, (32, 40, 3)).astype("uint16")
ENCODERS = {
    uid.JPEGLosslessSV1: lambda values: imagecodecs.jpeg8_encode(
        values, lossless=True, bitspersample=12
    ),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda values: imagecodecs.jpeg2k_encode(values, codecformat="j2k"),
}


def write_compressed(path, values, syntax):
    colors = {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "PlanarConfiguration": 0}
    data = encapsulate([bytes(ENCODERS[syntax](values))])
    return write(path, image(values, PixelData=data, **colors), syntax)


@pytest.mark.parametrize("syntax", ENCODERS)
def test_deep_colour_keeps_its_values(tmp_path, syntax):
    opened = xvox.open(write_compressed(tmp_path / "a.dcm", NOISE, syntax))
    assert_array_equal(opened[:, 0], np.moveaxis(NOISE, -1, 0))


@pytest.mark.slow
def test_no_flipped_bit_in_the_markers_of_a_frame_ends_the_process(tmp_path):
    script = """if True:
        import pathlib, sys, warnings, xvox
        warnings.simplefilter("ignore")
        refused = 0
        for path in map(pathlib.Path, sys.argv[1:]):
            whole = path.read_bytes()
            start = whole.index(b"\\xe0\\x7f\\x10\\0") + 32
            for place in range(start, start + 60):
                data = bytearray(whole)
                data[place] ^= 8
                path.write_bytes(data)
                try:
                    xvox.open(path).values
                except OSError:
                    refused += 1
        print(refused)
    """
    paths = [
        write_compressed(tmp_path / f"{n}.dcm", NOISE, syntax) for n, syntax in enumerate(ENCODERS)
    ]
    done = python("-c", script, *map(str, paths))
    assert done.returncode == 0, done.stderr
    assert 30 < int(done.stdout) < 180


@pytest.mark.slow
@pytest.mark.parametrize("syntax", SYNTAXES)
def test_random_damage_gives_an_array_or_a_message_without_identifiers(tmp_path, syntax):
    whole, rng = (path := sample(tmp_path / "a.dcm", syntax)).read_bytes(), np.random.default_rng(0)
    messages = []
    for _ in range(50):
        damaged = np.frombuffer(whole, "uint8").copy()
        damaged[rng.integers(132, len(whole), 2)] = rng.integers(0, 256, 2)
        path.write_bytes(damaged.tobytes())
        with warnings.catch_warnings(action="ignore"):
            try:
                xvox.validate_voxeldata(xvox.open(path).compute())
            except (OSError, ValueError) as error:
                messages.append(str(error))
    assert 5 < len(messages) < 50
    assert all("a.dcm" in message for message in messages)
    assert not any(secret in str(messages) for secret in ["Quixote", *IDENTIFIERS.values()])
