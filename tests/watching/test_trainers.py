"""`watch` around Lightning's and transformers' `Trainer`, with no adapter."""

import pytest
import torch
import torch.nn.functional as F
from loops import mlp, rules_of, watched
from torch import nn
from torch.utils.data import DataLoader

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|pin_memory|LeafSpec)")


class Classifier(lightning.LightningModule):
    def __init__(self, bug=None):
        super().__init__()
        self.bug, self.body, self.losses = bug, mlp(nn.Dropout()), []
        self.spare = nn.LayerNorm(4) if bug == "no gradient" else None

    def forward(self, x):
        return F.dropout(self.body(x), training=self.training or self.bug == "randomness in evaluation")

    def training_step(self, x):
        scores = self(x)
        loss = F.cross_entropy(scores.softmax(-1) if self.bug == "loss input" else scores, x.argmax(-1))
        self.losses.append(loss.item())
        return loss

    def validation_step(self, x):
        self.log("mean", self(x).mean())

    def optimizer_zero_grad(self, *args):
        if self.bug != "stale gradient":
            super().optimizer_zero_grad(*args)

    def configure_optimizers(self):
        return torch.optim.AdamW((self.body[0] if self.bug == "not optimised" else self).parameters())


def fit(bug=None, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, **quiet, **options)
    model, batches = Classifier(bug), DataLoader(torch.randn(80, 4), batch_size=8)
    trainer.fit(model, batches, batches)
    return model.losses


def fine_tune(directory, bug=None, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    if bug == "no gradient":
        model.model.norm.register_forward_hook(lambda module, args, output: output.detach())
    if bug == "loss input":
        model.lm_head.register_forward_hook(lambda module, args, output: output.softmax(-1))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (16, 6))]
    options |= {
        "max_steps": 5,
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "eval_strategy": "epoch",
    }
    arguments = transformers.TrainingArguments(
        directory, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def assert_sound_and_unchanged(program):
    losses = []
    report = watched(lambda: losses.extend(program()))
    torch.manual_seed(0)
    assert losses == program() != []
    assert (report.findings, report.watched_steps[:3]) == ([], [1, 2, 3])


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, {"precision": "bf16-mixed"}],
    ids=str,
)
def test_a_sound_lightning_run_is_quiet_and_unchanged(options):
    assert_sound_and_unchanged(lambda: fit(**options))


@pytest.mark.parametrize(
    "bug", ["loss input", "randomness in evaluation", "not optimised", "no gradient", "stale gradient"]
)
def test_a_bug_is_found_under_lightning_at_the_users_line(bug):
    report = watched(lambda: fit(bug))
    assert rules_of(report) == [bug]
    assert report.findings[0].location.startswith(f"{__file__}:")


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "activation_checkpointing": True}, {"optim": "adafactor"}],
    ids=str,
)
def test_a_sound_transformers_run_is_quiet_and_unchanged(tmp_path, options):
    assert_sound_and_unchanged(lambda: fine_tune(tmp_path, **options))


@pytest.mark.parametrize("bug", ["loss input", "no gradient"])
def test_a_bug_is_found_under_transformers(tmp_path, bug):
    assert rules_of(watched(lambda: fine_tune(tmp_path, bug))) == [bug]
