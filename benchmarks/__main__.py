"""Measure every case, print one table of costs and ratios beside the targets, and draw the chart."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import chart, table
from benchmarks.cases import Case, cases_of, groups
from benchmarks.contenders import PROCESSES, Contender
from benchmarks.results import Result

ROOT = Path(__file__).parent.parent


def measure(cases: dict[str, Case], process: str) -> dict[tuple[str, Contender], Result]:
    """Run the contenders that belong in this process. One that fails has no result, and pytest says why."""
    jobs = {
        (name, contender.name): contender
        for name, case in cases.items()
        for contender in case.contenders
        if contender.process == process
    }
    if not jobs:
        return {}
    print(f"Measuring in the {process} process", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.json")
        report.touch()
        options = [
            "-qq",
            "--tb=short",
            "--disable-warnings",
            "--benchmark-quiet",
            f"--benchmark-json={report}",
        ]
        subprocess.run(
            [sys.executable, "-m", "pytest", "benchmarks/measuring.py", *options],
            cwd=ROOT,
            env=os.environ
            | PROCESSES[process]
            | {"BENCHMARK_JOBS": json.dumps([*jobs]), "OMP_NUM_THREADS": "1"},
            check=False,
        )
        entries = json.loads(report.read_text() or "{}").get("benchmarks", [])
    return {
        (name := entry["params"]["name"], jobs[name, entry["params"]["who"]]): Result(**entry["extra_info"])
        for entry in entries
        if entry["extra_info"]
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help='a regular expression to find in "group: title"')
    only = parser.parse_args().only
    try:
        pattern = re.compile(only, re.IGNORECASE)
    except re.error as error:
        parser.error(f"{only!r} is no regular expression: {error}")
    known = {name: case for group in groups() for name, case in cases_of(group).items()}
    cases = {name: case for name, case in known.items() if pattern.search(name)}
    if not cases:
        parser.error(f"no case matches {only!r}. The cases are:\n" + "\n".join(known))

    results: dict[str, dict[Contender, Result]] = defaultdict(dict)
    for process in PROCESSES:
        for (name, contender), result in measure(cases, process).items():
            results[name][contender] = result

    print("", table.render(cases, results), table.setting(), sep="\n\n")
    if any(len(results[name]) < len(case.contenders) for name, case in cases.items()):
        sys.exit("Some measurements failed: their errors are above the table.")
    if not only:
        chart.draw(results, ROOT / "docs" / "overhead.svg")
        print("Drew docs/overhead.svg")


if __name__ == "__main__":
    main()
