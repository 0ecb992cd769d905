"""Neither the values of the padding nor its amount may change a sample's valid outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from neuraltypes.running.batches import with_samples
from neuraltypes.running.roles import is_named_for
from neuraltypes.running.tensor_layouts import Layout, Slot
from neuraltypes.running.text import counted, listing
from neuraltypes.verification.alignment import Alignment, Steps, has_spread, with_shorter_lengths
from neuraltypes.verification.blame import blame_for_difference
from neuraltypes.verification.dependence import NothingToJudge, find_leak
from neuraltypes.verification.differences import differences, occupied
from neuraltypes.verification.equivalence import Mismatch, Pair, first_mismatch
from neuraltypes.verification.probes import Probe, Trial
from neuraltypes.verification.report import Result, Witness, place
from neuraltypes.verification.runner import Refused, Runner, Values
from neuraltypes.verification.timelines import Timeline, find_timelines, is_padded_at_the_end


def padding_invariance(runner: Runner) -> Result:
    timelines = [line for line in find_timelines(runner.inputs, runner.values) if line.markers]
    if not timelines:
        return Result("skipped", _why_not(runner))
    markers = listing([marker.name for timeline in timelines for marker in timeline.markers])
    run = partial(
        find_leak,
        runner,
        passed=f"the padding that {markers} marks: its values and its amount",
        failed="{output} depends on padding, {input}",
    )
    result = run(partial(_trials, runner))
    masks = [marker.name for line in timelines for marker in line.markers if marker.role == "mask"]
    is_by_values = result.witness is not None and result.witness.input_index is not None
    if is_by_values and masks and run(partial(_inverted, runner, masks)).status == "passed":
        note = f"it passes with {listing(masks)} inverted, so the model reads that the other way round"
        return replace(result, notes=(*result.notes, note))
    return result


def _why_not(runner: Runner) -> str:
    for name, layout in runner.inputs.items():
        if layout.tells_padding:
            return f"{name} does not give the valid steps of any other input, sample by sample"
        if layout.role == "mask":
            return f"{name} may mean anything: if it marks padding, declare it as a MaskType in input_types"
    return "no input marks padding, by its type or by a name such as lengths or attention_mask"


def _inverted(
    runner: Runner, masks: list[str], values: Values, _: Mapping[str, Slot], notes: list[str]
) -> list[Trial]:
    values = {**values, **{name: values[name].logical_not().to(values[name]) for name in masks}}
    return _trials(runner, values, runner.run(values), notes)


def _trials(runner: Runner, values: Values, outputs: Mapping[str, Slot], notes: list[str]) -> list[Trial]:
    alignment = Alignment(runner, runner.inputs, values, outputs)
    trials = []
    for timeline in alignment.timelines:
        if (given := timeline.valid(values)) is None:
            continue
        if (by_choice := timeline.valid_by_choice(values)) is not None:
            trials += _trials_by_choice(runner, alignment, timeline, values, outputs, by_choice, notes)
            continue
        # Other lengths are tried too, since whether a stride leaks depends on the remainder.
        variants = [
            None if given.all() else (values, outputs),
            with_shorter_lengths(runner, timeline, values),
        ]
        for padded, padded_outputs in filter(None, variants):
            is_made_up = runner.options.generated or padded is not values
            padding = _Padding(runner, alignment, timeline, padded, padded_outputs, is_made_up, notes)
            if trial := padding.trial():
                # Without a stride, one amount of padding says as much as two.
                is_repeat = padded is not values and not given.all() and not padding.has_stride
                trials.append(replace(trial, follow_up=lambda: None) if is_repeat else trial)
    if not trials:
        raise NothingToJudge("no output has steps that are known to be valid for a sample with padding")
    return trials


def _trials_by_choice(
    runner: Runner,
    alignment: Alignment,
    timeline: Timeline,
    values: Values,
    outputs: Mapping[str, Slot],
    valid: Tensor,
    notes: list[str],
) -> list[Trial]:
    """Judge inputs of `(batch, choices, time)` in which the choices of a sample differ in their padding.

    Padding can be cut off only where all choices have it, so the first trial has a sample's shortest choice
    in every place. The second changes the padding of each choice as it was given.
    """
    lengths = valid.sum(2)
    shortest = lengths.where(lengths > 0, timeline.size).argmin(1, keepdim=True).expand_as(lengths)
    samples = torch.arange(len(lengths), device="cpu")[:, None]
    alike = {n: t[samples, shortest] if t.shape[:2] == lengths.shape else t for n, t in values.items()}
    is_made_up = runner.options.generated
    uniform = _Padding(runner, alignment, timeline, alike, runner.run(alike), is_made_up, notes)
    if (first := uniform.trial()) is None:
        return []

    def valid_in(layout: Layout) -> Tensor:
        return valid.view(*valid.shape, *[1] * (len(layout.shape) - 3))

    kept = {}
    for name in first.probes[0].kept:
        layout = alignment.outputs[name]
        if not layout.time:
            kept[name] = torch.tensor(True, device="cpu")
        elif layout.time == (2,) and layout.shape[:3] == valid.shape:
            kept[name] = valid_in(layout)
    padding = {name: ~valid_in(port) for name, port in uniform.ports.items() if port.has_choices}

    def spreads(source: str, changed: Tensor, differs: Tensor) -> bool:
        if differs.shape[:1] == (lengths.numel(),):
            differs = torch.unflatten(differs, 0, lengths.shape)
        if differs.shape[:3] == valid.shape:
            return bool(differs[valid].any())
        return differs.shape[:2] == lengths.shape and timeline.size not in differs.shape[2:]

    axes = dict.fromkeys(padding, (0, 1, 2))
    probes = _probes(padding, kept)
    second = Trial(
        values, outputs, probes, axes, spreads, first.reserved, lambda: uniform.needs_padding_token
    )
    # A choice may have no valid step at all, and then the others need not have any padding.
    return [second] if uniform.valid.all() else [first, second]


def _probes(padding: Values, kept: Values) -> list[Probe]:
    """Change the padding to high values and to low ones. Then see that the model responds to the rest."""
    control = Probe({name: ~mask for name, mask in padding.items()}, {})
    return [Probe(padding, kept), Probe(padding, kept), control]


@dataclass
class _Padding:
    """The padding of one timeline, in one set of inputs."""

    runner: Runner
    alignment: Alignment
    timeline: Timeline
    values: Values
    outputs: Mapping[str, Slot]
    is_made_up: bool
    notes: list[str]
    needs_padding_token: bool = False
    """Whether the model has been found to know its padding by the padding token."""

    def __post_init__(self) -> None:
        valid = self.timeline.valid(self.values)
        assert valid is not None
        self.valid = valid
        self.ports = {port.name: port for port in self.timeline.ports if port.batch}
        self.steps: Steps = self.alignment.valid_steps(self.values, self.outputs, measure=True)

    def trial(self) -> Trial | None:
        layouts, kept = self.alignment.outputs, self._kept
        if not self.ports or not any(mask.any() for name, mask in kept.items() if layouts[name].is_content):
            return None
        padding = {name: port.at_steps(port.time[0], ~self.valid) for name, port in self.ports.items()}
        return Trial(
            self.values,
            self.outputs,
            _probes(padding, kept),
            {name: (*port.batch, *port.time) for name, port in self.ports.items()},
            self._spreads,
            frozenset(token for port in self.ports.values() for token in self._end_token(port)),
            self._relies_on_padding_token,
            self._dependence_on_the_amount,
        )

    @property
    def has_stride(self) -> bool:
        sizes = (self.alignment.outputs[n].shape[axis] for n, axis in self.alignment.followers(self.timeline))
        return set(sizes) != {self.timeline.size}

    @cached_property
    def _kept(self) -> dict[str, Tensor]:
        """Where each output must not change."""
        kept = {}
        for name, layout in self.alignment.outputs.items():
            unknown = any(
                (name, axis) not in self.steps and not _is_unpadded(self.alignment.follows.get((name, axis)))
                for axis in layout.time
            )
            reshaped = name not in self.outputs or self.outputs[name].tensor.shape != layout.shape
            if unknown or reshaped or name in self.alignment.unaligned or (layout.time and not layout.batch):
                self.notes.append(f"{name} was left out, as its valid steps are not known")
            elif not (layout.time or len(layout.shape) > 1) and (labels := self._labels_in_the_padding()):
                self.notes.append(
                    f"{name} was left out, as it may rightly count {labels} next to the padding"
                )
            else:
                kept[name] = self.alignment.valid(name, self.steps)
        return kept

    def _labels_in_the_padding(self) -> str | None:
        """Return the name of labels that make even a sound loss depend on the padding, if there are any."""
        for port in (*self.timeline.ports, *self.timeline.companions):
            if port.role != "labels" or any(is_named_for(m.name, port.name) for m in self.timeline.markers):
                continue
            if not is_padded_at_the_end(self.valid):  # The first label is predicted from the last padding.
                return port.name
            given = self.runner.values
            valid = self.timeline.valid(given)
            assert valid is not None
            ignored = self.runner.filler(port, given[port.name], valid)
            if ignored is None or ignored >= 0:
                if self.is_made_up and (ignored is None or self.runner.options.generated):
                    return port.name
                self.notes.append(f"a loss must mask the padding itself, as {port.name} is not -100 there")
        return None

    def _end_token(self, port: Layout) -> list[int]:
        """Return the token that ends every sample, if there is one."""
        if port.role != "ids" or len(self.valid) < 2:
            return []
        last = self.valid.shape[1] - 1 - self.valid.flip(1).byte().argmax(1)
        ends = port.by_step(self.values[port.name])[torch.arange(len(last), device="cpu"), last]
        return [int(ends.min())] if ends.min() == ends.max() else []

    def _spreads(self, source: str, changed: Tensor, differs: Tensor) -> bool:
        port = self.ports[source]
        if port.has_choices and differs.shape[:1] == (port.shape[0] * port.shape[1],):
            differs = torch.unflatten(differs, 0, port.shape[:2]).any(1)  # Batch and choices are merged.
        samples = occupied(changed, port.batch[0])
        known = *self.steps.values(), self.valid
        return has_spread(differs, port, changed, {steps.shape[1]: steps[samples].all(0) for steps in known})

    def _relies_on_padding_token(self) -> bool:
        """A model may know its padding by the padding token. It is sound if any amount of that will do."""
        for name, port in self.ports.items():
            if port.role != "ids" or len(torch.unique(port.by_step(self.values[name])[~self.valid])) != 1:
                return False
        try:
            if first_mismatch(self.runner, partial(self._pairs, self._sample), exact=True):
                return False
        except Refused:
            return False
        self.needs_padding_token = True
        self.notes.append(
            f"the model needs the padding of {listing([*self.ports])} to hold the padding token"
        )
        return True

    @cached_property
    def _sample(self) -> int:
        """The sample with the most padding, of those whose outputs have valid steps."""
        lengths = self.valid.sum(1)
        usable = (lengths > 0) & (lengths < self.timeline.size)
        for steps in self.steps.values():
            usable &= steps.any(1)
        return int(lengths.where(usable, self.timeline.size).argmin())

    def _alone(self, sample: int) -> tuple[Values, Values]:
        """Return the inputs of one sample, with its padding and without. A lone row is often squeezed."""
        cut = self.alignment.with_steps(self.values, self.timeline, self.valid[sample].nonzero()[:, 0])
        padded, unpadded = (with_samples(self.runner.inputs, v, [sample] * 2) for v in (self.values, cut))
        return padded, unpadded

    def _pairs(self, sample: int) -> Iterator[Pair]:
        if self.runner.has_opaque_inputs:
            raise Refused("not every input could be split into samples")
        padded, unpadded = map(self.runner.run, self._alone(sample))
        for name, where in self._kept.items():
            layout = self.alignment.outputs[name]
            if not (layout.is_content and name in padded and name in unpadded):
                continue
            before, after = padded[name].tensor, unpadded[name].tensor
            for axis in layout.batch:
                where = where.narrow(axis, sample, 1) if where.shape[axis] > 1 else where
            if not before.ndim == after.ndim == where.ndim or any(
                size not in (1, full) for size, full in zip(where.shape, before.shape, strict=True)
            ):
                continue
            before, where = (
                self._without_padding(t, after.shape, sample) for t in (before, where.expand_as(before))
            )
            if before.shape == after.shape:
                yield Pair(name, before, after, where)

    def _without_padding(self, tensor: Tensor, shape: torch.Size, sample: int) -> Tensor:
        """Return the part of a tensor of the padded pass that has a counterpart of `shape` in the other."""
        steps = self.valid[sample].nonzero()[:, 0]
        for axis, (size, shorter) in enumerate(zip(tensor.shape, shape, strict=True)):
            if (size, shorter) == (self.timeline.size, len(steps)):
                tensor = tensor.index_select(axis, steps.to(tensor.device))
            elif shorter < size and is_padded_at_the_end(self.valid):
                tensor = tensor.narrow(axis, 0, shorter)
        return tensor

    def _dependence_on_the_amount(self) -> Result | None:
        sample = self._sample
        try:
            found = first_mismatch(self.runner, partial(self._pairs, sample))
        except Refused as refusal:
            self.notes.append(f"the amount of padding was not varied, because {refusal}")
            return None
        return None if found is None else self._failure(found, sample)

    def _failure(self, found: Mismatch, sample: int) -> Result:
        steps = self.valid[sample].nonzero()[:, 0]

        def is_wrong(old: Tensor, new: Tensor) -> bool:
            if 2 * self.timeline.size in old.shape and 2 * len(steps) in new.shape:
                return False  # Batch and time may be merged, in one order or the other.
            old = self._without_padding(old, new.shape, sample)
            return old.shape == new.shape and bool(differences(old, new, found.tolerance).any())

        with found.precision():
            padded, unpadded = (partial(self.runner.run, values) for values in self._alone(sample))
            module, blame = blame_for_difference(self.runner.model, padded, unpadded, is_wrong)
        layout, index = self.alignment.outputs[found.name], list(found.index)
        for axis in range(len(index)):
            if axis in layout.batch:
                index[axis] = sample
            elif layout.shape[axis] == self.timeline.size and axis in layout.time:
                index[axis] = int(steps[index[axis]])
        source, (padded_value, value) = next(iter(self.ports)), found.values
        reason = (
            f"{place(found.name, tuple(index))} depends on the amount of padding: it is {padded_value} with "
            f"{counted(self.timeline.size - len(steps), 'step')} of it in {source}, "
            f"and {value} with none\n{blame}"
        )
        notes = []
        if not self.valid[sample, 0] and not any(
            each.role == "positions" for each in self.timeline.companions
        ):
            notes.append("with padding on the left, a model with absolute positions needs position_ids")
        return Result(
            "failed", reason, Witness(found.name, tuple(index), source, module=module), tuple(notes)
        )


def _is_unpadded(timeline: Timeline | None) -> bool:
    return timeline is not None and not timeline.markers
