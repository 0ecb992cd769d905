"""Records how an object was built. Every `NeuralModule` goes through this, whether or not it is saved.

An origin is a config's plain values and their note. It is made of builtins, so it adds no class to a pickle.
The note's type is "call" for the arguments of a constructor, and "config" for a config that was built.
"""

import inspect
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from neuraltypes.configs.constructors import (
    initializers,
    positional_parameters,
    settable_parameters,
    unsaved_names,
)
from neuraltypes.configs.flattening import flatten_arguments, flatten_for_json
from neuraltypes.configs.notes import DIRECTIVES, Note, notes_in, unstored, without
from neuraltypes.configs.values import Config, calls_resolver, steps, texts

type Origin = tuple[Config, Note]


class _Constructor(NamedTuple):
    """What recording needs to know of a class. Working it out is slow, so the class keeps it."""

    positional: list[str]
    can_name: bool
    """Whether each of those may also be passed by keyword."""
    unsaved: set[str]
    defaults: dict[str, Any]
    functions: list[Any]
    fingerprint: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a local class with its attributes. The copy works this one out again."""
        return type(None), ()


def of_call(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Origin:
    """The origin of an object that these arguments are about to build. It never raises."""
    constructor = _constructor(cls)
    if reserved := DIRECTIVES.intersection(kwargs):
        values, note = of_call(cls, args, {key: kwargs[key] for key in kwargs if key not in reserved})
        return values, note | {"keywords": {key: list(flatten_for_json(kwargs[key])) for key in reserved}}
    values, notes = flatten_arguments(_named(constructor, args) | kwargs)
    if values.get("trainer", 0) is None or notes.get("trainer", {}).get("type") == "unstored":
        del values["trainer"]  # a restore is given one anew
        notes.pop("trainer", None)
    origin = values, {"type": "call", "items": notes, "defaults": constructor.defaults}
    return scrubbed(origin, cls) if constructor.unsaved else origin


def of_config(cls: type, config: Config) -> Origin:
    values, notes = flatten_arguments(config)
    if isinstance(values.get("_args_"), list):
        values["_args_"] = _blanked(_constructor(cls), values["_args_"])
    return scrubbed((values, {"type": "config", "items": notes}), cls)


def scrubbed(origin: Origin, cls: type) -> Origin:
    """The origin without the class's unsaved arguments, whether they stand by themselves or in its `cfg`."""
    flat: Any = origin
    for place in unsaved_places(unsaved_names(cls)):
        flat = without(flat, place)
    return flat  # type: ignore[no-any-return]


def unsaved_places(names: set[str]) -> list[list[str]]:
    places = [steps(name.removeprefix("cfg.")) for name in names]
    return places + [["cfg", *place] for place in places]


def origin_of(model: Any, cls: type) -> Origin | None:
    """The recorded origin. It is None if the object was constructed inside `torch.compile`."""
    match model._origin:
        # The first two are in pickles from 0.1.0, which kept no types and no defaults.
        case dict(config):
            return config, {"type": "config"}
        case arguments, unfit, has_attributes:
            args = tuple(value for key, value in arguments.items() if isinstance(key, int))
            values, note = of_call(cls, args, {key: arguments[key] for key in list(arguments)[len(args) :]})
            for key, value in values.items() if has_attributes else ():
                if isinstance(value, dict | list) and key != "_args_":
                    note["items"][key] = {"type": type(value).__name__, "omegaconf": {}}
            for key, why in unfit.items():
                name = key if isinstance(key, str) else "_args_" if "_args_" in values else _name(cls, key)
                if name in values:
                    values[name], note["items"][name] = unstored(why)
            return values, note
    return model._origin  # type: ignore[no-any-return]


def revise(built: Any, origin: Origin | None, old_defaults: Mapping[str, Any]) -> None:
    """Mark an object as built from a config, which is its `origin` unless that is None.

    `old_defaults` were passed as keywords only because the constructor has others now. They stay defaults.
    """
    call = origin_of(built, type(built))
    flat: Any = origin or call
    if flat is not None:
        for name in old_defaults:
            flat = without(flat, [name])
        defaults = {**(call[1].get("defaults", {}) if call else {}), **old_defaults}
        vars(built)["_origin"] = flat[0], flat[1] | {"defaults": defaults, "is_built": True}


def current_defaults(cls: type) -> Mapping[str, Any]:
    """The flat form of each default of the class's constructor that can be stored."""
    return _constructor(cls).defaults


def _name(cls: type, position: int) -> str:
    return _constructor(cls).positional[position]


def _named(constructor: _Constructor, args: tuple[Any, ...]) -> Config:
    if not args or (constructor.can_name and len(args) <= len(constructor.positional)):
        return dict(zip(constructor.positional, args, strict=False))
    return {"_args_": _blanked(constructor, list(args))}


def _blanked(constructor: _Constructor, args: list[Any]) -> list[Any]:
    """Positional arguments, with None for each unsaved one."""
    hidden = {index for index, name in enumerate(constructor.positional) if name in constructor.unsaved}
    return [None if index in hidden else value for index, value in enumerate(args)]


def _constructor(cls: Any) -> _Constructor:
    known: _Constructor | None = vars(cls).get("_recorded_constructor")
    if known is not None:
        now = _fingerprint(cls, known.functions)
        if len(now) == len(known.fingerprint) and all(map(operator.is_, now, known.fingerprint)):
            return known
    parameters, unsaved = positional_parameters(cls), unsaved_names(cls)
    functions = list(filter(inspect.isfunction, map(inspect.unwrap, initializers(cls))))
    cls._recorded_constructor = known = _Constructor(
        positional=[parameter.name for parameter in parameters],
        can_name=all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters),
        unsaved=unsaved,
        defaults=_flat_defaults(cls, unsaved),
        functions=functions,
        fingerprint=_fingerprint(cls, functions),
    )
    return known


def _fingerprint(cls: Any, functions: list[Any]) -> list[Any]:
    """Changes when the constructor or one of its defaults is replaced, as a notebook's autoreload does."""
    parts = [cls.__init__, cls.unsaved_arguments]
    for function in functions:
        parts += function.__defaults__ or ()
        parts += function.__kwdefaults__.values() if function.__kwdefaults__ else ()
    return parts


def _flat_defaults(cls: type, unsaved: set[str]) -> dict[str, Any]:
    flats = {}
    for name, parameter in settable_parameters(cls).items():
        if parameter.default is parameter.empty:
            continue
        value, note = flatten_for_json(parameter.default)
        is_whole = all(inner["type"] != "unstored" for inner in notes_in(note))
        is_text = not any(calls_resolver(text) for _, text in texts([value, note]))
        if is_whole and is_text and not any(steps(hidden)[0] == name for hidden in unsaved):
            flats[name] = [value, note]
    return flats
