"""What the wheel does with only the packages that it requires, and with one extra at a time."""

import json
import re
import shlex

import pytest

MODEL = """
from typing import Annotated
import torch
from neuraltypes import *

class Tagger(NeuralModule, Model):
    def __init__(self, tags=5):
        super().__init__()
        self.head = torch.nn.Linear(8, tags)

    @typecheck
    def forward(self, x: Annotated[torch.Tensor, spec("B T 8")]) -> Annotated[torch.Tensor, spec("B T V")]:
        return self.head(x)

    @classmethod
    def list_available_models(cls):
        return [PretrainedModelInfo("listed", "", "listed.nemo")]
"""
LIGHTNING = "from neuraltypes.integrations.lightning import"
NEEDS = {
    "trace(Tagger()).save('flow.svg')": "graph",
    "Tagger.from_pretrained('listed')": "hub",
    "Tagger.from_pretrained('organisation/name')": "hub",
    "export_onnx(Tagger())": "onnx",
    f"{LIGHTNING} ModelDescAdapter": "lightning",
    f"{LIGHTNING} *": "lightning",
}
USES = {
    "graph": "trace(Tagger()).save('flow.dot')",
    "hub": "Tagger().save_to('listed.nemo'); Tagger.from_pretrained('listed'); import neuraltypes.models.hub",
    "onnx": "export_onnx(Tagger(), 'tagger.onnx')",
    "lightning": f"{LIGHTNING} *",
}
TRY_EACH = """
import json, sys
from tagging import *

def error_of(statement):
    try:
        exec(statement, dict(globals()))
    except ModuleNotFoundError as error:
        return str(error)

print(json.dumps({statement: error_of(statement) for statement in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def core(new_environment, wheel):
    environment = new_environment()
    environment.install(wheel)
    (environment.directory / "tagging.py").write_text(MODEL)
    assert "No module named 'numpy'" in environment.run("python", "-c", "import numpy", status=1).stderr
    return environment


@pytest.fixture(scope="module")
def errors(core):
    return json.loads(core.run("python", "-c", TRY_EACH, *NEEDS).stdout)


def requirement_in(message):
    (requirement,) = shlex.split(re.search(r"pip install (\S+)", message)[1])
    return requirement


@pytest.mark.parametrize(("statement", "extra"), NEEDS.items())
def test_a_missing_extra_names_its_install_command(errors, statement, extra):
    assert requirement_in(errors[statement]) == f"neuraltypes[{extra}]"


def test_the_command_line_names_the_install_command_too(core):
    result = core.run("neuraltypes", "check", "tagging:Tagger", "--graph", "flow.svg", status=2)
    assert requirement_in(result.stderr) == "neuraltypes[graph]"


@pytest.mark.parametrize(("extra", "use"), USES.items(), ids=USES)
def test_that_command_installs_all_that_the_feature_needs(extra, use, new_environment, wheel):
    environment = new_environment()
    environment.install(wheel)
    environment.install(f"neuraltypes[{extra}]", "--no-compile")
    environment.run("python", "-c", f"{MODEL}\n{use}")


def test_models_are_traced_verified_exported_and_restored(core):
    program = """
from tagging import *

model, x = Tagger(tags=3), torch.randn(2, 4, 8)
assert not trace(model).violations
assert verify(model).ok
assert torch.equal(export(model).module()(x), model(x))
model.save_to("restored.nemo")
assert torch.equal(Tagger.restore_from("restored.nemo")(x), model(x))
"""
    core.run("python", "-c", program)


def test_each_command_works(core):
    core.run("python", "-c", "from tagging import *; Tagger().save_to('tagger.nemo')")
    assert "head.weight" in core.run("neuraltypes", "inspect", "tagger.nemo").stdout
    assert "0 violations" in core.run("neuraltypes", "check", "tagging:Tagger").stdout
    assert "0 faults" in core.run("python", "-m", "neuraltypes", "lint", "tagging").stdout
