"""Finds the first submodule whose inputs are right and whose outputs are wrong."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from neuraltypes.running.nests import Internal, Path, tensors_in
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
        if not self.name and type(self.module) is nn.Module:  # It holds the modules of a function.
            return "the function"
        return f"{self.name or 'the model'} ({type(self.module).__name__})"


class Crossing(NamedTuple):
    """A tensor on its way into or out of a module."""

    tensor: Tensor
    key: tuple[Any, ...]
    """The same in each pass that calls the same modules."""
    source: Call
    """The call that computed the tensor."""


@contextmanager
def judging_calls(model: nn.Module, is_bad: Callable[[Crossing], bool]) -> Iterator[Call]:
    """Give the tree of the calls that `model` makes inside the block, judged by `is_bad`."""
    with calls_in_progress(model, is_bad) as stack:
        yield stack[0]


@contextmanager
def calls_in_progress(
    model: nn.Module, is_bad: Callable[[Crossing], bool] | None = None
) -> Iterator[list[Call]]:
    """Give the stack of the model's calls, which is kept up to date inside the block."""
    stack = [Call("", model)]
    counts: Counter[tuple[str, str]] = Counter()

    def judge(name: str, side: str, value: Any) -> bool:
        if is_bad is None:
            return False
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
        yield stack


class EachOperation(TorchFunctionMode):
    """Calls `note` with the tensors that go into each of torch's functions, and with those that come out."""

    def __init__(self, note: Callable[[list[Tensor], list[Tensor]], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if results := [tensor for _, tensor in tensors_in(result) if not tensor.is_nested]:
            self._note([tensor for _, tensor in tensors_in((args, kwargs)) if not tensor.is_nested], results)
        return result


def blame_for_difference(
    model: nn.Module,
    expected: Callable[[], object],
    actual: Callable[[], object],
    is_wrong: Callable[[Tensor, Tensor], bool],
    between: Callable[[], object] = lambda: None,
) -> tuple[str, str]:
    """Make two passes, and return `first_at_fault`. `is_wrong` compares an inner tensor of each.

    `between` runs between the two, and its calls are not compared.
    """
    before: dict[object, Tensor] = {}

    def keep(crossing: Crossing) -> bool:
        if not _is_in_cache(crossing.key[-1]):  # A cache also holds what earlier modules put in.
            before[crossing.key] = crossing.tensor.detach().clone()
        return False

    def differs(crossing: Crossing) -> bool:
        old, new = before.pop(crossing.key, None), crossing.tensor.detach()
        return old is not None and old.ndim == new.ndim and is_wrong(old, new)

    with judging_calls(model, keep):
        expected()
    between()
    with judging_calls(model, differs) as call:
        actual()
    return first_at_fault(call)


def _is_in_cache(path: Path) -> bool:
    """An `Internal` step at the end of a path is the data of a `PackedSequence`, which is no cache."""
    return Internal in map(type, path[:-1])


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


def nodes_behind(tensors: Iterable[Tensor], seen: set[Any]) -> Iterator[Any]:
    """Yield the autograd nodes behind `tensors` that are not in `seen`, and add them to it."""
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting.extend(below for below, _ in node.next_functions)
