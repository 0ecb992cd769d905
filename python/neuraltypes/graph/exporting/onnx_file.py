"""`export_onnx`."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from neuraltypes.checking.plan import Plan
from neuraltypes.extras import from_extra
from neuraltypes.graph.exporting.capture import capturing
from neuraltypes.graph.exporting.symbols import Axis, is_fixed
from neuraltypes.running.arguments import Arguments
from neuraltypes.running.nests import Path, map_tensors
from neuraltypes.running.subject import Types, output_leaves


def export_onnx(
    model: Callable[..., Any],
    path: str | os.PathLike[str] | None = None,
    inputs: Any = None,
    *,
    input_types: Types | None = None,
    external_data: bool = False,
    export_params: bool = True,
    keep_initializers_as_inputs: bool = False,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """Export a model as `export` does, and convert it to ONNX.

    The inputs, the outputs and the dynamic axes get their declared names. This needs the `onnx` extra.

    Args:
        model: A module, a bound method or a function.
        path: Where to save the result, if anywhere.
        inputs: As for `export`.
        input_types: As for `export`.
        external_data: Save the weights in a second file beside `path`. A model over 2 GB always has one.
        export_params: Whether the file holds the weights.
        keep_initializers_as_inputs: Whether the file lists the weights as inputs, so that a caller can
            supply them.
        **options: Passed to `torch.onnx.export`, such as `opset_version`.

    Returns:
        torch's `ONNXProgram`.

    Examples:
        >>> from torch import nn
        >>> from neuraltypes import export_onnx, spec
        >>> program = export_onnx(nn.Linear(8, 2), "linear.onnx", input_types={"input": spec("B D")})
        >>> print(program.model.graph.inputs[0].shape)
        [B,8]
    """
    with from_extra("onnx"):
        import onnxscript  # noqa: F401
    if {"input_names", "output_names", "dynamic_axes", "dynamic_shapes"} & options.keys():
        raise TypeError("export_onnx takes names and dynamic axes from the types, and not as options")
    file = None if path is None else os.fspath(path)
    if file is None and (external_data or keep_initializers_as_inputs or not export_params):
        raise TypeError(
            "external_data, export_params and keep_initializers_as_inputs describe a file: give a path"
        )
    with capturing(model, inputs, input_types) as capture:
        given = capture.subject.leaves_of(capture.example)
        returned: list[Path] = []

        def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
            waiting = iter(tensors)
            result = capture.call(Arguments(*map_tensors(lambda *_: next(waiting), tuple(capture.example))))
            outputs = _outputs(capture.subject.plan, result)
            returned[:] = outputs
            # An output that is an input, or another output, needs a value of its own to bear its name.
            return tuple(tensor.clone() for tensor in outputs.values())

        flat = Arguments(tuple(tensor for _, tensor, _ in given), {})
        program = capture.trace(forward, [f"input_{at}" for at in range(len(given))], flat)
        converted = torch.onnx.export(program, (), **{"dynamo": True, "verbose": False, **options})
    assert converted is not None
    graph = converted.model.graph
    names = _unique(map(_dotted, (*(steps for steps, _, _ in given), *returned)), "_out")
    _name_ports(graph, dict(zip((*graph.inputs, *graph.outputs), names, strict=True)))
    _name_axes(graph, _axis_names(capture.axes))
    if file is not None:
        converted.save(
            file,
            include_initializers=export_params,
            keep_initializers_as_inputs=keep_initializers_as_inputs,
            external_data=external_data,
        )
    return converted


def _outputs(plan: Plan | None, result: Any) -> dict[Path, Tensor]:
    """Return each tensor of a result under its port, or else its key or field, or else `output`."""
    outputs = {}
    for path, tensor, _ in output_leaves(plan, result):
        has_own_name = path[0] == "output" and len(path) > 1 and isinstance(path[1], str)
        outputs[path[1:] if has_own_name else path] = tensor
    return outputs


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _unique(names: Iterable[str], suffix: str) -> list[str]:
    """A graph has one namespace, so an output that is named like an input gets `suffix`."""
    unique: dict[str, None] = {}
    for name in names:
        while name in unique:
            name += suffix
        unique[name] = None
    return list(unique)


def _axis_names(axes: list[Axis]) -> dict[str, str]:
    """Name each symbol for its first axis or, if that has no label of its own, for where it is."""
    names: dict[str, str] = {}
    for axis in sorted(axes, key=lambda axis: axis.name is None):
        if is_fixed(axis.size) or not axis.size.node.expr.is_symbol or str(axis.size) in names:
            continue
        label = (axis.dim.name or axis.dim.text).lstrip("*")
        if label in ("_", "any") or not label.isidentifier() or label in names.values():
            label = "_".join(map(str, (*axis.path, f"axis{axis.position}")))
        names[str(axis.size)] = _unique((*names.values(), label), "_")[-1]
    return names


def _values(graph: Any) -> list[Any]:
    computed = (value for node in graph.all_nodes() for value in node.outputs)
    return [*graph.inputs, *graph.initializers.values(), *computed]


def _name_ports(graph: Any, ports: dict[Any, str]) -> None:
    """torch's `output_names` make an invalid file if a weight or a node has the name too, as `add` may."""
    wanted, others = set(ports.values()), [value for value in _values(graph) if value not in ports]
    taken = wanted | {value.name for value in others}
    for value in others:
        if value.name in wanted:
            value.name = _unique((*taken, value.name), "_")[-1]
            taken.add(value.name)
    for value, name in ports.items():
        value.name = name


def _name_axes(graph: Any, names: dict[str, str]) -> None:
    for value in _values(graph):
        if value.shape is not None and not value.shape.is_static():
            shape = value.shape.copy()
            for axis, size in enumerate(value.shape):
                if text := getattr(size, "value", None):
                    shape[axis] = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)
            value.shape = shape
