"""`watch` around `torch.compile`."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from loops import Net, loss_of, mlp, rules_of, sgd, train, watched
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import neuraltypes


def compiled_model(compiler):
    train(compiler(mlp()), steps=10)


def compiled_in_place(compiler):
    class Model(torch.nn.Sequential):
        def forward(self, x):  # Older releases of torch compile only a `forward` that is not their own.
            return super().forward(x)

    (model := Model(*mlp())).compile(backend=compiler._keep)
    train(model, steps=10)


def compiled_with_evaluation(compiler):
    optimizer = sgd(model := compiler(mlp()))
    for _ in range(2):
        train(model.train(), optimizer, 5)
        with torch.no_grad():
            loss_of(model.eval())


def compiled_step(compiler):
    optimizer = sgd(model := mlp())

    def step():
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()

    step = compiler(step, fullgraph=False)
    for _ in range(10):
        step()


def compiled_inside_a_checkpoint(compiler):
    block = compiler(mlp())
    train(block, steps=10, loss=lambda _: loss_of(lambda x: checkpoint(block, x, use_reentrant=False)))


def compilations(compiler, run):
    compiler.reset()
    counters.clear()
    result = run()
    return result, len(compiler.graphs), counters["frames"]["total"]


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(
    "program",
    [
        compiled_model,
        compiled_in_place,
        compiled_with_evaluation,
        compiled_inside_a_checkpoint,
        compiled_step,
    ],
)
def test_it_adds_no_compilation(compiler, program, compiled):
    _, *plain = compilations(compiler, lambda: program(compiler))
    report, *found = compilations(compiler, lambda: watched(lambda: program(compiler), compiled=compiled))
    assert 0 < found[0] <= plain[0] and found[1] <= plain[1]
    assert report.findings == []


def test_steps_inside_a_compiled_function_follow_the_schedule(compiler):
    report = watched(lambda: compiled_step(compiler))
    assert (report.steps, report.watched_steps) == (10, [1, 2, 3, 8])


def test_torch_has_nothing_to_warn_of(compiler):
    with warnings.catch_warnings(action="error", category=UserWarning), neuraltypes.watch():
        compiled_model(compiler)


@pytest.mark.parametrize(
    ("compiled", "rules"), [(True, ["loss input", "no gradient"]), (False, ["no gradient"])]
)
def test_compiled_code_is_looked_into_unless_it_is_to_be_left_alone(compiler, compiled, rules):
    def forward(self, x):
        return F.cross_entropy(self.body(x).softmax(-1), x.argmax(-1))

    model = compiler(Net(forward, body=mlp(), spare=mlp()))
    report = watched(
        lambda: train(model, steps=3, loss=lambda model: model(torch.randn(8, 4))), compiled=compiled
    )
    assert rules_of(report) == rules
    assert len(compiler.graphs) == (not compiled)
