"""A model made ready for experiments: the same inputs give the same outputs, pass after pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from neuraltypes.checking.site import SITE
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.graph.model_desc import training_only_inputs
from neuraltypes.running.arguments import Arguments, explaining_misfit
from neuraltypes.running.batches import with_samples
from neuraltypes.running.isolation import isolated
from neuraltypes.running.nests import map_tensors
from neuraltypes.running.random_state import seed_everything
from neuraltypes.running.state_copy import copied_state
from neuraltypes.running.subject import Subject, subject_of, unwrapped
from neuraltypes.running.tensor_layouts import Layout, Slot, find_batch, input_slots, lay_out, output_slots
from neuraltypes.running.text import headline
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.verification.batch_norm import freezing, is_batch_norm, mixing_batch_norms

Values = Mapping[str, Tensor]
"""A tensor for each input, or for each output, by name."""
Shapes = Mapping[str, torch.Size]


class Refused(Exception):
    """A pass failed, or two passes could not be compared. The message says why."""


class Runner:
    """The model under test, and the call that runs it. It changes the model, so use it inside `isolated`."""

    def __init__(self, model: nn.Module, subject: Subject, arguments: Arguments, seed: int = 0) -> None:
        self.model, self.seed = model, seed
        # In the order of the signature, since the first input is the one that surely has a batch.
        order = [name for name in subject.parameters if name in arguments.kwargs]
        self._arguments = Arguments(arguments.args, dict.fromkeys(order) | arguments.kwargs)
        self._subject, self._inputs = subject, input_slots(subject, self._arguments)
        self._for_training = training_only_inputs(model) if subject.call is model and model.training else ()
        self._output_types: dict[str, NeuralType] = {}
        self.values: Values = {name: slot.tensor for name, slot in self._inputs.items()}
        self.batch_norms = mixing_batch_norms(model)
        with explaining_misfit(subject.function, arguments):
            self._warm_up()
        self.batch = find_batch(self._inputs)
        self.inputs = lay_out(self._inputs, self.batch, "input")
        self._find_shared_inputs()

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
            with copied_state(self.model):
                yield self._forward({name: tensor.clone() for name, tensor in values.items()})
        except Exception as error:
            raise Refused(f"the model raised {headline(error)}") from error

    def layouts(self, outputs: Mapping[str, Slot]) -> dict[str, Layout]:
        """Return the layouts of the outputs to judge: those that the model declares, or else all."""
        if self._subject.plan and self._subject.plan.unpack and any(slot.type for slot in outputs.values()):
            outputs = {name: slot for name, slot in outputs.items() if slot.type}
        typed = {n: s._replace(type=s.type or self._output_types.get(n)) for n, s in outputs.items()}
        layouts = lay_out(typed, self.batch, "output")
        for name, layout in layouts.items():
            # Another axis may have the size of the batch by chance. The real one grows with it.
            if layout.batch_is_guessed and (len(layouts), layout.batch) != (1, (0,)):
                shape = self._grown.get(name, ())
                if len(shape) == len(layout.shape):
                    grown = tuple(axis for axis in layout.batch if shape[axis] == layout.shape[axis] + 1)
                    layouts[name] = replace(layout, batch=grown[:1])
        return layouts

    @cached_property
    def _grown(self) -> Shapes:
        return self._with_one_more_sample() or {}

    def _with_one_more_sample(self) -> Shapes | None:
        return (
            self.shapes(self.values, [*range(self.batch.size), 0]) if self.batch and self.batch.size else None
        )

    def _find_shared_inputs(self) -> None:
        """An undeclared input has no batch axis after all, if a larger batch runs only without it."""
        inputs = self.inputs
        guessed = [
            name
            for name in [name for name in inputs if inputs[name].batch][1:]
            if inputs[name].batch_is_guessed
        ]
        for shared in ([], *([name] for name in guessed), guessed) if guessed else ():
            self.inputs = inputs | {name: replace(inputs[name], batch=()) for name in shared}
            if self._with_one_more_sample() is not None:
                return
        self.inputs = inputs

    def shapes(self, values: Values, samples: list[int]) -> Shapes | None:
        """Return the outputs' shapes for a batch of these samples, or `None` if the model refuses it."""
        try:
            with self.running(with_samples(self.inputs, values, samples)) as outputs:
                return {
                    name: slot.tensor.shape for name, slot in outputs.items() if not slot.tensor.is_nested
                }
        except Refused:
            return None

    @contextmanager
    def altered(self, alter: Callable[[], object]) -> Iterator[None]:
        """Keep, for the passes inside the block, what `alter` does to the model."""
        weights = [(weight, weight.data) for weight in self.model.parameters()]
        try:
            with copied_state(self.model):
                alter()
                yield
        finally:
            for weight, data in weights:
                weight.data = data

    def set_training(self, training: bool) -> None:
        """Set the mode of all but the batch norms, without `train()`, in which some modules merge weights."""
        for module in self.model.modules():
            module.training = training and not is_batch_norm(module)

    def _forward(self, values: Values) -> dict[str, Slot]:
        names = iter(self._inputs)
        arguments = map_tensors(lambda *_: values[next(names)], self._arguments)
        args, kwargs = arguments
        if self._for_training and not self.model.training:  # With its labels it would return only its cost.
            named = self._subject.named(arguments)
            args, kwargs = (), {name: named[name] for name in named if name not in self._for_training}
        return output_slots(self._subject.plan, self._subject.call(*args, **kwargs))

    def _warm_up(self) -> None:
        """Make the first pass, which builds lazy modules, freezes batch norms, and finds missing types."""
        inner: dict[int, Slot] = {}
        values = {name: tensor.clone() for name, tensor in self.values.items()}
        with freezing(self.batch_norms), ExitStack() as hooks:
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


def verifiable(model: nn.Module) -> nn.Module:
    """Return the module to run the checks on, or raise if there is none."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")
    if any("_is_fsdp_managed_module" in vars(module) for module in model.modules()):
        raise ValueError(
            "each pass of a sharded model needs all ranks in step: verify it before you shard it"
        )
    return unwrapped(model)


@contextmanager
def controlled(model: nn.Module, seed: int) -> Iterator[None]:
    """Run the block seeded, uncompiled and able to take gradients, and undo what it does to the model."""
    recording = torch.is_grad_enabled()
    # Around the block, autocast would keep its casts of the weights from one pass to the next.
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(recording), isolated(model, seed):
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)
