"""The positions and values of the voxels of a DICOM series."""

import contextlib
import pickle

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import dcmread, dcmwrite, uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import apply_voi_lut, convert_color_space

import xvox
from support.dicom import (
    add_private,
    csa_header,
    decimals,
    enhanced,
    geometry,
    image,
    item,
    write,
    write_series,
)
from support.volumes import OBLIQUE, affine, dense_world, numbered, world_of
from xvox.multiscale.dask_array import get_stored_window

VALUES = numbered((5, 6, 8), "int16")
PLAIN = affine()
TURNED = affine(degrees=(20, -10, 8))


def assert_holds(da, values=VALUES, matrix=PLAIN, atol=1e-5):
    xvox.validate_voxeldata(da)
    assert_array_equal(da, values)
    assert_allclose(world_of(da), dense_world(values.shape[-3:], matrix), atol=atol, rtol=0)


def open_with_warning(source, match, **options):
    with pytest.warns(xvox.XvoxWarning, match=match):
        return xvox.open(source, **options)


def test_spacing_is_rows_first_and_positions_are_lps_centres(tmp_path):
    values = np.zeros((6, 8), "uint16")
    values[2, 5] = 99
    da = xvox.open(write(tmp_path / "a", image(values, (10, 20, 30), spacing=(2, 1))))
    assert da.sel(x=-15, y=-24, z=30).values.item() == 99
    assert da.vox.affine.units == "mm"


def test_the_reader_agrees_with_simpleitk_and_highdicom(tmp_path):
    write_series(tmp_path, VALUES, TURNED, RescaleSlope=2, RescaleIntercept=-1024)
    da = xvox.open(tmp_path)
    theirs = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    assert_array_equal(da, sitk.GetArrayFromImage(theirs))
    point = theirs.TransformIndexToPhysicalPoint((7, 2, 4))
    assert_allclose(world_of(da[4, 2, 7])[::-1] * [-1, -1, 1], point, atol=1e-4)
    volume = highdicom.get_volume_from_series(list(map(dcmread, tmp_path.iterdir())))
    index = np.argwhere(volume.array == da[4, 2, 7].values)
    assert_allclose(volume.map_indices_to_reference(index)[0], point, atol=1e-4)


@settings(max_examples=15)
@given(st.tuples(*[st.integers(-180, 180)] * 3), st.floats(-1, 1), st.permutations(range(4)))
def test_any_turn_tilt_and_order_of_frames(tmp_path_factory, degrees, shear, order):
    matrix, path = affine(degrees=degrees, shear=shear), tmp_path_factory.getbasetemp() / "any.dcm"
    assert_holds(xvox.open(write(path, enhanced(VALUES[order], matrix, order))), VALUES[:4], matrix)


@pytest.mark.parametrize("step", [7, -2])
def test_positions_win_over_names_numbers_and_stated_steps(tmp_path, step):
    values, order = numbered((12, 6, 8), "int16"), np.random.default_rng(0).permutation(12)
    write_series(tmp_path, values[order], PLAIN, order, SliceThickness=3, SpacingBetweenSlices=step)
    assert_holds(xvox.open(tmp_path), values)


def test_gantry_tilt_is_a_shear(tmp_path):
    cos, sin = np.cos(np.radians(20)), np.sin(np.radians(20))
    for k in range(28):
        write(tmp_path / f"{k}", image(VALUES[0], (0, 0, 2 * k), (1, 0, 0, 0, cos, -sin)))
    assert_allclose(world_of(xvox.open(tmp_path)[27, 4, 0]), (54 - 2 * sin, -2 * cos, 0), atol=1e-6)


def test_rounded_positions_are_still_even(tmp_path):
    for k in range(30):
        write(tmp_path / f"{k}", image(VALUES[0], (0, 0, round(0.625 * k, 2))))
    assert_allclose(xvox.open(tmp_path).z[:, 0, 0], 0.625 * np.arange(30), atol=0.01)


@pytest.mark.parametrize("shear", [0, 0.3])
@pytest.mark.parametrize("step", [0.625, 1.37, 6.5])
@pytest.mark.parametrize("degrees", [(0, 0, 0), (20, -10, 8)])
def test_positions_of_one_decimal_give_the_grid_they_came_from(tmp_path, degrees, step, shear):
    matrix = affine((step, 0.5, 1.25), (3.33, -7.77, 1.01), degrees, shear)
    for k in range(23):
        position, *others = geometry(matrix, k)
        write(tmp_path / f"{k}", image(VALUES[0], np.round(position, 1), *others))
    da = xvox.open(tmp_path)
    assert_allclose(world_of(da), dense_world((23, 6, 8), matrix), atol=0.06, rtol=0)
    along_k, *in_plane = np.asarray(da.vox.affine.voxel_to_world)[:3, :3].T
    assert np.allclose(in_plane @ along_k, 0, atol=1e-6) == (not shear)


@pytest.mark.parametrize("zs", [[0, 2, 4.2, 6, 8], [0, 2, 4, 6, 8.1, 10.2, 12.3], [0, 2, 4.07, 6]])
def test_more_than_the_last_digit_explains_is_uneven(tmp_path, zs):
    for z in zs:
        write(tmp_path / f"{z}", image(VALUES[0], (0, 0, z)))
    assert_allclose(open_with_warning(tmp_path, "unevenly").z[:, 0, 0, 0], zs)


def ramp(folder, ks):
    """Each slice holds its own k, so that a resampled one shows where it came from."""
    values = np.broadcast_to(np.rint(100 * np.reshape(ks, (-1, 1, 1))), (len(ks), 6, 8))
    return write_series(folder, values.astype("int16"), OBLIQUE, ks)


IRREGULAR = [
    ([0, 1, 3, 4, 5], r"1 of its 6 slices is missing.*k = 2\.", "k"),
    ([0, 3, 4, 5, 7], r"3 of its 8 slices are missing.*k = 1, 2, 6\.", "k"),
    ([0, 1, 2.5, 3.2, 6], "unevenly spaced", "pose"),
    ([0, 1, 2, 3.05, 4.05], "unevenly spaced", "pose"),
    ([0, 1, 2, 3, 5, 7, 9], "unevenly spaced", "pose"),
]


@pytest.mark.parametrize(("ks", "message", "dim"), IRREGULAR)
def test_gaps_and_uneven_steps_open_exactly_and_resample(tmp_path, ks, message, dim):
    da = pickle.loads(pickle.dumps(open_with_warning(ramp(tmp_path, ks), message)))
    xvox.validate_voxeldata(da)
    assert da[dim].values.tolist() == (ks if dim == "k" else list(range(len(ks))))
    expected = (
        dense_world((1, 6, 8), OBLIQUE) + np.multiply.outer(ks, OBLIQUE[:3, 0])[:, None, None]
    )
    assert_allclose(world_of(da).reshape(expected.shape), expected, atol=1e-5)
    even = da.astype(float).vox.resample()
    true_k = ((world_of(even) - OBLIQUE[:3, 3]) @ np.linalg.inv(OBLIQUE[:3, :3]).T)[..., 0]
    assert even.sizes["k"] >= len(ks)
    assert_allclose(even, 100 * true_k.clip(0, ks[-1]), atol=0.01)


def slices(da, **options):
    options = {"mode": "mip", "size": (32, 32), "annotations": False} | options
    with contextlib.closing(da.vox.render(**options)) as view:
        return view.snapshot()[..., 0].astype(int)


@pytest.mark.slow
@pytest.mark.parametrize(("ks", "message", "dim"), IRREGULAR[1:3])
def test_gaps_and_uneven_steps_render_as_the_whole_series_does(tmp_path, gpu, ks, message, dim):
    da, whole = (
        open_with_warning(ramp(tmp_path / "a", ks), message),
        ramp(tmp_path / "b", range(ks[-1] + 1)),
    )
    camera = xvox.Camera((0, 60, 8), (0, 10, 8), (1, 0, 0), height=24)
    ours, truth = (
        slices(array, window=(350, 700), camera=camera) for array in (da, xvox.open(whole))
    )
    both = (ours > 0) & (truth > 0)
    assert both.sum() > 0.85 * (truth > 0).sum() > 100
    assert np.median(np.abs(ours - truth)[both]) <= 2


def test_slices_off_one_line_keep_their_places(tmp_path):
    for k, x in enumerate([0, 0, 3, 0]):
        write(tmp_path / f"{k}", image(VALUES[k], (x, 0, 2 * k)))
    assert open_with_warning(tmp_path, "off one line").x[:, 0, 0, 0].values.tolist() == [
        0,
        0,
        -3,
        0,
    ]


@pytest.mark.parametrize(
    ("dtype", "bits", "slopes", "intercept", "result"),
    [
        ("uint16", 16, [1] * 5, 0, "uint16"),
        ("uint16", 12, [1] * 5, -1024, "int16"),
        ("uint16", 16, [1, 2, 3, -4, 1], -1024, "int32"),
        ("int16", 16, [1] + [0.337] * 4, 0, "float32"),
        ("uint32", 32, [0.337] * 5, 0.5, "float64"),
    ],
)
def test_each_slice_has_its_own_rescale(tmp_path, dtype, bits, slopes, intercept, result):
    values = VALUES.astype(dtype)
    values[:, 0, 0] = min(2**bits - 1, np.iinfo(dtype).max)
    each = lambda n: {"RescaleSlope": slopes[n], "RescaleIntercept": intercept}  # noqa: E731
    da = xvox.open(write_series(tmp_path, values, PLAIN, each=each, BitsStored=bits))
    assert da.dtype == da.values.dtype == result
    assert_allclose(da, values * np.reshape(slopes, (5, 1, 1)) + intercept, rtol=1e-7)


def test_monochrome1_keeps_its_values_and_is_shown_inverted(tmp_path, gpu):
    inverted, usual = (
        xvox.open(write_series(tmp_path / kind, VALUES, PLAIN, PhotometricInterpretation=kind))
        for kind in ("MONOCHROME1", "MONOCHROME2")
    )
    assert_array_equal(inverted, VALUES)
    light, dark = (slices(array)[12:20, 15] for array in (inverted, usual))
    assert np.ptp(dark) > 50
    assert_allclose(light + dark, 255, atol=2)


@pytest.mark.parametrize("function", [None, "LINEAR", "LINEAR_EXACT"])
def test_the_window_is_the_first_one_and_acts_on_rescaled_values(tmp_path, function):
    tags = {"WindowCenter": [-80, 400], "WindowWidth": [11, 2000], "VOILUTFunction": function}
    dataset = image(VALUES[0].astype("uint16"), RescaleSlope=1, RescaleIntercept=-100, **tags)
    da = xvox.open(write(tmp_path / "a.dcm", dataset))
    window, theirs = get_stored_window(da.data), apply_voi_lut(da.values, dataset)
    ours = da.vox.window(window.center, window.width)
    assert_allclose(ours, (theirs - theirs.min()) / np.ptp(theirs), atol=1e-6)


def test_enhanced_frames_have_their_own_rescale_and_time(tmp_path):
    def each(n):
        return {
            "PixelValueTransformationSequence": {"RescaleSlope": n + 1, "RescaleIntercept": 0},
            "CardiacSynchronizationSequence": {"NominalCardiacTriggerDelayTime": [50, 10][n % 2]},
        }

    da = xvox.open(write(tmp_path / "a", enhanced(VALUES[:4], OBLIQUE, [0, 0, 1, 1], each)))
    scaled = VALUES[:4] * np.arange(1, 5)[:, None, None]
    assert_holds(da, scaled[[[1, 3], [0, 2]]], OBLIQUE)
    assert da.time.values.tolist() == [0.01, 0.05]


@pytest.mark.parametrize("step", [4, -4])
def test_in_nuclear_medicine_the_sign_of_the_step_is_the_direction(tmp_path, step):
    detector = item(ImagePositionPatient=[1, 2, 3], ImageOrientationPatient=[1, 0, 0, 0, 1, 0])
    tags = {"DetectorInformationSequence": [detector], "SpacingBetweenSlices": step}
    kind = ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"]
    dataset = image(VALUES, None, None, Modality="NM", ImageType=kind, **tags)
    da = xvox.open(write(tmp_path / "a", dataset))
    assert da.sel(z=3 + 4 * step, y=-2.5, x=-3.5).values.item() == VALUES[4, 1, 2]


@pytest.mark.parametrize("first", [0, 30])
@pytest.mark.parametrize("step", [3, -3])
def test_a_dose_grid(tmp_path, first, step):
    tags = {"DoseGridScaling": 1e-3, "GridFrameOffsetVector": [first + step * k for k in range(5)]}
    da = xvox.open(write(tmp_path / "a", image(VALUES.astype("uint32"), (0, 0, 30), **tags)))
    assert da.sel(z=30 + 4 * step, y=-0.5, x=-2.5).values.item() == VALUES[4, 1, 2] * 1e-3


def test_frames_with_one_position_and_no_direction_say_so(tmp_path):
    da = open_with_warning(
        write(tmp_path / "a", image(VALUES, SpacingBetweenSlices=2)), "are assumed"
    )
    assert [finding.code for finding in da.vox.validate_orientation().warnings] == [
        "orientation-assumed"
    ]


def mosaic(sense):
    frame = np.concatenate([VALUES, np.zeros((4, 6, 8), "int16")]).reshape(3, 3, 6, 8)
    corner = TURNED @ affine((1, 1, 1), (0, -6, -8))
    tags = {"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"], "SpacingBetweenSlices": 2}
    dataset = image(frame.swapaxes(1, 2).reshape(18, 24), *geometry(corner, 0), **tags)
    normal = np.round(sense * TURNED[2::-1, 0] * [-0.5, -0.5, 0.5], 8)
    private = csa_header(NumberOfImagesInMosaic=(b"US", [5]), SliceNormalVector=(b"FD", normal))
    dataset.private_block(0x29, "SOMEONE ELSE", create=True).add_new(0x10, "OB", b"no")
    dataset.private_block(0x29, "SIEMENS CSA HEADER", create=True).add_new(0x10, "OB", private)
    return dataset


@pytest.mark.parametrize("sense", [1, -1])
def test_a_mosaic_is_unpacked(tmp_path, sense):
    da = xvox.open(write(tmp_path / "a", mosaic(sense)))
    assert_holds(da, VALUES, TURNED @ np.diag([sense, 1, 1, 1]))


def test_a_mosaic_without_its_private_header_is_refused(tmp_path):
    (dataset := mosaic(1)).remove_private_tags()
    with pytest.raises(ValueError, match="mosaic, but lacks the Siemens CSA header"):
        xvox.open(write(tmp_path / "a", dataset))


def grid():
    """Five tiles in two rows of three, from the top slice down."""
    frame = np.concatenate([VALUES[::-1], np.zeros((1, 6, 8), "int16")]).reshape(2, 3, 6, 8)
    tags = {"ImageType": ["ORIGINAL", "PRIMARY", "M", "VFRAME"], "RepetitionTime": 1000}
    dataset = image(frame.swapaxes(1, 2).reshape(12, 24), None, *geometry(TURNED, 0)[1:], **tags)
    tiles = [
        item(ImagePositionPatient=decimals(geometry(TURNED, k)[0]), AcquisitionTime=f"120000.{k}")
        for k in range(5)
    ]
    return add_private(dataset, (0x65, "Image Private Header", 0x51, "SQ", tiles[::-1]))


@pytest.mark.parametrize("syntax", [None, uid.ImplicitVRLittleEndian])
def test_a_united_imaging_grid_is_unpacked(tmp_path, syntax):
    da = xvox.open(write(tmp_path / "a", grid(), syntax))
    assert_holds(da, VALUES, TURNED)
    assert_allclose(da.slice_time, 0.1 * np.arange(5))


def test_a_grid_without_its_private_sequence_is_refused(tmp_path):
    (dataset := grid()).remove_private_tags()
    with pytest.raises(ValueError, match="United Imaging grid, but lacks"):
        xvox.open(write(tmp_path / "a", dataset))


def test_an_ultrasound_volume_lies_in_its_own_frame_without_anatomy(tmp_path):
    values = numbered((2, 2, 3, 6, 8), "uint8")
    frames = [
        item(
            PlanePositionVolumeSequence=[item(ImagePositionVolume=[1, 2, 3 + 0.7 * k])],
            TemporalPositionSequence=[item(TemporalPositionTimeOffset=0.05 * time)],
            ImageDataTypeSequence=[item(DataType=["TISSUE_INTENSITY", "FLOW_POWER"][kind])],
        )
        for kind, time, k in np.ndindex(2, 2, 3)
    ]
    shared = item(PlaneOrientationVolumeSequence=[item(ImageOrientationVolume=[1, 0, 0, 0, 1, 0])])
    groups = {
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": frames,
    }
    da = xvox.open(write(tmp_path / "a", image(values.reshape(12, 6, 8), None, None, **groups)))
    assert_holds(da, values, affine((0.7, 0.5, 1.25), (3, 2, 1)))
    assert (da.vox.orientation, da.vox.affine.units, da.time[1]) == ({}, "mm", 0.05)
    assert da.image_type.values.tolist() == ["TISSUE_INTENSITY", "FLOW_POWER"]


def test_an_estimated_position_of_the_patient_is_a_doubt(tmp_path):
    path = write(tmp_path / "a", enhanced(VALUES, PLAIN, PatientFrameOfReferenceSource="ESTIMATED"))
    assert xvox.validate_orientation(path).to_dict()["warnings"] == ["orientation-assumed"]


def test_an_ultrasound_region_gives_the_spacing(tmp_path):
    units = {"PhysicalUnitsXDirection": 3, "PhysicalUnitsYDirection": 3}
    regions = [
        item(RegionSpatialFormat=kind, PhysicalDeltaX=0.02 * kind, PhysicalDeltaY=0.03, **units)
        for kind in (1, 3)
    ]
    tags = {"SequenceOfUltrasoundRegions": regions, "SpacingBetweenSlices": 0.5}
    da = open_with_warning(
        write(tmp_path / "a", image(VALUES, None, None, None, **tags)), "anatomy are unknown"
    )
    assert_holds(da, VALUES, np.diag([0.5, 0.3, 0.2, 1]))


@pytest.mark.parametrize(
    ("part", "k", "j", "codes"),
    [
        ("HEAD", "caudal-to-rostral", "ventral-to-dorsal", []),
        ("ABDOMEN", "caudal-to-cranial", "ventral-to-dorsal", []),
        ("STIFLE", "distal-to-proximal", None, []),
        (None, "caudal-to-cranial", "ventral-to-dorsal", ["orientation-assumed"]),
    ],
)
def test_a_quadruped_gets_no_human_terms(tmp_path, part, k, j, codes):
    dataset = image(VALUES[0], AnatomicalOrientationType="QUADRUPED", BodyPartExamined=part)
    da = xvox.open(path := write(tmp_path / "a", dataset))
    assert list(map(da.vox.orientation.get, "kji")) == [k, j, "right-to-left"]
    for report in (da.vox.validate_orientation(), xvox.validate_orientation(path)):
        assert report.to_dict()["warnings"] == codes


def test_a_secondary_capture_with_positions_is_placed(tmp_path):
    write_series(tmp_path, VALUES, PLAIN, SOPClassUID=uid.SecondaryCaptureImageStorage)
    assert_holds(xvox.open(tmp_path))


def test_without_positions_nothing_is_invented(tmp_path):
    for k in range(5):
        write(tmp_path / f"{9 - k}", image(VALUES[k], None, None, None, InstanceNumber=k))
    da = open_with_warning(tmp_path, "position and anatomy are unknown")
    assert_array_equal(da, VALUES)
    assert (da.vox.orientation, da.vox.affine.units) == ({}, None)
    report = xvox.validate_orientation(tmp_path).to_dict()
    assert (report["axes"], report["warnings"]) == ({}, ["no-iop", "orientation-absent"])


def test_the_frames_of_a_film_are_times(tmp_path):
    da = open_with_warning(
        write(tmp_path / "a", image(VALUES, None, None, FrameTime=40)), "unknown"
    )
    assert_array_equal(da.isel(k=0), VALUES)
    assert_allclose(da.time, 0.04 * np.arange(5))


def test_orientation_is_reported_from_a_header_without_pixels(tmp_path):
    path = write(tmp_path / "a.dcm", image(VALUES[0], None, (0, -1, 0, 1, 0, 0), PixelData=None))
    terms = ["posterior-to-anterior", "right-to-left", "inferior-to-superior"]
    assert xvox.validate_orientation(path).axes == dict(zip("xyz", terms, strict=True))


COLORS = np.random.default_rng(0).integers(0, 256, (5, 6, 8, 3), dtype="uint8")


@pytest.mark.parametrize("planar", [0, 1])
@pytest.mark.parametrize("kind", ["RGB", "YBR_FULL"])
def test_colours_open_as_rgb(tmp_path, kind, planar):
    stored = convert_color_space(COLORS, "RGB", kind)
    tags = {"PhotometricInterpretation": kind, "PlanarConfiguration": planar}
    data = (np.moveaxis(stored, -1, 1) if planar else stored).tobytes()
    dataset = enhanced(stored, PLAIN, SamplesPerPixel=3, PixelData=data, **tags)
    da = xvox.open(write(tmp_path / "a", dataset))
    assert da.channel.values.tolist() == ["R", "G", "B"]
    assert_allclose(da[1:, 3, ::2].astype(int), np.moveaxis(COLORS, -1, 0)[1:, 3, ::2], atol=1)


@pytest.mark.parametrize(("bits", "dtype"), [(8, "uint8"), (16, "uint16"), (8, "uint16")])
def test_a_palette_is_applied(tmp_path, bits, dtype):
    table = np.random.default_rng(0).integers(0, 2**bits, (3, 256), dtype=dtype)
    dataset = enhanced(VALUES.astype("uint8"), PLAIN, PhotometricInterpretation="PALETTE COLOR")
    for color, entries in zip(("Red", "Green", "Blue"), table, strict=True):
        dataset.add_new(f"{color}PaletteColorLookupTableDescriptor", "US", [256, 0, bits])
        dataset.add_new(f"{color}PaletteColorLookupTableData", "OW", entries.tobytes())
    assert_holds(xvox.open(write(tmp_path / "a", dataset)), table[:, VALUES])


def test_a_modality_table_is_applied(tmp_path):
    table, entry = np.arange(256, dtype="uint16") ** 2, item()
    entry.add_new("LUTDescriptor", "US", [256, 0, 16])
    entry.add_new("LUTData", "OW", table.tobytes())
    dataset = enhanced(VALUES.astype("uint8"), PLAIN, ModalityLUTSequence=[entry])
    assert_holds(xvox.open(write(tmp_path / "a", dataset)), table[VALUES])


def test_floats_and_single_bits(tmp_path):
    floats, mask = VALUES.astype("float32") / 7, (VALUES[:, :5, :7] % 3 == 0).astype("uint8")
    dataset = enhanced(floats, PLAIN, PixelData=None, FloatPixelData=floats.tobytes())
    assert_holds(xvox.open(write(tmp_path / "a", dataset)), floats)
    packed = np.packbits(mask, bitorder="little").tobytes()
    dataset = enhanced(mask, PLAIN, PixelData=packed, BitsAllocated=1, BitsStored=1)
    assert_holds(xvox.open(write(tmp_path / "b", dataset)), mask)


@pytest.mark.parametrize(
    "syntax",
    [
        *(uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian),
        *(uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless),
    ],
)
def test_signed_values_of_12_bits_in_each_syntax(tmp_path, syntax, server):
    values = numbered((3, 32, 40), "int16") - 2000
    low_bits = (values & 0xFFF).astype("<u2" if syntax.is_little_endian else ">u2")
    dataset = enhanced(low_bits, PLAIN, BitsStored=12, PixelRepresentation=1)
    if syntax == uid.JPEG2000Lossless:
        dataset = enhanced(values, PLAIN, BitsStored=12)
        frames = [encode_with_gdcm(frame & 0xFFF, tmp_path / "a.dcm", syntax) for frame in values]
        dataset.PixelData = encapsulate(frames)
    elif syntax.is_compressed:
        dataset.compress(syntax, values)
    path = write(tmp_path / "a.dcm", dataset, syntax)
    for source in (path, f"{server.url}/a.dcm"):
        assert_holds(xvox.open(source), values)


def encode_with_gdcm(values, path, syntax):
    """Compress the values as unsigned 12-bit numbers."""
    import gdcm

    reader, change, writer = (
        gdcm.ImageReader(),
        gdcm.ImageChangeTransferSyntax(),
        gdcm.ImageWriter(),
    )
    reader.SetFileName(str(write(path, image(values.astype("uint16"), BitsStored=12))))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str(syntax))))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    return next(generate_frames(dcmread(path).PixelData, number_of_frames=1))


@pytest.mark.parametrize(("fragments", "table"), [(1, False), (1, True), (3, True), (3, False)])
def test_lossy_jpeg_however_its_frames_are_split(tmp_path, fragments, table):
    frames, truth = [], []
    for colors in COLORS:
        Image.fromarray(colors).save(tmp_path / "a.jpg", subsampling=1)
        frames.append((tmp_path / "a.jpg").read_bytes())
        with Image.open(tmp_path / "a.jpg") as picture:
            truth.append(np.array(picture))
    tags = {"SamplesPerPixel": 3, "PhotometricInterpretation": "YBR_FULL_422"}
    data = encapsulate(frames, fragments, table)
    dataset = enhanced(COLORS, PLAIN, PixelData=data, PlanarConfiguration=0, **tags)
    da = xvox.open(write(tmp_path / "a.dcm", dataset, uid.JPEGBaseline8Bit))
    assert_allclose(da.astype(int), np.moveaxis(truth, -1, 0), atol=1)


def test_jpeg_2000_in_a_jp2_wrapper():
    path = get_testdata_file("GDCMJ2K_TextGBR.dcm")
    da = open_with_warning(path, "unknown")
    assert_array_equal(np.moveaxis(da.values[:, 0], 0, -1), dcmread(path).pixel_array)


@pytest.mark.parametrize("implicit", [True, False])
def test_a_file_without_preamble_name_or_meta_information(tmp_path, implicit):
    dataset = enhanced(VALUES, PLAIN)
    del dataset.file_meta
    dcmwrite(tmp_path / "IM1", dataset, implicit_vr=implicit, little_endian=True)
    assert b"DICM" not in (tmp_path / "IM1").read_bytes()
    assert_holds(xvox.open(tmp_path / "IM1"))
    assert_holds(xvox.open(tmp_path))
