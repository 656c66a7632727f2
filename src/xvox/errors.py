"""xvox's warning class, and the error for a missing extra. Other errors are built-in types."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = f"{Path(__file__).parent}{os.sep}"
_EXTRA_PACKAGES = {
    "bruker": "brukerapi",
    "cluster": "distributed",
    "dicom-codecs": "imagecodecs",
    "hdf5": "h5py",
    "matplotlib": "matplotlib",
    "registration": "SimpleITK",
    "slides": "imagecodecs",
    "testing": "hypothesis",
    "transforms": "nitransforms SimpleITK",
}


class XvoxWarning(UserWarning):
    """Something was assumed or left out.

    Make these fatal with ``warnings.simplefilter("error", xvox.XvoxWarning)``.
    """


def warn(message: str) -> None:
    """Warn at the caller's own line, however deep in xvox the cause is found."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, XvoxWarning, stacklevel=level)


def describe_missing_extra(extra: str, needed_by: object) -> str:
    return (
        f"{needed_by} needs the extra xvox[{extra}]. Run: pip install {_EXTRA_PACKAGES[extra]}, "
        f"or: pip install 'xvox[{extra}]'"
    )


@contextmanager
def require_extra(extra: str, needed_by: object) -> Iterator[None]:
    """Turn a failed import inside the block into an error that says what to install."""
    try:
        yield
    except ImportError as error:
        raise ImportError(describe_missing_extra(extra, needed_by)) from error
