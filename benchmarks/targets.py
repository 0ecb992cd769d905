"""What a case should achieve. Each target is one row of the table; one without a limit only informs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.contenders import Contender
from benchmarks.results import Result, rounded

MET, MISSED, NOISE = "met", "MISSED", "WITHIN NOISE"


class Judgement(NamedTuple):
    ratio: str = ""
    target: str = ""
    verdict: str = ""


@dataclass(frozen=True)
class Cheaper:
    """`contender` costs at least `times` less than `than`."""

    contender: Contender
    than: Contender
    times: float | None = None

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return self.contender, self.than

    def judge(self, results: Mapping[Contender, Result]) -> Judgement:
        ours, theirs = results[self.contender].value, results[self.than].value
        target = f"{self.times:g}x less" if self.times else ""
        if min(ours, theirs) <= 0:
            return Judgement("", target, NOISE)
        ratio = f"{rounded(theirs / ours)}x less" if ours <= theirs else f"{rounded(ours / theirs)}x"
        if self.times is None:
            return Judgement(ratio)
        return Judgement(ratio, target, MET if theirs >= self.times * ours else MISSED)


@dataclass(frozen=True)
class AtMost:
    """`contender` costs at most `times` the cost `of` another."""

    contender: Contender
    times: float
    of: Contender

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return self.contender, self.of

    def judge(self, results: Mapping[Contender, Result]) -> Judgement:
        judgement = Cheaper(self.contender, self.of, 1 / self.times).judge(results)
        return judgement._replace(target=f"at most {self.times:g}x")


@dataclass(frozen=True)
class Cost:
    """What `contender` costs by itself, which stays `under` a limit in the unit of the case's measure."""

    contender: Contender
    under: float | None = None

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return (self.contender,)

    def judge(self, results: Mapping[Contender, Result]) -> Judgement:
        if self.under is None:
            return Judgement()
        result = results[self.contender]
        target = f"under {Result(self.under, result.unit)}"
        if abs(result.value - self.under) < result.margin:
            return Judgement("", target, NOISE)
        return Judgement("", target, MET if result.value < self.under else MISSED)


@dataclass(frozen=True)
class BeatsFastest:
    """`contender` costs at least `times` less than the fastest `of` the peers that can express the case."""

    contender: Contender
    of: tuple[Contender, ...]
    times: float | None = 20

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return self.contender, *self.of

    def narrowed(self, results: Mapping[Contender, Result]) -> Cheaper:
        """The same target, against the peer that proved fastest, or else one that has no result."""
        fastest = min(self.of, key=lambda peer: results[peer].value if peer in results else -math.inf)
        return Cheaper(self.contender, fastest, self.times)


Target = Cheaper | AtMost | Cost | BeatsFastest
