"""Hands the C++ walk the Python objects that it works with."""

from collections.abc import Mapping, Sequence, Set, ValuesView
from types import SimpleNamespace
from typing import Any

import torch

from neuraltypes import extension
from neuraltypes.checking import arrays, calls, declarations, plan, site, switches, tags
from neuraltypes.checking.typing_mixin import Typing


def entry_of(checked: site.Site) -> Any:
    """Return the object whose `call` checks and makes the calls of a site. Pickles name this function."""
    return (
        extension.native.Entry(checked)
        if extension.LOADED
        else SimpleNamespace(call=calls.python_call(checked))
    )


if extension.LOADED:
    extension.native.configure(
        Typing=Typing,
        unset=site.UNSET,
        entry_of=entry_of,
        python_call=calls.python_call,
        resume=calls.resume,
        Getter=declarations.Getter,
        getter_key=declarations.GETTER,
        examine=declarations.examine,
        Tag=tags.Tag,
        tag_key=tags.KEY,
        accepts=tags.accepts,
        checks=switches.checks,
        semantic_checks=switches.semantic_checks,
        unobserved=switches.unobserved,
        SymInt=torch.SymInt,
        holds_array=arrays.holds_array,
        Mapping=Mapping,
        collections=(Sequence, Set, ValuesView),
        max_depth=plan.MAX_DEPTH,
        max_values=plan.MAX_VALUES,
    )
