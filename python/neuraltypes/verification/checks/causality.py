"""No output step may depend on a later input step."""

import random
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from neuraltypes.running.tensor_layouts import Layout, Slot
from neuraltypes.running.text import listing
from neuraltypes.verification.alignment import Alignment, Steps, has_spread
from neuraltypes.verification.dependence import NothingToJudge, find_leak
from neuraltypes.verification.differences import occupied
from neuraltypes.verification.probes import Probe, Trial
from neuraltypes.verification.report import Result
from neuraltypes.verification.runner import Runner, Values
from neuraltypes.verification.timelines import Timeline

_CUTS, _AT_EACH_END = 64, 8


def causality(runner: Runner) -> Result:
    inputs = runner.sequences
    if not any(layout.time and layout.is_content for layout in inputs.values()):
        return Result("skipped", "no input has a time axis: declare one, or pass input_types")
    covered: dict[str, None] = {}
    result = find_leak(
        runner,
        partial(_trials, runner, inputs, covered),
        passed="",
        failed="{output} depends on a later step, {input}",
    )
    guesses = [
        f"time was taken to be axis {layout.time[0]} of {name}"
        for name, layout in inputs.items()
        if layout.time != runner.inputs[name].time
    ]
    result = replace(result, notes=(*result.notes, *guesses))
    return replace(result, reason="\n".join(covered)) if result.status == "passed" else result


def _trials(
    runner: Runner,
    inputs: Mapping[str, Layout],
    covered: dict[str, None],
    values: Values,
    outputs: Mapping[str, Slot],
    notes: list[str],
) -> list[Trial]:
    alignment = Alignment(runner, inputs, values, outputs)
    valid = alignment.valid_steps(values, outputs, measure=False)
    trials = []
    decoded = alignment.decoded()
    if sources := [port.name for each in alignment.timelines if each not in decoded for port in each.ports]:
        notes.append(f"{listing(sources)} was taken for the input of an encoder, which may look ahead")
    for timeline in decoded:
        names, cuts = listing([port.name for port in timeline.ports]), _cuts(timeline.size, runner.seed)
        trial = _trial(alignment, timeline, cuts, valid, values, outputs)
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
        raise NothingToJudge("no output has a time axis with a step that comes before some input step")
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
    valid: Steps,
    values: Values,
    outputs: Mapping[str, Slot],
) -> Trial:
    followers = alignment.followers(timeline)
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
        if steps(1) == shape[axis]:  # The length is fixed, so no step lines up with the input's.
            return 0
        # A model with an output for a single step pads its last frame, so that frame is still incomplete.
        return min(now, (steps(cut + 1) or now) - 1) if steps(1) else now

    probes = []
    for cut in cuts:
        kept: dict[str, Tensor] = {}
        for name, axis in followers:
            layout = alignment.outputs[name]
            early = layout.along(
                (axis,), torch.arange(layout.shape[axis], device="cpu") < finished(name, axis, cut)
            )
            kept[name] = early & (kept[name] if name in kept else alignment.valid(name, valid))
        if kept := {name: mask for name, mask in kept.items() if mask.any()}:
            probes.append(Probe({port.name: _from_step(port, cut) for port in timeline.ports}, kept))
    ports = {port.name: port for port in timeline.ports}

    def spreads(source: str, changed: Tensor, differs: Tensor) -> bool:
        step = int(occupied(changed, ports[source].time[0]).nonzero()[0])
        limits = {alignment.outputs[name].shape[axis]: finished(name, axis, step) for name, axis in followers}
        limits[timeline.size] = step
        protected = {size: torch.arange(size, device="cpu") < limit for size, limit in limits.items()}
        return has_spread(differs, ports[source], changed, protected)

    return Trial(values, outputs, probes, {name: (*p.batch, *p.time) for name, p in ports.items()}, spreads)


def _from_step(port: Layout, step: int) -> Tensor:
    later = torch.arange(port.shape[port.time[0]], device="cpu") >= step
    return port.at_steps(port.time[0], later.expand(port.shape[port.batch[0]] if port.batch else 1, -1))
