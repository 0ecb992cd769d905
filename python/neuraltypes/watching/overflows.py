"""The rule "not finite" in the backward pass, and when a value that is not finite counts as a finding."""

from collections.abc import Callable

from neuraltypes.graph.flow.findings import Finding
from neuraltypes.watching.backward_graph import Culprit

RULE = "not finite"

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
    """Holds each finding of this rule back until it is known what became of the step.

    A gradient scaler overflows on purpose, and skips that step. So does a loop that checks its gradients.
    """

    def __init__(self, report: Callable[[Finding], None]) -> None:
        self._report = report
        self._forward: Finding | None = None
        self._backward: Finding | None = None
        self._skipped_forward: list[Finding] = []
        self._has_applied = self.is_scaled = False

    def found(self, finding: Finding, in_backward: bool) -> None:
        if in_backward:
            self._backward = self._backward or finding
        else:
            self._forward = self._forward or finding

    def applied(self, bad_gradient: Finding | None, is_finite: bool) -> None:
        """An optimizer is applying gradients. `bad_gradient` is for when no operation is to blame."""
        forward, backward = self._take()
        self._has_applied = True
        if not is_finite and (first := forward or backward or bad_gradient):
            self._report(first)
        elif forward and not self.is_scaled:
            self._report(forward)

    def scaler_updates(self, scale: Callable[[], float]) -> None:
        """A scaler is ending a step. What is still held belongs to a step that it skipped."""
        forward, backward = self._take()
        if (first := forward or backward) and scale() < 1:  # It has run out of ways to help.
            self._report(first)
        elif forward and not self._has_applied:
            self._skipped_forward.append(forward)

    def settle(self) -> None:
        """Report what is held, now that no step will be seen."""
        forward, backward = self._take()
        if not self.is_scaled and (first := forward or (None if self._has_applied else backward)):
            self._report(first)

    def conclude(self) -> None:
        """No scale repairs a forward pass, so a run that never got a step through had a bug."""
        if not self._has_applied and len(self._skipped_forward) >= 3:
            self._report(self._skipped_forward[0])

    def _take(self) -> tuple[Finding | None, Finding | None]:
        taken, self._forward, self._backward = (self._forward, self._backward), None, None
        return taken
