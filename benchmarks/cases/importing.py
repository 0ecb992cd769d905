"""What importing the checker adds to `import torch`, in a new interpreter with its bytecode cached."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

from benchmarks.cases import Case
from benchmarks.contenders import NATIVE, PYTHON
from benchmarks.measures import MIN_ROUNDS, Reading
from benchmarks.targets import Cost

PROGRAM = """
import time, torch
start = time.perf_counter()
from neuraltypes import typecheck, spec
print(time.perf_counter() - start)
"""


def best_time() -> float:
    """The first run fills a bytecode cache of its own, whatever the shell or the checkout allow."""
    with TemporaryDirectory() as cache:
        variables = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", PROGRAM]
        return min(float(subprocess.check_output(command, env=variables)) for _ in range(1 + MIN_ROUNDS))


CASES = [
    Case(
        "typecheck and spec, after torch",
        lambda _: Reading(best_time, "s"),
        [Cost(NATIVE, under=0.030), Cost(PYTHON, under=0.030)],
    )
]
