"""Autocast, inference mode, and modes that watch or stand in for real tensors."""

import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection, returning, tag_of, taking
from tagger import Miswired, Tagger, Unchecked, batch, train
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from neuraltypes import LogitsType, LogprobsType, ProbsType, spec, typecheck

MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "bfloat16": lambda: torch.autocast("cpu", torch.bfloat16),
    "float16": lambda: torch.autocast("cpu", torch.float16),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_mode_changes_no_result_and_hides_no_error(mode):
    with mode():
        logits = Tagger()(*batch())
        torch.testing.assert_close(logits, Unchecked()(*batch()), rtol=0, atol=0)
        assert tag_of(logits) is spec("B T V", LogitsType)
        assert_verdict(FAIL, Miswired(), *batch())


def test_training_under_autocast_gives_the_unchecked_losses():
    def losses(model):
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        return train(model, map(batch, range(4)))

    assert losses(Tagger()) == losses(Unchecked())


@pytest.mark.parametrize(
    ("dtype", "verdict"), [("float", PASS), (torch.bfloat16, PASS), (torch.float32, FAIL)]
)
def test_under_autocast_the_real_dtype_counts(dtype, verdict):
    square = typecheck(output_types={"y": spec("n n", dtype=dtype)})(lambda x: x @ x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_verdict(verdict, square, torch.eye(2))


@pytest.mark.parametrize(
    ("change", "port"),
    [(torch.log_, spec("B T", LogprobsType)), (torch.Tensor.t_, spec("T B", ProbsType))],
    ids=["values", "axes"],
)
def test_an_inference_tensor_loses_its_tag_when_changed_in_place(change, port):
    with torch.inference_mode():
        probs = returning(torch.full((4, 4), 0.25), {"y": spec("B T", ProbsType)})()
        assert_verdict(FAIL, taking(port), probs)
        assert_verdict(PASS, taking(port), change(probs))


def test_an_inference_tensor_keeps_its_tag_outside_the_mode():
    with torch.inference_mode():
        logits = Tagger()(*batch())
    assert_verdict(FAIL, taking(spec("B T V", ProbsType)), logits)


def test_a_model_that_was_first_called_in_inference_mode_trains():
    model = Tagger()
    with torch.inference_mode():
        model(*batch())
    assert train(model, [batch()] * 2) == train(Unchecked(), [batch()] * 2)


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_tensors_without_values_are_checked(mode):
    with mode():
        x, lengths = torch.zeros(3, 5, 6), torch.zeros(3, dtype=torch.long)
        assert Tagger()(x, lengths).shape == (3, 5, 4)
        assert rejection(Tagger(), x, lengths[:2]).port == "lengths"
        assert rejection(Miswired(), x, lengths).port == "encoded"


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_checking_runs_no_operation_on_a_tensor(device, mode):
    """So there is nothing to synchronise a device for, or for a CUDA graph to capture."""

    def operations(model):
        model.to(device)
        with mode():
            inputs = [tensor.to(device) for tensor in batch()]
            with Operations() as recorded:
                model(*inputs)
        return recorded.seen

    assert operations(Tagger()) == operations(Unchecked())
