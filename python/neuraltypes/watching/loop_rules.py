"""Gathers the evidence of watched steps for the rules about backward passes and optimizers."""

import bisect
import math
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from neuraltypes.graph.flow.findings import Finding
from neuraltypes.graph.flow.places import user_frame, user_location
from neuraltypes.running.text import is_users
from neuraltypes.torch_internals.autograd_engine import next_node_number, unobserved
from neuraltypes.watching import choices, overflows
from neuraltypes.watching.backward_graph import BackwardGraph, Culprit, leaves_below
from neuraltypes.watching.idle_optimizers import IdleOptimizers
from neuraltypes.watching.measuring import gradient_sizes, local_part, magnitude, parameters_of, read
from neuraltypes.watching.schedule import FIRST_STEPS
from neuraltypes.watching.stale_gradients import StaleGradients
from neuraltypes.watching.step_record import StepRecord
from neuraltypes.watching.suspects import Cause, gathered, label_of, suspect
from neuraltypes.watching.unoptimised_parameters import UnoptimisedParameters
from neuraltypes.watching.unreached_parameters import UnreachedParameters
from neuraltypes.watching.watch_report import WatchReport

PATIENCE = 256
"""After this many steps, findings are reported even though a later step could still disprove them."""

_CUTS: dict[object, str] = {
    **{getattr(Tensor, name): f"{name}()" for name in ("detach", "item", "tolist", "argmax", "long", "int")},
    **{getattr(torch, name): f"{name}()" for name in ("detach", "argmax", "tensor")},
    Tensor.data.__get__: ".data",  # type: ignore[attr-defined]
    Tensor.__float__: "float()",
}
_NOT_CLEARED = Cause(
    "nothing has cleared them since the last step, so each step adds to the ones before",
    "call optimizer.zero_grad() once for each optimizer.step()",
)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})


def _own_location() -> str | None:
    """Return the user's line. Where an installed trainer runs the loop, it is the line that called it."""
    for frame, line in traceback.walk_stack(user_frame()):
        if is_users(frame) and not frame.f_code.co_filename.startswith(_INSTALLED):
            return f"{frame.f_code.co_filename}:{line}"
    return user_location()


class LoopRules:
    """Passes the events of a training loop to each rule, and their findings to `report`."""

    def __init__(self, report: WatchReport) -> None:
        self._report = report
        self.overflows = overflows.Overflows(report.add)
        self.unreached, self.unoptimised = UnreachedParameters(report.ignored), UnoptimisedParameters()
        self._stale, self._idle = StaleGradients(), IdleOptimizers()
        self._step, self._is_applied = StepRecord(), False
        self._graphs: list[BackwardGraph] = []
        self._lines: list[tuple[int, CodeType, int, int]] = []
        """For each operation: the number of its first node, its code and line, and its module's `id`."""
        self._searched: set[int] = set()
        self.sound_lines: set[tuple[str, str | None]] = set()
        """The `Monitor.sound_lines` of all windows."""
        self.running: list[int] = []
        """The `id` of each module that is being called, from the outermost."""

    @property
    def step(self) -> StepRecord:
        """The current record. After a step, the old one is kept for other optimizers until this is read."""
        if self._is_applied:
            self._step, self._is_applied = StepRecord(), False
            self._searched.clear()
        return self._step

    def found(self, finding: Finding) -> None:
        """Handle a finding about the forward pass."""
        if finding.rule == overflows.RULE:
            self.overflows.found_in_forward(finding)
        else:
            self._report.add(finding)

    def operation(self, function: Callable[..., Any], args: Sequence[Any], frame: FrameType | None) -> None:
        """Record an operation that the user's code in `frame` is about to run."""
        if self.running and function in choices.OPERATIONS:
            self.step.routed |= choices.routes(function, args)
            self.step.draws_one_number |= choices.draws_one_number(function, args)
        if not torch.is_grad_enabled():
            return
        if function in _CUTS and self.unreached.cases and args and isinstance(args[0], Tensor):
            self._cutting(_CUTS[function], args[0])
        if frame:
            line = next_node_number(), frame.f_code, frame.f_lasti, self.running[-1] if self.running else 0
            if self._lines and self._lines[-1][0] == line[0]:  # The last operation made no node.
                self._lines.pop()
            self._lines.append(line)

    def _cutting(self, operation: str, tensor: Tensor) -> None:
        with unobserved():
            step, cut = self.step, (operation, user_location())
            for leaf in leaves_below(tensor.grad_fn, self._searched):
                step.cuts.setdefault(id(leaf), cut)

    def _place_of(self, node_number: int) -> tuple[str | None, int]:
        """Return the line that made a node, and the `id` of its module."""
        if not (at := bisect.bisect(self._lines, node_number, key=itemgetter(0))):
            return user_location(), 0
        _, code, offset, module = self._lines[at - 1]
        line = next(line for start, end, line in code.co_lines() if start <= offset < end)
        return f"{code.co_filename}:{line}", module

    def differentiating(self) -> None:
        """Record a call of `autograd.grad`."""
        self.unoptimised.differentiates = True

    def backward_starts(self, roots: Sequence[Tensor], is_outermost: bool) -> None:
        with unobserved():
            if is_outermost:
                self.step.backward_passes += 1
                self._stale.before_backward()
                losses = {
                    at: magnitude(x) for at, root in enumerate(roots) if (x := local_part(root)) is not None
                }
                self.step.losses_finite &= all(map(math.isfinite, read(losses).values()))
            self._graphs.append(BackwardGraph(roots))

    def backward_ends(self, is_outermost: bool) -> None:
        if not self._graphs:
            return
        graph, step = self._graphs.pop(), self.step
        with unobserved():
            culprit = graph.finish()
            if culprit and step.losses_finite:
                self.overflows.found_in_backward(self._blame(culprit), culprit.in_float16)
            for leaf in graph.leaves:
                key = id(leaf)
                if key not in graph.flattened:
                    step.flattened.pop(key, None)
                elif key not in step.reached:
                    operation, node_number = graph.flattened[key]
                    step.flattened[key] = operation, self._place_of(node_number)[0]
                step.reached.add(key)
                if type(leaf) is nn.Parameter and key not in self.unoptimised.held:
                    step.unoptimised[key] = leaf
            # To notice a `zero_grad` between `backward` and `step`. One applied gradient rules that out.
            sizes = gradient_sizes(leaf for leaf in graph.leaves if not self.unreached.is_reached(leaf))
            step.nonzero.update(key for key, size in sizes.items() if 0 < size < math.inf)
            if is_outermost:
                self._stale.after_backward()

    def _blame(self, culprit: Culprit) -> Finding:
        owners, modules = self._step.modules.owners(), self._step.modules
        location, module = self._place_of(culprit.node_number)
        leaf = label_of(culprit.leaf, owners.get(id(culprit.leaf)))
        return overflows.in_backward(culprit, leaf, location, modules.path_of(module))

    def applying(self, optimizer: Optimizer) -> None:
        """Judge the gradients that `optimizer` is about to apply."""
        step, location = self._step, _own_location()
        self._is_applied = True
        with unobserved():
            owners, parameters = step.modules.owners(), parameters_of(optimizer)
            sizes = gradient_sizes(parameters)
            bad = next((each for each in parameters if not math.isfinite(sizes.get(id(each), 0))), None)
            blamed = None
            if bad is not None and step.losses_finite and step.backward_passes:
                blamed = overflows.in_gradient(label_of(bad, owners.get(id(bad))), sizes[id(bad)], location)
            self.unreached.applying(optimizer, sizes, step, owners, location)
            self.unoptimised.applying(optimizer, step, owners, location)
            stale = self._stale.stale(optimizer, sizes)
        step.unoptimised.clear()
        self.overflows.applied(blamed, is_finite=bad is None)
        suspects = [suspect(each, owners.get(id(each)), location, _NOT_CLEARED) for each in stale]
        problem = "the gradient of {} is applied a second time"
        for finding in gathered("stale gradient", problem, suspects, self._report.ignored):
            self._report.add(finding)

    def applied(self, optimizer: Optimizer) -> None:
        """Record the gradients that a step has applied. It is called only if the next step is watched."""
        with unobserved():
            self._stale.applied(optimizer)

    def clearing(self, holder: Optimizer | nn.Module) -> None:
        """Record `zero_grad` on an optimizer, or on a model before any step."""
        is_model = isinstance(holder, nn.Module)
        if not self._step.backward_passes or self.overflows.may_skip or (is_model and self._report.steps):
            return
        if not self._is_applied:
            self._idle.wasted |= self._step.reached
        with unobserved():
            parameters = [*holder.parameters()] if isinstance(holder, nn.Module) else parameters_of(holder)
            if isinstance(holder, nn.Module):
                # With no optimizer, or in evaluation mode, the program only wants the gradients.
                parameters = [
                    each for each in parameters if holder.training and id(each) in self._idle.waiting
                ]
            if self.unoptimised.held.isdisjoint(map(id, parameters)):
                self._idle.clearing(parameters, self._step.modules.owners(), _own_location())

    def window_closes(self) -> None:
        """Forget the current step, because the window is closing."""
        with unobserved():
            while self._graphs:
                self._graphs.pop().finish()
        self._step, self._is_applied = StepRecord(), False
        for each in self._lines, self._searched, self.running:
            each.clear()
        self._stale.forget()
        self.overflows.settle()

    def judge(self, is_final: bool = False) -> None:
        """Report the parameters that the steps so far have not trained, and withdraw what they disprove."""
        is_long_run = self._report.steps >= PATIENCE
        is_due = is_final or is_long_run
        nothing_trains = self._report.steps >= FIRST_STEPS and self.unreached.nothing_trains
        for rule_and_line in self.sound_lines:
            self._report.withdraw(rule_and_line)
        self.unoptimised.search_optimizers()
        idle = [*self.unoptimised.suspects(all_of_them=is_due)]
        idle += self._idle.suspects(self.unoptimised.held, is_long_run) if is_due else ()
        unreached = self.unreached.suspects(is_long_run) if is_due or nothing_trains else ()
        ignored = self._report.ignored
        self._report.revise(
            chain(
                gathered("not optimised", "nothing applies the gradient of {}", idle, ignored),
                gathered("no gradient", "no gradient reaches {} of the optimizer", unreached, ignored),
            )
        )
