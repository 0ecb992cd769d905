"""The pytest plugin and the IPython extension."""

import pytest
from IPython.core.interactiveshell import InteractiveShell

from neuraltypes import NeuralTypeError

pytest_plugins = ["pytester"]


@pytest.mark.parametrize(
    ("arguments", "ini", "failures"),
    [
        ([], "", 0),
        (["--neuraltypes-packages=other,lab"], "", 1),
        (["--neuraltypes-packages", "lab", "--neuraltypes-plain", "--neuraltypes-variables"], "", 3),
        ([], "neuraltypes_packages = other, lab", 1),
        ([], "neuraltypes_packages =\n  other\n  lab\nneuraltypes_plain = true", 2),
        (["--neuraltypes-packages="], "neuraltypes_packages = lab", 0),
    ],
)
def test_pytest_checks_the_packages_that_it_is_given(pytester, monkeypatch, write, arguments, ini, failures):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    write("""
        def shape(x: Float[Tensor, "2"] = None): ...
        def number(n: int): ...
        def variable(): y: Float[Tensor, "2"] = torch.zeros(3)
    """)
    pytester.makeini(f"[pytest]\n{ini}")
    pytester.makeconftest("import lab.nets")
    pytester.makepyfile("""
        from lab.nets import *
        def test_shape(): shape(torch.zeros(3))
        def test_number(): number("3")
        def test_variable(): variable()
    """)
    result = pytester.runpytest_inprocess("-p", "neuraltypes", *arguments)
    result.assert_outcomes(passed=3 - failures, failed=failures)


def test_pytest_refuses_a_bad_name(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    result = pytester.runpytest_inprocess("-p", "neuraltypes", "--neuraltypes-packages=src/lab")
    result.stderr.fnmatch_lines(["*'src/lab' is not the name of a package*"])


def test_pytest_does_not_import_torch_unless_asked(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile("""
        import sys
        def test_imports():
            assert "pytest_neuraltypes" in sys.modules
            assert not {"torch", "neuraltypes"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess("-p", "neuraltypes").assert_outcomes(passed=1)


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell()
    shell.run_cell("import torch; from jaxtyping import Float")
    yield shell.run_cell
    shell.restore_sys_module_state()


def test_a_notebook_checks_the_cells_after_the_extension_is_loaded(run_cell):
    cell = "def f(x: Float[torch.Tensor, '2'], n: int): return n\nf(torch.zeros({}), {})"
    run_cell("%load_ext neuraltypes")
    assert run_cell(cell.format(2, "'1'")).result == "1"
    assert isinstance(run_cell(cell.format(3, 1)).error_in_exec, NeuralTypeError)
    run_cell("%neuraltypes plain")
    assert isinstance(run_cell(cell.format(2, "'1'")).error_in_exec, NeuralTypeError)
    assert isinstance(run_cell("%neuraltypes plane").error_in_exec, ValueError)
    run_cell("%unload_ext neuraltypes")
    assert run_cell(cell.format(3, 1)).result == 1


def test_a_class_that_names_itself_survives_a_cell_that_runs_twice(run_cell):
    run_cell("%load_ext neuraltypes\n%neuraltypes plain")
    for _ in range(2):
        run_cell("class Node:\n  def same(self) -> Node: return self\nNode().same()").raise_error()
