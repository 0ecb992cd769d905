"""Each trainable parameter must get a gradient."""

import itertools
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from neuraltypes.verification.blame import Call, watching
from neuraltypes.verification.gradients import (
    Summary,
    backward_pass,
    first_backward_pass,
    holds_numbers,
    trainable,
)
from neuraltypes.verification.report import Result, Witness, listing
from neuraltypes.verification.specimen import Refused, Specimen, Values
from neuraltypes.verification.variation import starting_values, varied
from neuraltypes.verification.zero_weights import give_values, is_nearly_zero

_PATIENCE = 4
"""How many passes in a row may find no more live parameters."""


def dead_parameters(specimen: Specimen) -> Result:
    parameters = {name: tensor for name, tensor in trainable(specimen).items() if _has_elements(tensor)}
    if not parameters:
        return Result("skipped", "the model has no trainable parameters")
    if not any(holds_numbers(slot.tensor) for slot in specimen.outputs.values()):
        return Result("skipped", "no output is a floating-point tensor, so none has a gradient")
    try:
        reached, live, _ = first_backward_pass(specimen)
    except Refused as refusal:
        if isinstance(refusal.__cause__, torch.OutOfMemoryError):
            return Result("skipped", str(refusal))
        return Result("failed", f"there are no gradients at all, because {refusal}", Witness(module=""))

    # One pass proves a parameter live, but not dead: its branch may be for training only, or for other
    # inputs, or behind dropout or a weight that starts at zero.
    failures, attempt = 0, 0
    while not parameters.keys() <= live and failures < _PATIENCE:
        attempt += 1
        found = _try_again(specimen, parameters, live, attempt)
        failures = 0 if found.nonzero else failures + 1
        reached, live = reached | found.reached, live | found.nonzero
    if parameters.keys() <= live:
        return Result("passed", f"all {len(parameters)} trainable tensors get a gradient")
    return _failure(specimen, [name for name in parameters if name not in live], reached)


def _has_elements(parameter: Tensor) -> bool:
    return torch.nn.parameter.is_lazy(parameter) or parameter.numel() > 0


def _try_again(specimen: Specimen, parameters: Values, live: frozenset[str], attempt: int) -> Summary:
    def prepare() -> None:
        specimen.set_training(attempt % _PATIENCE != 2)
        generator = torch.Generator().manual_seed(specimen.seed)
        for name, parameter in parameters.items():
            if name in live and is_nearly_zero(parameter):  # The first step of training would move it.
                give_values(parameter, generator)

    waiting = {name: parameter for name, parameter in parameters.items() if name not in live}
    with specimen.altered(prepare):
        for values in _other_inputs(specimen, attempt):
            with suppress(Refused):
                return backward_pass(specimen, values, waiting, attempt)
    return Summary()


def _other_inputs(specimen: Specimen, attempt: int) -> Iterator[Values]:
    values = dict(starting_values(specimen))
    if attempt > 1:
        yield values | {
            name: varied(values[name], layout, (*layout.batch, *layout.time), specimen.seed + attempt)
            for name, layout in specimen.inputs.items()
            if layout.role == "data" and layout.batch
        }
    yield values


def _failure(specimen: Specimen, dead: list[str], reached: frozenset[str]) -> Result:
    lines = [
        f"{what}: {listing(names)}"
        for what, names in (
            ("no gradient", [name for name in dead if name not in reached]),
            ("only zeros", [name for name in dead if name in reached]),
        )
        if names
    ]
    owner = dead[0].rpartition(".")[0]
    with watching(specimen.model, lambda _: False) as call:
        specimen.run(specimen.values)
    module = specimen.model.get_submodule(owner)
    called = any(found.module is module for found in _calls(call))
    is_unused = not called and type(module).forward is not torch.nn.Module.forward
    lines.append(f"first at fault: {Call(owner, module)}{', which is never called' if is_unused else ''}")
    return Result("failed", "\n".join(lines), Witness(parameters=tuple(dead), module=owner))


def _calls(call: Call) -> Iterator[Call]:
    return itertools.chain([call], *map(_calls, call.children))
