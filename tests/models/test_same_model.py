"""A restore gives back the model that was saved: its tensors, dtypes, ties, flags, modes and outputs."""

import abc
import copy
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from models.networks import CONFIG, everything, unpacked
from torch import nn

from neuraltypes import Model, NeuralModule, NeuralTypeWarning
from neuraltypes.models.describing import describe_archive
from neuraltypes.models.errors import WeightsMismatchError


class Noise(nn.Module):
    def __init__(self, width, persistent):
        super().__init__()
        self.register_buffer("noise", torch.randn(width), persistent=persistent)

    def forward(self, x):
        return x + self.noise


class Halves(nn.Module):
    """Its parameters are views of one storage."""

    def __init__(self, width):
        super().__init__()
        flat = torch.randn(2, width, width) / width
        self.a, self.b = nn.Parameter(flat[0]), nn.Parameter(flat[1].t())

    def forward(self, x):
        return x @ self.a + x @ self.b


LAYERS = {
    "linear": lambda width: nn.Linear(width, width),
    "norm": nn.BatchNorm1d,
    "dropout": lambda width: nn.Dropout(0.3),
    "noise": lambda width: Noise(width, True),
    "unsaved noise": lambda width: Noise(width, False),
    "halves": Halves,
    "nested": lambda width: nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)),
}


class Stack(NeuralModule):
    def __init__(self, width, layers, tie=None):
        super().__init__()
        self.layers = nn.Sequential(*(LAYERS[name](width) for name in layers))
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, width)
        if tie == "weight":
            self.last.weight = self.first.weight
        elif tie == "memory":
            self.last.weight = nn.Parameter(self.first.weight.data.t())
        elif tie == "module":
            self.last = self.first

    def forward(self, x):
        return self.last(self.layers(self.first(x)))


def linears(model, rng, count):
    return rng.choices([module for module in model.modules() if type(module) is nn.Linear], k=count)


def tie(model, rng):
    one, other = linears(model, rng, 2)
    one.weight = other.weight


def untie(model, rng):
    (layer,) = linears(model, rng, 1)
    layer.weight = nn.Parameter(torch.randn_like(layer.weight) / 8)


def share_memory(model, rng):
    one, other = linears(model, rng, 2)
    one.weight = nn.Parameter(other.weight.data.t())


def view_a_row(model, rng):
    one, other = linears(model, rng, 2)
    one.bias = nn.Parameter(other.weight.data[1])


def flatten(model, rng):
    parameters = list(model.parameters())
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, values in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.data = values.view(parameter.shape)


def share_module(model, rng):
    model.last = model.first


def copy_module(model, rng):
    model.last = copy.deepcopy(model.last)


def convert(model, rng):
    model.to(rng.choice([torch.float64, torch.bfloat16, torch.float32]))


def freeze(model, rng):
    rng.choice(list(model.modules())).requires_grad_(rng.random() < 0.3)


def switch_mode(model, rng):
    rng.choice(list(model.modules())).train(rng.random() < 0.3)


def run(model, rng):
    outputs(model)
    rng.choice(list(model.parameters())).data.add_(0.01)


CHANGES = [
    tie,
    untie,
    share_memory,
    view_a_row,
    flatten,
    share_module,
    copy_module,
    convert,
    freeze,
    switch_mode,
    run,
]


def outputs(model):
    torch.manual_seed(0)
    return model(torch.randn(3, model.first.in_features).to(model.first.weight.dtype))


@pytest.mark.parametrize("seed", range(80))
def test_a_random_model_with_a_random_history_comes_back(seed, any_path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layers = rng.choices(list(LAYERS), k=rng.randrange(5))
    model = Stack(rng.choice([3, 70]), layers, rng.choice([None, "weight", "memory", "module"]))
    for _ in range(2):  # a restored model can be changed and saved again
        for change in rng.choices(CHANGES, k=rng.randrange(6)):
            change(model, rng)
        model.save_to(any_path)
        again = Stack.restore_from(any_path, map_location=rng.choice([None, "cpu"]))
        assert everything(again) == everything(model)
        assert torch.equal(outputs(again), outputs(model))
        model = again


class Mixed(NeuralModule):
    def __init__(self):
        super().__init__()
        self.conv, self.rnn, self.norm = nn.Conv2d(4, 4, 3), nn.LSTM(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("a", torch.rand(8))
        self.register_buffer("b", torch.rand(8))
        self.register_buffer("bits", torch.zeros(8, dtype=torch.int32))
        self.register_buffer("positions", torch.arange(4).expand(3, 4))
        self.register_buffer("nothing", torch.empty(0))


def make_integer(model):
    model.conv.bias = nn.Parameter(torch.arange(4, dtype=torch.int8), requires_grad=False)


EDITS = {
    "one part in another dtype": lambda model: model.rnn.half(),
    "there and back": lambda model: model.half().float(),
    "an integer parameter": make_integer,
    "channels last": lambda model: model.conv.to(memory_format=torch.channels_last),
    "tied buffers": lambda model: setattr(model, "b", model.a),
    "a view in another dtype": lambda model: setattr(model, "bits", model.a.view(torch.int32)),
    "a buffer with a gradient": lambda model: model.a.requires_grad_(),
    "a dtype that safetensors lacks": lambda model: setattr(
        model, "a", torch.rand(8, dtype=torch.complex128)
    ),
    "frozen": lambda model: model.freeze(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_the_constructor_is_restored(edit, any_path):
    model = Mixed()
    EDITS[edit](model)
    model.save_to(any_path)
    assert everything(Mixed.restore_from(any_path)) == everything(model)


def test_a_converted_recurrent_layer_computes_with_its_restored_weights(path):
    model, x = Mixed().double(), torch.rand(2, 4, dtype=torch.float64)
    model.rnn.weight_hh_l0 = model.rnn.weight_ih_l0
    model.save_to(path)
    assert torch.equal(Mixed.restore_from(path).rnn(x)[0], model.rnn(x)[0])


def test_a_frozen_model_remembers_what_was_trainable(path):
    model = Mixed()
    model.conv.requires_grad_(False)
    model.freeze()
    model.save_to(path)
    again = Mixed.restore_from(path)
    again.unfreeze(partial=True)
    assert (again.conv.weight.requires_grad, again.norm.weight.requires_grad) == (False, True)


@pytest.mark.parametrize("wrap", ["compile", "checkpoint"])
def test_a_part_that_was_wrapped_keeps_its_dtype_flags_and_mode(wrap, any_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Mixed()
    model.norm.double().eval().requires_grad_(False)
    expected = everything(model)
    model.norm = {"compile": torch.compile, "checkpoint": checkpoint_wrapper}[wrap](model.norm)
    model.save_to(any_path)
    assert everything(Mixed.restore_from(any_path)) == expected


def test_moving_a_restored_model_keeps_its_ties(any_path):
    model = Stack(70, ["halves"], "weight").half()
    model.layers[0].b = nn.Parameter(model.layers[0].a.data.t())
    model.save_to(any_path)
    again = Stack.restore_from(any_path, map_location="meta")
    assert again.first.weight is again.last.weight
    assert again.layers[0].a.untyped_storage() is again.layers[0].b.untyped_storage()
    assert (again.first.weight.device.type, again.first.weight.dtype) == ("meta", torch.float16)


class Merging(NeuralModule):
    """Adds its update to its weight in evaluation mode, as LoRA layers do, and caches a sum there."""

    def __init__(self):
        super().__init__()
        self.weight, self.update = nn.Parameter(torch.rand(70, 70)), nn.Parameter(torch.rand(70, 70))
        self.is_merged, self.total = False, None

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += self.update.data * (-1 if mode else 1)
            self.is_merged = not mode
        self.total = None if mode else self.weight.sum().item()
        return super().train(mode)


@pytest.mark.parametrize("training", [True, False])
def test_a_module_whose_mode_has_side_effects_gets_them_once(training, path):
    model = Merging().train(training)
    model.save_to(path)
    again = Merging.restore_from(path)
    assert (everything(again), again.is_merged, again.total) == (everything(model), not training, model.total)


class Rotary(NeuralModule):
    def __init__(self, base=10, callback=None):
        super().__init__()
        self.register_buffer("rates", base ** -torch.arange(4.0), persistent=False)
        self.register_buffer("cache", torch.zeros(2), persistent=False)


def test_a_non_persistent_buffer_follows_an_argument_that_is_changed(path):
    Rotary().double().save_to(path)
    changed = [Rotary.restore_from(path, arguments={"base": 2}), Rotary.restore_from(path, {"base": 2})]
    config = unpacked(path) / CONFIG
    config.write_text(f"{{_target_: {__name__}.Rotary, base: 2}}")
    for again in [*changed, Rotary.restore_from(path)]:
        assert everything(again) == everything(Rotary(2).double())


def test_a_non_persistent_buffer_is_restored_beside_an_argument_that_could_not_be_stored(path):
    model = Rotary(callback=lambda: None)
    model.rates += 1
    with pytest.warns(NeuralTypeWarning, match="callback"):
        model.save_to(path)
    assert torch.equal(Rotary.restore_from(path, arguments={"callback": print}).rates, model.rates)


class Noted(NeuralModule):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


@pytest.mark.parametrize(
    "state",
    [
        np.float32(0.1),
        {"best": np.float64(0.25), "steps": [np.int64(3), (np.bool_(True), 7)], "name": np.str_("a")},
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        np.array(1.5, dtype=np.float16),
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
        OrderedDict(sizes=(1, {2}), table=torch.arange(9000.0), dtype=torch.half, data=b"\xff", none=None),
        torch.arange(9000.0),
    ],
    ids=lambda state: type(state).__name__,
)
def test_extra_state_keeps_its_values_and_types(state, any_path):
    model = Noted()
    model.state = state
    model.save_to(any_path)
    assert repr(Noted.restore_from(any_path).state) == repr(state)


class Lazy(NeuralModule):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.LazyLinear(70), nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())


def test_lazy_modules_come_back_as_far_as_they_had_been_run(any_path):
    model, x = Lazy().double(), torch.rand(3, 70, dtype=torch.float64)
    expected = model.used(x)
    model.save_to(any_path)
    again = Lazy.restore_from(any_path)
    assert torch.equal(again.used(x), expected)
    assert again.unused[0].has_uninitialized_params()
    assert again.unused(x).shape == (3, 2)
    Lazy().load_weights(any_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layers: layers.__setitem__(0, nn.Tanh()), "layers.0 is a Tanh in the archive, but a Dropout"),
        (
            lambda layers: layers.append(nn.Softmax(1)),
            "layers.1 is a Softmax in the archive, but the model has no",
        ),
    ],
    ids=["replaced", "appended"],
)
def test_a_changed_layer_that_has_no_weights_does_not_pass_unnoticed(change, message, path):
    model = Stack(3, ["dropout"])
    change(model.layers)
    model.save_to(path)
    with pytest.raises(WeightsMismatchError, match=f"(?s){message}.*load_weights"):
        Stack.restore_from(path)
    with pytest.warns(NeuralTypeWarning, match=message):
        Stack.restore_from(path, strict=False)


def test_a_layer_that_was_taken_from_a_sequence_does_not_pass_unnoticed(path):
    model = Stack(3, ["linear", "dropout"])
    del model.layers[1]
    model.save_to(path)
    with pytest.raises(WeightsMismatchError, match=r"layers\.1 is a Dropout in the model"):
        Stack.restore_from(path)


def test_the_settings_of_torchs_layers_come_back(any_path):
    model = Mixed()
    model.conv.stride, model.conv.padding, model.norm.momentum, model.rnn.batch_first = (
        (2, 1),
        (1, 1),
        None,
        True,
    )
    model.save_to(any_path)
    again, x = Mixed.restore_from(any_path), torch.rand(1, 4, 6, 6)
    assert repr(again) == repr(model) != repr(Mixed())
    assert torch.equal(again.conv(x), model.conv(x))


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


class Mish(nn.Module): ...


PARTS = {
    "relu": nn.ReLU,
    "swish": Swish,
    "mish": Mish,
    "layer norm": lambda: nn.LayerNorm(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "synced batch norm": lambda: nn.SyncBatchNorm(4),
    "conv": lambda: nn.Conv1d(3, 2, 3),
    "reflecting conv": lambda: nn.Conv1d(3, 2, 3, padding=2, padding_mode="reflect"),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5),
    "transformer without dropout": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, norm_first=True),
    "leaky": lambda: nn.LeakyReLU(np.float64(0.1)),
    "leakier": lambda: nn.LeakyReLU(np.float32(0.7)),
}


class Swappable(NeuralModule):
    def __init__(self, part):
        super().__init__()
        self.part = PARTS[part]()


def saved_after_a_swap(built, swapped, path):
    model = Swappable(built)
    model.part = PARTS[swapped]()
    model.save_to(path)
    return model


@pytest.mark.parametrize(
    ("built", "swapped"),
    [("relu", "swish"), ("swish", "relu"), ("swish", "mish"), ("layer norm", "group norm")],
)
def test_a_layer_of_another_class_does_not_pass_unnoticed(built, swapped, path):
    kind = type(saved_after_a_swap(built, swapped, path).part).__name__
    with pytest.raises(WeightsMismatchError, match=f"part is a .*{kind} in the archive"):
        Swappable.restore_from(path)


def test_a_layer_whose_class_was_renamed_is_the_same_layer(path, monkeypatch):
    saved_after_a_swap("swish", "mish", path)
    monkeypatch.delitem(globals(), "Mish")
    assert type(Swappable.restore_from(path).part) is Swish


def test_a_batch_norm_that_was_converted_for_distributed_training_is_the_same_layer(path):
    model = saved_after_a_swap("batch norm", "synced batch norm", path)
    assert everything(Swappable.restore_from(path)) == everything(model)


@pytest.mark.parametrize(
    ("built", "swapped"),
    [("conv", "reflecting conv"), ("transformer", "transformer without dropout"), ("leaky", "leakier")],
)
def test_a_layer_with_other_settings_computes_as_it_did(built, swapped, any_path):
    model, x = saved_after_a_swap(built, swapped, any_path), torch.randn(3, 4)
    assert torch.equal(Swappable.restore_from(any_path).part(x), model.part(x))


class Fitted(NeuralModule):
    """Learns its buffers from data."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)
        self.register_buffer("centres", torch.empty(0))
        self.register_buffer("graph", torch.eye(3).to_sparse_csr())
        self.register_buffer("mask", torch.ones(3, 3))


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_buffers_that_the_constructor_leaves_for_later_come_back(any_path):
    model = Fitted()
    model.mean, model.centres = torch.rand(3).double(), torch.rand(70, 70).t()
    model.graph, model.mask = torch.rand(3, 3).to_sparse_csr(), torch.eye(3).to_sparse()
    model.save_to(any_path)
    assert everything(Fitted.restore_from(any_path)) == everything(model)


class Rotation(NeuralModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        nn.utils.parametrizations.orthogonal(self)


class AbstractRotation(Rotation, abc.ABC): ...


@pytest.mark.parametrize("cls", [Rotation, AbstractRotation])
def test_a_model_whose_class_torch_has_replaced_is_saved_as_its_own_class(cls, path):
    model = cls()
    model.save_to(path)
    assert describe_archive(path).model_class == f"{__name__}.{cls.__name__}"
    for caller in cls, type(model):
        assert torch.equal(caller.restore_from(path).weight, model.weight)


class Deferred(NeuralModule):
    def __init__(self):
        super().__init__()
        with torch.device("meta"):
            self.stack = Stack(70, ["norm", "unsaved noise", "halves"], tie="weight")


def test_a_model_that_is_built_on_the_meta_device_gets_its_values(any_path):
    model = Deferred()
    model.stack = Stack(70, ["norm", "unsaved noise", "halves"], tie="weight").double()
    model.save_to(any_path)
    assert everything(Deferred.restore_from(any_path)) == everything(model)


def test_a_layer_that_does_not_fit_keeps_its_own_settings(path):
    model = Mixed()
    model.conv = nn.Conv2d(4, 2, 5, stride=2)
    model.save_to(path)
    with pytest.warns(NeuralTypeWarning, match="conv.weight"):
        assert repr(Mixed.restore_from(path, strict=False)) == repr(Mixed())


class Tabled(NeuralModule):
    """Converts a tensor that is no buffer, as torchmetrics does."""

    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(2, 2), torch.eye(2)

    def _apply(self, function, recurse=True):
        self.table = function(self.table)
        return super()._apply(function, recurse)


def test_a_module_that_converts_more_than_its_tensors_is_converted(path):
    Tabled().double().save_to(path)
    assert Tabled.restore_from(path).table.dtype == torch.float64


def test_a_lightning_module_knows_its_restored_dtype(path):
    lightning = pytest.importorskip("lightning")

    class Trained(lightning.LightningModule, Model):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2)

    Trained().half().save_to(path)
    assert Trained.restore_from(path).dtype == torch.float16


class Marked(torch.Tensor): ...


class Marking(NeuralModule):
    def __init__(self):
        super().__init__()
        self.register_buffer("marked", torch.rand(70, 70).as_subclass(Marked))
        self.register_buffer("noted", torch.rand(3))
        self.noted.note = lambda: None


def test_a_tensor_of_the_users_own_class_comes_back(any_path):
    model = Marking()
    model.save_to(any_path)
    assert everything(Marking.restore_from(any_path)) == everything(model)


class Masked(NeuralModule):
    def __init__(self, layers):
        super().__init__()
        for layer in range(layers):
            self.register_buffer(f"mask{layer}", torch.ones(200, 200).tril(), persistent=False)
        self.linear = nn.Linear(2, 2)
        self.freeze()


def test_equal_non_persistent_buffers_are_stored_once(path):
    model = Masked(20)
    model.mask7 += 1
    model.save_to(path)
    assert path.stat().st_size < 3 * model.mask0.nbytes
    assert everything(Masked.restore_from(path)) == everything(model)


def test_a_freeze_by_the_constructor_that_was_undone_stays_undone(path):
    model = Masked(0)
    model.unfreeze()
    model.save_to(path)
    with pytest.raises(ValueError, match="has not been called"):
        Masked.restore_from(path).unfreeze(partial=True)
