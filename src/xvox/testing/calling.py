"""Call the function under test with arrays or with files, and load what it returns."""

import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from xvox.formats import opening
from xvox.formats.registry import UnknownFormatError
from xvox.model.meaning import drop_marks
from xvox.testing.results import load_result
from xvox.testing.values import Compare

# A number stands for the position of an argument, and a string for its keyword.
Inputs: TypeAlias = Mapping[int | str, xr.DataArray]


def call_with_arrays(func: Callable[..., object], inputs: Inputs, compare: Compare) -> Any:
    # The function gets copies, because it may write into its input.
    copies = {key: array.copy(deep=False, data=array.data.copy()) for key, array in inputs.items()}
    first = next(iter(inputs.values()))

    def convert(part: Any) -> Any:
        if isinstance(part, os.PathLike):
            raise TypeError(f"The result is the path {part}. To compare files, pass files=.")
        return _place_on_grid(first, part) if compare == "labels" else part

    return load_result(_call(func, copies), convert)


def call_with_files(func: Callable[..., object], inputs: Inputs, ending: str) -> Any:
    """Save the inputs in a new folder, so that no call can see the output of another."""
    with tempfile.TemporaryDirectory(prefix="xvox-") as name:
        folder = Path(name).resolve()
        paths = {key: folder / f"input{n + 1}{ending}" for n, key in enumerate(inputs)}
        for key, path in paths.items():
            inputs[key].vox.save(path)
        return load_result(_call(func, paths), partial(_open_output, folder, ending))


def _call(func: Callable[..., object], arguments: Mapping[int | str, object]) -> object:
    named = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return func(*(value for key, value in arguments.items() if key not in named), **named)


def _place_on_grid(image: xr.DataArray, part: Any) -> Any:
    """Take a bare array of the input's shape, as `ndimage.label` returns, to be on its grid."""
    if isinstance(part, np.ndarray) and part.shape == image.shape:
        return drop_marks(image).copy(deep=False, data=part)
    return part


def _open_output(folder: Path, ending: str, part: Any) -> Any:
    if not _is_path(part, folder, ending):
        return part
    path = Path(part) if os.path.lexists(part) else folder / part
    if not path.resolve().is_relative_to(folder):
        raise ValueError(
            f"{part} is not in the folder of the input, so an earlier call may have left it. "
            "Write next to the input, as in path.with_name('output.nii.gz')."
        )
    try:
        return opening.open(path)
    except UnknownFormatError:
        raise ValueError(f"{path.name} is not an image. Read it, and return its content.") from None


def _is_path(part: object, folder: Path, ending: str) -> bool:
    if not isinstance(part, str):
        return isinstance(part, os.PathLike)
    # Unlike Path.exists, this takes any text, however long.
    exists = os.path.lexists(part) or bool(part and os.path.lexists(folder / part))
    # A mistyped name must not pass as text that never changes.
    is_name = part.endswith(ending) and len(part.split()) == 1
    return exists or is_name or part.startswith(str(folder))
