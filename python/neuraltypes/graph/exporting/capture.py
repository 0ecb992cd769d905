"""Traces a model, for either kind of export."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection, _patches

from neuraltypes.checking.plan import Leaf
from neuraltypes.graph.exporting.symbols import (
    Axis,
    GuardLimit,
    GuardTooLong,
    axes_of,
    is_fixed,
    tie_sizes,
)
from neuraltypes.inputs import examples_for
from neuraltypes.inputs.transformers_models import has_config
from neuraltypes.running.arguments import Arguments, arguments_for, explaining_misfit, tagged_like
from neuraltypes.running.batches import batch_size, batched_inputs, with_batch_size
from neuraltypes.running.nests import Path, map_tensors, path_text
from neuraltypes.running.roles import role_of
from neuraltypes.running.state_copy import copied_state
from neuraltypes.running.subject import Subject, Types, root_of, subject_of
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.formulas import Lookup, operands

_BATCH = 2
"""The smallest size that torch.export does not treat as a constant."""
_STEPS = 16
_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")


@dataclass
class Capture:
    """A model in evaluation mode, and the call that is to be traced."""

    subject: Subject
    example: Arguments
    axes: list[Axis] = field(default_factory=list)
    """The declared axes with their symbols, once the call has been traced."""
    shapes: dict[Path, torch.Size] = field(default_factory=dict)
    """Likewise the shape of each tensor, declared or not."""

    def call(self, traced: Arguments) -> Any:
        """Make the call, from inside the trace."""
        tie_sizes(self.subject, self.example, traced)
        self.axes = axes_of(self.subject, traced)
        given = self.subject.leaves_of(traced)
        self.shapes = {path: tensor.shape for path, tensor, _ in given}
        undeclared = {
            (path, at): t.shape[at] for path, t, leaf in given if not leaf for at in range(1, t.ndim)
        }
        with explaining_misfit(self.subject.function, traced), GuardLimit(undeclared):
            return self.subject.call(*traced.args, **traced.kwargs)

    def trace(self, forward: Callable[..., Any], names: list[str], inputs: Arguments) -> ExportedProgram:
        """Export `forward`, with parameters of these names and with the model's weights."""
        root = _stand_in(self.subject.module, forward, names)
        given = self.subject.leaves_of(self.example)
        free = {tensor: _free_axes(tensor.shape, leaf) for _, tensor, leaf in given}
        given_up: set[tuple[Path, int]] = set()
        while True:
            program = None
            try:
                program = _export(root, inputs, free)
            except GuardTooLong as limit:
                given_up.update(limit.args)
            # A size that turned out to be fixed stays a symbol in torch's program, which trips up ONNX.
            still_free = {
                tensor: {
                    at
                    for at in free[tensor]
                    if not (is_fixed(self.shapes[path][at]) or (path, at) in given_up)
                }
                for path, tensor, _ in given
            }
            if program is not None and list(still_free.values()) == list(free.values()):
                break
            free = still_free
        self._warn_of_fixed_axes(given_up)
        return program

    def _warn_of_fixed_axes(self, given_up: set[tuple[Path, int]]) -> None:
        batches = {
            (name, o.batch[0]) for name, o in batched_inputs(self.subject, self.example, guess=True).items()
        }
        fixed = [
            f"{'B' if axis.dim.text == '_' else axis.dim.text}={axis.size}"
            for axis in self.axes
            if (path_text(axis.path), axis.position) in batches or role_of(axis.dim) is AxisKind.Time
            if is_fixed(axis.size) and axis.dim.formula is None and not axis.dim.broadcast
        ]
        widths = {size for weight in root_of(self.subject.call).parameters() for size in weight.shape}
        for path, tensor, leaf in self.subject.leaves_of(self.example):
            if leaf is None:
                name = path_text(path)
                static = [at for at, size in enumerate(self.shapes[path]) if is_fixed(size)]
                meant = _meant_to_be_fixed(tensor, static, widths)
                fixed += [
                    f"{name}.shape[{at}]={tensor.shape[at]}"
                    for at in static
                    if at not in meant
                    or (path, at) in given_up
                    or ((name, at) in batches and tensor.ndim > 1)
                ]
        reason = "the model's weights or Python code depend on that size, or it is 1 in the example"
        if given_up:
            reason = "the model's arithmetic on that size is slow to trace. To keep it free, declare its axis"
        if fixed:
            sizes = ", ".join(dict.fromkeys(fixed))
            warnings.warn(f"the export of {self.subject.name} takes only {sizes}: {reason}", stacklevel=4)


def _meant_to_be_fixed(tensor: Tensor, static: list[int], widths: set[int]) -> set[int]:
    """Guess which fixed axes of an undeclared tensor need no warning: size 1, an image's, or features."""
    ones = {at for at in static if tensor.shape[at] == 1}
    if not tensor.is_floating_point():
        return ones
    if tensor.ndim > 3:
        return ones | set(range(tensor.ndim)[-3:])
    return ones | set([at for at in static if at not in ones and tensor.shape[at] in widths][-1:])


def _stand_in(module: nn.Module | None, forward: Callable[..., Any], names: list[str]) -> nn.Module:
    """Return a module that has this `forward` and shares the tables of `module`, so weights keep their names.

    The model itself will not do: torch cannot match dynamic shapes to `**kwargs`, or export another method.
    """
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    root = nn.Module().eval()
    root.forward = forward
    if module is not None:
        vars(root).update({table: vars(module)[table] for table in _TABLES})
    return root


def _export(root: nn.Module, inputs: Arguments, free: dict[Tensor, set[int]]) -> ExportedProgram:
    shapes: Any = ShapesCollection()  # type: ignore[no-untyped-call]
    for tensor, axes in free.items():
        shapes[tensor] = dict.fromkeys(axes, Dim.AUTO)
    with warnings.catch_warnings():
        # Both are harmless: `nn.LSTM` causes the first, and `_stand_in` the second.
        warnings.filterwarnings("ignore", "The tensor attributes? self.*_flat_weights")
        warnings.filterwarnings("ignore", "Unable to find the path of the module")
        return torch.export.export(root, *inputs, dynamic_shapes=shapes, strict=False)


def _free_axes(shape: torch.Size, leaf: Leaf | None) -> set[int]:
    fixed = {
        axis % len(shape)
        for dim, axis in (leaf.sized if leaf else ())
        if dim.formula is not None and all(map(_is_constant, operands(dim.formula)))
    }
    return {axis for axis, size in enumerate(shape) if size >= _BATCH} - fixed


def _is_constant(operand: int | str | Lookup) -> bool:
    return isinstance(operand, int) or (isinstance(operand, Lookup) and operand.arguments == ("self",))


@contextmanager
def capturing(model: Callable[..., Any], inputs: Any, input_types: Types | None) -> Iterator[Capture]:
    """Get `model` ready to be traced on `inputs`, or on generated ones, and afterwards put it back."""
    root = root_of(subject_of(model).call)
    with ExitStack() as stack:
        stack.enter_context(copied_state(root, model))
        root.eval()
        subject = subject_of(model, input_types=input_types)  # What a model declares can depend on its mode.
        given = _generated(subject) if inputs is None else inputs
        stack.enter_context(_rnns_of_any_length())
        yield Capture(subject, _traceable(subject, arguments_for(root, given)))


def _generated(subject: Subject) -> dict[str, Any]:
    inputs = examples_for(subject.call, subject.plan, batch=_BATCH)
    if has_config(subject) and "input_ids" in inputs and inputs.keys() & {"image_grid_thw", "image_sizes"}:
        warnings.warn(
            f"the export of {subject.name} takes text alone: the model reads the sizes of its images from a "
            "tensor, which torch.export cannot trace. To choose the inputs yourself, pass inputs",
            stacklevel=5,
        )
        return {name: inputs[name] for name in ("input_ids", "attention_mask") if name in inputs}
    axes = axes_of(subject, Arguments((), inputs))
    if any(role_of(axis.dim) is AxisKind.Time and axis.size == 1 for axis in axes):
        with suppress(ValueError):  # NeMo's decoders offer a single step unless they are asked for more.
            return examples_for(subject.call, subject.plan, sizes={"T": _STEPS}, batch=_BATCH)
    return inputs


def _traceable(subject: Subject, arguments: Arguments) -> Arguments:
    is_declared = all(leaf or not tensor.ndim for _, tensor, leaf in subject.leaves_of(arguments))
    if is_declared and batch_size(batched_inputs(subject, arguments)) == 1:
        arguments = with_batch_size(subject, arguments, _BATCH)

    # A tensor that is passed twice would become one input, and odd strides would be built in.
    def apart(_: Path, tensor: Tensor) -> Tensor:
        dense = tensor.layout is torch.strided
        return tagged_like(tensor, tensor.clone(memory_format=torch.contiguous_format)) if dense else tensor

    return Arguments(*map_tensors(apart, tuple(arguments)))


@contextmanager
def _rnns_of_any_length() -> Iterator[None]:
    """Left to itself, torch unrolls an LSTM or GRU to find its shapes, which fixes the length."""
    with _patches.register_gru_while_loop_decomposition(), _patches.register_lstm_while_loop_decomposition():
        yield
