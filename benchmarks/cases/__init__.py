"""The cases. Each module of this package has a list `CASES`, which lands in the table.

A case has a title, a function that sets it up for one contender and returns a measure (see
`benchmarks.measures`), and targets (see `benchmarks.targets`), which name the contenders to be measured:

    TORCH = Contender("torch.save")

    def saving(contender):
        model = build_model()
        return Duration(lambda: save_with(contender, model))

    CASES = [Case("saving 1 GB", saving, [AtMost(NATIVE, 1.3, of=TORCH)])]

A module that names a peer is also imported in the peers' process, so it must not import neuraltypes itself:
`benchmarks.library` and `benchmarks.annotating` give it the right library.
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.contenders import Contender
from benchmarks.measures import Measure
from benchmarks.targets import Target


@dataclass(frozen=True)
class Case:
    title: str
    set_up: Callable[[Contender], Measure]
    targets: Sequence[Target]

    @property
    def contenders(self) -> list[Contender]:
        return list(dict.fromkeys(contender for target in self.targets for contender in target.contenders))


def groups() -> list[str]:
    """The names of this package's modules."""
    return [module.name for module in pkgutil.iter_modules(__path__)]


def cases_of(group: str) -> dict[str, Case]:
    """One module's cases, each under the name "group: title"."""
    cases = importlib.import_module(f"{__name__}.{group}").CASES
    named = {f"{group}: {case.title}": case for case in cases}
    if len(named) != len(cases):
        raise ValueError(f"two cases in {group}.py have the same title")
    return named
