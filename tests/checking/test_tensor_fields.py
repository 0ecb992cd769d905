"""The C++ walk reads a tensor's fields directly, wherever that gives what torch's getters give."""

import sys
from typing import Annotated

import pytest
import torch
from probes import assert_verdict, returning, taking
from sigmoids import LOGITS, PROBS
from torch import Tensor, nn, zeros
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from neuraltypes import backend, extension, spec, typecheck
from neuraltypes.torch_internals.version_counters import READS_DIRECTLY

pytestmark = pytest.mark.skipif(
    backend() != "native" or "public_getters" in sys.modules, reason="tensors are not read directly here"
)


class Wrapper(Tensor):
    """Built as `DTensor` is. With a policy, it gives its sizes itself."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, policy=None):
        return cls._make_wrapper_subclass(cls, (2, 3), dispatch_sizes_strides_policy=policy)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return 2 if function is torch.ops.aten.dim.default else (4, 5)


def symbolic():
    return FakeTensorMode(shape_env=ShapeEnv()).from_tensor(zeros(4, 5), static_shapes=False)


def test_the_direct_reader_is_active():
    assert READS_DIRECTLY


@pytest.mark.parametrize(
    "tensor",
    [
        *(zeros([2, 1, 3, 1, 2, 1, 3, 2, 2][:rank]) for rank in range(10)),
        zeros(4, 5).T[1:],
        zeros(1).expand(2**40),
        zeros(0, 3),
        zeros(2, 3, 4, 5, 6, 7).resize_(3, 2),
        zeros(2, 3, device="meta"),
        nn.Parameter(zeros(3)),
        torch.inference_mode()(zeros)(2, 3),
        Wrapper(),
    ],
    ids=lambda tensor: f"{type(tensor).__name__}{list(tensor.shape)}",
)
def test_sizes_are_read_directly(tensor):
    assert extension.native.direct_sizes(tensor) == list(tensor.shape)


@pytest.mark.parametrize("make", [lambda: Wrapper("sizes"), symbolic, lambda: zeros(4, 5).to_sparse()])
def test_sizes_that_are_kept_elsewhere_go_through_the_getters(make):
    assert extension.native.direct_sizes(make()) is None


def test_a_subclass_that_gets_a_hook_later_is_no_longer_read_directly():
    cls = type("Later", (Wrapper,), {})
    assert extension.native.direct_sizes(cls()) == [2, 3]
    cls.shape = property(lambda self: (4, 5))
    assert extension.native.direct_sizes(cls()) is None


@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_subclass_that_is_marked_as_a_parameter_gets_no_tag_that_rejects(is_parameter):
    tensor = Wrapper()
    tensor._is_param = is_parameter
    assert isinstance(tensor, nn.Parameter) == is_parameter
    returning(tensor, {"y": PROBS})()
    assert_verdict(is_parameter, taking(LOGITS), tensor)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_no_dtype_is_taken_for_another():
    names = "bool uint8 int8 int16 int32 int64 uint16 half bfloat16 float double cfloat cdouble float8_e5m2"
    dtypes = [getattr(torch, name) for name in names.split()]
    for declared in dtypes:

        @typecheck
        def function(x: Annotated[Tensor, spec("n", dtype=declared)]): ...

        for dtype in (declared, *dtypes):
            assert_verdict(dtype is declared, function, torch.empty(2, dtype=dtype))
