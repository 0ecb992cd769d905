"""Runs an ONNX file: in onnxruntime, or in ONNX's own evaluator on a Python for which that has no build."""

import onnx
import torch

try:
    from onnxruntime import InferenceSession as Session
except ModuleNotFoundError:
    from onnx.reference import ReferenceEvaluator as Session


def run_onnx(path, inputs):
    """Return the outputs by name."""
    onnx.checker.check_model(path)
    results = Session(str(path)).run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    ports = onnx.load(path).graph.output
    return {port.name: torch.tensor(result) for port, result in zip(ports, results, strict=True)}
