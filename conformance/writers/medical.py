"""NIfTI and Analyze by nibabel, DICOM by pydicom, NRRD by pynrrd, MINC by h5py and SciPy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import nibabel
import nrrd
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from scipy.io import netcdf_file
from scipy.spatial.transform import Rotation

from conformance.writers import SPACING, VOXELS

Turn = Sequence[float]


def _directions(axes: str, turn: Turn = (0, 0, 0)) -> NDArray[np.float64]:
    """A row for each of ``axes``, as in "-x +y +z", turned by degrees about x, then y, then z."""
    rows = [float(f"{axis[0]}1") * np.eye(3)["xyz".index(axis[1])] for axis in axes.split()]
    turned: NDArray[np.float64] = Rotation.from_euler("xyz", turn, degrees=True).apply(rows)
    return turned.round(9) + 0.0  # Adding zero clears the sign of -0.0.


def _affine(axes: str, turn: Turn) -> NDArray[np.float64]:
    affine = np.eye(4)
    affine[:3, :3] = _directions(axes, turn).T * SPACING[::-1]
    return affine


def write_nifti(
    path: Path,
    label: str,
    sform: str | None = None,
    qform: str | None = None,
    turn: Turn = (0, 0, 0),
    volumes: int = 1,
    version: int = 1,
) -> None:
    values = VOXELS.T if volumes == 1 else np.stack([VOXELS.T] * volumes, axis=-1)
    kind: Any = {1: nibabel.Nifti1Image, 2: nibabel.Nifti2Image}[version]
    image = kind(values, None)
    image.header.set_zooms((*SPACING[::-1], 1.0)[: values.ndim])
    image.header.set_xyzt_units("mm", "sec")
    image.header["descrip"] = label
    if sform:
        image.set_sform(_affine(sform, turn), "scanner")
    if qform:
        image.set_qform(_affine(qform, turn), "scanner")
    nibabel.save(image, path)


def write_analyze(path: Path, label: str) -> None:
    image = nibabel.AnalyzeImage(VOXELS.T, None)
    image.header.set_zooms(SPACING[::-1])
    image.header["descrip"] = label
    image.to_filename(path)


def write_dicom(
    path: Path,
    label: str,
    axes: str | None = None,
    turn: Turn = (0, 0, 0),
    position: str = "HFS",
    series: bool = False,
) -> None:
    """``axes`` are those of the column and the row index. A series runs along their normal."""
    if series:
        path.mkdir()
    for number in range(len(VOXELS) if series else 1):
        dataset = _ct_slice(label, number)
        dataset.PatientPosition = position
        if axes:
            cosines = _directions(axes, turn)
            dataset.ImageOrientationPatient = cosines.ravel().tolist()
            place = np.cross(*cosines) * SPACING[0] * number
            dataset.ImagePositionPatient = place.round(6).tolist()
        dataset.save_as(path / f"{number}.dcm" if series else path, enforce_file_format=True)


def _ct_slice(label: str, number: int) -> pydicom.Dataset:
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.Modality = CTImageStorage, "CT"
    dataset.SOPInstanceUID = generate_uid(entropy_srcs=[label, str(number)])
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        setattr(dataset, keyword, generate_uid(entropy_srcs=[label, keyword]))
    dataset.SeriesDescription, dataset.InstanceNumber = label, number + 1
    dataset.SliceThickness, dataset.PixelSpacing = float(SPACING[0]), SPACING[1:].tolist()
    dataset.set_pixel_data(VOXELS[number], "MONOCHROME2", 16, generate_instance_uid=False)
    return dataset


def write_nrrd(
    path: Path,
    label: str,
    space: str | None = None,
    axes: str = "+x +y +z",
    turn: Turn = (0, 0, 0),
    vector: bool = False,
) -> None:
    values, directions = VOXELS.T, _affine(axes, turn)[:3, :3].T
    header: dict[str, object] = {"content": label, "kinds": ["vector"] * vector + ["domain"] * 3}
    if vector:
        values, directions = np.stack([values] * 3), np.vstack([np.full(3, np.nan), directions])
    if space:
        header |= {"space": space, "space directions": directions, "space origin": np.zeros(3)}
    nrrd.write(str(path), values, header)


def write_minc(
    path: Path, label: str, steps: Mapping[str, float], turn: Turn = (0, 0, 0), version: int = 2
) -> None:
    """``steps`` names the dimensions, slowest first. The containers' libraries write them."""
    dimensions = {
        name: {
            "step": np.float64(step),
            "start": np.float64(0),
            "direction_cosines": _directions(f"+{name[0]}", turn)[0],
            "spacing": b"regular__",
            "units": b"mm",
        }
        for name, step in steps.items()
    }
    {1: _write_netcdf, 2: _write_hdf5}[version](path, label, dimensions)


def _write_netcdf(path: Path, label: str, dimensions: Mapping[str, Mapping[str, object]]) -> None:
    with netcdf_file(path, "w") as file:
        file.history = label
        for (name, attributes), size in zip(dimensions.items(), VOXELS.shape, strict=True):
            file.createDimension(name, size)
            variable = file.createVariable(name, "i", ())
            variable[...] = 0
            for key, value in attributes.items():
                setattr(variable, key, value)
        file.createVariable("image", "f", tuple(dimensions))[:] = VOXELS
        file.createVariable("image-min", "d", ())[...] = VOXELS.min()
        file.createVariable("image-max", "d", ())[...] = VOXELS.max()


def _write_hdf5(path: Path, label: str, dimensions: Mapping[str, Mapping[str, object]]) -> None:
    with h5py.File(path, "w") as file:
        root = file.create_group("minc-2.0")
        root.attrs["history"] = np.bytes_(label)
        root.create_group("info")
        for (name, attributes), size in zip(dimensions.items(), VOXELS.shape, strict=True):
            variable = root.create_dataset(f"dimensions/{name}", data=np.int32(0))
            variable.attrs.update({key: np.asarray(value) for key, value in attributes.items()})
            variable.attrs["length"] = np.int32(size)
        image = root.create_dataset("image/0/image", data=VOXELS.astype("f4"))
        image.attrs["dimorder"] = np.bytes_(",".join(dimensions))
        root["image/0/image-min"], root["image/0/image-max"] = 0.0, float(VOXELS.max())
