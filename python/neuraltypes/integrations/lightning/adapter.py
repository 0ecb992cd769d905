"""Lets a Lightning `Trainer` train a `ModelDesc`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from neuraltypes.extras import from_extra
from neuraltypes.graph.model_desc import ModelDesc

with from_extra("lightning"):
    from lightning.pytorch import LightningModule


class ModelDescAdapter(LightningModule):
    """The `LightningModule` of a `ModelDesc`, which it holds as `model` and trains in place.

    A batch is a list or tuple of the inputs in their order, a dict of them by name, or the only one. The
    cost is logged as `train_cost`, and as `val_cost` or `test_cost` if evaluation returns it too.

    Args:
        model: The `ModelDesc` to train.

    Examples:
        >>> import torch
        >>> from neuraltypes import ModelDesc, spec
        >>> from neuraltypes.integrations.lightning import ModelDescAdapter
        >>> class Mean(ModelDesc):
        ...     def inputs(self):
        ...         return {"x": spec("B")}
        ...     def build_graph(self, x):
        ...         return x.mean()
        >>> module = ModelDescAdapter(Mean())  # For Trainer.fit.
        >>> module(torch.ones(4))
        tensor(1.)
    """

    def __init__(self, model: ModelDesc) -> None:
        if not isinstance(model, ModelDesc):
            raise TypeError(f"expected an instance of ModelDesc, not {model!r}")
        super().__init__()
        self.model = model

    def forward(self, /, *tensors: Any, **named: Any) -> Any:
        return self.model(*tensors, **named)

    def configure_optimizers(self) -> Optimizer:
        return self.model.get_optimizer()

    def on_train_start(self) -> None:
        # A trainer leaves modes as it finds them, and only in training mode is the result the cost.
        if not self.model.training:
            self.model.train()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        cost: Tensor = self._apply_to(batch)
        self.log("train_cost", cost, prog_bar=True)
        return cost

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._evaluate(batch, "val_cost")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._evaluate(batch, "test_cost")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._apply_to(batch)

    def _evaluate(self, batch: Any, metric: str) -> Any:
        result = self._apply_to(batch)
        if isinstance(result, Tensor) and result.ndim == 0:
            self.log(metric, result, prog_bar=True, sync_dist=True)
        return result

    def _apply_to(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            # A data set often has more columns than the model has inputs.
            return self(**{name: batch[name] for name in self.model.input_names if name in batch})
        return self(*batch) if isinstance(batch, list | tuple) else self(batch)
