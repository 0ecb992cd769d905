"""Random correct programs never raise, and one planted miswiring always does.

A program moves tensors between typed functions. Beside each tensor it keeps, without asking the checker, the
meanings under which it may be used.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
from torch import Tensor

from neuraltypes import ElementType, NeuralTypeError, spec, typecheck

MEANINGS = [type(name, (ElementType,), {}) for name in ("Corners", "Sized", "Centres")]
Anything = Annotated[Tensor, spec("...")]


@dataclass(eq=False)
class Value:
    tensor: Tensor
    meanings: set
    is_tagged: bool = True
    """Whether a use under any other meaning must be rejected."""


class Functions:
    """The typed functions for one meaning."""

    def __init__(self, meaning):
        Rows = Annotated[Tensor, spec("n 4", meaning)]

        @dataclass
        class Record:
            rows: Rows
            scores: Annotated[Tensor, spec("n")]

        @typecheck
        def make(length) -> Rows:
            return torch.rand(length, 4)

        @typecheck
        def use(x: Rows): ...

        @typecheck
        def use_records(first: Record, others: list[Record]): ...

        @typecheck
        def pack(length) -> Record:
            return Record(make(length), torch.zeros(length))

        @typecheck
        def result_of(x: Anything, body) -> Rows:
            return body(x)

        self.make, self.use, self.use_records, self.pack, self.result_of = (
            make,
            use,
            use_records,
            pack,
            result_of,
        )
        self.record = lambda rows: Record(rows, torch.zeros(len(rows)))


class Program:
    def __init__(self, seed, threads):
        self.random, self.threads = random.Random(seed), threads
        self.functions = {meaning: Functions(meaning) for meaning in MEANINGS}
        self.say_less = typecheck({"x": spec("...")}, {"y": spec("_ 4")})(lambda x: x.contiguous())
        self.mode = self.random.choice([torch.no_grad, torch.enable_grad, torch.inference_mode])
        self.values = []

    def run(self, step, *args):
        """Take a step on this thread or another."""
        step = self.mode()(step)
        return self.threads.submit(step, *args).result() if self.random.random() < 0.3 else step(*args)

    def noise(self):
        if self.random.random() < 0.5:
            self.run(self.functions[self.random.choice(MEANINGS)].make, 1)

    def use(self, value, meaning):
        functions = self.functions[meaning]
        if self.random.random() < 0.5:
            return functions.use(value.tensor)
        others = [functions.record(each.tensor) for each in self.values if meaning in each.meanings]
        records = [functions.record(value.tensor), functions.pack(self.random.randint(1, 5))]
        self.random.shuffle(records)
        return functions.use_records(records[0], [*others, records[1]])

    # Each step takes a value of the program, and any meaning.

    def make(self, _, meaning):
        self.values.append(Value(self.functions[meaning].make(self.random.randint(1, 5)), {meaning}))

    def unpack(self, _, meaning):
        self.values.append(Value(self.functions[meaning].pack(2).rows, {meaning}))

    def use_rightly(self, value, _):
        self.use(value, self.random.choice([each for each in MEANINGS if each in value.meanings]))

    def hand_on(self, value, _):
        self.say_less(value.tensor)

    def compute(self, value, meaning):
        self.values.append(Value(self.functions[meaning].result_of(value.tensor, lambda x: x + 1), {meaning}))

    def relabel_an_inner_result(self, value, meaning):
        inner = self.functions[self.random.choice(MEANINGS)]
        self.values.append(
            Value(self.functions[meaning].result_of(value.tensor, lambda _: inner.make(2)), {meaning})
        )

    def return_as_another_type(self, value, meaning):
        self.functions[meaning].result_of(value.tensor, lambda x: x)
        value.is_tagged &= value.meanings == {meaning}
        value.meanings.add(meaning)

    def read_from_a_cache(self, value, meaning):
        if not value.is_tagged:  # The checker cannot tell a cached tensor without a tag from a new one.
            return

        def look_up(_):
            self.functions[meaning].make(1)
            return value.tensor

        self.functions[meaning].result_of(torch.zeros(1), look_up)
        value.is_tagged = value.meanings == {meaning}
        value.meanings.add(meaning)

    def convert_in_a_function(self, value, meaning):
        self.functions[meaning].result_of(value.tensor, lambda x: x.add_(1))
        value.meanings, value.is_tagged = {meaning}, not self.shares_memory(value)

    def convert_in_place(self, value, meaning):
        value.tensor[self.random.randrange(len(value.tensor)), self.random.randrange(4)] += 1
        value.meanings, value.is_tagged = {meaning}, False

    def convert_through_numpy(self, value, meaning):
        value.tensor.numpy()[:, 2:] += 1
        value.meanings, value.is_tagged = {meaning}, False

    def shares_memory(self, value):
        return not value.tensor.untyped_storage().resizable()

    STEPS = (
        *(
            make,
            unpack,
            use_rightly,
            use_rightly,
            use_rightly,
            hand_on,
            hand_on,
            compute,
            relabel_an_inner_result,
        ),
        *(
            return_as_another_type,
            read_from_a_cache,
            convert_in_a_function,
            convert_in_place,
            convert_through_numpy,
        ),
    )

    def take_steps(self, count):
        self.run(self.make, None, MEANINGS[0])
        for _ in range(count):
            self.noise()
            self.run(
                self.random.choice(self.STEPS),
                self,
                self.random.choice(self.values),
                self.random.choice(MEANINGS),
            )


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in range(0, 200, 50)], ids=str)
def test_a_correct_program_passes_and_a_miswired_one_fails(seeds):
    planted = 0
    with ThreadPoolExecutor(2) as threads:
        for seed in seeds:
            program = Program(seed, threads)
            program.take_steps(25)
            for value in program.values:
                program.run(program.use_rightly, value, None)
            for value in (value for value in program.values if value.is_tagged):
                wrong = program.random.choice([each for each in MEANINGS if each not in value.meanings])
                with pytest.raises(NeuralTypeError, match=f"not {wrong.__name__}"):
                    program.run(program.use, value, wrong)
                planted += 1
    assert planted > len(seeds)
