"""Describe a classifier once, then train, save, restore and export it.

The data are the 8x8 handwritten digits that come with scikit-learn (E. Alpaydin and C. Kaynak, UCI).
"""

import tempfile
from pathlib import Path

import torch
from neuraltypes import LabelsType, ModelDesc, NeuralType, NormalizedImageValue, spec
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

EPOCHS, BATCH = 15, 32


class DecayedLinear(nn.Linear):
    """A layer that brings its own penalty to the cost of whichever model it is in."""

    def forward(self, features: Tensor) -> Tensor:
        ModelDesc.add_regularization(1e-4 * self.weight.square().sum())
        return super().forward(features)


class Classifier(ModelDesc):
    def __init__(self, channels: int, learning_rate: float) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.layers = nn.Sequential(
            nn.Conv2d(1, channels, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.2),
            DecayedLinear(channels * 6 * 6, 10),
        )

    def inputs(self) -> dict[str, NeuralType]:
        return {
            "image": spec("B 8 8", NormalizedImageValue, dtype=torch.float32),
            "label": spec("B", LabelsType, dtype=torch.int64),
        }

    def build_graph(self, image: Tensor, label: Tensor | None = None) -> Tensor:
        logits: Tensor = self.layers(image[:, None])
        return logits if label is None else nn.functional.cross_entropy(logits, label)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


def accuracy(logits: Tensor, labels: Tensor) -> str:
    return f"{(logits.argmax(1) == labels).float().mean():.1%}"


def main() -> None:
    digits = load_digits()
    parts = train_test_split(digits.images.astype("float32") / 16, digits.target, random_state=0)
    images, held_out_images, labels, held_out_labels = map(torch.from_numpy, parts)

    torch.manual_seed(0)
    model = Classifier(channels=16, learning_rate=3e-3)
    for epoch in range(1, EPOCHS + 1):
        batches = torch.split(torch.randperm(len(images)), BATCH)
        costs = [model.train_step(images[rows], labels[rows]) for rows in batches]
        if epoch % 5 == 0:
            print(f"epoch {epoch:2}: cost {torch.stack(costs).mean():.3f}")
    print(f"trained:  {accuracy(model.eval()(held_out_images), held_out_labels)} of held-out digits right")

    with tempfile.TemporaryDirectory() as directory:
        model.save_to(Path(directory, "digits.nemo"))
        restored = Classifier.restore_from(Path(directory, "digits.nemo")).eval()
    print(f"restored: {accuracy(restored(held_out_images), held_out_labels)}")

    # The export is traced on a made-up batch of two, and takes no label.
    logits = restored.export().module()(held_out_images)
    print(f"exported: {accuracy(logits, held_out_labels)} on a batch of {len(logits)}")


if __name__ == "__main__":
    main()
