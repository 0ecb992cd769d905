"""Each trainable tensor that a pass uses must be in the model's state dict."""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from neuraltypes.running.state_copy import cast_from
from neuraltypes.running.text import counted, listing
from neuraltypes.verification.blame import Call, EachOperation, calls_in_progress
from neuraltypes.verification.report import Result, Witness
from neuraltypes.verification.runner import Refused, Runner

_REACH = 5
"""How far below a module an unregistered tensor is looked for, to give it a name."""


def registered_parameters(runner: Runner) -> Result:
    if runner.subject.module is None:
        return Result("skipped", "a function has no state dict")
    try:
        with runner.altered(partial(runner.set_training, True)):  # A head may be for training only.
            used, missing = _one_pass(runner)
    except Refused:
        used, missing = _one_pass(runner)
    missing = {
        n: call for n, call in missing.items() if not runner.options.accepts("registered_parameters", n)
    }
    if not used:
        return Result("skipped", "the pass uses no trainable tensor")
    if not missing:
        return Result("passed", f"the pass uses {counted(used, 'trainable tensor')}")
    call = next(iter(missing.values()))
    reason = (
        f"not in the state dict, so neither saved nor trained: {listing([*missing])}\nfirst at fault: {call}"
    )
    note = "make each layer in __init__, and keep several in an nn.ModuleList or an nn.ModuleDict"
    return Result("failed", reason, Witness(parameters=tuple(missing), module=call.name), (note,))


def _one_pass(runner: Runner) -> tuple[int, dict[str, Call]]:
    """Return how many trainable tensors a pass uses, and each unregistered one with its first user."""
    model = runner.model
    uses: dict[int, tuple[Tensor, Call]] = {}

    def note(arguments: list[Tensor], results: list[Tensor]) -> None:
        if any(tensor.grad_fn is not None for tensor in results):
            for tensor in arguments:
                leaf = tensor if tensor.is_leaf else cast_from(tensor)
                if leaf is not None and leaf.requires_grad:
                    uses.setdefault(id(leaf), (leaf, stack[-1]))

    with torch.enable_grad(), runner.afresh():
        named = model.named_parameters(remove_duplicate=False)
        own: dict[int, Tensor] = {id(tensor): tensor for name, tensor in named if name in runner.registered}
        with calls_in_progress(model) as stack, EachOperation(note):
            runner.forward(runner.values)
        strays = {key: use for key, use in uses.items() if key not in own}
        if not strays:
            return len(uses), {}
        own |= {id(buffer): buffer for buffer in model.buffers()}
        held = [(name, tensor if tensor.is_leaf else cast_from(tensor)) for name, tensor in _held_by(model)]
        names = {id(tensor): name for name, tensor in reversed(held)}
    missing = {}
    for key, (tensor, call) in strays.items():
        # Any other leaf, which the model does not keep, is an activation that was made to need a gradient.
        if key not in own and (key in names or isinstance(tensor, nn.Parameter)):
            missing[names.get(key, f"a parameter of shape {list(tensor.shape)} in {call}")] = call
    return len(uses), missing


def _held_by(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that the model holds in any way, with paths such as `blocks[0].weight`."""
    waiting: deque[tuple[str, Any, int]] = deque((name, module, 0) for name, module in model.named_modules())
    seen = {id(module) for module in model.modules()}
    while waiting:
        path, value, depth = waiting.popleft()
        for step, part in _parts(value):
            name = f"{path}{step}".removeprefix(".")
            if isinstance(part, Tensor):
                yield name, part
            elif id(part) not in seen and (depth < _REACH or isinstance(part, nn.Module)):
                seen.add(id(part))
                waiting.append((name, part, depth + 1))


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{at}]", part) for at, part in enumerate(value)]
    attributes = {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        attributes = {**value._parameters, **value._modules, **attributes, "_parameters": 0, "_modules": 0}
    return [(f".{name}", part) for name, part in attributes.items()]
