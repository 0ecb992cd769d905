"""Sets of dtypes, matched by name so that one set serves torch and NumPy."""

import functools
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch

from neuraltypes.torch_internals.dynamo_frames import never_compiled

type DTypeLike = torch.dtype | Literal["float", "int", "bool", "complex"]

FAMILIES = {"float": r"b?float\d", "int": r"u?int\d", "bool": r"bool", "complex": r"b?complex\d"}


@dataclass(frozen=True)
class DTypes:
    """The dtypes that a port takes."""

    text: str
    patterns: tuple[re.Pattern[str], ...]
    """A dtype is in the set if one of these matches the start of its name."""

    @never_compiled
    def __contains__(self, dtype: Any) -> bool:
        return _matches(self.patterns, dtype_name(dtype))


@functools.lru_cache(maxsize=1024)
def _matches(patterns: tuple[re.Pattern[str], ...], name: str) -> bool:
    return any(pattern.match(name) for pattern in patterns)


def named(name: str) -> re.Pattern[str]:
    """Return the pattern for the one dtype called `name`."""
    return re.compile(re.escape(name) + "$")


def parse_dtypes(dtype: DTypeLike | tuple[DTypeLike, ...] | DTypes) -> DTypes:
    """Return the set for the `dtype` argument of `spec`."""
    if isinstance(dtype, DTypes):
        return dtype
    choices = dtype if isinstance(dtype, tuple) else (dtype,)
    if not choices or not all(
        isinstance(choice, torch.dtype) or (isinstance(choice, str) and choice in FAMILIES)
        for choice in choices
    ):
        families = ", ".join(map(repr, FAMILIES))
        raise ValueError(
            f"dtype must be a torch.dtype, one of {families}, or a tuple of those, not {dtype!r}"
        )
    return DTypes(
        " | ".join(map(dtype_name, choices)),
        tuple(
            re.compile(FAMILIES[choice]) if isinstance(choice, str) else named(dtype_name(choice))
            for choice in choices
        ),
    )


def dtype_name(dtype: Any) -> str:
    """Return a name such as `"float32"` for a dtype of torch or NumPy."""
    scalar = getattr(dtype, "type", None)
    if scalar is None or getattr(dtype, "names", None):
        return str(dtype).removeprefix("torch.")
    # NumPy's own name for a number gives its width; for text and dates it gives the length or unit too.
    return str(dtype.name if getattr(dtype, "kind", None) in ("i", "u", "f", "c") else scalar.__name__)
