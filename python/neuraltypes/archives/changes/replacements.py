"""Finds the layers that were replaced, added or removed, where the tensors' keys would not show it.

A restore sees only that the constructor has built another layer than the saved one. The cause may also be a
renamed class or an upgraded library, and those must not keep an archive from opening.
"""

import inspect
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from neuraltypes.archives.changes.attribute_uses import Uses
from neuraltypes.archives.changes.order import CONTAINERS
from neuraltypes.archives.layer_settings import kind_of, package_of, settings_of
from neuraltypes.archives.structure import Structure, misfit_layers, modules_of
from neuraltypes.configs.constructors import class_of, initializers
from neuraltypes.configs.trust import already_imported


class Difference(NamedTuple):
    """Something that was saved, and that the restored model lacks."""

    text: str
    is_certain: bool
    """False if the model may well compute as it did. The restore then warns, and does not raise."""


def library_versions(model: nn.Module) -> dict[str, str]:
    """The version of each package that the classes of the layers come from, other than the model's own."""
    classes = {base for cls in set(map(type, model.modules())) for base in cls.__mro__}
    packages = set(map(package_of, classes)) - {package_of(class_of(model)), "neuraltypes", "builtins"}
    return {package: version for package in sorted(packages) if (version := _version(package))}


class Upgrades:
    """Tells which parts of a model were built by another release of a library than when it was saved."""

    def __init__(self, model: nn.Module, saved: Structure) -> None:
        self._model, self._saved = model, saved.libraries

    def may_explain(self, name: str) -> bool:
        """Whether such a library's constructor sets this attribute, or fills the container that it is in."""
        owner, _, key = name.rpartition(".")
        while owner and (owner not in self._modules or type(self._modules[owner]) in CONTAINERS):
            owner, _, key = owner.rpartition(".")
        cls = type(self._modules[owner])
        setters = [each for each in initializers(cls) if key in inspect.unwrap(each).__code__.co_names]
        return any(str(each.__module__).partition(".")[0] in self._upgraded for each in (cls, *setters))

    @cached_property
    def _modules(self) -> dict[str, nn.Module]:
        return dict(modules_of(self._model))

    @cached_property
    def _upgraded(self) -> set[str]:
        return {name for name, now in library_versions(self._model).items() if self._saved.get(name) != now}


def replaced_layers(model: nn.Module, saved: Structure) -> list[Difference]:
    built, upgrades = dict(modules_of(model)), Upgrades(model, saved)
    found = {}
    for name in [*saved.modules, *(name for name in built if name not in saved.modules)]:
        if name and (difference := _difference(name, model, built, saved)):
            found[name] = difference
    misfits = misfit_layers(model, saved) if found else set()  # `load_state_dict` reports those
    return [
        Difference(text, is_certain and not upgrades.may_explain(name))
        for name, (text, is_certain) in found.items()
        if name not in misfits
    ]


def _difference(
    name: str, model: nn.Module, built: dict[str, nn.Module], saved: Structure
) -> Difference | None:
    entry = saved.modules.get(name)
    was, now = entry and entry.kind, kind_of(built[name], model) if name in built else None
    owner, _, key = name.rpartition(".")
    if was == now or owner not in saved.modules or (parent := built.get(owner)) is None:
        return None
    # A layer of torch's that is replaced, or is in a `Sequential`, is always an error. Another is one if
    # `forward` may call it, and if the manifest has `attributes` to show that no function took its place.
    is_plain = "." not in (now or "") and (bool(was and now) or type(parent) is nn.Sequential)
    may_be_called = isinstance(parent, CONTAINERS) or Uses(type(parent)).may_affect_forward(key)
    is_certain = is_plain or (saved.attributes is not None and may_be_called)
    is_in_container = type(parent) in CONTAINERS
    if was and now:
        old = _class_named(was)
        if _is_same_layer(was, old, now, type(built[name])):
            return None
        text = f"{name} is a {was} in the archive, but a {now} in the model"
        return Difference(text, is_certain and old is not None)
    if was and entry and name not in built:
        instead = vars(parent).get(key, None if key in parent._modules else parent)
        is_missed = is_in_container or instead is None or inspect.isroutine(instead)
        if is_missed and not _does_the_same(was, entry.settings or {}, getattr(instead, "__name__", None)):
            return Difference(
                f"{name} is a {was} in the archive, but the model has no such layer", is_certain
            )
    elif now and entry is None:
        values = (saved.attributes or {}).get(owner, {})
        is_missed = is_in_container or key in values
        if is_missed and not _does_the_same(now, settings_of(built[name]), values.get(key)):
            return Difference(
                f"{name} is a {now} in the model, but the archive has no such layer", is_certain
            )
    return None


def _class_named(kind: str) -> type[nn.Module] | None:
    """None if it no longer exists, or has not been imported."""
    if kind == "BatchNorm":
        return nn.modules.batchnorm._BatchNorm
    found = already_imported(kind) if "." in kind else vars(nn).get(kind)
    return found if isinstance(found, type) and issubclass(found, nn.Module) else None


def _is_same_layer(was: str, old: type[nn.Module] | None, now: str, new: type[nn.Module]) -> bool:
    """Whether a class was only moved or renamed. Its old name may live on, as an alias or a subclass."""
    if was.rpartition(".")[2] == now.rpartition(".")[2]:
        return True
    if old is None:
        return ("." in was) == ("." in now)  # no renaming makes a class of the user's one of torch's
    is_related = issubclass(old, new) or issubclass(new, old)
    return "." in was + now and is_related and old.forward is new.forward  # torch's ReLU6 is such a Hardtanh


def _does_the_same(kind: str, settings: Mapping[str, Any], function: object) -> bool:
    """Whether a layer computes what the function of this name does, or nothing if there is no name."""
    if not isinstance(function, str):
        return kind == "Identity"
    is_namesake = kind.rpartition(".")[2].lower() == function.rpartition(".")[2].replace("_", "").lower()
    return is_namesake and all(
        item[0] == "inplace" or item == ("approximate", "none") for item in settings.items()
    )


def _version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__version__", None)
    return str(version).partition("+")[0] if version else None  # a build for another GPU is the same release
