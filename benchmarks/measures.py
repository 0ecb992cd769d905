"""The ways of measuring a case. pytest-benchmark drives the rounds of each."""

import gc
import math
import operator
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest

from benchmarks.results import Result

Call = Callable[[], object]

# A round is short enough to fall between two interruptions, and long enough to dwarf reading the clock.
ROUND_SECONDS = 300e-6
MIN_ROUNDS = 5


@dataclass(frozen=True)
class Overhead:
    """The time that checking adds to `statement`: the median of checked minus bare, over alternating rounds.

    `bare` and `wrong` each replace some of the statement's `names`: the first takes the checker away, and
    the second gives it something to reject (None for a baseline that checks nothing). The time is divided
    by `per`, and is taken `inside()` a context, which lets even `wrong` pass if it `switches_off`.
    """

    statement: str
    names: Mapping[str, object]
    bare: Mapping[str, object]
    wrong: Mapping[str, object] | None
    per: int = 1
    inside: Callable[[], AbstractContextManager[object]] = nullcontext
    switches_off: bool = False
    seconds: float = 0.1

    def take(self, benchmark: Any) -> Result:
        checked, bare = self._timer(), self._timer(self.bare)
        if self.wrong is not None:
            _prove_checking(
                partial(self._timer(self.wrong).timeit, 1),
                partial(self._timer(self.bare, self.wrong).timeit, 1),
            )
        with self.inside():
            if self.switches_off:
                self._timer(self.wrong or {}).timeit(1)  # passes only if the switch works
            once = min(checked.repeat(MIN_ROUNDS, 1))
            loops = math.ceil(ROUND_SECONDS / once)
            bare_times: list[float] = []
            benchmark.pedantic(
                partial(checked.timeit, loops),
                setup=lambda: bare_times.append(_elapsed(partial(bare.timeit, loops), time.perf_counter)),
                rounds=max(MIN_ROUNDS, int(self.seconds / (once * loops))),
            )
        # The best of each would not do: a shared machine can be twice as fast for one round and not the next.
        differences = map(operator.sub, benchmark.stats["data"], bare_times)
        return Result(statistics.median(differences) / loops / self.per, "s")

    def _timer(self, *replacements: Mapping[str, object]) -> timeit.Timer:
        # Each timer compiles the statement anew, so no two share CPython's inline caches.
        names = {name: value for mapping in (self.names, *replacements) for name, value in mapping.items()}
        return timeit.Timer(self.statement, globals=names)


@dataclass(frozen=True)
class ColdOverhead:
    """The time that checking adds to one `module(x=x)` whose `x` comes straight out of real `layers`.

    The layers push the checker's code and data out of the CPU's caches, as they do in a model. Each call is
    timed by itself, and the result is the median of checked minus bare. `wrong` is an `x` to reject.

    `checked` and `bare` take turns as the `forward` of one module. Two modules would not do: Python's inline
    caches in `nn.Module.__call__` favour one class or the other, by as much as a whole check costs.
    """

    module: Any
    checked: Callable[..., object]
    bare: Callable[..., object]
    layers: Call
    wrong: object | None
    rounds: int = 600

    def take(self, benchmark: Any) -> Result:
        if self.wrong is not None:
            _prove_checking(partial(self.checked, x=self.wrong), partial(self.bare, x=self.wrong))
        differences: list[float] = []
        benchmark.pedantic(lambda: differences.append(self._round()), rounds=self.rounds, warmup_rounds=10)
        return Result(statistics.median(differences[-self.rounds :]), "s")

    def _round(self) -> float:
        before, first, second, after = map(self._time, (self.bare, self.checked, self.checked, self.bare))
        return (first + second - before - after) / 2

    def _time(self, forward: Callable[..., object]) -> float:
        module = self.module
        module.forward = forward
        x, clock = self.layers(), time.perf_counter_ns
        start = clock()
        result = module(x=x)
        elapsed = clock() - start
        del result  # Only now, as a model keeps it for the next layer.
        return elapsed * 1e-9


@dataclass(frozen=True)
class Slowdown:
    """The percentage that `checked` adds to `bare`, for calls of milliseconds that differ by microseconds.

    Each round runs bare, checked, checked, bare, which cancels drift, on the CPU clock, which leaves other
    processes out. The result is the median over the rounds.
    `wrong` is a call that the checker rejects, followed by its bare twin (None where nothing checks).
    """

    checked: Call
    bare: Call
    wrong: tuple[Call, Call] | None
    rounds: int = 200

    def take(self, benchmark: Any) -> Result:
        if self.wrong is not None:
            _prove_checking(*self.wrong)
        percentages: list[float] = []
        benchmark.pedantic(lambda: percentages.append(self._round()), rounds=self.rounds, warmup_rounds=3)
        ranked = sorted(percentages[-self.rounds :])
        # The median's rank is binomial, which gives an interval whatever the noise's distribution.
        middle, reach = self.rounds // 2, math.ceil(0.98 * math.sqrt(self.rounds))
        return Result(statistics.median(ranked), "%", (ranked[middle + reach] - ranked[middle - reach]) / 2)

    def _round(self) -> float:
        calls = (self.bare, self.checked, self.checked, self.bare)
        before, first, second, after = (_elapsed(call, time.process_time) for call in calls)
        return 100 * ((first + second) / (before + after) - 1)


@dataclass(frozen=True)
class Duration:
    """The best wall-clock time of a slow call."""

    call: Call
    rounds: int = MIN_ROUNDS

    def take(self, benchmark: Any) -> Result:
        benchmark.pedantic(self.call, rounds=self.rounds, warmup_rounds=1)
        return Result(benchmark.stats["min"], "s")


@dataclass(frozen=True)
class FirstTime:
    """The best CPU time of a call that is slow only once, so that each round has to `prepare` a new one."""

    prepare: Callable[[], Call]
    rounds: int = 3

    def take(self, benchmark: Any) -> Result:
        times: list[float] = []
        benchmark.pedantic(lambda: times.append(self._round()), rounds=self.rounds)
        return Result(min(times), "s")

    def _round(self) -> float:
        call = self.prepare()
        gc.collect()  # or the round might pay for a pass over all that the process has imported
        return _elapsed(call, time.process_time)


@dataclass(frozen=True)
class Reading:
    """A figure that the case reads itself, such as peak memory."""

    read: Callable[[], float]
    unit: str

    def take(self, benchmark: Any) -> Result:
        return Result(benchmark.pedantic(self.read), self.unit)


Measure = Overhead | ColdOverhead | Slowdown | Duration | FirstTime | Reading


def _prove_checking(checked: Call, bare: Call) -> None:
    """Fail unless the checker, and only the checker, objects to a wrong input."""
    bare()
    with pytest.raises((TypeError, AssertionError)):
        checked()


def _elapsed(call: Call, clock: Callable[[], float]) -> float:
    start = clock()
    call()
    return clock() - start
