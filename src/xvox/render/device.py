"""The graphics device that all views share, and the fence through which work is submitted."""

import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import wgpu

from xvox._compat.wgpu import is_lost, patch_type_parser, prevent_release

NORM16 = "texture-format16bit-norm"  # the optional feature that allows r16unorm textures
MAX_FENCE_INCREMENT = 2**15  # the most that one submission may add to its fence number
_HEADER_BYTES = 64  # room for the fence number, which keeps the results after it aligned
_LINUX_REMEDY = (
    "Without a GPU, install Mesa's software Vulkan driver: "
    "`sudo apt-get install mesa-vulkan-drivers` on Debian and Ubuntu, "
    "`sudo dnf install mesa-vulkan-drivers` on Fedora and Red Hat, or without root "
    "conda-forge's mesa-lavapipe, with VK_ICD_FILENAMES set to its lvp_icd JSON file."
)

_lock = threading.Lock()
_device: wgpu.GPUDevice | None = None
_is_announced = False
_driver_process: int | None = None  # the process that started the driver


def is_driver_inherited() -> bool:
    """Return whether this process is a fork of one that had started the driver."""
    return _driver_process not in (None, os.getpid())


def require_own_driver() -> None:
    """Raise in a fork, which lacks the driver's threads and would wait for them forever."""
    if is_driver_inherited():
        raise RuntimeError(
            "Cannot render in a process that was forked after its parent had rendered: graphics "
            "drivers do not survive a fork. Start workers with "
            "multiprocessing.get_context('spawn'), or fork them before the first render()."
        )


def find_adapter() -> wgpu.GPUAdapter:
    global _driver_process
    require_own_driver()
    _driver_process = os.getpid()
    patch_type_parser()
    try:
        with _ensure_runtime_dir():
            return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError as error:
        remedy = _LINUX_REMEDY if sys.platform == "linux" else "Update your graphics driver."
        raise RuntimeError(f"Cannot render: there is no graphics adapter. {remedy}") from error


def get_device() -> wgpu.GPUDevice:
    """Return the device of this process. Request a new one at first use, and after a loss."""
    global _device
    require_own_driver()
    with _lock:
        if _device is None or is_lost(_device):
            adapter = find_adapter()
            features = list({NORM16} & set(adapter.features))
            _device = adapter.request_device_sync(required_features=features)
            prevent_release(_device)
        return _device


def find_device() -> wgpu.GPUDevice | None:
    """Like `get_device`, but return None if this process cannot draw."""
    try:
        return get_device()
    except RuntimeError:
        return None


def discard_device(device: wgpu.GPUDevice) -> None:
    global _device
    with _lock:
        if _device is device:
            _device = None


def take_notice(device: wgpu.GPUDevice) -> str:
    """Return the notice about a software adapter, if it is one. It is then never logged."""
    global _is_announced
    if device.adapter.info["adapter_type"] != "CPU":
        return ""
    _is_announced = True
    name = device.adapter.info["device"]
    # The remedy comes early, since a narrow widget cuts the line short.
    return (
        "Slow software rendering: install a GPU driver, or set WGPUPY_WGPU_ADAPTER_NAME to a part "
        f"of another adapter's name. xvox is drawing on the CPU, with {name}."
    )


def log_software_notice(device: wgpu.GPUDevice) -> None:
    """Log the notice. A Python warning would stop programs that turn warnings into errors."""
    if not _is_announced and (notice := take_notice(device)):
        logging.getLogger("xvox").warning(notice)


@contextmanager
def _ensure_runtime_dir() -> Iterator[None]:
    """Set XDG_RUNTIME_DIR for a moment. Without it Mesa prints errors, which notebooks show."""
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
    """Submits commands, and reads back a number which proves that the device ran them.

    Metal aborts work that takes too long, and wgpu carries on as if it had finished. So each
    submission writes a new number to a buffer, and the caller checks what comes back.
    """

    def __init__(self, device: wgpu.GPUDevice) -> None:
        self._device = device
        self._number = 0
        self._readable: wgpu.GPUBuffer | None = None

    def next_number(self) -> int:
        """Return a nonzero number that the previous submission cannot have counted up to."""
        self._number = (self._number + 4 * MAX_FENCE_INCREMENT) % 2**32 or 4 * MAX_FENCE_INCREMENT
        return self._number

    def submit(
        self,
        encoder: wgpu.GPUCommandEncoder,
        counter: wgpu.GPUBuffer,
        results: wgpu.GPUBuffer | None = None,
        size: int = 0,
        consume: Callable[[memoryview], None] = lambda _: None,
    ) -> int:
        """Run the commands, wait for them, and return the first word of ``counter``.

        ``consume`` receives a view of the first ``size`` bytes of ``results``, which saves a copy.
        """
        total = _HEADER_BYTES + size
        # An interrupt may leave the buffer mapped, so it is reused only if this call completes.
        readable, self._readable = self._readable, None
        if readable is None or readable.size < total:
            readable = self._device.create_buffer(size=total, usage="MAP_READ|COPY_DST")
        if size:
            encoder.copy_buffer_to_buffer(results, 0, readable, _HEADER_BYTES, size)
        encoder.copy_buffer_to_buffer(counter, 0, readable, 0, 4)
        # On a lost device `submit` aborts the process, but `finish` raises just before it.
        self._device.queue.submit([encoder.finish()])
        readable.map_sync("READ", 0, total)
        mapped = readable.read_mapped(0, total, copy=False)
        number = int.from_bytes(mapped[:4], "little")
        if size:
            consume(mapped[_HEADER_BYTES:])
        readable.unmap()
        self._readable = readable
        return number
