"""In inference mode a tag on a GPU rests on a checksum, which only a call that is about to fail waits for."""

import contextlib
from typing import Annotated

import pytest
import torch
from torch import Tensor

from neuraltypes import LogitsType, LogprobsType, NeuralTypeError, spec, typecheck

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

Logits = Annotated[Tensor, spec("B V", LogitsType)]
Logprobs = Annotated[Tensor, spec("B V", LogprobsType)]


class Model:
    """New functions, which have all their first calls before them."""

    def __init__(self):
        @typecheck
        def head(x: Annotated[Tensor, spec("B V")]) -> Logits:
            return x + 1

        @typecheck
        def normalise(x: Logits) -> Logprobs:
            return x.sub_(x.logsumexp(-1, keepdim=True))

        @typecheck
        def loss(x: Logprobs): ...

        self.head, self.normalise, self.loss = head, normalise, loss


@pytest.fixture(autouse=True)
def _inference_mode():
    with torch.inference_mode():
        yield


@contextlib.contextmanager
def synchronising_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_passing_calls_never_wait_for_the_gpu():
    model, x = Model(), torch.rand(4, 300_000, device="cuda")
    with synchronising_is_an_error():
        for _ in range(100):
            logprobs = model.normalise(model.head(x))
            model.loss(logprobs)
            assert logprobs.neural_type is not None
        with pytest.raises(RuntimeError, match="synchroniz"):
            logprobs.sum().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
def test_a_miswiring_fails_on_the_first_call_and_a_conversion_passes(dtype):
    model = Model()
    logits = model.head(torch.ones(4, 300_000, dtype=dtype, device="cuda"))
    with pytest.raises(NeuralTypeError, match="holds LogitsType"):
        model.loss(logits)
    logits[3, 123_456] += 1
    model.loss(logits)


def test_a_checksum_from_another_stream_is_waited_for():
    model, side = Model(), torch.cuda.Stream()
    x = torch.ones(4, 1000, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        logits = model.head(x)
    torch.cuda.current_stream().wait_stream(side)
    with pytest.raises(NeuralTypeError, match="holds LogitsType"):
        model.loss(logits)


def test_a_capture_takes_no_checksum_and_reads_none():
    model, graph = Model(), torch.cuda.CUDAGraph()
    x = torch.ones(4, 8, device="cuda")
    earlier = model.head(x)
    with torch.cuda.graph(graph):
        earlier -= 1
        model.loss(earlier)
        logits = model.head(x)
    x.fill_(2)
    graph.replay()
    assert logits.eq(3).all()
