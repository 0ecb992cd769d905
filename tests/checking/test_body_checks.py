"""`check`, `sizes` and jaxtyping's `isinstance` in the body of a checked function."""

import asyncio
import threading
import traceback
from typing import Annotated

import pytest
import torch
from beartype import beartype
from jaxtyping import Float, Int, jaxtyped
from probes import FAIL, PASS, assert_verdict, rejection, tag_of, tagged
from torch import Tensor, zeros

import neuraltypes as nt
from neuraltypes import LogitsType, ProbsType, check, sizes, spec, typecheck
from neuraltypes import check as renamed

Table = Annotated[Tensor, spec("b t")]


@pytest.fixture(params=["eager", "compiled", "dynamic"])
def run(request, compiler):
    return lambda f: f if request.param == "eager" else compiler(f, dynamic=request.param == "dynamic")


@pytest.mark.parametrize(
    ("declared", "right", "wrong"),
    [
        ("t b", zeros(4, 2), zeros(2, 4)),
        ("b t//2 {n}", zeros(2, 2, 5), zeros(2, 2, 6)),
        ("k k", zeros(7, 7), zeros(7, 8)),
        (spec("b", dtype="int"), zeros(2, dtype=torch.long), zeros(2)),
        (Float[Tensor, " b"], zeros(2), zeros(3)),
        (list[Float[Tensor, " b"]], [zeros(2), zeros(2)], [zeros(2), zeros(3)]),
    ],
    ids=str,
)
def test_a_value_is_checked_against_the_calls_sizes(run, declared, right, wrong):
    @typecheck
    def function(x: Table, value, n=5):
        return x + 1, check(value, declared)

    function = run(function)
    for _ in range(2):
        assert function(zeros(2, 4), right)[1] is right
        assert rejection(function, zeros(2, 4), wrong).side == "local"


def test_a_new_name_holds_for_later_checks_and_for_the_result(run):
    @typecheck
    def function(x: Table, first, second, result) -> Annotated[Tensor, spec("2*k")]:
        check(first, "k")
        check(second, "b k")
        return result + 1

    function = run(function)
    assert_verdict(PASS, function, zeros(2, 4), zeros(3), zeros(2, 3), zeros(6))
    assert_verdict(PASS, function, zeros(2, 4), zeros(5), zeros(2, 5), zeros(10))
    assert rejection(function, zeros(2, 4), zeros(3), zeros(2, 5), zeros(6)).side == "local"
    assert rejection(function, zeros(2, 4), zeros(3), zeros(2, 3), zeros(7)).side == "output"


def test_sizes_gives_what_is_bound_so_far(run):
    @typecheck
    def function(x: Annotated[Tensor, spec("*batch t")], y):
        before = sizes()
        check(y, "k")
        return x.new_ones(*before["*batch"], sizes()["k"] + before["t"]), sorted(before)

    function = run(function)
    for length in (4, 6):
        result, names = function(zeros(2, 3, length), zeros(length + 1))
        assert (result.shape, names) == ((2, 3, 2 * length + 1), ["*batch", "t"])


def test_isinstance_sees_and_binds_the_calls_sizes(run):
    @typecheck
    def function(x: Float[Tensor, " b"], y):
        return x + 1, (
            isinstance(y, Float[Tensor, "2*b"]),
            isinstance(y, Float[Tensor, " b"]),
            isinstance(y, (list, Int[Tensor, " k"], Float[Tensor, " k"])),
            isinstance(x, Float[Tensor, " k"] | None),
            isinstance(x, Tensor),
        )

    function = run(function)
    assert function(zeros(2), zeros(4))[1] == (True, False, True, False, True)
    assert function(zeros(3), zeros(3))[1] == (False, True, True, True, True)


def test_isinstance_and_jaxtypings_own_calls_keep_their_sizes_apart():
    @jaxtyped(typechecker=beartype)
    def theirs(x: Float[Tensor, " b"], then):
        return then(x[:1]), isinstance(x, Float[Tensor, " b"])

    @typecheck
    def ours(x: Float[Tensor, " b"]):
        return (
            isinstance(zeros(7), Float[Tensor, " b"]),
            theirs(zeros(3), len),
            isinstance(x, Float[Tensor, " b"]),
        )

    assert theirs(zeros(7), ours) == ((False, (1, True), True), True)


def test_checks_add_nothing_to_the_graph_and_leave_sizes_dynamic(compiler):
    def bare(x):
        return x.T.sin()

    @typecheck
    def checked(x: Table):
        return check(x.T, "t b").sin()

    for function in (bare, checked):
        for length in (4, 5):
            compiler(function, dynamic=True)(zeros(2, length))
    first, second = compiler.operations()
    assert first == second


@pytest.mark.parametrize("compile_inside", [False, True])
def test_a_graph_break_loses_no_sizes(compiler, compile_inside):
    def function(x: Float[Tensor, " b"], y):
        x = x + 1
        torch._dynamo.graph_break()
        check(y + 1, "b")
        return sizes(), isinstance(x, Float[Tensor, "b+1"])

    if compile_inside:
        function = typecheck(compiler(function, fullgraph=False))
    else:
        function = compiler(typecheck(function), fullgraph=False)
    for size in (2, 3):
        assert function(zeros(size), zeros(size)) == ({"b": size}, False)
        assert_verdict(FAIL, function, zeros(size), zeros(5))


def by_module(x: Table):
    nt.check(x, "t b")


def by_alias(x: Table):
    renamed(x, "t b")


def by_local_import(x: Table):
    from neuraltypes import check

    check(x, "t b")


def by_keyword(x: Table):
    check(declared="t b", value=x)


def in_a_closure(x: Table):
    list(map(lambda y: check(y, "t b"), [x]))  # noqa: C417


@torch.no_grad()
def under_a_decorator(x: Table):
    check(x, "t b")


def without_annotations(x):
    check(x, "b t")
    check(x, "t b")


@pytest.mark.parametrize(
    "function",
    [by_module, by_alias, by_local_import, by_keyword, in_a_closure, under_a_decorator, without_annotations],
)
def test_check_finds_its_call_however_it_is_written(function):
    assert_verdict(PASS, typecheck(function), zeros(2, 2))
    assert_verdict(FAIL, typecheck(function), zeros(2, 3))


@pytest.mark.parametrize(
    "test",
    [
        "isinstance(y, given)",
        "isinstance(y, (int, given))",
        "isinstance(y if given else x, [given][0])",
        "isinstance(y, Later)",
        "isinstance(y, shapes.Row)",
        "any([isinstance(each, given) for each in (y,)])",
    ],
)
def test_isinstance_sees_the_sizes_wherever_the_annotation_comes_from(run, test):
    row = Float[Tensor, " b"]
    scope = {"Table": Table, "shapes": type("shapes", (), {"Row": row}), "__name__": __name__}
    exec(f"def function(x: Table, y, given): return x + 1, {test}", scope)  # noqa: S102
    function = typecheck(scope["function"])
    scope["Later"] = row
    assert [run(function)(zeros(2, 4), zeros(size), row)[1] for size in (2, 3)] == [True, False]
    with typecheck.disable_checks():
        assert function(zeros(2, 4), zeros(2), row)[1]


def test_check_may_be_imported_after_the_function_is_defined():
    scope = {"Table": Table}
    exec("def function(x: Table): check(x, 't b')", scope)  # noqa: S102
    function = typecheck(scope["function"])
    scope["check"] = check
    assert_verdict(PASS, function, zeros(2, 2))
    assert_verdict(FAIL, function, zeros(2, 3))


def test_a_function_that_tests_only_ordinary_classes_is_left_as_it_is():
    def function(x: Table, y):
        return isinstance(y.sizes, (list, torch.Size)), isinstance(max(x, y), int | None)

    code = function.__code__
    assert typecheck(function).__wrapped__.__code__ is code


def helper(x):
    check(x, "b")
    return sizes()


def test_a_helper_never_sees_its_callers_sizes(run):
    @typecheck
    def function(x: Table):
        check(x, "b t")
        return x + 1, helper(x[0])

    assert run(function)(zeros(2, 4))[1] == {}
    assert rejection(helper, zeros(2, 2)).function == "helper"


def test_calls_that_overlap_have_their_own_sizes():
    barrier, seen = threading.Barrier(2), {}

    @typecheck
    def threaded(x: Table):
        barrier.wait(60)
        seen[len(x)] = sizes()["b"]

    @typecheck
    async def awaited(x: Table):
        await asyncio.sleep(0)
        return check(x, "b t").shape[0], sizes()["b"]

    @typecheck
    def recursive(x: Table):
        return [*(recursive(x[1:]) if len(x) > 1 else ()), sizes()["b"]]

    async def both():
        return await asyncio.gather(awaited(zeros(1, 1)), awaited(zeros(2, 1)))

    thread = threading.Thread(target=threaded, args=(zeros(1, 1),))
    thread.start()
    threaded(zeros(2, 1))
    thread.join()
    assert (seen, asyncio.run(both()), recursive(zeros(3, 1))) == ({1: 1, 2: 2}, [(1, 1), (2, 2)], [1, 2, 3])


def test_with_checks_off_nothing_is_rejected_but_sizes_still_answers(run):
    @typecheck
    def function(x: Table) -> Table:
        check(x, "9")
        return x.new_zeros(sizes()["t"])

    with typecheck.disable_checks():
        assert run(function)(zeros(2, 4)).shape == (4,)


def test_a_tag_is_compared_and_none_is_set():
    probabilities = spec("B V", ProbsType)
    assert tag_of(check(zeros(2, 2), probabilities)) is None
    assert_verdict(FAIL, check, tagged(spec("B V", LogitsType)), probabilities)


def test_a_formula_needs_names_that_the_call_can_have():
    @typecheck
    def function(x: Table, shape, extra: Annotated[Tensor, spec("k")] | None = None):
        check(x, shape)

    assert_verdict(PASS, function, zeros(2, 4), "b 2*k")
    assert "'tt', which nothing has bound" in str(rejection(function, zeros(2, 4), "b tt+1"))


@pytest.mark.parametrize(("declared", "error"), [("b, t", ValueError), (3, TypeError), ([2, 2], TypeError)])
def test_a_bad_declaration_is_refused(declared, error):
    with pytest.raises(error, match="shape"):
        check(zeros(2, 2), declared)


def test_the_error_names_the_argument_and_ends_at_the_check():
    error = rejection(typecheck(by_module), zeros(2, 3))
    assert str(error).startswith("by_module: local 'value' has t=2, but 'x' has t=3")
    assert traceback.extract_tb(error.__traceback__)[-1].line == 'nt.check(x, "t b")'


def test_checks_work_while_a_tool_observes_the_call():
    class Net(torch.nn.Module):
        @typecheck
        def forward(self, x: Table):
            return check(x.T, "t b").new_zeros(sizes()["t"])

    assert nt.trace(Net(), zeros(2, 3)).ok
