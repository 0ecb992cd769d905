"""Each trainable parameter must get a gradient."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from neuraltypes.running.text import listing
from neuraltypes.verification.blame import Call, Crossing, watching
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
"""How many passes in a row may find no more live parameters."""


def dead_parameters(runner: Runner) -> Result:
    parameters = {name: tensor for name, tensor in trainable(runner).items() if _has_elements(tensor)}
    if not parameters:
        return Result("skipped", "the model has no trainable parameters")
    if any(not is_lazy(tensor) and tensor.is_inference() for tensor in parameters.values()):
        return Result("skipped", "the parameters were made in inference mode, so they get no gradients")
    if not any(holds_numbers(slot.tensor) for slot in runner.outputs.values()):
        return Result("skipped", "no output is a floating-point tensor, so none has a gradient")
    try:
        reached, live, _ = first_backward_pass(runner)
    except Refused as refusal:
        if isinstance(refusal.__cause__, torch.OutOfMemoryError):
            return Result("skipped", str(refusal))
        return Result("failed", f"there are no gradients at all, because {refusal}", Witness(module=""))

    # One pass proves a parameter live, but not dead: its branch may be for training only, or for other
    # inputs, or behind dropout or a weight that starts at zero.
    failures, attempt = 0, 0
    while not parameters.keys() <= live and failures < _PATIENCE:
        attempt += 1
        found = _try_again(runner, parameters, live, attempt)
        failures = 0 if found.nonzero else failures + 1
        reached, live = reached | found.reached, live | found.nonzero
    if parameters.keys() <= live:
        return Result("passed", f"all {len(parameters)} trainable tensors get a gradient")
    return _failure(runner, [name for name in parameters if name not in live], reached)


def _has_elements(parameter: Tensor) -> bool:
    return is_lazy(parameter) or parameter.numel() > 0


def _try_again(runner: Runner, parameters: Values, live: frozenset[str], attempt: int) -> Summary:
    def prepare() -> None:
        runner.set_training(attempt % _PATIENCE != 2)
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
            name: varied(values[name], layout, (*layout.batch, *layout.time), runner.seed + attempt)
            for name, layout in runner.inputs.items()
            if layout.role == "data" and layout.batch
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

    with watching(runner.model, listen):
        backward_pass(runner, runner.values, trainable(runner))
    with torch.enable_grad(), watching(runner.model, is_starved) as root:
        runner.run(runner.values)

    own = Call(owner, runner.model.get_submodule(owner))
    calls = list(itertools.dropwhile(lambda call: call.module is not own.module, _as_they_return(root)))
    if not calls and type(own.module).forward is not torch.nn.Module.forward:
        return owner, f"{own}, which is never called"
    for call in calls if calls and calls[0].bad_outputs else ():
        if not call.bad_outputs and (call.bad_inputs or any(child.bad_outputs for child in call.children)):
            return call.name, f"{call}, where the gradient stops"
    return owner, str(own)


def _as_they_return(call: Call) -> Iterator[Call]:
    return itertools.chain(*map(_as_they_return, call.children), [call])
