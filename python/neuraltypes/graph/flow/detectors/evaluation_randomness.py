"""The rule "randomness in evaluation": dropout draws inside a module that is in evaluation mode."""

import ast
from dataclasses import dataclass, replace
from itertools import islice, takewhile

import torch
from torch import nn

from neuraltypes.graph.flow.detectors.alarms import Conflict, Monitor, Suspicion
from neuraltypes.graph.flow.places import running_modules, user_call
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import LEARNED, Flow
from neuraltypes.graph.flow.tracking.operations import Operation

RULE = "randomness in evaluation"
DRAWS = families.named("bernoulli rand rand_like uniform")
_MAKES_A_MASK = families.COMPARISONS | {"floor"}
_APPLIES = families.named("mul masked_fill where setitem")
_CARRIES = families.POINTWISE | families.VIEWS | families.EXPANSIONS | _APPLIES
_LOSS_TERMS = families.LOSSES | families.named("pow square abs gather")
_CALLERS = 3
"""How many of the modules around a dropout are checked while gradients are on. It keeps training fast."""


def _rate_and_hint(operation: Operation) -> tuple[float, str]:
    """Return the probability with which the operation drops, which is 0 if it does not draw."""
    name, given = operation.name, operation.argument
    if name == "scaled_dot_product_attention":
        return given(4, "dropout_p", default=0), "pass dropout_p=p if self.training else 0.0"
    if name == "multi_head_attention_forward":
        rate, draws = given(10, "dropout_p"), given(13, "training", default=True)
    elif name in families.RECURRENT:
        at = 6 if len(operation.shape) == 2 else 5  # A packed sequence comes with its batch sizes.
        rate, draws = given(at), given(at + 1) and given(at - 1) > 1
    else:
        rate, draws = given(1, "p", default=0.5), given(2, "training", "train", default=True)
    return rate if draws else 0, "pass training=self.training, or use nn.Dropout"


def at_dropout(operation: Operation, result: Flow, monitor: Monitor) -> None:
    rate, hint = _rate_and_hint(operation)
    if not rate or operation.position:
        return
    inner: nn.Module | None = None
    for module in islice(running_modules(), _CALLERS if torch.is_grad_enabled() else None):
        if module.training:
            inner = module
            continue
        if inner is not None:
            if any(inner is each for each in module.modules()):
                return  # It was put back into training mode on purpose, as for Monte Carlo dropout.
            if torch.is_grad_enabled() and any(each.requires_grad for each in inner.parameters()):
                return  # A frozen loss or sampler is calling the model that is being trained.
            hint = (
                f"eval() misses this {type(inner).__name__}: keep it as an attribute or in an nn.ModuleList"
            )
        elif _is_asked_for():
            return
        problem = f"drops with p={rate}, although {type(module).__name__} is in evaluation mode"
        monitor.report_at(operation, Conflict(problem, hint, rule=RULE))
        return


def _is_asked_for() -> bool:
    """Tell whether the source says `training=True`, as Tacotron's pre-net does. That is also the default."""
    call = user_call()
    flags = (each.value for each in (call.keywords if call else ()) if each.arg in ("training", "train"))
    return any(isinstance(flag, ast.Constant) for flag in flags)


def at_draw(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect a draw that may become the mask of a dropout that is written out."""
    module = next(running_modules(), None)
    if module is None or module.training or not result.shape:
        return None
    if operation.name == "bernoulli" and (result.traits & LEARNED or operation.operands[0].known.elements):
        return None  # It samples a prediction.
    problem = f"draws a mask that drops features, although {type(module).__name__} is in evaluation mode"
    conflict = Conflict(problem, "draw it only if self.training", rule=RULE)
    return _Drawn(monitor.alarm(operation, conflict), is_mask=operation.name == "bernoulli")


@dataclass(eq=False)
class _Drawn(Suspicion):
    """It is dropout if it becomes zeros and ones that mask features. Noise and samples are not."""

    is_mask: bool

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        name = operation.name
        if name not in _CARRIES:
            return None
        if result.traits & LEARNED:
            mask = next(flow.shape for flow in operation.operands if self in flow.suspicions)
            hides_tokens = len(mask) == 3 and mask[1] > mask[2] == 1  # As in masked language models.
            if self.is_mask and name in _APPLIES and not hides_tokens and _holds_features(operation, result):
                self.confirm(monitor)
            return None
        return replace(self, is_mask=True) if name in _MAKES_A_MASK else self


def _holds_features(operation: Operation, result: Flow) -> bool:
    """Tell whether a masked result holds features, and not terms of a loss or indices such as actions."""
    since_layer = takewhile(
        lambda name: name not in families.LAYERS, (each.operation for each in result.history())
    )
    return operation.result.is_floating_point() and _LOSS_TERMS.isdisjoint(since_layer)
