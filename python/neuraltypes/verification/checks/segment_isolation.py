"""No document in a packed sequence may depend on another."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from neuraltypes.running.tensor_layouts import Slot
from neuraltypes.running.text import listing
from neuraltypes.verification.alignment import Alignment, has_spread
from neuraltypes.verification.blame import EachOperation
from neuraltypes.verification.dependence import NothingToJudge, find_leak, separating_groups
from neuraltypes.verification.differences import occupied
from neuraltypes.verification.probes import Probe, Trial
from neuraltypes.verification.report import Result
from neuraltypes.verification.runner import Refused, Runner, Values
from neuraltypes.verification.timelines import Timeline, find_timelines


def packing_ports(runner: Runner) -> list[str]:
    """Return the inputs that divide some sequence into several documents."""
    timelines = find_timelines(runner.inputs, runner.values)
    names = [found[0] for timeline in timelines if (found := _documents(timeline, runner.values))]
    return [name for name in names if not _holds_token_types(runner, name)]


def _holds_token_types(runner: Runner, name: str) -> bool:
    """BERT's segment ids are embedded, and its sentences are meant to see each other."""
    if runner.inputs[name].role != "segments":
        return False
    ids, is_embedded = runner.values[name], False

    def note(arguments: list[Tensor], results: list[Tensor]) -> None:
        nonlocal is_embedded
        if any(isinstance(each, nn.Parameter) for each in arguments):
            is_embedded |= any(
                each.shape == ids.shape and each.to(ids.device).equal(ids) for each in arguments
            )

    with suppress(Refused), runner.afresh(), EachOperation(note):
        runner.forward(runner.values)
    return is_embedded


def segment_isolation(runner: Runner) -> Result:
    if not (ports := packing_ports(runner)):
        return Result("skipped", "no input holds segment ids, or position ids that restart")
    return find_leak(
        runner,
        partial(_trials, runner),
        passed=f"every pair of the documents that {listing(ports)} marks",
        failed="{output} depends on another document, {input}",
    )


def _documents(timeline: Timeline, values: Values) -> tuple[str, Tensor] | None:
    """Return the port that marks the documents, and each step's document from 0 on. Padding has -1."""
    given = timeline.valid(values)
    for port in sorted(timeline.companions, key=lambda port: port.role != "segments"):
        marks = port.by_step(values[port.name])[..., 0]
        valid = torch.ones_like(marks, dtype=torch.bool) if given is None else given
        marks = marks.expand_as(valid)
        if port.role == "positions":
            # Padding that no mask tells of may have one position throughout, which is no restart.
            following = torch.cat([marks[:, 1:], marks[:, -1:]], 1)
            restarts = (marks < marks.roll(1, 1)) & valid.roll(1, 1) & (following != marks)
            restarts[:, 0] = False
            if len(torch.unique(marks[restarts & valid])) > 1:
                continue  # Documents all start at the same position. These positions are shuffled.
            marks = (restarts & valid).cumsum(1)
        elif port.role != "segments":
            continue
        elif given is None:  # Documents are numbered upwards, so a 0 after a larger id marks padding.
            valid = (marks > 0) | (marks == marks.cummax(1).values)
        numbers = torch.full_like(marks, -1, dtype=torch.long)
        for row, steps in enumerate(valid):
            numbers[row, steps] = torch.unique(marks[row, steps], return_inverse=True)[1]
        if numbers.max() > 0:
            return port.name, numbers
    return None


def _trials(runner: Runner, values: Values, outputs: Mapping[str, Slot], notes: list[str]) -> list[Trial]:
    alignment = Alignment(runner, runner.inputs, values, outputs)
    trials = [
        trial
        for timeline in alignment.timelines
        if (found := _documents(timeline, values))
        if (trial := _trial(alignment, timeline, found[1], values, outputs))
    ]
    if not trials:
        raise NothingToJudge("no output has a step for each step of the packed sequence")
    return trials


def _trial(
    alignment: Alignment, timeline: Timeline, documents: Tensor, values: Values, outputs: Mapping[str, Slot]
) -> Trial | None:
    ports = {port.name: port for port in timeline.ports}
    followers = [
        (n, axis)
        for n, axis in alignment.followers(timeline)
        if alignment.outputs[n].shape[axis] == timeline.size
    ]
    if not followers:
        return None
    documents = documents.expand(next((p.shape[p.batch[0]] for p in ports.values() if p.batch), 1), -1)
    valid = documents >= 0
    probes = []
    for group in separating_groups(int(documents.max()) + 1):
        changed = group[documents] & valid
        kept: dict[str, Tensor] = {}
        for name, axis in followers:
            steps = alignment.outputs[name].at_steps(axis, valid & ~changed)
            kept[name] = steps & kept.get(name, steps)
        probes.append(Probe({name: p.at_steps(p.time[0], changed) for name, p in ports.items()}, kept))

    def spreads(source: str, changed: Tensor, differs: Tensor) -> bool:
        port = ports[source]
        sample = int(occupied(changed, port.batch[0]).nonzero()[0]) if port.batch else 0
        own = documents[sample][occupied(changed, port.time[0])]
        return has_spread(
            differs, port, changed, {timeline.size: valid[sample] & ~torch.isin(documents[sample], own)}
        )

    return Trial(values, outputs, probes, {name: (*p.batch, *p.time) for name, p in ports.items()}, spreads)
