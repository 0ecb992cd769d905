"""Measure every case, print one table of costs and ratios beside the targets, and draw the chart."""

import argparse
import re
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tqdm import tqdm

from benchmarks import chart, table
from benchmarks.cases import Case, cases_of, groups
from benchmarks.contenders import PROCESSES, Contender
from benchmarks.results import Result
from benchmarks.worker import ROOT, Worker


def measure(cases: dict[str, Case]) -> dict[str, dict[Contender, Result]]:
    """Measure a case's contenders one right after another, as the speed of a shared machine drifts.

    One that fails has no result, and pytest says why.
    """
    jobs = [(name, contender) for name, case in cases.items() for contender in case.contenders]
    results: dict[str, dict[Contender, Result]] = {name: {} for name in cases}
    with tempfile.TemporaryDirectory() as directory:
        workers = {
            process: Worker(PROCESSES[process], share, Path(directory, f"{process}.json"))
            for process in PROCESSES
            if (share := [(name, who) for name, who in jobs if who.process == process])
        }
        for worker in workers.values():
            worker.wait()
        seconds = defaultdict[str, float](float)
        for name, contender in tqdm(jobs, "Measuring", disable=None):
            start = time.monotonic()
            workers[contender.process].measure_next()
            seconds[name.partition(":")[0]] += time.monotonic() - start
        print("Seconds taken:", ", ".join(f"{group} {taken:.0f}" for group, taken in seconds.items()))
        for worker in workers.values():
            for name, contender, result in worker.results():
                results[name][contender] = result
    return results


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

    results = measure(cases)
    print("", table.render(cases, results), table.setting(), sep="\n\n")
    complete = {name for name, case in cases.items() if len(results[name]) == len(case.contenders)}
    if complete >= chart.PANELS.keys():
        chart.draw(results, ROOT / "docs" / "overhead.svg")
        print("Drew docs/overhead.svg")
    if complete != cases.keys():
        sys.exit("Some measurements failed: their errors are above the table.")


if __name__ == "__main__":
    main()
