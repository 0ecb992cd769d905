"""What a model declares about its call, and which declaration covers which tensor."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import CodeType
from typing import Any

from torch import Tensor, nn

from neuraltypes.checking import plan as nodes
from neuraltypes.checking.arrays import field_names
from neuraltypes.checking.plan import KEYWORD_ONLY, Leaf, Node, Plan, Port
from neuraltypes.checking.site import plan_of, site_of
from neuraltypes.checking.walk import share_result, visit_value
from neuraltypes.running.arguments import Arguments
from neuraltypes.running.nests import Path, map_tensors
from neuraltypes.signatures import signature_of

Types = Mapping[str, Any]
"""The types of one side of a call, by the names of its ports."""


@dataclass(frozen=True)
class Subject:
    """A module's `forward`, a bound method or a function, with its plan."""

    call: Callable[..., Any]
    """The module itself rather than its `forward`, so that hooks run."""
    function: Callable[..., Any]
    plan: Plan | None
    instance: Any = None
    """The first argument, if the function is a method."""

    @property
    def module(self) -> nn.Module | None:
        """The module that a call runs on."""
        return next((owner for owner in (self.call, self.instance) if isinstance(owner, nn.Module)), None)

    @property
    def name(self) -> str:
        owner = self.instance if self.module is None else self.module
        name = getattr(self.function, "__name__", "forward")
        return name if owner is None else f"{type(owner).__name__}.{name}"

    @property
    def bound(self) -> tuple[Any, ...]:
        """`self`, if the function is a method: the plan has a port for it, which callers do not pass."""
        return () if self.instance is None else (self.instance,)

    @cached_property
    def signature(self) -> inspect.Signature:
        return signature_of(self.function)

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return self.signature.parameters

    @property
    def ports(self) -> tuple[Port, ...]:
        """The inputs that a caller can pass by name."""
        return self.plan.inputs[len(self.bound) :] if self.plan else ()

    def named(self, arguments: Arguments) -> dict[str, Any]:
        """Return a call's arguments by name. One that has none goes by its position, as in `input.0`."""
        if self.plan is None:
            names = [name for name, p in self.parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        else:
            names = [port.name for port in self.ports if port.position != KEYWORD_ONLY]
        names += [f"input.{at}" for at in range(len(names), len(arguments.args))]
        return dict(zip(names, arguments.args, strict=False)) | arguments.kwargs

    def leaves_of(self, arguments: Arguments) -> list[tuple[Path, Tensor, Leaf | None]]:
        """Return each tensor of a call with its path, which starts with a name, and its declaration."""
        found = []
        for name, value in self.named(arguments).items():
            port = self.plan and self.plan.by_name.get(name)
            if self.plan and port is None:
                port = self.plan.more_keywords if name in arguments.kwargs else self.plan.more_positional
            found += leaves_in(port.node if port else None, value, (name,))
        return found


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile`, and inside DDP, whose passes would talk to other ranks."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def root_of(model: Callable[..., Any]) -> nn.Module:
    """Return the module of a module or method. For a function, return one that holds the modules it uses."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, nn.Module):
        return owner
    root = nn.Module()
    root._modules.update(_modules_named_by(model, set()))
    root.training = any(module.training for module in root.children())
    return root


def _modules_named_by(function: Any, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(function) in seen:
        return
    seen.add(id(function))
    home = None
    if isinstance(function, partial):
        named = {"func": function.func, **{str(at): each for at, each in enumerate(function.args)}}
        named |= function.keywords
    elif not inspect.ismethod(function) and inspect.isfunction(function := inspect.unwrap(function)):
        home, code = function.__globals__, function.__code__
        named = {name: home[name] for name in names_in(code) if name in home}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                named[name] = cell.cell_contents
        named |= {name: part.default for name, part in signature_of(function).parameters.items()}
    else:
        named = getattr(getattr(function, "__self__", function), "__dict__", {})
    for name, value in named.items():
        if isinstance(owner := value.__self__ if inspect.ismethod(value) else value, nn.Module):
            yield name, owner
        elif type(value) in (list, tuple, dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in items if isinstance(item, nn.Module))
        elif inspect.isfunction(value) and (home is None or home is value.__globals__):
            yield from _modules_named_by(value, seen)


def names_in(code: CodeType) -> list[str]:
    """Return the globals and attributes that some code mentions."""
    inner = (name for constant in code.co_consts if inspect.iscode(constant) for name in names_in(constant))
    return [*code.co_names, *inner]


def subject_of(
    model: Callable[..., Any],
    plan: Plan | None = None,
    *,
    input_types: Types | None = None,
    output_types: Types | None = None,
) -> Subject:
    """Return the `Subject` for a module, method or function.

    A `plan` takes the place of its own. `input_types` and `output_types` each replace one side of its own,
    and need not list every argument.
    """
    model = unwrapped(model) if isinstance(model, nn.Module) else model
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"expected a module, a method or a function, not {model!r}")
    if inspect.isbuiltin(model):
        model = _with_signature(model)
    function = model.forward if isinstance(model, nn.Module) else model
    subject = Subject(model, function, plan or plan_of(function), getattr(function, "__self__", None))
    sides = {"input_types": input_types, "output_types": output_types}
    if given := {side: types for side, types in sides.items() if types is not None}:
        return replace(subject, plan=_given_plan(subject, given))
    if subject.plan is None and isinstance(model, nn.Sequential) and len(model):
        return _chained(subject, subject_of(model[0]), subject_of(model[-1]))
    return subject


def _with_signature(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Python cannot read the signature of a function such as `torch.tanh`."""

    def call(input: Any, *args: Any, **kwargs: Any) -> Any:
        return builtin(input, *args, **kwargs)

    call.__name__ = call.__qualname__ = builtin.__name__
    return call


def _given_plan(subject: Subject, given: dict[str, Any]) -> Plan:
    for side, types in given.items():
        if not isinstance(types, Mapping):
            raise TypeError(f"{side} must be a dict of types by name, not a {type(types).__name__}")
    parameters = subject.parameters
    if all(part.kind not in (part.VAR_POSITIONAL, part.VAR_KEYWORD) for part in parameters.values()):
        for name in given.get("input_types", {}).keys() - parameters.keys():
            raise ValueError(f"input_types has {name!r}, but {subject.name} takes {', '.join(parameters)}")
    plan = replace(site_of(subject.function), **given).plan(subject.instance)

    def relaxed(port: Port) -> Port:
        return replace(port, node=None) if isinstance(port.node, nodes.Undeclared) else port

    return replace(
        plan,
        inputs=tuple(map(relaxed, plan.inputs)),
        more_positional=plan.more_positional and relaxed(plan.more_positional),
        more_keywords=plan.more_keywords and relaxed(plan.more_keywords),
    )


def _chained(chain: Subject, first: Subject, last: Subject) -> Subject:
    """An `nn.Sequential` takes what its first module takes, and returns what its last one does."""
    if first.plan is None or not first.ports or list(chain.parameters) != ["input"]:
        return chain
    plan = Plan(
        (*first.plan.inputs[: len(first.bound)], replace(first.ports[0], name="input")),
        last.plan.outputs if last.plan else None,
        unpack=last.plan is not None and last.plan.unpack,
    )
    return replace(chain, plan=plan, instance=first.instance)


def leaves_in(node: Node | None, value: Any, path: Path) -> list[tuple[Path, Tensor, Leaf | None]]:
    """Return each tensor in `value` with its path, which starts with `path`, and its leaf below `node`."""
    visits = [] if node is None else visit_value(node, value)
    found: list[tuple[Path, Tensor, Leaf | None]] = []

    def note(steps: Path, tensor: Tensor) -> Tensor:
        reached = [visit for visit in visits if visit.value is tensor]
        reached = [visit for visit in reached if visit.steps == steps] or reached  # It may be there twice.
        fitting = (leaf for visit in reached for leaf in visit.leaves if _has_room_for(tensor, leaf))
        found.append(((*path, *steps), tensor, next(fitting, None)))
        return tensor

    map_tensors(note, value)
    return found


def _has_room_for(tensor: Tensor, leaf: Leaf) -> bool:
    return leaf.rank in (None, tensor.ndim) and len(leaf.axes) <= tensor.ndim


def output_leaves(plan: Plan | None, result: Any) -> list[tuple[Path, Tensor, Leaf | None]]:
    """Return each tensor of a result with its path, which starts with a port or `output`, and its leaf."""
    return [found for port, node, value in _shares(plan, result) for found in leaves_in(node, value, (port,))]


def _shares(plan: Plan | None, result: Any) -> list[tuple[str, Node | None, Any]]:
    """Split a result among the output ports. Unlike the checker, keep what no port covers."""
    if plan is None or not plan.outputs:
        return [("output", None, result)]
    if not plan.unpack:
        return [("output", plan.outputs[0].node, result)]
    if isinstance(result, Tensor | list | tuple):
        return [
            (port.name, port.node, value) if port else (f"output[{at}]", None, value)
            for at, (port, value) in enumerate(share_result(plan, result))
        ]
    parts = (
        result if isinstance(result, Mapping) else {n: getattr(result, n, None) for n in field_names(result)}
    )
    declared = {port.name: port.node for port in plan.outputs}
    return [(str(name), declared.get(name), value) for name, value in parts.items()]
