"""Sound programs from other people's code: tiny transformers and NeMo models, each trained for a few steps.

Each program returns its losses. The libraries are imported only when it runs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

STEPS, BATCH, LENGTH = 4, 3, 12
type Batch = dict[str, Any]


def padded_text() -> Batch:
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [9], [6]])).long()
    return {"input_ids": torch.randint(3, 98, (BATCH, LENGTH)) * mask, "attention_mask": mask}


def token_labels(classes: int | None = None) -> Batch:
    batch = padded_text()
    labels = batch["input_ids"] if classes is None else batch["input_ids"] % classes
    return batch | {"labels": labels.masked_fill(batch["attention_mask"] == 0, -100)}


def classes() -> Tensor:
    return torch.randint(2, (BATCH,))


def images(size: int = 16) -> Batch:
    return {"pixel_values": torch.randn(BATCH, 3, size, size)}


def transcripts() -> Tensor:
    return torch.randint(3, 20, (BATCH, 5))


def captions() -> Batch:
    batch = token_labels() | images()
    batch["input_ids"][:, 1:5], batch["labels"][:, 1:5] = 98, -100  # The image's places.
    return batch


def contrastive() -> Batch:
    batch = padded_text() | images() | {"return_loss": True}
    batch["input_ids"][:, 5] = 98  # The end of the text.
    return batch


BATCHES: dict[str, Callable[[], Batch]] = {
    "gpt2 gpt_neox gptj gpt_bigcode llama mistral qwen3 gemma2 phi3 opt bloom falcon olmo2": token_labels,
    "mixtral qwen2_moe olmoe mamba mamba2 falcon_mamba bert roberta albert mpnet": token_labels,
    "t5 mt5 bart marian pegasus m2m_100": token_labels,
    "modernbert": partial(token_labels, 2),
    "electra deberta-v2": lambda: padded_text() | {"labels": classes()},
    "vit swin resnet": lambda: images() | {"labels": classes()},
    "convnext": lambda: images(32) | {"labels": classes()},
    "wav2vec2 hubert": lambda: {"input_values": torch.randn(BATCH, 800), "labels": transcripts()},
    "whisper": lambda: {"input_features": torch.randn(BATCH, 8, 32), "labels": transcripts()},
    "audio-spectrogram-transformer": lambda: {
        "input_values": torch.randn(BATCH, 36, 16),
        "labels": classes(),
    },
    "clip siglip": contrastive,
    "llava": captions,
}


def fit_transformer(architecture: str, make_batch: Callable[[], Batch]) -> list[float]:
    """The usual fine-tuning loop, with an evaluation at its end."""
    from tests.peers.architectures import ARCHITECTURES

    model: nn.Module = ARCHITECTURES[architecture]().train()
    if architecture == "llava":  # As in its recipe. It reads the tower's last layer but one.
        model.get_submodule("model.vision_tower").requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(STEPS):
        loss = model(**make_batch()).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        return [*losses, model.eval()(**make_batch()).loss.item()]


def fit_conformer(kind: str) -> list[float]:
    """NeMo's own training and validation steps, under Lightning's `Trainer`."""
    from lightning.pytorch import Trainer
    from tests.peers import nemo_models

    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=1, **quiet)
    model = getattr(nemo_models, f"conformer_{kind}")(trainer)
    batches: Any = [nemo_models.speech_batch()] * STEPS
    trainer.fit(
        model, *(torch.utils.data.DataLoader(each, batch_size=None) for each in (batches, batches[:1]))
    )
    return [float(value) for name, value in trainer.callback_metrics.items() if "loss" in name]


PROGRAMS: dict[str, Callable[[], list[float]]] = {
    **{
        f"transformers: {architecture}": partial(fit_transformer, architecture, make_batch)
        for architectures, make_batch in BATCHES.items()
        for architecture in architectures.split()
    },
    "NeMo: Conformer CTC": partial(fit_conformer, "ctc"),
    "NeMo: Conformer RNNT": partial(fit_conformer, "rnnt"),
}
