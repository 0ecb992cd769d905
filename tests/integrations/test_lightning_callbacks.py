import warnings
from typing import Annotated

import pytest
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from ranks import on_two_ranks
from torch import Tensor, nn
from torch.utils.data import DataLoader

from neuraltypes import InputDesc, ModelDesc, spec
from neuraltypes.integrations.lightning import (
    BatchGradientVerificationCallback,
    ModelDescAdapter,
    VerificationCallback,
    VerificationCallbackBase,
)

CALLBACKS = [BatchGradientVerificationCallback, VerificationCallback]


class Regressor(LightningModule):
    def __init__(self, axis=1, example=True):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Softmax(axis))
        self.example_input_array = torch.zeros(3, 4) if example else None
        self.steps = 0

    def forward(self, x: Annotated[Tensor, spec("B 4")]):
        return self.net(x)

    def training_step(self, batch):
        self.steps += 1
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(model, *callbacks, data=None, **options):
    """Trains for two steps, and returns the warnings about the model."""
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = Trainer(accelerator="cpu", max_steps=2, callbacks=list(callbacks), **quiet, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, data or DataLoader(torch.arange(64.0).view(16, 4).sin(), 4))
    return [
        str(warning.message) for warning in caught if str(warning.message).startswith(("the model", "could"))
    ]


@pytest.mark.parametrize("example", [True, False], ids=["example_input_array", "generated"])
@pytest.mark.parametrize("callback", CALLBACKS)
def test_a_bug_gives_one_warning_with_its_witness_and_training_goes_on(callback, example):
    model = Regressor(axis=0, example=example)
    (message,) = fit(model, callback())
    assert "first at fault: net.3 (Softmax)" in message
    assert model.steps == 2


@pytest.mark.parametrize("callback", CALLBACKS)
def test_with_error_a_bug_stops_the_trainer_before_its_first_step(callback):
    model = Regressor(axis=0)
    with pytest.raises(RuntimeError, match="depends on another sample"):
        fit(model, callback(error=True))
    assert model.steps == 0


@pytest.mark.parametrize("callback", CALLBACKS)
def test_without_warn_a_bug_is_silent(callback):
    assert fit(Regressor(axis=0), callback(warn=False)) == []


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_a_sound_model_trains_to_the_same_weights_as_without_the_callbacks(precision):
    plain = Regressor()
    fit(plain, precision=precision)
    checked, callback = Regressor(), VerificationCallback(error=True)
    assert fit(checked, callback, BatchGradientVerificationCallback(), precision=precision) == []
    assert callback.report.results["batch_independence"].status == "passed"
    torch.testing.assert_close(checked.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("callback", CALLBACKS)
def test_the_example_goes_through_transfer_batch_to_device(callback):
    class Transferring(Regressor):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return [torch.tensor(batch["rows"], device=device)] if isinstance(batch, dict) else batch

    model = Transferring(axis=0)
    model.example_input_array = {"rows": [[1.0, 2, 3, 4], [4, 3, 2, 0]]}
    assert len(fit(model, callback())) == 1


class Preparing:
    """Turns batches of shape (B, 2) into the model's (B, 4), in two steps that must come in order."""

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"halves": [batch, batch]}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return torch.cat(batch["halves"], dim=1)


@pytest.mark.parametrize("owner", ["module", "data module"])
@pytest.mark.parametrize("callback", CALLBACKS)
def test_the_example_goes_through_the_hooks_before_and_after_the_transfer(callback, owner):
    class Model(Preparing, Regressor): ...

    class Data(Preparing, LightningDataModule):
        def train_dataloader(self):
            return batches

    batches = DataLoader(torch.arange(32.0).view(16, 2).sin(), 4)
    model, data = (Model(axis=0), batches) if owner == "module" else (Regressor(axis=0), Data())
    model.example_input_array = torch.zeros(3, 2)
    (message,) = fit(model, callback(), data=data)
    assert message.startswith("the model")


@pytest.mark.parametrize("example", [True, False], ids=["example_input_array", "generated"])
@pytest.mark.parametrize("callback", CALLBACKS)
def test_a_model_that_cannot_be_called_ends_the_run_only_if_failures_are_errors(callback, example):
    class NoForward(Regressor):
        forward = LightningModule.forward

        def training_step(self, batch):
            self.steps += 1
            return self.net(batch).square().mean()

    model = NoForward(example=example)
    (message,) = fit(model, callback())
    assert message.startswith("could not verify the model") and model.steps == 2
    with pytest.raises((NotImplementedError, ValueError)):
        fit(NoForward(example=example), callback(error=True))


@pytest.mark.parametrize("options", [{"checks": "no_such_check"}, {"imput_types": {}}], ids=str)
def test_a_misspelt_option_is_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=r"no_such_check|imput_types"):
        VerificationCallback(**options)


def test_an_example_with_one_sample_is_repeated():
    model = Regressor(axis=0)
    model.example_input_array = torch.zeros(1, 4)
    assert len(fit(model, VerificationCallback(checks="batch_independence"))) == 1


def test_a_callback_that_could_not_see_says_so():
    class Pooled(Regressor):
        def forward(self, x):
            return self.net(x) * 0

    (message,) = fit(Pooled(), BatchGradientVerificationCallback())
    assert message.startswith("could not tell")


def test_inputs_are_generated_for_the_model_inside_an_adapter():
    class Described(ModelDesc):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(4, 1), nn.Linear(4, 1)

        def inputs(self):
            return [InputDesc(torch.float32, (None, 4), "x")]

        def build_graph(self, x):
            return self.used(x).square().mean()

        def optimizer(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    (message,) = fit(ModelDescAdapter(Described()), VerificationCallback())
    assert "no gradient: unused.weight, unused.bias" in message


class Grumbler(VerificationCallbackBase):
    def message(self, reason):
        return f"the model {reason}"

    def error_message(self, reason):
        return self.message(reason).upper()

    def on_train_start(self, trainer, pl_module):
        self._raise("is too small")


def test_a_callback_of_your_own_words_its_warning_and_its_error():
    assert fit(Regressor(), Grumbler()) == ["the model is too small"]
    with pytest.raises(RuntimeError, match="THE MODEL IS TOO SMALL"):
        fit(Regressor(), Grumbler(error=True))


class Launched(LightningEnvironment):
    """The two ranks are running already."""

    creates_processes_externally = True

    def local_rank(self):
        return torch.distributed.get_rank()


def fit_on_one_rank(*callbacks):
    model = Regressor(axis=0)
    strategy = DDPStrategy(cluster_environment=Launched(), static_graph=True)
    messages = fit(model, *callbacks, devices=2, strategy=strategy)
    return len(messages), model.net[0].weight.tolist()


def test_of_two_ranks_only_the_first_warns_and_their_training_is_unchanged():
    (_, weights), _ = on_two_ranks(fit_on_one_rank)
    results = on_two_ranks(fit_on_one_rank, VerificationCallback(), BatchGradientVerificationCallback())
    assert results == [(2, weights), (0, weights)]
