"""`trace` and the command line on NeMo's own models and collections."""

import json
import subprocess
import sys

import pytest
import torch
from peers.nemo_models import conformer_ctc, conformer_rnnt, speech_batch


class Loss(torch.nn.Module):
    """A model's loss on a batch. `between` is applied to what the model gives."""

    def __init__(self, model, between):
        super().__init__()
        self.model, self.between = model, between

    def forward(self, audio, lengths, targets, target_lengths):
        model = self.model
        output, lengths, *_ = model(input_signal=audio, input_signal_length=lengths)
        output = self.between(output)
        if hasattr(model, "joint"):
            predicted, target_lengths, _ = model.decoder(targets=targets, target_length=target_lengths)
            output = model.joint(encoder_outputs=output, decoder_outputs=predicted)
        return model.loss(
            log_probs=output, targets=targets, input_lengths=lengths, target_lengths=target_lengths
        )


def traced(build, training, between):
    from neuraltypes import trace

    model = build().train(training)
    return trace(model).to_dict(), trace(Loss(model, between), speech_batch()).to_dict()


@pytest.mark.parametrize("build", [conformer_ctc, conformer_rnnt])
@pytest.mark.parametrize("training", [True, False])
def test_conformers_raise_no_alarm(patched, build, training):
    for found in patched(traced, build, training, torch.clone):
        assert (found["violations"], found["error"]) == ([], None)
        assert found["coverage"]["meaning"] >= 6


@pytest.mark.parametrize(
    ("build", "between", "found"),
    [
        (conformer_ctc, torch.exp, ("model", "model.loss", "log_probs.log()")),
        (conformer_rnnt, lambda x: x.mT, ("model", "model.joint", "encoder_outputs.transpose(1, 2)")),
    ],
)
def test_a_fault_that_nemo_runs_through_is_found(patched, build, between, found):
    _, loss = patched(traced, build, True, between)
    assert [(each["producer"], each["consumer"], each["hint"]) for each in loss["violations"]] == [found]
    assert loss["error"] is None


def command(*arguments):
    ran = subprocess.run(
        [sys.executable, "-m", "neuraltypes", *arguments, "--json"], capture_output=True, check=False
    )
    return ran.returncode, json.loads(ran.stdout)


def test_lint_finds_the_faults_in_nemos_collections():
    status, found = command("lint", "nemo.collections")
    problems = {fault["name"]: fault["problem"] for fault in found["faults"]}
    assert status == 1
    assert problems["NLLLoss.forward"].startswith(
        "has no parameter for the port 'output_mask'; it takes 'loss_mask'"
    )
    assert {name for name, problem in problems.items() if problem.startswith("raises")} == {
        "AudioToMultiLabelDataset.output_types",
        "LhotseSpeechToTextBpeEOUDataset.output_types",
        "TemporalPredictor.input_types",
    }


def test_an_archive_that_nemo_wrote_is_inspected_and_checked(patched, tmp_path):
    path = str(tmp_path / "ctc.nemo")
    patched(lambda: conformer_ctc().save_to(path))
    status, found = command("inspect", path)
    assert (status, found["class"].rpartition(".")[2], found["format_version"]) == (0, "EncDecCTCModel", None)
    status, found = command("check", path)
    assert (status, found["error"].endswith("--trust nemo")) == (2, True)
    _, found = command("check", path, "--trust", "nemo")
    assert found["trace"]["ok"] and found["trace"]["coverage"]["meaning"] >= 6
    assert found["verification"]["results"]["batch_independence"]["status"] == "passed"
