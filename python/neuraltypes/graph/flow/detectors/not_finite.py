"""The rule "not finite": the first operation of a forward pass whose NaN or overflow reaches the loss.

Each result that is computed gets a probe, which links to the probes of its operands. On the CPU only results
that are not finite keep one. On another device the probes are read only if the loss is not finite.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from neuraltypes.graph.flow.detectors import alarms
from neuraltypes.graph.flow.detectors.alarms import NO_CONFLICT, Alarm, Conflict, Monitor, Reading, has_values
from neuraltypes.graph.flow.places import Place
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.torch_internals.autograd_engine import unobserved

UNPROBED = (
    families.VIEWS
    | families.SLICES
    | families.EXPANSIONS
    | families.DUPLICATES
    | families.DROPOUTS
    | {"relu"}
)
"""These only pass on the values of their first tensor, so their results share its probe."""
_KEEP_FINITE = (
    (families.ACTIVATIONS - {"threshold"})
    | families.JOINS
    | families.POOLS
    | families.SIGMOIDS
    | families.named("add sub neg abs sin cos")
)
"""From finite tensors these give finite results, short of sums near 1e38. In float16 a sum can overflow."""
_FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})
_HINTS = {
    **dict.fromkeys(families.LOGARITHMS, "use log_softmax or logsigmoid, or clamp the argument above 0"),
    **dict.fromkeys(["sqrt", "rsqrt", "pow"], "clamp the argument above 0, or compute it in float32"),
    **dict.fromkeys(["div", "true_divide", "rdiv", "reciprocal"], "keep the divisor away from 0"),
    **dict.fromkeys(
        families.SOFTMAXES | families.ATTENTION, "leave at least one position of each row unmasked"
    ),
    **dict.fromkeys(["mean", "std", "var", *families.CLASS_LOSSES], "check for a batch with too few entries"),
    "exp": "subtract the maximum first, or use logsumexp or softplus",
    "mul": "0 times infinity is NaN: use masked_fill or where to mask",
    "ctc_loss": "an input is shorter than its target; zero_infinity=True skips such samples",
}


@dataclass(eq=False, slots=True)
class Probe:
    """The least and the greatest element of one tensor."""

    extremes: Sequence[Tensor]
    sources: Sequence[Probe]
    operation: str | None
    """`None` for a tensor that no operation was seen to make."""
    place: Place
    has_broken_weights: bool = False

    def read(self) -> tuple[float, float]:
        least, most = self.extremes
        return least.item(), most.item()

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.read()))

    @property
    def may_be_a_mask(self) -> bool:
        """Whether it is finite except for `-inf`, as a mask is. The logarithm of 0 is no mask."""
        return self.read()[1] < math.inf and self.operation not in families.LOGARITHMS


def probe_of(tensor: Tensor, operation: Operation | None, monitor: Monitor) -> Probe | None:
    """Return a probe for a tensor, or `None` if it is known to be finite or cannot be looked at."""
    dtype = tensor.dtype
    if dtype not in _FLOATS:
        return None
    if (
        operation
        and operation.name in _KEEP_FINITE
        and dtype is not torch.float16
        and _stays_finite(operation)
    ):
        return None
    if not has_values(tensor):
        return None
    with torch._C._DisableTorchDispatch():
        values, is_on_cpu = tensor.detach() if tensor.requires_grad else tensor, alarms.is_on_cpu(tensor)
        # A finite sum is the quickest proof that all values are finite. It may also overflow by itself.
        if is_on_cpu and math.isfinite(values.sum().item()):
            return None
        probe = Probe(values.aminmax(), (), operation.name if operation else None, monitor.places.here())
        if is_on_cpu and probe.is_finite:
            return None
        if operation:
            probe.sources = [flow.probe for flow in operation.operands if flow.probe]
            weights = (each.data for each in operation.tensors if type(each) is torch.nn.Parameter)
            probe.has_broken_weights = is_on_cpu and not all(each.isfinite().all() for each in weights)
    return probe


def _stays_finite(operation: Operation) -> bool:
    for tensor, flow in zip(operation.tensors, operation.operands, strict=True):
        if flow.probe or type(tensor) is not Tensor:  # Parameters have no probes.
            return False
    return operation.name not in families.SUMS or len(operation.operands) == 2


def at_loss(probe: Probe | None, monitor: Monitor, is_scalar: bool = True) -> None:
    """If a loss is not finite, report the operation that this comes from.

    A backward pass can also start from scores, as in a stage of a pipeline. Those may be masked with `-inf`.
    """
    if probe is not None:

        def verdict(least: float, most: float) -> None:
            if not math.isfinite(most) and (is_scalar or most != -math.inf):
                monitor.report(_blame(probe))

        with unobserved():
            reading = Reading(torch.stack([*probe.extremes]), verdict)
        monitor.report_if(reading, Alarm(NO_CONFLICT, "", "", None, probe.place))


def _blame(loss: Probe) -> Alarm:
    path = [loss]
    while faulty := [source for source in path[-1].sources if not source.is_finite]:
        path.append(min(faulty, key=lambda source: source.may_be_a_mask))
    path.reverse()
    start = next((at for at, probe in enumerate(path) if not probe.may_be_a_mask), len(path) - 1)
    first, user = path[start], path[min(start + 1, len(path) - 1)]
    least, most = first.read()
    what = "NaN" if math.isnan(most) else "inf" if most == math.inf else "-inf"
    if first.operation is None:
        problem, hint = (
            f"is given a tensor that already holds {what}",
            "clean the data, or mask those entries",
        )
    elif first.has_broken_weights:
        problem, hint = "has weights that are not finite", "check the initialisation and the last update"
    else:
        problem, hint = (
            f"is the first to give {what}",
            _HINTS.get(first.operation, "check the size of its inputs"),
        )
        if what == "inf" and first.extremes[0].dtype is torch.float16:
            hint = "float16 ends at 65504: compute this in float32 or bfloat16"
    got = f"values from {least:.3g} to {most:.3g}" if what != "NaN" else None
    conflict = Conflict(f"{problem}, and the loss is {loss.read()[1]}", hint, got=got, rule="not finite")
    return Alarm(conflict, first.operation or user.operation or "the loss", "", None, first.place)
