"""The inputs to verify a model on, when the user gives none."""

from contextlib import suppress
from typing import Any

from torch import nn

from neuraltypes.checking.plan import Plan
from neuraltypes.graph.arguments import Arguments
from neuraltypes.graph.declared import subject_of
from neuraltypes.graph.examples import examples_for
from neuraltypes.graph.flow.tracing import traceable_inputs
from neuraltypes.verification.layout import find_batch
from neuraltypes.verification.ports import input_slots

_BATCH = 3


def generated_inputs(model: nn.Module, plan: Plan | None = None) -> dict[str, Any]:
    """Return `example_inputs`, with more samples if the model's own `input_example()` has only one."""
    inputs = traceable_inputs(model) if plan is None else examples_for(model, plan)
    batch = find_batch(input_slots(subject_of(model, plan), Arguments((), inputs)))
    if batch is not None and batch.size == 1:
        with suppress(ValueError):
            return examples_for(model, plan, batch=_BATCH)
    return inputs
