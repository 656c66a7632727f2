"""The attributes that describe a DICOM image's values and acquisition."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pydicom import uid

import xvox
from support.dicom import enhanced, image, item, write, write_run
from support.volumes import affine, numbered
from xvox.model.meaning import is_intensities

VALUES = numbered((2, 6, 8), "int16")
RESCALED = {"RescaleSlope": 1, "RescaleIntercept": -1024}


def save_and_open(tmp_path, values=VALUES[0], **tags):
    return xvox.open(write(tmp_path / "a.dcm", image(values, **tags)))


@pytest.mark.parametrize(
    ("tags", "units"),
    [
        (RESCALED, "HU"),
        (RESCALED | {"RescaleType": "MGML"}, "mg/mL"),
        (RESCALED | {"RescaleType": "US"}, None),
        (RESCALED | {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, None),
        (RESCALED | {"Modality": "MR"}, None),
        ({"Modality": "PT", "Units": "BQML", "RescaleType": "US"}, "Bq/mL"),
        ({"Modality": "PT", "Units": "CNTS"}, "counts"),
        ({"Modality": "RTDOSE", "DoseUnits": "GY"}, "Gy"),
    ],
)
def test_units(tmp_path, tags, units):
    assert save_and_open(tmp_path, **tags).attrs.get("units") == units


def test_slices_in_different_units_have_none(tmp_path):
    each = lambda n, k: {"Units": ["BQML", "CNTS"][k]}  # noqa: E731
    assert "units" not in xvox.open(write_run(tmp_path, 1, 2, each, Modality="PT")).attrs


@pytest.mark.parametrize("kind", [uid.ParametricMapStorage, uid.EnhancedPETImageStorage])
def test_a_quantity_that_only_a_value_map_states(tmp_path, kind):
    mapping = {
        "RealWorldValueSlope": 0.25,
        "RealWorldValueIntercept": 1.0,
        "MeasurementUnitsCodeSequence": [item(CodeValue="Bq/ml")],
    }
    dataset = enhanced(VALUES, affine(), each=lambda n: {"RealWorldValueMappingSequence": mapping})
    dataset.SOPClassUID = kind
    da = xvox.open(write(tmp_path / "a", dataset))
    assert_allclose(da, VALUES / 4 + 1)
    assert da.units == "Bq/mL"


@pytest.mark.parametrize("syntax", [None, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize("slope", [1, -2, 0.337])
@pytest.mark.parametrize(
    "stated", [[("SS", -2000)], [("US", 63536)], [("SS", -2000), ("SS", -1990)]]
)
def test_the_padding_range_holds_exactly_the_padding(tmp_path, stated, slope, syntax):
    values = VALUES[0].copy()
    values[0], values[1], values[2] = -2000, -1990, -1989
    dataset = image(values, RescaleSlope=slope, RescaleIntercept=-1024)
    for tag, (vr, value) in enumerate(stated, start=0x00280120):
        dataset.add_new(tag, vr, value)
    da = xvox.open(write(tmp_path / "a", dataset, syntax))
    low, high = da.attrs["padding_range"]
    held = da.values[0].astype(float)
    assert (
        np.flatnonzero(((low <= held) & (held <= high)).any(axis=1)).tolist()
        == [0, 1][: len(stated)]
    )
    assert_allclose(held, values * slope - 1024, rtol=1e-6)


def test_float_padding(tmp_path):
    padding = {"FloatPixelPaddingValue": -8.5, "FloatPixelPaddingRangeLimit": -9.5}
    values = VALUES[0].astype("float32")
    da = save_and_open(tmp_path, values, PixelData=None, FloatPixelData=values.tobytes(), **padding)
    assert da.attrs["padding_range"] == [-9.5, -8.5]


@pytest.mark.parametrize("modality", ["CT", "MR", "PT", "RTDOSE", "OT", "SEG"])
def test_only_measured_values_are_marked_as_intensities(tmp_path, modality):
    assert is_intensities(save_and_open(tmp_path, Modality=modality)) == (
        modality not in ("OT", "SEG")
    )


def sidecar(da, tmp_path):
    da.vox.save(tmp_path / "a.nii")
    return json.loads((tmp_path / "a.json").read_text())


def test_bids_keys_of_an_mr_image(tmp_path):
    same = {
        "Manufacturer": "Acme",
        "MagneticFieldStrength": 3,
        "FlipAngle": 9,
        "MRAcquisitionType": "3D",
    }
    times = {"EchoTime": 2.3, "InversionTime": 900, "RepetitionTime": 2300}
    private = {"StationName": "MRC35", "DeviceSerialNumber": "S4471", "AcquisitionDate": "20190725"}
    tags = same | times | private | {"ManufacturerModelName": "Big One", "Modality": "MR"}
    keys = sidecar(save_and_open(tmp_path, **tags), tmp_path)
    expected = same | {key: pytest.approx(ms / 1000) for key, ms in times.items()}
    assert {key: keys[key] for key in expected} == expected
    assert keys["ManufacturersModelName"] == "Big One"
    assert not any(secret in str(keys) for secret in (*private.values(), "Nowhere", "1.2.3"))


def test_settings_that_vary_are_coordinates_and_follow_a_selection(tmp_path):
    each = lambda n, k: {"EchoTime": [10, 30][n // 2], "FlipAngle": [5, 20][n % 2]}  # noqa: E731
    da = xvox.open(write_run(tmp_path / "run", 4, 2, each))
    assert not {"echo_time", "flip_angle"} & set(da.attrs)
    keys = sidecar(da.isel(echo=1, volume=0), tmp_path)
    assert (keys["EchoTime"], keys["FlipAngle"]) == (0.03, 5)


def test_the_repetition_time_of_a_line_is_not_that_of_the_volumes(tmp_path):
    each = lambda n, k: {"AcquisitionTime": f"1200{10 * n:02}"}  # noqa: E731
    run = write_run(tmp_path / "run", 3, 2, each, RepetitionTime=4, ScanningSequence="GR")
    keys = sidecar(xvox.open(run), tmp_path)
    assert (keys["RepetitionTime"], keys["RepetitionTimeExcitation"]) == (10, 0.004)


def test_bids_keys_of_a_pet_image(tmp_path):
    tracer = item(Radiopharmaceutical="FDG", RadionuclideTotalDose=370e6)
    tags = {"Units": "BQML", "DecayCorrection": "NONE", "ActualFrameDuration": 90000}
    da = save_and_open(
        tmp_path, Modality="PT", RadiopharmaceuticalInformationSequence=[tracer], **tags
    )
    expected = {
        "TracerName": "FDG",
        "InjectedRadioactivity": 370,
        "InjectedRadioactivityUnits": "MBq",
    }
    assert (
        sidecar(da, tmp_path).items()
        >= (expected | {"ImageDecayCorrected": False, "Units": "Bq/mL"}).items()
    )
    assert da.frame_duration == 90


def test_contrasts_are_named_by_the_words_that_differ(tmp_path):
    each = lambda n, k: {"ImageType": ["ORIGINAL", "PRIMARY", "MP"[n], "ND"]}  # noqa: E731
    assert xvox.open(write_run(tmp_path, 2, 2, each)).image_type.values.tolist() == ["M", "P"]
