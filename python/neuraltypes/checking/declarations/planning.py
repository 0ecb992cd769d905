"""Lays declared types over a function's signature to make a plan."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from inspect import Parameter

from neuraltypes.checking.declarations.properties import Declared
from neuraltypes.checking.plan import ABSENT, KEYWORD_ONLY, Leaf, Node, Plan, Port, Undeclared, leaves
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.formulas import Lookup, operands


def build_plan(
    signature: inspect.Signature,
    *,
    is_method: bool,
    annotated: Mapping[str, Node],
    inputs: Declared | None,
    outputs: Declared | None,
    ignore_collections: bool,
    binds_more: bool = False,
) -> Plan:
    """Return the plan. `annotated` has nodes by parameter name, and serves each side that has no dict."""
    plan = _bind(signature, annotated if inputs is None else {})
    if inputs is not None:
        plan = _declare_inputs(plan, _ports(inputs, ignore_collections), is_method)
    if outputs is not None:
        plan = replace(plan, outputs=tuple(_ports(outputs, ignore_collections).values()), unpack=True)
    elif "return" in annotated:
        plan = replace(plan, outputs=(Port("return", annotated["return"], required=True),))
    if not binds_more:  # The function's body may bind a name that an output uses.
        _check_formulas(plan, (*plan.every_input, *(plan.outputs or ())), "port")
    _check_formulas(plan, plan.every_input, "input")
    return plan


def value_plan(node: Node, name: str, *, output: bool = False) -> Plan:
    """Return the plan with which `Walk.check_value` checks one more value, as an input or as an output."""
    port = Port(name, node, 0, required=True)
    return Plan((), (port,)) if output else Plan((port,), None)


def _bind(signature: inspect.Signature, annotated: Mapping[str, Node]) -> Plan:
    named, more = [], {}
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        default = ABSENT if parameter.default is Parameter.empty else parameter.default
        by_keyword = parameter.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
        port = Port(name, annotated.get(name), KEYWORD_ONLY if by_keyword else position, default=default)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            more["more_positional"] = port
        elif parameter.kind is Parameter.VAR_KEYWORD:
            more["more_keywords"] = port
        else:
            named.append(port)
    return Plan(tuple(named), None, False, **more)


def _ports(declared: Declared, ignore_collections: bool) -> dict[str, Port]:
    return {
        name: Port(
            name,
            Leaf(neural_type, depth, any_depth=ignore_collections or (neural_type.is_void and depth == 0)),
            required=not neural_type.optional,
        )
        for name, neural_type, depth in declared
    }


def _declare_inputs(plan: Plan, declared: dict[str, Port], is_method: bool) -> Plan:
    # NeMo refuses arguments that it has no type for; `spec` leaves them alone.
    strict = any(leaf.type.strict for port in declared.values() for leaf in leaves(port.node))
    unlisted = None if strict else Undeclared()
    inputs = []
    for port in plan.inputs:
        if found := declared.pop(port.name, None):
            inputs.append(replace(port, node=found.node, required=found.required and port.default is ABSENT))
        else:
            inputs.append(replace(port, node=None if is_method and port.position == 0 else unlisted))

    # The ports that the signature does not name come in through `**kwargs`, or `*args` in their order.
    positional, keywords = plan.more_positional, plan.more_keywords
    if positional and positional.name in declared:
        node = declared.pop(positional.name).node
        assert isinstance(node, Leaf)
        positional = replace(positional, node=replace(node, depth=max(node.depth - 1, 0)))
    elif positional:
        declared = {
            name: replace(port, position=position)
            for position, (name, port) in enumerate(declared.items(), positional.position)
        }
        positional = replace(positional, node=unlisted, position=positional.position + len(declared))
    return replace(
        plan,
        inputs=(*inputs, *declared.values()),
        more_positional=positional,
        more_keywords=keywords and replace(keywords, node=unlisted),
    )


def _check_formulas(plan: Plan, ports: tuple[Port, ...], side: str) -> None:
    dims = [dim for port in ports for leaf in leaves(port.node) for dim in leaf.type.dims or ()]
    names = {dim.name for dim in dims}
    for dim in dims:
        for operand in () if dim.formula is None else operands(dim.formula):
            if isinstance(operand, str) and operand not in names:
                hint = f"; for the argument, write {{{operand}}}" if operand in plan.by_name else ""
                raise NeuralTypeError(f"the axis {dim.text} uses {operand!r}, which no {side} binds{hint}")
            for name in operand.arguments if isinstance(operand, Lookup) else ():
                if name not in plan.by_name:
                    raise NeuralTypeError(f"the axis {dim.text} uses {name!r}, which is not a parameter")
