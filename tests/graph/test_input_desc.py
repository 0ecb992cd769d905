import copy
import pickle

import pytest
import torch
from probes import FAIL, PASS, assert_verdict, taking

import neuraltypes as nt
from neuraltypes import AxisKind, AxisType, InputDesc, NeuralType, spec

IMAGE = InputDesc(torch.float32, (None, 3, None), "image")


def test_a_desc_is_an_immutable_value():
    same = InputDesc(type=torch.float32, shape=[None, 3, None], name="image")
    assert {IMAGE, same, copy.deepcopy(IMAGE), pickle.loads(pickle.dumps(IMAGE))} == {IMAGE}
    assert InputDesc(torch.float64, IMAGE.shape, "image") != IMAGE
    with pytest.raises(AttributeError):
        IMAGE.name = "other"


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        *(({"name": name}, ValueError) for name in ("a:0", "a/b", "a b", "a\tb", "")),
        *(({"shape": shape}, ValueError) for shape in ((-1, 3), (2.0,), ("B",), 3, (True,))),
        ({"name": 3}, TypeError),
        ({"type": "float32"}, TypeError),
    ],
)
def test_bad_descs_are_refused(changes, error):
    with pytest.raises(error):
        InputDesc(**{"type": torch.float32, "shape": (3,), "name": "x"} | changes)


def test_a_placeholder_is_a_meta_tensor_that_is_new_unless_reused():
    placeholder = IMAGE.build_placeholder()
    assert (placeholder.is_meta, placeholder.dtype, placeholder.shape) == (True, torch.float32, (2, 3, 4))
    assert placeholder is not IMAGE.build_placeholder()
    assert IMAGE.build_placeholder_reuse() is IMAGE.build_placeholder_reuse()


@pytest.mark.parametrize("desc", [IMAGE, InputDesc(torch.bool, (), "x"), InputDesc(torch.int32, None, "x")])
def test_a_desc_comes_back_from_its_type_and_from_its_placeholder(desc):
    assert InputDesc.from_neural_type(desc.to_neural_type(), desc.name) == desc
    assert InputDesc.from_tensor(desc.build_placeholder(), desc.name) == desc


def test_a_tensor_is_described_with_the_chosen_axes_free():
    assert InputDesc.from_tensor(torch.zeros(5, 3, 7), "image").shape == (5, 3, 7)
    assert InputDesc.from_tensor(torch.zeros(5, 3, 7), "image", free=(0, -1)) == IMAGE


@pytest.mark.parametrize(
    ("neural_type", "dtype", "shape"),
    [
        (NeuralType(("B", AxisType(AxisKind.Dimension, 80))), torch.float32, (None, 80)),
        (NeuralType(("B",), nt.LengthsType()), torch.int64, (None,)),
        (spec("B 2*B #4 4", dtype=torch.float16), torch.float16, (None, None, None, 4)),
        (spec("... 4", nt.MaskType), torch.bool, None),
    ],
)
def test_a_type_is_described(neural_type, dtype, shape):
    assert InputDesc.from_neural_type(neural_type, "x") == InputDesc(dtype, shape, "x")


@pytest.mark.parametrize(
    ("tensor", "verdict"),
    [(torch.zeros(1, 3, 9), PASS), (torch.zeros(1, 4, 9), FAIL), (torch.zeros(1, 3, 9).double(), FAIL)],
)
def test_its_type_checks_shape_and_dtype(tensor, verdict):
    assert_verdict(verdict, taking(IMAGE.to_neural_type()), tensor)
