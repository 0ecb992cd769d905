"""The quick readers of a plain function agree with `inspect`."""

import functools
from inspect import Parameter

import pytest

from neuraltypes.signatures import annotations_in, parameters_of, signature_of


def defined(parameters):
    names = {}
    source = f"def function({parameters}) -> int:\n    local = lambda: a\n    return local"
    exec(source, names)  # noqa: S102
    return names["function"]


def with_signature(function):
    """A wrapper whose `__signature__` overrides that of the function inside it."""
    wrapper = functools.wraps(lambda other: None)(lambda *args, **kwargs: None)
    wrapper.__signature__ = signature_of(function)
    return wrapper


FORMS = {
    "plain": lambda function: function,
    "wrapped": lambda function: functools.wraps(function)(lambda *args, **kwargs: None),
    "partial": functools.partial,
    "given": with_signature,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "parameters",
    [
        "",
        "a",
        "a: int, b: NotDefinedYet = None",
        "a=1, /, b=2, c=3",
        "a, b, /",
        "*a: int",
        "**a: 'str'",
        "a, *, b, c: float = 2, d",
        "a, /, b=1, *rest, c, d=(), **options",
    ],
)
def test_parameters_and_annotations_are_those_of_the_signature(parameters, form):
    function = FORMS[form](defined(parameters))
    signature = signature_of(function)
    expected = signature.parameters.items()
    kinds = {p.kind: name for name, p in expected}
    assert vars(parameters_of(function)) == {
        "names": tuple(name for name, p in expected if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)),
        "positional": sum(p.kind < p.VAR_POSITIONAL for _, p in expected),
        "defaults": {name: p.default for name, p in expected if p.default is not p.empty},
        "var_positional": kinds.get(Parameter.VAR_POSITIONAL),
        "var_keyword": kinds.get(Parameter.VAR_KEYWORD),
    }
    written = {name: p.annotation for name, p in expected if p.annotation is not p.empty} | {"return": int}
    assert repr(annotations_in(function)) == repr(written)
