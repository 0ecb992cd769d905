"""`install_import_hook`."""

import asyncio
import gc
import importlib
import inspect
import pickle
import runpy
import sys
import traceback
import warnings
import weakref

import cloudpickle
import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection
from torch import zeros

from neuraltypes import NeuralTypeError, NeuralTypeWarning, install_import_hook

POOL = """
    def pool(x: Float[Tensor, "b t"]) -> Float[Tensor, "b"]:
        return x.mean(-1)
"""
DEFINITIONS = """
    import attrs, pydantic
    Row = Float[Tensor, "3"]

    def function(x: Row): ...
    def defined_later(x: Later): ...
    def quoted(x: "Later"): ...
    async def coroutine(x: Row): ...
    def generator(x) -> typing.Iterator[Row]: yield x
    def outer(x):
        def inner(y: Row): ...
        inner(x)
    def only_checks(x): nt.check(torch.zeros(3), "n"), nt.check(x, "n")
    if True:
        try: pass
        finally:
            def conditional(x: Row): ...
    @torch.no_grad()
    def decorated(x: Row): ...
    @contextlib.contextmanager
    def managed(x: Row) -> typing.Iterator[Row]: yield x
    def typecheck(function): return function
    @typecheck
    def under_a_namesake(x: Row): ...

    class Net(nn.Module):
        def __init__(self, x=None):
            super().__init__()
            self.__x = x
        def forward(self, x: Row): ...
        @staticmethod
        def static(x: Row): ...
        @classmethod
        def make(cls, x: Row): ...
        @property
        def row(self) -> Row: return self.__x
        @row.setter
        def row(self, x: Row): ...
        @functools.cached_property
        def cached(self) -> Row: return self.__x
        class Inner:
            def method(self, x: Row): ...

    @dataclasses.dataclass(slots=True, frozen=True)
    class Data:
        x: Row
    @attrs.define
    class Attrs:
        x: Row
    class Model(pydantic.BaseModel, arbitrary_types_allowed=True):
        x: typing.Annotated[Tensor, nt.spec("3")]
    Later = Row
"""
CALLS = {
    **{
        name: lambda nets, x, name=name: getattr(nets, name)(x)
        for name in "function defined_later quoted outer only_checks conditional decorated Data Attrs".split()  # noqa: SIM905
    },
    "under a namesake": lambda nets, x: nets.under_a_namesake(x),
    "coroutine": lambda nets, x: asyncio.run(nets.coroutine(x)),
    "generator": lambda nets, x: list(nets.generator(x)),
    "context manager": lambda nets, x: nets.managed(x).__enter__(),
    "method": lambda nets, x: nets.Net()(x),
    "static": lambda nets, x: nets.Net.static(x),
    "class method": lambda nets, x: nets.Net.make(x),
    "getter": lambda nets, x: nets.Net(x).row,
    "setter": lambda nets, x: setattr(nets.Net(), "row", x),
    "cached property": lambda nets, x: nets.Net(x).cached,
    "inner class": lambda nets, x: nets.Net.Inner().method(x),
    "pydantic": lambda nets, x: nets.Model(x=x),
}


@pytest.mark.parametrize("first_line", ["", '"""Text."""\nfrom __future__ import annotations\n'])
def test_every_kind_of_definition_is_checked(write, load, first_line, subtests):
    path = write(DEFINITIONS)
    path.write_text(first_line + path.read_text())
    nets = load()
    assert nets.__doc__ == ("Text." if first_line else None)
    for name, call in CALLS.items():
        with subtests.test(name):
            assert_verdict(PASS, call, nets, zeros(3))
            assert_verdict(FAIL, call, nets, zeros(4))


def test_what_declares_nothing_is_left_alone(hooked):
    nets = hooked("""
        def bare(x): ...
        def numbers(n: int, names: list[str], x: Tensor) -> float | None: return isinstance(x, tuple)
        @dataclasses.dataclass
        class Config:
            width: int
            def method(self, n: int): ...
    """)
    for function in (nets.bare, nets.numbers, nets.Config.__init__, nets.Config.method):
        assert not hasattr(function, "__wrapped__")


def test_what_is_already_checked_or_exempt_is_left_alone(hooked):
    nets = hooked("""
        from beartype import beartype
        from typing import no_type_check as exempt
        Row, strictly = Float[Tensor, "3"], nt.typecheck(plain=True)
        @nt.typecheck
        def ours(x: Row): ...
        @strictly
        def aliased(x: Row): ...
        @jaxtyped(typechecker=beartype)
        def theirs(x: Row): ...
        @nt.typecheck(input_types=None)
        def turned_off(x: Row): ...
        @exempt
        def renamed(x: Row): ...
        @typing.no_type_check
        def outer(x: Row):
            def inner(y: Row): ...
            inner(x)
        @typing.no_type_check
        @dataclasses.dataclass
        class Loose:
            x: Row
            def method(self, x: Row): ...
    """)
    for function in (nets.ours, nets.aliased, nets.theirs):
        assert not hasattr(function.__wrapped__, "__wrapped__")
    for function in (nets.turned_off, nets.renamed, nets.outer, nets.Loose(zeros(4)).method):
        assert_verdict(PASS, function, zeros(4))


def test_the_types_of_an_instance_do_not_spread_to_its_helpers(hooked):
    source = """
        class Net(nt.NeuralModule):
            input_types = {"x": nt.NeuralType("B")}
            def scale(self, factor: int) -> int: return factor
    """
    assert hooked(source, plain=True).Net().scale(2) == 2


def test_plain_annotations_are_checked_on_request(write, load):
    write("""
        class Point:
            def move(self, by: int): ...
            def __eq__(self, other: "Point") -> bool: return NotImplemented
    """)
    assert_verdict(PASS, load().Point().move, "far")
    point = load(plain=True).Point()
    assert_verdict(FAIL, point.move, "far")
    assert point != 3


VARIABLES = """
    def project(x: Float[Tensor, "b d"], w, width=5):
        count: int = "not a number"
        later: Float[Tensor, "1"]
        y: Float[Tensor, "b k"] = x @ w
        z: Float[Tensor, f"k {width}"] = y.T @ x
        return z
"""


def test_variables_are_checked_on_request(write, load):
    write(VARIABLES)
    assert_verdict(PASS, load().project, zeros(2, 5), zeros(5, 3), 4)
    project = load(variables=True).project
    assert_verdict(PASS, project, zeros(2, 5), zeros(5, 3))
    assert rejection(project, zeros(2, 5), zeros(5, 3), 4).port == "z"
    error = rejection(project, zeros(2, 5), zeros(5))
    assert str(error).startswith("project: local 'y' has 1 axis, not 2")
    assert rejection(load(variables=True, plain=True).project, zeros(2, 5), zeros(5, 3)).port == "count"


def test_variables_are_checked_while_compiling(hooked, compiler):
    project = compiler(hooked(VARIABLES, variables=True).project)
    assert_verdict(PASS, project, zeros(2, 5), zeros(5, 3))
    assert rejection(project, zeros(2, 5), zeros(5)).port == "y"


@pytest.mark.parametrize(
    "definition",
    [
        "def f(x: Float[Tensor, '2'], y: Unknown = 1): ...",
        "def f(x: Float[Tensor, '2'], y: 'torch.Nothing' = 1): ...",
        "def f(x: Float[Tensor, '2'], y: Float[Tensor, '{print(y)}'] = 1): ...",
        "def f(x: Float[Tensor, '2']): y: Unknown = x",
    ],
)
def test_an_annotation_that_cannot_be_read_gets_one_warning(hooked, definition):
    nets = hooked(definition, variables=True)
    with pytest.warns(NeuralTypeWarning, match="not checked") as caught:
        assert_verdict(PASS, nets.f, zeros(2))
    assert [(each.filename, each.lineno) for each in caught] == [(nets.__file__, 4)]
    assert_verdict(FAIL, nets.f, zeros(3))


def test_only_the_named_packages_are_checked_and_only_meanwhile(write):
    for name in ("lab/nets.py", "lab/late.py", "lab2/nets.py"):
        write(POOL, name)
    before = list(sys.meta_path)
    with install_import_hook("lab, elsewhere") as hook:
        checked, namesake = map(importlib.import_module, ("lab.nets", "lab2.nets"))
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("lab.missing")
    hook.uninstall()
    assert sys.meta_path == before
    assert_verdict(FAIL, checked.pool, zeros(2))
    assert_verdict(PASS, namesake.pool, zeros(2))
    assert_verdict(PASS, importlib.import_module("lab.late").pool, zeros(2))


def test_a_package_can_install_the_hook_itself(write):
    write(POOL)
    write("with nt.install_import_hook(__name__): from lab import nets", "lab/__init__.py")
    with warnings.catch_warnings(action="error"):
        assert_verdict(FAIL, importlib.import_module("lab").nets.pool, zeros(2))


def test_a_hook_that_comes_too_late_says_so(write, load):
    write(POOL)
    load(hook=False)
    with pytest.warns(NeuralTypeWarning, match="already imported.*lab"):
        install_import_hook("lab").uninstall()


def test_a_module_that_is_run_as_a_program_is_checked(write):
    write(POOL + "    pool(torch.zeros(2))")
    with install_import_hook("lab"):
        rejection(runpy.run_module, "lab.nets", run_name="__main__")


@pytest.mark.parametrize("packages", ["my-package", "a..b", ["src/lab"], "neuraltypes.typecheck", [torch]])
def test_a_bad_name_is_refused(packages):
    with pytest.raises((ValueError, TypeError), match="name"):
        install_import_hook(packages)


def test_lines_keep_their_numbers(write, load):
    write("""
        @dataclasses.dataclass
        class Batch:
            x: Float[Tensor, "b"]

        @torch.no_grad()
        def fail(x: Float[Tensor, "b"]):
            y: Float[Tensor, "b"] = (
                x[5]
            )
        def bare(x: Float[Tensor, "b"]): ...
    """)

    def places(nets):
        with pytest.raises(IndexError) as caught:
            nets.fail(zeros(1))
        last = traceback.extract_tb(caught.tb)[-1]
        return last.lineno, last.colno, *map(inspect.getsourcelines, (nets.Batch, nets.fail, nets.bare))

    assert places(load(hook=False)) == places(load(variables=True))


def test_bytecode_is_cached_apart_for_each_option(write, load, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    path = write("def f(x: Float[Tensor, '2'], n: int): ...")
    cases = [({"hook": False}, PASS, PASS), ({}, FAIL, PASS), ({"plain": True}, FAIL, FAIL)]
    stamps = []
    for _ in range(2):
        for options, on_shape, on_number in cases:
            function = load(**options).f
            assert_verdict(on_shape, function, zeros(3), 1)
            assert_verdict(on_number, function, zeros(2), "1")
        stamps.append({each: each.stat().st_ino for each in path.parent.glob("__pycache__/nets*")})
    assert len(stamps[0]) == 3
    assert stamps[0] == stamps[1]
    write("def f(x: Float[Tensor, '3'], n: float): ...")
    assert_verdict(PASS, load().f, zeros(3), 1)


NET = """
    @dataclasses.dataclass
    class Batch:
        x: Float[Tensor, "b 3"]

    class Net(nn.Linear):
        def forward(self, x: Float[Tensor, "b _"], size: int = 2) -> Float[Tensor, "b _"]:
            @torch.no_grad()
            def rows(y: Float[Tensor, "2 _"]): return y + 1
            return super().forward(Batch(rows(x)).x)

    def make():
        def double(x: Float[Tensor, "b"]): return x * 2
        return double
"""


def test_checked_objects_can_be_pickled(hooked):
    nets = hooked(NET)
    net, batch, make = pickle.loads(pickle.dumps((nets.Net(3, 1), nets.Batch(zeros(2, 3)), nets.make)))
    assert (type(batch), make) == (nets.Batch, nets.make)
    assert_verdict(FAIL, net, zeros(3))
    assert_verdict(FAIL, pickle.loads(cloudpickle.dumps(make())), zeros(2, 2))


@pytest.mark.parametrize("plain", [False, True])
def test_a_model_compiles_to_the_same_graph_and_is_checked(write, load, compiler, plain):
    write(NET)
    compiler(load(hook=False).Net(3, 1))(zeros(2, 3))
    net = compiler(load(plain=plain).Net(3, 1), dynamic=False)
    net(zeros(2, 3))
    bare, checked = compiler.operations()
    assert bare == checked
    for wrong, function in (zeros(3), "Net.forward"), (zeros(4, 3), "rows"), (zeros(2, 4), "Batch.__init__"):
        assert rejection(net, wrong).function == function


@pytest.mark.parametrize(
    "interruption", ["torch._dynamo.graph_break()", "for _ in x: torch._dynamo.graph_break()"]
)
def test_an_inner_function_is_not_compiled_again_at_each_step(hooked, compiler, interruption):
    nets = hooked(f"""
        def step(x):
            def inner(y: Float[Tensor, "2"]): return y.sin()
            {interruption}
            return inner(x)
    """)
    step = compiler(nets.step, fullgraph=False)
    for _ in range(2):
        step(zeros(2))
    graphs = len(compiler.graphs)
    step(zeros(2))
    assert len(compiler.graphs) == graphs
    with pytest.raises(NeuralTypeError):
        step(zeros(3))


def test_a_model_can_be_scripted(hooked):
    source = """
        def shift(x: Tensor, by: int) -> Tensor: return x + by
        class Net(nn.Module):
            def forward(self, x: Tensor) -> Tensor:
                y: Tensor = shift(x, 2)
                return y
    """
    assert torch.jit.script(hooked(source, plain=True, variables=True).Net())(zeros(1)).item() == 2


def test_a_spawned_worker_is_checked_too(write, run_python, tmp_path):
    write("""
        class Rows(torch.utils.data.Dataset):
            def __len__(self) -> int: return 2
            def __getitem__(self, index: int) -> Float[Tensor, "1"]: return torch.zeros(index + 1)
    """)
    (tmp_path / "train.py").write_text(
        "import torch, neuraltypes\n"
        "neuraltypes.install_import_hook('lab')\n"
        "from lab.nets import Rows\n"
        "if __name__ == '__main__':\n"
        "    torch.multiprocessing.set_start_method('spawn')\n"
        "    rows = iter(torch.utils.data.DataLoader(Rows(), num_workers=1))\n"
        "    print(next(rows).shape)\n"
        "    try: next(rows)\n"
        "    except neuraltypes.NeuralTypeError: print('rejected')\n"
    )
    program = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert (
        run_python(program, tmp_path / "train.py", PYTHONPATH=str(tmp_path)) == "torch.Size([1, 1])\nrejected"
    )


def test_an_inner_function_does_not_keep_its_closure_alive(hooked):
    nets = hooked("""
        def step(x):
            def scale(y: Float[Tensor, "2"]): return nt.check(y * x, "2")
            def shift(y: Float[Tensor, "2"]): return y + x
            shift(scale(x))
    """)
    x = zeros(2)
    gc.disable()
    try:
        nets.step(x)
        x = weakref.ref(x)
        assert x() is None
    finally:
        gc.enable()


def test_a_record_that_only_jaxtyping_annotates_is_checked_when_built_and_not_when_passed(hooked):
    nets = hooked("""
        class Loose(typing.NamedTuple):
            x: Float[Tensor, "2"]
        class Strict(typing.NamedTuple):
            x: typing.Annotated[Tensor, nt.spec("2")]
        @dataclasses.dataclass
        class Converting:
            x: Float[Tensor, "2"]
            def __init__(self, x): self.x = torch.tensor(x)
        def take(loose: Loose, strict: Strict, x: Float[Tensor, "2"] | Converting): ...
    """)
    right, wrong = zeros(2), zeros(3)
    assert_verdict(PASS, nets.take, nets.Loose(wrong), nets.Strict(right), nets.Converting([1.0]))
    assert rejection(nets.take, nets.Loose(right), nets.Strict(wrong), right).port == "strict"
    assert rejection(nets.take, nets.Loose(right), nets.Strict(right), wrong).port == "x"
