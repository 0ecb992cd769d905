"""Train a small typed transformer to predict the next character of a text, then miswire it and watch."""

import argparse
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
from neuraltypes import (
    EncodedRepresentation,
    LabelsType,
    LogitsType,
    LogprobsType,
    LossType,
    NeuralTypeError,
    backend,
    spec,
    typecheck,
    watch,
)
from torch import Tensor, nn
from tqdm import trange

# Each alias gives a shape, a meaning and a dtype. A name such as B has one size throughout a call.
Characters = Annotated[Tensor, spec("B T", LabelsType, dtype="int")]
Hidden = Annotated[Tensor, spec("B T {self.width}", EncodedRepresentation, dtype="float")]
Logits = Annotated[Tensor, spec("B T V", LogitsType, dtype="float")]
Logprobs = Annotated[Tensor, spec("B T V", LogprobsType, dtype="float")]
Loss = Annotated[Tensor, spec("", LossType, dtype="float")]

PROJECT = Path(__file__).resolve().parent.parent
BATCH, CONTEXT = 16, 64


class Embedding(nn.Module):
    def __init__(self, vocabulary: int, width: int, context: int) -> None:
        super().__init__()
        self.width = width
        self.character = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(context, width)

    @typecheck
    def forward(self, characters: Characters) -> Hidden:
        positions = torch.arange(characters.shape[1], device=characters.device)
        return torch.add(self.character(characters), self.position(positions))


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.norm = nn.LayerNorm(width)
        self.split = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)

    @typecheck
    def forward(self, x: Hidden) -> Hidden:
        q, k, v = self.split(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x.add(self.merge(attended.transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    @typecheck
    def forward(self, x: Hidden) -> Hidden:
        return x.add(self.layers(x))


class CharacterTransformer(nn.Module):
    """Scores each next character from the characters before it."""

    def __init__(
        self, vocabulary: int, width: int = 64, heads: int = 4, depth: int = 2, context: int = CONTEXT
    ) -> None:
        super().__init__()
        self.embedding = Embedding(vocabulary, width, context)
        self.blocks = nn.Sequential(
            *(nn.Sequential(CausalAttention(width, heads), FeedForward(width)) for _ in range(depth))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    @typecheck
    def forward(self, characters: Characters) -> Logits:
        logits: Tensor = self.head(self.blocks(self.embedding(characters)))
        return logits


class LogSoftmax(nn.Module):
    @typecheck
    def forward(self, logits: Logits) -> Logprobs:
        return logits.log_softmax(-1)


@typecheck
def negative_log_likelihood(predictions: Logprobs, targets: Characters) -> Loss:
    return nn.functional.nll_loss(predictions.flatten(0, 1), targets.flatten())


def batch_loss(model: nn.Module, text: Tensor) -> Tensor:
    """The loss on a batch of random passages."""
    windows = text.unfold(0, CONTEXT + 1, 1)
    passages = windows[torch.randint(len(windows), (BATCH,))]
    predictions = model(passages[:, :-1]).float().view(BATCH, CONTEXT, -1)
    return negative_log_likelihood(predictions, passages[:, 1:])


@torch.no_grad()
def continuation(model: nn.Module, prompt: Tensor, length: int) -> list[int]:
    """The prompt, followed by characters drawn from the model."""
    for _ in range(length):
        logprobs = model(prompt[None, -CONTEXT:])[0, -1]
        prompt = torch.cat([prompt, torch.multinomial((logprobs / 0.7).softmax(-1), 1)])
    return prompt.tolist()


def compare_step_times(step: Callable[[], float]) -> None:
    def milliseconds() -> float:
        start = time.perf_counter()
        step()
        return 1000 * (time.perf_counter() - start)

    checked, unchecked = [], []
    for _ in range(30):
        checked.append(milliseconds())
        with typecheck.disable_checks():
            unchecked.append(milliseconds())
    print(f"Step time, best of 30: {min(checked):.1f} ms with checks, {min(unchecked):.1f} ms without")


def miswire(model: nn.Sequential, step: Callable[[], float]) -> None:
    del model[-1]
    print("\nNow the model loses its LogSoftmax. Every shape and dtype is still right, and its output")
    print("goes through .float() and .view() before it reaches the loss.")
    print(f"Without watch() it trains on, with a meaningless loss of {step():.2f}.")
    try:
        with watch():
            step()
    except NeuralTypeError as error:
        print(f"With watch():\n\n{type(error).__name__}: {error}")


def read_text(path: Path | None) -> str:
    """The file's text, or by default this project's manual. Exits if there is none to train on."""
    texts = []
    for file in [path] if path else [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]:
        try:
            texts.append(file.read_text(encoding="utf-8-sig"))
        except OSError as error:
            sys.exit(f"Cannot read {file}: {error.strerror}")
        except UnicodeDecodeError:
            sys.exit(f"Cannot read {file}: it is not UTF-8 text")
    text = "\n".join(texts)
    if len(text) <= CONTEXT:
        sys.exit(f"The text is too short: it has {len(text)} characters, and training needs {CONTEXT + 1}")
    return text


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", nargs="?", type=Path, help="a UTF-8 text file (default: this project's manual)"
    )
    parser.add_argument("--steps", type=int, default=600, help="training steps (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    source = read_text(arguments.path)
    alphabet = sorted(set(source))
    codes = {character: code for code, character in enumerate(alphabet)}
    text = torch.tensor([codes[character] for character in source])

    torch.manual_seed(0)
    model = nn.Sequential(CharacterTransformer(len(alphabet)), LogSoftmax())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

    def step() -> float:
        optimizer.zero_grad()
        loss = batch_loss(model, text)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.item()

    print(f"Training on {len(source):,} characters, checked by the {backend()} backend")
    losses = []
    with watch() as report:
        for _ in (progress := trange(arguments.steps, unit="step")):
            losses.append(step())
            progress.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    print(f"Loss: {losses[0]:.2f} at first, {losses[-1]:.2f} at last")
    print(report)
    compare_step_times(step)

    sample = (alphabet[code] for code in continuation(model, text[:16], 200))
    printable = "".join(character if character.isprintable() else " " for character in sample)
    print("\nA sample:", textwrap.indent(textwrap.fill(printable), "  "), sep="\n")
    miswire(model, step)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The model is so small that more threads would only wait for each other.
    main()
