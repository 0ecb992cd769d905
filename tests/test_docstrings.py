"""Each public function and class explains itself, with an example that runs."""

import doctest
import importlib
import inspect
import pkgutil

import pytest

import neuraltypes
from neuraltypes.integrations import lightning

NEED_NEMO = {"neuraltypes.integrations.nemo.connector", "neuraltypes.integrations.nemo.patching"}
MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(neuraltypes.__path__, "neuraltypes.")
    if module.name not in NEED_NEMO and not module.name.endswith(("._native", ".__main__"))
]
EXAMPLES = [
    test for module in MODULES for test in doctest.DocTestFinder().find(module, globs={}) if test.examples
]
PUBLIC = {name: getattr(module, name) for module in (neuraltypes, lightning) for name in module.__all__}


def is_vocabulary(thing):
    """An element type or an exception is a name with a meaning, and has no use of its own to show."""
    kinds = (neuraltypes.ElementType, BaseException)
    return inspect.isclass(thing) and issubclass(thing, kinds) and thing is not neuraltypes.ElementType


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_with_an_example(name):
    text = PUBLIC[name].__doc__
    assert text
    assert ">>>" in text or is_vocabulary(PUBLIC[name])


@pytest.mark.parametrize("name", PUBLIC)
def test_editors_and_other_libraries_can_read_a_public_signature(name):
    thing = PUBLIC[name]
    members = [getattr(thing, member) for member in dir(thing) if not member.startswith("_")]
    ours = [
        each
        for each in (thing, *members)
        if inspect.isroutine(each)
        and callable(each)
        and "neuraltypes" in str(getattr(each, "__module__", ""))
    ]
    assert all(inspect.signature(function) is not None for function in ours)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_does_what_it_shows(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs["__name__"] = "__main__"
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)
