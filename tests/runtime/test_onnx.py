"""Both of torch's ONNX exporters, called directly on a typed model."""

import onnx
import pytest
import torch
from onnx_files import run_onnx
from tagger import Miswired, Tagger, Unchecked, batch
from torch.export import Dim

from neuraltypes import NeuralTypeError

EXPORTERS = {
    "dynamo": {"dynamo": True, "dynamic_shapes": [{0: Dim("b"), 1: Dim("t")}, {0: Dim("b")}]},
    "torchscript": {"dynamo": False, "dynamic_axes": {"x": [0, 1], "lengths": [0]}},
}
pytestmark = [
    pytest.mark.parametrize("options", EXPORTERS.values(), ids=EXPORTERS),
    pytest.mark.filterwarnings("ignore", "error::torch.jit.TracerWarning"),
]


def export(model, path, options):
    torch.onnx.export(model.eval(), batch(), path, input_names=["x", "lengths"], **options)
    return [node.op_type for node in onnx.load(path).graph.node]


def test_the_graph_is_the_unchecked_one_and_runs_at_other_sizes(options, tmp_path):
    path = tmp_path / "typed.onnx"
    assert export(Tagger(), path, options) == export(Unchecked(), tmp_path / "plain.onnx", options)
    x, lengths = batch(size=2, steps=9)
    [logits] = run_onnx(path, {"x": x, "lengths": lengths}).values()
    torch.testing.assert_close(logits, Unchecked()(x, lengths))


def test_a_miswired_model_is_not_exported(options, tmp_path):
    with pytest.raises((NeuralTypeError, torch.onnx.OnnxExporterError), match="input 'encoded'"):
        export(Miswired(), tmp_path / "model.onnx", options)
    assert not list(tmp_path.iterdir())
