"""A call that is rejected, with the writing of its message."""

from collections.abc import Callable
from functools import partial
from timeit import Timer

from benchmarks.cases import Case, calls
from benchmarks.cases.annotations import ARGUMENTS, passing
from benchmarks.cases.interfaces import ports
from benchmarks.contenders import NATIVE, NEMO, PEERS, SPEC, Contender
from benchmarks.measures import Duration, Overhead
from benchmarks.targets import BeatsFastest, Cheaper


def failing(set_up: Callable[[Contender], Overhead], contender: Contender) -> Duration:
    overhead = set_up(contender)
    timer = Timer(overhead.statement, globals={**overhead.names, **(overhead.wrong or {})})

    def message() -> str:
        try:
            timer.timeit(1)
        except TypeError as error:
            return str(error)
        raise AssertionError("the call passed")

    return Duration(message, rounds=50)


CASES = [
    Case("a wrong rank", partial(failing, partial(ports, 2, 1)), [BeatsFastest(SPEC, PEERS, None)]),
    Case("a wrong meaning", partial(failing, partial(calls.call, calls.REFERENCE)), [Cheaper(NATIVE, NEMO)]),
    Case(
        "the last of 2,000 in a list",
        partial(failing, partial(passing, ARGUMENTS["a Sequence of 2,000"])),
        [Cheaper(NATIVE, NEMO), Cheaper(SPEC, NEMO)],
    ),
]
