"""Sees the calls of modules and of checked functions, and makes steps of them."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from neuraltypes.checking.observing import observed_by
from neuraltypes.checking.site import SITE, Site
from neuraltypes.graph.flow.call_checks import Sighting, Survey
from neuraltypes.graph.flow.ports import Lent, enter, leave
from neuraltypes.graph.flow.recording import Recording
from neuraltypes.graph.flow.steps import Step
from neuraltypes.running.nests import tensors_in
from neuraltypes.signatures import signature_of

_unfollowed = torch._C.DisableTorchFunction
"""Keeps the trace's own looks at tensors from being followed, which would only take time."""


class Calls:
    """Makes a step of each checked call, and of each call of an untyped module beside typed ones."""

    def __init__(self, recording: Recording, model: nn.Module) -> None:
        self._recording = recording
        self._paths = {id(model): ""}
        self._untyped = self._untyped_parts(model, "")[0]
        self._hooked: list[tuple[nn.Module, Lent]] = []
        self._thread = threading.get_ident()

    def _untyped_parts(self, parent: nn.Module, prefix: str) -> tuple[list[nn.Module], bool]:
        """Name the submodules. Return the largest that hold nothing typed, and whether any is typed."""
        parts: list[nn.Module] = []
        holds_typed = False
        for name, module in parent._modules.items():
            if module is None or id(module) in self._paths:
                continue
            # `torch.compile` puts a module under that name.
            path = self._paths[id(module)] = (prefix + name).removesuffix("._orig_mod")
            inner, inner_typed = self._untyped_parts(module, f"{path}.")
            # A scripted module takes no hooks.
            forward = None if isinstance(module, torch.jit.ScriptModule) else type(module).forward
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

    def run(self, model: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Call a module or a method as the outermost step."""
        function: Any = model.forward if isinstance(model, nn.Module) else model
        if hasattr(function, SITE):
            model(*args, **kwargs)
            return
        name = type(model).__name__ if function is not model else function.__qualname__
        lent = enter(self._recording, Step(name, kind="untyped"), _undeclared(function, args, kwargs))
        result = None
        try:
            result = model(*args, **kwargs)
        finally:
            leave(self._recording, lent, _undeclared_result(result))

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            step = Step(type(module).__name__, self._paths.get(id(module), ""), "untyped")
            with _unfollowed():
                lent = enter(self._recording, step, _undeclared(module.forward, args, kwargs))
            self._hooked.append((module, lent))

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread and self._hooked and self._hooked[-1][0] is module:
            with _unfollowed():
                leave(self._recording, self._hooked.pop()[1], _undeclared_result(result))

    def _checked(self, site: Site, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        recording = self._recording
        with _unfollowed():
            step = Step(site.name(args), self._paths.get(id(args[0]), "") if args else "", "typed")
            survey = Survey(site, args, kwargs)
            sightings, problems = survey.inputs()
            recording.problems(step, "input", problems)
            lent = enter(recording, step, sightings)
        try:
            result = site.function(*args, **kwargs)
        except BaseException:
            leave(recording, lent, [])
            raise
        with _unfollowed():
            untagged = {id(tensor): recording.flows.get(tensor) for _, tensor in tensors_in(result)}
            sightings, problems = survey.outputs(result)
            recording.problems(step, "output", problems)
            leave(recording, lent, sightings or _undeclared_result(result), untagged)
        return result


def _undeclared(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Sighting]:
    names = _positional_names(getattr(function, "__func__", None))
    named = {**dict(zip(names, args, strict=False)), "args": args[len(names) :], **kwargs}
    return [Sighting(*found) for name, value in named.items() for found in tensors_in(value, name)]


@functools.lru_cache(maxsize=1024)
def _positional_names(method: Callable[..., Any] | None) -> list[str]:
    parameters = signature_of(method).parameters.values() if inspect.isfunction(method) else ()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]


def _undeclared_result(result: Any) -> list[Sighting]:
    return [Sighting(*found) for found in tensors_in(result, "output")]
