"""The inputs to verify a model on, when the user gives none."""

from typing import Any

from torch import nn

from neuraltypes.checking.plan import Plan
from neuraltypes.graph.flow.trace import traceable_inputs
from neuraltypes.inputs import examples_for
from neuraltypes.running.arguments import Arguments, split_inputs
from neuraltypes.running.batches import batch_size, batched_inputs, with_batch_size
from neuraltypes.running.subject import Subject, subject_of

_SAMPLES = 3


def generated_inputs(model: nn.Module, plan: Plan | None = None) -> dict[str, Any]:
    """Return `example_inputs`, with several samples."""
    inputs = traceable_inputs(model) if plan is None else examples_for(model, plan)
    return with_several_samples(subject_of(model, plan), inputs).kwargs


def with_several_samples(subject: Subject, inputs: Any) -> Arguments:
    """Repeat the sample of an example that has only one, as those for export and for summaries do."""
    arguments = split_inputs(inputs)
    is_lone = batch_size(batched_inputs(subject, arguments, guess=True)) == 1
    return with_batch_size(subject, arguments, _SAMPLES, guess=True) if is_lone else arguments
