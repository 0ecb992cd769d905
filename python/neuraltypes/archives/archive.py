"""An open archive: a `.nemo` file, a safetensors file or an unpacked directory."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from neuraltypes.archives.layout import BUFFERS, CONFIG, INDEX, MANIFEST, OTHER_TENSORS, WEIGHTS
from neuraltypes.archives.manifest import Manifest
from neuraltypes.archives.members import Member, list_members
from neuraltypes.archives.safetensors_header import Header
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs import building, references
from neuraltypes.configs.values import Config
from neuraltypes.models.errors import ArchiveError


@dataclass(frozen=True)
class Archive:
    source: str
    members: Mapping[str, Member]
    manifest: Manifest | None
    """None for a file that NeMo or another program wrote."""
    is_directory: bool
    """A directory's files may be edited, so their checksums are not enforced."""
    safetensors: tuple[Member, Header] | None
    config_name: str = CONFIG
    weights_name: str = WEIGHTS

    @property
    def artifacts(self) -> dict[str, Member]:
        own = {self.config_name, self.weights_name, CONFIG, WEIGHTS, MANIFEST}
        if self.manifest is not None:
            own |= {BUFFERS, OTHER_TENSORS, INDEX}
        return {name: member for name, member in self.members.items() if name not in own}

    @property
    def has_config(self) -> bool:
        """False for a file of weights alone: another program's safetensors, or what a failed save leaves."""
        if self.manifest is not None and self.manifest.checksums:
            return CONFIG in self.manifest.checksums or self.config_name in self.members
        return self.safetensors is None or bool(self.members)

    @property
    def checksums(self) -> Mapping[str, str]:
        """The checksums that the members must have."""
        return {} if self.manifest is None or self.is_directory else self.manifest.checksums

    def member(self, name: str) -> Member:
        if name not in self.members:
            held = ", ".join(map(repr, sorted(self.members)[:8])) or "nothing"
            raise ArchiveError(f"{self.source} has no {name} at its top level. It holds {held}")
        return self.members[name]

    def read(self, name: str) -> bytes:
        """A member's bytes, checked."""
        data = self.member(name).open().readall()
        self._compare(name, hashlib.sha256(data).hexdigest())
        return data

    def verify(self, name: str) -> None:
        if name in self.checksums:
            self._compare(name, self._digest(name))

    def verify_files(self) -> None:
        """Check every member but the config and the weights, which are checked as they are read."""
        for name in self.checksums.keys() - {self.config_name, WEIGHTS}:
            self.verify(name)

    def is_edited(self) -> bool:
        """Whether the config or an artifact in a directory is no longer the one that was saved."""
        saved = self.manifest.checksums if self.manifest and self.is_directory else {}
        return any(
            name not in self.members or self._digest(name) != saved[name] for name in saved.keys() - {WEIGHTS}
        )

    def config(self) -> Config:
        """The model's config, with its references resolved."""
        if not self.has_config:
            raise ArchiveError(
                f"{self.source} holds weights but no config. Build the model, and call its load_weights"
            )
        source = f"{self.source}: {self.config_name}"
        config = references.read(self.read(self.config_name), source)
        # What we write is the model's own config, even if it has a key called `model`.
        return config if self.manifest else building.unwrapped(building.modernized(config))

    def _digest(self, name: str) -> str:
        return hashlib.file_digest(self.member(name).open(), "sha256").hexdigest()

    def _compare(self, name: str, digest: str) -> None:
        if self.checksums.get(name, digest) != digest:
            raise ArchiveError(
                f"{self.source}: {name} is damaged (a checksum does not match): copy or download it again. "
                "If you have edited it, restore the unpacked directory, and save that model"
            )


@contextmanager
def open_archive(path: StrPath, config_name: str = CONFIG, weights_name: str = WEIGHTS) -> Iterator[Archive]:
    """Open an archive in any of its forms, and check its table of members. Its content tells the form."""
    location = Path(path).expanduser()
    with ExitStack() as cleanup:
        listing, is_directory, manifest = list_members(location, cleanup), location.is_dir(), None
        if MANIFEST in listing.members:
            data = listing.members[MANIFEST].open().readall()
            manifest = Manifest.parse(data, str(location), may_be_edited=is_directory)
        yield Archive(
            str(location),
            listing.members,
            manifest,
            is_directory,
            listing.safetensors,
            config_name,
            weights_name,
        )
