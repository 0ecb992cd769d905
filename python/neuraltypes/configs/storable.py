"""Finds the values of a config that no reader would accept, so that a save can go on without them."""

import json
import re
from typing import Any

from neuraltypes.configs.flattening import TOO_DEEP, TOO_LARGE
from neuraltypes.configs.notes import Flat, Note, note_at, unstored
from neuraltypes.configs.origins import Origin
from neuraltypes.configs.trust import is_local
from neuraltypes.configs.values import (
    MAX_CONFIG_BYTES,
    MAX_CONFIG_DEPTH,
    MAX_CONFIG_VALUES,
    QUESTION_MARKS,
    Config,
    Place,
    calls_resolver,
    dotted,
    entries,
    is_missing,
    map_entries,
    texts,
)

_SURROGATE = re.compile("[\ud800-\udfff]")


class Sanitizer:
    """Copies a flat config. What no reader would accept is marked as unstored in the copy."""

    def __init__(self, unregistered: set[str], *, is_archive: bool = True) -> None:
        """`unregistered` names the classes of modules whose weights are not in the state dict."""
        self.unstored: dict[str, str] = {}
        """The arguments that were left out, with the reason."""
        self.local: dict[str, str] = {}
        """The arguments whose classes only this process can find, with the reason."""
        self._unregistered, self._is_archive = unregistered, is_archive
        self._values = self._bytes = self._note_bytes = 0
        self._ids: dict[int, int] = {}

    def sanitized(self, config: Config, note: Note, place: Place) -> Origin:
        if note["type"] == "unstored":
            self.unstored["cfg" if place else "NAME"] = note["why"]
        self._note_local(note.get("class"), place)
        if not all(map(_is_unicode, config)):
            return self.sanitized({}, note | unstored("one of its keys is no Unicode text")[1], place)
        values, items = {}, {}
        for key, value in config.items():
            before = self._values, self._bytes, self._note_bytes
            flat = self._copy(value, note_at(note, key), (*place, key))
            self._note_bytes += 2 * len(json.dumps(flat[1], indent=2))  # it is indented further in the end
            if self._values > MAX_CONFIG_VALUES or max(self._bytes, self._note_bytes) > MAX_CONFIG_BYTES:
                self._values, self._bytes, self._note_bytes = before
                flat = self._copy(*unstored(TOO_LARGE), (*place, key))
            values[key], items[str(key)] = flat
        return values, _with_items(note, items, is_sequence=False)

    def _copy(self, value: Any, note: Note | None, place: Place) -> Flat:
        if why := self._fault(value, note, place):
            value, note = unstored(why)
        # An upper bound on the size of the YAML, with its key, its indentation and its escapes.
        self._values += 1
        self._bytes += 2 * len(place) + _yaml_size(place[-1]) + _yaml_size(value)
        if note:
            if note["type"] == "unstored" and is_missing(value):
                self.unstored[dotted(place)] = note["why"]
            name = value if note["type"] == "callable" else note.get("class", note.get("owner"))
            self._note_local(name, place)
            if "id" in note:  # it is an address, and saving a model twice should give the same file
                note = note | {"id": self._ids.setdefault(note["id"], len(self._ids))}
        if not isinstance(value, dict | list):
            is_escaped = type(value) is str and value.endswith("\\???") and QUESTION_MARKS.fullmatch(value)
            return value, {"type": "text", "value": value} if is_escaped and not note else note
        is_mapping = isinstance(value, dict)
        self._values += len(value) * is_mapping
        flats = {key: self._copy(item, note_at(note, key), (*place, key)) for key, item in entries(value)}
        items = {str(key): inner for key, (_, inner) in flats.items()}
        if note or any(items.values()):
            note = _with_items(note or {"type": type(value).__name__}, items, is_sequence=not is_mapping)
        return map_entries(lambda key, _: flats[key][0], value), note

    def _fault(self, value: Any, note: Note | None, place: Place) -> str | None:
        if len(place) >= MAX_CONFIG_DEPTH and isinstance(value, dict | list):
            return TOO_DEEP
        if note and note.get("owner") in self._unregistered:
            return "it is not a submodule, so its weights are not saved"
        if type(value) is int and value.bit_length() > 14_000:
            return "Python does not write a number of so many digits"
        if not self._is_archive:
            return None
        kept = [note.get(key) for key in ("state", "private")] if note else []
        if (type(value) is str and calls_resolver(value)) or any(calls_resolver(t) for _, t in texts(kept)):
            return "it reads as a call of a resolver, which an archive may not hold"
        if not all(map(_is_unicode, value if isinstance(value, dict) else [value])):
            return "it is no Unicode text"
        return None

    def _note_local(self, name: object, place: Place) -> None:
        if isinstance(name, str) and is_local(name):
            self.local[dotted(place)] = f"another process cannot import the class {name}"


def _with_items(note: Note, items: dict[str, Note | None], *, is_sequence: bool) -> Note:
    note = {key: value for key, value in note.items() if key not in ("items", "each")}
    inner = list(items.values())
    if (is_sequence or len(inner) > 100) and inner and inner[0] and inner.count(inner[0]) == len(inner):
        return note | {"each": inner[0]}
    return note | {"items": {key: item for key, item in items.items() if item}} if any(inner) else note


def _is_unicode(value: object) -> bool:
    return not isinstance(value, str) or value.isascii() or not _SURROGATE.search(value)


def _yaml_size(value: object) -> int:
    if isinstance(value, str):
        return 4 + len(value) * (2 if value.isascii() and value.isprintable() else 10)
    return 16 + 2 * len(value) if isinstance(value, bytes) else 12 + 12 * isinstance(value, float)
