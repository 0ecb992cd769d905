"""Finds the first submodule whose inputs are right and whose outputs are wrong."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuraltypes.running.subject import leaves_in


@dataclass
class Call:
    """One call of a module, and the calls that it made."""

    name: str
    module: nn.Module
    bad_inputs: bool = False
    bad_outputs: bool = False
    children: list[Call] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.name or 'the model'} ({type(self.module).__name__})"


class Crossing(NamedTuple):
    """A tensor on its way into or out of a module."""

    tensor: Tensor
    key: tuple[Any, ...]
    """The same in each pass that calls the same modules."""
    source: Call
    """The call whose code has just been running."""


@contextmanager
def watching(model: nn.Module, is_bad: Callable[[Crossing], bool]) -> Iterator[Call]:
    """Give the tree of the calls that `model` makes inside the block, judged by `is_bad`."""
    stack = [Call("", model)]
    counts: Counter[tuple[str, str]] = Counter()

    def judge(name: str, side: str, value: Any) -> bool:
        counts[name, side] += 1
        plain = [
            (p, t) for p, t, _ in leaves_in(None, value, ()) if t.layout is torch.strided and not t.is_nested
        ]
        return sum(is_bad(Crossing(t, (name, side, counts[name, side], p), stack[-1])) for p, t in plain) > 0

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = Call(name, module, judge(name, "in", (args, kwargs)))
        stack[-1].children.append(call)
        stack.append(call)

    def leave(name: str, module: nn.Module, args: Any, result: Any) -> None:
        stack[-1].bad_outputs = judge(name, "out", result)
        stack.pop()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(leave, name), always_call=True))
        yield stack[0]


def first_at_fault(call: Call) -> tuple[str, str]:
    """Return the name of the module at fault in a call whose outputs are bad, and a sentence on where."""
    for at, child in enumerate(call.children):
        if child.bad_outputs and not child.bad_inputs:
            return first_at_fault(child)
        if child.bad_outputs:
            names = [each.name.removeprefix(f"{call.name}.") for each in call.children]
            after = f"after {names[at - 1]} and " if at else ""
            return call.name, f"first at fault: {call}, in its own code {after}before {names[at]}"
    return call.name, f"first at fault: {call}{', in its own code' if call.children else ''}"
