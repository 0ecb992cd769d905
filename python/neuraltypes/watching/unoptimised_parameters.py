"""The rule "not optimised": a parameter that gets a gradient, and that nothing updates."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from neuraltypes.watching.called_modules import Owner
from neuraltypes.watching.idle_optimizers import in_any_optimizer
from neuraltypes.watching.measuring import fingerprints, gradient_sizes, local_storage, parameters_of
from neuraltypes.watching.step_record import StepRecord
from neuraltypes.watching.suspects import Cause, Suspect, suspect

_LEFT_OUT = Cause(
    "they are in no optimizer",
    "give them to the optimizer, and build it after the model's last change; "
    "if they are meant to be frozen, set requires_grad=False",
)
_MADE_ANEW = Cause("their module is made anew in each forward pass", "make the module once, in __init__")
_PLAIN_TENSOR = Cause("they are plain tensors, which parameters() misses", "wrap them in nn.Parameter")
_REPLACED = Cause(
    "they have replaced the parameters that the optimizer holds",
    "change a parameter in place, under torch.no_grad(), and do not assign a new one",
)


@dataclass(slots=True)
class _Case:
    storage: weakref.ref[UntypedStorage]
    """Tells the parameter from a later one with the same `id`."""
    suspect: Suspect
    model: str
    fingerprint: float
    gradient_size: float | None
    steps: int

    @property
    def is_unregistered(self) -> bool:
        return self.suspect.cause not in (_LEFT_OUT, _REPLACED)


@dataclass(slots=True)
class _Slot:
    """A name in a module, whose parameter has been in an optimizer."""

    module: weakref.ref[nn.Module]
    occupant: int


class UnoptimisedParameters:
    """Tracks the parameters that get gradients, are in no optimizer that has stepped, and do not change."""

    def __init__(self) -> None:
        self.held: set[int] = set()
        """The `id` of each parameter of the optimizers that have stepped."""
        self.differentiates = False
        """Whether the program calls `autograd.grad`, whose inputs a model may keep as plain tensors."""
        self._cases: dict[int, _Case] = {}
        self._in_waiting: set[int] = set()
        """The `id` of each parameter that the last search found in an optimizer."""
        self._slots: dict[tuple[int, str], _Slot] = {}
        self._short_lived: dict[Suspect, int] = {}
        self._updated_by_hand: set[str] = set()
        """The models in which a parameter has changed that is in no optimizer."""
        self._copies_gradients = self._trains_a_model = self._trains_inputs = self._has_searched = False

    def hold(self, optimizer: Optimizer) -> None:
        for parameter in parameters_of(optimizer):
            self.held.add(id(parameter))
            self._cases.pop(id(parameter), None)

    def applying(
        self, optimizer: Optimizer, step: StepRecord, owners: Mapping[int, Owner], location: str | None
    ) -> None:
        """Record the parameters that have a gradient and are in no optimizer."""
        self.hold(optimizer)
        if not step.backward_passes:
            return
        for parameter in parameters_of(optimizer):
            if owner := owners.get(id(parameter)):
                self._trains_a_model = True
                self._slots[id(owner.module), owner.name] = _Slot(weakref.ref(owner.module), id(parameter))
            elif parameter.grad is not None:
                # With master weights or flat shards, the optimizer's tensors are in no graph.
                self._copies_gradients |= id(parameter) not in step.reached
                self._trains_inputs = True
        unoptimised = [each for each in step.with_gradients(owners) if id(each) not in self.held]
        trained = [owner for key, owner in owners.items() if key in self.held]
        # Evaluation mode marks a teacher or a perceptual loss, except in a model that is trained in it.
        uses_training_mode = any(owner.module.training for owner in trained)
        roots = set() if uses_training_mode else {id(owner.root) for owner in trained}
        marks, sizes = fingerprints(unoptimised), gradient_sizes(unoptimised)
        for parameter in unoptimised:
            owner, case = owners.get(key := id(parameter)), self._cases.get(key)
            is_teacher = owner and not owner.module.training and id(owner.root) not in roots
            if is_teacher or key not in marks or not parameter.requires_grad:
                continue
            if case and case.storage() is local_storage(parameter):
                # A gradient may be left over from an earlier stage. A shard's gradient comes from no graph.
                case.steps += key in step.reached or sizes.get(key) != case.gradient_size
                case.gradient_size = sizes.get(key)
                if case.fingerprint != marks[key]:
                    self._updated_by_hand.add(case.model)
            else:
                described, steps = self._explain(parameter, owner, step, location)
                storage, model = weakref.ref(local_storage(parameter)), owner.model if owner else ""
                self._cases[key] = _Case(storage, described, model, marks[key], sizes.get(key), steps)
                self._has_searched = False
        self._record_short_lived(step)

    def _explain(
        self, parameter: Tensor, owner: Owner | None, step: StepRecord, location: str | None
    ) -> tuple[Suspect, int]:
        """Return why a parameter is in no optimizer, and for how many steps that has been seen."""
        cause, steps = _LEFT_OUT, 1
        slot = self._slots.get((id(owner.module), owner.name)) if owner else None
        if owner and slot and slot.module() is owner.module:
            before = self._cases.pop(slot.occupant, None)
            cause, steps, slot.occupant = _REPLACED, before.steps + 1 if before else 1, id(parameter)
        elif not isinstance(parameter, nn.Parameter):
            cause = _PLAIN_TENSOR
        elif owner and owner.holder:
            call = step.modules.call_of(owner.module)
            kind = "Dict" if "dict" in owner.holder.lower() else "List"
            location = (call and call.location) or location
            why = f"they are kept in a plain {owner.holder}, which parameters() and state_dict() miss"
            cause = Cause(why, f"use nn.Module{kind} for layers, and nn.Parameter{kind} for parameters")
        return suspect(parameter, owner, location, cause), steps

    def _record_short_lived(self, step: StepRecord) -> None:
        for call in step.modules.calls.values():
            is_inside_model = call.caller is not None and call.caller() is not None
            if call.module() is None and is_inside_model and call.count == step.backward_passes == 1:
                for name, key in call.parameters.items():
                    if key in step.reached and key not in self.held:
                        described = Suspect(name, call.kind, call.location, _MADE_ANEW)
                        self._short_lived[described] = self._short_lived.get(described, 0) + 1

    def search_optimizers(self) -> None:
        """Find the optimizers that have not stepped yet, whose parameters are not to be reported."""
        if not self._has_searched and any(self._open_cases()):
            self._has_searched, self._in_waiting = True, in_any_optimizer()

    def _open_cases(self) -> Iterator[_Case]:
        is_fixed_function = self._trains_inputs and not self._trains_a_model
        for key, case in self._cases.items():
            if key in self._in_waiting or (self.differentiates and case.suspect.cause is _PLAIN_TENSOR):
                continue
            is_excused = is_fixed_function or (self._copies_gradients and not case.is_unregistered)
            if case.steps >= 2 and not is_excused and case.model not in self._updated_by_hand:
                yield case

    def suspects(self, all_of_them: bool) -> Iterator[Suspect]:
        """Yield the suspects: all of them, or only those that a later optimizer would miss too."""
        yield from (case.suspect for case in self._open_cases() if all_of_them or case.is_unregistered)
        yield from (described for described, steps in self._short_lived.items() if steps >= 2)
