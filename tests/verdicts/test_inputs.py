"""What a NeMo-spelled input port accepts."""

import numpy as np
import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection, tagged, taking
from torch import nn, zeros

from neuraltypes import (
    AudioSignal,
    AxisKind,
    AxisType,
    LogitsType,
    LogprobsType,
    MelSpectrogramType,
    NeuralType,
    SpectrogramType,
    typecheck,
)

SPECTROGRAM = NeuralType("BDT", SpectrogramType())
EIGHTY = NeuralType((AxisType(AxisKind.Batch), AxisType(AxisKind.Dimension, size=80)))


class Speech(AudioSignal):
    pass


class Traced(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("port", "shape", "verdict"),
    [
        (NeuralType(("B",)), (2,), PASS),
        (NeuralType(tuple("B")), (2, 3), FAIL),
        (NeuralType("B"), (), FAIL),
        (NeuralType(()), (), PASS),
        (NeuralType(()), (1,), FAIL),
        (NeuralType(None), (), PASS),
        (NeuralType(None, LogitsType()), (1, 2, 3), PASS),
        (SPECTROGRAM, (0, 0, 0), PASS),
        (NeuralType("BTT"), (2, 3, 4), PASS),
        (EIGHTY, (2, 80), PASS),
        (EIGHTY, (2, 3), FAIL),
        (NeuralType(("B", "S")), (2, 1), PASS),
        (NeuralType(("B", "S")), (2, 3), FAIL),
        (NeuralType(["any"] * 40), (1,) * 40, PASS),
        (NeuralType(["any"] * 40), (1,) * 41, FAIL),
    ],
)
def test_an_untagged_tensor_is_checked_on_shape_alone(port, shape, verdict):
    assert_verdict(verdict, taking(port), zeros(shape))


@pytest.mark.parametrize(
    ("port", "tag", "verdict"),
    [
        (SPECTROGRAM, SPECTROGRAM, PASS),
        (SPECTROGRAM, NeuralType("BDT", MelSpectrogramType()), PASS),
        (NeuralType("BDT", MelSpectrogramType()), SPECTROGRAM, FAIL),
        (SPECTROGRAM, NeuralType("BDT", LogitsType()), FAIL),
        (SPECTROGRAM, NeuralType("BTD", SpectrogramType()), FAIL),
        (SPECTROGRAM, NeuralType("BDT", SpectrogramType(), optional=True), PASS),
        (NeuralType(), SPECTROGRAM, PASS),
        (NeuralType("BDT"), SPECTROGRAM, PASS),
        (NeuralType(("B", "T", "any")), NeuralType("BTW"), PASS),
        (NeuralType(("B", "T", "any")), NeuralType("DHW"), FAIL),
        (NeuralType("BT", AudioSignal(16000)), NeuralType("BT", AudioSignal(8000)), FAIL),
        (NeuralType("BT", AudioSignal(16000)), NeuralType("BT", Speech(16000)), PASS),
        (NeuralType("BT", AudioSignal(16000)), NeuralType("BT", Speech(8000)), FAIL),
    ],
    ids=repr,
)
def test_a_tag_must_be_the_ports_type_or_a_subtype(port, tag, verdict):
    assert_verdict(verdict, taking(port), tagged(tag))


@pytest.mark.parametrize(
    ("tag", "verdict"),
    [
        (NeuralType(), PASS),
        (NeuralType("BT"), PASS),
        (NeuralType("TB"), FAIL),
        (NeuralType(None, LogitsType()), PASS),
        (NeuralType(None, LogprobsType()), FAIL),
    ],
    ids=repr,
)
def test_the_unknown_part_of_a_tag_passes_and_the_rest_counts(tag, verdict):
    assert_verdict(verdict, taking(NeuralType("BT", LogitsType())), tagged(tag, 2, 2))


def test_a_matching_tag_does_not_excuse_the_shape():
    assert_verdict(FAIL, taking(SPECTROGRAM), tagged(SPECTROGRAM, 2, 2))
    assert_verdict(FAIL, taking(EIGHTY), tagged(EIGHTY, 2, 3))


def test_one_port_tells_many_tags_apart():
    consume = taking(NeuralType("B", AudioSignal(50)))
    for rate in [*range(100), *range(100)]:
        assert_verdict(rate == 50, consume, tagged(NeuralType("B", AudioSignal(rate))))


def test_a_label_is_a_kind_and_binds_no_size():
    @typecheck(input_types={"x": NeuralType("BT"), "y": NeuralType("BT")})
    def concatenate(x, y):
        return torch.cat([x.flatten(), y.flatten()])

    assert len(concatenate(zeros(2, 3), zeros(4, 5))) == 26


@pytest.mark.parametrize("value", [None, 3, 1.5, "text", b"bytes", {"x": zeros(1)}, object()], ids=type)
@pytest.mark.parametrize("port", [SPECTROGRAM, [SPECTROGRAM]], ids=["leaf", "container"])
def test_a_non_tensor_passes_any_port(port, value):
    assert_verdict(PASS, taking(port), value)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: nn.Parameter(zeros(2, 80)), id="parameter"),
        pytest.param(lambda: zeros(2, 80).as_subclass(Traced), id="subclass"),
        pytest.param(lambda: zeros(2, 80, device="meta"), id="meta"),
        pytest.param(lambda: zeros(2, 80).to_sparse(), id="sparse"),
        pytest.param(lambda: zeros(2, 80).to_sparse_csr(), id="csr"),
        pytest.param(lambda: torch.quantize_per_tensor(zeros(2, 80), 1.0, 0, torch.qint8), id="quantized"),
        pytest.param(lambda: zeros(80, 2).T, id="view"),
        pytest.param(lambda: zeros(1, 1).expand(2, 80), id="expanded"),
        pytest.param(lambda: torch.inference_mode()(zeros)(2, 80), id="inference"),
        pytest.param(lambda: np.zeros((2, 80)), id="numpy"),
    ],
)
def test_every_kind_of_tensor_has_its_shape_read(make):
    assert_verdict(PASS, taking(EIGHTY), make())
    assert_verdict(FAIL, taking(NeuralType("B")), make())
    assert_verdict(FAIL, taking(NeuralType("BS")), make())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize(("axes", "verdict"), [("BTD", PASS), ("BTS", PASS), ("BT", FAIL)])
def test_a_nested_tensor_is_checked_on_rank(layout, axes, verdict):
    ragged = torch.nested.nested_tensor([zeros(2, 1), zeros(3, 1)], layout=layout)
    assert_verdict(verdict, taking(NeuralType(axes)), ragged)


@pytest.mark.parametrize("lazy", [nn.UninitializedParameter, nn.UninitializedBuffer])
def test_an_uninitialized_parameter_is_skipped(lazy):
    assert_verdict(PASS, taking(EIGHTY), lazy())


def test_the_body_does_not_run_after_a_bad_input():
    @typecheck(input_types={"x": SPECTROGRAM})
    def consume(x):
        pytest.fail("the body ran")

    assert rejection(consume, zeros(2)).side == "input"
