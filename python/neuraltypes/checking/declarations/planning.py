"""Lays declared types over a function's signature to make a plan."""

import functools
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from inspect import Parameter

from neuraltypes.checking import plan as nodes
from neuraltypes.checking.declarations.properties import Declared
from neuraltypes.checking.plan import KEYWORD_ONLY, Leaf, Node, Plan, Port, Undeclared, leaves
from neuraltypes.signatures import Parameters
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.formulas import Lookup, operands
from neuraltypes.types.neural_type import NeuralType

_UNDECLARED = Undeclared()


def build_plan(
    parameters: Parameters,
    *,
    is_method: bool,
    annotated: Mapping[str, Node],
    inputs: Declared | None,
    outputs: Declared | None,
    ignore_collections: bool,
    binds_more: bool = False,
) -> Plan:
    """Return the plan.

    Args:
        parameters: The function's.
        is_method: Whether the first argument is the instance.
        annotated: The node of each parameter, and of `return`. They serve each side that has no dict.
        inputs: The dict of input types, if there is one.
        outputs: The dict of output types, if there is one.
        ignore_collections: Whether the types in the dicts take lists of any depth.
        binds_more: Whether the function's body binds names too, which its outputs may then use.
    """
    if inputs is None:
        ports, positional, keywords = _annotated_inputs(parameters, annotated)
    else:
        ports, positional, keywords = _declared_inputs(parameters, inputs, ignore_collections, is_method)
    results: tuple[Port, ...] | None = None
    if outputs is not None:
        results = tuple(
            Port(name, _leaf(declared, depth, ignore_collections), required=not declared.optional)
            for name, declared, depth in outputs
        )
    elif "return" in annotated:
        results = (Port("return", annotated["return"], required=True),)
    plan = Plan(tuple(ports), results, outputs is not None, positional, keywords, annotated.get("yield"))
    everything = (*plan.every_input, *(results or ()))
    distinct = {port.node for port in everything}
    written = [node for each in distinct if each for node in nodes.descendants(each, into_records=False)]
    if any(map(nodes.is_record, written)):
        plan = _sharing_names(plan)
    if any(type(node) is Leaf and node.formulas for node in written):
        if not binds_more:
            _check_formulas(plan, everything, "port")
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


def _bind(parameters: Parameters, node_of: Mapping[str, Node], required: Container[str] = ()) -> _Inputs:
    named, positional, keywords = [], None, None
    for position, (name, (kind, default)) in enumerate(parameters.items()):
        at = KEYWORD_ONLY if kind >= Parameter.KEYWORD_ONLY else position
        if default is Parameter.empty:
            port = Port(name, node_of.get(name), at, name in required)
        else:
            port = Port(name, node_of.get(name), at, default=default)
        if kind is Parameter.VAR_POSITIONAL:
            positional = port
        elif kind is Parameter.VAR_KEYWORD:
            keywords = port
        else:
            named.append(port)
    return named, positional, keywords


def _annotated_inputs(parameters: Parameters, annotated: Mapping[str, Node]) -> _Inputs:
    named, positional, keywords = _bind(parameters, annotated)
    if keywords and isinstance(keywords.node, nodes.Record) and keywords.node.unpacked:
        fields = keywords.node.fields
        named += [Port(field.name, field.node) for field in fields if field.name not in parameters]
        keywords = replace(keywords, node=None)
    return named, positional, keywords


@functools.lru_cache(maxsize=4096)
def _leaf(declared: NeuralType, depth: int, ignore_collections: bool) -> Leaf:
    return Leaf(declared, depth, any_depth=ignore_collections or (declared.is_void and depth == 0))


def _declared_inputs(
    parameters: Parameters, inputs: Declared, ignore_collections: bool, is_method: bool
) -> _Inputs:
    declared = {name: _leaf(each, depth, ignore_collections) for name, each, depth in inputs}
    required = {name for name, leaf in declared.items() if not leaf.type.optional}
    # NeMo refuses arguments that it has no type for; `spec` leaves them alone.
    unlisted = None if any(leaf.type.strict for leaf in declared.values()) else _UNDECLARED
    refused = dict.fromkeys(list(parameters)[is_method:], unlisted) if unlisted else {}
    named, positional, keywords = _bind(parameters, {**refused, **declared}, required)
    for port in named:
        declared.pop(port.name, None)

    # The ports that the signature does not name come in through `**kwargs`, or `*args` in their order.
    first = KEYWORD_ONLY
    if positional and (leaf := declared.pop(positional.name, None)):
        positional = Port(positional.name, replace(leaf, depth=max(leaf.depth - 1, 0)), positional.position)
    elif positional:
        first = positional.position
        positional = Port(positional.name, unlisted, first + len(declared))
    for index, (name, leaf) in enumerate(declared.items()):
        named.append(Port(name, leaf, min(first + index, KEYWORD_ONLY), name in required))
    return named, positional, keywords and Port(keywords.name, unlisted)


# Names


def _sharing_names(plan: Plan) -> Plan:
    """Let each record that is passed or returned by itself share the names that the signature writes."""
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
    """Refuse a formula of the signature that can never be evaluated. A record's may read its own fields."""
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
