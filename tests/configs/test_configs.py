import copy
import inspect
import pickle
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from configs.arguments import Holder, Pooling, described
from models.networks import Child, Layer, Net, handmade
from omegaconf import OmegaConf
from torch import nn

from neuraltypes import NeuralModule, NeuralTypeWarning, Serialization
from neuraltypes.models.errors import ConfigError

LAYER, NET = "models.networks.Layer", "models.networks.Net"
RELU = {"_target_": "torch.nn.ReLU"}
CALL = "builtins.dict"


@pytest.mark.parametrize(
    "config",
    [
        {"_target_": LAYER, "width": 3, "extra": RELU},
        {"cls": LAYER, "params": {"width": 3, "extra": {"cls": "torch.nn.ReLU", "params": None}}},
        {"target": LAYER, "params": {"width": 3, "extra": {"cls": "torch.nn.ReLU"}}},
        {"target": LAYER, "width": 3, "extra": RELU},
    ],
    ids=str,
)
def test_each_spelling_of_a_class_builds_it(config):
    before = copy.deepcopy(config)
    layer = Net.from_config_dict(config)
    assert (type(layer), layer.width, type(layer.extra)) == (Layer, 3, nn.ReLU)
    assert config == before


@pytest.mark.parametrize(
    ("caller", "target", "built"),
    [
        (NeuralModule, NET, Net),
        (Child, NET, Child),
        (Net, "models.networks.Child", Child),
        (Child, None, Child),
    ],
)
def test_a_calling_subclass_wins_over_its_base(caller, target, built):
    model = caller.from_config_dict({"target": target, "width": 2})
    assert (type(model), model.cfg.width) == (built, 2)


def test_a_config_without_a_class_is_the_callers_keywords():
    assert Layer.from_config_dict({"width": 5}).width == 5


@pytest.mark.parametrize(
    "innocent",
    [{"params": 3}, {"params": {"a": 1}}, {"cls": "[CLS]"}, {"target": "price"}, {"model": {"a": 1}}],
)
def test_a_key_that_only_looks_special_is_data(innocent, path):
    config = {"width": 2, "inner": innocent, **innocent}
    Net.from_config_dict(config).save_to(path)
    assert Net.restore_from(path).cfg == config


def test_the_trainer_goes_only_to_a_constructor_that_takes_it():
    class Passing(Net):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    trainer = object()
    assert Net.from_config_dict({"width": 2}, trainer).trainer is trainer
    assert Passing.from_config_dict({"width": 2}, trainer).trainer is trainer
    assert Net.from_config_dict({"_target_": NET, "cfg": {"width": 2}}, trainer).trainer is trainer
    assert Net.from_config_dict({"_target_": CALL, "a": 1}, trainer) == {"a": 1}
    assert Layer.from_config_dict({"width": 2}, trainer).width == 2


@pytest.mark.parametrize("error", [ZeroDivisionError, TypeError])
def test_a_constructor_runs_once_and_its_own_error_comes_out(error):
    calls = []

    class Failing(Net):
        def __init__(self, cfg):
            calls.append(cfg)
            raise error("mine")

    with pytest.raises(error, match=r"^mine$"):
        Failing.from_config_dict({"target": NET, "width": 2})
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"width": 2}, "does not say which NeuralModule"),
        ("config.yaml", "a dict or a DictConfig, not a str"),
        ({"_target_": "torch.nn.Liner"}, "no 'Liner' in torch.nn"),
        ({"_target_": "absent.Net"}, "no module is named 'absent'"),
        ({"_target_": "Linear"}, "not the name of a class"),
        ({"_target_": "math.pi"}, "is a float"),
        ({"_target_": LAYER, "widht": 2}, "does not fit Layer.*'widht'"),
        ({"_target_": LAYER, "extra": [{"_target_": "torch.nn.Linear"}]}, "extra.0 does not fit Linear"),
        ({"_target_": LAYER, "width": "???"}, "width is .* needs a value"),
        ({"_target_": LAYER, "width": "${depth}"}, "width: .*'depth' not found"),
        ({"_target_": LAYER, "_args_": 2}, "_args_ must be a list"),
        ({"_target_": LAYER, "_convert_": "some"}, "_convert_ is 'some'"),
        ({"_target_": LAYER, "_partial_": "yes"}, "_partial_ must be true or false"),
        ({"_target_": LAYER, "_convert_": "all", "extra": {"a": "???"}}, "extra.a is .* needs a value"),
        ({"_target_": LAYER, "_types_": {"type": "call", "items": 3}}, "types is damaged"),
    ],
    ids=str,
)
def test_a_mistake_in_a_config_is_explained(config, message):
    with pytest.raises(ConfigError, match=message):
        NeuralModule.from_config_dict(config)


def test_a_config_of_the_users_own_may_call_resolvers(monkeypatch):
    monkeypatch.setenv("NAME", "${not} resolved again")
    assert Net.from_config_dict({"width": 2, "name": "${oc.env:NAME}"}).cfg.name == "${not} resolved again"


def test_part_of_a_config_keeps_its_references_to_the_rest():
    whole = OmegaConf.create({"size": 3, "layer": {"_target_": LAYER, "width": "${size}"}})
    assert Net.from_config_dict(whole.layer).to_config_dict() == {"_target_": LAYER, "width": 3}


class Variadic(NeuralModule):
    def __init__(self, first, /, *rest, **named):
        super().__init__()
        self.got = first, rest, named


def test_variadic_arguments_are_kept(path):
    named = {"cls": "a.b", "params": {}, "trainer": "adam", "_target_": "torch.nn.ReLU", "_partial_": True}
    Variadic(1, (2,), 3, **named).save_to(path)
    assert Variadic.restore_from(path).got == (1, ((2,), 3), named)


def test_a_config_may_hold_classes_objects_enums_and_paths():
    relu = nn.ReLU()
    for value in relu, torch.half, Pooling.MAX, Path("a"):
        assert Serialization.from_config_dict({"_target_": Layer, "extra": value}).extra == value
        assert Net.from_config_dict({"width": 2, "extra": [value]}).cfg.extra[0] is value


def test_a_class_with_its_own_from_config_dict_gets_types_defaults_and_arguments(path, monkeypatch):
    class Own(Holder):
        @classmethod
        def from_config_dict(cls, config, trainer=None):
            return super().from_config_dict(config)

    Own(Pooling.MEAN).save_to(path)
    monkeypatch.setattr(Holder.__init__, "__defaults__", (None, 0.5))
    assert (Own.restore_from(path).value, Own.restore_from(path).rate) == (Pooling.MEAN, 0.25)
    assert Own.restore_from(path, arguments={"value": nn.GELU}).value is nn.GELU


@pytest.mark.parametrize(
    ("origin", "extra"),
    [
        (({0: 2, "extra": [1]}, {}, False), [1]),
        (({"extra": {"a": 1}}, {}, True), OmegaConf.create({"a": 1})),
        ({"_target_": LAYER, "extra": {"a": 1}}, OmegaConf.create({"a": 1})),
    ],
)
def test_a_model_from_a_pickle_of_0_1_0_is_saved_with_its_arguments(origin, extra, path):
    layer = Layer()
    layer._origin = origin
    layer.save_to(path)
    assert described(Layer.restore_from(path).extra) == described(extra)
    layer._origin = {0: None}, {0: "it is a tensor"}, False
    with pytest.warns(NeuralTypeWarning, match="'width', since it is a tensor"):
        layer.save_to(path)


def test_arguments_beside_the_config_are_kept(path):
    class Deep(Net):
        def __init__(self, cfg, depth=1, trainer=None):
            super().__init__(cfg)
            self.depth = depth

    model = Deep({"width": 2}, 7, trainer=object())
    model.cfg["name"] = "later"
    model.save_to(path)
    for again in Deep.restore_from(path), Deep.from_config_dict(model.to_config_dict()):
        assert (again.cfg, again.depth) == ({"width": 2, "name": "later"}, 7)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_the_same_config(duplicate):
    assert duplicate(Layer(3)).to_config_dict() == {"_target_": LAYER, "width": 3}


def test_recording_arguments_hides_no_signature():
    assert list(inspect.signature(Child).parameters) == ["cfg", "trainer"]
    assert inspect.signature(type("Mixed", (Serialization, nn.Linear), {})) == inspect.signature(nn.Linear)
    assert inspect.signature(Layer()) == inspect.signature(nn.Module())


class Base(NeuralModule):
    def __init__(self, cfg, trainer=None):
        super().__init__()
        self._cfg, self.got = cfg, [cfg["width"]]


class Preset(Base):
    def __init__(self, size=1, **options):
        super().__init__({"width": 2 * size}, **options)


class Named(Base):
    def __init__(self, config):
        super().__init__({"width": len(config)} if isinstance(config, str) else config)


class Extending(Base):
    def __init__(self, *args, depth=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.got.append(depth)


class ByKeyword(Base):
    def __init__(self, depth=1, **kwargs):
        super().__init__(**kwargs)
        self.got.append(depth)


class Spread(NeuralModule):
    def __init__(self, config):
        super().__init__()
        self._cfg, self.got = vars(config) if isinstance(config, Namespace) else config, [config.width]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Preset(3),
        lambda: Named({"width": 3}),
        lambda: Named("small"),
        lambda: Extending({"width": 3}, depth=4),
        lambda: Extending.from_config_dict({"width": 3}),
        lambda: ByKeyword(4, cfg={"width": 3}),
        lambda: ByKeyword(cfg={"width": 3}),
        lambda: Spread(Namespace(width=3)),
    ],
)
def test_a_kept_config_goes_back_to_the_constructor_in_the_form_that_it_takes(make, path):
    model = make()
    model.save_to(path)
    NeuralModule.restore_from(path).save_to(path)
    for again in NeuralModule.restore_from(path), type(model).from_config_dict(model.to_config_dict()):
        assert (type(again), again.got, again._cfg) == (type(model), model.got, model._cfg)


def test_three_question_marks_that_a_constructor_was_given_are_restored(path):
    Layer(extra="???").save_to(path)
    assert Layer.restore_from(path).extra == "???"
    Net({"width": 2, "labels": ["a", "???"]}).save_to(path)
    Net.restore_from(path).save_to(path)
    assert list(Net.restore_from(path).cfg["labels"]) == ["a", "???"]
    with pytest.raises(ConfigError, match="needs a value"):
        Layer.restore_from(handmade(path, {}), {"extra": "???"})


def test_a_module_can_be_scripted_and_made_in_compiled_code(compiler):
    class Scale(NeuralModule):
        def __init__(self, factors):
            super().__init__()
            self.factor = factors[0]

        def forward(self, x):
            return x * self.factor

    x = torch.ones(2)
    assert torch.jit.script(Scale([2, "mixed"]))(x).tolist() == [2, 2]
    assert compiler(lambda x: Scale([3])(x))(x).tolist() == [3, 3]


def test_importing_the_package_imports_nothing_for_configs_or_downloads(run_python):
    program = """
        import sys, torch
        before = set(sys.modules)
        from neuraltypes import FileIO, Model, NeuralModule, PretrainedModelInfo
        NeuralModule()
        heavy = {"omegaconf", "yaml", "pooch", "requests", "filelock", "tqdm", "huggingface_hub", "hydra"}
        print(sorted(heavy & set(sys.modules) - before))
    """
    assert run_python(program) == "[]"
