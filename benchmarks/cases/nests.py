"""Lists of lists of tensors, in NeMo's spelling."""

import inspect
import tracemalloc
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.cases import Case
from benchmarks.contenders import NATIVE, NEMO, Contender
from benchmarks.library import EncodedRepresentation, LabelsType, NeuralModule, NeuralType, typecheck
from benchmarks.measures import Overhead, Reading
from benchmarks.targets import AtMost, Cheaper, Cost

Nest = list[list[Any]]

ROW = 100
LEAVES = {Contender(f"ours, {count:,}"): count for count in (1_000, 100_000, 1_000_000)}
THOUSAND, HUNDRED_THOUSAND, MILLION = LEAVES


class Consumer(NeuralModule):
    @property
    def input_types(self) -> Any:
        return {"nest": [[NeuralType(("B", "D"), EncodedRepresentation())]]}

    @typecheck()
    def forward(self, nest: Nest) -> None:
        pass


class BareConsumer(Consumer):
    forward = inspect.unwrap(Consumer.forward)


def nest_of(leaves: int, *, tagged: bool) -> Nest:
    nest: Nest = [list(row.unbind()) for row in torch.zeros(leaves // ROW, ROW, 2, 2)]
    if tagged:
        tag = NeuralType(("B", "D"), EncodedRepresentation())
        for row in nest:
            for leaf in row:
                leaf.neural_type = tag
    return nest


def walk(nest: Nest, *, tagged: bool) -> Overhead:
    # The wrong leaf comes last, so a checker that samples or stops early is found out.
    wrong: Any = torch.zeros(2, 2) if tagged else torch.zeros(2)
    if tagged:
        wrong.neural_type = NeuralType(("B", "D"), LabelsType())
    return Overhead(
        "module.forward(nest=nest)",
        {"module": Consumer(), "nest": nest},
        bare={"module": BareConsumer()},
        wrong={"nest": [*nest[:-1], [*nest[-1][:-1], wrong]]},
    )


def thousand(contender: Contender, *, tagged: bool) -> Overhead:
    return walk(nest_of(1_000, tagged=tagged), tagged=tagged)


def repeated(leaves: int) -> Nest:
    """Distinct lists that share a thousand tensors, which stay in the CPU's cache however large the nest."""
    return [row.copy() for row in nest_of(1_000, tagged=True) * (leaves // 1_000)]


def per_repeated_leaf(contender: Contender) -> Overhead:
    return replace(walk(repeated(LEAVES[contender]), tagged=True), per=LEAVES[contender])


def per_distinct_leaf(contender: Contender) -> Overhead:
    return replace(walk(nest_of(LEAVES[contender], tagged=True), tagged=True), per=LEAVES[contender])


def peak_memory(contender: Contender) -> Reading:
    module, nest = Consumer(), repeated(1_000_000)
    module.forward(nest=nest)

    def read() -> int:
        tracemalloc.start()
        try:
            module.forward(nest=nest)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return Reading(read, "B")


CASES = [
    Case("1,000 tagged", partial(thousand, tagged=True), [Cheaper(NATIVE, NEMO, 150)]),
    Case("1,000 untagged", partial(thousand, tagged=False), [Cheaper(NATIVE, NEMO, 50)]),
    Case("per leaf, repeated tensors", per_repeated_leaf, [AtMost(MILLION, 1.5, of=THOUSAND)]),
    # A hundred thousand tensors already outgrow the cache, as a million do.
    Case("per leaf, distinct tensors", per_distinct_leaf, [AtMost(MILLION, 1.5, of=HUNDRED_THOUSAND)]),
    Case("Python heap for 1,000,000 leaves", peak_memory, [Cost(NATIVE, under=1_000)]),
]
