"""Groups the ports that share a time axis, with the lengths or masks that mark their padding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neuraltypes.running.roles import is_for_decoder, is_named_for, sign_of_mask, stem_of
from neuraltypes.running.tensor_layouts import Layout
from neuraltypes.verification.runner import Values


@dataclass(frozen=True, eq=False)
class Timeline:
    """One time axis of a call."""

    ports: tuple[Layout, ...]
    """The content along it. Each has exactly one time axis."""
    markers: tuple[Layout, ...] = ()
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
    def is_for_decoder(self) -> bool:
        return self.name == "decoder" or any(is_for_decoder(port.name) for port in self.ports)

    def valid(self, values: Values) -> Tensor | None:
        """Return, for each sample and step, whether it is not padding, in at least one choice."""
        if not self.markers:
            return None
        return _valid(self.markers[0], values[self.markers[0].name], self.size)

    def valid_by_choice(self, values: Values) -> Tensor | None:
        """Return `valid` for each sample, choice and step, if the choices of a sample differ in it."""
        if not self.markers or not (mask := self.markers[0]).has_choices:
            return None
        valid = values[mask.name].cpu().bool() == bool(_sign(mask, values[mask.name]))
        return None if (valid == valid[:, :1]).all() else valid

    def with_valid(self, values: Values, valid: Tensor) -> dict[str, Tensor]:
        """Return `values` with lengths and masks that mark the steps in `valid`."""
        changed = dict(values)
        for marker in self.markers:
            old = values[marker.name]
            if marker.role == "lengths":
                changed[marker.name] = valid.sum(1).to(old)
                continue
            mask = marker.at_steps(marker.time[0], valid if _sign(marker, old) else ~valid).to(old)
            mask = mask.expand_as(old).contiguous()
            changed[marker.name] = (
                mask.masked_fill(mask != 0, marker.hides_with) if marker.hides_with else mask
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
    """Group the ports by time axis, and give each group its markers.

    NeMo's spelling does not say whether two time axes of one size are the same. `stands_alone` tells whether
    the model runs when only one port is shortened.
    """
    markers = [layout for layout in layouts.values() if _valid(layout, values[layout.name]) is not None]
    timed = [layout for layout in layouts.values() if layout.role != "mask" and len(layout.time) == 1]
    measured = [port for port in timed if any(_is_named_for(marker, port) for marker in markers)]
    ports = [port for port in timed if port.role in ("data", "ids") or (port.is_content and port in measured)]
    sizes = [port.shape[port.time[0]] for port in ports]
    groups: dict[object, list[Layout]] = {}
    for port, size in zip(ports, sizes, strict=True):
        key: object = port.dims[port.time[0]].name
        if key is None and sizes.count(size) > 1:
            key = next((stem_of(marker.name) for marker in markers if _is_named_for(marker, port)), None)
            key = key or (stands_alone(port) and port.name)
        # A type such as "B T" is often given to both sides of an encoder-decoder.
        groups.setdefault((key or None, size, is_for_decoder(port.name, surely=True)), []).append(port)
    timelines = [Timeline(tuple(group)) for group in groups.values()]

    for port in (port for port in timed if port not in ports):
        if host := _host(port, timelines):
            timelines[timelines.index(host)] = replace(host, companions=(*host.companions, port))
        elif port.is_content:  # Such labels are a sequence of their own, which a decoder may be fed.
            timelines.append(Timeline((port,)))
    for marker in sorted(markers, key=lambda m: not any(_is_named_for(m, port) for port in ports)):
        in_order = sum(other.role == marker.role for other in markers) == len(timelines)
        if owner := _owner(marker, timelines, values, list(layouts), in_order):
            timelines[timelines.index(owner)] = replace(owner, markers=(*owner.markers, marker))
    return timelines


def _host(companion: Layout, timelines: list[Timeline]) -> Timeline | None:
    name = companion.dims[companion.time[0]].name
    fitting = [timeline for timeline in timelines if timeline.size == companion.shape[companion.time[0]]]
    decoding = [timeline for timeline in fitting if timeline.is_for_decoder and companion.role == "labels"]
    return next(iter(decoding or [timeline for timeline in fitting if name in (None, timeline.name)]), None)


def _owner(
    marker: Layout, timelines: list[Timeline], values: Values, order: list[str], in_order: bool
) -> Timeline | None:
    """Return the timeline of some lengths or a mask: by names, then by the longest length, then by order."""
    valid = _valid(marker, values[marker.name])
    assert valid is not None
    longest = valid.shape[1]
    axis_name = marker.dims[marker.time[0]].name if marker.role == "mask" else None

    def twins(timeline: Timeline) -> list[Layout]:
        known = timeline.valid(values)
        return list(timeline.markers) if known is not None and torch.equal(known.sum(1), valid.sum(1)) else []

    def fitness(timeline: Timeline) -> tuple[int, ...]:
        distances = [order.index(marker.name) - order.index(port.name) for port in timeline.ports]
        nearest = min(distance if distance > 0 else len(order) - distance for distance in distances)
        return (
            axis_name is not None and axis_name == timeline.name,
            any(_is_named_for(marker, port) for port in timeline.ports),
            any(_is_named_for(twin, port) for twin in twins(timeline) for port in timeline.ports),
            is_for_decoder(marker.name) == timeline.is_for_decoder or marker.role == "lengths",
            all(other.role != marker.role for other in timeline.markers),
            timeline.size == longest,
            0 if in_order else -nearest,
        )

    fitting = [
        timeline
        for timeline in timelines
        if (timeline.size == longest or (timeline.size > longest and marker.role == "lengths"))
        and (twins(timeline) or not timeline.markers)
    ]
    return max(fitting, key=fitness, default=None)


def _is_named_for(marker: Layout, port: Layout) -> bool:
    return is_named_for(marker.name, port.name)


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
