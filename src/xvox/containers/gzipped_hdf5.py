"""Let HDF5 seek in a gzipped file, which is then never unpacked into memory or onto a disk."""

import io
import threading
from typing import Any, BinaryIO

from xvox.concurrency.cache import index_cache
from xvox.containers.compression import (
    BEST_DEFLATE_RATIO,
    GZIP_MAGIC,
    Inflater,
    decompress_start,
)
from xvox.storage.location import Location

_BUFFER_BYTES = 2**14
_CHECKPOINT_SHARE = 10  # An inflater's checkpoints take a tenth of the content at most.
_MAX_CHECKPOINT_BYTES = 2**27


def open_if_gzipped(location: Location, file: BinaryIO, checked: bool) -> BinaryIO:
    """Return the unzipped content of ``file``. If ``checked``, verify its checksum first."""
    if not (start := file.read(4096)).startswith(GZIP_MAGIC):
        return file
    length = _parse_length(decompress_start(start))
    if not 0 < length <= file.seek(0, io.SEEK_END) * BEST_DEFLATE_RATIO:
        raise OSError(f"its superblock states a length of {length} bytes")
    # HDF5 opens the file for each read, so the checkpoints must outlive this file object.
    cost = 2**20 + min(length // _CHECKPOINT_SHARE, _MAX_CHECKPOINT_BYTES)
    key = (*location.key, "gzipped HDF5", length)
    content = index_cache().get(key, lambda: _Content(length), lambda _: cost)
    if checked and not content.is_verified:
        content.fill(file, length, memoryview(b""), to_the_end=True)
    return io.BufferedReader(_ContentFile(content, file), _BUFFER_BYTES)


def _parse_length(superblock: bytes) -> int:
    """Return the end of the file, which is the third address in every version of superblock."""
    superblock = superblock.ljust(64, b"\0")
    version = superblock[8]
    first, width = (24 + 4 * version, superblock[13]) if version < 2 else (12, superblock[9])
    return int.from_bytes(superblock[first + 2 * width :][:width], "little")


class _Content:
    """The unzipped bytes of one file, shared by all threads."""

    def __init__(self, length: int) -> None:
        self.length, self.is_verified = length, False
        self._inflater, self._lock = Inflater(length), threading.Lock()

    def fill(
        self, file: BinaryIO, start: int, buffer: memoryview, to_the_end: bool = False
    ) -> None:
        with self._lock:
            try:
                self._inflater.fill(file, start, buffer)
                if to_the_end:
                    self._inflater.finish(file)
                    self.is_verified = True
            except BaseException as error:
                self._inflater = Inflater(self.length)  # It may have stopped within a step.
                if isinstance(error, ValueError):
                    raise OSError(str(error)) from error
                raise


class _ContentFile(io.RawIOBase):
    def __init__(self, content: _Content, file: BinaryIO) -> None:
        self._content, self._file, self._position = content, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._content.length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(self._content.length - self._position, 0)]
        if wanted:
            self._content.fill(self._file, self._position, wanted)
        self._position += len(wanted)
        return len(wanted)
