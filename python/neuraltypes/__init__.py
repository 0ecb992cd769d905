"""A runtime type checker for PyTorch that is cheap enough to leave on."""

import importlib
from typing import TYPE_CHECKING

from neuraltypes.checking.body.assertions import check, sizes
from neuraltypes.checking.decorator import typecheck
from neuraltypes.checking.switches import is_typecheck_enabled
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.extension import backend
from neuraltypes.types.axes import AxisKind, AxisKindAbstract, AxisType
from neuraltypes.types.comparison import NeuralTypeComparisonResult
from neuraltypes.types.elements import (
    AcousticEncodedRepresentation,
    AudioSignal,
    BoolType,
    CategoricalValuesType,
    ChannelType,
    ClassificationTarget,
    ElementType,
    EmbeddedTextType,
    EncodedRepresentation,
    FloatType,
    HypothesisType,
    ImageFeatureValue,
    ImageValue,
    Index,
    IntType,
    LabelsType,
    Length,
    LengthsType,
    LogDeterminantType,
    LogitsType,
    LogprobsType,
    LossType,
    MaskType,
    MelSpectrogramType,
    MFCCSpectrogramType,
    NormalDistributionLogVarianceType,
    NormalDistributionMeanType,
    NormalDistributionSamplesType,
    NormalizedImageValue,
    PredictionsType,
    ProbabilityDistributionSamplesType,
    ProbsType,
    RegressionValuesType,
    SequenceToSequenceAlignmentType,
    SpectrogramType,
    StringLabel,
    StringType,
    Target,
    TokenDurationType,
    TokenIndex,
    TokenLogDurationType,
    VideoSignal,
    VoidType,
)
from neuraltypes.types.exceptions import (
    NeuralPortNameMismatchError,
    NeuralPortNmTensorMismatchError,
    NeuralTypeError,
    NeuralTypeWarning,
)
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.strict import shares, spec

__version__ = "0.2.0"

_LAZY = {
    "ModelError": "models.errors",
    "FileIO": "models.file_io",
    "NeuralModule": "models.neural_module",
    "Serialization": "models.serialization",
    "Model": "models.model",
    "PretrainedModelInfo": "models.pretrained",
    "SaveRestoreConnector": "models.connector",
    "example_inputs": "inputs",
    "export": "graph.exporting",
    "export_onnx": "graph.exporting",
    "InputDesc": "graph.input_desc",
    "ModelDesc": "graph.model_desc",
    "ModelDescBase": "graph.model_desc",
    "trace": "graph.flow.trace",
    "verify": "verification.verifying",
    "VerificationBase": "verification.base",
    "BatchGradientVerification": "verification.batch_gradient",
    "watch": "watching",
    "install_import_hook": "instrumenting.import_hook",
    "load_ipython_extension": "instrumenting.ipython_extension",
    "unload_ipython_extension": "instrumenting.ipython_extension",
    "patch_nemo": "integrations.nemo.patching",
}
"""The module of each name that is imported only when it is first used."""

if TYPE_CHECKING:
    from neuraltypes.graph.exporting import export, export_onnx
    from neuraltypes.graph.flow.trace import trace
    from neuraltypes.graph.input_desc import InputDesc
    from neuraltypes.graph.model_desc import ModelDesc, ModelDescBase
    from neuraltypes.inputs import example_inputs
    from neuraltypes.instrumenting.import_hook import install_import_hook
    from neuraltypes.integrations.nemo.patching import patch_nemo
    from neuraltypes.models.connector import SaveRestoreConnector
    from neuraltypes.models.errors import ModelError
    from neuraltypes.models.file_io import FileIO
    from neuraltypes.models.model import Model
    from neuraltypes.models.neural_module import NeuralModule
    from neuraltypes.models.pretrained import PretrainedModelInfo
    from neuraltypes.models.serialization import Serialization
    from neuraltypes.verification.base import VerificationBase
    from neuraltypes.verification.batch_gradient import BatchGradientVerification
    from neuraltypes.verification.verifying import verify
    from neuraltypes.watching import watch
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AcousticEncodedRepresentation",
    "AudioSignal",
    "AxisKind",
    "AxisKindAbstract",
    "AxisType",
    "BatchGradientVerification",
    "BoolType",
    "CategoricalValuesType",
    "ChannelType",
    "ClassificationTarget",
    "ElementType",
    "EmbeddedTextType",
    "EncodedRepresentation",
    "FileIO",
    "FloatType",
    "HypothesisType",
    "ImageFeatureValue",
    "ImageValue",
    "Index",
    "InputDesc",
    "IntType",
    "LabelsType",
    "Length",
    "LengthsType",
    "LogDeterminantType",
    "LogitsType",
    "LogprobsType",
    "LossType",
    "MFCCSpectrogramType",
    "MaskType",
    "MelSpectrogramType",
    "Model",
    "ModelDesc",
    "ModelDescBase",
    "ModelError",
    "NeuralModule",
    "NeuralPortNameMismatchError",
    "NeuralPortNmTensorMismatchError",
    "NeuralType",
    "NeuralTypeComparisonResult",
    "NeuralTypeError",
    "NeuralTypeWarning",
    "NormalDistributionLogVarianceType",
    "NormalDistributionMeanType",
    "NormalDistributionSamplesType",
    "NormalizedImageValue",
    "PredictionsType",
    "PretrainedModelInfo",
    "ProbabilityDistributionSamplesType",
    "ProbsType",
    "RegressionValuesType",
    "SaveRestoreConnector",
    "SequenceToSequenceAlignmentType",
    "Serialization",
    "SpectrogramType",
    "StringLabel",
    "StringType",
    "Target",
    "TokenDurationType",
    "TokenIndex",
    "TokenLogDurationType",
    "Typing",
    "VerificationBase",
    "VideoSignal",
    "VoidType",
    "backend",
    "check",
    "example_inputs",
    "export",
    "export_onnx",
    "install_import_hook",
    "is_typecheck_enabled",
    "patch_nemo",
    "shares",
    "sizes",
    "spec",
    "trace",
    "typecheck",
    "verify",
    "watch",
]
