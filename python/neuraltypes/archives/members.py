"""Finds the members of a tar file, a safetensors file or a directory, and refuses unsafe ones."""

import errno
import gzip
import io
import os
import shutil
import sys
import tarfile
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any, cast

from neuraltypes.archives.layout import CONFIG, MANIFEST, MAX_MEMBERS
from neuraltypes.archives.safetensors_header import (
    MEMBER_PREFIX,
    Header,
    embedded_members,
    is_safetensors,
    read_header,
)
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
_SEEKING = threading.Lock()


@dataclass(frozen=True)
class Member:
    """A range of bytes in a file."""

    file: Callable[[], IO[bytes]]
    start: int
    size: int

    def open(self) -> Window:
        return Window(self)

    def version(self) -> object:
        """Changes when the file is written to."""
        with suppress(io.UnsupportedOperation):  # it is in memory
            status = os.fstat(self.file().fileno())
            return status.st_size, status.st_mtime_ns
        return None


class Window(io.RawIOBase):
    """A member, read as a file of its own."""

    def __init__(self, member: Member) -> None:
        self._member, self.size, self._position = member, member.size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.size - self._position)]
        file, offset, done = self._member.file(), self._member.start + self._position, 0
        while done < len(view) and (count := _read_at(file, view[done:], offset + done)):
            done += count  # Linux reads at most 2 GiB at once
        self._position += done
        return done


def _read_at(file: IO[bytes], view: memoryview, offset: int) -> int:
    """Read without the file's position, which threads and forked processes share."""
    if isinstance(file, io.BytesIO):
        data = memoryview(file.getvalue())[offset : offset + len(view)]
        view[: len(data)] = data
        return len(data)
    if sys.platform == "win32":  # which has no such read, and no fork
        with _SEEKING:
            file.seek(offset)
            return file.readinto(view)
    return os.preadv(file.fileno(), [view], offset)


@dataclass(frozen=True)
class Listing:
    members: dict[str, Member]
    """The regular files by name."""
    safetensors: tuple[Member, Header] | None = None
    """For a safetensors file: all of it, and its header."""


def list_members(path: Path, cleanup: ExitStack) -> Listing:
    """What is in a file or a directory. The members can be read until `cleanup` closes."""
    if path.is_dir():
        return Listing(_counted(path, _in_directory(path, cleanup)))
    file = cleanup.enter_context(path.open("rb"))
    head = file.peek(tarfile.BLOCKSIZE)
    whole = Member(lambda: file, 0, os.fstat(file.fileno()).st_size)
    if not is_safetensors(head):
        return Listing(_counted(path, _in_tar(path, whole, head, cleanup)))
    header = read_header(path, file)
    return Listing(_counted(path, _in_safetensors(path, whole, header)), (whole, header))


@contextmanager
def unpacking(source: object) -> Iterator[None]:
    """Put this around writes to temporary files."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ArchiveError(
            f"there is no room in {tempfile.gettempdir()} to unpack {source} ({error.strerror}): "
            "free some space there, or set TMPDIR to a directory on a larger disk"
        ) from error


def is_inside(name: str) -> bool:
    """Whether a relative path stays in its directory on every system."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


def _counted(path: Path, found: Iterator[tuple[str, Member | None]]) -> dict[str, Member]:
    members = {}
    for count, (name, member) in enumerate(found, 1):
        if count > MAX_MEMBERS:
            raise ArchiveError(f"{path} has more than {MAX_MEMBERS:,} members, which is the limit")
        if member is not None:
            _check_size(path, name, member.size)
            members[name] = member
    return members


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


def _in_safetensors(path: Path, whole: Member, header: Header) -> Iterator[tuple[str, Member]]:
    for name, data in embedded_members(path, header):
        yield _vetted_name(path, name), Member(cache(partial(io.BytesIO, data)), 0, len(data))
    for name, tensor in header.tensors.items():
        if name.startswith(MEMBER_PREFIX):
            member = Member(whole.file, tensor.start, tensor.size)
            yield _vetted_name(path, name.removeprefix(MEMBER_PREFIX)), member


def _in_tar(
    path: Path, whole: Member, head: bytes, cleanup: ExitStack
) -> Iterator[tuple[str, Member | None]]:
    is_gzip = head.startswith(b"\x1f\x8b")
    stream: Any = gzip.GzipFile(fileobj=whole.file()) if is_gzip else whole.file()
    spool = _spool(cleanup) if is_gzip else None  # a checkpoint is read out of order, which gzip cannot do
    tar = None
    try:
        tar = tarfile.TarFile(fileobj=stream, encoding="utf-8")
        for entry in tar:
            name = _vetted(path, entry)
            if entry.isdir():
                yield name, None
            elif spool is None:
                yield name, Member(whole.file, entry.offset_data, entry.size)
                if entry.offset_data + entry.size > whole.size:
                    raise EOFError(f"it ends inside {name!r}")
            else:
                yield name, Member(lambda: spool, spool.tell(), entry.size)
                with unpacking(path):
                    shutil.copyfileobj(cast("IO[bytes]", tar.extractfile(entry)), spool, 2**20)
                    spool.flush()
        _check_end(stream, tar.offset)
    except ArchiveError:
        raise
    except _DAMAGE as error:
        if tar is not None or is_gzip or head[257:262] == b"ustar":
            raise ArchiveError(
                f"{path} is cut short or damaged ({error}): copy or download it again"
            ) from None
        raise ArchiveError(f"{path} {_what_else(head)}") from None


def _spool(cleanup: ExitStack) -> IO[bytes]:
    spool = tempfile.TemporaryFile()  # noqa: SIM115

    @cleanup.callback
    def close() -> None:
        with suppress(OSError):  # closing tries again to write what a full disk has refused
            spool.close()

    return spool


def _vetted(path: Path, entry: tarfile.TarInfo) -> str:
    name = _vetted_name(path, entry.name)
    if entry.issparse():
        raise ArchiveError(
            f"{path}: the member {entry.name!r} is stored as a sparse file, which cannot be read in place. "
            "Unpack the archive with tar and restore the directory, or pack it again without --sparse"
        )
    if not (entry.isfile() or entry.isdir()):
        raise UntrustedError(f"{path}: the member {entry.name!r} is a link or a special file")
    if entry.size < 0:
        raise tarfile.HeaderError("a negative size")
    return name


def _vetted_name(path: Path, name: str) -> str:
    if not is_inside(name):
        raise UntrustedError(f"{path}: the member {name!r} points outside the archive")
    return str(PurePosixPath(name))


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
    return next(
        known,
        f"is not a .nemo archive, which is a tar file, nor a safetensors file: it starts with {head[:20]!r}",
    )
