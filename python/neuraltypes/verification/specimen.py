"""A model made ready for experiments: the same inputs give the same outputs, pass after pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from neuraltypes.checking.site import SITE
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.graph.arguments import Arguments, map_tensors
from neuraltypes.graph.declared import Subject, subject_of
from neuraltypes.graph.isolation import ModelState, seed_everything
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.verification.layout import Layout, find_batch, lay_out
from neuraltypes.verification.ports import Slot, input_slots, output_slots
from neuraltypes.verification.report import one_line

Values = Mapping[str, Tensor]
"""A tensor for each input, or for each output, by name."""
Shapes = Mapping[str, torch.Size]


class Refused(Exception):
    """A pass failed, or two passes could not be compared. The message says why."""


class Specimen:
    """The model under test, and the call that runs it. It changes the model, so use it inside `isolated`."""

    def __init__(self, model: nn.Module, subject: Subject, arguments: Arguments, seed: int = 0) -> None:
        self.model, self.seed = model, seed
        # In the order of the signature, since the first input is the one that surely has a batch.
        order = [name for name in subject.parameters if name in arguments.kwargs]
        self._arguments = Arguments(arguments.args, dict.fromkeys(order) | arguments.kwargs)
        self._subject, self._inputs = subject, input_slots(subject, self._arguments)
        self._output_types: dict[str, NeuralType] = {}
        self.values: Values = {name: slot.tensor for name, slot in self._inputs.items()}
        self.batch_norms = [module for module in model.modules() if _uses_batch_statistics(module)]
        self._warm_up()
        self.batch = find_batch(self._inputs)
        self.inputs = lay_out(self._inputs, self.batch, "input")
        self._state = ModelState(model, weights=False)

    @cached_property
    def outputs(self) -> dict[str, Slot]:
        """The outputs for the given inputs."""
        return self.run(self.values)

    def run(self, values: Values) -> dict[str, Slot]:
        """Return the outputs for `values`, without their history."""
        with self.running(values) as outputs:
            return {name: s._replace(tensor=s.tensor.detach().clone()) for name, s in outputs.items()}

    @contextmanager
    def running(self, values: Values, attempt: int = 0) -> Iterator[dict[str, Slot]]:
        """Give the outputs for `values`, and put the model back afterwards. Each `attempt` has its own seed.

        What the model raises, also in a backward pass inside the block, comes as `Refused`.
        """
        seed_everything(self.seed + attempt)
        try:
            yield self._forward({name: tensor.clone() for name, tensor in values.items()})
        except Exception as error:
            raise Refused(f"the model raised {one_line(error)}") from error
        finally:
            self._state.restore()

    def layouts(self, outputs: Mapping[str, Slot]) -> dict[str, Layout]:
        """Return the layouts of the outputs to judge: those that the model declares, or else all."""
        if self._subject.plan and self._subject.plan.unpack and any(slot.type for slot in outputs.values()):
            outputs = {name: slot for name, slot in outputs.items() if slot.type}
        typed = {n: s._replace(type=s.type or self._output_types.get(n)) for n, s in outputs.items()}
        layouts = lay_out(typed, self.batch, "output")
        for at, (name, layout) in enumerate(layouts.items()):
            # Another axis may have the size of the batch by chance. The real one grows with it.
            if layout.batch_is_guessed and (at, layout.batch) != (0, (0,)):
                shape = self._shapes_with_one_more_sample.get(name, ())
                if len(shape) == len(layout.shape):
                    grown = tuple(axis for axis in layout.batch if shape[axis] == layout.shape[axis] + 1)
                    layouts[name] = replace(layout, batch=grown[:1])
        return layouts

    @cached_property
    def _shapes_with_one_more_sample(self) -> Shapes:
        size = self.batch.size if self.batch else 0
        return self.shapes(self.values, [0, *range(size)]) or {}

    def shapes(self, values: Values, samples: list[int]) -> Shapes | None:
        """Return the outputs' shapes for a batch of these samples, or `None` if the model refuses it."""
        values = dict(values)
        for name, layout in self.inputs.items():
            for axis in layout.batch[:1]:
                rows = torch.tensor(samples, device=values[name].device)
                values[name] = values[name].index_select(axis, rows)
        try:
            with self.running(values) as outputs:
                return {
                    name: slot.tensor.shape for name, slot in outputs.items() if not slot.tensor.is_nested
                }
        except Refused:
            return None

    @contextmanager
    def altered(self, alter: Callable[[], object]) -> Iterator[None]:
        """Keep, for the passes inside the block, what `alter` does to the model."""
        before = self._state
        try:
            alter()
            self._state = ModelState(self.model, weights=False)
            yield
        finally:
            self._state = before
            before.restore()

    def set_training(self, training: bool) -> None:
        """Set the mode of all but the batch norms, without `train()`, in which some modules merge weights."""
        for module in self.model.modules():
            module.training = training and not _is_batch_norm(module)

    def _forward(self, values: Values) -> dict[str, Slot]:
        names = iter(self._inputs)
        args, kwargs = map_tensors(lambda *_: values[next(names)], self._arguments)
        return output_slots(self._subject.plan, self._subject.call(*args, **kwargs))

    def _warm_up(self) -> None:
        """Make the first pass, which builds lazy modules, freezes batch norms, and finds missing types."""
        inner: dict[int, Slot] = {}
        values = {name: tensor.clone() for name, tensor in self.values.items()}
        with ExitStack() as hooks:
            for module in self.batch_norms:
                module.training = False
                if isinstance(module, _BatchNorm):
                    hooks.enter_context(module.register_forward_pre_hook(_freeze_statistics))
            plan = self._subject.plan
            if not (plan and plan.outputs and all(slot.type for slot in self._inputs.values())):
                for module in self.model.modules():
                    if isinstance(module, Typing) or hasattr(getattr(type(module), "forward", None), SITE):
                        hooks.enter_context(module.register_forward_hook(_noting(inner), with_kwargs=True))
            seed_everything(self.seed)
            outputs = self._forward(values)
        # An untyped wrapper, such as a `LightningModule`, has the types of the modules that get its tensors.
        for name, slot in self._inputs.items():
            if slot.type is None and id(values[name]) in inner:
                self._inputs[name] = slot._replace(type=inner[id(values[name])].type)
        for name, slot in outputs.items():
            if (found := inner.get(id(slot.tensor))) and found.type:
                self._output_types[name] = found.type


def _noting(inner: dict[int, Slot]) -> Callable[..., None]:
    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        subject = subject_of(module)
        inputs = input_slots(subject, Arguments(args, kwargs))
        for slot in *inputs.values(), *output_slots(subject.plan, result).values():
            if slot.type is not None:
                inner[id(slot.tensor)] = slot

    return note


def class_name(module: nn.Module) -> str:
    """Return the name of the module's class, or of the class that it was scripted from."""
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__


def _is_batch_norm(module: nn.Module) -> bool:
    if isinstance(module, _BatchNorm):
        return True
    return "BatchNorm" in class_name(module) and any(True for _ in module.buffers(recurse=False))


def _uses_batch_statistics(module: nn.Module) -> bool:
    return _is_batch_norm(module) and (module.training or getattr(module, "running_mean", ...) is None)


def _freeze_statistics(module: nn.Module, args: tuple[Any, ...]) -> None:
    """Use this batch's statistics from now on. Those of an untrained model make its signal die or explode."""
    if not args or args[0].ndim < 2:
        return
    batch = args[0].detach()
    axes = [0, *range(2, batch.ndim)]
    variance, mean = torch.var_mean(batch.float(), axes, correction=0)
    # A channel that happens to be constant here would magnify any other input hundreds of times.
    variance = torch.where(variance > 1e-3 * variance.mean(), variance, variance.mean().clamp(min=1))
    like = next((t for t in (module.running_mean, module.weight) if isinstance(t, Tensor)), batch)
    module.running_mean, module.running_var = mean.to(like.dtype), variance.to(like.dtype)
