"""An untrusted config may not build far more than its archive holds."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from neuraltypes import NeuralModule
from neuraltypes.configs import budget
from neuraltypes.models.errors import UntrustedError

BUILDERS = {
    "layers": lambda n: [nn.Linear(2, 2) for _ in range(n)],
    "activations": lambda n: [nn.ReLU() for _ in range(n)],
    "clones": lambda n: [copy.deepcopy(layer) for layer in [nn.ReLU()] for _ in range(n)],
    "one layer many times": lambda n: nn.ModuleList(layer for layer in [nn.ReLU()] for _ in range(n)),
    "small tensors": lambda n: [torch.zeros(1) for _ in range(n)],
    "large tensors": lambda n: [torch.empty(2**18).clone() for _ in range(n)],
    "width": lambda n: nn.Linear(n, n),
    "zeros": lambda n: torch.zeros((n, n)),
    "size": lambda n: torch.randint(5, size=[n, n]),
    "eye": lambda n: torch.eye(n),
    "arange": lambda n: torch.arange(0, n, step=1 / n),
    "linspace": lambda n: torch.linspace(0, 1, n * n),
    "legacy": lambda n: nn.init.zeros_(nn.Parameter(torch.Tensor(min(n, 2**31)))),
    "repeat": lambda n: torch.zeros(2, 2).repeat(n, n),
    "broadcast": lambda n: (row := torch.ones(min(n, 2**19)))[:, None] >= row,
    "outer": lambda n: torch.outer(row := torch.ones(min(n, 2**19)), row),
    "copy of a view": lambda n: torch.zeros(1).expand(n, n).contiguous(),
    "window": lambda n: torch.hann_window(n * n),
    "indices": lambda n: torch.tril_indices(n, n),
    "padding": lambda n: F.pad(torch.ones(1), (0, n * n)),
}
HARMLESS = {
    "temporaries": lambda n: sum(torch.ones(2**18)[0] for _ in range(50)),
    "views": lambda n: torch.zeros(1).expand(n, n),
    "reshaped": lambda n: torch.zeros(2**20).view(1024, 1024).reshape(2, -1).detach()[:n],
    "product": lambda n: torch.ones(512, 1024) @ torch.ones(1024, 256),
    "token ids": lambda n: torch.tensor([n, n, n]).clamp(0, n),
    "a stack": lambda n: nn.Sequential(*(nn.ReLU() for _ in range(250))),
    "meta": lambda n: nn.Linear(n, n, device="meta"),
    "large numbers": lambda n: [torch.randint(n * n, (2,)), torch.full([2], n * n), torch.arange(n, n + 2)],
}


class Growing(NeuralModule):
    def __init__(self, kind, n):
        super().__init__()
        self.built = [(BUILDERS | HARMLESS)[kind](n)]


def saved(path, kind, n):
    Growing(kind, 1).save_to(path)
    return {"kind": kind, "n": n}


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(budget, "SPARE_PARTS", 300)
    monkeypatch.setattr(budget, "SPARE_BYTES", 2**23)


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_config_that_builds_without_end_is_refused(kind, path, small_limits):
    with pytest.raises(UntrustedError, match=r"asks to build more than .*trusted=\['.*Growing'\]"):
        Growing.restore_from(path, saved(path, kind, 10**8))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("kind", ["activations", "width"])
def test_the_real_limits_stop_it_too(kind, path):
    with pytest.raises(UntrustedError, match=r"more than (20,000 modules|1\.0 GiB)"):
        Growing.restore_from(path, saved(path, kind, 10**8))
    assert len(BUILDERS["activations"](2)) == 2  # nothing is counted afterwards


@pytest.mark.parametrize("kind", HARMLESS)
def test_what_takes_no_memory_is_not_counted(kind, path, small_limits):
    assert Growing.restore_from(path, saved(path, kind, 10**8)).built


def test_a_trusted_class_may_build_anything(path, small_limits):
    config = saved(path, "activations", 400)
    assert len(Growing.restore_from(path, config, trusted=[Growing]).built[0]) == 400


def test_the_limits_grow_with_what_the_archive_holds(path, small_limits):
    class Deep(NeuralModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(160)))

    Deep().save_to(path)
    assert len(Deep.restore_from(path).layers) == 160
