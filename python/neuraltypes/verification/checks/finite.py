"""No output and no gradient may be NaN or infinite."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from neuraltypes.running.text import listing
from neuraltypes.verification.blame import (
    Call,
    Crossing,
    EachOperation,
    first_at_fault,
    judging_calls,
    nodes_behind,
)
from neuraltypes.verification.differences import first_place
from neuraltypes.verification.gradients import (
    backward_pass,
    first_backward_pass,
    gradients,
    holds_numbers,
    is_finite,
    trainable,
)
from neuraltypes.verification.report import Result, Witness, place
from neuraltypes.verification.runner import Refused, Runner, Values


def finite(runner: Runner) -> Result:
    numbers = {
        name: slot.tensor
        for name, slot in runner.outputs.items()
        if holds_numbers(slot.tensor) and name not in runner.left_out
    }
    if not numbers:
        return Result("skipped", "no output is a floating-point tensor")
    for name, tensor in numbers.items():
        if not is_finite(tensor) and not _is_only_masked(runner, tensor):
            return _bad_output(runner, name, tensor)
    values, leaves = dict(runner.values), trainable(runner)
    try:
        if leaves:
            found = first_backward_pass(runner)
        else:  # Such a module is trained through, so the gradients that matter are those of its inputs.
            data = [name for name, layout in runner.inputs.items() if layout.role == "data"]
            leaves = {
                name: values[name].detach().requires_grad_() for name in data if holds_numbers(values[name])
            }
            found = backward_pass(runner, values := values | leaves, leaves)
    except Refused as refusal:
        return Result("passed", "the outputs", notes=(f"no gradient was checked, because {refusal}",))
    if found.nonfinite:
        return _bad_gradients(runner, values, leaves, [name for name in leaves if name in found.nonfinite])
    return Result("passed", "the outputs and the gradients" if found.reached else "the outputs")


def _is_only_masked(runner: Runner, output: Tensor) -> bool:
    """Tell whether some scores were set to `-inf` on purpose, as those of forbidden actions are.

    A mask is filled in, while an overflow or the logarithm of 0 comes out of floats that were all finite.
    """
    hidden = ~output.isfinite()
    if output.is_complex() or hidden.all() or not output[hidden].isneginf().all():
        return False
    if not all(is_finite(runner.values[name]) for name, port in runner.inputs.items() if port.is_content):
        return False
    computed: list[bool] = []

    def note(arguments: list[Tensor], results: list[Tensor]) -> None:
        if all(map(holds_numbers, arguments)) and all(map(is_finite, arguments)):
            computed.extend(not (is_finite(each) or _is_mask(each)) for each in results)

    with runner.afresh(), EachOperation(note):
        runner.forward(runner.values)
    return not any(computed)


def _is_mask(tensor: Tensor) -> bool:
    """Tell whether a tensor holds nothing but zeros and `-inf`."""
    return tensor.is_floating_point() and bool(((tensor == 0) | tensor.isneginf()).all())


def _bad_output(runner: Runner, name: str, tensor: Tensor) -> Result:
    def is_bad(crossing: Crossing) -> bool:
        inner = crossing.tensor.detach()
        return not (is_finite(inner) or (_is_mask(inner) and (inner == 0).any()))

    with judging_calls(runner.model, is_bad) as call:
        runner.run(runner.values)
    module, blame = first_at_fault(call)
    index = first_place(~tensor.isfinite())
    reason = f"{place(name, index)} is {tensor[index].item()}"
    for source, layout in runner.inputs.items():
        if layout.is_content and not is_finite(runner.values[source]):
            at = first_place(~runner.values[source].isfinite())
            return Result(
                "failed", f"{reason}\nso is the input {place(source, at)}", Witness(name, index, source, at)
            )
    return Result("failed", f"{reason}\n{blame}", Witness(name, index, module=module))


def _bad_gradients(runner: Runner, values: Values, leaves: Values, bad: list[str]) -> Result:
    """Run the backward pass again, to find the first operation that makes bad gradients of good ones."""
    seen: set[Any] = set()
    culprits: list[tuple[str, Call]] = []

    def inspect(operation: str, call: Call, results: Iterable[Any], arguments: Iterable[Any]) -> None:
        if _are_finite(arguments) and not _are_finite(results):
            culprits.append((operation, call))

    def claim(tensors: Iterable[Tensor], call: Call) -> bool:
        for node in nodes_behind(tensors, seen):
            if node.next_functions:  # The others belong to parameters, and outlive this pass.
                node.register_hook(partial(inspect, node.name(), call))
        return False

    with (
        torch.enable_grad(),
        judging_calls(runner.model, lambda crossing: claim([crossing.tensor], crossing.source)) as root,
        runner.running(values) as outputs,
    ):
        claim((slot.tensor for slot in outputs.values()), root)
        gradients(runner.losses(outputs) or outputs, leaves, runner.seed)
    operation, call = culprits[0] if culprits else ("the backward pass", root)
    reason = f"the gradient is not finite for {listing(bad)}\nfirst at fault: {call}, in {operation}"
    if bad[0] in values:
        return Result("failed", reason, Witness(input=bad[0], module=call.name))
    return Result("failed", reason, Witness(parameters=tuple(bad), module=call.name))


def _are_finite(tensors: Iterable[Tensor | None]) -> bool:
    return all(tensor is None or is_finite(tensor.to_dense()) for tensor in tensors)
