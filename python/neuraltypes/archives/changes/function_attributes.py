"""Restores the functions that a model's attributes hold, as after `layer.activation = F.gelu`."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from neuraltypes.archives.changes.attribute_uses import Uses
from neuraltypes.archives.changes.replacements import Difference, Upgrades
from neuraltypes.archives.layer_settings import is_setting, package_of
from neuraltypes.archives.structure import Structure, modules_of
from neuraltypes.configs.constructors import class_of
from neuraltypes.configs.harmless import only_computes
from neuraltypes.configs.trust import Trust, already_imported, find, importable_name, is_dotted_name, name_of
from neuraltypes.models.errors import ConfigError, UntrustedError

_METHOD = "the method "
_LOCAL = "a local function"
_TRUST_HINT = ". If you trust the archive to run that, pass trusted=[{!r}]"
_ABSENT = object()


def description_of(value: Any) -> str | None:
    """A function's dotted name or, if that would not bring it back, words that tell it from another one.

    None for what is no function, and for one that a constructor has defined, and so defines again.
    """
    if isinstance(value, functools.partial):
        if not only_computes(value.func):
            return "a partial"  # its arguments may be secrets
        keywords = [f"{key}={each!r}" for key, each in sorted(value.keywords.items()) if is_setting(each)]
        return f"partial({', '.join([value.func.__name__, *keywords])})"
    if not inspect.isroutine(value):
        return None
    if inspect.ismethod(value):
        return _METHOD + name_of(value)
    if name := importable_name(value):
        return name
    if (wrapped := inspect.unwrap(value)) is not value:  # as by `torch.compile`
        return description_of(wrapped)
    if inspect.ismethoddescriptor(value):
        return _METHOD + getattr(value, "__name__", "")
    return None if "__init__.<locals>" in getattr(value, "__qualname__", "") else _LOCAL


def set_functions(model: nn.Module, saved: Structure, trust: Trust) -> list[Difference]:
    """Give each attribute that holds a function, or None, its saved one. Returns where that is impossible."""
    attributes, upgrades, differences = saved.attributes or {}, Upgrades(model, saved), []
    modules = dict(modules_of(model)) if attributes else {}
    uses_of: Callable[[type], Uses] = functools.cache(Uses)
    for owner in filter(modules.__contains__, attributes):
        module = modules[owner]
        for key, was in attributes[owner].items():
            built = vars(module)[key] if key in vars(module) else _class_default(module, key)
            is_function = inspect.isroutine(built) or isinstance(built, functools.partial)
            if not isinstance(was, str | None) or not (is_function or built is None) or _is_same(was, built):
                continue
            name = f"{owner}.{key}" if owner else key
            now = "None" if built is None else description_of(built) or "the constructor's own function"
            text = f"{name} is {was} in the archive, but {now} in the model"
            function, hint = _found(was, trust) if was else (None, "")
            is_numeric = only_computes(function) and only_computes(built)
            if not is_numeric and (upgrades.may_explain(name) or _is_kernel(built, model, trust)):
                differences.append(Difference(text, is_certain=False))
            elif was is None or function is not None:
                vars(module)[key] = function
            else:
                uses = uses_of(type(module))
                is_lazy = key in uses.assigned_by_forward
                if key in uses.assigned_by_train or (is_lazy and built is None):
                    continue  # the module will set it again
                is_callback = built is None or not uses.may_affect_forward(key)
                may_be_renamed = _is_gone(was) and not hint and not only_computes(built)
                differences.append(Difference(text + hint, not (is_lazy or is_callback or may_be_renamed)))
    return differences


def _class_default(module: nn.Module, key: str) -> object:
    """The function that the class has under this name, unless that is a method."""
    found = inspect.getattr_static(type(module), key, None)
    found = found.__func__ if isinstance(found, staticmethod) else found if inspect.isbuiltin(found) else None
    return found or _ABSENT


def _is_same(was: str | None, built: Any) -> bool:
    """A function of the user's is the same after it was moved, or was renamed within its module."""
    if was is None or built is None:
        return was is built
    now = description_of(built)
    if was == now or already_imported(was) is built:
        return True
    (old_home, _, old_name), (home, _, name) = was.rpartition("."), (now or "").rpartition(".")
    return _is_gone(was) and not only_computes(built) and (old_home == home or old_name == name)


def _is_gone(description: str) -> bool:
    name = description.removeprefix(_METHOD)
    return is_dotted_name(name) and already_imported(name) is None


def _is_kernel(built: Any, model: nn.Module, trust: Trust) -> bool:
    """Whether this is a library's own code. A constructor may choose that by what the machine has."""
    function = built.func if isinstance(built, functools.partial) else built
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    is_foreign = package not in ("__main__", package_of(class_of(model)))
    return built is not None and is_foreign and not _may_use(function, trust)


def _found(name: str, trust: Trust) -> tuple[Any, str]:
    """The function, if it exists and the archive may use it. Otherwise None, and what the user can do."""
    try:
        function = find(name, trust)
    except ConfigError:
        return None, ""
    except UntrustedError as error:
        return None, _TRUST_HINT.format(error.name)
    return (function, "") if _may_use(function, trust) else (None, _TRUST_HINT.format(name_of(function)))


def _may_use(function: Any, trust: Trust) -> bool:
    """The rule for a function that an archive passes to a constructor."""
    return trust.may_pass(function) or (type(function) is FunctionType and not trust.forbidden_use(function))
