"""The batch check, behind the interface of Lightning Bolts."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from neuraltypes.checking.decorator import typecheck
from neuraltypes.checking.plan import Plan, Port
from neuraltypes.running.arguments import Arguments, split_inputs
from neuraltypes.running.subject import Subject, subject_of, unwrapped
from neuraltypes.verification.base import VerificationBase
from neuraltypes.verification.checks.batch_independence import batch_independence
from neuraltypes.verification.report import Result
from neuraltypes.verification.runner import Runner, controlled, refuse_sharded

InputMapping = Callable[[Any], Sequence[Tensor]]
OutputMapping = Callable[[Any], Any]


class BatchGradientVerification(VerificationBase):
    """Checks that a model keeps the samples of a batch apart, behind the interface of Lightning Bolts.

    Args:
        model: The module to check.

    Examples:
        >>> import torch
        >>> from neuraltypes import BatchGradientVerification
        >>> BatchGradientVerification(torch.nn.Softmax(dim=0)).check(torch.randn(4, 3))
        False
    """

    result: Result | None = None
    """The verdict of the last `check`, with its reason and witness."""

    def check(
        self,
        input_array: Any = None,
        input_mapping: InputMapping | None = None,
        output_mapping: OutputMapping | None = None,
        sample_idx: int = 0,
    ) -> bool:
        """Return whether the outputs respond to the inputs, and no sample's output to another sample.

        `input_mapping` picks the batched tensors out of `input_array`, or views of them, and `output_mapping`
        makes tensors of the output; both put the batch first. Every pair of samples is covered, and
        `sample_idx` is the one whose output is looked at first.
        """
        model = unwrapped(self.model)
        refuse_sharded(model)
        with controlled(model, seed=0), typecheck.disable_checks():
            inputs = self._get_input_array_copy(input_array)
            subject, arguments = subject_of(model), split_inputs(inputs)
            if input_mapping is not None:
                subject = _through_inputs(subject, inputs, input_mapping)
                arguments = Arguments((list(input_mapping(inputs)),), {})
            if output_mapping is not None:
                subject = _through_outputs(subject, output_mapping)
            runner = Runner(subject, arguments, model=model)
            size = runner.batch.size if runner.batch else 0
            if size < 2:
                raise ValueError(f"the batch size must be greater than 1 for samples to mix, and is {size}")
            if not -size <= sample_idx < size:
                raise IndexError(f"sample_idx is {sample_idx}, in a batch of {size}")
            self.result = batch_independence(runner, sample_idx % size)
        return self.result.status == "passed"


def _through_inputs(subject: Subject, inputs: Any, mapping: InputMapping) -> Subject:
    """Return the call as a function of the mapped tensors, which it writes into a copy of `inputs`."""

    def call(mapped: list[Tensor]) -> Any:
        copied = copy.deepcopy(inputs)
        with torch.no_grad():
            for target, values in zip(mapping(copied), mapped, strict=True):
                target.copy_(values)
        args, kwargs = split_inputs(copied)
        return subject.call(*args, **kwargs)

    return Subject(
        call,
        call,
        subject.plan and Plan((Port("mapped", None, 0),), subject.plan.outputs, subject.plan.unpack),
    )


def _through_outputs(subject: Subject, mapping: OutputMapping) -> Subject:
    return replace(
        subject,
        call=lambda *args, **kwargs: mapping(subject.call(*args, **kwargs)),
        plan=subject.plan and replace(subject.plan, outputs=None),
    )
