"""Each way to install ends in a package that runs the README's first example."""

import doctest

import pytest
from manual import ROOT
from markdown_it import MarkdownIt

BACKEND = "import neuraltypes; print(neuraltypes.backend())"
NO_EXTENSION = {
    "no compiler, CMake or Ninja": {"PATH": "/nowhere"},
    "a compiler that fails on the code": {"CXXFLAGS": "-DPyObject=0 -Wfatal-errors"},
}


def check_first_example(environment):
    """Run the example as a script, and compare the end of its output with the text that follows it."""
    tokens = MarkdownIt().parse((ROOT / "README.md").read_text(encoding="utf-8"))
    at = next(at for at, token in enumerate(tokens) if token.info == "python")
    example, shown = tokens[at : at + 2]
    assert shown.info == "text"
    (environment.directory / "example.py").write_text(example.content, encoding="utf-8")
    result = environment.run("python", "example.py", status=None)
    output = result.stdout + (result.stderr if result.returncode else "")
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(f"...{shown.content}", output, flags), output


@pytest.mark.parametrize("route", ["wheel", "sdist", "git_url"])
def test_each_route_installs_the_extension(route, new_environment, request):
    environment = new_environment()
    environment.install(request.getfixturevalue(route), "--no-cache-dir")
    check_first_example(environment)
    result = environment.run("python", "-c", BACKEND)
    assert result.stdout == "native\n"
    assert "pure Python" not in result.stderr


@pytest.mark.parametrize("machine", NO_EXTENSION.values(), ids=NO_EXTENSION)
def test_where_the_extension_does_not_build_pure_python_is_installed_and_says_so(
    machine, new_environment, sdist
):
    environment = new_environment()
    environment.install(sdist, "--no-cache-dir", **machine)
    check_first_example(environment)
    result = environment.run("python", "-c", BACKEND)
    assert result.stdout == "python\n"
    assert result.stderr.count("checks run in pure Python") == 1
    assert "C++17 compiler" in result.stderr
    assert "pure Python" not in environment.run("python", "-c", BACKEND, NEURALTYPES_BACKEND="python").stderr


def test_pure_python_can_be_asked_for(builder, checkout, tmp_path):
    builder.run("python", "-m", "build", "--wheel", "-o", tmp_path, checkout, NEURALTYPES_BACKEND="python")
    (path,) = tmp_path.iterdir()
    assert path.name.endswith("-py3-none-any.whl")


@pytest.mark.parametrize(
    ("options", "variables"),
    [([], {"NEURALTYPES_BACKEND": "native"}), (["--editable"], {})],
    ids=["native", "editable"],
)
def test_a_build_that_asks_for_the_extension_fails_without_it(options, variables, new_environment, checkout):
    result = new_environment().install(*options, checkout, status=1, CXX="no-such-compiler", **variables)
    assert "no-such-compiler" in result.stderr


def test_an_extension_that_does_not_load_gives_the_reason(new_environment, wheel):
    environment = new_environment()
    environment.install(wheel)
    (extension,) = environment.path("purelib").glob("neuraltypes/_native*.so")
    extension.write_bytes(b"")
    result = environment.run("python", "-c", BACKEND)
    assert result.stdout == "python\n"
    assert f"does not load ({extension}" in result.stderr
