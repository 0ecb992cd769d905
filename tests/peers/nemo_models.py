"""Tiny NeMo speech models with seeded random weights, and a batch for them.

NeMo is imported only when a model is built, so that a process can still call `patch_nemo` first.
"""

import torch
from omegaconf import OmegaConf

LABELS = list(" abcdefg")
FEATURES, WIDTH = 16, 16
_MODULES = "nemo.collections.asr.modules"


def _conformer():
    return {
        "sample_rate": 16000,
        "labels": LABELS,
        "preprocessor": {"_target_": f"{_MODULES}.AudioToMelSpectrogramPreprocessor", "features": FEATURES},
        "spec_augment": {
            "_target_": f"{_MODULES}.SpectrogramAugmentation",
            "freq_masks": 1,
            "freq_width": 2,
            "time_masks": 1,
            "time_width": 2,
        },
        "encoder": {
            "_target_": f"{_MODULES}.ConformerEncoder",
            "feat_in": FEATURES,
            "n_layers": 2,
            "d_model": WIDTH,
            "n_heads": 2,
            "conv_kernel_size": 3,
            "pos_emb_max_len": 100,
        },
        "optim": {"name": "sgd", "lr": 0.01},
    }


def ctc_config():
    decoder = {
        "_target_": f"{_MODULES}.ConvASRDecoder",
        "feat_in": WIDTH,
        "num_classes": len(LABELS),
        "vocabulary": LABELS,
    }
    return OmegaConf.create(_conformer() | {"decoder": decoder})


def rnnt_config():
    transducer = {
        "model_defaults": {"enc_hidden": WIDTH, "pred_hidden": WIDTH},
        "decoder": {
            "_target_": f"{_MODULES}.RNNTDecoder",
            "prednet": {"pred_hidden": WIDTH, "pred_rnn_layers": 1},
        },
        "joint": {
            "_target_": f"{_MODULES}.RNNTJoint",
            "jointnet": {"joint_hidden": WIDTH, "activation": "relu"},
            "fused_batch_size": 1,
        },
        "decoding": {"strategy": "greedy_batch", "greedy": {"max_symbols": 2}},
        "loss": {"loss_name": "pytorch"},  # The default one spends a long time in Numba's compiler.
    }
    return OmegaConf.create(_conformer() | transducer)


def conformer_ctc(trainer=None):
    """An `EncDecCTCModel`, in training mode."""
    from nemo.collections.asr.models import EncDecCTCModel

    torch.manual_seed(0)
    return EncDecCTCModel(ctc_config(), trainer)


def conformer_rnnt(trainer=None):
    """An `EncDecRNNTModel`, in training mode."""
    from nemo.collections.asr.models import EncDecRNNTModel

    torch.manual_seed(0)
    return EncDecRNNTModel(rnnt_config(), trainer)


def speech_batch():
    """Audio, its lengths, transcripts and their lengths, as NeMo's data loaders give them."""
    random = torch.Generator().manual_seed(0)
    audio = torch.randn(2, 8000, generator=random)
    transcripts = torch.randint(len(LABELS), (2, 4), generator=random)
    return audio, torch.tensor([8000, 6400]), transcripts, torch.tensor([4, 3])


def rnnt_loss(model):
    """The transducer loss on `speech_batch`, computed as the model's training step does."""
    audio, samples, text, letters = speech_batch()
    encoded, frames = model(input_signal=audio, input_signal_length=samples)
    predicted, letters, _ = model.decoder(targets=text, target_length=letters)
    ports = {"encoder_outputs": encoded, "decoder_outputs": predicted}
    if model.joint.fuse_loss_wer:
        ports |= {"encoder_lengths": frames, "transcripts": text, "transcript_lengths": letters}
        loss, *_ = model.joint(**ports, compute_wer=True)
        return loss
    joint = model.joint(**ports)
    return model.loss(log_probs=joint, targets=text, input_lengths=frames, target_lengths=letters)
