"""How the steps of the outputs relate to those of the inputs.

Types do not give a model's stride, so the model is asked: it runs on inputs that are cut short.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from neuraltypes.running.tensor_layouts import Layout, Slot
from neuraltypes.verification.differences import occupied
from neuraltypes.verification.runner import Refused, Runner, Shapes, Values
from neuraltypes.verification.timelines import Timeline, find_timelines

_MEASURED = 8
"""For how many samples the model is asked, where no output says how many of their steps are valid."""


class Alignment:
    """The timelines of some inputs, and the axes of the outputs that follow each."""

    def __init__(
        self, runner: Runner, inputs: Mapping[str, Layout], values: Values, outputs: Mapping[str, Slot]
    ) -> None:
        self._specimen, self._inputs, self._values = runner, inputs, values
        self.timelines: list[Timeline] = []
        self.timelines = find_timelines(inputs, values, lambda port: bool(self._shrunk(Timeline((port,)))))
        self.outputs = runner.layouts(outputs)
        self.follows: dict[tuple[str, int], Timeline] = {}
        """The timeline of an output's axis."""
        self.unaligned: set[str] = set()
        """The outputs that may have a time axis which could not be found."""
        for timeline in self.timelines:
            self._align(timeline)
        for name, layout in self.outputs.items():
            time = {*layout.time, *(axis for output, axis in self.follows if output == name)}
            self.outputs[name] = replace(layout, time=tuple(sorted(time)))

    def _align(self, timeline: Timeline) -> None:
        shrunk = self._shrunk(timeline)
        for name, layout in self.outputs.items():
            if shrunk is not None and len(sizes := shrunk.get(name, ())) == len(layout.shape):
                found = [
                    at for at, size in enumerate(sizes) if size != layout.shape[at] and at not in layout.batch
                ]
            else:
                found = [
                    axis for axis in (*layout.time, *layout.open_axes) if layout.shape[axis] == timeline.size
                ]
                if not (found or layout.time) and len(layout.shape) > 2 and layout.open_axes:
                    self.unaligned.add(name)
            if not found and len(self.timelines) == 1:
                found = list(layout.time)
            for axis in found:
                self.follows.setdefault((name, axis), timeline)

    def _shrunk(self, timeline: Timeline) -> Shapes | None:
        # A model may need some least length, or a multiple of its stride.
        size = timeline.size
        cuts = dict.fromkeys((size // 2, size * 3 // 4, (1 << (size - 1).bit_length()) // 2))
        return next(filter(None, (self.shapes_for(self._values, timeline, cut) for cut in cuts if cut)), None)

    def shapes_for(self, values: Values, timeline: Timeline, steps: int, sample: int = 0) -> Shapes | None:
        """Return the outputs' shapes for the first `steps` steps of a sample, if the model takes that."""
        lengths = timeline.lengths(values)
        cut = dict(
            values if lengths is None else timeline.with_lengths(values, torch.full_like(lengths, steps))
        )
        others = [other for other in self.timelines if other is not timeline]
        foreign = {port.name for other in others for port in (*other.ports, *other.carriers)}
        for other in others:  # A model may insist that some sample has the full length.
            if (lengths := other.lengths(values)) is not None:
                cut = dict(other.with_lengths(cut, torch.full_like(lengths, other.size)))
        for name, layout in self._inputs.items():
            if layout in timeline.ports or (layout.role == "mask" and name not in foreign):
                for axis in layout.time or layout.open_axes:
                    if layout.shape[axis] == timeline.size:
                        cut[name] = cut[name].narrow(axis, 0, steps)
        return self._specimen.shapes(cut, [sample] * 2)  # A lone sample is often squeezed.

    def valid_counts(
        self, values: Values, outputs: Mapping[str, Slot], *, measure: bool
    ) -> dict[tuple[str, int], Tensor]:
        """Return each sample's number of valid steps, for the outputs' axes where it is known.

        With `measure` the model is asked about the rest, and what it cannot tell counts as no steps.
        """
        tensors = {name: slot.tensor for name, slot in outputs.items()}
        counts = {
            (port.name, port.time[0]): lengths
            for timeline in find_timelines(self.outputs, tensors)
            if (lengths := timeline.lengths(tensors)) is not None
            for port in timeline.ports
        }
        measured: dict[Timeline, list[Shapes | None]] = {}
        for (name, axis), timeline in self.follows.items():
            lengths = timeline.lengths(values)
            if lengths is None or (name, axis) in counts:
                continue
            if self.outputs[name].shape[axis] == timeline.size:
                counts[name, axis] = lengths
            elif measure:
                if timeline not in measured:
                    measured[timeline] = self._measure(values, timeline, lengths)
                rank = len(self.outputs[name].shape)
                sizes = [
                    s[name][axis] if s and len(s.get(name, ())) == rank else 0 for s in measured[timeline]
                ]
                counts[name, axis] = torch.tensor(sizes, device="cpu")
        return counts

    def _measure(self, values: Values, timeline: Timeline, lengths: Tensor) -> list[Shapes | None]:
        padded = [sample for sample, length in enumerate(lengths) if 0 < length < timeline.size][:_MEASURED]
        return [
            self.shapes_for(values, timeline, int(length), sample) if sample in padded else None
            for sample, length in enumerate(lengths)
        ]

    def valid(self, name: str, counts: Mapping[tuple[str, int], Tensor]) -> Tensor:
        """Return where an output is valid, as far as `counts` tell."""
        layout = self.outputs[name]
        mask = torch.ones([1] * len(layout.shape), dtype=torch.bool, device="cpu")
        for axis in layout.time:
            if (name, axis) in counts:
                mask = mask & layout.before(axis, counts[name, axis])
        return mask


def with_shorter_lengths(
    runner: Runner, timeline: Timeline, values: Values
) -> tuple[Values, dict[str, Slot]] | None:
    """Return `values` with other lengths and their outputs, if there are such and the model takes them.

    In a batch the longest sample keeps its length and the order stays sorted, as some models insist.
    """
    if (lengths := timeline.lengths(values)) is None:
        return None
    longest = int(lengths.max())
    if len(lengths) > 1 and lengths.min() == longest:
        shorter = (lengths - torch.arange(len(lengths), device="cpu")).clamp(min=(longest + 1) // 2)
    else:
        shorter = lengths - ((lengths > 1) & ((lengths < longest) | (len(lengths) == 1))).long()
    values = timeline.with_lengths(values, shorter)
    try:
        return None if torch.equal(shorter, lengths) else (values, runner.run(values))
    except Refused:
        return None


def spreads_back(differs: Tensor, port: Layout, changed: Tensor, limits: Mapping[int, int]) -> bool:
    """Tell whether an inner tensor changed too early, along each axis that could be time.

    `limits` gives, by the size of a time axis, the first step that may change.
    """
    size = port.shape[port.time[0]]
    axes = [axis for axis in range(differs.ndim) if differs.shape[axis] > 1]
    for batch in port.batch[:1]:
        samples = occupied(changed.expand(port.shape), batch)
        if len(samples) * size in differs.shape and len(samples) > 1:
            return False  # Batch and time are merged, in one order or the other.
        found = (
            a
            for a in axes
            if differs.shape[a] == len(samples) and not (occupied(differs, a) & ~samples).any()
        )
        batch_axis = next(found, None)
        axes = [axis for axis in axes if axis != batch_axis]
    for axis in [axis for axis in axes if differs.shape[axis] in limits] or axes:
        steps = differs.shape[axis]
        if not occupied(differs, axis)[: limits.get(steps, max(1, limits[size] * steps // size))].any():
            return False
    return True
