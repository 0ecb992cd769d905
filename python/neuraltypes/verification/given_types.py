"""Lays the types that `verify` is given over those of the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from neuraltypes.checking.plan import Port, Undeclared
from neuraltypes.checking.site import SITE, Site
from neuraltypes.running.subject import Subject, subject_of

Types = Mapping[str, Any]


def described(model: nn.Module, input_types: Types | None, output_types: Types | None) -> Subject:
    """Return what `model` declares, with the given types in the place of its own."""
    subject = subject_of(model)
    sides = {"input_types": input_types, "output_types": output_types}
    given: dict[str, Any] = {side: types for side, types in sides.items() if types is not None}
    if not given:
        return subject
    for side, types in given.items():
        if not isinstance(types, Mapping):
            raise TypeError(f"{side} must be a dict of types by name, not a {type(types).__name__}")
    parameters = subject.parameters
    if all(part.kind not in (part.VAR_POSITIONAL, part.VAR_KEYWORD) for part in parameters.values()):
        for name in (input_types or {}).keys() - parameters.keys():
            raise ValueError(f"input_types has {name!r}, but {subject.name} takes {', '.join(parameters)}")
    function = getattr(subject.function, "__func__", subject.function)
    site: Site = getattr(function, SITE, None) or Site(function)
    plan = replace(site, **given).plan(model)

    def relaxed(port: Port) -> Port:
        """Whoever describes someone else's model need not list all of its arguments."""
        return replace(port, node=None) if isinstance(port.node, Undeclared) else port

    plan = replace(
        plan,
        inputs=tuple(map(relaxed, plan.inputs)),
        more_positional=plan.more_positional and relaxed(plan.more_positional),
        more_keywords=plan.more_keywords and relaxed(plan.more_keywords),
    )
    return subject_of(model, plan)
