"""Decides which steps are watched, and how much of each."""

import weakref
from collections import Counter
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

FIRST_STEPS = 3
"""Each optimizer is watched for this many steps at first. After that come steps 8, 16, 32 and so on."""

_MOST_OPTIMIZERS = 8
"""Only this many optimizers get first steps of their own, as a program may make one for every step."""

_LONGEST_RUN = 12
"""The most steps that are watched in a row, while waiting for an optimizer that steps rarely."""

_MOST_PASSES = 16


class Limits(NamedTuple):
    operations: int
    backward_passes: int


START = Limits(50_000, 16)
"""For an evaluation, and for a program that has shown no optimizer."""

FIRST_STEP = Limits(1_000_000, 128)
"""For a program whose optimizer has yet to step."""

STEP = Limits(1_000_000, 1024)


class Schedule:
    """Follows the optimizers' steps, and says whether the next one is to be watched."""

    def __init__(self) -> None:
        self.due = 0
        """Until this step nothing is to be watched, unless an optimizer is new or has grown."""
        self.groups: dict[int, int] = {}
        """The number of parameter groups of each optimizer that has stepped, by its `id`."""
        self._optimizers: dict[int, weakref.ref[Optimizer]] = {}
        self._steps_to_watch: dict[int, int] = {}
        """How many more steps of each optimizer are to be watched, by its `id`."""
        self._optimizers_seen = self._run = 0

    @property
    def is_waiting(self) -> bool:
        """Whether a step of some optimizer has yet to be watched."""
        return bool(self._steps_to_watch)

    def is_new(self, optimizer: Optimizer) -> bool:
        return self.groups.get(id(optimizer)) != len(optimizer.param_groups)

    def stepped(self, optimizer: Optimizer, step: int, watched: bool, worked: bool) -> bool:
        """Record a step, and tell whether to watch the next.

        `worked` is false for a step that follows another at once, as with an optimizer for each parameter.
        """
        key = id(optimizer)
        if self.is_new(optimizer):
            self._meet(optimizer)
        if watched and key in self._steps_to_watch:
            self._steps_to_watch[key] -= 1
        self._steps_to_watch = {each: steps for each, steps in [*self._steps_to_watch.items()] if steps > 0}
        self._run += worked
        if self._run >= _LONGEST_RUN:
            self._steps_to_watch.clear()
        if step >= self.due > 0:
            self._steps_to_watch.setdefault(
                key, 1
            )  # Until this optimizer steps again, so the others are seen too.
        if step >= self.due:
            self.due = max(8, 1 << (step + 1).bit_length()) - 1
        if not self._steps_to_watch:
            self._run = 0
        return bool(self._steps_to_watch)

    def _meet(self, optimizer: Optimizer) -> None:
        key = id(optimizer)

        def forget(_: object) -> None:
            for table in self.groups, self._optimizers, self._steps_to_watch:
                table.pop(key, None)

        self.groups[key], self._optimizers[key] = len(optimizer.param_groups), weakref.ref(optimizer, forget)
        self._optimizers_seen += 1
        if self._optimizers_seen <= _MOST_OPTIMIZERS:
            self._steps_to_watch[key] = FIRST_STEPS


class Budget:
    """Limits how long a window stays open, since the optimizer step that ends it may never come."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._passes = Counter[int]()
        self._evaluated: set[int] = set()
        self._operations = self._backward_passes = 0

    @property
    def is_untouched(self) -> bool:
        return not self._operations

    def allows_operation(self) -> bool:
        self._operations += 1
        return self._operations <= self.limits.operations

    def allows_pass(self, model: nn.Module) -> bool:
        """Count one more pass of `model`."""
        if not model.training:
            self._evaluated.add(id(model))
        self._passes[id(model)] += 1
        return self._passes[id(model)] <= _MOST_PASSES

    def allows_backward(self) -> bool:
        self._backward_passes += 1
        return self._backward_passes < self.limits.backward_passes

    def has_evaluated(self, model: nn.Module) -> bool:
        return id(model) in self._evaluated
