"""Read the members of a local or remote zip file, without unpacking the whole file."""

import bz2
import lzma
import struct
import zipfile
import zlib
from collections.abc import Collection
from typing import Any

from xvox.concurrency.cache import SharedCache, index_cache
from xvox.concurrency.pools import per_process
from xvox.storage.transport import Part, Span, SpanFile, TooLargeError, Transport

MAX_PACKED_MEMBER = 2**30
MAX_DIRECTORY = 2**28

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_unpacked = per_process(lambda: SharedCache(2**28))


class _DirectoryFile(SpanFile):
    """Limit the size of zipfile's reads, since it trusts the size that the archive states."""

    def read(self, size: int = -1) -> bytes:
        if size > MAX_DIRECTORY:
            raise ValueError(
                f"its directory is over the limit of {MAX_DIRECTORY >> 20} MiB. Unpack it."
            )
        return super().read(size) or b""


class _Directory:
    def __init__(self, outer: Transport, path: str) -> None:
        try:
            members = zipfile.ZipFile(_DirectoryFile(outer, path)).infolist()
        except zipfile.BadZipFile as error:
            raise ValueError(f"it is not a whole zip file ({error}). Copy it again.") from error
        # Some Windows tools write backslashes. If two members share a name, the last wins.
        self.members = {member.filename.replace("\\", "/"): member for member in members}
        self.starts: dict[str, int] = {}


class Archive(Transport):
    """A transport whose paths are the names of a zip file's members, after a leading slash."""

    def __init__(self, outer: Transport, path: str) -> None:
        super().__init__(outer.meter)
        self._outer, self._path, self.threads = outer, path, outer.threads

    @property
    def _directory(self) -> _Directory:
        return index_cache().get(
            (self.meter.token, self._path),
            lambda: _Directory(self._outer, self._path),
            lambda directory: 600 * len(directory.members),
        )

    def find_top_folders(self, names: Collection[str]) -> list[str]:
        """Return the shallowest folders that contain a file with one of ``names``."""
        parts = (f"/{member}".rpartition("/") for member in self._directory.members)
        folders = {folder for folder, _, name in parts if name in names}
        depth = min((folder.count("/") for folder in folders), default=0)
        return sorted(folder for folder in folders if folder.count("/") == depth)

    def stamp(self, path: str) -> object:
        return self._outer.stamp(self._path)

    def require_unchanged(self, path: str, stamp: object) -> None:
        self._outer.require_unchanged(self._path, stamp)

    def _find_member(self, path: str) -> zipfile.ZipInfo:
        if (member := self._directory.members.get(path.lstrip("/"))) is None:
            raise FileNotFoundError("it is not in the archive")
        if member.flag_bits & 1:
            raise PermissionError("the archive is encrypted; unpack it first")
        return member

    def read_whole(self, path: str, limit: int) -> bytes:
        member = self._find_member(path)
        if member.file_size > limit:
            raise TooLargeError(limit)
        return self._unpack(member)

    def _read_span(self, path: str, span: Span) -> Part:
        member = self._find_member(path)
        cut = span.within(member.file_size)
        if member.compress_type == zipfile.ZIP_STORED:
            return Part(self._read_stored(member, cut), member.file_size)
        if member.file_size > MAX_PACKED_MEMBER:
            raise OSError("it is compressed in the archive and over 1 GiB; unpack the archive")
        key = (self.meter.token, path)
        return Part(_unpacked().get(key, lambda: self._unpack(member), len)[cut], member.file_size)

    def _unpack(self, member: zipfile.ZipInfo) -> bytes:
        if member.compress_type == zipfile.ZIP_STORED:
            data = self._read_stored(member, slice(0, member.file_size))
        elif member.compress_size > 2 * member.file_size + 2**16:
            raise OSError("it is corrupt: it is far larger compressed than uncompressed")
        else:
            data = _decompress(self._read_stored(member, slice(0, member.compress_size)), member)
        if len(data) != member.file_size or zlib.crc32(data) != member.CRC:
            raise OSError("it is corrupt: its checksum in the archive does not match")
        return data

    def _read_stored(self, member: zipfile.ZipInfo, cut: slice) -> bytes:
        starts, offset = self._directory.starts, member.header_offset
        if member.filename not in starts:
            magic, *lengths = _LOCAL_HEADER.unpack(self._read_outer(offset, _LOCAL_HEADER.size))
            if magic != b"PK\x03\x04":
                raise OSError("the archive is corrupt")
            starts[member.filename] = offset + _LOCAL_HEADER.size + sum(lengths)
        return self._read_outer(starts[member.filename] + cut.start, cut.stop - cut.start)

    def _read_outer(self, start: int, length: int) -> bytes:
        if length <= 0:
            return b""
        try:
            data = self._outer.read_span(self._path, Span(start, start + length)).data
        except FileNotFoundError:
            raise OSError("the archive has been moved or deleted since it was opened") from None
        if len(data) != length:
            raise OSError("the archive is cut short")
        return data


def _decompress(packed: bytes, member: zipfile.ZipInfo) -> bytes:
    """Stop at the stated size. zipfile checks the size only after decompressing everything."""
    decoder: Any
    if member.compress_type == zipfile.ZIP_DEFLATED:
        decoder = zlib.decompressobj(-zlib.MAX_WBITS)
    elif member.compress_type == zipfile.ZIP_BZIP2:
        decoder = bz2.BZ2Decompressor()
    elif member.compress_type == zipfile.ZIP_LZMA:
        # A .lzma file has the same five bytes of properties, followed by a size: here "unknown".
        decoder = lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=MAX_PACKED_MEMBER)
        packed = packed[4:9] + b"\xff" * 8 + packed[9:]
    else:
        raise OSError(
            f"it is compressed by zip's method {member.compress_type}; unpack the archive"
        )
    try:
        return bytes(decoder.decompress(packed, max(member.file_size, 1)))
    except (zlib.error, lzma.LZMAError, OSError, EOFError) as error:
        raise OSError(f"it cannot be unpacked from the archive: {error}") from error
