"""The table of results, in Markdown, and the setting in which they were measured."""

import os
import platform
from collections import Counter, defaultdict
from collections.abc import Mapping
from importlib.metadata import version

from cpuinfo import get_cpu_info
from tabulate import tabulate

from benchmarks.cases import Case
from benchmarks.contenders import Contender
from benchmarks.results import Result
from benchmarks.targets import MET, BeatsFastest, Judgement, Target

COLUMNS = ["case", "contender", "cost", "beside", "cost", "ratio", "target", "verdict"]
PACKAGES = ["neuraltypes", "torch", "nemo_toolkit", "jaxtyping", "beartype", "dltype"]


def render(cases: Mapping[str, Case], results: Mapping[str, Mapping[Contender, Result]]) -> str:
    """A table for each group with one row a target, then the targets not met, and a count of the verdicts."""
    sections: dict[str, list[list[str]]] = defaultdict(list)
    unmet, verdicts = [], Counter[str]()
    for name, case in cases.items():
        for index, target in enumerate(case.targets):
            *_, verdict = cells = _cells(target, results[name])
            sections[name.partition(":")[0]].append([case.title if index == 0 else "", *cells])
            verdicts[verdict.lower()] += 1
            if verdict not in ("", MET):
                unmet.append([name, *cells])
    alignment = ["right" if column in ("cost", "ratio") else "left" for column in COLUMNS]
    tables = [
        f"## {heading}\n\n{tabulate(rows, COLUMNS, 'pipe', colalign=alignment)}"
        for heading, rows in (sections | {"not met": unmet}).items()
        if rows
    ]
    summary = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common() if verdict)
    return "\n\n".join([*tables, f"Targets: {summary or 'none'}."])


def setting() -> str:
    """The hardware and the versions."""
    return (
        f"{get_cpu_info().get('brand_raw', 'Unknown CPU')}, {os.cpu_count()} cores, one thread used; "
        f"{platform.system()} {platform.machine()}; "
        f"{platform.python_implementation()} {platform.python_version()}\n"
        + ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    )


def _cells(target: Target, results: Mapping[Contender, Result]) -> list[str]:
    if isinstance(target, BeatsFastest):
        target = target.narrowed(results)
    costs = [cell for who in target.contenders for cell in (who.name, str(results.get(who, "")))]
    measured = all(who in results for who in target.contenders)
    judgement = target.judge(results) if measured else Judgement(verdict="FAILED")
    return [*costs, *[""] * (4 - len(costs)), *judgement]
