"""Writes a `.nemo` archive, streaming the weights straight into it."""

import os
import tarfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, BinaryIO

from neuraltypes.archives.background import in_background
from neuraltypes.archives.checkpoint import frame_checksum, write_checkpoint
from neuraltypes.archives.contents import Contents, chunks_of
from neuraltypes.archives.layout import MANIFEST, WEIGHTS
from neuraltypes.archives.members import Member
from neuraltypes.archives.progress import Advance
from neuraltypes.atomic_files import StrPath, replacing

_CHUNK = 2**23


def write_nemo(path: StrPath, contents: Contents, advance: Advance) -> None:
    with replacing(path) as file, closing(_EagerWriter(file, advance)) as writer:
        for name, source in contents.members.items():
            with _member(file, name):
                for chunk in chunks_of(source):
                    writer.write(chunk)
        with _member(file, WEIGHTS):
            start = file.tell()
            write_checkpoint(contents.state, writer.write)
            weights = Member(lambda: file, start, file.tell() - start)
        file.flush()
        checksum = frame_checksum(weights.open())
        file.seek(0, os.SEEK_END)  # on Windows, reading has moved the position
        with _member(file, MANIFEST):
            file.write(contents.sealed({WEIGHTS: checksum}))
        file.write(bytes(2 * tarfile.BLOCKSIZE))
        file.write(bytes(-file.tell() % tarfile.RECORDSIZE))


@contextmanager
def _member(file: BinaryIO, name: str) -> Iterator[None]:
    """Wrap what the block writes as a member. Its GNU header has a fixed length, and gets the size last."""
    entry = tarfile.TarInfo(name)
    entry.mtime = int(time.time())
    header_start = file.tell()
    file.write(entry.tobuf(tarfile.GNU_FORMAT, "utf-8"))
    start = file.tell()
    yield
    entry.size = file.tell() - start
    file.write(bytes(-entry.size % tarfile.BLOCKSIZE))
    file.seek(header_start)
    file.write(entry.tobuf(tarfile.GNU_FORMAT, "utf-8"))
    file.seek(0, os.SEEK_END)


class _EagerWriter:
    """Starts the write-back of each chunk at once, so that the final sync has little left to do."""

    def __init__(self, file: BinaryIO, advance: Advance) -> None:
        self._file, self._advance = file, advance
        self._unsent = 0
        self._sending: list[Future[None]] = []

    def write(self, data: Any) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK):
            count = self._file.write(view[start : start + _CHUNK])
            self._advance(count)
            self._unsent += count
            if self._unsent >= _CHUNK and all(sending.done() for sending in self._sending):
                send = partial(self._send, self._file.tell() - self._unsent, self._unsent)
                self._sending, self._unsent = [in_background(send)], 0

    def close(self) -> None:
        wait(self._sending)

    def _send(self, start: int, size: int) -> None:
        """Linux starts writing these pages out. Where the call is missing or fails, the sync does it all."""
        os.posix_fadvise(self._file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
