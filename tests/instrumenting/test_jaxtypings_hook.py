"""jaxtyping's own hook and decorator, with `typecheck` as their checker."""

import importlib
import sys

import jaxtyping
import pytest
from torch import zeros

from neuraltypes import NeuralTypeError


@pytest.fixture
def nets(write):
    if sys.version_info >= (3, 15) and jaxtyping.__version__ == "0.3.11":
        pytest.skip("this jaxtyping's import hook does not run on this Python")
    write("""
        def count(n: int) -> int: return n
        def pool(x: Float[Tensor, "*b t"], w: Float[Tensor, "t"], axis=-1) -> Float[Tensor, "*b"]:
            assert isinstance(torch.cat([x, x], -1), Float[Tensor, "*b 2*t"])
            assert not isinstance(x[None], Float[Tensor, "*b t"])
            return (x * w).sum(axis)
        @dataclasses.dataclass
        class Batch:
            x: Float[Tensor, "b"]
            y: Float[Tensor, "b"]
        class Net(nt.NeuralModule):
            input_types = output_types = {"x": nt.spec("b")}
            def helper(self, name): return name
    """)
    with jaxtyping.install_import_hook("lab", "neuraltypes.typecheck"):
        return importlib.import_module("lab.nets")


def test_correct_calls_pass_and_isinstance_sees_the_sizes(nets):
    assert nets.pool(zeros(2, 3), zeros(3)).shape == (2,)
    assert (nets.count(2), nets.Net().helper("a")) == (2, "a")
    nets.Batch(zeros(2), zeros(2))


@pytest.mark.parametrize(
    "call",
    [
        lambda nets: nets.pool(zeros(2, 3), zeros(1)),
        lambda nets: nets.pool(zeros(2, 3), zeros(3), 0),
        lambda nets: nets.Batch(zeros(2), zeros(3)),
    ],
)
def test_a_wrong_call_gets_jaxtypings_error_with_ours_behind_it(nets, call):
    with pytest.raises(jaxtyping.TypeCheckError) as caught:
        call(nets)
    error = caught.value
    while not isinstance(error, NeuralTypeError):
        error = error.__context__
    assert error.sizes
