"""Finds the members of a tar file, a gzipped one or a directory, and refuses unsafe ones."""

import gzip
import io
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from neuraltypes.archives.layout import CONFIG, MANIFEST, MAX_MEMBERS
from neuraltypes.configs.values import MAX_CONFIG_BYTES
from neuraltypes.models.errors import ArchiveError, UntrustedError

_LOOKALIKES = {
    b"<": "is a web page, probably from a login or a failed download",
    b"version https://git-lfs": "is a Git LFS pointer: run `git lfs pull` to get the archive",
    b"PK\x03\x04": "is a zip file or a bare torch.save checkpoint, not a .nemo archive",
}
_DAMAGE = (
    *(tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error),
    *(ValueError, OverflowError, MemoryError, RecursionError),  # from absurd extended headers
)


class Window(io.RawIOBase):
    """A stretch of another file, read as a file of its own."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self.size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        view = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        count: int = self._file.readinto(view)  # type: ignore[attr-defined]
        self._position += count
        return count


@dataclass(frozen=True)
class Member:
    file: Callable[[], IO[bytes]]
    start: int
    size: int

    def open(self) -> Window:
        return Window(self.file(), self.start, self.size)


def list_members(path: Path, cleanup: ExitStack) -> dict[str, Member]:
    """The regular files by name. They can be read until `cleanup` closes."""
    members = {}
    found = _in_directory(path, cleanup) if path.is_dir() else _in_file(path, cleanup)
    for count, (name, member) in enumerate(found, 1):
        if count > MAX_MEMBERS:
            raise ArchiveError(f"{path} has more than {MAX_MEMBERS:,} members, which is the limit")
        if member is not None:
            _check_size(path, name, member.size)
            members[name] = member
    return members


def is_inside(name: str) -> bool:
    """Whether a relative path stays in its directory on every system."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


def _check_size(path: Path, name: str, size: int) -> None:
    if name in (CONFIG, MANIFEST) and size > MAX_CONFIG_BYTES:
        raise ArchiveError(f"{path}: {name} is {size:,} bytes; the limit is {MAX_CONFIG_BYTES // 2**20} MiB")


def _in_directory(root: Path, cleanup: ExitStack) -> Iterator[tuple[str, Member | None]]:
    def opened(path: Path) -> IO[bytes]:
        return cleanup.enter_context(path.open("rb"))

    for directory, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(directory, name) for name in [*folders, *files]):
            name = path.relative_to(root).as_posix()
            if (path.is_symlink() and not _is_hub_link(root, path)) or not (path.is_file() or path.is_dir()):
                raise UntrustedError(f"{root}: {name!r} is a link or a device, which a model may not hold")
            yield (
                name,
                Member(cache(partial(opened, path)), 0, path.stat().st_size) if path.is_file() else None,
            )


def _is_hub_link(root: Path, link: Path) -> bool:
    """Hugging Face's cache makes each file of `snapshots/<commit>` a link into `blobs`."""
    snapshots = root.resolve().parent
    target = (link.parent / link.readlink()).parent.resolve()
    return snapshots.name == "snapshots" and target == snapshots.parent / "blobs"


def _in_file(path: Path, cleanup: ExitStack) -> Iterator[tuple[str, Member | None]]:
    file = cleanup.enter_context(path.open("rb"))
    head = file.peek(tarfile.BLOCKSIZE)
    is_gzip = head.startswith(b"\x1f\x8b")
    stream: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
    # A checkpoint is read out of order, which gzip cannot do.
    spool = cleanup.enter_context(tempfile.TemporaryFile()) if is_gzip else None  # noqa: SIM115
    tar = None
    try:
        tar = tarfile.TarFile(fileobj=stream, encoding="utf-8")
        for entry in tar:
            name = _vetted(path, entry)
            if entry.isdir():
                yield name, None
            elif spool is None:
                yield name, Member(lambda: file, entry.offset_data, entry.size)
                if entry.offset_data + entry.size > os.fstat(file.fileno()).st_size:
                    raise EOFError(f"it ends inside {name!r}")
            else:
                yield name, Member(lambda: spool, spool.tell(), entry.size)
                shutil.copyfileobj(Window(stream, entry.offset_data, entry.size), spool, 2**20)
        _check_end(stream, tar.offset)
    except ArchiveError:
        raise
    except _DAMAGE as error:
        if tar is not None or is_gzip or head[257:262] == b"ustar":
            raise ArchiveError(
                f"{path} is cut short or damaged ({error}): copy or download it again"
            ) from None
        raise ArchiveError(f"{path} {_what_else(head)}") from None


def _vetted(path: Path, entry: tarfile.TarInfo) -> str:
    if not is_inside(entry.name):
        raise UntrustedError(f"{path}: the member {entry.name!r} points outside the archive")
    if entry.issparse() or not (entry.isfile() or entry.isdir()):
        raise UntrustedError(f"{path}: the member {entry.name!r} is a link or a special file")
    if entry.size < 0:
        raise tarfile.HeaderError("a negative size")
    return str(PurePosixPath(entry.name))


def _check_end(stream: IO[bytes], offset: int) -> None:
    """tarfile takes a missing or damaged header for the end of the archive."""
    is_gzip = isinstance(stream, gzip.GzipFile)
    if is_gzip:
        # Seeking back would start over. Reading to the end has gzip check its own CRC.
        is_whole = stream.tell() == offset + tarfile.BLOCKSIZE and not any(stream.read(2**20))
    else:
        stream.seek(offset)
        is_whole = stream.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    if not is_whole:
        raise tarfile.ReadError(f"no header at byte {offset:,}")


def _what_else(head: bytes) -> str:
    if not head:
        return "is empty"
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    known = (problem for magic, problem in _LOOKALIKES.items() if start.startswith(magic))
    return next(known, f"is not a .nemo archive, which is a tar file: it starts with {head[:20]!r}")
