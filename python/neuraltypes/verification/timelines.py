"""Which ports share a time axis, and which port says how long each sample is along it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuraltypes.running.roles import LENGTH_WORDS, PADDING_WORDS, words
from neuraltypes.running.tensor_layouts import Layout
from neuraltypes.verification.runner import Values

_ROLE_WORDS = LENGTH_WORDS | PADDING_WORDS | {"mask", "key"}


@dataclass(frozen=True, eq=False)
class Timeline:
    """One time axis of a call."""

    ports: tuple[Layout, ...]
    """The data along it. Each has exactly one time axis."""
    carriers: tuple[Layout, ...] = ()
    """The lengths and the padding masks."""

    @property
    def size(self) -> int:
        return self.ports[0].shape[self.ports[0].time[0]]

    @property
    def name(self) -> str | None:
        return self.ports[0].dims[self.ports[0].time[0]].name

    def lengths(self, values: Values) -> Tensor | None:
        return _lengths(self.carriers[0], values[self.carriers[0].name]) if self.carriers else None

    def with_lengths(self, values: Values, lengths: Tensor) -> Values:
        """Return `values` with carriers that say `lengths`."""
        changed = dict(values)
        for carrier in self.carriers:
            old = values[carrier.name]
            if carrier.role == "lengths":
                changed[carrier.name] = lengths.to(old)
            else:
                valid = carrier.before(carrier.time[0], lengths).to(old.device)
                changed[carrier.name] = (valid if old.flatten()[0] else ~valid).to(old)
        return changed


def find_timelines(
    layouts: Mapping[str, Layout], values: Values, stands_alone: Callable[[Layout], bool] = lambda _: False
) -> list[Timeline]:
    """Group the ports by time axis, and give each group its carriers.

    NeMo's labels do not say whether two time axes of one size are the same, so `stands_alone` is asked.
    """
    ports = [layout for layout in layouts.values() if layout.role == "data" and len(layout.time) == 1]
    carriers = [layout for layout in layouts.values() if _lengths(layout, values[layout.name]) is not None]
    sizes = [port.shape[port.time[0]] for port in ports]
    groups: dict[object, list[Layout]] = {}
    for port, size in zip(ports, sizes, strict=True):
        key: object = port.dims[port.time[0]].name
        if key is None and sizes.count(size) > 1:
            key = next((_stem(carrier) for carrier in carriers if _is_named_for(carrier, port)), None)
            key = key or (stands_alone(port) and port.name)
        groups.setdefault((key or None, size), []).append(port)
    timelines = [Timeline(tuple(group)) for group in groups.values()]

    for carrier in sorted(carriers, key=lambda c: not any(_is_named_for(c, port) for port in ports)):
        in_order = sum(other.role == carrier.role for other in carriers) == len(timelines)
        if owner := _owner(carrier, timelines, values, list(layouts), in_order):
            timelines[timelines.index(owner)] = replace(owner, carriers=(*owner.carriers, carrier))
    return timelines


def _owner(
    carrier: Layout, timelines: list[Timeline], values: Values, order: list[str], in_order: bool
) -> Timeline | None:
    """Go by the names of axes and ports, then by the longest length, then by the order of the ports."""
    lengths = _lengths(carrier, values[carrier.name])
    assert lengths is not None
    longest = carrier.shape[carrier.time[0]] if carrier.role == "mask" else int(lengths.max())
    axis_name = carrier.dims[carrier.time[0]].name if carrier.role == "mask" else None

    def twins(timeline: Timeline) -> list[Layout]:
        known = timeline.lengths(values)
        return list(timeline.carriers) if known is not None and torch.equal(known, lengths) else []

    def fitness(timeline: Timeline) -> tuple[int, ...]:
        distances = [order.index(carrier.name) - order.index(port.name) for port in timeline.ports]
        nearest = min(distance if distance > 0 else len(order) - distance for distance in distances)
        return (
            axis_name is not None and axis_name == timeline.name,
            any(_is_named_for(carrier, port) for port in timeline.ports),
            any(_is_named_for(twin, port) for twin in twins(timeline) for port in timeline.ports),
            all(other.role != carrier.role for other in timeline.carriers),
            timeline.size == longest,
            0 if in_order else -nearest,
        )

    fitting = [
        timeline
        for timeline in timelines
        if (timeline.size == longest or (timeline.size > longest and carrier.role == "lengths"))
        and (twins(timeline) or not timeline.carriers)
    ]
    return max(fitting, key=fitness, default=None)


def _stem(carrier: Layout) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in words(carrier.name) if word not in _ROLE_WORDS)


def _is_named_for(carrier: Layout, port: Layout) -> bool:
    stem = _stem(carrier)
    return bool(stem) and stem <= {word.removesuffix("s") for word in words(port.name)}


def _lengths(layout: Layout, tensor: Tensor) -> Tensor | None:
    """Return the lengths that a port holds, if it is declared to hold some and does."""
    if not layout.typed or len(layout.batch) != 1 or tensor.numel() == 0:
        return None
    if layout.role == "lengths":
        return None if tensor.is_floating_point() else tensor.long().cpu()
    if layout.role != "mask" or len(layout.time) != 1:
        return None
    batch, time = layout.batch[0], layout.time[0]
    rows = tensor.movedim((batch, time), (0, 1)).reshape(layout.shape[batch], -1).cpu()
    # Masks come with either sign. A padding mask starts with the valid steps, so its first value tells.
    valid = rows == rows[0, 0]
    lengths = valid.sum(1)
    is_binary = rows.shape[1] == layout.shape[time] and torch.equal(rows, rows.bool().to(rows.dtype))
    is_prefix = bool(lengths.all()) and torch.equal(
        valid, torch.arange(rows.shape[1], device="cpu") < lengths[:, None]
    )
    return lengths if is_binary and is_prefix else None
