"""Turns a fault into the error that the user reads."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from neuraltypes.checking import plan as nodes
from neuraltypes.checking.arrays import field_names, named_part, shape_of
from neuraltypes.checking.faults import Fault, Problem, key_text, place_text
from neuraltypes.checking.plan import ABSENT, MAX_DEPTH, MAX_VALUES, Leaf, Plan
from neuraltypes.checking.tags import live_type
from neuraltypes.types.dtypes import dtype_name
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.mismatches import explain_mismatch

type Side = Literal["input", "output", "local"]

_MAX_PATH = 80
_LABELS = {key: f"  {key:<10}" for key in ("expected", "got", "sizes", "hint", "note")}
_CLEARING = "if its values were changed through .data, clear its tag: del {}.neural_type"


def error_for(fault: Fault, plan: Plan, function: str, side: Side) -> NeuralTypeError:
    """Return the error for `fault`. It describes the value, and neither shows nor keeps it."""
    path = _shortened(place_text(fault.place)) or None
    problem, hint = _diagnose(fault, plan, path or "")
    sizes = {name: _concrete(bound.size) for name, bound in fault.sizes.items()}
    facts = {
        "expected": _expected(fault, plan),
        "got": None if fault.value is ABSENT else describe_value(fault.value),
        "sizes": ", ".join([f"{name}={size}" for name, size in sizes.items()]),
        "hint": hint,
    }
    lines = [f"{function}: {side} {path!r} {problem}" if path else f"{function}: {problem}"]
    lines += [_LABELS[key] + text for key, text in facts.items() if text]
    if fault.problem is Problem.TAG:
        lines.append(_LABELS["note"] + _CLEARING.format(path))
    error = NeuralTypeError("\n".join(lines))
    port = fault.place[0].name if fault.place else None
    vars(error).update(
        facts, function=function, side=side, port=port, path=path, problem=problem, sizes=sizes
    )
    return error


def _shortened(path: str) -> str:
    return path if len(path) <= _MAX_PATH else path[:_MAX_PATH] + "..."


def _diagnose(fault: Fault, plan: Plan, path: str) -> tuple[str, str | None]:
    """Return what is wrong, and the usual hint if there is one."""
    node: Any = fault.node
    match fault.problem:
        case Problem.MISSING:
            return "is missing", None
        case Problem.UNDECLARED:
            return "has no declared type", "add it to input_types; NeuralType() takes anything"
        case Problem.OUTPUT_COUNT:
            return _diagnose_outputs(fault, plan)
        case Problem.CLASS if fault.value is None:
            return "is None, but is not optional", None
        case Problem.CLASS if isinstance(node, nodes.Positional) and isinstance(fault.value, list):
            return (
                "is a list, not a tuple",
                "a DataLoader collates a tuple into a list, and keeps a NamedTuple",
            )
        case Problem.CLASS if isinstance(node, Leaf) and node.cls is None:
            return "is not a tensor or array", None
        case Problem.CLASS:
            wanted = node.classes[0] if isinstance(node, nodes.Instance) else node.cls
            return f"is of type {fault.value.__class__.__name__}, not {_class_text(wanted)}", None
        case Problem.VALUE if isinstance(fault.value, type):
            return f"is the class {fault.value.__name__}, not {describe_node(node)}", None
        case Problem.VALUE:
            return f"is {key_text(fault.value)}, which is not among the allowed values", None
        case Problem.KEY:
            return f"has the key {key_text(fault.detail)}, which is not {describe_node(node.key)}", None
        case Problem.LENGTH:
            return f"has {_count(len(fault.value), 'item')}, not {len(node.fields)}", None
        case Problem.NO_ARM:
            return "fits no arm of its union", None
        case Problem.DEPTH:
            hint = f"to take it as it is, put the port's type inside {_count(fault.detail, 'list')}"
            return f"is at nesting depth {fault.detail}, not {node.depth}", hint
        case Problem.TOO_DEEP:
            return f"is nested more than {MAX_DEPTH} levels deep, or contains itself", None
        case Problem.TOO_MANY:
            return f"takes the call past the limit of {MAX_VALUES:,} values", None
        case Problem.RANK:
            wanted = f"at least {len(node.axes)}" if node.variadic else node.rank
            return f"has {_count(len(shape_of(fault.value) or ()), 'axis', 'axes')}, not {wanted}", None
        case Problem.DTYPE:
            return f"has dtype {dtype_name(fault.value.dtype)}, not {node.type.dtypes.text}", None
        case Problem.SIZE:
            return _diagnose_size(fault), None
        case Problem.FORMULA:
            dim, error = fault.detail
            return f"has an axis {dim.text} that cannot be evaluated: {error[:200]}", None
        case Problem.TAG:
            return explain_mismatch(node.type, fault.detail, path)


def _diagnose_size(fault: Fault) -> str:
    dim, size, wanted = fault.detail
    size, wanted = _concrete(size), _concrete(wanted)
    if dim.name is not None:
        other = _shortened(place_text(fault.sizes[dim.name].place))
        return f"has {dim.name}={size}, but {other!r} has {dim.name}={wanted}"
    if isinstance(dim.formula, int):
        return f"has size {size} on an axis that is fixed at {wanted}"
    return f"has size {size} where {dim.text} is {wanted}"


def _diagnose_outputs(fault: Fault, plan: Plan) -> tuple[str, str | None]:
    ports = plan.outputs or ()
    if isinstance(fault.value, Mapping) or field_names(fault.value):
        missing = [p.name for p in ports if p.required and named_part(fault.value, p.name) is ABSENT]
        return f"the returned {fault.value.__class__.__name__} lacks {', '.join(map(repr, missing))}", None
    problem = f"returned {_count(fault.detail, 'value')} for {_count(len(ports), 'output port')}"
    if len(ports) == 1 and fault.detail > 1:
        return (
            problem,
            f"to return a list or tuple, declare a container: {{{ports[0].name!r}: [NeuralType(...)]}}",
        )
    return problem, None


def _expected(fault: Fault, plan: Plan) -> str:
    if fault.problem is Problem.OUTPUT_COUNT:
        return ", ".join(port.name + ("" if port.required else " (optional)") for port in plan.outputs or ())
    if fault.problem is Problem.UNDECLARED:
        return "only " + (
            ", ".join(p.name for p in plan.inputs if isinstance(p.node, Leaf)) or "no arguments"
        )
    if isinstance(fault.node, Leaf) and fault.problem not in (Problem.DEPTH, Problem.MISSING, Problem.CLASS):
        return str(fault.node.type)
    return describe_node(fault.node)


def describe_node(node: nodes.Node | None) -> str:
    """Return a short text for what a node takes."""
    match node:
        case Leaf(type=declared, depth=depth, cls=cls):
            return _bracket(f"{cls.__name__} {declared}" if isinstance(cls, type) else str(declared), depth)
        case nodes.Repeated(cls=cls, item=item, key=key) if key:
            return f"{cls.__name__}[{describe_node(key)}, {describe_node(item)}]"
        case nodes.Repeated(cls=cls, item=item):
            return f"{cls.__name__}[{describe_node(item)}]"
        case nodes.Positional(cls=cls, fields=fields) if cls is tuple:
            return f"tuple[{', '.join(describe_node(field.node) for field in fields)}]"
        case nodes.Positional(cls=cls) | nodes.Record(cls=cls):
            return str(cls.__name__)
        case nodes.Choice(arms=arms):
            return " | ".join(map(describe_node, arms))
        case nodes.Instance(values=tuple(values)):
            return f"Literal[{', '.join(map(repr, values))}]"
        case nodes.Instance(bases=tuple(bases)):
            return f"type[{bases[0].__name__}]"
        case nodes.Instance(classes=classes):
            return _class_text(classes[0])
        case nodes.Unresolved(text=text):
            return text
    return "..."


def _class_text(cls: Any) -> str:
    return "None" if cls is type(None) else getattr(cls, "__name__", str(cls))


def describe_value(value: Any) -> str:
    """Return a short text for a value, without its contents."""
    shape = shape_of(value)
    if shape is not None:
        dtype = dtype_name(value.dtype) if hasattr(value, "dtype") else value.__class__.__name__
        text = f"{dtype}[{', '.join([str(_concrete(size)) for size in tuple(shape)[:32]])}]"
        tag = live_type(value) if isinstance(value, torch.Tensor) else None
        return text if tag is None else f"{tag.meaning}, {text}"
    if isinstance(value, list | tuple | dict):
        return f"{value.__class__.__name__} of {_count(len(value), 'item')}"
    return "None" if value is None else value.__class__.__name__


def _concrete(size: Any) -> Any:
    """Show a symbolic size as the size that it has in the call being traced, and an unknown one as `?`."""
    if type(size) is int:
        return size
    if isinstance(size, tuple):
        return tuple(map(_concrete, size))
    if isinstance(size, torch.SymInt | torch.SymFloat):
        hint = getattr(size.node, "hint", None)  # Neither a ragged size nor one that depends on data has one.
        return str(size) if hint is None else hint
    return "?" if size is None else size


def _bracket(text: str, depth: int) -> str:
    return "[" * depth + text + "]" * depth


def _count(number: int, one: str, many: str | None = None) -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"
