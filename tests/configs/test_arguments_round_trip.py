"""A restored model's constructor gets the arguments that the saved one's got."""

import dataclasses
import datetime
import functools
import gc
import importlib
import logging
import math
import re
import sys
import warnings
import weakref
from argparse import Namespace
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pytest
import torch
import yaml
from configs import arguments as a
from configs.arguments import Configured, Holder, Options, Pooling, Schema, Window, described
from hypothesis import given, settings
from hypothesis import strategies as st
from models.networks import CONFIG, members_of
from omegaconf import OmegaConf
from torch import nn
from torch.nn import functional as F

from neuraltypes import AudioSignal, NeuralModule, NeuralType, NeuralTypeWarning
from neuraltypes.models.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("error::neuraltypes.NeuralTypeWarning")


def again(model, path, **options):
    model.save_to(path)
    return type(model).restore_from(path, **options)


def locked(config):
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    return config


LEAVES = [
    *(math.nan, -0.0, math.inf, 10**30, b"\0\xff", bytearray(b"ab"), 1 + 2j, ..., a.Name("no")),
    *("${a} \\${b} ${", "???", "\\???", "\\\\???", "torch.nn.GELU", "MAX"),
    *(Path("a/b"), PureWindowsPath("C:\\a"), range(1, 9, 2), slice(None, -1), torch.Size([2, 3])),
    *(Pooling.MAX, a.Side.LEFT, a.Level.LOW, a.Parts.BIAS | a.Parts.NORM, a.Parts(0)),
    *(torch.bfloat16, torch.device("cuda:1"), torch.channels_last, torch.sparse_coo),
    *(np.int64(3), np.float32(0.1), np.float64(0.1), np.bool_(True), np.str_("a"), np.complex64(1j)),
    *(np.dtype("uint8"), np.float32, np.arange(6).reshape(2, 3), np.zeros((0, 3)), np.array(2.5)),
    *(torch.tensor([0.1, math.inf]), torch.ones(2, 0, 3).half(), torch.tensor(True), torch.tensor([1j])),
    nn.Parameter(torch.tensor([[0.1]], dtype=torch.bfloat16)),
    *(
        Fraction(1, 3),
        Decimal("0.10"),
        datetime.date(2024, 1, 31),
        datetime.timedelta(3),
        re.compile("a+", re.IGNORECASE),
    ),
    datetime.datetime(2024, 1, 31, 10, tzinfo=datetime.UTC),
    *(datetime.time(1, 2), UUID(int=3), a.Folder("a"), UserList([(1,)]), torch.per_tensor_affine),
    *(np.array(["a", "bé"]), np.array([1], dtype=">i4"), nn.Buffer(torch.ones(1), persistent=False)),
    *(NeuralType(("B", "T"), AudioSignal(16_000), optional=True), AudioSignal(), AudioSignal),
    *(a.Swish(), a.swish, a.soft_clip, torch.einsum, torch.distributions.Normal),
    nn.CrossEntropyLoss(torch.tensor([0.5, 2])),
    *(
        nn.GELU,
        Holder,
        Options,
        Pooling,
        int,
        F.gelu,
        F.relu,
        F.max_pool2d,
        torch.tanh,
        nn.init.xavier_uniform_,
    ),
    *(torch.optim.AdamW, functools.partial(nn.LayerNorm, 4, eps=1e-6)),
    *(
        nn.GELU("tanh"),
        nn.Dropout(0.3),
        nn.Identity(),
        nn.MaxPool2d((2, 3)),
        nn.CrossEntropyLoss(label_smoothing=0.1),
    ),
    *(
        a.Doubled(4, 2),
        a.Sizes((1, 2)),
        a.IntBox(value=1),
        torch.cat,
        np.tanh,
        a.Labels(["a"], blank=(0,)),
        Counter("aab"),
        (),
        set(),
        {},
    ),
    *({"_target_": "os.system", "cls": "a.b", "_types_": 1}, {1: "a", "1": "b"}, {1: (1,), 2.5: 2, False: 3}),
    *(
        OmegaConf.create({"a": [1, "${.0}"], "b": "???", "c": "\\${a}", "d": "\\???"}),
        OmegaConf.create([[1]]),
    ),
    locked(OmegaConf.create({"pooling": Pooling.MEAN, "path": Path("a"), "kernel": (3, 3), Pooling.MAX: 1})),
    OmegaConf.create({"dtype": torch.half}, flags={"allow_objects": True}),
    OmegaConf.structured(Schema(3, Pooling.MEAN, rates={"b": 1.0}), flags={"allow_objects": True}),
]
WRAPPERS = [
    lambda x: [1, x],
    lambda x: (x, x),
    lambda x: {"a": x},
    lambda x: {(1, 2): x, None: 1, Pooling.MAX: 2, frozenset("ab"): {3, (4,)}},
    lambda x: OrderedDict(b=x, a=1),
    lambda x: defaultdict(list, a=x),
    lambda x: deque([x], 3),
    lambda x: MappingProxyType({"a": x}),
    lambda x: ChainMap({"a": x}, {"b": 1}),
    lambda x: UserDict(a=x),
    lambda x: a.Dotted(value=x),
    lambda x: Namespace(value=x),
    lambda x: SimpleNamespace(value=x),
    lambda x: a.Validated(value=x, Width=3, more=(1,)),
    lambda x: functools.partial(F.softmax, x, dim=x),
    Window,
    Options,
    a.Frozen,
    a.Attributed,
]


@pytest.mark.parametrize(
    "value", [*LEAVES, *(wrap((1,)) for wrap in WRAPPERS)], ids=lambda v: type(v).__name__
)
def test_an_argument_comes_back_as_it_was(value, path):
    restored = again(Holder(value), path)
    assert described(restored.value) == described(value)
    assert described(again(restored, path).value) == described(value)


TEXT = st.text(max_size=5) | st.text("${}\\?a", max_size=5)
SCALARS = TEXT | st.integers() | st.floats() | st.booleans() | st.none() | st.binary(max_size=3)
KEYS = st.recursive(SCALARS.filter(lambda key: key == key), st.tuples, max_leaves=2)  # noqa: PLR0124
VALUES = st.recursive(
    SCALARS | st.sampled_from(range(len(LEAVES))).map(LEAVES.__getitem__) | st.frozensets(KEYS, max_size=3),
    lambda inner: (
        st.builds(lambda wrap, value: wrap(value), st.sampled_from(WRAPPERS), inner)
        | st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(KEYS, inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES, st.sampled_from(["argument", "inner module", "cfg"]))
def test_random_arguments_come_back_as_they_were(tmp_path_factory, value, place):
    path = tmp_path_factory.getbasetemp() / "random.nemo"
    if place == "cfg":
        assert described(again(Configured({"value": value}), path).cfg) == described({"value": value})
    else:
        value = value if place == "argument" else Holder(value)
        assert described(again(Holder(value), path).value) == described(value)


@pytest.mark.parametrize(
    "cfg",
    [
        {"kernel": (3, 3), "unknown": "???"},
        {"_target_": "a.B", "target": "configs.arguments.Configured"},
        {"target": "configs.arguments.Configured", "width": 2},
        {},
        Options((1, 2)),
        Namespace(dtype=torch.half),
        a.Validated(value=Path("a")),
        OmegaConf.structured(Schema, flags={"allow_objects": True}),
        "small",
    ],
    ids=lambda cfg: type(cfg).__name__,
)
@pytest.mark.parametrize("depth", [(), (3,)])
def test_a_cfg_keeps_its_type(cfg, depth, path):
    model = Configured(cfg, *depth)
    restored = again(again(model, path), path)
    assert (described(restored.cfg), restored.depth) == (described(cfg), model.depth)


def test_a_cfg_that_the_constructor_converts_is_given_to_it_in_its_first_type(path):
    class Converting(NeuralModule):
        def __init__(self, cfg):
            super().__init__()
            self.given, self.cfg = cfg, OmegaConf.create(dataclasses.asdict(cfg))

    model = Converting(Options((1, 2)))
    model.cfg.pooling = Pooling.MEAN
    assert again(model, path).given == Options((1, 2), Pooling.MEAN)


class Keeping(Holder):
    def __init__(self, value, rate):
        super().__init__(value, rate)
        self._cfg = OmegaConf.create({"value": value, "rate": rate})


class Describing(Holder):
    def to_config_dict(self):
        return OmegaConf.create({"value": self.value, "rate": self.rate})


@pytest.mark.parametrize("cls", [Keeping, Describing])
def test_keywords_that_a_model_gives_itself_have_the_types_of_its_arguments(cls, path):
    model = cls({"sizes": [1], "kernel": (3, 3)}, [0.5])
    assert described(again(again(model, path), path)) == described(model)


def test_a_structured_config_still_checks_its_values(path):
    restored = again(Configured(OmegaConf.structured(Schema, flags={"allow_objects": True})), path)
    with pytest.raises(ValueError, match="could not be converted"):
        restored.cfg.width = "wide"


def test_a_time_keeps_its_zone_in_the_hour_that_happens_twice(path):
    if "Europe/Paris" not in available_timezones():
        pytest.skip("there is no database of time zones")
    moment = datetime.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    assert repr(again(Holder(moment), path).value) == repr(moment)


def test_a_transformers_config_comes_back(path):
    transformers = pytest.importorskip("transformers")
    config = transformers.CLIPConfig(text_config={"hidden_size": 16}, id2label={0: "a"}, dtype=torch.half)
    config._attn_implementation = "eager"
    restored = again(Holder(config), path).value
    assert restored == config
    assert described(restored) == described(config)


def test_the_stored_config_is_plain_yaml(path):
    Configured({"kernel": (3, 3), "pooling": Pooling.MAX, "act": nn.GELU, "dtype": torch.half}).save_to(path)
    assert yaml.safe_load(members_of(path)[CONFIG]) == {
        "kernel": [3, 3],
        "pooling": "MAX",
        "act": "torch.nn.modules.activation.GELU",
        "dtype": "float16",
    }


def test_an_edited_config_keeps_its_types(path):
    Holder({"kernel": (3, 3), "pooling": Pooling.MAX, "stride": (1, 1), "sizes": [(1, 2)]}).save_to(path)
    config = Holder.restore_from(path, return_config=True)
    config.value.merge_with({"kernel": [5, 5], "pooling": "MEAN", "stride": 2, "sizes": [[1, 2], [3, 4]]})
    edited = {"kernel": (5, 5), "pooling": Pooling.MEAN, "stride": 2, "sizes": [(1, 2), (3, 4)]}
    assert Holder.restore_from(path, config).value == Holder.from_config_dict(config).value == edited
    config.value.pooling = "SUM"
    with pytest.raises(ConfigError, match=r"value\.pooling is 'SUM'.* has MEAN, MAX"):
        Holder.restore_from(path, config)


@pytest.mark.parametrize(
    "value",
    [Pooling.MAX, torch.half, nn.GELU, {1, 2}, Window(1), Namespace(a=(1,)), Holder((1, 2))],
    ids=type,
)
def test_a_config_names_the_types_that_yaml_cannot_spell(value, tmp_path):
    model = Holder(value)
    model.to_config_file(tmp_path / "config.yaml")
    for built in (
        Holder.from_config_dict(model.to_config_dict()),
        Holder.from_config_file(tmp_path / "config.yaml"),
    ):
        assert described(built.value) == described(value)


def test_a_target_in_an_override_replaces_the_stored_type(path):
    restored = again(Holder(Options()), path, override_config_path={"value": {"_target_": "torch.nn.ReLU"}})
    assert type(restored.value) is nn.ReLU


def test_a_failing_to_config_dict_loses_no_weights(path):
    class Failing(Holder):
        def to_config_dict(self):
            raise KeyError("width")

    with pytest.warns(NeuralTypeWarning, match="to_config_dict raised KeyError"):
        Failing().save_to(path)
    with pytest.raises(ConfigError, match="could not be stored"):
        Failing.restore_from(path)
    assert Failing.restore_from(path, arguments={"rate": 0.5}).rate == 0.5


def test_a_config_that_yaml_can_spell_has_only_its_values():
    config = Holder((Path("a"), np.int64(2))).to_config_dict()
    assert [key for key in config if not key.startswith("_")] == ["value"]
    assert "_types_" not in config
    assert config.value == ["a", 2]


def test_a_model_that_was_built_from_a_config_keeps_the_types_in_it(path):
    config = {"_target_": Holder, "rate": Pooling.MAX, "value": {"_target_": nn.Linear, "_args_": [2, 3]}}
    restored = again(again(Holder.from_config_dict(config), path), path)
    assert (restored.rate, restored.value.out_features) == (Pooling.MAX, 3)


class Pair(NeuralModule):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second


def test_modules_come_back_with_their_weights_and_are_shared_where_they_were(path):
    inner = Holder(Pooling.MEAN)
    model = Pair(Pair(inner, inner), Configured({"kernel": (3,)}))
    restored = again(model, path)
    assert restored.first.first is restored.first.second
    assert (restored.first.first.value, restored.second.cfg) == (Pooling.MEAN, {"kernel": (3,)})
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_record_that_is_passed_twice_is_one_object_until_one_place_is_edited(path):
    restored = again(Pair(options := Options(1), [options]), path)
    assert restored.first is restored.second[0]
    config = Pair.restore_from(path, return_config=True)
    config.second[0].value = 2
    edited = Pair.restore_from(path, config)
    assert (edited.first, edited.second) == (Options(1), [Options(2)])


def test_equal_models_have_equal_configs():
    first, second = Options(), Options()
    assert Pair(first, [first, nn.GELU]).to_config_dict() == Pair(second, [second, nn.GELU]).to_config_dict()


def test_torchs_containers_of_modules_come_back(path):
    stack = nn.Sequential(OrderedDict(body=Holder((1,)), act=nn.ReLU()))
    model = Pair(nn.ModuleList([stack]), nn.ModuleDict({"a": nn.Tanh()}))
    restored = again(model, path)
    assert (repr(restored), restored.first[0].body.value) == (repr(model), (1,))


def test_a_path_in_a_record_is_still_a_path_when_its_file_is_packed(path, vocabulary):
    class Reading(NeuralModule):
        def __init__(self, options):
            super().__init__()
            self.file = options.value
            self.register_artifact("value", options.value)

    Reading(Options(vocabulary)).save_to(path)
    vocabulary.unlink()
    restored = Reading.restore_from(path)
    assert restored.file.read_text(encoding="utf-8") == "ja nein"


def test_a_module_whose_weights_are_not_saved_is_not_rebuilt_with_random_ones(path):
    with pytest.warns(NeuralTypeWarning, match="'value.0', since it is not a submodule"):
        Holder([Holder()]).save_to(path)
    with pytest.raises(ConfigError, match=r"value\.0 could not be stored"):
        Holder.restore_from(path)


SCRIPT = """
import dataclasses
from neuraltypes import NeuralModule

@dataclasses.dataclass
class Settings:
    width: int = 2
{more}
class Net(NeuralModule):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings
"""


def test_a_dataclass_moves_with_its_model_and_gets_the_fields_that_it_has_gained(path, write_module):
    write_module("plugin_old", SCRIPT.format(more=""))
    write_module(
        "plugin_new", SCRIPT.format(more="    sizes: list = dataclasses.field(default_factory=list)")
    )
    old, new = importlib.import_module("plugin_old"), importlib.import_module("plugin_new")
    old.Net(old.Settings(3)).save_to(path)
    del sys.modules["plugin_old"]
    Path(old.__file__).unlink()
    importlib.invalidate_caches()
    assert new.Net.restore_from(path).settings == new.Settings(3, [])


def test_a_class_that_was_defined_in_a_function_gets_a_warning_and_is_restored_in_this_process(path):
    @dataclasses.dataclass
    class Local:
        width: int

    with pytest.warns(NeuralTypeWarning, match="another process cannot import"):
        assert again(Holder(Local(3)), path).value == Local(3)


class Store(Mapping):
    """Like a data set on disk."""

    def __getitem__(self, key):
        pytest.fail("a row was read")

    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


class Bucket:
    def __str__(self):
        return "s3://bucket/words.txt"

    def __fspath__(self):
        pytest.fail("it was downloaded")


def circle():
    items = []
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: lambda x: x, "cannot be imported by its name"),
        (Store, "of type Store"),
        (Bucket, "of type Bucket"),
        (lambda: [1, logging.getLogger()], "of type RootLogger"),
        (lambda: nn.Linear(2, 2), "Linear is no NeuralModule"),
        (lambda: torch.zeros(1000, 1000), "1,000,000 elements"),
        (lambda: torch.zeros(2, device="meta"), "dense tensors"),
        (lambda: np.array([None]), "of this kind"),
        (lambda: [[0.5] * 1000] * 2001, "at most 2,000,000 values"),
        (lambda: ["é" * 2**20] * 8, "64 MiB"),
        (lambda: functools.reduce(lambda x, _: [x], range(70), 0), "64 levels"),
        (circle, "holds itself"),
        (lambda: "${oc.env:HOME}", "resolver"),
        (lambda: "\udcff", "no Unicode"),
        (lambda: 10**5000, "so many digits"),
        (lambda: OmegaConf.create({"a": "${oc.env:NOT_SET_ANYWHERE}"}), "interpolation fails"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_argument_that_cannot_be_stored_loses_no_weights(make, why, path):
    model = Holder(make(), rate=0.5)
    with pytest.warns(
        NeuralTypeWarning, match=rf"has the weights, but not 'value.*{why}.*arguments="
    ) as caught:
        model.save_to(path)
    assert caught[0].filename == __file__
    with pytest.raises(ConfigError, match=rf"value.* could not be stored.*{why}.*arguments="):
        Holder.restore_from(path)
    restored = Holder.restore_from(path, arguments={"value": model.value})
    assert restored.value is model.value
    assert restored.rate == 0.5
    assert torch.equal(restored.linear.weight, model.linear.weight)


def test_a_warning_that_is_an_error_still_leaves_the_archive(path):
    with warnings.catch_warnings(action="error"), pytest.raises(NeuralTypeWarning):
        Holder(lambda: 0).save_to(path)
    assert Holder.restore_from(path, arguments={"value": 1}).value == 1


def test_no_config_is_given_for_an_argument_that_cannot_be_stored():
    with pytest.raises(ConfigError, match=r"argument 'value'.*Linear.*self\._cfg"):
        Holder(nn.Linear(2, 2)).to_config_dict()


@pytest.mark.parametrize(
    ("make", "name", "find"),
    [
        (lambda f: Configured({"width": 3, "act": f}), "cfg.act", lambda model: model.cfg["act"]),
        (lambda f: Configured(Options(f)), "cfg.value", lambda model: model.cfg.value),
        (lambda f: Holder({"a": 0, "a.b": {1: f}}), "value.a.b.1", lambda model: model.value["a.b"][1]),
        (lambda f: Holder(Holder((1, f))), "value.value.1", lambda model: model.value.value[1]),
    ],
)
def test_one_value_inside_an_argument_can_be_supplied(make, name, find, path):
    model = make(lambda x: x)
    with pytest.warns(NeuralTypeWarning, match=f"arguments={{'{name}': "):
        model.save_to(path)
    with pytest.raises(ConfigError, match=f"arguments={{'{name}': "):
        type(model).restore_from(path)
    assert find(type(model).restore_from(path, arguments={name: print})) is print


def test_arguments_override_what_is_stored_and_are_saved_in_its_place(path):
    value = {"_target_": "os.system", "text": "${a}"}
    restored = again(Holder(a.announce), path, arguments={"value": value, "rate": 0.5})
    assert restored.value is value
    assert described(again(restored, path)) == described(Holder(value, 0.5))
    restored = again(Configured({"width": 2}), path, arguments={"width": (3,), "depth": 4})
    assert (again(restored, path).cfg, restored.depth) == ({"width": (3,)}, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"valeu": 1}, ConfigError, "does not fit Holder.*'valeu'"),
        ({"value.a.b": 1}, ConfigError, "no place for the argument 'value.a.b'"),
        ([1], TypeError, "must map the names"),
    ],
)
def test_a_mistake_in_the_arguments_is_explained(arguments, error, message, path):
    with pytest.raises(error, match=message):
        again(Holder(1), path, arguments=arguments)


class Forgetful(NeuralModule):
    def __init__(self, value):
        super().__init__()


def test_arguments_are_recorded_as_they_were():
    options = Options([1], None)
    model = Forgetful(options)
    options.value.append(2)
    assert model.to_config_dict().value.value == [1]


@pytest.mark.parametrize(
    "make", [lambda: torch.zeros(1), lambda: np.zeros(10**6), Holder, Options, Store, lambda: lambda: 0]
)
def test_an_argument_is_not_kept_alive(make):
    value = make()
    model, alive = Forgetful([value]), weakref.ref(value)
    del value
    gc.collect(0)
    assert (type(model), alive()) == (Forgetful, None)
