"""Turns an annotation into a node of the plan."""

import collections.abc
import dataclasses
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ForwardRef, TypeVar, get_args, get_origin

import torch
import typing_extensions

from neuraltypes.checking import plan as nodes
from neuraltypes.checking.declarations.jaxtyping_annotations import jaxtyping_leaf
from neuraltypes.checking.plan import Node
from neuraltypes.types.elements import ElementType
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.strict import spec

_ALIASES = (
    typing_extensions.TypeAliasType,
    getattr(typing, "TypeAliasType", typing_extensions.TypeAliasType),
)
_QUALIFIERS = (
    typing.Final,
    typing_extensions.Required,
    typing_extensions.NotRequired,
    typing_extensions.ReadOnly,
)
_NONE = nodes.Instance((type(None),))
_NUMBERS: dict[type, tuple[type, ...]] = {
    int: (int, torch.SymInt),
    float: (float, int, torch.SymFloat, torch.SymInt),
    complex: (complex, float, int),
}


@dataclasses.dataclass(frozen=True)
class Context:
    """What surrounds an annotation."""

    globals: dict[str, Any]
    locals: Mapping[str, Any]
    plain: bool = False
    """Whether annotations that say nothing about arrays count too."""
    variables: Mapping[Any, tuple[Any, Context]] = dataclasses.field(default_factory=dict)
    """The arguments of the generic record or alias that is being read."""
    declared: NeuralType | None = None
    """From an `Annotated` further out, as in `Annotated[Tensor | None, spec(...)]`."""
    in_union: bool = False
    """Whether plain classes count, because they tell the arms of a union apart."""
    open: Mapping[Any, nodes.Recursion] = dataclasses.field(default_factory=dict)
    """The records and aliases that are being read further out."""

    def but(self, **changes: Any) -> Context:
        return dataclasses.replace(self, **changes)

    def in_module_of(self, owner: Any) -> Context:
        """Return the context for the annotations that a class or alias was written with."""
        module = sys.modules.get(owner.__module__)
        scope = vars(module) if module else self.globals
        names = dict(self.locals) if scope is self.globals else {}
        if isinstance(owner, type):  # Aliases in its body count. The defaults of its fields do not.
            names |= {name: value for name, value in vars(owner).items() if get_origin(value)}
        names |= {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}
        return self.but(globals=scope, locals=names | {owner.__name__: owner})


def read_annotation(annotation: Any, context: Context) -> Node | None:
    """Return the node for an annotation, or `None` if it says nothing about arrays."""
    node = _read(annotation, context)
    # A record that is still being read may turn out to declare something.
    below = set(nodes.descendants(node))
    declares = any(isinstance(part, nodes.Leaf | nodes.Unresolved) for part in below)
    return node if declares or not below.isdisjoint(context.open.values()) else None


def annotations_of(cls: type, context: Context) -> dict[str, tuple[Any, Context]]:
    """Return the annotations of a class and its bases, each with the context that it was written in."""
    return {
        name: (annotation, context.in_module_of(base))
        for base in reversed(cls.__mro__)
        for name, annotation in typing_extensions.get_annotations(
            base, format=typing_extensions.Format.FORWARDREF
        ).items()
    }


def _read(annotation: Any, context: Context) -> Node | None:
    origin, arguments = get_origin(annotation), get_args(annotation)
    subject = origin or annotation
    if isinstance(annotation, str | ForwardRef):
        return _read_text(annotation, context)
    if annotation is None or annotation is type(None):
        return _NONE if context.in_union else None
    if isinstance(annotation, NeuralType):
        return nodes.Leaf(annotation)
    if origin is typing_extensions.Unpack or getattr(annotation, "__unpacked__", False) is True:
        return None
    if origin is Annotated:
        found = [declared for item in arguments[1:] if (declared := _declared_by(item))]
        return _read(arguments[0], context.but(declared=found[-1]) if found else context)
    if origin in (typing.Union, types.UnionType):
        return _read_union(arguments, context)
    if origin in _QUALIFIERS:
        return _read(arguments[0], context)
    if isinstance(annotation, dataclasses.InitVar):
        return _read(annotation.type, context)
    if isinstance(annotation, typing.NewType):
        return _read(annotation.__supertype__, context)
    if isinstance(annotation, TypeVar) and annotation in context.variables:
        argument, outer = context.variables[annotation]
        return _read(argument, outer.but(in_union=context.in_union, declared=context.declared))
    if isinstance(annotation, TypeVar) and annotation.__bound__:
        return _read(annotation.__bound__, context)
    if isinstance(subject, _ALIASES):
        inner = _bind(subject, arguments, context).in_module_of(subject)
        return _guarding_recursion(
            (subject, repr(arguments)), inner, lambda inside: _read(subject.__value__, inside)
        )
    if origin is typing.Literal and context.in_union:
        return nodes.Instance(tuple(map(type, arguments)))
    node = _read_class(subject, arguments, context) if isinstance(subject, type) else None
    return nodes.Leaf(context.declared) if node is None and context.declared else node


def _declared_by(item: Any) -> NeuralType | None:
    """Return the type that an item of `Annotated` stands for. An element type alone allows any shape."""
    if isinstance(item, ElementType) or (type(item) is type and issubclass(item, ElementType)):
        return spec("...", item)
    return item if isinstance(item, NeuralType) else None


def _read_text(annotation: str | ForwardRef, context: Context) -> Node | None:
    text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
    module = sys.modules.get(getattr(annotation, "__forward_module__", None) or "")
    if module:  # A TypedDict keeps its bases' annotations, marked with where they are from.
        context = context.but(globals=vars(module))
    try:
        value = eval(text, context.globals, context.locals)
    except Exception as error:  # noqa: BLE001 - An annotation never stops a call.
        return nodes.Unresolved(text, f"{type(error).__name__}: {error}")
    return _guarding_recursion((text, id(context.globals)), context, lambda inside: _read(value, inside))


def _guarding_recursion(key: Any, context: Context, read: Callable[[Context], Node | None]) -> Node | None:
    key = (key, context.declared)
    if key in context.open:
        return context.open[key]
    if len(context.open) > nodes.MAX_DEPTH:
        raise NeuralTypeError(f"an annotation is nested more than {nodes.MAX_DEPTH} levels deep")
    recursion = nodes.Recursion()
    node = read(context.but(open={**context.open, key: recursion}))
    # An alias that is itself, or an arm of itself, would send a walk round in circles.
    if recursion not in (node, *(node.arms if isinstance(node, nodes.Choice) else ())):
        recursion.target = node
    return node


def _bind(generic: Any, arguments: tuple[Any, ...], context: Context) -> Context:
    parameters = getattr(generic, "__type_params__", ()) or getattr(generic, "__parameters__", ())
    return context.but(variables={p: (a, context) for p, a in zip(parameters, arguments, strict=False)})


def _read_union(arguments: tuple[Any, ...], context: Context) -> Node | None:
    others = [argument for argument in arguments if argument is not type(None)]
    inside = context.but(in_union=context.in_union or len(others) > 1)
    arms: list[Node] = [_NONE] if len(others) < len(arguments) else []
    for argument in others:
        arm = _read(argument, inside)
        if arm is None:  # It takes anything, so the union does.
            return None
        arms.extend(arm.arms if isinstance(arm, nodes.Choice) else [arm])
    return nodes.Choice(tuple(arms))


def _read_class(cls: type, arguments: tuple[Any, ...], context: Context) -> Node | None:
    if leaf := jaxtyping_leaf(cls):
        return leaf if context.declared is None else nodes.Leaf(context.declared)
    is_array = hasattr(cls, "shape") and hasattr(cls, "dtype")
    if cls is Any or cls is object or (is_array and context.declared):
        return None
    node = None
    if dataclasses.is_dataclass(cls) or typing_extensions.is_typeddict(cls) or _is_named_tuple(cls):
        inner = _bind(cls, arguments, context).but(declared=None, in_union=False)
        node = _guarding_recursion((cls, repr(arguments)), inner, lambda inside: _read_record(cls, inside))
    elif arguments and not is_array:
        node = _read_collection(cls, arguments, context)
    if node is None and context.in_union:
        if typing_extensions.is_typeddict(cls):
            return nodes.Instance((Mapping,))
        if not typing_extensions.is_protocol(cls) or getattr(cls, "_is_runtime_protocol", False):
            return nodes.Instance(_NUMBERS.get(cls, (cls,)))
    return node


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _read_collection(cls: type, arguments: tuple[Any, ...], context: Context) -> Node | None:
    if cls is tuple and arguments[-1] is not ...:
        fields = tuple(nodes.Field("", _read(argument, context)) for argument in arguments)
        return nodes.Positional(cls, fields) if any(field.node for field in fields) else None
    keyed = issubclass(cls, Mapping)
    if cls.__module__ not in ("builtins", "collections", "collections.abc"):
        return None  # What another generic class does with its arguments is unknown.
    if not issubclass(cls, collections.abc.Iterable):
        return None
    item = _read(arguments[-1 if keyed else 0], context)
    return item and nodes.Repeated(cls, item, keyed)


def _read_record(cls: Any, context: Context) -> Node | None:
    annotations = annotations_of(cls, context)
    found = {name: read_annotation(*annotation) for name, annotation in annotations.items()}
    if not any(found.values()):
        return None
    if _is_named_tuple(cls):
        defaults = cls._field_defaults
        return nodes.Positional(cls, tuple(_field(name, found.get(name), defaults) for name in cls._fields))
    if typing_extensions.is_typeddict(cls):
        fields = (
            nodes.Field(name, node, _is_required(cls, name, annotations[name][0]))
            for name, node in found.items()
            if node
        )
        return nodes.Record(cls, tuple(fields), keyed=True)
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    return nodes.Record(
        cls, tuple(_field(name, found[name], defaults) for name in defaults if found.get(name))
    )


def _field(name: str, node: Node | None, defaults: Mapping[str, Any]) -> nodes.Field:
    """A default of `None` makes a field optional, which is how a `ModelOutput` is written."""
    if node is not None and defaults.get(name, ...) is None:
        node = nodes.Choice((_NONE, *(node.arms if isinstance(node, nodes.Choice) else (node,))))
    return nodes.Field(name, node, required=False)


def _is_required(cls: Any, name: str, annotation: Any) -> bool:
    # `__required_keys__` cannot see into a postponed annotation.
    text = annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else ""
    if "Required[" in text:
        return "NotRequired[" not in text
    return name in cls.__required_keys__
