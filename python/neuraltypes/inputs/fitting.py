"""Tries guessed sizes on a model, and corrects those that its weights fix."""

import itertools
import math
import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from neuraltypes.inputs.free_sizes import FreeSizes, Sizes
from neuraltypes.inputs.transcripts import alignable_sizes
from neuraltypes.running.roles import SPATIAL
from neuraltypes.running.text import place_of
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.exceptions import NeuralTypeError

_MAX_ATTEMPTS = 60
"""How many corrections are tried for one failure."""
_MAX_ELEMENTS, _MAX_GROWTH = 2**22, 256
"""A correction may give a tensor this many elements, or else this many times those of the first guess."""
_MAX_STEPS = 1024
"""The longest batch or time axis that is tried, since attention takes memory in its square."""
_IMAGE_SIZES = (28, 32, 64, 224)
_OPEN = (AxisKind.Batch, AxisKind.Time)
"""The axes that weights should not fix. If they seem to, axes may be mixed up, so the user decides."""


class GuessError(ValueError):
    """The model does not run on guessed sizes."""

    inputs: dict[str, Any]
    """The arguments that got furthest with a free batch and time axis, for a tool to look into."""


class _Progress(TorchFunctionMode):
    """Counts the operations that succeed. One that a loop repeats counts once."""

    def __init__(self) -> None:
        super().__init__()
        self.done: set[Any] = set()
        self.work = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if is_dynamo_compiling():  # `torch.cond` compiles its branches, and any mode with them.
            return result
        caller = sys._getframe(1)
        weights = (id(argument) for argument in args if type(argument) is nn.Parameter)
        self.done.add((caller.f_code, caller.f_lasti, getattr(func, "__name__", ""), *weights))
        self.work += 1
        return result


@dataclass(frozen=True)
class _Attempt:
    sizes: Sizes
    error: Exception | None
    progress: int
    work: int
    corrections: Sizes

    @property
    def numbers(self) -> list[int]:
        """The numbers that the error mentions, as in `3x80` but not in `Float16`."""
        return [int(number) for number in re.findall(r"(?<![\d.A-Za-wyz])\d{1,7}(?!\d)", str(self.error))]

    @property
    def error_pattern(self) -> str:
        return re.sub(r"\d+", "", repr(self.error))


@dataclass(frozen=True)
class Fitting:
    free: FreeSizes
    given: Sizes
    make: Callable[[Sizes], dict[str, Any]]
    call: Callable[..., Any]
    on_meta: bool

    def fitted(self) -> Sizes:
        """Return sizes on which the model runs, or raise a `GuessError` that says which one to pass."""
        attempt = self._attempt({})
        error_patterns = {attempt.error_pattern}
        fixed: list[str] = []
        furthest = attempt
        while attempt.error is not None and (found := self._improve(attempt, error_patterns)):
            attempt, exact = found
            error_patterns.add(attempt.error_pattern)
            fixed += [key for key in exact if self.free.role(key) in _OPEN]
            furthest = furthest if fixed else attempt
        if attempt.error is None and fixed:
            needed = {key: attempt.sizes[key] for key in fixed}
            raise self._error(
                furthest,
                f"{self.free.subject.name} fails on the guessed sizes, and runs with {_show(needed)}. "
                f"If a batch or time axis is meant to be fixed, pass sizes={needed!r} to example_inputs.",
            )
        if attempt.error is None:
            moves = alignable_sizes(self.free, self.given, attempt.sizes)
            aligned = (self._attempt(attempt.corrections | move) for move in moves)
            return next((each for each in aligned if each.error is None), attempt).sizes
        # The checker's own message is clearer, and the user gets it on making the call.
        if isinstance(attempt.error, NeuralTypeError):
            return furthest.sizes
        raise self._error(furthest, self._explain(attempt))

    def _error(self, furthest: _Attempt, message: str) -> GuessError:
        error = GuessError(message)
        error.inputs, error.__cause__ = self.make(furthest.sizes), furthest.error
        return error

    def _attempt(self, corrections: Sizes) -> _Attempt:
        sizes = self.free.guess(self.given | corrections)
        inputs, error = self.make(sizes), None
        try:
            with warnings.catch_warnings(), _Progress() as progress:
                warnings.simplefilter("ignore")
                self.call(**inputs)
        except Exception as caught:  # noqa: BLE001
            needs_values = self.on_meta and re.search(r"meta|data.dependent", str(caught), re.IGNORECASE)
            error = None if needs_values or _is_the_models_fault(caught) else caught
        return _Attempt(sizes, error, len(progress.done), progress.work, corrections)

    def _improve(self, failed: _Attempt, error_patterns: set[str]) -> tuple[_Attempt, Sizes] | None:
        """Return an attempt that gets further, and the sizes that had to be exactly so for it."""
        sideways, loops = None, False
        moves = itertools.chain(
            ((move, False) for move in self._longer(failed, (2,))),
            ((move, True) for move in self._exact(failed, open_axes=False)),
            ((move, False) for move in self._longer(failed, (4, 16, 64)) if not loops),
            ((move, True) for move in self._exact(failed, open_axes=True)),
        )
        possible = (entry for entry in moves if self._is_possible(failed.corrections | entry[0]))
        for move, exact in itertools.islice(possible, _MAX_ATTEMPTS):
            attempt = self._attempt(failed.corrections | move)
            # If Python loops over the steps, longer attempts would only take longer to fail.
            loops = loops or (not exact and attempt.work > failed.work)
            if attempt.error is None or attempt.progress > failed.progress:
                return attempt, move if exact else {}
            # One operation can fail for two reasons, as a convolution does on channels and on length.
            if attempt.progress == failed.progress and attempt.error_pattern not in error_patterns:
                sideways = sideways or (attempt, move if exact else {})
        return sideways

    def _guessed(self, attempt: _Attempt) -> Sizes:
        return {key: attempt.sizes[key] for key in self.free.roles if key not in self.given}

    def _longer(self, failed: _Attempt, factors: tuple[int, ...]) -> Iterator[Sizes]:
        """Lengthen time, height and width, which may be too short for a kernel or a stride."""
        keys = [key for key in self._guessed(failed) if self.free.role(key) in (AxisKind.Time, *SPATIAL)]
        if keys and not isinstance(failed.error, NeuralTypeError):
            yield from ({key: failed.sizes[key] * factor for key in keys} for factor in factors)

    def _exact(self, failed: _Attempt, *, open_axes: bool) -> Iterator[Sizes]:
        """Give one axis, or both sides of an image, a number from the error or from where it arose."""
        sizes, mentioned = self._correctable(failed), failed.numbers
        keys = [key for key in sizes if (self.free.role(key) in _OPEN) == open_axes]
        numbers = [*mentioned, *_sizes_near(failed.error)]
        numbers += [number + 1 for number in numbers]  # It may be an index, such as that of CTC's blank.
        # Try a number last if it is one of the guesses: the error probably just repeats it.
        numbers = sorted(filter(None, dict.fromkeys(numbers)), key=lambda n: n == 1 or n in sizes.values())
        suspects = [key for key in keys if sizes[key] in mentioned]
        likely = [{key: n} for key in suspects for n in numbers if n in mentioned]
        sides = [key for key in keys if key in self.free.roles and self.free.role(key) in SPATIAL]
        squares = [dict.fromkeys(sides, n) for n in (*_IMAGE_SIZES, *numbers) if len(sides) > 1]
        others = ({key: n} for n in numbers for key in keys if {key: n} not in likely)
        for move in itertools.chain(
            likely, _aligned(failed, {key: sizes[key] for key in suspects}), squares, others
        ):
            if any(sizes[key] != number for key, number in move.items()):
                yield move

    def _correctable(self, attempt: _Attempt) -> Sizes:
        """Return the guesses, and then each axis that shares one with others but need not."""
        sizes, sharing = self._guessed(attempt), Counter(self.free.alone.values())
        return sizes | {
            key: attempt.sizes.get(key, sizes[label])
            for key, label in self.free.alone.items()
            if label in sizes and sharing[label] > 1 and key not in self.given
        }

    def _is_possible(self, corrections: Sizes) -> bool:
        if any(
            self.free.role(key) in (*_OPEN, *SPATIAL) and n > _MAX_STEPS for key, n in corrections.items()
        ):
            return False
        try:
            elements = self._elements(corrections)
        except ValueError:
            return False
        return self.on_meta or elements <= max(_MAX_ELEMENTS, _MAX_GROWTH * self._elements({}))

    def _elements(self, corrections: Sizes) -> int:
        sizes = self.free.guess(self.given | corrections)
        return max(
            (math.prod(self.free.shape(blank, sizes)) for blank in self.free.outline.blanks), default=0
        )

    def _explain(self, failed: _Attempt) -> str:
        assert failed.error
        guessed = self._guessed(failed)
        sizes = guessed | self.given
        unsettled = [key for key in sizes if self.free.role(key) is not AxisKind.Batch] or list(sizes)
        suspects = [key for key in unsettled if sizes[key] in failed.numbers] or unsettled
        wanted = ", ".join(f"{key!r}: ..." for key in suspects)
        given = f" and the given {_show(self.given)}" if self.given else ""
        place = f" ({at})" if (at := place_of(failed.error)) else ""
        return (
            f"{self.free.subject.name} fails on the guessed sizes {_show(guessed)}{given}\n"
            f"  error     {type(failed.error).__name__}: {str(failed.error)[:500]}{place}\n"
            f"  hint      pass sizes={{{wanted}}} to example_inputs; if no size is at fault, declare "
            "the dtype or the meaning, or define input_example()"
        )


def _aligned(failed: _Attempt, guesses: Sizes) -> Iterator[Sizes]:
    """Correct several axes at once from two shapes, as in "expected (1, 7, 5), got [6, 7, 16]"."""
    texts = re.findall(r"[\[(](\d+(?:, \d+)+)[\])]", str(failed.error))
    for got, wanted in itertools.permutations((text.split(", ") for text in texts[:4]), 2):
        if len(got) == len(wanted):
            changes = {int(old): int(new) for old, new in zip(got, wanted, strict=True) if old != new}
            yield {key: changes[size] for key, size in guesses.items() if size in changes}


def _is_the_models_fault(error: Exception) -> bool:
    """Tell whether an error is a type violation that no other input sizes would fix."""
    if not isinstance(error, NeuralTypeError):
        return False
    return error.side == "output" or not re.match(r"has (size |\S+=)", error.problem or "")


def _sizes_near(error: Exception | None) -> list[int]:
    """Return the weights' sizes and the whole-number attributes of the module that raised `error`."""
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    owners = [owner for frame, _ in frames if isinstance(owner := frame.f_locals.get("self"), nn.Module)]
    if not owners:
        return []
    weights = [weight for weight in owners[-1].parameters() if not nn.parameter.is_lazy(weight)]
    attributes = [value for value in vars(owners[-1]).values() if type(value) is int]
    return [*attributes, *(size for weight in weights[:2] for size in weight.shape)]


def _show(sizes: Sizes) -> str:
    return ", ".join(f"{key}={size}" for key, size in sizes.items())
