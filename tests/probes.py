"""Small checked functions and tagged tensors, from which the tests build their tables."""

import pytest
import torch

from neuraltypes import NeuralTypeError, typecheck

PASS, FAIL = True, False


def tagged(neural_type, *shape):
    """A tensor that carries `neural_type`. Each axis has size 2 unless a shape is given."""
    tensor = torch.zeros(shape or [2] * len(neural_type.axes))
    tensor.neural_type = neural_type
    return tensor


def tag_of(value):
    return getattr(value, "neural_type", None)


def taking(declared, **options):
    """A function of one port, `x`, declared in a dict."""

    @typecheck(input_types={"x": declared}, **options)
    def consume(x):
        return None

    return consume


def returning(value, ports, **options):
    """A function of no arguments that returns `value` through the output `ports`."""

    @typecheck(output_types=ports, **options)
    def produce():
        return value

    return produce


def annotated(*annotations):
    """A function whose parameters `x`, `y` and `z` have the given annotations, as far as they go."""

    def consume(x, y=None, z=None):
        return None

    consume.__annotations__ = dict(zip("xyz", annotations, strict=False))
    return typecheck(consume)


def rejection(function, /, *args, **kwargs):
    """The `NeuralTypeError` that the call must raise."""
    with pytest.raises(NeuralTypeError) as caught:
        function(*args, **kwargs)
    return caught.value


def assert_verdict(verdict, function, /, *args, **kwargs):
    """The call passes or fails as stated, both when its plan is new and when it is remembered."""
    for _ in range(2):
        if verdict is PASS:
            function(*args, **kwargs)
        else:
            rejection(function, *args, **kwargs)
