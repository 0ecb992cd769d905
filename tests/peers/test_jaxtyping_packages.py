"""Packages from PyPI, unedited, run under the import hook as they do under jaxtyping with beartype."""

import functools
from contextlib import closing

import pytest
from peers.jaxtyping_verdicts import run_under
from workers import Worker

CASES = [
    *(
        (package, "jaxtyping", hook)
        for package in ("nerfstudio", "sae_lens", "transformer_lens", "transfusion_pytorch")
        for hook in ("arrays", "plain")
    ),
    # Some of its plain annotations are wrong, so it passes only jaxtyping's decorators, not its hook.
    ("alphafold3_pytorch", "its own switch", "arrays"),
]
UNJUDGED = {("FactoredMatrix.__init__", "A", "None"), ("FactoredMatrix.__init__", "B", "None")}
"""These are unions with a `Protocol` that has data members, which takes any value here."""


@pytest.fixture(scope="module")
def run():
    with closing(Worker()) as worker:
        yield functools.cache(functools.partial(worker, run_under))


@pytest.mark.parametrize(("package", "oracle", "hook"), CASES)
def test_a_package_runs_wherever_it_does_under_jaxtyping(run, package, oracle, hook):
    steps, error, _ = run(package, hook)
    assert error is None
    assert (steps, error) == run(package, oracle)[:2]
    assert {"forward", "backward"} < set(steps)


@pytest.mark.parametrize(("package", "oracle", "hook"), CASES)
def test_corrupted_arguments_get_jaxtypings_verdicts(run, package, oracle, hook):
    theirs, ours = (run(package, each)[2] for each in (oracle, hook))
    checked = {case[:2] for case, is_let_in in theirs.items() if is_let_in is False}
    cases = [
        case
        for case in theirs
        if (oracle == "jaxtyping" or case[:2] in checked)  # The switch covers only some functions.
        and (case.is_array or hook == "plain")
        and (case.function, case.parameter, case.change) not in UNJUDGED
    ]
    assert {case: ours.get(case) for case in cases} == {case: theirs[case] for case in cases}
    assert sum(theirs[case] is False for case in cases) >= 20
    assert any(theirs[case] for case in cases)
