"""For Lightning: the adapter that trains a `ModelDesc`, and callbacks that verify a model."""

from neuraltypes.integrations.lightning.adapter import ModelDescAdapter
from neuraltypes.integrations.lightning.callbacks import (
    BatchGradientVerificationCallback,
    VerificationCallback,
    VerificationCallbackBase,
)

__all__ = [
    "BatchGradientVerificationCallback",
    "ModelDescAdapter",
    "VerificationCallback",
    "VerificationCallbackBase",
]
