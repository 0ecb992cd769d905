"""The rule "not finite" in the backward pass, and when a value that is not finite counts as a finding."""

from collections.abc import Callable

from neuraltypes.graph.flow.findings import Finding
from neuraltypes.watching.backward_graph import Culprit

RULE = "not finite"

_SAFE_IN_FLOAT32 = 2.0**32
"""No scale up to this one makes a sane gradient overflow outside float16."""

_AT_ZERO = "its derivative is infinite at 0: add a small epsilon to its input, or clamp the input"
_MASKED = "where() and masks hide a bad value only in the forward pass, so make the input safe first"
_HINTS = {
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "std"), _AT_ZERO),
    **dict.fromkeys(("acos", "asin", "atanh", "acosh"), "clamp its input a little inside its domain"),
    **dict.fromkeys(("log", "log1p", "div", "reciprocal", "exp", "mul", "xlogy"), _MASKED),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), "make sure that no row is -inf throughout"),
}
_HINT = "keep its inputs where its derivative is finite; in float16, use a GradScaler"


def in_backward(culprit: Culprit, leaf: str, location: str | None, module: str) -> Finding:
    problem = f"the backward pass of {culprit.operation} gives {culprit.value}, though the loss is finite"
    evidence = (("reaches", f"the gradient of {leaf}"),)
    return Finding(RULE, problem, evidence, _HINTS.get(culprit.operation, _HINT), location, module)


def in_gradient(leaf: str, size: float, location: str | None) -> Finding:
    problem = f"the optimizer applies a gradient that holds {size}, though the loss is finite"
    hint = "look at what changes the gradients before the step, and at the other ranks"
    return Finding(RULE, problem, (("which", leaf),), hint, location)


class Overflows:
    """Defers each finding of this rule until it is known whether the step is applied or skipped.

    A gradient scaler overflows on purpose, and skips that step. So does a loop that checks its gradients.
    """

    def __init__(self, report: Callable[[Finding], None]) -> None:
        self._report = report
        self._forward: Finding | None = None
        self._backward: Finding | None = None
        self._unrepaired: list[Finding] = []
        """The findings of the first skipped steps, where too large a scale cannot be the cause."""
        self._has_applied = self._in_float16 = self._has_nan_weights = self.is_scaled = False

    @property
    def may_skip(self) -> bool:
        """Whether the program has a reason to leave out the next step."""
        return self.is_scaled or bool(self._forward or self._backward)

    def found_in_forward(self, finding: Finding) -> None:
        if not self._has_nan_weights:
            self._forward = self._forward or finding

    def found_in_backward(self, finding: Finding, in_float16: bool) -> None:
        if self._backward is None and not self._has_nan_weights:
            self._backward, self._in_float16 = finding, in_float16

    def applied(self, bad_gradient: Finding | None, is_finite: bool) -> None:
        """Handle a step that is applied. `bad_gradient` is reported if no operation is to blame."""
        forward, backward = self._take()
        self._has_applied = True
        if not is_finite and (first := forward or backward or bad_gradient) and not self._has_nan_weights:
            self._has_nan_weights = True  # The weights will be NaN, so all that follows has the same cause.
            self._report(first)
        elif forward and not self.is_scaled:
            self._report(forward)

    def scaler_updates(self, scale: Callable[[], float]) -> None:
        """Handle `GradScaler.update`. A finding that is still deferred belongs to a skipped step."""
        forward, backward = self._take()
        if not (first := forward or backward):
            return
        if scale() < 1:  # A smaller scale will not help.
            self._report(first)
        elif not self._has_applied and (forward or (not self._in_float16 and scale() <= _SAFE_IN_FLOAT32)):
            self._unrepaired.append(first)

    def settle(self) -> None:
        """Report what is deferred when a window closes. A float16 overflow may be a manual loss scale."""
        forward, backward = self._take()
        backward = None if self._in_float16 else backward
        if not self.is_scaled and (first := forward or backward):
            self._report(first)

    def conclude(self) -> None:
        """Report a run in which the scaler skipped every step, unless a smaller scale would have helped."""
        if not self._has_applied and len(self._unrepaired) >= 3:
            self._report(self._unrepaired[0])

    def _take(self) -> tuple[Finding | None, Finding | None]:
        taken, self._forward, self._backward = (self._forward, self._backward), None, None
        return taken
