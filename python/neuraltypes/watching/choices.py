"""Detects that a model picks which parts to run. A part with no gradient may then get one later."""

import inspect
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from neuraltypes.running.subject import names_in
from neuraltypes.watching.called_modules import CalledModules, Owner

_IN_PYTHON = ("__bool__", "__int__", "__index__", "item", "tolist")
_SELECTING = ("nonzero", "argwhere", "unique", "topk", "bincount", "masked_select")
_ROUTING = {
    *(getattr(Tensor, name) for name in (*_IN_PYTHON, *_SELECTING)),
    *(getattr(torch, name) for name in _SELECTING),
}
_DRAWING = {torch.rand, torch.randint}

OPERATIONS = {*_ROUTING, *_DRAWING, torch.where, Tensor.__getitem__}
"""The only functions for which `routes` or `draws_one_number` can be true."""


def routes(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Tell whether a call lets a tensor's values decide what runs next, as a router does."""
    if function is Tensor.__getitem__:
        return isinstance(args[1], Tensor) and args[1].dtype is torch.bool
    return len(args) == 1 if function is torch.where else function in _ROUTING


def draws_one_number(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Tell whether a call draws one random number."""
    if function not in _DRAWING or not args:
        return False
    return all(length == 1 for length in (args[-1] if isinstance(args[-1], tuple | list) else args))


def random_states() -> object:
    """Return the states of Python's generator and NumPy's, whose draws are no operations of torch."""
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and pickle.dumps(numpy.get_state(legacy=False))


class Mentions:
    """Finds which submodules a model's code mentions. One that it never mentions can never be picked."""

    def __init__(self, called: CalledModules) -> None:
        self._called = called
        self._names: dict[type, set[str]] = {}

    def leaves_out(self, owner: Owner) -> bool:
        """Tell whether the code names each sibling that ran, but not the module that holds a parameter.

        If a sibling ran without being named, then modules are picked in another way, as from a list.
        """
        parent: nn.Module | None = getattr(owner.root, "_orig_mod", owner.root)
        named: set[str] = set()
        for part in owner.name.split(".")[:-1]:
            if parent is None:
                break
            named |= self._in_methods_of(type(parent))
            if part not in named and type(parent).forward is not nn.Module.forward:
                ran = {name for name, child in parent.named_children() if self._called.call_of(child)}
                if ran and ran <= named:
                    return True
            parent = parent._modules.get(part)
        return False

    def _in_methods_of(self, kind: type) -> set[str]:
        if kind not in self._names:
            members = (each for base in kind.__mro__ for each in vars(base).items())
            methods = (getattr(member, "fget", member) for name, member in members if name != "__init__")
            codes = (getattr(inspect.unwrap(each), "__code__", None) for each in methods if callable(each))
            self._names[kind] = {name for code in codes if inspect.iscode(code) for name in names_in(code)}
        return self._names[kind]
