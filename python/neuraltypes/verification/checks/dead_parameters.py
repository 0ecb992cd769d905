"""Each trainable parameter must get a gradient."""

import inspect
import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuraltypes.running.random_state import RandomState
from neuraltypes.running.roles import is_bookkeeping
from neuraltypes.running.subject import names_in
from neuraltypes.running.text import listing
from neuraltypes.signatures import signature_of
from neuraltypes.verification.blame import Call, Crossing, calls_in_progress, judging_calls
from neuraltypes.verification.dependence import reveal_dependences
from neuraltypes.verification.gradients import (
    Summary,
    backward_pass,
    first_backward_pass,
    holds_numbers,
    trainable,
)
from neuraltypes.verification.perturbation import give_values, is_nearly_zero, starting_values, varied
from neuraltypes.verification.report import Result, Witness
from neuraltypes.verification.runner import Refused, Runner, Values

_PATIENCE = 4
"""After this many passes in a row that find no further gradient, the remaining parameters are dead."""
_TURNS = 8
"""How many consecutive passes are made, in case a model uses other layers in each."""


def dead_parameters(runner: Runner) -> Result:
    parameters = {name: tensor for name, tensor in trainable(runner).items() if _has_elements(tensor)}
    if not parameters:
        return Result("skipped", "the model has no trainable parameters")
    if any(not is_lazy(tensor) and tensor.is_inference() for tensor in parameters.values()):
        return Result("skipped", "the parameters were made in inference mode, so they get no gradients")
    if not any(holds_numbers(slot.tensor) for slot in runner.outputs.values()):
        return Result("skipped", "no output is a floating-point tensor, so none has a gradient")
    notes = []
    if (losses := runner.losses(runner.outputs)) and len(losses) < len(runner.outputs):
        notes.append(f"only the gradient of {listing([*losses])} counts, which was taken for the loss")
    with ExitStack() as mode:
        if not runner.model.training:
            mode.enter_context(runner.altered(partial(runner.set_training, True)))
        try:
            reached, live, _ = _first_pass(runner, parameters)
        except Refused as refusal:
            if isinstance(refusal.__cause__, torch.OutOfMemoryError):
                return Result("skipped", str(refusal))
            if runner.runs(runner.values):
                return Result(
                    "failed", f"there are no gradients at all, because {refusal}", Witness(module="")
                )
            mode.close()
            notes.append(f"it was judged in evaluation mode, because in training {refusal}")
            reached, live, _ = first_backward_pass(runner)
        return _verdict(runner, parameters, Summary(reached, live), notes)


def _first_pass(runner: Runner, parameters: Values) -> Summary:
    """`finite` makes the same pass, if the model came in training mode."""
    if runner.came_in_training:
        return first_backward_pass(runner)
    return backward_pass(runner, runner.values, parameters)


def _verdict(runner: Runner, parameters: Values, first: Summary, notes: list[str]) -> Result:
    reached, live, _ = first
    waiting = [name for name in parameters if name not in live]
    aside = {name for name in waiting if runner.options.accepts("dead_parameters", name)}
    called = _called_modules(runner) if waiting else set()
    if waiting and (unneeded := _unneeded(runner, [n for n in waiting if n not in reached], called, notes)):
        aside |= unneeded

    # One pass proves a parameter live, but not dead: its branch may be for other inputs, or behind dropout
    # or a weight that starts at zero.
    failures, attempt = 0, 0
    while not parameters.keys() <= live | aside and failures < _PATIENCE:
        attempt += 1
        found = _try_again(runner, parameters, live, attempt)
        failures = 0 if found.nonzero else failures + 1
        reached, live = reached | found.reached, live | found.nonzero
    dead = [name for name in parameters if name not in live | aside]
    if dead and runner.model.training and (evaluated := _live_in_evaluation(runner, parameters, dead)):
        # Layer drop may have skipped a module, or zeroed its branch, in every pass so far.
        skipped = {name for name in evaluated if name.rpartition(".")[0] not in called}
        if _draws_beside_dropout(runner):
            dead = [name for name in dead if name not in skipped | (evaluated & reached)]
        elif skipped:
            in_turn = _called_modules(runner, _TURNS)
            dead = [name for name in dead if name not in skipped or name.rpartition(".")[0] not in in_turn]
        if evaluated.intersection(dead):
            notes.append(
                f"in evaluation mode there is a gradient for {listing([n for n in dead if n in evaluated])}"
            )
    if dead:
        return replace(_failure(runner, dead, reached), notes=tuple(notes))
    count = len(parameters) - len(aside - live)
    if not count:
        return Result("skipped", "every trainable tensor was set aside", notes=tuple(notes))
    return Result("passed", f"all {count} trainable tensors get a gradient", notes=tuple(notes))


def _live_in_evaluation(runner: Runner, parameters: Values, dead: list[str]) -> frozenset[str]:
    with suppress(Refused), runner.altered(partial(runner.set_training, False)):
        return backward_pass(runner, starting_values(runner), {n: parameters[n] for n in dead}).nonzero
    return frozenset()


def _draws_beside_dropout(runner: Runner) -> bool:
    with runner.altered(partial(reveal_dependences, runner)), runner.afresh():
        randomness = RandomState()
        runner.forward(runner.values)
        return RandomState() != randomness


def _called_modules(runner: Runner, passes: int = 1) -> set[str]:
    with runner.afresh(), calls_in_progress(runner.model) as stack:
        for _ in range(passes):
            runner.forward(runner.values)
    return {call.name for call in _in_return_order(stack[0])}


def _unneeded(runner: Runner, names: list[str], called: set[str], notes: list[str]) -> set[str]:
    """Return the parameters that this call need not use, such as a vision tower's when there is no image."""
    subject = runner.subject
    omitted = [name for name in runner.omitted if not is_bookkeeping(name)]
    is_whole = subject.call is runner.model or subject.function == getattr(runner.model, "forward", None)
    parts: dict[str, list[str]] = {}
    wanted: dict[str, None] = {}
    for name in names:
        part = _idle_part(name, called)
        # A container such as `nn.ModuleList` is not called itself, so its owner's code names it.
        owner = next(path for path in reversed(["", *_prefixes(part)[:-1]]) if path in called)
        module, attribute = (
            runner.model.get_submodule(owner),
            part.removeprefix(owner).lstrip(".").split(".")[0],
        )
        if not is_whole and (part != name or not owner):
            parts.setdefault(part, []).append(name)
        elif attribute in _names_used_by(type(module)) and (arguments := _taken_by(module, omitted)):
            parts.setdefault(part, []).append(name)
            wanted |= dict.fromkeys(arguments)
    if parts:
        why = (
            f"may need {listing([*wanted])}, which was not passed"
            if wanted
            else f"{subject.name} does not use"
        )
        notes.append(f"{listing([*parts])} was set aside, which {why}")
    return {name for each in parts.values() for name in each}


def _prefixes(name: str) -> list[str]:
    return list(itertools.accumulate(name.split("."), "{}.{}".format))


def _idle_part(parameter: str, called: set[str]) -> str:
    """Return the largest module around a parameter in which nothing ran, or else the parameter itself."""
    busy = {prefix for name in called for prefix in _prefixes(name)}
    return next(prefix for prefix in _prefixes(parameter) if prefix not in busy)


def _names_used_by(cls: type) -> set[str]:
    """Return the attributes that the methods of a module mention, other than those that build it."""
    return {
        name
        for base in cls.__mro__
        for method, function in vars(base).items()
        if inspect.isfunction(function) and not re.search("init|reset", method)
        for name in names_in(inspect.unwrap(function).__code__)
    }


def _taken_by(module: nn.Module, omitted: list[str]) -> list[str]:
    """Return the omitted arguments that a module's `forward` takes too."""
    return [name for name in omitted if name in signature_of(module.forward).parameters]


def _has_elements(parameter: Tensor) -> bool:
    return is_lazy(parameter) or parameter.numel() > 0


def _try_again(runner: Runner, parameters: Values, live: frozenset[str], attempt: int) -> Summary:
    def prepare() -> None:
        generator = torch.Generator().manual_seed(runner.seed)
        for name, parameter in parameters.items():
            if name in live and is_nearly_zero(parameter):  # The first step of training would move it.
                give_values(parameter, generator)

    waiting = {name: parameter for name, parameter in parameters.items() if name not in live}
    with runner.altered(prepare):
        for values in _other_inputs(runner, attempt):
            with suppress(Refused):
                return backward_pass(runner, values, waiting, attempt)
    return Summary()


def _other_inputs(runner: Runner, attempt: int) -> Iterator[Values]:
    values = dict(starting_values(runner))
    if attempt > 1:
        yield values | {
            name: varied(runner, values[name], layout, (*layout.batch, *layout.time), runner.seed + attempt)
            for name, layout in runner.inputs.items()
            if layout.is_content and layout.batch
        }
    yield values


def _failure(runner: Runner, dead: list[str], reached: frozenset[str]) -> Result:
    lines = [
        f"{what}: {listing(names)}"
        for what, names in (
            ("no gradient", [name for name in dead if name not in reached]),
            ("only zeros", [name for name in dead if name in reached]),
        )
        if names
    ]
    module, where = _blame(runner, dead[0].rpartition(".")[0])
    witness = Witness(parameters=tuple(dead), module=module)
    return Result("failed", "\n".join([*lines, f"first at fault: {where}"]), witness)


def _blame(runner: Runner, owner: str) -> tuple[str, str]:
    """Follow the outputs of a dead parameter's module to the call in which they are lost."""
    fed: set[object] = set()

    def listen(crossing: Crossing) -> bool:
        if crossing.tensor.grad_fn is not None:
            crossing.tensor.register_hook(  # type: ignore[no-untyped-call]
                lambda grad: None if grad is None or not grad.any() else fed.add(crossing.key)
            )
        return False

    def is_starved(crossing: Crossing) -> bool:
        return crossing.tensor.grad_fn is not None and crossing.key not in fed

    with judging_calls(runner.model, listen):
        backward_pass(runner, runner.values, trainable(runner))
    with torch.enable_grad(), judging_calls(runner.model, is_starved) as root:
        runner.run(runner.values)

    own = Call(owner, runner.model.get_submodule(owner))
    calls = list(itertools.dropwhile(lambda call: call.module is not own.module, _in_return_order(root)))
    if not calls and type(own.module).forward is not torch.nn.Module.forward:
        return owner, f"{own}, which is never called"
    for call in calls if calls and calls[0].bad_outputs else ():
        if not call.bad_outputs and (call.bad_inputs or any(child.bad_outputs for child in call.children)):
            return call.name, f"{call}, where the gradient stops"
    return owner, str(own)


def _in_return_order(call: Call) -> Iterator[Call]:
    return itertools.chain(*map(_in_return_order, call.children), [call])
