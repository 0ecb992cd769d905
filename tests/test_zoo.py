"""No tool objects to a sound program of the zoo, and each finds the kinds of bug that it is for."""

import pytest
from benchmarks.zoo.scoring import ENTRIES, TOOLS, reports

from neuraltypes.graph.flow.findings import RULE_NAMES

CHECKS = {
    "samples that mix": "batch_independence",
    "padding that leaks": "padding_invariance",
    "the future leaks": "causality",
    "a cache that differs": "cache_consistency",
    "documents that mix": "segment_isolation",
}


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=[entry.title for entry in entries])


@pytest.mark.parametrize("tool", TOOLS)
@each([entry for entry in ENTRIES if not entry.has_bug])
def test_a_sound_program_gets_no_report(entry, tool):
    assert reports(tool, entry) == []


@each([entry for entry in ENTRIES if entry.has_bug and entry.kind in RULE_NAMES])
def test_watch_finds_a_bug_by_the_rule_for_its_kind(entry):
    assert {entry.kind, "declared type"} & set(reports("watch", entry))


@each([entry for entry in ENTRIES if entry.has_bug and entry.kind in CHECKS])
def test_verify_finds_a_bug_by_the_check_for_its_kind(entry):
    assert CHECKS[entry.kind] in reports("verify", entry)
