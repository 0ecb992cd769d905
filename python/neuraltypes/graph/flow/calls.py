"""Takes tensors through the ports of modules and checked functions."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from neuraltypes.checking import switches
from neuraltypes.checking.arrays import shape_of
from neuraltypes.checking.faults import Fault, Problem
from neuraltypes.checking.messages import Side, describe_node
from neuraltypes.checking.observing import observed_by
from neuraltypes.checking.site import SITE, Site
from neuraltypes.graph.flow import conflicts
from neuraltypes.graph.flow.conflicts import Conflict
from neuraltypes.graph.flow.flows import Flow
from neuraltypes.graph.flow.knowledge import Known, agreed, covers, stated_by
from neuraltypes.graph.flow.recording import Arrival, Recording
from neuraltypes.graph.flow.steps import End, Step
from neuraltypes.graph.flow.survey import Sighting, Survey, tensors_in

_Explain: TypeAlias = Callable[[Fault], tuple[Conflict, dict[str, str | None]]]
_Lent: TypeAlias = dict[int, tuple[Tensor, Flow | None, int]]
"""A call's tensors by address, each with the flow and the stamp that it has for the caller."""

_unfollowed = torch._C.DisableTorchFunction
"""Keeps the trace's own looks at tensors from being followed, which would only take time."""


class Calls:
    """Makes a step of each checked call, and of each call of an untyped module beside typed ones."""

    def __init__(self, recording: Recording, model: nn.Module) -> None:
        self._recording, self._flows = recording, recording.flows
        self._paths = {id(model): ""}
        self._untyped = self._untyped_parts(model, "")[0]
        self._hooked: list[tuple[nn.Module, _Lent]] = []
        self._thread = threading.get_ident()

    def _untyped_parts(self, parent: nn.Module, prefix: str) -> tuple[list[nn.Module], bool]:
        """Name the submodules. Return the largest that hold nothing typed, and whether any is typed."""
        parts: list[nn.Module] = []
        holds_typed = False
        for name, module in parent._modules.items():
            if module is None or id(module) in self._paths:
                continue
            path = self._paths[id(module)] = (prefix + name).removesuffix(
                "._orig_mod"
            )  # From `torch.compile`.
            inner, inner_typed = self._untyped_parts(module, f"{path}.")
            forward = getattr(type(module), "forward", None) if _takes_hooks(module) else None
            typed = hasattr(forward, SITE)
            if inner_typed or forward is nn.Module.forward:  # A `ModuleList` is never called.
                parts += inner
            elif forward and not typed:
                parts.append(module)
            holds_typed |= typed or inner_typed
        return parts, holds_typed

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the calls that this thread makes in the block."""
        with observed_by(self._checked), ExitStack() as hooks:
            for module in self._untyped:
                hooks.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._after, always_call=True))
            yield

    # The three ways in

    def run(self, model: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Call a module or a method as the outermost step."""
        function: Any = model.forward if isinstance(model, nn.Module) else model
        if hasattr(function, SITE):
            model(*args, **kwargs)
            return
        name = type(model).__name__ if function is not model else function.__qualname__
        lent, result = self._enter(Step(name, kind="untyped"), _undeclared(function, args, kwargs)), None
        try:
            result = model(*args, **kwargs)
        finally:
            self._leave(lent, _undeclared_result(result))

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            step = Step(type(module).__name__, self._paths.get(id(module), ""), "untyped")
            with _unfollowed():
                self._hooked.append((module, self._enter(step, _undeclared(module.forward, args, kwargs))))

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread and self._hooked and self._hooked[-1][0] is module:
            with _unfollowed():
                self._leave(self._hooked.pop()[1], _undeclared_result(result))

    def _checked(self, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with _unfollowed():
            instance = args[0] if args else None
            step = Step(site.name(args), self._paths.get(id(instance), ""), "typed")
            survey = Survey(site.plan(instance), args, kwargs)
            lent = self._enter(step, *self._surveyed(step, site, survey, "input", survey.check_inputs()))
        try:
            result = site.function(*args, **kwargs)
        except BaseException:
            self._leave(lent, [])
            raise
        with _unfollowed():
            # The walk tags the outputs, which must not be taken for what flowed into them.
            inside = {id(tensor): self._flows.get(tensor) for _, tensor in tensors_in(result)}
            fault = None if survey.plan.outputs is None else survey.check_outputs(result)
            sightings, explain = self._surveyed(step, site, survey, "output", fault)
            self._leave(lent, sightings or _undeclared_result(result), explain, inside)
        return result

    def _surveyed(
        self, step: Step, site: Site, survey: Survey, side: Side, fault: Fault | None
    ) -> tuple[list[Sighting], _Explain]:
        """Report the faults that belong to no tensor. Return the tensors, and how to explain theirs."""

        def explain(fault: Fault) -> tuple[Conflict, dict[str, str | None]]:
            error = site.error(fault, survey, side)
            cure = error.hint or f"{'pass' if side == 'input' else 'return'} {error.expected}"
            cure += "" if error.hint else ", or correct the declaration"
            return Conflict(str(error.problem), cure), {"expected": error.expected, "got": error.got}

        sightings, faults = survey.sightings()
        for each in filter(None, (*faults, fault)):
            port = each.port.name + each.path if each.port else None
            self._recording.problem(step, side, port, *explain(each))
        return sightings, explain

    # Ports

    def _enter(self, step: Step, sightings: list[Sighting], explain: _Explain | None = None) -> _Lent:
        """Inside a call, its tensors come from its ports and have the types of these."""
        flows = self._flows
        arrivals = [_arrival(each, flows.get(each.tensor), conflicts.at_input, explain) for each in sightings]
        self._recording.begin(step, arrivals)
        lent: _Lent = {}
        for (_, tensor, _, _), arrival in zip(sightings, arrivals, strict=True):
            known = arrival.beyond
            if id(tensor) in lent:
                known = agreed(known, (flows.get(tensor) or Flow(None, None)).known)
            lent[id(tensor)] = tensor, arrival.flow, flows.stamp(tensor)
            flows.set(tensor, arrival.passed(step, "input", known))
        return lent

    def _leave(
        self,
        lent: _Lent,
        sightings: list[Sighting],
        explain: _Explain | None = None,
        inside: Mapping[int, Flow | None] | None = None,
    ) -> None:
        flows, step = self._flows, self._recording.running[-1]
        arrivals = []
        for each in sightings:
            flow = flows.get(each.tensor) if inside is None else inside.get(id(each.tensor))
            judge = None if each.leaves and _is_own_input(flow, step) else conflicts.at_output
            arrivals.append(_arrival(each, flow, judge, explain))
        self._recording.finish(arrivals)

        shared: dict[int, Known | None] = {}
        for address, (tensor, flow, then) in lent.items():
            if flows.stamp(tensor) == then:
                shared[address] = flows.set(tensor, flow or Flow(None, None)).known
        for (_, tensor, _, _), arrival in zip(sightings, arrivals, strict=True):
            known = arrival.beyond
            if id(tensor) in shared:  # Others hold this very tensor under its old type.
                known = agreed(shared[id(tensor)], known)
            elif isinstance(tensor, nn.Parameter):
                known = None
            shared[id(tensor)] = known
            flows.set(tensor, arrival.passed(step, "output", known))


def _takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _undeclared(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Sighting]:
    names = _positional_names(getattr(function, "__func__", None))
    named = {**dict(zip(names, args, strict=False)), "args": args[len(names) :], **kwargs}
    return [Sighting(*found) for name, value in named.items() for found in tensors_in(value, name)]


@functools.lru_cache(maxsize=1024)
def _positional_names(method: Callable[..., Any] | None) -> list[str]:
    parameters = inspect.signature(method).parameters.values() if inspect.isfunction(method) else ()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]


def _undeclared_result(result: Any) -> list[Sighting]:
    return [Sighting(*found) for found in tensors_in(result, "output")]


def _arrival(
    sighting: Sighting,
    flow: Flow | None,
    judge: Callable[[Known, Known, str], Conflict | None] | None,
    explain: _Explain | None,
) -> Arrival:
    """Return the checker's verdict on a tensor or, if that lets it pass, the verdict of `judge`."""
    path, tensor, leaves, fault = sighting
    arrival = Arrival(path, flow, () if nn.parameter.is_lazy(tensor) else shape_of(tensor) or ())
    if fault and explain:
        arrival.conflict, arrival.facts = explain(fault)
        if fault.problem is not Problem.TAG:
            arrival.checked = "shape"
            return arrival
    if not leaves:
        return arrival
    options = [stated_by(leaf.type, len(arrival.shape)) for leaf in leaves]
    found = arrival.known if switches.semantic_checks.on else None
    if found and judge and not fault and options[0] is not found:
        verdicts = [judge(stated, found, "result" if path == "return" else path) for stated in options]
        if all(verdicts):
            arrival.conflict, arrival.facts = verdicts[0], {"expected": describe_node(leaves[0])}
        else:
            options = [stated for stated, verdict in zip(options, verdicts, strict=True) if not verdict]
    arrival.stated = stated = functools.reduce(agreed, options)  # type: ignore[arg-type]
    if arrival.conflict or (found and stated and stated.elements and covers(stated.elements, found.elements)):
        arrival.checked = "meaning"
    elif any(leaf.type.dims is not None for leaf in leaves):
        arrival.checked = "shape"
    return arrival


def _is_own_input(flow: Flow | None, step: Step) -> bool:
    """Tell whether a result is an argument, at most copied or scaled. A function may say what that is now."""
    if flow is None or flow.known is None or not isinstance(flow.origin, End) or flow.origin.step is not step:
        return False
    entered = next(earlier for earlier in flow.history() if earlier.operation is None)
    return entered.known is not None and entered.known[::2] == flow.known[::2]
