"""One annotated function, as each contender spells and enforces it."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import beartype
import dltype
import jaxtyping
from torch import Tensor, nn

from benchmarks.contenders import DLTYPE, JAXTYPING, NATIVE, NEMO, SPEC, Contender
from benchmarks.library import EncodedRepresentation, NeuralModule, NeuralType, typecheck
from benchmarks.measures import Overhead

DType = Literal["float", "int", "bool"]
IN_NEMOS_SPELLING = (NATIVE, NEMO)


def tensor(contender: Contender, shape: str, dtype: DType = "float", array: type = Tensor) -> Any:
    """The annotation for a tensor of this shape and dtype. NeMo's spelling keeps only the kinds of axes."""
    if contender in IN_NEMOS_SPELLING:
        axes = tuple(axis if axis in "BTD" else "any" for axis in shape.split())
        return Annotated[array, NeuralType(axes, EncodedRepresentation())]
    if contender == SPEC:
        return Annotated[array, _ours().spec(shape, dtype=dtype)]
    if contender == DLTYPE:
        return Annotated[array, getattr(dltype, f"{dtype.title()}Tensor")[shape]]
    return getattr(jaxtyping, dtype.title())[array, shape]


def checked(contender: Contender, target: Any) -> Any:
    """The function or dataclass, with its annotations enforced."""
    return decorator_for(contender, target)(target)


def decorator_for(contender: Contender, target: Any) -> Any:
    if contender in IN_NEMOS_SPELLING:
        return _with_ports(target)
    if contender == JAXTYPING:
        return jaxtyping.jaxtyped(typechecker=beartype.beartype)
    if contender == DLTYPE:
        return (dltype.dltyped_dataclass if isinstance(target, type) else dltype.dltyped)()
    return _ours().typecheck


def module_with(contender: Contender, forward: Callable[..., object]) -> Any:
    base = NeuralModule if contender in IN_NEMOS_SPELLING else nn.Module
    return type("Layer", (base,), {"forward": forward})()


def method_overhead(
    contender: Contender,
    forward: Callable[..., object],
    arguments: Mapping[str, object],
    wrong: Mapping[str, object],
    statement: str | None = None,
) -> Overhead:
    """What checking adds to `forward` as a method of `module`, which by default is called by keyword."""
    return Overhead(
        statement or f"module.forward({', '.join(f'{name}={name}' for name in arguments)})",
        {"module": module_with(contender, checked(contender, forward)), **arguments},
        bare={"module": module_with(contender, forward)},
        wrong=wrong,
    )


def _with_ports(function: Any) -> Any:
    """Declare in the decorator, which is the faster of NeMo's two ways."""
    inputs = dict(function.__annotations__)
    returned = inputs.pop("return", None)
    if dataclasses.is_dataclass(returned):
        outputs = returned.__annotations__
    else:
        parts = get_args(returned) if get_origin(returned) is tuple else [returned] if returned else []
        outputs = {f"y{index}": part for index, part in enumerate(parts)}
    return typecheck(
        input_types={name: _port(part) for name, part in inputs.items()} or None,
        output_types={name: _port(part) for name, part in outputs.items()} or None,
    )


def _port(annotation: Any) -> Any:
    first, *rest = get_args(annotation)
    return rest[0] if get_origin(annotation) is Annotated else [_port(first)]


def _ours() -> Any:
    # Late, because the peers' process must not import it.
    return importlib.import_module("neuraltypes")
