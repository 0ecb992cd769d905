"""`example_inputs`."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from neuraltypes.checking.messages import error_for
from neuraltypes.checking.plan import Plan
from neuraltypes.checking.walk import Walk
from neuraltypes.inputs.filling import Filler
from neuraltypes.inputs.fitting import Fitting
from neuraltypes.inputs.free_sizes import FreeSizes, Sizes
from neuraltypes.inputs.outline import outline_of
from neuraltypes.inputs.supplied import supplied_inputs
from neuraltypes.running.arguments import device_of
from neuraltypes.running.isolation import isolated
from neuraltypes.running.meta_device import without_weights
from neuraltypes.running.nests import map_tensors
from neuraltypes.running.subject import Subject, subject_of

GIVE_INPUTS = "pass inputs (in Lightning, set example_input_array)"


def example_inputs(
    model: Callable[..., Any],
    sizes: Mapping[str, int | tuple[int, ...]] | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Return keyword arguments that pass the check of a module, a bound method or a function.

    `sizes` sets free sizes by name, and `"B"` always means the batch. The others are guessed and tried on
    the module, which is left as it was; if it cannot run, a `ValueError` says which size to pass. The
    tensors are on `device`, by default the module's. A module's own `input_example()` wins.
    """
    return examples_for(model, sizes=sizes, device=device, seed=seed)


def examples_for(
    model: Callable[..., Any],
    plan: Plan | None = None,
    *,
    sizes: Mapping[str, Any] | None = None,
    batch: int | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Do what `example_inputs` does, with `plan` in the place of the model's own if it is given.

    `batch` is the batch size if there is a batch axis and `sizes` does not set it.
    """
    subject, sizes = subject_of(model, plan), sizes or {}
    supplied = supplied_inputs(subject, {**({} if batch is None else {"B": batch}), **sizes}, seed)
    if supplied is not None:
        return supplied if device is None else dict(map_tensors(lambda _, t: t.to(device), supplied))
    if subject.plan is None:
        raise ValueError(
            f"{subject.name} declares no inputs, so none can be generated. Annotate them, define input_types "
            f"or input_example(), or {GIVE_INPUTS}."
        )
    free = FreeSizes(subject, outline_of(subject))
    given = free.read(sizes)
    if batch is not None and free.batch:
        given.setdefault(free.batch, batch)

    module = subject.module
    home = (None if module is None else device_of(module)) or torch.get_default_device()
    target = home if device is None else torch.device(device)
    if module is None or free.roles.keys() <= given.keys():
        chosen = free.guess(given)
    else:
        chosen = _tried(module, free, given, target if target.type == "meta" else home, seed)
    inputs = _generate(free, chosen, target, seed)
    if fault := Walk(subject.plan, subject.bound, inputs).check_inputs():
        raise error_for(fault, subject.plan, f"example_inputs({subject.name})", "input")
    return inputs


def _generate(free: FreeSizes, sizes: Sizes, device: torch.device, seed: int) -> dict[str, Any]:
    subject, outline = free.subject, free.outline
    shapes = {blank: free.shape(blank, sizes) for blank in outline.blanks}
    fill = Filler(shapes, device, _float_dtype(subject), torch.Generator().manual_seed(seed))
    made = {name: build(fill) for name, build in outline.builders.items()}
    made |= {name: sizes[name] for name in outline.numbers}
    return {port.name: made[port.name] for port in subject.ports if port.name in made}


def _float_dtype(subject: Subject) -> torch.dtype:
    weights = () if subject.module is None else subject.module.parameters()
    return next((weight.dtype for weight in weights if weight.is_floating_point()), torch.get_default_dtype())


def _tried(module: nn.Module, free: FreeSizes, given: Sizes, device: torch.device, seed: int) -> Sizes:
    lazy = any(map(is_lazy, itertools.chain(module.parameters(), module.buffers())))
    on_meta = device.type == "meta"

    def call(**inputs: Any) -> None:
        # A lazy layer would keep the size of the first attempt.
        with isolated(module) if lazy else nullcontext(), device if on_meta else nullcontext():
            free.subject.call(**inputs)

    def fit() -> Sizes:
        with isolated(module, seed):
            module.eval()
            return Fitting(
                free, given, lambda sizes: _generate(free, sizes, device, seed), call, on_meta
            ).fitted()

    if not on_meta:
        return fit()
    return free.guess(given) if lazy else without_weights(module, fit)
