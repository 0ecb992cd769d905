"""`example_inputs`."""

import itertools
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from neuraltypes.checking.messages import error_for
from neuraltypes.checking.plan import Plan, leaves
from neuraltypes.checking.walk import Walk
from neuraltypes.inputs.filling import Filler
from neuraltypes.inputs.fitting import Fitting, GuessError
from neuraltypes.inputs.free_sizes import FreeSizes, Sizes
from neuraltypes.inputs.outline import outline_of
from neuraltypes.inputs.supplied import supplied_inputs
from neuraltypes.inputs.transformers_models import ConfiguredInputs, has_config
from neuraltypes.inputs.usual_ports import readings_of
from neuraltypes.running.arguments import device_of
from neuraltypes.running.isolation import isolated
from neuraltypes.running.meta_device import without_weights
from neuraltypes.running.nests import map_tensors
from neuraltypes.running.subject import Subject, Types, root_of, subject_of
from neuraltypes.running.text import headline

GIVE_INPUTS = "pass inputs (in Lightning, set example_input_array)"


def example_inputs(
    model: Callable[..., Any],
    sizes: Mapping[str, int | tuple[int, ...]] | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    *,
    input_types: Types | None = None,
) -> dict[str, Any]:
    """Make inputs for a model from its types, from the names of its arguments, or from its config.

    Sizes that nothing states are guessed and tried on the model, which is left as it was. If the module has
    an `input_example()` method, that supplies the inputs.

    Args:
        model: A module, a bound method or a function.
        sizes: The size of each axis that should not be guessed, by its name. `"B"` always means the batch.
        device: Where the tensors go. By default that is where the module's weights are.
        seed: Fixes the random values.
        input_types: Types by argument name, in the place of those that the model declares.

    Returns:
        The keyword arguments of one call.

    Raises:
        ValueError: Nothing says what the model takes, or it fails on the guessed sizes. The message says
            what to pass.

    Examples:
        >>> from torch import nn
        >>> from neuraltypes import example_inputs, spec
        >>> inputs = example_inputs(nn.Linear(80, 10), {"B": 2}, input_types={"input": spec("B D")})
        >>> inputs["input"].shape
        torch.Size([2, 80])
    """
    plan = None if input_types is None else subject_of(model, input_types=input_types).plan
    return examples_for(model, plan, sizes=sizes, device=device, seed=seed)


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
    with_batch = {**({} if batch is None else {"B": batch}), **sizes}
    supplied = supplied_inputs(subject, with_batch, seed)
    if supplied is not None:
        return supplied if device is None else dict(map_tensors(lambda _, t: t.to(device), supplied))
    home = device_of(root_of(subject.call)) or torch.get_default_device()
    target = home if device is None else torch.device(device)
    if has_config(subject) and not any(leaves(port.node) for port in subject.ports):
        return _from_config(ConfiguredInputs(subject, with_batch, seed), home, target)
    errors = []
    for reading in readings_of(subject):
        try:
            return _from_types(reading, sizes, batch, home, target, seed, declared=reading is subject)
        except GuessError as error:
            errors.append(error)
    raise errors[0]


def _from_types(
    subject: Subject,
    sizes: Mapping[str, Any],
    batch: int | None,
    home: torch.device,
    target: torch.device,
    seed: int,
    *,
    declared: bool,
) -> dict[str, Any]:
    """Types that are not `declared` were guessed from names, so they are tried even with given sizes."""
    if subject.plan is None:
        raise ValueError(
            f"{subject.name} declares no inputs, so none can be generated. Annotate them, define input_types "
            f"or input_example(), or {GIVE_INPUTS}."
        )
    free = FreeSizes(subject, outline_of(subject))
    given = free.read(sizes)
    if batch is not None and free.batch:
        given.setdefault(free.batch, batch)
    if subject.module is None or (declared and free.roles.keys() <= given.keys()):
        chosen = free.guess(given)
    else:
        chosen = _tried(subject.module, free, given, target if target.type == "meta" else home, seed)
    inputs = _generate(free, chosen, target, seed)
    if fault := Walk(subject.plan, subject.bound, inputs).check_inputs():
        raise error_for(fault, subject.plan, f"example_inputs({subject.name})", "input")
    return inputs


def _from_config(maker: ConfiguredInputs, home: torch.device, target: torch.device) -> dict[str, Any]:
    """Return the first of the likely inputs on which the model runs. On `meta`, return the first."""
    subject, floats = maker.subject, _float_dtype(maker.subject)
    failures = []
    with isolated(subject.call, maker.seed), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        root_of(subject.call).eval()
        for made in maker.candidates():
            inputs = {name: t.to(home, floats if t.is_floating_point() else None) for name, t in made.items()}
            try:
                if home.type != "meta":
                    subject.call(**inputs)
            except Exception as error:  # noqa: BLE001
                failures.append((inputs, error))
            else:
                return {name: tensor.to(target) for name, tensor in inputs.items()}
    inputs, cause = failures[0]
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
    refusal = GuessError(
        f"{subject.name} fails on the inputs that its config suggests: {shapes}\n"
        f"  error     {headline(cause)}\n"
        f"  hint      {GIVE_INPUTS}"
    )
    refusal.inputs = inputs
    raise refusal from cause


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
