"""Records the calls of untyped modules, so that a trace shows them beside the typed ones."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from neuraltypes.checking.site import SITE
from neuraltypes.graph.flow.following import unfollowed
from neuraltypes.graph.flow.places import Places
from neuraltypes.graph.flow.ports import Ports, PortValue, SavedFlows, undeclared
from neuraltypes.graph.flow.tracking.steps import Step
from neuraltypes.signatures import signature_of


class UntypedCalls:
    """Hooks the largest submodules that have no typed `forward` inside, and makes a step of each call."""

    def __init__(self, ports: Ports, places: Places) -> None:
        self._ports, self._places = ports, places
        self._hooked: list[tuple[nn.Module, SavedFlows]] = []
        self._thread = threading.get_ident()

    @contextmanager
    def inside(self, model: nn.Module) -> Iterator[None]:
        """Record the calls that this thread makes in the block."""
        with ExitStack() as hooks:
            for module in _untyped_parts(model, {id(model)})[0]:
                hooks.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._after, always_call=True))
            yield

    def run(self, name: str, model: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        """Call a module, a method or a function as the outermost step."""
        with unfollowed():
            saved = self._ports.enter(Step(name, kind="untyped"), _arguments(function, args, kwargs))
        result = None
        try:
            result = model(*args, **kwargs)
        finally:
            with unfollowed():
                self._ports.leave(saved, undeclared([("output", result)]))
        return result

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            step = Step(type(module).__name__, self._places.path_of(module), "untyped")
            with unfollowed():
                self._hooked.append(
                    (module, self._ports.enter(step, _arguments(module.forward, args, kwargs)))
                )

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread and self._hooked and self._hooked[-1][0] is module:
            with unfollowed():
                self._ports.leave(self._hooked.pop()[1], undeclared([("output", result)]))


def _untyped_parts(parent: nn.Module, seen: set[int]) -> tuple[list[nn.Module], bool]:
    """Return the largest submodules with no typed `forward` inside, and whether `parent` has one inside."""
    parts: list[nn.Module] = []
    holds_typed = False
    for module in parent._modules.values():
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        inner, inner_typed = _untyped_parts(module, seen)
        # A scripted module takes no hooks.
        forward = None if isinstance(module, torch.jit.ScriptModule) else type(module).forward
        typed = hasattr(forward, SITE)
        if inner_typed or forward is nn.Module.forward:  # A `ModuleList` is never called.
            parts += inner
        elif forward and not typed:
            parts.append(module)
        holds_typed |= typed or inner_typed
    return parts, holds_typed


def _arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[PortValue]:
    # Only methods are cached, since a cached closure could keep a model alive.
    names = _names_in_method(function.__func__) if inspect.ismethod(function) else _positional_names(function)
    return undeclared([*zip(names, args, strict=False), ("args", args[len(names) :]), *kwargs.items()])


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = signature_of(function).parameters.values() if inspect.isfunction(function) else ()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


@functools.lru_cache(maxsize=1024)
def _names_in_method(method: Callable[..., Any]) -> list[str]:
    return _positional_names(method)[1:]
