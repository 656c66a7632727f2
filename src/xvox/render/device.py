"""The one graphics device that all views share, and the ways in which it fails.

wgpu-py does not implement ``device.lost``. Most calls on a lost device raise a validation error
that says so, but a submission aborts the process. So every submission directly follows an
encoder's ``finish``, which raises.
Proof that the device ran a submission.

Metal ends work that takes too long, and wgpu goes on as if it had finished. So each submission
leaves a number that no earlier one left, and the host reads it back.
"""

import ctypes
import logging
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import wgpu

from xvox._compat.wgpu import shorten_type_parsing

NORM16 = "texture-format16bit-norm"

_LINUX_REMEDY = (
    "Without a GPU, install Mesa's software Vulkan driver: "
    "`sudo apt-get install mesa-vulkan-drivers` on Debian and Ubuntu, "
    "`sudo dnf install mesa-vulkan-drivers` on Fedora and Red Hat, or without root "
    "conda-forge's mesa-lavapipe, with VK_ICD_FILENAMES set to its lvp_icd JSON file."
)

_lock = threading.Lock()
_device: Any = None
_is_announced = False
_driver_process: int | None = None  # the process that started the driver

MAX_FENCE_INCREMENT = 2**15  # what one submission may add to its number
_HEAD = 64  # bytes before the results, which keeps them aligned


def is_driver_inherited() -> bool:
    """Whether this process is a fork of one that had started the driver."""
    return _driver_process not in (None, os.getpid())


def require_own_driver() -> None:
    """A fork lacks the driver's threads, and would wait for them forever."""
    if is_driver_inherited():
        raise RuntimeError(
            "Cannot render in a process that was forked after its parent had rendered: graphics "
            "drivers do not survive a fork. Start workers with "
            "multiprocessing.get_context('spawn'), or fork them before the first render()."
        )


def find_adapter() -> Any:
    global _driver_process
    require_own_driver()
    _driver_process = os.getpid()
    from wgpu.backends import wgpu_native

    shorten_type_parsing(wgpu_native.ffi)
    try:
        with _runtime_dir():
            return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError as error:
        remedy = _LINUX_REMEDY if sys.platform == "linux" else "Update your graphics driver."
        raise RuntimeError(f"Cannot render: there is no graphics adapter. {remedy}") from error


def shared_device() -> Any:
    """Return the device, which is a new one if the last was lost."""
    global _device
    require_own_driver()
    with _lock:
        if _device is None or is_lost(_device):
            adapter = find_adapter()
            features = list({NORM16} & set(adapter.features))
            _device = adapter.request_device_sync(required_features=features)
            # Releasing a device waits for it, which aborts after a loss and can hang in a fork.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_device))
        return _device


def discard_device(device: Any) -> None:
    global _device
    with _lock:
        if _device is device:
            _device = None


def is_lost(device: Any) -> bool:
    try:
        device.create_buffer(size=4, usage="COPY_DST")
    except wgpu.GPUError as error:
        return reports_loss(error)
    return False


def reports_loss(error: Exception) -> bool:
    return _reports(error, r"device (is |was )?lost")


def reports_no_memory(error: Exception) -> bool:
    return isinstance(error, wgpu.GPUOutOfMemoryError) or _reports(error, "not enough memory")


def _reports(error: Exception, pattern: str) -> bool:
    """wgpu-native passes these faults on as validation errors, so only the text tells them."""
    from_wgpu = isinstance(error, wgpu.GPUError | RuntimeError)
    return from_wgpu and re.search(pattern, str(error), re.IGNORECASE) is not None


def take_notice(device: Any) -> str:
    """Return the notice about a software adapter, but only once in a process."""
    global _is_announced
    if _is_announced or device.adapter.info["adapter_type"] != "CPU":
        return ""
    _is_announced = True
    name = device.adapter.info["device"]
    # The remedy comes early, since a narrow widget cuts the line short.
    return (
        "Slow software rendering: install a GPU driver, or set WGPUPY_WGPU_ADAPTER_NAME to a part "
        f"of another adapter's name. xvox is drawing on the CPU, with {name}."
    )


def log_software_notice(device: Any) -> None:
    """This is no warning, since a program that makes warnings fatal must still draw."""
    if notice := take_notice(device):
        logging.getLogger("xvox").warning(notice)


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


class DroppedWorkError(RuntimeError):
    """The driver did not run what was submitted."""


class Fence:
    def __init__(self, device: Any) -> None:
        self._device, self._number = device, 0
        self._readable: Any = None

    def next_number(self) -> int:
        """Return a number that is out of reach of counting up from the last."""
        self._number = (self._number + 4 * MAX_FENCE_INCREMENT) % 2**32 or 4 * MAX_FENCE_INCREMENT
        return self._number

    def submit(
        self,
        encoder: Any,
        counter: Any,
        results: Any = None,
        size: int = 0,
        take: Callable[[memoryview], None] = lambda _: None,
    ) -> int:
        """Run the commands, wait, and return the first word of the buffer ``counter``.

        ``take`` gets the first ``size`` bytes of ``results`` in place, which spares a copy.
        """
        # An interrupt may leave the buffer mapped, so it is kept only after a whole turn.
        readable, self._readable = self._readable, None
        if readable is None or readable.size < _HEAD + size:
            readable = self._device.create_buffer(size=_HEAD + size, usage="MAP_READ|COPY_DST")
        if size:
            encoder.copy_buffer_to_buffer(results, 0, readable, _HEAD, size)
        encoder.copy_buffer_to_buffer(counter, 0, readable, 0, 4)
        self._device.queue.submit([encoder.finish()])
        readable.map_sync("READ", 0, _HEAD + size)
        mapped = readable.read_mapped(0, _HEAD + size, copy=False)
        number = int.from_bytes(mapped[:4], "little")
        if size:
            take(mapped[_HEAD:])
        readable.unmap()
        self._readable = readable
        return number
