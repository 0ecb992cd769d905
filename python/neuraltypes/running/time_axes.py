"""Finds the time axes of inputs that declare none: by their names and sizes, and by asking the model."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from neuraltypes.running.roles import is_for_decoder, is_named_for, usual_port
from neuraltypes.running.tensor_layouts import Layout
from neuraltypes.types.shapes import Dim

_DECODER = Dim("decoder", name="decoder")
_MOST_TRIES = 8
_HIDDEN = -1e3
"""An additive mask has at most this value at the padding."""

type Axes = Mapping[str, int]
"""One axis of each of some inputs."""


class TimeAxes:
    """Completes the layouts of a call's inputs.

    Args:
        layouts: What the types say.
        values: The inputs.
        takes: Tells whether the model runs on some other inputs.
        decodes: Whether the model has a decoder, to which its labels belong.
    """

    def __init__(
        self,
        layouts: Mapping[str, Layout],
        values: Mapping[str, Tensor],
        takes: Callable[[Mapping[str, Tensor]], bool],
        decodes: bool = False,
    ) -> None:
        self.layouts, self._values, self._takes, self._decodes = dict(layouts), values, takes, decodes

    def guess(self, *, insist: bool = False) -> dict[str, Layout]:
        """Return the layouts. With `insist` there is known to be a sequence, so less evidence will do."""
        self._by_choices()
        for layout in self._open():
            self._by_name(layout)
        for layout in self.layouts.values():
            if (
                layout.role == "lengths"
                and layout.batch
                and not self._values[layout.name].is_floating_point()
            ):
                self._by_lengths(layout)
        self._by_sizes()
        mains = [layout for layout in self.layouts.values() if insist and _is_main(layout)]
        decoded = [layout for layout in mains if is_for_decoder(layout.name) and not layout.time]
        for port in ([] if any(layout.time for layout in mains) else mains[:1]) + decoded[:1]:
            self._by_position(self.layouts[port.name])
            self._by_sizes()
        return self.layouts

    def _open(self) -> list[Layout]:
        return [layout for layout in self.layouts.values() if not layout.time and _candidates(layout)]

    def _set(self, name: str, axis: int, dim: Dim | None = None) -> None:
        layout = self.layouts[name]
        dims = list(layout.dims)
        dims[axis] = dims[axis] if dims[axis].name or dim is None else dim
        batch = tuple(at for at in layout.batch if at != axis)
        self.layouts[name] = replace(layout, batch=batch, time=(axis,), dims=tuple(dims))

    def _by_choices(self) -> None:
        """Find inputs of `(batch, choices, time)`.

        Their mask has the shape of the token ids, or of the first three axes of the features. A mask of
        `(batch, queries, keys)` does not.
        """
        for mask in [each for each in self.layouts.values() if each.tells_padding and len(each.shape) == 3]:
            alike = [
                layout
                for layout in self.layouts.values()
                if layout.shape[:3] == mask.shape and layout.batch[:1] == (0,) and layout.time in ((), (2,))
                if layout.role != "data" or len(layout.shape) > 3
            ]
            if mask.shape[1] > 1 and mask in alike and any(map(_is_main, alike)):
                self.layouts |= {
                    each.name: replace(each, batch=(0,), time=(2,), has_choices=True) for each in alike
                }

    def _by_name(self, layout: Layout) -> None:
        is_decoded = self._decodes if layout.role == "labels" else is_for_decoder(layout.name)
        is_shared = layout.role == "positions" and layout.shape[:-1] in ((), (1,))
        dim = _DECODER if is_decoded else None
        if is_shared:
            self._set(layout.name, len(layout.shape) - 1, dim)
        elif layout.batch[:1] != (0,):
            return
        elif layout.role == "mask":
            self._as_padding_mask(layout, dim)
        elif len(axes := _usual_axes(layout) or ()) == 1:
            self._set(layout.name, min(axes), dim)

    def _as_padding_mask(self, layout: Layout, dim: Dim | None) -> None:
        """Such a mask has one entry for each sample and step, also if its shape is `(B, 1, 1, T)`."""
        mask = self._values[layout.name]
        axes = [axis for axis in range(1, mask.ndim) if mask.shape[axis] > 1 or mask.ndim == 2]
        if not layout.tells_padding or len(axes) != 1 or not mask.numel():
            return
        if mask.is_floating_point():
            least = mask.min().item()
            if not mask.any():
                return  # Nothing shows whether it would mark padding with 1 or with -inf.
            if least <= _HIDDEN and ((mask == 0) | (mask == least)).all():
                self.layouts[layout.name] = replace(layout, hides_with=least)
        self._set(layout.name, axes[0], dim)

    def _by_lengths(self, lengths: Layout) -> None:
        longest = int(self._values[lengths.name].max()) if lengths.shape[0] else 0
        order = list(self.layouts)
        fitting = [
            layout
            for layout in self.layouts.values()
            if layout.is_content and layout.batch
            if any(layout.shape[axis] >= longest for axis in layout.time or _candidates(layout))
        ]
        named = [layout for layout in fitting if is_named_for(lengths.name, layout.name)]
        if not fitting or any(layout.time for layout in named or filter(_is_main, fitting)):
            return
        earlier = [layout for layout in fitting if order.index(layout.name) < order.index(lengths.name)]
        port = next(iter(named or [layout for layout in earlier if _is_main(layout)] or fitting))
        axes = [axis for axis in _candidates(port) if port.shape[axis] >= longest]
        axes.sort(key=lambda axis: port.shape[axis] != longest)
        free = (axis for axis in axes if len(axes) > 1 and self._can_cut({port.name: axis}))
        self._set(port.name, next(free, axes[0]))

    def _by_sizes(self) -> None:
        """An axis as long as a time axis is one too, unless the model runs with only the other shortened."""
        timed = [layout for layout in self.layouts.values() if layout.time]
        for size, side in dict.fromkeys((layout.shape[layout.time[0]], _side(layout)) for layout in timed):
            known = [each for each in timed if (each.shape[each.time[0]], _side(each)) == (size, side)]
            options = {
                layout.name: axes
                for layout in self._open()
                if layout.batch and layout.role != "mask" and _side(layout) == side
                if (axes := [axis for axis in _candidates(layout) if layout.shape[axis] == size])
            }
            if not options:
                continue
            choices = [
                {name: axis for name, axis in zip(options, chosen, strict=True) if axis is not None}
                for chosen in itertools.islice(
                    itertools.product(*([None, *a] for a in options.values())), 256
                )
            ]
            choices = sorted((each for each in choices if each or any(map(_is_main, known))), key=len)
            # Keep the last choice too, in which every axis is time.
            choices = [*choices[: _MOST_TRIES - 1], *choices[_MOST_TRIES - 1 :][-1:]]
            cut = {layout.name: layout.time[0] for layout in known}
            taken = (each for each in choices if len(choices) == 1 or self._can_cut(cut | each))
            first = next(iter(options))
            default = {} if any(map(_is_main, known)) else {first: options[first][0]}
            for name, axis in next(taken, default).items():
                self._set(name, axis, known[0].dims[known[0].time[0]])

    def _by_position(self, port: Layout) -> None:
        """Take the only axis beside the batch, the `n` of `b n d`, or the only one that can be shortened."""
        if port.time or not port.batch:
            return
        axes = _candidates(port)
        axes = [axis for axis in axes if port.dims[axis].name == "n"] or axes
        if len(port.shape) > 2 and len(axes) > 1:
            axes = [axis for axis in axes if self._can_cut({port.name: axis})]
        if len(axes) == 1:
            self._set(port.name, axes[0])

    def _can_cut(self, axes: Axes) -> bool:
        size = next(self.layouts[name].shape[axis] for name, axis in axes.items())
        sides = {_side(self.layouts[name]) for name in axes}
        steps = max(size * 3 // 4, 1)
        values = dict(self._values)
        for name, layout in self.layouts.items():
            axis = axes.get(name)
            if axis is not None:
                values[name] = values[name].narrow(axis, 0, steps)
            elif layout.role == "lengths" and (values[name] <= size).all():
                values[name] = values[name].clamp(max=steps)
            elif layout.role == "mask" and _side(layout) in sides:
                values[name] = values[name][*_up_to(steps, size, layout)]
        return self._takes(values)


def _up_to(steps: int, size: int, mask: Layout) -> list[slice]:
    return [
        slice(steps if n == size and at not in mask.batch[:1] else None) for at, n in enumerate(mask.shape)
    ]


def _side(layout: Layout) -> bool:
    """Return `True` for the decoder's side of an encoder-decoder."""
    return is_for_decoder(layout.name, surely=True)


def _is_main(layout: Layout) -> bool:
    return layout.role in ("data", "ids")


def _usual_axes(layout: Layout) -> set[int] | None:
    """Return the axes that may be time by the port's name, or `None` if the name does not tell."""
    usual = usual_port(layout.name)
    shapes = [shape.split() for shape in usual.shapes] if usual else []
    shapes = [shape for shape in shapes if len(shape) == len(layout.shape)]
    return {at for shape in shapes for at, axis in enumerate(shape) if axis in "TU"} if shapes else None


def _candidates(layout: Layout) -> list[int]:
    """Of several axes that have the size of the batch by chance, any but the first may still be time."""
    usual = _usual_axes(layout)
    unsure = layout.batch[1:] if layout.batch_is_guessed else ()
    return [axis for axis in sorted({*layout.open_axes, *unsure}) if usual is None or axis in usual]
