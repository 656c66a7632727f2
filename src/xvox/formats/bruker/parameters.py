"""The parameters in ``visu_pars`` and ``method``, as brukerapi parses them."""

import io
import math
import re
from typing import Any, NamedTuple

import numpy as np

from xvox.formats.text import check_text, decode_header
from xvox.geometry.affines import Floats
from xvox.storage.location import Location

MAX_FRAMES = 2**20

_MAX_FILE = 2**23
_MAX_GROUPS = 8
_REPEAT = re.compile(r"@(\d{1,18})\*\(([^()]{0,80})\)")


class Group(NamedTuple):
    """An axis of the frames. ``varying`` names the parameters that have a value for each step."""

    name: str
    size: int
    varying: frozenset[str] = frozenset()
    comment: str = ""


class Records:
    """The values in one parameter file."""

    def __init__(self, file: Location, name: str) -> None:
        self._file, self._name = file, name
        try:
            from brukerapi.jcampdx import JCAMPDX
        except ImportError as error:
            raise ImportError(
                f"{file.parent} is from ParaVision, which needs the extra xvox[bruker]. "
                "Run: pip install brukerapi"
            ) from error
        if (data := file.read_if_present(_MAX_FILE)) is None:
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
        if sum(int(n) * (len(one) + 1) for n, one in _REPEAT.findall(record)) > _MAX_FILE:
            raise self.bad(name, f"at most {_MAX_FILE >> 20} MiB when written out")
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


class Parameters(Records):
    """Those of ``visu_pars``, which also says how the frames are grouped."""

    def __init__(self, file: Location) -> None:
        super().__init__(file, "visu_pars")
        self.frames = self.counts("VisuCoreFrameCount", 1, MAX_FRAMES)[0]
        self.groups = self._groups()

    def _structures(self, name: str) -> list[list[Any]]:
        stated = self._value(name) if name in self else []
        stated = stated if isinstance(stated, list) else []
        return stated if all(isinstance(one, list) for one in stated) else [stated]

    def _groups(self) -> list[Group]:
        """Slowest first."""
        described, dependents = map(self._structures, ("VisuFGOrderDesc", "VisuGroupDepVals"))
        try:
            names = [str(one[0]).strip("<>") for one in dependents]
            groups = [
                Group(
                    str(name).strip("<>"),
                    size,
                    frozenset(names[first : first + count]),
                    str(comment).strip("<>"),
                )
                for size, name, comment, first, count in reversed(described)
            ]
        except (IndexError, TypeError, ValueError) as error:
            raise self.bad("VisuFGOrderDesc", "a list of frame groups") from error
        groups = groups or [Group("FG_FRAME", self.frames)]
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
