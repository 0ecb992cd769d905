"""What a generator yields."""

import asyncio
import inspect
import typing
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator
from typing import Annotated

import pytest
from probes import FAIL, PASS, assert_verdict, rejection, tag_of
from torch import Tensor, zeros

from neuraltypes import LogitsType, check, spec, typecheck

Table = Annotated[Tensor, spec("b t")]
Chunk = Annotated[Tensor, spec("b n")]
type Chunks = Iterator[Chunk]
type Stream[T] = Generator[T]


@pytest.mark.parametrize(
    "annotation",
    [
        Iterator[Chunk],
        Iterable[Chunk],
        Generator[Chunk],
        typing.Iterator[Chunk],
        "Chunks",
        Stream[Chunk],
        Iterator[Chunk] | None,
        Iterator[Chunk] | Generator[Chunk],
    ],
    ids=str,
)
def test_each_item_has_the_calls_sizes_and_new_names_of_its_own(annotation):
    @typecheck
    def chunks(x: Table, axis) -> annotation:
        yield from x.split(2, axis)

    assert [len(chunk.T) for chunk in chunks(zeros(3, 5), 1)] == [2, 2, 1]
    error = rejection(list, chunks(zeros(3, 5), 0))
    assert str(error).startswith("chunks: output 'yield' has b=2, but 'x' has b=3")


def test_items_are_checked_while_compiling(compiler):
    @typecheck
    def chunks(x: Table, axis) -> Iterator[Chunk]:
        for chunk in x.split(2, axis):
            yield check(chunk, "_ _")

    total = compiler(lambda x, axis: sum(chunk.sum() for chunk in chunks(x, axis)), dynamic=False)
    assert_verdict(PASS, total, zeros(3, 5), 1)
    assert_verdict(FAIL, total, zeros(3, 5), 0)
    assert rejection(total, zeros(3), 0).port == "x"


def test_an_item_is_tagged_and_not_kept_alive():
    logits = spec("B V", LogitsType)

    @typecheck
    def scores() -> Iterator[Annotated[Tensor, logits]]:
        yield zeros(2, 3)

    items = scores()
    item = next(items)
    assert tag_of(item) == logits
    item = weakref.ref(item)
    assert item() is None


def test_values_and_exceptions_reach_the_generator_and_its_result_is_checked():
    closed = []

    @typecheck
    def echo(x: Table) -> Generator[Table, Tensor, Table]:
        try:
            return (yield (yield x))
        except KeyError:
            yield x.T
        finally:
            closed.append(True)

    def started():
        items = echo(zeros(2, 3))
        next(items)
        return items

    items, result = started(), zeros(2, 3)
    assert items.send(result) is result
    with pytest.raises(StopIteration) as stop:
        items.send(result)
    assert stop.value.value is result
    assert rejection(started().send, zeros(2)).port == rejection(started().throw, KeyError()).port == "yield"
    items = started()
    items.send(result)
    assert rejection(items.send, zeros(2)).port == "return"
    closed.clear()
    started().close()
    assert closed


def test_generators_that_take_turns_have_their_own_sizes():
    @typecheck
    def rows(x: Table) -> Iterator[Annotated[Tensor, spec("t")]]:
        for row in x:
            yield check(row, "t")

    assert len(list(zip(rows(zeros(2, 3)), rows(zeros(2, 4)), strict=True))) == 2


@pytest.mark.parametrize("annotation", [AsyncIterator[Chunk], AsyncGenerator[Chunk]], ids=str)
def test_an_asynchronous_generator_is_checked_too(annotation):
    log = []

    @typecheck
    async def echo(x: Table) -> annotation:
        try:
            while x is not None:
                try:
                    x = yield x
                except KeyError:
                    log.append("thrown")
        finally:
            log.append("closed")

    async def converse(answer):
        items = echo(zeros(2, 3))
        await anext(items)
        await items.athrow(KeyError())
        await items.asend(answer)
        return [item async for item in items]

    assert inspect.isasyncgenfunction(echo)
    assert asyncio.run(converse(zeros(2, 1))) == []
    assert rejection(asyncio.run, converse(zeros(3, 1))).port == "yield"
    assert log == ["thrown", "closed"] * 2
