"""Replaces a file all at once, or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

type StrPath = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """Gives a new file that is synced to disk and takes the place of `path` if the block succeeds."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "Cannot save over a directory or a device", str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    # Not tempfile's, which only its owner could read.
    partial = target.with_name(f".{target.name[:48]}.{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # there is no old file, or this file system has no modes
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
