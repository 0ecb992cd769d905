"""Tiny transformers models of many architectures, with seeded weights and in evaluation mode."""

from functools import partial

import torch
import transformers

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SIZES | TOKENS | {"max_position_embeddings": 128}
LLAMA = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
BART = TOKENS | {"d_model": 32, "decoder_start_token_id": 2}
BART |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
T5 = TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0}
VISION = SIZES | {"image_size": 16, "patch_size": 4}
SIGLIP_TOWER = VISION | {"patch_size": 8, "vision_use_head": False}
WAVE = SIZES | {"vocab_size": 20, "conv_dim": [8] * 3, "conv_kernel": [10, 3, 3], "conv_stride": [5, 2, 2]}
WAVE |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
STATE_SPACE = TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}


def build(auto, kind, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, f"AutoModel{auto}").from_config(config).eval()


def family(auto, **kinds):
    kinds = {name.replace("__", "-"): options for name, options in kinds.items()}
    return {kind: partial(build, auto, kind, options) for kind, options in kinds.items()}


DECODERS = family(
    "ForCausalLM",
    gpt2=TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4},
    gpt_neox=TEXT,
    gptj=TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4},
    gpt_bigcode=TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4},
    llama=LLAMA,
    mistral=LLAMA | {"sliding_window": 4},
    qwen3=LLAMA,
    gemma2=LLAMA | {"sliding_window": 4},
    phi3=TEXT,
    opt=TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    bloom=TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    falcon=TEXT,
    olmo2=LLAMA,
)
MIXTURES_OF_EXPERTS = family(
    "ForCausalLM",
    mixtral=LLAMA | {"num_local_experts": 4},
    qwen2_moe=LLAMA | EXPERTS | {"shared_expert_intermediate_size": 16},
    olmoe=TEXT | {"num_experts": 4, "num_experts_per_tok": 2},
)
STATE_SPACE_MODELS = family(
    "ForCausalLM",
    mamba=STATE_SPACE,
    mamba2=STATE_SPACE | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    falcon_mamba=STATE_SPACE,
)
ENCODERS = {
    **family("ForMaskedLM", bert=TEXT, roberta=TEXT, albert=TEXT | {"embedding_size": 16}, mpnet=TEXT),
    **family("ForSequenceClassification", electra=TEXT | {"embedding_size": 16}, deberta__v2=TEXT),
    **family("ForMultipleChoice", xlm__roberta=TEXT),
    **family("ForTokenClassification", modernbert=TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    **family(
        "",
        distilbert=TOKENS | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48},
        convbert=TEXT | {"embedding_size": 32},
    ),
}
ENCODER_DECODERS = family("ForSeq2SeqLM", t5=T5, mt5=T5, bart=BART, marian=BART, pegasus=BART, m2m_100=BART)
VISION_MODELS = {
    **family(
        "ForImageClassification",
        vit=VISION,
        swin={"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 2}
        | {"depths": [2, 1], "num_heads": [2, 2]},
        convnext={"image_size": 32, "num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
        resnet={"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
    **family("", beit=VISION, dinov2=VISION),
}
AUDIO_MODELS = {
    **family(
        "ForCTC",
        wav2vec2=WAVE | {"feat_extract_norm": "group"},
        hubert=WAVE | {"feat_extract_norm": "layer", "do_stable_layer_norm": True},
    ),
    **family(
        "ForSpeechSeq2Seq",
        whisper=BART | {"num_mel_bins": 8, "max_source_positions": 16, "max_target_positions": 32},
    ),
    **family(
        "ForAudioClassification",
        audio__spectrogram__transformer=SIZES | {"num_mel_bins": 16, "max_length": 36, "patch_size": 8},
    ),
}
MULTIMODAL_MODELS = {
    **family(
        "",
        clip={"text_config": TEXT | {"eos_token_id": 98}, "vision_config": VISION, "projection_dim": 16},
        siglip={"text_config": TEXT, "vision_config": VISION},
    ),
    **family(
        "ForImageTextToText",
        llava={
            "text_config": LLAMA | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model", "patch_size": 8},
            "image_token_index": 98,
            "image_seq_length": 4,
        },
        llava_next={
            "text_config": LLAMA | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model", "patch_size": 8},
            "image_token_index": 98,
            "image_grid_pinpoints": [[32, 32], [16, 32]],
        },
        paligemma={
            "text_config": LLAMA | {"model_type": "gemma"},
            "vision_config": SIGLIP_TOWER,
            "image_token_index": 98,
            "projection_dim": 32,
        },
        gemma3={
            "text_config": LLAMA | {"sliding_window": 8},
            "vision_config": SIGLIP_TOWER,
            "image_token_index": 98,
            "mm_tokens_per_image": 4,
        },
        qwen2_vl={
            "text_config": LLAMA | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            "vision_config": {
                "depth": 1,
                "embed_dim": 16,
                "hidden_size": 32,
                "num_heads": 2,
                "patch_size": 2,
            },
            "image_token_id": 98,
        },
    ),
}

ARCHITECTURES = (
    DECODERS
    | MIXTURES_OF_EXPERTS
    | STATE_SPACE_MODELS
    | ENCODERS
    | ENCODER_DECODERS
    | VISION_MODELS
    | AUDIO_MODELS
    | MULTIMODAL_MODELS
)
