import copy
import pickle
from typing import Annotated

import cloudpickle
import pytest
import torch
from probes import FAIL, PASS, assert_verdict, rejection, returning, tag_of, tagged, taking
from torch import Tensor, nn, zeros

from neuraltypes import ElementType, LogitsType, NeuralModule, NeuralType, spec, typecheck

LOGITS = NeuralType("BD", LogitsType())


class Scale(NeuralModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.output_types = {"y": LOGITS}

    @property
    def input_types(self):
        return {"x": NeuralType("BD")}

    @typecheck()
    def forward(self, x):
        return x * self.weight


@typecheck(input_types={"x": NeuralType("BD")}, output_types={"y": LOGITS})
def double(x):
    return x * 2


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda value: pickle.loads(pickle.dumps(value)),
        lambda value: pickle.loads(cloudpickle.dumps(value)),
    ],
    ids=["deepcopy", "pickle", "cloudpickle"],
)
@pytest.mark.parametrize("original", [Scale(), Scale().forward, double], ids=["module", "method", "function"])
def test_a_copy_still_checks(original, clone):
    original(zeros(2, 3))
    twin = clone(original)
    assert tag_of(twin(zeros(2, 3))) == LOGITS
    assert_verdict(FAIL, twin, zeros(3))


def test_a_function_pickled_by_value_obeys_the_switches():
    twin = pickle.loads(cloudpickle.dumps(taking(LOGITS)))
    assert_verdict(FAIL, twin, zeros(3))
    with typecheck.disable_checks():
        assert_verdict(PASS, twin, zeros(3))


def test_local_classes_work_in_a_new_process(run_python, tmp_path):
    class Score(ElementType):
        pass

    class Local(NeuralModule):
        @property
        def output_types(self):
            return {"y": NeuralType("BD", Score())}

        @typecheck
        def forward(self, x: Annotated[Tensor, spec("B 3")]):
            return x + 1

    module = Local()
    module(zeros(2, 3))
    path = tmp_path / "objects.pickle"
    path.write_bytes(cloudpickle.dumps((module, module.forward, module.output_types["y"], LOGITS)))
    program = """
        import pickle, sys, torch
        from neuraltypes import LogitsType, NeuralType, NeuralTypeError

        with open(sys.argv[1], "rb") as file:
            module, method, declared, logits = pickle.load(file)
        assert logits is NeuralType("BD", LogitsType())
        for function in (module, method):
            assert function(torch.zeros(2, 3)).neural_type == declared
            try:
                function(torch.zeros(2, 4))
            except NeuralTypeError as error:
                print(error.port)
    """
    assert run_python(program, path).split() == ["x", "x"]


def test_saved_tagged_tensors_load_with_and_without_the_package(run_python, tmp_path):
    path = tmp_path / "tensors.pt"
    parameter = returning(nn.Parameter(zeros(2, 2)), {"y": LOGITS})()
    torch.save([double(torch.ones(2, 2)), tagged(LOGITS), parameter], path)
    for tensor in torch.load(path):
        assert_verdict(PASS, taking(LOGITS), tensor)
    program = """
        import sys
        sys.modules["neuraltypes"] = None
        import torch
        print([tensor.sum().item() for tensor in torch.load(sys.argv[1])])
    """
    assert run_python(program, path) == "[8.0, 0.0, 0.0]"


def test_an_error_can_cross_to_another_process():
    error = rejection(taking([spec("B B")]), [zeros(2, 3)])
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))
