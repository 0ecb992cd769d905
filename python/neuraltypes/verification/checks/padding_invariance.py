"""What lies beyond a sample's length may not change its valid outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from neuraltypes.running.tensor_layouts import Slot
from neuraltypes.running.text import listing
from neuraltypes.verification.alignment import Alignment, spreads_back, with_shorter_lengths
from neuraltypes.verification.dependence import Blind, find_leak
from neuraltypes.verification.differences import occupied
from neuraltypes.verification.probes import Probe, Trial
from neuraltypes.verification.report import Result
from neuraltypes.verification.runner import Runner, Values
from neuraltypes.verification.timelines import Timeline, find_timelines


def padding_invariance(runner: Runner) -> Result:
    timelines = [line for line in find_timelines(runner.inputs, runner.values) if line.carriers]
    if not timelines:
        reason = "no input is a LengthsType, or a MaskType with padding at the end, for a time axis"
        return Result("skipped", reason)
    carriers = listing([carrier.name for timeline in timelines for carrier in timeline.carriers])
    run = partial(
        find_leak,
        runner,
        passed=f"the padding beyond {carriers}, as given and at other lengths",
        failed="{output} depends on padding, {input}",
    )
    result = run(partial(_trials, runner))
    masks = [carrier.name for line in timelines for carrier in line.carriers if carrier.role == "mask"]
    if result.status == "failed" and masks and run(partial(_inverted, runner, masks)).status == "passed":
        note = f"it passes with {listing(masks)} inverted, so the model reads that the other way round"
        return replace(result, notes=(*result.notes, note))
    return result


def _inverted(
    runner: Runner, masks: list[str], values: Values, _: Mapping[str, Slot], notes: list[str]
) -> list[Trial]:
    values = {**values, **{name: values[name].logical_not().to(values[name]) for name in masks}}
    return _trials(runner, values, runner.run(values), notes)


def _trials(runner: Runner, values: Values, outputs: Mapping[str, Slot], notes: list[str]) -> list[Trial]:
    alignment = Alignment(runner, runner.inputs, values, outputs)
    trials = []
    for timeline in alignment.timelines:
        for padded, padded_outputs in _paddings(runner, timeline, values, outputs):
            if trial := _trial(alignment, timeline, padded, padded_outputs, notes):
                trials.append(trial)
    if not trials:
        raise Blind("no output has steps that are known to be valid for a sample with padding")
    return trials


def _paddings(
    runner: Runner, timeline: Timeline, values: Values, outputs: Mapping[str, Slot]
) -> Iterator[tuple[Values, Mapping[str, Slot]]]:
    """Yield the given lengths and then others, since whether a stride leaks depends on the remainder."""
    lengths = timeline.lengths(values)
    if lengths is None:
        return
    if (lengths < timeline.size).any():
        yield values, outputs
    if shorter := with_shorter_lengths(runner, timeline, values):
        yield shorter


def _trial(
    alignment: Alignment, timeline: Timeline, values: Values, outputs: Mapping[str, Slot], notes: list[str]
) -> Trial | None:
    lengths = timeline.lengths(values)
    assert lengths is not None
    counts = alignment.valid_counts(values, outputs, measure=True)
    kept = {}
    for name, layout in alignment.outputs.items():
        unknown = any(
            (name, axis) not in counts and not _is_unpadded(alignment.follows.get((name, axis)))
            for axis in layout.time
        )
        reshaped = name not in outputs or outputs[name].tensor.shape != layout.shape
        if unknown or reshaped or name in alignment.unaligned or (layout.time and not layout.batch):
            notes.append(f"{name} was left out, as its valid steps are not known")
        else:
            kept[name] = alignment.valid(name, counts)
    ports = {port.name: port for port in timeline.ports if port.batch}
    if not ports or not any(
        mask.any() for name, mask in kept.items() if alignment.outputs[name].role == "data"
    ):
        return None
    padding = {name: ~port.before(port.time[0], lengths) for name, port in ports.items()}
    control = Probe({name: ~mask for name, mask in padding.items()}, {})

    def spreads(source: str, changed: Tensor, differs: Tensor) -> bool:
        port = ports[source]
        samples = occupied(changed, port.batch[0])
        limits = {
            alignment.outputs[name].shape[axis]: int(n[samples].min()) for (name, axis), n in counts.items()
        }
        return spreads_back(differs, port, changed, limits | {timeline.size: int(lengths[samples].min())})

    # The padding is changed twice: once to high values and once to low ones.
    probes = [Probe(padding, kept), Probe(padding, kept), control]
    return Trial(values, outputs, probes, {name: (*p.batch, *p.time) for name, p in ports.items()}, spreads)


def _is_unpadded(timeline: Timeline | None) -> bool:
    return timeline is not None and not timeline.carriers
