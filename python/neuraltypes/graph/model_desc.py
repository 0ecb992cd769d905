"""`ModelDescBase` and `ModelDesc`: a model that is described once, for training, testing and export."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.export import ExportedProgram
from torch.optim import LBFGS, Optimizer

from neuraltypes.checking.decorator import typecheck
from neuraltypes.checking.messages import describe_value
from neuraltypes.checking.plan import ABSENT
from neuraltypes.graph import exporting, regularization
from neuraltypes.graph.input_desc import InputDesc
from neuraltypes.models.neural_module import NeuralModule
from neuraltypes.signatures import signature_of
from neuraltypes.torch_internals.dynamo_frames import at_trace_time
from neuraltypes.types.interning import restore
from neuraltypes.types.neural_type import NeuralType


@dataclass(frozen=True)
class _Inputs:
    """What `inputs()` returned, in each form that is needed."""

    descs: list[InputDesc]
    training: dict[str, NeuralType]
    evaluation: dict[str, NeuralType]
    defaults: dict[str, Any]
    """What `build_graph` gets for an input that is left out, or `ABSENT` if it cannot be."""


class ModelDescBase(NeuralModule):
    """A module that is described by `inputs()` and `build_graph(*tensors)`.

    A call takes the inputs by position or by name, checks them, and returns what `build_graph` does. An
    input to which `build_graph` gives a default, such as the labels, is needed only in training mode.

    Examples:
        >>> import torch
        >>> from neuraltypes import ModelDescBase, spec
        >>> class Distance(ModelDescBase):
        ...     def inputs(self):
        ...         return {"x": spec("B D"), "y": spec("B D")}
        ...     def build_graph(self, x, y):
        ...         return (x - y).norm(dim=1)
        >>> Distance()(torch.ones(1, 4), y=torch.zeros(1, 4))
        tensor([2.])
    """

    __jit_unused_properties__ = ["input_names"]  # noqa: RUF012
    _inputs: _Inputs | None = None

    def inputs(self) -> Sequence[InputDesc] | Mapping[str, NeuralType]:
        """Override this to return a list of `InputDesc`, or a dict of types by name. It is called once."""
        raise NotImplementedError(f"{type(self).__name__} must define inputs()")

    def build_graph(self, *tensors: Any) -> Any:
        """Override this with the computation. It gets the inputs in the order of `inputs()`."""
        raise NotImplementedError(f"{type(self).__name__} must define build_graph()")

    def get_inputs_desc(self) -> list[InputDesc]:
        """Return a desc for each input, and the same list at every call."""
        return self._read_inputs().descs

    @property
    def input_names(self) -> list[str]:
        return [desc.name for desc in self.get_inputs_desc()]

    @property
    def input_types(self) -> dict[str, NeuralType]:
        inputs = self._read_inputs()
        return inputs.training if self.training else inputs.evaluation

    @typecheck
    def forward(self, /, *tensors: Any, **named: Any) -> Any:
        defaults = (self._inputs or self._read_inputs()).defaults
        if named or len(tensors) != len(defaults):
            tensors = self._in_order(defaults, tensors, named)
        return self._run(tensors)

    def export(self, inputs: Any = None) -> ExportedProgram:
        """Return `neuraltypes.export(self, inputs)`."""
        return exporting.export(self, inputs)

    def export_onnx(
        self, path: str | os.PathLike[str] | None = None, inputs: Any = None, **options: Any
    ) -> torch.onnx.ONNXProgram:
        """Return `neuraltypes.export_onnx(self, path, inputs, **options)`."""
        return exporting.export_onnx(self, path, inputs, **options)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in ("_inputs", "_optimizer")}

    def _run(self, tensors: Sequence[Any]) -> Any:
        return self.build_graph(*tensors)

    def _read_inputs(self) -> _Inputs:
        if is_dynamo_compiling():
            at_trace_time(_read_for_dynamo, self)
        if self._inputs is None:
            self._inputs = _describe(self)
        return self._inputs

    def _in_order(
        self, defaults: dict[str, Any], tensors: Sequence[Any], named: dict[str, Any]
    ) -> tuple[Any, ...]:
        later = list(defaults)[len(tensors) :]
        values = (*tensors, *(named.get(name, defaults[name]) for name in later))
        extra = len(values) > len(defaults) or named.keys() - later
        if extra or any(value is ABSENT for value in values):
            got = ", ".join([f"{len(tensors)} by position", *map(repr, named)])
            raise TypeError(f"{type(self).__name__} takes the inputs {list(defaults)}, but got {got}")
        return values


def training_only_inputs(model: object) -> list[str]:
    """Return the names of the inputs, such as labels, that a model description needs only in training."""
    if not isinstance(model, ModelDescBase):
        return []
    inputs = model._read_inputs()
    needed = (name for name, port in inputs.training.items() if not port.optional)
    return [name for name in needed if inputs.evaluation[name].optional]


def _read_for_dynamo(tracer: Any, variable: Any) -> None:
    """Fill the real model's `_inputs` before Dynamo reads it, since it cannot trace `_describe`."""
    model = tracer.real(variable)
    model._inputs = model._inputs or _describe(model)


def _describe(model: ModelDescBase) -> _Inputs:
    owner = type(model).__name__
    try:
        declared: Any = model.inputs()
    except AttributeError as error:  # From inside a property, `nn.Module` would report the wrong attribute.
        raise RuntimeError(f"{owner}.inputs() failed: {error}") from error
    if isinstance(declared, Mapping) and all(isinstance(port, NeuralType) for port in declared.values()):
        types = dict(declared)
        descs = [InputDesc.from_neural_type(neural_type, name) for name, neural_type in types.items()]
    elif isinstance(declared, Sequence) and all(isinstance(desc, InputDesc) for desc in declared):
        descs = list(declared)
        types = {desc.name: desc.to_neural_type() for desc in descs}
    else:
        raise TypeError(
            f"{owner}.inputs() must return a list of InputDesc or a dict of types, not {declared!r}"
        )
    if len(types) < len(descs):
        raise ValueError(f"{owner}.inputs() uses a name twice: {[desc.name for desc in descs]}")

    signature = signature_of(model.build_graph)
    try:
        signature.bind(*types)
    except TypeError as error:
        raise TypeError(f"{owner}.build_graph cannot take the inputs {list(types)}: {error}") from None
    written = {
        name: parameter.default
        for name, parameter in zip(types, signature.parameters.values(), strict=False)
        if parameter.default is not parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY
    }
    return _Inputs(
        descs,
        training=types,
        evaluation=types | {name: _optional(types[name]) for name in written},
        defaults={name: written.get(name, None if types[name].optional else ABSENT) for name in types},
    )


def _clear_gradients(optimizer: Optimizer) -> None:
    """Do what `zero_grad` does, without its profiler annotations, which cost more than the type check."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _optional(neural_type: NeuralType) -> NeuralType:
    optional: NeuralType = restore(type(neural_type), neural_type._state | {"optional": True})
    return optional


class ModelDesc(ModelDescBase):
    """A `ModelDescBase` that can be trained: it also defines `optimizer()`.

    In training mode `build_graph` returns the scalar cost, and a call returns that plus the terms that were
    passed to `add_regularization` on the way. In evaluation mode `build_graph` may return anything.

    Examples:
        >>> import torch
        >>> from neuraltypes import ModelDesc, spec
        >>> class Centre(ModelDesc):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.centre = torch.nn.Parameter(torch.zeros(2))
        ...     def inputs(self):
        ...         return {"points": spec("B 2")}
        ...     def build_graph(self, points):
        ...         return (points - self.centre).square().mean()
        ...     def optimizer(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> Centre().train_step(torch.ones(8, 2))
        tensor(1.)
    """

    add_regularization = staticmethod(regularization.add_regularization)
    _optimizer: Optimizer | None = None

    def optimizer(self) -> Optimizer:
        """Override this to return a new optimizer for the model's parameters."""
        raise NotImplementedError(f"{type(self).__name__} must define optimizer()")

    def get_optimizer(self) -> Optimizer:
        """Return the same optimizer at every call. A copy of the model makes its own."""
        if self._optimizer is None:
            optimizer = self.optimizer()
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"{type(self).__name__}.optimizer() must return a torch.optim.Optimizer, "
                    f"not {describe_value(optimizer)}"
                )
            self._optimizer = optimizer
        return self._optimizer

    def train_step(self, /, *tensors: Any, **named: Any) -> Tensor:
        """Take one optimizer step, in training mode, and return the batch's cost before it, detached."""
        if not self.training:
            self.train()
        optimizer = self.get_optimizer()
        # Only L-BFGS gets a closure, since the optimizer's pre-step hooks then see no gradients.
        if isinstance(optimizer, LBFGS):
            cost: Tensor = optimizer.step(partial(self._differentiate, optimizer, tensors, named))  # type: ignore[no-untyped-call]
        else:
            cost = self._differentiate(optimizer, tensors, named)
            optimizer.step()
        return cost

    def _differentiate(self, optimizer: Optimizer, tensors: Sequence[Any], named: dict[str, Any]) -> Tensor:
        _clear_gradients(optimizer)
        cost: Tensor = self(*tensors, **named)
        cost.backward()  # type: ignore[no-untyped-call]
        return cost.detach()

    def _run(self, tensors: Sequence[Any]) -> Any:
        training, current = self.training, regularization.current
        terms: dict[Any, Tensor] | None = {} if training else None
        outer, current.terms = current.terms, terms
        try:
            cost = self.build_graph(*tensors)
        finally:
            current.terms = outer
        if training and not (isinstance(cost, Tensor) and cost.ndim == 0 and cost.is_floating_point()):
            raise ValueError(
                f"{type(self).__name__}.build_graph must return the cost, a floating-point scalar, in "
                f"training mode, but returned {describe_value(cost)}. Reduce it with mean(), or call eval()."
            )
        return sum(terms.values(), cost) if terms else cost
