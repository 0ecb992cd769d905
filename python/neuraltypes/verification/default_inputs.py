"""The inputs to verify a model on, when the user gives none."""

from typing import Any

from torch import nn

from neuraltypes.checking.plan import Plan
from neuraltypes.graph.arguments import Arguments, map_tensors, split_inputs
from neuraltypes.graph.declared import Subject, subject_of
from neuraltypes.graph.examples import examples_for
from neuraltypes.graph.flow.tracing import traceable_inputs
from neuraltypes.verification.layout import find_batch, lay_out, with_samples
from neuraltypes.verification.ports import input_slots

_SAMPLES = 3


def generated_inputs(model: nn.Module, plan: Plan | None = None) -> dict[str, Any]:
    """Return `example_inputs`, with several samples."""
    inputs = traceable_inputs(model) if plan is None else examples_for(model, plan)
    return with_several_samples(subject_of(model, plan), inputs).kwargs


def with_several_samples(subject: Subject, inputs: Any) -> Arguments:
    """Repeat the sample of an example that has only one, as those for export and for summaries do."""
    arguments = split_inputs(inputs)
    slots = input_slots(subject, arguments)
    batch = find_batch(slots)
    if batch is None or batch.size != 1:
        return arguments
    values = {name: slot.tensor for name, slot in slots.items()}
    repeated = iter(with_samples(lay_out(slots, batch, "input"), values, [0] * _SAMPLES).values())
    return Arguments(*map_tensors(lambda *_: next(repeated), arguments))
