"""A training step of TransformerLens, which is annotated with jaxtyping, under each import hook.

The model has 4 layers of width 64, and a batch is 4 sequences of 32 tokens. Larger ones do more work between
two checks. Both hooks check the plain annotations too.
"""

import importlib
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jaxtyping
import torch

from benchmarks.cases import Case
from benchmarks.cases.training import CONTROL, UNCHECKED
from benchmarks.contenders import JAXTYPING, JAXTYPING_ANNOTATIONS, Contender
from benchmarks.measures import Duration, Slowdown
from benchmarks.targets import Cost

PACKAGE = "transformer_lens"
HOOKED = [f"{PACKAGE}.{part}" for part in ("HookedTransformer", "components", "hook_points", "utilities")]
SIZES = {"n_layers": 4, "d_model": 64, "d_head": 16, "n_ctx": 32, "d_vocab": 100}


def hook_of(contender: Contender) -> AbstractContextManager[object]:
    if contender == JAXTYPING:
        return jaxtyping.install_import_hook(HOOKED, "beartype.beartype")  # type: ignore[no-any-return]
    if contender == JAXTYPING_ANNOTATIONS:  # Imported late, because the peers' process must not import it.
        return importlib.import_module("neuraltypes").install_import_hook(HOOKED, plain=True)  # type: ignore[no-any-return]
    return nullcontext()


def model_for(contender: Contender) -> Any:
    """Return a model from a copy of the package that has just been imported under the contender's hook."""
    for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
        del sys.modules[name]
    with hook_of(contender):
        package = importlib.import_module(PACKAGE)
        return package.HookedTransformer(
            package.HookedTransformerConfig(**SIZES, act_fn="gelu", device="cpu")
        )


def step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> None:
    optimizer.zero_grad()
    model(tokens, return_type="loss").backward()
    optimizer.step()


def slowdown(contender: Contender) -> Slowdown:
    torch.manual_seed(0)
    hooked, bare = model_for(contender), model_for(UNCHECKED)
    # Both share their weights and optimizer, so that neither has the luckier place in memory.
    hooked.load_state_dict(bare.state_dict(keep_vars=True), assign=True)
    optimizer, tokens = torch.optim.AdamW(bare.parameters()), torch.randint(SIZES["d_vocab"], (4, 32))
    wrong = partial(hooked.ln_final, torch.ones(64)), partial(bare.ln_final, torch.ones(64))
    steps = partial(step, hooked, optimizer, tokens), partial(step, bare, optimizer, tokens)
    return Slowdown(*steps, None if contender == CONTROL else wrong, rounds=60)


CASES = [
    Case("a step of TransformerLens", lambda who: Duration(slowdown(who).bare, rounds=20), [Cost(UNCHECKED)]),
    Case("added by a hook", slowdown, [Cost(JAXTYPING_ANNOTATIONS, under=1), Cost(JAXTYPING), Cost(CONTROL)]),
]
