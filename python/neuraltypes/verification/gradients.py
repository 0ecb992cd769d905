"""A backward pass from all outputs at once, so that it reaches every parameter that some loss could."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy

from neuraltypes.running.tensor_layouts import Slot
from neuraltypes.verification.blame import nodes_behind
from neuraltypes.verification.runner import Runner, Values


class Summary(NamedTuple):
    """Which leaves a backward pass reached, and what it gave them."""

    reached: frozenset[str] = frozenset()
    nonzero: frozenset[str] = frozenset()
    nonfinite: frozenset[str] = frozenset()


def backward_pass(runner: Runner, values: Values, leaves: Values, attempt: int = 0) -> Summary:
    """Run the model forward and backward, or raise `Refused`."""
    with torch.enable_grad(), runner.running(values, attempt) as outputs:
        found = gradients(runner.losses(outputs) or outputs, leaves, runner.seed + attempt)
        largest = {name: _largest(gradient) if gradient.numel() else 0 for name, gradient in found.items()}
    return Summary(
        frozenset(largest),
        frozenset(name for name, size in largest.items() if size != 0),
        frozenset(name for name, size in largest.items() if not math.isfinite(size)),
    )


def first_backward_pass(runner: Runner) -> Summary:
    """Return `backward_pass` for the given inputs and all parameters, which two checks share."""
    if runner not in _FIRST:
        _FIRST[runner] = backward_pass(runner, runner.values, trainable(runner))
    return _FIRST[runner]


_FIRST: WeakKeyDictionary[Runner, Summary] = WeakKeyDictionary()


def _largest(tensor: Tensor) -> float:
    """Return the largest magnitude, which is NaN if any is, without a copy of the tensor."""
    least, most = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).aminmax()
    return max(-least.item(), most.item())


def is_finite(tensor: Tensor) -> bool:
    return not holds_numbers(tensor) or math.isfinite(_largest(tensor.detach()))


def holds_numbers(tensor: Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not tensor.is_nested
    return is_plain and (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0


def trainable(runner: Runner) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in runner.model.named_parameters() if tensor.requires_grad}


def gradients(outputs: Mapping[str, Slot], leaves: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Return the gradient of each leaf that gets one. Sparse ones come as their values.

    The outputs get random weights: their plain sum is constant behind a softmax or a normalisation.
    """
    generator = torch.Generator().manual_seed(seed)
    roots = [slot.tensor for slot in outputs.values() if slot.tensor.requires_grad]
    roots = [root.values() if root.is_nested else root for root in roots]
    leaves = {name: leaf for name, leaf in leaves.items() if not is_lazy(leaf)}
    if not roots or not leaves:
        return {}
    weights = [_weights(root, generator) for root in roots]
    found: Iterable[Tensor | None]
    # `grad` triggers no hooks of DDP, but misses the nested `backward` of a reentrant checkpoint.
    nodes = list(nodes_behind(roots, set()))
    if any(isinstance(node, BackwardCFunction) for node in nodes):
        with _gradients_kept([node.variable for node in nodes if hasattr(node, "variable")]):
            torch.autograd.backward(roots, weights, retain_graph=True)
            found = [leaf.grad for leaf in leaves.values()]
    else:
        found = torch.autograd.grad(
            roots, list(leaves.values()), weights, retain_graph=True, allow_unused=True
        )
    return {
        name: gradient.coalesce().values() if gradient.is_sparse else gradient
        for name, gradient in zip(leaves, found, strict=True)
        if gradient is not None
    }


@contextmanager
def _gradients_kept(leaves: list[Tensor]) -> Iterator[None]:
    """A graph may also reach leaves that are not the model's, which `isolated` does not know."""
    kept = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in zip(leaves, kept, strict=True):
            leaf.grad = gradient


def _weights(root: Tensor, generator: torch.Generator) -> Tensor:
    weights = torch.empty(root.shape, device="cpu").uniform_(-1, 1, generator=generator)
    # At the scale of a mean loss, half precision would underflow; at that of a sum, overflow.
    return weights.mul_(max(root.numel(), 1) ** -0.5).to(root.device, root.dtype)
