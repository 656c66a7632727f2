"""Imitate, on Linux, what Windows does differently with files."""

import contextlib
import errno
import os
from pathlib import Path
from types import SimpleNamespace

from xvox.storage import staging, target


def denied():
    error = PermissionError(errno.EACCES, "Access is denied")
    error.winerror = 5
    return error


def imitate_windows(monkeypatch):
    """It has msvcrt for fcntl, swaps no folders, and moves or removes nothing that is open."""
    import fcntl

    def locking(descriptor, mode, count):
        assert (mode, count) == (2, 1)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise denied() from None

    def strict(function, may_replace):
        def call(*paths, **options):
            if any(_is_open(Path(path)) for path in paths):
                raise denied()
            if not may_replace and os.path.lexists(paths[-1]):
                raise FileExistsError(errno.EEXIST, "Cannot create a file when it already exists")
            return function(*paths, **options)

        return call

    def import_module(name):
        if name != "msvcrt":
            raise ModuleNotFoundError(name)
        return SimpleNamespace(LK_NBLCK=2, locking=locking)

    monkeypatch.setattr(staging, "importlib", SimpleNamespace(import_module=import_module))
    monkeypatch.setattr(target, "sys", SimpleNamespace(platform="win32"))
    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, strict(getattr(os, name), name != "rename"))


def _is_open(path):
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if link.readlink().is_relative_to(path.absolute()):
                return True
    return False
