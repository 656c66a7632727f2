"""Proof that the device ran a submission.

Metal ends work that takes too long, and wgpu goes on as if it had finished. So each submission
leaves a number that no earlier one left, and the host reads it back.
"""

from collections.abc import Callable
from typing import Any

MAX_COUNTED = 2**15  # what one submission may add to its number
_HEAD = 64  # bytes before the results, which keeps them aligned


class DroppedWorkError(RuntimeError):
    """The driver did not run what was submitted."""


class Receipt:
    def __init__(self, device: Any) -> None:
        self._device, self._number = device, 0
        self._readable: Any = None

    def next_number(self) -> int:
        """Return a number that is out of reach of counting up from the last."""
        self._number = (self._number + 4 * MAX_COUNTED) % 2**32 or 4 * MAX_COUNTED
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
