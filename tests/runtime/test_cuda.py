"""The checker never waits for a GPU, and leaves nothing in a CUDA graph."""

import contextlib

import pytest
import torch
from probes import rejection
from tagger import Miswired, Tagger, Unchecked, batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(seed=0):
    return [tensor.cuda() for tensor in batch(seed)]


@contextlib.contextmanager
def synchronising_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_neither_passing_nor_failing_synchronises(mode):
    model = Tagger().cuda()
    with mode():
        x, lengths = on_gpu()
        with synchronising_is_an_error():
            logits = model(x, lengths)
            assert rejection(model, x, lengths[:2]).port == "lengths"
            with pytest.raises(RuntimeError, match="synchroniz"):
                logits.sum().item()


def test_a_miswired_model_is_rejected():
    assert rejection(Miswired().cuda(), *on_gpu()).port == "encoded"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_captured_graph_replays_to_the_unchecked_result(mode):
    model, plain = Tagger().cuda(), Unchecked().cuda()
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with mode():
        inputs = on_gpu()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # Warms cuBLAS up, and leaves the checker's first call to the capture.
            plain(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            logits = model(*inputs)
        for captured, new in zip(inputs, on_gpu(seed=1), strict=True):
            captured.copy_(new)
        graph.replay()
        torch.testing.assert_close(logits, plain(*inputs))


@pytest.mark.usefixtures("compiler")
def test_inductors_cuda_graphs_give_the_unchecked_result():
    model, plain = torch.compile(Tagger().cuda(), mode="reduce-overhead", fullgraph=True), Unchecked().cuda()
    with torch.no_grad():
        for seed in range(4):
            torch.testing.assert_close(model(*on_gpu(seed)), plain(*on_gpu(seed)), rtol=1e-4, atol=1e-4)
