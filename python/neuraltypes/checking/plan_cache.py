"""Finds the plan for a call: reads what the instance declares, and remembers the plan that it gave."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from neuraltypes.checking.declarations.properties import Attribute, Lesson, freeze, learn
from neuraltypes.checking.plan import ABSENT, Plan
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.torch_internals.dynamo_frames import never_compiled, not_compiled_itself
from neuraltypes.types.exceptions import NeuralTypeError

if TYPE_CHECKING:
    from neuraltypes.checking.declarations.guards import Guards

_MAX_PLANS = 2048
_MAX_CLASSES = 4096
# Learning costs far more than evaluating. A class that passes either limit is evaluated from then on.
_MAX_LESSONS = 2048
_MAX_PATHS = 16

_UNKNOWN = (ABSENT, ABSENT)


class _Row(NamedTuple):
    plan: Plan | None
    """`None` if one of `sides` has to be evaluated."""
    sides: tuple[Any, ...]
    constants: list[Any]
    """Keeps alive the objects whose addresses are in the row's key."""


@dataclass(eq=False, repr=False)
class _Learnt:
    """What is known of one class."""

    paths: list[tuple[Guards, dict[Hashable, _Row]]] = field(default_factory=list)
    """For each path through its declarations, the latest first, the rows by the key of the values read."""
    lessons: int = 0


class PlanCache:
    """The plans of one checked function. `csrc/plans.cpp` is its fast front end.

    A declaration is evaluated until it gives the same plan a second time. Then a dry run learns what it
    reads, and the plan serves for as long as those reads give the same values.

    Args:
        given: The decorator's input and output types, with `...` for a side that it leaves open.
        reads: Whether a `Typing` instance declares the inputs, and the outputs.
        build: Makes a plan from the two sides, each frozen, `None` or `...`.
        named: Puts the function's name in an error about a declaration.
    """

    def __init__(
        self,
        given: tuple[Any, ...],
        reads: tuple[bool, bool],
        build: Callable[[Any, Any], Plan],
        named: Callable[[NeuralTypeError], NeuralTypeError],
    ) -> None:
        self.given, self.reads, self._build, self._named = given, reads, build, named
        self._asks_instance = any(reads)
        self._plans: dict[Any, Plan] = {}
        self._classes: dict[weakref.ref[type], _Learnt] = {}

    def sources(self, cls: type) -> tuple[Any, ...]:
        """Return what declares each side for an instance of `cls`: an `Attribute`, or else as in `given`."""
        if not (self._asks_instance and issubclass(cls, Typing)):
            return self.given
        sides = zip(Attribute, self.reads, self.given, strict=True)
        return tuple(attribute if reads else given for attribute, reads, given in sides)

    @never_compiled
    def find(self, instance: Any) -> Plan:
        """Return the plan for a call whose first argument is `instance`."""
        if not self._asks_instance:
            instance = None
        learnt = self._classes.get(weakref.ref(type(instance)))
        for guards, rows in learnt.paths if learnt else ():
            if guards.hold() and (row := rows.get(guards.key_for(instance))):
                return row.plan or self.plan_from(*self.evaluate(instance, row.sides))
        declared, count = self.evaluate(instance), len(self._plans)
        plan = self.plan_from(*declared)
        if len(self._plans) == count:
            self.learn(instance, declared)
        return plan

    @never_compiled
    def evaluate(self, instance: Any, known: tuple[Any, ...] = _UNKNOWN) -> tuple[Any, ...]:
        """Return what each side declares now. `known` has `ABSENT` for each side that must be read."""
        if not self._asks_instance:
            return self.given
        sides = zip(self.sources(instance.__class__), known, strict=True)
        sources = (source if side is ABSENT else side for source, side in sides)
        return tuple(getattr(instance, side.value) if type(side) is Attribute else side for side in sources)

    @never_compiled
    def learn(self, instance: Any, declared: tuple[Any, ...]) -> Lesson | None:
        """Learn what the sides that `instance` has just `declared` depend on, or return `None`."""
        cls = type(instance)
        is_full = len(self._classes) >= _MAX_CLASSES and weakref.ref(cls) not in self._classes
        if is_full or instance.__class__ is not cls:  # The next proxy may stand for another class.
            return None
        learnt = self._classes.setdefault(weakref.ref(cls, self._classes.pop), _Learnt())
        learnt.lessons += 1
        gives_up = learnt.lessons > _MAX_LESSONS or len(learnt.paths) >= _MAX_PATHS
        lesson = learn(instance, _UNKNOWN if gives_up else self.sources(cls), declared)
        for side, attribute in zip(lesson.sides, Attribute, strict=True):
            getter = getattr(getattr(cls, attribute.value, None), "fget", None)
            if side is ABSENT and type(getter) is FunctionType:
                not_compiled_itself(getter)  # Between two graphs, Dynamo would compile it as a third.

        path = next((path for path in learnt.paths if path[0].same_as(lesson.guards)), None)
        if path is None:
            path = lesson.guards, {}
            learnt.paths.insert(0, path)
        guards, rows = path
        plan = None if any(side is ABSENT for side in lesson.sides) else self.plan_from(*lesson.sides)
        constants = [
            value for step, value in zip(guards.steps, lesson.values[1:], strict=True) if not step.by_class
        ]
        rows[guards.key_of_values(lesson.values)] = _Row(plan, lesson.sides, constants)
        return lesson._replace(guards=guards)

    def plan_from(self, inputs: Any, outputs: Any) -> Plan:
        """Return the plan, given what each side declares: a dict, `None`, or `...`."""
        try:
            key = ... if inputs is ... else freeze(inputs), ... if outputs is ... else freeze(outputs)
            plan = self._plans.get(key)
            if plan is None:
                if len(self._plans) >= _MAX_PLANS:
                    self._plans.clear()
                plan = self._plans[key] = self._build(*key)
        except NeuralTypeError as error:
            raise self._named(error) from None
        return plan
