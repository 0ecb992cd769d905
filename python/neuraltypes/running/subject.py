"""What a model declares about its call, and which declaration covers which tensor."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from neuraltypes.checking import plan as nodes
from neuraltypes.checking.arrays import field_names
from neuraltypes.checking.plan import KEYWORD_ONLY, Leaf, Node, Plan, Port
from neuraltypes.checking.site import plan_of
from neuraltypes.checking.walk import Walk
from neuraltypes.running.arguments import Arguments
from neuraltypes.running.nests import Path, map_tensors
from neuraltypes.signatures import signature_of


@dataclass(frozen=True)
class Subject:
    """A module's `forward`, a bound method or a function, with its plan."""

    call: Callable[..., Any]
    """The module itself rather than its `forward`, so that hooks run."""
    function: Callable[..., Any]
    plan: Plan | None
    instance: Any = None
    """What the plan knows as its first argument, if the function is a method."""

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
        """The arguments that the plan counts and the caller does not pass."""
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


def subject_of(model: Callable[..., Any], plan: Plan | None = None) -> Subject:
    """Return what calling `model` comes down to. A `plan` takes the place of its own."""
    model = unwrapped(model) if isinstance(model, nn.Module) else model
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"expected a module, a method or a function, not {model!r}")
    function = model.forward if isinstance(model, nn.Module) else model
    subject = Subject(model, function, plan or plan_of(function), getattr(function, "__self__", None))
    if subject.plan is None and isinstance(model, nn.Sequential) and len(model):
        return _chained(subject, subject_of(model[0]), subject_of(model[-1]))
    return subject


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
    found: list[tuple[Path, Tensor, Leaf | None]] = []

    def note(steps: Path, tensor: Tensor) -> Tensor:
        found.append(((*path, *steps), tensor, _leaf_at(node, steps, tensor)))
        return tensor

    map_tensors(note, value)
    return found


def output_leaves(plan: Plan | None, result: Any) -> list[tuple[Path, Tensor, Leaf | None]]:
    """Return each tensor of a result with its path, which starts with a port or `output`, and its leaf."""
    return [found for port, node, value in _shares(plan, result) for found in leaves_in(node, value, (port,))]


def _shares(plan: Plan | None, result: Any) -> list[tuple[str, Node | None, Any]]:
    """Share a result out among the output ports. Unlike the checker, keep what no port covers."""
    if plan is None or not plan.outputs:
        return [("output", None, result)]
    ports = plan.outputs
    if not plan.unpack:
        return [("output", ports[0].node, result)]
    if isinstance(result, Tensor) or (isinstance(result, list | tuple) and plan.lone_container):
        return [(ports[0].name, ports[0].node, result)]
    if isinstance(result, list | tuple):
        ports += tuple(Port(f"output[{at}]", None) for at in range(len(ports), len(result)))
        return [(port.name, port.node, value) for port, value in zip(ports, result, strict=False)]
    parts = (
        result if isinstance(result, Mapping) else {n: getattr(result, n, None) for n in field_names(result)}
    )
    declared = {port.name: port.node for port in ports}
    return [(str(name), declared.get(name), value) for name, value in parts.items()]


def _leaf_at(node: Node | None, steps: Path, tensor: Tensor) -> Leaf | None:
    match node:
        case Leaf(rank=rank):
            return node if rank in (None, tensor.ndim) and len(node.axes) <= tensor.ndim else None
        case nodes.Recursion(target=target):
            return _leaf_at(target, steps, tensor)
        case nodes.Choice(arms=arms):
            fitting = [leaf for arm in arms if (leaf := _leaf_at(arm, steps, tensor))]
            return next((leaf for leaf in fitting if len(fitting) == 1 or _passes(leaf, tensor)), None)
        case nodes.Repeated(item=item) if steps:
            return _leaf_at(item, steps[1:], tensor)
        case nodes.Positional(fields=fields) if steps:
            at: Any = getattr(steps[0], "position", steps[0])
            return _leaf_at(fields[at].node, steps[1:], tensor) if at in range(len(fields)) else None
        case nodes.Record(fields=fields) if steps:
            part = next((field.node for field in fields if field.name == steps[0]), None)
            return _leaf_at(part, steps[1:], tensor)
    return None


def _passes(leaf: Leaf, tensor: Tensor) -> bool:
    return Walk(Plan((Port("", leaf, 0),), None), (tensor,), {}).check_inputs() is None
