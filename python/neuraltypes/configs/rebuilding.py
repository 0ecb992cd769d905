"""Gives plain values their types back, from their notes, within what an archive is allowed to do.

A record, such as a dataclass, gets its attributes without a call of its constructor. So an archive runs no
code through it, and a `__post_init__` does not change the values a second time.
"""

import dataclasses
import enum
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

from neuraltypes.configs import array_values, containers, notes
from neuraltypes.configs.harmless import instances_run_code
from neuraltypes.configs.notes import BUILTINS, LEAVES, TYPES, Note, note_at
from neuraltypes.configs.trust import IN_FORCE, already_imported, find, locate, name_of
from neuraltypes.configs.values import (
    MAX_CONFIG_DEPTH,
    MAX_CONFIG_VALUES,
    MISSING,
    QUESTION_MARKS,
    Config,
    EscapedMissing,
    Place,
    Structured,
    dotted,
    is_container,
    is_missing,
    map_entries,
    texts,
)
from neuraltypes.models.errors import ConfigError, ModelError
from neuraltypes.types import interning
from neuraltypes.types.interning import Interned


@dataclass(frozen=True)
class Given:
    """A value from `restore_from(arguments=...)`, in the place of a stored one. No note applies to it."""

    value: object


class Rebuilder:
    """Rebuilds the arguments of one constructor.

    A note applies only to a value of the form that it was made for. So `kernel: [5, 5]` in an edited config
    is still a tuple, and `kernel: 5` is a number.
    """

    def __init__(self, target: object, note: Note, construct: Callable[[Any, Config], object]) -> None:
        """`construct` builds a module that is an argument, from its class and its config."""
        self._construct, self._trust = construct, IN_FORCE.get()
        self._shared: dict[object, object] = {}
        self._count = 0
        self._constructors_error: Exception | None = None
        # If the class has moved since it was saved, or was saved from __main__, so have those beside it.
        self._old_module, _, name = str(note.get("owner")).rpartition(".")
        same = [base for base in getattr(target, "__mro__", ()) if base.__name__ == name]
        self._new_module = same[0].__module__ if same else self._old_module

    def value(self, value: Any, note: Note | None, place: Place) -> Any:
        self._count += 1
        if self._count > 2 * MAX_CONFIG_VALUES or len(place) > 2 * MAX_CONFIG_DEPTH:
            raise ConfigError(f"{dotted(place)}: the config expands past the limit on its size")
        if type(value) is Given:
            return value.value
        if not note:
            return self.items(value, None, place) if is_container(value) else value
        rebuild = self._module if "owner" in note and isinstance(value, dict) else self.typed
        if "id" not in note:
            return rebuild(value, note, place)
        # What was one object is one again, except in a place where its config has been edited.
        key = note["id"], repr(value)
        if key not in self._shared:
            self._shared[key] = rebuild(value, note, place)
        return self._shared[key]

    def items(self, container: Any, note: Note | None, place: Place) -> Any:
        """The container as it is, with the values inside it rebuilt."""
        return map_entries(lambda key, item: self.value(item, note_at(note, key), (*place, key)), container)

    def typed(self, value: Any, note: Note, place: Place) -> Any:
        """The value with the type in its note, even if it is the config of a module."""
        kind = note["type"]
        try:
            if kind in LEAVES:
                return LEAVES[kind].rebuild(value) if type(value) is LEAVES[kind].form else value
            if kind in array_values.REBUILDERS:
                return array_values.REBUILDERS[kind](value, note)
            made = _REBUILDERS[kind](self, value, note, place)
        except ModelError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
            if error is self._constructors_error:  # a constructor's own comes out unchanged
                raise
            raise ConfigError(
                f"{dotted(place)} is {str(value)[:80]!r}, which is no {kind}: {error}"
            ) from None
        is_omegaconf = "omegaconf" in note and is_container(made)
        return containers.container(made, note["omegaconf"]) if is_omegaconf else made

    def embedded(self, flat: Any, place: Place) -> Any:
        """A value that was kept inside a note."""
        value, note = flat
        return self.value(value, note, place)

    def _find(self, name: str, place: Place) -> Any:
        module, _, last = name.rpartition(".")
        if module == self._old_module and callable(moved := already_imported(f"{self._new_module}.{last}")):
            return moved
        try:
            return find(name, self._trust)
        except ConfigError as error:
            raise ConfigError(f"{dotted(place)}: {error}. {how_to_supply(place)}") from None

    def _class(self, note: Note, fits: Callable[[type], bool], place: Place) -> Any:
        cls = self._find(note["class"], place)
        if not isinstance(cls, type) or not fits(cls):
            raise ConfigError(
                f"{dotted(place)}: {note['class']} is no longer the kind of class that was saved"
            )
        if instances_run_code(cls) and not issubclass(cls, enum.Enum):
            self._require_trust(cls, f"make a {name_of(cls)}, which can run code", place)
        return cls

    def _require_trust(self, found: object, request: str, place: Place) -> None:
        if self._trust and not self._trust.lists(found):
            raise self._trust.refusal(f"{request}, for {dotted(place)}", name_of(found))

    def _module(self, config: Config, note: Note, place: Place) -> object:
        name = config.get("_target_", note["owner"])
        target = locate(self._find(name, place) if isinstance(name, str) else name, self._trust)
        try:
            return self._construct(target, config | {TYPES: note | {"place": list(place)}})
        except Exception as error:
            self._constructors_error = error
            raise

    def _unstored(self, value: Any, note: Note, place: Place) -> Any:
        if is_missing(value):
            why = f"{dotted(place) or 'the config'} could not be stored, since {note['why']}"
            raise ConfigError(f"{why}. {how_to_supply(place)}")
        return self.value(value, None, place)

    def _text(self, value: Any, note: Note, place: Place) -> Any:
        """omegaconf's releases read `\\???` differently, so the note has the text too."""
        if not (isinstance(value, str) and all(map(QUESTION_MARKS.fullmatch, [value, note["value"]]))):
            return value
        return EscapedMissing(MISSING) if note["value"] == MISSING else note["value"]

    def _contents(self, value: Any, note: Note, place: Place, is_mapping: bool) -> Any:
        """The rebuilt items of a container, or None if the value is not of its form."""
        forms = (dict, Structured) if is_mapping and not note.get("pairs") else (list, tuple)
        if type(value) not in forms:
            return None
        items = self.items(value, note, place)
        return dict(items) if is_mapping else list(items)

    def _builtin(self, value: Any, note: Note, place: Place) -> Any:
        base = BUILTINS[note["type"]]
        if base in (str, int, float):
            contents = value if type(value) is base else None
        else:
            contents = self._contents(value, note, place, hasattr(base, "keys"))
        if contents is None:
            return self.value(value, None, place)
        if "class" not in note and base not in (defaultdict, deque):
            return base(contents)
        cls = self._class(note, lambda cls: issubclass(cls, base), place) if "class" in note else base
        if base in (str, int, float, tuple, frozenset):
            made = base.__new__(cls, _named_fields(cls, contents) if hasattr(cls, "_fields") else contents)
        else:
            made = base.__new__(cls)
            self._fill(made, base, contents, note, place)
        self._restore_attributes(made, note, place)
        return made

    def _fill(self, made: Any, base: Any, contents: Any, note: Note, place: Place) -> None:
        if base is OrderedDict:  # its __init__ would call a subclass's __setitem__
            for key, item in contents.items():
                OrderedDict.__setitem__(made, key, item)
        elif base is defaultdict:
            defaultdict.__init__(made, self.embedded(note["factory"], place), contents)
        elif base is deque:
            deque.__init__(made, contents, note["maxlen"])
        else:
            (dict if base is Counter else base).__init__(made, contents)

    def _restore_attributes(self, made: Any, note: Note, place: Place) -> None:
        cls = type(made)
        if "attributes" not in note and "state" not in note:
            return
        # A subclass of a builtin can be anything, and its attributes may say what its methods run.
        if self._trust and not self._trust.owns(name_of(cls)):
            self._require_trust(cls, f"set the attributes of a {name_of(cls)}", place)
        if note.get("attributes") == "itself":
            object.__setattr__(made, "__dict__", made)
        else:
            _set_attributes(made, self.embedded(note["state"], place) if "state" in note else dict(made))

    def _structured(self, value: Any, note: Note, place: Place) -> Any:
        if (items := self._contents(value, note, place, is_mapping=True)) is None:
            return self.value(value, None, place)
        return Structured(self._class(note, notes.is_schema, place), items)

    def _record(self, value: Any, note: Note, place: Place) -> Any:
        if (attributes := self._contents(value, note, place, is_mapping=True)) is None:
            return self.value(value, None, place)
        cls = self._class(note, notes.is_record, place)
        if notes.is_transformers_config(cls) and _names_a_kernel(attributes):
            self._require_trust(cls, "have transformers download a kernel", place)
        made = (SimpleNamespace if issubclass(cls, SimpleNamespace) else object).__new__(cls)
        attributes |= {name: make() for name, make in _field_defaults(cls).items() if name not in attributes}
        if notes.is_pydantic(cls):
            extra = {name: attributes.pop(name) for name in list(attributes) if name not in cls.model_fields}
            attributes["__pydantic_extra__"] = extra if cls.model_config.get("extra") == "allow" else None
            attributes["__pydantic_fields_set__"] = set(note["fields_set"])
            attributes["__pydantic_private__"] = self.embedded(note["private"], place)
            if cls.__pydantic_root_model__:  # it has these as constants of its class
                del attributes["__pydantic_extra__"], attributes["__pydantic_private__"]
        _set_attributes(made, attributes)
        return made

    def _enum(self, value: Any, note: Note, place: Place) -> Any:
        if type(value) not in (str, int):
            return value
        cls = self._class(note, lambda cls: issubclass(cls, enum.Enum), place)
        if isinstance(value, int) and issubclass(cls, enum.Flag):
            return cls(value)
        if value not in cls.__members__:
            raise ValueError(f"{cls.__name__} has {', '.join(cls.__members__)}")
        return cls.__members__[value]

    def _callable(self, value: Any, note: Note, place: Place) -> Any:
        if not isinstance(value, str) or "." not in value:
            return value
        found = self._find(value, place)
        if not self._trust or value in self._trust.vouched or self._trust.may_pass(found):
            return found
        request = f"pass {value} as {dotted(place)} to a constructor, which may call it"
        if type(found) is not FunctionType:
            raise self._trust.refusal(request, name_of(found))
        if use := self._trust.forbidden_use(found):
            raise self._trust.refusal(f"{request}, and {use}", name_of(found))
        return found

    def _partial(self, value: Any, note: Note, place: Place) -> Any:
        if not isinstance(value, dict) or "function" not in value:
            return self.value(value, None, place)
        parts = self.items(value, note, place)
        return functools.partial(parts["function"], *parts["args"], **parts["keywords"])

    def _slice(self, value: Any, note: Note, place: Place) -> Any:
        return slice(*self.items(value, note, place)) if type(value) is list else value

    def _path(self, value: Any, note: Note, place: Place) -> Any:
        return self._class(note, notes.is_plain_path, place)(value) if type(value) is str else value

    def _neural_type(self, value: Any, note: Note, place: Place) -> Any:
        if (state := self._contents(value, note, place, is_mapping=True)) is None:
            return self.value(value, None, place)
        return interning.restore(self._class(note, lambda cls: issubclass(cls, Interned), place), state)


_REBUILDERS: dict[str, Callable[[Rebuilder, Any, Note, Place], Any]] = {
    **dict.fromkeys(BUILTINS, Rebuilder._builtin),
    "callable": Rebuilder._callable,
    "enum": Rebuilder._enum,
    "neural type": Rebuilder._neural_type,
    "path subclass": Rebuilder._path,
    "dataclass": Rebuilder._record,
    "record": Rebuilder._record,
    "partial": Rebuilder._partial,
    "slice": Rebuilder._slice,
    "structured": Rebuilder._structured,
    "text": Rebuilder._text,
    "unstored": Rebuilder._unstored,
    # Something else has been put in the place of a module.
    "call": lambda rebuilder, value, note, place: rebuilder.value(value, None, place),
    "config": lambda rebuilder, value, note, place: rebuilder.value(value, None, place),
}


def how_to_supply(place: Place) -> str:
    return f"Pass it as restore_from(path, arguments={{{dotted(place) or 'cfg'!r}: ...}})"


def _named_fields(cls: Any, items: list[Any]) -> list[Any]:
    """A named tuple's items, with the defaults of the fields that it has gained since."""
    if len(items) > len(cls._fields):
        raise ValueError(f"{cls.__name__} has only the fields {', '.join(cls._fields)}")
    return items + [cls._field_defaults[name] for name in cls._fields[len(items) :]]


def _field_defaults(cls: Any) -> dict[str, Callable[[], object]]:
    """What makes the value of each field that a record may have gained since it was saved."""
    if notes.is_pydantic(cls):
        optional = {name: field for name, field in cls.model_fields.items() if not field.is_required()}
        return {
            name: functools.partial(field.get_default, call_default_factory=True)
            for name, field in optional.items()
        }
    makers: dict[str, Callable[[], object]] = {}
    if not notes.is_transformers_config(cls) and dataclasses.is_dataclass(cls):  # those rename their fields
        for field in dataclasses.fields(cls):
            if field.default_factory is not dataclasses.MISSING:
                makers[field.name] = field.default_factory
            elif field.default is not dataclasses.MISSING and field.init:
                makers[field.name] = functools.partial(getattr, field, "default")
    for attribute in getattr(cls, "__attrs_attrs__", ()):
        default = attribute.default
        if type(default).__name__ == "Factory" and not default.takes_self:
            makers[attribute.name] = default.factory
        elif not type(default).__module__.startswith("attr."):
            makers[attribute.name] = functools.partial(getattr, attribute, "default")
    return makers


def _set_attributes(made: object, attributes: dict[str, Any]) -> None:
    """Goes past `__setattr__` and properties. An attribute that the class has no room for is dropped."""
    cls = type(made)
    slots = notes.slots_of(cls)
    if "_attrs_cached_hash" in slots:
        attributes = {"_attrs_cached_hash": None} | attributes
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(made, value)
        elif cls.__dictoffset__:
            object.__getattribute__(made, "__dict__")[name] = value


def _names_a_kernel(attributes: Config) -> bool:
    """transformers takes an attention implementation such as `org/name` for code to fetch and import."""
    settings = [value for name, value in attributes.items() if "_implementation" in str(name)]
    return "attribute_map" in attributes or any("/" in text for _, text in texts(settings))
