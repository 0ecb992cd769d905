"""Reads the annotations of a function."""

import inspect
from collections import abc
from collections.abc import Iterator, Mapping
from types import FunctionType, NoneType
from typing import Annotated, Any, ForwardRef, TypeAliasType, Union, get_args, get_origin

from neuraltypes.checking.declarations.annotations import annotations_of, is_array_annotation, read_annotation
from neuraltypes.checking.declarations.contexts import Context, InContext
from neuraltypes.checking.declarations.scopes import compiled
from neuraltypes.checking.plan import MAX_DEPTH
from neuraltypes.signatures import Parameters, annotations_in

RESULTS = ("return", "yield")
"""The keys under which the annotations of a function's results are kept."""

_STREAMS = (
    abc.Iterable,
    abc.Iterator,
    abc.Generator,
    abc.AsyncIterable,
    abc.AsyncIterator,
    abc.AsyncGenerator,
)
_NO_ARRAYS = frozenset(map(id, (None, bool, int, float, str, inspect.Parameter.empty)))
_KINDS = {
    inspect.CO_COROUTINE: inspect.iscoroutinefunction,
    inspect.CO_GENERATOR: inspect.isgeneratorfunction,
    inspect.CO_ASYNC_GENERATOR: inspect.isasyncgenfunction,
}
_ANY_KIND = sum(_KINDS)
_GENERATES = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def context_of(
    function: Any, local_names: Mapping[str, Any], *, plain: bool = False, like_jaxtyping: bool = False
) -> Context:
    """Return the context in which a function's annotations were written."""
    if generics := getattr(function, "__type_params__", ()):
        local_names = {**local_names, **{parameter.__name__: parameter for parameter in generics}}
    return Context(getattr(function, "__globals__", {}), local_names, plain, like_jaxtyping)


def may_declare(function: Any, annotations: Mapping[str, Any], local_names: Mapping[str, Any]) -> bool:
    """Tell whether a function that is being decorated may turn out to declare an array."""
    candidates = [each for each in annotations.values() if id(each) not in _NO_ARRAYS]
    if not candidates:
        return False
    if any(map(is_array_annotation, candidates)):
        return True
    context = context_of(function, local_names)
    try:
        if kind_of(function) & _GENERATES and "return" in annotations:
            candidates += _stream_parts(annotations["return"], context).values()
        return any(read_annotation(each, context) for each in candidates)
    except Exception:  # noqa: BLE001 - The first call raises it again, and reports it.
        return True


def written_on(function: Any, original: Any, context: Context) -> dict[str, Any]:
    """Return the annotations of the parameters, of `return` and, for a generator, of `yield`.

    `original` is the `defining_function` of `function`.
    """
    written = annotations_in(function)
    if kind_of(function) & _GENERATES:
        written |= _stream_parts(written.pop("return", None), context)
    elif original is not function and kind_of(original) & _GENERATES:
        written.pop("return", None)  # Another decorator, such as `contextmanager`, makes the result.
    return written


def kind_of(function: Any) -> int:
    """Return the code flag of a coroutine, generator or asynchronous generator function, or else 0."""
    if type(function) is FunctionType and not function.__dict__:
        return function.__code__.co_flags & _ANY_KIND
    return next((flag for flag, is_kind in _KINDS.items() if is_kind(function)), 0)


def _stream_parts(annotation: Any, context: Context) -> dict[str, Any]:
    """Return what an annotation such as `Generator[Y, S, R]` says is yielded and returned."""
    for _ in range(MAX_DEPTH):
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin in _STREAMS and arguments:
            return dict(zip(("yield", "return"), arguments[::2], strict=False))
        if isinstance(annotation, str | ForwardRef):
            text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
            try:
                annotation = eval(compiled(text), context.globals, context.locals)
            except Exception:  # noqa: BLE001 - It fails again when it is read, and is reported then.
                return {"yield": annotation}
        elif origin is Annotated:
            annotation = arguments[0]
        elif origin is Union:  # A generator is never `None`. An arm that is no stream may allow any item.
            arms = [_stream_parts(arm, context) for arm in arguments if arm is not NoneType]
            sides = [side for side in RESULTS if all(side in arm for arm in arms)]
            return {side: Union[*(arm[side] for arm in arms)] for side in sides}
        elif isinstance(annotation, TypeAliasType):
            annotation = annotation.__value__
        elif isinstance(origin, TypeAliasType) and getattr(origin.__value__, "__parameters__", None):
            given = dict(zip(origin.__type_params__, arguments, strict=False))
            annotation = origin.__value__[*(given.get(each, Any) for each in origin.__value__.__parameters__)]
        else:
            break
    return {}


def with_fields(
    written: dict[str, Any], parameters: Parameters, record: type, context: Context
) -> dict[str, Any]:
    """Return the annotations of a record's constructor, where a field's has the context of its own class."""
    fields = {
        name: InContext(annotation, inner)
        for name, (annotation, inner) in annotations_of(record, context).items()
        if name in parameters and _is_copied(written.get(name, annotation), annotation)
    }
    if issubclass(record, Mapping) and fields:
        # A `ModelOutput` is also rebuilt as a dict is, with all its entries in the first argument.
        first = next(iter(fields.values()))
        first.annotation = Union[first.annotation, Mapping, Iterator]  # noqa: UP007 - It may be a string.
    return {name: each for name, each in written.items() if name in parameters or name in RESULTS} | fields


def _is_copied(on_parameter: Any, on_field: Any) -> bool:
    """Tell whether a parameter has its field's annotation. In a hand-written constructor it may not."""
    return on_parameter == on_field or isinstance(on_parameter, ForwardRef)
