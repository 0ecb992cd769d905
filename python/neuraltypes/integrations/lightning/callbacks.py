"""Callbacks that verify a `LightningModule` before its training starts."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from neuraltypes.extras import from_extra
from neuraltypes.integrations.lightning.adapter import ModelDescAdapter
from neuraltypes.running.isolation import isolated
from neuraltypes.running.subject import Types, subject_of
from neuraltypes.verification.base import input_array_copy
from neuraltypes.verification.batch_gradient import BatchGradientVerification, InputMapping, OutputMapping
from neuraltypes.verification.default_inputs import with_several_samples
from neuraltypes.verification.report import Report, Result, VerificationError
from neuraltypes.verification.verifying import Check, chosen_checks, verify

with from_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import rank_zero_warn


class VerificationCallbackBase(Callback):
    """Subclass this, write `message`, and call `_raise` from a hook when your check fails.

    With `error` a failure raises `RuntimeError`. Otherwise, with `warn`, rank 0 gives a warning.
    """

    def __init__(self, warn: bool = True, error: bool = False) -> None:
        self.warn, self.error = warn, error

    def message(self, *args: Any, **kwargs: Any) -> str:
        """Return what to say about a failure, given the arguments of `_raise`."""
        return f"the model failed the check of {type(self).__name__}"

    def warning_message(self, *args: Any, **kwargs: Any) -> str:
        return self.message(*args, **kwargs)

    def error_message(self, *args: Any, **kwargs: Any) -> str:
        return self.message(*args, **kwargs)

    def _raise(self, *args: Any, **kwargs: Any) -> None:
        if self.error:
            raise RuntimeError(self.error_message(*args, **kwargs))
        if self.warn:
            rank_zero_warn(self.warning_message(*args, **kwargs))


class BatchGradientVerificationCallback(VerificationCallbackBase):
    """Runs `BatchGradientVerification`, whose `check` explains the first three arguments."""

    def __init__(
        self,
        input_mapping: InputMapping | None = None,
        output_mapping: OutputMapping | None = None,
        sample_idx: int = 0,
        *,
        warn: bool = True,
        error: bool = False,
    ) -> None:
        super().__init__(warn, error)
        self.input_mapping, self.output_mapping, self.sample_idx = input_mapping, output_mapping, sample_idx
        self.result: Result | None = None

    def message(self, *args: Any, **kwargs: Any) -> str:
        result = self.result or Result("failed")
        if result.status == "skipped":
            return f"could not tell whether the model keeps its samples apart: {result.reason}"
        return f"the model is mixing data across the batch dimension: {result.reason}"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        verification = BatchGradientVerification(_model_of(pl_module))
        with trainer.precision_plugin.forward_context():
            passed = verification.check(None, self.input_mapping, self.output_mapping, self.sample_idx)
        self.result = verification.result
        if not passed:
            self._raise()


class VerificationCallback(VerificationCallbackBase):
    """Runs `verify`, which explains the keyword arguments, and keeps its result as `report`."""

    def __init__(
        self,
        warn: bool = True,
        error: bool = False,
        *,
        checks: Check | Iterable[Check] | None = None,
        causal: bool = False,
        input_types: Types | None = None,
        output_types: Types | None = None,
    ) -> None:
        super().__init__(warn, error)
        self.checks = list(chosen_checks(checks, causal).values())
        self.input_types, self.output_types = input_types, output_types
        self.report: Report | None = None

    def message(self, *args: Any, **kwargs: Any) -> str:
        return str(VerificationError(Report({}) if self.report is None else self.report))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, inputs = _model_of(pl_module), None
        if pl_module.example_input_array is not None:
            with isolated(model):  # A transfer hook may augment its batch at random.
                inputs = with_several_samples(
                    subject_of(model, input_types=self.input_types), input_array_copy(model)
                )
        with trainer.precision_plugin.forward_context():
            self.report = verify(
                model,
                inputs,
                checks=self.checks,
                input_types=self.input_types,
                output_types=self.output_types,
            )
        if not self.report.ok:
            self._raise()


def _model_of(pl_module: LightningModule) -> nn.Module:
    """An adapter declares nothing itself, so inputs can be generated only for the model inside it."""
    is_bare_adapter = isinstance(pl_module, ModelDescAdapter) and pl_module.example_input_array is None
    return pl_module.get_submodule("model") if is_bare_adapter else pl_module
