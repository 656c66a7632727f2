"""`Target`, through which every writer stores its files.

Files are collected in a staging folder, and `Target.commit` then moves the result into place. A
failure at any moment leaves the old volume whole.
"""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from xvox.storage import staging
from xvox.storage.location import Location
from xvox.storage.staging import StagedWrite, name_leftover, retry

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_WINDOWS_DEVICE = re.compile(r"(?i)(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[1-9¹²³]) *(\.|$)")


@dataclass(frozen=True)
class Target:
    """A file or folder that is being written. Nobody sees it until `commit`.

    A key is a path inside the folder, with forward slashes; the empty key is the target itself. A
    target can be sent to dask's workers, which may put files in any order, and more than once.
    """

    destination: Path
    overwrite: bool
    staged: StagedWrite
    root: Path

    @property
    def location(self) -> Location:
        """Where the files that have been put can be read back."""
        return Location.parse(self.root)

    @property
    def is_shared(self) -> bool:
        """Whether dask's workers can write to the paths of `make_temporary_path`."""
        return True

    def fetch_neighbours(self, stem: str) -> None:
        """Make the files that start with ``stem`` visible beside ``destination``, as on a disk."""

    def child(self, key: str) -> "Target":
        return replace(self, root=self.root / key)

    def scratch(self, name: str) -> "Target":
        """Return a target for intermediate files, which are never committed."""
        return replace(self, root=self.staged.scratch / name)

    def make_temporary_path(self) -> Path:
        """Return an unused local path, for a file that will be passed to `put_file`."""
        return self.staged.scratch / uuid.uuid4().hex

    def put(self, key: str, *pieces: bytes) -> None:
        """Store the pieces as one file, whole or not at all."""
        temporary = self.make_temporary_path()
        with require_shared_disk(self.staged.scratch.parent), temporary.open("wb") as file:
            file.writelines(pieces)
        self.put_file(key, temporary)

    def put_file(self, key: str, file: Path) -> None:
        """Move a finished temporary file to ``key``."""
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        retry(file.replace, self.root / key)

    def remove(self, key: str = "") -> None:
        staging.remove(self.root / key)

    def commit(self, companions: Mapping[Path, bytes | None] | None = None) -> None:
        """Move the result to its destination. A writer calls this once, as its last step.

        ``companions`` are files beside the destination, such as a sidecar. They get their new
        content together with it, or are removed if that is None.
        """
        companions = companions or {}
        changed = {path: new for path, new in companions.items() if not has_content(path, new)}
        taken = next(filter(Path.exists, (self.destination, *changed)), None)
        if taken and not self.overwrite:
            raise FileExistsError(f"{taken} appeared during the write. Pass overwrite=True.")
        staged_files = {}
        for path, content in changed.items():
            if content is not None:
                staged_files[path] = self.staged.result.with_name(path.name)
                staged_files[path].write_bytes(content)
        try:
            self._move_into_place(staged_files, list(filter(os.path.lexists, changed)))
        except OSError as error:
            if not staging.is_blocked(error):
                raise
            self.staged.keep()
            raise PermissionError(self._explain_block(staged_files, error)) from error
        if self.overwrite:
            self._remove_replaced([self.destination, *companions])

    def _move_into_place(self, companions: Mapping[Path, Path], outdated: list[Path]) -> None:
        """``companions`` maps each new companion's destination to its staged file."""
        result, destination = self.staged.result, self.destination
        if destination.exists():
            for new in (result, *companions.values()):
                staging.flush(new)
            if not (companions or outdated):
                if result.is_file() and destination.is_file():
                    retry(result.replace, destination)
                    return
                if _exchange(result, destination):
                    return
            # The old volume is moved away first and the new one arrives last, so that neither is
            # ever beside the other's companions.
            outdated = [destination, *outdated]
        moves = [(path, name_leftover(path, self.staged.token, "old")) for path in outdated]
        moves += [*((new, path) for path, new in companions.items()), (result, destination)]
        try:
            for source, goal in moves:
                _move(source, goal)
        except BaseException:
            for source, goal in reversed(moves):
                if os.path.lexists(goal) and not os.path.lexists(source):
                    _move(goal, source)
            raise

    def _explain_block(self, companions: Mapping[Path, Path], error: OSError) -> str:
        old = name_leftover(self.destination, self.staged.token, "old")
        others = ", ".join(new.name for new in companions.values() if new.exists())
        return (
            f"Cannot put {self.destination} in place ({error.strerror or error}): another program "
            f"may have it open. The finished result is kept at {self.staged.result}"
            f"{others and f', beside {others}'}. Close that program, and then move the result."
        ) + (f" The old one is at {old}." if old.exists() else "")

    def _remove_replaced(self, paths: list[Path]) -> None:
        """Remove the old versions that this save, or a killed one, has set aside."""
        for folder in {path.parent for path in paths}:
            names = [path.name for path in paths if path.parent == folder]
            for old, token in staging.find_leftovers(folder, names, "old"):
                # Another save that is still running may need its own to roll back.
                is_running = name_leftover(self.destination, token, "partial").exists()
                if token == self.staged.token or not is_running:
                    staging.remove(old)


@contextlib.contextmanager
def open_target(destination: Path, overwrite: bool) -> Iterator[Target]:
    """Yield a new target. Whatever has not been committed is removed afterwards."""
    with staging.stage_write(destination) as staged:
        yield Target(destination, overwrite, staged, staged.result)


@contextlib.contextmanager
def require_shared_disk(folder: Path) -> Iterator[None]:
    """Explain the error of a worker that cannot see the staging folder."""
    try:
        yield
    except FileNotFoundError:
        raise OSError(
            f"{folder} is not there. On a cluster, every worker must see the target's folder "
            "under the same path."
        ) from None


def is_windows_device(name: str) -> bool:
    """Return True for a name that Windows reserves, such as "nul", which no file can have."""
    return bool(_WINDOWS_DEVICE.match(name))


def has_content(path: Path, content: bytes | None) -> bool:
    """Return True if the file has this content, or is absent and ``content`` is None."""
    if content is None:
        return not os.path.lexists(path)
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _move(source: Path, destination: Path) -> None:
    try:
        retry(source.rename, destination)
    except OSError as error:
        # If the volume is a link to another disk, its companions are not on the staging disk.
        if error.errno != errno.EXDEV:
            raise
        shutil.move(source, destination)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically. Return False if the system or the disk cannot."""
    if sys.platform == "win32":
        return False
    system, paths = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    if hasattr(system, "renameat2"):
        return not system.renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE)
    return hasattr(system, "renamex_np") and not system.renamex_np(*paths, _RENAME_EXCHANGE)
