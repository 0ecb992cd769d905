"""An open `.nemo` archive."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from neuraltypes.archives.layout import CONFIG, FORMAT_VERSION, MANIFEST, WEIGHTS
from neuraltypes.archives.members import Member, list_members
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs import building, references, yaml_text
from neuraltypes.configs.values import Config
from neuraltypes.models.errors import ArchiveError

_SHARDS = re.compile(r"(mp_rank_\d+|tp_rank_\d+_pp_rank_\d+|model_weights)/")


@dataclass(frozen=True)
class Manifest:
    """What we record beside NeMo's members."""

    model_class: str
    artifacts: Mapping[str, str] = field(default_factory=dict)
    """The member for each `register_artifact` call, by a digest of its arguments, or of its key alone."""
    version: int = FORMAT_VERSION
    arguments: Mapping[str, Any] | None = None
    """What gives the config's values their types back."""

    def to_bytes(self) -> bytes:
        fields = {"format_version": self.version, "class": self.model_class, "artifacts": self.artifacts}
        return json.dumps(fields | {"arguments": self.arguments}, indent=2).encode()

    @classmethod
    def parse(cls, data: bytes, source: str) -> Manifest:
        try:
            fields = json.loads(data)
        except ValueError, RecursionError:
            fields = None
        match fields:
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise ArchiveError(
                    f"{source} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
                    "upgrade neuraltypes"
                )
            case {"format_version": int(version), "class": str(name), "artifacts": dict(artifacts)}:
                return cls(
                    name,
                    {key: str(member) for key, member in artifacts.items()},
                    version,
                    fields.get("arguments"),
                )
        raise ArchiveError(f"{source}: {MANIFEST} is damaged")


@dataclass(frozen=True)
class Archive:
    source: str
    members: Mapping[str, Member]
    manifest: Manifest | None
    """None for an archive that NeMo wrote."""

    @property
    def artifacts(self) -> dict[str, Member]:
        return {name: m for name, m in self.members.items() if name not in (CONFIG, MANIFEST, WEIGHTS)}

    def member(self, name: str) -> Member:
        if name not in self.members:
            held = ", ".join(map(repr, sorted(self.members)[:8])) or "nothing"
            raise ArchiveError(f"{self.source} has no {name} at its top level. It holds {held}")
        return self.members[name]

    def config(self) -> Config:
        """The model's config, with its references resolved."""
        source = f"{self.source}: {CONFIG}"
        config = references.resolve(yaml_text.parse(self.member(CONFIG).open().readall(), source), source)
        # What we write is the model's own config, even if it has a key called `model`.
        return config if self.manifest else building.unwrapped(building.modernized(config))

    def weights(self) -> Member:
        if WEIGHTS not in self.members and any(map(_SHARDS.match, self.members)):
            raise ArchiveError(
                f"{self.source} is model-parallel: its weights are split between ranks. "
                f"Merge them into one {WEIGHTS} with the framework that wrote it"
            )
        return self.member(WEIGHTS)


@contextmanager
def open_archive(path: StrPath) -> Iterator[Archive]:
    """Open a tar file, a gzipped one or an unpacked directory, and check its table of members."""
    location = Path(path).expanduser()
    with ExitStack() as cleanup:
        members = list_members(location, cleanup)
        data = members[MANIFEST].open().readall() if MANIFEST in members else None
        yield Archive(str(location), members, None if data is None else Manifest.parse(data, str(location)))
