"""List the formats that xvox knows, and recognise a source's format by its name or content.

Every opening imports this module, so it loads no format's library. Readers and writers are named
as strings, and imported on first use.
"""

import codecs
import contextlib
import importlib
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from xvox.containers.compression import decompress_start
from xvox.containers.hdf5 import HDF5_MAGIC, has_group
from xvox.formats.base import Reader
from xvox.orientation.report import OrientationReport
from xvox.storage.location import MAX_METADATA_BYTES, ZIP_ENDINGS, Location
from xvox.storage.staging import find_leftovers
from xvox.storage.target import Target

if TYPE_CHECKING:
    from xvox.formats.writing import SaveOptions

AUTC_PATTERN = "bf*part*.dat"
# The path to the voxels from a reconstruction, from `pdata`, from a scan and from a study.
BRUKER_PATTERNS = ("2dseq", "[0-9]*/2dseq", "pdata/*/2dseq", "[0-9]*/pdata/*/2dseq")
ECHOFRAME_PARAMETERS = "ScanParameters.mat"
FDF_PATTERN = "[!.]*.[fF][dD][fF]"  # macOS leaves a hidden ._ file beside each one.
IMARIS_INFO = "DataSetInfo"
MGH_TYPES = {0: "u1", 1: ">i4", 3: ">f4", 4: ">i2", 10: ">u2"}
MINC2_ROOT = "minc-2.0"
NETCDF_MAGICS = (b"CDF\x01", b"CDF\x02")
TIFF_PATTERNS = ("[!.]*.[tT][iI][fF]", "[!.]*.[tT][iI][fF][fF]")

_TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SNIFFED_BYTES = 4096
_ANALYZE_HEADER_SIZES = ((348).to_bytes(4, "little"), (348).to_bytes(4, "big"))
_TIFF_DESCRIPTION_TAG = 270
# By TIFF version: where the first directory's offset is, and the types of a count and an offset.
_TIFF_LAYOUTS = {42: (4, "H", "I"), 43: (8, "Q", "Q")}
_TIFF_TAGS_SEARCHED = 24  # Tags are sorted, and few come before the description.


class UnknownFormatError(ValueError):
    pass


@dataclass(frozen=True)
class FormatSniffer:
    """Recognise a format by content. ``file`` also gets the first 4 KiB of the file.

    ``members`` is for a format that is opened by its folder. Given a folder and the names of its
    files, it returns the names that belong to the format.
    """

    file: Callable[[Location, bytes], bool] = lambda location, start: False
    folder: Callable[[Location], bool] = lambda location: False
    members: Callable[[Location, list[str]], list[str]] = lambda folder, names: []


@dataclass(frozen=True)
class Writer:
    """How a format is saved. ``module`` defines ``write``, as ``formats/writing.py`` describes.

    A target with one of the ``endings`` is saved in this format by default. ``options`` names the
    format's own arguments of ``save``, besides ``version``. ``zip_versions`` are the versions that
    can be saved as one zip file.
    """

    module: str
    endings: tuple[str, ...] = ()
    is_file: bool = False
    options: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    zip_versions: tuple[str, ...] = ()
    holds_poses: bool = False

    def write(self, array: xr.DataArray, target: Target, options: "SaveOptions") -> None:
        _import(self.module).write(array, target, options)


@dataclass(frozen=True)
class Format:
    """Everything that xvox knows of one format. Modules are named relative to ``xvox.formats``.

    ``endings`` are in lower case, without ".gz". ``trusts_ending`` is True if a search of folders
    may take every file with one of those endings for a whole image.

    The module ``reader`` defines ``READER``. A format names a separate ``checker`` module for
    ``check_orientation`` if importing its reader takes longer than the check.
    """

    name: str
    endings: tuple[str, ...]
    sniffer: FormatSniffer
    reader: str
    writer: Writer | None = None
    checker: str | None = None
    trusts_ending: bool = False

    def load_reader(self) -> Reader:
        reader: Reader = _import(self.reader).READER
        return reader

    def check_orientation(self, location: Location, image: str | None) -> OrientationReport:
        checker = _import(self.checker) if self.checker else self.load_reader()
        report: OrientationReport = checker.check_orientation(location, image)
        return report


def _import(module: str) -> Any:
    return importlib.import_module(f"xvox.formats.{module}")


def sniff_magic(magic: bytes) -> Callable[[Location, bytes], bool]:
    """Return a sniffer for a signature at the start of a file, or after an editor's BOM."""
    return lambda location, start: start.removeprefix(codecs.BOM_UTF8).startswith(magic)


def _is_nifti(location: Location, start: bytes) -> bool:
    start = decompress_start(start)
    return start[344:348] in (b"n+1\0", b"ni1\0") or start[4:8] in (b"n+2\0", b"ni2\0")


def _is_analyze(location: Location, start: bytes) -> bool:
    """Analyze has no signature, so go by the name and the header's size field."""
    is_header = location.name.lower().removesuffix(".gz").endswith(".hdr")
    has_size = decompress_start(start)[:4] in _ANALYZE_HEADER_SIZES
    return is_header and has_size and not _is_nifti(location, start)


def _is_ome_zarr(folder: Location) -> bool:
    return folder.has("zarr.json", ".zattrs", ".zgroup", ".zarray") and not _is_voxeldata(folder)


def _is_voxeldata(folder: Location) -> bool:
    """Two of the coordinate arrays k, j and i are enough, since one may have been lost."""
    return sum(folder.has(f"{dim}/zarr.json", f"{dim}/.zarray") for dim in "kji") > 1


def holds_bricks(folder: Location) -> bool:
    """Tell Kiln's header volume.json from the sidecar of a volume.nii, which has the same name."""
    try:
        header = folder.child("volume.json").read_json()
    except (OSError, ValueError):
        return not folder.has("volume.[nN][iI][iI]*")
    if isinstance(header, dict):
        return "levels" in header or "brickSize" in header
    return header is not None


def _list_bricks_members(folder: Location, names: list[str]) -> list[str]:
    return ["volume.json"] if "volume.json" in names and holds_bricks(folder) else []


def _is_minc(location: Location, start: bytes) -> bool:
    if not (start := decompress_start(start)).startswith(HDF5_MAGIC):
        return start.startswith(NETCDF_MAGICS)
    # Other formats use HDF5 too. The root group's name is near the start unless an edit moved it.
    return MINC2_ROOT.encode() in start or has_group(location, MINC2_ROOT)


def _is_mgh(location: Location, start: bytes) -> bool:
    """MGH has no signature, so go by its version, sizes, type and flag for a valid geometry."""
    header = decompress_start(start).ljust(30)
    version, *sizes, code, _, is_placed = struct.unpack_from(">7ih", header)
    has_sizes = all(0 < size <= 2**24 for size in sizes)
    return bool(version & 0xFF0000FF == 1 and has_sizes and code in MGH_TYPES and is_placed == 1)


def _is_metaimage(location: Location, start: bytes) -> bool:
    return all(re.search(line, start) for line in (rb"(?m)^NDims *= *\d", rb"Type *= *MET_"))


def _is_mrc(location: Location, start: bytes) -> bool:
    """Text may have the signature in the same place, but has no zeros where the mode is."""
    start = decompress_start(start)
    return start[208:212] in (b"MAP ", b"MAP\0") and start[13:15] == b"\0\0"


def _is_imaris(location: Location, start: bytes) -> bool:
    return start.startswith(HDF5_MAGIC) and has_group(location, IMARIS_INFO)


def _is_svs(location: Location, start: bytes) -> bool:
    """Look for "Aperio" in the first TIFF description, which is stored after the first level."""
    order = {b"II": "<", b"MM": ">"}.get(start[:2])
    if order is None or len(start) < 16:
        return False
    try:
        at, count, offset = _TIFF_LAYOUTS[struct.unpack_from(f"{order}H", start, 2)[0]]
        entry = struct.Struct(f"{order}HH{offset}{offset}")
        length = _TIFF_TAGS_SEARCHED * entry.size
        with location.open() as file:
            file.seek(struct.unpack_from(order + offset, start, at)[0] + struct.calcsize(count))
            tags = entry.iter_unpack(file.read(length).ljust(length))
            file.seek(next(value for tag, _, _, value in tags if tag == _TIFF_DESCRIPTION_TAG))
            return file.read(6) == b"Aperio"
    except (KeyError, OSError, OverflowError, StopIteration, ValueError):
        return False


def _is_scan(location: Location, start: bytes) -> bool:
    if start.startswith(HDF5_MAGIC):
        return has_group(location, "acqMetaData")
    return start.startswith(b"scan") and b"\0" in start[:48]


def _is_echoframe(location: Location, start: bytes) -> bool:
    if len(start) < 40 or not location.name.lower().endswith(".dat"):
        return False
    version, header_bytes, _, elements = struct.unpack_from("<4Q", start)
    return bool(version <= 1 and 40 <= header_bytes < 2**32 and elements)


def _list_echoframe_members(folder: Location, names: list[str]) -> list[str]:
    streams = [name for name in names if name.lower().endswith(".dat")]
    return [ECHOFRAME_PARAMETERS, *streams] if ECHOFRAME_PARAMETERS in names else []


def has_dicom_preamble(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def _is_dicom(location: Location, start: bytes) -> bool:
    if has_dicom_preamble(start):
        return True
    # Old files have no preamble. They begin with an early tag of group 2 or 8, followed by its
    # value representation or its length.
    if len(start) < 8 or start[:2] not in (b"\2\0", b"\x08\0") or start[2] > 0x20 or start[3]:
        return False
    length = int.from_bytes(start[4:8], "little")
    return start[4:6] in (b"UL", b"OB", b"UI", b"CS", b"DA") or 0 < length < 256


_OME_ZARR = FormatSniffer(lambda location, start: start.startswith(b"PK\3\4"), _is_ome_zarr)
_BRICKS = FormatSniffer(
    folder=lambda folder: folder.has("volume.json") and holds_bricks(folder),
    members=_list_bricks_members,
)
_ECHOFRAME = FormatSniffer(
    _is_echoframe, lambda folder: folder.has(ECHOFRAME_PARAMETERS), _list_echoframe_members
)
_AUTC = FormatSniffer(
    lambda location, start: fnmatchcase(location.name, AUTC_PATTERN),
    lambda folder: folder.has(AUTC_PATTERN),
    lambda folder, names: [name for name in names if fnmatchcase(name, AUTC_PATTERN)],
)
_BRUKER = FormatSniffer(
    folder=lambda folder: folder.has(*BRUKER_PATTERNS),
    members=lambda folder, names: ["2dseq", "visu_pars"] if "2dseq" in names else [],
)
_FDF = FormatSniffer(
    sniff_magic(b"#!/usr/local/fdf/startup"),
    lambda folder: folder.has(FDF_PATTERN),
    lambda folder, names: [name for name in names if fnmatchcase(name, FDF_PATTERN)],
)
# `detect_format` also gives DICOM every folder that no other format claims.
_DICOM = FormatSniffer(_is_dicom, lambda folder: folder.has("DICOMDIR", "*.dcm"))
_TIFF = FormatSniffer(
    lambda location, start: start.startswith(_TIFF_MAGICS),
    lambda folder: folder.has(*TIFF_PATTERNS) and not _DICOM.folder(folder),
)

# Where two formats share an ending or a signature, the first is tried first.
_FORMATS = (
    Format(
        "nifti",
        (".nii", ".hdr", ".img"),
        FormatSniffer(_is_nifti),
        "medical.nifti.reader",
        Writer(
            "medical.nifti.writer",
            (".nii", ".nii.gz"),
            is_file=True,
            options=("qform", "sform"),
            versions=("1", "2"),
        ),
        trusts_ending=True,
    ),
    Format("analyze", (".hdr", ".img"), FormatSniffer(_is_analyze), "medical.analyze"),
    Format(
        "ome-zarr",
        (".zarr", *ZIP_ENDINGS, "zarr.json", ".zattrs"),
        _OME_ZARR,
        "microscopy.ome_zarr.reader",
        Writer(
            "microscopy.ome_zarr.writer",
            (".zarr", ".ozx"),
            options=("labels", "chunks", "shards", "compression", "levels"),
            versions=("0.4", "0.5", "0.6"),
            zip_versions=("0.5", "0.6"),
        ),
        checker="microscopy.ome_zarr.validation",
    ),
    Format(
        "voxeldata",
        (".zarr",),
        FormatSniffer(folder=_is_voxeldata),
        "native.voxeldata.reader",
        Writer("native.voxeldata.writer", holds_poses=True),
    ),
    Format("bricks", ("volume.json",), _BRICKS, "native.kiln.reader", Writer("native.kiln.writer")),
    Format(
        "nrrd",
        (".nrrd", ".nhdr"),
        FormatSniffer(sniff_magic(b"NRRD000")),
        "medical.nrrd.reader",
        Writer("medical.nrrd.writer", (".nrrd",), is_file=True),
        trusts_ending=True,
    ),
    Format(
        "minc",
        (".mnc", ".mnc2"),
        FormatSniffer(_is_minc),
        "medical.minc.reader",
        trusts_ending=True,
    ),
    Format("mgh", (".mgh", ".mgz"), FormatSniffer(_is_mgh), "medical.mgh", trusts_ending=True),
    Format(
        "metaimage",
        (".mha", ".mhd"),
        FormatSniffer(_is_metaimage),
        "medical.metaimage.reader",
        trusts_ending=True,
    ),
    # Other kinds of file end in .map, .rec and .st too, so those are known by their content.
    Format(
        "mrc",
        (".mrc", ".mrcs", ".ccp4"),
        FormatSniffer(_is_mrc),
        "microscopy.mrc",
        trusts_ending=True,
    ),
    Format(
        "imaris",
        (".ims",),
        FormatSniffer(_is_imaris),
        "microscopy.imaris.reader",
        trusts_ending=True,
    ),
    Format("svs", (".svs",), FormatSniffer(_is_svs), "microscopy.svs", trusts_ending=True),
    Format(
        "scan", (".scan",), FormatSniffer(_is_scan), "ultrasound.scan.reader", trusts_ending=True
    ),
    Format(
        "tiff",
        (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".companion.ome"),
        _TIFF,
        "microscopy.tiff.reader",
        Writer(
            "microscopy.tiff.writer",
            (".ome.tif", ".ome.tiff"),
            is_file=True,
            options=("chunks", "compression", "levels"),
        ),
    ),
    Format("echoframe", ("_acq.dat",), _ECHOFRAME, "ultrasound.echoframe"),
    Format("autc", (), _AUTC, "ultrasound.autc"),
    Format("bruker", ("2dseq", "visu_pars"), _BRUKER, "medical.bruker.reader"),
    Format("fdf", (".fdf",), _FDF, "medical.fdf"),
    Format("dicom", (".dcm", ".dicom", ".ima", "dicomdir"), _DICOM, "medical.dicom.reader"),
    # Several formats above are HDF5 files too.
    Format("hdf5", (), FormatSniffer(sniff_magic(HDF5_MAGIC)), "bare"),
)
FORMATS = {format.name: format for format in _FORMATS}
WRITERS = {format.name: format.writer for format in _FORMATS if format.writer}


def detect_format(location: Location, format: str | None = None) -> str:
    """Return ``format`` if it is given. Otherwise go by the name, and then by the content."""
    if format is not None and format not in FORMATS:
        raise ValueError(f"xvox reads the formats {list(FORMATS)}, not {format!r}.")
    if location.is_local and not (path := Path(location.address)).exists():
        raise FileNotFoundError(f"{location} does not exist. {_advise_on_missing(path)}")
    if format is not None:
        return format
    if location.is_folder:
        # DICOM files may be at any depth and have any name, so only the DICOM reader can tell.
        is_store = location.name.lower().endswith(".zarr")
        return detect_by_content(location) or ("ome-zarr" if is_store else "dicom")
    found = detect_by_name(location) or _detect_without_ending(location)
    if found is None:
        raise UnknownFormatError(
            f"Neither the name nor the content of {location} is that of a format that xvox reads "
            f"({', '.join(FORMATS)}). Name its format with format=, or open a vendor's file "
            "with bioio, as the manual's page on TIFF and bare arrays shows."
        )
    return found


def _advise_on_missing(path: Path) -> str:
    for old, token in find_leftovers(path.parent, [path.name], "old"):
        return (
            f"A save was interrupted, and left the old one at {old}. Save it again, or remove "
            f".xvox-{token}.old from every name that ends with it."
        )
    return "Check the path."


def detect_by_name(location: Location) -> str | None:
    name = location.name.lower().removesuffix(".gz")
    return next((key for key, format in FORMATS.items() if name.endswith(format.endings)), None)


def detect_by_content(location: Location) -> str | None:
    sniffers = {name: format.sniffer for name, format in FORMATS.items()}
    if location.is_folder:
        return next((name for name in sniffers if sniffers[name].folder(location)), None)
    with location.open() as file:
        start = file.read(_SNIFFED_BYTES)
    return next((name for name in sniffers if sniffers[name].file(location, start)), None)


def _detect_without_ending(location: Location) -> str | None:
    if location.is_local:
        return detect_by_content(location)
    # A URL may be a file or a folder. A bucket may answer "forbidden" for a missing file; if
    # access is really denied, the reader's own request will report that.
    with contextlib.suppress(PermissionError):
        if location.child("volume.json").read_if_present(MAX_METADATA_BYTES) is not None:
            return "bricks"
    with contextlib.suppress(OSError):
        return detect_by_content(location) or "ome-zarr"
    return "ome-zarr"
