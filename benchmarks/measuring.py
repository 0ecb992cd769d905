"""The pytest module that measures one process's share of the cases. A `Worker` starts it."""

import json
import os
import sys
from dataclasses import asdict
from typing import Any

import pytest

from benchmarks.cases import cases_of


def wait_for_turn() -> None:
    turns = int(os.environ["BENCHMARK_TURNS"])
    os.write(turns, b".")
    if not os.read(turns, 1):
        pytest.exit("the run was stopped")


@pytest.mark.parametrize(("name", "who"), json.loads(os.environ["BENCHMARK_JOBS"]))
def test_case(benchmark: Any, name: str, who: str) -> None:
    wait_for_turn()
    case = cases_of(name.partition(":")[0])[name]
    (contender,) = (contender for contender in case.contenders if contender.name == who)
    result = case.set_up(contender).take(benchmark)
    if contender.process == "peers":
        assert "neuraltypes" not in sys.modules, "neuraltypes was imported, which slows NeMo's tagging"
    benchmark.extra_info.update(asdict(result))
