import re

import pytest
import torch

from neuraltypes import AudioSignal, AxisKind, LogitsType, NeuralType, VoidType, spec


def test_spec_gives_a_neural_type():
    declared = spec("B T", AudioSignal(8000), dtype="float", optional=True)
    assert isinstance(declared, NeuralType)
    assert declared.elements_type.type_parameters == {"freq": 8000}
    assert declared.optional


def test_elements_are_an_instance_a_class_or_unknown():
    assert spec("B", LogitsType) is spec("B", LogitsType())
    assert isinstance(spec("B").elements_type, VoidType)


def test_spacing_does_not_matter():
    assert spec("  B   T\tD ") == spec("B T D")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("B", AxisKind.Batch),
        ("T", AxisKind.Time),
        ("D", AxisKind.Dimension),
        ("C", AxisKind.Channel),
        ("H", AxisKind.Height),
        ("W", AxisKind.Width),
        ("T_text", AxisKind.Time),
        ("D_model", AxisKind.Dimension),
        *[(name, AxisKind.Any) for name in ["b", "t", "N", "S", "V", "batch", "Tokens", "_", "3"]],
    ],
)
def test_only_the_capital_names_carry_a_kind(name, kind):
    assert spec(name).axes[0].kind is kind


@pytest.mark.parametrize(
    "shape",
    [
        "B, T",
        "... ...",
        "*a *b",
        "*a ...",
        "*3",
        "#_",
        "##a",
        "**a",
        "#...",
        "*a+b",
        "a+",
        "a//",
        "(a",
        "{self.width",
        "{}",
        "a$b",
        "a.b",
        "1.5",
        "-1",
        "{open(name)}",
    ],
)
def test_a_bad_shape_fails_at_once_and_is_quoted(shape):
    with pytest.raises(ValueError, match=re.escape(shape)):
        spec(shape)


def test_tree_dependent_axes_are_refused_by_name():
    with pytest.raises(ValueError, match=r"\?"):
        spec("?n")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: spec(("B", "T")), "shape"),
        (lambda: spec("B", "logits"), "[eE]lement"),
        (lambda: spec("B", torch.float32), "[eE]lement"),
        (lambda: spec("B", "float"), "write dtype='float'"),
        (lambda: spec("B", dtype="floaty"), "floaty"),
        (lambda: spec("B", dtype=3), "dtype"),
        (lambda: spec("B", dtype=()), "dtype"),
    ],
)
def test_a_bad_argument_fails_at_once(build, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        build()


def test_a_lookup_takes_text_as_a_key_but_cannot_build_a_huge_one():
    assert spec("{sizes['width']}").dims[0].formula.arguments == ("sizes",)
    with pytest.raises(ValueError, match="may hold only"):
        spec("{len('a'*99999999999)}")
