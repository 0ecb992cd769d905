"""Reads the inputs that a module's own `input_example()` supplies."""

from collections.abc import Mapping
from typing import Any

from neuraltypes.running.arguments import Arguments, arguments_for
from neuraltypes.running.batches import with_batch_size
from neuraltypes.running.random_state import RandomState, seed_everything
from neuraltypes.running.roles import dims_by_axis
from neuraltypes.running.subject import Subject
from neuraltypes.signatures import signature_of


def supplied_inputs(subject: Subject, sizes: Mapping[str, Any], seed: int) -> dict[str, Any] | None:
    """Return the module's own example as keywords and at `sizes`, or `None` if it has none."""
    module = subject.module
    supply = getattr(module, "input_example", None)
    if module is None or supply is None or subject.function != module.forward:
        return None
    parameters = signature_of(supply).parameters
    offered = {"max_batch": sizes.get("B"), "max_dim": sizes.get("T")}
    randomness = RandomState()
    try:
        seed_everything(seed)
        example = supply(**{name: size for name, size in offered.items() if name in parameters and size})
    finally:
        randomness.restore()
    if example is None:
        return None
    arguments = arguments_for(module, _as_arguments(subject, example))
    if "B" in sizes:
        arguments = with_batch_size(subject, arguments, sizes["B"])
    _require_sizes(subject, arguments, sizes)
    return subject.named(arguments)


def _as_arguments(subject: Subject, example: Any) -> Any:
    """In NeMo a list is positional too, and a dict of ports at the end holds keywords."""
    if type(example) not in (list, tuple):
        return example
    names = {*subject.parameters, *(port.name for port in subject.ports)}
    if example and isinstance(example[-1], dict) and example[-1].keys() <= names:
        return Arguments(tuple(example[:-1]), example[-1])
    return tuple(example)


def _require_sizes(subject: Subject, arguments: Arguments, sizes: Mapping[str, Any]) -> None:
    found: dict[str, set[int]] = {}
    for _, tensor, leaf in subject.leaves_of(arguments):
        dims = dims_by_axis(leaf.type.dims, tensor.ndim) if leaf and leaf.type.dims else ()
        for dim, size in zip(dims, tensor.shape, strict=False):
            found.setdefault(dim.name or dim.text, set()).add(size)
    for name, size in sizes.items():
        if name != "B" and size not in found.get(name, ()):
            has = f"{name}={min(found[name])}" if name in found else f"no size called {name!r}"
            raise ValueError(
                f"the inputs of {subject.name} come from its input_example(), which has {has}, "
                f"so they cannot have {name}={size}"
            )
