"""`verify` on NeMo's modules. Each verdict on padding is confirmed by an experiment that does not use it."""

import pytest
import torch
from peers.nemo_models import conformer_ctc, speech_batch

from neuraltypes import LengthsType, NeuralType, verify

LENGTHS = [41, 30, 23]


def encoder(**options):
    from nemo.collections.asr.modules import ConformerEncoder

    torch.manual_seed(0)
    return ConformerEncoder(feat_in=16, n_layers=2, d_model=16, n_heads=2, conv_kernel_size=5, **options)


def features():
    return {"audio_signal": torch.randn(3, 16, max(LENGTHS)), "length": torch.tensor(LENGTHS)}


def change_from_padding(model):
    """Fills the padding with zeros and then with fives, and returns the largest change in a valid frame."""
    inputs = features()
    padding = (torch.arange(max(LENGTHS)) >= inputs["length"][:, None])[:, None]
    (quiet, lengths), (loud, _) = (
        model.eval()(audio_signal=inputs["audio_signal"].masked_fill(padding, value), length=inputs["length"])
        for value in (0, 5)
    )
    return max((quiet - loud)[sample, :, :length].abs().max().item() for sample, length in enumerate(lengths))


def both_verdicts(subsampling, types):
    model = encoder(subsampling=subsampling)
    return verify(model, features(), **types).results["padding_invariance"], change_from_padding(model)


@pytest.mark.parametrize("subsampling", ["striding", "dw_striding"])
def test_a_conformer_with_masked_subsampling_ignores_its_padding(patched, subsampling):
    result, change = patched(both_verdicts, subsampling, {})
    assert (result.status, change) == ("passed", 0)


def test_a_conformer_that_stacks_frames_lets_padding_into_the_last_one(patched):
    result, change = patched(both_verdicts, "stacking", {})
    assert change > 0.1
    assert (result.status, result.witness.module) == ("failed", "pre_encode")
    assert (result.witness.input, result.witness.input_index) == ("audio_signal", (1, None, 30))


@pytest.mark.parametrize(("subsampling", "status"), [("striding", "passed"), ("stacking", "failed")])
def test_type_arguments_describe_a_conformer_without_the_patch(unpatched, subsampling, status):
    frames, lengths = NeuralType(("B", "D", "T")), NeuralType(("B",), LengthsType())
    types = {
        "input_types": {"audio_signal": frames, "length": lengths},
        "output_types": {"outputs": frames, "encoded_lengths": lengths},
    }
    assert unpatched(both_verdicts, subsampling, types)[0].status == status


def streaming_verdict(look_ahead):
    model = encoder(causal_downsampling=True, conv_context_size="causal", att_context_size=[8, look_ahead])
    return verify(model, features(), checks="causality").results["causality"]


def test_a_streaming_conformer_is_causal_unless_its_attention_looks_ahead(patched):
    assert patched(streaming_verdict, 0).status == "passed"
    assert patched(streaming_verdict, 1).witness.module == "layers.0.self_attn"


def reports_on_sound_models():
    audio, lengths, _, _ = speech_batch()
    reports = [verify(encoder()), verify(conformer_ctc()), verify(conformer_ctc(), (audio, lengths))]
    return [{result.status for result in report.results.values()} for report in reports]


def test_an_encoder_and_a_whole_model_pass_every_check_with_no_set_up(patched):
    assert patched(reports_on_sound_models) == [{"passed"}] * 3
