"""The report, the warnings and `ignore=`."""

import json
import warnings
from typing import Annotated

import pytest
import torch
import torch.nn.functional as F
from loops import Net, loss_of, mlp, rules_of, sgd, train, watched
from torch import Tensor, nn

import neuraltypes
from neuraltypes import LogitsType, LogprobsType, NeuralTypeError, NeuralTypeWarning, spec, typecheck


def never_clears(steps=9):
    optimizer = sgd(model := mlp())
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()


STEP = never_clears.__code__.co_firstlineno + 4


def with_spares():
    train(Net(lambda self, x: self.body(x), body=mlp(), pooler=mlp(), spare=nn.Linear(4, 4)))


def test_a_finding_says_what_where_and_how_to_fix_it():
    (finding,) = watched(never_clears).findings
    assert (finding.rule, finding.location, finding.module) == ("stale gradient", f"{__file__}:{STEP}", "")
    assert finding.message == (
        "stale gradient: the gradient of 4 parameters is applied a second time\n"
        "  which     0.weight, 0.bias, 2.weight, 2.bias of Sequential\n"
        "  why       nothing has cleared them since the last step, so each step adds to the ones before\n"
        "  hint      call optimizer.zero_grad() once for each optimizer.step()\n"
        f"  at        {__file__}:{STEP}"
    )


def test_the_report_is_a_table_and_json():
    report = watched(never_clears)
    header, row, _, total = str(report).splitlines()
    assert header.split() == ["rule", "at", "in", "problem"]
    assert row.startswith(f"stale gradient  {__file__}:{STEP}")
    assert total == "1 finding. Watched 4 of 9 optimizer steps."
    data = json.loads(report.to_json())
    assert data == report.to_dict()
    assert (data["ok"], data["steps"], data["watched_steps"]) == (False, 9, [1, 2, 3, 8])
    assert data["findings"][0]["message"] == report.findings[0].message


def test_a_bug_in_the_forward_pass_is_reported_once_for_each_line():
    def loss(model):
        scores, labels = model(torch.randn(8, 4)), torch.randint(4, (8,))
        first = F.cross_entropy(scores.softmax(-1), labels)
        return first + F.cross_entropy(scores.softmax(-1), labels)

    assert rules_of(watched(lambda: train(mlp(), loss=loss))) == ["loss input", "loss input"]


@pytest.mark.parametrize(
    ("ignore", "is_ignored"),
    [
        (["stale gradient"], True),
        ("stale gradient", True),
        (["broadcast"], False),
        ([("stale gradient", f"{__file__}:{STEP}")], True),
        ([("stale gradient", f"test_reporting.py:{STEP}")], True),
        ([f"stale gradient@watching/test_reporting.py:{STEP}"], True),
        ([("stale gradient", "test_reporting.py")], True),
        ([("stale gradient", f"test_reporting.py:{STEP}0")], False),
        ([("stale gradient", "reporting.py")], False),
        ([("broadcast", "test_reporting.py")], False),
    ],
)
def test_a_rule_is_ignored_everywhere_or_at_one_place(ignore, is_ignored):
    assert watched(never_clears, ignore=ignore).ok == is_ignored


def test_ignoring_a_module_leaves_the_other_parameters_in_the_finding():
    (finding,) = watched(with_spares, ignore=[("no gradient", "pooler")]).findings
    assert finding.module == "spare"
    assert "2 parameters" in finding.problem


@pytest.mark.parametrize(
    ("ignore", "error", "message"),
    [(["stale"], ValueError, "no rule 'stale'.*'stale gradient'"), ([3], TypeError, "not 3")],
)
def test_a_bad_ignore_is_refused_at_once(ignore, error, message):
    with pytest.raises(error, match=message):
        neuraltypes.watch(ignore=ignore)


@typecheck
def head(x: Tensor) -> Annotated[Tensor, spec("B V", LogitsType)]:
    return x * 2


@typecheck
def criterion(scores: Annotated[Tensor, spec("B V", LogprobsType)]) -> Tensor:
    return scores.square().mean()


def miswired():
    train(mlp(), loss=lambda model: criterion(head(model(torch.randn(8, 4))).double().view(8, 4)))


def test_a_violated_declaration_raises_and_is_in_the_report():
    with pytest.raises(NeuralTypeError, match=r"(?s)head.*double, view"), neuraltypes.watch() as report:
        miswired()
    assert rules_of(report) == ["meaning"]
    assert watched(miswired, ignore=["meaning"]).ok


def test_a_warning_can_be_made_an_error():
    with warnings.catch_warnings(action="error"), pytest.raises(NeuralTypeWarning), neuraltypes.watch():
        never_clears()


def test_a_late_verdict_does_not_replace_the_programs_own_error():
    with warnings.catch_warnings(action="error"), pytest.raises(KeyError), neuraltypes.watch() as report:
        with_spares()
        raise KeyError
    assert rules_of(report) == ["no gradient"]


def test_an_inner_block_passes_its_findings_and_steps_on():
    def program():
        with neuraltypes.watch() as inner:
            never_clears(4)
        assert rules_of(inner) == ["stale gradient"]

    outer = watched(program)
    assert (rules_of(outer), outer.steps, outer.watched_steps) == (["stale gradient"], 4, [1, 2, 3])
