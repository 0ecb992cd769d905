"""The files that travel with a model, such as its vocabulary."""

import errno
import hashlib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuraltypes.models.archive import Archive
from neuraltypes.models.constructors import takes
from neuraltypes.models.errors import ArchiveError, ConfigError, UntrustedError
from neuraltypes.models.layout import ARTIFACT_PREFIX, StrPath
from neuraltypes.models.members import is_inside
from neuraltypes.models.values import Config, map_texts, put, steps, texts

_UNIQUE_PREFIX = re.compile(r"^([0-9a-f]{32})_(?=[^./\\]|\.[^./\\])")


class Folder:
    """A temporary directory that lasts while any model refers to it. Copies of a model share it."""

    def __init__(self, files: Iterable[tuple[str, bytes]] = ()) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="neuraltypes-"))
        weakref.finalize(self, _remove, self.path, os.getpid())
        for name, data in files:
            self.new_file(name).write_bytes(data)

    def new_file(self, name: str) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def __deepcopy__(self, memo: object) -> "Folder":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        files = filter(Path.is_file, self.path.rglob("*"))
        return Folder, ([(path.relative_to(self.path).as_posix(), path.read_bytes()) for path in files],)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker on its way out
        shutil.rmtree(path, ignore_errors=True)


@dataclass(frozen=True)
class Artifact:
    name: str
    """The file's path, relative to `folder` if there is one."""
    folder: Folder | None
    spellings: frozenset[str] = frozenset()
    """What the config or the constructor has called the file, or the files that it replaced."""

    @property
    def path(self) -> Path:
        return self.folder.path / self.name if self.folder else Path(self.name)


class Unpacker:
    """Gives the model that is being restored the files of its archive."""

    def __init__(self, archive: Archive, *, allow_local: bool) -> None:
        self._archive, self._allow_local = archive, allow_local
        self._folder: Folder | None = None
        self.unpacked: dict[str, Artifact] = {}
        """The members that have been unpacked, by the path that each was given."""

    @property
    def folder(self) -> Folder:
        self._folder = self._folder or Folder()
        return self._folder

    def localized(self, config: Config) -> Config:
        """The config with the path of an unpacked file in place of each `nemo:` value."""
        return dict(map_texts(self._localized, config))

    def unpack(self, member: str) -> Artifact:
        """The file gets its original name back, in a directory of its own."""
        artifact = Artifact(_UNIQUE_PREFIX.sub(r"\1/", member), self.folder)
        if str(artifact.path) not in self.unpacked:
            with self.folder.new_file(artifact.name).open("wb") as file:
                shutil.copyfileobj(self._archive.members[member].open(), file)
        return self.unpacked.setdefault(str(artifact.path), artifact)

    def find(self, key: str, text: str, *, required: bool) -> Artifact | None:
        """The file for a `register_artifact` call."""
        if text in self.unpacked:
            return self.unpacked[text]
        if self._allow_local and (local := _local(text)):
            return local
        manifest = self._archive.manifest
        # Early NeMo releases packed a file under its bare name, and left its path in the config.
        member = manifest.artifacts.get(_digest(key, text)) if manifest else Path(text).name
        if member and member in self._archive.members:
            return self.unpack(member)
        if not required:
            return None
        if self._allow_local or text.startswith(ARTIFACT_PREFIX):
            raise ArchiveError(f"{self._archive.source} lacks the file {text!r}, which is the model's {key}")
        raise self.refusal(key, text)

    def refusal(self, key: str, text: str) -> UntrustedError:
        return UntrustedError(
            f"{self._archive.source}: {key} is {text!r}, which is outside the archive. "
            "To use a file of your own, name it in override_config_path"
        )

    def _localized(self, text: str) -> str:
        member = text.removeprefix(ARTIFACT_PREFIX)
        if member != text and not is_inside(member):
            raise self.refusal("an artifact", text)
        return str(self.unpack(member).path) if member != text and member in self._archive.members else text


UNPACKER: ContextVar[Unpacker | None] = ContextVar("unpacker", default=None)
"""Set while a model is being restored."""


def register(owner: object, key: str, path: StrPath, *, required: bool) -> str | None:
    text = os.fspath(path)
    unpacker = UNPACKER.get()
    found = unpacker.find(key, text, required=required) if unpacker else _local(text)
    if found is None:
        if required:
            raise FileNotFoundError(errno.ENOENT, f"The artifact {key} must be a file that exists", text)
        return None
    registered = _registered(owner)
    spellings = frozenset({text, str(found.path)}).union(
        registered[key].spellings if key in registered else ()
    )
    vars(owner)["_artifacts"] = registered | {key: Artifact(found.name, found.folder, spellings)}
    return str(found.path)


def pack(model: Any, config: Config) -> tuple[dict[str, Path], dict[str, str]]:
    """Point `config` at members. Returns the file for each member, and the manifest's table of them."""
    files: dict[str, Path] = {}
    parts = [module for module in model.modules() if module is not model]
    members: dict[tuple[str, str], str] = {}
    for key, artifact in (item for part in parts for item in _registered(part).items()):
        member = _add(files, artifact)
        for spelling in artifact.spellings:
            if members.setdefault((key, spelling), member) != member:
                raise ConfigError(f"two modules have different files for {key}, both called {spelling!r}")
    own = {key: _add(files, artifact) for key, artifact in _registered(model).items()}
    for key, artifact in _registered(model).items():
        members = {(key, spelling): own[key] for spelling in artifact.spellings} | members
    # A part's key is relative to its own config, so its place in the whole is found by its value.
    by_value = {(steps(key)[-1], spelling): member for (key, spelling), member in members.items()}
    unpacked = vars(model).get("_unpacked", {})
    for place, text in list(texts(config)):
        if (registered := by_value.get((str(place[-1]), text))) or text in unpacked:
            put(config, place, ARTIFACT_PREFIX + (registered or _add(files, unpacked[text])))
    for key, member in own.items():
        _set_key(config, key, ARTIFACT_PREFIX + member, model)
    return files, dict(sorted((_digest(*call), member) for call, member in members.items()))


def _registered(owner: object) -> dict[str, Artifact]:
    return vars(owner).get("_artifacts", {})  # type: ignore[no-any-return]


def _set_key(config: Config, key: str, value: str, model: object) -> None:
    place = tuple(steps(key))
    if place[0] not in config and ("_target_" in config or not takes(type(model), "cfg")):
        return  # the constructor has no such argument
    try:
        put(config, place, value)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ConfigError(f"the config has no place for the artifact {key}") from None


def _local(text: str) -> Artifact | None:
    path = Path(os.path.expanduser(text)).absolute()
    return Artifact(str(path), None) if os.path.isfile(path) else None


def _add(files: dict[str, Path], artifact: Artifact) -> str:
    """Members are named for their content, so equal files are packed once, and others never clash."""
    content = hashlib.sha256()
    with artifact.path.open("rb") as file:
        while chunk := file.read(2**20):
            content.update(chunk)
    member = f"{content.hexdigest()[:32]}_{artifact.path.name}"
    files[member] = artifact.path
    return member


def _digest(key: str, spelling: str) -> str:
    """A digest keeps the paths of the machine that saved a model out of its archive."""
    return hashlib.sha256(os.fsencode(f"{key}\0{spelling}")).hexdigest()[:32]
