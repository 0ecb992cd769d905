"""A model made ready for experiments: the same inputs give the same outputs, pass after pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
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
from neuraltypes.running.nests import map_tensors, tensors_in
from neuraltypes.running.random_state import seed_everything
from neuraltypes.running.roles import CACHES, cache_in, own_name, special_tokens
from neuraltypes.running.state_copy import copied_state
from neuraltypes.running.subject import Subject, root_of, subject_of
from neuraltypes.running.tensor_layouts import Layout, Slot, find_batch, input_slots, lay_out, output_slots
from neuraltypes.running.text import headline
from neuraltypes.running.time_axes import TimeAxes
from neuraltypes.types.elements import LossType
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.verification.batch_norm import freezing, is_batch_norm, mixing_batch_norms
from neuraltypes.verification.loss_only import StandIns

Values = Mapping[str, Tensor]
"""A tensor for each input, or for each output, by name."""
Shapes = Mapping[str, torch.Size]


class Refused(Exception):
    """A pass failed, or two passes could not be compared. The message says why."""


@dataclass(frozen=True)
class Options:
    """The arguments of `verify` that the checks need."""

    generated: bool = False
    """Whether the inputs were made up."""
    cache: str | Callable[..., Any] | None = None
    accept: tuple[str, ...] = ()
    used: set[str] = field(default_factory=set)
    """The entries of `accept` that have matched."""

    def accepts(self, check: str, name: str) -> bool:
        """Tell whether `accept` covers a parameter, a module or an output, in one check."""

        def covers(entry: str) -> bool:
            pattern = entry.removeprefix(f"{check}:").replace("[", "[[]")
            return entry == check or any(fnmatchcase(name, pattern + rest) for rest in ("", ".*", "[[]*"))

        entries = set(filter(covers, self.accept))
        self.used.update(entries)
        return bool(entries)


class Runner:
    """The model under test, and the call that runs it. It changes the model, so use it inside `isolated`."""

    def __init__(
        self,
        subject: Subject,
        arguments: Arguments,
        seed: int = 0,
        options: Options | None = None,
        model: nn.Module | None = None,
    ) -> None:
        self.model, self.seed, self.options = (
            root_of(subject.call) if model is None else model,
            seed,
            options or Options(),
        )
        # In the order of the signature, since the first input is the one that surely has a batch.
        order = [name for name in subject.parameters if name in arguments.kwargs]
        self._arguments = Arguments(arguments.args, dict.fromkeys(order) | arguments.kwargs)
        self.subject, self._inputs = subject, input_slots(subject, self._arguments)
        self.came_in_training = self.model.training
        is_training = subject.call is self.model and self.model.training
        self._for_training = training_only_inputs(self.model) if is_training else ()
        self._output_types: dict[str, NeuralType] = {}
        self._stand_ins: StandIns | None = None
        self._shapes: dict[object, Shapes] = {}
        self.values: Values = {name: slot.tensor for name, slot in self._inputs.items()}
        self.batch_norms = mixing_batch_norms(self.model)
        self.registered = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        """The parameters that the model had before its first pass."""
        self.left_out: set[str] = set()
        """The outputs that the running check must not judge."""
        self._objects = arguments.objects
        with explaining_misfit(subject.function, arguments), copied_state(*self._objects):
            self._warm_up()
        self.batch = find_batch(self._inputs)
        self.declared = self.inputs = lay_out(self._inputs, self.batch, "input")
        self._find_shared_inputs()
        self.inputs = self._time_axes().guess()

    @cached_property
    def sequences(self) -> dict[str, Layout]:
        """`inputs`, for a check that was told that there is a time axis."""
        return self._time_axes().guess(insist=True)

    def _time_axes(self) -> TimeAxes:
        return TimeAxes(self.inputs, self.values, self.runs, "decoder_input_ids" in self.subject.parameters)

    @cached_property
    def special_tokens(self) -> dict[str, set[int]]:
        """The model's special token ids, by kinds such as `pad`."""
        modules = list(self.model.modules())
        tables = [module for module in modules if isinstance(module, nn.Embedding)]
        pad = {table.padding_idx for table in tables[:1] if table.padding_idx is not None}
        found = special_tokens(
            {id(c): c for m in modules if (c := vars(m).get("config")) is not None}.values()
        )
        return found | {"pad": found.get("pad") or pad}

    def filler(self, port: Layout, tensor: Tensor, valid: Tensor) -> int | None:
        """Return the padding token of a port or the ignored value of labels, or `None` if it is unknown."""
        steps = port.by_step(tensor)
        if len(used := torch.unique(steps[~valid])) == 1 and (
            port.role == "ids" or (~valid).sum() > 1 or used < 0
        ):
            return int(used)
        if port.role == "labels":
            return int(steps.min()) if steps.min() < 0 else None
        return None if len(used) else min(self.special_tokens["pad"], default=None)

    @property
    def omitted(self) -> list[str]:
        """The optional arguments that the call leaves at `None`."""
        given = self.subject.named(self._arguments)
        optional = [name for name, part in self.subject.parameters.items() if part.default is None]
        return [name for name in optional if given.get(name) is None]

    @property
    def has_opaque_inputs(self) -> bool:
        """Whether some input may hold a part for each sample along an axis that is not known."""
        size = self.batch.size if self.batch else 1
        return any(
            name not in self.inputs or (slot.type is None and not self.inputs[name].batch)
            for name, slot in self._inputs.items()
            if name not in self.inputs or any(length % size == 0 for length in slot.tensor.shape)
        )

    def losses(self, outputs: Mapping[str, Slot]) -> dict[str, Slot]:
        """Return the outputs that are declared as losses, or the `loss` of a model that is given labels."""
        types = {name: slot.type or self._output_types.get(name) for name, slot in outputs.items()}
        names = [name for name, type in types.items() if type and isinstance(type.elements_type, LossType)]
        if not names and any(layout.role == "labels" for layout in self.inputs.values()):
            names = [name for name in outputs if own_name(name) == "loss"]
        return {name: outputs[name] for name in names}

    @cached_property
    def outputs(self) -> dict[str, Slot]:
        """The outputs for the given inputs."""
        return self.run(self.values)

    def run(self, values: Values) -> dict[str, Slot]:
        """Return the outputs for `values`, without their history."""
        with self.running(values) as outputs:
            return {name: s._replace(tensor=s.tensor.detach().clone()) for name, s in outputs.items()}

    def runs(self, values: Values) -> bool:
        """Tell whether the model takes `values`."""
        try:
            with self.running(values):
                return True
        except Refused:
            return False

    @contextmanager
    def running(self, values: Values, attempt: int = 0) -> Iterator[dict[str, Slot]]:
        """Give the outputs for `values`, and put the model back afterwards. Each `attempt` has its own seed.

        What the model raises, also in a backward pass inside the block, comes as `Refused`.
        """
        with self.afresh(attempt):
            yield self.forward(values)

    @contextmanager
    def afresh(self, attempt: int = 0) -> Iterator[None]:
        """Run the block as one pass: seeded, on a copy of the model's state, and with errors as `Refused`."""
        seed_everything(self.seed + attempt)
        try:
            with copied_state(self.model, self.subject.instance, *self._objects):
                yield
        except Refused:
            raise
        except Exception as error:
            raise Refused(f"the model raised {headline(error)}") from error

    @contextmanager
    def standing_in(self, stand_ins: StandIns) -> Iterator[None]:
        """Give the passes inside the block other outputs, for a model that returns only its loss."""
        vars(self).pop("_grown", None)
        self._stand_ins = stand_ins
        try:
            yield
        finally:
            self._stand_ins = None
            vars(self).pop("_grown", None)

    def judged(self, outputs: Mapping[str, Slot]) -> dict[str, Layout]:
        """Return the outputs to judge: those that the model declares, or else all. Nothing is run."""
        if self.subject.plan and self.subject.plan.unpack and any(slot.type for slot in outputs.values()):
            outputs = {name: slot for name, slot in outputs.items() if slot.type}
        outputs = {name: slot for name, slot in outputs.items() if name not in self.left_out}
        typed = {n: s._replace(type=s.type or self._output_types.get(n)) for n, s in outputs.items()}
        return lay_out(typed, self.batch, "output")

    def layouts(self, outputs: Mapping[str, Slot]) -> dict[str, Layout]:
        """Return `judged`, and ask the model about each batch axis that is in doubt."""
        layouts = self.judged(outputs)
        for name, layout in layouts.items():
            # Another axis may have the size of the batch by chance. The real one grows with it, and a
            # similarity of each sample with each has two.
            if layout.batch_is_guessed and (len(layouts), layout.batch) != (1, (0,)):
                shape = self._grown.get(name, ())
                if len(shape) == len(layout.shape):
                    grown = tuple(axis for axis in layout.batch if shape[axis] == layout.shape[axis] + 1)
                    layouts[name] = replace(layout, batch=grown)
                elif layout.batch[0] == 0 and self.batch and self.batch.assumed:
                    layouts[name] = replace(layout, batch=(0,))
        return layouts

    @cached_property
    def _grown(self) -> Shapes:
        return self._with_one_more_sample() or {}

    def _with_one_more_sample(self) -> Shapes | None:
        if not self.batch or not self.batch.size:
            return None
        return self.shapes(self.values, [0, *range(self.batch.size)])  # Sorted lengths stay sorted.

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
        values = with_samples(self.inputs, values, samples)
        sizes = tuple(values[name].shape for name in self.inputs)
        padding = [values[name].tolist() for name, layout in self.inputs.items() if layout.tells_padding]
        key = self.model.training, self._stand_ins, tuple(samples), sizes, str(padding)
        if key not in self._shapes:  # Several checks ask the same question.
            try:
                with self.running(values) as outputs:
                    tensors = {name: slot.tensor for name, slot in outputs.items()}
            except Refused:
                return None
            self._shapes[key] = {name: t.shape for name, t in tensors.items() if not t.is_nested}
        return self._shapes[key]

    @contextmanager
    def altered(self, alter: Callable[[], object]) -> Iterator[None]:
        """Call `alter`, which may change the model, and undo its changes after the block."""
        weights = [(weight, weight.data) for weight in self.model.parameters()]
        try:
            with copied_state(self.model, self.subject.instance):
                alter()
                yield
        finally:
            for weight, data in weights:
                weight.data = data

    def set_training(self, training: bool) -> None:
        """Set the mode of all but the batch norms, without `train()`, in which some modules merge weights."""
        for module in self.model.modules():
            module.training = training and not is_batch_norm(module)

    def arguments(self, values: Values) -> Arguments:
        """Return the call's arguments, with copies of `values` for its tensors."""
        return self._filled({name: tensor.clone() for name, tensor in values.items()})

    def _filled(self, values: Values) -> Arguments:
        names = iter(self._inputs)
        arguments: Arguments = map_tensors(lambda *_: values[next(names)], self._arguments)
        if self._for_training and not self.model.training:  # With its labels it would return only its cost.
            named = self.subject.named(arguments)
            return Arguments((), {name: named[name] for name in named if name not in self._for_training})
        return arguments

    def forward(self, values: Values) -> dict[str, Slot]:
        """Call the model on copies of `values`. Use this inside `afresh`."""
        values = {name: tensor.clone() for name, tensor in values.items()}
        return self._call(values) if self._stand_ins is None else self._stand_ins(self._call, values)

    def _call(self, values: Values) -> dict[str, Slot]:
        args, kwargs = self._filled(values)
        return self.slots(self.subject.call(*args, **kwargs))

    def slots(self, result: Any) -> dict[str, Slot]:
        """Return the tensors of a result by name. Those of a cache have no axes that could be judged."""
        slots = output_slots(self.subject.plan, result)
        if (argument := self.cache_argument) is None:
            return slots
        cached = {id(tensor) for _, tensor in tensors_in(cache_in(result, argument))}
        return {
            name: slot._replace(internal=True) if at and id(slot.tensor) in cached and not slot.type else slot
            for at, (name, slot) in enumerate(slots.items())
        }

    @property
    def cache_argument(self) -> str | None:
        """The argument that takes a cache or a streaming state."""
        if isinstance(self.options.cache, str):
            return self.options.cache
        parts = (self.subject.parameters.get(name) for name in CACHES)
        return next((part.name for part in parts if part and not isinstance(part.default, bool)), None)

    def _warm_up(self) -> None:
        """Make the first pass, which builds lazy modules, freezes batch norms, and finds missing types."""
        inner: dict[int, Slot] = {}
        values = {name: tensor.clone() for name, tensor in self.values.items()}
        with freezing(self.batch_norms), ExitStack() as hooks:
            plan = self.subject.plan
            if not (plan and plan.outputs and all(slot.type for slot in self._inputs.values())):
                for module in self.model.modules():
                    if isinstance(module, Typing) or hasattr(getattr(type(module), "forward", None), SITE):
                        hooks.enter_context(module.register_forward_hook(_noting(inner), with_kwargs=True))
            seed_everything(self.seed)
            outputs = self._call(values)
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


def refuse_sharded(model: nn.Module) -> None:
    if any("_is_fsdp_managed_module" in vars(module) for module in model.modules()):
        raise ValueError(
            "each pass of a sharded model needs all ranks in step: verify it before you shard it"
        )


@contextmanager
def controlled(model: Callable[..., Any], seed: int) -> Iterator[None]:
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
