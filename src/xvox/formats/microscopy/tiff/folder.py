"""Open a folder of TIFF files, or those that match a pattern, as planes in numeric order."""

import contextlib
import itertools
import re
from collections import Counter
from fnmatch import fnmatchcase

import numpy as np

from xvox.concurrency.cancellation import map_each
from xvox.containers.tiff import MAX_PAGES, open_directory
from xvox.containers.tiff_source import make_planes
from xvox.formats.base import ImageSelectionError, OtherFormatError
from xvox.formats.calibration import Calibration
from xvox.formats.microscopy.tiff.ome import COMPANION, list_ome_images, read_document
from xvox.formats.microscopy.tiff.series import Choices, list_series
from xvox.formats.microscopy.tiff.stack import Stack
from xvox.formats.registry import FORMATS, has_dicom_preamble
from xvox.storage.location import Location

_FILES_SNIFFED = 16
_CHOOSE = "Open one file, or the planes of one stack with a pattern such as 'c0_z*.tif'."


def is_tiff_name(name: str) -> bool:
    return name.lower().endswith(FORMATS["tiff"].endings) and not name.startswith(".")


def list_file_images(location: Location) -> Choices:
    if document := read_document(location):
        return list_ome_images(document)
    directory = open_directory(location)
    if directory.first.is_tiled and str(directory.first.description).startswith("Aperio"):
        raise OtherFormatError("svs")
    return list_series(directory)


def list_folder_images(folder: Location, names: list[str], is_whole: bool) -> Choices:
    """``is_whole`` is false if a pattern has chosen the names."""
    holder = next((name for name in names if name.lower().endswith(COMPANION)), names[0])
    if len(names) == 1 and is_whole:
        return list_file_images(folder.child(holder))
    if document := read_document(folder.child(holder)):
        members = {file.name for file in document.list_files().values()}
        if set(names) <= {holder, *members} and (is_whole or members <= set(names)):
            return list_ome_images(document)
    stack = _stack_planes(folder, _number_names(names))
    return {"0": (f"{stack.count} planes", lambda: stack)}


def refuse_other_formats(folder: Location) -> None:
    """A picture that was left beside a scan must not open in its place."""
    for name, format in FORMATS.items():
        if name != "tiff" and format.sniffer.folder(folder):
            raise OtherFormatError(name)
    # DICOM files may have any name, and lie at any depth.
    others = (
        path for path in folder.list_files() if not path.lower().endswith(FORMATS["tiff"].endings)
    )
    with contextlib.suppress(OSError):
        for path in itertools.islice(others, _FILES_SNIFFED):
            with folder.child(path).open() as file:
                if has_dicom_preamble(file.read(132)):
                    raise OtherFormatError("dicom")


def match_names(folder: Location, pattern: str) -> list[str]:
    names = folder.list_folder().files
    return [name for name in names if fnmatchcase(name, pattern) and not name.startswith(".")]


def _number_names(names: list[str]) -> list[tuple[int, str]]:
    """Sort the names by the one number in which they differ."""
    if len(names) > MAX_PAGES:
        raise ValueError(f"it has {len(names)} files, and the limit is {MAX_PAGES}.")
    parts = [re.split(r"([0-9]+)", name) for name in names]
    for name, own in zip(names, parts, strict=True):
        if own[::2] != parts[0][::2]:
            raise ImageSelectionError(f"{names[0]} and {name} are not of one sequence. {_CHOOSE}")
    varying = [column for column in zip(*parts, strict=True) if len(set(column)) > 1]
    if len(varying) > 1:
        raise ImageSelectionError(
            f"its files, {names[0]} to {names[-1]}, differ in {len(varying)} numbers. {_CHOOSE}"
        )
    if not varying:
        return [(0, name) for name in names]
    # The hyphen in "img-3" separates, but that in "z_-3" is a sign.
    before = parts[0][list(zip(*parts, strict=True)).index(varying[0]) - 1]
    sign = -1 if before.endswith(("_-", "=-")) or before == "-" == names[0][0] else 1
    return sorted((sign * int(text), name) for text, name in zip(varying[0], names, strict=True))


def _find_step(numbered: list[tuple[int, str]]) -> int:
    pairs = list(itertools.pairwise(numbered))
    step = min((after - before for (before, _), (after, _) in pairs), default=1)
    for (before, first), (after, second) in pairs:
        if before == after:
            raise ValueError(f"{first} and {second} have the same number. Remove one.")
        if step and after - before != step:
            raise ValueError(
                f"plane {before + step} is missing, between {first} and {second}. Restore it."
            )
    return step


def _stack_planes(folder: Location, numbered: list[tuple[int, str]]) -> Stack:
    files = tuple(folder.child(name) for _, name in numbered)

    def describe(file: Location) -> str:
        directory = open_directory(file)
        page = directory.read_page(0)
        stacks = [read() for _, read in list_series(directory).values()]
        if page.shape[1] > 1 or sum(stack.count for stack in stacks) > 1:
            raise ImageSelectionError(f"{file.name} holds several planes. {_CHOOSE}")
        return page.describe()

    names = [file.name for file in files]
    kinds = dict(zip(names, map_each(describe, files, folder.request_threads), strict=True))
    usual, count = Counter(kinds.values()).most_common(1)[0]
    if odd := next((name for name in names if kinds[name] != usual), None):
        cause = f"{odd} is {kinds[odd]}, but other planes are {usual}."
        if 2 * count <= len(files):  # They are separate pictures, and not a damaged stack.
            raise ImageSelectionError(f"{cause} {_CHOOSE}")
        raise ValueError(f"{cause} Replace it.")
    step = _find_step(numbered)
    calibration, notes = _calibrate_planes(files)
    notes += (f"has files whose numbers rise by {step}. Check that none is missing.",) * (step > 1)
    return Stack(files, make_planes(np.arange(len(files)), 0), "ZSQYXS", calibration, notes=notes)


def _calibrate_planes(files: tuple[Location, ...]) -> tuple[Calibration, tuple[str, ...]]:
    """Return the stack's geometry and its warnings. Only positions can tell the step along k."""

    def read(file: Location) -> Stack:
        return next(iter(list_file_images(file).values()))[1]()

    stack = read(files[0])
    first, sizes = stack.calibration, stack.calibration.sizes[1:]
    if stack.count > 1:  # The files are a part of a larger image.
        return Calibration((None, *sizes), first.units), ()
    others = map_each(read, files[1:], files[0].request_threads)
    stated = [first, *(other.calibration for other in others)]
    affines = np.array([own.place(1)[0] for own in stated])
    for file, own, affine in zip(files, stated, affines, strict=True):
        shifts = np.abs(affine - affines[0])[1:3, 3] / np.diag(affine)[1:3]
        is_alike = own.units == first.units and np.allclose(
            affine[1:3, 1:3], affines[0, 1:3, 1:3], 1e-4, 0
        )
        if not is_alike or shifts.max() > 0.5:
            raise ImageSelectionError(
                f"{files[0].name} and {file.name} state other sizes or positions in the plane, as "
                f"the tiles of a mosaic do. {_CHOOSE}"
            )
    depths = affines[:, 0, 3]
    step = (depths[-1] - depths[0]) / max(len(files) - 1, 1)
    is_even = (np.abs(depths - depths[0] - step * np.arange(len(files))) < abs(step) / 2).all()
    origin, direction = affines[0, :3, 3].tolist(), np.diag([np.sign(step) or 1, 1, 1])
    calibration = Calibration(
        (abs(step) if is_even else None, *sizes), first.units, origin, direction
    )
    uneven = "has planes whose stated positions along k are not evenly spaced."
    return calibration, (uneven,) * bool(np.ptp(depths) and not is_even)
