"""A checked function: where its types come from."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from functools import cached_property
from typing import Any, Union

from neuraltypes.checking.declarations.annotations import Context, annotations_of, read_annotation
from neuraltypes.checking.declarations.planning import build_plan
from neuraltypes.checking.declarations.scopes import defining_function, local_owner
from neuraltypes.checking.faults import Fault
from neuraltypes.checking.messages import Side, error_for
from neuraltypes.checking.plan import Node, Plan, leaves
from neuraltypes.checking.plan_cache import PlanCache
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.checking.walk import Walk
from neuraltypes.signatures import signature_of
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.types.exceptions import NeuralTypeError

SITE = "_neuraltypes_site"
"""The attribute of a checked function that holds its `Site`."""


class TypeState(Enum):
    UNINITIALIZED = 0
    """The default in `@typecheck(...)`. Unlike `None`, it lets that side be declared elsewhere."""


UNSET = TypeState.UNINITIALIZED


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

    def __getstate__(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    # What the function itself says

    @cached_property
    def signature(self) -> inspect.Signature:
        return signature_of(self.function)

    @cached_property
    def is_method(self) -> bool:
        """Whether the first argument is the instance or class."""
        first = next(iter(self.signature.parameters.values()), None)
        if first is None or first.kind > first.POSITIONAL_OR_KEYWORD or self.static:
            return False
        owner = getattr(self.function, "__qualname__", "").split(".")[-2:-1]
        in_class = owner not in ([], ["<locals>"]) and not inspect.ismethod(self.function)
        return first.name in ("self", "cls") or (in_class and first.annotation is first.empty)

    @cached_property
    def annotated(self) -> dict[str, Node]:
        """The node of each parameter, and of `return`, whose annotation declares something."""
        original = defining_function(self.function)
        generics = {parameter.__name__: parameter for parameter in getattr(original, "__type_params__", ())}
        names = {**self.local_names, **local_owner(original), **generics}
        context = Context(getattr(original, "__globals__", {}), names)
        written = {name: (part.annotation, context) for name, part in self.signature.parameters.items()}
        written["return"] = self.signature.return_annotation, context
        if self.record is not None:
            written |= _field_annotations(self.record, written, context)
        overridden = {True: self.output_types is not UNSET, False: self.input_types is not UNSET}
        try:
            return {
                name: node
                for name, annotation in written.items()
                if not overridden[name == "return"] and (node := read_annotation(*annotation))
            }
        except NeuralTypeError as error:
            raise self._named(error) from None

    @cached_property
    @never_compiled
    def reads(self) -> tuple[bool, bool]:
        """Whether the inputs, and the outputs, are left to the instance to declare."""
        sides = {name == "return" for name, node in self.annotated.items() if leaves(node)}
        # The instance's types are those of `forward`, so a helper with types of its own has no use for them.
        may_read = self.is_method and (not sides or getattr(self.function, "__name__", "") == "forward")
        return (
            may_read and self.input_types is UNSET and False not in sides,
            may_read and self.output_types is UNSET and True not in sides,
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
        return PlanCache(given, self.reads, self._build, self._named)

    @never_compiled
    def plan(self, instance: Any) -> Plan:
        """Return the plan for a call whose first argument is `instance`."""
        return self.plans.find(instance)

    def _named(self, error: NeuralTypeError) -> NeuralTypeError:
        """Return an error about a declaration, with the function's name in front."""
        if error.function is None:
            error = NeuralTypeError(f"{self.name()}: {error}")
            error.function = self.name()
        return error

    def _build(self, *sides: Any) -> Plan:
        if sides == (..., ...) and not self.annotated:
            raise RuntimeError(
                f"{self.name()} has @typecheck but declares no types. Annotate it, as in "
                'x: Annotated[Tensor, spec("B T")]; pass input_types or output_types to @typecheck(); '
                "or inherit from Typing or NeuralModule and define input_types and output_types."
            )
        inputs, outputs = (None if side is ... else side for side in sides)
        # Where dicts do all the declaring, the annotations are only for static checkers.
        in_dicts = (inputs, outputs) != (None, None) and not any(map(leaves, self.annotated.values()))
        return build_plan(
            self.signature,
            is_method=self.is_method,
            annotated={} if in_dicts else self.annotated,
            inputs=inputs,
            outputs=outputs,
            ignore_collections=self.ignore_collections,
        )

    def error(self, fault: Fault, walk: Walk, side: Side) -> NeuralTypeError:
        return error_for(fault, walk.plan, self.name(walk.args), side)


def _field_annotations(record: type, written: Mapping[str, Any], context: Context) -> dict[str, Any]:
    """Return the annotations of the fields that are parameters, each in the context of its own class."""
    found = {
        name: annotation
        for name, annotation in annotations_of(record, context).items()
        if name in written and written[name][0] in (annotation[0], inspect.Parameter.empty)
    }
    if issubclass(record, Mapping) and found:
        # A `ModelOutput` is also rebuilt as a dict is, with all its entries in the first argument.
        name, (annotation, inner) = next(iter(found.items()))
        found[name] = Union[annotation, Mapping, Iterator], inner  # noqa: UP007 - It may be a string.
    return found


def plan_of(function: Callable[..., Any]) -> Plan | None:
    """Return the plan of a function or bound method, decorated or not, or `None` if it declares nothing.

    The positions in the plan of a bound method count its instance.
    """
    instance = getattr(function, "__self__", None)
    unbound = getattr(function, "__func__", function)
    site: Site = getattr(unbound, SITE, None) or Site(unbound)
    given = site.input_types is not UNSET or site.output_types is not UNSET
    if not (given or site.annotated or (site.is_method and isinstance(instance, Typing))):
        return None
    plan = site.plan(instance)
    return plan if plan.outputs is not None or any(port.node for port in plan.every_input) else None
