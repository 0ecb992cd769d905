"""How the steps of the outputs relate to those of the inputs.

Types do not give a model's stride, so it is measured by running the model on shortened inputs.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from neuraltypes.running.roles import is_for_decoder
from neuraltypes.running.tensor_layouts import Layout, Slot
from neuraltypes.verification.differences import occupied
from neuraltypes.verification.runner import Refused, Runner, Shapes, Values
from neuraltypes.verification.timelines import Timeline, find_timelines, first_steps, is_padded_at_the_end

type Steps = dict[tuple[str, int], Tensor]
"""For some axes of the outputs, whether each step of each sample is valid."""

_MEASURED = 8
"""The most samples that are run without their padding, to count their valid output steps."""


class Alignment:
    """The timelines of some inputs, and the axes of the outputs that follow each."""

    def __init__(
        self, runner: Runner, inputs: Mapping[str, Layout], values: Values, outputs: Mapping[str, Slot]
    ) -> None:
        self._runner, self._inputs, self._values = runner, inputs, values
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
        cut = self.with_steps(self.unpadded(values), timeline, torch.arange(steps, device="cpu"))
        return self._runner.shapes(cut, [sample] * 2)  # A lone sample is often squeezed.

    def unpadded(self, values: Values) -> Values:
        """Return `values` with every step valid. A model may insist that some sample has the full length."""
        for timeline in self.timelines:
            if (valid := timeline.valid(values)) is not None:
                values = timeline.with_valid(values, torch.ones_like(valid))
        return values

    def with_steps(self, values: Values, timeline: Timeline, steps: Tensor) -> dict[str, Tensor]:
        """Return `values` with only these steps of a timeline."""
        cut = dict(values)
        others = [other for other in self.timelines if other is not timeline]
        foreign = {port.name for other in others for port in (*other.ports, *other.markers)}
        for name, layout in self._inputs.items():
            is_mask = layout.role == "mask" and name not in foreign
            if is_mask and is_for_decoder(name, surely=True):
                is_mask = timeline.is_for_decoder
            if is_mask or layout in timeline.ports or layout in timeline.companions:
                for axis in layout.time or layout.open_axes:
                    if layout.shape[axis] == timeline.size:
                        cut[name] = cut[name].index_select(axis, steps.to(cut[name].device))
            elif layout in timeline.markers:
                cut[name] = (steps.to(cut[name].device) < cut[name][:, None]).sum(1).to(cut[name])
        return cut

    def valid_steps(self, values: Values, outputs: Mapping[str, Slot], *, measure: bool) -> Steps:
        """Return the valid steps along those axes of the outputs where they are known.

        With `measure`, the model is run on each sample without its padding to count the steps of other axes.
        A sample for which that fails has no valid steps.
        """
        tensors = {name: slot.tensor for name, slot in outputs.items()}
        steps = {
            (port.name, port.time[0]): valid
            for timeline in find_timelines(self.outputs, tensors)
            if (valid := timeline.valid(tensors)) is not None
            for port in timeline.ports
        }
        measured: dict[Timeline, list[Shapes | None]] = {}
        for (name, axis), timeline in self.follows.items():
            valid, shape = timeline.valid(values), self.outputs[name].shape
            if valid is None or (name, axis) in steps:
                continue
            if shape[axis] == timeline.size:
                steps[name, axis] = valid
            elif measure and is_padded_at_the_end(valid):
                if timeline not in measured:
                    measured[timeline] = self._measure(values, timeline, valid.sum(1))
                sizes = [
                    s[name][axis] if s and len(s.get(name, ())) == len(shape) else 0
                    for s in measured[timeline]
                ]
                steps[name, axis] = first_steps(torch.tensor(sizes, device="cpu"), shape[axis])
        return steps

    def _measure(self, values: Values, timeline: Timeline, lengths: Tensor) -> list[Shapes | None]:
        padded = [sample for sample, length in enumerate(lengths) if 0 < length < timeline.size][:_MEASURED]
        return [
            self.shapes_for(values, timeline, int(length), sample) if sample in padded else None
            for sample, length in enumerate(lengths)
        ]

    def valid(self, name: str, steps: Steps) -> Tensor:
        """Return where an output is valid, as far as `steps` tell."""
        layout = self.outputs[name]
        mask = torch.ones([1] * len(layout.shape), dtype=torch.bool, device="cpu")
        for axis in layout.time:
            if (name, axis) in steps:
                mask = mask & layout.at_steps(axis, steps[name, axis])
        return mask

    def followers(self, timeline: Timeline) -> list[tuple[str, int]]:
        """Return the outputs with content along a timeline, each with its axis."""
        return [
            (name, axis)
            for (name, axis), followed in self.follows.items()
            if followed is timeline and self.outputs[name].is_content
            if self.outputs[name].batch or not timeline.ports[0].batch
        ]

    def decoded(self) -> list[Timeline]:
        """Return the timelines that are produced step by step: in an encoder-decoder, only the decoder's."""
        return [
            each for each in self.timelines if each.is_for_decoder and self.followers(each)
        ] or self.timelines


def with_shorter_lengths(
    runner: Runner, timeline: Timeline, values: Values
) -> tuple[Values, dict[str, Slot]] | None:
    """Return `values` with other lengths and their outputs, if there are such and the model takes them.

    In a batch the longest sample keeps its length and the order stays sorted, as some models insist.
    """
    if (valid := timeline.valid(values)) is None or not is_padded_at_the_end(valid):
        return None
    if timeline.markers[0].has_choices and not (valid.all() and timeline.valid_by_choice(values) is None):
        return None  # Another input may give the place of each choice's last token.
    lengths = valid.sum(1)
    longest = int(lengths.max())
    if len(lengths) > 1 and lengths.min() == longest:
        shorter = (lengths - torch.arange(len(lengths), device="cpu")).clamp(min=(longest + 1) // 2)
    else:
        shorter = lengths - ((lengths > 1) & ((lengths < longest) | (len(lengths) == 1))).long()
    if torch.equal(shorter, lengths):
        return None
    changed = timeline.with_valid(values, kept := first_steps(shorter, timeline.size))
    for port in (*timeline.ports, *timeline.companions):
        if (
            port.role in ("ids", "labels")
            and port.batch == (0,)
            and port.time == (len(port.shape) - 1,) == (1,)
        ):
            filler = runner.filler(port, values[port.name], valid)
            changed[port.name] = _ending_earlier(values[port.name], valid, kept, filler)
    for name, layout in runner.inputs.items():
        # One integer for each sample may be the index of a step, such as the last one, to pool at.
        if layout.role == "ids" and layout.shape == lengths.shape:
            index = values[name].cpu()
            changed[name] = index.where((index < shorter) | (index >= lengths), shorter - 1).to(values[name])
    try:
        return changed, runner.run(changed)
    except Refused:
        return None


def _ending_earlier(tokens: Tensor, valid: Tensor, kept: Tensor, filler: int | None) -> Tensor:
    """Shorten each row as a tokenizer would: the last token, at which a model may pool, stays the last."""
    old, new = ((steps.sum(1, keepdim=True) - 1).clamp(min=0).to(tokens.device) for steps in (valid, kept))
    swapped = tokens.scatter(1, old, tokens.gather(1, new)).scatter(1, new, tokens.gather(1, old))
    return swapped if filler is None else swapped.masked_fill((valid & ~kept).to(tokens.device), filler)


def has_spread(differs: Tensor, port: Layout, changed: Tensor, protected: Mapping[int, Tensor]) -> bool:
    """Tell whether an activation changed at steps where it must not, along each axis that could be time.

    `differs` is where the activation changed, and `changed` is where the input `port` did. `protected` gives
    the steps that must not change, for each known size of a time axis.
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
    known = [axis for axis in axes if differs.shape[axis] in protected]
    if not (known or is_padded_at_the_end(protected[size][None])):
        return False  # A convolution's own padding shifts the steps, so only early ones can be told.
    for axis in known or axes:
        steps = differs.shape[axis]
        last_sources = (torch.arange(1, steps + 1, device="cpu") * size - 1) // steps
        last_sources[0] = 0
        if not (occupied(differs, axis) & protected.get(steps, protected[size][last_sources])).any():
            return False
    return True
