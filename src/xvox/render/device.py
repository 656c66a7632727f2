"""The one graphics device that all views share."""

import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import wgpu

from xvox.render.quick_start import shorten_type_parsing

NORM16 = "texture-format16bit-norm"

_LINUX_REMEDY = (
    "Without a GPU, install Mesa's software Vulkan driver: "
    "`sudo apt-get install mesa-vulkan-drivers` on Debian and Ubuntu, "
    "`sudo dnf install mesa-vulkan-drivers` on Fedora and Red Hat, or without root "
    "conda-forge's mesa-lavapipe, with VK_ICD_FILENAMES set to its lvp_icd JSON file."
)


def find_adapter() -> Any:
    from wgpu.backends import wgpu_native

    shorten_type_parsing(wgpu_native.ffi)
    try:
        with _runtime_dir():
            return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError as error:
        remedy = _LINUX_REMEDY if sys.platform == "linux" else "Update your graphics driver."
        raise RuntimeError(f"Cannot render: there is no graphics adapter. {remedy}") from error


@functools.cache
def shared_device() -> Any:
    adapter = find_adapter()
    return adapter.request_device_sync(required_features=list({NORM16} & set(adapter.features)))


@contextmanager
def _runtime_dir() -> Iterator[None]:
    """Mesa prints errors, which notebooks show in red, if XDG_RUNTIME_DIR is not set."""
    if os.environ.get("XDG_RUNTIME_DIR"):
        yield
        return
    os.environ["XDG_RUNTIME_DIR"] = tempfile.gettempdir()
    try:
        yield
    finally:
        del os.environ["XDG_RUNTIME_DIR"]
