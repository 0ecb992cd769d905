import os
import subprocess
import sys
import textwrap

import pytest
import torch

from neuraltypes import backend, typecheck
from neuraltypes.torch_internals.version_counters import READS_DIRECTLY


def pytest_configure():
    for name in {"script", "trace"}.difference(dir(torch.jit)):
        setattr(torch.jit, name, lambda *_, **__: pytest.skip("this torch has no TorchScript"))


def pytest_report_header():
    return f"torch {torch.__version__}, backend {backend()}, reads tensors directly: {READS_DIRECTLY}"


@pytest.fixture(autouse=True)
def _checks_on():
    """The switches are process-wide, so no test may leave one off for the next."""
    yield
    typecheck.enable_wrapping(True)
    typecheck.set_typecheck_enabled(True)
    typecheck.set_semantic_check_enabled(True)


@pytest.fixture(autouse=True)
def _gradients_stay_on():
    """A test that leaves them off would fail later ones, far from the cause."""
    yield
    was_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert was_on


@pytest.fixture(scope="session")
def run_python():
    """Runs source in a new interpreter, with extra environment variables, and gives what it printed."""

    def run(source, *arguments, **environment):
        result = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run


class Compiler:
    """`torch.compile` on a backend that keeps each graph and runs it eagerly."""

    def __init__(self):
        self.graphs = []

    def __call__(self, model, *, fullgraph=True, **options):
        return torch.compile(model, backend=self._keep, fullgraph=fullgraph, **options)

    def _keep(self, graph, _inputs):
        self.graphs.append(graph)
        return graph.forward

    def operations(self):
        """What each graph so far computes, placeholders and outputs included."""
        return [
            [node.target if node.op.startswith("call") else node.op for node in graph.graph.nodes]
            for graph in self.graphs
        ]

    def reset(self):
        torch.compiler.reset()
        self.graphs.clear()


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return Compiler()
