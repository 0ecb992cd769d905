"""What `example_inputs` makes of a declaration, before any model has a say."""

import collections
import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Optional, TypedDict

import numpy as np
import pytest
import torch
from graph.typed_models import T
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxtyping import Bool, Complex, Float, Int, UInt8
from probes import annotated
from torch import Tensor

import neuraltypes as nt
from neuraltypes import AxisKind, AxisType, NeuralType, NeuralTypeError, example_inputs, spec, typecheck


def made_for(sizes=None, options=None, **ports):
    """The examples for a function with these ports, which has accepted them."""
    function = typecheck(input_types=ports)(lambda **inputs: None)
    inputs = example_inputs(function, sizes, **options or {})
    function(**inputs)
    return inputs


class Pair(NamedTuple):
    left: T("B D")
    right: T("B D")
    weight: float
    label: str = "default"


class Batch(TypedDict):
    audio: T("B T")
    audio_len: T("B", nt.LengthsType)
    source: str


@typecheck
@dataclasses.dataclass(frozen=True)
class Sample:
    image: T("B 3 H W")
    names: list[str]
    pair: Pair
    extra: T("B") = None
    derived: T("B") = dataclasses.field(init=False, default=None)


@dataclasses.dataclass
class Tree:
    value: T("D")
    children: list["Tree"]
    parent: Optional["Tree"] = None


@pytest.mark.parametrize(
    "annotation",
    [
        T(""),
        T("B T D", dtype=torch.float16),
        T("*batch #T doc=4 _ 2*T T//4"),
        T("... D"),
        T("T T-100 T/7 T**2"),
        T("A Z A-Z-1"),
        Float[Tensor, "b t d"],
        Int[Tensor, "*b 3"],
        Bool[Tensor, "b t"],
        Complex[Tensor, "n"],
        UInt8[np.ndarray, "h w 3"],
        Float[torch.nn.Parameter, "d"],
        list[T("B D")],
        list[list[T("_ D")]],
        tuple[T("B"), ...],
        tuple[T("B"), int, T("B D")],
        Sequence[T("B")],
        collections.deque[T("B")],
        dict[str, T("B")],
        Mapping[str, list[T("B")]],
        T("B") | None,
        int | T("B") | list[T("B")],
        Pair,
        Batch,
        Sample,
        Tree,
    ],
    ids=str,
)
def test_examples_pass_the_check_in_every_spelling(annotation):
    function = annotated(annotation)
    inputs = example_inputs(function)
    assert list(inputs) == ["x"] and inputs["x"] is not None and not isinstance(inputs["x"], int)
    function(**inputs)


AXES = st.sampled_from(["B", "T", "D", "n", "#n", "#T", "_", "1", "3", "16", "2*D", "T//4", "n+D"])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(AXES, max_size=3), min_size=1, max_size=4))
def test_free_sizes_are_distinct_and_at_least_two(ports):
    inputs = made_for(
        all=spec("B T D n"), **{f"p{at}": spec(" ".join(axes)) for at, axes in enumerate(ports)}
    )
    fixed = {int(axis) for axes in ports for axis in axes if axis.isdigit()}
    free = set(inputs["all"].shape)
    assert len(free) == 4 and min(free) >= 2 and not free & fixed


def test_labels_of_nemo_share_a_size_and_fixed_axes_keep_theirs():
    inputs = made_for(
        x=NeuralType(("B", AxisType(AxisKind.Dimension, 80), "T", "S")), y=[[NeuralType(("B", "T", "any"))]]
    )
    batch, width, time, one = inputs["x"].shape
    assert (width, one) == (80, 1)
    assert inputs["y"][1][1].shape[:2] == (batch, time)
    assert len({*inputs["y"][0][0].shape}) == 3


def test_the_items_of_a_ragged_list_differ_unless_their_size_is_given():
    first, second = made_for(x=[spec("_ D")])["x"]
    assert first.shape[0] != second.shape[0] and first.shape[1] == second.shape[1]
    assert [len(item) for item in made_for({"_0": 9}, x=[spec("_ D")])["x"]] == [9, 9]


@pytest.mark.parametrize(
    ("declared", "sizes", "shape"),
    [
        (spec("B T 2*T"), {"B": 1, "T": 7}, (1, 7, 14)),
        (spec("5 batch"), {"B": 9}, (5, 9)),
        (spec("rows 5"), {"B": 9}, (9, 5)),
        (spec("_ 5"), {"B": 0}, (0, 5)),
        (spec("*lead 5"), {"lead": (2, 3)}, (2, 3, 5)),
        (spec("... 5"), {"B": np.int64(9)}, (9, 5)),
        (NeuralType(("T", "N", "C")), {"time": 7, "B": 9, "C": 2}, (7, 9, 2)),
        (NeuralType(("B", "T", "T")), {"B": 2, "T": 7, "x.shape[2]": 5}, (2, 7, 5)),
    ],
)
def test_sizes_can_be_given(declared, sizes, shape):
    assert made_for(sizes, x=declared)["x"].shape == shape


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"Q": 3}, "no free size called 'Q'. Its free sizes are: B, T"),
        ({"T": -1}, "whole number"),
        ({"T": 2.0}, "whole number"),
        ({"T": (2, 3)}, "whole number"),
        ({"T": 2}, "the axis T-4 has no size with T=2"),
    ],
)
def test_bad_sizes_are_refused(sizes, message):
    with pytest.raises(ValueError, match=message):
        made_for(sizes, x=spec("B T T-4"))


def test_lookups_see_the_instance_and_the_other_arguments():
    class Holder:
        width = 11

        @typecheck
        def run(self, x: T("{self.width} {n} {k}"), y: T("{len(x)+1}"), n, scale: float, k=5): ...

    inputs = example_inputs(Holder().run, {"n": 7})
    assert (inputs["x"].shape, inputs["y"].shape, inputs["n"], inputs["scale"]) == ((11, 7, 5), (12,), 7, 1.0)


@pytest.mark.parametrize("batch", [2, 3, 50])
@pytest.mark.parametrize(
    ("x", "n"),
    [
        (NeuralType(("B", "D", "T")), NeuralType(("B",), nt.LengthsType())),
        (spec("B D T"), spec("B", nt.Length, dtype=torch.int32)),
        (spec("batch dim seq"), spec("batch", nt.LengthsType)),
    ],
)
def test_one_length_is_full_and_the_others_are_shorter(x, n, batch):
    inputs = made_for({"B": batch}, x=x, n=n)
    full, *others = inputs["n"].tolist()
    assert not inputs["n"].is_floating_point() and full == inputs["x"].shape[2]
    assert all(0 < length < full for length in others)


@pytest.mark.parametrize(
    "names",
    [
        ("audio", "text", "audio_len", "text_len"),
        ("log_probs", "targets", "input_lengths", "target_lengths"),
        ("x", "y", "n", "m"),
    ],
)
def test_lengths_belong_to_their_own_sequence(names):
    types = spec("B T D"), spec("B T_text"), spec("B", nt.LengthsType), spec("B", nt.LengthsType)
    inputs = made_for({"T": 50, "T_text": 9}, **dict(zip(names, types, strict=True)))
    assert [inputs[name].max() for name in names[2:]] == [50, 9]


def test_masks_are_boolean_and_agree_with_the_lengths():
    inputs = made_for(
        n=spec("B", nt.LengthsType),
        valid=spec("T B", nt.MaskType),
        key_padding_mask=spec("B T"),
        square=spec("T T", nt.MaskType),
    )
    assert {inputs[name].dtype for name in ("valid", "key_padding_mask", "square")} == {torch.bool}
    assert torch.equal(inputs["valid"].sum(0), inputs["n"])
    assert torch.equal(inputs["key_padding_mask"], ~inputs["valid"].T)
    assert inputs["square"].any(1).all() and not inputs["square"].all()


@pytest.mark.parametrize("meaning", [nt.LabelsType, nt.TokenIndex, nt.Index, nt.ClassificationTarget])
def test_labels_and_indices_are_small_integers(meaning):
    values = made_for(x=NeuralType(("B",), meaning()))["x"]
    assert values.dtype is torch.int64 and set(values.tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("shape", "axis"), [("B T V", 2), ("B V T", 1), ("B C H W", 1), ("V B", 0), ("B T", 1)]
)
def test_probabilities_are_normalised_over_the_classes(shape, axis):
    inputs = made_for(p=spec(shape, nt.ProbsType), logp=spec(shape, nt.LogprobsType))
    for total in (inputs["p"].sum(axis), inputs["logp"].exp().sum(axis)):
        torch.testing.assert_close(total, torch.ones_like(total))


@pytest.mark.parametrize(
    ("name", "declared", "dtype"),
    [
        ("x", spec("B", nt.RegressionValuesType), torch.float32),
        ("x", spec("B", nt.LabelsType, dtype="float"), torch.float32),
        ("x", spec("B", nt.MaskType, dtype=torch.uint8), torch.uint8),
        ("x", spec("B", nt.LengthsType, dtype="float"), torch.float32),
        ("input_ids", spec("B T"), torch.int64),
        ("tokens", spec("B T D"), torch.float32),
        ("lengths", spec("B", nt.LogitsType), torch.float32),
    ],
)
def test_the_dtype_is_the_declared_one_or_else_suits_the_meaning_or_the_name(name, declared, dtype):
    assert made_for(**{name: declared})[name].dtype is dtype


def test_text_is_a_string():
    assert isinstance(made_for(x=NeuralType((), nt.StringLabel()))["x"], str)


class Angle(nt.ElementType):
    def example(self, shape, generator):
        return torch.rand(shape, generator=generator) + 100


class Misshapen(nt.ElementType):
    def example(self, shape, generator):
        return torch.zeros(())


def test_an_element_type_can_supply_its_own_values():
    values = made_for(x=spec("B T", Angle, dtype=torch.float64))["x"]
    assert values.dtype is torch.float64 and values.min() >= 100
    with pytest.raises(NeuralTypeError, match=r"example_inputs.*input 'x' has 0 axes, not 2"):
        made_for(x=spec("B T", Misshapen))


def test_the_meta_device_allocates_nothing():
    terabytes = {"B": 10**6, "T": 10**6}
    ports = {"x": spec("B T", Angle), "n": spec("B", nt.LengthsType), "m": spec("B T", nt.MaskType)}
    inputs = made_for(terabytes, {"device": "meta"}, **ports)
    assert [(value.is_meta, value.dtype) for value in inputs.values()] == [
        (True, torch.float32),
        (True, torch.int64),
        (True, torch.bool),
    ]


def test_the_seed_decides_the_values_and_no_other_generator_moves():
    before = torch.get_rng_state(), random.getstate()
    first, again, other = (made_for(None, {"seed": seed}, x=spec("B D"))["x"] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def test_optional_ports_are_left_out_if_they_can_be():
    row, maybe = NeuralType(("B",)), NeuralType(("B",), optional=True)

    @typecheck(input_types={"a": row, "b": maybe, "c": row, "d": maybe})
    def some(a, b, c=None, d=None): ...

    @typecheck(input_types=dict.fromkeys(["signal", "signal_length", "features"], maybe))
    def alternatives(signal=None, signal_length=None, features=None): ...

    assert list(example_inputs(some)) == ["a", "b", "c"]
    assert list(example_inputs(alternatives)) == ["signal", "signal_length"]


def test_mandatory_arguments_that_are_no_tensors_get_plain_values():
    def run(x: T("B"), mode: Literal["sum", "mean"], kind: AxisKind, limit: int | None, flag: bool): ...

    assert list(example_inputs(run).values())[1:] == ["sum", AxisKind.Batch, None, False]


def undeclared(x): ...
def unknown(x: T("B"), tokenizer): ...
def starred(*xs: T("B")): ...
def positional(x: T("B"), /): ...


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (undeclared, ValueError, "undeclared declares no inputs"),
        (unknown, ValueError, "needs 'tokenizer'"),
        (starred, ValueError, "by name"),
        (positional, ValueError, "by name"),
        (torch.nn.Linear, TypeError, "expected a module"),
    ],
)
def test_what_cannot_be_made_is_explained(function, error, message):
    with pytest.raises(error, match=message):
        example_inputs(function)
