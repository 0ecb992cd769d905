"""Finds the plan for a call: reads what the instance declares, and remembers the plan that it gave."""

from collections.abc import Callable
from typing import Any

from neuraltypes.checking.declarations.properties import Getter, freeze, read_declaration
from neuraltypes.checking.plan import Plan
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.types.exceptions import NeuralTypeError

_MAX_PLANS = 2048


class PlanCache:
    """The plans of one checked function.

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
        self._plans: dict[Any, Plan] = {}
        self._latest: Any = None

    @never_compiled
    def find(self, instance: Any, read: Callable[[type, str, Any], Any] = read_declaration) -> Plan:
        """Return the plan for a call whose first argument is `instance`."""
        if not isinstance(instance, Typing):
            return self.plan_from(*self.given)
        cls = instance.__class__
        if self._latest and read is read_declaration:
            plan, first, first_code, second, second_code = self._latest
            if (
                first.fget.__code__ is first_code
                and second.fget.__code__ is second_code
                and getattr(cls, "input_types", None) is first
                and getattr(cls, "output_types", None) is second
            ):
                return plan  # type: ignore[no-any-return]
        inputs = read(cls, "input_types", instance) if self.reads[0] else self.given[0]
        outputs = read(cls, "output_types", instance) if self.reads[1] else self.given[1]
        plan = self.plan_from(inputs, outputs)
        if type(inputs) is type(outputs) is Getter and not (inputs.globals or outputs.globals):
            self._latest = plan, cls.input_types, inputs.code, cls.output_types, outputs.code
        return plan

    def plan_from(self, *sides: Any) -> Plan:
        """Return the plan, given what each side declares: a dict, a `Getter`, `None`, or `...`."""
        try:
            key = tuple(side if side is ... or type(side) is Getter else freeze(side) for side in sides)
            plan = self._plans.get(key)
            if plan is None:
                if len(self._plans) >= _MAX_PLANS:
                    self._plans.clear()
                frozen = (freeze(side.types) if type(side) is Getter else side for side in key)
                plan = self._plans[key] = self._build(*frozen)
        except NeuralTypeError as error:
            raise self._named(error) from None
        return plan
