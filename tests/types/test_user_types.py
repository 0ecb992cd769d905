import pickle

import numpy as np
import pytest
from probes import FAIL, PASS, assert_verdict, tagged, taking

from neuraltypes import AudioSignal, AxisKindAbstract, AxisType, ElementType, LogitsType, NeuralType
from neuraltypes import NeuralTypeComparisonResult as Result


class GraphAxis(AxisKindAbstract):
    Node = 0
    Edge = 1


class Tokens(ElementType):
    def __init__(self, vocabulary):
        self._vocabulary = vocabulary

    @property
    def type_parameters(self):
        return {"vocabulary": self._vocabulary}


class Pixel(ElementType):
    def __init__(self, *channels):
        self._channels = list(channels)

    @property
    def fields(self):
        return self._channels


class AtLeast(ElementType):
    """Its state shows in neither `type_parameters` nor `fields`."""

    def __init__(self, bits):
        self.bits = bits

    def compare(self, second):
        return Result.SAME if getattr(second, "bits", 0) >= self.bits else Result.INCOMPATIBLE


class SlottedAtLeast(AtLeast):
    __slots__ = ("bits",)


class Stereo(AudioSignal):
    """Adds a parameter the way that subclasses of NeMo's `AudioSignal` do."""

    def __init__(self, freq=None, layout="lr"):
        super().__init__(freq)
        self._params["layout"] = layout


class Audio(NeuralType):
    def __init__(self, rate):
        super().__init__(("B", "T"), AudioSignal(rate))


@pytest.mark.parametrize(
    ("port", "value", "verdict"),
    [
        (Tokens("bpe"), Tokens("bpe"), PASS),
        (Tokens("bpe"), Tokens("characters"), FAIL),
        (Tokens("bpe"), Tokens(None), PASS),
        (Tokens(["a", "b"]), Tokens(["a", "b"]), PASS),
        (Tokens(["a", "b"]), Tokens(["a", "c"]), FAIL),
        (Tokens({"a": [1]}), Tokens({"a": [2]}), FAIL),
        (Tokens(-1), Tokens(-2), FAIL),
        (Pixel("r", "g"), Pixel("r", "g"), PASS),
        (Pixel("r", "g"), Pixel("g", "r"), FAIL),
        (AtLeast(16), AtLeast(24), PASS),
        (AtLeast(16), AtLeast(8), FAIL),
        (AtLeast(16), LogitsType(), FAIL),
        (SlottedAtLeast(16), SlottedAtLeast(24), PASS),
        (SlottedAtLeast(16), SlottedAtLeast(8), FAIL),
        (AudioSignal(8000), Stereo(8000), PASS),
        (AudioSignal(16000), Stereo(8000), FAIL),
        (Stereo(8000, "lr"), Stereo(8000, "ms"), FAIL),
    ],
)
def test_user_elements_decide_the_verdict(port, value, verdict):
    assert_verdict(verdict, taking(NeuralType("B", port)), tagged(NeuralType("B", value)))


@pytest.mark.parametrize(
    ("axis", "verdict"), [(AxisType(GraphAxis.Node), PASS), (AxisType(GraphAxis.Edge), FAIL), ("B", FAIL)]
)
def test_user_axis_kinds_decide_the_verdict(axis, verdict):
    assert_verdict(verdict, taking(NeuralType((AxisType(GraphAxis.Node),))), tagged(NeuralType((axis,))))


@pytest.mark.parametrize("build", [lambda: Tokens("bpe"), lambda: Tokens(["a"]), lambda: AtLeast(8), Stereo])
def test_types_with_user_elements_are_values(build):
    first, second = NeuralType("B", build()), NeuralType("B", build())
    assert first == second == pickle.loads(pickle.dumps(first))
    assert hash(first) == hash(second)


def test_an_element_may_hold_an_array():
    class Normalized(ElementType):
        def __init__(self, mean):
            self.mean = mean

    port, tag = (NeuralType("B", Normalized(np.zeros(3))) for _ in range(2))
    assert_verdict(PASS, taking(port), tagged(tag))


def test_classes_of_one_name_in_two_modules_are_different_elements():
    first, second = (type("Embedding", (ElementType,), {"__module__": name}) for name in ("text", "audio"))
    assert_verdict(FAIL, taking(NeuralType("B", first())), tagged(NeuralType("B", second())))


def test_an_error_in_a_users_compare_reaches_the_caller():
    class Broken(ElementType):
        def compare(self, second):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        taking(NeuralType("B", Broken()))(tagged(NeuralType("B", LogitsType())))


@pytest.mark.parametrize(("rate", "verdict"), [(16000, PASS), (8000, FAIL)])
def test_a_subclass_of_neural_type_can_be_a_shorthand(rate, verdict):
    assert_verdict(verdict, taking(Audio(16000)), tagged(Audio(rate)))
