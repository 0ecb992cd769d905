"""Fills blanks with values that fit their meaning."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from neuraltypes.checking.plan import Leaf
from neuraltypes.inputs.outline import Blank
from neuraltypes.running.roles import (
    INTEGERS,
    LENGTHS,
    SPATIAL,
    dims_by_axis,
    marks_padding,
    meaning_of,
    role_of,
)
from neuraltypes.types import elements as meanings
from neuraltypes.types.axes import AxisKind, AxisKindAbstract
from neuraltypes.types.neural_type import NeuralType

Shape = tuple[int, ...]

_NO_TIME_AXIS = 16
"""The longest length, if no input has a time axis."""
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_EVERY_DTYPE = tuple(dict.fromkeys(v for v in vars(torch).values() if isinstance(v, torch.dtype)))
_BOOLEAN_MEANINGS = (meanings.MaskType, meanings.BoolType)
_INTEGER_MEANINGS = (
    *(*LENGTHS, meanings.IntType, meanings.Index, meanings.LabelsType),
    *(meanings.ClassificationTarget, meanings.TokenDurationType),
)


@dataclass(frozen=True)
class Filler:
    """Makes the tensors of one call."""

    shapes: Mapping[Blank, Shape]
    device: torch.device
    floats: torch.dtype
    """The dtype of real numbers, where the port allows it."""
    generator: torch.Generator

    def __call__(self, blank: Blank) -> Any:
        shape, meaning = self.shapes[blank], _meaning_of(blank)
        if hasattr(meaning, "example"):
            with torch.device("meta" if self.device.type == "meta" else "cpu"):
                values = meaning.example(shape, self.generator)
            if not isinstance(values, Tensor):
                return values
            dtype = _dtype(blank, self.floats if values.is_floating_point() else values.dtype)
        elif isinstance(meaning, meanings.StringType) and not blank.leaf.type.strict:
            return "text"
        else:
            dtype = _dtype(blank, _natural_dtype(meaning, self.floats))
            if self.device.type == "meta":
                values = torch.empty(shape, dtype=dtype, device="meta")
            else:
                values = self._values(blank, meaning, dtype)
        return _of_class(blank.leaf.cls, values.to(self.device, dtype))

    def _values(self, blank: Blank, meaning: meanings.ElementType, dtype: torch.dtype) -> Tensor:
        shape = self.shapes[blank]
        options: dict[str, Any] = {"generator": self.generator, "device": "cpu"}
        if isinstance(meaning, LENGTHS):
            longest = self._time_for(blank)
            longest = min(longest, torch.iinfo(dtype).max) if dtype in INTEGERS else longest
            return falling_lengths(math.prod(shape), longest).reshape(shape)
        if isinstance(meaning, meanings.MaskType) and shape:
            return self._mask(blank)
        if isinstance(meaning, meanings.ImageValue) and dtype is torch.uint8:
            return torch.randint(256, shape, **options)
        if not (
            _natural_dtype(meaning, self.floats).is_floating_point
            and (dtype.is_floating_point or dtype.is_complex)
        ):
            # The number of classes is unknown, so use only 0 and 1.
            bits = torch.randperm(math.prod(shape), **options).reshape(shape) % 2
            return bits + 1 if isinstance(meaning, meanings.TokenDurationType) else bits
        exact = dtype if dtype is torch.float64 or dtype.is_complex else torch.float32
        if isinstance(meaning, meanings.ImageValue | meanings.LossType):
            return torch.rand(shape, dtype=exact, **options)
        if isinstance(meaning, meanings.AudioSignal):
            return torch.rand(shape, dtype=exact, **options) * 2 - 1
        noise = torch.randn(shape, dtype=exact, **options)
        if isinstance(meaning, meanings.LogprobsType | meanings.ProbsType):
            normalise = torch.softmax if isinstance(meaning, meanings.ProbsType) else torch.log_softmax
            return normalise(noise, self._class_axis(blank))
        # A spectrogram may or may not have had its logarithm taken.
        return noise.abs() if isinstance(meaning, meanings.SpectrogramType) else noise

    def _roles(self, blank: Blank) -> list[AxisKindAbstract]:
        return [role_of(dim) for dim in dims_by_axis(blank.dims, len(self.shapes[blank]))]

    def _last_axis(self, blank: Blank, wanted: Callable[[AxisKindAbstract], bool]) -> int | None:
        return max((at for at, role in enumerate(self._roles(blank)) if wanted(role)), default=None)

    def _class_axis(self, blank: Blank) -> int:
        axis = self._last_axis(blank, lambda role: role not in (AxisKind.Batch, AxisKind.Time, *SPATIAL))
        return -1 if axis is None else axis

    @cached_property
    def _all_lengths(self) -> dict[Blank, int]:
        """Each blank that holds lengths, with its place among those."""
        found = (blank for blank in self.shapes if isinstance(_meaning_of(blank), LENGTHS))
        return {blank: at for at, blank in enumerate(found)}

    @cached_property
    def _times(self) -> dict[str, int]:
        """The size of each sequence's time axis, by name. Where none has one, the second axis stands in."""
        roles = {blank: self._roles(blank) for blank in self.shapes if blank not in self._all_lengths}
        timed = {blank: axes.index(AxisKind.Time) for blank, axes in roles.items() if AxisKind.Time in axes}
        timed = timed or {blank: 1 for blank, axes in roles.items() if len(axes) > 1}
        times: dict[str, int] = {}
        for blank, axis in timed.items():
            times.setdefault(blank.name, self.shapes[blank][axis])
        return times

    def _time_for(self, lengths: Blank) -> int:
        """Find the sequence that `lengths` measures: by name, as `targets` for `target_lens`, or by order."""
        stem = re.sub(r"[._]?(lengths?|lens?)$", "", lengths.name)
        if stem in self._times:
            return self._times[stem]
        alike = [name for name in self._times if name.startswith(stem) or stem.startswith(name)]
        times = [self._times[name] for name in alike or self._times]
        if len(times) == len(self._all_lengths):
            return times[self._all_lengths[lengths]]
        return min(times, default=_NO_TIME_AXIS)

    def _mask(self, blank: Blank) -> Tensor:
        """Mark the steps that the lengths cover, or what each step may attend to if there is no batch."""
        shape, roles = self.shapes[blank], self._roles(blank)
        time = self._last_axis(blank, lambda role: role is AxisKind.Time)
        time = len(shape) - 1 if time is None else time
        rows = roles.index(AxisKind.Batch) if AxisKind.Batch in roles else 0
        if AxisKind.Batch not in roles and len(shape) == 2 and shape[0] == shape[1]:
            return torch.ones(shape, dtype=torch.bool, device="cpu").tril()
        if rows == time:
            valid = torch.arange(shape[time], device="cpu") < falling_lengths(2, shape[time])[-1]
            return _along(valid, time, len(shape)).expand(shape).contiguous()
        steps = _along(torch.arange(shape[time], device="cpu"), time, len(shape))
        valid = steps < _along(falling_lengths(shape[rows], shape[time]), rows, len(shape))
        return (~valid if marks_padding(blank.name) else valid).expand(shape).contiguous()


def dtype_for(declared: NeuralType, name: str) -> torch.dtype:
    """Return the dtype that suits a port best."""
    blank = Blank((name,), Leaf(declared), None)
    return _dtype(blank, _natural_dtype(_meaning_of(blank), torch.get_default_dtype()))


def holds_floats(blank: Blank) -> bool:
    return dtype_for(blank.leaf.type, blank.name).is_floating_point


def _natural_dtype(meaning: meanings.ElementType, floats: torch.dtype) -> torch.dtype:
    if isinstance(meaning, _BOOLEAN_MEANINGS):
        return torch.bool
    whole = isinstance(meaning, _INTEGER_MEANINGS) and not isinstance(meaning, meanings.RegressionValuesType)
    return torch.int64 if whole else floats


def _meaning_of(blank: Blank) -> meanings.ElementType:
    return meaning_of(blank.leaf.type, blank.name)


def _dtype(blank: Blank, natural: torch.dtype) -> torch.dtype:
    allowed = blank.leaf.type.dtypes
    if allowed is None or natural in allowed:
        return natural
    nearest = _FLOATS if natural.is_floating_point else INTEGERS
    choices = (*nearest, *_FLOATS, *INTEGERS, torch.complex64, *_EVERY_DTYPE)
    for dtype in choices:
        if dtype in allowed:
            return dtype
    raise ValueError(f"torch has no dtype for {blank.name!r}, which takes {allowed.text}")


def falling_lengths(count: int, longest: int) -> Tensor:
    """Return `longest`, then shorter lengths that fall to half of it, which is the order that RNNs want."""
    lengths = torch.linspace(longest, (longest + 1) // 2, count, dtype=torch.float64, device="cpu")
    return lengths.floor().long()


def _along(values: Tensor, axis: int, rank: int) -> Tensor:
    return values.reshape([len(values) if at == axis else 1 for at in range(rank)])


def _of_class(cls: Any, values: Tensor) -> Any:
    if cls is None or isinstance(values, cls):
        return values
    if cls is torch.nn.Parameter:
        return cls(values, requires_grad=values.is_floating_point())
    return values.cpu().numpy()
