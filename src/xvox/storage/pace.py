"""A deadline that a dripping server misses and a slow, honest one does not."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

# A transfer that averages fewer bytes a second than this runs out of time.
MIN_RATE = 512


@contextlib.asynccontextmanager
async def keep_pace(patience: float) -> AsyncIterator[Callable[[int], None]]:
    """Raise TimeoutError on falling ``patience`` seconds behind. It yields a counter of bytes."""
    now = asyncio.get_running_loop().time
    end = now() + patience

    def count(size: int) -> None:
        nonlocal end
        # Bytes buy time, but a fast start cannot be saved up for a drip.
        end = min(end + size / MIN_RATE, now() + patience)
        deadline.reschedule(end)

    async with asyncio.timeout_at(end) as deadline:
        yield count
