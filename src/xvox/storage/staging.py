"""Write in a staging folder beside the target, so that a failure leaves the target whole.

`Target` builds on this for volumes, and `replace_file` for single files such as pictures.
"""

import contextlib
import errno
import importlib
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

LEFTOVER = re.compile(r"(?s).+\.(?:[0-9a-f]{8}\.partial|xvox-[0-9a-f]{8}\.old)")

_LOCK, _KEPT = "lock", "finished"
_MAX_NAME_LENGTH = 255 - len(".xvox-01234567.old")
_LOCKED_BYTE = 2**30  # Windows refuses reads of a locked byte, so it lies past the file's end.
_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, *[1.0] * 9)


class StagedWrite(NamedTuple):
    """``result`` does not exist yet. ``scratch`` is an empty folder on the same disk."""

    result: Path
    scratch: Path
    token: str

    def keep(self) -> None:
        """Mark the staging folder, so that neither this save nor a later one removes it."""
        self.result.with_name(_KEPT).touch()


def name_leftover(target: Path, token: str, kind: str) -> Path:
    """Return the path of a save's staging folder ("partial") or of the replaced target ("old")."""
    name = target.name
    if len(encoded := os.fsencode(name)) > _MAX_NAME_LENGTH:
        name = f"{name[:50]}~{zlib.crc32(encoded):08x}"
    # Without "xvox-", a user's backup such as a.nii.20260101.old would look like ours.
    prefix = "xvox-" if kind == "old" else ""
    return target.with_name(f"{name}.{prefix}{token}.{kind}")


def find_leftovers(folder: Path, names: list[str], kind: str) -> Iterator[tuple[Path, str]]:
    """Yield each leftover of the targets with these names, and its save's token."""
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):  # noqa: PTH208
            if entry.endswith(kind) and LEFTOVER.fullmatch(entry):
                token = entry.removesuffix(f".{kind}")[-8:]
                if folder / entry in (name_leftover(folder / name, token, kind) for name in names):
                    yield folder / entry, token


@contextlib.contextmanager
def stage_write(target: Path) -> Iterator[StagedWrite]:
    """Yield a new staging folder, and remove it afterwards. Also remove those of killed saves."""
    for abandoned, _ in find_leftovers(target.parent, [target.name], "partial"):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(abandoned, target)
    folder = name_leftover(target, token := _make_token(), "partial")
    try:
        # The lock ends with the process, which is how a later save recognises a killed one.
        with _create_lock_file(folder) as lock:
            if not _lock(lock):
                lock.close()
                (folder / _LOCK).unlink(missing_ok=True)
            (folder / "scratch").mkdir(parents=True)
            yield StagedWrite(folder / "result", folder / "scratch", token)
    finally:
        if not os.path.lexists(folder / _KEPT):
            remove(folder)


def _make_token() -> str:
    return uuid.uuid4().hex[:8]


def _create_lock_file(folder: Path) -> BinaryIO:
    while True:
        folder.mkdir(parents=True)
        # Another save may have removed the folder while it was empty.
        with contextlib.suppress(FileNotFoundError):
            return (folder / _LOCK).open("wb")


def _lock(file: BinaryIO) -> bool:
    """Return False if the file is locked already, or its disk has no locks."""
    try:
        try:
            fcntl = importlib.import_module("fcntl")
        except ImportError:
            msvcrt = importlib.import_module("msvcrt")
            file.seek(_LOCKED_BYTE)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError):
        return False
    return True


def _remove_if_abandoned(folder: Path, target: Path) -> None:
    names = {path.name for path in folder.iterdir()}
    if names <= {_LOCK}:
        (folder / _LOCK).unlink(missing_ok=True)
        folder.rmdir()
        return
    # The file is closed again first, since Windows renames no folder with an open file in it.
    with (folder / _LOCK).open("rb+") as lock:
        is_abandoned = _lock(lock) and not (folder / _KEPT).exists()
    if is_abandoned:
        # If its writer is still running on another machine, the rename makes that save fail.
        remove(folder.rename(name_leftover(target, _make_token(), "partial")))


def remove(path: Path) -> None:
    """Remove what can be removed. Metadata goes first, so that no half store is left that opens."""
    if path.is_symlink() or path.is_file():
        with contextlib.suppress(OSError):
            path.unlink()
        return
    folders = []
    for folder, inner, files in os.walk(path):
        folders.append(Path(folder))
        links = [name for name in inner if Path(folder, name).is_symlink()]
        for name in (*files, *links):
            if Path(folder, name) != path / _LOCK:
                with contextlib.suppress(OSError):
                    Path(folder, name).unlink()
    for empty in reversed(folders):
        with contextlib.suppress(OSError):
            # A folder that cannot be emptied keeps its lock file, so the next save tries again.
            if empty == path and list(path.iterdir()) == [path / _LOCK]:
                (path / _LOCK).unlink()
            empty.rmdir()


def is_blocked(error: OSError) -> bool:
    """Windows refuses to rename what a virus scanner, an indexer or a viewer has open."""
    return isinstance(error, PermissionError) or error.errno == errno.EBUSY


def retry(action: Callable[[Path], object], path: Path) -> None:
    """Call ``action(path)``, and try again for ten seconds while it is blocked."""
    for pause in _PAUSES:
        try:
            action(path)
            return
        except OSError as error:
            if not is_blocked(error):
                raise
        time.sleep(pause)
    action(path)


def flush(path: Path) -> None:
    """Flush new files to disk before the old ones are removed, in case the power fails."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        retry(_sync, file)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def is_within(inner: Path, outer: Path) -> bool:
    """Return True if ``inner`` is ``outer`` or inside it, despite case, links and mounts."""
    for path in (inner, *inner.parents) if inner.is_absolute() else ():
        with contextlib.suppress(OSError):
            if path.samefile(outer):
                return True
    return False


@contextlib.contextmanager
def rewrite_file(target: Path) -> Iterator[Path]:
    """Yield a path to write. That file then replaces ``target``, and takes over its mode."""
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only. Make it writable, or work on a copy.")
    with stage_write(target) as staged:
        yield staged.result
        if target.exists():
            flush(staged.result)
            # Some disks have no modes.
            with contextlib.suppress(OSError):
                shutil.copymode(target, staged.result)
        retry(staged.result.replace, target)


def replace_file(target: Path, content: bytes) -> None:
    """Write a picture, a page or a state whole or not at all. A link is followed."""
    with explain_disk_errors(str(target)):
        if target.is_fifo() or target.is_char_device():
            target.write_bytes(content)
            return
        with rewrite_file(target.resolve()) as result:
            result.write_bytes(content)


@contextlib.contextmanager
def explain_disk_errors(name: str) -> Iterator[None]:
    """Name the target in errors from the system, which name the staging folder or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        remedy = "Check the path and its rights, and close any program that has it open"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Make room, or save elsewhere"
        message = f"Cannot write {name} ({error.strerror}); nothing was changed. {remedy}."
        raise OSError(error.errno, message) from error
