"""Reads the annotations of a function."""

import inspect
from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, NoneType
from typing import Annotated, Any, ForwardRef, TypeAliasType, Union, get_args, get_origin

from neuraltypes.checking.declarations.annotations import Context, annotations_of, read_annotation
from neuraltypes.checking.declarations.jaxtyping_annotations import is_from_jaxtyping
from neuraltypes.checking.declarations.scopes import defining_function, local_owner
from neuraltypes.checking.plan import MAX_DEPTH
from neuraltypes.signatures import annotations_in

type Written = dict[str, tuple[Any, Context]]
"""Annotations by name, each with the context that it was written in."""

RESULTS = ("return", "yield")
"""The names of the annotations that are no parameter's."""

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


def context_of(function: Any, local_names: Mapping[str, Any], *, plain: bool) -> Context:
    """Return the context in which a function's annotations were written."""
    generics = {parameter.__name__: parameter for parameter in getattr(function, "__type_params__", ())}
    return Context(getattr(function, "__globals__", {}), {**local_names, **generics}, plain=plain)


def may_declare(function: Any, annotations: Mapping[str, Any], local_names: Mapping[str, Any]) -> bool:
    """Tell whether a function that is being decorated may turn out to declare an array."""
    candidates = [each for each in annotations.values() if id(each) not in _NO_ARRAYS]
    if not candidates:
        return False
    if any(map(is_from_jaxtyping, candidates)):
        return True
    original = defining_function(function)
    context = context_of(original, local_names, plain=False)
    try:
        if _generates(original) and "return" in annotations:
            candidates += _stream_parts(annotations["return"], context).values()
        return any(read_annotation(each, context) for each in candidates)
    except Exception:  # noqa: BLE001 - The first call meets it again, and reports it.
        return True


def written_on(
    function: Any,
    parameters: Iterable[str],
    local_names: Mapping[str, Any],
    record: type | None,
    *,
    plain: bool,
) -> Written:
    """Return the annotation of each parameter, of `return` and, for a generator, of `yield`."""
    original = defining_function(function)
    context = context_of(original, {**local_names, **local_owner(original)}, plain=plain)
    annotations, empty = annotations_in(function), inspect.Parameter.empty
    written = {name: annotations.get(name, empty) for name in parameters}
    if _generates(function):
        written |= _stream_parts(annotations.get("return", empty), context)
    elif not _generates(original):  # Else another decorator, such as `contextmanager`, makes the result.
        written["return"] = annotations.get("return", empty)
    found = {name: (each, context) for name, each in written.items() if each is not empty}
    return found if record is None else found | _fields_of(record, written, context)


def kind_of(function: Any) -> int:
    """Return the code flag of a coroutine, generator or asynchronous generator function, or else 0."""
    if type(function) is FunctionType and not vars(function):
        return function.__code__.co_flags & _ANY_KIND
    return next((flag for flag, is_kind in _KINDS.items() if is_kind(function)), 0)


def _generates(function: Any) -> bool:
    return bool(kind_of(function) & _GENERATES)


def _stream_parts(annotation: Any, context: Context) -> dict[str, Any]:
    """Return what an annotation such as `Generator[Y, S, R]` says is yielded and returned."""
    for _ in range(MAX_DEPTH):
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin in _STREAMS and arguments:
            return dict(zip(("yield", "return"), arguments[::2], strict=False))
        if isinstance(annotation, str | ForwardRef):
            text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
            try:
                annotation = eval(text, context.globals, context.locals)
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


def _fields_of(record: type, written: Mapping[str, Any], context: Context) -> Written:
    """Return the annotations of the fields that are parameters, each in the context of its own class."""
    found = {
        name: annotation
        for name, annotation in annotations_of(record, context).items()
        if name in written and _is_copied(written[name], annotation[0])
    }
    if issubclass(record, Mapping) and found:
        # A `ModelOutput` is also rebuilt as a dict is, with all its entries in the first argument.
        name, (annotation, inner) = next(iter(found.items()))
        found[name] = Union[annotation, Mapping, Iterator], inner  # noqa: UP007 - It may be a string.
    return found


def _is_copied(on_parameter: Any, on_field: Any) -> bool:
    """A constructor that was written by hand may have annotations of its own, which then count."""
    return on_parameter in (on_field, inspect.Parameter.empty) or isinstance(on_parameter, ForwardRef)
