"""The inputs to verify a model on, when the user gives none."""

from collections.abc import Callable
from typing import Any

from neuraltypes.graph.flow.trace import traceable_inputs
from neuraltypes.running.arguments import Arguments, split_inputs
from neuraltypes.running.batches import batch_size, batched_inputs, with_batch_size
from neuraltypes.running.subject import Subject, Types, subject_of

_SAMPLES = 3


def generated_inputs(model: Callable[..., Any], input_types: Types | None = None) -> dict[str, Any]:
    """Return `example_inputs`, with several samples."""
    inputs = traceable_inputs(model, input_types=input_types)
    return with_several_samples(subject_of(model, input_types=input_types), inputs).kwargs


def with_several_samples(subject: Subject, inputs: Any) -> Arguments:
    """Repeat the sample of an example that has only one, as those for export and for summaries do."""
    arguments = split_inputs(inputs)
    is_lone = batch_size(batched_inputs(subject, arguments, guess=True)) == 1
    return with_batch_size(subject, arguments, _SAMPLES, guess=True) if is_lone else arguments
