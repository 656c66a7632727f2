"""Find orientation bugs in code that works on VoxelData arrays.

``strategies`` and `check_storage_invariance` need hypothesis. The two assertions do not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from xvox.testing.assertions import assert_same_grid, assert_same_place
from xvox.testing.invariance import check_storage_invariance

if TYPE_CHECKING:
    from xvox.testing import strategies as strategies

__all__ = ["assert_same_grid", "assert_same_place", "check_storage_invariance"]


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module(f"{__name__}.strategies")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
