"""Describes the parameters that a rule suspects, and groups them into findings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor

from neuraltypes.graph.flow.findings import Finding
from neuraltypes.running.text import counted, listing
from neuraltypes.watching.called_modules import Owner
from neuraltypes.watching.ignoring import Ignored


class Cause(NamedTuple):
    why: str
    hint: str


@dataclass(frozen=True, slots=True)
class Suspect:
    """The description of a parameter. It holds no tensor, so the model can be freed before the report."""

    path: str
    """Its name in its model, or `""` if it is in none."""
    model: str
    """The class of that model, or else a description of the parameter."""
    location: str | None
    cause: Cause


def label_of(parameter: Tensor, owner: Owner | None) -> str:
    return f"{owner.name} of {owner.model}" if owner else f"a tensor of shape {tuple(parameter.shape)}"


def suspect(parameter: Tensor, owner: Owner | None, location: str | None, cause: Cause) -> Suspect:
    if owner:
        return Suspect(owner.name, owner.model, location, cause)
    return Suspect("", label_of(parameter, None), location, cause)


def _by_model(suspects: Iterable[Suspect]) -> Iterator[str]:
    paths = defaultdict[str, list[str]](list)
    for each in suspects:
        paths[each.model] += [each.path] if each.path else []
    for model in [*paths][:3]:
        yield f"{listing(paths[model])} of {model}" if paths[model] else model


def gathered(rule: str, problem: str, suspects: Iterable[Suspect], ignored: Ignored) -> Iterator[Finding]:
    """Yield a finding for each place. `problem` has a `{}` for the number of parameters."""
    places = defaultdict[str | None, list[Suspect]](list)
    for each in suspects:
        if not ignored.covers(rule, each.location, each.path):
            places[each.location].append(each)
    for location, group in places.items():
        causes = [*dict.fromkeys(each.cause for each in group)]
        evidence = (
            ("which", "; ".join(_by_model(group))),
            ("why", "; ".join(cause.why for cause in causes)),
        )
        hint = "; ".join(dict.fromkeys(cause.hint for cause in causes))
        levels = zip(*(each.path.split(".")[:-1] for each in group), strict=False)
        module = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
        yield Finding(
            rule, problem.format(counted(len(group), "parameter")), evidence, hint, location, module
        )
