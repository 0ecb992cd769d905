"""The table of results, in Markdown, and the setting in which they were measured."""

import os
import platform
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version

from cpuinfo import get_cpu_info
from tabulate import tabulate

from benchmarks.cases import Case
from benchmarks.contenders import Contender
from benchmarks.results import Result
from benchmarks.targets import Judgement, Target

COLUMNS = ["case", "contender", "cost", "beside", "cost", "ratio", "target", "verdict"]
PACKAGES = ["neuraltypes", "torch", "nemo_toolkit", "jaxtyping", "beartype", "dltype"]


def render(cases: Mapping[str, Case], results: Mapping[str, Mapping[Contender, Result]]) -> str:
    """One row a target, and a count of the verdicts."""
    rows = [
        [name if index == 0 else "", *_cells(target, results[name])]
        for name, case in cases.items()
        for index, target in enumerate(case.targets)
    ]
    alignment = ["right" if column in ("cost", "ratio") else "left" for column in COLUMNS]
    verdicts = Counter(row[-1].lower() for row in rows if row[-1])
    summary = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    return f"{tabulate(rows, COLUMNS, 'pipe', colalign=alignment)}\n\nTargets: {summary or 'none'}."


def setting() -> str:
    """The hardware and the versions."""
    return (
        f"{get_cpu_info().get('brand_raw', 'Unknown CPU')}, {os.cpu_count()} cores, one thread used; "
        f"{platform.system()} {platform.machine()}; "
        f"{platform.python_implementation()} {platform.python_version()}\n"
        + ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    )


def _cells(target: Target, results: Mapping[Contender, Result]) -> list[str]:
    costs = [cell for who in target.contenders for cell in (who.name, str(results.get(who, "")))]
    measured = all(who in results for who in target.contenders)
    judgement = target.judge(results) if measured else Judgement(verdict="FAILED")
    return [*costs, *[""] * (4 - len(costs)), *judgement]
