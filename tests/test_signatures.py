"""The quick readers of a plain function agree with `inspect`."""

import functools

import pytest

from neuraltypes.signatures import annotations_in, parameters_of, signature_of


def defined(parameters):
    names = {}
    source = f"def function({parameters}) -> int:\n    local = lambda: a\n    return local"
    exec(source, names)  # noqa: S102
    return names["function"]


FORMS = {
    "plain": lambda function: function,
    "wrapped": lambda function: functools.wraps(function)(lambda *args, **kwargs: None),
    "partial": functools.partial,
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
    assert list(parameters_of(function).items()) == [(name, (p.kind, p.default)) for name, p in expected]
    written = {name: p.annotation for name, p in expected if p.annotation is not p.empty} | {"return": int}
    assert repr(annotations_in(function)) == repr(written)
