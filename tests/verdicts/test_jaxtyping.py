"""jaxtyping's annotations, with jaxtyping and beartype as the oracle."""

import random
import sys
from types import ModuleType
from typing import Annotated, Any

import jaxtyping
import numpy as np
import pytest
import torch
from beartype import beartype
from jaxtyping import Float, Int, Shaped, jaxtyped
from probes import FAIL, PASS, annotated, assert_verdict, tag_of, tagged
from torch import Tensor, zeros

from neuraltypes import LogitsType, NeuralType, NeuralTypeError, typecheck

Vector = Float[Tensor, "n"]

DTYPE_CLASSES = [
    member
    for member in vars(jaxtyping).values()
    if isinstance(member, type) and issubclass(member, jaxtyping.AbstractDtype) and hasattr(member, "dtypes")
]
TORCH_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
NUMPY_DTYPES = [*"?bhilBHILefdgFDGUO", "datetime64[s]", ">f4"]
SINGLE_AXES = ["a", "b", "c", "a", "b", "#a", "#b", "_", "_x", "1", "2", "#2", "doc=a", "doc=2"]
VARIADIC_AXES = ["...", "*v", "*v", "*#v", "#*v", "*w", "*_"]
EXPRESSIONS = ["a+1", "a*b", "a//2", "2*b-a", "#a+b", "{k}", "a+{k}"]


def both_checkers(annotations):
    def function(x, y=None, z=None, k=2, result=None):
        return result

    function.__annotations__ = annotations
    return typecheck(function), jaxtyped(typechecker=beartype)(function)


def verdicts(checkers, **arguments):
    def verdict(checker, error):
        try:
            checker(**arguments)
        except error:
            return FAIL
        return PASS

    return verdict(checkers[0], NeuralTypeError), verdict(checkers[1], jaxtyping.TypeCheckError)


def random_axes(rng, choices):
    axes = rng.choices(choices, k=rng.randint(0, 2))
    if rng.random() < 0.6:
        axes.insert(rng.randint(0, len(axes)), rng.choice(VARIADIC_AXES))
    return axes


def nearly_fitting(rng, axes, sizes):
    """A shape that fits `axes`, with a slip now and then."""
    shape = []
    for axis in axes:
        name = axis.removeprefix("doc=").translate(str.maketrans("", "", "#{}")).removeprefix("*")
        if axis in VARIADIC_AXES:
            part = sizes.get(name, [3])[rng.randint(0, 2) if "#" in axis else 0 :]
        else:
            part = [rng.randint(0, 3) if name[0] == "_" else max(0, eval(name, dict(sizes)))]
        shape += [1 if "#" in axis and rng.random() < 0.4 else size for size in part]
    if rng.random() < 0.25:
        at = rng.randint(0, len(shape))
        shape[at : at + rng.randint(0, 1)] = [rng.randint(0, 3)] * rng.randint(0, 1)
    return shape


@pytest.mark.parametrize(("array", "make"), [(Tensor, zeros), (np.ndarray, np.zeros)], ids=["torch", "numpy"])
def test_random_shapes_get_jaxtypings_verdicts(array, make):
    rng = random.Random(array.__name__)
    seen = []
    for _ in range(80):
        declared = {name: random_axes(rng, SINGLE_AXES) for name in "xyz"}
        declared["return"] = random_axes(rng, SINGLE_AXES)
        if rng.random() < 0.5:
            declared["x"] += ["a", "b"]
            declared[rng.choice(["z", "return"])].append(rng.choice(EXPRESSIONS))
        checkers = both_checkers({name: Float[array, " ".join(axes)] for name, axes in declared.items()})
        for _ in range(8):
            sizes = {name: rng.randint(0, 3) for name in "abck"}
            sizes |= {name: rng.choices([1, 2, 3], k=rng.randint(0, 3)) for name in "vw"}
            shapes = [nearly_fitting(rng, axes, sizes) for axes in declared.values()]
            x, y, z, result = map(make, shapes)
            ours, theirs = verdicts(checkers, x=x, y=y, z=z, k=sizes["k"], result=result)
            assert ours == theirs, (declared, shapes, sizes["k"])
            seen.append(ours)
    assert 0.25 < sum(seen) / len(seen) < 0.75


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype_class", DTYPE_CLASSES, ids=lambda member: member.__name__)
def test_every_dtype_class_gets_jaxtypings_verdicts(dtype_class):
    values = [torch.empty(2, dtype=dtype) for dtype in TORCH_DTYPES]
    values += [np.empty(2, dtype=dtype) for dtype in NUMPY_DTYPES]
    for array in (Tensor, np.ndarray):
        annotation = dtype_class[array, "n"]
        consume = annotated(annotation)
        for value in values:
            assert_verdict(isinstance(value, annotation), consume, value)


def test_a_numpy_integer_goes_by_its_width_where_jaxtyping_goes_by_its_c_name():
    assert_verdict(PASS, annotated(jaxtyping.Int64[np.ndarray, "n"]), np.zeros(2, np.longlong))


def test_the_oracle_has_its_dtype_classes():
    assert {Float, Int, Shaped, jaxtyping.UInt8, jaxtyping.BFloat16, jaxtyping.Inexact} < set(DTYPE_CLASSES)


class Bytes(jaxtyping.AbstractDtype):
    dtypes = ("uint8", "int8")


@pytest.mark.parametrize(
    "annotation",
    [
        Vector,
        Vector | None,
        Vector | Int[Tensor, "n n"],
        Float[Tensor | np.ndarray, "n"],
        Float[torch.nn.Parameter, "n"],
        Float[Vector, "m"],
        Float[Tensor, ""] | float,
        Vector | str,
        Float[np.ndarray, ""],
        Bytes[Tensor, "..."],
        tuple[Vector, Vector],
        list[Vector],
        dict[str, Vector],
    ],
    ids=str,
)
def test_composed_annotations_get_jaxtypings_verdicts(annotation):
    checkers = both_checkers({"x": annotation})
    two, square = zeros(2), zeros(2, 2)
    for value in [
        *[two, square, zeros(()), square.long(), two.byte(), torch.nn.Parameter(two)],
        *[np.zeros(2), np.zeros(()), np.float32(1), None, 1.5, "text"],
        *[(two, two), (two, zeros(3)), [two, two], [two], [square], {"a": two}, {"a": square}],
    ]:
        ours, theirs = verdicts(checkers, x=value)
        assert ours == theirs, value


def test_every_element_of_a_list_is_checked():
    assert_verdict(FAIL, annotated(list[Vector]), [zeros(2)] * 500 + [zeros(3)])


def test_they_carry_no_kinds_and_set_no_tags():
    declared = Float[Tensor, "B T"]

    @typecheck
    def function(x: declared, copy) -> declared:
        return x.clone() if copy else x

    time_major = tagged(NeuralType("TB", LogitsType()))
    assert tag_of(function(time_major, copy=True)) is None
    assert tag_of(function(time_major, copy=False)) == NeuralType("TB", LogitsType())


@pytest.mark.filterwarnings("ignore::neuraltypes.NeuralTypeWarning")
def test_what_only_jaxtyping_can_check_stops_no_call(monkeypatch):
    for name in ["jax", "jax.tree_util"]:  # jaxtyping imports them, but writing the annotation uses neither.
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    for annotation in Float[Tensor, "?n"], Float[Tensor, "{y.count()}"], jaxtyping.PyTree[Vector]:
        function = annotated(annotation, Vector)
        assert_verdict(PASS, function, zeros(2), zeros(3))
        assert_verdict(FAIL, function, zeros(2), zeros(3, 3))


def test_an_annotation_of_jaxtyping_0_2_may_take_any_array():
    """That release has these attributes only, and keeps the class of dtypes in the name."""
    metaclass = type("_MetaAbstractArray", (type,), {"__module__": "jaxtyping._array_types"})
    fields = {"array_type": Any, "dtypes": ("float32", "float64"), "dim_str": "a b"}
    function = annotated(metaclass("Float[Any, 'a b']", (), fields))
    assert_verdict(PASS, function, np.zeros((2, 3)))
    assert_verdict(FAIL, function, torch.zeros(2))
    assert_verdict(FAIL, function, torch.zeros(2, 3, dtype=torch.int64))


def test_an_element_type_adds_a_meaning_to_the_shape_and_dtype():
    @typecheck
    def head(x: Float[Tensor, "b d"], y) -> Annotated[Float[Tensor, "b 3"], LogitsType]:
        return y

    assert_verdict(PASS, head, zeros(2, 5), zeros(2, 3))
    assert_verdict(FAIL, head, zeros(2, 5), zeros(4, 3))
    assert_verdict(FAIL, head, zeros(2, 5), zeros(2, 3, dtype=torch.long))

    @typecheck
    def logits() -> Annotated[Float[Tensor, "b 3"], LogitsType]:
        return zeros(2, 3)

    assert tag_of(logits()).elements_type == LogitsType()
