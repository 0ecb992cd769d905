"""The rule "not optimised": a parameter that gets a gradient, and that nothing updates."""

import gc
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from neuraltypes.watching.called_modules import Owner
from neuraltypes.watching.measuring import fingerprints, parameters_of, storage_of
from neuraltypes.watching.step_record import StepRecord
from neuraltypes.watching.suspects import Cause, Suspect, suspect

_LEFT_OUT = Cause(
    "they are in no optimizer",
    "give them to the optimizer, and build it after the model's last change; "
    "if they are meant to be frozen, set requires_grad=False",
)
_MADE_ANEW = Cause("their module is made anew in each forward pass", "make the module once, in __init__")
_NEVER_STEPS = Cause(
    "their optimizer clears their gradients and never steps", "call optimizer.step() after backward()"
)


@dataclass(slots=True)
class _Case:
    storage: weakref.ref[UntypedStorage]
    """Tells the parameter from a later one with the same `id`."""
    suspect: Suspect
    model: str
    fingerprint: float
    is_unregistered: bool
    steps: int = 1


class UnoptimisedParameters:
    """Keeps the parameters that get gradients, are in no optimizer that has stepped, and do not change."""

    def __init__(self) -> None:
        self.held: set[int] = set()
        """The `id` of each parameter of the optimizers that have stepped."""
        self._cases: dict[int, _Case] = {}
        self._short_lived: dict[Suspect, int] = {}
        self._updated_by_hand: set[str] = set()
        """The models in which a parameter has changed that is in no optimizer."""
        self._copies_gradients = self._trains_a_model = self._trains_inputs = self._has_searched = False
        self._idle = weakref.WeakKeyDictionary[Optimizer, dict[int, float]]()
        self._idle_suspects: dict[int, tuple[Suspect, int]] = {}

    def hold(self, optimizer: Optimizer) -> None:
        for parameter in parameters_of(optimizer):
            self.held.add(id(parameter))
            self._cases.pop(id(parameter), None)
            self._idle_suspects.pop(id(parameter), None)

    def applying(
        self, optimizer: Optimizer, step: StepRecord, owners: Mapping[int, Owner], location: str | None
    ) -> None:
        """Look at the gradients that the step has left outside `optimizer`."""
        self.hold(optimizer)
        if not step.backward_passes:
            return
        for parameter in parameters_of(optimizer):
            if id(parameter) in owners:
                self._trains_a_model = True
            elif parameter.grad is not None:
                # With master weights or flat shards, the optimizer's tensors are in no graph.
                self._copies_gradients |= id(parameter) not in step.reached
                self._trains_inputs = True
        strays = [each for each in step.with_gradients(owners) if id(each) not in self.held]
        marks = fingerprints(strays)
        for parameter in strays:
            if id(parameter) in marks and parameter.requires_grad:
                self._accuse(parameter, marks[id(parameter)], owners.get(id(parameter)), step, location)
        self._accuse_short_lived(step)

    def _accuse(
        self, parameter: Tensor, mark: float, owner: Owner | None, step: StepRecord, location: str | None
    ) -> None:
        case = self._cases.get(id(parameter))
        if case and case.storage() is storage_of(parameter):
            case.steps += 1
            if case.fingerprint != mark:
                self._updated_by_hand.add(case.model)
            return
        cause = _LEFT_OUT
        if owner and not owner.module.training:  # A teacher, or the network of a perceptual loss.
            return
        if owner and owner.holder:
            call = step.modules.call_of(owner.module)
            kind = "Dict" if "dict" in owner.holder.lower() else "List"
            location = (call and call.location) or location
            why = f"they are kept in a plain {owner.holder}, which parameters() and state_dict() miss"
            cause = Cause(why, f"use nn.Module{kind} for layers, and nn.Parameter{kind} for parameters")
        accused, model = suspect(parameter, owner, location, cause), owner.model if owner else ""
        self._cases[id(parameter)] = _Case(
            weakref.ref(storage_of(parameter)), accused, model, mark, cause is not _LEFT_OUT
        )
        self._has_searched = False

    def _accuse_short_lived(self, step: StepRecord) -> None:
        for call in step.modules.calls.values():
            is_inside_model = call.caller is not None and call.caller() is not None
            if call.module() is None and is_inside_model and call.count == step.backward_passes == 1:
                for name, key in call.parameters.items():
                    if key in step.reached and key not in self.held:
                        accused = Suspect(name, call.kind, call.location, _MADE_ANEW)
                        self._short_lived[accused] = self._short_lived.get(accused, 0) + 1

    def search_optimizers(self) -> None:
        """Acquit the parameters of optimizers that have yet to step. This reads the whole heap."""
        if not self._has_searched and any(self._standing()):
            self._has_searched = True
            classes = _classes_below(Optimizer)
            for each in gc.get_objects():
                if type(each) in classes and "param_groups" in vars(each):
                    for parameter in parameters_of(each):
                        self._cases.pop(id(parameter), None)
                        self.held.add(id(parameter))

    def clearing(self, optimizer: Optimizer, owners: Mapping[int, Owner], location: str | None) -> None:
        """Take note that an optimizer which has never stepped throws gradients away."""
        parameters = [each for each in parameters_of(optimizer) if each.grad is not None]
        marks = fingerprints(parameters)
        if not marks:
            return
        unchanged = self._idle.setdefault(optimizer, marks) == marks
        for parameter in parameters:
            count = self._idle_suspects.pop(id(parameter), (None, 0))[1]
            if unchanged:
                accused = suspect(parameter, owners.get(id(parameter)), location, _NEVER_STEPS)
                self._idle_suspects[id(parameter)] = accused, count + 1

    def _standing(self) -> Iterator[_Case]:
        is_fixed_function = self._trains_inputs and not self._trains_a_model
        for case in self._cases.values():
            is_excused = is_fixed_function or (self._copies_gradients and not case.is_unregistered)
            if case.steps >= 2 and not is_excused and case.model not in self._updated_by_hand:
                yield case

    def suspects(self, all_of_them: bool) -> Iterator[Suspect]:
        """Yield those that stand: all, or only those that no later optimizer could be meant for."""
        yield from (case.suspect for case in self._standing() if all_of_them or case.is_unregistered)
        yield from (accused for accused, steps in self._short_lived.items() if steps >= 2)
        if all_of_them:
            yield from (accused for accused, clearings in self._idle_suspects.values() if clearings >= 2)


def _classes_below(base: type) -> set[type]:
    return {base}.union(*map(_classes_below, base.__subclasses__()))
