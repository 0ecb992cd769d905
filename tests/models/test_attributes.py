"""What no state dict holds also comes back: the order of layers, functions, and tensors outside of it."""

import json
import os
import random
import sys
from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from models.networks import MANIFEST, everything, unpacked
from torch import nn

from neuraltypes import NeuralModule, NeuralTypeWarning, typecheck
from neuraltypes.models.describing import describe_archive
from neuraltypes.models.errors import ArchiveError, UntrustedError, WeightsMismatchError

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse")
X = torch.linspace(-1, 1, 12).reshape(3, 4)


def restored(model, path, **options):
    model.save_to(path)
    return type(model).restore_from(path, **options)


def edit_manifest(path, edit):
    manifest = json.loads(((path if path.is_dir() else unpacked(path)) / MANIFEST).read_text())
    edit(manifest)
    (path / MANIFEST).write_text(json.dumps(manifest))


def as_from_0_2_0(manifest):
    del manifest["attributes"], manifest["libraries"], manifest["fingerprints"]


def swish(x):
    return x * x.sigmoid()


def logged(x):
    print(x)
    return x


class Swish(nn.Module):
    def forward(self, x):
        return swish(x)


class OldSwish(Swish): ...


class Pipeline(NeuralModule):
    def __init__(self, names="ab"):
        super().__init__()
        self.steps = nn.ModuleDict({name: nn.Linear(4, 4) for name in names} | {"squash": nn.Tanh()})
        self.chain = nn.Sequential(OrderedDict(a=nn.Linear(4, 4), b=nn.ReLU(), c=Swish()))
        self.maps = nn.ParameterDict({name: torch.randn(4, 4) for name in names})
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
        self.act, self.own, self.last = F.relu, swish, None
        self.double_it = lambda x: 2 * x

    def forward(self, x):
        for step in self.steps.values():
            x = step(x)
        for matrix in self.maps.values():
            x = x @ matrix
        x = self.double_it(self.layer(self.chain(x)))
        for function in self.act, self.own, self.last:
            x = function(x) if function else x
        return x


CHANGES = {
    "a ModuleDict's order": lambda m: m.steps.update({"a": m.steps.pop("a")}),
    "a Sequential's order": lambda m: setattr(
        m, "chain", nn.Sequential(OrderedDict(reversed(m.chain._modules.items())))
    ),
    "a ParameterDict's order": lambda m: m.maps.update({"a": m.maps.pop("a")}),
    "the activation of torch's layer": lambda m: setattr(m.layer, "activation", F.gelu),
    "an operator": lambda m: setattr(m, "act", torch.tanh),
    "the user's function": lambda m: setattr(m, "act", swish),
    "in place of the user's function": lambda m: setattr(m, "own", F.elu),
    "in place of a lambda": lambda m: setattr(m, "double_it", torch.neg),
    "in place of None": lambda m: setattr(m, "last", torch.cos),
    "None in place of a function": lambda m: setattr(m, "act", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_order_or_function_comes_back(change, any_path):
    model = Pipeline()
    before = model(X)
    CHANGES[change](model)
    again = restored(model, any_path)
    assert torch.equal(again(X), model(X))
    assert not torch.equal(again(X), before)
    assert list(again.state_dict()) == list(model.state_dict())


class Shifting(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.shift, self.linear = shift, nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).roll(self.shift, -1)


class Gating(Shifting):
    def forward(self, x):
        return x * self.linear(x)


class Blocks(NeuralModule):
    def __init__(self):
        super().__init__()
        inner = nn.Sequential(nn.LayerNorm(4), nn.LeakyReLU(0.1), nn.Tanh())
        self.layers = nn.Sequential(Shifting(0), Shifting(1), Gating(0), nn.Linear(4, 4), nn.ReLU(), inner)

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("seed", range(8))
def test_layers_that_have_changed_places_come_back(seed, path):
    model, rng = Blocks(), random.Random(seed)
    model.layers[5] = nn.Sequential(*rng.sample(list(model.layers[5]), 3))
    model.layers = nn.Sequential(*rng.sample(list(model.layers), 6))
    again = restored(model, path)
    assert repr(again) == repr(model)
    assert torch.equal(again(X), model(X))


def test_a_layer_that_has_changed_both_its_place_and_a_setting_comes_back(path):
    model = Blocks()
    inner = model.layers[5]
    inner[1].negative_slope = 0.5
    inner[0], inner[1] = inner[1], inner[0]
    assert repr(restored(model, path)) == repr(model)


def test_another_argument_decides_the_order(path):
    assert list(restored(Pipeline(), path, arguments={"names": "ba"}).steps) == ["b", "a", "squash"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "act", lambda x: x), "act is a local function in the archive"),
        (lambda m: setattr(m, "double_it", lambda x: x), "double_it is a local function in the archive"),
        (lambda m: setattr(m, "act", partial(F.elu, alpha=2)), r"act is partial\(elu, alpha=2\)"),
        (lambda m: setattr(m, "act", m.forward), "act is the method .*Pipeline.forward"),
        (lambda m: setattr(m.layer, "activation", nn.GELU()), "layer.activation is a GELU in the archive"),
        (lambda m: setattr(m, "act", torch.Tensor.tanh), "act is the method tanh"),
        (lambda m: setattr(m, "last", nn.Tanh()), "last is a Tanh in the archive"),
        (lambda m: setattr(m.layer, "dropout", None), "layer.dropout is a Dropout in the model"),
        (lambda m: m.steps.pop("squash"), "steps.squash is a Tanh in the model"),
    ],
)
def test_a_change_that_cannot_be_restored_is_named(change, message, path):
    change(model := Pipeline())
    with pytest.raises(WeightsMismatchError, match=message):
        restored(model, path)
    with pytest.warns(NeuralTypeWarning, match=message):
        Pipeline.restore_from(path, strict=False)


def test_a_layer_is_the_same_as_its_function(path):
    model = Pipeline()
    model.act = nn.ReLU()
    assert torch.equal(restored(model, path)(X), model(X))


class Accelerated(NeuralModule):
    kernel = None
    act = staticmethod(F.gelu)

    def __init__(self):
        super().__init__()
        self.attend = self.kernel or F.softmax


def test_a_function_in_place_of_the_classs_own_comes_back(path):
    model = Accelerated()
    model.act = torch.tanh
    assert restored(model, path).act is torch.tanh


def test_a_layer_with_settings_is_not_the_same_as_its_function(path):
    model = Accelerated()
    model.attend = nn.Softmax(dim=0)
    with pytest.raises(WeightsMismatchError, match="attend is a Softmax"):
        restored(model, path)


def test_a_kernel_that_the_constructor_finds_on_another_machine_stays(path, monkeypatch):
    Accelerated().save_to(path)
    monkeypatch.setattr(Accelerated, "kernel", staticmethod(json.dumps))
    with pytest.warns(NeuralTypeWarning, match="attend is .*softmax"):
        assert Accelerated.restore_from(path).attend is json.dumps


@pytest.mark.parametrize("function", [logged, os.getcwd])
def test_a_function_that_does_more_than_compute_needs_trust(function, path):
    model = Pipeline()
    model.act = function
    with pytest.raises(WeightsMismatchError, match=f"act is .*{function.__name__}.*trusted="):
        restored(model, path)
    assert Pipeline.restore_from(path, trusted=[function]).act is function


@pytest.mark.parametrize("callback", [logged, lambda x: x])
def test_a_callback_does_not_keep_an_archive_from_opening(callback, path):
    model = Pipeline()
    model.last = model.unknown = callback
    with pytest.warns(NeuralTypeWarning, match="last is"):
        assert restored(model, path).last is None


def test_an_archive_imports_nothing_for_a_function_and_hides_no_method(path):
    Pipeline().save_to(path)
    edit_manifest(path, lambda manifest: manifest["attributes"][""].update(forward="torch.tanh"))
    assert "forward" not in vars(Pipeline.restore_from(path))
    edit_manifest(path, lambda manifest: manifest["attributes"][""].update(act="this.main"))
    with pytest.raises(WeightsMismatchError, match=r"trusted=\['this'\]"):
        Pipeline.restore_from(path)
    assert "this" not in sys.modules
    edit_manifest(path, lambda manifest: manifest["attributes"][""].update(act=[]))
    with pytest.raises(ArchiveError, match="damaged"):
        Pipeline.restore_from(path)


@pytest.mark.parametrize("name", ["old.swish", f"{__name__}.old_swish"])
def test_a_function_that_was_moved_or_renamed_is_the_same(name, path):
    Pipeline().save_to(path)
    edit_manifest(path, lambda manifest: manifest["attributes"][""].update(own=name))
    assert Pipeline.restore_from(path).own is swish


@pytest.mark.parametrize(
    "kind", ["old.Swish", "old.Gate", f"{__name__}.Gone", f"{__name__}.OldSwish", f"{__name__}.swish"]
)
def test_a_layer_whose_class_was_moved_or_renamed_is_the_same(kind, path):
    (model := Pipeline()).save_to(path)
    edit_manifest(path, lambda manifest: manifest["modules"]["chain.c"].update(kind=kind))
    assert torch.equal(Pipeline.restore_from(path)(X), model(X))


def test_a_class_that_torch_has_dropped_is_no_obstacle(path):
    (model := Pipeline()).save_to(path)
    edit_manifest(path, lambda manifest: manifest["modules"]["chain.a"].update(kind="FormerLinear"))
    assert torch.equal(Pipeline.restore_from(path)(X), model(X))


def test_a_layer_that_another_release_of_its_library_builds_differently_only_warns(path):
    model = Pipeline()
    model.layer.dropout, model.layer.activation = nn.Identity(), F.gelu
    with pytest.raises(WeightsMismatchError, match=r"layer\.dropout is a Identity"):
        restored(model, path)
    edit_manifest(path, lambda manifest: manifest["libraries"].update(torch="1.0"))
    with pytest.warns(NeuralTypeWarning, match=r"layer\.dropout is a Identity"):
        assert torch.equal(Pipeline.restore_from(path)(X), model(X))
    edit_manifest(path, lambda manifest: manifest["modules"]["chain.b"].update(kind="Tanh"))
    with pytest.raises(WeightsMismatchError, match=r"chain\.b is a Tanh"):  # the user's code builds that
        Pipeline.restore_from(path)


@pytest.mark.parametrize(
    "change", [lambda m: setattr(m.chain, "c", nn.SiLU()), lambda m: m.steps.pop("squash")]
)
def test_an_archive_that_0_2_0_opened_still_opens(change, path):
    change(model := Pipeline())
    model.save_to(path)
    edit_manifest(path, as_from_0_2_0)
    with pytest.warns(NeuralTypeWarning, match="in the model"):
        Pipeline.restore_from(path)


class Cached(NeuralModule):
    def __init__(self):
        super().__init__()
        self.length = 4
        self.register_buffer("table", torch.arange(4.0), persistent=False)
        self.register_buffer("rows", torch.ones(4).expand(3, 4), persistent=False)
        self.register_buffer("later", None, persistent=False)

    def forward(self, length):
        if length != self.length:
            self.length, self.table = length, torch.arange(length, dtype=self.table.dtype)
        return self.table


BUFFERS = {
    "grown": lambda: torch.rand(70, 70).t(),
    "shrunk": lambda: torch.rand(2).half(),
    "dense": lambda: torch.rand(3, 4),
    "expanded": lambda: torch.rand(4).expand(3, 4),
    "sparse": lambda: torch.eye(4).to_sparse(),
    "compressed": lambda: torch.eye(4).to_sparse_csr(),
    "empty": lambda: torch.empty(0, 2),
    "none": lambda: None,
}


@pytest.mark.parametrize("value", BUFFERS)
def test_a_non_persistent_buffer_comes_back_in_any_form(value, any_path):
    model = Cached()
    for name in "table", "rows", "later", "new":
        model.register_buffer(name, BUFFERS[value](), persistent=False)
    again = restored(model, any_path)
    assert everything(again) == everything(model)
    assert (again.state_dict(), describe_archive(any_path).artifacts) == ({}, {})


def test_a_cache_comes_back_with_its_length(path):
    (model := Cached())(9)
    again = restored(model, path)
    assert (again.length, len(again.table), len(again(4))) == (9, 9, 4)
    edit_manifest(path, as_from_0_2_0)
    assert everything(Cached.restore_from(path)) == everything(Cached())


def test_a_manifest_cannot_ask_for_a_far_larger_buffer_than_the_archive_holds(path):
    Cached().save_to(path)
    edit_manifest(path, lambda manifest: manifest["tensors"]["table"].update(shape=[2**40]))
    with pytest.raises(UntrustedError, match="holds only"):
        Cached.restore_from(path)


@pytest.mark.parametrize(
    "damage", [{"dtype": "qint8"}, {"stride": [0]}, {"shape": [0, 2**70], "stride": [1, 1]}]
)
def test_a_buffer_that_no_save_could_have_described_is_damage(damage, path):
    (model := Cached())(9)
    model.save_to(path)
    edit_manifest(path, lambda manifest: manifest["tensors"]["table"].update(damage))
    with pytest.raises(ArchiveError, match="damaged"):
        Cached.restore_from(path)


SHIFT = torch.zeros(4)


class Projecting(NeuralModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.projection, self.shift = torch.randn(4, 4), SHIFT
        self.view = self.linear.weight.detach()[0]
        self.running = torch.zeros(4)
        self.mean = self.batch = self.hooked = self.mask = None
        self.output = torch.empty(0)
        self.register_forward_hook(self.keep)
        self.draw()

    def draw(self):
        self.codes = torch.randn(70, 70)

    def keep(self, module, inputs, output):
        self.hooked = inputs[0]

    def training_step(self, batch):
        self.batch = batch
        return self(batch)

    def centred(self, x):
        return x if self.mean is None else x - self.mean

    @typecheck()
    def forward(self, x):
        self.mask = x > 0
        self.running = 0.5 * self.running + 0.5
        x = self.centred(x * self.mask) @ self.projection + self.shift + self.running
        self.output = x.detach()
        return self.linear(x) * getattr(self, "scale", 1) + self.view


def test_the_plain_tensors_of_a_model_come_back(any_path):
    model = Projecting()
    model(X)
    model.mean, model.scale, model.shift = X.mean(0), torch.tensor(3.0), torch.ones(4)
    again = restored(model, any_path)
    assert torch.equal(again(X), model(X))
    assert torch.equal(again.codes, model.codes)
    assert again.view.data_ptr() == again.linear.weight.data_ptr()
    assert not SHIFT.any()
    assert Projecting.restore_from(any_path, map_location="meta").mean.is_meta


class Masking(NeuralModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.ones(200, 200), torch.ones(200, 200)
        self.third = self.first


def test_equal_plain_tensors_are_stored_once_and_keep_their_ties(path):
    model = Masking()
    model.first += 1
    model.second += 1
    again = restored(model, path)
    assert path.stat().st_size < 2 * model.first.nbytes
    again.first += 1
    assert (again.first.mean(), again.second.mean(), again.third.mean()) == (3, 2, 3)


def test_no_archive_holds_what_is_left_of_a_batch(path):
    model, data = Projecting(), torch.randn(100, 4)
    model.training_step(data[:3])
    model.note, model.mean = data[3], data[4]
    again = restored(model, path)
    assert (again.batch, again.hooked, again.mask, again.output.numel()) == (None, None, None, 0)
    assert again.shift is SHIFT
    assert [i for i, row in enumerate(data) if row.numpy().tobytes() in path.read_bytes()] == [4]


class Keyed(NeuralModule):
    unsaved_arguments = ("key",)

    def __init__(self, key=None):
        super().__init__()
        self.secret = key

    def forward(self, x):
        return x + self.secret


def test_no_archive_holds_a_tensor_from_an_unsaved_argument(path):
    Keyed(key := torch.randn(4)).save_to(path)
    assert key.numpy().tobytes() not in path.read_bytes()


def test_an_unsaved_argument_is_whatever_the_restore_is_given(path):
    key = torch.randn(4)
    assert restored(Keyed(), path, arguments={"key": key}).secret is key


WRAPS = {
    "script": torch.jit.script,
    "trace": lambda layers: torch.jit.trace(layers, X),
    "fx": torch.fx.symbolic_trace,
    "compile": lambda layers: torch.compile(layers, backend="eager"),
    "weight norm": lambda layers: layers.append(nn.utils.weight_norm(nn.Linear(4, 4))),
    "spectral norm": lambda layers: layers.append(nn.utils.spectral_norm(nn.Linear(4, 4))),
    "parametrization": lambda layers: layers.append(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))),
}


class Wrapping(NeuralModule):
    def __init__(self, wrap):
        super().__init__()
        self.layers = WRAPS[wrap](nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.BatchNorm1d(4)).eval())


@pytest.mark.filterwarnings("ignore:.*(deprecated|not supported|the trace to be incorrect)")
@pytest.mark.parametrize("wrap", WRAPS)
def test_layers_that_the_constructor_has_torch_rewrite_come_back(wrap, path):
    model = Wrapping(wrap)
    with torch.no_grad():
        model.layers(X)
    assert torch.equal(restored(model, path).layers(X), model.layers(X))


class Collecting(NeuralModule):
    def __init__(self):
        super().__init__()
        self.seen, self.memory, self.last = torch.empty(0, 4), torch.zeros(9, 4), torch.zeros(3, 4)
        self.codes = torch.randn(4, 4)

    def validation_step(self, batch):
        self.seen = torch.cat([self.seen, batch])
        self.memory[: len(batch)] = batch @ self.codes * 0 + batch
        self.last.copy_(batch)

    def _apply(self, convert):
        self.codes = convert(self.codes)
        return self


def test_no_archive_holds_the_batches_that_a_step_collects(path):
    (model := Collecting()).validation_step(X)
    assert torch.equal(restored(model, path).codes, model.codes)
    assert X.numpy().tobytes() not in path.read_bytes()


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.context = self.image = self.scale = None

    def condition(self, image):
        self.image = image

    def forward(self, x):
        return (x + self.context + self.image) * self.scale


class Translating(NeuralModule):
    def __init__(self):
        super().__init__()
        self.layers, self.source = nn.Sequential(Conditioned()), None

    def training_step(self, batch):
        self.source = batch
        return self()

    def forward(self):
        self.layers[0].context = self.source
        self.layers[0].condition(self.source)
        return self.layers(self.source)


def test_no_archive_holds_a_batch_that_is_handed_to_forward_in_an_attribute(path):
    model = Translating()
    model.layers[0].scale = torch.tensor(2.0)
    model.training_step(X)
    assert restored(model, path).layers[0].scale == 2
    assert X.numpy().tobytes() not in path.read_bytes()


class Grid(NeuralModule):
    def __init__(self):
        super().__init__()
        self.size = (2, 2)
        self.register_buffer("grid", torch.ones(self.size), persistent=False)

    def forward(self, n):
        if self.size != (n, n):
            self.size, self.grid = (n, n), torch.ones(n, n)
        return self.grid


class Plotted(Cached):
    def forward(self, length):
        self.shown = super().forward(length) + 1
        return self.table


class Window(NeuralModule):
    def __init__(self):
        super().__init__()
        self.start, self.positions = 2, torch.arange(2, 6)

    def forward(self, start):
        if start != self.start:
            self.start, self.positions = start, torch.arange(start, start + 4)
        return self.positions


class Rotary(NeuralModule):
    def __init__(self, longest=4):
        super().__init__()
        self.longest = longest
        self.register_buffer("step", torch.tensor(1 / longest), persistent=False)

    def forward(self, length):
        if length > self.longest:
            self.longest, self.step = torch.tensor(length), torch.tensor(1 / length)
        return self.step


@pytest.mark.parametrize("n", [2, 4, 6, 9])
@pytest.mark.parametrize("cls", [Grid, Plotted, Window, Rotary])
def test_a_cache_agrees_with_what_describes_it(cls, n, path):
    (model := cls())(9)
    assert torch.equal(restored(model, path)(n), model(n))


class Seeded(NeuralModule):
    unsaved_arguments = ("pin",)

    def __init__(self, pin=0):
        super().__init__()
        self.parts = nn.ModuleList([Cached(), nn.ReLU()])
        self.parts[0].seed = pin


def test_no_archive_holds_a_number_from_an_unsaved_argument(path):
    Seeded(1234).save_to(other := path.with_name("other.nemo"))
    Seeded(5678).save_to(path)
    assert (unpacked(path) / MANIFEST).read_text() == (unpacked(other) / MANIFEST).read_text()


class Causal(NeuralModule):
    def __init__(self):
        super().__init__()
        self.noise = torch.rand(64).expand(2**16, 2**10, 64)
        self.register_buffer("mask", torch.ones(64).expand(2**16, 2**10, 64), persistent=False)


def test_a_tensor_that_the_constructor_expands_needs_no_trust(path):
    assert torch.equal(restored(model := Causal(), path).noise[0, 0], model.noise[0, 0])


def test_two_names_for_one_tensor_stay_so_on_another_device(path):
    model = Projecting()
    model.mean = model.scale = X[0]
    again = restored(model, path, map_location="cpu")
    assert again.mean is again.scale


class Guarded(Cached):
    def __init__(self):
        super().__init__()
        self.may_download = False


def test_an_archive_sets_no_attribute_that_a_save_leaves_out(path):
    (model := Guarded())(9)
    model.may_download = True
    model.save_to(path)
    torch.save({"_compiled_call_impl": X, "unknown": X}, unpacked(path) / "other_tensors.ckpt")
    edit_manifest(path, lambda manifest: manifest["checksums"].pop("other_tensors.ckpt"))
    again = Guarded.restore_from(path)
    assert (again.length, again.may_download, len(again(4))) == (9, False, 4)
    assert not hasattr(again, "unknown")


class Switching(NeuralModule):
    def __init__(self):
        super().__init__()
        self.step, self.noise, self.fast = self.shift, self.shift, None
        self.loss, self.criterion = F.mse_loss, None

    def shift(self, x):
        return x + 1

    def train(self, mode=True):
        self.noise = self.shift if mode else lambda x: x
        return super().train(mode)

    def forward(self, x):
        self.fast = self.fast or partial(self.step)
        return self.noise(self.fast(x))


def test_functions_that_a_model_compiles_or_chooses_itself_are_no_obstacle(path):
    model = Switching().eval()
    expected = model(X)
    model.step = torch.compile(model.step, backend="eager")
    assert torch.equal(restored(model, path)(X), expected)


@pytest.mark.parametrize(
    ("name", "loss"), [("loss", partial(F.mse_loss, reduction="sum")), ("criterion", nn.L1Loss())]
)
def test_a_loss_that_forward_does_not_use_only_warns(name, loss, path):
    setattr(model := Switching(), name, loss)
    with pytest.warns(NeuralTypeWarning, match=f"{name} is"):
        assert torch.equal(restored(model, path)(X), model(X))
