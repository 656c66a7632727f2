"""The one warning class of xvox. Errors are the matching built-ins."""

import os
import sys
import warnings
from pathlib import Path

_PACKAGE = f"{Path(__file__).parent}{os.sep}"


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
