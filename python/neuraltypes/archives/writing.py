"""Writes a `.nemo` archive, streaming the weights straight into it."""

import os
import shutil
import tarfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from neuraltypes.archives.archive import Manifest
from neuraltypes.archives.layout import CONFIG, MANIFEST, MAX_MEMBERS, WEIGHTS
from neuraltypes.atomic_files import StrPath, replacing
from neuraltypes.configs import references, yaml_text
from neuraltypes.configs.values import Config
from neuraltypes.models.errors import ArchiveError

_WRITEBACK_BYTES = 8 * 2**20


def write_archive(
    path: StrPath, manifest: Manifest, config: Config, files: Mapping[str, Path], state: Mapping[str, Any]
) -> None:
    """Replace `path` with an archive, unless it is one that we would refuse to read."""
    text = yaml_text.render(config)
    yaml_text.check_limits(text, f"cannot save {path}")
    references.refuse_resolvers(config, f"cannot save {path}")
    if len(files) + 3 > MAX_MEMBERS:
        raise ArchiveError(f"cannot save {path}: an archive may have at most {MAX_MEMBERS:,} members")
    if empty := [name for name, value in state.items() if torch.is_tensor(value) and value.is_meta]:
        raise ArchiveError(f"cannot save {path}: {empty[0]} is on the meta device, so it has no values")
    with replacing(path) as file:
        for name, data in (MANIFEST, manifest.to_bytes()), (CONFIG, text):
            with _member(file, name):
                file.write(data)
        for name, source in files.items():
            with _member(file, name), source.open("rb") as artifact:
                shutil.copyfileobj(artifact, file)
        with _member(file, WEIGHTS):
            _write_weights(state, file)
        file.write(bytes(2 * tarfile.BLOCKSIZE))
        file.write(bytes(-file.tell() % tarfile.RECORDSIZE))


@contextmanager
def _member(file: BinaryIO, name: str) -> Iterator[None]:
    """Makes what the block writes a member. A GNU header's length does not depend on the size in it."""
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


def _write_weights(state: Mapping[str, Any], file: BinaryIO) -> None:
    computed_crcs = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    writer = _EagerWriter(file)
    try:
        torch.save(state, writer)  # type: ignore[arg-type]
    finally:
        torch.serialization.set_crc32_options(computed_crcs)
    if writer.error is not None:
        raise writer.error


class _EagerWriter:
    """Has the disk take what is written while torch computes the next checksums, not only at the end."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._start = self._end = file.tell()
        self.error: OSError | None = None
        """The first failure, which torch would turn into "unexpected pos" if it were raised."""

    def write(self, data: Any) -> None:
        if self.error is not None:
            return
        try:
            self._end += self._file.write(data)
        except OSError as error:
            self.error = error
        if self._end - self._start >= _WRITEBACK_BYTES:
            # Linux starts writing these pages out, and does not wait. Other systems may lack the call.
            with suppress(AttributeError, OSError):
                os.posix_fadvise(self._file.fileno(), self._start, 0, os.POSIX_FADV_DONTNEED)
            self._start = self._end

    def flush(self) -> None:
        """torch asks for this, but the file is flushed when it is whole."""
