"""No sample's output may depend on another sample."""

import itertools
import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from neuraltypes.running.tensor_layouts import Slot
from neuraltypes.running.text import listing
from neuraltypes.verification.alignment import Alignment, with_shorter_lengths
from neuraltypes.verification.dependence import Blind, find_leak
from neuraltypes.verification.differences import occupied
from neuraltypes.verification.probes import Probe, Trial
from neuraltypes.verification.report import Result
from neuraltypes.verification.runner import Runner, Values
from neuraltypes.verification.timelines import find_timelines


def batch_independence(runner: Runner, first: int | None = None) -> Result:
    """Check every pair of samples, starting with what sample `first` depends on."""
    if runner.batch is None:
        return Result("skipped", "no input has a batch axis")
    size = runner.batch.size
    if size < 2:
        return Result("skipped", f"a batch of {size} has no two samples to mix: pass a larger one")
    groups = _separating_groups(size)
    if first is not None:
        groups.insert(0, torch.arange(size, device="cpu") != first)
    return find_leak(
        runner,
        partial(_trials, runner, groups),
        passed=f"every pair of {size} samples, in {len(groups)} passes",
        failed="{output} depends on another sample, {input}",
    )


def _separating_groups(size: int) -> list[Tensor]:
    """Return groups such that, for any two samples, some group holds the first and not the second.

    Each sample joins a different half of the groups. No half contains another (Sperner's theorem says that
    no scheme needs fewer groups), and 7 groups are enough for 35 samples.
    """
    count = next(count for count in itertools.count(2) if math.comb(count, count // 2) >= size)
    halves = list(itertools.islice(itertools.combinations(range(count), count // 2), size))
    return [torch.tensor([group in half for half in halves], device="cpu") for group in range(count)]


def _trials(
    runner: Runner, groups: list[Tensor], values: Values, outputs: Mapping[str, Slot], notes: list[str]
) -> list[Trial]:
    for timeline in find_timelines(runner.inputs, values):
        lengths = timeline.lengths(values)
        if lengths is not None and lengths.min() == lengths.max():  # That would hide a use of the longest.
            values, outputs = with_shorter_lengths(runner, timeline, values) or (values, outputs)
    layouts = runner.layouts(outputs)
    inputs = {name: layout for name, layout in runner.inputs.items() if layout.batch}
    batched = {name: layout for name, layout in layouts.items() if layout.batch}
    if runner.batch and runner.batch.assumed:
        notes.append("no input declares a batch axis, so it was taken to be axis 0")
    if not batched:
        raise Blind(f"no output has a batch axis of size {len(groups[0])}")
    if left_out := [name for name, layout in layouts.items() if layout.shape and not layout.batch]:
        notes.append(f"no batch axis was found in {listing(left_out)}")

    valid = dict.fromkeys(batched, torch.tensor(True, device="cpu"))
    if any(layout.role != "data" and layout.typed for layout in inputs.values()):
        alignment = Alignment(runner, runner.inputs, values, outputs)
        counts = alignment.valid_counts(values, outputs, measure=False)
        valid = {name: alignment.valid(name, counts) for name in batched}
    probes = [
        Probe(
            {name: layout.along(layout.batch, group) for name, layout in inputs.items()},
            {name: layout.along(layout.batch, ~group) & valid[name] for name, layout in batched.items()},
        )
        for group in groups
    ]

    def spreads(source: str, changed: Tensor, differs: Tensor) -> bool:
        return _left_its_samples(differs, occupied(changed, inputs[source].batch[0]))

    axes = {name: layout.batch for name, layout in inputs.items()}
    return [Trial(values, outputs, probes, axes, spreads)]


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
