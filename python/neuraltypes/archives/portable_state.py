"""Turns a state dict into one that `torch.load(weights_only=True)` accepts, and back."""

import io
import pickle
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from neuraltypes.archives.tensor_memory import is_dense

type State = dict[str, Any]
type NumpyLeaves = Mapping[str, Mapping[str, str]]
"""For an entry that held NumPy values: the dtype of each, by its position among the entry's leaves."""


@dataclass(frozen=True)
class Portable:
    state: State
    """It lacks the parameters of lazy modules that have not run yet, since they have no values."""
    numpy_leaves: NumpyLeaves
    unreadable: Mapping[str, str]
    """Why each of the entries that had to be left out could not be loaded again."""


def portable(state: State) -> Portable:
    kept, numpy_leaves, unreadable = {}, {}, {}
    for key, value in state.items():
        if nn.parameter.is_lazy(value):
            continue
        if not (type(value) is Tensor and is_dense(value) and not vars(value)):
            value, dtypes = _without_numpy(value)
            problem = _why_unreadable(value)
            if problem and is_dense(value) and key.rpartition(".")[2] != "_extra_state":
                # Its values are loaded into the constructor's tensor, which has the class and the attributes.
                with torch._C.DisableTorchFunctionSubclass():
                    value = Tensor.detach(value)  # type: ignore[arg-type]
            elif problem:
                unreadable[key] = problem
                continue
            if dtypes:
                numpy_leaves[key] = dtypes
        kept[key] = value
    return Portable(with_metadata(kept.items(), metadata_of(state)), numpy_leaves, unreadable)


def with_numpy(value: object, dtypes: Mapping[str, str]) -> object:
    """An entry of a portable state dict, with its NumPy values as they were."""
    import numpy

    leaves, nest = pytree.tree_flatten(value)
    for index, leaf in enumerate(leaves):
        if (name := dtypes.get(str(index))) is not None:
            leaves[index] = (
                leaf.numpy().astype(name) if isinstance(leaf, Tensor) else numpy.dtype(name).type(leaf)
            )
    return pytree.tree_unflatten(leaves, nest)


def metadata_of(state: State) -> dict[str, Any] | None:
    """The versions of the modules, which torch keeps in an attribute of the state dict."""
    return getattr(state, "_metadata", None)


def with_metadata(items: Iterable[tuple[str, Any]], metadata: Mapping[str, Any] | None) -> State:
    state = OrderedDict(items)
    if metadata is not None:
        vars(state)["_metadata"] = metadata
    return state


def refused_class(error: pickle.UnpicklingError) -> str | None:
    """The class or function because of which `torch.load(weights_only=True)` has failed."""
    named = re.search(r"GLOBAL (\S+)", str(error))
    return named[1] if named else None


def _without_numpy(value: object) -> tuple[object, dict[str, str]]:
    """NumPy's arrays become tensors, and its scalars Python's."""
    if (numpy := sys.modules.get("numpy")) is None:
        return value, {}
    leaves, nest = pytree.tree_flatten(value)
    dtypes = {}
    for index, leaf in enumerate(leaves):
        is_array = type(leaf) is numpy.ndarray and leaf.dtype.char in "?bhilqBHILQefdFD"
        if is_array or (isinstance(leaf, numpy.generic) and leaf.dtype.kind in "biufcU"):
            dtypes[str(index)] = leaf.dtype.str
            native = leaf.dtype.newbyteorder("=").str
            leaves[index] = torch.from_numpy(leaf.astype(native, order="C")) if is_array else leaf.item()
    return pytree.tree_unflatten(leaves, nest) if dtypes else value, dtypes


def _why_unreadable(value: object) -> str | None:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except Exception as error:  # noqa: BLE001  (pickling runs the value's own code)
        if isinstance(error, pickle.UnpicklingError) and (name := refused_class(error)):
            return (
                f"it holds a {name}, but a restore loads only tensors and plain data. Use those, "
                f"or save and restore inside torch.serialization.safe_globals([{name}])"
            )
        return f"torch cannot save and safely load it: {str(error).strip().partition('\n')[0]}"
    return None
