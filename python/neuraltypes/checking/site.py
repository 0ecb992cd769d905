"""A checked function: where its types come from."""

import inspect
import warnings
import weakref
from annotationlib import type_repr
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property, partial
from types import NoneType
from typing import Any, NamedTuple, Self

from neuraltypes import extension
from neuraltypes.checking.declarations.annotations import Context, read_annotation
from neuraltypes.checking.declarations.functions import RESULTS, kind_of, written_on
from neuraltypes.checking.declarations.planning import build_plan, value_plan
from neuraltypes.checking.declarations.scopes import defining_function
from neuraltypes.checking.faults import Fault
from neuraltypes.checking.messages import Side, error_for
from neuraltypes.checking.plan import Leaf, Node, Plan, Unresolved, descendants, leaves
from neuraltypes.checking.plan_cache import PlanCache
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.checking.walk import Walk
from neuraltypes.signatures import Parameters, annotations_in, parameters_of
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.types.exceptions import NeuralTypeError, NeuralTypeWarning

SITE = "_neuraltypes_site"
"""The attribute of a checked function that holds its `Site`."""
IDLE = "_neuraltypes_idle"
"""The attribute that marks a function which has `@typecheck` but declares nothing."""
_SIDES = ("input_types", "output_types")


class TypeState(Enum):
    UNINITIALIZED = 0
    """The default in `@typecheck(...)`. Unlike `None`, it lets that side be declared elsewhere."""


UNSET = TypeState.UNINITIALIZED


def unresolved_in(node: Node | None) -> tuple[Unresolved, ...]:
    """Return the annotations below `node` that could not be read."""
    return () if type(node) is Leaf else tuple(each for each in descendants(node) if type(each) is Unresolved)


class ValuePlan(NamedTuple):
    """The plan for one more value of a call, for each of the two walks."""

    plan: Plan
    native: Any
    unresolved: tuple[Unresolved, ...]

    @classmethod
    def of(cls, node: Node, name: str, *, output: bool = False, within: Plan | None = None) -> Self:
        plan = value_plan(node, name, output=output, within=within)
        return cls(plan, extension.native.Plan(plan) if extension.LOADED else None, unresolved_in(node))


@dataclass(eq=False)
class Site:
    """One use of `@typecheck`. Nothing is read until the first call."""

    function: Callable[..., Any]
    input_types: Any = UNSET
    output_types: Any = UNSET
    ignore_collections: bool = False
    local_names: Mapping[str, Any] = field(default_factory=dict)
    """What postponed annotations may refer to, besides globals."""
    record: type | None = None
    """The dataclass that `function` initialises."""
    static: bool = False
    plain: bool = False
    """Whether the annotations that declare no array are checked too."""
    asks_instance: bool = True
    """Whether the `input_types` and `output_types` of a `Typing` instance may apply."""
    hooked: bool = False
    """Whether an import hook made it. Then a declaration that cannot be read is a warning, not an error."""
    only_read: bool = False
    """Whether the function has no decorator, and a tool only reads it. Then there are no warnings."""
    scoped: bool = False
    """Whether the body uses the call's sizes, as `check` does."""
    tells_sizes: bool = False
    """Whether the body calls `sizes`, which must answer even while checks are off."""

    wrapper: Callable[[], Any] = field(default=NoneType, init=False)
    """A weak reference to the function that stands in for `function`."""
    owner: Callable[[], Any] = field(default=NoneType, init=False)
    """A weak reference to the class whose `@typecheck` made it."""

    def __getstate__(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self) if part.init}

    # What the function itself says

    @cached_property
    def parameters(self) -> Parameters:
        return parameters_of(self.function)

    @cached_property
    def is_method(self) -> bool:
        """Whether the first argument is the instance or class."""
        first = next(iter(self.parameters), None)
        if (
            first is None
            or self.parameters[first][0] > inspect.Parameter.POSITIONAL_OR_KEYWORD
            or self.static
        ):
            return False
        if first in ("self", "cls"):
            return True
        owner = getattr(self.function, "__qualname__", "").split(".")[-2:-1]
        in_class = owner not in ([], ["<locals>"]) and not inspect.ismethod(self.function)
        return in_class and first not in annotations_in(self.function)

    @property
    def suspends(self) -> bool:
        """Whether other code may run in the middle of a call, as it does for a coroutine or a generator."""
        return bool(kind_of(self.function))

    @property
    def only_result_follows(self) -> bool:
        """Whether nothing is checked between the arguments of a coroutine and its result."""
        return kind_of(self.function) == inspect.CO_COROUTINE and not self.scoped

    @cached_property
    def exempt(self) -> bool:
        """Whether `typing.no_type_check` was put above `@typecheck`, or on the class."""
        on_class = "__no_type_check__" in getattr(self.owner(), "__dict__", ())  # It marks no property.
        return on_class or bool(getattr(self.wrapper(), "__no_type_check__", False))

    @cached_property
    def annotated(self) -> dict[str, Node]:
        """The node of each parameter, of `return` and of `yield`, whose annotation declares something."""
        overridden = {True: self.output_types is not UNSET, False: self.input_types is not UNSET}
        if overridden[True] and overridden[False]:
            return {}
        written = written_on(self.function, self.parameters, self.local_names, self.record, plain=self.plain)
        return {
            name: node
            for name, annotation in written.items()
            if not overridden[name in RESULTS] and (node := self._read(*annotation))
        }

    def _read(self, annotation: Any, context: Context) -> Node | None:
        try:
            # jaxtyping never looks into a record that is passed, so many such fields are declared wrongly.
            node = read_annotation(annotation, context.but(like_jaxtyping=True) if self.hooked else context)
        except NeuralTypeError as error:
            if self.hooked:
                return Unresolved(type_repr(annotation), str(error))
            raise self._named(error) from None
        for part in () if self.hooked else unresolved_in(node):
            kind, _, reason = part.reason.partition(": ")
            if kind == "ValueError" and "spec(" in part.text:  # It was resolved, and is a mistake.
                raise ValueError(f"{self.name()}: {reason}")
        return node

    @cached_property
    def _sides_with_arrays(self) -> set[bool]:
        """Holds `False` if the inputs' annotations declare an array, and `True` if the outputs' do."""
        return {name in RESULTS for name, node in self.annotated.items() if leaves(node)}

    @cached_property
    @never_compiled
    def reads(self) -> tuple[bool, bool]:
        """Whether the inputs, and the outputs, are left to the instance to declare."""
        has_both = self.input_types is not UNSET and self.output_types is not UNSET
        if has_both or not self.asks_instance or self.exempt:
            return False, False
        sides = self._sides_with_arrays
        # The instance's types are those of `forward`, so a helper with types of its own has no use for them.
        has_own = sides or (self.plain and self.annotated)
        may_read = self.is_method and (not has_own or getattr(self.function, "__name__", "") == "forward")
        return (
            may_read and self.input_types is UNSET and False not in sides,
            may_read and self.output_types is UNSET and True not in sides,
        )

    def declares_nothing(self, instance: Any) -> bool:
        """Tell whether the decorator has no effect on a call whose first argument is `instance`."""
        given = self.input_types is not UNSET or self.output_types is not UNSET
        by_instance = any(self.reads) and isinstance(instance, Typing)
        return not (given or by_instance or self.annotated or self.scoped or self.hooked or self.exempt)

    @cached_property
    def _relies_on_instance(self) -> bool:
        return all(self.reads) and not self.scoped and not self.annotated

    @never_compiled
    def require_typing(self, instance: Any) -> None:
        """Raise if the only types are on the instance, and nothing would read them."""
        if not self._relies_on_instance or isinstance(instance, (Typing, type)):
            return
        owners = (instance, *instance.__class__.__mro__)
        if any(side in getattr(owner, "__dict__", ()) for owner in owners for side in _SIDES):
            raise RuntimeError(
                f"{self.name()} has @typecheck, but the input_types and output_types of "
                f"{instance.__class__.__name__} are not read: inherit from Typing or NeuralModule."
            )

    def name(self, args: Sequence[Any] = ()) -> str:
        """Return a name such as `Encoder.forward`, with the class of the instance in `args`, if any."""
        name = getattr(self.function, "__qualname__", type(self.function).__name__).rpartition("<locals>.")[2]
        method = name.rpartition(".")[2]
        cls = args[0].__class__ if args and self.is_method and not isinstance(args[0], type) else object
        if issubclass(cls, Typing) or hasattr(getattr(cls, method, None), SITE):
            return f"{cls.__name__}.{method}"
        return name

    # Plans

    @cached_property
    @never_compiled
    def plans(self) -> PlanCache:
        given = tuple(... if types is UNSET else types for types in (self.input_types, self.output_types))
        # A cycle would keep an inner function, and the tensors in its closure, until the next collection.
        site = weakref.proxy(self)
        return PlanCache(given, self.reads, partial(Site._build, site), partial(Site._named, site))

    @never_compiled
    def plan(self, instance: Any) -> Plan:
        """Return the plan for a call whose first argument is `instance`."""
        if self._relies_on_instance:
            self.require_typing(instance)
        return self.plans.find(instance)

    @cached_property
    @never_compiled
    def yields(self) -> ValuePlan | None:
        """The plan for each item of a generator, if it declares them."""
        node = None if self.exempt else self.annotated.get("yield")
        return ValuePlan.of(node, "yield", output=True, within=self.plan(None)) if node else None

    def _named(self, error: NeuralTypeError) -> NeuralTypeError:
        """Return an error about a declaration, with the function's name in front."""
        if error.function is None:
            error = NeuralTypeError(f"{self.name()}: {error}")
            error.function = self.name()
        return error

    def _build(self, *sides: Any) -> Plan:
        inputs, outputs = [None if side is ... or self.exempt else side for side in sides]
        # Where dicts do all the declaring, the annotations are only for static checkers.
        in_dicts = (inputs, outputs) != (None, None) and not (self.plain or self._sides_with_arrays)
        annotated = {} if self.exempt or in_dicts else self.annotated
        build = partial(
            build_plan,
            self.parameters,
            is_method=self.is_method,
            inputs=inputs,
            outputs=outputs,
            ignore_collections=self.ignore_collections,
            binds_more=self.scoped,
        )
        try:
            plan = build(annotated=annotated)
        except NeuralTypeError as error:
            if not self.hooked:
                raise
            self.warn(f"is not checked: {error}")
            return build(annotated={})
        for node in annotated.values():
            self.warn_of(unresolved_in(node))
        return plan

    # Reports

    def error(self, fault: Fault, walk: Walk, side: Side) -> NeuralTypeError:
        return error_for(fault, walk.plan, self.name(walk.args), side)

    def warn_of(self, unresolved: Sequence[Unresolved]) -> None:
        for part in unresolved:
            self.warn(f"has the annotation {part.text}, which is not checked ({part.reason})")

    @cached_property
    def warned(self) -> set[str]:
        """What has been found that cannot be checked."""
        return set()

    def warn(self, problem: str) -> None:
        """Warn once, at the line where the function is defined."""
        if self.only_read or problem in self.warned:
            return
        self.warned.add(problem)
        original = defining_function(self.function)
        code, scope = getattr(original, "__code__", None), getattr(original, "__globals__", {})
        warnings.warn_explicit(
            f"{self.name()} {problem}",
            NeuralTypeWarning,
            code.co_filename if code else "<unknown>",
            code.co_firstlineno if code else 1,
            module=scope.get("__name__"),
            registry=scope.setdefault("__warningregistry__", {}),  # Inner functions are decorated again.
        )


def site_of(function: Callable[..., Any]) -> Site:
    """Return the site of a function or bound method, decorated or not."""
    unbound = getattr(function, "__func__", function)
    return getattr(unbound, SITE, None) or Site(unbound, only_read=True)


def plan_of(function: Callable[..., Any]) -> Plan | None:
    """Return the plan of a function or bound method, decorated or not, or `None` if it declares nothing.

    The positions in the plan of a bound method count its instance.
    """
    instance, site = getattr(function, "__self__", None), site_of(function)
    if site.declares_nothing(instance):
        return None
    plan = site.plan(instance)
    return plan if plan.outputs is not None or any(port.node for port in plan.every_input) else None
