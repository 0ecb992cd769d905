"""Walks the graph of one backward pass: which leaves it reaches, and where a NaN starts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from neuraltypes.graph.flow.tracking.families import named
from neuraltypes.torch_internals.autograd_engine import node_number
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.watching.measuring import local_part, magnitude, read

type Node = Any
type Edge = tuple[Node, int]
"""A node, and the index of one of the gradients that it computes."""

_LEAF = "accumulate_grad"

_FLAT = named("round floor ceil trunc sign")
"""Their derivative is zero everywhere."""

_TRANSPARENT = named(
    "view unsafe_view reshape_alias alias t transpose permute squeeze unsqueeze expand select slice split "
    "split_with_sizes unbind cat stack clone add sub neg sum mean"
)
"""Their backward neither makes a NaN nor hides one, so it need not be measured."""


@cache
def operation_of(node_name: str) -> str:
    """Return `log_softmax` for `LogSoftmaxBackward0`."""
    words = re.sub(r"^.*::|Backward\d*$", "", node_name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower()


def leaves_below(top: Node, seen: set[int]) -> Iterator[Tensor]:
    """Yield the leaves that `top` sends a gradient to, except through the node numbers in `seen`."""
    waiting = [top]
    while waiting:
        if (node := waiting.pop()) is None:
            continue
        if operation_of(node.name()) == _LEAF:
            yield node.variable
        elif node_number(node) not in seen:
            seen.add(node_number(node))
            waiting += (below for below, _ in node.next_functions)


class Culprit(NamedTuple):
    """The first operation whose backward gave a value that is not finite, which then reached a leaf."""

    operation: str
    node_number: int
    value: float
    leaf: Tensor
    in_float16: bool


class BackwardGraph:
    """The autograd graph below some roots. Hooks measure its gradients until `finish` is called."""

    def __init__(self, roots: Sequence[Tensor]) -> None:
        self.leaves: list[Tensor] = []
        self.flattened: dict[int, tuple[str, int]] = {}
        """For each leaf that only a flat operation such as `round` leads to, that operation and its node."""
        self._senders = defaultdict[Node, list[Edge]](list)
        self._ends: list[Node] = []
        self._measured: dict[Node, Any] = {}
        self._sizes: dict[Edge, Tensor] = {}
        tops = [root.grad_fn for root in roots if root.grad_fn is not None]
        seen = set(tops)
        flat = self._walk(tops, seen)
        for node in flat:
            known = len(self.leaves)
            self._walk([node], seen, through_flat=True)
            cause = operation_of(node.name()), node_number(node)
            self.flattened.update((id(leaf), cause) for leaf in self.leaves[known:])

    def _walk(self, waiting: list[Node], seen: set[Node], through_flat: bool = False) -> list[Node]:
        """Visit the nodes below `waiting`, and return the flat ones at which the walk stopped."""
        flat = []
        while waiting:
            node = waiting.pop()
            operation = operation_of(node.name())
            if operation == _LEAF:
                self._ends.append(node)
                self.leaves.append(node.variable)
                continue
            if operation in _FLAT and not through_flat and not isinstance(node, BackwardCFunction):
                flat.append(node)
                continue
            if operation not in _TRANSPARENT:
                self._measured[node] = node.register_hook(partial(self._measure, node))
            for index, (below, _) in enumerate(node.next_functions):
                if below is not None:
                    self._senders[below].append((node, index))
                    if below not in seen:
                        seen.add(below)
                        waiting.append(below)
        return flat

    @never_compiled
    def _measure(self, node: Node, gradients: Iterable[Tensor | None], _: object) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # `unobserved` is slower.
            for index, gradient in enumerate(gradients):
                if gradient is not None and (values := local_part(gradient)) is not None:
                    self._sizes[node, index] = magnitude(values.detach() if values.requires_grad else values)

    def finish(self) -> Culprit | None:
        """Remove the hooks, and return the operation to blame if a leaf's gradient is not finite."""
        for hook in self._measured.values():
            hook.remove()
        bad = {edge: size for edge, size in read(self._sizes).items() if not math.isfinite(size)}
        if not bad:
            return None
        for end in sorted(self._ends, key=lambda end: not isinstance(end.variable, nn.Parameter)):
            if edge := self._bad_edge_into(end, bad):
                while earlier := self._bad_edge_into(edge[0], bad):
                    edge = earlier
                node, in_float16 = edge[0], self._sizes[edge].dtype is torch.float16
                return Culprit(
                    operation_of(node.name()), node_number(node), bad[edge], end.variable, in_float16
                )
        return None

    def _bad_edge_into(self, node: Node, bad: dict[Edge, float]) -> Edge | None:
        waiting, seen = [node], set()
        while waiting:
            for edge in self._senders[waiting.pop()]:
                if edge in bad:
                    return edge
                if edge[0] not in self._measured and edge[0] not in seen:
                    seen.add(edge[0])
                    waiting.append(edge[0])
        return None
