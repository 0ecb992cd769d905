"""Print the bugs that each tool finds and misses, and its false alarms on sound programs."""

import logging
import warnings

import torch
from tabulate import tabulate

from benchmarks.zoo.real import PROGRAMS
from benchmarks.zoo.scoring import ENTRIES, TOOLS, reports, watched

COLUMNS = {tool: [tool] for tool in TOOLS} | {"watch or verify": ["watch", "verify"]}
TARGETS = {"watch": "at least 70%", "watch or verify": "at least 90%"}


def main() -> None:
    torch.set_num_threads(1)
    said = {entry: {tool: reports(tool, entry) for tool in TOOLS} for entry in ENTRIES}
    bugs, sound = ([entry for entry in ENTRIES if entry.has_bug is wanted] for wanted in (True, False))

    def count(entries):
        return [
            sum(any(said[entry][tool] for tool in tools) for entry in entries) for tools in COLUMNS.values()
        ]

    kinds = {entry.kind: [other for other in bugs if other.kind == entry.kind] for entry in bugs}
    rows = [[kind, len(entries), *count(entries)] for kind, entries in kinds.items()]
    rows += [
        ["found", len(bugs), *(f"{found} ({found / len(bugs):.0%})" for found in count(bugs))],
        ["target", "", *(TARGETS.get(column, "") for column in COLUMNS)],
        ["missed", len(bugs), *(len(bugs) - found for found in count(bugs))],
        ["false alarms", len(sound), *count(sound)],
    ]
    print(tabulate(rows, ["kind of bug (model-labelled)", "programs", *COLUMNS], "github"), end="\n\n")
    for entry, by_tool in said.items():
        if entry.has_bug and not by_tool["watch"]:
            print(f"missed by {'watch' if by_tool['verify'] else 'all'}: {entry.title}")
        elif not entry.has_bug and any(by_tool.values()):
            print(f"FALSE ALARM: {entry.title}: {by_tool}")

    logging.disable(logging.WARNING)  # NeMo and Lightning would bury the table.
    with warnings.catch_warnings(action="ignore"):
        alarms = {name: rules for name, train in PROGRAMS.items() if (rules := watched(train))}
    print(f"\nwatch objects to {len(alarms)} of {len(PROGRAMS)} real programs", *alarms.items(), sep="\n")


if __name__ == "__main__":
    main()
