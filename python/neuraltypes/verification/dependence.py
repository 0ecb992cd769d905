"""Turns the search for a leak into a verdict."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from neuraltypes.running.tensor_layouts import Slot
from neuraltypes.running.text import listing
from neuraltypes.verification.differences import rounding
from neuraltypes.verification.loss_only import StandIns, input_gradients, last_submodules, submodule_outputs
from neuraltypes.verification.perturbation import give_values, is_nearly_zero, starting_values
from neuraltypes.verification.probes import Leak, Search, Trial
from neuraltypes.verification.report import Result, place
from neuraltypes.verification.runner import Refused, Runner, Values

_DROPOUT_RATE = re.compile(r"(\w+_)?(dropout(_p|_prob|_rate)?|pdrop)")


class NothingToJudge(Exception):
    """A check has nothing to look at. The message says why."""


Design = Callable[[Values, Mapping[str, Slot], list[str]], list[Trial]]
"""Makes the trials for some inputs and their outputs, or raises `NothingToJudge`. It may add notes."""


def find_leak(
    runner: Runner, design: Design, *, passed: str, failed: str, by_gradients: bool = False
) -> Result:
    """Run the trials of `design`. `failed` is a sentence with the fields `output` and `input`.

    A model that returns only its loss is judged by its last submodules or, with `by_gradients` and where it
    has none, by the gradients of its inputs.
    """
    result = _in_both_modes(runner, design, passed, failed)
    if (
        result.status != "skipped"
        or not runner.outputs
        or any(s.tensor.numel() > 1 for s in runner.outputs.values())
    ):
        return result
    with runner.afresh():
        forward = partial(runner.forward, runner.values)
        names = last_submodules(runner.model, forward, runner.batch.size if runner.batch else None)
    floats = [
        p
        for p in runner.inputs.values()
        if p.role == "data" and p.batch and runner.values[p.name].is_floating_point()
    ]
    stand_ins: StandIns
    if names:
        stand_ins, what = partial(submodule_outputs, runner.model, names), f"the output of {listing(names)}"
    elif by_gradients and floats:
        stand_ins, what = partial(input_gradients, floats[:1]), f"the gradient of {floats[0].name}"
    else:
        return result
    with runner.standing_in(stand_ins):
        result = _in_both_modes(runner, design, passed, failed)
    return replace(result, notes=(*result.notes, f"the model returns only its loss, so {what} was judged"))


def _in_both_modes(runner: Runner, design: Design, passed: str, failed: str) -> Result:
    notes: list[str] = []
    if count := len(runner.batch_norms):
        notes.append(f"batch norm was set aside: {count} of its layers ran on fixed statistics")
    searches: list[Search] = []
    blind: list[str] = []
    try:
        with runner.altered(partial(reveal_dependences, runner)), ExitStack() as modes:
            values = starting_values(runner)
            for outputs in _in_each_mode(runner, values, modes):
                try:
                    trials = design(values, outputs, notes)
                except NothingToJudge as nothing:  # In training, a model may return only its loss.
                    blind.append(str(nothing))
                    continue
                for trial in trials:
                    search, leak = _search(runner, trial, notes)
                    if leak is not None and not trial.excuse():
                        return _failure(leak, failed, notes)
                    if leak is not None:
                        search = replace(
                            search, probed=sum(bool(p.kept) for p in trial.probes), responsive=True
                        )
                    elif failure := trial.follow_up():
                        return replace(failure, notes=_once([*notes, *failure.notes]))
                    searches.append(search)
    except Refused as refusal:
        return Result("skipped", str(refusal), notes=_once(notes))
    if not searches:
        return Result("skipped", blind[0], notes=_once(notes))
    notes += [f"only one mode was checked, since in the other {reason}" for reason in blind]
    refusals = [refusal for search in searches for refusal in search.refusals]
    if not any(search.is_conclusive for search in searches):
        reason = "no output changes with the inputs, so a fault would not show"
        reason = f"its passes could not be compared, because {refusals[-1]}" if refusals else reason
        return Result("skipped", reason, notes=_once(notes))
    if refusals:
        notes.append(f"some changes were made gentler or left out, because {refusals[0]}")
    return Result("passed", passed, notes=_once(notes))


def separating_groups(size: int) -> list[Tensor]:
    """Return groups such that, for any two of `size` samples, some group holds the first and not the second.

    Each sample joins a different half of the groups. No half contains another (Sperner's theorem says that
    no scheme needs fewer groups), and 7 groups are enough for 35 samples.
    """
    count = next(count for count in itertools.count(2) if math.comb(count, count // 2) >= size)
    halves = list(itertools.islice(itertools.combinations(range(count), count // 2), size))
    return [torch.tensor([group in half for half in halves], device="cpu") for group in range(count)]


def reveal_dependences(runner: Runner) -> None:
    """Switch dropout off, and give values to weights that start at zero, since both can hide a dependence."""
    generator = torch.Generator().manual_seed(runner.seed)
    for module in runner.model.modules():
        if isinstance(module, _DropoutNd | nn.RNNBase | nn.MultiheadAttention):
            module.training = False
        # Attention often calls functional dropout, with a rate that it keeps or takes from a dropout layer.
        state = vars(module)
        names = ["p"] if isinstance(module, _DropoutNd) else filter(_DROPOUT_RATE.fullmatch, state)
        state.update({name: 0.0 for name in names if type(state.get(name)) is float})
    for name, parameter in runner.model.named_parameters():
        if parameter.requires_grad and "bias" not in name.rpartition(".")[2] and is_nearly_zero(parameter):
            give_values(parameter, generator)


def _in_each_mode(runner: Runner, values: Values, modes: ExitStack) -> Iterator[Mapping[str, Slot]]:
    """Yield the outputs in the model's mode and then, if they are different there, in evaluation mode."""
    outputs = runner.run(values)
    yield outputs
    if not any(module.training for module in runner.model.modules()):
        return
    modes.enter_context(runner.altered(partial(runner.set_training, False)))
    try:
        evaluated = runner.run(values)
    except Refused:  # It may need other arguments there.
        return
    if evaluated.keys() != outputs.keys() or not all(
        torch.equal(evaluated[name].tensor, outputs[name].tensor) for name in runner.layouts(outputs)
    ):
        yield evaluated


def _search(runner: Runner, trial: Trial, notes: list[str]) -> tuple[Search, Leak | None]:
    """Compare exactly first, which most sound models pass. Confirm a difference in double precision."""
    search = Search(runner, trial)
    if search.suspect() is None:
        return search, None
    try:
        search = Search(runner, trial, rounding(torch.float64), in_double=True)
        suspect = search.suspect()
        if suspect is not None or search.is_conclusive:
            return search, suspect and search.explain(*suspect)
    except Refused:
        pass
    search = Search(runner, trial, _tolerance(runner.model, trial))
    try:
        if suspect := search.suspect():
            return search, search.explain(*suspect)
        notes.append(f"relative changes under {search.tolerance:.0e} were taken for rounding")
    except Refused as refusal:
        search.refusals.append(str(refusal))
    return search, None


def _tolerance(model: nn.Module, trial: Trial) -> float:
    tensors = [*model.parameters(), *(slot.tensor for slot in trial.outputs.values())]
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return max(map(rounding, dtypes | {torch.float32}))


def _failure(leak: Leak, sentence: str, notes: list[str]) -> Result:
    witness = leak.witness
    output = place(witness.output or "", witness.output_index or ())
    source = place(witness.input or "", witness.input_index or ())
    return Result(
        "failed", f"{sentence.format(output=output, input=source)}\n{leak.blame}", witness, _once(notes)
    )


def _once(notes: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(notes))
