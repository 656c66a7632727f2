"""The raymarcher's compute pipeline, specialised for a mode."""

import functools
from importlib import resources
from typing import Any

from xvox.bricks.layout import BORDER, BRICK
from xvox.render.device import shared_device
from xvox.render.encode import CELL

# In voxels. Lighting turns the error of whole steps into visible rings.
_STEP, _SHADED_STEP = 1.0, 0.5
_FILES = ("frame", "page_table", "brick", "composite", "march")


@functools.cache
def _module() -> Any:
    folder = resources.files("xvox.render") / "shaders"
    code = "\n".join((folder / f"{name}.wgsl").read_text(encoding="utf-8") for name in _FILES)
    return shared_device().create_shader_module(code=code)


@functools.cache
def raymarcher(mode: str, shading: bool, skipping: bool) -> Any:
    constants = {
        "BRICK": BRICK,
        "BORDER": BORDER,
        "CELL": CELL,
        "STEP": _SHADED_STEP if shading else _STEP,
        "MIP": mode == "mip",
        "SHADING": shading,
        "SKIPPING": skipping,
    }
    return shared_device().create_compute_pipeline(
        layout="auto", compute={"module": _module(), "entry_point": "march", "constants": constants}
    )
