import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

PROJECT = Path(__file__).parents[2]
NETS = """
from typing import Annotated
import torch
from torch import Tensor, nn
from neuraltypes import LogitsType, LogprobsType, NeuralModule, spec, typecheck

@typecheck
def finish(x: Annotated[Tensor, spec("B T V", LogprobsType)]):
    return x.clone()

class Head(nn.Linear):
    @typecheck
    def forward(self, x: Annotated[Tensor, spec("B T D")]) -> Annotated[Tensor, spec("B T V", LogitsType)]:
        return super().forward(x)

class Net(NeuralModule):
    def __init__(self, flaw=None):
        super().__init__()
        print("building")
        self.flaw, self.head = flaw, Head(8, 5)

    @typecheck
    def forward(self, x: Annotated[Tensor, spec("B T D")]) -> Annotated[Tensor, spec("B T V")]:
        x = x + {"mixes": x.mean(0), "peeks": x.flip(1)}.get(self.flaw, 0)
        if self.flaw == "picky" and x.shape[1] % 1009:
            raise ValueError("unsuitable length")
        logits = self.head(x) / 2
        return finish(logits if self.flaw == "miswired" else logits.log_softmax(-1))

instance = Head(2, 2)
miswired, mixes, peeks, picky = (lambda f=f: Net(f) for f in ("miswired", "mixes", "peeks", "picky"))
untyped = lambda: nn.Linear(3, 3)
with_inputs = lambda: (nn.Linear(3, 3), torch.rand(4, 3))
number = lambda: 3
def broken():
    raise RuntimeError("no weights\\nanywhere")
"""


@pytest.fixture(autouse=True)
def _nets(write):
    write("lab/__init__.py")
    write("lab/nets.py", NETS)
    write("net.yaml", "_target_: lab.nets.Net\n")
    write("miswired.yml", "model:\n  _target_: lab.nets.Net\n  flaw: miswired\n")


@pytest.mark.parametrize(
    ("arguments", "failed"),
    [
        (["lab.nets:Net"], []),
        (["lab.nets:instance"], []),
        (["lab.nets:with_inputs"], []),
        (["lab/nets.py:Net", "--causal"], []),
        (["net.yaml"], []),
        (["miswired.yml"], ["types"]),
        (["lab.nets:miswired"], ["types"]),
        (["lab.nets:mixes"], ["batch_independence"]),
        (["lab.nets:peeks"], []),
        (["lab.nets:peeks", "--causal"], ["causality"]),
        (["lab.nets:picky", "--size", "T=1009"], []),
    ],
)
def test_the_status_and_the_json_say_which_checks_failed(run, arguments, failed):
    ran = run("check", *arguments, "--json")
    results = ran.json["verification"]["results"]
    assert [name for name, result in results.items() if result["status"] == "failed"] == failed
    assert (ran.status, ran.json["ok"]) == (1 if failed else 0, not failed)
    assert len(ran.json["trace"]["violations"]) == failed.count("types")


def test_the_text_has_the_table_each_violation_once_and_the_checks(run):
    ran = run("check", "lab.nets:miswired", "--size", "B=4", "--size", "T=6")
    assert "(B=4, T=6, V=5) LogitsType" in ran.out
    assert ran.out.count("x.log_softmax(dim=-1)") == 1
    assert "batch_independence     passed" in ran.out
    assert "building" in ran.err and "building" not in ran.out


def test_an_archive_imports_its_package_only_if_that_is_trusted(run, run_python):
    run_python("from lab.nets import Net; Net('miswired').save_to('net.nemo')")
    assert run("check", "net.nemo").error.endswith("pass --trust lab")
    ran = run("check", "net.nemo", "--trust", "lab", "--json")
    assert (ran.status, ran.json["trace"]["violations"][0]["producer"]) == (1, "head")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: target; see `neuraltypes check --help`"),
        (["lab.nets"], "is no YAML file, archive, hf:NAME or factory"),
        (["absent:Net"], "No module named 'absent'"),
        (["absent.py:Net"], "absent.py: No such file or directory"),
        (["absent.yaml"], "absent.yaml: No such file or directory"),
        (["absent.nemo"], "absent.nemo: No such file or directory"),
        (["lab.nets:Nut"], "lab.nets has no 'Nut'"),
        (["lab.nets:Head"], "Head is missing a required argument: 'in_features'"),
        (["lab.nets:number"], "gives int, not an nn.Module"),
        (["lab.nets:broken"], "RuntimeError: no weights anywhere ("),
        (["lab.nets:untyped"], "have the factory return the pair (model, inputs)"),
        (["lab.nets:with_inputs", "--size", "B=2"], "--size does not apply"),
        (["lab.nets:instance", "--size", "B=0"], "'B=0' is not a name and a positive size"),
        (["lab.nets:instance", "--size", "Q=2"], "'Q'"),
        (["lab.nets:instance", "--graph", "flow.txt"], "must end in .svg"),
        (["lab.nets:instance", "--graph", "absent/flow.svg"], "absent/flow.svg: No such file or directory"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(run, arguments, message):
    assert message in run("check", *arguments).error


def test_a_size_that_cannot_be_guessed_is_asked_for_as_an_option(run):
    ran = run("check", "lab.nets:picky", "--json")
    assert (ran.status, ran.json["ok"]) == (2, False)
    assert "--size T=" in ran.json["error"]


@pytest.mark.parametrize(
    ("name", "text", "target", "message"),
    [
        ("script.py", "import sys; sys.exit(0)", "script:model", "SystemExit: 0"),
        ("typo.py", "def f(:", "typo:f", "typo.py, line 1"),
        ("json.py", "", "json.py:f", "the name 'json' is taken"),
        ("tabs.yaml", "a:\n\tb: 1", "tabs.yaml", "tabs.yaml, line 2"),
        ("page.nemo", "<html>", "page.nemo", "page.nemo"),
    ],
)
def test_a_bad_file_gets_one_line_too(run, write, name, text, target, message):
    write(name, text)
    assert message in run("check", target).error


def test_the_traceback_is_shown_on_request(run):
    assert 'raise RuntimeError("no weights' in run("check", "lab.nets:broken", "--traceback").err


@pytest.mark.parametrize(
    "command", [[sys.executable, "-m", "neuraltypes"], [Path(sys.executable).with_name("neuraltypes")]]
)
def test_both_spellings_find_modules_in_the_working_directory(command):
    ran = subprocess.run(
        [*command, "check", "lab.nets:miswired"], capture_output=True, text=True, check=False
    )
    assert (ran.returncode, "1 violation." in ran.stdout) == (1, True)


def test_it_refuses_to_pass_while_checks_are_disabled():
    command = [sys.executable, "-m", "neuraltypes", "check", "lab.nets:miswired"]
    ran = subprocess.run(
        command, env=os.environ | {"NEURALTYPES_DISABLE": "1"}, capture_output=True, check=False
    )
    assert (ran.returncode, b"NEURALTYPES_DISABLE" in ran.stderr) == (2, True)


def test_the_picture_in_the_manual_is_what_its_command_draws(run):
    assert (
        run("check", f"{PROJECT}/examples/miswired_speech.py:Recogniser", "--graph", "flow.svg").status == 1
    )
    drawn, kept = (
        sorted("".join(ElementTree.parse(path).getroot().itertext()).split())
        for path in ("flow.svg", PROJECT / "docs/flow.svg")
    )
    assert drawn == kept


def test_a_transformers_model_needs_only_its_name(run):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=8, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    ran = run("check", "hf:tiny", "--causal", "--json")
    assert ran.status == 0
    assert "passed" in str(ran.json["verification"])
