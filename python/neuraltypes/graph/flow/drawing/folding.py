"""Folds runs of similar steps, so that a deep model is shown with one of its layers."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from neuraltypes.graph.flow.tracking.steps import Edge, End, Step

_MIN_REPEATS = 3
_MAX_PERIOD = 512
_NUMBER = re.compile(r"(\d+)")


@dataclass(eq=False)
class Box:
    """Steps that are alike, shown as one."""

    steps: list[Step]
    parts: list[Part]

    @property
    def path(self) -> str:
        """The path that the steps share, such as `blocks.0-23.attention`."""
        pieces = zip(*(_NUMBER.split(step.path) for step in self.steps), strict=True)
        spans = ((min(each, key=_by_value), max(each, key=_by_value)) for each in pieces)
        return "".join(first if first == last else f"{first}-{last}" for first, last in spans)

    @property
    def name(self) -> str:
        return self.path or self.steps[0].function


@dataclass(eq=False)
class Run:
    """Parts that occur `times` in a row."""

    times: int
    parts: list[Part]


type Part = Box | Run


@dataclass(eq=False)
class Folded:
    """The steps of a trace, folded."""

    parts: list[Part] = field(default_factory=list)
    box_of: dict[Step, Box] = field(default_factory=dict)

    def edges(self) -> list[list[Edge]]:
        """Return the edges in groups that look the same, in the order in which they ran."""
        groups: dict[Hashable, list[Edge]] = {}
        for step in _steps_of(self.parts):
            for edge in _edges_of(step):
                found = edge.connection
                looks = found.tensor, found.checked, found.violation and found.violation.problem
                groups.setdefault((self._place(edge.source), self._place(edge.target), looks), []).append(
                    edge
                )
        return list(groups.values())

    def _place(self, end: End | None) -> Hashable:
        return end and (self.box_of[end.step], end.side, end.port)


def fold(steps: Sequence[Step]) -> Folded:
    """Fold wherever the same steps occur three times or more in a row. A fault sets a step apart."""
    folded = Folded()
    likeness: dict[Step, int] = {}
    looks: dict[Hashable, int] = {}

    def classify(step: Step) -> int:
        edges = (*step.inputs, *step.outputs)
        faults = tuple(edge.connection.violation and edge.connection.violation.problem for edge in edges)
        sized = () if step.kind == "operation" else edges  # A join's input sizes may be unknown.
        sizes = tuple(tuple(_NUMBER.findall(edge.connection.tensor)) for edge in sized)
        inner = tuple(map(classify, step.steps))
        key = step.function, _NUMBER.sub("0", step.path), sizes, faults, tuple(step.problems), inner
        likeness[step] = looks.setdefault(key, len(looks))
        return likeness[step]

    def parts_of(rows: Sequence[Sequence[Step]]) -> list[Part]:
        """Fold rows of steps. Each row is one repeat of the same sequence."""
        kinds = [likeness[step] for step in rows[0]]
        parts: list[Part] = []
        at = 0
        while at < len(kinds):
            period, times = _longest_run(kinds, at)
            if times > 1:
                starts = range(at, at + period * times, period)
                parts.append(
                    Run(times, parts_of([row[each : each + period] for row in rows for each in starts]))
                )
            else:
                alike = [row[at] for row in rows]
                box = Box(alike, parts_of([step.steps for step in alike]))
                folded.box_of.update(dict.fromkeys(alike, box))
                parts.append(box)
            at += period * times
        return parts

    for step in steps:
        classify(step)
    folded.parts = parts_of([steps])
    return folded


def _longest_run(kinds: list[int], start: int) -> tuple[int, int]:
    """Return the period and the number of repeats of the longest run from `start`, or `(1, 1)`."""
    best = 1, 1
    for period in range(1, min(_MAX_PERIOD, (len(kinds) - start) // _MIN_REPEATS) + 1):
        if kinds[start + period] != kinds[start]:
            continue
        pattern, times = kinds[start : start + period], 1
        while kinds[start + times * period : start + (times + 1) * period] == pattern:
            times += 1
        if times >= _MIN_REPEATS and period * times > best[0] * best[1]:
            best = period, times
    return best


def _by_value(piece: str) -> tuple[int, str]:
    return len(piece), piece


def _steps_of(parts: list[Part]) -> Iterator[Step]:
    for part in parts:
        yield from part.steps if isinstance(part, Box) else _steps_of(part.parts)


def _edges_of(step: Step) -> Iterator[Edge]:
    yield from step.inputs
    for inner in step.steps:
        yield from _edges_of(inner)
    yield from step.outputs
