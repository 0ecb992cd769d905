"""Chooses between an archive's config and the user's, and tells apart what each of them wrote.

An override is often the archive's own config, from `return_config`, with a few changes. It may have been
merged, converted or saved on the way, so only comparing its values can show which are the user's.
"""

import os
from dataclasses import dataclass

from neuraltypes.archives.archive import Archive
from neuraltypes.configs import building, containers
from neuraltypes.configs.trust import IN_FORCE
from neuraltypes.configs.values import Config, texts
from neuraltypes.models import config_files
from neuraltypes.models.errors import ModelError
from neuraltypes.models.file_io import Override


@dataclass(frozen=True)
class Choice:
    config: Config
    stored: frozenset[str]
    """The texts in the archive's config."""
    vouched: frozenset[str] = frozenset()
    """The texts that the user wrote."""


def choose(archive: Archive, override: Override) -> Choice:
    """The override, without the training run around it, or else the archive's own config."""
    if override is None:
        config = archive.config()
        return Choice(config, _texts(config))
    is_file = isinstance(override, str | os.PathLike)
    config = building.modernized(config_files.read(override) if is_file else containers.from_user(override))  # type: ignore[arg-type]
    try:
        stored = archive.config()
    except ModelError:  # so `return_config` has not given it, and an override is the way to mend it
        stored = {}
    if archive.manifest is None or "model" not in stored:
        config = building.unwrapped(config)
    theirs = _texts(stored)
    return Choice(config, theirs, _vouched(_texts(config), theirs))


def _vouched(given: frozenset[str], stored: frozenset[str]) -> frozenset[str]:
    if any("}" in text.partition("${")[2] for text in stored - given):
        return frozenset()  # an escaped reference may have been resolved since, into any text
    outer = IN_FORCE.get()  # a constructor's override may come from the archive of the model around it
    return given - stored if outer is None else (given - stored) & outer.vouched


def _texts(config: Config) -> frozenset[str]:
    return frozenset(text for _, text in texts(config))
