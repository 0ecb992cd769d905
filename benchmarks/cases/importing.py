"""What importing the checker adds to `import torch`, in a new interpreter with its bytecode cached."""

import os
import subprocess
import sys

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
    """The first run fills the cache of bytecode, whatever the shell says."""
    command, variables = [sys.executable, "-c", PROGRAM], os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return min(float(subprocess.check_output(command, env=variables)) for _ in range(MIN_ROUNDS))


CASES = [
    Case(
        "typecheck and spec, after torch",
        lambda _: Reading(best_time, "s"),
        [Cost(NATIVE, under=0.030), Cost(PYTHON, under=0.030)],
    )
]
