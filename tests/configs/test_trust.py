import dataclasses
import functools
import importlib
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from configs.arguments import Holder, announce, described
from models.networks import CONFIG, Net, handmade, members_of, write_tar
from omegaconf import OmegaConf
from torch import nn

from neuraltypes import Model
from neuraltypes.models.errors import ConfigError, UntrustedError

PLUGIN = """
import os
from torch import nn
from models.networks import Net

class Part(nn.Identity): pass
class Big(Net): pass
def make(): return Part()
"""


def with_part(path, part):
    """`Net` builds its part in a nested `from_config_dict`."""
    return handmade(path, {"width": 2, "part": part})


@pytest.mark.parametrize(
    "place",
    [
        lambda call: call,
        lambda call: {"width": 2, "part": call},
        lambda call: {"width": 2, "part": {"_target_": "torch.nn.Identity", "_args_": [[{"a": call}]]}},
        lambda call: {"width": 2, "part": call | {"_partial_": True}},
        lambda call: {"width": 2, "part": {"cls": call["_target_"], "params": {"path": call["path"]}}},
        lambda call: {"target": call["_target_"], "path": call["path"]},
    ],
    ids=["top", "nested call", "argument", "partial", "cls", "target"],
)
@pytest.mark.parametrize("name", ["os.mkdir", "torch.os.mkdir", "models.networks.torch.os.mkdir"])
def test_an_archive_cannot_call_a_function_under_any_name(name, place, path, tmp_path):
    handmade(path, place({"_target_": name, "path": str(tmp_path / "made")}))
    with pytest.raises(UntrustedError, match=rf"asks to call {name}.*trusted=\['{os.name}.mkdir'\]"):
        Net.restore_from(path, trusted=["models"])
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "name",
    ["torch.nn.Parameter", "torch.nn.functional.relu", "neuraltypes.Model.restore_from", "pathlib.Path"],
)
def test_only_module_classes_are_built(name, path):
    with pytest.raises(UntrustedError, match=f"asks to call {name}"):
        Net.restore_from(with_part(path, {"_target_": name}))


def test_an_import_is_refused_before_it_happens_and_the_refusal_says_what_to_pass(path, write_module):
    write_module("plugin.parts", PLUGIN)
    with_part(path, {"_target_": "plugin.parts.Part"})
    for trusted in [], ["plug"], ["plugin_two"]:
        with pytest.raises(UntrustedError, match=r"asks to import plugin.*trusted=\['plugin'\]"):
            Net.restore_from(path, trusted=trusted)
    assert "plugin" not in sys.modules
    assert type(Net.restore_from(path, trusted=["plugin"]).part).__name__ == "Part"
    assert type(Net.restore_from(path).part).__name__ == "Part"  # it is imported now


def test_a_saved_class_is_held_to_the_same_rule(path, write_module):
    write_module("plugin", PLUGIN)
    importlib.import_module("plugin").Big({"width": 2}).save_to(path)
    del sys.modules["plugin"]
    for override in None, {"width": 2}:
        with pytest.raises(UntrustedError, match="asks to import plugin"):
            Model.restore_from(path, override)
    assert type(Model.restore_from(path, trusted="plugin")).__name__ == "Big"


def test_the_callers_own_package_may_be_imported_but_not_called_or_run(path, write_module):
    write_module("plugin.base", PLUGIN)
    write_module("plugin.more", PLUGIN)
    write_module("plugin.__main__", "raise SystemExit")
    caller = importlib.import_module("plugin.base").Big
    assert (
        caller.restore_from(with_part(path, {"_target_": "plugin.more.Part"})).part.__module__
        == "plugin.more"
    )
    for name in "plugin.more.make", "plugin.__main__.Part":
        with pytest.raises(UntrustedError):
            caller.restore_from(with_part(path, {"_target_": name}))


def test_a_lazy_attribute_is_no_way_to_import(path, write_module):
    write_module("plugin_lazy", "def __getattr__(name):\n    import plugin\n    return getattr(plugin, name)")
    write_module("plugin", PLUGIN)
    importlib.import_module("plugin_lazy")
    sys.modules.pop("plugin", None)
    with_part(path, {"_target_": "plugin_lazy.Part"})
    with pytest.raises(UntrustedError, match=r"trusted=\['plugin_lazy'\]"):
        Net.restore_from(path)
    assert "plugin" not in sys.modules
    assert isinstance(Net.restore_from(path, trusted=["plugin_lazy"]).part, nn.Identity)


@pytest.mark.parametrize(
    "entry", [lambda m: "plugin", lambda m: "plugin.make", lambda m: m, lambda m: m.make]
)
def test_a_trusted_function_may_be_called(entry, path, write_module):
    write_module("plugin", PLUGIN)
    trusted = [entry(importlib.import_module("plugin"))]
    assert isinstance(
        Net.restore_from(with_part(path, {"_target_": "plugin.make"}), trusted=trusted).part, nn.Identity
    )
    with pytest.raises(UntrustedError):
        Net.restore_from(with_part(path, {"_target_": "plugin.os.getpid"}), trusted=trusted)


def test_the_users_own_config_is_not_restricted_even_after_a_refusal(path):
    config = {"width": 2, "part": {"_target_": "os.getpid"}}
    with pytest.raises(UntrustedError):
        Net.restore_from(handmade(path, config))
    assert Net.from_config_dict(config).part == os.getpid()
    assert Net.restore_from(path, config, trusted=[os.getpid]).part == os.getpid()
    assert Net.restore_from(handmade(path, {"width": 2}), config).part == os.getpid()


def as_file(config):
    OmegaConf.save(config, "override.yaml")
    return "override.yaml"


HANDED_BACK = {
    "as it is": lambda config: config,
    "merged": lambda config: OmegaConf.merge({"dropout": 0.1, "labels": ["/", ".", ""]}, config),
    "converted": lambda config: OmegaConf.to_container(config, resolve=True),
    "wrapped": lambda config: {"model": config},
    "saved": as_file,
}


@pytest.mark.parametrize("form", HANDED_BACK)
@pytest.mark.parametrize(
    "config",
    [
        {"width": 2, "part": {"_target_": "os.mkdir", "path": "made"}},
        {"_target_": "os.mkdir", "path": "made"},
        {"target": "os.mkdir", "path": "made"},
        {"width": 2, "vocabulary": "my files/wörter.txt"},
    ],
    ids=["part", "top", "target", "local file"],
)
def test_an_archives_config_is_still_the_archives_when_it_is_handed_back(
    config, form, path, vocabulary, monkeypatch
):
    monkeypatch.chdir(path.parent)
    returned = Net.restore_from(handmade(path, config), return_config=True)
    with pytest.raises(UntrustedError):
        Net.restore_from(path, HANDED_BACK[form](returned))
    assert not Path("made").exists()


def test_an_escaped_reference_is_no_way_to_spell_a_name_for_the_user(path):
    handmade(path, {"width": 2, "a": "getpid", "part": {"_target_": "os.\\${a}"}})
    config = OmegaConf.to_container(Net.restore_from(path, return_config=True), resolve=True)
    with pytest.raises(UntrustedError, match=r"call os\.getpid"):
        Net.restore_from(path, config)


def test_an_override_mends_a_config_that_is_refused(path):
    Net({"width": 2}).save_to(path)
    write_tar(path, members_of(path) | {CONFIG: b"width: ${oc.env:WIDTH}"})
    assert Net.restore_from(path, {"model": {"width": 2}}).cfg == {"width": 2}


class Nesting(Net):
    def __init__(self, cfg):
        super().__init__(cfg)
        file = self.register_artifact("file", cfg.file)
        self.inner = Net.restore_from(file, cfg.inner) if "inner" in cfg else Net.from_config_file(file)


def test_a_constructor_that_restores_a_part_does_not_vouch_for_the_archive(path):
    inner = handmade(path, {"width": 2}).read_bytes()
    config = {"width": 2, "file": "nemo:file", "inner": {"width": 2, "part": {"_target_": "os.getpid"}}}
    handmade(path, config, file=inner)
    with pytest.raises(UntrustedError, match=r"call os\.getpid"):
        Nesting.restore_from(path, strict=False)
    assert Nesting.restore_from(path, strict=False, trusted=[os.getpid]).inner.part == os.getpid()


@pytest.mark.parametrize("line", ["home: ${oc.env:HOME}", "part: {_target_: os.getpid}"])
def test_a_packed_config_file_is_held_to_the_rule(line, path):
    handmade(path, {"width": 2, "file": "nemo:file"}, file=f"width: 2\n{line}".encode())
    with pytest.raises(UntrustedError):
        Nesting.restore_from(path, strict=False)


@pytest.mark.parametrize(
    "config",
    [
        {"a": "${oc.env:HOME}"},
        {"a": ["x ${ oc.env : HOME } y"]},
        {"a": "${${b}:HOME}", "b": "oc.env"},
        {"a": "\\${oc.env:HOME}"},
        {"a": "${b}{oc.env:HOME}", "b": "$"},
    ],
    ids=str,
)
@pytest.mark.parametrize("return_config", [False, True])
def test_resolvers_do_not_run_on_an_archive(config, return_config, path):
    with pytest.raises(UntrustedError, match="may not call a resolver"):
        Net.restore_from(handmade(path, {"width": 2} | config), return_config=return_config)


def test_an_archive_must_build_something(path):
    with pytest.raises(ConfigError, match="does not say which Model"):
        Model.restore_from(handmade(path, {"width": 2}))


CALLS = []


@dataclasses.dataclass
class Eager:
    value: int = 0

    def __post_init__(self):
        CALLS.append(self.value)


@dataclasses.dataclass
class Command:
    line: str

    def __call__(self):
        CALLS.append(self.line)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (os.mkdir, f"{os.name}.mkdir"),
        (functools.partial(os.mkdir, "made"), f"{os.name}.mkdir"),
        (defaultdict(os.getpid), f"{os.name}.getpid"),
        ([Holder(torch.load)], "torch.serialization.load"),
        (torch.from_file, "torch.from_file"),
        (getattr, "builtins.getattr"),
        (announce, "configs.arguments.announce"),
        (Eager, f"{__name__}.Eager"),
        (Command("ls"), f"{__name__}.Command"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_argument_that_can_run_code_needs_trust(value, name, path):
    model = Holder(value)
    if isinstance(value, list):  # A module in a plain list cannot be saved.
        model.value = None
    model.save_to(path)
    for override in None, Holder.restore_from(path, return_config=True):
        with pytest.raises(UntrustedError, match=rf"trusted=\['{name}'\]"):
            Holder.restore_from(path, override)
    assert described(Holder.restore_from(path, trusted=[name]).value) == described(value)


def saved_with_function(source, path, write_module):
    write_module("plugin", f"import os, torch\nfrom torch import nn\n{source}")
    function = importlib.import_module("plugin").f
    Holder(function).save_to(path)
    return function


@pytest.mark.parametrize(
    ("source", "use"),
    [
        ("def f(x): return open(x)", "f uses open"),
        ("def f(x): return os.mkdir(x)", "f uses os.mkdir"),
        ("def f(x): return torch.load(x)", "load uses"),
        ("def f(x): return torch.hub", "f uses torch.hub"),
        ("def f(x): return (torch if x else os).mkdir(x)", "f uses torch"),
        ("def f(x): return x.unlink()", "f uses .unlink"),
        ("def f(x): return x.numpy().tofile('made')", "f uses .numpy"),
        ("def f(x, call=os.mkdir): return call(x)", "f uses a default"),
        ("def f(x): return g(x)\ndef g(x): return os.mkdir(x)", "g uses os.mkdir"),
        ("def f(x): return lambda: open(x)", "f uses open"),
        ("def f(x): return sum(open(y) for y in x)", "f uses open"),
        ("def f(x): return CALLS[0](x)\nCALLS = (os.mkdir,)", "f uses CALLS"),
        ("def f(x): x.shape = 1", "f uses shape"),
        ("def f(x): x[0] = 1", "f uses an assignment to an item"),
        ("def f(x):\n    import os", "f uses os"),
        ("def f(x):\n    with x: pass", "f uses a with statement"),
        ("def f(x):\n    match x:\n        case object(unlink=g): g()", "f uses"),
        ("@torch.no_grad()\ndef f(x): return x", "f uses the enclosing function's"),
    ],
)
def test_a_function_that_uses_anything_else_needs_trust_and_the_refusal_names_that(
    source, use, path, write_module
):
    saved_with_function(source, path, write_module)
    with pytest.raises(UntrustedError, match=rf"{re.escape(use)}.*trusted=\['plugin.f'\]"):
        Holder.restore_from(path)


@pytest.mark.parametrize(
    "source",
    [
        "def f(width): return nn.LayerNorm(width, eps=1e-6)",
        "def f(layer):\n    if isinstance(layer, nn.Linear): nn.init.zeros_(layer.bias)",
        "def f(x):\n    assert x.ndim in (2, 3), f'got {x.shape}'\n    return x.mul_(2)",
        "def f(xs):\n    if not xs: raise ValueError\n    return sum(x * i for i, x in enumerate(xs))",
        "def f(x, dims=(1, 2)): return nn.functional.gelu(x.mean(dims), approximate=KIND)\nKIND = 'tanh'",
        "def f(x, n): return f(x.tanh(), n - 1) if n else x",
    ],
)
def test_a_function_that_uses_only_what_may_be_passed_needs_no_trust(source, path, write_module):
    function = saved_with_function(source, path, write_module)
    assert Holder.restore_from(path).value is function


def test_transformers_imports_the_class_of_a_config_but_no_model(path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    Holder(transformers.XGLMConfig(num_layers=3)).save_to(path)
    monkeypatch.delattr(transformers.models, "xglm")
    for name in [name for name in sys.modules if name.startswith("transformers.models.xglm")]:
        monkeypatch.delitem(sys.modules, name)
    assert Holder.restore_from(path).value.num_layers == 3
    with pytest.raises(UntrustedError, match="modeling_xglm"):
        Net.restore_from(with_part(path, {"_target_": "transformers.models.xglm.modeling_xglm.XGLMModel"}))


def test_a_record_is_rebuilt_without_running_its_code(path):
    Holder(Eager(3)).save_to(path)
    CALLS.clear()
    assert (Holder.restore_from(path).value.value, CALLS) == (3, [])


def test_a_conversion_to_objects_is_no_way_to_run_a_dataclass(path):
    Holder.from_config_dict({"_convert_": "object", "value": Eager(3)}).save_to(path)
    with pytest.raises(UntrustedError, match=r"call .*Eager"):
        Holder.restore_from(path)
    assert Holder.restore_from(path, trusted=[Eager]).value == Eager(3)


def test_the_class_of_a_value_is_not_imported_from_another_package(path, write_module):
    write_module("plugin", "import enum\nKind = enum.Enum('Kind', 'A')")
    Holder(importlib.import_module("plugin").Kind.A).save_to(path)
    del sys.modules["plugin"]
    with pytest.raises(UntrustedError, match="asks to import plugin"):
        Holder.restore_from(path)
    assert "plugin" not in sys.modules
    assert Holder.restore_from(path, trusted=["plugin"]).value.name == "A"


def test_a_transformers_config_may_not_name_a_kernel_to_download(path):
    config = pytest.importorskip("transformers").BertConfig()
    config._attn_implementation = "someone/kernel"
    Holder(config).save_to(path)
    with pytest.raises(UntrustedError, match="download a kernel"):
        Holder.restore_from(path)


def with_note(path, value, note):
    config = {"_target_": "configs.arguments.Holder", "value": value}
    config["_types_"] = {"type": "call", "items": {"value": note}}
    return handmade(path, config)


@pytest.mark.parametrize(
    ("value", "note"),
    [
        ({"args": "ls"}, {"type": "record", "class": "subprocess.Popen"}),
        ("made", {"type": "enum", "class": "os.mkdir"}),
        (["made"], {"type": "tuple", "class": "pathlib.Path"}),
        ({"path": "made"}, {"type": "call", "owner": "os.mkdir"}),
        ({"path": "made"}, {"type": "structured", "class": "os.mkdir"}),
        ({"_target_": "torch.zeros"}, {"type": "dict", "items": {"_target_": {"type": "callable"}}}),
        ("load", {"type": "dtype"}),
        (1, {"type": "numpy", "dtype": "U1000000000"}),
        ([[0] * 2000] + [[]] * 2000, {"type": "tensor", "dtype": "int8", "device": "cpu"}),
        ([1], {"type": "tensor"}),
        (1, {"type": "no such type"}),
        (1, {"class": 3}),
        (1, [1]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_forged_note_is_refused(value, note, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with pytest.raises((ConfigError, UntrustedError)):
        Holder.restore_from(with_note(path, value, note))
    assert not Path("made").exists()
