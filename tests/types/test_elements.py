import pickle

import pytest

import neuraltypes
from neuraltypes import (
    AudioSignal,
    ElementType,
    LogitsType,
    LogprobsType,
    MelSpectrogramType,
    NeuralType,
    SpectrogramType,
    VideoSignal,
    VoidType,
)
from neuraltypes import NeuralTypeComparisonResult as Result

CHILDREN = {
    "ElementType": (
        "AudioSignal BoolType ChannelType FloatType ImageValue Index IntType LabelsType LengthsType"
        " LogDeterminantType LogitsType LogprobsType LossType NormalDistributionLogVarianceType"
        " NormalDistributionMeanType NormalDistributionSamplesType ProbsType SequenceToSequenceAlignmentType"
        " StringType Target TokenDurationType TokenLogDurationType VideoSignal VoidType"
    ),
    "ChannelType": "EmbeddedTextType EncodedRepresentation SpectrogramType",
    "EncodedRepresentation": "AcousticEncodedRepresentation",
    "SpectrogramType": "MelSpectrogramType MFCCSpectrogramType",
    "LabelsType": "HypothesisType PredictionsType",
    "PredictionsType": "CategoricalValuesType MaskType RegressionValuesType",
    "Target": "ClassificationTarget",
    "ImageValue": "ImageFeatureValue NormalizedImageValue",
    "StringType": "StringLabel",
    "IntType": "Length TokenIndex",
}
PARENT = {child: parent for parent, children in CHILDREN.items() for child in children.split()}


class Speech(AudioSignal):
    pass


class Pixel(ElementType):
    def __init__(self, channels):
        self.channels = channels

    @property
    def fields(self):
        return self.channels


def ancestors(name):
    return {name} | ancestors(PARENT[name]) if name in PARENT else {name}


def test_the_hierarchy_is_nemos():
    classes = {name: getattr(neuraltypes, name) for name in ["ElementType", *PARENT]}
    found = {name: {base for base in classes if issubclass(classes[name], classes[base])} for name in PARENT}
    assert found == {name: ancestors(name) for name in PARENT}


def test_every_element_type_is_a_distinct_picklable_value():
    types = [NeuralType("B", getattr(neuraltypes, name)()) for name in PARENT]
    assert len(set(types)) == len(PARENT)
    assert pickle.loads(pickle.dumps(types)) == types


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (LogitsType(), LogitsType(), Result.SAME),
        (LogitsType(), LogprobsType(), Result.INCOMPATIBLE),
        (SpectrogramType(), MelSpectrogramType(), Result.GREATER),
        (MelSpectrogramType(), SpectrogramType(), Result.LESS),
        (ElementType(), LogitsType(), Result.GREATER),
        (VoidType(), LogitsType(), Result.SAME),
        (LogitsType(), VoidType(), Result.INCOMPATIBLE),
        (AudioSignal(16000), AudioSignal(freq=16000), Result.SAME),
        (AudioSignal(16000), AudioSignal(8000), Result.SAME_TYPE_INCOMPATIBLE_PARAMS),
        (AudioSignal(16000), AudioSignal(), Result.SAME),
        (AudioSignal(), AudioSignal(8000), Result.SAME),
        (AudioSignal(16000), Speech(16000), Result.GREATER),
        (AudioSignal(), Speech(8000), Result.GREATER),
        (AudioSignal(16000), Speech(8000), Result.SAME_TYPE_INCOMPATIBLE_PARAMS),
        (VideoSignal(fps=25), VideoSignal(30), Result.SAME_TYPE_INCOMPATIBLE_PARAMS),
        (Pixel(("r", "g", "b")), Pixel(("r", "g", "b")), Result.SAME),
        (Pixel(("r", "g", "b")), Pixel(("b", "g", "r")), Result.INCOMPATIBLE),
    ],
)
def test_elements_compare(first, second, result):
    assert first.compare(second) is result


@pytest.mark.parametrize(
    ("element", "parameters"),
    [
        (LogitsType(), {}),
        (AudioSignal(), {"freq": None}),
        (AudioSignal(8000), {"freq": 8000}),
        (VideoSignal(25), {"fps": 25}),
    ],
)
def test_parameters_have_nemos_names(element, parameters):
    assert dict(element.type_parameters) == parameters
    assert element.fields is None
