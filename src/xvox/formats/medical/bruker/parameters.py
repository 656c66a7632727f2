"""The parameters in ``visu_pars`` and ``method``, as brukerapi parses them.
The coordinates that describe a reconstruction's volumes: times, diffusion and units.
"""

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
from xvox.model.time import regular_time
from xvox.model.vectors import gradient_coordinates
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

Coords = dict[Hashable, xr.Variable]


class FrameGroup(NamedTuple):
    """An axis of the frames. ``varying`` names the parameters that have a value for each step."""

    name: str
    size: int
    varying: frozenset[str] = frozenset()
    comment: str = ""


class ParameterFile:
    """The values in one parameter file."""

    def __init__(self, file: Location, name: str) -> None:
        self._file, self._name = file, name
        with require_extra("bruker", f"The ParaVision folder {file.parent}"):
            from brukerapi.jcampdx import JCAMPDX
        if (data := file.read_if_present(_MAX_FILE_BYTES)) is None:
            raise FileNotFoundError(f"{file} does not exist. Copy it too: it describes 2dseq.")
        text = io.StringIO(decode_header(data), newline=None).read()
        records = re.split(r"(?m)^##", re.sub(r"(?m)^\$\$.*\n?", "", text))[1:]
        self._records = {one.partition("=")[0].strip("$ "): f"##{one}" for one in records}
        self._parse = JCAMPDX.handle_jcampdx_line
        if "END" not in self._records:
            raise ValueError(f"its {name} lacks ##END=, so it is cut short or of another kind.")

    def __contains__(self, name: str) -> bool:
        return name in self._records

    def _value(self, name: str) -> Any:
        if name not in self:
            raise ValueError(f"its {self._name} lacks {name}. Reconstruct the scan again.")
        record = check_text(self._records[name], self._file)
        if sum(int(n) * (len(one) + 1) for n, one in _REPEAT.findall(record)) > _MAX_FILE_BYTES:
            raise self.bad(name, f"at most {_MAX_FILE_BYTES >> 20} MiB when written out")
        # Here, since brukerapi writes out repeats without a limit and in quadratic time.
        record = _REPEAT.sub(lambda one: " ".join([one[2]] * int(one[1])), record)
        try:
            return self._parse(record.replace("*(", "* ("), "4.24")[1].value
        except Exception as error:  # it has many classes, and lets NumPy's through
            raise self.bad(name, f"readable ({error})") from error

    def bad(self, name: str, wanted: str) -> ValueError:
        stated = " ".join(self._records.get(name, "").partition("=")[2][:70].split())
        return ValueError(f"its {name} is {stated!r}, which is not {wanted}. Correct {self._name}.")

    def texts(self, name: str) -> list[str]:
        """Return every entry, blank ones too. The list is empty if the parameter is absent."""
        stated = np.array(self._value(name) if name in self else [], object).ravel()
        return [str(entry).strip("<> ") for entry in stated]

    def words(self, name: str) -> list[str]:
        return list(filter(None, self.texts(name)))

    def word(self, name: str) -> str:
        return " ".join(self.words(name))

    def numbers(self, name: str) -> Floats:
        value = self._value(name)
        try:
            numbers = np.array(value, float).ravel()
        except (OverflowError, TypeError, ValueError):
            numbers = np.empty(0)
        if not (numbers.size and (np.abs(numbers) < 1e100).all()):
            raise self.bad(name, "finite numbers")
        return numbers

    def counts(self, name: str, length: int, most: int) -> list[int]:
        numbers = self.numbers(name)
        if len(numbers) != length or not all(1 <= n <= most and n % 1 == 0 for n in numbers):
            raise self.bad(name, f"{length} of the whole numbers from 1 to {most}")
        return [int(n) for n in numbers]


class VisuPars(ParameterFile):
    """Those of ``visu_pars``, which also says how the frames are grouped."""

    def __init__(self, file: Location) -> None:
        super().__init__(file, "visu_pars")
        self.frames = self.counts("VisuCoreFrameCount", 1, _MAX_FRAMES)[0]
        self.groups = self._groups()

    def _structures(self, name: str) -> list[list[Any]]:
        stated = self._value(name) if name in self else []
        stated = stated if isinstance(stated, list) else []
        return stated if all(isinstance(one, list) for one in stated) else [stated]

    def _groups(self) -> list[FrameGroup]:
        """Slowest first."""
        described, dependents = map(self._structures, ("VisuFGOrderDesc", "VisuGroupDepVals"))
        try:
            names = [str(one[0]).strip("<>") for one in dependents]
            groups = [
                FrameGroup(
                    str(name).strip("<>"),
                    size,
                    frozenset(names[first : first + count]),
                    str(comment).strip("<>"),
                )
                for size, name, comment, first, count in reversed(described)
            ]
        except (IndexError, TypeError, ValueError) as error:
            raise self.bad("VisuFGOrderDesc", "a list of frame groups") from error
        groups = groups or [FrameGroup("FG_FRAME", self.frames)]
        sizes = [one.size if isinstance(one.size, int) and one.size > 0 else 0 for one in groups]
        if len(groups) > _MAX_GROUPS or math.prod(sizes) != self.frames:
            wanted = f"up to {_MAX_GROUPS} groups that make up its {self.frames} frames"
            raise self.bad("VisuFGOrderDesc", wanted)
        return groups

    def per_frame(self, name: str, width: int = 1, default: float | None = None) -> Floats:
        """With an axis for each group, of length 1 where nothing varies, and one of ``width``."""
        stated = np.array([default]) if name not in self and default is not None else None
        numbers = self.numbers(name) if stated is None else stated
        for sizes in (
            [1] * len(self.groups),
            [one.size for one in self.groups],
            [one.size if name in one.varying else 1 for one in self.groups],
            [one.size if one.name == "FG_SLICE" else 1 for one in self.groups],
        ):
            if math.prod(sizes) * width == numbers.size:
                return numbers.reshape(*sizes, width)
        raise self.bad(name, f"{width} for all of its {self.frames} frames, or for each")


def read_coordinates(visu: VisuPars, dims: Mapping[int, str], folder: Location) -> Coords:
    """``dims`` names the frame groups that are dimensions. ``folder`` holds the visu_pars."""
    coords = Coords()
    for axis, dim in dims.items():
        group = visu.groups[axis]
        if dim == "time":
            coords[dim] = _read_time(visu, _open_method(folder), group.size)
        if dim == "complex" and group.size == 2:
            coords[dim] = xr.Variable(dim, ["real", "imaginary"])
        # ParaVision 5 calls it a movie.
        if group.name == "FG_DIFFUSION" or group.comment.lower() == "diffusion":
            coords |= _read_diffusion(visu, folder, dim, group.size)
        else:
            coords |= _read_texts(visu, dim, group)
        for key, name in _TIMES.items():
            with contextlib.suppress(ValueError):
                if name in group.varying:
                    times = visu.numbers(name).reshape(group.size)
                    coords[key] = xr.Variable(dim, times, {"units": "ms"})
    return coords


def _read_texts(visu: VisuPars, dim: str, group: FrameGroup) -> Coords:
    """A fit stores maps of several quantities side by side, and these tell them apart."""
    stated = {key: visu.texts(name) for key, name in _TEXTS.items() if name in group.varying}
    return {
        key: xr.Variable(dim, texts)
        for key, texts in stated.items()
        if len(texts) == group.size and len(set(texts)) > 1
    }


def _open_method(folder: Location) -> ParameterFile | None:
    """The scan's method lies two folders up, and a reconstruction opens without it."""
    with contextlib.suppress(FileNotFoundError, PermissionError, ValueError):
        if folder.parent.name == "pdata":
            return ParameterFile(folder.parent.parent.child("method"), "method")
    return None


def _read_time(visu: VisuPars, method: ParameterFile | None, count: int) -> xr.Variable:
    """The scan's planned length gives the step, unless it waited for triggers or was cut short."""
    is_steady = "Yes" not in map(visu.word, ("VisuCardiacSynchUsed", "VisuRespSynchUsed"))
    if method is not None:
        is_steady &= method.word("PVM_TriggerModule") != "On"
        is_steady &= method.word("PVM_NRepetitions") == str(count)
    with contextlib.suppress(ValueError):
        if is_steady and (length := visu.numbers("VisuAcqScanTime").item()) > 0:
            return regular_time(count, 0.0, length / 1000 / count, "s")
    return regular_time(count, 0.0, 1.0, None)


def _read_diffusion(visu: VisuPars, folder: Location, dim: str, count: int) -> Coords:
    method, b_values, directions = _open_method(folder), None, None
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
    return gradient_coordinates(dim, b_values, directions)


def _read_directions(visu: VisuPars, method: ParameterFile, count: int) -> Floats | None:
    """Return the main axis of each b-matrix in RAS.

    VisuAcqDiffusionGradOrient is not used: in real scans it ignores the tilt of the slices, and
    is a mirror image of what the b-matrices and the gradients' own matrix agree on.
    """
    matrices = _read_rows(method, _SUBJECT_B_MATRIX, count, 9)
    amplitudes = _read_rows(method, "PVM_DwGradVec", count, 3)
    if matrices is None or amplitudes is None or "VisuCoreOrientation" not in visu:
        return None
    # Gradients turn with each pack of slices, and the method lists those of only one.
    if np.ptp(visu.per_frame("VisuCoreOrientation", 9).reshape(-1, 9), axis=0).max() > 1e-4:
        return None
    axes: Floats = np.linalg.eigh(matrices.reshape(count, 3, 3))[1][:, :, -1] * (-1, -1, 1)
    # A b-matrix has no polarity, so that comes from the amplitudes along read, phase and slice.
    if method.word("PVM_DwDirectScale") != "Yes" and (
        (to_world := _read_rows(method, "PVM_SPackArrGradOrient", 3, 3)) is not None
    ):
        axes[((amplitudes @ to_world) * axes).sum(axis=1) < 0] *= -1
    # The imaging gradients weight even a reference volume a little.
    axes[~amplitudes.any(axis=1)] = 0
    return axes


def _read_rows(records: ParameterFile | None, name: str, count: int, width: int) -> Floats | None:
    """Return None unless the parameter has that many numbers."""
    if records is None or name not in records:
        return None
    numbers = records.numbers(name)
    return numbers.reshape(count, width) if numbers.size == count * width else None
