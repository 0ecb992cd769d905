"""Whole NeMo models under `patch_nemo`: trained, stored, exported and miswired."""

import pickle

import onnx
import pytest
import torch
from omegaconf import OmegaConf
from peers.nemo_models import WIDTH, conformer_ctc, conformer_rnnt, rnnt_loss, speech_batch
from torch.utils.data import DataLoader

both_models = pytest.mark.parametrize("build", [conformer_ctc, conformer_rnnt])


def untagged(values):
    """A tag from stock NeMo would import NeMo into the process that receives it."""
    return [value.detach() for value in values]


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def ctc_step():
    model, (audio, samples, text, letters) = conformer_ctc(), speech_batch()
    log_probs, frames, best = model(input_signal=audio, input_signal_length=samples)
    loss = model.loss(log_probs=log_probs, targets=text, input_lengths=frames, target_lengths=letters)
    loss.backward()
    return untagged([loss, log_probs, frames, best]), gradients(model)


def rnnt_step():
    model = conformer_rnnt()
    loss = rnnt_loss(model)
    loss.backward()
    return untagged([loss]), gradients(model)


@pytest.mark.parametrize("step", [ctc_step, rnnt_step])
def test_forward_loss_and_backward_are_bit_identical(identical, step):
    (loss, *_), found = identical(step)
    assert loss.isfinite()
    assert found["encoder.pre_encode.out.weight"].any()


def losses_while_fusing():
    model, losses = conformer_rnnt().eval(), []
    for fused in (False, True, False, True):
        model.joint.set_fuse_loss_wer(fused, model.loss, model.wer)
        losses.append(rnnt_loss(model))
    return untagged(losses)


def test_the_joint_changes_its_ports_mid_run(identical):
    apart, fused, *again = identical(losses_while_fusing)
    torch.testing.assert_close(fused, apart)
    assert again == [apart, fused]


def tags_while_fusing():
    model, tags = conformer_rnnt(), []
    features, lengths = torch.zeros(1, WIDTH, 3), torch.tensor([2])
    extra = {
        "encoder_lengths": lengths,
        "transcripts": torch.ones(1, 2).long(),
        "transcript_lengths": lengths,
    }
    for fused in (False, True, False):
        model.joint.set_fuse_loss_wer(fused, model.loss, model.wer)
        result = model.joint(encoder_outputs=features, decoder_outputs=features, **(extra if fused else {}))
        tags.append(str((result[0] if fused else result).neural_type))
    return tags


def test_the_joint_is_checked_against_its_ports_of_the_moment(patched):
    assert patched(tags_while_fusing) == [
        "(B, T, T, D) LogprobsType",
        "LossType",
        "(B, T, T, D) LogprobsType",
    ]


def fit(build):
    from lightning.pytorch import Trainer

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=2, log_every_n_steps=1, **quiet)
    model = build(trainer)
    before = model.encoder.pre_encode.out.weight.detach().clone()
    batches = DataLoader([speech_batch()] * 2, batch_size=None)
    trainer.fit(model, batches, batches)
    return (
        before,
        model.state_dict(),
        {name: x.detach() for name, x in trainer.callback_metrics.items() if "loss" in name or "wer" in name},
    )


@both_models
def test_lightning_trains_and_validates_to_the_same_weights(identical, build):
    before, after, metrics = identical(fit, build)
    assert not torch.equal(before, after["encoder.pre_encode.out.weight"])
    assert {"train_loss", "val_wer"} <= metrics.keys()


def predict(model):
    audio, samples, *_ = speech_batch()
    return untagged(model.eval()(input_signal=audio, input_signal_length=samples))


def save(build, path):
    model = build()
    model.save_to(path)
    return predict(model)


def restore(path):
    from nemo.core import ModelPT

    return predict(ModelPT.restore_from(path))


@both_models
def test_an_archive_from_either_side_restores_on_both(stock, patched, identical, build, tmp_path):
    for index, nemo in enumerate((stock, patched)):
        path = str(tmp_path / f"{index}.nemo")
        expected = nemo(save, build, path)
        torch.testing.assert_close(identical(restore, path), expected, rtol=0, atol=0)


def transcribe(build, strategy):
    model, (audio, *_) = build(), speech_batch()
    model.change_decoding_strategy(OmegaConf.create({"strategy": strategy, "beam": {"beam_size": 2}}))
    found = model.transcribe(list(audio.numpy()), verbose=False, return_hypotheses=True)
    return [(list(best.text.encode()), float(best.score)) for best in found]


@pytest.mark.parametrize(
    ("build", "strategy"),
    [
        *((conformer_ctc, strategy) for strategy in ("greedy", "greedy_batch", "beam_batch")),
        *((conformer_rnnt, strategy) for strategy in ("greedy", "greedy_batch", "malsd_batch")),
    ],
)
def test_transcripts_are_the_same(identical, build, strategy):
    assert len(identical(transcribe, build, strategy)) == 2


def export(build, path):
    from nemo.core import is_typecheck_enabled

    path.parent.mkdir()
    files, _ = build().export(str(path))
    assert is_typecheck_enabled()
    return files


@both_models
def test_export_writes_the_same_onnx(stock, patched, build, tmp_path):
    def graphs(nemo, directory):
        return [onnx.load(file).graph for file in nemo(export, build, tmp_path / directory / "model.onnx")]

    theirs, ours = graphs(stock, "theirs"), graphs(patched, "ours")
    assert ours == theirs
    assert ours[0].input[0].type.tensor_type.shape.dim[0].dim_param  # NeMo found the batch axis in our type.


def export_and_run(path):
    [file] = export(conformer_ctc, path)
    return torch.jit.load(file)(torch.ones(2, 16, 40), torch.tensor([40, 30])).detach()


def test_export_writes_torchscript_that_computes_the_same(stock, patched, tmp_path):
    theirs = stock(export_and_run, tmp_path / "theirs" / "model.ts")
    assert torch.equal(patched(export_and_run, tmp_path / "ours" / "model.ts"), theirs)


def script():
    from nemo.core import Exportable, NeuralModule, typecheck
    from nemo.core.neural_types import NeuralType

    class Double(NeuralModule, Exportable):
        @property
        def input_types(self):
            return {"x": NeuralType(("B", "D"))}

        @typecheck()
        def forward(self, x):
            return x * 2

    return torch.jit.script(Double())(torch.ones(1, 2))


def test_an_exportable_module_can_be_scripted(identical):
    assert identical(script).tolist() == [[2, 2]]


def predict_eagerly_and_compiled():
    model = conformer_ctc()
    return predict(model), predict(torch.compile(model, backend="eager", fullgraph=True))


def test_a_patched_model_compiles_as_one_graph(patched):
    torch.testing.assert_close(*patched(predict_eagerly_and_compiled), rtol=0, atol=0)


def skip_the_encoder(model, features, frames):
    model.decoder(encoder_output=features)


def skip_the_decoder(model, features, frames):
    _, _, text, letters = speech_batch()
    encoded, frames = model.encoder(audio_signal=features, length=frames)
    model.loss(log_probs=encoded, targets=text, input_lengths=frames, target_lengths=letters)


def drop_the_batch(model, features, frames):
    model.encoder(audio_signal=features[0], length=frames)


def facts_of_the_error(miswiring):
    from neuraltypes import NeuralTypeError

    model, (audio, samples, *_) = conformer_ctc(), speech_batch()
    with pytest.raises(NeuralTypeError) as caught:
        miswiring(model, *model.preprocessor(input_signal=audio, length=samples))
    return caught.value.function, caught.value.port, caught.value.expected


@pytest.mark.parametrize(
    ("miswiring", "facts"),
    [
        (
            skip_the_encoder,
            ("ConvASRDecoder.forward", "encoder_output", "(B, D, T) AcousticEncodedRepresentation"),
        ),
        (skip_the_decoder, ("CTCLoss.forward", "log_probs", "(B, T, D) LogprobsType")),
        (drop_the_batch, ("ConformerEncoder.forward", "audio_signal", "(B, D, T) SpectrogramType")),
    ],
)
def test_a_miswired_model_gets_our_error(patched, miswiring, facts):
    assert patched(facts_of_the_error, miswiring) == facts


def pickle_a_tagged_tensor():
    from nemo.core.neural_types import AudioSignal, NeuralType

    audio = [torch.ones(2), torch.ones(2)]
    audio[0].neural_type = NeuralType(("T",), AudioSignal(8000))
    audio[1].neural_type = NeuralType(None, AudioSignal(8000))
    return pickle.dumps(audio)


def unpickle_and_resample(data):
    from nemo.core.neural_types import AudioSignal, NeuralType

    plain = NeuralType(), AudioSignal()
    return [audio.tolist() for audio in pickle.loads(data)], [str(found) for found in plain]


def test_a_tensor_that_stock_nemo_pickled_loads_and_changes_no_type(stock, patched):
    found = patched(unpickle_and_resample, stock(pickle_a_tagged_tensor))
    assert found == ([[1, 1], [1, 1]], ["anything", "AudioSignal"])
