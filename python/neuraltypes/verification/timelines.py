"""Which ports share a time axis, and which port says how long each sample is along it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuraltypes.running.roles import is_decoders, is_named_for, sign_of_mask, stem_of
from neuraltypes.running.tensor_layouts import Layout
from neuraltypes.verification.runner import Values


@dataclass(frozen=True, eq=False)
class Timeline:
    """One time axis of a call."""

    ports: tuple[Layout, ...]
    """The content along it. Each has exactly one time axis."""
    carriers: tuple[Layout, ...] = ()
    """The lengths and the padding masks."""
    companions: tuple[Layout, ...] = ()
    """The labels, positions and segment ids of its steps."""

    @property
    def size(self) -> int:
        return self.ports[0].shape[self.ports[0].time[0]]

    @property
    def name(self) -> str | None:
        return self.ports[0].dims[self.ports[0].time[0]].name

    @property
    def is_decoders(self) -> bool:
        return self.name == "decoder" or any(is_decoders(port.name) for port in self.ports)

    def valid(self, values: Values) -> Tensor | None:
        """Return, for each sample and step, whether it is not padding, in at least one choice."""
        if not self.carriers:
            return None
        return _valid(self.carriers[0], values[self.carriers[0].name], self.size)

    def valid_by_choice(self, values: Values) -> Tensor | None:
        """Return `valid` for each sample, choice and step, if the choices of a sample differ in it."""
        if not self.carriers or not (mask := self.carriers[0]).has_choices:
            return None
        valid = values[mask.name].cpu().bool() == _sign(mask, values[mask.name])
        return None if (valid == valid[:, :1]).all() else valid

    def with_valid(self, values: Values, valid: Tensor) -> dict[str, Tensor]:
        """Return `values` with carriers that say `valid`."""
        changed = dict(values)
        for carrier in self.carriers:
            old = values[carrier.name]
            if carrier.role == "lengths":
                changed[carrier.name] = valid.sum(1).to(old)
                continue
            mask = carrier.at_steps(carrier.time[0], valid if _sign(carrier, old) else ~valid).to(old)
            mask = mask.expand_as(old).contiguous()
            changed[carrier.name] = (
                mask.masked_fill(mask != 0, carrier.hides_with) if carrier.hides_with else mask
            )
        return changed


def first_steps(counts: Tensor, size: int) -> Tensor:
    """Return, for each sample and step, whether the step is among the first `counts[sample]`."""
    return torch.arange(size, device="cpu") < counts[:, None]


def is_padded_at_the_end(valid: Tensor) -> bool:
    return torch.equal(valid, first_steps(valid.sum(1), valid.shape[1]))


def find_timelines(
    layouts: Mapping[str, Layout], values: Values, stands_alone: Callable[[Layout], bool] = lambda _: False
) -> list[Timeline]:
    """Group the ports by time axis, and give each group its carriers.

    NeMo's labels do not say whether two time axes of one size are the same, so `stands_alone` is asked.
    """
    carriers = [layout for layout in layouts.values() if _valid(layout, values[layout.name]) is not None]
    timed = [layout for layout in layouts.values() if layout.role != "mask" and len(layout.time) == 1]
    measured = [port for port in timed if any(_is_named_for(carrier, port) for carrier in carriers)]
    ports = [port for port in timed if port.role in ("data", "ids") or (port.is_content and port in measured)]
    sizes = [port.shape[port.time[0]] for port in ports]
    groups: dict[object, list[Layout]] = {}
    for port, size in zip(ports, sizes, strict=True):
        key: object = port.dims[port.time[0]].name
        if key is None and sizes.count(size) > 1:
            key = next((stem_of(carrier.name) for carrier in carriers if _is_named_for(carrier, port)), None)
            key = key or (stands_alone(port) and port.name)
        # A type such as "B T" is often given to both sides of an encoder-decoder.
        groups.setdefault((key or None, size, is_decoders(port.name, surely=True)), []).append(port)
    timelines = [Timeline(tuple(group)) for group in groups.values()]

    for port in (port for port in timed if port not in ports):
        if host := _host(port, timelines):
            timelines[timelines.index(host)] = replace(host, companions=(*host.companions, port))
        elif port.is_content:  # Such labels are a sequence of their own, which a decoder may be fed.
            timelines.append(Timeline((port,)))
    for carrier in sorted(carriers, key=lambda c: not any(_is_named_for(c, port) for port in ports)):
        in_order = sum(other.role == carrier.role for other in carriers) == len(timelines)
        if owner := _owner(carrier, timelines, values, list(layouts), in_order):
            timelines[timelines.index(owner)] = replace(owner, carriers=(*owner.carriers, carrier))
    return timelines


def _host(companion: Layout, timelines: list[Timeline]) -> Timeline | None:
    name = companion.dims[companion.time[0]].name
    fitting = [timeline for timeline in timelines if timeline.size == companion.shape[companion.time[0]]]
    decoding = [timeline for timeline in fitting if timeline.is_decoders and companion.role == "labels"]
    return next(iter(decoding or [timeline for timeline in fitting if name in (None, timeline.name)]), None)


def _owner(
    carrier: Layout, timelines: list[Timeline], values: Values, order: list[str], in_order: bool
) -> Timeline | None:
    """Go by the names of axes and ports, then by the longest length, then by the order of the ports."""
    valid = _valid(carrier, values[carrier.name])
    assert valid is not None
    longest = valid.shape[1]
    axis_name = carrier.dims[carrier.time[0]].name if carrier.role == "mask" else None

    def twins(timeline: Timeline) -> list[Layout]:
        known = timeline.valid(values)
        return (
            list(timeline.carriers) if known is not None and torch.equal(known.sum(1), valid.sum(1)) else []
        )

    def fitness(timeline: Timeline) -> tuple[int, ...]:
        distances = [order.index(carrier.name) - order.index(port.name) for port in timeline.ports]
        nearest = min(distance if distance > 0 else len(order) - distance for distance in distances)
        return (
            axis_name is not None and axis_name == timeline.name,
            any(_is_named_for(carrier, port) for port in timeline.ports),
            any(_is_named_for(twin, port) for twin in twins(timeline) for port in timeline.ports),
            is_decoders(carrier.name) == timeline.is_decoders or carrier.role == "lengths",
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


def _is_named_for(carrier: Layout, port: Layout) -> bool:
    return is_named_for(carrier.name, port.name)


def _valid(layout: Layout, tensor: Tensor, size: int | None = None) -> Tensor | None:
    """Return the valid steps of each sample, if the port says which those are. Lengths count up to `size`."""
    if not layout.tells_padding or len(layout.batch) != 1 or tensor.numel() == 0:
        return None
    if layout.role == "lengths":
        lengths = tensor.cpu()
        return (
            None if tensor.is_floating_point() else first_steps(lengths, size or max(int(lengths.max()), 0))
        )
    if len(layout.time) != 1 or (sign := _sign(layout, tensor)) is None:
        return None
    return (layout.by_step(tensor).bool() == sign).any(2)


def _sign(mask: Layout, tensor: Tensor) -> bool | None:
    """Return the value of a mask at the valid steps, or `None` if it does not look like a padding mask.

    Masks come with either sign. Where the name does not tell, padding is at the end, or else at the start.
    """
    if mask.hides_with:
        return False
    rows = mask.by_step(tensor)
    if (rows.shape[2] != 1 and not mask.has_choices) or not torch.equal(rows, rows.bool().to(rows.dtype)):
        return None
    if (named := sign_of_mask(mask.name)) is not None and (rows == named).flatten(1).any(1).all():
        return named
    rows = rows.mT.flatten(0, 1).bool()
    for ordered in rows, rows.flip(1):
        valid = ordered == (sign := bool(ordered[0, 0]))
        if valid[:, 0].all() and is_padded_at_the_end(valid):
            return sign
    return None
