"""No sample's output may depend on another sample."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from neuraltypes.running.batches import with_samples
from neuraltypes.running.tensor_layouts import Layout, Slot
from neuraltypes.running.text import listing
from neuraltypes.verification.alignment import Alignment, with_shorter_lengths
from neuraltypes.verification.blame import Crossing, EachOperation, first_at_fault, judging_calls
from neuraltypes.verification.dependence import NothingToJudge, find_leak, separating_groups
from neuraltypes.verification.differences import differences, occupied
from neuraltypes.verification.equivalence import Pair, first_mismatch
from neuraltypes.verification.probes import Probe, Trial
from neuraltypes.verification.report import Result, Witness, place
from neuraltypes.verification.runner import Refused, Runner, Values
from neuraltypes.verification.timelines import find_timelines


def batch_independence(runner: Runner, first: int | None = None) -> Result:
    """Check every pair of samples, starting with what sample `first` depends on."""
    if runner.batch is None:
        return Result("skipped", "no input has a batch axis")
    size = runner.batch.size
    if size < 2:
        return Result("skipped", f"a batch of {size} has no two samples to mix: pass a larger one")
    groups = separating_groups(size)
    if first is not None:
        groups.insert(0, torch.arange(size, device="cpu") != first)
    result = find_leak(
        runner,
        partial(_trials, runner, groups),
        passed=f"every pair of {size} samples, in {len(groups)} passes",
        failed="{output} depends on another sample, {input}",
        by_gradients=True,
    )
    at_fault = result.witness and dict(runner.model.named_modules()).get(result.witness.module)
    if getattr(at_fault, "batch_first", None) is not False:
        return result
    note = "that layer takes time first: give it batch_first=True"
    if runner.batch.assumed:
        note += ", or if the inputs have time first too, say so in input_types"
    return replace(result, notes=(*result.notes, note))


def _trials(
    runner: Runner, groups: list[Tensor], values: Values, outputs: Mapping[str, Slot], notes: list[str]
) -> list[Trial]:
    for timeline in find_timelines(runner.inputs, values):
        steps = timeline.valid(values)
        if steps is not None and (steps == steps[0]).all():  # Equal lengths would hide `lengths.max()`.
            values, outputs = with_shorter_lengths(runner, timeline, values) or (values, outputs)
    layouts = runner.layouts(outputs)
    inputs = {name: layout for name, layout in runner.inputs.items() if layout.batch}
    batched = {name: layout for name, layout in layouts.items() if layout.batch}
    if runner.batch and runner.batch.assumed:
        axis = next((layout.batch[0] for layout in inputs.values()), 0)
        notes.append(f"no input declares a batch axis, so it was taken to be axis {axis}")
    if not batched:
        raise NothingToJudge(f"no output has a batch axis of size {len(groups[0])}")
    if left_out := [name for name, layout in layouts.items() if layout.shape and not layout.batch]:
        notes.append(f"no batch axis was found in {listing(left_out)}")
    pairwise = [name for name, layout in batched.items() if len(layout.batch) > 1 and layout.batch_is_guessed]
    if pairwise and _pairs_by_accident(runner, values, len(groups[0])):
        batched |= {name: replace(batched[name], batch=batched[name].batch[:1]) for name in pairwise}
    elif pairwise:
        notes.append(f"each entry of {listing(pairwise)} was taken to belong to a pair of samples")

    valid = dict.fromkeys(batched, torch.tensor(True, device="cpu"))
    if any(layout.tells_padding for layout in inputs.values()):
        alignment = Alignment(runner, runner.inputs, values, outputs)
        known = alignment.valid_steps(values, outputs, measure=False)
        valid = {name: alignment.valid(name, known) for name in batched}
    probes = [
        Probe(
            {name: layout.along(layout.batch, group) for name, layout in inputs.items()},
            {name: layout.along(layout.batch, ~group) & valid[name] for name, layout in batched.items()},
        )
        for group in groups
    ]

    def spreads(source: str, changed: Tensor, differs: Tensor) -> bool:
        rows = occupied(changed, inputs[source].batch[0])
        return _left_its_samples(differs, rows.view(-1, inputs[source].rows_per_sample).any(1))

    axes = {name: layout.batch for name, layout in inputs.items()}
    follow_up = partial(_dependence_on_the_row, runner, values, batched, valid, notes)
    return [Trial(values, outputs, probes, axes, spreads, follow_up=follow_up)]


def _pairs_by_accident(runner: Runner, values: Values, size: int) -> bool:
    """Tell whether samples are paired only by broadcasting `(B, 1)` against `(B,)`, which is a classic bug.

    An intended similarity uses a matrix product, or adds an axis to both operands.
    """
    by_accident: set[bool] = set()

    def note(arguments: list[Tensor], results: list[Tensor]) -> None:
        made, given = (any(t.shape.count(size) > 1 for t in tensors) for tensors in (results, arguments))
        if made and not given and len(arguments) > 1:
            by_accident.add({(size, 1), (size,)} <= {tuple(tensor.shape) for tensor in arguments})

    with runner.afresh(), EachOperation(note):
        runner.forward(values)
    return by_accident == {True}


def _dependence_on_the_row(
    runner: Runner, values: Values, batched: Mapping[str, Layout], valid: Values, notes: list[str]
) -> Result | None:
    """Put one sample in every row. The batch is one larger, so a stateful model cannot reuse its rows."""
    assert runner.batch
    lengths = [
        v.sum(1) for line in find_timelines(runner.inputs, values) if (v := line.valid(values)) is not None
    ]
    sample, size = int(lengths[0].argmax()) if lengths else 0, runner.batch.size + 1
    alike = with_samples(runner.inputs, values, [sample] * size)

    def pairs() -> Iterator[Pair]:
        for name, slot in runner.run(alike).items():
            layout, tensor = batched.get(name), slot.tensor
            if layout and tensor.is_floating_point() and tensor.shape == _grown(layout):
                (axis, *more), where = layout.batch, valid[name]
                where = where.narrow(axis, sample, 1) if where.ndim and where.shape[axis] > 1 else where
                if not more:  # The diagonal of a similarity is often masked.
                    yield Pair(name, tensor.narrow(axis, 0, 1).expand_as(tensor), tensor, where)

    try:
        if runner.has_opaque_inputs:
            raise Refused("not every input could be split into samples")
        if (found := first_mismatch(runner, pairs)) is None:
            return None
    except Refused as refusal:
        notes.append(f"a dependence on the row was not looked for, because {refusal}")
        return None

    def varies(crossing: Crossing) -> bool:
        inner = crossing.tensor.detach()
        axes = [axis for axis, length in enumerate(inner.shape) if length == size]
        rows = (inner.narrow(axis, 0, 1).expand_as(inner) for axis in axes)
        return bool(axes) and all(differences(first, inner, found.tolerance).any() for first in rows)

    with found.precision(), judging_calls(runner.model, varies) as call:
        runner.run(alike)
    module, blame = first_at_fault(call)
    expected, actual = found.values
    reason = (
        f"{place(found.name, found.index)} depends on its row: with the same sample in every row, "
        f"it is {actual}, and in row 0 it is {expected}\n{blame}"
    )
    return Result("failed", reason, Witness(found.name, found.index, module=module))


def _grown(layout: Layout) -> tuple[int, ...]:
    return tuple(size + (axis in layout.batch) for axis, size in enumerate(layout.shape))


def _left_its_samples(differs: Tensor, samples: Tensor) -> bool:
    """Tell whether an inner tensor changed for other samples, along each axis that could hold the batch."""
    size = len(samples)
    axes = [axis for axis, length in enumerate(differs.shape) if length == size]
    axes = axes or [axis for axis, length in enumerate(differs.shape) if length % size == 0]
    for axis in axes:
        changed = occupied(differs, axis)
        # The batch may be merged with another axis, before or after it.
        for by_sample in changed.view(size, -1).any(1), changed.view(-1, size).any(0):
            if not (by_sample & ~samples).any():
                return False
    return bool(axes)
