"""What the elements of a tensor mean. The names and their hierarchy are NeMo's."""

from typing import Any

from neuraltypes.types.comparison import NeuralTypeComparisonResult as Result
from neuraltypes.types.comparison import same_class, same_value
from neuraltypes.types.interning import Interned


class ElementType(Interned):
    """The meaning of a tensor's elements. A port accepts its own element type and any subclass of it.

    Subclass it for a meaning of your own. An instance is frozen when its `__init__` returns.

    Examples:
        >>> from neuraltypes import ElementType
        >>> class Boxes(ElementType): ...
        >>> class Corners(Boxes): ...
        >>> Boxes().compare(Corners()).name
        'GREATER'
    """

    @property
    def type_parameters(self) -> dict[str, Any]:
        """Values that two types must agree on, such as a sample rate. `None` agrees with anything."""
        return dict(getattr(self, "_params", {}))

    @property
    def fields(self) -> tuple[Any, ...] | None:
        """The names of the parts of a compound element. Two types of one class must have the same."""
        return None

    def compare(self, second: ElementType) -> Result:
        """Return how this type relates to `second`."""
        ours, theirs = type(self), type(second)
        if not _derives(theirs, ours):
            return Result.LESS if _derives(ours, theirs) else Result.INCOMPATIBLE
        if conflicting_parameters(self, second):
            return Result.SAME_TYPE_INCOMPATIBLE_PARAMS
        if not same_class(ours, theirs):
            return Result.GREATER
        if self.type_parameters.keys() != second.type_parameters.keys():
            return Result.SAME_TYPE_INCOMPATIBLE_PARAMS
        return Result.SAME if self.fields == second.fields else Result.INCOMPATIBLE

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in self.type_parameters.items() if value is not None]
        return type(self).__name__ + (f"({', '.join(given)})" if given else "")


def _derives(cls: type, base: type) -> bool:
    return issubclass(cls, base) or any(same_class(each, base) for each in cls.__mro__)


def conflicting_parameters(first: ElementType, second: ElementType) -> list[str]:
    """Return the parameters that both types set, to different values."""
    theirs = second.type_parameters
    return [
        name
        for name, value in first.type_parameters.items()
        if value is not None and theirs.get(name) is not None and not same_value(value, theirs[name])
    ]


class VoidType(ElementType):
    """No stated meaning. A port of this type accepts every element type."""

    def compare(self, second: ElementType) -> Result:
        return Result.SAME


class AudioSignal(ElementType):
    """Audio samples, at `freq` hertz if that is given."""

    def __init__(self, freq: int | None = None) -> None:
        self._params = {"freq": freq}


class VideoSignal(ElementType):
    """Video frames, at `fps` frames a second if that is given."""

    def __init__(self, fps: int | None = None) -> None:
        self._params = {"fps": fps}


class ChannelType(ElementType):
    """Features along a channel axis."""


class EmbeddedTextType(ChannelType):
    """Embeddings of words or tokens."""


class EncodedRepresentation(ChannelType):
    """The output of an encoder."""


class AcousticEncodedRepresentation(EncodedRepresentation):
    """The output of an acoustic encoder."""


class SpectrogramType(ChannelType):
    """A spectrogram of any sort."""


class MelSpectrogramType(SpectrogramType):
    """A spectrogram on the mel scale."""


class MFCCSpectrogramType(SpectrogramType):
    """Mel-frequency cepstral coefficients."""


class LogitsType(ElementType):
    """Scores that are not normalised."""


class ProbsType(ElementType):
    """Probabilities."""


class LogprobsType(ElementType):
    """Logarithms of probabilities."""


class LossType(ElementType):
    """The value of a loss."""


class LabelsType(ElementType):
    """Labels of any sort."""


class HypothesisType(LabelsType):
    """A decoder's hypotheses."""


class PredictionsType(LabelsType):
    """Labels that a model has predicted."""


class RegressionValuesType(PredictionsType):
    """Continuous predictions."""


class CategoricalValuesType(PredictionsType):
    """Predicted classes."""


class MaskType(PredictionsType):
    """A boolean mask."""


class LengthsType(ElementType):
    """How many steps of each padded sequence are valid."""


class Index(ElementType):
    """The position of a sample in its data set."""


class Target(ElementType):
    """What a model should predict."""


class ClassificationTarget(Target):
    """The class that a model should predict."""


class ImageValue(ElementType):
    """The pixels of an image."""


class NormalizedImageValue(ImageValue):
    """Pixels scaled to the range from 0 to 1."""


class ImageFeatureValue(ImageValue):
    """A feature map of an image."""


class StringType(ElementType):
    """Text."""


class StringLabel(StringType):
    """A label given as text."""


class BoolType(ElementType):
    """Truth values."""


class FloatType(ElementType):
    """Real numbers."""


class IntType(ElementType):
    """Whole numbers."""


class TokenIndex(IntType):
    """Positions in a vocabulary."""


class Length(IntType):
    """Counts of items."""


class ProbabilityDistributionSamplesType(ElementType):
    """Draws from a distribution."""


class NormalDistributionSamplesType(ProbabilityDistributionSamplesType):
    """Draws from a normal distribution."""


class NormalDistributionMeanType(ElementType):
    """Means of normal distributions."""


class NormalDistributionLogVarianceType(ElementType):
    """Logarithms of the variances of normal distributions."""


class SequenceToSequenceAlignmentType(ElementType):
    """How the steps of one sequence map to those of another."""


class TokenDurationType(ElementType):
    """How many frames each token lasts."""


class TokenLogDurationType(ElementType):
    """Logarithms of token durations."""


class LogDeterminantType(ElementType):
    """Log-determinants of a flow's Jacobians."""
