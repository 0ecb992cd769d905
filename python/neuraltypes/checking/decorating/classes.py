"""Checks the methods and properties of a class, and the constructor of a record."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from inspect import Parameter, Signature
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from neuraltypes.checking import switches
from neuraltypes.checking.declarations.functions import may_declare
from neuraltypes.checking.declarations.records import assigned_types, field_defaults, is_named_tuple
from neuraltypes.checking.declarations.scopes import annotations_so_far, local_names
from neuraltypes.checking.decorating.callables import CachedFunction, check_function
from neuraltypes.checking.decorating.descriptors import check_member, check_under_decorators
from neuraltypes.checking.site import SITE, UNSET, Site
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.checking.wrapper import make_wrapper
from neuraltypes.types.exceptions import NeuralTypeWarning

_NOT_METHODS = ("__annotate__", "__annotate_func__")
_LEFT_ALONE = ("jaxtyping.", "pydantic.")
"""A method with code from these packages has `@jaxtyped`, or was put into a model by pydantic."""
_FIELDS = "_neuraltypes_checks_fields"
"""Marks a method that builds a record and then checks its fields."""
_PYDANTIC_BUILDERS = ("model_validate", "model_validate_json", "model_validate_strings")
"""These build a model without calling its `__init__`."""


def check_class(cls: type, *, plain: bool = False, **options: Any) -> type:
    """Check what the body of a class defines, in place. Dicts in `options` are for a dataclass's fields."""
    if vars(cls).get("__no_type_check__"):
        return cls
    if dataclasses.is_dataclass(cls) or _converts_arguments(cls):
        check_constructor(cls, plain=plain, **options)
    elif options.get("input_types", UNSET) is not UNSET or options.get("output_types", UNSET) is not UNSET:
        raise TypeError(f"input_types and output_types go on a method of {cls.__name__}, not on the class")
    elif _looks_like_dataclass(cls):
        warning = f"the fields of {cls.__name__} are not checked: write @typecheck above @dataclass"
        warnings.warn(warning, NeuralTypeWarning, stacklevel=4)

    for name, member in list(vars(cls).items()):
        # A DataLoader builds a `NamedTuple` of batches, which have one axis more than its fields declare.
        if name in _NOT_METHODS or (name == "__new__" and is_named_tuple(cls)):
            continue
        if isinstance(member, type):
            if member.__qualname__ == f"{cls.__qualname__}.{name}":
                check_class(member, plain=plain)
            continue
        asks_instance = name == "forward" and issubclass(cls, Typing)
        checked = check_member(member, _check_method, owner=cls, plain=plain, asks_instance=asks_instance)
        if checked is not member:
            setattr(cls, name, checked)
    return cls


def _check_method(function: Any, owner: type, **options: Any) -> Any:
    if type(function) not in (FunctionType, CachedFunction) or hasattr(function, _FIELDS):
        return function
    if site := getattr(function, SITE, None):
        if site.hooked:  # The import hook has wrapped it already, but without the class's options.
            site.plain |= options["plain"]
            site.asks_instance |= options["asks_instance"]
        return function
    module = getattr(function, "__globals__", {}).get("__name__", "")
    if module.startswith(_LEFT_ALONE) or getattr(function, "__no_type_check__", False):
        return function

    def check(method: Any) -> Any:
        return check_function(method, implicit=True, owner=owner, **options)

    is_own = getattr(function, "__qualname__", "").rpartition(".")[0] == owner.__qualname__
    return function if is_own and check_under_decorators(function, check) else check(function)


def _looks_like_dataclass(cls: type) -> bool:
    """Tell whether a class has array fields but no constructor, as it has before `@dataclass` is applied."""
    is_bare = cls.__bases__ == (object,) and "__init__" not in vars(cls)
    return is_bare and may_declare(cls, annotations_so_far(cls), {})


def _converts_arguments(cls: type) -> bool:
    """attrs and pydantic may convert or rename an argument: only the stored field has the declared type."""
    return hasattr(cls, "__attrs_attrs__") or hasattr(cls, "__pydantic_fields__")


def check_constructor(cls: Any, **options: Any) -> Any:
    """Have a dataclass, attrs class or pydantic model check its fields. Anything else is left as it is."""
    if is_dynamo_compiling() or switches.DISABLED_FOR_GOOD or not switches.wrapping.on:
        return cls
    if not isinstance(cls, type) or vars(cls).get("__no_type_check__"):
        return cls
    converts = _converts_arguments(cls)
    constructor: Any = cls.__init__ if converts else vars(cls).get("__init__")  # type: ignore[misc]
    if not (converts or (dataclasses.is_dataclass(cls) and type(constructor) is FunctionType)):
        return cls
    if hasattr(constructor, _FIELDS) or (hasattr(constructor, SITE) and not converts):
        return cls
    if options.get("hooked") and not converts and constructor.__code__.co_filename != "<string>":
        return cls  # It was written by hand, and the hook has already seen it as a method.
    annotations = {name: each for base in cls.__mro__[-2::-1] for name, each in _fields_so_far(base).items()}
    names = local_names(cls, annotations)
    given = options.get("input_types", UNSET) is not UNSET
    if given or options.get("plain") or may_declare(cls, annotations, names):
        options |= {"asks_instance": False, "local_names": names}
        if converts:
            _check_fields_after_building(cls, options)
        else:
            cls.__init__ = make_wrapper(Site(constructor, record=cls, **options))  # type: ignore[misc]
    return cls


def _fields_so_far(cls: type) -> dict[str, Any]:
    return {} if cls.__module__.startswith("pydantic.") else assigned_types(cls) | annotations_so_far(cls)


def _check_fields_after_building(cls: Any, options: dict[str, Any]) -> None:
    """Make each method that builds a `cls` check the fields of what it has built."""
    own_names, own_check = _field_check(cls, options)
    remembered = functools.lru_cache(maxsize=256)(functools.partial(_field_check, options=options))

    def of_subclass(subclass: type) -> tuple[tuple[str, ...], Callable[..., None]]:
        """A subclass of a pydantic model inherits these methods, and may declare a field anew."""
        return remembered(subclass)

    def check_fields(record: Any) -> None:
        names, check = (own_names, own_check) if type(record) is cls else of_subclass(type(record))
        check(**{name: getattr(record, name) for name in names if hasattr(record, name)})

    own_init = vars(cls).get("__init__")

    @functools.wraps(cls.__init__)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        (own_init or super(cls, type(self)).__init__)(self, *args, **kwargs)
        check_fields(self)

    vars(init).update({_FIELDS: True, SITE: getattr(own_check, SITE)})
    cls.__init__ = init
    for name in _PYDANTIC_BUILDERS:
        if hasattr(cls, name) and not hasattr(getattr(cls, name), _FIELDS):
            setattr(cls, name, _checking_its_result(cls, name, check_fields))


def _checking_its_result(cls: Any, name: str, check: Callable[[Any], None]) -> Any:
    """Return a class method that runs the one called `name`, and hands the record to `check`."""
    own = vars(cls).get(name)

    @functools.wraps(getattr(cls, name).__func__)
    def build(subclass: type, /, *args: Any, **kwargs: Any) -> Any:
        method = own.__get__(None, subclass) if own else getattr(super(cls, subclass), name)
        record = method(*args, **kwargs)
        if isinstance(record, cls):  # A validator may return anything.
            check(record)
        return record

    setattr(build, _FIELDS, True)
    return classmethod(build)


def _field_check(cls: Any, options: dict[str, Any]) -> tuple[tuple[str, ...], Callable[..., None]]:
    """Return the names of a record's fields, and a checked function that takes them by keyword."""
    defaults = field_defaults(cls)

    def take(**fields: Any) -> None: ...

    # As in a dataclass, a field whose default is `None` may be `None`.
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None if default is None else Parameter.empty)
        for name, default in defaults.items()
    ]
    vars(take)["__signature__"] = Signature(parameters)
    take.__qualname__ = f"{cls.__qualname__}.__init__"
    return tuple(defaults), make_wrapper(Site(take, record=cls, **options))
