"""A Location as a read-only Zarr store."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, NoReturn

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from xvox.storage.location import Location


class ReadingStore(Store):
    """Only an absent key reads as absent, and nothing is ever listed: most servers cannot."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, location: Location) -> None:
        super().__init__(read_only=True)
        self._location, self.absences = location, 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReadingStore) and self._location == other._location

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        read = self._location.child(key).read_if_present
        data = await asyncio.to_thread(read, *_bounds(byte_range))
        if data is None:
            self.absences += 1
            return None
        if not data:
            # zarr would take an empty shard for an absent one.
            raise OSError(f"{self._location.child(key)} is empty or cut short")
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: Any, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._location.child(key).read_if_present, 0, 1) is not None

    async def set(self, key: str, value: Any) -> NoReturn:
        raise PermissionError(f"{self._location} is opened for reading only.")

    async def delete(self, key: str) -> NoReturn:
        raise PermissionError(f"{self._location} is opened for reading only.")

    def list_prefix(self, prefix: str = "") -> AsyncIterator[str]:
        raise NotImplementedError(f"{self._location} cannot be listed.")

    list = list_dir = list_prefix


def _bounds(part: ByteRequest | None) -> tuple[int | None, int | None]:
    if part is None:
        return None, None
    if isinstance(part, RangeByteRequest):
        return part.start, part.end
    return (part.offset if isinstance(part, OffsetByteRequest) else -part.suffix), None
