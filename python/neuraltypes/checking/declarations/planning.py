"""Matches declared types with a function's parameters to make a plan."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from neuraltypes.checking import plan as nodes
from neuraltypes.checking.declarations.properties import Declared
from neuraltypes.checking.plan import ABSENT, KEYWORD_ONLY, Leaf, Node, Plan, Port, Undeclared, leaves
from neuraltypes.signatures import Parameters
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.formulas import Lookup, operands
from neuraltypes.types.neural_type import NeuralType

_UNDECLARED = Undeclared()


def build_plan(
    annotated: Mapping[str, Node],
    parameters: Parameters,
    is_method: bool,
    inputs: Declared | None,
    outputs: Declared | None,
    ignore_collections: bool,
    binds_more: bool,
) -> Plan:
    """Return the plan of a function.

    Args:
        annotated: The node of each parameter, and of `return`. They serve each side that has no dict.
        parameters: The function's parameters.
        is_method: Whether the first argument is the instance.
        inputs: The dict of input types, if there is one.
        outputs: The dict of output types, if there is one.
        ignore_collections: Whether the types in the dicts take lists of any depth.
        binds_more: Whether the function's body binds size names too, which its outputs may then use.
    """
    if inputs is None:
        ports, positional, keywords = _annotated_inputs(parameters, annotated)
        declared = [*annotated.values()]
    else:
        of_inputs = _leaves_by_name(inputs, ignore_collections)
        ports, positional, keywords = _declared_inputs(parameters, of_inputs, is_method)
        declared = [*annotated.values(), *of_inputs.values()]
    results = None
    if outputs is not None:
        of_outputs = _leaves_by_name(outputs, ignore_collections)
        results = tuple(
            [Port(name, leaf, KEYWORD_ONLY, not leaf.type.optional) for name, leaf in of_outputs.items()]
        )
        declared += of_outputs.values()
    elif "return" in annotated:
        results = (Port("return", annotated["return"], KEYWORD_ONLY, True),)
    plan = Plan(tuple(ports), results, outputs is not None, positional, keywords, annotated.get("yield"))
    has_records = has_formulas = False
    for node in declared:
        for part in (node,) if type(node) is Leaf else nodes.descendants(node, into_records=False):
            if type(part) is not Leaf:
                has_records |= nodes.is_record(part)
            elif part.formulas:
                has_formulas = True
    if has_records:
        plan = _sharing_names(plan)
    if has_formulas:
        if not binds_more:
            _check_formulas(plan, (*plan.every_input, *(plan.outputs or ())), "port")
        _check_formulas(plan, plan.every_input, "input")
    return plan


def value_plan(node: Node, name: str, *, output: bool = False, within: Plan | None = None) -> Plan:
    """Return the plan with which `Walk.check_value` checks one more value, as an input or as an output.

    A record shares the names that are written in the signature of `within`, the plan of the call.
    """
    port = Port(name, node, 0, required=True)
    if within is not None:
        port = _sharing(port, _written_names((port, *within.every_input)))
    return Plan((), (port,)) if output else Plan((port,), None)


# Inputs

type _Inputs = tuple[list[Port], Port | None, Port | None]
"""The named ports, and those for `*args` and `**kwargs`."""


def _annotated_inputs(parameters: Parameters, annotated: Mapping[str, Node]) -> _Inputs:
    count, defaults = parameters.positional, parameters.defaults
    named = [
        Port(name, annotated.get(name), at if at < count else KEYWORD_ONLY, False, defaults.get(name, ABSENT))
        for at, name in enumerate(parameters.names)
    ]
    positional = keywords = None
    if name := parameters.var_positional:
        positional = Port(name, annotated.get(name), count)
    if name := parameters.var_keyword:
        node = annotated.get(name)
        if isinstance(node, nodes.Record) and node.unpacked:
            named += [Port(field.name, field.node) for field in node.fields if field.name not in parameters]
            node = None
        keywords = Port(name, node)
    return named, positional, keywords


def _leaves_by_name(declared: Declared, ignore_collections: bool) -> dict[str, Leaf]:
    return {name: _leaf(each, depth, ignore_collections) for name, each, depth in declared}


@functools.lru_cache(maxsize=4096)
def _leaf(declared: NeuralType, depth: int, ignore_collections: bool) -> Leaf:
    return Leaf(declared, depth, any_depth=ignore_collections or (declared.is_void and depth == 0))


def _declared_inputs(parameters: Parameters, declared: Mapping[str, Leaf], is_method: bool) -> _Inputs:
    # NeMo refuses arguments that it has no type for; `spec` leaves them alone.
    unlisted = None if any(leaf.type.strict for leaf in declared.values()) else _UNDECLARED
    remaining, named = {**declared}, []
    for at, name in enumerate(parameters.names):
        default = parameters.defaults.get(name, ABSENT)
        position = at if at < parameters.positional else KEYWORD_ONLY
        if leaf := remaining.pop(name, None):
            named.append(Port(name, leaf, position, default is ABSENT and not leaf.type.optional, default))
        else:
            named.append(Port(name, None if is_method and at == 0 else unlisted, position, False, default))

    # The ports that the signature does not name come in through `**kwargs`, or `*args` in their order.
    positional, first = None, KEYWORD_ONLY
    if star := parameters.var_positional:
        if leaf := remaining.pop(star, None):
            positional = Port(star, replace(leaf, depth=max(leaf.depth - 1, 0)), parameters.positional)
        else:
            first = parameters.positional
            positional = Port(star, unlisted, first + len(remaining))
    for index, (name, leaf) in enumerate(remaining.items()):
        named.append(Port(name, leaf, min(first + index, KEYWORD_ONLY), not leaf.type.optional))
    return named, positional, Port(parameters.var_keyword, unlisted) if parameters.var_keyword else None


# Names


def _sharing_names(plan: Plan) -> Plan:
    """Make each record share the size names of the signature, unless it is an item of a collection."""
    written = _written_names((*plan.every_input, *(plan.outputs or ())))
    if not written:
        return plan
    inputs = tuple(_sharing(port, written) for port in plan.inputs)
    outputs = plan.outputs and tuple(_sharing(port, written) for port in plan.outputs)
    return replace(plan, inputs=inputs, outputs=outputs)


def _written_names(ports: Iterable[Port]) -> frozenset[str]:
    """Return the names in each `spec` outside a record. jaxtyping's annotations share nothing."""
    found = (leaf for port in ports for leaf in leaves(port.node, into_records=False))
    return frozenset(name for leaf in found if leaf.tags for name in leaf.names)


def _sharing(port: Port, written: frozenset[str]) -> Port:
    def shared(node: Node | None) -> Node | None:
        match node:
            case nodes.Record() | nodes.Positional() if nodes.is_record(node):
                fields = [Port(field.name, field.node) for field in node.fields]
                inner = (each for part in fields for each in nodes.descendants(part.node, into_records=False))
                own = _written_names(fields).union(*(getattr(each, "shared", ()) for each in inner))
                return replace(node, shared=node.shared | (own & written))
            case nodes.Positional(fields=parts) if not node.plain:
                return replace(node, fields=tuple(replace(part, node=shared(part.node)) for part in parts))
            case nodes.Choice(arms=arms) if any(
                isinstance(arm, nodes.Record | nodes.Positional) for arm in arms
            ):
                return nodes.Choice(tuple(shared(arm) or arm for arm in arms))
        return node

    node = shared(port.node)
    return port if node is port.node else replace(port, node=node)


def _check_formulas(plan: Plan, ports: tuple[Port, ...], side: str) -> None:
    """Raise if a formula outside a record uses a size name or a parameter that does not exist."""
    bound = {dim.name for port in ports for leaf in leaves(port.node) for dim in leaf.type.dims or ()}
    written = (leaf for port in ports for leaf in leaves(port.node, into_records=False))
    for dim in (dim for leaf in written for dim in leaf.formulas):
        for operand in operands(dim.formula or 0):
            if isinstance(operand, str) and operand not in bound:
                hint = f"; for the argument, write {{{operand}}}" if operand in plan.by_name else ""
                raise NeuralTypeError(f"the axis {dim.text} uses {operand!r}, which no {side} binds{hint}")
            for name in operand.arguments if isinstance(operand, Lookup) else ():
                if name not in plan.by_name:
                    raise NeuralTypeError(f"the axis {dim.text} uses {name!r}, which is not a parameter")
