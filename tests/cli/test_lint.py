import textwrap

import pytest

HEAD = """\
from __future__ import annotations
from dataclasses import dataclass
from typing import Annotated
from torch import Tensor, nn
from neuraltypes import *
X = NeuralType("BT")
"""


def module(types, method="def forward(self, x): ...", decorator="@typecheck()"):
    return f"""
        class Net(NeuralModule):
            def __init__(self, cfg):
                raise AssertionError("never built")
            @property
            def input_types(self):
                {types}
            {decorator}
            {method}
    """


FAULTS = {
    "a port that is no parameter": (
        module("return {'x': X, 'mask': X}", "def forward(self, x, loss_mask=None): ..."),
        "Net.forward has no parameter for the port 'mask'; it takes 'loss_mask', with no port",
    ),
    "one that a flag adds": (
        module("return {'x': X, 'n': X} if self.cfg.masked else {'x': X}"),
        "Net.forward has no parameter for the port 'n'",
    ),
    "one of a forward without the decorator": (
        module("return {'y': X}", decorator=""),
        "Net.forward has no parameter for the port 'y'",
    ),
    "a parameter that is no port": (module("return {}"), "Net.forward requires 'x'"),
    "a property that raises": (
        module("return {'x': NeuralType(tuple('B', 'T'))}"),
        "Net.input_types raises TypeError",
    ),
    "a bad axis beside a setting": (
        module("return {'x': NeuralType('B,T', AudioSignal(self.rate))}"),
        "Net.input_types raises ValueError: unknown axis label ','",
    ),
    "a misspelt name after a flag": (
        module("return {'x': Y if self.wide else X}"),
        "Net.input_types raises NameError",
    ),
    "something that is no type": (module("return {'x': LogitsType()}"), "must be a NeuralType"),
    "a class attribute": ("class Net(NeuralModule):\n    output_types = [X]", "Net.output_types raises"),
    "a data set": (
        "class Data:\n    @property\n    def output_types(self): return {'x': NeuralType(('B', 1))}",
        "Data.output_types raises ValueError",
    ),
    "the decorator's own": ("@typecheck({'y': X})\ndef f(x=1): ...", "f has no parameter for the port 'y'"),
    "a bad shape": ("@typecheck\ndef f(x: Annotated[Tensor, spec('B, T')]): ...", "f raises ValueError"),
    "a formula": ("@typecheck\ndef f(x: Annotated[Tensor, spec('2*D')]): ...", "which no port binds"),
    "a class that forgot Typing": (
        "class A:\n input_types = {'x': X}\n @typecheck\n def f(self, x): ...",
        "inherit from Typing",
    ),
    "a dataclass": (
        "@typecheck\n@dataclass\nclass Batch:\n x: Annotated[Tensor, spec('N+1')]",
        "Batch.__init__ raises",
    ),
    "at import": ("Y = spec('B, T')", "lab.deep.nets cannot be imported: ValueError"),
    "a module of its own is missing": ("import lab.gone", "No module named 'lab.gone'"),
}
SOUND = {
    "a setting in a formula": module("return {'x': spec(f'B {self.width}*2')}"),
    "super": module("return super().input_types or {'x': X}"),
    "keywords": module("return {'x': X, 'y': X}", "def forward(self, x, **more): ..."),
    "positionals": module("return {'x': X, 'y': X}", "def forward(self, *inputs): ..."),
    "a default with no port": module("return {'x': X}", "def forward(self, x, debug=False): ..."),
    "abstract": module("raise NotImplementedError"),
    "axes from the instance": module("return {'x': NeuralType(self.axes)}"),
    "a shape from the instance": module("return {'x': spec(self.shape)}"),
    "a dict from the instance": module("return self._types"),
    "a lookup": module("return {'audio': {'x': X}}[self.kind]"),
    "types set by the constructor": "class Net(NeuralModule):\n @typecheck()\n def forward(self, x): ...",
    "a mixin": "class M:\n @typecheck()\n def f(self, x): ...\nclass N(M, Typing):\n input_types={'x': X}",
    "another meaning of the name": "class Form:\n    input_types = ['text', 'date']",
    "an annotation for static checkers": "@typecheck\ndef f(x: Annotated[Tensor, X], t: Trainer): ...",
    "an optional dependency": "import not_installed_anywhere",
}


@pytest.fixture
def lint(run, write):
    def lint(source, *options, package="lab"):
        write("lab/__init__.py")
        write("lab/__main__.py", "raise AssertionError('never run')")
        write("lab/deep/nets.py", HEAD + textwrap.dedent(source))
        return run("lint", package, *options)

    return lint


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found(lint, name):
    source, message = FAULTS[name]
    ran = lint(source)
    line, summary = ran.out.splitlines()
    assert (ran.status, summary.endswith("1 fault, 0 skipped.")) == (1, True)
    assert message in line


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_declaration_is_no_fault(lint, name):
    ran = lint(SOUND[name], "--json")
    assert (ran.status, ran.json["faults"]) == (0, [])


def test_what_cannot_be_judged_is_listed_as_skipped(lint):
    [skipped] = lint(SOUND["axes from the instance"], "--json").json["skipped"]
    assert skipped["problem"] == "needs a real instance, for self.axes"


@pytest.mark.parametrize(
    ("source", "name", "problem"),
    [
        ("@typecheck\ndef f(n: int): ...", "f", "declares no types"),
        ("class A:\n @typecheck\n def f(self): ...", "A.f", "declares no types"),
        ("class A:\n class B:\n  @staticmethod\n  @typecheck\n  def f(x): ...", "B.f", "declares no types"),
        ("@typecheck\ndef f(t: Trainer): ...", "f", "name 'Trainer' is not defined"),
        ("@typecheck\nclass A:\n @property\n def f(self) -> Trainer: ...", "A.f", "'Trainer' is not defined"),
    ],
)
def test_what_is_not_checked_is_listed(lint, source, name, problem):
    ran = lint(source, "--json")
    [skipped] = ran.json["skipped"]
    assert (ran.status, skipped["name"]) == (0, name)
    assert problem in skipped["problem"]


@pytest.mark.parametrize(("options", "names"), [([], []), (["--hook"], ["f", "A.g"])])
def test_functions_without_a_decorator_are_read_on_request(lint, options, names):
    source = "def f(t: Trainer): ...\nclass A:\n def g(self) -> Trainer: ...\n def h(self, n: int): ..."
    ran = lint(source, "--json", *options)
    assert (ran.status, [each["name"] for each in ran.json["skipped"]]) == (0, names)


@pytest.mark.parametrize("package", ["lab", "lab.deep.nets", "lab/", "lab/__init__.py"])
def test_an_inherited_fault_is_named_once_where_it_is(lint, package, tmp_path):
    source = textwrap.dedent(module("return {'y': X}")) + "class A(Net): ...\nAlias = Net\n"
    [fault] = lint(source, "--json", package=package).json["faults"]
    assert (fault["file"], fault["line"], fault["name"]) == (
        str(tmp_path / "lab/deep/nets.py"),
        14,
        "Net.forward",
    )


@pytest.mark.parametrize(
    ("package", "message"), [("absent", "No module named 'absent'"), ("", "not the name")]
)
def test_a_package_that_is_not_there_is_an_error(run, package, message):
    assert message in run("lint", package).error
