"""The member in which we record what NeMo's members do not."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from neuraltypes.archives.layer_settings import is_setting
from neuraltypes.archives.layout import FORMAT_VERSION, MANIFEST
from neuraltypes.archives.portable_state import NumpyLeaves
from neuraltypes.archives.structure import Attributes, ModuleEntry, Structure, TensorEntry
from neuraltypes.configs.values import MAX_CONFIG_BYTES
from neuraltypes.models.errors import ArchiveError

_OWN_CHECKSUM = "checksum"


@dataclass(frozen=True)
class Manifest:
    """Format version 1 has only the first three fields."""

    model_class: str
    artifacts: Mapping[str, str] = field(default_factory=dict)
    """The member for each `register_artifact` call, by a digest of its arguments, or of its key alone."""
    version: int = FORMAT_VERSION
    arguments: Mapping[str, Any] | None = None
    """What the YAML config cannot say about the constructor's arguments, such as their types."""
    unstored: Sequence[str] = ()
    """The arguments that a restore must be given."""
    structure: Structure | None = None
    numpy_leaves: NumpyLeaves = field(default_factory=dict)
    checksums: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of each other member."""

    def to_bytes(self) -> bytes:
        structure = self.structure or Structure({}, {})
        fields = {
            "format_version": self.version,
            "class": self.model_class,
            "artifacts": self.artifacts,
            "arguments": self.arguments,
            "unstored": self.unstored,
            "tensors": {name: _fields(entry) for name, entry in structure.tensors.items()},
            "modules": {name: _fields(entry) for name, entry in structure.modules.items()},
            "attributes": structure.attributes,
            "libraries": structure.libraries,
            "fingerprints": structure.fingerprints,
            "numpy": self.numpy_leaves,
            "checksums": self.checksums,
        }
        data = json.dumps(fields | {_OWN_CHECKSUM: _checksum(fields)}).encode()
        if len(data) > MAX_CONFIG_BYTES:
            raise ArchiveError(f"{MANIFEST} may be at most {MAX_CONFIG_BYTES // 2**20} MiB")
        return data

    @classmethod
    def parse(cls, data: bytes, source: str, *, may_be_edited: bool) -> Manifest:
        try:
            return cls._of(json.loads(data), source, may_be_edited)
        except ArchiveError:
            raise
        except ValueError, TypeError, AttributeError, RecursionError:
            raise ArchiveError(f"{source}: {MANIFEST} is damaged") from None

    @classmethod
    def _of(cls, fields: Any, source: str, may_be_edited: bool) -> Manifest:
        match fields:
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise ArchiveError(
                    f"{source} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
                    "upgrade neuraltypes"
                )
            case {"format_version": 1, "class": str(name), "artifacts": dict(artifacts), **rest} if (
                _OWN_CHECKSUM not in rest
            ):
                return cls(name, _texts(artifacts), 1)
            case {
                "format_version": 2,
                "class": str(name),
                "artifacts": dict(artifacts),
                "arguments": dict() | None as arguments,
                "unstored": list(unstored),
                "tensors": dict(tensors),
                "modules": dict(modules),
                "numpy": dict(numpy),
                "checksums": dict(checksums),
            } if fields.pop(_OWN_CHECKSUM, None) == _checksum(fields) or may_be_edited:
                structure = Structure(
                    {key: _tensor_entry(**entry) for key, entry in tensors.items()},
                    {key: _module_entry(**entry) for key, entry in modules.items()},
                    _attributes(fields.get("attributes")),
                    _texts(fields.get("libraries", {})),
                    {key: _texts(table) for key, table in fields.get("fingerprints", {}).items()},
                )
                leaves = {key: _texts(dtypes) for key, dtypes in numpy.items()}
                missing = [str(argument) for argument in unstored]
                return cls(
                    name, _texts(artifacts), 2, arguments, missing, structure, leaves, _texts(checksums)
                )
        raise ValueError("no manifest")


def _checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def _fields(entry: TensorEntry | ModuleEntry) -> dict[str, Any]:
    return {
        name: str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
        for name, value in vars(entry).items()
        if value is not None
    }


def _texts(table: Mapping[str, object]) -> dict[str, str]:
    return {key: str(value) for key, value in table.items()}


def _attributes(table: Any) -> Attributes | None:
    for values in () if table is None else table.values():
        if not all(isinstance(value, str | int | float | None) for value in values.values()):
            raise ValueError("no attributes")
    return table  # type: ignore[no-any-return]


def _tensor_entry(
    dtype: str,
    requires_grad: bool,
    tensor: int,
    stride: list[int],
    shape: list[int] | None = None,
    **places: int,
) -> TensorEntry:
    sizes = None if shape is None else tuple(shape)
    entry = TensorEntry(vars(torch).get(dtype), sizes, requires_grad, tensor, stride=tuple(stride), **places)  # type: ignore[arg-type]
    numbers = [tensor, *stride, *(shape or ()), *places.values()]
    if not (
        isinstance(entry.dtype, torch.dtype)
        and isinstance(requires_grad, bool)
        and all(type(number) is int and number >= 0 for number in numbers)
        and (entry.saved_at is None if entry.storage is None else _is_plain_memory(entry))
    ):
        raise ValueError("no tensor")
    return entry


def _is_plain_memory(entry: TensorEntry) -> bool:
    """Whether this could describe a tensor that `has_own_values`. No other is saved with a storage."""
    return (
        entry.shape is not None
        and not str(entry.dtype).startswith("torch.q")
        and all(size == 1 or (size and step) for size, step in zip(entry.shape, entry.stride, strict=True))
    )


def _module_entry(**fields: Any) -> ModuleEntry:
    entry = ModuleEntry(**fields)
    flags = [entry.training, *(entry.trainable_before_freeze or {}).values()]
    if not (
        type(entry.module) is int
        and isinstance(entry.kind, str | None)
        and all(isinstance(flag, bool) for flag in flags)
        and all(map(is_setting, (entry.settings or {}).values()))
    ):
        raise ValueError("no module")
    return entry
