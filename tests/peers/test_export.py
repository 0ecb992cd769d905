"""Example inputs and export on NeMo's own modules, which were not written with either in mind."""

import pytest
import torch
from peers.nemo_models import conformer_ctc, conformer_rnnt


def part_of(build, name):
    return build().eval().get_submodule(name)


def shapes_that_run(build, name):
    from neuraltypes import example_inputs

    module = part_of(build, name)
    inputs = example_inputs(module, {"B": 5})
    module(**inputs)
    return {port: tuple(value.shape) for port, value in inputs.items() if torch.is_tensor(value)}


@pytest.mark.parametrize(
    ("build", "name", "port", "shape"),
    [
        (conformer_ctc, "", "input_signal", (5, 4000)),
        (conformer_ctc, "encoder", "audio_signal", (5, 16, 256)),
        (conformer_ctc, "spec_augmentation", "input_spec", (5, 4, 16)),
        (conformer_ctc, "loss", "log_probs", (5, 96, 9)),
        (conformer_rnnt, "decoder", "targets", (5, 1)),
    ],
)
def test_a_module_runs_on_its_examples(patched, build, name, port, shape):
    assert patched(shapes_that_run, build, name)[port] == shape


def exported_and_eager(build, name, steps):
    from neuraltypes import example_inputs, export

    module = part_of(build, name)
    inputs = example_inputs(module, {"B": 5, "T": steps})
    with torch.no_grad():
        return export(module).module()(**inputs), module(**inputs)


@pytest.mark.parametrize(
    ("build", "name", "steps"), [(conformer_ctc, "", 7000), (conformer_rnnt, "decoder", 9)]
)
def test_an_export_agrees_with_its_module_at_other_sizes(patched, build, name, steps):
    torch.testing.assert_close(*patched(exported_and_eager, build, name, steps))


def encoder_in_onnxruntime(path):
    import onnxruntime

    from neuraltypes import example_inputs, export_onnx

    encoder = part_of(conformer_ctc, "encoder")
    export_onnx(encoder, path)
    inputs = example_inputs(encoder, {"B": 5, "T": 70})
    session = onnxruntime.InferenceSession(path)
    results = session.run(["outputs", "encoded_lengths"], {port: x.numpy() for port, x in inputs.items()})
    with torch.no_grad():
        return tuple(map(torch.from_numpy, results)), encoder(**inputs)


def test_a_conformer_runs_in_onnxruntime_at_other_sizes(patched, tmp_path):
    torch.testing.assert_close(
        *patched(encoder_in_onnxruntime, tmp_path / "encoder.onnx"), atol=1e-4, rtol=1e-4
    )
