"""Callbacks that verify a `LightningModule` before its training starts."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from neuraltypes.extras import from_extra
from neuraltypes.integrations.lightning.adapter import ModelDescAdapter
from neuraltypes.running.isolation import isolated
from neuraltypes.running.subject import subject_of
from neuraltypes.running.text import headline
from neuraltypes.signatures import signature_of
from neuraltypes.verification.base import input_array_copy
from neuraltypes.verification.batch_gradient import BatchGradientVerification, InputMapping, OutputMapping
from neuraltypes.verification.default_inputs import with_several_samples
from neuraltypes.verification.report import Report, Result, VerificationError
from neuraltypes.verification.verifying import Check, chosen_checks, verify

with from_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import rank_zero_warn


class VerificationCallbackBase(Callback):
    """The base of callbacks that check a model. Write `message`, and call `_raise` when your check fails.

    Args:
        warn: Whether rank 0 warns of a failure.
        error: Whether a failure raises `RuntimeError` instead, and so stops the training.

    Examples:
        >>> from neuraltypes.integrations.lightning import VerificationCallbackBase
        >>> class HasWeights(VerificationCallbackBase):
        ...     def message(self):
        ...         return "the model has nothing to train"
        ...     def on_train_start(self, trainer, pl_module):
        ...         if not any(weight.requires_grad for weight in pl_module.parameters()):
        ...             self._raise()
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

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """A model that cannot be called, such as one with no `forward`, ends the run only with `error`."""
        try:
            yield
        except Exception as problem:
            if self.error:
                raise
            if self.warn:
                rank_zero_warn(f"could not verify the model: {headline(problem)}")


class BatchGradientVerificationCallback(VerificationCallbackBase):
    """Checks, before training starts, that the model keeps the samples of a batch apart.

    Args:
        input_mapping: As for `BatchGradientVerification.check`.
        output_mapping: Likewise.
        sample_idx: Likewise.
        warn: Whether rank 0 warns of a failure.
        error: Whether a failure raises `RuntimeError` instead.

    Examples:
        >>> from neuraltypes.integrations.lightning import BatchGradientVerificationCallback
        >>> callbacks = [BatchGradientVerificationCallback(error=True)]  # For Trainer(callbacks=...).
    """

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
        passed = True
        with self._attempt(), trainer.precision_plugin.forward_context():
            passed = verification.check(None, self.input_mapping, self.output_mapping, self.sample_idx)
            self.result = verification.result
        if not passed:
            self._raise()


class VerificationCallback(VerificationCallbackBase):
    """Runs `verify` before training starts, and keeps its result as `report`.

    Args:
        warn: Whether rank 0 warns of a failure.
        error: Whether a failure raises `RuntimeError` instead.
        checks: As for `verify`.
        causal: Likewise.
        **options: The other keyword arguments of `verify`, such as `input_types` and `accept`.

    Examples:
        >>> from neuraltypes.integrations.lightning import VerificationCallback
        >>> callbacks = [VerificationCallback(error=True, causal=True)]  # For Trainer(callbacks=...).
    """

    def __init__(
        self,
        warn: bool = True,
        error: bool = False,
        *,
        checks: Check | Iterable[Check] | None = None,
        causal: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(warn, error)
        checks = list(checks) if isinstance(checks, Iterator) else checks
        self.options = {"checks": checks, "causal": causal, **options}
        # A misspelt check or option fails now, and not as a mere warning when training starts.
        chosen_checks(checks, causal)
        signature_of(verify).bind(None, None, **self.options)
        self.report: Report | None = None

    def message(self, *args: Any, **kwargs: Any) -> str:
        return str(VerificationError(Report({}) if self.report is None else self.report))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, inputs, self.report = _model_of(pl_module), None, None
        with self._attempt():
            if pl_module.example_input_array is not None:
                with isolated(model):  # A transfer hook may augment its batch at random.
                    subject = subject_of(model, input_types=self.options.get("input_types"))
                    inputs = with_several_samples(subject, input_array_copy(model))
            with trainer.precision_plugin.forward_context():
                self.report = verify(model, inputs, **self.options)
        if self.report is not None and not self.report.ok:
            self._raise()


def _model_of(pl_module: LightningModule) -> nn.Module:
    """An adapter declares nothing itself, so inputs can be generated only for the model inside it."""
    is_bare_adapter = isinstance(pl_module, ModelDescAdapter) and pl_module.example_input_array is None
    return pl_module.get_submodule("model") if is_bare_adapter else pl_module
