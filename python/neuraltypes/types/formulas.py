"""Arithmetic in a shape, such as `T//4` or `2*{self.width}`."""

import ast
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from neuraltypes import extension
from neuraltypes.torch_internals.dynamo_frames import not_compiled_itself

MAX_LENGTH = 200
"""The most characters in one formula, which also bounds how deep it nests."""


@dataclass(frozen=True)
class Lookup:
    """A `{...}`: a number that comes from the call's arguments."""

    text: str
    arguments: tuple[str, ...] = field(compare=False)
    function: Callable[..., Any] = field(compare=False)
    """Takes the values of `arguments`, in that order."""


class Operation(NamedTuple):
    """One of the `OPERATORS`, with its operands."""

    symbol: str
    left: Formula
    right: Formula


type Formula = int | str | Lookup | Operation
"""A string is the name of a size."""


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and isinstance(base, int) and abs(exponent) * base.bit_length() > 4096:
        raise OverflowError("the power is too large")
    return base**exponent


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "min": torch.sym_min,
    "max": torch.sym_max,
}
_SYMBOLS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
}
_FUNCTIONS = {"len": len, "min": min, "max": max}
_METHODS = ("size", "dim", "numel")
_LOOKUP_SYNTAX = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.USub, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
)


def parse_formula(text: str) -> Formula:
    """Return the formula for `text`, or raise `ValueError`."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a formula may have at most {MAX_LENGTH} characters")
    if "#" in text:
        raise ValueError("'#' belongs at the start of an axis")
    try:
        # Python reads `{self.width}` as a set of one item.
        return _formula(ast.parse(text, mode="eval").body)
    except SyntaxError, MemoryError:  # The second is how the parser refuses deep nesting.
        raise ValueError("it is not a size, a name or a formula (which has no spaces)") from None


def _formula(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(value=int(number)) if not isinstance(number, bool):
            return number
        case ast.Name(id=name):
            return name
        case ast.Set(elts=[inside]):
            return _lookup(inside)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return Operation("-", 0, _formula(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
            return Operation(_SYMBOLS[type(op)], _formula(left), _formula(right))
        case ast.Call(func=ast.Name(id="min" | "max" as symbol), args=[_, _, *_] as args, keywords=[]):
            return functools.reduce(functools.partial(Operation, symbol), map(_formula, args))
    raise ValueError(
        f"{ast.unparse(node)!r} is not allowed: use whole numbers, names, {{...}} and {' '.join(OPERATORS)}"
    )


def _lookup(node: ast.expr) -> Lookup:
    # A shape may come from a config file, so a lookup can read values and sizes, and call nothing else.
    text = ast.unparse(node)
    parts = list(ast.walk(node))
    called = [part.func for part in parts if isinstance(part, ast.Call)]
    keys = [part.slice for part in parts if isinstance(part, ast.Subscript)]
    if (
        any(
            isinstance(part, ast.Constant) and not isinstance(part.value, int | float) and part not in keys
            for part in parts
        )
        or not all(isinstance(part, _LOOKUP_SYNTAX) for part in parts)
        or not all(map(_may_call, called))
        or any(isinstance(part, ast.Attribute) and part.attr.startswith("__") for part in parts)
    ):
        raise ValueError(
            f"{{{text}}} may hold only arguments, their attributes and items, arithmetic, len, min, max, "
            "and the methods size, dim and numel"
        )
    names = tuple(sorted({part.id for part in parts if isinstance(part, ast.Name) and part not in called}))
    path = text.split(".")
    if extension.LOADED and all(map(str.isidentifier, path)):
        return Lookup(text, names, extension.native.attribute_path(tuple(path[1:])))
    function = eval(f"lambda {', '.join(names)}: {text}", {"__builtins__": _FUNCTIONS})
    return Lookup(text, names, not_compiled_itself(function))


def _may_call(function: ast.expr) -> bool:
    if isinstance(function, ast.Attribute):
        return function.attr in _METHODS
    return isinstance(function, ast.Name) and function.id in _FUNCTIONS


def operands(formula: Formula) -> Iterator[int | str | Lookup]:
    """Yield the numbers, names and lookups of a formula."""
    if isinstance(formula, Operation):
        yield from operands(formula.left)
        yield from operands(formula.right)
    else:
        yield formula


def evaluate(formula: Formula, value_of: Callable[[str | Lookup], Any]) -> Any:
    """Return the value of a formula, asking `value_of` for its names and lookups."""
    if isinstance(formula, Operation):
        return OPERATORS[formula.symbol](evaluate(formula.left, value_of), evaluate(formula.right, value_of))
    return formula if isinstance(formula, int) else value_of(formula)
