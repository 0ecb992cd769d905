"""Modules from across NeMo's collections, wired as its models wire them, raise no false alarm."""

import json
import multiprocessing
import wave

import pytest
import torch
from omegaconf import OmegaConf
from peers.nemo_models import (
    FEATURES,
    LABELS,
    WIDTH,
    conformer_ctc,
    ctc_config,
    rnnt_config,
    rnnt_loss,
    speech_batch,
)


def spectrogram():
    from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor

    audio, samples, *_ = speech_batch()
    return AudioToMelSpectrogramPreprocessor(features=FEATURES)(input_signal=audio, length=samples)


def speaker_recognition():
    from nemo.collections.asr.losses import AngularSoftmaxLoss
    from nemo.collections.asr.modules import ConvASREncoder, SpeakerDecoder

    block = {"filters": WIDTH, "repeat": 2, "kernel": [3], "stride": [1], "dilation": [1], "dropout": 0.1}
    encoder = ConvASREncoder([block | {"residual": True, "separable": True, "se": True}], "relu", FEATURES)
    features, frames = spectrogram()
    encoded, frames = encoder(audio_signal=features, length=frames)
    decoder = SpeakerDecoder(WIDTH, 3, emb_sizes=8, pool_mode="attention", angular=True)
    logits, embeddings = decoder(encoder_output=encoded, length=frames)
    return embeddings, AngularSoftmaxLoss()(logits=logits, labels=torch.tensor([0, 2]))


def streaming_conformer():
    from nemo.collections.asr.modules import ConformerEncoder

    causal = {
        "att_context_size": [4, 1],
        "att_context_style": "chunked_limited",
        "conv_context_size": "causal",
    }
    encoder = ConformerEncoder(
        FEATURES, 2, WIDTH, n_heads=2, conv_kernel_size=3, causal_downsampling=True, **causal
    ).eval()
    caches = encoder.get_initial_cache_state(batch_size=2)
    names = "cache_last_channel", "cache_last_time", "cache_last_channel_len"
    for chunk in spectrogram()[0].split(17, dim=2):
        encoded, _, *caches = encoder.cache_aware_stream_step(
            chunk, torch.full((2,), 17), **dict(zip(names, caches, strict=True))
        )
    return encoded, *caches


def hybrid_transducer():
    from nemo.collections.asr.models import EncDecHybridRNNTCTCModel

    config = rnnt_config()
    config.aux_ctc = {"ctc_loss_weight": 0.3, "decoder": ctc_config().decoder}
    model = EncDecHybridRNNTCTCModel(config).eval()
    audio, samples, *_ = speech_batch()
    encoded, _ = model(input_signal=audio, input_signal_length=samples)
    return rnnt_loss(model), model.ctc_decoder(encoder_output=encoded)


def fastpitch():
    from nemo.collections.tts.losses.aligner_loss import BinLoss, ForwardSumLoss
    from nemo.collections.tts.losses.fastpitchloss import DurationLoss, MelLoss
    from nemo.collections.tts.modules.aligner import AlignmentEncoder
    from nemo.collections.tts.modules.fastpitch import FastPitchModule, TemporalPredictor
    from nemo.collections.tts.modules.transformer import FFTransformerDecoder, FFTransformerEncoder

    layers = 1, 1, WIDTH, WIDTH, WIDTH, 3, 0.1, 0.1
    module = FastPitchModule(
        FFTransformerEncoder(*layers, n_embed=len(LABELS) + 1, d_embed=WIDTH),
        FFTransformerDecoder(*layers),
        *(TemporalPredictor(WIDTH, WIDTH, 3, 0.1) for _ in range(2)),
        energy_predictor=None,
        aligner=AlignmentEncoder(FEATURES, WIDTH),
        speaker_encoder=None,
        n_speakers=1,
        symbols_embedding_dim=WIDTH,
        pitch_embedding_kernel_size=3,
        energy_embedding_kernel_size=3,
        n_mel_channels=FEATURES,
    )
    text, letters = torch.tensor([[1, 2, 3], [4, 5, 0]]), torch.tensor([3, 2])
    mel, frames = torch.randn(2, FEATURES, 9), torch.tensor([9, 7])
    predicted, _, _, log_durations, _, soft, log_attention, hard, durations, *_ = module(
        text=text, pitch=torch.rand(2, 9), spec=mel, mel_lens=frames, input_lens=letters
    )
    return (
        MelLoss()(spect_predicted=predicted, spect_tgt=mel),
        DurationLoss()(log_durs_predicted=log_durations, durs_tgt=durations, len=letters),
        ForwardSumLoss()(attn_logprob=log_attention, in_lens=letters, out_lens=frames),
        BinLoss()(hard_attention=hard, soft_attention=soft),
    )


def hifigan():
    from nemo.collections.tts.losses.hifigan_losses import (
        DiscriminatorLoss,
        FeatureMatchingLoss,
        GeneratorLoss,
    )
    from nemo.collections.tts.modules.hifigan_modules import Generator, MultiPeriodDiscriminator

    generator = Generator("1", [4], [8], WIDTH, [3], [[1, 3, 5]], FEATURES)
    fake = generator(x=torch.randn(2, FEATURES, 20))
    real_scores, fake_scores, real_maps, fake_maps = MultiPeriodDiscriminator(debug=True)(
        y=torch.randn_like(fake), y_hat=fake
    )
    return (
        DiscriminatorLoss()(disc_real_outputs=real_scores, disc_generated_outputs=fake_scores)[0],
        GeneratorLoss()(disc_outputs=fake_scores)[0],
        FeatureMatchingLoss()(fmap_r=real_maps, fmap_g=fake_maps),
    )


def audio_codec():
    from nemo.collections.tts.modules.audio_codec_modules import (
        GroupFiniteScalarQuantizer,
        HiFiGANDecoder,
        HiFiGANEncoder,
    )

    audio, samples, *_ = speech_batch()
    small = {"base_channels": 4, "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [1]}
    encoded, frames = HiFiGANEncoder(4, [2, 2], **small)(audio=audio, audio_len=samples)
    quantizer = GroupFiniteScalarQuantizer(2, [4, 4])
    codes = quantizer.encode(inputs=encoded, input_len=frames)
    decoded = quantizer.decode(indices=codes, input_len=frames)
    return HiFiGANDecoder(4, [2, 2], **small)(inputs=decoded, input_len=frames)


def beamforming():
    from nemo.collections.audio.losses.audio import SDRLoss
    from nemo.collections.audio.modules.masking import MaskBasedBeamformer, MaskEstimatorRNN
    from nemo.collections.audio.modules.transforms import AudioToSpectrogram, SpectrogramToAudio

    audio, samples = torch.randn(2, 3, 640), torch.tensor([640, 480])
    spectra, frames = AudioToSpectrogram(32, 16)(input=audio, input_length=samples)
    mask, _ = MaskEstimatorRNN(1, 17, num_features=8, num_layers=1, num_input_channels=3)(
        input=spectra, input_length=frames
    )
    steered, frames = MaskBasedBeamformer()(input=spectra, mask=mask, input_length=frames)
    estimate, samples = SpectrogramToAudio(32, 16)(input=steered, input_length=frames)
    return estimate, SDRLoss()(estimate=estimate, target=audio[:, :1], input_length=samples)


def summed_losses():
    from nemo.collections.common.losses import AggregatorLoss, CrossEntropyLoss, MSELoss

    logits = torch.randn(2, 3)
    first = CrossEntropyLoss()(logits=logits, labels=torch.tensor([0, 2]))
    return [AggregatorLoss(2)(loss_1=first, loss_2=MSELoss()(preds=logits[:, 0], labels=logits[:, 1]))]


def seeded(scenario, *args):
    torch.manual_seed(0)
    return [tensor.detach() for tensor in scenario(*args)]


@pytest.mark.parametrize(
    "scenario",
    [
        speaker_recognition,
        streaming_conformer,
        hybrid_transducer,
        fastpitch,
        hifigan,
        audio_codec,
        beamforming,
        summed_losses,
    ],
)
def test_a_pipeline_gives_the_same_bits(identical, scenario):
    assert all(result.isfinite().all() for result in identical(seeded, scenario))


def load_and_encode(manifest):
    multiprocessing.set_start_method("fork", force=True)  # NeMo's data sets do not pickle.
    model = conformer_ctc().eval()
    data = {
        "manifest_filepath": manifest,
        "sample_rate": 16000,
        "labels": LABELS,
        "batch_size": 2,
        "shuffle": False,
    }
    model.setup_test_data(OmegaConf.create(data | {"num_workers": 1}))
    [(audio, samples, _, _)] = model.test_dataloader()
    return model(input_signal=audio, input_signal_length=samples)


def test_nemos_typed_data_set_feeds_a_model_from_a_worker(identical, tmp_path):
    with wave.open(str(tmp_path / "noise.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(range(256)) * 64)
    line = json.dumps({"audio_filepath": str(tmp_path / "noise.wav"), "duration": 0.512, "text": "a bad egg"})
    (tmp_path / "manifest.json").write_text(f"{line}\n" * 2)
    log_probs, *_ = identical(seeded, load_and_encode, str(tmp_path / "manifest.json"))
    assert len(log_probs) == 2
