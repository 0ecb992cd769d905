import copy
import gc
import pickle
import weakref

import cloudpickle
import pytest
import torch

from neuraltypes import (
    AudioSignal,
    AxisKind,
    AxisType,
    LogitsType,
    LogprobsType,
    MelSpectrogramType,
    NeuralPortNameMismatchError,
    NeuralPortNmTensorMismatchError,
    NeuralType,
    NeuralTypeError,
    SpectrogramType,
    VoidType,
    spec,
)
from neuraltypes import NeuralTypeComparisonResult as Result

BATCH, TIME = AxisType(AxisKind.Batch), AxisType(AxisKind.Time)

BUILDERS = [
    NeuralType,
    lambda: NeuralType(()),
    lambda: NeuralType(("B", "T")),
    lambda: NeuralType(("T", "B")),
    lambda: NeuralType(("B", "T"), optional=True),
    lambda: NeuralType(("B", "T"), LogitsType()),
    lambda: NeuralType(("B", "T"), AudioSignal()),
    lambda: NeuralType(("B", "T"), AudioSignal(8000)),
    lambda: NeuralType(("B", "T"), AudioSignal(16000)),
    lambda: NeuralType((BATCH, AxisType(AxisKind.Time, 3))),
    lambda: spec("B T"),
    lambda: spec("B T_text"),
    lambda: spec("B T", dtype="float"),
    lambda: spec("B T", dtype=(torch.float16, torch.float32)),
    lambda: spec("*batch #n n//2 {self.width}", LogitsType, optional=True),
]


def features(size):
    return NeuralType((BATCH, AxisType(AxisKind.Dimension, size)))


@pytest.mark.parametrize(
    "axes", [("B", "T"), ["B", "T"], "BT", tuple("BT"), ("batch", "time"), (BATCH, TIME)]
)
def test_axes_have_many_spellings(axes):
    assert NeuralType(axes).axes == (BATCH, TIME)


def test_the_default_type_says_nothing():
    anything = NeuralType()
    assert (anything.axes, type(anything.elements_type), anything.optional) == (None, VoidType, False)


def test_empty_axes_are_a_scalar_and_not_unknown():
    assert NeuralType(()).axes == ()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((("B",), LogitsType), "instance"),
        ((("B",), "logits"), "ElementType"),
        ((("B", "Q"),), "Q"),
        (((3,),), "AxisType"),
        (((BATCH, AxisType(AxisKind.Time, is_list=True)),), "list"),
    ],
)
def test_a_malformed_type_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        NeuralType(*arguments)


def test_types_are_equal_and_hash_by_value():
    for first in BUILDERS:
        for second in BUILDERS:
            assert (first() == second()) is (first is second)
            assert (first() != second()) is (first is not second)
    assert len({build() for build in BUILDERS * 2}) == len(BUILDERS)


@pytest.mark.parametrize("build", BUILDERS)
def test_types_are_interned(build):
    assert build() is build()


def test_every_spelling_of_a_type_is_one_object():
    assert (
        NeuralType(("B", "T"), AudioSignal(8000))
        is NeuralType(elements_type=AudioSignal(freq=8000), axes=["B", "T"], optional=False)
        is NeuralType("BT", AudioSignal(8000), False)
    )


@pytest.mark.parametrize("attribute", ["axes", "elements_type", "optional"])
def test_types_are_immutable(attribute):
    neural_type = NeuralType("B", LogitsType())
    with pytest.raises(AttributeError):
        setattr(neural_type, attribute, None)
    with pytest.raises(AttributeError):
        delattr(neural_type, attribute)


def test_a_type_does_not_follow_the_list_it_was_built_from():
    axes = ["B", "T"]
    before = NeuralType(axes)
    axes.append("D")
    assert (len(before.axes), len(NeuralType(axes).axes)) == (2, 3)


@pytest.mark.parametrize(
    "clone",
    [
        copy.copy,
        copy.deepcopy,
        lambda value: pickle.loads(pickle.dumps(value)),
        lambda value: pickle.loads(cloudpickle.dumps(value)),
    ],
    ids=["copy", "deepcopy", "pickle", "cloudpickle"],
)
def test_a_copy_is_the_interned_type(clone):
    for build in BUILDERS:
        assert clone(build()) is build()


def test_the_intern_table_does_not_grow_without_bound():
    types = [weakref.ref(NeuralType("BT", AudioSignal(rate))) for rate in range(10_000)]
    gc.collect()
    assert sum(built() is not None for built in types) < 7000
    assert NeuralType("BT", AudioSignal(5)) is NeuralType("BT", AudioSignal(5))


@pytest.mark.parametrize(
    ("port", "value", "result"),
    [
        (NeuralType("BT", LogitsType()), NeuralType("BT", LogitsType(), optional=True), Result.SAME),
        (NeuralType("BC"), NeuralType(("N", "D")), Result.SAME),
        (NeuralType(("B", "T_text")), NeuralType(("B", "T_audio")), Result.SAME),
        (NeuralType("BT", SpectrogramType()), NeuralType("BT", MelSpectrogramType()), Result.GREATER),
        (NeuralType("BT", MelSpectrogramType()), NeuralType("BT", SpectrogramType()), Result.LESS),
        (NeuralType("BT", LogitsType()), NeuralType("BT", LogprobsType()), Result.INCOMPATIBLE),
        (NeuralType("BT", LogitsType()), NeuralType("TB", LogitsType()), Result.TRANSPOSE_SAME),
        (NeuralType("BT", LogitsType()), NeuralType("TB", LogprobsType()), Result.INCOMPATIBLE),
        (NeuralType("BT"), NeuralType("BD"), Result.INCOMPATIBLE),
        (NeuralType("BT"), NeuralType("BTD"), Result.INCOMPATIBLE),
        (
            NeuralType("BT", AudioSignal(16000)),
            NeuralType("BT", AudioSignal(8000)),
            Result.SAME_TYPE_INCOMPATIBLE_PARAMS,
        ),
        (features(80), features(64), Result.DIM_INCOMPATIBLE),
        (features(80), features(None), Result.DIM_INCOMPATIBLE),
        (features(None), features(64), Result.SAME),
        (NeuralType((AxisType(AxisKind.Batch, is_list=True), TIME)), NeuralType("BT"), Result.TRANSPOSE_SAME),
        (NeuralType(), NeuralType("BT", LogitsType()), Result.SAME),
        (NeuralType("BT"), NeuralType("BT", LogitsType()), Result.SAME),
        (NeuralType("BT", LogitsType()), NeuralType("BT"), Result.INCOMPATIBLE),
        (NeuralType("BT", LogitsType()), NeuralType(None, LogitsType()), Result.INCOMPATIBLE),
        (NeuralType(None, LogitsType()), NeuralType(None, LogitsType()), Result.SAME),
        (NeuralType(None, LogitsType()), NeuralType("BT", LogitsType()), Result.INCOMPATIBLE),
        (NeuralType(("B", "any")), NeuralType("BD"), Result.SAME),
        (NeuralType(("B", "T", "any")), NeuralType("DHW"), Result.INCOMPATIBLE),
    ],
    ids=repr,
)
def test_types_compare(port, value, result):
    assert port.compare(value) is result


def test_comparison_results_have_nemos_names_and_values():
    assert [(result.value, result.name) for result in Result] == [
        (0, "SAME"),
        (1, "LESS"),
        (2, "GREATER"),
        (3, "DIM_INCOMPATIBLE"),
        (4, "TRANSPOSE_SAME"),
        (5, "CONTAINER_SIZE_MISMATCH"),
        (6, "INCOMPATIBLE"),
        (7, "SAME_TYPE_INCOMPATIBLE_PARAMS"),
        (8, "UNCHECKED"),
    ]


def test_compare_and_raise_error_names_the_port():
    port = NeuralType("BT", SpectrogramType())
    port.compare_and_raise_error("Encoder", "features", NeuralType("BT", MelSpectrogramType()))
    with pytest.raises(NeuralPortNmTensorMismatchError, match="features"):
        port.compare_and_raise_error("Encoder", "features", NeuralType("BT", LogitsType()))


@pytest.mark.parametrize("error", [NeuralPortNameMismatchError, NeuralPortNmTensorMismatchError])
def test_nemos_exceptions_are_type_errors(error):
    assert issubclass(error, NeuralTypeError)
    assert issubclass(error, TypeError)
