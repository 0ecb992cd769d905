"""The shape grammar, and the scope of a name."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pytest
import torch
from probes import FAIL, PASS, annotated, assert_verdict, rejection, taking
from torch import Tensor, nn, zeros

from neuraltypes import NeuralType, spec, typecheck


def shaped(shape):
    return Annotated[Tensor, spec(shape)]


@pytest.mark.parametrize("make", [zeros, np.zeros], ids=["torch", "numpy"])
@pytest.mark.parametrize(
    ("declared", "shapes", "verdict"),
    [
        ("", [()], PASS),
        ("", [(1,)], FAIL),
        ("3", [(3,)], PASS),
        ("3", [(4,)], FAIL),
        ("0", [(0,)], PASS),
        ("n", [()], FAIL),
        ("n n", [(2, 2)], PASS),
        ("n n", [(2, 3)], FAIL),
        ("n n", [(0, 3)], FAIL),
        ("n N", [(2, 3)], PASS),
        ("T T_text", [(2, 3)], PASS),
        ("C D", [(2, 3)], PASS),
        ("B T | B", [(2, 3), (2,)], PASS),
        ("B T | B", [(2, 3), (3,)], FAIL),
        ("B T | B", [(2, 3), (1,)], FAIL),
        ("_ _", [(2, 3)], PASS),
        ("_rows _rows", [(2, 3)], PASS),
        ("_", [(2, 3)], FAIL),
        ("... | ...", [(), (2, 3)], PASS),
        ("n ... n", [(2, 2)], PASS),
        ("n ... n", [(2, 5, 6, 2)], PASS),
        ("n ... n", [(2, 5, 3)], FAIL),
        ("n ... n", [(2,)], FAIL),
        ("*b d | *b", [(2, 3, 4), (2, 3)], PASS),
        ("*b d | *b", [(4,), ()], PASS),
        ("*b d | *b", [(2, 3, 4), (3, 2)], FAIL),
        ("*b d | *b", [(4,), (1,)], FAIL),
        ("*_ | *_", [(2,), (3, 4)], PASS),
        ("n | #n", [(3,), (1,)], PASS),
        ("#n | n", [(1,), (3,)], PASS),
        ("#n | n", [(3,), (1,)], FAIL),
        ("#n | #n", [(2,), (3,)], FAIL),
        ("#3", [(1,)], PASS),
        ("#3", [(2,)], FAIL),
        ("*b | *#b", [(2, 3), (3,)], PASS),
        ("*b | #*b", [(2, 3), (2, 1)], PASS),
        ("*b | *#b", [(2, 3), (2,)], FAIL),
        ("*#b | *#b | *b", [(2, 1), (3,), (2, 3)], PASS),
        ("*#b | *#b | *b", [(2, 1), (3,), (2, 1)], FAIL),
        ("rows=4 rows=5", [(4, 5)], PASS),
        ("rows=4", [(5,)], FAIL),
        ("rows=n columns=n", [(2, 3)], FAIL),
        ("T | T//4", [(9,), (2,)], PASS),
        ("T | T//4", [(9,), (3,)], FAIL),
        ("D 2*D", [(3, 6)], PASS),
        ("D 2*D", [(3, 5)], FAIL),
        ("a b | a+b a-b a*b a%b", [(5, 3), (8, 2, 15, 2)], PASS),
        ("a | (a-1)//2+1 a**2", [(5,), (3, 25)], PASS),
        ("a | (a-7)//2+2 (a-7)%3", [(4,), (0, 0)], PASS),
        ("a | -(-a//2)", [(5,), (3,)], PASS),
        ("a | a/2", [(6,), (3,)], PASS),
        ("a | a/2", [(7,), (3,)], FAIL),
        ("a b | min(a,b) max(a,b)", [(5, 3), (3, 5)], PASS),
        ("a | #a+1", [(5,), (1,)], PASS),
        ("a | a-9", [(5,), (4,)], FAIL),
        ("a b | a//b", [(5, 0), (0,)], FAIL),
        ("a | a*4294967296*4294967296+1", [(1,), (1,)], FAIL),
        ("2*D D", [(6, 3)], PASS),
        ("T//4 | T", [(2,), (9,)], PASS),
        ("T//4 | T", [(3,), (9,)], FAIL),
    ],
)
def test_shapes_follow_the_grammar(declared, shapes, verdict, make):
    values = [make(shape) for shape in shapes]
    function = annotated(*[Annotated[type(values[0]), spec(shape)] for shape in declared.split("|")])
    assert_verdict(verdict, function, *values)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ("{self.width}", 4),
        ("{self.config.heads}", 2),
        ("{count}", 3),
        ("{count}+{self.width}", 7),
        ("{count*2+1}", 7),
        ("{self.width//self.config.heads}", 2),
        ("{self.sizes[-1]}", 6),
        ("{self.table['rows']}", 9),
        ("{len(self.sizes)}", 2),
        ("{min(count,self.width)}", 3),
        ("{max(count,self.width)}", 4),
        ("{like.shape[0]}", 8),
        ("{like.size(0)}", 8),
        ("{like.size(-1)//2}+{like.dim()}", 5),
        ("{like.size()[0]}", 8),
        ("{like.numel()}", 8),
        ("{self.numpy_width}", 5),
    ],
)
def test_braces_read_the_arguments(shape, size):
    class Layer:
        width, sizes, numpy_width = 4, (5, 6), np.int64(5)
        config, table = SimpleNamespace(heads=2), {"rows": 9}

        @typecheck
        def run(self, x: shaped(shape), like, count=3):
            return None

    assert_verdict(PASS, Layer().run, zeros(size), zeros(8))
    assert_verdict(FAIL, Layer().run, zeros(size + 1), zeros(8))


def test_braces_are_read_at_every_call():
    class Head(nn.Module):
        @typecheck(
            input_types={"x": spec("{self.width}"), "count": NeuralType()},
            output_types={"y": spec("{count}")},
        )
        def forward(self, x, count):
            return zeros(2)

    head = Head()
    for head.width in (3, 4):
        assert_verdict(PASS, head, zeros(head.width), 2)
        assert_verdict(FAIL, head, zeros(head.width), 3)
        assert_verdict(FAIL, head, zeros(7 - head.width), 2)


def test_braces_of_an_absent_port_are_not_read():
    class Layer:
        condition_width = None

        @typecheck
        def run(
            self, x: shaped("B"), condition: shaped("B {self.condition.width} {self.condition_width}") | None
        ):
            return None

    assert_verdict(PASS, Layer().run, zeros(2), None)


def test_braces_of_an_output_see_what_the_call_changed():
    class Cache:
        length = 0

        @typecheck
        def grow(self) -> shaped("{self.length}"):
            self.length += 1
            return zeros(self.length)

    assert_verdict(PASS, Cache().grow)


@pytest.mark.parametrize(("shape", "cause"), [("{width}", "width"), ("{x.wdth}", "wdth"), ("k+1", "k")])
def test_a_size_that_cannot_be_computed_is_named(shape, cause):
    with pytest.raises(TypeError, match=rf"\b{cause}\b"):
        annotated(shaped(shape))(zeros(2))


@pytest.mark.parametrize(
    ("shapes", "verdict"),
    [
        ([(2, 2, 7), (7,)], PASS),
        ([(3, 2, 7), (7,)], FAIL),
        ([(2, 8, 7), (7,)], FAIL),
        ([(2, 2, 7), (6,)], FAIL),
    ],
)
def test_outputs_share_the_inputs_names_and_may_add_their_own(shapes, verdict):
    @typecheck
    def encode(x: shaped("B T")) -> tuple[shaped("B T//4 V"), shaped("V")]:
        return tuple(zeros(shape) for shape in shapes)

    assert_verdict(verdict, encode, zeros(2, 8))


def test_sizes_are_bound_before_the_body_reshapes_its_input():
    @typecheck
    def transpose(x: shaped("a b"), y: shaped("*rest")) -> tuple[shaped("b a"), shaped("1 *rest")]:
        return x.t_(), y.unsqueeze_(0)

    assert transpose(zeros(2, 3), zeros(4, 5))[1].shape == (1, 4, 5)


def test_a_name_is_bound_afresh_at_each_call():
    function = annotated(shaped("n"), shaped("n"))
    for size in range(4):
        assert_verdict(FAIL, function, zeros(size), zeros(9))
        assert_verdict(PASS, function, zeros(size + 1), zeros(size + 1))


def test_there_is_no_limit_on_names_or_rank():
    ports = {f"x{index}": spec(f"n{index} n{index + 1} *batch") for index in range(200)}
    function = typecheck(input_types=ports)(lambda **kwargs: None)
    values = dict.fromkeys(ports, zeros([2, 2] + [1] * 50))
    assert_verdict(PASS, function, **values)
    assert_verdict(FAIL, function, **values | {"x199": zeros([3, 2] + [1] * 50)})


def test_sizes_past_32_bits_are_told_apart():
    assert_verdict(FAIL, taking(spec("n n")), torch.empty(2**32 + 1, 1, device="meta"))


def test_recursive_calls_have_their_own_bindings():
    @typecheck
    def count(x: shaped("n")) -> shaped("n"):
        return torch.cat([x[:1], count(x[1:]) + 1]) if len(x) else x

    assert count(zeros(4)).tolist() == [0, 1, 2, 3]


def test_a_failed_inner_call_leaves_the_outer_bindings():
    @typecheck
    def outer(x: shaped("n"), size) -> shaped("n"):
        rejection(taking(spec("n n")), zeros(5, 6))
        return zeros(size)

    assert_verdict(PASS, outer, zeros(2), 2)
    assert_verdict(FAIL, outer, zeros(2), 5)


def test_threads_have_their_own_bindings():
    all_inside = threading.Barrier(4, timeout=30)

    @typecheck
    def wait(x: shaped("n")) -> shaped("n"):
        all_inside.wait()
        return x + 1

    sizes = list(range(40))
    with ThreadPoolExecutor(4) as pool:
        assert [len(result) for result in pool.map(wait, map(zeros, sizes))] == sizes


def test_coroutines_have_their_own_bindings():
    @typecheck
    async def wait(x: shaped("n")) -> shaped("n"):
        await asyncio.sleep(0)
        return x + 1

    async def together():
        return await asyncio.gather(*(wait(zeros(size)) for size in range(4)))

    assert [len(result) for result in asyncio.run(together())] == [0, 1, 2, 3]


def test_an_input_formula_may_not_use_a_name_that_only_an_output_binds():
    halve = typecheck(input_types={"x": spec("2*D")}, output_types={"y": spec("D")})(lambda x: x)
    assert "which no input binds" in str(rejection(halve, torch.zeros(6)))


def test_a_lookup_that_gives_a_tensor_is_not_read():
    head = typecheck(input_types={"x": spec("_")}, output_types={"y": spec("{n}")})(lambda x, n: x[:2])
    assert_verdict(PASS, head, torch.zeros(6), torch.zeros((), device="meta"))
