"""No output step may depend on a later input step."""

import random
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from neuraltypes.running.tensor_layouts import Layout, Slot
from neuraltypes.running.text import listing
from neuraltypes.verification.alignment import Alignment, spreads_back
from neuraltypes.verification.dependence import Blind, find_leak
from neuraltypes.verification.differences import occupied
from neuraltypes.verification.probes import Probe, Trial
from neuraltypes.verification.report import Result
from neuraltypes.verification.runner import Runner, Values
from neuraltypes.verification.timelines import Timeline

_CUTS, _AT_EACH_END = 64, 8


def causality(runner: Runner) -> Result:
    inputs, guessed = runner.inputs, []
    if not any(layout.time for layout in inputs.values()):
        guessed = [name for name, layout in inputs.items() if _looks_like_steps(layout)]
        if next(iter(inputs), None) not in guessed:
            return Result("skipped", "no input has a time axis: declare one, or pass input_types")
        inputs = inputs | {name: replace(inputs[name], time=(1,)) for name in guessed}
    covered: dict[str, None] = {}
    result = find_leak(
        runner,
        partial(_trials, runner, inputs, covered),
        passed="",
        failed="{output} depends on a later step, {input}",
    )
    if guessed:
        result = replace(result, notes=(*result.notes, f"time was taken to be axis 1 of {listing(guessed)}"))
    return replace(result, reason="\n".join(covered)) if result.status == "passed" else result


def _looks_like_steps(layout: Layout) -> bool:
    """Tell whether axis 1 is surely time: it is the only one beside the batch, or the `n` of `b n d`."""
    if layout.batch != (0,) or 1 not in layout.open_axes:
        return False
    return len(layout.shape) == 2 or layout.dims[1].name == "n"


def _trials(
    runner: Runner,
    inputs: Mapping[str, Layout],
    covered: dict[str, None],
    values: Values,
    outputs: Mapping[str, Slot],
    notes: list[str],
) -> list[Trial]:
    alignment = Alignment(runner, inputs, values, outputs)
    counts = alignment.valid_counts(values, outputs, measure=False)
    trials = []
    for timeline in alignment.timelines:
        names, cuts = listing([port.name for port in timeline.ports]), _cuts(timeline.size, runner.seed)
        trial = _trial(alignment, timeline, cuts, counts, values, outputs)
        if not trial.probes:
            notes.append(f"no output's steps follow those of {names}")
            continue
        trials.append(trial)
        sample = f"the first and last {_AT_EACH_END}, and a seeded sample of the rest"
        covered[
            f"every cut of the {timeline.size} steps of {names}"
            if len(cuts) == timeline.size - 1
            else f"{len(cuts)} of the {timeline.size - 1} cuts of {names}: {sample}"
        ] = None
    if not trials:
        raise Blind("no output has a time axis with a step that comes before some input step")
    return trials


def _cuts(size: int, seed: int) -> list[int]:
    cuts = range(1, size)
    if len(cuts) <= _CUTS:
        return list(cuts)
    middle = random.Random(seed).sample(cuts[_AT_EACH_END:-_AT_EACH_END], _CUTS - 2 * _AT_EACH_END)
    return sorted([*cuts[:_AT_EACH_END], *middle, *cuts[-_AT_EACH_END:]])


def _trial(
    alignment: Alignment,
    timeline: Timeline,
    cuts: list[int],
    counts: Mapping[tuple[str, int], Tensor],
    values: Values,
    outputs: Mapping[str, Slot],
) -> Trial:
    followers = [
        (name, axis)
        for (name, axis), followed in alignment.follows.items()
        if followed is timeline and alignment.outputs[name].role == "data"
        if alignment.outputs[name].batch or not timeline.ports[0].batch
    ]
    shapes_for = cache(partial(alignment.shapes_for, values, timeline))

    def finished(name: str, axis: int, cut: int) -> int:
        """Return how many steps of an output belong to the first `cut` steps of the input."""
        shape = alignment.outputs[name].shape

        def steps(length: int) -> int | None:
            found = (shapes_for(length) or {}).get(name, ())
            return found[axis] if len(found) == len(shape) else None

        if shape[axis] == timeline.size:
            return cut
        if (now := steps(cut)) is None:
            is_even = not (timeline.size % shape[axis] and shape[axis] % timeline.size)
            return cut * shape[axis] // timeline.size if is_even and steps(timeline.size - 1) is None else 0
        if steps(1) == shape[axis]:  # Its length is its own affair, so no step lines up with the input's.
            return 0
        # A model that answers a single step pads its last frame, which is not finished until the next begins.
        return min(now, (steps(cut + 1) or now) - 1) if steps(1) else now

    probes = []
    for cut in cuts:
        kept: dict[str, Tensor] = {}
        for name, axis in followers:
            layout = alignment.outputs[name]
            early = layout.along(
                (axis,), torch.arange(layout.shape[axis], device="cpu") < finished(name, axis, cut)
            )
            kept[name] = early & (kept[name] if name in kept else alignment.valid(name, counts))
        if kept := {name: mask for name, mask in kept.items() if mask.any()}:
            probes.append(Probe({port.name: _from_step(port, cut) for port in timeline.ports}, kept))
    ports = {port.name: port for port in timeline.ports}

    def spreads(source: str, changed: Tensor, differs: Tensor) -> bool:
        step = int(occupied(changed, ports[source].time[0]).nonzero()[0])
        limits = {alignment.outputs[name].shape[axis]: finished(name, axis, step) for name, axis in followers}
        return spreads_back(differs, ports[source], changed, limits | {timeline.size: step})

    return Trial(values, outputs, probes, {name: (*p.batch, *p.time) for name, p in ports.items()}, spreads)


def _from_step(port: Layout, step: int) -> Tensor:
    counts = torch.full([port.shape[port.batch[0]] if port.batch else 1], step, device="cpu")
    return ~port.before(port.time[0], counts)
