"""Hands the C++ walk the Python objects that it works with."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from neuraltypes import extension
from neuraltypes.checking import arrays, calls, plan, site, switches, tags
from neuraltypes.checking.plan_cache import PlanCache
from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.torch_internals.autograd_engine import unobserved
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.types.exceptions import NeuralTypeError


def entry_of(checked: site.Site) -> Any:
    """Return the object whose `call` or `begin` checks the calls of a site. Pickles name this function."""
    if extension.LOADED:
        return extension.native.Entry(checked)
    return SimpleNamespace(call=calls.python_call(checked), begin=calls.python_begin(checked))


@never_compiled
def _native_plan(plans: PlanCache, inputs: Any, outputs: Any) -> Any:
    return extension.native.Plan(plans.plan_from(inputs, outputs))


if extension.LOADED:
    with unobserved():
        _probe = torch.empty(0, device="cpu")
    extension.native.use_module_getattr(torch.nn.Module.__getattr__)
    extension.native.configure(
        Typing=Typing,
        absent=plan.ABSENT,
        entry_of=entry_of,
        native_plan=_native_plan,
        python_call=calls.python_call,
        python_begin=calls.python_begin,
        adopt=calls.adopt,
        NeuralTypeError=NeuralTypeError,
        Tag=tags.Tag,
        tag_key=tags.KEY,
        probe=_probe,
        clock=tags.clock,
        accepts=never_compiled(lambda port, tag: tags.accepts(port, tag)),
        says_no_more=never_compiled(lambda declared, tag: tags.says_no_more(declared, tag)),
        is_live=never_compiled(lambda tensor: tags.live_type(tensor) is not None),
        checks=switches.checks,
        semantic_checks=switches.semantic_checks,
        unobserved=switches.unobserved,
        SymInt=torch.SymInt,
        Mapping=Mapping,
        collections=arrays.COLLECTIONS,
        builtin_collections=arrays.BUILTIN_COLLECTIONS,
        max_depth=plan.MAX_DEPTH,
        max_values=plan.MAX_VALUES,
    )
