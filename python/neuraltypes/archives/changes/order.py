"""Restores the order of a model's layers and tensors, which decides what a loop over them computes."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from neuraltypes.archives.structure import WRAPPERS, Structure, modules_of
from neuraltypes.configs.constructors import unsaved_names

CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_PLAIN = frozenset({bool, int, float, str, tuple, list})


def fingerprints_of(model: nn.Module) -> dict[str, dict[str, str]]:
    """For each container whose children are not all alike: the fingerprint of each child, by its key."""
    fingerprint, found = _Fingerprints(model), {}
    for name, module in modules_of(model):
        if isinstance(module, CONTAINERS) and len(set((each := fingerprint.children(module)).values())) > 1:
            found[name] = each
    return found


def move_layers(model: nn.Module, saved: Structure) -> None:
    """Put each child of a container under its saved key, if the container has the saved children.

    The keys of a `Sequential` are positions, so they do not show that its layers have changed places.
    """
    if not saved.fingerprints:
        return
    fingerprint = _Fingerprints(model)

    def visit(module: nn.Module, name: str) -> None:
        if name in saved.fingerprints and isinstance(module, CONTAINERS):
            was, now = saved.fingerprints[name], fingerprint.children(module)
            if not _permute(module, was, now, str):  # a setting may have changed since the constructor
                _permute(module, was, now, _class_name)
        for key, child in module._modules.items():
            if child is not None and len(child._modules):
                visit(child, name if key in WRAPPERS else f"{name}.{key}".lstrip("."))

    visit(model, "")


def sort_keys(model: nn.Module, saved: Structure) -> None:
    """Put the children, the parameters and the buffers of each module in their saved order."""
    orders = defaultdict[str, dict[str, int]](dict)
    for position, name in enumerate([*saved.modules, *saved.tensors]):
        owner, _, key = name.rpartition(".")
        orders[owner][key] = position
    for name, module in modules_of(model):
        tables: list[dict[str, Any]] = [module._modules, module._parameters, module._buffers]
        if isinstance(module, nn.ParameterDict):
            tables.append(module._keys)
        for table in tables:
            if isinstance(table, dict) and len(table) > 1:  # TorchScript's tables cannot be reordered
                _sort(table, orders[name])


class _Fingerprints:
    """A layer's class name, and a digest of the plain attributes of it and its parts, in any order."""

    def __init__(self, model: nn.Module) -> None:
        # Trying values against a digest would reveal a short secret.
        self._has_secrets = any(map(unsaved_names, set(map(type, model.modules()))))
        self._known: dict[int, str] = {}

    def children(self, module: nn.Module) -> dict[str, str]:
        return {key: self._of(child) for key, child in module._modules.items() if child is not None}

    def _of(self, module: nn.Module) -> str:
        if id(module) not in self._known:
            parts = self.children(module)
            if wrapped := WRAPPERS & parts.keys():
                return parts[min(wrapped)]
            plain = [
                (key, value)
                for key, value in vars(module).items()
                if type(value) in _PLAIN and key != "training" and not self._has_secrets and _is_stable(value)
            ]
            digest = zlib.crc32(ascii((sorted(plain), sorted(parts.values()))).encode())
            self._known[id(module)] = f"{type(module).__name__} {digest:08x}"
        return self._known[id(module)]


def _is_stable(value: Any) -> bool:
    """A string that is no identifier may be a path, which a restore changes."""
    if type(value) in (tuple, list):
        return all(type(item) is int for item in value)
    return type(value) is not str or value.isidentifier()


def _class_name(fingerprint: str) -> str:
    return fingerprint.partition(" ")[0]


def _permute(
    container: nn.Module, was: Mapping[str, str], now: Mapping[str, str], part: Callable[[str], str]
) -> bool:
    """Match the children by a part of their fingerprints. Returns false if they are other children."""
    if was.keys() != now.keys() or Counter(map(part, was.values())) != Counter(map(part, now.values())):
        return False
    misplaced = [key for key in was if part(was[key]) != part(now[key])]
    spare = defaultdict[str, list[nn.Module | None]](list)
    for key in reversed(misplaced):
        spare[part(now[key])].append(container._modules[key])
    for key in misplaced:
        container._modules[key] = spare[part(was[key])].pop()
    return True


def _sort(table: dict[str, Any], order: Mapping[str, int]) -> None:
    """Keys that `order` lacks stay in their places."""
    known = [key for key in table if key in order]
    if (wanted := sorted(known, key=order.__getitem__)) != known:
        rest = iter(wanted)
        for key in [next(rest) if key in order else key for key in table]:
            table[key] = table.pop(key)
