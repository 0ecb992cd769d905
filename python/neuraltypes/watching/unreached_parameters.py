"""The rule "no gradient": a parameter in an optimizer that no step reaches."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from neuraltypes.watching.called_modules import Owner
from neuraltypes.watching.choices import Mentions
from neuraltypes.watching.ignoring import Ignored
from neuraltypes.watching.measuring import fingerprints, parameters_of
from neuraltypes.watching.step_record import StepRecord
from neuraltypes.watching.suspects import Cause, Suspect, suspect

_NO_BACKWARD = Cause("no backward pass ran before the step", "call loss.backward() before optimizer.step()")
_CLEARED = Cause(
    "the gradients were cleared between backward() and step()",
    "move zero_grad() to before backward(), or to after step()",
)
_ELSEWHERE = Cause(
    "the model that runs does not hold them",
    "build the optimizer after the model has been copied, wrapped or given new layers",
)
_NEVER_CALLED = Cause("their module is never called", "call the module, or remove it")
_UNUSED = Cause(
    "their module runs, but the loss does not depend on them",
    "look for an unused result or for no_grad(); if they are meant to be frozen, set requires_grad=False",
)


@dataclass(slots=True)
class _Case:
    suspect: Suspect
    family: str | None
    """If its module was never called, what it has in common with its counterparts in other experts."""
    is_zero: bool
    """Whether it has a gradient of zeros, and not none."""
    steps: int
    branch: str
    """Its model, and the part of that model in which it lies."""
    fingerprint: float | None
    is_evaluating: bool
    is_forgotten: bool
    """Whether the model's code never names its module."""


class UnreachedParameters:
    """Tracks the parameters that no watched step has reached, and drops one as soon as any step does."""

    def __init__(self, ignored: Ignored) -> None:
        self._ignored = ignored
        self.cases: dict[int, _Case] = {}
        self.awaited: dict[int, list[tuple[int, int]]] = {}
        """By the `id` of an optimizer, the group and position of each suspect that may yet be reached."""
        self._reached: set[int] = set()
        self._families: set[str] = set()
        """The families of the parameters that were reached."""
        self._updated_by_hand: set[str] = set()
        """The branches in which a parameter has changed without a gradient, as a moving average does."""
        self._uses_training_mode = self._picks_at_random = False
        self.is_selective = False
        """Whether the model may pick which of its parts to run, so that a part may get its turn later."""

    def applying(
        self,
        optimizer: Optimizer,
        sizes: Mapping[int, float],
        step: StepRecord,
        owners: Mapping[int, Owner],
        location: str | None,
    ) -> None:
        """Look at the gradients that `optimizer` is about to apply."""
        is_torchs = type(optimizer).__module__.startswith("torch.optim")
        if not (step.backward_passes or sizes or (is_torchs and step.modules.calls)):
            return  # It may need no gradients. Or the program skips a batch, or fast-forwards a scheduler.
        parameters = parameters_of(optimizer)
        is_empty = all(each.grad is None or sizes.get(id(each)) == 0 for each in parameters)
        cleared = is_empty and any(id(each) in step.nonzero for each in parameters)
        self.is_selective |= step.routed
        self._picks_at_random |= step.draws_one_number
        unreached = []
        for parameter in parameters:
            if not parameter.requires_grad or not parameter.numel():
                continue
            key, owner = id(parameter), owners.get(id(parameter))
            is_flat = key in step.flattened and sizes.get(key) == 0
            if not cleared and not is_flat and (key in step.reached or parameter.grad is not None):
                self._mark_reached(parameter, owner)
            elif key in self._reached:
                self.is_selective |= step.backward_passes > 0
            else:
                cause, place = (_CLEARED, None) if cleared else _cause(parameter, owner, step)
                unreached.append((parameter, owner, suspect(parameter, owner, place or location, cause)))
        marks = fingerprints(parameter for parameter, *_ in unreached if parameter.grad is None)
        mentions = Mentions(step.modules)
        for parameter, owner, described in unreached:
            self._add_case(parameter, owner, described, marks.get(id(parameter)), mentions)
        self._await(optimizer)

    def _await(self, optimizer: Optimizer) -> None:
        self.awaited[id(optimizer)] = [
            (number, position)
            for number, group in enumerate(optimizer.param_groups)
            for position, parameter in enumerate(group["params"])
            if (case := self.cases.get(id(parameter))) and not case.is_zero and not self._is_meant(case)
        ]
        if not self.awaited[id(optimizer)]:
            del self.awaited[id(optimizer)]

    def _add_case(
        self,
        parameter: Tensor,
        owner: Owner | None,
        described: Suspect,
        mark: float | None,
        mentions: Mentions,
    ) -> None:
        before = self.cases.get(id(parameter))
        branch = f"{described.model} {described.path.partition('.')[0]}"
        if before and None not in (mark, before.fingerprint) and mark != before.fingerprint:
            self._updated_by_hand.add(branch)
        self.cases[id(parameter)] = _Case(
            described,
            family=_family(parameter, owner) if described.cause in (_NEVER_CALLED, _ELSEWHERE) else None,
            is_zero=parameter.grad is not None,
            steps=before.steps + 1 if before else 1,
            branch=branch,
            fingerprint=mark,
            is_evaluating=owner is not None and not owner.module.training,
            is_forgotten=owner is not None
            and described.cause is _NEVER_CALLED
            and mentions.leaves_out(owner),
        )

    def check_awaited(self, optimizer: Optimizer) -> None:
        """Drop the suspects that have a gradient now. It runs at every step while there are any."""
        groups, count = optimizer.param_groups, len(self.cases)
        with suppress(IndexError):  # The program may have taken parameters out.
            for number, position in self.awaited.get(id(optimizer), ()):
                if (parameter := groups[number]["params"][position]).grad is not None:
                    self._mark_reached(parameter, None)
        if len(self.cases) != count:
            self._await(optimizer)

    def _mark_reached(self, parameter: Tensor, owner: Owner | None) -> None:
        if (key := id(parameter)) not in self._reached:
            self._reached.add(key)
            self.is_selective |= self.cases.pop(key, None) is not None
            self._families |= {_family(parameter, owner), _family(parameter, None)}
            self._uses_training_mode |= owner is not None and owner.module.training

    def suspects(self, is_long_run: bool) -> Iterator[Suspect]:
        """Yield the suspects. In a short run, an expert or a dropped layer may not have had its turn."""
        for case in self.cases.values():
            is_expert = self.is_selective and case.family in self._families
            is_unlucky = self._picks_at_random and case.suspect.cause in (_NEVER_CALLED, _UNUSED)
            awaits_turn = (is_expert or is_unlucky) and not (is_long_run or case.is_forgotten)
            if case.steps >= 2 and not awaits_turn and not self._is_meant(case):
                yield case.suspect

    def _is_meant(self, case: _Case) -> bool:
        """Tell whether it is part of a teacher or a moving average, or the user has accepted it."""
        if case.branch in self._updated_by_hand or (case.is_evaluating and self._uses_training_mode):
            return True
        return self._ignored.covers("no gradient", case.suspect.location, case.suspect.path)

    def is_reached(self, parameter: Tensor) -> bool:
        return id(parameter) in self._reached

    @property
    def nothing_trains(self) -> bool:
        return bool(self.cases) and not self._reached


def _family(parameter: Tensor, owner: Owner | None) -> str:
    """Return what a parameter has in common with its counterparts in the other experts, heads or layers."""
    if owner is None:  # The loop itself may pick a module, which then belongs to no model that has run.
        return str(parameter.shape)
    return f"{owner.model} {type(owner.module).__name__} {re.sub(r'[^.]+(?=\.)', '*', owner.name)}"


def _cause(parameter: Tensor, owner: Owner | None, step: StepRecord) -> tuple[Cause, str | None]:
    """Return why no gradient came, and the line to blame if there is one."""
    key = id(parameter)
    if key in step.flattened:
        operation, place = step.flattened[key]
        hint = f"use a straight-through estimator, such as x + (x.{operation}() - x).detach()"
        return Cause(f"the loss depends on them only through {operation}, whose derivative is 0", hint), place
    if key in step.cuts:
        operation, place = step.cuts[key]
        hint = "keep the result in the graph; if they are meant to be frozen, set requires_grad=False"
        return Cause(f"their result leaves the graph at {operation}", hint), place
    if not step.backward_passes:
        return _NO_BACKWARD, None
    if owner is None:
        return _ELSEWHERE, None
    return _UNUSED if step.modules.call_of(owner.module) else _NEVER_CALLED, None
