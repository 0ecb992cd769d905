"""The pytest module that measures one process's share of the cases. `python -m benchmarks` starts it."""

import json
import os
import sys
from dataclasses import asdict
from typing import Any

import pytest

from benchmarks.cases import cases_of


@pytest.mark.parametrize(("name", "who"), json.loads(os.environ["BENCHMARK_JOBS"]))
def test_case(benchmark: Any, name: str, who: str) -> None:
    case = cases_of(name.partition(":")[0])[name]
    (contender,) = (contender for contender in case.contenders if contender.name == who)
    result = case.set_up(contender).take(benchmark)
    if contender.process == "peers":
        assert "neuraltypes" not in sys.modules, "neuraltypes was imported, which slows NeMo's tagging"
    benchmark.extra_info.update(asdict(result))
