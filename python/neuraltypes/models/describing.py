"""Says what an archive holds, without building its model or reading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from neuraltypes.archives.archive import open_archive
from neuraltypes.archives.formats import open_weights
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs import building


@dataclass(frozen=True)
class TensorInfo:
    """A stored tensor, without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class ArchiveInfo:
    """Every string in this comes from the archive, and may hold any character."""

    model_class: str | None
    format_version: int | None
    """None for a file that NeMo or another program wrote."""
    config: Mapping[str, Any]
    artifacts: Mapping[str, int]
    """The size in bytes of each member beside the config, the weights and the manifest."""
    tensors: Mapping[str, TensorInfo]
    container: str = "nemo"
    """`"safetensors"`, or `"nemo"` for a tar file or an unpacked one."""


def describe_archive(path: StrPath) -> ArchiveInfo:
    """Say what an archive holds. Nothing that it names is imported or built, so this is safe on any file.

    Args:
        path: A `.nemo` archive, a safetensors file or an unpacked directory.

    Returns:
        Its class, format version, config, artifacts and tensors.

    Examples:
        >>> from torch import nn
        >>> from neuraltypes import NeuralModule
        >>> from neuraltypes.models.describing import describe_archive
        >>> class Head(NeuralModule):
        ...     def __init__(self, classes):
        ...         super().__init__()
        ...         self.linear = nn.Linear(4, classes)
        >>> Head(3).save_to("head.nemo")
        >>> info = describe_archive("head.nemo")
        >>> info.config["classes"], info.tensors["linear.weight"].shape
        (3, (3, 4))
    """
    with open_archive(path) as archive:
        config, manifest = archive.config() if archive.has_config else {}, archive.manifest
        state = open_weights(archive).outline()
    name = manifest.model_class if manifest else building.named_by(config)
    return ArchiveInfo(
        model_class=None if name is None else str(name),
        format_version=manifest.version if manifest else None,
        config=config,
        artifacts={name: member.size for name, member in archive.artifacts.items()},
        tensors={n: TensorInfo(tuple(t.shape), t.dtype) for n, t in state.items() if torch.is_tensor(t)},
        container="nemo" if archive.safetensors is None else "safetensors",
    )
