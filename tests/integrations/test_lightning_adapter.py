import pytest
import torch
from graph.typed_models import regression
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from ranks import on_two_ranks
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from neuraltypes import NeuralTypeError
from neuraltypes.integrations.lightning import ModelDescAdapter

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")

QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def trainer(epochs=3, **options):
    return Trainer(max_epochs=epochs, accelerator="cpu", **QUIET, **options)


def trained_by_hand(steps=3):
    model, x, y = regression()
    costs = [model.train_step(x, y) for _ in range(steps)]
    return model, costs[-1]


@pytest.mark.parametrize("dataset", [TensorDataset, lambda x, y: StackDataset(y=y, x=x, unused=y)])
def test_a_trainer_does_what_train_step_does(dataset):
    model, x, y = regression()
    fitting, batches = trainer(), DataLoader(dataset(x, y), batch_size=8)
    fitting.fit(ModelDescAdapter(model.eval()), batches, batches)
    expected, last_cost = trained_by_hand()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    torch.testing.assert_close(
        fitting.callback_metrics, {"train_cost": last_cost, "val_cost": expected.eval()(x, y)}
    )


def test_a_trainer_tests_and_predicts():
    model, x, y = regression()
    adapter = ModelDescAdapter(model.eval())
    (metrics,) = trainer().test(adapter, DataLoader(TensorDataset(x, y), batch_size=4), verbose=False)
    assert metrics == {"test_cost": pytest.approx(model(x, y).item())}
    torch.testing.assert_close(torch.cat(trainer().predict(adapter, DataLoader(x, batch_size=4))), model(x))


def test_training_resumes_from_a_checkpoint_with_the_state_of_the_optimizer(tmp_path):
    model, x, y = regression()
    first, batches = trainer(2), DataLoader(TensorDataset(x, y), batch_size=8)
    first.fit(ModelDescAdapter(model), batches)
    first.save_checkpoint(tmp_path / "last.ckpt")
    resumed, _, _ = regression()
    trainer(3).fit(ModelDescAdapter(resumed), batches, ckpt_path=tmp_path / "last.ckpt")
    torch.testing.assert_close(resumed.state_dict(), trained_by_hand()[0].state_dict())


def test_a_bad_batch_is_refused():
    model, x, y = regression()
    with pytest.raises(NeuralTypeError, match="input 'y'"):
        trainer().fit(ModelDescAdapter(model), DataLoader(TensorDataset(x, y.long())))


def test_only_a_model_desc_is_adapted():
    with pytest.raises(TypeError, match="ModelDesc"):
        ModelDescAdapter(torch.nn.Linear(1, 1))


class Launched(LightningEnvironment):
    """The two processes and their group exist already."""

    creates_processes_externally = True

    def local_rank(self):
        return torch.distributed.get_rank()


def fit_on_this_rank():
    model, x, y = regression()
    fitting = trainer(strategy="ddp", devices=2, plugins=[Launched()])
    fitting.fit(ModelDescAdapter(model), DataLoader(TensorDataset(x, y), batch_size=4))
    return model.state_dict(), fitting.callback_metrics["train_cost"]


def test_two_ranks_with_half_a_batch_each_learn_what_one_process_does():
    (first, first_cost), (second, second_cost) = on_two_ranks(fit_on_this_rank)
    expected, cost = trained_by_hand()
    torch.testing.assert_close([first, second], [expected.state_dict()] * 2)
    torch.testing.assert_close((first_cost + second_cost) / 2, cost)
    assert first_cost != second_cost
