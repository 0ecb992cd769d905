"""The rule "attention mask": a mask is applied in a way that masks nothing."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuraltypes.graph.flow.detectors.alarms import (
    NO_CONFLICT,
    Conflict,
    Monitor,
    Reading,
    Suspicion,
    has_values,
    is_at_hand,
    shown,
    unseen,
)
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import LEARNED, Flow
from neuraltypes.graph.flow.tracking.operations import Operation

RULE = "attention mask"
_MASKS = {
    "scaled_dot_product_attention": {"attn_mask": (3, "True where a position may attend")},
    "multi_head_attention_forward": {
        "key_padding_mask": (14, "True at the padding"),
        "attn_mask": (16, "True where a position may not attend"),
    },
}
"""The position of each mask among the arguments, and what a boolean one means there."""
_CARRIES = (
    families.VIEWS
    | families.CASTS
    | families.DUPLICATES
    | families.DROPOUTS
    | families.SCALINGS
    | families.CLAMPS
)
_MASKS_AGAIN = families.SUMS | families.CHOICES
_ADDS_NOTHING = "is a mask of zeros and ones, which is added to the scores and masks nothing"
_MASKED_FILL = "scores.masked_fill(mask == 0, -inf)"


def _zeros_and_ones(mask: Tensor, conflict: Conflict) -> Reading | None:
    """Return a reading that gives `conflict` if the mask has both zeros and ones, and nothing else."""
    if not has_values(mask) or mask.is_complex():
        return None
    with unseen():
        # Each entry of an expanded mask is looked at once.
        mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
        least, most = mask.aminmax()
        if is_at_hand(mask) and (least.item(), most.item()) != (0, 1):
            return None
        numbers = torch.stack([least == 0, most == 1, ((mask == 0) | (mask == 1)).all()])
    return Reading(numbers, lambda *signs: conflict if all(signs) else None)


def at_attention(operation: Operation, result: Flow, monitor: Monitor) -> None:
    for port, (position, meaning) in _MASKS[operation.name].items():
        mask = operation.argument(position, port)
        flow = operation.flow_of(mask)
        if flow and mask.is_floating_point() and not mask.requires_grad and not operation.position:
            hint = f"pass a bool mask that is {meaning}, or a float mask of 0 and -inf"
            if reading := _zeros_and_ones(mask, Conflict(_ADDS_NOTHING, hint, rule=RULE)):
                monitor.judge(reading, operation.name, port, flow)


def at_masking(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect a mask of zeros and ones that is added to computed scores, or that sets them to zero."""
    name, flows = operation.name, operation.operands
    if len(flows) < 2 or not result.traits & LEARNED or len(result.shape) < 2:
        return None
    if name == "masked_fill":
        value = operation.argument(2, "value")
        if not isinstance(value, int | float) or not abs(value) <= 1:
            return None
        problem = f"sets the masked scores to {value}, and the softmax still gives them weight"
        conflict = Conflict(problem, "fill them with -inf, or with torch.finfo(scores.dtype).min", rule=RULE)
        return _Unmasked(monitor.alarm(operation, conflict), is_added=False)
    at = 0 if name == "baddbmm" else int(bool(flows[0].traits & LEARNED))
    mask = flows[at]
    if mask.traits & LEARNED or not mask.shape:
        return None
    is_added = name != "mul"
    if is_added:
        conflict = Conflict(_ADDS_NOTHING, _MASKED_FILL, got=shown(mask), rule=RULE)
    else:
        problem = "is a mask that sets scores to 0, and the softmax still gives them weight"
        conflict = Conflict(problem, _MASKED_FILL, got=shown(mask), rule=RULE)
    if not _are_scores(result if at == 0 and name == "baddbmm" else flows[1 - at]):
        return None
    reading = _zeros_and_ones(operation.tensors[at], conflict)
    return reading and _Unmasked(
        monitor.alarm(operation, NO_CONFLICT, "mask", mask), is_added, reading=reading
    )


def _are_scores(flow: Flow) -> bool:
    """Tell whether a tensor may be scores of attention. This spares most products a look at their values."""
    for earlier in flow.history():
        name = earlier.operation
        if name in families.PRODUCTS or name == "sum":
            return True
        if name == "linear":  # Additive attention gives one score for each position.
            return earlier.shape[-1:] == (1,)
        if name is not None and name not in _CARRIES and name not in _MASKS_AGAIN and name != "tanh":
            break
    return False


@dataclass(eq=False)
class _Unmasked(Suspicion):
    """It is a bug if the softmax of these scores weighs values, with no other mask in between."""

    is_added: bool
    is_normalised: bool = False

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        name = operation.name
        if not self.is_normalised:
            if name == "softmax":
                return replace(self, is_normalised=True)
            # `scores * mask - 1e9 * (1 - mask)` is sound. An added mask is not made good by another.
            return self if name in _CARRIES or (self.is_added and name in _MASKS_AGAIN) else None
        others = [flow for flow in operation.operands if self not in flow.suspicions and flow.shape]
        if name in families.PRODUCTS or (name == "mul" and any(flow.traits & LEARNED for flow in others)):
            self.confirm(monitor)
            return None
        return self if (name in _CARRIES or name == "getitem") and not others else None
