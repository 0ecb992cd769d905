"""Replaces a file all at once, or not at all.

The new content is written to a hidden sibling, `.NAME.TOKEN.partial`, which its writer keeps locked. The
system drops the lock when the writer dies, which is how a later save knows that it may delete the sibling.
"""

import errno
import os
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

type StrPath = str | os.PathLike[str]

_NAME_LENGTH = 48
"""How much of a file's name its sibling repeats, so that the sibling's name is never too long."""
_PARTIAL = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{12}\.partial", re.DOTALL)
_IDLE_SECONDS = 3600


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """Gives a new file that is synced to disk and takes the place of `path` if the block succeeds."""
    target = _writable(path)
    with _sibling(target, is_folder=False) as partial:
        with partial.open("r+b") as file:
            _copy_access(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _move(partial, target)


@contextmanager
def replacing_by_name(path: StrPath) -> Iterator[Path]:
    """Like `replacing`, for a library that takes a path and makes temporary files beside it."""
    target = _writable(path)
    with _sibling(target, is_folder=True) as folder:
        new = folder / "new"
        yield new
        with new.open("r+b") as file:
            _copy_access(target if target.exists() else _lock_file(folder), new)
            os.fsync(file.fileno())
        _move(new, target)


def _writable(path: StrPath) -> Path:
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "Cannot save over a directory or a device", str(path))
    # A rename ignores the old file's mode, and `os.access` lets root write to anything.
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(errno.EACCES, "Cannot save over a read-only file", str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _copy_access(old: Path, new: Path) -> None:
    """Give `new` the group, the owner and the mode of `old`, as far as this user and file system may."""
    with suppress(OSError):
        status = old.stat()
        if sys.platform != "win32":
            with suppress(OSError):
                os.chown(new, -1, status.st_gid)
            with suppress(OSError):
                os.chown(new, status.st_uid, -1)
        new.chmod(stat.S_IMODE(status.st_mode))


def _move(new: Path, target: Path) -> None:
    new.replace(target)
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _sibling(target: Path, *, is_folder: bool) -> Iterator[Path]:
    _clear_abandoned(target)
    while True:
        partial = target.with_name(f".{target.name[:_NAME_LENGTH]}.{secrets.token_hex(6)}.partial")
        try:
            if is_folder:
                partial.mkdir(0o700)
            # Not tempfile's, which only its owner could read.
            with _lock_file(partial).open("xb") as lock:
                if sys.platform == "win32":  # which has no such locks, and cannot rename an open file
                    lock.close()
                else:
                    with suppress(OSError):  # some cluster file systems have none either
                        fcntl.flock(lock, fcntl.LOCK_EX)
                if partial.exists():  # or else another save deleted it before it was locked
                    yield partial
                    return
        finally:
            _delete(partial)


def _clear_abandoned(target: Path) -> None:
    for partial in target.parent.glob(".*.partial"):
        with suppress(OSError):  # its writer is alive, or it is not ours to delete
            match = _PARTIAL.fullmatch(partial.name)
            is_same_target = match is not None and match["name"] == target.name[:_NAME_LENGTH]
            # Another machine may be writing another file here, with a lock that this one cannot see.
            if is_same_target or (match and time.time() - partial.stat().st_mtime > _IDLE_SECONDS):
                with _lock_file(partial).open("r+b") as lock:
                    if sys.platform == "win32":  # where a file that its writer has open cannot be deleted
                        lock.close()
                    else:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _delete(partial)


def _lock_file(partial: Path) -> Path:
    return partial / "lock" if partial.is_dir() else partial


def _delete(partial: Path) -> None:
    if partial.is_dir():
        shutil.rmtree(partial, ignore_errors=True)
    else:
        partial.unlink(missing_ok=True)
