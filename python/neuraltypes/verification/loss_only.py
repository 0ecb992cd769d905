"""What is judged in the place of the outputs, in a model that returns only its loss."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from neuraltypes.running.nests import tensors_in
from neuraltypes.running.tensor_layouts import Layout, Slot
from neuraltypes.verification.blame import nodes_behind

type Forward = Callable[[Mapping[str, Tensor]], dict[str, Slot]]
type StandIns = Callable[[Forward, Mapping[str, Tensor]], dict[str, Slot]]
"""Makes a pass, and returns other tensors than its outputs."""


def last_submodules(model: nn.Module, forward: Callable[[], object], batch: int | None) -> list[str]:
    """Return the submodules that make the last tensors with a batch axis, on each branch to the loss."""
    names = [
        name
        for name, module in model.named_modules()
        if name and not isinstance(module, torch.jit.ScriptModule)
    ]
    with torch.enable_grad(), _recording(model, names) as outputs:
        forward()
    batched = {name: t for name, t in outputs.items() if (batch in t.shape if batch else t.ndim)}
    behind: set[Any] = set()
    last: list[str] = []
    for name, tensor in reversed(batched.items()):
        if last and (tensor.grad_fn is None or tensor.grad_fn in behind):
            continue
        last.insert(0, name)
        list(nodes_behind([tensor], behind))
    return last


def submodule_outputs(
    model: nn.Module, names: list[str], forward: Forward, values: Mapping[str, Tensor]
) -> dict[str, Slot]:
    with _recording(model, names) as outputs:
        forward(values)
    return {f"{name}.output": Slot(tensor, None, False) for name, tensor in outputs.items()}


def input_gradients(inputs: list[Layout], forward: Forward, values: Mapping[str, Tensor]) -> dict[str, Slot]:
    """Return each sample's gradient, normalised: under a root or a log, its scale depends on all."""
    with torch.enable_grad():
        leaves = {port.name: values[port.name].detach().requires_grad_() for port in inputs}
        outputs = forward({**values, **{name: leaf.clone() for name, leaf in leaves.items()}})
        losses = [slot.tensor.sum() for slot in outputs.values() if slot.tensor.requires_grad]
        found = torch.autograd.grad(losses, list(leaves.values()), allow_unused=True)
    slots = {}
    for port, gradient in zip(inputs, found, strict=True):
        if gradient is not None:
            rest = [axis for axis in range(gradient.ndim) if axis not in port.batch]
            size = gradient.abs().amax(rest, keepdim=True) if rest else gradient.abs()
            slots[f"{port.name}.grad"] = Slot(gradient / size.where(size > 0, 1), None, False)
    return slots


@contextmanager
def _recording(model: nn.Module, names: list[str]) -> Iterator[dict[str, Tensor]]:
    """Give the first floating-point output of each module's last call, in the order in which they return."""
    outputs: dict[str, Tensor] = {}

    def record(name: str, module: nn.Module, args: Any, result: Any) -> None:
        if (tensor := next((t for _, t in tensors_in(result) if t.is_floating_point()), None)) is not None:
            outputs.pop(name, None)
            outputs[name] = tensor

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(record, name)))
        yield outputs
