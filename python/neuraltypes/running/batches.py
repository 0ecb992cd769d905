"""Changes which samples a call's batch has."""

from collections.abc import Mapping

import torch
from torch import Tensor

from neuraltypes.running.arguments import Arguments
from neuraltypes.running.nests import map_tensors
from neuraltypes.running.subject import Subject
from neuraltypes.running.tensor_layouts import Layout, find_batch, input_slots, lay_out


def batched_inputs(subject: Subject, arguments: Arguments, *, guess: bool = False) -> dict[str, Layout]:
    """Return the layouts of the inputs with a batch axis of free size: only declared ones, unless `guess`."""
    slots = {name: slot for name, slot in input_slots(subject, arguments).items() if guess or slot.type}
    layouts = lay_out(slots, find_batch(slots), "input")
    return {name: o for name, o in layouts.items() if o.batch and o.dims[o.batch[0]].formula is None}


def batch_size(layouts: Mapping[str, Layout]) -> int:
    """Return the batch size of `batched_inputs`, or 0 if there are none."""
    return next((each.shape[each.batch[0]] // each.rows_per_sample for each in layouts.values()), 0)


def with_batch_size(subject: Subject, arguments: Arguments, size: int, *, guess: bool = False) -> Arguments:
    """Return `arguments` with the rows of their `batched_inputs` cut or repeated to `size`."""
    layouts = batched_inputs(subject, arguments, guess=guess)
    if (now := batch_size(layouts)) in (0, size):
        return arguments
    values = {name: slot.tensor for name, slot in input_slots(subject, arguments).items()}
    resized = iter(with_samples(layouts, values, [at % now for at in range(size)]).values())
    return Arguments(*map_tensors(lambda *_: next(resized), tuple(arguments)))


def with_samples(
    layouts: Mapping[str, Layout], values: Mapping[str, Tensor], samples: list[int]
) -> dict[str, Tensor]:
    """Return `values` for a batch that is made of these samples."""
    values = dict(values)
    for name, layout in layouts.items():
        count = layout.rows_per_sample
        rows = [sample * count + row for sample in samples for row in range(count)]
        for axis in layout.batch[:1]:
            index = torch.tensor(rows, dtype=torch.long, device=values[name].device)
            values[name] = values[name].index_select(axis, index)
    return values
