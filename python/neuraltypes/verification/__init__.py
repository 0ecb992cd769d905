"""Checks that find the bugs which have the right shape."""

from neuraltypes.verification.base import VerificationBase
from neuraltypes.verification.batch_gradient import BatchGradientVerification
from neuraltypes.verification.report import Report, Result, VerificationError, Witness
from neuraltypes.verification.verifying import verify

__all__ = [
    "BatchGradientVerification",
    "Report",
    "Result",
    "VerificationBase",
    "VerificationError",
    "Witness",
    "verify",
]
