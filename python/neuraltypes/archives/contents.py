"""The contents of an archive, as the writer of either format takes them."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from neuraltypes.archives.manifest import Manifest
from neuraltypes.archives.portable_state import State
from neuraltypes.models.errors import ArchiveError

_CHUNK = 2**22


@dataclass(frozen=True)
class LargeFile:
    """A member that is copied from disk, where it must still have this digest."""

    path: Path
    size: int
    sha256: str


type Source = bytes | LargeFile


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    """It has no checksums yet."""
    members: Mapping[str, Source]
    """All but the manifest and the weights."""
    state: State

    def sealed(self, checksums: Mapping[str, str]) -> bytes:
        """The manifest, with the checksums of the members, and those of what the writer has added."""
        own = {name: checksum_of(source) for name, source in self.members.items()}
        return replace(self.manifest, checksums=own | dict(checksums)).to_bytes()


def checksum_of(source: Source) -> str:
    return source.sha256 if isinstance(source, LargeFile) else hashlib.sha256(source).hexdigest()


def size_of(source: Source) -> int:
    return source.size if isinstance(source, LargeFile) else len(source)


def chunks_of(source: Source) -> Iterator[bytes]:
    if not isinstance(source, LargeFile):
        yield source
        return
    if not source.path.is_file():
        raise ArchiveError(f"the artifact {source.path} has been deleted since it was registered")
    digest = hashlib.sha256()
    with source.path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
            yield chunk
    if digest.hexdigest() != source.sha256:
        raise ArchiveError(f"the artifact {source.path} has changed since it was registered")
