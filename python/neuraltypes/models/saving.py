"""Turns a model into the contents of an archive, and keeps the weights if the rest cannot be saved."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from neuraltypes.archives import structure
from neuraltypes.archives.changes import attributes
from neuraltypes.archives.changes.order import fingerprints_of
from neuraltypes.archives.changes.replacements import library_versions
from neuraltypes.archives.contents import Contents, Source
from neuraltypes.archives.formats import write_archive
from neuraltypes.archives.layout import BUFFERS, CONFIG, MAX_MEMBERS, OTHER_TENSORS
from neuraltypes.archives.manifest import Manifest
from neuraltypes.archives.portable_state import State, portable
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs import references, yaml_text
from neuraltypes.configs.constructors import class_of
from neuraltypes.configs.stored_configs import config_to_store
from neuraltypes.configs.trust import name_of
from neuraltypes.models import artifacts
from neuraltypes.models.errors import ArchiveError, ModelError

_OWN_MEMBERS = 6


def save(model: Any, state: State, path: StrPath) -> None:
    """Replace `path` with an archive that restores the model. Failing that, save the weights beside it."""
    if empty := [name for name, value in state.items() if torch.is_tensor(value) and value.is_meta]:
        raise ArchiveError(f"cannot save {path}: {empty[0]} is on the meta device, so it has no values")
    values = portable(state)
    recorded, buffers = structure.record(model)
    plain, others = attributes.record(model)
    recorded = replace(
        recorded, attributes=plain, libraries=library_versions(model), fingerprints=fingerprints_of(model)
    )
    manifest = Manifest(name_of(class_of(model)), structure=recorded, numpy_leaves=values.numpy_leaves)
    loose = {BUFFERS: buffers, OTHER_TENSORS: others}
    weights = Contents(manifest, {name: data for name, data in loose.items() if data}, values.state)
    try:
        for key, problem in values.unreadable.items():
            raise ArchiveError(f"{key} could not be restored, since {problem}")
        stored = config_to_store(model)
        files, table = artifacts.pack(model, stored.config)
        members = {CONFIG: _readable(stored.config, files), **files, **weights.members}
        manifest = replace(
            manifest, artifacts=table, arguments=stored.arguments, unstored=list(stored.unstored)
        )
        write_archive(path, Contents(manifest, members, values.state))
    except ModelError as error:
        beside = Path(path).with_suffix(f".weights{Path(path).suffix}")
        write_archive(beside, weights)
        raise type(error)(
            f"cannot save {path}: {error}. That file is unchanged. "
            f"The weights are safe in {beside}: read them with load_weights"
            + ("(path, strict=False)" if values.unreadable else "")
        ) from None
    stored.warn(path)


def _readable(config: dict[Any, Any], files: dict[str, Source]) -> bytes:
    """The config as YAML, unless the archive would be one that we refuse to read."""
    if len(files) + _OWN_MEMBERS > MAX_MEMBERS:
        raise ArchiveError(f"an archive may have at most {MAX_MEMBERS:,} members")
    text = yaml_text.render(config)
    yaml_text.check_limits(text, "its config")
    references.refuse_resolvers(config, "its config")
    return text
