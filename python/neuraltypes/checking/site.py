"""`Site`: one use of `@typecheck`, with its options and what its function declares."""

import inspect
import warnings
import weakref
from annotationlib import type_repr
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property
from types import NoneType
from typing import Any, NamedTuple, Self

from neuraltypes import extension
from neuraltypes.checking.declarations.annotations import read_annotation
from neuraltypes.checking.declarations.functions import RESULTS, context_of, kind_of, with_fields, written_on
from neuraltypes.checking.declarations.planning import build_plan, value_plan
from neuraltypes.checking.declarations.scopes import defining_function, is_in_class, with_local_owner
from neuraltypes.checking.faults import Fault
from neuraltypes.checking.messages import Side, error_for
from neuraltypes.checking.plan import Leaf, Node, Plan, Unresolved, descendants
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


class ValuePlan(NamedTuple):
    """The plan, for both walks, of a value that is neither argument nor result, such as a yielded item."""

    plan: Plan
    native: Any
    unresolved: tuple[Unresolved, ...]

    @classmethod
    def of(cls, node: Node, name: str, *, output: bool = False, within: Plan | None = None) -> Self:
        plan = value_plan(node, name, output=output, within=within)
        unresolved = tuple(part for part in descendants(node) if type(part) is Unresolved)
        return cls(plan, extension.native.Plan(plan) if extension.LOADED else None, unresolved)


@dataclass(eq=False, repr=False)
class Site:
    """A checked function and its options. Its annotations and dicts are read at the first call."""

    function: Callable[..., Any]
    input_types: Any = UNSET
    output_types: Any = UNSET
    ignore_collections: bool = False
    local_names: Mapping[str, Any] = field(default_factory=dict)
    """What postponed annotations may refer to, besides globals."""
    record: type | None = None
    """The dataclass that `function` initialises."""
    static: bool = False
    """Whether it is a static method."""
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
        """Leave out the weak references and all that is cached."""
        return {part.name: getattr(self, part.name) for part in fields(self) if part.init}

    @cached_property
    @never_compiled
    def declarations(self) -> Declarations:
        return Declarations(self)

    @property
    def parameters(self) -> Parameters:
        return self.declarations.parameters

    @property
    def is_method(self) -> bool:
        """Whether the first argument is the instance or class."""
        return self.declarations.is_method

    @property
    def suspends(self) -> bool:
        """Whether other code may run in the middle of a call, as it does for a coroutine or a generator."""
        return self.declarations.kind != 0

    @property
    def only_result_follows(self) -> bool:
        """Whether nothing is checked between the arguments of a coroutine and its result."""
        return self.declarations.kind == inspect.CO_COROUTINE and not self.scoped

    def declares_nothing(self, instance: Any) -> bool:
        """Tell whether the decorator has no effect on a call whose first argument is `instance`."""
        declarations = self.declarations
        given = self.input_types is not UNSET or self.output_types is not UNSET
        by_instance = any(declarations.reads) and isinstance(instance, Typing)
        has_types = given or by_instance or declarations.annotated
        return not (has_types or self.scoped or self.hooked or declarations.exempt)

    @never_compiled
    def require_typing(self, instance: Any) -> None:
        """Raise if the only types are on the instance, and nothing would read them."""
        if not self.declarations.relies_on_instance or isinstance(instance, (Typing, type)):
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
        declarations, inputs, outputs = self.declarations, self.input_types, self.output_types
        given = ... if inputs is UNSET else inputs, ... if outputs is UNSET else outputs
        return PlanCache(given, declarations.reads, declarations.build, declarations.named)

    @never_compiled
    def plan(self, instance: Any) -> Plan:
        """Return the plan for a call whose first argument is `instance`."""
        if self.declarations.relies_on_instance and not isinstance(instance, Typing):
            self.require_typing(instance)
        return self.plans.find(instance)

    @cached_property
    @never_compiled
    def yields(self) -> ValuePlan | None:
        """The plan for each item of a generator, if it declares them."""
        node = self.declarations.annotated.get("yield")
        return ValuePlan.of(node, "yield", output=True, within=self.plan(None)) if node else None

    # Reports

    def error(self, fault: Fault, walk: Walk, side: Side) -> NeuralTypeError:
        return error_for(fault, walk.plan, self.name(walk.args), side)

    def warn_of(self, unresolved: Sequence[Unresolved]) -> None:
        for part in unresolved:
            self.warn(f"has the annotation {part.text}, which is not checked ({part.reason})")

    @cached_property
    def warned(self) -> set[str]:
        """The problems that `warn` has reported."""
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
            registry=scope.setdefault("__warningregistry__", {}),  # An inner function gets many sites.
        )


class Declarations:
    """What the function of a site declares by itself, and what it leaves to its instance.

    Attributes:
        kind: The result of `kind_of`.
        exempt: Whether `typing.no_type_check` was put above `@typecheck`, or on the class.
        annotated: The node of each parameter, of `return` and of `yield`, whose annotation counts.
        reads: Whether a `Typing` instance declares the inputs, and the outputs.
        relies_on_instance: Whether nothing is checked unless the instance declares it.
    """

    def __init__(self, site: Site) -> None:
        # A cycle would keep an inner function, and the tensors in its closure, until the next collection.
        self._site = weakref.ref(site)
        function, owner = site.function, site.owner()
        self.parameters, self.kind = parameters_of(function), kind_of(function)
        self.is_method = not site.static and _takes_instance(function, self.parameters)
        # On a class, `no_type_check` marks the methods but not the properties.
        self.exempt = bool(
            getattr(site.wrapper(), "__no_type_check__", False)
            or (owner is not None and "__no_type_check__" in vars(owner))
        )
        self.annotated: dict[str, Node] = {}
        self._unresolved: tuple[Unresolved, ...] = ()
        self._has_arrays = self.relies_on_instance = False
        self.reads = False, False
        open_inputs, open_outputs = site.input_types is UNSET, site.output_types is UNSET
        if self.exempt or not (open_inputs or open_outputs):
            return

        in_inputs, in_outputs = self._read_annotations(site, open_inputs, open_outputs)
        self._has_arrays = in_inputs or in_outputs
        if site.asks_instance and self.is_method:
            # The instance's types describe `forward`, so another method with types of its own ignores them.
            has_own = self._has_arrays or (site.plain and self.annotated)
            if not has_own or getattr(function, "__name__", "") == "forward":
                self.reads = open_inputs and not in_inputs, open_outputs and not in_outputs
                self.relies_on_instance = all(self.reads) and not (site.scoped or self.annotated)

    def _read_annotations(self, site: Site, of_inputs: bool, of_outputs: bool) -> tuple[bool, bool]:
        """Fill `annotated`, and tell whether the inputs, and the outputs, have an array."""
        original = defining_function(site.function)
        names = with_local_owner(site.local_names, original)
        # jaxtyping never looks into a record that is passed, so many such fields are declared wrongly.
        context = context_of(original, names, plain=site.plain, like_jaxtyping=site.hooked)
        written = written_on(site.function, original, context)
        if site.record is not None:
            written = with_fields(written, self.parameters, site.record, context)
        has_array = [False, False]
        for name, annotation in written.items():
            is_result = name in RESULTS
            if not (of_outputs if is_result else of_inputs):
                continue
            try:
                node = read_annotation(annotation, context)
            except NeuralTypeError as error:
                if not site.hooked:
                    raise self.named(error) from None
                node = Unresolved(type_repr(annotation), str(error))
            if node is not None:
                self.annotated[name] = node
                if type(node) is Leaf or self._look_below(site, node):
                    has_array[is_result] = True
        return has_array[False], has_array[True]

    def _look_below(self, site: Site, node: Node) -> bool:
        """Note what could not be read below `node`, and tell whether it has an array."""
        has_array = False
        for part in descendants(node):
            if type(part) is Leaf:
                has_array = True
            elif type(part) is Unresolved:
                kind, _, reason = part.reason.partition(": ")
                if kind == "ValueError" and "spec(" in part.text and not site.hooked:
                    raise ValueError(f"{site.name()}: {reason}")  # Its names exist, but the spec is wrong.
                self._unresolved += (part,)
        return has_array

    @property
    def site(self) -> Site:
        return self._site()  # type: ignore[return-value]

    def named(self, error: NeuralTypeError) -> NeuralTypeError:
        """Return an error about a declaration, with the function's name in front."""
        if error.function is None:
            name = self.site.name()
            error = NeuralTypeError(f"{name}: {error}")
            error.function = name
        return error

    def build(self, inputs: Any, outputs: Any) -> Plan:
        """Return the plan, given each side's frozen dict of types, `None` or `...`."""
        site, annotated = self.site, self.annotated
        inputs = None if inputs is ... or self.exempt else inputs
        outputs = None if outputs is ... or self.exempt else outputs
        if not (self._has_arrays or site.plain or (inputs is None and outputs is None)):
            annotated = {}  # Dicts declare all the arrays, so the annotations are only for static checkers.
        arguments = self.parameters, self.is_method, inputs, outputs, site.ignore_collections, site.scoped
        try:
            plan = build_plan(annotated, *arguments)
        except NeuralTypeError as error:
            if not site.hooked:
                raise
            site.warn(f"is not checked: {error}")
            return build_plan({}, *arguments)
        if annotated and self._unresolved:
            site.warn_of(self._unresolved)
        return plan


def _takes_instance(function: Callable[..., Any], parameters: Parameters) -> bool:
    """Tell whether the first parameter is the instance or class of a method."""
    if not parameters.positional:
        return False
    if parameters.names[0] in ("self", "cls"):
        return True
    return (
        is_in_class(function)
        and not inspect.ismethod(function)
        and parameters.names[0] not in annotations_in(function)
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
