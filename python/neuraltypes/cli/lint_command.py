"""`neuraltypes lint`."""

import importlib
import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

from torch import nn

from neuraltypes.checking.declarations.properties import freeze
from neuraltypes.checking.plan import ABSENT, KEYWORD_ONLY, Plan, Undeclared
from neuraltypes.checking.site import Site
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.cli.discovery import Unimportable, classes_in, modules_of, sites_in
from neuraltypes.cli.importing import import_named, prepare
from neuraltypes.cli.outcomes import Outcome, one_line
from neuraltypes.cli.stand_ins import StandIn
from neuraltypes.instrumenting.import_hook import install_import_hook
from neuraltypes.running.text import counted, printable
from neuraltypes.types.exceptions import NeuralTypeWarning

_SIDES = ("input_types", "output_types")
_Place = tuple[str, int]


@dataclass(frozen=True)
class Finding:
    file: str
    line: int
    name: str
    problem: str

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line}: {self.name} {self.problem}")


def lint(package: str, *, hook: bool = False) -> Outcome:
    """Read each declaration in a package, without building any of its classes."""
    prepare()
    linter, modules = _Linter(), []
    for found in _import_all(package, hook):
        if isinstance(found, ModuleType):
            modules.append(found)
        else:
            problem = f"cannot be imported: {one_line(found.error)}"
            linter.note((str(found.path), 1), found.name, problem, certain=not found.lacks_a_dependency)
    for module in modules:
        for name, site in sites_in(vars(module)).items():
            if getattr(site.function, "__module__", None) == module.__name__:
                linter.function(site, name, None)
    # Bases come first, so that what many classes inherit is reported under the name of the one that has it.
    for cls in sorted(
        (cls for module in modules for cls in classes_in(module)), key=lambda c: len(c.__mro__)
    ):
        linter.cls(cls)

    faults, skipped = ([noted[key] for key in sorted(noted)] for noted in (linter.faults, linter.skipped))
    summary = (
        f"{counted(len(linter.read), 'declaration')} in {counted(len(modules), 'module')}: "
        f"{counted(len(faults), 'fault')}, {len(skipped)} skipped."
    )
    text = "\n".join([*(f"skipped {each}" for each in skipped), *map(str, faults), summary])
    data = {"faults": [*map(asdict, faults)], "skipped": [*map(asdict, skipped)]}
    return Outcome(not faults, text, {**data, "declarations": len(linter.read), "modules": len(modules)})


def _import_all(package: str, hook: bool) -> list[ModuleType | Unimportable]:
    with ExitStack() as stack:

        def load(name: str) -> ModuleType:
            if hook:
                stack.enter_context(install_import_hook(name))
            return importlib.import_module(name)

        return list(modules_of(import_named(package, load)))


class _Linter:
    def __init__(self) -> None:
        self.faults: dict[tuple[_Place, str], Finding] = {}
        self.skipped: dict[tuple[_Place, str], Finding] = {}
        self.read: set[object] = set()

    def note(self, place: _Place, name: str, problem: str, *, certain: bool = True) -> None:
        (self.faults if certain else self.skipped).setdefault(
            (place, problem), Finding(*place, name, problem)
        )

    def cls(self, cls: type) -> None:
        members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        sites, is_typing = sites_in(members), issubclass(cls, Typing)
        sides = [side for side in _SIDES if _declares(members.get(side), is_typing)]
        subclasses: list[type] = type.__subclasses__(cls)
        if not is_typing and any(issubclass(subclass, Typing) for subclass in subclasses):
            sites = {}  # A mixin leaves its types to the classes that it is mixed into.
        elif is_typing and not sites and "input_types" in sides:
            # Nothing checks this `forward`, but example inputs and exports pass it the ports.
            forward = members.get("forward", nn.Module.forward)
            sites = {} if forward is nn.Module.forward else {"forward": Site(forward)}
        for setting in (0, 1):  # So that each flag of the instance is tried off and on.
            readable = [self._side(cls, side, StandIn(cls, setting)) for side in sides]
            for name, site in sites.items() if all(readable) else ():
                self.function(site, f"{cls.__name__}.{name}", StandIn(cls, setting))

    def _side(self, cls: type, side: str, instance: StandIn) -> bool:
        """Read `input_types` or `output_types`, and tell whether that worked."""
        owner = next(base for base in cls.__mro__ if side in vars(base))
        self.read.add((owner, side))
        try:
            freeze(getattr(instance, side))
        except NotImplementedError:  # It is left to subclasses.
            return False
        except Exception as error:  # noqa: BLE001
            place = _place(getattr(vars(owner)[side], "fget", owner))
            self._raised(place, f"{owner.__name__}.{side}", error, instance)
            return False
        return True

    def function(self, site: Site, name: str, instance: StandIn | None) -> None:
        self.read.add(site.function)
        place = _place(site.record or site.function)
        try:
            with warnings.catch_warnings(action="ignore", category=NeuralTypeWarning):
                plan = site.plan(instance)
        except Exception as error:  # noqa: BLE001
            self._raised(place, name, error, instance)
            return
        if problem := _signature_problem(site, plan):
            self.note(place, name, problem)
        for problem in site.warned:  # An annotation that cannot be evaluated may well name no tensor.
            self.note(place, name, problem, certain=False)
        if site.declares_nothing(instance):
            self.note(place, name, "has @typecheck but declares no types", certain=False)

    def _raised(self, place: _Place, name: str, error: Exception, instance: StandIn | None) -> None:
        if instance is not None and instance.may_have_caused(error):
            self.note(place, name, f"needs a real instance, for self.{instance.guessed[-1]}", certain=False)
        else:
            self.note(place, name, f"raises {type(error).__name__}: {error}")


def _declares(attribute: Any, is_typing: bool) -> bool:
    """Tell whether an attribute declares types. Outside of `Typing`, as in a data set, it must build them."""
    if is_typing:
        return attribute is not None
    getter = getattr(attribute, "fget", None)
    return inspect.isfunction(getter) and not {"NeuralType", "spec"}.isdisjoint(getter.__code__.co_names)


def _signature_problem(site: Site, plan: Plan) -> str | None:
    """Return what keeps the ports from fitting the signature."""
    extra = [port for port in plan.inputs if port.name not in site.parameters]
    lacking = [port.name for port in extra if port.position == KEYWORD_ONLY and not plan.more_keywords]
    untyped = [port for port in plan.inputs if isinstance(port.node, Undeclared)]
    if lacking:
        takes = f"; it takes {_quoted([port.name for port in untyped])}, with no port" if untyped else ""
        return f"has no parameter for the port{'s' * (len(lacking) > 1)} {_quoted(lacking)}{takes}"
    if required := [port.name for port in untyped if port.default is ABSENT]:
        return f"requires {_quoted(required)}, which its input_types lack"
    return None


def _quoted(names: list[str]) -> str:
    return ", ".join(map(repr, names))


def _place(code: Callable[..., Any]) -> _Place:
    code = inspect.unwrap(code)
    try:
        return inspect.getfile(code), inspect.getsourcelines(code)[1]
    except OSError, TypeError:
        return code.__module__, 1
