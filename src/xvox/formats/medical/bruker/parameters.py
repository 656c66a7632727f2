"""Parse ``visu_pars`` and ``method`` with brukerapi, and make coordinates from their parameters."""

import contextlib
import io
import math
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from xvox.containers.checks import check_text, decode_header
from xvox.errors import require_extra, warn
from xvox.geometry.affines import Floats
from xvox.model.time import make_regular_time
from xvox.model.vectors import make_gradient_coords
from xvox.storage.location import Location

_MAX_FRAMES = 2**20
_MAX_FILE_BYTES = 2**23
_MAX_GROUPS = 8
_REPEAT = re.compile(r"@(\d{1,18})\*\(([^()]{0,80})\)")

_TIMES = {
    "echo_time": "VisuAcqEchoTime",
    "inversion_time": "VisuAcqInversionTime",
    "repetition_time": "VisuAcqRepetitionTime",
}
_TEXTS = {"units": "VisuCoreDataUnits", "comment": "VisuFGElemComment"}
COORD_NAMES = (*_TIMES, *_TEXTS)
_B_MATRIX, _SUBJECT_B_MATRIX = "VisuAcqDiffusionBMatrix", "PVM_DwBMatPat"

_Coords = dict[Hashable, xr.Variable]


class _FrameGroup(NamedTuple):
    """One axis along which frames are stored. ``varying`` names the parameters that follow it."""

    name: str
    size: int
    varying: frozenset[str] = frozenset()
    comment: str = ""


class _ParameterFile:
    """A JCAMP-DX parameter file. Each value is parsed only when it is requested."""

    def __init__(self, file: Location, name: str) -> None:
        self._file = file
        self._name = name
        with require_extra("bruker", f"The ParaVision folder {file.parent}"):
            from brukerapi.jcampdx import JCAMPDX
        if (data := file.read_if_present(_MAX_FILE_BYTES)) is None:
            raise FileNotFoundError(f"{file} does not exist. Copy it too: it describes 2dseq.")
        text = io.StringIO(decode_header(data), newline=None).read()
        records = re.split(r"(?m)^##", re.sub(r"(?m)^\$\$.*\n?", "", text))[1:]
        self._records = {item.partition("=")[0].strip("$ "): f"##{item}" for item in records}
        self._parse = JCAMPDX.handle_jcampdx_line
        if "END" not in self._records:
            raise ValueError(f"its {name} lacks ##END=, so it is cut short or of another kind.")

    def __contains__(self, name: str) -> bool:
        return name in self._records

    def _parse_value(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"its {self._name} lacks {name}. Reconstruct the scan again.")
        record = check_text(self._records[name], self._file)
        if sum(int(n) * (len(item) + 1) for n, item in _REPEAT.findall(record)) > _MAX_FILE_BYTES:
            raise self.make_error(name, f"at most {_MAX_FILE_BYTES >> 20} MiB when written out")
        # Expand repeats first, since brukerapi does it without a limit and in quadratic time.
        record = _REPEAT.sub(lambda match: " ".join([match[2]] * int(match[1])), record)
        try:
            return self._parse(record.replace("*(", "* ("), "4.24")[1].value
        except Exception as error:  # brukerapi raises many classes of its own, and NumPy's
            raise self.make_error(name, f"readable ({error})") from error

    def make_error(self, name: str, wanted: str) -> ValueError:
        stated = " ".join(self._records.get(name, "").partition("=")[2][:70].split())
        return ValueError(f"its {name} is {stated!r}, which is not {wanted}. Correct {self._name}.")

    def get_texts(self, name: str) -> list[str]:
        """Return every entry, blank ones too. The list is empty if the parameter is absent."""
        stated = np.array(self._parse_value(name) if name in self else [], object).ravel()
        return [str(entry).strip("<> ") for entry in stated]

    def get_words(self, name: str) -> list[str]:
        return list(filter(None, self.get_texts(name)))

    def get_text(self, name: str) -> str:
        return " ".join(self.get_words(name))

    def get_numbers(self, name: str) -> Floats:
        value = self._parse_value(name)
        try:
            numbers = np.array(value, float).ravel()
        except (OverflowError, TypeError, ValueError):
            numbers = np.empty(0)
        if not (numbers.size and (np.abs(numbers) < 1e100).all()):
            raise self.make_error(name, "finite numbers")
        return numbers

    def get_counts(self, name: str, length: int, maximum: int) -> list[int]:
        numbers = self.get_numbers(name)
        if len(numbers) != length or not all(1 <= n <= maximum and n % 1 == 0 for n in numbers):
            raise self.make_error(
                name, f"{length} whole number{'s' * (length > 1)} from 1 to {maximum}"
            )
        return [int(n) for n in numbers]


class VisuPars(_ParameterFile):
    """The file ``visu_pars``, which also says how the frames are grouped."""

    def __init__(self, file: Location) -> None:
        super().__init__(file, "visu_pars")
        self.frames = self.get_counts("VisuCoreFrameCount", 1, _MAX_FRAMES)[0]
        self.groups = self._read_groups()

    def _get_structures(self, name: str) -> list[list[Any]]:
        stated = self._parse_value(name) if name in self else []
        stated = stated if isinstance(stated, list) else []
        return stated if all(isinstance(item, list) for item in stated) else [stated]

    def _read_groups(self) -> list[_FrameGroup]:
        """Return the frame groups, from the slowest-varying to the fastest."""
        described, dependents = map(self._get_structures, ("VisuFGOrderDesc", "VisuGroupDepVals"))
        try:
            names = [str(item[0]).strip("<>") for item in dependents]
            groups = [
                _FrameGroup(
                    str(name).strip("<>"),
                    size,
                    frozenset(names[first : first + count]),
                    str(comment).strip("<>"),
                )
                for size, name, comment, first, count in reversed(described)
            ]
        except (IndexError, TypeError, ValueError) as error:
            raise self.make_error("VisuFGOrderDesc", "a list of frame groups") from error
        groups = groups or [_FrameGroup("FG_FRAME", self.frames)]
        sizes = [group.size for group in groups]
        is_valid = all(isinstance(size, int) and size > 0 for size in sizes)
        if len(groups) > _MAX_GROUPS or not is_valid or math.prod(sizes) != self.frames:
            wanted = f"up to {_MAX_GROUPS} groups that make up its {self.frames} frames"
            raise self.make_error("VisuFGOrderDesc", wanted)
        return groups

    def get_per_frame(self, name: str, width: int = 1, default: float | None = None) -> Floats:
        """Return an axis per group (of length 1 if constant), and a last axis of ``width``."""
        numbers = self.get_numbers(name) if name in self or default is None else np.array([default])
        for sizes in (
            [1] * len(self.groups),
            [group.size for group in self.groups],
            [group.size if name in group.varying else 1 for group in self.groups],
            [group.size if group.name == "FG_SLICE" else 1 for group in self.groups],
        ):
            if math.prod(sizes) * width == numbers.size:
                return numbers.reshape(*sizes, width)
        raise self.make_error(name, f"{width} for all of its {self.frames} frames, or for each")


def read_coordinates(visu: VisuPars, dims: Mapping[int, str], folder: Location) -> _Coords:
    """``dims`` names the frame groups that are dimensions. ``folder`` holds the visu_pars."""
    coords = _Coords()
    for axis, dim in dims.items():
        group = visu.groups[axis]
        if dim == "time":
            coords[dim] = _read_time(visu, _open_method(folder), group.size)
        if dim == "complex" and group.size == 2:
            coords[dim] = xr.Variable(dim, ["real", "imaginary"])
        # ParaVision 5 names the diffusion group FG_MOVIE, so only its comment identifies it.
        if group.name == "FG_DIFFUSION" or group.comment.lower() == "diffusion":
            coords |= _read_diffusion(visu, folder, dim, group.size)
        else:
            coords |= _read_texts(visu, dim, group)
        for key, name in _TIMES.items():
            with contextlib.suppress(ValueError):
                if name in group.varying:
                    times = visu.get_numbers(name).reshape(group.size)
                    coords[key] = xr.Variable(dim, times, {"units": "ms"})
    return coords


def _read_texts(visu: VisuPars, dim: str, group: _FrameGroup) -> _Coords:
    """Read units and comments, which distinguish the maps of different quantities in a fit."""
    stated = {key: visu.get_texts(name) for key, name in _TEXTS.items() if name in group.varying}
    return {
        key: xr.Variable(dim, texts)
        for key, texts in stated.items()
        if len(texts) == group.size and len(set(texts)) > 1
    }


def _open_method(folder: Location) -> _ParameterFile | None:
    """Open the scan's method file, two folders up. It is optional, so return None on failure."""
    with contextlib.suppress(FileNotFoundError, PermissionError, ValueError):
        if folder.parent.name == "pdata":
            return _ParameterFile(folder.parent.parent.child("method"), "method")
    return None


def _read_time(visu: VisuPars, method: _ParameterFile | None, count: int) -> xr.Variable:
    """Take the step from the planned duration, unless the scan was triggered or cut short."""
    is_steady = "Yes" not in map(visu.get_text, ("VisuCardiacSynchUsed", "VisuRespSynchUsed"))
    if method is not None:
        is_steady &= method.get_text("PVM_TriggerModule") != "On"
        is_steady &= method.get_text("PVM_NRepetitions") == str(count)
    with contextlib.suppress(ValueError):
        if is_steady and (length := visu.get_numbers("VisuAcqScanTime").item()) > 0:
            return make_regular_time(count, 0.0, length / 1000 / count, "s")
    return make_regular_time(count, 0.0, 1.0, None)


def _read_diffusion(visu: VisuPars, folder: Location, dim: str, count: int) -> _Coords:
    method = _open_method(folder)
    b_values = directions = None
    if (matrices := _read_rows(visu, _B_MATRIX, count, 9)) is not None:
        b_values = matrices[:, ::4].sum(axis=1)
    elif (stated := _read_rows(method, "PVM_DwEffBval", count, 1)) is not None:
        b_values = stated[:, 0]
    if b_values is not None and method is not None:
        directions = _read_directions(visu, method, count)
    if directions is None:
        lacking = "gradient directions" if b_values is not None else "b-values or directions"
        warn(
            f"{folder} opens without {lacking}. Directions need the scan's method file, with "
            f"{_SUBJECT_B_MATRIX} as ParaVision 6 and later write it, and parallel slices."
        )
    return make_gradient_coords(dim, b_values, directions)


def _read_directions(visu: VisuPars, method: _ParameterFile, count: int) -> Floats | None:
    """Return the main axis of each b-matrix in RAS.

    VisuAcqDiffusionGradOrient is not used. In real scans it ignores the tilt of the slices, and it
    is mirrored relative to both the b-matrices and the gradients' orientation matrix.
    """
    matrices = _read_rows(method, _SUBJECT_B_MATRIX, count, 9)
    amplitudes = _read_rows(method, "PVM_DwGradVec", count, 3)
    if matrices is None or amplitudes is None or "VisuCoreOrientation" not in visu:
        return None
    # Gradients rotate with each slice pack, but the method lists them for only one pack.
    if np.ptp(visu.get_per_frame("VisuCoreOrientation", 9).reshape(-1, 9), axis=0).max() > 1e-4:
        return None
    axes: Floats = np.linalg.eigh(matrices.reshape(count, 3, 3))[1][:, :, -1] * (-1, -1, 1)
    # A b-matrix has no polarity, so that comes from the amplitudes along read, phase and slice.
    if method.get_text("PVM_DwDirectScale") != "Yes":
        to_world = _read_rows(method, "PVM_SPackArrGradOrient", 3, 3)
        if to_world is not None:
            axes[((amplitudes @ to_world) * axes).sum(axis=1) < 0] *= -1
    # Imaging gradients give even a reference volume a small b-matrix, whose axis means nothing.
    axes[~amplitudes.any(axis=1)] = 0
    return axes


def _read_rows(records: _ParameterFile | None, name: str, count: int, width: int) -> Floats | None:
    """Return an array of shape (count, width), or None unless the parameter has that size."""
    if records is None or name not in records:
        return None
    numbers = records.get_numbers(name)
    return numbers.reshape(count, width) if numbers.size == count * width else None
