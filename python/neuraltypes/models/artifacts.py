"""The files that travel with a model, such as its vocabulary."""

import errno
import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, Protocol

from neuraltypes.archives.contents import LargeFile, Source, checksum_of
from neuraltypes.archives.layout import ARTIFACT_PREFIX
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs.constructors import takes
from neuraltypes.configs.values import Config, put, steps, texts
from neuraltypes.models.errors import ConfigError

ANY_PATH = ""
"""Stands for the path in the manifest's entry for a key that has only one file."""

MAX_COPIED_BYTES = 32 * 2**20
"""A file up to this size is kept in memory from when it is registered. Of a larger one, only a digest is."""


class PackedFiles(Protocol):
    """The files of the archive from which a model is being restored."""

    def find(self, key: str, text: str, *, required: bool) -> Artifact | None: ...
    def unpacked_at(self, path: str) -> Artifact | None: ...


UNPACKER: ContextVar[PackedFiles | None] = ContextVar("unpacker", default=None)
"""Set while a model is being restored."""


class Folder:
    """A temporary directory that lasts while any model refers to it. Copies of a model share it."""

    def __init__(self, files: Iterable[tuple[str, bytes]] = ()) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="neuraltypes-"))
        _FOLDERS[self.path] = self
        weakref.finalize(self, _remove, self.path, os.getpid())
        for name, data in files:
            self.new_file(name).write_bytes(data)

    def new_file(self, name: str) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def __deepcopy__(self, memo: object) -> Folder:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        files = filter(Path.is_file, self.path.rglob("*"))
        return Folder, ([(path.relative_to(self.path).as_posix(), path.read_bytes()) for path in files],)


_FOLDERS: weakref.WeakValueDictionary[Path, Folder] = weakref.WeakValueDictionary()


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker on its way out
        shutil.rmtree(path, ignore_errors=True)


@dataclass(frozen=True)
class Artifact:
    name: str
    """The file's path, relative to `folder` if there is one."""
    folder: Folder | None
    spellings: frozenset[str] = frozenset()
    """The paths by which the config or the constructor has named this file, or one that it replaced."""
    snapshot: bytes | tuple[int, str] | None = field(default=None, repr=False)
    """The file as it was when it was registered: its bytes or, if it is large, its size and its SHA-256."""

    @property
    def path(self) -> Path:
        return self.folder.path / self.name if self.folder else Path(self.name)

    def with_snapshot(self) -> Artifact:
        if self.snapshot is not None:
            return self
        with self.path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) <= MAX_COPIED_BYTES:
                return replace(self, snapshot=file.read())
            return replace(self, snapshot=(size, hashlib.file_digest(file, "sha256").hexdigest()))

    def source(self) -> Source:
        snapshot = self.with_snapshot().snapshot
        return LargeFile(self.path, *snapshot) if isinstance(snapshot, tuple) else snapshot or b""


def register(owner: object, key: str, path: StrPath, *, required: bool) -> str | None:
    text = os.fspath(path)
    if unpacker := UNPACKER.get():
        found = unpacker.find(key, text, required=required)
    else:
        found = local(text) or _unclaimed(owner).get(digest(key, text))
    if found is None:
        if required:
            raise FileNotFoundError(errno.ENOENT, f"The artifact {key} must be a file that exists", text)
        return None
    registered = _registered(owner)
    spellings = frozenset({text, str(found.path)}).union(
        registered[key].spellings if key in registered else ()
    )
    vars(owner)["_artifacts"] = registered | {key: replace(found.with_snapshot(), spellings=spellings)}
    return str(found.path)


def local(text: str) -> Artifact | None:
    path = Path(os.path.expanduser(text)).absolute()
    if not os.path.isfile(path):
        return None
    # A model that is built from a restored one's config keeps that one's files alive.
    folder = next(filter(None, map(_FOLDERS.get, path.parents)), None)
    return Artifact(str(path.relative_to(folder.path) if folder else path), folder)


def owners(model: Any) -> list[object]:
    """What may register artifacts in a model: its modules, and objects such as tokenizers that they hold."""
    queue = list(model.modules())
    seen = set(map(id, queue))
    for holder in queue:
        for value in vars(holder).values():
            held = (
                value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            )
            new = {id(item): item for item in held if _may_register(item) and id(item) not in seen}
            seen.update(new)
            queue.extend(new.values())
    return [holder for holder in queue if _may_register(holder)]


def _may_register(value: object) -> bool:
    return hasattr(type(value), "register_artifact") and hasattr(value, "__dict__")


def pack(model: Any, config: Config) -> tuple[dict[str, Source], dict[str, str]]:
    """Point `config` at members. Returns the content of each member, and the manifest's table of them."""
    files = _Files(config)
    parts = [owner for owner in owners(model) if owner is not model]
    members: dict[tuple[str, str], str] = {}
    for key, artifact in (item for part in parts for item in _registered(part).items()):
        member = files.add(artifact)
        for spelling in artifact.spellings:
            if members.setdefault((key, spelling), member) != member:
                raise ConfigError(f"two modules have different files for {key}, both called {spelling!r}")
    own = {key: files.add(artifact) for key, artifact in _registered(model).items()}
    for key, artifact in _registered(model).items():
        members = {(key, spelling): own[key] for spelling in artifact.spellings} | members
    # A part's key is relative to its own config, so its place in the whole is found by its value.
    by_value = {(steps(key)[-1], spelling): member for (key, spelling), member in members.items()}
    unpacked = vars(model).get("_unpacked", {})
    for place, text in list(texts(config)):
        if (registered := by_value.get((str(place[-1]), text))) or text in unpacked:
            put(config, place, ARTIFACT_PREFIX + (registered or files.add(unpacked[text])))
    for key, member in own.items():
        _set_key(config, key, ARTIFACT_PREFIX + member, model)
    table = _table(members, _unclaimed(model), files)
    return files.sources, table


def digest(key: str, spelling: str) -> str:
    """The manifest's key for a `register_artifact` call. It is a hash, so that no local path is saved."""
    return hashlib.sha256(f"{key}\0{spelling}".encode(errors="surrogateescape")).hexdigest()[:32]


def _registered(owner: object) -> dict[str, Artifact]:
    return vars(owner).get("_artifacts", {})  # type: ignore[no-any-return]


def _unclaimed(owner: object) -> dict[str, Artifact]:
    """The files of a restored model that were registered after its constructor, by `digest`."""
    return vars(owner).get("_unclaimed", {})  # type: ignore[no-any-return]


def _table(
    members: dict[tuple[str, str], str], unclaimed: dict[str, Artifact], files: _Files
) -> dict[str, str]:
    by_key: dict[str, set[str]] = {}
    for (key, _), member in members.items():
        by_key.setdefault(key, set()).add(member)
    replaced = {unclaimed.get(digest(key, ANY_PATH)) for key in by_key}
    table = {call: files.add(artifact) for call, artifact in unclaimed.items() if artifact not in replaced}
    table |= {digest(key, ANY_PATH): min(names) for key, names in by_key.items() if len(names) == 1}
    table |= {digest(*call): member for call, member in members.items()}
    return dict(sorted(table.items()))


def _set_key(config: Config, key: str, value: str, model: object) -> None:
    place = tuple(steps(key))
    if place[0] not in config and ("_target_" in config or not takes(type(model), "cfg")):
        return  # the constructor has no such argument
    folders = {folder for text in _registered(model)[key].spellings for folder in PurePath(text).parents}
    if any(tuple(map(str, at)) == place and PurePath(text) in folders for at, text in texts(config) if text):
        return  # the key holds the file's directory, to which the constructor will add the name again
    try:
        put(config, place, value)
    except LookupError, TypeError, ValueError, AttributeError:
        raise ConfigError(f"the config has no place for the artifact {key}") from None


class _Files:
    """Members are named for their content, so equal files are packed once, and others never clash."""

    def __init__(self, config: Config) -> None:
        self.sources: dict[str, Source] = {}
        self._texts = {text for _, text in texts(config)}

    def add(self, artifact: Artifact) -> str:
        source, name = artifact.source(), os.fsencode(artifact.path.name).decode(errors="replace")
        prefix = checksum_of(source)[:32]
        # If the config already has this text, a restore would take it for the file.
        while f"{ARTIFACT_PREFIX}{prefix}_{name}" in self._texts:
            prefix = digest(prefix, name)
        self.sources[f"{prefix}_{name}"] = source
        return f"{prefix}_{name}"
