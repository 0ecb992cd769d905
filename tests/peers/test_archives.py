"""Archives pass between real NeMo and us, in both directions, bit for bit."""

import gc
import importlib
import shutil
from pathlib import Path

import pytest
import torch
from peers.nemo_models import conformer_ctc, conformer_rnnt, ctc_config, speech_batch
from torch import nn

WORDS = "größe ja nein"


def speller(base):
    """One model, with an artifact, on NeMo's base class or on ours."""

    class Speller(base):
        setup_training_data = setup_validation_data = list_available_models = None

        def __init__(self, cfg):
            super().__init__(*[cfg] if base.__name__ == "ModelPT" else [])
            self.file = self.register_artifact("tokenizer.file", cfg.tokenizer.file)
            self.embedding = nn.Embedding(300, cfg.width, dtype=torch.bfloat16)
            self.body = self.from_config_dict(cfg.body)

    return Speller


def nemo_speller():
    from nemo.core import ModelPT

    return speller(ModelPT)


def our_speller():
    from neuraltypes import NeuralModule

    return speller(NeuralModule)


def contents(model):
    return (
        model.state_dict(),
        Path(model.file).read_text(encoding="utf-8"),
        list(model.to_config_dict().labels),
    )


def save_speller(make_class, directory):
    from omegaconf import OmegaConf

    (directory / "words.txt").write_text(WORDS, encoding="utf-8")
    body = {"_target_": "torch.nn.Linear", "in_features": 80, "out_features": 80}
    labels = ["no", "1e3", "語", " ", "~"]
    config = {
        "width": 80,
        "tokenizer": {"file": str(directory / "words.txt")},
        "body": body,
        "labels": labels,
    }
    model = make_class()(OmegaConf.create(config))
    model.save_to(str(directory / "speller.nemo"))
    saved = contents(model)
    (directory / "words.txt").unlink()
    return saved


def assert_same(got, expected):
    torch.testing.assert_close(got[0], expected[0], rtol=0, atol=0)
    assert got[1:] == expected[1:]


def test_nemo_restores_what_we_write(stock, tmp_path):
    def restore():
        class Reading(nemo_speller()):
            def __init__(self, cfg):
                super().__init__(cfg)
                self.words = Path(self.file).read_text(encoding="utf-8")  # NeMo deletes it afterwards

        model = Reading.restore_from(str(tmp_path / "speller.nemo"))
        return model.state_dict(), model.words, list(model.cfg.labels)

    saved = save_speller(our_speller, tmp_path)
    assert_same(stock(restore), saved)


def test_we_restore_what_nemo_writes(stock, tmp_path):
    saved = stock(save_speller, nemo_speller, tmp_path)
    assert_same(contents(our_speller().restore_from(tmp_path / "speller.nemo")), saved)


def transcribed(model):
    audio, samples, *_ = speech_batch()
    with torch.no_grad():
        outputs = model.eval()(input_signal=audio, input_signal_length=samples)
    # The copy has no tag, which could not be unpickled in another process.
    return model.state_dict(), type(model).__name__, outputs[0].tolist()


def save_speech_model(make, path):
    model = make()
    for parameter in model.parameters():
        parameter.data.add_(0.01)
    model.save_to(str(path))
    return transcribed(model)


def with_our_connector(path, cls=None, **options):
    from nemo.collections.asr.models import ASRModel

    from neuraltypes.integrations.nemo import SaveRestoreConnector

    return (cls or ASRModel).restore_from(str(path), save_restore_connector=SaveRestoreConnector(), **options)


@pytest.mark.parametrize("make", [conformer_ctc, conformer_rnnt])
def test_our_connector_restores_nemos_models_which_nemo_can_save_again(make, stock, unpatched, tmp_path):
    def restore_and_save():
        model = with_our_connector(tmp_path / "first.nemo")
        model.save_to(str(tmp_path / "second.nemo"))
        assert with_our_connector(tmp_path / "first.nemo", return_config=True).encoder.n_layers == 2
        return transcribed(model)

    def restore_in_nemo():
        from nemo.collections.asr.models import ASRModel

        return transcribed(ASRModel.restore_from(str(tmp_path / "second.nemo")))

    saved = stock(save_speech_model, make, tmp_path / "first.nemo")
    assert_same(unpatched(restore_and_save), saved)
    assert_same(stock(restore_in_nemo), saved)


def test_our_connector_restores_a_tokenizer_after_its_files_are_gone(stock, unpatched, tmp_path):
    def save():
        import sentencepiece
        from nemo.collections.asr.models import EncDecCTCModelBPE

        folder = tmp_path / "tokenizer"
        folder.mkdir()
        options = {"model_prefix": str(folder / "tokenizer"), "model_type": "char", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([WORDS]), **options)
        (folder / "vocab.txt").write_text(WORDS, encoding="utf-8")
        config = ctc_config()
        config.tokenizer, config.decoder.num_classes = {"dir": str(folder), "type": "bpe"}, -1
        model = EncDecCTCModelBPE(config)
        model.save_to(str(tmp_path / "first.nemo"))
        folder.rename(tmp_path / "moved")
        return model.tokenizer.text_to_ids(WORDS)

    def restore_twice():
        with_our_connector(tmp_path / "first.nemo").save_to(str(tmp_path / "second.nemo"))
        return with_our_connector(tmp_path / "second.nemo").tokenizer.text_to_ids(WORDS)

    def restore_with_local_files(folder):
        config = with_our_connector(tmp_path / "first.nemo", return_config=True)
        config.tokenizer = {"dir": str(folder), "type": "bpe"}
        return with_our_connector(tmp_path / "first.nemo", override_config_path=config).tokenizer.text_to_ids(
            WORDS
        )

    tokens = stock(save)
    assert (len(tokens), unpatched(restore_twice)) == (len(WORDS) + 1, tokens)
    shutil.copytree(tmp_path / "moved", tmp_path / "tokenizer")  # as the training config names it
    for folder in "moved", "tokenizer":
        assert unpatched(restore_with_local_files, tmp_path / folder) == tokens


def test_with_our_connector_artifacts_outlive_the_restore_and_the_archive(unpatched, tmp_path):
    def restore_and_save():
        model = with_our_connector(tmp_path / "speller.nemo", nemo_speller())
        (tmp_path / "speller.nemo").unlink()
        gc.collect()
        model.save_to(str(tmp_path / "second.nemo"))
        return contents(model)

    saved = save_speller(our_speller, tmp_path)
    assert_same(unpatched(restore_and_save), saved)
    assert_same(contents(our_speller().restore_from(tmp_path / "second.nemo")), saved)


@pytest.mark.parametrize(
    ("member", "old", "new", "message"),
    [
        ("model_weights.ckpt", b"embedding", b"embeddinf", "checksum does not match"),
        ("model_config.yaml", b"width: 80", b"width: ${oc.env:HOME}", "may not call a resolver"),
        ("model_config.yaml", b"width: 80", b"width: \\${a}", "for an interpolation"),
        ("model_config.yaml", b"file: nemo:", b"file: nemo:../", "outside the archive"),
        ("model_config.yaml", b"file: nemo:", f"file: {__file__} #".encode(), "outside the archive"),
    ],
    ids=["flipped bit", "resolver", "escape", "dot dot", "local file"],
)
def test_our_connector_refuses_what_nemo_would_load(member, old, new, message, unpatched, tmp_path):
    from models.networks import nemos_members, write_tar

    from neuraltypes import ModelError

    path = tmp_path / "speller.nemo"
    save_speller(our_speller, tmp_path)
    members = nemos_members(path)
    write_tar(path, members | {member: members[member].replace(old, new)})
    with pytest.raises(ModelError, match=message):
        unpatched(lambda: with_our_connector(path, nemo_speller()) and None)

    def handed_back():
        config = with_our_connector(path, nemo_speller(), return_config=True)
        with_our_connector(path, nemo_speller(), override_config_path=config)

    with pytest.raises(ModelError, match=message):
        unpatched(handed_back)
    assert not unpatched(lambda: nemo_speller()._is_model_being_restored())


@pytest.mark.parametrize("is_extracted", [False, True])
def test_our_connector_takes_nemos_options_as_nemos_own_does(is_extracted, stock, unpatched, tmp_path):
    from models.networks import CONFIG, WEIGHTS, nemos_members, unpacked, write_tar

    def restore(connector_module):
        connector = importlib.import_module(connector_module).SaveRestoreConnector()
        connector.model_config_yaml, connector.model_weights_ckpt = "small.yaml", "averaged.ckpt"
        if is_extracted:
            connector.model_extracted_dir = str(path)
        name = str(tmp_path / "elsewhere.nemo" if is_extracted else path)
        return nemo_speller().restore_from(name, save_restore_connector=connector).state_dict()

    path, saved = tmp_path / "speller.nemo", save_speller(our_speller, tmp_path)
    names = {CONFIG: "small.yaml", WEIGHTS: "averaged.ckpt"}
    write_tar(path, {names.get(name, name): data for name, data in nemos_members(path).items()})
    if is_extracted:
        unpacked(path)
    ours = unpatched(restore, "neuraltypes.integrations.nemo")
    nemos = stock(restore, "nemo.core.connectors.save_restore_connector")
    torch.testing.assert_close([ours, nemos], [saved[0]] * 2, rtol=0, atol=0)
