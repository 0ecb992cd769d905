"""Chooses between an archive's config and the user's, and tells apart what each of them wrote.

An override is often the archive's own config, from `return_config`, with a few changes. It may have been
merged, converted or saved on the way, so only comparing its values can show which are the user's.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from neuraltypes.archives.archive import Archive
from neuraltypes.configs import building, containers, references
from neuraltypes.configs.flattening import flatten
from neuraltypes.configs.notes import TYPES, Note, check_note, fitted
from neuraltypes.configs.stored_configs import with_types
from neuraltypes.configs.trust import IN_FORCE
from neuraltypes.configs.values import Config, Override, map_texts, texts
from neuraltypes.models import config_files
from neuraltypes.models.errors import ConfigError, ModelError


@dataclass(frozen=True)
class Choice:
    config: Config
    """As `return_config` gives it."""
    note: Note
    """The types of its values, and the constructor's defaults. Empty before format version 2."""
    arguments: Mapping[str, Any]
    """What the user passes in place of the config's values."""
    stored: frozenset[str]
    """The texts that came from the archive."""
    vouched: frozenset[str]
    """The texts that the user wrote."""


def choose(archive: Archive, override: Override, arguments: Mapping[str, Any] | None = None) -> Choice:
    """The override, without the training run around it, or else the archive's own config."""
    if arguments is not None and not (
        isinstance(arguments, Mapping) and all(type(k) is str for k in arguments)
    ):
        raise TypeError("`arguments` must map the names of the constructor's parameters to their values")
    note = _stored_note(archive)
    if override is None:
        config = stored = _stored_config(archive)
    else:
        is_file = isinstance(override, str | os.PathLike)
        read: Any = config_files.read if is_file else containers.from_user
        config = building.modernized(read(override))
        try:
            stored = _stored_config(archive)
        except ModelError:  # an override is how the user repairs a stored config that cannot be read
            stored = {}
        if archive.manifest is None or "model" not in stored:
            config = building.unwrapped(config)
    theirs = _texts([stored, note])
    given = theirs if override is None else _texts([config, note, flatten(config)[0]])
    given |= _texts([flatten(value)[0] for value in (arguments or {}).values()])
    note = note | check_note(config.get(TYPES))
    if override is not None:
        note = fitted(note, stored, config)
    return Choice(with_types(config, note), note, dict(arguments or {}), theirs, _vouched(given, theirs))


def _stored_note(archive: Archive) -> Note:
    try:
        note = check_note(archive.manifest.arguments or None if archive.manifest else None)
    except ConfigError as error:
        raise ConfigError(f"{archive.source}: {error}") from None
    references.refuse_resolvers(note, archive.source)
    return note


def _stored_config(archive: Archive) -> Config:
    if archive.manifest and not archive.manifest.arguments:  # version 1 was written with no escape for `???`
        return dict(map_texts(containers.escape_missing, archive.config()))
    return archive.config()


def _vouched(given: frozenset[str], stored: frozenset[str]) -> frozenset[str]:
    if any("}" in text.partition("${")[2] for text in stored - given):
        return frozenset()  # an escaped reference may have been resolved since, into any text
    outer = IN_FORCE.get()  # a constructor's override may come from the archive of the model around it
    return given - stored if outer is None else (given - stored) & outer.vouched


def _texts(values: object) -> frozenset[str]:
    return frozenset(text for _, text in texts(values))
