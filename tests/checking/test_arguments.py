"""How arguments find their ports."""

import pytest
from probes import FAIL, PASS, assert_verdict, rejection
from torch import nn, zeros

from neuraltypes import NeuralModule, NeuralType, NeuralTypeError, spec, typecheck

VECTOR, MATRIX = NeuralType("B"), NeuralType("BT")
OPTIONAL = NeuralType("B", optional=True)
vector, matrix = zeros(2), zeros(2, 3)


@typecheck(input_types={"mask": OPTIONAL, "n": VECTOR, "x": MATRIX})
def named(x, n, mask=None):
    return x, n, mask


@typecheck(input_types={"x": MATRIX, "n": VECTOR, "mask": OPTIONAL})
def keywords(**kwargs):
    return kwargs


@typecheck(input_types={"x": MATRIX, "n": VECTOR, "mask": OPTIONAL})
def forwarding(*args, **kwargs):
    return args, kwargs


@pytest.mark.parametrize(
    ("args", "kwargs", "verdict"),
    [
        ((matrix, vector), {}, PASS),
        ((matrix,), {"n": vector}, PASS),
        ((), {"n": vector, "x": matrix}, PASS),
        ((matrix, vector, vector), {}, PASS),
        ((matrix, vector, None), {}, PASS),
        ((vector, matrix), {}, FAIL),
        ((matrix,), {"n": matrix}, FAIL),
        ((matrix, vector, matrix), {}, FAIL),
        ((matrix, vector), {"mask": matrix}, FAIL),
    ],
)
@pytest.mark.parametrize("function", [named, forwarding])
def test_positional_and_keyword_arguments_are_checked_alike(function, args, kwargs, verdict):
    assert_verdict(verdict, function, *args, **kwargs)


def test_every_kind_of_parameter_is_bound():
    @typecheck(input_types={"a": VECTOR, "b": VECTOR, "c": VECTOR, "d": VECTOR})
    def function(a, /, b, *, c, **rest):
        return None

    for bad in "abcd":
        values = dict.fromkeys("abcd", vector) | {bad: matrix}
        assert rejection(function, values.pop("a"), **values).port == bad


def test_a_module_is_checked_inside_sequential():
    class Double(NeuralModule):
        @typecheck(input_types={"x": MATRIX})
        def forward(self, x):
            return x * 2

    chain = nn.Sequential(Double(), Double())
    assert_verdict(PASS, chain, matrix)
    assert_verdict(FAIL, chain, vector)


@pytest.mark.parametrize(
    "name", ["input_types", "ignore_collections", "args", "kwargs", "function", "result", "plan", "type", "_"]
)
def test_a_parameter_may_have_any_name(name):
    function = eval(f"lambda {name}: {name} + 1")
    checked = typecheck(input_types={name: VECTOR}, output_types={"y": VECTOR})(function)
    assert checked(**{name: vector}).tolist() == [1, 1]
    assert rejection(checked, **{name: matrix}).port == name


def test_an_optional_port_does_not_hide_a_missing_one():
    assert_verdict(PASS, keywords, x=matrix, n=vector)
    error = rejection(keywords, x=matrix, mask=vector)
    assert error.port == "n"
    assert "'n'" in str(error)


def test_a_mandatory_port_may_be_left_to_its_default():
    @typecheck(input_types={"x": MATRIX, "n": VECTOR})
    def function(x, n=None):
        return n

    assert function(matrix) is None


def test_a_default_is_not_checked():
    @typecheck(input_types={"x": MATRIX})
    def function(x=vector):
        return x

    assert function() is vector
    assert function(vector) is vector
    assert_verdict(FAIL, function, vector.clone())


def test_an_argument_with_no_port_is_rejected_when_it_is_given():
    @typecheck(input_types={"x": MATRIX})
    def function(x, scale=1):
        return None

    assert_verdict(PASS, function, matrix)
    assert rejection(function, matrix, scale=2).port == "scale"
    assert rejection(function, matrix, 2).port == "scale"
    assert rejection(keywords, x=matrix, n=vector, scale=2).port == "scale"


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((matrix,), {}, "named.. missing 1 required positional argument: 'n'"),
        ((matrix, vector), {"scale": 2}, "named.. got an unexpected keyword argument 'scale'"),
        ((matrix, vector), {"x": matrix}, "named.. got multiple values for argument 'x'"),
    ],
)
def test_a_call_that_python_refuses_gets_pythons_error(args, kwargs, message):
    with pytest.raises(TypeError, match=message) as caught:
        named(*args, **kwargs)
    assert not isinstance(caught.value, NeuralTypeError)


def test_the_function_receives_what_was_passed():
    assert keywords(n=vector, x=matrix) == {"n": vector, "x": matrix}
    assert list(keywords(n=vector, x=matrix)) == ["n", "x"]
    assert forwarding(matrix, n=vector) == ((matrix,), {"n": vector})


def test_there_is_no_limit_on_ports():
    names = [f"x{index}" for index in range(300)]
    checked = typecheck(input_types=dict.fromkeys(names, VECTOR))(eval(f"lambda {', '.join(names)}: None"))
    assert_verdict(PASS, checked, *[vector] * 300)
    assert rejection(checked, *[vector] * 299, matrix).port == "x299"


def test_defaults_that_are_replaced_later_apply_to_every_call():
    @typecheck(input_types={"x": spec("3")})
    def by_position(x, scale=1):
        return scale

    @typecheck(input_types={"x": spec("3")})
    def by_keyword(x, *, scale=1):
        return scale

    by_position.__defaults__, by_keyword.__kwdefaults__ = (2,), {"scale": 2}
    for function in (by_position, by_keyword):
        assert [function(zeros(3)) for _ in range(3)] == [2, 2, 2]
        assert_verdict(FAIL, function, zeros(4))
