"""`NeuralModule` and Hugging Face's mixin both record the constructor's arguments in `__new__`."""

import inspect

import pytest
from torch import nn

from neuraltypes import NeuralModule

Mixin = pytest.importorskip("huggingface_hub").PyTorchModelHubMixin


@pytest.fixture(params=[(NeuralModule, Mixin), (Mixin, NeuralModule)], ids=["ours first", "theirs first"])
def shared(request):
    class Shared(*request.param, tags=["tiny"]):
        unsaved_arguments = ("key",)

        def __init__(self, theta: float = 1e4, key=None):
            super().__init__()
            self.theta, self.linear = theta, nn.Linear(2, 2)

    return Shared


@pytest.mark.parametrize("is_subclassed", [False, True])
def test_both_keep_the_arguments(shared, is_subclassed, tmp_path, path):
    cls = type("Child", (shared,), {}) if is_subclassed else shared
    model = cls(5e5, key="hunter2")
    model.save_pretrained(tmp_path / "folder")
    model.save_to(path)
    assert cls.from_pretrained(tmp_path / "folder").theta == cls.restore_from(path).theta == 5e5
    assert "hunter2" not in (tmp_path / "folder" / "config.json").read_text()
    assert "tiny" in (tmp_path / "folder" / "README.md").read_text()
    assert list(inspect.signature(cls).parameters) == ["theta", "key"]


def test_a_class_with_its_own_new_keeps_its_arguments(path):
    class Counted(NeuralModule):
        def __new__(cls, width):
            return super().__new__(cls)

        def __init__(self, width):
            super().__init__()
            self.width = width

    Counted(3).save_to(path)
    assert Counted.restore_from(path).width == 3
