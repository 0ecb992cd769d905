"""Chooses the sizes that a declaration leaves free, and works out each tensor's shape."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from neuraltypes.inputs.outline import ITEMS, Blank, Outline
from neuraltypes.running.roles import SPATIAL, batch_dims, could_be_batch, role_of
from neuraltypes.running.subject import Subject
from neuraltypes.types.axes import AxisKind, AxisKindAbstract
from neuraltypes.types.elements import AudioSignal
from neuraltypes.types.formulas import Formula, Lookup, evaluate, operands
from neuraltypes.types.shapes import Dim

type Sizes = dict[str, Any]
"""A number for each key, or a tuple of numbers for a key that covers a run of axes."""

# The first guess and the step to the next. Strides and reshapes like long axes in multiples of 8.
_BATCH, _FEATURES, _LONG, _AUDIO = (3, 2), (4, 2), (16, 8), (4000, 800)
_REACH = 1024
"""How far a guess may grow for the sake of a formula."""


class FreeSizes:
    """The free sizes of an outline.

    A named axis goes by its name, one in NeMo's spelling by its label, and any other by its position, as
    in `_1`. An axis that binds no name can also be sized alone, as in `x.shape[1]`.
    """

    def __init__(self, subject: Subject, outline: Outline) -> None:
        self.subject, self.outline = subject, outline
        self.roles: dict[str, AxisKindAbstract] = {}
        """The key of each free size, with what its axes are for."""
        self.alone: dict[str, str] = {}
        """The keys such as `x.shape[1]`, each with the key that it otherwise follows."""
        self._runs: set[str] = set()
        self._audio: set[str] = set()
        self._ragged: set[str] = set()
        self._formulas: dict[Formula, str] = {}
        self._batch = _batch_dim([blank.dims for blank in outline.blanks])
        self.batch: str | None = None
        """The key of the batch size, if there is one."""
        self.keys = {
            blank: [self._add(blank, at) for at in range(len(blank.dims))] for blank in outline.blanks
        }
        names = (part for formula in self._formulas for part in operands(formula) if isinstance(part, str))
        for name in (*names, *outline.numbers):
            self.roles.setdefault(name, role_of(Dim(name)))

    def _add(self, blank: Blank, at: int) -> str | None:
        dim = blank.dims[at]
        if dim.formula is not None:
            self._formulas.setdefault(dim.formula, dim.text)
            return None
        key = _key(dim, at)
        if self._batch and _is_batch(dim, self._batch, leading=at == 0 and blank.item is None):
            key = self.batch = _key(self._batch, 0) if self._batch.name else "B"
        self.roles.setdefault(key, AxisKind.Batch if key == self.batch else role_of(dim))
        if dim.variadic:
            self._runs.add(key)
        if dim.text == "_" and blank.item is not None:
            self._ragged.add(key)
        if dim.name is None:
            self.alone[key_of_axis(blank, at)] = key
        if isinstance(blank.leaf.type.elements_type, AudioSignal) and role_of(dim) is AxisKind.Time:
            self._audio.add(key)
        return key

    def role(self, key: str) -> AxisKindAbstract:
        return self.roles[self.alone.get(key, key)]

    def read(self, sizes: Mapping[str, Any]) -> Sizes:
        """Return a user's sizes under their keys, or raise `ValueError`."""
        given = {self._key_for(str(name)): size for name, size in sizes.items()}
        for key, size in given.items():
            is_run = isinstance(size, tuple | list) and self.alone.get(key, key) in self._runs
            parts = size if is_run else [size]
            if not all(
                hasattr(part, "__index__") and not isinstance(part, bool) and part >= 0 for part in parts
            ):
                raise ValueError(f"the size of {key} must be a whole number, 0 or more, not {size!r}")
            given[key] = tuple(map(operator.index, size)) if is_run else operator.index(size)
        return given

    def _key_for(self, name: str) -> str:
        spellings = [name, name.lstrip("*")]
        with suppress(ValueError):
            kind = AxisKind.from_str(name)
            if kind is AxisKind.Batch and self.batch:
                spellings.append(self.batch)
            spellings += [key for key in self.alone.values() if self.roles[key] is kind]
            alike = [key for key, role in self.roles.items() if role is kind]
            if kind is AxisKind.Time and len(alike) == 1:
                spellings += alike
        for key in spellings:
            if key in self.roles or key in self.alone:
                return key
        known = ", ".join(self.roles) or "none"
        raise ValueError(f"{self.subject.name} has no free size called {name!r}. Its free sizes are: {known}")

    def guess(self, given: Sizes) -> Sizes:
        """Complete `given` with sizes that differ from each other and from each size that is known."""
        sizes = dict(given)
        taken = {*given.values(), *self._constants()}
        series: dict[tuple[int, int], Iterator[int]] = {}
        free = [key for key in self.roles if key not in given]
        for key in free:
            start = self._start(key)
            numbers = series.setdefault(start, itertools.count(*start))
            sizes[key] = next(number for number in numbers if number not in taken)
            taken.add(sizes[key])
        for formula in self._formulas:
            if not self._suits(formula, sizes):
                self._adapt(formula, sizes, free, taken)
        # A list that may be ragged is, unless the size was given.
        return sizes | {
            f"{key}[{at}]": sizes[key] + at for key in free if key in self._ragged for at in range(ITEMS)
        }

    def _start(self, key: str) -> tuple[int, int]:
        role = self.roles[key]
        if role is AxisKind.Time or role in SPATIAL:
            return _AUDIO if key in self._audio else _LONG
        return _BATCH if role is AxisKind.Batch else _FEATURES

    def _constants(self) -> Iterator[Any]:
        for formula in self._formulas:
            with suppress(KeyError):  # It depends on a free size.
                yield self._evaluate(formula, {})

    def _suits(self, formula: Formula, sizes: Sizes) -> bool:
        with suppress(ArithmeticError):
            size = self._evaluate(formula, sizes)
            return bool(size >= 2 and size == int(size))
        return False

    def _adapt(self, formula: Formula, sizes: Sizes, free: list[str], taken: set[Any]) -> None:
        """Increase one guess until `formula` gives a valid size, while the valid formulas stay valid."""
        kept = [formula, *(other for other in self._formulas if self._suits(other, sizes))]
        names = [part for part in operands(formula) if part in free]
        for step, name in itertools.product(range(1, _REACH), map(str, names)):
            size = sizes[name] + step
            if size not in taken and all(self._suits(other, sizes | {name: size}) for other in kept):
                sizes[name] = size
                taken.add(size)
                return

    def extents(self, blank: Blank, sizes: Sizes) -> list[tuple[int, ...]]:
        """Return the sizes of the axes that each dim of `blank` covers."""
        extents = []
        size: Any
        for at, (dim, key) in enumerate(zip(blank.dims, self.keys[blank], strict=True)):
            if key is None:
                size = self._formula_size(dim, sizes)
            else:
                size = sizes.get(key_of_axis(blank, at), sizes.get(f"{key}[{blank.item}]", sizes[key]))
            extents.append(size if isinstance(size, tuple) else (size,))
        return extents

    def shape(self, blank: Blank, sizes: Sizes) -> tuple[int, ...]:
        return tuple(itertools.chain(*self.extents(blank, sizes)))

    def _formula_size(self, dim: Dim, sizes: Sizes) -> int:
        assert dim.formula is not None
        try:
            size = self._evaluate(dim.formula, sizes)
        except ArithmeticError:
            size = -1
        if size < 0 or size != int(size):
            used = ", ".join(f"{name}={sizes[name]}" for name in sizes if name in operands(dim.formula))
            raise ValueError(f"{self.subject.name}: the axis {dim.text} has no size with {used}; pass others")
        return int(size)

    def _evaluate(self, formula: Formula, sizes: Sizes) -> Any:
        def value_of(operand: str | Lookup) -> Any:
            if isinstance(operand, str):
                return sizes[operand]
            return operand.function(*(self._argument(name, sizes) for name in operand.arguments))

        return evaluate(formula, value_of)

    def _argument(self, name: str, sizes: Sizes) -> Any:
        """Return what a `{...}` sees of an argument."""
        assert self.subject.plan
        port = self.subject.plan.by_name[name]
        if port.position < len(self.subject.bound):
            return self.subject.instance
        if name in self.outline.builders:
            return self.outline.builders[name](
                lambda blank: torch.empty(self.shape(blank, sizes), device="meta")
            )
        return sizes[name] if name in self.outline.numbers else port.default


def _batch_dim(shapes: Sequence[Sequence[Dim]]) -> Dim | None:
    """Return an axis that is called the batch, or else the very first one if it is nothing else."""
    dims = [dim for shape in shapes for dim in shape]
    called = (dim for dim in batch_dims(shapes) if dim.formula is None)
    first = (dim for dim in dims[:1] if could_be_batch(dim))
    return next(called, None) or next(first, None)


def _is_batch(dim: Dim, batch: Dim | None, *, leading: bool) -> bool:
    """Tell whether `dim` has the size of `batch`. An unnamed one does if it leads a tensor outside a list."""
    if batch is None or dim.formula is not None:
        return False
    if dim.name is None and role_of(dim) is AxisKind.Any:
        return leading
    return (dim.name or dim.text) == (batch.name or batch.text)


def _key(dim: Dim, at: int) -> str:
    return (dim.name or "").lstrip("*") or (f"_{at}" if dim.text in ("_", "any") else dim.text)


def key_of_axis(blank: Blank, at: int) -> str:
    """Return the key that sizes one axis alone."""
    return f"{blank.name}.shape[{at}]"
