"""Gives the model that is being restored the files of its archive, and keeps it from other files."""

import os
import re
import shutil
from pathlib import Path, PurePath

from neuraltypes.archives.archive import Archive
from neuraltypes.archives.layout import ARTIFACT_PREFIX
from neuraltypes.archives.members import is_inside, unpacking
from neuraltypes.configs.values import Config, map_texts
from neuraltypes.models import artifacts
from neuraltypes.models.artifacts import ANY_PATH, Artifact, Folder, digest
from neuraltypes.models.errors import ArchiveError, UntrustedError

_UNIQUE_PREFIX = re.compile(r"^([0-9a-f]{32})_(?=[^./\\]|\.[^./\\])")


class Unpacker:
    def __init__(self, archive: Archive, vouched: frozenset[str]) -> None:
        """`vouched` holds the texts that the user wrote, which alone may name local files."""
        self._archive, self._vouched = archive, vouched
        self._table = archive.manifest.artifacts if archive.manifest else {}
        self._packed = archive.artifacts
        self._folder: Folder | None = None
        self._unpacked: dict[str, Artifact] = {}
        """By member."""

    @property
    def folder(self) -> Folder:
        self._folder = self._folder or Folder()
        return self._folder

    def localized(self, config: Config) -> Config:
        """The config with the path of an unpacked file in place of each `nemo:` value."""
        return dict(map_texts(self._localized, config))

    def unpack(self, member: str) -> Artifact:
        """Write a member to a temporary directory of its own, under its original name."""
        if member not in self._unpacked:
            name = os.fsdecode(_original(member).encode(errors="surrogateescape"))  # in any locale
            with unpacking(self._archive.source), self.folder.new_file(name).open("wb") as file:
                shutil.copyfileobj(self._archive.members[member].open(), file)
            self._unpacked[member] = Artifact(name, self.folder).with_snapshot()
        return self._unpacked[member]

    def unpacked_at(self, path: str) -> Artifact | None:
        return next((found for found in self._unpacked.values() if found.path == Path(path)), None)

    def may_read(self, path: str) -> bool:
        """Whether the user has named this local file, or a directory above it."""
        above = {_absolute(path), *_absolute(path).parents}
        # A vocabulary's "." or "/" is not meant as a directory.
        return any(_absolute(text) in above for text in self._vouched if re.search(r"\w", text))

    def find(self, key: str, text: str, *, required: bool) -> Artifact | None:
        """The file for a `register_artifact` call."""
        if found := self.unpacked_at(text):
            return found
        if (found := artifacts.local(text)) and self.may_read(text):
            return found
        member = self._table.get(digest(key, text)) or self._member_by_name(key, text, required=required)
        if member and member in self._archive.members:
            return self.unpack(member)
        self.refuse_escape(key, text)
        if not required:
            return None
        if self.may_read(text) or text.startswith(ARTIFACT_PREFIX):
            raise ArchiveError(f"{self._archive.source} lacks the file {text!r}, which is the model's {key}")
        raise self.refusal(key, text)

    def hand_over(self, model: object, stored: frozenset[str]) -> None:
        """Leave with the model the files that it has not registered, so that saving it again loses none."""
        unclaimed = {
            member
            for member in self._table.values()
            if member in self._archive.members
            and member not in self._unpacked
            and ARTIFACT_PREFIX + member not in stored  # or else an override has dropped it
        }
        if unclaimed:
            table = {call: self.unpack(member) for call, member in self._table.items() if member in unclaimed}
            for owner in artifacts.owners(model):
                vars(owner)["_unclaimed"] = table
        if self._unpacked:
            vars(model)["_unpacked"] = {str(found.path): found for found in self._unpacked.values()}

    def refuse_escape(self, key: str, text: str) -> None:
        if text.startswith(ARTIFACT_PREFIX) and not is_inside(text.removeprefix(ARTIFACT_PREFIX)):
            raise self.refusal(key, text)

    def refusal(self, key: str, text: str) -> UntrustedError:
        return UntrustedError(
            f"{self._archive.source}: {key} is {text!r}, which is outside the archive. To use a file of "
            "your own, name it in arguments or override_config_path, "
            "by a path that the archive's config does not hold"
        )

    def _member_by_name(self, key: str, text: str, *, required: bool) -> str | None:
        """The member for a path that is not the one that was saved, such as one beside `__file__`."""
        name = PurePath(text).name
        if self._archive.manifest is None and name in self._archive.members:
            return name  # early NeMo releases used the bare file name, and left the path in the config
        if not required or any(own and own in text for own in self._vouched):
            return None
        members = (
            [self._table.get(digest(key, ANY_PATH), "")] if self._archive.manifest else self._archive.members
        )
        matches = [member for member in members if member and PurePath(_original(member)).name == name]
        return matches[0] if len(matches) == 1 else None

    def _localized(self, text: str) -> str:
        member = text.removeprefix(ARTIFACT_PREFIX)
        return str(self.unpack(member).path) if member != text and member in self._packed else text


def _original(member: str) -> str:
    return _UNIQUE_PREFIX.sub(r"\1/", member)


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path) if path.startswith("~/") else path))
