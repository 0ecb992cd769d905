"""Turns an annotation into a node of the plan."""

import collections
import contextlib
import dataclasses
import sys
import typing
import weakref
from annotationlib import Format, get_annotations
from collections.abc import Callable, ItemsView, Iterable, Mapping
from types import NoneType
from typing import Annotated, Any, ForwardRef, TypeVar, get_args, get_origin

import typing_extensions
from torch import Tensor

from neuraltypes.checking import plan as nodes
from neuraltypes.checking.declarations import records
from neuraltypes.checking.declarations.contexts import Context, InContext
from neuraltypes.checking.declarations.jaxtyping_annotations import is_from_jaxtyping, read_jaxtyping
from neuraltypes.checking.declarations.plain_classes import classes_for
from neuraltypes.checking.declarations.scopes import compiled
from neuraltypes.checking.plan import Node
from neuraltypes.types.elements import ElementType
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.strict import Shares, spec

_ALIASES = (typing.TypeAliasType, typing_extensions.TypeAliasType)
_QUALIFIERS = (typing.Final, typing.Required, typing.NotRequired, typing.ReadOnly)
_UNPACKS = (typing.Unpack, typing_extensions.Unpack)
_STAND_FOR: dict[Any, type] = {typing.LiteralString: str, typing.TypeGuard: bool, typing.TypeIs: bool}
_ANNOTATED: Any = type(Annotated[Any, None])
_NONE = nodes.Instance((NoneType,))

_LIBRARIES = frozenset({"builtins", "collections", "typing", "torch", "numpy"})
_MAX_CACHED = 4096

_cache: dict[tuple[Any, ...], Node | None] = {}
"""The nodes of annotations that have been read, since a codebase repeats a few thousands of times."""
_without_arrays: weakref.WeakSet[type] = weakref.WeakSet()
"""Records that declare nothing. A config class with a hundred fields is read once, not for each function."""


def is_array_annotation(annotation: Any) -> bool:
    """Tell whether an annotation is one of the usual two: `Annotated[Tensor, spec(...)]`, or jaxtyping's."""
    return _tensor_leaf(annotation) is not None or is_from_jaxtyping(annotation)


def _tensor_leaf(annotation: Any) -> nodes.Leaf | None:
    """Read `Annotated[Tensor, spec(...)]`, which means the same in any context, or return `None`."""
    if type(annotation) is _ANNOTATED and annotation.__origin__ is Tensor:
        items = annotation.__metadata__
        if len(items) == 1 and isinstance(items[0], NeuralType):
            return nodes.shared_leaf(items[0])
    return None


def read_annotation(annotation: Any, context: Context) -> Node | None:
    """Return the node for an annotation, or `None` if it gives nothing to check."""
    if type(annotation) is str:
        with contextlib.suppress(Exception):  # `_read_text` then meets the error, and reports it.
            annotation = eval(compiled(annotation), context.globals, context.locals)
    if leaf := _tensor_leaf(annotation):
        return leaf
    if is_from_jaxtyping(annotation):
        return read_jaxtyping(annotation)
    if type(annotation) is InContext:
        return read_annotation(annotation.annotation, annotation.context)
    key = annotation, context.plain, context.in_union, context.declared, context.shared
    try:
        return _cache[key]
    except KeyError:
        node = _read_if_declaring(annotation, context)
    except TypeError:  # Something in it has no hash.
        return _read_if_declaring(annotation, context)
    if _is_cacheable(annotation):
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        _cache[key] = node
    return node


def _is_cacheable(annotation: Any) -> bool:
    """Tell whether an annotation means the same wherever it is written, and keeps no user's class alive."""
    if is_from_jaxtyping(annotation) or _tensor_leaf(annotation):
        return True
    origin = get_origin(annotation)
    if origin is Annotated:
        return _is_cacheable(annotation.__origin__)
    if origin is not None:
        return _is_cacheable(origin) and all(map(_is_cacheable, get_args(annotation)))
    if isinstance(annotation, type):
        return annotation.__module__.partition(".")[0] in _LIBRARIES and not records.is_record(annotation)
    return annotation is None or annotation is ...


def _read_if_declaring(annotation: Any, context: Context) -> Node | None:
    """Like `_read`, but unless plain annotations count, a node that holds no array is dropped."""
    node = _read(annotation, context)
    if node is None or context.plain or type(node) is nodes.Leaf:
        return node
    # A record that is still being read may turn out to declare something.
    for part in nodes.descendants(node):
        if isinstance(part, (nodes.Leaf, nodes.Unresolved)) or part in context.enclosing.values():
            return node
    return None


def annotations_of(cls: type, context: Context) -> dict[str, tuple[Any, Context]]:
    """Return the annotations of a class and its bases, each with the context that it was written in."""
    bound = {cls: context}  # A generic base has the arguments that its subclass wrote, as in `Box[Tensor]`.
    for subclass in cls.__mro__:
        for base in vars(subclass).get("__orig_bases__", ()):
            if (generic := get_origin(base)) and generic not in bound:
                bound[generic] = _bind(
                    generic, get_args(base), bound.get(subclass, context).in_module_of(subclass)
                )
    found: dict[str, tuple[Any, Context]] = {}
    for base in reversed(cls.__mro__[:-1]):
        if written := records.assigned_types(base) | get_annotations(base, format=Format.FORWARDREF):
            inside = bound.get(base, context).in_module_of(base)
            found |= {name: (annotation, inside) for name, annotation in written.items()}
    return found


def _read(annotation: Any, context: Context) -> Node | None:
    node: Node | None
    if leaf := _tensor_leaf(annotation):
        return leaf
    if annotation is None or annotation is NoneType:
        return _NONE if context.checks_classes else None
    if isinstance(annotation, type):
        node = _read_class(annotation, (), context)
    elif (origin := get_origin(annotation)) is not None:
        node = _read_subscripted(annotation, origin, context)
    else:
        node = _read_object(annotation, context)
    return nodes.Leaf(context.declared) if node is None and context.declared else node


def _read_subscripted(annotation: Any, origin: Any, context: Context) -> Node | None:
    if origin is Annotated:
        return _read_annotated(annotation.__origin__, annotation.__metadata__, context)
    arguments = get_args(annotation)
    if origin is typing.Union:
        return _read_union(arguments, context)
    if (packed := _unpacked(annotation)) is not None:
        return _read_starred(packed, context)
    if origin is tuple and getattr(annotation, "__args__", None) == () and context.plain:
        return nodes.Positional(tuple, ())
    if isinstance(origin, type):
        return _read_class(origin, arguments, context)
    if isinstance(origin, _ALIASES):
        return _read_alias(origin, arguments, context)
    if origin in _QUALIFIERS:
        return _read(arguments[0], context)
    if origin is typing.Literal and context.checks_classes:
        return nodes.Instance(
            tuple(dict.fromkeys(map(type, arguments))), arguments if context.plain else None
        )
    return _read(_STAND_FOR[origin], context) if origin in _STAND_FOR else None


def _read_object(annotation: Any, context: Context) -> Node | None:
    match annotation:
        case str() | ForwardRef():
            return _read_text(annotation, context)
        case NeuralType():
            return nodes.Leaf(annotation)
        case TypeVar():
            return _read_variable(annotation, context)
        case dataclasses.InitVar():
            return _read(annotation.type, context)
        case typing.NewType():
            return _read(annotation.__supertype__, context)
        case typing.LiteralString:
            return _read(_STAND_FOR[annotation], context)
    return _read_alias(annotation, (), context) if isinstance(annotation, _ALIASES) else None


def _read_annotated(annotation: Any, items: tuple[Any, ...], context: Context) -> Node | None:
    declared, shared = context.declared, set[str]()
    for item in items:
        if isinstance(item, NeuralType):
            declared = item
        elif isinstance(item, ElementType) or (type(item) is type and issubclass(item, ElementType)):
            declared = spec("...", item)  # An element type alone allows any shape.
        elif isinstance(item, Shares):
            shared.update(item.names)
    if not shared:
        return _read(annotation, context.but(declared=declared))
    # A variadic name is shared with or without its star.
    names = context.shared.union(shared, (f"*{name}" for name in shared))
    node = _read(annotation, context.but(declared=declared, shared=names))
    below = list(nodes.descendants(node))
    if not any(isinstance(part, nodes.Unresolved | nodes.Recursion) for part in below):
        fields = [leaf for part in below if nodes.is_record(part) for leaf in nodes.leaves(part)]
        if unknown := shared - {name.lstrip("*") for leaf in fields for name in leaf.names}:
            raise NeuralTypeError(f"shares({min(unknown)!r}) is on no record that has a size of that name")
    return node


def _read_text(annotation: str | ForwardRef, context: Context) -> Node | None:
    text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
    module = sys.modules.get(getattr(annotation, "__forward_module__", None) or "")
    if module:  # A TypedDict copies its bases' annotations, each marked with its own module.
        context = context.but(globals=vars(module))
    key = text, id(context.globals)
    return _read_deferred(text, key, lambda: eval(compiled(text), context.globals, context.locals), context)


def _read_alias(alias: Any, arguments: tuple[Any, ...], context: Context) -> Node | None:
    inside = _bind(alias, arguments, context).in_module_of(alias)
    return _read_deferred(alias.__name__, (alias, repr(arguments)), lambda: alias.__value__, inside)


def _read_variable(variable: TypeVar, context: Context) -> Node | None:
    """Read a type variable as its argument, its bound, or the union of its constraints."""
    if variable in context.variables:
        argument, outer = context.variables[variable]
        kept = {name: getattr(context, name) for name in ("plain", "in_union", "declared", "shared")}
        return _read(argument, outer.but(**kept))

    def limit() -> Any:
        return typing.Union[variable.__constraints__ or variable.__bound__ or Any]  # noqa: UP007

    return _read_deferred(variable.__name__, variable, limit, context.in_module_of(variable))


def _read_deferred(text: str, key: Any, evaluate: Callable[[], Any], context: Context) -> Node | None:
    """Read an annotation that has yet to be evaluated, and that may contain itself."""
    try:
        value = evaluate()
    except Exception as error:  # noqa: BLE001 - An annotation never stops a call.
        return nodes.Unresolved(text, f"{type(error).__name__}: {error}")
    if isinstance(value, type):  # A record has its own guard against recursion.
        return _read(value, context)
    return _guarding_recursion(key, context, lambda inside: _read(value, inside))


def _guarding_recursion(key: Any, context: Context, read: Callable[[Context], Node | None]) -> Node | None:
    """Call `read`, unless `key` is being read already: then return the `Recursion` that stands for it."""
    key = (key, context.declared, context.shared)
    if key in context.enclosing:
        return context.enclosing[key]
    if len(context.enclosing) > nodes.MAX_DEPTH:
        raise NeuralTypeError(f"an annotation is nested more than {nodes.MAX_DEPTH} levels deep")
    recursion = nodes.Recursion()
    node = read(context.but(enclosing={**context.enclosing, key: recursion}))
    # A walk would never end on an alias such as `type A = A` or `type A = A | int`.
    if recursion not in (node, *(node.arms if isinstance(node, nodes.Choice) else ())):
        recursion.target = node
    return node


def _bind(generic: Any, arguments: tuple[Any, ...], context: Context) -> Context:
    """Return the context in which the type parameters of a generic class or alias have these arguments."""
    parameters = getattr(generic, "__type_params__", ()) or getattr(generic, "__parameters__", ())
    if any(isinstance(parameter, typing.TypeVarTuple) for parameter in parameters):
        arguments = ()  # They no longer pair up by position.
    return context.but(variables={p: (a, context) for p, a in zip(parameters, arguments, strict=False)})


def _read_union(arguments: tuple[Any, ...], context: Context) -> Node | None:
    others = [argument for argument in arguments if argument is not NoneType]
    inside = context.but(in_union=True) if len(others) > 1 else context
    arms: list[Node] = [_NONE] if len(others) < len(arguments) else []
    for argument in others:
        arm = _read(argument, inside)
        if arm is None:  # This member accepts any value, so the union does too.
            return None
        arms.extend(arm.arms if isinstance(arm, nodes.Choice) else [arm])
    return nodes.Choice(tuple(arms))


# Classes


def _read_class(cls: type, arguments: tuple[Any, ...], context: Context) -> Node | None:
    if is_from_jaxtyping(cls):
        if context.declared is None:
            return read_jaxtyping(cls)
        # In `Annotated[Float[Tensor, "b v"], LogitsType]`, the element type adds to jaxtyping's shape.
        elements = context.declared.elements_type
        return read_jaxtyping(cls, elements) if context.declared == spec("...", elements) else None
    is_array = hasattr(cls, "shape") and hasattr(cls, "dtype")
    if is_array and context.declared:
        return None
    node = None
    if cls is type and arguments and context.plain:
        node = _read_subclass(arguments[0], context)
    elif cls.__module__ != "builtins" and records.is_record(cls):
        node = _read_record(cls, arguments, context)
    elif arguments and not is_array:
        node = _read_collection(cls, arguments, context)
    # Inside `Annotated[..., spec(...)]`, a class that is no array is checked only as a member of a union.
    if node is None and (context.in_union or (context.plain and not context.declared)):
        classes = classes_for(cls)
        return nodes.Instance(classes) if classes else None
    return node


def _read_subclass(argument: Any, context: Context) -> Node | None:
    """Read the `X` of `type[X]`. Return `None` if `issubclass` cannot test it, as for a protocol."""
    node = _read(argument, context)
    arms = node.arms if isinstance(node, nodes.Choice) else (node,)
    bases = [getattr(arm, "classes", (Any,)) for arm in arms]
    if any(cls is Any or typing_extensions.is_protocol(cls) for classes in bases for cls in classes):
        return None
    return nodes.Instance((type,), bases=tuple(cls for classes in bases for cls in classes))


def _read_collection(cls: type, arguments: tuple[Any, ...], context: Context) -> Node | None:
    if cls is tuple and arguments[-1] is not ...:
        return _read_tuple(arguments, context)
    # What another generic class does with its arguments is unknown.
    standard = cls.__module__ in ("builtins", "collections", "collections.abc")
    if not standard or not issubclass(cls, Iterable) or cls is ItemsView:
        return None
    if not issubclass(cls, Mapping):
        item = _read(arguments[0], context)
        return item and nodes.Repeated(cls, item)
    key = _read(arguments[0], context.but(declared=None)) if context.plain else None
    key = None if nodes.leaves(key) else key
    item = None if cls is collections.Counter else _read(arguments[-1], context)
    return (item or key) and nodes.Repeated(cls, item, keyed=True, key=key)


def _read_tuple(arguments: tuple[Any, ...], context: Context) -> Node | None:
    parts: list[Any] = []
    for argument in arguments:
        packed = _unpacked(argument)
        parts += [argument] if packed is None else get_args(packed) or (Any, ...)
    if any(part is ... for part in parts):  # The positions are not known, so each item may be any part.
        item = _read_union(tuple(part for part in parts if part is not ...), context)
        return item and nodes.Repeated(tuple, item)
    fields = tuple(nodes.Field("", _read(part, context)) for part in parts)
    return nodes.Positional(tuple, fields) if context.plain or any(field.node for field in fields) else None


def _unpacked(annotation: Any) -> Any:
    """Return the `X` of `Unpack[X]` or `*X`, or else `None`."""
    if get_origin(annotation) in _UNPACKS:
        return get_args(annotation)[0]
    return tuple[*get_args(annotation)] if getattr(annotation, "__unpacked__", False) is True else None  # type: ignore[misc]


def _read_starred(packed: Any, context: Context) -> Node | None:
    """Read `**kwargs: Unpack[Options]`, or `*args: *tuple[...]`, which gives the node for each argument."""
    node = _read(packed, context)
    if isinstance(node, nodes.Record):
        return dataclasses.replace(node, unpacked=True)
    if isinstance(node, nodes.Positional):
        node = _read_tuple((*get_args(packed), ...), context)
    return node.item if isinstance(node, nodes.Repeated) and node.cls is tuple else None


# Records


def _read_record(cls: type, arguments: tuple[Any, ...], context: Context) -> Node | None:
    """Return `None` for a record without arrays. Its plain fields are checked only when it is built."""
    if cls in _without_arrays and not arguments:
        return None
    inner = _bind(cls, arguments, context).but(
        declared=None, in_union=False, plain=False, like_jaxtyping=False
    )
    node = _guarding_recursion((cls, repr(arguments)), inner, lambda inside: _read_fields(cls, inside))
    if node is None and not arguments:
        _without_arrays.add(cls)
    if context.like_jaxtyping and not any(leaf.tags for leaf in nodes.leaves(node)):
        return None
    return node


def _read_fields(cls: Any, context: Context) -> Node | None:
    defaults = records.field_defaults(cls)
    annotations = {name: each for name, each in annotations_of(cls, context).items() if name in defaults}
    found = {name: node for name, each in annotations.items() if (node := read_annotation(*each))}
    if not found:
        return None
    if records.is_named_tuple(cls):
        fields = (_field(name, found.get(name), default) for name, default in defaults.items())
        return nodes.Positional(cls, tuple(fields), context.shared)
    if keyed := typing_extensions.is_typeddict(cls):
        fields = (
            nodes.Field(name, node, records.is_required_key(cls, name, annotations[name][0]))
            for name, node in found.items()
        )
    else:
        fields = (_field(name, node, defaults[name]) for name, node in found.items())
    return nodes.Record(cls, tuple(fields), keyed, context.shared)


def _field(name: str, node: Node | None, default: Any) -> nodes.Field:
    """A default of `None` makes a field optional, which is how a `ModelOutput` is written."""
    if node is not None and default is None:
        arms = node.arms if isinstance(node, nodes.Choice) else (node,)
        node = nodes.Choice(arms if _NONE in arms else (_NONE, *arms))
    return nodes.Field(name, node, required=False)
