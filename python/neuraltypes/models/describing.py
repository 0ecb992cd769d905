"""Says what an archive holds, without building its model or reading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from neuraltypes.archives.archive import open_archive
from neuraltypes.archives.checkpoint import Checkpoint
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs import building


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class ArchiveInfo:
    """Every string in this comes from the archive, and may hold any character."""

    model_class: str | None
    format_version: int | None
    """None for an archive that NeMo wrote."""
    config: Mapping[str, Any]
    artifacts: Mapping[str, int]
    """The size in bytes of each member beside the config, the weights and the manifest."""
    tensors: Mapping[str, TensorInfo]


def describe_archive(path: StrPath) -> ArchiveInfo:
    """Imports and builds nothing that the archive names, so it is safe on any file."""
    with open_archive(path) as archive:
        config, manifest = archive.config(), archive.manifest
        state = Checkpoint(archive).outline()
    name = manifest.model_class if manifest else building.named_by(config)
    return ArchiveInfo(
        model_class=None if name is None else str(name),
        format_version=manifest.version if manifest else None,
        config=config,
        artifacts={name: member.size for name, member in archive.artifacts.items()},
        tensors={n: TensorInfo(tuple(t.shape), t.dtype) for n, t in state.items() if torch.is_tensor(t)},
    )
