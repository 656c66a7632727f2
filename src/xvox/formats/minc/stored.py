"""What MINC 1 and 2 both hold, whichever container it came from."""

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.formats.text import check_text
from xvox.model.selection import VoxelSource

MAX_SMALL_VALUES = 2**24  # of image-min, image-max or a dimension's own values
FILE = ""  # the name under which the file's own attributes are listed among its variables


@dataclass(frozen=True, eq=False)
class Variable:
    """Nothing is read or checked until ``source`` or ``values`` is called."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: Mapping[str, Any]
    source: Callable[[], VoxelSource]
    values: Callable[[], NDArray[Any]]

    def string(self, key: str) -> str:
        """Return it without the underscores that pad MINC's words."""
        value = self.attrs.get(key, "")
        text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        return check_text(text.strip("\0_ "), "This MINC header")

    def text(self, key: str) -> str:
        return self.string(key).lower()

    def listed(self, key: str) -> NDArray[np.float64]:
        """Return any count of numbers. Some pipelines store them as text."""
        value = self.attrs.get(key, ())
        if isinstance(value, bytes | str):
            with contextlib.suppress(ValueError):
                value = np.array(self.string(key).replace(",", " ").split(), float)
        return replace(self, attrs={key: value}).numbers(key, *np.zeros(np.size(value)))

    def numbers(self, key: str, *default: float) -> NDArray[np.float64]:
        value = self.attrs.get(key, default)
        numbers = np.ravel(value)
        if numbers.dtype.kind in "iuf" and len(numbers) == len(default):
            with np.errstate(invalid="ignore"):
                if np.isfinite(numbers := numbers.astype(np.float64)).all():
                    return numbers
        raise ValueError(
            f"its {self.name}:{key} is {value!r:.60}, not {len(default)} finite numbers. "
            "Correct it with minc_modify_header."
        )

    def small_values(self) -> NDArray[np.float64]:
        if np.prod(self.shape, dtype=float) > MAX_SMALL_VALUES:
            raise ValueError(f"its {self.name} has the shape {self.shape}; it must be damaged.")
        with np.errstate(invalid="ignore"):
            return self.values().astype(np.float64)


Variables = Mapping[str, Variable]


def make_empty(name: str, attrs: Mapping[str, Any]) -> Variable:
    absent: Any = None
    return Variable(name, (), (), attrs, absent, absent)


def variable_of(variables: Variables, name: str) -> Variable:
    """A variable that the file lacks has the defaults."""
    return variables.get(name) or make_empty(name, {})


def list_programs(variables: Variables) -> list[str]:
    """Return the programs that the history says have worked on the file."""
    commands = re.findall(r">>>\s*(\S+)", variables[FILE].text("history"))
    return [command.rpartition("/")[2] for command in commands]
