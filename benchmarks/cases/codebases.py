"""What a jaxtyping codebase pays for: plain annotations, checks in a body, and the import hook."""

import importlib
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal
from unittest.mock import patch

import jaxtyping
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from benchmarks.annotating import checked
from benchmarks.cases import Case
from benchmarks.contenders import JAXTYPING, JAXTYPING_ANNOTATIONS, Contender
from benchmarks.measures import Overhead, Reading
from benchmarks.targets import Cheaper

OURS = JAXTYPING_ANNOTATIONS
PACKAGE, MODULES, CLASSES = "annotated_package", 30, 10
# Ten definitions, of which three declare arrays, as in real codebases. Each module has its own shapes.
DEFINITIONS = """
def scale{n}(x: Float[Tensor, "b t d{m}"], factor: float = 1.0) -> Float[Tensor, "b t d{m}"]: return x
def count{n}(n: int, name: str = "") -> int: return n
def exists{n}(value): return value is not None

class Layer{n}:
    def __init__(self, width: int, dropout: float = 0.0) -> None: self.width = width
    def forward(
        self, x: Float[Tensor, "b t d{m}"], mask: Bool[Tensor, "b t"] | None = None
    ) -> Float[Tensor, "b t d{m}"]: return x
    def split(self, x: Float[Tensor, "*batch d{m}"]) -> tuple[Float[Tensor, "*batch _"], int]: return x, 1
    def describe(self, prefix: str) -> str: return prefix
    def move(self, x: Tensor, device: torch.device | None = None) -> Tensor: return x
    def reset(self): pass
    @property
    def size(self) -> int: return self.width

def run{n}(x, mask):
    layer = Layer{n}(8)
    return (
        scale{n}(x), count{n}(1), exists{n}(x), layer.forward(x, mask), layer.split(x), layer.describe(""),
        layer.move(x), layer.reset(), layer.size,
    )
"""
IN_PLACE = 'Float[Tensor, "b d t"]'
HEAD = "import torch\nfrom jaxtyping import Bool, Float\nfrom torch import Tensor\n"


def ours() -> Any:
    return importlib.import_module("neuraltypes")  # Late, because the peers' process must not import it.


def plain_parameters(contender: Contender) -> Overhead:
    def bare(
        x: Float[Tensor, "b t d"],
        mask: Bool[Tensor, "b t"],
        lengths: Int[Tensor, " b"],
        heads: int,
        scale: float | None,
        mode: Literal["mean", "sum"],
    ) -> Float[Tensor, "b t d"]:
        return x

    return Overhead(
        "function(x, mask, lengths, heads, 0.5, 'sum')",
        {
            "function": checked(contender, bare)
            if contender == JAXTYPING
            else ours().typecheck(bare, plain=True),
            "x": torch.zeros(4, 16, 32),
            "mask": torch.ones(4, 16, dtype=torch.bool),
            "lengths": torch.full((4,), 16),
            "heads": 8,
        },
        bare={"function": bare},
        wrong={"heads": "8"},
    )


def in_a_body(count: int, annotation: str, contender: Contender) -> Overhead:
    """What each of `count` checks adds to a checked call, with its share of keeping the call's sizes."""
    line = f"assert isinstance(y, {annotation})" if contender == JAXTYPING else 'check(y, "b d t")'

    def function_with(body: str) -> Callable[..., object]:
        names = {"Float": Float, "Tensor": Tensor, "Alias": Float[Tensor, "b d t"], "__name__": __name__}
        names |= {} if contender == JAXTYPING else {"check": ours().check}
        exec(f'def function(x: Float[Tensor, "b t d"], y): {body}', names)  # noqa: S102
        return checked(contender, names["function"])  # type: ignore[no-any-return]

    return Overhead(
        "function(x, y)",
        {
            "function": function_with("; ".join([line] * count)),
            "x": torch.zeros(4, 16, 32),
            "y": torch.zeros(4, 32, 16),
        },
        bare={"function": function_with("pass")},
        wrong={"y": torch.zeros(4, 16, 32)},
        per=count,
    )


def import_and_call() -> float:
    """Return the CPU time of importing the package afresh and calling each definition once."""
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[name]
    x, mask = torch.zeros(4, 16, 32), torch.ones(4, 16, dtype=torch.bool)
    start = time.process_time()
    for index in range(MODULES):
        module = importlib.import_module(f"{PACKAGE}.module{index}")
        for n in range(CLASSES):
            getattr(module, f"run{n}")(x, mask)
    return time.process_time() - start


def added_by_hook(contender: Contender) -> float:
    """The first import on each side fills the cache of bytecode, and does not count."""
    with (
        TemporaryDirectory() as folder,
        patch.multiple(sys, path=[folder, *sys.path], dont_write_bytecode=False),
    ):
        Path(folder, PACKAGE).mkdir()
        for m in range(MODULES):
            source = HEAD + "".join(DEFINITIONS.format(m=m, n=n) for n in range(CLASSES))
            Path(folder, PACKAGE, f"module{m}.py").write_text(source)
        bare = min(import_and_call() for _ in range(3))
        if contender == JAXTYPING:
            hook = jaxtyping.install_import_hook(PACKAGE, "beartype.beartype")
        else:
            hook = ours().install_import_hook(PACKAGE)
        with hook:
            hooked = min(import_and_call() for _ in range(3))
    try:
        sys.modules[f"{PACKAGE}.module0"].scale0(torch.zeros(1))
    except TypeError:
        return hooked - bare
    raise AssertionError("the hook checks nothing")


CASES = [
    Case("3 arrays and 3 plain parameters", plain_parameters, [Cheaper(OURS, JAXTYPING, 100)]),
    Case("one check in a body", partial(in_a_body, 1, IN_PLACE), [Cheaper(OURS, JAXTYPING, 20)]),
    Case("each of 4 checks in a body", partial(in_a_body, 4, IN_PLACE), [Cheaper(OURS, JAXTYPING, 20)]),
    Case(
        "one check in a body, against an alias",
        partial(in_a_body, 1, "Alias"),
        [Cheaper(OURS, JAXTYPING)],
    ),
    Case(
        "importing 3,000 definitions under the hook, and calling each once",
        lambda contender: Reading(partial(added_by_hook, contender), "s"),
        [Cheaper(OURS, JAXTYPING, 5)],
    ),
]
